"""What an operation declares: the places in a model that it matches, its kernels, and how to try them out."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

Provider = Literal["liger", "native"]
Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Gradients = tuple[Tensor | None, ...]

_MOST_TRIAL_VALUES = 1 << 25
_MOST_TRITON_VALUES = 2**31 - 1
_SETTINGS = (int, float, str, type(None))


@dataclass(frozen=True)
class Kernel:
    provider: Provider
    run: Function
    supports: Callable[..., bool] = lambda *_: True
    """Asked at every call, since no trial reaches the largest tensors of a run."""


def has_32_bit_offsets(values: int) -> bool:
    """Triton computes an offset in 32 bits unless the kernel says otherwise, and one that overflows is no error."""
    return 0 < values <= _MOST_TRITON_VALUES


def matmul_dtype(otherwise: Tensor) -> torch.dtype:
    device = otherwise.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else otherwise.dtype


class Draw:
    """The random tensors of one trial. An `exact` one gives the same values, in fp32."""

    def __init__(self, device: torch.device, tokens: int, exact: bool = False) -> None:
        self.device, self.exact, self._tokens = device, exact, tokens
        self._generator = torch.Generator(device).manual_seed(0)
        self.leaves: list[Tensor] = []
        """Those that take a gradient."""

    def tokens(self, values_each: int) -> int:
        return max(1, min(self._tokens, _MOST_TRIAL_VALUES // values_each))

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if self.exact else dtype

    def __call__(self, shape: Sequence[int], dtype: torch.dtype, scale: float = 1, trained: bool = True) -> Tensor:
        values = torch.randn(shape, generator=self._generator, device=self.device).mul_(scale)
        drawn = nn.Parameter(values.to(dtype).to(self.dtype(dtype)), trained)
        self.leaves += [drawn] * trained
        return drawn

    def indices(self, below: int, count: int) -> Tensor:
        return torch.randint(below, (count,), generator=self._generator, device=self.device)


class Site(ABC):
    """One place where a kernel can stand in: the function that `names` holds under `name`."""

    title: ClassVar[str]
    in_blocks: ClassVar[bool] = True
    """Whether it lies in the model's own layers, which a compiler or ZeRO-3 must have to itself."""
    liger_modules: ClassVar[tuple[str, ...]] = ()
    """Those of `liger_kernel.ops` that it runs. An error in them, or in its own file, is its kernel's fault."""

    def __init__(self, names: dict[str, Any], name: str, own: Function) -> None:
        self.names, self.name, self.own = names, name, own

    @classmethod
    @abstractmethod
    def find(cls, network: Any, accumulate: bool) -> Iterator[Self]:
        """With `accumulate`, kernels may add a weight's gradient in place."""

    @abstractmethod
    def kernels(self) -> list[Kernel]:
        """The likeliest to be fastest comes first."""

    @abstractmethod
    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        """A call's widths and types, or None if no kernel takes it. Kernels get only signatures that were proved."""

    def describe(self, example: Arguments) -> Hashable:
        """Whatever else tells two sites apart. It is asked during a call, when sharded weights are whole."""
        return None

    @abstractmethod
    def trial(self, example: Arguments, draw: Draw) -> tuple[Self, Arguments]:
        """A site like this one and arguments like those of a real call, with random values."""


class LayerSite(Site):
    """Only `forward` is replaced, so no parameter is renamed."""

    def __init__(self, layer: Any, accumulate: bool) -> None:
        super().__init__(vars(layer), "forward", layer.forward)
        self.layer, self.accumulate = layer, accumulate
        self._weights: dict[str, tuple[tuple[int, ...], torch.dtype, bool]] = {}

    def signature(self, *arguments: Any, **keywords: Any) -> Hashable | None:
        if keywords or len(arguments) != 1:
            return None
        return arguments[0].shape[-1], arguments[0].dtype

    def describe(self, example: Arguments) -> Hashable:
        parameters = self.layer.named_parameters()
        self._weights = {name: (tuple(each.shape), each.dtype, each.requires_grad) for name, each in parameters}
        return kind_of(self.layer), *self._weights.items()

    def _drawn(self, draw: Draw, part: str = "", rows: int | None = None) -> Any:
        """A copy of the layer, or of one part, whose weights have the shapes and types that the real ones run in."""
        drawn, prefix = shell(self.layer.get_submodule(part)), f"{part}." if part else ""
        for name, (shape, dtype, trained) in self._weights.items():
            if name.startswith(prefix):
                owner, _, attribute = name.removeprefix(prefix).rpartition(".")
                scale = shape[-1] ** -0.5 if len(shape) > 1 else 0.5
                weight = draw((rows or shape[0], *shape[1:]), dtype, scale, trained)
                drawn.get_submodule(owner)._parameters[attribute] = weight
        return drawn

    def _with(self, layer: Any) -> Self:
        twin = copy.copy(self)
        twin.layer, twin.own = layer, layer.forward
        return twin


def kind_of(layer: nn.Module) -> Hashable:
    """A setting may differ from layer to layer, as a clamp's limit does. A layer's number is no setting."""
    settings = [
        (name, value)
        for name, value in vars(layer).items()
        if isinstance(value, _SETTINGS) and name not in ("training", "layer_idx")
    ]
    return *(type(each).__qualname__ for each in (layer, *layer.children())), *settings


def shell(layer: nn.Module) -> Any:
    """A copy that runs the layer's own code, and whose parts can be exchanged without touching the original's."""
    copied = copy.copy(layer)
    vars(copied).pop("forward", None)
    copied._parameters = dict(layer._parameters)
    copied._modules = {name: None if part is None else shell(part) for name, part in layer._modules.items()}
    copied.training = True
    return copied
