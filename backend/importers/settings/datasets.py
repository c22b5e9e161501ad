"""Where the rows are, which columns hold what, and how many are held out."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

from trainwright.backend.data.formats import count_rows
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.sources import find_files
from trainwright.backend.importers.draft import Draft, Entry

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".gz", ".zst", ".zip", ".tar"}
_FILE_READERS = ("json", "csv", "parquet", "text", "arrow")
_FIRST_ROWS = re.compile(r"(\w+)\[0?:([1-9][\d_]{0,15})(%?)\]")
_COUNTING_SECONDS = 2
_USUAL_NAMES = {
    "messages": ("messages", "conversations"),
    "prompt": ("prompt", "instruction"),
    "completion": ("completion", "output"),
    "images": ("images", "image"),
}
_MIXED_PAIRS = (("prompt", "output"), ("instruction", "completion"))


@dataclass
class Dataset:
    places: list[str]
    sources: list[Entry]
    columns: dict[str, str] = field(default_factory=dict)
    """By our roles."""
    column_sources: list[Entry] = field(default_factory=list)
    weight: float = 1
    max_rows: int | None = None

    def limit(self, rows: int | None, *sources: Entry) -> None:
        if rows:
            self.max_rows = min(rows, self.max_rows or rows)
            self.sources += sources

    def weigh(self, weight: float | None, *sources: Entry) -> None:
        if weight is not None:
            self.weight *= weight
            self.sources += sources

    def rows_in_files(self) -> int | None:
        """None unless they are on this machine. A large file's count is an estimate."""
        if not all(place.startswith("/") for place in self.places):
            return None
        try:
            files = [file for place in self.places for file in find_files(place, "train", Path())]
            return sum(count_rows(file, _COUNTING_SECONDS / len(files))[0] for file in files) or None
        except DataError:
            return None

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
        return hub_address(written, config, split)
    draft.note(source.name, f"{written} was not found. Give its full path, or its hub id as owner/name.")
    return written


def hub_address(name: str, config: str | None, split: str | None) -> str:
    whole = re.split(r"[\[+]", split or "")[0].strip()
    return name + (f":{config}" if config and config != "default" else "") + (f"#{whole}" if whole else "")


def located(source: Entry, written: str, draft: Draft, config: str | None, split: str | None) -> Dataset:
    dataset = Dataset([place(source, written, draft, config, split)], [source])
    carry_slice(dataset, source, split, draft)
    return dataset


def carry_slice(dataset: Dataset, source: Entry, split: str | None, draft: Draft) -> None:
    """Such as `train[:1000]` or `train[:10%]`."""
    if not (first := _FIRST_ROWS.fullmatch((split or "").replace(" ", ""))):
        if split and (whole := re.split(r"[\[+]", split)[0]) != split:
            draft.note(source.name, f"the split {split} cannot be cut or joined here, so all of {whole} is used.")
        return
    count = int(first[2].replace("_", ""))
    if not first[3]:
        dataset.limit(count)
    elif rows := dataset.rows_in_files():
        dataset.limit(max(1, round(rows * count / 100)))
    elif count < 100:
        dataset.weigh(count / 100)
        draft.note(source.name, f"{split} became a weight, which takes a seeded sample in place of the first rows.")


def described(path: Entry, config: Entry, split: Entry, files: Entry, draft: Draft) -> Dataset:
    """From the arguments of `datasets.load_dataset`, as Axolotl and TRL list them."""
    written = path.text()
    if not written:
        raise path.wrong("a file or a hub id")
    if files.given and not files.children() and (written in _FILE_READERS or path.locate(written)):
        names = [name if files.locate(name) else f"{written}/{name}" for name in files.names()]
        names = files.names() if written in _FILE_READERS else names
        dataset = Dataset([place(files, name, draft) for name in names], [path, files])
        if "[" in (split.text() or ""):
            dataset.sources.append(split)
            carry_slice(dataset, path, split.text(), draft)
        return dataset
    draft.lose(files, f"single files of {written} cannot be chosen. Download them, and name them in data.train.")
    dataset = located(path, written, draft, config.text(), split.text())
    dataset.sources += [config, split]
    return dataset


def carry_sample_count(dataset: Dataset, count: Entry, draft: Draft) -> None:
    """So many rows at random, with repeats if there are too few."""
    if not (wanted := count.whole(1)):
        return
    count.use()
    wanted = min(wanted, dataset.max_rows or wanted)
    if (rows := dataset.rows_in_files()) and wanted >= rows:
        dataset.weigh(wanted / rows)
        return
    dataset.limit(wanted)
    draft.note(
        count.name, f"became max_rows: the first {wanted:,} rows, not random ones, and never more than there are."
    )


