"""Seeing data before anything is spent on it: its counts, its lengths, and any row as the model will see it."""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice, pairwise
from pathlib import Path

from pydantic import BaseModel

from trainwright.backend.config.documents import parse_value
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.schema import RunConfig
from trainwright.backend.config.tasks import TaskName
from trainwright.backend.data.formats import count_rows
from trainwright.backend.data.hub import is_excerpt, rows_on_hub
from trainwright.backend.data.reading import Reading
from trainwright.backend.data.rows import DataError, blamed_on, place
from trainwright.backend.data.sources import Files, Found, files_of
from trainwright.backend.data.tokenize.cache import is_small, source_counts
from trainwright.backend.data.tokenize.encoding import EncodedRow, Encoder
from trainwright.backend.data.tokenize.ingestion import OnProgress, SourceCount, SourceReading
from trainwright.backend.data.tokenize.previews import Preview, Previewer
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.preflight.data import PreparedData, character_encoder, layout_of, make_encoder, prepare_data
from trainwright.backend.preflight.data_warnings import data_warnings
from trainwright.backend.preflight.labels import label_counts, rows_with_several
from trainwright.backend.preflight.lora.locating import locate
from trainwright.backend.preflight.models import describe_into, description_folder
from trainwright.backend.preflight.sources import epoch_warnings, find_data, shares
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import SourceShare
from trainwright.backend.units import counted

_COUNTING_SECONDS = 0.2
_SECONDS_FOR_AN_EXACT_COUNT = 1.5
_PIECE_CHARACTERS = 4000
_ROWS_SHOWN = 3


class Bin(BaseModel):
    up_to: int
    rows: int
    cut: bool


class DataReport(BaseModel):
    rows: int
    exact: bool
    """If not, `rows` is scaled up from the start of the data."""
    counts_lines: bool
    """One long text has lines in place of rows."""
    partial: bool
    rows_examined: int
    """All counts below are of this many rows, from the start."""
    shape: str
    task: TaskName
    other_tasks: list[TaskName] = []
    are_prompts: bool = False
    columns: dict[str, str]
    unused_fields: list[str]
    unit: str
    max_length: int | None
    histogram: list[Bin]
    rows_cut: int
    rows_dropped: int
    rows_skipped: int
    duplicates: int
    shared_with_eval: int
    labels: dict[str, int]
    """The number of rows with each, or of words for tags."""
    rows_with_several_labels: int = 0
    words_lost: int = 0
    """Words whose tags are not trained on, most often because they lie past `max_length`."""
    scores: tuple[float, float, float] | None = None
    """The lowest, the mean and the highest."""
    rows_with_images: int = 0
    rows_with_cut_images: int = 0
    """Of `rows_dropped`, those that were left out because an image would have been cut."""
    sources: list[SourceShare] = []
    """Unless `exact`, these are scaled up too."""
    preview: list[Preview]
    warnings: list[Problem]


