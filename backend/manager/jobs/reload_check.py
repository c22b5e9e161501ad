"""The third level of verification: a fresh process loads a model, in its turn for a device."""

import time
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.checkpoints.base.identity import change_in
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Finding, Job, Recorded, read_recorded
from trainwright.backend.checkpoints.side_files import (
    identity_of,
    kept_behaviour,
    kept_verdict,
    record_behaviour,
    verify_and_record,
    was_touched,
)
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.checkpoints.verify.reloading import has_run, judged, not_run
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.errors import InputError, TrainwrightError, refusal
from trainwright.backend.manager.jobs import side_process
from trainwright.backend.manager.scheduling.leases import Say, silent
from trainwright.backend.manager.scheduling.needs import need_to_load
from trainwright.backend.workers import start_detached


class NoBaseError(TrainwrightError):
    """Its message is the end of a sentence."""


def base_of(recorded: Recorded) -> Path:
    """The model that training began from, if it is on this machine and still the same."""
    source = recorded.base
    if source is None:
        raise NoBaseError("it was trained from scratch")
    if (folder := base_folder(source.name, source.revision)) is None:
        step = f"run `hf download {source.name} --revision {source.revision}`" if source.revision else "put it back"
        raise NoBaseError(f"its base model, {source.name}, is not on this machine; {step}")
    if change := change_in(source):
        raise NoBaseError(f"its base model, {source.name}, {change}; restore it")
    return folder


def check_folder(
    root: Path,
    model: Path,
    base: Path | None = None,
    say: Say = silent,
    give_up: Callable[[], bool] = lambda: False,
    cpu: bool = False,
    in_job: bool = False,
) -> Verdict:
    """Only the third level, of a model folder that has passed the other two."""
    if not (model / OUTPUTS_FILE).exists():
        return not_run("It needs outputs recorded from the live model, which only Trainwright's own folders hold.")
    try:
        recorded = read_recorded(model)
        base = base or base_of(recorded) if (model / ADAPTER_FILE).exists() else None
    except NoBaseError as error:
        return judged(Finding(obstacle=str(error)))
    except InputError as error:
        return not_run(str(error))
    if recorded.own_code:
        return judged(Finding(obstacle="the model is defined by its own code, which verification never runs"))
    root.mkdir(parents=True, exist_ok=True)
    need = need_to_load("the reload check", model, base, recorded, cpu)
    need.is_allotted = in_job
    finding = side_process.do_when_free(root, Job(model=model, base=base), need, say, give_up)
    return judged(finding or Finding(obstacle="the folder was removed"))


def check_when_free(
    root: Path, checkpoint: Path, base: Path | None = None, say: Say = silent, cpu: bool = False, in_job: bool = False
) -> None:
    """Blocks until the verdict is recorded, or the checkpoint is gone."""
    asked_at, identity = time.time(), identity_of(checkpoint)
    verdict = None if was_touched(checkpoint) else kept_verdict(checkpoint)
    levels = (verdict or verify_and_record(checkpoint)).levels
    if identity is None or any(level.outcome == "failed" for level in levels[:2]):
        return

    def is_needless() -> bool:
        latest = kept_behaviour(checkpoint)
        answered = latest is not None and has_run(latest) and latest.verified_at > asked_at
        return answered or identity_of(checkpoint) != identity

    def tell(status: str) -> None:
        _note_asked(checkpoint, asked_at, status)
        say(status)

    behaviour = check_folder(root, checkpoint / MODEL_FOLDER, base, tell, is_needless, cpu, in_job)
    if base and not behaviour.ok:  # Recorded, it would count as damage, and a resume would pass the checkpoint over.
        raise refusal(
            str(base), "did not give the trained model's outputs. Give the base model that it was trained from."
        )
    # A failure that came from files changing meanwhile is the first level's to name, and ends with their return.
    if behaviour.ok or not was_touched(checkpoint):
        record_behaviour(checkpoint, identity, behaviour)


def check_later(root: Path, checkpoint: Path, cpu: bool = False) -> None:
    _note_asked(checkpoint, time.time(), "It is about to begin.")
    start_detached("reload-check", root, checkpoint, *["cpu"] * cpu)


def _note_asked(checkpoint: Path, asked_at: float, status: str) -> None:
    if identity := identity_of(checkpoint):
        asked = time.strftime("It was asked for on %Y-%m-%d at %H:%M UTC.", time.gmtime(asked_at))
        record_behaviour(checkpoint, identity, not_run(f"{asked} {status}"))


def main(root: str, checkpoint: str, device: str = "") -> None:
    verify_and_record(Path(checkpoint))
    check_when_free(Path(root), Path(checkpoint), cpu=device == "cpu")
