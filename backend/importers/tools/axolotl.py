"""Axolotl's configs."""

import math

from trainwright.backend.importers.draft import Draft, Entry, printable
from trainwright.backend.importers.leftovers import LIGER, UNKNOWN, note_changes, other_plugins
from trainwright.backend.importers.settings import datasets, distill, grpo, images, lora, model, rewards, sampling
from trainwright.backend.importers.settings.datasets import Dataset
from trainwright.backend.importers.tools.trainer import Dialect, carry_beta, carry_trainer, lose_method

_DIALECT = Dialect(
    per_device_key="micro_batch_size",
    epochs_key="num_epochs",
    schedule_key="lr_scheduler",
    optimizer_key="optimizer",
    per_device=1,
    epochs=1,
    learning_rate=None,
    schedule="cosine",
    warms_up_unasked=True,
    round_warmup=math.floor,
)
_FIELDS = {
    "field_messages": "messages",
    "field_prompt": "prompt",
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_completion": "completion",
    "field_system": "system",
    "field_tools": "tools",
    "field_chosen": "chosen",
    "field_rejected": "rejected",
    "field_label": "label",
    "field": "text",
    "text_column": "text",
}
_TEXT_TYPES = ("completion", "pretrain")
_KERNEL_SWITCHES = {"flash_attention": "flash", "eager_attention": "eager", "sdp_attention": "auto"}


def carry(root: Entry, draft: Draft) -> None:
    _task(root, draft)
    _objective(root, draft)
    _model(root, draft)
    _data(root, draft)
    carry_trainer(root, draft, _DIALECT)
    _adapter(root, draft)
    images.carry_axolotl(root, draft)
    _plugins(root["plugins"], draft)
    draft.lose(root["batch_size"], "means different things in Axolotl's versions. Check train.batch_size.")
    for size in (root["tensor_parallel_size"], root.first("context_parallel_size", "sequence_parallel_degree")):
        if (size.whole() or 1) > 1:
            draft.lose(size, "has no counterpart. In train.batch_size, count each such group of processes as one.")
    if root["saves_per_epoch"].number() == 1:
        draft.set("checkpoint.every_epochs", 1, root["saves_per_epoch"])
    else:
        root["saves_per_epoch"].drop("gives no number of steps without the data. Set checkpoint.every_steps.")
    root["evals_per_epoch"].drop("gives no number of steps without the data. Set eval.every_steps.")


def _objective(root: Entry, draft: Draft) -> None:
    section = root["trl"]
    beta = section["beta"] if section["beta"].given else root.first("rl_beta", "dpo_beta", "orpo_alpha")
    if draft.get("task") == "grpo":
        grpo.carry_grpo(section, beta, None, draft)
        rewards.carry_rewards(section, draft, lists_models=True)
        sampling.drop_engines(root)
        return
    carry_beta(beta, draft)
    if draft.get("task") == "distill":
        distill.carry_axolotl(root, draft)


def _plugins(plugins: Entry, draft: Draft) -> None:
    if not isinstance(plugins.value, list):
        return
    others = other_plugins(plugins)
    has_liger = len(others) < len(plugins.value)
    if draft.get("task") == "distill":
        others = [name for name in others if not name.endswith(".KDPlugin")]
    if has_liger and others:
        plugins.drop(printable(f"LigerPlugin {LIGER} The rest, {', '.join(others):.200}, {UNKNOWN}"))
    elif has_liger and other_plugins(plugins):
        plugins.drop(f"LigerPlugin {LIGER}")
    elif not (has_liger or others):
        plugins.use()


def _task(root: Entry, draft: Draft) -> None:
    method, loss = root["rl"], root["dpo_loss_type"]
    kinds = [section["type"] for section in root["datasets"].sections()]
    if root["process_reward_model"].switch():
        lose_method(root["process_reward_model"], draft)
    elif method.word() == "dpo" and loss.names() not in ([], ["sigmoid"]):
        lose_method(loss, draft)
    elif method.word() in ("dpo", "orpo", "kto"):
        draft.set("task", method.word(), method, loss)
    elif method.word() == "grpo":
        draft.set("task", "grpo", method)
    elif method.given and method.word() not in ("false", "none"):
        lose_method(method, draft)
    elif root["kd_trainer"].switch():
        draft.set("task", "distill", root["kd_trainer"])
    elif root["reward_model"].switch():
        draft.set("task", "reward", root["reward_model"])
    elif root["pretraining_dataset"].given or (kinds and all(kind.word() in _TEXT_TYPES for kind in kinds)):
        draft.default("task", "pretrain")
    else:
        draft.default("task", "sft")


def _model(root: Entry, draft: Draft) -> None:
    model.carry_model(root["base_model"], root.first("revision_of_model", "model_revision"), draft)
    model.carry_quantization(root, draft)
    model.carry_attention(root["attn_implementation"], draft)
    for name, kernel in _KERNEL_SWITCHES.items():
        if root[name].switch():
            draft.set("compute.attention", kernel, root[name])
    draft.set("model.from_scratch", root["reinit_weights"].switch(), root["reinit_weights"])
    _chat_template(root, draft)
    model.carry_template_arguments(root["chat_template_kwargs"], draft)


def _chat_template(section: Entry, draft: Draft) -> None:
    name, jinja = section["chat_template"], section["chat_template_jinja"]
    if jinja.given and name.word() in ("", "jinja"):
        name.use()
        model.carry_chat_template(jinja, draft)
    elif name.word() == "tokenizer_default":
        name.use()
    else:
        model.carry_chat_template(name, draft)


