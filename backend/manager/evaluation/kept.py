"""Finding the evaluations that a workspace keeps."""

import contextlib
import fnmatch
import os
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from trainwright.backend.checkpoints.leftovers import ANY_ID
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER, read_manifest
from trainwright.backend.errors import InputError, Problem, RunNotFoundError, refusal
from trainwright.backend.manager.kept_exports import origin_of
from trainwright.backend.store.evaluations import EVALUATIONS_FOLDER, EvaluationFolder, EvaluationReport
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.work_dir import work_dirs

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class KeptEvaluation:
    folder: EvaluationFolder
    run_id: str | None
    """That of the run whose folder it lies in."""

    def report(self) -> EvaluationReport:
        """A copy of a run has copies of its evaluations. Each gets an id of its own, and is about that copy."""
        stored = _stored(self.folder, stamp_of(self.folder.report_file))
        if self.run_id is None or stored.model.run_id in (None, self.run_id):
            return stored.model_copy(update={"id": self.folder.id})
        moved = {
            side: model.model_copy(update={"run_id": self.run_id})
            for side, model in (("model", stored.model), ("base", stored.base))
            if model and model.run_id == stored.model.run_id
        }
        return stored.model_copy(update={"id": f"{self.folder.id}-{self.run_id}", **moved})

    @property
    def id(self) -> str:
        try:
            return self.report().id
        except InputError:  # It can still be named, to be deleted.
            return self.folder.id


def stamp_of(file: Path) -> Stamp | None:
    """For caches. An evaluation never changes, but its files can be damaged or restored."""
    try:
        found = file.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns


@lru_cache(maxsize=2048)
def _stored(folder: EvaluationFolder, _stamp: Stamp | None) -> EvaluationReport:
    return folder.report()


def kept_in(home: Path, run_id: str | None = None) -> list[KeptEvaluation]:
    """`home` may be a project's folder, with an `evaluations/` of its own."""
    try:
        names = os.listdir(f"{home}/{EVALUATIONS_FOLDER}")  # noqa: PTH208  # pathlib is slow for a thousand runs.
    except OSError:
        return []
    ours = fnmatch.filter(names, ANY_ID)
    return [KeptEvaluation(EvaluationFolder(home / EVALUATIONS_FOLDER / name), run_id) for name in ours]


def _kept(root: Path, runs: Iterable[RunFolder]) -> list[KeptEvaluation]:
    loose = [each for home in work_dirs(root) for each in kept_in(home)]
    return loose + [each for run in runs for each in kept_in(run.path, run.id)]


def _reports(kept: Iterable[KeptEvaluation]) -> list[EvaluationReport]:
    found = []
    for each in kept:
        with contextlib.suppress(InputError):  # It is being deleted, is damaged, or a newer release made it.
            found.append(each.report())
    return sorted(found, key=lambda report: -report.created_at)


def all_reports(root: Path) -> list[EvaluationReport]:
    """Newest first, as in each list here."""
    return _reports(_kept(root, run_folders(root)))


def reports_of_run(root: Path, run: RunFolder) -> list[EvaluationReport]:
    return [report for report in _reports(_kept(root, [run])) if report.model.run_id == run.id]


def reports_of_checkpoint(root: Path, run: RunFolder, step: int, saved_at: float) -> list[EvaluationReport]:
    """Without those of an earlier save of that step, which a resume has replaced."""
    return [each for each in reports_of_run(root, run) if each.model.step == step and each.created_at >= saved_at]


def reports_of_export(root: Path, export: Path) -> list[EvaluationReport]:
    """Those of a kept export's own model, which name it by where the workspace was then, and of its checkpoint."""
    ending, found = (export / MODEL_FOLDER).parts[-3:], []
    if origin := origin_of(export.name):
        run, step = RunFolder(root / origin[0]), origin[1]
        found = reports_of_checkpoint(root, run, step, read_manifest(export).created_at)
    found += [each for each in _reports(_kept(root, [])) if Path(each.model.folder).parts[-3:] == ending]
    return sorted({each.id: each for each in found}.values(), key=lambda report: -report.created_at)


def find_evaluation(root: Path, evaluation: str, whole: bool = False) -> KeptEvaluation:
    """The id is only ever compared, never joined to a path. With `whole`, a whole id is no part of a longer one."""
    kept = _kept(root, run_folders(root)) if evaluation else []
    matches = [each for each in kept if evaluation.startswith(each.folder.id) and each.id == evaluation][:1]
    if not matches and not (whole and fnmatch.fnmatchcase(evaluation, ANY_ID)):
        matches = [
            each for each in kept if each.folder.id.startswith(evaluation) or each.folder.id.endswith(evaluation)
        ]
    if len(matches) > 1:
        raise refusal(evaluation, f"matches {len(matches)} evaluations. Give a full id, such as {matches[0].id}.")
    if not matches:
        raise RunNotFoundError(Problem(evaluation, f"no such evaluation in {root}. See `trainwright evaluations`."))
    return matches[0]
