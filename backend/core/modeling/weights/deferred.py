"""Tensors that are read or computed each time that they are used, so that a model of any size runs in little memory."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_SAME_VALUES = (_aten.alias.default, _aten.detach.default)
_StandIns = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class _Formula:
    compute: Callable[[_StandIns], Tensor]
    sources: frozenset[str] = frozenset()
    is_as_stored: bool = False


class Deferred(Tensor):
    """It has a shape and a type but no memory. An operator that is given one gets its values, for that call alone."""

    _is_recording: ClassVar[bool] = False
    _formula: _Formula
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, like: Tensor, device: torch.device, formula: _Formula) -> Self:
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        tensor._formula = formula
        return tensor

    @property
    def sources(self) -> frozenset[str]:
        """The names of the stored tensors that it is made of. None are left once it has been written to."""
        return self._formula.sources

    @property
    def is_as_stored(self) -> bool:
        """Whether it is its one source, with every value in the same place."""
        return self._formula.is_as_stored

    def read(self) -> Tensor:
        return self._formula.compute({}).to(self.device, self.dtype)

    def on(self, device: torch.device) -> "Deferred":
        return Deferred(self, device, self._formula)

    def made_of(self, stand_ins: _StandIns) -> Tensor:
        """What it would be if its sources held these values."""
        return self._formula.compute(stand_ins)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return nn.Parameter(self.read().clone(), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        first, keywords = arguments[0], keywords or {}
        if operator in _SAME_VALUES:
            return cls(first, first.device, first._formula)
        if operator is _aten.set_.source_Tensor and arguments[1] is first:  # torch's parametrizations do this.
            return first
        if operator._schema.is_mutable and isinstance(first, cls):
            held = first.read().clone()
            first._formula = _Formula(lambda _: held)
            operator(held, *tree_map_only(cls, cls.read, arguments[1:]), **keywords)
            return first
        tensors = [each for each in tree_leaves(arguments) if isinstance(each, Tensor)]
        gives_tensors = all("Tensor" in str(each.type) for each in operator._schema.returns)
        if cls._is_recording and gives_tensors and all(isinstance(each, cls) for each in tensors):
            return _recorded(operator, arguments, keywords, tensors)
        return operator(*tree_map_only(cls, _value, arguments), **tree_map_only(cls, _value, keywords))


def stored(name: str, like: Tensor, read: Callable[[], Tensor]) -> Deferred:
    """A tensor that others can be traced back to, by its name."""
    device, dtype = torch.device("cpu"), like.dtype

    def compute(stand_ins: _StandIns) -> Tensor:
        return stand_ins[name] if stand_ins else read().to(device, dtype)

    return Deferred(like, device, _Formula(compute, frozenset([name]), is_as_stored=True))


def computed(like: Tensor, compute: Callable[[], Tensor]) -> Deferred:
    return Deferred(like, torch.device("cpu") if like.is_meta else like.device, _Formula(lambda _: compute()))


def values_of(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Deferred) else tensor.detach()


def read_into_memory(tensor: Deferred) -> None:
    """It stays the same object, so that ties and references to it hold."""
    values = tensor.read().clone(memory_format=torch.contiguous_format)
    is_parameter = isinstance(tensor, nn.Parameter)
    torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)


@contextmanager
def recording() -> Iterator[None]:
    """Meanwhile, what is made of deferred tensors alone is deferred too: in every thread, as loading uses several."""
    Deferred._is_recording = True
    try:
        yield
    finally:
        Deferred._is_recording = False


def forget() -> None:
    _recent.cache_clear()


def _value(tensor: Deferred) -> Tensor:
    # A stack of experts is indexed once for each expert, in turn with the block's other stack.
    return _recent(tensor._formula, tensor.device, tensor.dtype) if tensor.dim() == 3 else tensor.read()


@functools.lru_cache(maxsize=2)
def _recent(formula: _Formula, device: torch.device, dtype: torch.dtype) -> Tensor:
    return formula.compute({}).to(device, dtype)


def _recorded(operator: Any, arguments: Any, keywords: Any, tensors: list[Any]) -> Any:
    def on_meta(tensor: Deferred) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    formulas = tree_map_only(Deferred, lambda each: each._formula, arguments)
    sources, device = frozenset().union(*(each.sources for each in tensors)), tensors[0].device

    def compute(part: int | None, stand_ins: _StandIns) -> Tensor:
        inputs = tree_map_only(_Formula, lambda each: each.compute(stand_ins).contiguous(), formulas)
        is_cast = stand_ins and operator is _aten._to_copy.default  # Stand-ins keep their own type.
        result: Tensor = inputs[0] if is_cast else operator(*inputs, **keywords)
        return result if part is None else result[part]

    def deferred(part: int | None, like: Tensor) -> Deferred:
        return Deferred(like, keywords.get("device") or device, _Formula(functools.partial(compute, part), sources))

    placed = {"device": "meta"} if "device" in keywords else {}
    likes = operator(*tree_map_only(Deferred, on_meta, arguments), **keywords | placed)
    return deferred(None, likes) if isinstance(likes, Tensor) else [deferred(*each) for each in enumerate(likes)]
