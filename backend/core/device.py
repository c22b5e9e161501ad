"""The device and the process group."""

import os
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import check_cuda_p2p_ib_support, patch_environment
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import FixableError, TrainwrightError, is_bad_access
from trainwright.backend.store.records import Compute

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
_NO_MEMORY = ("out of memory", "allocate memory", "_alloc_failed", "_allocation_failed", "bad_alloc")


@dataclass(frozen=True)
class Group:
    """This rank's place among all of them."""

    device: torch.device
    rank: int
    size: int

    def sum(self, *values: Tensor | float) -> list[float]:
        """Totals over all ranks, in one reduction of fixed shape on the group's device and one wait for it."""
        parts = []
        for are_tensors, group in groupby(values, key=lambda value: isinstance(value, Tensor)):
            if are_tensors:
                parts += [cast(Tensor, value).detach().to(self.device, torch.float64).flatten() for value in group]
            else:
                parts.append(self.upload(np.array(list(group), dtype=np.float64)))
        return self.sum_in_place(torch.cat(parts)).tolist()

    def sum_in_place(self, tensor: Tensor) -> Tensor:
        """The host does not wait for it."""
        dist.all_reduce(tensor)
        return tensor

    def wait_for_all(self) -> None:
        self.sum(0)

    def upload(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

    def upload_indices(self, indices: list[int]) -> Tensor:
        return self.upload(np.array(indices, dtype=np.int64))

    def upload_all(self, **named: NDArray[Any]) -> dict[str, Tensor]:
        return {name: self.upload(values) for name, values in named.items()}


def set_cuda_defaults() -> None:
    # Vendor containers turn TF32 on, which is not the fp32 that was asked for.
    torch.set_float32_matmul_precision("highest")
    # On Hopper and later torch prefers cuDNN's attention, which spends up to a second planning for each new shape.
    # Here nearly every batch, and every generated token, has one. `compute.attention` can still ask for it.
    torch.backends.cuda.enable_cudnn_sdp(False)


def join_group(compute: Compute, deterministic: bool) -> Group:
    if compute.device == "cpu":
        device = torch.device("cpu")
    else:
        if not torch.cuda.is_available():
            raise FixableError(
                f"torch {torch.__version__} cannot use the GPUs, most often because the NVIDIA driver is older than "
                "its CUDA. Install a torch that suits the driver, or resume with compute.devices=cpu.",
                "compute.devices=cpu",
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if not check_cuda_p2p_ib_support():  # Consumer cards on which these transports hang.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        set_cuda_defaults()
    state = _accelerate_state(device)
    # accelerate falls back without a word: to the CPU, to a single process, or to a GPU that another rank has.
    asked = (device.type, device.index or 0, _BACKENDS[device.type], compute.ranks)
    ran = (state.device.type, state.device.index or 0, state.backend, state.num_processes)
    if ran != asked:
        wanted, found = ("{}:{} over {} in a group of {}".format(*each) for each in (asked, ran))
        raise TrainwrightError(
            f"This rank was to train on {wanted}, but accelerate set up {found}. Run `trainwright doctor`, then resume."
        )
    return Group(device, state.process_index, state.num_processes)


def _accelerate_state(device: torch.device) -> PartialState:
    """It starts the process group, or adopts one that exists."""
    for name in [name for name in os.environ if name.startswith("ACCELERATE_")]:
        del os.environ[name]  # Left by `accelerate launch` or a profile, these would overrule the run's config.
    on_gpu = device.type == "cuda"
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
    with patch_environment(omp_num_threads=torch.get_num_threads()):  # Or it would choose another number.
        return PartialState(
            cpu=not on_gpu,
            backend=_BACKENDS[device.type],
            device_id=device if on_gpu else None,
            # The supervisor names a hang. torch's timeout could only end a slow download or save, and say nothing.
            timeout=timedelta(days=1),
            **alone if os.environ["WORLD_SIZE"] == "1" else {},
        )


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def peak_bytes(device: torch.device | None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def moment(device: torch.device) -> Any:
    """A point in the device's own stream of work. Taking it waits for nothing."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(earlier: Any, later: Any) -> float | None:
    """None while the device has yet to reach the later moment."""
    if isinstance(later, float):
        return float(later - earlier)
    return earlier.elapsed_time(later) / 1000 if later.query() else None


def seconds_taken(device: torch.device, work: Callable[[], object]) -> float:
    began = moment(device)
    work()
    ended = moment(device)
    if device.type == "cuda":
        ended.synchronize()
    return seconds_between(began, ended) or 1e-9


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own allocator has a class for it. The driver, its libraries and the C++ runtime use words."""
    return any(
        isinstance(each, torch.OutOfMemoryError | MemoryError) or any(sign in str(each).lower() for sign in _NO_MEMORY)
        for each in error_chain(error)
    )


def device_fault(error: Exception, device: torch.device) -> Exception | None:
    """The fault after which every call to the device fails, if there is one.

    It shows later than its cause, in whatever runs next, and cuBLAS and Triton then report it in words of their own.
    """
    if isinstance(error, torch.AcceleratorError) or is_bad_access(str(error)):
        return error
    if device.type == "cuda":
        try:
            torch.cuda.current_stream(device).query()  # Unlike a wait, this cannot hang behind a collective.
        except torch.AcceleratorError as fault:
            return fault
    return None


def error_chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
