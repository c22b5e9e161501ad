"""The process that sends a run's metrics to one tracker. `monitor/trackers.py` starts and feeds it.

Each line of standard input is a step with its values. Standard output gets the cause of a failure, if there is one.
"""

import json
import os
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainwright.backend.config.documents import flattened
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.workers import send

_PROJECT = "trainwright"


def _start(name: str, run: RunFolder, spec: RunSpec, resume_step: int) -> Any:
    """Each is known by the run's id, so a resume finds it again."""
    from accelerate import PartialState, tracking

    PartialState(cpu=True)
    if name == "tensorboard":  # Steps that are trained again replace those of the attempt before.
        tracker = tracking.TensorBoardTracker(name, Path.cwd(), purge_step=resume_step + 1 if resume_step else 0)
    elif name == "wandb":
        project = os.environ.get("WANDB_PROJECT", _PROJECT)
        tracker = tracking.WandBTracker(project, id=run.id, name=spec.name, resume="allow")
    else:
        import mlflow  # type: ignore[import-not-found, unused-ignore]

        tag = f"tags.trainwright_run = '{run.id}'"
        earlier = mlflow.search_runs(filter_string=tag, search_all_experiments=True, output_format="list")
        run_id = earlier[0].info.run_id if earlier else None
        tracker = tracking.MLflowTracker(_PROJECT, run_id=run_id, run_name=spec.name)
    tracker.start()
    if name == "mlflow":
        mlflow.set_tag("trainwright_run", run.id)
    return tracker


def _settings(spec: RunSpec) -> dict[str, Any]:
    """Only those that a resume cannot change, and never the webhook."""
    sections = {"seed", "task", "model", "lora", "preference", "train"}
    config = flattened(spec.config.model_dump(mode="json", include=sections, exclude_none=True))
    return {key: value if isinstance(value, int | float) else str(value) for key, value in config.items()}


def _follow(name: str, run: RunFolder, lines: Iterable[bytes]) -> None:
    spec, resume_step = run.spec(), run.state().resume_step
    (folder := run.path / "trackers").mkdir(exist_ok=True)
    os.chdir(folder)  # Where wandb and MLflow keep their local files.
    tracker = _start(name, run, spec, resume_step)
    if resume_step == spec.inherited_steps:
        tracker.store_init_configuration(_settings(spec))
    for line in lines:
        step, values = json.loads(line)
        tracker.log(values, step=step)
    tracker.finish()


def main(folder: str, name: str) -> None:
    os.nice(5)
    try:
        if find_spec(name):
            _follow(name, RunFolder(Path(folder).absolute()), sys.stdin.buffer)
            return
        cause = f"it is not installed (`pip install {name}`)"
    except Exception as error:  # A tracker can fail in any way.
        cause = f"it failed ({type(error).__name__}: {' '.join(str(error).split()):.300})"
    send(cause.encode())
    os._exit(1)  # A failed tracker's own handlers for the exit may hang too.
