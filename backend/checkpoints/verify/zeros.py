"""Finding weights that an interrupted or preallocated copy left as zeros, where no checksum can.

Sound models hold zeros too: biases, fresh LoRA B matrices, spare embedding rows, whatever was pruned. Those follow the
model's structure, and recur in tensors of one kind. A copy's zeros begin and end wherever it happened to stop.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trainwright.backend.checkpoints.tensors import LEAST_GAP_BYTES, Scan, Stored, StoredTensor
from trainwright.backend.checkpoints.verify.model_files import ModelFiles
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.units import first_listed, size

_SECTOR_BYTES, _PAGE_BYTES = 512, 4096
_LEAST_END_BYTES = 8
_FEW_GAPS, _MOST_GAPS = 4, 1000
"""More than a few in one tensor are a pattern, as in a mask. With more than the most, only the longer ones are kept."""
_DWARFS = 16
_CHANCE = 1e-9
"""How unlikely a gap must be in its tensor, given the zeros that are scattered over that."""
_SPARSE = 0.02
"""With this share of scattered zeros, a tensor was pruned or rounded to few values."""
_WEIGHT = re.compile(r"(\.|^)(q?weight|weight_packed|weight_scale(_inv)?|scales|\w+_proj(_blocks)?|lora_embedding_B)$")
_NORM = re.compile(r"(?i)(norm|(^|[._])ln)[^.]*\.(weight|gamma)$")


@dataclass(frozen=True)
class Tokens:
    """Which tensors have a row for each token, and which of those rows text needs."""

    rows: int | None
    ordinary: int | None
    """One more than the last id that is no added token's."""


@dataclass(frozen=True)
class _Gap:
    """Values of one tensor, one after another, in which no bit is set."""

    name: str
    tensor: StoredTensor
    start: int
    stop: int
    telling: int = 1
    """So many zeros in a row are no chance in this tensor."""
    is_sparse: bool = False
    is_patterned: bool = False

    @property
    def offsets(self) -> tuple[int, int]:
        return (
            self.tensor.start + self.start * self.tensor.value_bytes,
            self.tensor.start + self.stop * self.tensor.value_bytes,
        )

    @cached_property
    def sides(self) -> list[int]:
        return [side for side in self.tensor.shape if side > 1] or [1]

    @property
    def is_whole(self) -> bool:
        return self.offsets == (self.tensor.start, self.tensor.end)

    @property
    def is_weight(self) -> bool:
        """Of a layer, and not a bias or a learned token. Packed values may be stored as one column."""
        return bool(_WEIGHT.search(self.name)) and (len(self.sides) > 1 or not self.tensor.is_float)

    @property
    def splits_a_row(self) -> bool:
        width = self.sides[-1]
        loose = max(-self.start % width, self.stop % width)
        if self.start // width == (self.stop - 1) // width and self.stop - self.start < width:
            loose = self.stop - self.start
        return loose >= self.telling and not self.is_patterned

    @cached_property
    def kind(self) -> str:
        """What the same tensor of each layer has in common."""
        return "lora_B" if ".lora_B." in self.name else re.sub(r"\d+", "#", self.name)

    @property
    def is_pages(self) -> bool:
        return self.offsets[1] - self.offsets[0] >= _PAGE_BYTES and self.lies_on(_PAGE_BYTES)

    def lies_on(self, block: int) -> bool:
        """Whether each end inside the tensor is at the edge of a block of the disk."""
        first, last = self.offsets
        slack = self.telling * self.tensor.value_bytes
        return (first == self.tensor.start or -first % block < slack) and (
            last == self.tensor.end or last % block < slack
        )


@dataclass(frozen=True)
class _Stretch:
    """Gaps that follow one another in a file."""

    gaps: list[_Gap]
    ends_file: bool

    @property
    def offsets(self) -> tuple[int, int]:
        return self.gaps[0].offsets[0], self.gaps[-1].offsets[1]

    @property
    def size(self) -> int:
        return self.offsets[1] - self.offsets[0]


def check_zeros(layout: ModelFiles, scan: Scan, free: Collection[str], tokens: Tokens, found: Findings) -> None:
    """The tensors that are `free` may hold anything."""
    stretches = {file: list(_stretches(tensors, scan)) for file, tensors in layout.files.items()}
    judge = _Judge(layout, [each for some in stretches.values() for each in some], set(free), tokens)
    doubted: list[str] = []
    for file, some in stretches.items():
        if lost := [each for each in some if judge.is_lost(each)]:
            found.fault(_in_words(file, lost))
        else:
            doubted += [gap.name for each in some for gap in judge.doubts(each)]
    if doubted:
        names = first_listed(list(dict.fromkeys(doubted)), 2)
        found.unseen.append(
            f"whether the zeros in {names} are meant, since pruning or initialising can also leave them"
        )
    found.seen.append("the weights searched for zeros that an unfinished copy leaves")


