"""The size and hash of each file of a folder, kept inside it, so that the folder is checked before it is trusted."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from trainwright.backend.config.schema import Split
from trainwright.backend.errors import InputError, Problem
from trainwright.backend.store.files import Versioned, read_record, sync, write_record
from trainwright.backend.store.run_folder import RunFolder

_SEAL = "seal.json"
_HASHED: ContextVar[dict[tuple[Path, int, int, int], str]] = ContextVar("hashed")


class _Sealed(BaseModel):
    size: int
    sha256: str


class _Seal(Versioned):
    files: dict[str, _Sealed]


@contextmanager
def hashing_once() -> Iterator[None]:
    """For many checks in a row of the same data: a file is read again only if its size or time has changed."""
    token = _HASHED.set({})
    try:
        yield
    finally:
        _HASHED.reset(token)


def sha256_of(file: Path) -> str:
    with file.open("rb") as content:
        found, known = os.fstat(content.fileno()), _HASHED.get({})
        if (stamp := (file, found.st_ino, found.st_size, found.st_mtime_ns)) not in known:
            known[stamp] = hashlib.file_digest(content, "sha256").hexdigest()
        return known[stamp]


def seal(folder: Path) -> None:
    files = {}
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        sync(file)
        files[file.relative_to(folder).as_posix()] = _Sealed(size=file.stat().st_size, sha256=sha256_of(file))
    write_record(folder / _SEAL, _Seal(files=files))


def damaged_file(folder: Path, hashes: bool = True) -> Path | None:
    """The first that is not as it was sealed. That is the seal itself, if it is lost."""
    try:
        files = read_record(folder / _SEAL, _Seal).files
    except InputError:
        return folder / _SEAL
    for name, sealed in files.items():
        file = folder / name
        try:
            if file.stat().st_size != sealed.size or (hashes and sha256_of(file) != sealed.sha256):
                return file
        except OSError:
            return file
    return None


def damaged_tokens(run: RunFolder, hashes: bool = True, splits: Sequence[Split] = get_args(Split)) -> list[Problem]:
    """They are links to the cache's files, so what damages an entry there damages them too."""
    folders = [run.data(split) for split in splits]
    found = [damaged_file(folder, hashes) for folder in folders if (folder / _SEAL).exists()]
    message = "is damaged, so the run would go on with other rows. Restore it from a copy, or start a new run."
    return [Problem(str(file), message) for file in found if file]
