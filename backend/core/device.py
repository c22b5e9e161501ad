"""The device and the process group. Every CUDA-only call of the core is here."""

import os
import resource
import sys
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from accelerate.utils import check_cuda_p2p_ib_support
from numpy.typing import NDArray
from torch import Tensor

from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.records import Compute

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Group:
    """This rank's place among all of them."""

    device: torch.device
    rank: int
    size: int

    def sum(self, *values: Tensor | float) -> list[float]:
        """Totals over all ranks, in one reduction of fixed shape on the group's device and one wait for it."""
        parts = [
            value.detach().to(self.device, torch.float64).flatten()
            if isinstance(value, Tensor)
            else torch.full((1,), value, dtype=torch.float64, device=self.device)
            for value in values
        ]
        totals = torch.cat(parts)
        dist.all_reduce(totals)
        return totals.tolist()

    def wait_for_all(self) -> None:
        self.sum(0)

    def upload(self, values: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(values)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def upload_all(self, **named: NDArray[Any]) -> dict[str, Tensor]:
        return {name: self.upload(values) for name, values in named.items()}


def join_group(compute: Compute) -> Group:
    if compute.device == "cpu":
        device = torch.device("cpu")
    else:
        if not torch.cuda.is_available():
            raise TrainwrightError(
                f"torch {torch.__version__} cannot use the GPUs, most often because the NVIDIA driver is older than "
                "its CUDA. Install a torch that suits the driver, or resume with compute.devices=cpu."
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        if not check_cuda_p2p_ib_support():  # Consumer cards on which these transports hang.
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        # Vendor containers turn TF32 on, which is not the fp32 that was asked for.
        torch.set_float32_matmul_precision("highest")
    if not dist.is_initialized():
        on_gpu = device.type == "cuda"
        dist.init_process_group("nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
    return Group(device, dist.get_rank(), dist.get_world_size())


def peak_bytes(device: torch.device | None) -> int:
    if device is not None and device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def has_varlen_attention(query: Tensor) -> bool:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] % 8 or query.shape[-1] > 256:
        return False
    return bool(torch.backends.cuda.flash_sdp_enabled()) and torch.cuda.get_device_capability(query.device) >= (8, 0)


def varlen_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, longest: int, scale: float, window: int | None
) -> Tensor:
    """Causal flash attention over rows laid end to end, each tensor as (tokens, heads, head size)."""
    from torch.nn.attention.varlen import varlen_attn

    reach = (-1 if window is None else window - 1, 0)
    return cast(
        Tensor, varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scale, window_size=reach)
    )


def cuda_facts() -> dict[str, Any]:
    usable = torch.cuda.is_available()
    return {
        "cuda": torch.version.cuda,
        "usable_gpus": torch.cuda.device_count() if usable else 0,
        "architectures": torch.cuda.get_arch_list() if usable else [],
        "nccl": dist.is_nccl_available(),
    }