def _data(root: Entry, draft: Draft) -> None:
    listed = root.first("pretraining_dataset", "datasets")
    if isinstance(listed.value, str):
        train = [Dataset([datasets.place(listed, listed.text() or "", draft)], [listed])]
    else:
        train = [_dataset(section, draft) for section in listed.sections()]
    datasets.carry_datasets(train, [_dataset(section, draft) for section in root["test_datasets"].sections()], draft)
    datasets.carry_held_out_share(root["val_set_size"], draft)
    datasets.carry_packing(root["sample_packing"], draft)
    if draft.samples:
        sampling.carry_prompt_length(root.first("max_prompt_len", "sequence_len"), 512, draft)
        return
    draft.set("data.max_length", root["sequence_len"].whole(1), root["sequence_len"], default=512)
    if root["excess_length_strategy"].word() == "truncate":
        root["excess_length_strategy"].use()
    elif draft.get("task") != "pretrain":
        draft.note("data.max_length", "Axolotl leaves longer rows out. Here they are cut to this length, and counted.")


def _dataset(section: Entry, draft: Draft) -> Dataset:
    split = section.first("split", "train_on_split")
    dataset = datasets.described(section["path"], section["name"], split, section["data_files"], draft)
    if shards := section["shards"].whole(1):  # One of them, after a shuffle.
        dataset.weigh(1 / shards, section["shards"])
        section["shards"].use()
    kind = section["type"]
    # A custom prompt format lists its fields under `type`.
    for fields in (section, kind):
        for name, role in _FIELDS.items():
            dataset.add_column(role, fields[name])
    if dataset.columns.keys() & {"prompt", "input", "completion"} and draft.get("task") in ("sft", "distill"):
        dataset.columns = {"prompt": "instruction", "completion": "output"} | dataset.columns
    if "messages" in dataset.columns and draft.get("task") in ("dpo", "orpo"):
        dataset.columns = dataset.columns | {role: dataset.columns.get(role, role) for role in ("chosen", "rejected")}
    _prompt_format(kind, draft)
    _turns(section, draft)
    _chat_template(section, draft)
    note_changes(section, draft)
    section["ds_type"].drop("is read from the file itself.")
    return dataset


def _prompt_format(kind: Entry, draft: Draft) -> None:
    word = kind.word()
    if "chat_template" in word or (word in _TEXT_TYPES and draft.get("task") == "pretrain"):
        kind.use()
    elif word in _TEXT_TYPES:
        draft.lose(kind, "is plain text, which cannot be mixed with chats. Train on it apart, with task pretrain.")
    elif draft.samples and "." in word:
        draft.lose(
            kind,
            f"{kind.shown} is code that rewrites each row, and is never run. Save the rows as it makes them, or name "
            "the fields in data.columns.prompt and data.columns.completion.",
        )
    elif kind.given:
        why = (
            "is a prompt format of Axolotl's. Here rows are recognised by their columns and written with the model's "
            "chat template, so prompts will differ. If the model has none, set model.chat_template."
        )
        if kind.children():
            draft.note(kind.name, why)
        else:
            draft.lose(kind, f"{kind.shown} {why}")


def _turns(section: Entry, draft: Draft) -> None:
    """Keys that are carried only where they describe the usual turns."""
    usual = {"role": ("role", "from"), "content": ("content", "value")}
    for part, names in usual.items():
        for entry in (section["message_property_mappings"][part], section[f"message_field_{part}"]):
            why = f'has no counterpart. Rename that field of each turn to "{part}".'
            draft.lose_unless(entry.value in names, entry, why)
    for entry in section["roles"].children():
        role = entry.path[-1]
        known = {role, {"user": "human", "assistant": "gpt"}.get(role)}
        why = f'has no counterpart. Rename those roles to "{role}" in the rows.'
        draft.lose_unless(set(entry.names()) <= known, entry, why)
    for entry, ours in ((section["roles_to_train"], ({"assistant"}, {"gpt"})), (section["train_on_eos"], ({"turn"},))):
        why = "has no counterpart: each reply is trained on, with its end-of-turn token."
        draft.lose_unless(set(entry.names()) in ours, entry, why)


def _adapter(root: Entry, draft: Draft) -> None:
    adapter, linear, targets = root["adapter"], root["lora_target_linear"], root["lora_target_modules"]
    if adapter.word() not in ("lora", "qlora"):
        lora.drop_unused(root, "is unused unless adapter is lora or qlora.")
        draft.lose(adapter, f"{adapter.shown} has no counterpart, so this is full fine-tuning. For LoRA, add `lora`.")
        return
    adapter.use()
    if adapter.word() == "qlora":
        draft.set("model.quantize", "4bit", adapter)
        if root["load_in_4bit"].switch() is False:
            draft.lose(root["load_in_4bit"], "is off, yet qlora means 4 bits. Check model.quantize.")
    # Axolotl has no default rank or alpha of its own. These are peft's.
    lora.carry_sizes(root, draft, "lora_r", rank=8, alpha=8, dropout=0)
    lora.carry_whole_modules(root["lora_modules_to_save"], draft)
    lora.carry_parameters(root["lora_target_parameters"], draft)
    if not linear.switch():
        linear.use()
        lora.carry_targets(targets, draft)
        return
    draft.set("lora.targets", "all-linear", linear)
    if any("embed" in name or "lm_head" in name for name in targets.names()):
        draft.lose(targets, "adds embeddings or the output head, which all-linear leaves out. Check lora.targets.")
    else:
        targets.drop("adds nothing to lora_target_linear.")
