"""Putting a model's changed parameters back under the names, and into the shapes, that its base stores."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainwright.backend.core.modeling.transformers_internals import revert_weight_conversion
from trainwright.backend.core.modeling.weights.deferred import Deferred, computed, values_of

_Changes = list[tuple[Deferred, Tensor]]
"""Parameters as they were loaded, each with its new value."""


def as_stored(
    network: Any, base: Mapping[str, Deferred], origins: Mapping[str, Deferred], changed: Mapping[str, Tensor]
) -> dict[str, Deferred]:
    """Every tensor of the base, in its order, and then those that it lacks."""
    tensors, added = dict(base), {}
    groups: dict[frozenset[str], _Changes] = {}
    for name, value in changed.items():
        if (origin := origins.get(name)) is None:
            added[name] = value
        elif origin.is_as_stored:
            tensors[min(origin.sources)] = _deferred(value)
        else:
            overlapping = [sources for sources in groups if sources & origin.sources]
            changes = [change for sources in overlapping for change in groups.pop(sources)]
            groups[origin.sources.union(*overlapping)] = [*changes, (origin, value)]

    @functools.lru_cache(maxsize=1)
    def restored(sources: frozenset[str]) -> dict[str, Tensor]:
        return _restored({name: base[name] for name in sources}, groups[sources])

    def part(sources: frozenset[str], name: str) -> Tensor:
        return restored(sources)[name]

    for sources in groups:
        for name in sorted(sources):
            del tensors[name]  # To the end, so that a group is written in one go and computed once.
            like = torch.empty(base[name].shape, device="meta")
            tensors[name] = computed(like, functools.partial(part, sources, name))
    return tensors | {name: _deferred(value) for name, value in revert_weight_conversion(network, added).items()}


def stored_types(
    tensors: Mapping[str, Deferred], base: Mapping[str, Deferred], origins: Mapping[str, Deferred], wanted: torch.dtype
) -> dict[str, torch.dtype]:
    """Only parameters are cast, and not those that the base stores wider than the rest, which it does for a reason."""
    values: Counter[torch.dtype] = Counter()
    parameters = {source for origin in origins.values() for source in origin.sources}
    for name in parameters:
        values[base[name].dtype] += base[name].numel()
    usual = values.most_common(1)[0][0]

    def is_kept(name: str) -> bool:
        if name not in base or tensors[name].shape != base[name].shape:
            return not tensors[name].is_floating_point()
        dtype = base[name].dtype
        return name not in parameters or not dtype.is_floating_point or dtype.itemsize > usual.itemsize

    return {name: base.get(name, tensors[name]).dtype if is_kept(name) else wanted for name in tensors}


def _deferred(value: Tensor) -> Deferred:
    return computed(value, functools.partial(values_of, value))


def _restored(sources: Mapping[str, Deferred], changes: _Changes) -> dict[str, Tensor]:
    """Loading only moves values about, so loading their positions in their stead shows where each one came from."""
    sizes = [source.numel() for source in sources.values()]

    def by_name(flat: Tensor) -> dict[str, Tensor]:
        parts = zip(sources.items(), flat.split(sizes), strict=True)
        return {name: part.view(source.shape) for (name, source), part in parts}

    values = torch.empty(sum(sizes))
    for name, part in by_name(values).items():
        part.copy_(sources[name].read())
    for origin, value in changes:
        new = values_of(value).cpu()
        numbers = torch.arange(len(values), dtype=torch.int32 if len(values) < 2**31 else torch.int64)
        for positions, rows in zip(origin.made_of(by_name(numbers)).chunk(16), new.chunk(16), strict=True):
            values[positions] = rows
    return by_name(values)
