"""What can be known of Liger's kernels without torch."""

import os
from importlib.util import find_spec

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.errors import Problem, how_to_install
from trainwright.backend.store.records import Compute

_PACKAGES = {"liger_kernel": "liger-kernel", "triton": "triton"}


def missing_for_liger() -> str | None:
    """The first package that it lacks."""
    return next((package for module, package in _PACKAGES.items() if not find_spec(module)), None)


def liger_may_run(asked: ComputeConfig, compute: Compute) -> bool:
    """Only the ranks know whether it does, since they prove and time it."""
    is_wanted = asked.kernels == "liger" or (asked.kernels == "auto" and compute.device == "cuda")
    return is_wanted and "liger" not in compute.kernels_off and not missing_for_liger()


def kernels_in_words(asked: ComputeConfig, compute: Compute) -> str:
    if asked.kernels == "none":
        return "none: the model's own code"
    words = "native"
    if liger_may_run(asked, compute):
        is_timed = asked.kernels == "auto" and not asked.deterministic
        words = "liger or native, whichever is faster on the GPU" if is_timed else "liger"
    in_the_way = "compile" if compute.compile else "zero3" if compute.strategy == "zero3" else None
    return words + (f"; with {in_the_way}, only for attention and the cross-entropy" if in_the_way else "")


def liger_errors(asked: ComputeConfig, on_gpu: bool, missing: str | None) -> list[Problem]:
    if asked.kernels != "liger":
        return []
    if not on_gpu and os.environ.get("TRITON_INTERPRET") != "1":
        message = "Liger's kernels need a GPU, and this run is on the CPU. Use auto."
    elif missing:
        message = f"liger needs {missing}, which is not installed. Run {how_to_install('liger')}, or use auto."
    else:
        return []
    return [Problem("compute.kernels", message, ("compute.kernels=auto",))]


def liger_warnings(asked: ComputeConfig, on_gpu: bool, missing: str | None) -> list[Problem]:
    if not (asked.kernels == "auto" and on_gpu and missing):
        return []
    message = (
        f"{missing} is not installed, so the run would go without Liger's kernels, and may be slower. Run "
        f"{how_to_install('liger')}, or set native."
    )
    return [Problem("compute.kernels", message, ("compute.kernels=native",))]