def survey(config: RunConfig, files: Files, encoder: Encoder, data: PreparedData, row: int | None = None) -> DataReport:
    """`row` counts from 1. Without it, the first few rows are shown."""
    rows, summary, outputs = data.read["train"], data.train.summary, data.summary.outputs
    warnings = data_warnings(config, data, encoder.max_length)
    read = source_counts(rows)
    seconds = _SECONDS_FOR_AN_EXACT_COUNT if is_small(files_of(files["train"])) else _COUNTING_SECONDS
    seconds /= max(1, sum(seen.partial for seen in read))
    counts = [
        _rows_of(source, seen, seconds, config.data.encoding, warnings)
        for source, seen in zip(files["train"], read, strict=True)
    ]
    scales = [count / max(1, seen.rows_read) for (count, _), seen in zip(counts, read, strict=True)]
    limit = encoder.limit(data.summary.most_image_tokens) if encoder.vocabulary.unit == "token" else None
    if row is None or summary.long_text:
        indices = range(min(_ROWS_SHOWN, len(rows))) if row is None else [min(row, len(rows)) - 1]
        shown = [(rows.place(index), rows[index]) for index in indices]
    else:
        shown = [_find_row(config, files["train"], encoder, row)]
    previewer = Previewer(
        encoder.vocabulary.decode, config.task_spec, outputs, limit is not None, most_characters=_PIECE_CHARACTERS
    )
    return DataReport(
        rows=sum(count for count, _ in counts),
        exact=all(exact for _, exact in counts),
        counts_lines=summary.long_text,
        partial=data.partial,
        rows_examined=summary.rows_read,
        shape=summary.shape,
        task=config.task,
        are_prompts=config.task_spec.samples,
        columns=summary.columns,
        unused_fields=summary.unused_fields,
        unit=encoder.vocabulary.unit,
        max_length=limit,
        histogram=_histogram(summary.lengths, limit),
        rows_cut=summary.rows_cut,
        rows_dropped=summary.rows_dropped,
        rows_skipped=summary.rows_skipped,
        duplicates=rows.duplicates,
        shared_with_eval=data.held_out.count_also_in(data.train, "digest") if data.held_out else 0,
        labels=label_counts(rows, outputs),
        rows_with_several_labels=rows_with_several(rows, outputs),
        words_lost=summary.words_lost,
        scores=None if (scores := rows.scores) is None else (scores.min(), scores.mean(), scores.max()),
        rows_with_images=int((rows.image_counts > 0).sum()),
        rows_with_cut_images=summary.rows_with_cut_images,
        sources=shares(files["train"], data.train, scales),
        preview=[each for where, encoded in shown for each in previewer.previews(where, encoded)],
        warnings=warnings,
    )


