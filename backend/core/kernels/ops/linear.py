"""A linear layer with its LoRA, as one autograd function: fewer passes over memory, and less kept for backward.

The weight may be quantized, and the adapter may have dropout and DoRA's magnitudes.
"""

from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from trainwright.backend.core.kernels.ops.dropout import Dropout, SeededDropout, masked
from trainwright.backend.core.kernels.ops.gradients import add_product, total_gradient
from trainwright.backend.core.kernels.ops.shared_input import SharedInput, Sum
from trainwright.backend.core.kernels.site import Arguments, Draw, Gradients, Kernel, LayerSite, matmul_dtype
from trainwright.backend.core.modeling.packed_layers import bits_of, dequantized, refill

OUTPUT_UNREAD = ContextVar("output_unread", default=False)
"""Set while a gated MLP runs only for its backward pass. A placeholder then stands for its output."""


_UNFUSED = "stays_unfused"


@dataclass(frozen=True)
class Gating:
    """A gated activation, `activation(gate) * up`."""

    forward: Callable[[Tensor, Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
    """From the output's gradient, gate and up, any of which it may overwrite: the output, and their gradients."""


class FusingSite(LayerSite):
    """One whose kernels call `linear`."""

    def describe(self, example: Arguments) -> Hashable:
        self._dtype = matmul_dtype(example[0])
        return super().describe(example), *(each.p for each in self.layer.modules() if isinstance(each, nn.Dropout))

    def _drawn_linear(self, draw: Draw, part: str = "") -> Any:
        layer = self._drawn(draw, part)
        if bits_of(base := base_of(layer)):
            refill(base, lambda count: draw.indices(256, count).to(torch.uint8), draw.dtype(self._dtype))
        for name, dropout in list(getattr(layer, "lora_dropout", {}).items()):
            if isinstance(dropout, nn.Dropout):
                layer.lora_dropout[name] = SeededDropout(dropout.p)
        return layer


class LinearSite(FusingSite):
    title = "linear layers"

    @classmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        adapted = [layer for layer in network.modules() if hasattr(layer, "lora_A")]
        inside = {part for layer in adapted for part in layer.modules() if part is not layer}
        head = network.get_output_embeddings()
        for layer in network.modules():
            fusable = layer is not head and layer not in inside and is_fusable(layer)
            if fusable and (hasattr(layer, "lora_A") or layer.weight.requires_grad):
                yield cls(layer, accumulate)

    def kernels(self) -> list[Kernel]:
        return [Kernel("native", lambda x: linear(self.layer, x, self.accumulate))]

    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        width = example[0].shape[-1]
        tokens = draw.tokens(max(width, self.layer.out_features))
        return self._with(self._drawn_linear(draw)), (draw((1, tokens, width), example[0].dtype),)


def base_of(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def leave_unfused(model: nn.Module) -> None:
    """Each layer with an adapter keeps peft's own code."""
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            vars(layer)[_UNFUSED] = True


def is_fusable(layer: Any) -> bool:
    base = base_of(layer) if hasattr(layer, "lora_A") else layer
    variants = {type(each).__name__ for each in getattr(layer, "lora_variant", {}).values()}
    if (type(base) is not nn.Linear and not bits_of(base)) or hasattr(layer, _UNFUSED):
        return False
    return not variants or (variants == {"DoraLinearVariant"} and not base.weight.requires_grad)


def linear(layer: Any, x: Tensor, accumulate: bool, gated: tuple[Gating, Tensor] | None = None) -> Tensor:
    """With `gated`, the layer's input is the gated activation of `x` and another tensor: computed again, not kept."""
    base, a, b, magnitude, scale, dropout = base_of(layer), None, None, None, 0.0, None
    if base is not layer and not layer.disable_adapters:
        (name,) = layer.active_adapters
        a, b, scale = layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]
        magnitude = layer.lora_magnitude_vector[name].weight if layer.lora_variant else None
        dropout = Dropout.of(layer.lora_dropout[name])
    dtype = matmul_dtype(x if bits_of(base) else base.weight)
    inputs: tuple[Tensor | None, ...]
    if gated:
        settings = _Settings(base, accumulate, scale, dropout, gated[0], None)
        inputs = (None, *(each.reshape(-1, x.shape[-1]).to(dtype) for each in (x, gated[1])))
    else:
        shared = SharedInput.of(x, dtype)
        settings = _Settings(base, accumulate, scale, dropout, None, shared.gradient)
        inputs = (shared.link, shared.values, None)
    small = (None if each is None else each.to(dtype) for each in (base.bias, a, b))
    output = _Linear.apply(settings, base.weight, *inputs, *small, magnitude)  # type: ignore[no-untyped-call]
    work = settings.postponed.pop() if settings.postponed else None
    if work and not OUTPUT_UNREAD.get():
        output = _Postponed.apply(output, work)  # type: ignore[no-untyped-call]
    return cast(Tensor, output.view(*x.shape[:-1], base.out_features))


@dataclass(frozen=True)
class _Settings:
    base: Any
    accumulate: bool
    """Whether the weight's gradient is added to in place."""
    scale: float
    dropout: Dropout | None
    gating: Gating | None
    input_gradient: Sum | None
    postponed: list[Callable[[], Tensor]] = field(default_factory=list)
    """It must not refer to these settings. A recomputation leaves it here, and a cycle would keep its wide input."""

    @property
    def inner_scale(self) -> float:
        """LoRA's and dropout's, which cost least between the two thin matmuls."""
        return self.scale * self.dropout.scale if self.dropout else self.scale

    def matrix(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        """Made again for the backward pass, so that no second copy of the model is kept."""
        return dequantized(self.base, weight, dtype) if bits_of(self.base) else weight.to(dtype)


def _add_matmul(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    if total is None:
        return torch.mm(left, right)
    return torch.addmm(total, left, right) if total.ndim == 1 else total.addmm_(left, right)


def _plus_matmuls(total: Tensor | None, large: tuple[Tensor, Tensor], thin: tuple[Tensor, Tensor] | None) -> Tensor:
    """LoRA's thin matmul comes first. The large one then reads its result while it has time to spare."""
    return _add_matmul(total if thin is None else _add_matmul(total, *thin), *large)


def _scaled_matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _lora_output(
    base: Any, matrix: Tensor | None, inputs: Tensor, bias: Tensor | None, thin: tuple[Tensor, Tensor] | None
) -> Tensor:
    """With no matrix, by bitsandbytes' own layer, which on a GPU has matmuls that read the packed weight."""
    if matrix is not None:
        return _plus_matmuls(bias, (inputs, matrix.to(inputs.dtype).T), thin)
    output: Tensor = base.forward(inputs).to(inputs.dtype)
    return output if thin is None else _add_matmul(output, *thin)


def _row_norms(matrix: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of the weight with its adapter merged in. A sum of its factors' norms would lose a row that the two cancel in."""
    return cast(Tensor, torch.linalg.vector_norm(torch.addmm(matrix, b, a, alpha=scale), dim=1, dtype=torch.float32))


class _Postponed(torch.autograd.Function):
    """Computes an MLP's output, for which `_Linear` gave a placeholder, once that has saved its tensors.

    A checkpointed block is recomputed only up to the last tensor that it saves, and so never repeats this matmul.
    """

    @staticmethod
    def forward(ctx: Any, _placeholder: Tensor, work: Callable[[], Tensor]) -> Tensor:
        return work()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        return incoming[0], None


class _Linear(torch.autograd.Function):
    """DoRA is LoRA's output plus `(magnitude / norms - 1) * directed`, where the norms count as constants.

    `directed` is the input after dropout, times the merged weight. With dropout that is a second large matmul each way.
    """

    @staticmethod
    def forward(ctx: Any, settings: _Settings, weight: Tensor, *tensors: Any) -> Tensor:
        _link, x, up, bias, a, b, magnitude = tensors
        inputs, dropout = settings.gating.forward(x, up) if settings.gating else x, settings.dropout
        dropped = masked(inputs, dropout.mask(inputs) if dropout else None)
        inner = None if a is None else _scaled_matmul(dropped, a.T, settings.inner_scale)
        thin, directed, norms = None if inner is None else (inner, b.T), None, None
        if magnitude is not None and thin is not None:
            matrix = settings.matrix(weight, x.dtype)
            # bitsandbytes rounds an 8-bit layer's input too.
            output = _lora_output(settings.base, None if bits_of(settings.base) == 8 else matrix, inputs, bias, thin)
            norms = _row_norms(matrix, a, b, settings.scale)
            if dropout:
                directed = torch.mm(*thin).addmm_(dropped, matrix.T, alpha=dropout.scale)
            else:
                directed = output if bias is None else output - bias
            # The gain is near 1, where 16 bits would round most of its training away.
            output = torch.addcmul(output, directed, (magnitude / norms).sub_(1).to(x.dtype))
        else:
            work = partial(_lora_output, settings.base, None if bits_of(settings.base) else weight, inputs, bias, thin)
            if settings.gating:
                settings.postponed.append(work)
                output = x.new_empty_strided((len(x), settings.base.out_features), (0, 0))
            else:
                output = work()
        ctx.settings = settings
        needs_inputs = settings.gating or ctx.needs_input_grad[1] or ctx.needs_input_grad[6]
        ctx.save_for_backward(x if needs_inputs else None, up, weight, a, b, inner, magnitude, norms, directed)
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Gradients:
        (inputs, up, weight, a, b, inner, magnitude, norms, directed), settings = ctx.saved_tensors, ctx.settings
        _, for_weight, for_link, for_gate, for_up, for_bias, for_a, for_b, for_magnitude = ctx.needs_input_grad
        gradient, total = incoming[0].contiguous(), settings.input_gradient or Sum()
        gain = None if magnitude is None else (magnitude / norms)[:, None]
        grad_inner = mask = grad_gate = grad_up = grad_weight = grad_a = grad_b = None
        if a is not None:
            grad_inner = _scaled_matmul(gradient, b if gain is None else (gain * b).to(b.dtype), settings.inner_scale)
        if settings.dropout:
            mask = settings.dropout.mask(gradient.new_empty(()).expand(len(gradient), a.shape[1]))
        if for_link or for_gate or for_up:
            matrix = settings.matrix(weight, gradient.dtype)
            thin = None if grad_inner is None else (grad_inner, a)
            if mask is not None and thin is not None:
                of_dropped = torch.mm(*thin)
                if gain is not None:
                    of_dropped.addmm_(gradient, matrix * (gain - 1).to(matrix.dtype), alpha=settings.dropout.scale)
                of_dropped, thin = masked(of_dropped, mask, in_place=True), None
                total.value = of_dropped if total.value is None else total.value.add_(of_dropped)
            elif gain is not None:
                matrix = matrix * gain.to(matrix.dtype)
            total.value = _plus_matmuls(total.value, (gradient, matrix), thin)
            del matrix
        if for_gate or for_up:
            inputs, grad_gate, grad_up = settings.gating.backward(total.value, inputs, up)
        elif settings.gating:
            inputs = settings.gating.forward(inputs, up)
        if for_weight and settings.accumulate:
            add_product(total_gradient(settings.base.weight), gradient, inputs)
        elif for_weight:
            grad_weight = torch.mm(gradient.T, inputs)
        if for_a and grad_inner is not None:
            grad_a = torch.mm(grad_inner.T, masked(inputs, mask, in_place=settings.gating is not None))
        if for_b:
            grad_b = torch.mm(inner.T, gradient).T  # Twice as fast as the other way round.
            grad_b = grad_b if gain is None else grad_b.mul_(gain)
        grad_bias = gradient.sum(0) if for_bias else None
        grad_magnitude = (gradient * directed).sum(0) / norms if for_magnitude else None
        return None, grad_weight, None, grad_gate, grad_up, grad_bias, grad_a, grad_b, grad_magnitude
