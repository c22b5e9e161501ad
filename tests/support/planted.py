"""Faults for real ranks, planted as each one starts. `plant` names a function of this file."""

import os
import signal
import sys
import time


def plant(monkeypatch, folder, name):
    (folder / "planted").mkdir()
    (folder / "planted/sitecustomize.py").write_text(
        f"import os\nif 'LOCAL_RANK' in os.environ:\n    from support import planted\n    planted.{name}()\n"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(folder / "planted"), *sys.path]))


def _before(method, action):
    from trainwright.backend.core.train.loop import Loop

    real = getattr(Loop, method)

    def wrapped(loop, *arguments):
        action(loop, *arguments)
        return real(loop, *arguments)

    setattr(Loop, method, wrapped)


def sleeps_for_ever():
    time.sleep(1000)


def stalls():
    """A slow save, then a rank that hangs; in the next attempt, one that is frozen."""
    from trainwright.backend.core.save.checkpoint import PendingCheckpoint
    from trainwright.backend.core.save.finalize import Finalizer

    def step(loop):
        place = (loop.reporter.heartbeat.attempt, loop.group.rank, loop.progress.step)
        if place == (1, 1, 5):
            sleeps_for_ever()
        if place == (2, 0, 9):
            os.kill(os.getpid(), signal.SIGSTOP)

    def slow_save(draft, real=PendingCheckpoint.write_share):
        time.sleep(5 * (draft.folder.name == "1-4"))
        return real(draft)

    def finalize_at_once(finalizer, *arguments, real=Finalizer.start):
        """Else the fault would race the checkpoint before it, and a restart could begin from either."""
        real(finalizer, *arguments)
        finalizer.wait_until_published(600)

    _before("step", step)
    PendingCheckpoint.write_share, Finalizer.start = slow_save, finalize_at_once


def short_of_memory():
    """From step 3, the allocator really refuses, until the rows go one by one and blocks are recomputed."""
    import torch

    def step(loop):
        compute = loop.spec.compute
        fits = compute.activation_checkpointing and compute.micro_batch_tokens <= loop.spec.data.longest_row
        if loop.progress.step >= 2 and not fits:
            torch.empty(1 << 60, dtype=torch.uint8)

    _before("step", step)


def norm_kernel_faults():
    """From step 3, in every attempt that still uses it."""
    from trainwright.backend.core.kernels.ops import norm

    def broken(*_):
        raise RuntimeError("planted in the kernel")

    def step(loop):
        if loop.progress.step >= 2:
            norm.rms_norm = broken

    _before("step", step)


def disk_fills_in_a_save():
    """Somebody else takes the last of the room after the run has seen that there is enough."""
    from trainwright.backend.core.save.checkpoint import PendingCheckpoint

    def save(draft, real=PendingCheckpoint.write_share):
        if draft.folder.name == "1-8":
            with (draft.folder.parents[3] / "hog").open("wb", buffering=0) as hog:
                while hog.write(bytes(1 << 16)) == 1 << 16 and os.statvfs(hog.fileno()).f_bavail:
                    pass
        return real(draft)

    PendingCheckpoint.write_share = save


def poor_run_waits_to_be_judged():
    """A tiny run would end before its supervisor's next look."""

    def step(loop):
        is_poor = loop.spec.recipe.learning_rate < 1e-6 and loop.reporter.heartbeat.attempt == 1
        deadline = time.monotonic() + 90
        while is_poor and loop.progress.step == 4 and not loop.run.asked_to_stop() and time.monotonic() < deadline:
            time.sleep(0.05)

    _before("step", step)