def _rows_of(
    source: Found, seen: SourceCount, seconds: float, encoding: str | None, warnings: list[Problem]
) -> tuple[int, bool]:
    """Those that a run would read, and whether that is exact."""
    most = source.item.max_rows
    if seen.rows == most:
        return seen.rows_read, True
    count, exact = _count(source.files, seconds, encoding) if seen.partial else (seen.rows_read, True)
    for excerpt in filter(is_excerpt, source.files):
        fetched, stated = count_rows(excerpt, math.inf)[0], rows_on_hub(excerpt)
        count, exact = count + (stated or fetched) - fetched, exact and bool(stated)
        if not stated:
            message = f"only the first {fetched:,} rows were fetched, and the hub does not say how many there are."
            warnings.append(Problem("data.train", message))
    if most and seen.rows:
        count = min(count, most * seen.rows_read // seen.rows)
    return max(count, seen.rows_read), exact


def _count(files: Sequence[Path], seconds: float, encoding: str | None) -> tuple[int, bool]:
    some = files[:8]
    counts = [count_rows(file, seconds / len(some), encoding) for file in some]
    scale = sum(file.stat().st_size for file in files) / sum(file.stat().st_size for file in some)
    return round(scale * sum(count for count, _ in counts)), some == files and all(exact for _, exact in counts)


def _histogram(lengths: Mapping[int, int], max_length: int | None) -> list[Bin]:
    """Two bins to each doubling, or more where the lengths are alike, laid so that one ends at `max_length`."""
    shortest, longest, limit = max(1, min(lengths)), max(1, *lengths), max_length or 1024
    bins = 2 if longest > 4 * shortest else 4 if longest > 2 * shortest else 12
    steps = range(math.floor(bins * math.log2(shortest / limit)), math.ceil(bins * math.log2(longest / limit)) + 2)
    edges = sorted({round(limit * 2 ** (step / bins)) for step in steps})
    edges = [-1, *(edge for before, edge in pairwise([0, *edges]) if edge >= shortest and before < longest)]
    return [
        Bin(
            up_to=high,
            rows=sum(count for length, count in lengths.items() if low < length <= high),
            cut=high > (max_length or high),
        )
        for low, high in pairwise(edges)
    ]


def _find_row(config: RunConfig, sources: Sequence[Found], encoder: Encoder, number: int) -> tuple[str, EncodedRow]:
    """From the file itself, so that it may lie past what has been tokenised, or be one that is left out."""
    passed = 0
    for source in sources:
        wanted = source.item.max_rows
        for file in source.files:
            with (
                blamed_on("data.train"),
                source.advised(),
                closing(encoder.images),
                SourceReading(file, config.data.encoding, wanted) as reading,
            ):
                layout = reading.layout(config.variant, source.columns)
                for row in islice(reading.rows(), min(number - passed - 1, sys.maxsize), None):
                    try:
                        rendered = encoder.render(layout.example(row), source.images_of(file))
                    except DataError as error:
                        raise DataError(f"{place(file, row.line)}: {error}") from None
                    return place(file, row.line), [*encoder.encode([(row, rendered)]), *encoder.finish()][0]
            passed += reading.rows_read
            if (wanted := wanted and max(0, wanted - reading.rows_read)) == 0:
                break
    raise refusal("row", f"the data has {counted(passed, 'row')}. Choose one of those.")


def field_names(data: str, encoding: str | None, cache: Path, runs_dir: Path) -> list[str]:
    """Those of each source's first rows, whether or not they fit a shape; none if the data cannot be read."""
    config = load_config({"task": "sft", "model.name": "none"}, [f"data.train={data}"]).config
    names: list[str] = []
    for source in find_data(config.data, ["train"], runs_dir, cache, excerpt=True).files.get("train", ()):
        with suppress(DataError), Reading(source.files[0], encoding) as reading:
            names += reading.sample().names
    return list(dict.fromkeys(names))


def _is_beside_the_data(problem: Problem, is_task_known: bool) -> bool:
    """Rows can be looked at before their rewards or their teacher are named."""
    return problem.key in ("grpo.rewards", "distill.teacher") or (problem.key == "data.packing" and not is_task_known)


def examine_data(
    data: str | Sequence[object],
    overrides: Sequence[str],
    cache: Path,
    row: int | None,
    whole: bool,
    progress: OnProgress | None,
    runs_dir: Path,
) -> DataReport:
    """With no `task` among the overrides, the rows decide it; with no `model.name`, characters stand in for tokens."""
    began = time.monotonic()
    given = {override.partition("=")[0] for override in overrides}

    sources = data
    if isinstance(data, str) and data.startswith(("[", "{")) and not os.path.lexists(data):
        sources = parse_value("data.train", data)

    def loaded(task: TaskName, is_known: bool = True) -> RunConfig:
        result = load_config({"task": task, "model.name": "none", "data.train": sources}, overrides)
        if problems := [each for each in result.problems if not _is_beside_the_data(each, is_known)]:
            raise InputError(*problems)
        return result.config

    config = loaded("sft", is_known="task" in given)
    search = find_data(config.data, list(config.data.by_split), runs_dir, cache, excerpt=not whole)
    if search.errors:
        raise InputError(*search.errors)
    files = search.files
    with blamed_on("data.train"):
        layout = layout_of(files["train"][0], config.variant if "task" in given else None, config)
    config = config if "task" in given else loaded(layout.shape.tasks[0])
    if "model.name" in given:
        source, found = locate(config.model)
        adapter = found.folder if found else None
        describe_into(folder := description_folder(source, config, cache, adapter), source, config, adapter)
        encoder = make_encoder(config, folder, read_description(folder))
    else:
        encoder = character_encoder(config, layout.name == "text")
    prepared = prepare_data(config, files, encoder, cache, not whole, progress, began)
    report = survey(config, files, encoder, prepared, row)
    report.other_tasks = list(layout.other_tasks)
    report.warnings[:0] = search.warnings
    if "model.name" in given:
        report.warnings += epoch_warnings(config, prepared.summary, encoder.max_length)
    if question := layout.question:
        report.warnings.insert(0, files["train"][0].fitted(Problem("data.columns", str(question), question.fix)))
    return report
