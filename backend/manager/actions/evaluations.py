"""Scoring a model beside its base or another model, and reading the evaluations that are kept."""

import builtins
import os
import re
from collections.abc import Iterator, Sequence
from numbers import Integral
from pathlib import Path

from trainwright.backend.checkpoints.base.location import run_around
from trainwright.backend.checkpoints.verify.gguf_folder import is_gguf
from trainwright.backend.checkpoints.verify.verification import locate
from trainwright.backend.errors import InputError, RunNotFoundError, refusal
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.lookup import Place, Step, absolute
from trainwright.backend.manager.evaluation.arguments import Arguments, Target
from trainwright.backend.manager.evaluation.kept import all_reports, find_evaluation, reports_of_run
from trainwright.backend.manager.evaluation.rows import EvaluationFilter, EvaluationOrder, EvaluationRows, find_rows
from trainwright.backend.manager.evaluation.spreadsheet import csv_of
from trainwright.backend.manager.evaluation.starting import (
    data_named,
    folder_target,
    job_for,
    metric_named,
    override_named,
)
from trainwright.backend.manager.jobs.control import follow, submit
from trainwright.backend.manager.jobs.folder import JobInfo
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.store.drafts import remove_folder
from trainwright.backend.store.evaluations import EvaluationReport
from trainwright.backend.store.work_dir import is_read_only

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")


class EvaluationActions(JobActions):
    """An `evaluation` argument is its id, which is that of the job that made it, or a unique start or end of that."""

    def evaluate(
        self,
        target: Place,
        data: Place | Sequence[Place] = (),
        *,
        step: Step = None,
        metrics: Sequence[str] = (),
        against: Place | None = None,
        against_step: Step = None,
        max_new_tokens: int | None = None,
        max_rows: int | None = None,
        overrides: Sequence[str] = (),
        cpu: bool = False,
        say: Say = silent,
    ) -> EvaluationReport:
        """Score a run's checkpoint, a model folder or a hub model on `data`, beside its base or the model `against`.

        Without `data`, it takes the run's validation rows. The first of `metrics` decides the verdict. `overrides`
        say how to read the rows, as in a config. It waits for its turn on a device; with `cpu`, for no GPU.
        """
        job = self.evaluate_later(
            target,
            data,
            step=step,
            metrics=metrics,
            against=against,
            against_step=against_step,
            max_new_tokens=max_new_tokens,
            max_rows=max_rows,
            overrides=overrides,
            cpu=cpu,
            share=False,
        )
        return EvaluationReport.model_validate(follow(self._job(job.id), say))

    def evaluate_later(
        self,
        target: Place,
        data: Place | Sequence[Place] = (),
        *,
        step: Step = None,
        metrics: Sequence[str] = (),
        against: Place | None = None,
        against_step: Step = None,
        max_new_tokens: int | None = None,
        max_rows: int | None = None,
        overrides: Sequence[str] = (),
        cpu: bool = False,
        share: bool = True,
    ) -> JobInfo:
        """As `evaluate`, but it returns a job at once. The evaluation is kept under the job's id."""
        for name, limit in (("max_new_tokens", max_new_tokens), ("max_rows", max_rows)):
            if limit is not None and (not isinstance(limit, Integral) or not 0 < limit < 1 << 31):
                raise refusal(name, "must be a whole number, and at least 1.")
        model = self._model_named(target, step, "step")
        if against is None and against_step is not None:  # Another checkpoint of the same run.
            against = target if model.step is None else Path(model.name).name
        asked = Arguments(
            target=model,
            against=None if against is None else self._model_named(against, against_step, "against_step"),
            data=[*dict.fromkeys(map(data_named, [data] if isinstance(data, str | os.PathLike) else data))],
            metrics=[*dict.fromkeys(map(metric_named, [metrics] if isinstance(metrics, str) else metrics))],
            max_new_tokens=max_new_tokens and int(max_new_tokens),
            max_rows=max_rows and int(max_rows),
            overrides=[*map(override_named, [overrides] if isinstance(overrides, str) else overrides)],
            cpu=cpu,
        )
        asked.require_sound()
        return self._describe(submit(self.runs_dir, job_for(asked), asked.model_dump(), share))

    def evaluations(self, run: str | None = None) -> builtins.list[EvaluationReport]:
        """All that are kept, or those of one run's checkpoints, newest first."""
        return all_reports(self.runs_dir) if run is None else reports_of_run(self.runs_dir, self._folder(run))

    def evaluation(self, evaluation: str) -> EvaluationReport:
        """The report of a kept evaluation."""
        return find_evaluation(self.runs_dir, evaluation).report()

    def evaluation_rows(
        self,
        evaluation: str,
        file: int = 0,
        *,
        search: str = "",
        metric: str | None = None,
        order: EvaluationOrder = "worst",
        only: EvaluationFilter = "all",
        offset: int = 0,
        limit: int | None = 50,
    ) -> EvaluationRows:
        """Both models' answers and scores for the rows of one file, which is an index into the report's `files`.

        The worst regressions come first, by `metric` or else the one that decided the verdict. `search` is a phrase
        to find in a row's texts, in any case. `only` keeps the rows that got `worse` or `better`, had an answer
        `cut_off`, or were `seen` or `unseen` in training.
        """
        return find_rows(find_evaluation(self.runs_dir, evaluation), file, search, metric, order, only, offset, limit)

    def evaluation_csv(self, evaluation: str, file: int | None = None) -> Iterator[bytes]:
        """Every row's answers and scores, of all files or of one, as the pieces of a CSV file."""
        return csv_of(find_evaluation(self.runs_dir, evaluation), file)

    def evaluation_arguments(self, job: str) -> Arguments:
        """What an `evaluate_later` was asked, whether or not it has made a report."""
        if (folder := self._job(job)).spec().kind != "evaluate":
            raise refusal(folder.id, "is no evaluation's job.")
        return Arguments.model_validate(folder.arguments())

    def delete_evaluation(self, evaluation: str) -> None:
        """Delete its report and its rows. Its checkpoint's later downloads and exports no longer carry its scores."""
        folder = find_evaluation(self.runs_dir, evaluation, whole=True).folder.path
        if is_read_only(folder.parent):  # One that was made in a read-only workspace lies elsewhere, and can go.
            self._require_writable()
            raise refusal(evaluation, f"is in a folder that is read-only. Make {folder.parent} writable.")
        remove_folder(folder)

    def _model_named(self, place: Place, step: Step, step_key: str) -> Target:
        name = os.fspath(place)
        try:
            path = absolute(name) if name else None
        except InputError:
            if os.sep in name:
                raise
            path = None  # A run's name may begin with ~.
        if path and path.is_dir() and (run := run_around(path)):
            own_step = None if path == run.path else int(locate(path).model.parent.name.rpartition("-")[2])
            if run.path.parent != self.runs_dir:  # A stranger's, whose config and code are not to be trusted.
                return folder_target(Path(self._choose(run, own_step or step).model_dir), None, step_key)
            name, step = run.id, own_step or step
        elif (
            path and path.is_dir() and (os.sep in name or any(path.glob("*config.json")) or not self._is_run(name))
        ) or (path and path.is_file() and is_gguf(path)):
            return folder_target(path, step, step_key)
        elif step is None and _HUB_ID.fullmatch(name) and not (Path(name).parent.exists() or self._is_run(name)):
            return Target(name=name)
        folder = self._folder(name, "no such folder, and no such run")
        return Target(name=str(folder.path), step=self._choose(folder, step).step)

    def _is_run(self, name: str) -> bool:
        try:
            return bool(self._folder(name))
        except RunNotFoundError:
            return False
