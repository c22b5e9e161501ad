"""What a test can plant in the kernels of a rank on CUDA."""

import json
import os
import uuid
import warnings
from contextlib import ExitStack, contextmanager
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist

from trainwright.backend.core.kernels.ops import linear
from trainwright.backend.core.kernels.proof import Trial
from trainwright.backend.core.train.loop import Loop


@contextmanager
def _stopwatch(liger_wins, cache=None):
    def seconds(trial, kernel):
        is_liger = kernel is not None and kernel.provider == "liger"
        return 2.0 if not is_liger else 1.0 if trial._case.site.title in liger_wins else 4.0

    with patch.object(Trial, "seconds", seconds), patch.dict(os.environ, TRAINWRIGHT_CACHE=cache or uuid.uuid4().hex):
        yield


def _wrong_gradient():
    """Right outputs, and right gradients too in the fp32 or at the width of a small probe."""
    from liger_kernel.ops import swiglu

    def backward(gate, up, pull, real=swiglu.swiglu_backward):
        of_gate, of_up = real(gate, up, pull)
        return of_gate * (0.8 if gate.shape[-1] > 64 and gate.itemsize == 2 else 1), of_up

    return patch.object(swiglu, "swiglu_backward", backward)


def _no_compiler():
    from triton.runtime import interpreter, jit

    kind = interpreter.InterpretedFunction if os.environ.get("TRITON_INTERPRET") else jit.JITFunction
    return patch.object(kind, "run", side_effect=RuntimeError("Failed to find C compiler."))


@contextmanager
def _fault_in_step_two(words, name):
    from liger_kernel.ops import rms_norm

    def step(loop, real=Loop.step):
        if not loop.progress.step:
            return real(loop)
        with patch.object(rms_norm, name, side_effect=RuntimeError(words)):
            return real(loop)

    with patch.object(Loop, "step", step):
        yield


def _device_lost_in_step_two(words):
    """The next matmul is the first to notice."""

    def step(loop, real=Loop.step):
        if loop.progress.step:
            vars(linear)["_add_matmul"] = Mock(side_effect=RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"))
            query.side_effect = torch.AcceleratorError(f"CUDA error: {words}")
        return real(loop)

    stack = ExitStack()
    query = stack.enter_context(patch.object(torch.cuda.Stream, "query"))
    stack.enter_context(patch.dict(vars(linear)))
    stack.enter_context(patch.object(Loop, "step", step))
    return stack


def _with_simulated_waits(work):
    from support.simulated_cuda import driver

    before = driver.waits()
    return work(), driver.waits() - before


def _with_real_waits(work):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            result = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return result, sum("called a synchronizing CUDA operation" in str(each.message) for each in caught)


def _counting_waits():
    """Writes down how often the host waited for the device in the last step."""
    with_waits = _with_simulated_waits if os.environ.get("TRITON_INTERPRET") else _with_real_waits

    def step(loop, real=Loop.step):
        requests, waits = with_waits(lambda: real(loop))
        (loop.run.path / "waits.json").write_text(json.dumps(waits))
        return requests

    return patch.object(Loop, "step", step)


@contextmanager
def _first_of_eight():
    """The other seven ranks are torch's fake process group, so only shapes and counts mean anything."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def save(loop, _scores):
        shards = {
            name: [list(each.shape), list(each.to_local().shape), each.to_local().device.type]
            for name, each in loop.strategy.host.named_parameters()
        }
        (loop.run.path / "shards.json").write_text(json.dumps(shards))

    if not dist.is_initialized():
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=8)
    with patch.object(Loop, "save", save):
        yield


FAULTS = {
    "first of eight": _first_of_eight,
    "fast norms": lambda: _stopwatch({"RMS norms", "cross-entropy"}, "kept"),
    "fast MLPs": lambda: _stopwatch({"gated MLPs"}),
    "fast MLPs, old cache": lambda: _stopwatch({"gated MLPs"}, "kept"),
    "wrong gradient": _wrong_gradient,
    "no compiler": _no_compiler,
    "launch fails": lambda: _fault_in_step_two("out of resource: shared memory", "rms_norm_backward"),
    "bad access": lambda: _fault_in_step_two(
        "CUDA error: an illegal memory access was encountered", "rms_norm_forward"
    ),
    "late bad access": lambda: _device_lost_in_step_two("an illegal memory access was encountered"),
    "bad memory": lambda: _device_lost_in_step_two("uncorrectable ECC error encountered"),
    "waits": _counting_waits,
}
