"""`compute.processes: auto` is counted again while a run waits, since GPUs come and go meanwhile."""

import time
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from trainwright.backend.preflight.activations import ACTIVATION_KEYS
from trainwright.backend.preflight.compute import Placement, resolve_compute
from trainwright.backend.preflight.hardware.cards import count_for_auto, occupancy
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.records import Compute, RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.gpus import read_gpus

_SETTLE_SECONDS = 10
"""A program lets go of its GPUs one by one, and a run must not start on the first few."""

AFTER_OUT_OF_MEMORY = "changed after memory ran out"
"""Stored in run folders, and so never reworded."""


def keeps_its_count(run: RunFolder, spec: RunSpec) -> bool:
    """DeepSpeed cannot reshard what it has saved, and a resume is exact only with the same layout."""
    is_bound = spec.compute.strategy in ("zero2", "zero3") or spec.config.compute.deterministic
    return is_bound and bool(run.checkpoint_steps())


def recounted(root: Path, run: RunFolder, spec: RunSpec, claimed: Collection[str]) -> RunSpec:
    """Under the queue lock. `claimed` are the GPUs of the running runs, and of those ahead in the queue."""
    asked, old = spec.config.compute, spec.compute
    is_open = asked.processes == asked.devices == "auto" and asked.nodes == 1 and not asked.share_devices
    if not is_open or len(old.gpus) < 2 or keeps_its_count(run, spec):
        return spec
    pool = [gpu for gpu in read_gpus() if gpu.uuid in old.gpus]
    if len(pool) < len(old.gpus):
        return spec
    count, reason = count_for_auto(pool, occupancy(root, pool, claimed))
    if not _has_settled(run, count, old.processes):
        return spec
    placement = Placement(pool, count, old.precision, old.reasons | {"processes": reason}, may_widen=True)
    work = Workload(spec.config, read_description(run.base_model), spec.data, spec.recipe)
    new, estimate = resolve_compute(work, placement, replace(this_machine(), gpus=pool))
    if new.processes == old.processes:  # It does not fit on fewer.
        return spec
    compute = with_lessons(new, old).model_copy(update={"threads": old.threads})
    spec = spec.model_copy(update={"compute": compute, "estimate": estimate})
    write_record(run.spec_file, spec)
    return spec


def _has_settled(run: RunFolder, count: int, planned: int) -> bool:
    """Whether to change to `count`: to more at once, and to fewer once that number has held for a while."""
    seen = run.state().fewer_gpus
    if count >= planned:
        if seen:
            run.update_state(fewer_gpus=None)
        return count > planned
    if seen is None or seen[0] != count:
        run.update_state(fewer_gpus=(seen := (count, time.time())))
    return time.time() - seen[1] >= _SETTLE_SECONDS


def with_lessons(new: Compute, old: Compute) -> Compute:
    """What a lack of memory or a kernel's fault taught still holds when `auto` is resolved again."""
    learned = {key: reason for key, reason in old.reasons.items() if reason == AFTER_OUT_OF_MEMORY}
    if new.device == "cpu":
        learned.pop("activation_offloading", None)
    # Each of these stands on the blocks that were checkpointed with it.
    blocks = ("activation_checkpointing", "checkpointed_blocks") * (not learned.keys().isdisjoint(ACTIVATION_KEYS))
    kept = {key: getattr(old, key) for key in (*learned, *blocks, "kernels_off")}
    return new.model_copy(update=kept | {"reasons": new.reasons | learned})
