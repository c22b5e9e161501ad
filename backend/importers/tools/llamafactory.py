"""LLaMA-Factory's training configs, and its `dataset_info.json`, which says what the names in them stand for."""

from trainwright.backend.importers.draft import Draft, Entry, read_entries
from trainwright.backend.importers.settings import datasets, images, lora, model
from trainwright.backend.importers.settings.datasets import Dataset
from trainwright.backend.importers.tools.trainer import Dialect, carry_beta, carry_trainer, lose_method

_STAGES = {"pt": "pretrain", "sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto"}
_PAIR_LOSSES = {"sigmoid": "dpo", "orpo": "orpo"}
_OPPOSITES = {"data.shuffle": "disable_shuffling", "compute.activation_checkpointing": "disable_gradient_checkpointing"}
_FILE = "dataset_info.json"
_USUAL_TAGS = {"from", "value", "human", "gpt", "role", "content", "user", "assistant", "system"}
_USUAL_TAGS |= {"observation", "function_call", "tool"}


def carry(root: Entry, draft: Draft, given_lists: list[Entry]) -> None:
    _task(root, draft)
    carry_beta(root["pref_beta"], draft)
    _model(root, draft)
    train, held_out = _named_datasets(root, draft, given_lists)
    _interleave(root, train, draft)
    datasets.carry_datasets(train, held_out, draft)
    images.carry_llamafactory(root, draft, any("images" in dataset.columns for dataset in train))
    datasets.carry_held_out_share(root["val_size"], draft)
    draft.set("data.max_length", root["cutoff_len"].whole(1), root["cutoff_len"], default=2048)
    datasets.carry_packing(root["neat_packing" if root["neat_packing"].switch() else "packing"], draft, by_default=True)
    for key, name in _OPPOSITES.items():
        if (disabled := root[name].switch()) is not None:
            draft.set(key, not disabled, root[name])
    if root["pure_bf16"].switch():
        draft.set("compute.precision", "bf16", root["pure_bf16"])
        draft.note("pure_bf16", "trained weights keep an fp32 copy here, which needs more memory.")
    carry_trainer(root, draft, Dialect())
    _method(root, draft)


def _task(root: Entry, draft: Draft) -> None:
    stage, loss = root["stage"], root["pref_loss"]
    task = _STAGES.get(stage.word() if stage.given else "sft")
    if task is None:
        lose_method(stage, draft)
    elif task != "dpo" or not loss.given:
        draft.set("task", task, stage)
    elif loss.word() in _PAIR_LOSSES:
        draft.set("task", _PAIR_LOSSES[loss.word()], stage, loss)
    else:
        lose_method(loss, draft)
        stage.drop("names no task of ours with this pref_loss.")


def _model(root: Entry, draft: Draft) -> None:
    model.carry_model(root["model_name_or_path"], root["model_revision"], draft)
    model.carry_chat_template(root["template"], draft)
    _thinking(root["enable_thinking"], draft)
    model.carry_attention(root["flash_attn"], draft)
    draft.set("model.from_scratch", root["train_from_scratch"].switch(), root["train_from_scratch"])
    bits, method = root["quantization_bit"], root["quantization_method"]
    if bits.whole() in (4, 8):
        draft.set("model.quantize", f"{bits.whole()}bit", bits)
        why = "has no counterpart: model.quantize chooses only the number of bits."
        draft.lose_unless(method.word() in ("bnb", "bitsandbytes"), method, why)
    elif bits.whole():
        draft.lose(bits, "has no counterpart, so the model is not quantised. Set model.quantize to 4bit or 8bit.")


def _thinking(entry: Entry, draft: Draft) -> None:
    if draft.get("task") == "pretrain":
        entry.drop("is not used in pre-training.")
    elif (thinks := entry.switch()) is not None:
        draft.set("model.chat_template_kwargs", {"enable_thinking": thinks}, entry)
        if not thinks:
            draft.note(entry.name, "is passed to the chat template, which may still write any reasoning in the rows.")


def _method(root: Entry, draft: Draft) -> None:
    method = root["finetuning_type"]
    if method.word() == "lora" or not method.given:
        method.use()
        lora.carry_sizes(root, draft, "lora_rank", rank=8, alpha=None, dropout=0)
        if root["lora_target"].given:
            lora.carry_targets(root["lora_target"], draft)
        draft.default("lora.targets", "all-linear")
        lora.carry_whole_modules(root["additional_target"], draft)
        return
    lora.drop_unused(root, "is unused unless finetuning_type is lora.")
    why = f"{method.shown} has no counterpart, so this is full fine-tuning. For LoRA, add `lora`."
    draft.lose_unless(method.word() == "full", method, why)


