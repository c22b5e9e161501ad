"""Where the rows are, which columns hold what, and how many are held out."""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from trainwright.backend.importers.draft import Draft, Entry

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst"}
_FILE_READERS = ("json", "csv", "parquet", "text", "arrow")
_USUAL_NAMES = {
    "messages": ("messages", "conversations"),
    "prompt": ("prompt", "instruction"),
    "completion": ("completion", "output"),
}
_MIXED_PAIRS = (("prompt", "output"), ("instruction", "completion"))


@dataclass
class Dataset:
    places: list[str]
    sources: list[Entry]
    columns: dict[str, str] = field(default_factory=dict)
    """By our roles."""
    column_sources: list[Entry] = field(default_factory=list)

    def add_column(self, role: str, entry: Entry, default: str | None = None) -> None:
        if name := entry.text() or default:
            self.columns[role] = name
            self.column_sources.append(entry)


def place(source: Entry, written: str, draft: Draft, config: str | None = None, split: str | None = None) -> str:
    """A full path or a hub address. What is neither stays as written, so that the run is refused rather than short."""
    if path := source.locate(written):
        if path.is_dir() and (config or split):
            draft.note(source.name, f"every file in {path} is read, whatever its split. Name the files you want.")
        return str(path)
    if _HUB_ID.fullmatch(written) and PurePath(written).suffix.lower() not in _FILE_SUFFIXES:
        return hub_address(source, written, draft, config, split)
    draft.note(source.name, f"{written} was not found. Give its full path, or its hub id as owner/name.")
    return written


def hub_address(source: Entry, name: str, draft: Draft, config: str | None, split: str | None) -> str:
    if split and (whole := re.split(r"[\[+]", split)[0]) != split:
        draft.note(source.name, f"the split {split} cannot be cut or joined here, so all of {whole} is used.")
        split = whole
    return name + (f":{config}" if config and config != "default" else "") + (f"#{split}" if split else "")


def described(path: Entry, config: Entry, split: Entry, files: Entry, draft: Draft) -> Dataset:
    """From the arguments of `datasets.load_dataset`, as Axolotl and TRL list them."""
    written = path.text()
    if not written:
        raise path.wrong("a file or a hub id")
    if files.given and not files.children() and (written in _FILE_READERS or path.locate(written)):
        names = [name if files.locate(name) else f"{written}/{name}" for name in files.names()]
        names = files.names() if written in _FILE_READERS else names
        return Dataset([place(files, name, draft) for name in names], [path, files])
    draft.lose(files, f"single files of {written} cannot be chosen. Download them, and name them in data.train.")
    return Dataset([place(path, written, draft, config.text(), split.text())], [path, config, split])


def carry_datasets(train: list[Dataset], held_out: list[Dataset], draft: Draft) -> None:
    for key, datasets in (("data.train", train), ("data.eval", held_out)):
        if places := [place for dataset in datasets for place in dataset.places]:
            sources = [source for dataset in datasets for source in dataset.sources]
            draft.set(key, places if len(places) > 1 else places[0], *sources)
    _columns(train + held_out, draft)


def _columns(datasets: list[Dataset], draft: Draft) -> None:
    sources = [source for dataset in datasets for source in dataset.column_sources]
    unusual = [dataset for dataset in datasets if not _recognised(dataset.columns)]
    if not unusual:
        for source in sources:
            source.use()
    elif all(dataset.columns == unusual[0].columns for dataset in datasets):
        for role, name in unusual[0].columns.items():
            # Beside a chosen and a rejected reply, the messages are the prompt.
            ours = "prompt" if role == "messages" and "chosen" in unusual[0].columns else role
            draft.set(f"data.columns.{ours}", name, *sources, *unusual[0].sources)
    else:
        for source in sources:
            source.drop("differs between data sets, and data.columns holds for all of them.")
        for dataset in unusual:
            wanted = ", ".join(f"{name} to {role}" for role, name in dataset.columns.items() if name != role)
            draft.note("data.columns", f"cannot differ between data sets. In {dataset.places[0]}, rename {wanted}.")


def _recognised(columns: dict[str, str]) -> bool:
    usual = all(name in _USUAL_NAMES.get(role, (role,)) for role, name in columns.items())
    return usual and (columns.get("prompt"), columns.get("completion")) not in _MIXED_PAIRS


def carry_held_out_share(size: Entry, draft: Draft) -> None:
    """The other tools hold nothing out unless asked; we would."""
    share = size.number() or 0
    if draft.get("data.eval"):
        size.drop("is unused beside evaluation data.")
    elif share < 1:
        draft.set("data.eval_fraction", share, size)
    else:
        draft.lose(
            size,
            f"counts rows, and we take a share: 5%, at most 500 rows, unless set. Set data.eval_fraction to {share} "
            "divided by the number of rows.",
        )


def carry_packing(entry: Entry, draft: Draft) -> None:
    packs, pretrains = entry.switch(), draft.get("task") == "pretrain"
    if packs == pretrains:
        entry.use()
    elif packs:
        draft.lose(
            entry,
            "there a batch counted packs of several examples; here train.batch_size counts examples, so steps are "
            "smaller and more. Multiply it by the examples that fit in data.max_length.",
        )
    else:
        draft.lose(entry, "has no counterpart: pre-training always cuts text into rows of data.max_length.")
