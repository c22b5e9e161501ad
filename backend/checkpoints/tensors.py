"""Reading safetensors files without torch, a block at a time."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

_BLOCK_BYTES = 1 << 22

# A value is NaN or infinite when all of its exponent bits are set. Numpy has no bf16, but this needs none.
_EXPONENTS = {
    "F64": ("<u8", 0x7FF << 52),
    "F32": ("<u4", 0xFF << 23),
    "F16": ("<u2", 0x1F << 10),
    "BF16": ("<u2", 0xFF << 7),
}


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    dtype: str
    shape: list[int]
    start: int
    end: int

    def is_finite(self) -> bool:
        if self.dtype not in _EXPONENTS:
            return True
        word, exponent = _EXPONENTS[self.dtype]
        with self.file.open("rb") as content:
            content.seek(self.start)
            for offset in range(self.start, self.end, _BLOCK_BYTES):
                words = np.frombuffer(content.read(min(_BLOCK_BYTES, self.end - offset)), dtype=word)
                if (words & exponent).max() == exponent:
                    return False
        return True


def stored_tensors(file: Path) -> dict[str, StoredTensor]:
    """Raises ValueError for a file that safetensors itself would not open."""
    try:
        with safe_open(file, framework="numpy"):
            pass
    except (SafetensorError, OSError) as error:
        raise ValueError(str(error)) from None
    with file.open("rb") as content:
        length = int.from_bytes(content.read(8), "little")
        header = json.loads(content.read(length))
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(file, entry["dtype"], entry["shape"], *(8 + length + at for at in entry["data_offsets"]))
        for name, entry in header.items()
    }
