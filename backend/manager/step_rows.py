"""What a step trained on. Nothing records its rows: they follow from the run's step plan and its own tokens."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.data.formats import ARCHIVE_SUFFIXES
from trainwright.backend.data.rows import place
from trainwright.backend.data.steps import Masking, masked_counts
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.previews import Preview, Previewer
from trainwright.backend.data.tokenize.spelling import Spelling
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import Problem, RunNotFoundError, refusal
from trainwright.backend.manager.run_config import own_upload
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.manager.run_tokens import change_since, run_tokens
from trainwright.backend.store.events import StepMetrics, StepSamples
from trainwright.backend.store.history import as_steps
from trainwright.backend.store.records import DataFile, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.run_folder.samples import read_samples

RowOrder = Literal["batch", "rare", "trained", "longest", "truncated", "file"]

_UNCHECKED = "has no metrics in the run's history, so its rows could not be checked against its token count."
_ROUGH_LINES = (
    "was made by an earlier release, so a row of a plain text may begin well after the line given. Search the file "
    "for its words."
)


class StepRow(BaseModel):
    place: str
    """Such as "chats.jsonl, line 12"."""
    file: str
    """Its name."""
    path: str | None
    """Of the file, or of the archive that it came in. None if it came in one of several."""
    line: int
    """From 1. In a Parquet, Arrow or Excel file, the row. In a plain text, the line at which the row begins."""
    tokens: int
    trained_tokens: int
    """0 where a label, a score or the model's own samples are trained instead."""
    rare_tokens: int
    """Those that the rest of the data hardly has: of the trained tokens, or of all in a task that has none."""
    truncated: bool
    sequences: list[Preview]


class StepRows(BaseModel):
    run_id: str
    task: str
    step: int
    epoch: int
    """From 1."""
    loss: float | None
    grad_norm: float | None
    checked: bool
    """Whether the step's recorded count of tokens, or of samples, confirms the rows. If not, its metrics are lost."""
    total_rows: int
    tokens: int
    trained_tokens: int
    truncated_rows: int
    """These four count the whole step, whichever of its rows were asked for."""
    rows: list[StepRow]
    notes: list[Problem]
    are_prompts: bool = False
    """For a task that samples. A sequence's `label` is then its row's reference answer."""
    reward: float | None = None


def read_step_rows(
    run: RunFolder, step: int, order: RowOrder, start: int, limit: int | None, thumbnails: bool
) -> StepRows:
    spec, metrics, known = run.spec(), _metrics_of(run, step), run_tokens(run)
    task, (epoch, numbers) = spec.config.task_spec, known.order.rows(step)
    rows = TokenRows.excerpt(run.data("train"), numbers)
    tokens = int(rows.lengths.sum())
    if metrics:
        _confirm(metrics, spec, len(rows), tokens)
    is_masked = task.head == "masked_lm"
    trained = masked_counts(rows.targets) if is_masked else rows.targets
    if is_unmarked := task.rows in ("labelled text", "scored text", "prompt"):
        trained = np.zeros_like(trained)
    rare, judged = _rare_counts(rows, known.common, whole=is_unmarked or task.rows == "tagged words")
    ranked = _ranked(order, rows, trained, rare, judged)
    previewer = Previewer(known.spelling.decode, task, spec.data.outputs, thumbnails=thumbnails)
    origins = _origins(rows.summary.files, spec.data.train_files)

    def shown(at: int) -> StepRow:
        row, file = rows[at], int(rows.table["file"][at])
        if is_masked:
            row = _masked(row, spec, known.spelling, epoch, numbers[at])
        where, origin = _place(rows.summary.files, origins, file, row.line), origins[file]
        return StepRow(
            place=where,
            file=rows.summary.files[file],
            path=origin and own_upload(run.path.parent, origin.path),
            line=row.line,
            tokens=len(row.ids),
            trained_tokens=int(trained[at]),
            rare_tokens=int(rare[at]),
            truncated=row.cut,
            sequences=previewer.previews(where, row),
        )

    page = ranked[start:][:limit]
    used = {origin.path: origin for file in rows.table["file"][page].tolist() if (origin := origins[file])}
    notes = [Problem(f"step {step}", _UNCHECKED)] * (metrics is None)
    notes += [Problem(f"run {run.id}", _ROUGH_LINES)] * (rows.summary.long_text and not rows.summary.exact_lines)
    return StepRows(
        run_id=run.id,
        task=task.name,
        step=step,
        epoch=epoch + 1,
        loss=metrics.loss if metrics else None,
        grad_norm=metrics.grad_norm if metrics else None,
        checked=metrics is not None,
        total_rows=len(rows),
        tokens=tokens,
        trained_tokens=int(trained.sum()),
        truncated_rows=int(rows.table["cut"].sum()),
        rows=[shown(at) for at in page],
        notes=notes + _changes(run, spec, list(used.values())),
        are_prompts=task.samples,
        reward=metrics.reward if metrics else None,
    )


