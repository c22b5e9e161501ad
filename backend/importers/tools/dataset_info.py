"""LLaMA-Factory's `dataset_info.json`, which says what the names in a config stand for."""

from trainwright.backend.importers.draft import Draft
from trainwright.backend.importers.entries import Entry, read_entries
from trainwright.backend.importers.paths import locate, locate_file
from trainwright.backend.importers.settings.datasets import Dataset, hub_address

_FILE = "dataset_info.json"
_USUAL_TAGS = {"from", "value", "human", "gpt", "role", "content", "user", "assistant", "system"}
_USUAL_TAGS |= {"observation", "function_call", "tool"}


def named_datasets(root: Entry, draft: Draft, given_lists: list[Entry]) -> tuple[list[Dataset], list[Dataset]]:
    """Those to train on, and those to evaluate on."""
    folder = root["dataset_dir"]
    online = folder.value == "ONLINE"
    lists = [] if online else given_lists or _found(folder)
    if online or (lists and not given_lists):
        folder.use()
    else:
        folder.drop(f"was not used to find {_FILE}.")

    def resolve(source: Entry, name: str) -> Dataset:
        if online:
            return Dataset([name], [source])
        if listed := next((info[name] for info in lists if info[name].given), None):
            return _described(source, listed, draft)
        cause = f"is not in {lists[0].file}" if lists else f"is a name from a {_FILE} that was not found"
        draft.note(source.name, f"{name} {cause}. Put its file or hub id in its place, or import that list too.")
        return Dataset([name], [source])

    train, held_out = root["dataset"], root["eval_dataset"]
    return [resolve(train, name) for name in train.names()], [resolve(held_out, name) for name in held_out.names()]


def _found(folder: Entry) -> list[Entry]:
    for written in [folder.text()] if folder.given else ["data", "."]:
        if path := locate_file(folder, f"{written}/{_FILE}"):
            return [read_entries(path)]
    return []


def _described(source: Entry, listed: Entry, draft: Draft) -> Dataset:
    dataset = Dataset([_place(source, listed, draft)], [source])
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
    return dataset


def _place(source: Entry, listed: Entry, draft: Draft) -> str:
    if hub_id := listed["hf_hub_url"].text():
        for name in ("hf_hub_url", "subset", "split", "file_name"):
            listed[name].use()
        return hub_address(source, hub_id, draft, listed["subset"].text(), listed["split"].text())
    if file := listed["file_name"].text():
        listed["file_name"].use()
        if path := locate(listed, str(listed.file.parent / file)):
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
    for role in ("system", "tools", "chosen", "rejected"):
        dataset.add_column(role, columns[role])
    dataset.add_column("label", columns["kto_tag"])
