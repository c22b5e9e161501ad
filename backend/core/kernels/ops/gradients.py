"""Adding a weight's gradient in place, which only a process with no wrapper around its model may do."""

import torch
from torch import Tensor

_PRODUCT_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 25}


def total_gradient(weight: Tensor) -> Tensor:
    """The sum over the step's passes so far, to be added to in place.

    Every step uses the same memory for it. Made anew, it would land among the activations and split the room they free.
    """
    if weight.grad is None:
        if "gradient_room" not in vars(weight):
            vars(weight)["gradient_room"] = torch.empty_like(weight)
        weight.grad = vars(weight)["gradient_room"].zero_()
    return weight.grad


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left.T @ right` to a total that may be of a wider type."""
    if total.dtype == left.dtype:
        total.addmm_(left.T, right)
        return
    # In pieces, since the product is made before it is added, and a CPU even widens it first.
    rows = max(1, _PRODUCT_AT_ONCE[total.device.type] // total.shape[1])
    for part, columns in zip(total.split(rows), left.split(rows, 1), strict=True):
        part.add_(columns.T @ right)