def carry_proportions(
    datasets: list[Dataset], shares: list[float], repeats: bool, asked: list[Entry], draft: Draft
) -> None:
    """An epoch ends when the first data set runs out or, with `repeats`, the last."""
    if not datasets or len(shares) != len(datasets) or not all(0 <= each < 2**63 for each in shares) or not sum(shares):
        raise asked[0].wrong("one share of at least 0 for each data set")
    counts = [(each.rows_in_files(), each.max_rows) for each in datasets]
    sizes = [min(filter(None, pair), default=0) * each.weight for pair, each in zip(counts, datasets, strict=True)]
    if not all(sizes):
        for entry in asked:
            draft.lose(
                entry,
                "needs each data set's size, which is not known here, so each row is seen once an epoch. Give each "
                "source a weight in proportion to its share divided by its rows; the check shows the result.",
            )
        return
    if not all(rows for rows, _ in counts):
        draft.note(asked[0].name, "became weights, which hold if each data set has as many rows as its max_rows.")
    total = (max if repeats else min)(size / share for size, share in zip(sizes, shares, strict=True) if share)
    for dataset, size, share in zip(datasets, sizes, shares, strict=True):
        dataset.weigh(share * total / size, *asked)


def carry_datasets(train: list[Dataset], held_out: list[Dataset], draft: Draft) -> None:
    columns_differ = _columns(train + held_out, draft)
    for key, datasets in (("data.train", train), ("data.eval", held_out)):
        # Listing a data set again is how these tools show it more often.
        weights: dict[str, float] = {}
        for dataset in datasets:
            own = _by_role(dataset.columns) if columns_differ and not _recognised(dataset.columns) else None
            rows, weight = _amount(dataset, key, draft)
            for place in dataset.places if weight else ():
                item = json.dumps({"path": place, "max_rows": rows, "columns": own})
                weights[item] = weights.get(item, 0) + weight if key == "data.train" else 1
        if items := [_item(weight=float(f"{weight:.9g}"), **json.loads(item)) for item, weight in weights.items()]:
            sources = [source for dataset in datasets for source in dataset.sources]
            draft.set(key, items[0] if len(items) == 1 and isinstance(items[0], str) else items, *sources)


def _amount(dataset: Dataset, key: str, draft: Draft) -> tuple[int | None, float]:
    """The `max_rows` and `weight` of each of its places."""
    rows, weight, name = dataset.max_rows, dataset.weight, dataset.places[0] if dataset.places else ""
    if rows and len(dataset.places) > 1:
        draft.note(key, f"the limit of {rows:,} rows was divided evenly among the files listed with {name}.")
        rows = -(-rows // len(dataset.places))
    if key == "data.eval" and weight not in (0, 1):
        draft.note(key, f"takes no weight, so each row of {name} counts once. Use max_rows for fewer.")
    return rows, weight


def _item(path: str, weight: float, max_rows: int | None, columns: dict[str, str] | None) -> str | dict[str, Any]:
    settings = {"weight": weight != 1 and (int(weight) if weight.is_integer() else weight)}
    given = {name: value for name, value in {**settings, "max_rows": max_rows, "columns": columns}.items() if value}
    return {"path": path, **given} if given else path


def _columns(datasets: list[Dataset], draft: Draft) -> bool:
    """Sets those that all share, or else says that they differ."""
    sources = [source for dataset in datasets for source in dataset.column_sources]
    for source in sources:
        source.use()
    unusual = [dataset for dataset in datasets if not _recognised(dataset.columns)]
    if unusual and any(dataset.columns != unusual[0].columns for dataset in datasets):
        return True
    for role, name in _by_role(unusual[0].columns).items() if unusual else ():
        draft.set(f"data.columns.{role}", name, *sources, *unusual[0].sources)
    return False


def _by_role(columns: dict[str, str]) -> dict[str, str]:
    """Beside a chosen and a rejected reply, the messages are the prompt."""
    return {"prompt" if role == "messages" and "chosen" in columns else role: name for role, name in columns.items()}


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


def carry_packing(entry: Entry, draft: Draft, by_default: bool = False) -> None:
    """`by_default` is whether the tool packs pre-training text unasked."""
    packs = entry.switch()
    if draft.get("task") == "pretrain":
        draft.set("data.packing", packs, entry, default=by_default or None)
    elif packs:
        draft.lose(
            entry,
            "there a batch counted packs of several examples; here train.batch_size counts examples, so steps are "
            "smaller and more. Multiply it by the examples that fit in data.max_length.",
        )
    else:
        entry.use()
