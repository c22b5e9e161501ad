"""What GRPO and on-policy distillation share: TRL's settings for a model that trains on its own answers."""

import re

from trainwright.backend.importers.draft import Draft, Entry
from trainwright.backend.importers.leftovers import Changes, note_changes
from trainwright.backend.importers.settings import model

_CHANGES: Changes = (
    ("min_p", (0,), "unlikely tokens are not filtered by their share of the likeliest"),
    ("repetition_penalty", (1,), "repeated tokens are not penalised"),
    ("generation_kwargs", (), "sampling has only the settings in the task's own section"),
    ("vllm_(structured_outputs|guided_decoding)_regex", (), "samples are not held to a pattern"),
    ("max_tool_calling_iterations|tools|environment_factory|rollout_func", (), "a sample is one turn, with no tools"),
    ("disable_dropout", (True,), "dropout is always off for a model that learns from its own samples"),
)
_ENGINES = re.compile(
    r"(use_)?vllm.*|use_transformers_.*|transformers_continuous_batching_config|cache_implementation"
    r"|ds3_gather_for_generation"
)


def carry_sampling(section: Entry, draft: Draft) -> None:
    model.carry_template_arguments(section["chat_template_kwargs"], draft)
    draft.set("data.shuffle", section["shuffle_dataset"].switch(), section["shuffle_dataset"])
    note_changes(section, draft, _CHANGES)
    drop_engines(section)
    draft.note(
        "data.train",
        "a prompt that is plain text becomes a user's turn in the chat template. TRL gives it to the model as it is.",
    )


def drop_engines(section: Entry) -> None:
    for entry in section.children():
        if _ENGINES.fullmatch(entry.path[-1]) and not entry.reason:
            entry.drop("concerns the engine that writes samples. Here the training processes write them.")


def carry_sample_length(key: str, entry: Entry, default: int | None, draft: Draft) -> None:
    draft.set(key, entry.whole(1), entry, default=default)
    if draft.get(key) is None:
        draft.note(key, "the file sets no limit on a sample's length, so ours applies. Raise it if samples are cut.")


def carry_prompt_length(entry: Entry, default: int | None, draft: Draft) -> None:
    draft.set("data.max_length", entry.whole(1), entry, default=default)
    limit = "" if draft.get("data.max_length") else " The file sets no limit, so it is left at auto."
    draft.note("data.max_length", f"limits the prompt alone. A longer prompt is left out, never cut.{limit}")
