"""A run whose own records are damaged: saying so, and rebuilding what can be."""

import contextlib
import os
import shutil
import time

from trainwright.backend.checkpoints.salvage import StandInSpec
from trainwright.backend.store.events import Began
from trainwright.backend.store.files import DamagedRecordError
from trainwright.backend.store.history import History
from trainwright.backend.store.records import RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted


def damage_of(run: RunFolder, state: RunState, spec: RunSpec, history: History, saved: int) -> dict[str, str]:
    """What is wrong, by the file's name. `saved` is the step of the newest checkpoint."""
    damage = {run.spec_file.name: spec.cause} if isinstance(spec, StandInSpec) else {}
    try:
        run.state()
    except DamagedRecordError as error:
        damage[run.state_file.name] = error.cause
    # A power cut, or a copy made during training, loses the last events. A resume goes on without them.
    may_lag = state.status in ("queued", "interrupted") and run.state_file.name not in damage
    resumed_at = (event.step for event in history.timeline if isinstance(event, Began))
    if not may_lag and max(history.furthest, state.metrics_lost_to, *resumed_at) < saved:
        found = f"ends at step {history.furthest:,}" if history.furthest else "holds no step"
        found = found if os.path.exists(run.events_file) else "is missing"
        damage[run.events_file.name] = f"{run.events_file.name} {found}, though step {saved:,} was saved."
    return damage


def explained(run: RunFolder, damage: dict[str, str], state: RunState) -> str:
    if run.spec_file.name in damage:
        advice = "To resume it, restore run.json from a copy. Or start a new run from a checkpoint, or remove it."
    elif run.state_file.name in damage:
        advice = "Resume it, which rebuilds its state from the folder and trains only what is left. Or remove it."
    else:
        advice = "Restore the file; or resume the run, which does without those metrics and trains only what is left."
    earlier = f" Before that: {state.diagnosis}" if state.diagnosis and run.spec_file.name not in damage else ""
    return f"{' '.join(damage.values())} Its whole checkpoints can still be used. {advice}{earlier}"


def lost_metrics(run: RunFolder, steps: int) -> dict[str, str | None]:
    """As one of a run's warnings."""
    message = f"The metrics of {counted(steps, 'step')} are missing from {run.events_file.name}."
    return {message: "The file was cut or damaged. Training does not depend on it."} if steps > 0 else {}


def rebuild(run: RunFolder, history: History, saved: int, finished_at: float | None) -> None:
    """Under the queue lock, for a damaged run that is not active and whose `run.json` is whole."""
    spec, state = run.spec(), run.state_or_guess()
    damage = damage_of(run, state, spec, history, saved)
    if run.state_file.name in damage:
        with contextlib.suppress(FileNotFoundError):  # A slip of the hand may have spoilt one character of it.
            if run.state_file.stat().st_size:
                shutil.copyfile(run.state_file, run.state_file.with_suffix(".damaged"))
        state.attempt = max([state.attempt, *(event.attempt for event in history.timeline)])
        state.queued_at, state.ended_at = spec.created_at, finished_at or time.time()
        state.status = "finished" if finished_at else "stopped"
        run.write_state(state)
    if damage:
        lost = saved if run.events_file.name in damage else state.metrics_lost_to
        message = f"{' '.join(damage.values())} A resume went on with what the folder holds."
        run.note("alert", saved, message, metrics_lost_to=lost)
