"""Reading a run's folder into what the workspace reports."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.errors import InputError
from trainwright.backend.store.events import Alert, Began, Saved, StepMetrics
from trainwright.backend.store.history import History, HistoryReader
from trainwright.backend.store.records import Notice, RunState
from trainwright.backend.store.run_folder import RunFolder, run_folders
from trainwright.backend.store.summaries import CheckpointInfo, RunInfo
from trainwright.backend.telemetry.host import HOST, rank_process

if TYPE_CHECKING:
    from trainwright.backend.store.index import Index

_RECENT_STEPS = 20
_ALERTS_SHOWN = 20

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=16)
def _history_reader(events: Path, _stamp: float) -> HistoryReader:
    return HistoryReader(events)


def read_history(run: RunFolder) -> History:
    return _history_reader(run.events_file, run.spec_file.stat().st_mtime).read()


def read_run(run: RunFolder) -> RunInfo:
    # The state first: if it says that the run has ended, all that is read after it is final.
    state, spec, history = run.state(), run.spec(), read_history(run)
    running = state.status == "running"
    beats = run.heartbeats(state.attempt) if running else []
    last = history.steps[-1] if history.steps else None
    step, recent = last.step if last else 0, history.steps[-_RECENT_STEPS:]
    seconds = sum(metrics.step_seconds for metrics in recent)
    usable = [info for info in list_checkpoints(run, spec) if info.ok is not False]
    losses = [evaluation.scores.get("loss") for evaluation in history.evaluations]
    alarming = [notice for notice in _timeline(state, history) if notice.kind in ("alert", "stall", "restart")]
    pace = history.pace
    return RunInfo(
        id=run.id,
        name=spec.name,
        status=state.status,
        phase=(beats[0].phase if beats else "starting") if running else None,
        task=spec.config.task,
        model=spec.model.name,
        method="lora" if spec.recipe.adapter else "full",
        step=step,
        total_steps=spec.recipe.steps,
        tokens_seen=last.tokens_seen if last else 0,
        loss=last.loss if last else None,
        eval_loss=losses[-1] if losses else None,
        first_eval_loss=losses[0] if losses else None,
        tokens_per_second=sum(metrics.tokens for metrics in recent) / seconds if seconds else None,
        seconds_left=_pace(history.steps) * (spec.recipe.steps - step) if running and last else None,
        share_of_peak=pace.flops_per_second / pace.peak_flops_per_second if pace else None,
        step_parts=pace.parts if pace else {},
        queued_at=state.queued_at,
        waiting_for=state.waiting_for if state.status == "queued" else None,
        created_at=spec.created_at,
        ended_at=state.ended_at,
        dir=str(run.path),
        model_dir=usable[-1].model_dir if usable else None,
        rank_pids=[beat.pid for beat in beats if beat.host != HOST or rank_process(beat)],
        restarts=state.restarts,
        stall=state.stall,
        observed=history.observed,
        alerts=[f"Step {notice.step}: {notice.message}" for notice in alarming[-_ALERTS_SHOWN:]],
        warnings=history.warnings,
        slurm_job=state.slurm_job,
        scores=history.evaluations[-1].scores if history.evaluations else {},
        diagnosis=state.diagnosis,
        peak_bytes=max([state.peak_bytes or 0, *(beat.peak_bytes for beat in beats)]) or None,
        estimated_peak_bytes=spec.estimate.peak_bytes,
    )


def read_timeline(run: RunFolder) -> list[Notice]:
    return _timeline(run.state(), read_history(run))


def _timeline(state: RunState, history: History) -> list[Notice]:
    def notice(event: Began | Saved | Alert) -> Notice:
        if isinstance(event, Began):
            message = f"Went on from the checkpoint of step {event.step:,}." if event.step else "Began."
        else:
            message = event.message if isinstance(event, Alert) else f"Saved a checkpoint in {event.seconds:.1f} s."
        return Notice(time=event.time, step=event.step, kind=event.kind, message=message)

    return sorted([*state.notices, *map(notice, history.timeline)], key=lambda entry: entry.time)


def _pace(steps: list[StepMetrics]) -> float:
    """Seconds a step by the clock, so that evaluations and saves count."""
    recent = [metrics for metrics in steps[-500:] if metrics.attempt == steps[-1].attempt]
    return (recent[-1].time - recent[0].time + recent[0].step_seconds) / len(recent)


def open_index(root: Path) -> "Index":
    from trainwright.backend.store.index import (
        Index,  # sqlite-utils brings pandas, half a second that `show` can spare.
    )

    def stamp(run: RunFolder) -> str:
        # Records are replaced, never edited, so each change shows in a file's identity or its folder's time.
        found = [path.stat() for path in (run.spec_file, run.state_file, run.checkpoints) if path.exists()]
        return f"{root} {[(entry.st_ino, entry.st_mtime_ns) for entry in found]}"

    def summarise(run_id: str) -> tuple[RunInfo, list[CheckpointInfo]] | None:
        run = RunFolder(root / run_id)
        try:
            return read_run(run), list_checkpoints(run, run.spec())
        except (InputError, FileNotFoundError) as error:
            log.warning("Left out of the list: %s", error)
            return None

    return Index(root, lambda: {run.id: stamp(run) for run in run_folders(root)}, summarise)
