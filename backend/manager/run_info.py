"""Reading a run's folder into what the workspace reports."""

import logging
import math
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trainwright.backend.checkpoints.base.lineage import lineage_before
from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.checkpoints.salvage import StandInSpec, spec_or_stand_in
from trainwright.backend.config.tasks import metric_spec
from trainwright.backend.errors import InputError
from trainwright.backend.manager.damage import damage_of, explained, lost_metrics
from trainwright.backend.store.claims import is_stranded
from trainwright.backend.store.events import Alert, Began, Saved
from trainwright.backend.store.history import History, HistoryReader, as_steps
from trainwright.backend.store.records import Notice, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder, run_stamps
from trainwright.backend.store.run_folder.membership import membership_of
from trainwright.backend.store.summaries import BestScore, CheckpointInfo, RunInfo
from trainwright.backend.telemetry.host import HOST, rank_process

if TYPE_CHECKING:
    from trainwright.backend.store.index import Index

_RECENT_STEPS = 20
_ALERTS_SHOWN = 20
_SHORT_HISTORY_BYTES = 1 << 15
_LEAST_READERS, _READERS_BYTES = 16, 64 << 20
_SUMMARY_VERSION = "6"
"""Raised when the same folder would be summarised otherwise, so that the index does not keep the earlier summary."""
_WRITABLE = "a workspace that can be written"
STRANDED = "It cannot start, since its folder is read-only. Make that writable, or resume a copy of it elsewhere."

log = logging.getLogger(__name__)


_readers: dict[Path, tuple[HistoryReader, int]] = {}
"""With the size of each one's file, the last to be used last."""
_readers_lock = threading.Lock()


def _history_reader(events: Path, size: int) -> HistoryReader:
    """A few are kept whatever their size, and more while they are small: a sweep's page reads all of its runs."""
    with _readers_lock:
        reader = _readers.pop(events)[0] if events in _readers else HistoryReader(events)
        _readers[events] = reader, size
        while len(_readers) > _LEAST_READERS and sum(size for _, size in _readers.values()) > _READERS_BYTES:
            del _readers[next(iter(_readers))]
        return reader


def read_history(run: RunFolder) -> History:
    # A short one is read afresh, so that a list of many runs does not push the long ones out of the cache.
    events = run.events_file
    if not os.path.isfile(events) or (size := events.stat().st_size) < _SHORT_HISTORY_BYTES:
        return HistoryReader(events).read()
    return _history_reader(events, size).read()


@dataclass(frozen=True)
class RunDetails:
    """A run's summary, with what was read to make it."""

    info: RunInfo
    spec: RunSpec
    history: History
    checkpoints: list[CheckpointInfo]
    """Oldest first."""
    stopping: bool
    stranded: bool
    """It is queued, but nothing can start it."""

    @property
    def spec_is_lost(self) -> bool:
        """Then `spec` is a stand-in, whose settings must not be shown, and the run cannot be resumed."""
        return isinstance(self.spec, StandInSpec)


def read_run(run: RunFolder) -> RunInfo:
    return read_details(run).info


