"""Flash attention's algorithm in bf16 matmuls, for a CPU that has them. torch's own kernel is no faster there in bf16.

A CPU's bf16 matmul sums in fp32 but rounds its result, which would blur a large score. So whatever is to be taken from
a score rides in two further columns of the query, against two columns of -1 in the key, and only the difference is
rounded. That is near zero wherever the probability matters.

Tiles come in few shapes, since oneDNN compiles and keeps a kernel for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from trainwright.backend.core.batching.packed_attention import TILED_MARK, RowLayout

QUERIES_IN_A_TILE, _KEYS = 64, 512
_QUERIES_OF_LONG_ROWS, _LONG_ROW = 128, 1024


def tiled_rows(query: Tensor, key: Tensor, value: Tensor, layout: RowLayout, scale: float) -> Tensor:
    """Causal, with each tensor as (tokens, heads, head size)."""
    if layout.tiling is None:
        layout.tiling = _Tiling(layout)
    return cast(Tensor, _TiledRows.apply(query, key, value, layout.tiling, scale))  # type: ignore[no-untyped-call]


class _Tiling:
    """Each row's queries and keys, filled up to whole tiles with its last token. Every layer of a pass uses the same.

    No real query attends to a key that fills up, and a query that fills up gets no gradient.
    """

    def __init__(self, layout: RowLayout) -> None:
        self.is_long = max(layout.lengths) > _LONG_ROW
        self.size = size = _QUERIES_OF_LONG_ROWS if self.is_long else QUERIES_IN_A_TILE
        queries, keys, real = [], [], []
        self._pairs: list[tuple[int, slice, int]] = []
        tiles = first_key = 0
        for span in layout.spans:
            own = torch.arange(span.own.start, span.own.stop)
            whole = own if span.whole is None else span.whole
            queries.append(_filled(own, size))
            keys.append(_filled(whole, size))
            real.append(tiles * size + torch.arange(len(own)))
            places = list(enumerate(range(span.borrowed, len(whole), size), tiles))
            for start in range(0, len(whole), _KEYS):
                for tile, place in places:
                    end = min(start + _KEYS, len(keys[-1]), -(-place // size) * size + size)
                    if place + size > start:
                        self._pairs.append((tile, slice(first_key + start, first_key + end), place - start))
            tiles, first_key = tiles + len(places), first_key + len(keys[-1])
        self._queries, self._keys, self._real = torch.cat(queries), torch.cat(keys), torch.cat(real)
        self.is_real = torch.zeros(len(self._queries), dtype=torch.bool).index_fill_(0, self._real, True)

    def as_tiles(self, tensor: Tensor, groups: int) -> Tensor:
        """As (tiles, key heads, queries times the heads that share a key, head size)."""
        rows = tensor.index_select(0, self._queries).view(-1, self.size, groups, tensor[0].numel() // groups)
        return rows.transpose(1, 2).reshape(len(rows), groups, -1, tensor.shape[2]).contiguous()

    def from_tiles(self, tiles: Tensor) -> Tensor:
        rows: Tensor = tiles.unflatten(2, (self.size, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        return rows.index_select(0, self._real)

    def as_keys(self, tensor: Tensor) -> Tensor:
        """As (key heads, keys, head size)."""
        return tensor.index_select(0, self._keys).transpose(0, 1)

    def from_keys(self, gradient: Tensor, like: Tensor) -> Tensor:
        total = gradient.new_zeros(len(like), like[0].numel())
        return total.index_add_(0, self._keys, gradient.transpose(0, 1).flatten(1)).view(like.shape).to(like.dtype)

    def pairs(self, *tensors: Tensor) -> Iterator[tuple[int, slice, int, list[Tensor]]]:
        """Each tile with each block of keys that it attends to.

        Yields the tile's number, the keys, the place among them of its first query, and that part of each tensor.
        """
        latest = None
        for tile, part, place in self._pairs:
            if part != latest:
                latest, blocks = part, [each[:, part].contiguous() for each in tensors]
            yield tile, part, place, blocks


def _filled(places: Tensor, size: int) -> Tensor:
    return torch.cat([places, places[-1].expand(-len(places) % size)])


class _Products:
    """Scaled products of a tile with a block of keys, less each query's amount. Each takes the place of the last."""

    def __init__(self, tiles: Tensor, amounts: Tensor, size: int, scale: float) -> None:
        high = amounts.to(tiles.dtype)
        self._tiles = torch.cat([tiles, torch.stack([high, (amounts - high).to(tiles.dtype)], -1)], -1).unbind()
        self._size, self._scale, (groups, rows) = size, scale, tiles.shape[1:3]
        room = tiles.new_empty(groups * rows * _KEYS)
        self._rooms = {n: room[: groups * rows * n].view(groups, rows, n) for n in range(size, _KEYS + 1, size)}
        self._future = tiles.new_full((size, 3 * size), -torch.inf).triu_(size + 1)[:, None]

    def of(self, tile: int, keys: Tensor) -> Tensor:
        return self._rooms[keys.shape[1]].baddbmm_(self._tiles[tile], keys.mT, beta=0, alpha=self._scale)

    def causal(self, tile: int, keys: Tensor, place: int) -> Tensor:
        scores, size = self.of(tile, keys), self._size
        if (first := max(place, 0)) < keys.shape[1]:
            future = self._future[..., size + first - place : size + keys.shape[1] - place]
            scores.unflatten(1, (size, -1))[..., first:].add_(future)
        return scores


