"""LoRA adapters, which all three training tools hand to peft."""

import re

from trainwright.backend.importers.draft import Draft, Entry

_EMBEDDINGS = {"embed_tokens", "lm_head"}


def carry_sizes(root: Entry, draft: Draft, rank_key: str, rank: int, alpha: int | None, dropout: float) -> None:
    """The numbers are the tool's defaults. An `alpha` of None is twice the rank, as ours is."""
    draft.set("lora.rank", root[rank_key].whole(1), root[rank_key], default=rank)
    alpha = alpha or 2 * draft.get("lora.rank")
    draft.set("lora.alpha", root["lora_alpha"].number(), root["lora_alpha"], default=alpha)
    _dropout(root, dropout, draft)
    for variant in ("dora", "rslora"):
        entry = root.first(f"use_{variant}", f"peft_use_{variant}")
        draft.set(f"lora.{variant}", entry.value if isinstance(entry.value, bool) else None, entry)


def _dropout(root: Entry, usual: float, draft: Draft) -> None:
    entry = root["lora_dropout"]
    asked = usual if entry.number() is None else entry.number()
    if asked and draft.samples:
        # The switch is a source, so that the 0 is not reported as the tool's default.
        draft.set("lora.dropout", 0, entry, root.first("use_peft", "adapter"))
        draft.note("lora.dropout", f"was {asked}, and is 0: a model that learns from its own samples has no dropout.")
    else:
        draft.set("lora.dropout", entry.number(), entry, default=usual)


def carry_targets(entry: Entry, draft: Draft) -> None:
    names = entry.names()
    alone = entry.value[0] if isinstance(entry.value, list) and len(entry.value) == 1 else entry.value
    if names in (["all"], ["all-linear"]):
        draft.set("lora.targets", "all-linear", entry)
    elif not names:
        draft.default("lora.targets", ["q_proj", "v_proj"])
        draft.note(
            "lora.targets",
            "the file names none, which leaves the choice to peft: q_proj and v_proj in Llama and its kin. Check "
            "them for any other model.",
        )
    elif all(re.fullmatch(r"[\w.]+", name) for name in names):
        draft.set("lora.targets", names, entry)
    elif isinstance(alone, str):  # To peft, one text is a regular expression.
        draft.set("lora.targets", alone, entry)
    else:
        draft.lose(entry, "lists patterns, so every linear layer gets an adapter. Join them with | in lora.targets.")


def carry_parameters(entry: Entry, draft: Draft) -> None:
    """peft's `target_parameters`, which is how it adapts stacked experts."""
    if (names := entry.names()) and all("expert" in name for name in names):
        draft.set("lora.experts", True, entry)
        draft.note(entry.name, "became lora.experts, which adapts every matrix of the routed experts in every block.")
    else:
        draft.lose(entry, "has no counterpart: only linear layers and, with lora.experts, experts get adapters.")


def carry_whole_modules(entry: Entry, draft: Draft) -> None:
    names = set(entry.names())
    if names & _EMBEDDINGS:
        draft.set("lora.train_embeddings", True, entry)
        if not names >= _EMBEDDINGS:
            draft.note(entry.name, "names one of embed_tokens and lm_head, but lora.train_embeddings trains both.")
    if others := names - _EMBEDDINGS:
        draft.lose(entry, f"only the embeddings and output head can train whole, not {', '.join(sorted(others))}.")


def drop_unused(root: Entry, why: str) -> None:
    for entry in root.children():
        if entry.path[-1].startswith("lora_") and not entry.reason:
            entry.drop(why)
