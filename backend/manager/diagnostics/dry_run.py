"""A dry run: the real run for a few steps, one of them on the longest rows, with a save and its verification."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from trainwright.backend.config.schema import RecoveryConfig, ReportConfig
from trainwright.backend.data.mixing import Indices, pack_bounds
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import refusal
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.manager.scheduling.leases import devices_now
from trainwright.backend.manager.scheduling.queue import begin_attempt
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.scratch import scratch_folder
from trainwright.backend.manager.supervision.supervisor import run_to_its_end
from trainwright.backend.preflight.check import Plan
from trainwright.backend.preflight.models import fetch_models
from trainwright.backend.store.events import Sampling, Saved
from trainwright.backend.store.records import Rehearsal
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.run_folder.samples import read_samples
from trainwright.backend.units import number

_STEPS = 3


def rehearse(root: Path, plan: Plan) -> Rehearsal:
    if plan.config.compute.launcher == "slurm":
        raise refusal(
            "compute.launcher", "a dry run happens on this machine. Start it inside an allocation, with local."
        )
    fetch_models(plan.config, plan.source, plan.recipe)
    root.mkdir(parents=True, exist_ok=True)
    # On the workspace's own disk, so that the save is timed where it will be made.
    with (
        devices_now(root, plan.compute, plan.config.compute.share_devices) as gpus,
        scratch_folder(root) as folder,
    ):
        run = create_run(folder, _shortened(plan))
        run_to_its_end(run, begin_attempt(run, gpus))
        return _findings(run, plan)


def _longest(data: TokenRows, count: int) -> list[int]:
    return list(np.argsort(data.lengths, kind="stable")[-count:])


def _packed_steps(data: TokenRows, size: int, capacity: int, seed: int) -> Indices:
    """Rows that make `size` full packs, as many of the longest documents, and full packs again."""
    bounds = pack_bounds(data.lengths, capacity)
    loads = np.add.reduceat(data.lengths, bounds[:-1])
    fuller = np.flatnonzero(loads >= np.median(loads))  # An emptier one could merge with the next.
    packs = np.resize(np.random.RandomState(seed).permutation(fuller)[: 2 * size], (2, size))
    first, last = (np.concatenate([np.arange(*bounds[pack : pack + 2]) for pack in step]) for step in packs)
    longest = np.array(_longest(data, size * capacity)[::-1])
    longest = longest[: pack_bounds(data.lengths[longest], capacity)[: size + 1][-1]]
    return np.concatenate([first, longest, last])


def _shortened(plan: Plan) -> Plan:
    """The longest rows come second, when the optimizer's state is in memory too."""
    config, train, held_out = plan.config, plan.data.train, plan.data.held_out
    size = min(config.train.batch_size, plan.data.summary.packs or len(train))
    if config.data.packing:
        rows = _packed_steps(train, size, plan.recipe.max_length, config.seed)
    else:
        typical = np.resize(np.random.RandomState(config.seed).permutation(len(train))[: 2 * size], 2 * size)
        rows = np.array([*typical[:size], *_longest(train, size), *typical[size:]])
    changes = {
        "data": config.data.model_copy(update={"shuffle": False}),
        "train": config.train.model_copy(update={"batch_size": size}),
        "eval": config.eval.model_copy(update={"patience": None}),
        "recovery": RecoveryConfig(stall_seconds=config.recovery.stall_seconds, max_restarts=0),
        "report": ReportConfig(),
    }
    steps = dict.fromkeys(("steps", "steps_per_epoch", "eval_every_steps"), _STEPS)
    return replace(
        plan,
        config=config.model_copy(update=changes),
        recipe=plan.recipe.model_copy(update={**steps, "warmup_steps": 0, "save_every_steps": [_STEPS]}),
        data=replace(
            plan.data,
            train=train.select(rows),
            held_out=held_out.select(np.array(_longest(held_out, plan.compute.ranks))) if held_out else None,
        ),
    )


def _findings(run: RunFolder, plan: Plan) -> Rehearsal:
    state, history, recipe = run.state(), read_history(run), plan.recipe
    speed = seconds = None
    if state.status == "finished":
        speed = history.steps[-1].tokens / history.steps[-1].step_seconds
        tokens = plan.data.summary.train_tokens * recipe.steps / recipe.steps_per_epoch
        # An evaluation is a forward pass alone: about a third of a step's work, or half with frozen weights.
        held_out = int(plan.data.held_out.lengths.sum()) / (2 if recipe.adapter else 3) if plan.data.held_out else 0
        if plan.config.sampling:  # Its counts of tokens are only limits, so the time is taken by the step.
            typical = (history.steps[0].tokens + history.steps[-1].tokens) / 2
            tokens = typical * recipe.steps
            answered = min(plan.data.summary.eval_rows, plan.config.eval.max_generated_rows)
            held_out = typical * answered / history.sampled[1].samples / 2
        saved = max((event for event in history.timeline if isinstance(event, Saved)), key=lambda event: event.seconds)
        start = history.steps[0].time - history.steps[0].step_seconds - (state.started_at or 0)
        evaluations, saves = (
            -(-recipe.steps // recipe.eval_every_steps),
            -(-recipe.steps // min(recipe.save_every_steps)),
        )
        seconds = start + (tokens + (1 + evaluations) * held_out) / speed + saves * saved.seconds
        seconds += saved.background_seconds or 0  # The run waits for its last checkpoint.
    sampling = _together(list(history.sampled.values()))
    kept = [each for step in history.sampled if (each := read_samples(run, step))]
    ended = None if state.status == "finished" else "It was stopped."
    diagnosis = state.diagnosis or ended or _teaches_nothing(sampling, plan)
    return Rehearsal(
        ok=diagnosis is None,
        diagnosis=diagnosis,
        sampling=sampling,
        samples=sorted((one for each in kept for one in (each.best, each.worst)), key=lambda one: -one.reward),
        steps=len(history.steps),
        peak_bytes=state.peak_bytes,
        tokens_per_second=speed,
        seconds_to_finish=seconds,
        verified=state.status == "finished",
    )


def _together(steps: list[Sampling]) -> Sampling | None:
    """The steps are of one size."""

    def mean(values: list[Any]) -> Any:
        if isinstance(values[0], dict):
            names = dict.fromkeys(name for each in values for name in each)
            return {name: mean([each.get(name) for each in values]) for name in names}
        return fmean(known) if (known := [each for each in values if each is not None]) else None

    if not steps:
        return None
    return Sampling(**mean([each.model_dump() for each in steps]) | {"samples": sum(each.samples for each in steps)})


def _teaches_nothing(sampling: Sampling | None, plan: Plan) -> str | None:
    if sampling and sampling.flat_share == 1:
        return (
            f"Every group was flat: all samples of a prompt got the same reward, {number(sampling.reward)} on average, "
            "so the run would learn nothing. Read the samples. Give partial credit, use easier or harder prompts, or "
            "raise grpo.temperature, grpo.generations or grpo.max_new_tokens."
        )
    if sampling and sampling.cut_off_share == 1 and plan.config.grpo.mask_truncated:
        return (
            "Every sample was cut off, and grpo.mask_truncated leaves those out, so the run would learn nothing. Raise "
            "grpo.max_new_tokens."
        )
    return None