def _in_words(file: Path, lost: list[_Stretch]) -> str:
    longest = max(lost, key=lambda each: each.size)
    first, last = longest.offsets
    more = f", and in {len(lost) - 1:,} more {'place' if len(lost) == 2 else 'places'}" if len(lost) > 1 else ""
    return (
        f"{file.name} holds only zeros from byte {first:,} to {'its end' if longest.ends_file else f'byte {last:,}'} "
        f"({size(longest.size)}, in {first_listed([gap.name for gap in longest.gaps], 2)}){more}. A copy or download "
        "that was interrupted leaves this. Copy or download it again."
    )


class _Judge:
    def __init__(self, layout: ModelFiles, stretches: list[_Stretch], free: set[str], tokens: Tokens) -> None:
        self._free, self._tokens = free, tokens
        self._norms: dict[int, set[str]] = {}
        for name, tensor in (each for tensors in layout.files.values() for each in tensors.items()):
            if _NORM.search(name) and len(tensor.shape) == 1:
                self._norms.setdefault(tensor.shape[0], set()).add(name)
        self._with_zeros = {gap.name for each in stretches for gap in each.gaps if self._is_long(gap)}
        # Where the model has zero rows by design. A file's end proves nothing, since several copies may have stopped.
        self._zero_rows: dict[str, list[_Gap]] = {}
        for gap in (gap for each in stretches if not each.ends_file for gap in each.gaps):
            if gap.is_weight and self._is_long(gap) and not gap.splits_a_row and not self._by_token(gap):
                self._zero_rows.setdefault(gap.kind, []).append(gap)

    def is_lost(self, stretch: _Stretch) -> bool:
        gaps = self._judged(stretch)
        empty = [gap for gap in gaps if gap.is_whole and gap.is_weight and gap.kind != "lora_B"]
        if len(empty) > 1 or any(stretch.ends_file or self._by_token(gap) or ".lora_" in gap.name for gap in empty):
            return True
        crosses = sum(gap.is_weight and self._is_long(gap) for gap in gaps) > 1
        return any(self._is_cut(gap, stretch, crosses) for gap in gaps)

    def doubts(self, stretch: _Stretch) -> list[_Gap]:
        """What is not lost for certain, but unlike the rest of the model."""
        return [
            gap
            for gap in self._judged(stretch)
            if gap.is_weight and gap.kind != "lora_B" and gap.stop - gap.start > 2 * gap.sides[-1]
            if gap.is_whole or not (gap.is_patterned or self._is_pruned(gap, stretch))
        ]

    def _judged(self, stretch: _Stretch) -> list[_Gap]:
        return [
            gap
            for gap in stretch.gaps
            if gap.name not in self._free and not gap.name.endswith("lora_embedding_A") and not self._is_spare(gap)
            if gap.tensor.is_float or gap.is_weight  # Counters, indices and zero points can be anything.
        ]

    def _is_cut(self, gap: _Gap, stretch: _Stretch, crosses: bool) -> bool:
        if gap.stop - gap.start < gap.telling:
            return False
        if len(gap.sides) == 1:
            return self._is_vector_cut(gap, stretch)
        if gap.splits_a_row:
            rows = stretch.size / (gap.sides[-1] * gap.tensor.value_bytes)
            if gap.is_sparse:  # Pruning may leave just a value or two of a weak row.
                return stretch.ends_file or crosses or gap.is_pages or rows > _DWARFS
            return gap.stop > gap.sides[-1] or rows > 1  # A table of sines and cosines begins with half a row of zeros.
        if gap.is_patterned or not gap.is_weight or self._is_pruned(gap, stretch):
            return False
        on_pages = stretch.size >= _PAGE_BYTES and not any(offset % _PAGE_BYTES for offset in stretch.offsets)
        if "embed" in gap.name or self._by_token(gap):  # Every row of a wide one may lie on pages, the padding's too.
            on_pages &= gap.sides[-1] * gap.tensor.value_bytes < _PAGE_BYTES
        return stretch.ends_file or on_pages or (crosses and not gap.is_whole)

    def _is_vector_cut(self, gap: _Gap, stretch: _Stretch) -> bool:
        """A bias may be zero, also in part, as the keys' third of a fused one is. So may a zero-centred norm."""
        norms = self._norms.get(gap.sides[0], set())
        if gap.name in norms and (others := norms - {each.name for each in stretch.gaps}):
            return (stretch.ends_file or not gap.is_whole) and not others & self._with_zeros
        if gap.is_whole:  # A head with one output.
            is_head = gap.name.endswith(".weight") and len(gap.tensor.shape) == 2 and "embed" not in gap.name
            return stretch.ends_file and is_head
        return not gap.is_patterned and (stretch.ends_file or gap.is_pages)

    def _is_pruned(self, gap: _Gap, stretch: _Stretch) -> bool:
        """Whether tensors of its kind have zero rows elsewhere too."""
        return any(other not in stretch.gaps for other in self._zero_rows.get(gap.kind, ()))

    def _by_token(self, gap: _Gap) -> bool:
        if self._tokens.rows is not None:
            return gap.sides[0] == self._tokens.rows
        return (
            bool(re.search(r"(embed\w*|wte|lm_head|shared)\.(base_layer\.)?weight$", gap.name))
            and "pos" not in gap.name
        )

    def _is_spare(self, gap: _Gap) -> bool:
        """Rows that pad the vocabulary, or that wait for reserved tokens."""
        width = math.prod(gap.sides[1:])
        needed = self._tokens.ordinary or gap.sides[0] // 2
        return (
            self._by_token(gap)
            and -gap.start % width < gap.telling
            and -(-gap.start // width) >= needed
            and gap.stop % width < gap.telling
        )

    @staticmethod
    def _is_long(gap: _Gap) -> bool:
        return gap.is_whole or gap.offsets[1] - gap.offsets[0] >= LEAST_GAP_BYTES


def _stretches(tensors: Stored, scan: Scan) -> Iterator[_Stretch]:
    """Only the tensors in which the scan met zeros are read again, and the last one that has any value."""
    filled = {name: tensor for name, tensor in tensors.items() if tensor.end > tensor.start}
    last = next((name for name in reversed(filled) if name in scan.not_zero), None)
    joined: list[list[_Gap]] = []
    for name, tensor in filled.items():
        if name not in scan.not_zero:
            gaps = [_Gap(name, tensor, 0, (tensor.end - tensor.start) // tensor.value_bytes)]
        else:
            gaps = _gaps_in(name, tensor) if name in scan.with_gaps or (name == last and _ends_in_zero(tensor)) else []
        for gap in gaps:
            if joined and joined[-1][-1].offsets[1] == gap.offsets[0]:
                joined[-1].append(gap)
            else:
                joined.append([gap])
    end = max((tensor.end for tensor in filled.values()), default=0)
    for gaps in joined:
        stretch = _Stretch(gaps, ends_file=gaps[-1].offsets[1] == end)
        least = _LEAST_END_BYTES if stretch.ends_file else LEAST_GAP_BYTES
        if stretch.size >= least or any(gap.is_whole for gap in gaps):
            yield stretch


def _ends_in_zero(tensor: StoredTensor) -> bool:
    with tensor.file.open("rb") as content:
        content.seek(tensor.end - tensor.value_bytes)
        return not any(content.read(tensor.value_bytes))


def _gaps_in(name: str, tensor: StoredTensor) -> list[_Gap]:
    """The long ones, and those at either end."""
    width, least = tensor.value_bytes, LEAST_GAP_BYTES // tensor.value_bytes
    spans: list[tuple[int, int]] = []
    count = zeros = 0
    has_negative_zero = is_patterned = False
    for block in tensor.blocks():
        words = np.frombuffer(block, f"<u{width}")
        edges = np.flatnonzero(np.diff(words == 0, prepend=False, append=False)).reshape(-1, 2)
        lengths = edges[:, 1] - edges[:, 0]
        kept = edges[(lengths >= least) | (edges[:, 0] == 0) | (edges[:, 1] == len(words))]
        for start, stop in (kept + count).tolist():
            if spans and spans[-1][1] == start:
                start = spans.pop()[0]
            elif spans and spans[-1][0] and spans[-1][1] - spans[-1][0] < least:
                spans.pop()  # It only touched the edge of a block.
            spans.append((start, stop))
        if len(spans) > _MOST_GAPS:
            least, is_patterned = 2 * least, True
            spans = [span for span in spans[:-1] if span[1] - span[0] >= least] + spans[-1:]
        zeros, count = zeros + int(lengths.sum()), count + len(words)
        has_negative_zero |= tensor.is_float and bool((words == 1 << 8 * width - 1).any())
    spans = [(start, stop) for start, stop in spans if stop - start >= least or start == 0 or stop == count]
    inside = sum(stop - start for start, stop in spans)
    share = (zeros - inside) / (count - inside + 1)
    # Multiplying by a mask leaves each zero's sign, so half of a pruned row passes for values.
    odds = max(share, 0.5 * has_negative_zero)
    telling = math.ceil(math.log(_CHANCE / count) / math.log(odds)) if odds else 1
    gaps = [_Gap(name, tensor, start, stop, telling, is_sparse=share > _SPARSE) for start, stop in spans]
    # A download that fetches pieces in any order leaves many gaps too, but each is whole sectors.
    long = [gap for gap in gaps if gap.stop - gap.start >= least]
    is_sectors = share <= _SPARSE and all(gap.lies_on(_SECTOR_BYTES) for gap in long)
    if not is_patterned and (len(long) <= _FEW_GAPS or is_sectors):
        return gaps
    # One that dwarfs the others is no part of their pattern.
    usual = max([least, *sorted(gap.stop - gap.start for gap in gaps)[:-1]])
    return [replace(gap, is_patterned=gap.stop - gap.start < _DWARFS * usual) for gap in gaps]
