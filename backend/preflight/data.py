"""Reading a run's data through to tokens, and saying what was found."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trainwright.backend.config.schema import RunConfig, TaskName
from trainwright.backend.data.encoding import Encoder
from trainwright.backend.data.rows import DataError, read_rows
from trainwright.backend.data.shapes import recognise
from trainwright.backend.data.tokens import TokenRows, fingerprint, hold_out, tokenise, write_tokens
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.preflight.recipe import held_out_count
from trainwright.backend.store.records import DataFile, DataSummary
from trainwright.backend.text import decode
from trainwright.backend.units import counted

GLANCE_BYTES = 2 << 20
"""A glance reads files up to this size whole, and only the start of larger ones."""
_GLANCE_ROWS = 500


@dataclass(frozen=True)
class PreparedData:
    train: TokenRows
    held_out: TokenRows | None
    summary: DataSummary
    partial: bool


@contextmanager
def blamed_on(key: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise InputError(*(Problem(key, line) for line in str(error).splitlines())) from None


def read_template(config: RunConfig) -> str | None:
    template = config.model.chat_template
    if template is None or "{" in template:
        return template
    try:
        return decode(Path(template).read_bytes())
    except (OSError, ValueError):
        raise refusal(
            "model.chat_template", f"{template} is no readable file. Give Jinja text, or a file of it."
        ) from None


def check_first_row(file: Path, task: TaskName) -> None:
    """What can be said of a file at once, with no tokenizer."""
    for row in islice(read_rows(file), 1):
        try:
            if row.fault:
                raise DataError(row.fault)
            recognise(row.value, task)
        except DataError as error:
            raise DataError(f"{row.place}: {error}") from None


def prepare_data(
    config: RunConfig, files: dict[str, list[Path]], encoder: Encoder, cache: Path, glance: bool
) -> PreparedData:
    """`files` is by config key."""
    partial = glance and sum(file.stat().st_size for group in files.values() for file in group) > GLANCE_BYTES
    read: dict[str, TokenRows] = {}
    records: dict[str, list[DataFile]] = {}
    problems = []
    for key, paths in files.items():
        try:
            with blamed_on(key):
                records[key] = [] if partial else [fingerprint(path) for path in paths]
                read[key] = _first_rows(paths, encoder) if partial else tokenise(records[key], encoder, cache)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    train, held_out = read["data.train"], read.get("data.eval")
    if held_out is None and (count := held_out_count(config, len(train))):
        train, held_out = hold_out(train, count, config.seed)
    dropped = sum(rows.summary.rows_dropped for rows in read.values())
    labels = _labels(train, held_out, partial) if config.task == "classify" else []
    summary = DataSummary(
        labels=labels,
        shape=train.summary.shape,
        train_files=records["data.train"],
        eval_files=records.get("data.eval", []),
        rows_read=sum(map(len, read.values())) + dropped,
        rows_cut=sum(rows.summary.rows_cut for rows in read.values()),
        rows_dropped=dropped,
        train_rows=len(train),
        eval_rows=len(held_out or ()),
        train_tokens=int(train.lengths.sum()),
        target_tokens=int(train.targets.sum()),
        longest_row=max(int(rows.lengths.max()) for rows in read.values()),
    )
    return PreparedData(train, held_out or None, summary, partial)


def _labels(train: TokenRows, held_out: TokenRows | None, partial: bool) -> list[str]:
    """Sorted, so that they do not depend on the order of rows, and so that label 7 is output 7."""
    labels = sorted(train.summary.labels, key=lambda label: (int(label) if label.isdecimal() else math.inf, label))
    unknown = [label for label in held_out.summary.labels if label not in labels] if held_out else []
    if len(labels) < 2 and not partial:
        raise refusal("data.train", f"every row has the label {labels[0]!r}. A classifier needs at least two.")
    if unknown and not partial:
        raise refusal(
            "data.eval", f"no training row has the label {unknown[0]!r}. Mend its spelling, or add such rows."
        )
    return labels


def _first_rows(paths: Sequence[Path], encoder: Encoder) -> TokenRows:
    with tempfile.TemporaryDirectory() as folder:
        write_tokens(paths[:1], encoder, Path(folder), limit=_GLANCE_ROWS)
        return TokenRows.open(Path(folder))  # Its maps outlive the files.


def data_warnings(config: RunConfig, prepared: PreparedData, max_length: int) -> list[Problem]:
    data, warnings = prepared.summary, []
    if prepared.held_out and (shared := prepared.held_out.count_also_in(prepared.train)):
        message = f"{counted(shared, 'row')} also in the training data, which flatters the held-out score. Remove them."
        warnings.append(Problem("data.eval", message))
    if len(data.labels) > max(10, data.train_rows // 2):
        message = (
            f"{counted(len(data.labels), 'label')} for {counted(data.train_rows, 'row')}: too few rows of each. "
            "Check the label column."
        )
        warnings.append(Problem("data.train", message))
    if data.rows_cut:
        message = f"{counted(data.rows_cut, 'row')} cut at {max_length:,} tokens. Raise it to keep their ends."
        warnings.append(Problem("data.max_length", message))
    if data.rows_dropped:
        message = f"{counted(data.rows_dropped, 'row')} left out, being empty or cut before anything that is learned."
        warnings.append(Problem("data.train", message))
    if not data.eval_rows and config.data.eval_fraction != 0:
        message = "too few distinct rows to hold any out, so there will be no evaluation. Add rows, or set data.eval."
        warnings.append(Problem("data.eval_fraction", message))
    return warnings