def _subtracting(keys: Tensor) -> Tensor:
    return torch.nn.functional.pad(keys, (0, 2), value=-1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.baddbmm_(left, right)
    else:
        total.add_(torch.bmm(left, right))


@contextmanager
def _as_one_operator() -> Iterator[None]:
    """To the profiler, which would otherwise keep a million records of a long row's tiles."""
    with torch.profiler.record_function(TILED_MARK), torch.autocast("cpu", enabled=False):
        torch._C._autograd._enable_record_function(False)
        try:
            yield
        finally:
            torch._C._autograd._enable_record_function(True)


def _highest_scores(queries: Tensor, keys: Tensor, tiling: _Tiling, scale: float) -> Tensor:
    """Each query's, unscaled and rounded."""
    highest = queries.new_full(queries.shape[:-1], -torch.inf)
    scores, highests = _Products(queries, torch.zeros_like(highest), tiling.size, scale), highest.unbind()
    for tile, _, place, (block,) in tiling.pairs(keys):
        highests[tile].clamp_min_(scores.causal(tile, block, place).amax(-1))
    return highest.float().div_(scale)


def _totals(tiles: Tensor, tiling: _Tiling) -> Tensor:
    """For sums over blocks of keys. A short row has at most two, and needs no fp32."""
    return torch.zeros_like(tiles, dtype=torch.float32 if tiling.is_long else tiles.dtype)


class _TiledRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiling: _Tiling, scale: float) -> Tensor:
        with _as_one_operator():
            queries, keys = tiling.as_tiles(query, key.shape[1]), _subtracting(tiling.as_keys(key))
            highest = _highest_scores(queries, keys, tiling, scale)
            scores = _Products(queries, highest, tiling.size, scale)
            outputs, sums = _totals(queries, tiling), torch.zeros_like(highest)
            for tile, _, place, (block, values) in tiling.pairs(keys, tiling.as_keys(value)):
                weights = scores.causal(tile, block, place).exp_()
                sums[tile].add_(weights.sum(-1))
                _add_product(outputs[tile], weights, values)
            output = tiling.from_tiles(outputs.div_(sums[..., None]).to(query.dtype))
        ctx.save_for_backward(query, key, value, output, highest, sums)
        ctx.tiling, ctx.scale = tiling, scale
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, output, highest, sums), tiling, scale = ctx.saved_tensors, ctx.tiling, ctx.scale
        with _as_one_operator():
            groups, keys = key.shape[1], tiling.as_keys(key)
            # The weights come out as they did in the forward pass, so their sums divide the output's gradient.
            shares = tiling.is_real.view(-1, 1, tiling.size, 1) / sums.unflatten(2, (tiling.size, -1))
            pulls = tiling.as_tiles(incoming[0], groups).mul_(shares.flatten(2)[..., None])
            along = tiling.as_tiles(output, groups).float().mul_(pulls).sum(-1)
            queries = tiling.as_tiles(query, groups)
            scores = _Products(queries, highest, tiling.size, scale)
            grad_weights = _Products(pulls, along, tiling.size, scale)
            grad_queries = _totals(queries, tiling)
            grad_keys, grad_values = sums.new_zeros(2, *keys.shape)
            blocks = _subtracting(keys), _subtracting(tiling.as_keys(value)), keys
            for tile, part, place, (block, values, plain) in tiling.pairs(*blocks):
                weights = scores.causal(tile, block, place).exp_()
                grad_values[:, part].add_(torch.bmm(weights.mT, pulls[tile]))
                grad_scores = weights.mul_(grad_weights.of(tile, values))
                grad_keys[:, part].add_(torch.bmm(grad_scores.mT, queries[tile]))
                _add_product(grad_queries[tile], grad_scores, plain)
            del queries, pulls, scores, grad_weights, blocks
            grad_query = tiling.from_tiles(grad_queries.to(query.dtype))
            return grad_query, tiling.from_keys(grad_keys, key), tiling.from_keys(grad_values, value), None, None
