"""Mixed precision for a mixture's stacked experts, whose grouped matmul ignores autocast and follows its weights."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations import moe

_GROUPED_LINEAR = moe._grouped_linear


def autocast_experts() -> None:
    vars(moe)["_grouped_linear"] = _grouped_linear


def _grouped_linear(inputs: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    if torch.is_autocast_enabled(weight.device.type):
        weight = weight.to(torch.get_autocast_dtype(weight.device.type))
    return _GROUPED_LINEAR(inputs, weight, *arguments, **keywords)
