"""RMS norms, computed in fp32 and scaled by `offset + weight`."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.linear import is_fusable
from trainwright.backend.core.kernels.ops.matching import WIDTH, first_exact
from trainwright.backend.core.kernels.ops.mlp import is_gated_mlp
from trainwright.backend.core.kernels.site import (
    Arguments,
    Draw,
    Gradients,
    Kernel,
    LayerSite,
    has_32_bit_offsets,
    kind_of,
    matmul_dtype,
    shell,
)

_BLOCK_NORMS = ("input_layernorm", "post_attention_layernorm")
_LEAST_SCALE = 1e-12
"""It stands in for a norm's scale of zero, so that the scaling can be undone."""


class NormSite(LayerSite):
    title = "RMS norms"
    liger_modules = ("rms_norm",)

    def __init__(self, layer: Any, epsilon: float, offset: float, keep_output: bool, heads: int) -> None:
        super().__init__(layer, accumulate=False)
        self._epsilon, self._offset, self._keep_output, self._heads = epsilon, offset, keep_output, heads

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        matched: dict[Hashable, float | None] = {}
        lean, heads = (
            norms_that_keep_outputs(network),
            getattr(network.config.get_text_config(), "num_attention_heads", 1),
        )
        for layer in network.modules():
            if epsilon := _epsilon(layer):
                if (kind := kind_of(layer)) not in matched:
                    matched[kind] = _offset_of(layer, epsilon)
                if (offset := matched[kind]) is not None:
                    yield cls(layer, epsilon, offset, layer in lean, heads)

    def describe(self, example: Arguments) -> Hashable:
        return super().describe(example), self._keep_output

    def kernels(self) -> list[Kernel]:
        return [
            Kernel("liger", self._liger, lambda x: has_32_bit_offsets(x.numel())),
            Kernel("native", lambda x: rms_norm(x, self.layer.weight, self._epsilon, self._offset, self._keep_output)),
        ]

    def _liger(self, x: Tensor) -> Tensor:
        # "gemma" rounds only once. Not in place, since the output's gradient may be the residual stream's too.
        return cast(Tensor, _liger_function().apply(x, self.layer.weight, self._epsilon, self._offset, "gemma", False))

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        # A norm of each head has that many more rows, for which Liger takes another kernel.
        width, heads = example[0].shape[-1], self._heads if example[0].ndim == 4 else 1
        x = draw((1, draw.tokens(heads * width), heads, width), example[0].dtype)
        return self._with(self._drawn(draw)), (x,)


@functools.cache
def _liger_function() -> Any:
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction

    class LigerRmsNorm(LigerRMSNormFunction):  # type: ignore[misc]
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Any:
            """Liger's output is a view, which autograd would not let a router's jitter change in place."""
            return LigerRMSNormFunction.forward(ctx, *arguments).detach()

    return LigerRmsNorm


def norms_that_keep_outputs(network: nn.Module) -> set[nn.Module]:
    """The output of another norm may be changed in place, as by a router's jitter, and then could not be kept."""
    mlps: dict[nn.Module, Any] = {block: block._modules.get("mlp") or nn.Identity() for block in network.modules()}
    dense = [block for block, mlp in mlps.items() if is_gated_mlp(mlp) and is_fusable(mlp.down_proj)]
    return {norm for block in dense for name, norm in block.named_children() if name in _BLOCK_NORMS}


def _epsilon(module: Any) -> float | None:
    if "RMSNorm" not in type(module).__name__:
        return None
    if [(name, each.ndim) for name, each in module.named_parameters()] != [("weight", 1)]:
        return None
    return getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)


def _offset_of(layer: nn.Module, epsilon: float) -> float | None:
    small = shell(layer)
    small.weight = nn.Parameter(torch.ones(WIDTH))
    return first_exact(small, (0.0, 1.0), lambda offset, x: rms_norm(x, small.weight, epsilon, offset, False))


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float, keep_output: bool) -> Tensor:
    """With `keep_output` the backward pass needs no input, which saves memory where the next layer keeps the output.

    That is then in the type of the matmuls, so that the layers after it share one copy.
    """
    scale = weight.float() + offset if offset else weight.float()
    return cast(Tensor, _RmsNorm.apply(x, scale, epsilon, keep_output and matmul_dtype(x) != torch.float16))  # type: ignore[no-untyped-call]


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, epsilon: float, keep_output: bool) -> Tensor:
        norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse = norms.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        if keep_output:
            scale = scale.masked_fill(scale.abs() < _LEAST_SCALE, _LEAST_SCALE)
        output: Tensor = (x * inverse).mul_(scale).to(matmul_dtype(x) if keep_output else x.dtype)
        ctx.save_for_backward(output if keep_output else x, scale, inverse)
        ctx.keep_output, ctx.version, ctx.dtype = keep_output, output._version, x.dtype
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (kept, scale, inverse), gradient = ctx.saved_tensors, incoming[0]
        if ctx.keep_output and kept._version != ctx.version:  # Autograd does not look in a recomputed block.
            raise RuntimeError("the model changes a norm's output in place")
        normed = kept / scale if ctx.keep_output else kept * inverse
        products = (gradient * normed).reshape(-1, len(scale))
        along = torch.mv(products, scale).view_as(inverse).div_(-len(scale))
        grad_x = normed.mul_(along).addcmul_(gradient, scale).mul_(inverse).to(ctx.dtype)
        return grad_x, products.sum(0) if ctx.needs_input_grad[1] else None, None, None
