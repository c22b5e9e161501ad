"""Writing a checkpoint's large files: hashed on the way, and safetensors one tensor at a time."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor
from transformers.modeling_utils import str_to_torch_dtype

from trainwright.backend.checkpoints.manifest import FileEntry, file_entry
from trainwright.backend.core.modeling.weights.deferred import values_of
from trainwright.backend.store.files import sync

_TYPE_NAMES = {torch.complex64: "C64"} | {dtype: name for name, dtype in str_to_torch_dtype.items()}
_BLOCK_BYTES = 16 << 20
"""The watchdog sees a write only when it ends, so none may take long."""


class Stream:
    """What `torch.save` and torch's checkpoints need of a file. Whoever opened the file flushes and closes it."""

    def __init__(self, file: BinaryIO, is_hashed: bool) -> None:
        self._file, self.size = file, 0
        self.digest = hashlib.sha256() if is_hashed else None
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        view = memoryview(content)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        for start in range(0, len(view), _BLOCK_BYTES):
            block = view[start : start + _BLOCK_BYTES]
            try:
                self._file.write(block)
            except OSError as error:
                self.error = self.error or error
                raise
            if self.digest:
                self.digest.update(block)
        self.size += len(view)
        return len(view)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass


class WrittenFiles:
    """Those of one rank."""

    def __init__(self, hashed_as_written: bool) -> None:
        self._hashed_as_written = hashed_as_written
        self._entries: dict[Path, FileEntry | None] = {}

    @contextmanager
    def create(self, path: Path) -> Iterator[Stream]:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            stream = Stream(file, self._hashed_as_written)
            try:
                yield stream
            finally:
                if stream.error:  # torch reports it as a wrong position in its file.
                    raise stream.error
        self._entries[path] = FileEntry(size=stream.size, sha256=stream.digest.hexdigest()) if stream.digest else None

    def synced(self) -> dict[Path, FileEntry]:
        for path in self._entries:
            sync(path)
        return {path: entry or file_entry(path) for path, entry in self._entries.items()}


def write_safetensors(
    file: BinaryIO | Stream, tensors: Mapping[str, Tensor], types: Mapping[str, torch.dtype] | None = None
) -> None:
    """The library's own writer takes a whole file's tensors at once. Here a deferred one is read in its turn."""
    types = types or {name: tensor.dtype for name, tensor in tensors.items()}
    # The widest values first, so that each tensor is aligned to its own type.
    names = sorted(tensors, key=lambda name: -types[name].itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        shape, kind = list(tensors[name].shape), types[name]
        start, end = end, end + tensors[name].numel() * kind.itemsize
        header[name] = {"dtype": _TYPE_NAMES[kind], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        values = values_of(tensors[name]).to("cpu", types[name]).reshape(-1).contiguous()
        file.write(values.view(torch.uint8).numpy().data)
