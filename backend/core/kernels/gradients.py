"""Adding a weight's gradient in place, which only a process with no wrapper around its model may do."""

from typing import cast

import torch
from torch import Tensor

from trainwright.backend.core.device import capability

_PRODUCT_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}


def _room(weight: Tensor) -> Tensor:
    """Every step uses the same memory. Made anew, it would land among the activations and split the room they free."""
    if "gradient_room" not in vars(weight):
        vars(weight)["gradient_room"] = torch.empty_like(weight)
    return cast(Tensor, vars(weight)["gradient_room"])


def total_gradient(weight: Tensor) -> Tensor:
    """The sum over the step's passes so far, to be added to in place."""
    if weight.grad is None:
        weight.grad = _room(weight).zero_()
    return weight.grad


def add_to_gradient(weight: Tensor, left: Tensor, right: Tensor, scale: float = 1) -> None:
    """Add `scale * left.T @ right`. A step's first pass overwrites, which spares a launch to clear the memory."""
    total = weight.grad
    add_product(_room(weight) if total is None else total, left, right, scale, overwrite=total is None)
    if total is None:
        weight.grad = _room(weight)


def add_product(total: Tensor, left: Tensor, right: Tensor, scale: float = 1, overwrite: bool = False) -> None:
    """Add `scale * left.T @ right` to a total that may be of a wider type."""
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        total.addmm_(left.T, right, beta=beta, alpha=scale)
    elif capability(total.device) >= (8, 0):
        torch.addmm(total, left.T, right, out_dtype=total.dtype, beta=beta, alpha=scale, out=total)
    else:
        if overwrite:
            total.zero_()
        # In pieces, since the product is made before it is added, and a CPU even widens it first.
        rows = max(1, _PRODUCT_AT_ONCE[total.device.type] // total.shape[1])
        for part, columns in zip(total.split(rows), left.split(rows, 1), strict=True):
            part.add_(columns.T @ right, alpha=scale)
