"""Counts the bytes that operators and Triton kernels read and write, as if no cache held any of them."""

import inspect
import math
from collections import Counter, defaultdict
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ELEMENT_WISE, MATMUL, ATTENTION = "element-wise", "matmul", "attention"

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "mv", "addmv", "addmv_", "dot"}
_FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Their first argument gives only a shape, or is overwritten.
_BLIND = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_GATHERS = {"embedding", "index_select", "gather", "index"}
_SCATTERS = {"scatter_add_", "index_add_"}

# How often each tensor is read or written, from Liger's source. A half is half of its columns.
_PASSES = {
    "_rms_norm_forward_kernel": {"X_ptr": 1, "W_ptr": 1, "Y_ptr": 1, "RSTD_ptr": 1},
    "_rms_norm_backward_kernel": {"dY_ptr": 1, "X_ptr": 1, "W_ptr": 1, "RSTD_ptr": 1, "dX_ptr": 1, "dW_ptr": 1},
    "_triton_rope_strided": {"q_ptr": 1, "k_ptr": 1, "cos_ptr": 0.5, "sin_ptr": 0.5, "q_out_ptr": 1, "k_out_ptr": 1},
    "_swiglu_forward_kernel": {"a_ptr": 1, "b_ptr": 1, "c_ptr": 1},
    # The gradients overwrite the inputs.
    "_swiglu_backward_kernel": {"dc_ptr": 1, "a_ptr": 2, "b_ptr": 2},
    # The logits are read for their sum, read for their gradient, and overwritten with it.
    "liger_cross_entropy_kernel": {"X_ptr": 3, "Y_ptr": 1, "loss_ptr": 1},
}


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes, self.launches = defaultdict(Counter), defaultdict(Counter)
        """By kind, then by operator."""

    def __torch_dispatch__(self, operator, _types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        name, outputs = operator.overloadpacket.__name__, _tensors(result)
        if outputs and not operator.is_view and name not in _FREE:
            inputs = _tensors((arguments, {key: each for key, each in (keywords or {}).items() if key != "out"}))
            kind = MATMUL if name in _MATMULS else ATTENTION if "attention" in name or "attn" in name else ELEMENT_WISE
            self._add(kind, name, _moved(name, inputs, outputs))
            if kind == ATTENTION and "backward" in name:
                self._add_head_sums(*outputs[:3])
        return result

    def _add(self, kind, name, moved):
        self.bytes[kind][name] += moved
        self.launches[kind][name] += 1

    def _add_head_sums(self, query, *others):
        """Flash attention makes a gradient for each query head and then sums each group, out of a mode's sight."""
        for each in others:
            if each.numel() < query.numel():
                self._add(ELEMENT_WISE, "sum of grouped heads", _size(query) + _size(each))

    def launch(self, kernel, *arguments, **keywords):
        name, parameters = kernel.__name__, inspect.signature(kernel).parameters
        named = dict(zip(parameters, arguments, strict=False)) | keywords
        tensors = {key: each for key, each in named.items() if isinstance(each, torch.Tensor)}
        if unknown := tensors.keys() - _PASSES.get(name, {}).keys():
            raise LookupError(f"Add to _PASSES how often {name} reads and writes {', '.join(sorted(unknown))}.")
        self._add(ELEMENT_WISE, name, sum(int(_PASSES[name][key] * _size(each)) for key, each in tensors.items()))


@contextmanager
def launching(launch):
    """In place of Triton's interpreter, `launch` gets each kernel's function and its arguments."""
    from triton.runtime.interpreter import GridExecutor

    with patch.object(GridExecutor, "__call__", lambda self, *given, **named: launch(self.fn, *given, **named)):
        yield


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _size(*tensors):
    """What is broadcast counts once."""
    return sum(
        each.itemsize
        * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step or not size)
        for each in tensors
    )


def _moved(name, inputs, outputs):
    if name in _GATHERS:
        return _size(*inputs[1:]) + 2 * _size(*outputs)
    if name in _SCATTERS:  # Each value is read, and so is the one that it is added to, which is then written.
        return _size(inputs[1]) + 3 * _size(inputs[2])
    if name == "nll_loss_forward":
        return inputs[0].itemsize * inputs[1].numel() + _size(*inputs[1:], *outputs)
    if name == "nll_loss_backward":
        return _size(inputs[0], *inputs[2:], *outputs)
    read = {id(each): each for each in inputs[name in _BLIND :]}
    return _size(*read.values(), *outputs)
