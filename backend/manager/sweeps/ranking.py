"""A sweep's report: its runs ranked by their best checkpoints, and what can fairly be said of the first."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import fmean, stdev
from typing import Literal

from trainwright.backend.config.tasks import LOSS, MetricSpec, stored_metric
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.manager.comparison import Scored, validation_of
from trainwright.backend.manager.run_info import RunDetails, read_details
from trainwright.backend.manager.scheduling.queue import state_now
from trainwright.backend.manager.sweeps.axes import axes_of, edges_of
from trainwright.backend.manager.sweeps.grid import MOST_RUNS, in_words, labels_of
from trainwright.backend.manager.sweeps.planning import incomparable
from trainwright.backend.manager.sweeps.pruning import end_reason
from trainwright.backend.manager.sweeps.summaries import SweepGroup, SweepInfo, SweepReport, SweepRun
from trainwright.backend.store.records import ACTIVE, RunState
from trainwright.backend.store.run_folder import RunFolder, run_stamps
from trainwright.backend.store.run_folder.membership import Member
from trainwright.backend.units import counted, first_listed

ENDED_EARLY = "ended early"
_LEFT_TO_RESUME = ("stopped", "cancelled", "interrupted")
_BLOWN_UP = 2
"""As a multiple of the validation loss before training."""


def present(members: Sequence[Member]) -> list[tuple[Member, RunState]]:
    """With their states. One that has just been removed, or that only a newer release can read, is left out."""
    found = []
    for member in members:
        with contextlib.suppress(InputError, FileNotFoundError):
            found.append((member, state_now(member[0])))
    return found


def _early_end(run: RunFolder, state: RunState) -> str | None:
    return end_reason(run, state) if state.status in ("stopped", "cancelled") else None


def info_of(members: Sequence[Member], states: Sequence[tuple[Member, RunState]]) -> SweepInfo:
    counts = Counter(ENDED_EARLY if _early_end(run, state) else state.status for (run, _), state in states)
    status: Literal["queued", "running", "finished", "stopped", "failed"]
    if counts["running"] or counts["queued"]:
        status = "running" if counts["running"] else "queued"
    elif any(counts[each] for each in _LEFT_TO_RESUME):
        status = "stopped"
    else:
        status = "finished" if counts["finished"] or counts[ENDED_EARLY] else "failed"
    last = members[-1][1]
    return SweepInfo(
        **last.sweep.model_dump(include={"id", "name", "created_at", "random", "prune"}),
        status=status,
        varied=list(last.sweep.vary),
        runs=[run.id for (run, _), _ in states],
        current=next((run.id for (run, _), state in states if state.status == status and status in ACTIVE), None),
        statuses=dict(counts),
        removed=max(0, last.size - len(members)),
    )


def has_diverged(run: RunDetails) -> bool:
    """Its loss or gradient is no longer finite, or training has only ever blown it up. Overfitting is not that."""
    losses = [each.scores.get(LOSS.name) for each in run.history.evaluations if LOSS.name in each.scores]
    if run.info.status == "failed" and run.history.column("updated")[-1:].tolist() == [False]:
        return True
    if len(losses) < 2 or not (first := losses[0]):
        return False
    later = [math.inf if loss is None or not math.isfinite(loss) else loss for loss in losses[1:]]
    return later[-1] == math.inf or (run.spec.recipe.metric == LOSS.name and min(later) > _BLOWN_UP * first)


def _entry(member: Member, state: RunState, run: RunDetails) -> SweepRun:
    best = next((info for info in run.checkpoints if info.best), None)
    score = best.scores[run.spec.recipe.metric] if best and not run.spec_is_lost else None
    return SweepRun(
        run=run.info.model_copy(),
        values=labels_of(member[1].values),
        score=score,
        step=best.step if best and score is not None else None,
        diverged=has_diverged(run),
        ended_early=_early_end(member[0], state),
    )


def _is_out(entry: SweepRun) -> bool:
    return entry.diverged or entry.run.status in ("failed", "damaged")


@lru_cache(maxsize=MOST_RUNS + 64)
def _ended(run: RunFolder, _stamp: int) -> RunDetails:
    """A page asks each second, so it is read again only once it has changed. Of its steps, only the last is kept."""
    details = read_details(run)
    return replace(details, history=replace(details.history, table=details.history.table[-1:].copy(), sampled={}))


def report_of(members: Sequence[Member]) -> SweepReport:
    states, runs, entries = [], dict[str, RunDetails](), list[SweepRun]()
    stamps = run_stamps(members[0][0].path.parent)
    for member, state in present(members):
        with contextlib.suppress(InputError, FileNotFoundError):
            folder = member[0]
            stamp = None if state.status in (*ACTIVE, "interrupted") else stamps.get(folder.id)
            run = runs[folder.id] = read_details(folder, state) if stamp is None else _ended(folder, stamp)
            states.append((member, state))
            entries.append(_entry(member, state, run))
    info, whole = info_of(members, states), [run for run in runs.values() if run.info.status != "damaged"]
    cause = incomparable([Scored(run.spec, validation_of(run)) for run in whole]) if whole else None
    names = {run.spec.recipe.metric for run in whole}
    metric = stored_metric(names.pop()) if len(names) == 1 else None
    judged = metric or LOSS

    costs = {
        entry.run.id: (judged.cost(entry.score), _loss_at(runs[entry.run.id], entry.step))
        for entry in entries
        if entry.score is not None and not (cause or _is_out(entry))
    }
    ranking = sorted(entries, key=lambda entry: (_is_out(entry), costs.get(entry.run.id, (math.inf, 0))))
    for entry in ranking:
        if entry.run.id in costs:
            entry.rank = 1 + sum(cost < costs[entry.run.id][0] for cost, _ in costs.values())
    groups = _groups(ranking, judged)
    leaders = [group for group in groups if group.scores]
    best = next((entry for entry in ranking if leaders and entry.run.id == leaders[0].runs[0]), None)
    is_close = len(leaders) > 1 and _is_close(*leaders[:2])
    axes = axes_of(entries, runs, judged)
    is_tied = len(leaders) > 1 and leaders[0].mean == leaders[1].mean
    all_tried = all(entry.rank or entry.ended_early or _is_out(entry) for entry in entries)
    is_settled = all_tried and info.status not in ACTIVE and not is_tied
    edges = edges_of(axes, best, runs[best.run.id].spec) if best and is_settled else []
    if best:
        spec = runs[best.run.id].spec
        verdict = _verdict(info, leaders, best, judged, spec.rows_scored(spec.recipe.metric))
    elif cause:
        verdict = f"No winner: {cause.message}."
    elif all(map(_is_out, entries)):
        verdict = "No winner: every run failed or diverged."
    else:
        verdict = f"No winner{' yet' * (info.status in ACTIVE)}: no run has a checkpoint with a validation score."
    return SweepReport(
        **dict(info),
        metric=metric.name if metric else None,
        best=best.run.id if best else None,
        verdict=verdict,
        comparable=cause is None,
        within_spread=is_close,
        ranking=ranking,
        groups=groups if "seed" in info.varied else [],
        axes=axes,
        edges=edges,
        warnings=[Problem(edge.key, edge.message) for edge in edges] + [*_caveats(info, ranking, best, runs, judged)],
    )


def _loss_at(run: RunDetails, step: int | None) -> float:
    """It orders equal scores, such as accuracies on few rows."""
    loss = next(info.scores.get(LOSS.name) for info in run.checkpoints if info.step == step)
    return math.inf if loss is None else loss


def _groups(ranking: Sequence[SweepRun], metric: MetricSpec) -> list[SweepGroup]:
    """Best first, as are the runs of each."""
    alike: dict[tuple[tuple[str, str], ...], list[SweepRun]] = {}
    for entry in ranking:
        alike.setdefault(tuple(item for item in entry.values.items() if item[0] != "seed"), []).append(entry)
    groups = []
    for values, entries in alike.items():
        scores = [entry.score for entry in entries if entry.rank and entry.score is not None]
        groups.append(
            SweepGroup(
                label=in_words(dict(values)) or "all seeds",
                values=dict(values),
                runs=[entry.run.id for entry in entries],
                scores=scores,
                mean=fmean(scores) if scores else None,
                spread=stdev(scores) if len(scores) > 1 else None,
                failures=sum(map(_is_out, entries)),
            )
        )
    return sorted(groups, key=lambda each: (each.mean is None, each.failures > 0, metric.cost(each.mean or 0)))


def _is_close(first: SweepGroup, second: SweepGroup) -> bool:
    """Their scores overlap, or their means are within a standard deviation."""
    overlap = max(min(first.scores), min(second.scores)) <= min(max(first.scores), max(second.scores))
    return overlap or abs(fmean(first.scores) - fmean(second.scores)) <= max(first.spread or 0, second.spread or 0)


def _verdict(info: SweepInfo, leaders: Sequence[SweepGroup], best: SweepRun, metric: MetricSpec, rows: int) -> str:
    first, on_rows = leaders[0], f"on the same {counted(rows, 'validation row')}"
    means = [metric.format(group.mean) for group in leaders[:2]]
    if len(leaders) > 1 and means[0] == means[1] and first.mean != leaders[1].mean:
        means = [f"{group.mean:.8g}" for group in leaders[:2]]
    figures = [
        f"{mean} ± {metric.format(group.spread)} over {len(group.scores)} seeds" if group.scores[1:] else mean
        for mean, group in zip(means, leaders, strict=False)
    ]
    ours = (
        f"mean {metric.title} {figures[0]}" if first.scores[1:] else f"{metric.title} {means[0]} at step {best.step:,}"
    )
    if info.varied == ["seed"]:
        own = f"“{in_words(best.values)}” is the best{' so far' * (info.status in ACTIVE)}"
        return f"Only the seed differs: {ours}, {on_rows}. {own}, at {metric.format(best.score)}."
    if len(leaders) == 1:
        return f"“{first.label}” is the only one with a score to rank{' so far' * (info.status in ACTIVE)}: {ours}."
    tied = [f"“{each.label}”" for each in leaders if (each.mean, each.failures) == (first.mean, first.failures)]
    if len(tied) > 1:
        by_loss = metric != LOSS and not best.run.has_rewards
        why = f"The first is taken as the best{', by validation loss' * by_loss}."
        return f"{first_listed(tied, 3)} tie at {metric.title} {means[0]}, {on_rows}. {why}"
    second, is_close = leaders[1], _is_close(*leaders[:2])
    verb = "leads so far" if info.status in (*ACTIVE, "stopped") else "leads" if is_close else "wins"
    said = f"“{first.label}” {verb}: {ours}, against {figures[1]} for “{second.label}”, {on_rows}."
    if second.failures and not first.failures and metric.cost(fmean(second.scores)) <= metric.cost(fmean(first.scores)):
        return f"{said} That one ranks lower, since {counted(second.failures, 'run')} of it failed or diverged."
    if is_close:
        return f"{said} The lead is within the spread between seeds, so it may be chance."
    return said + " With one seed each, a small lead may be chance." * (first.spread is second.spread is None)


def _caveats(
    info: SweepInfo, ranking: Sequence[SweepRun], best: SweepRun | None, runs: dict[str, RunDetails], metric: MetricSpec
) -> Iterator[Problem]:
    if info.removed:
        yield Problem("runs", f"{counted(info.removed, 'run')} of the sweep can no longer be found.")
    if not best or best.score is None or info.status in ACTIVE:
        return
    evaluations = runs[best.run.id].history.evaluations
    start = evaluations[0].scores.get(metric.name) if evaluations and not evaluations[0].step else None
    if start is not None and metric.cost(start) <= metric.cost(best.score):
        message = f"the best run is no better than before training, when its {metric.title} was {metric.format(start)}."
        yield Problem("runs", message)
    ranked = [(entry, entry.score) for entry in ranking if entry.rank and entry.score is not None]
    unsaved = [
        (peak, entry)
        for entry, score in ranked
        if (peak := entry.run.best_scores.get(metric.name))
        and metric.cost(peak.value) < min(metric.cost(score), metric.cost(best.score))
    ]
    if unsaved:
        peak, entry = min(unsaved, key=lambda each: metric.cost(each[0].value))
        message = (
            f"“{in_words(entry.values)}” reached {metric.format(peak.value)} at step {peak.step:,}, of which it has no "
            "checkpoint. Only checkpoints are ranked, so save at each evaluation."
        )
        yield Problem("checkpoint.every_steps", message)
    if "seed" in info.varied and (short := sum(entry.run.status != "finished" for entry, _ in ranked)):
        message = (
            f"the means and spreads over seeds include {counted(short, 'run')} that did not train to the end, so they "
            "are not those of seeds alone. Resume each, to compare the settings fairly."
        )
        yield Problem("runs", message)
