"""Reading and writing safetensors files without torch, a block at a time."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trainwright.backend.checkpoints.manifest import FileEntry

# Small enough to stay in the processor's cache between being read, hashed and examined.
_BLOCK_VALUES = 1 << 16
_LONGEST_HEADER = 100_000_000  # safetensors' own limit.
LEAST_GAP_BYTES = 128
"""So many zeros in a row are worth a second look. A disk loses no less than 512 at once."""

# A value is NaN or infinite when all of these bits are set. Numpy has no bf16 or fp8, but this needs neither.
_NOT_FINITE = {
    "F64": ("<u8", 0x7FF << 52),
    "F32": ("<u4", 0xFF << 23),
    "F16": ("<u2", 0x1F << 10),
    "BF16": ("<u2", 0xFF << 7),
    "F8_E5M2": ("u1", 0x7C),
    "F8_E4M3": ("u1", 0x7F),
}
_FLOATS = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: list[int]
    start: int
    end: int

    @property
    def value_bytes(self) -> int:
        return max(1, (self.end - self.start) // max(1, math.prod(self.shape)))

    @property
    def is_float(self) -> bool:
        return self.dtype in _NOT_FINITE

    def blocks(self) -> Iterator[bytes]:
        step = _BLOCK_VALUES * self.value_bytes
        with self.file.open("rb") as content:
            content.seek(self.start)
            for offset in range(self.start, self.end, step):
                block = content.read(wanted := min(step, self.end - offset))
                if len(block) < wanted:
                    raise OSError(None, "it was cut short while being read", str(self.file))
                yield block


Stored = dict[str, StoredTensor]


def stored_tensors(file: Path) -> Stored:
    """In the order of their bytes. Raises ValueError for a file that safetensors itself would not open."""
    try:
        with safe_open(file, framework="numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise ValueError(str(error)) from None
    return parse_header(file, _head(file))


def parse_header(file: Path, head: bytes) -> Stored:
    header = json.loads(head[8:])
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(file, entry["dtype"], entry["shape"], *(len(head) + at for at in entry["data_offsets"]))
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"])
    }


def read_head(read: Callable[[int], bytes]) -> bytes:
    """All that comes before the values. `read` gives that many of a file's first bytes, wherever the file is."""
    return read(8 + min(int.from_bytes(read(8), "little"), _LONGEST_HEADER))


def _head(file: Path) -> bytes:
    with file.open("rb") as content:
        return read_head(lambda count: os.pread(content.fileno(), count, 0))


@dataclass
class Scan:
    """What one pass over each file showed."""

    entries: dict[Path, FileEntry] = field(default_factory=dict)
    not_finite: set[str] = field(default_factory=set)
    not_a_number: set[str] = field(default_factory=set)
    not_zero: set[str] = field(default_factory=set)
    with_gaps: set[str] = field(default_factory=set)
    """Those with many zeros in a row. They are noted only where no checksum is taken, which would show any loss."""

    def read(self, file: Path, tensors: Stored, hashed: bool) -> None:
        """`tensors` are all of the file's. safetensors allows no gaps, so with the head they are its every byte."""
        digest = hashlib.sha256(_head(file))
        for name, tensor in tensors.items():
            word, bits = _NOT_FINITE.get(tensor.dtype, ("u1", 0))
            for block in tensor.blocks():
                if hashed:
                    digest.update(block)
                elif name not in self.with_gaps and _has_gap(block):
                    self.with_gaps.add(name)
                words = np.frombuffer(block, dtype=word)
                if bits and (words & bits).max() == bits:
                    self.not_finite.add(name)
                    # An infinity has no other bit but its sign. F8_E4M3 has no infinity.
                    if (words << 1 >> 1).max() > bits or tensor.dtype == "F8_E4M3":
                        self.not_a_number.add(name)
                if name not in self.not_zero and words.any():
                    self.not_zero.add(name)
        if hashed:
            self.entries[file] = FileEntry(size=file.stat().st_size, sha256=digest.hexdigest())


def _has_gap(block: bytes) -> bool:
    words, span = np.frombuffer(block, "<u8", len(block) // 8), LEAST_GAP_BYTES // 8 - 2
    if len(words) <= span or words.min():
        return False
    places = np.flatnonzero(words == 0)
    return bool((places[span:] - places[:-span] == span).any()) if len(places) > span else False


def same_values(one: StoredTensor, other: StoredTensor) -> bool:
    """`one` may be `other` rounded to a narrower type. It reads no further than the first difference."""
    if one.shape != other.shape:
        return False
    pairs = zip(one.blocks(), other.blocks(), strict=True)
    if one.dtype == other.dtype:
        return all(first == second for first, second in pairs)
    return {one.dtype, other.dtype} <= {*_FLOATS, "BF16"} and all(
        np.array_equal(values_of(first, one.dtype), _rounded(values_of(second, other.dtype), one.dtype))
        for first, second in pairs
    )


def _rounded(values: NDArray[Any], dtype: str) -> NDArray[Any]:
    """To the nearest that `dtype` holds, ties to even, as torch does it."""
    if dtype != "BF16":
        with np.errstate(over="ignore"):
            return values.astype(_FLOATS[dtype])
    bits = values.astype("<f4").view("<u4")
    return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("<f4")


def values_of(block: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "BF16":  # The upper half of an fp32 value.
        block, dtype = (np.frombuffer(block, "<u2").astype("<u4") << 16).tobytes(), "F32"
    return np.frombuffer(block, _FLOATS[dtype])


def write_tensors(file: Path, tensors: Mapping[str, StoredTensor], like: Path) -> None:
    """A new file of these tensors' bytes under these names, with the metadata of the file `like`."""
    header: dict[str, Any] = {"__metadata__": json.loads(_head(like)[8:]).get("__metadata__") or {"format": "pt"}}
    # The widest values first, so that each tensor is aligned to its own type.
    ordered, offset = sorted(tensors.items(), key=lambda item: -item[1].value_bytes), 0
    for name, tensor in ordered:
        end = offset + tensor.end - tensor.start
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with file.open("xb") as content:
        content.write(len(text).to_bytes(8, "little") + text)
        for _, tensor in ordered:
            content.writelines(tensor.blocks())