def read_details(run: RunFolder, state: RunState | None = None) -> RunDetails:
    # The state first: if it says that the run has ended, all that is read after it is final.
    state, spec = state or run.state_or_guess(), spec_or_stand_in(run)
    # A step is recorded before it is saved, so in this order no checkpoint is ahead of a whole history.
    checkpoints, history = list_checkpoints(run, spec), read_history(run)
    saved = max((info.step for info in checkpoints if info.ok is not False), default=0)
    damage = {} if state.status == "running" else damage_of(run, state, spec, history, saved)
    stranded = state.status == "queued" and not (damage or state.slurm_job) and is_stranded(run)
    running = state.status == "running"
    beats = run.heartbeats(state.attempt) if running else []
    last = next(iter(as_steps(history.table[-1:], history.sampled)), None)
    step = saved if history.furthest < saved else last.step if last else 0
    own = History(history.table[history.column("step").searchsorted(spec.inherited_steps, "right") :])
    tokens, seconds = (float(own.column(name)[-_RECENT_STEPS:].sum()) for name in ("tokens", "step_seconds"))
    usable = [info for info in checkpoints if info.ok is not False]
    losses = [evaluation.scores.get("loss") for evaluation in history.evaluations]
    alerts = [event for event in history.timeline if isinstance(event, Alert)][-_ALERTS_SHOWN:]
    alarming = [notice for notice in _timeline(state, alerts) if notice.kind in ("alert", "stall", "restart")]
    pace, lineage = history.pace, lineage_before(run, spec)
    fix = state.fix if state.status == "failed" and not damage else []
    member, spent = membership_of(run), _time_parts(history, own, spec)
    info = RunInfo(
        id=run.id,
        name=spec.name,
        note=run.user_note(),
        sweep_id=member.sweep.id if member else None,
        sweep_name=member.sweep.name if member else None,
        status="damaged" if damage else state.status,
        phase=(beats[0].phase if beats else "starting") if running else None,
        task=spec.config.task,
        model=spec.model.name,
        method="lora" if spec.recipe.adapter else "full",
        step=step,
        total_steps=spec.recipe.steps,
        tokens_seen=last.tokens_seen if last else 0,
        loss=last.loss if last else None,
        reward=last.reward if last else None,
        sampling=last.sampling if last else None,
        eval_loss=losses[-1] if losses else None,
        first_eval_loss=losses[0] if losses else None,
        tokens_per_second=tokens / seconds if seconds else None,
        seconds_left=_pace(own) * (spec.recipe.steps - step) if running and len(own.table) else None,
        share_of_peak=pace.share_of_peak if pace else None,
        step_parts=pace.parts if pace else {},
        time_parts=spent,
        pause_share=1 - spent["steps"] / sum(spent.values()) if spent else None,
        estimated_pause_share=spec.spacing.share if spec.spacing else None,
        queued_at=state.queued_at,
        waiting_for=_WRITABLE if stranded else state.waiting_for if state.status == "queued" and not damage else None,
        created_at=spec.created_at,
        ended_at=state.ended_at,
        dir=str(run.path),
        model_dir=usable[-1].model_dir if usable else None,
        rank_pids=[beat.pid for beat in beats if beat.host != HOST or rank_process(beat, run)],
        restarts=state.restarts,
        stall=state.stall,
        observed=history.observed,
        alerts=[f"Step {notice.step}: {notice.message}" for notice in alarming[-_ALERTS_SHOWN:]],
        warnings=dict.fromkeys(usable[-1].warnings if usable else ())
        | {str(each): f"Try {' '.join(each.fix)}" if each.fix else None for each in spec.warnings}
        | history.warnings
        | ({} if damage else lost_metrics(run, step - len(history.table))),
        slurm_job=state.slurm_job,
        scores=history.evaluations[-1].scores if history.evaluations else {},
        diagnosis=explained(run, damage, state) if damage else STRANDED if stranded else state.diagnosis,
        peak_bytes=max([state.peak_bytes or 0, *(beat.peak_bytes for beat in beats)]) or None,
        estimated_peak_bytes=spec.estimate.peak_bytes,
        parent=lineage.parent,
        stages=lineage.stages,
        original_model=lineage.original,
        damaged_files=list(damage),
        best_scores=_best_scores(history),
        fix=fix,
        extension=spec.extension,
        fix_needs_new_run=not all(override.startswith("compute.") for override in fix),
    )
    return RunDetails(info, spec, history, checkpoints, running and run.stop_file.exists(), stranded)


def _time_parts(history: History, own: History, spec: RunSpec) -> dict[str, float]:
    """Of the work that stands: an attempt's steps past its last checkpoint do not count."""
    first = spec.inherited_steps + 1 if spec.extension else 0
    evaluations = [each.seconds for each in history.evaluations if each.step >= first]
    if None in evaluations or not (steps := float(own.column("step_seconds").sum())):
        return {}
    saves = {each.step: each.seconds for each in history.timeline if isinstance(each, Saved) and each.step >= first}
    return {"steps": steps, "evaluations": math.fsum(filter(None, evaluations)), "saves": math.fsum(saves.values())}


def _best_scores(history: History) -> dict[str, BestScore]:
    """Of equal ones the later, as with the best checkpoint."""
    best: dict[str, tuple[float, int]] = {}
    for evaluation in history.evaluations:
        for name, value in evaluation.scores.items():
            if not evaluation.step or not (metric := metric_spec(name)) or value is None or not math.isfinite(value):
                continue
            if name not in best or metric.cost(value) <= metric.cost(best[name][0]):
                best[name] = value, evaluation.step
    return {name: BestScore(value=value, step=step) for name, (value, step) in best.items()}


def read_timeline(run: RunFolder) -> list[Notice]:
    return _timeline(run.state_or_guess(), read_history(run).timeline)


def _timeline(state: RunState, events: Sequence[Began | Saved | Alert]) -> list[Notice]:
    def notice(event: Began | Saved | Alert) -> Notice:
        if isinstance(event, Began):
            message = f"Resumed from the checkpoint of step {event.step:,}." if event.step else "Started."
        else:
            message = event.message if isinstance(event, Alert) else f"Saved a checkpoint {event.words}."
        return Notice(time=event.time, step=event.step, kind=event.kind, message=message)

    return sorted([*state.notices, *map(notice, events)], key=lambda entry: entry.time)


def _pace(history: History) -> float:
    """Seconds a step by the clock, so that evaluations and saves count."""
    attempts = history.column("attempt")[-500:]
    count = int((attempts == attempts[-1]).sum())
    times = history.column("time")
    return float(times[-1] - times[-count] + history.column("step_seconds")[-count]) / count


def open_index(root: Path) -> "Index":
    from trainwright.backend.store.index import (
        Index,  # sqlite-utils brings pandas, half a second that `show` can spare.
    )

    def summarise(run_id: str) -> tuple[RunInfo, list[CheckpointInfo]] | None:
        try:
            details = read_details(RunFolder(root / run_id))
        except (InputError, OSError) as error:
            log.warning("Left out of the list: %s", error)
            return None
        return details.info, details.checkpoints

    def stamps() -> dict[str, str]:
        known_as = f"{_SUMMARY_VERSION} {root}"  # A summary holds paths.
        return {run_id: f"{known_as} {stamp}" for run_id, stamp in run_stamps(root).items()}

    return Index(root, stamps, summarise)
