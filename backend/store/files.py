"""The two ways a stored file may change: replaced whole, or appended to a line at a time."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from trainwright.backend.errors import InputError, Problem
from trainwright.backend.store.drafts import drafting, replace_file

FORMAT_VERSION = 1
"""The version of every stored record. A change that an older reader would misread raises it."""


class Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class NewerRecordError(InputError):
    """The record is whole, but only newer code can act on it."""


class DamagedRecordError(InputError):
    """The record is missing, cannot be read, or is not what it should be."""

    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(Problem(str(path), f"{fault}. Restore it from a copy."))
        self.cause = f"{path.name} {fault}."


Record = TypeVar("Record", bound=BaseModel)


def write_record(path: Path, record: BaseModel, durable: bool = True) -> None:
    """Replace `path` atomically. Unless `durable`, a power cut may still lose the new content."""
    replace_file(path, (record.model_dump_json(indent=2) + "\n").encode(), durable)


def overwrite_record(path: Path, record: BaseModel) -> None:
    """For a disk with no room for a second copy. Without its indentation, a record fits in the blocks that it has."""
    content = record.model_dump_json().encode()
    with path.open("r+b") as file:
        if (spare := file.seek(0, os.SEEK_END) - len(content)) < 0:
            file.write(b" " * -spare)  # If this fails, the old record is still whole.
            file.flush()
        file.seek(0)
        file.write(content + b" " * spare)
        file.flush()
        os.fsync(file)


def read_record(path: Path, kind: type[Record], whole: bool = False) -> Record:
    """If it must be understood `whole`, an unknown field is refused."""
    try:
        content = path.read_bytes()
        if (version := Versioned.model_validate_json(content).format_version) <= FORMAT_VERSION:
            return kind.model_validate_json(content, extra="forbid" if whole else None)
        unknown = f"format {version}"
    except OSError as error:
        raise DamagedRecordError(path, f"cannot be read ({error.strerror})") from None
    except ValidationError as error:
        places = [each["loc"] for each in error.errors() if each["type"] in ("extra_forbidden", "literal_error")]
        # A newer release that dropped a field would have raised the format.
        if not places or any(each["type"] == "missing" and len(each["loc"]) == 1 for each in error.errors()):
            fault = error.errors()[0]["msg"] if content else "it is empty"
            raise DamagedRecordError(path, f"is damaged ({fault})") from None
        unknown = "an unknown setting at " + ".".join(str(part) for part in places[0] if "[" not in str(part))
    advice = "Upgrade to open it, and restart a console that was started before the upgrade."
    raise NewerRecordError(Problem(str(path), f"has {unknown}, from a newer Trainwright. {advice}"))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_held(path: Path, probe: int = fcntl.LOCK_EX) -> bool:
    """An exclusive `probe` sees shared holders too, but two such probes see each other: use it under the queue lock."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, probe | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):  # Another user's may well be.
        return True
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP):
            raise
    return False


def is_held_here(path: Path) -> bool:
    """Whether `take_lock` holds it for this very folder. After `cp -al`, a copy has the same file."""
    if not is_held(path, fcntl.LOCK_SH):
        return False
    try:
        holder = path.read_bytes() if path.stat().st_nlink > 1 else b""
        return holder in (b"", b"%d" % path.parent.stat().st_ino)  # Earlier releases leave it empty.
    except OSError:
        return True


@contextmanager
def building(folder: Path, inside: Path | None = None) -> Iterator[Path]:
    """Yield a hidden draft that becomes `folder` once it is complete, or goes under that name `inside` another."""
    with drafting(folder) as draft:
        yield draft
        draft.rename(inside / folder.name if inside else folder)


def link_tree(source: Path, target: Path, otherwise: Callable[[str, str], object] = shutil.copyfile) -> None:
    """Give `target` the files of `source`, without using more disk where hard links work."""

    def link(origin: str, destination: str) -> None:
        origin = os.path.realpath(origin)  # A hard link to a symbolic link would keep nothing.
        try:
            os.link(origin, destination)
        except OSError:
            otherwise(origin, destination)

    shutil.copytree(source, target, copy_function=link)


class LineWriter:
    """Appends records as JSON lines, each in a single write."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # A writer that was killed may have left half a line, which must not swallow the next one.
        if path.exists() and read_tail(path, 1) not in (b"", b"\n"):
            self._write(b"\n")

    def append(self, record: BaseModel) -> None:
        self._write(record.model_dump_json().encode() + b"\n")

    def _write(self, content: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(content)


def read_from(path: Path, offset: int) -> bytes:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            return file.read()
    except FileNotFoundError:
        return b""


def read_tail(path: Path, limit: int) -> bytes:
    return read_from(path, max(0, path.stat().st_size - limit)) if path.exists() else b""
