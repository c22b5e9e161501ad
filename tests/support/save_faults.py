"""Slow disks, failing disks and a lack of main memory, for the saves of `support.ranks`."""

import errno
import io
import os
import threading
from contextlib import contextmanager
from unittest.mock import patch

import torch.distributed as dist

from trainwright.backend.core.save import files, staging, weights
from trainwright.backend.core.train.loop import Loop
from trainwright.backend.telemetry.limits import Memory


def _is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def _small_shards():
    return patch.object(weights, "SHARD_BYTES", 20_000)


@contextmanager
def _no_room_to_stage():
    """Only the last rank's cgroup is short of memory."""
    limits = [Memory(1 << 30, (1 << 30) - 1024)] * _is_last_rank() + [Memory(1 << 40, 0)]
    with _small_shards(), patch.object(staging, "memories", lambda: limits):
        yield


@contextmanager
def _late_write():
    """No byte of step 3's tensors is written until step 5 has changed them. No collective may come from that thread."""
    stepped, main = threading.Event(), threading.current_thread()

    def step(loop, real=Loop.step):
        requests = real(loop)
        if loop.progress.step == 5:
            assert loop.run.checkpoint_steps() == []
            dist.barrier()
            stepped.set()
        return requests

    def create(written, path, real=files.WrittenFiles.create):
        assert threading.current_thread() is not main and stepped.wait(600)
        return real(written, path)

    def default_group(real=dist.distributed_c10d._get_default_group):
        assert threading.current_thread() is main
        return real()

    with (
        _small_shards(),
        patch.object(Loop, "step", step),
        patch.object(files.WrittenFiles, "create", create),
        patch.object(dist.distributed_c10d, "_get_default_group", default_group),
    ):
        yield


@contextmanager
def _write_fails(suffix, error):
    """On the last rank, part of the way through a file of step 2."""

    class Failing(io.BytesIO):
        def write(self, content):
            if self.tell() + len(content) > 3000:
                raise error
            return super().write(content)

    def stream(file, is_hashed, real=files.Stream):
        is_hit = _is_last_rank() and "/1-2/" in file.name and file.name.endswith(suffix)
        return real(Failing() if is_hit else file, is_hashed)

    with _small_shards(), patch.object(files, "Stream", stream):
        yield


@contextmanager
def _dropped_tensor():
    def revert(_network, tensors):
        return dict(list(tensors.items())[_is_last_rank() :])

    with _small_shards(), patch.object(weights, "revert_weight_conversion", revert):
        yield


def _os_error(code):
    return OSError(code, os.strerror(code))


SAVE_FAULTS = {
    "small shards": _small_shards,
    "no room to stage": _no_room_to_stage,
    "late write": _late_write,
    "dropped tensor": _dropped_tensor,
    "full disk": lambda: _write_fails(".distcp", _os_error(errno.ENOSPC)),
    "bad disk": lambda: _write_fails(".safetensors", _os_error(errno.EIO)),
    "bad writer": lambda: _write_fails(".safetensors", ValueError("planted")),
}