def _confirm(metrics: StepMetrics, spec: RunSpec, rows: int, tokens: int) -> None:
    noun, recorded, planned = "tokens", metrics.tokens, tokens
    if (sampling := spec.config.sampling) and metrics.sampling:  # Its tokens include the answers, which no plan knows.
        noun, recorded, planned = "samples", metrics.sampling.samples, rows * sampling.generations
    if recorded != planned:
        raise refusal(
            f"step {metrics.step}",
            f"trained on {recorded:,} {noun}, but the rows planned for it have {planned:,}, so they are not "
            "shown. Either its task makes its own data, or the run's folder was changed: restore that from a copy.",
        )


def read_step_samples(run: RunFolder, step: int | None) -> StepSamples:
    if not (task := spec_or_stand_in(run).config.task_spec).has_rewards:
        raise refusal(run.id, f"has no best and worst samples, since its task, {task.name}, has no rewards.")
    if step is None:
        # The newest step's line may not be written yet.
        newest = read_history(run).column("step")[-2:][::-1]
        found = next(filter(None, (read_samples(run, int(each)) for each in newest)), None)
    else:
        found = read_samples(run, step) if _metrics_of(run, step) else None  # Or a resume has superseded them.
    if not found:
        raise RunNotFoundError(Problem(run.id, f"has recorded no samples{f' of step {step:,}' if step else ' yet'}."))
    return found


def _metrics_of(run: RunFolder, step: int) -> StepMetrics | None:
    """None for a step that was trained, but whose record is lost or awaits a resumed run's."""
    history = read_history(run)
    if step <= history.furthest and (found := as_steps(history.table[history.column("step") == step], history.sampled)):
        return found[-1]
    last = max([history.furthest, *run.checkpoint_steps()])
    if 0 < step <= last:
        return None
    choice = f"Choose one from 1 to {last:,}." if last else "It has trained none."
    raise RunNotFoundError(Problem(run.id, f"has not trained a step {step}. {choice}"))


def _rare_counts(
    rows: TokenRows, common: NDArray[np.int32], whole: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Of each row, with the number of tokens looked at: the trained ones, unless `whole`."""
    spans = [slice(start, start + length) for start, length in rows.table[["offset", "length"]].tolist()]
    judged = [rows.ids[span] if whole else rows.ids[span][rows.learned[span]] for span in spans]
    is_rare = np.ones(common.max(initial=0) + 2, np.bool_)
    is_rare[common] = False
    rare = [np.count_nonzero(is_rare.take(each, mode="clip")) for each in judged]
    return np.array(rare), np.array([len(each) for each in judged])


def _ranked(
    order: RowOrder, rows: TokenRows, trained: NDArray[np.integer], rare: NDArray[np.int64], judged: NDArray[np.int64]
) -> list[int]:
    """The last key decides first, and rows that tie stay in the order of the batch."""
    keys: dict[RowOrder, list[NDArray[np.generic]]] = {
        "batch": [np.arange(len(rows))],
        # Beyond what the step's share would give a row of its length.
        "rare": [-judged, judged * rare.sum() / max(1, judged.sum()) - rare],
        "trained": [-rows.lengths, -trained],
        "longest": [-rows.lengths],
        "truncated": [-rows.lengths, ~rows.table["cut"]],
        "file": [rows.selection],
    }
    return [int(at) for at in np.lexsort(keys[order])]


def _masked(row: EncodedRow, spec: RunSpec, spelling: Spelling, epoch: int, number: int) -> EncodedRow:
    """As the model saw it in this epoch, with each true token as the tag of what stood in its place."""
    assert spelling.mask_id is not None, "the check refuses a tokenizer that has none"
    ids, places = Masking(spec.config.seed, spelling.mask_id, spelling.size).draw(row, epoch, number)
    answers = [spelling.decode(row.ids[at : at + 1]) for at in sorted(places)]
    return replace(row, ids=ids, learned=np.isin(np.arange(len(ids)), places), tags=answers)


def _origins(names: list[str], recorded: list[DataFile]) -> list[DataFile | None]:
    """For each file that was read, its record. An archive has one record for all of its files."""
    packed = [at for at, file in enumerate(recorded) if file.path.lower().endswith(ARCHIVE_SUFFIXES)]
    if len(names) == len(recorded):
        return [*recorded]
    if not packed:
        return [None] * len(names)
    before, after = recorded[: packed[0]], recorded[packed[-1] + 1 :]
    archive = recorded[packed[0]] if len(packed) == 1 else None
    return [*before, *[archive] * (len(names) - len(before) - len(after)), *after]


def _place(names: list[str], origins: list[DataFile | None], file: int, line: int) -> str:
    """As errors name it, after as much of its path as tells it from other files of that name."""
    name, origin = names[file], origins[file]
    alike = {each.path for other, each in zip(names, origins, strict=True) if other == name and each}
    if not origin or len(alike) < 2:
        return place(Path(name), line)
    path = Path(origin.path).relative_to(os.path.commonpath(alike))
    folders = path.parts[:-1] if path.name == name else path.parts
    return "/".join([*folders, place(Path(name), line)])


def _changes(run: RunFolder, spec: RunSpec, files: list[DataFile]) -> list[Problem]:
    notes = []
    for file in files:
        path = own_upload(run.path.parent, file.path)
        if change := change_since(Path(path), file.sha256, spec.created_at):
            kept = "These are the rows that were trained on, numbered as the file was then."
            notes.append(Problem(path, f"{change} since the run began. {kept}"))
    return notes
