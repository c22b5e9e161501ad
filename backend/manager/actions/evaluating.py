"""Scoring a model beside its base, or beside another model."""

import os
import re
import time
from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

from trainwright.backend.checkpoints.base.location import run_around
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.verify.verification import locate
from trainwright.backend.config.loading import is_hub_data
from trainwright.backend.config.tasks import is_custom_metric
from trainwright.backend.errors import InputError, RunNotFoundError, not_utf8, refusal, spelt_out
from trainwright.backend.manager.actions.jobs import JobActions
from trainwright.backend.manager.actions.lookup import Place, Step, absolute
from trainwright.backend.manager.evaluation.arguments import Arguments, Target
from trainwright.backend.manager.jobs.control import follow, submit
from trainwright.backend.manager.jobs.folder import JobInfo, JobSpec
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.needs import need_to_evaluate
from trainwright.backend.paths import user_path
from trainwright.backend.store.evaluations import EvaluationReport
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import first_listed

_HUB_ID = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}")


class EvaluatingActions(JobActions):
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
            data=[*dict.fromkeys(map(_data_named, [data] if isinstance(data, str | os.PathLike) else data))],
            metrics=[*dict.fromkeys(map(_metric_named, [metrics] if isinstance(metrics, str) else metrics))],
            max_new_tokens=max_new_tokens and int(max_new_tokens),
            max_rows=max_rows and int(max_rows),
            overrides=[overrides] if isinstance(overrides, str) else list(overrides),
            cpu=cpu,
        )
        asked.require_sound()
        return self._describe(submit(self.runs_dir, _job_for(asked), asked.model_dump(), share))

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
                return _of_folder(Path(self._choose(run, own_step or step).model_dir), None, step_key)
            name, step = run.id, own_step or step
        elif path and path.is_dir() and (os.sep in name or any(path.glob("*config.json")) or not self._is_run(name)):
            return _of_folder(path, step, step_key)
        elif step is None and _HUB_ID.fullmatch(name) and not (Path(name).parent.exists() or self._is_run(name)):
            return Target(name=name)
        folder = self._folder(name, "no such folder, and no such run")
        return Target(name=str(folder.path), step=self._choose(folder, step).step)

    def _is_run(self, name: str) -> bool:
        try:
            return bool(self._folder(name))
        except RunNotFoundError:
            return False


def _of_folder(path: Path, step: Step, step_key: str) -> Target:
    if step is not None:
        raise refusal(step_key, f"chooses among a run's checkpoints, but {path} is one model. Leave it out.")
    return Target(name=_storable(str(locate(path).model), "target"))


def _storable(text: str, key: str) -> str:
    if spelt_out(text) != text:
        raise refusal(key, not_utf8(text))
    return text


def _data_named(place: Place) -> str:
    if not (name := os.fspath(place)):
        raise refusal("data", "is empty. Give the path of a file of rows.")
    on_hub = is_hub_data(name) and not Path(name.split("/")[0]).exists()
    return name if on_hub else _storable(os.path.normpath(user_path(name).absolute()), "data")


def _metric_named(name: str) -> str:
    file, _, function = name.rpartition(":")
    return _storable(f"{user_path(file).absolute()}:{function}" if is_custom_metric(name) else name, "metric")


def _job_for(asked: Arguments) -> JobSpec:
    target, files = asked.target, [Path(each).name for each in asked.data]
    subject = f"step {target.step:,}" if target.step is not None else target.name
    title = f"Evaluate {subject} on {first_listed(files, 2) if files else 'its validation rows'}"
    spec = JobSpec(kind="evaluate", title=title, created_at=time.time(), step=target.step, work="the evaluation")
    models = [
        Path(each.name) if each.step is None else RunFolder(Path(each.name)).checkpoint(each.step) / MODEL_FOLDER
        for each in filter(None, (target, asked.against))
    ]
    if target.step is not None:
        spec.run_id, spec.holds_checkpoint = Path(target.name).name, True
    spec.model_dir = str(models[0]) if models[0].is_absolute() else None
    spec.uses, spec.device = [*map(str, models), *asked.data], need_to_evaluate(models, asked.cpu).device
    return spec