def _named_datasets(root: Entry, draft: Draft, given_lists: list[Entry]) -> tuple[list[Dataset], list[Dataset]]:
    """Those to train on, and those to evaluate on."""
    folder = root["dataset_dir"]
    online = folder.value == "ONLINE"
    lists = [] if online else given_lists or _found(folder)
    if online or (lists and not given_lists):
        folder.use()
    else:
        folder.drop(f"was not used to find {_FILE}.")

    def resolve(source: Entry, name: str) -> Dataset:
        dataset = Dataset([name], [source])
        dataset.limit(root["max_samples"].whole(1), root["max_samples"])
        if listed := next((info[name] for info in lists if info[name].given), None):
            _describe(dataset, source, listed, draft)
        elif not online:
            cause = f"is not in {lists[0].file}" if lists else f"is a name from a {_FILE} that was not found"
            draft.note(source.name, f"{name} {cause}. Put its file or hub id in its place, or import that list too.")
        return dataset

    train, held_out = root["dataset"], root["eval_dataset"]
    return [resolve(train, name) for name in train.names()], [resolve(held_out, name) for name in held_out.names()]


def _interleave(root: Entry, train: list[Dataset], draft: Draft) -> None:
    strategy, shares = root["mix_strategy"], root["interleave_probs"]
    if strategy.word() not in ("interleave_under", "interleave_over") or len(train) < 2:
        return
    try:
        numbers = [float(share) for share in shares.names()] or [1] * len(train)
    except ValueError:
        raise shares.wrong("a list of numbers") from None
    asked = [shares, strategy] if shares.given else [strategy]
    datasets.carry_proportions(train, numbers, strategy.word() == "interleave_over", asked, draft)


def _found(folder: Entry) -> list[Entry]:
    for written in [folder.text()] if folder.given else ["data", "."]:
        if path := folder.locate_file(f"{written}/{_FILE}"):
            return [read_entries(path)]
    return []


def _describe(dataset: Dataset, source: Entry, listed: Entry, draft: Draft) -> None:
    dataset.places = [_place(source, listed, draft)]
    if "[" in (split := listed["split"].text() or "") or "+" in split:
        listed["split"].use()
        datasets.carry_slice(dataset, source, split, draft)
    datasets.carry_sample_count(dataset, listed["num_samples"], draft)
    _columns(dataset, listed, draft.get("task"))
    for entry in (listed["formatting"], listed["ranking"], listed["ms_hub_url"], listed["om_hub_url"]):
        entry.use()
    for entry in dataset.column_sources:
        entry.use()
    for tag in listed["tags"].children():
        if tag.word() in _USUAL_TAGS:
            tag.use()
    if lost := [leaf.name for leaf in listed.left_over() if leaf.given]:
        draft.note(source.name, f"in {_FILE}, nothing here matches {', '.join(lost)}. Check how the rows are read.")


def _place(source: Entry, listed: Entry, draft: Draft) -> str:
    if hub_id := listed["hf_hub_url"].text():
        for name in ("hf_hub_url", "subset", "split", "file_name"):
            listed[name].use()
        return datasets.hub_address(hub_id, listed["subset"].text(), listed["split"].text())
    if file := listed["file_name"].text():
        listed["file_name"].use()
        if path := listed.locate(str(listed.file.parent / file)):
            return str(path)
        draft.note(source.name, f"{file} was not found beside {listed.file.name}. Give its full path.")
        return file
    draft.note(source.name, f"{listed.name} is neither a file nor on the Hugging Face hub. Download it, and name it.")
    return listed.name


def _columns(dataset: Dataset, listed: Entry, task: str | None) -> None:
    columns = listed["columns"]
    if task == "pretrain":
        dataset.add_column("text", columns["prompt"], "instruction")
        return
    if listed["formatting"].word() in ("sharegpt", "openai"):
        dataset.add_column("messages", columns["messages"], "conversations")
    else:
        dataset.add_column("prompt", columns["prompt"], "instruction")
        dataset.add_column("input", columns["query"])
        if not listed["ranking"].switch():
            dataset.add_column("completion", columns["response"], "output")
    for role in ("system", "tools", "chosen", "rejected", "images"):
        dataset.add_column(role, columns[role])
    dataset.add_column("label", columns["kto_tag"])
