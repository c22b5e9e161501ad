"""Unpacking a zip or tar archive of rows and images into the cache. It may be a stranger's."""

import hashlib
import lzma
import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from filelock import FileLock

from trainwright.backend.data.formats import ARCHIVE_SUFFIXES
from trainwright.backend.data.rows import HARMLESS_BYTES, MOST_EXPANSION, DataError
from trainwright.backend.store.files import building
from trainwright.backend.units import size

MOST_MEMBERS = 2_000_000

_SPARE_BYTES = 256 << 20
_MOST_HEADER_BYTES = 1 << 20
_MOST_LEVELS = 64
_LEAST_FILE_BYTES = 4096
"""What even an empty file costs on a disk."""
_DAMAGE = (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, lzma.LZMAError, UnicodeError)

Member = tuple[str, int, IO[bytes] | str | None]
"""A name, a size and, unless it is a folder, the content or the name of an earlier member that has the same."""


def in_archive(pattern: str) -> tuple[Path, Path] | None:
    """The archive that a path names or leads into, as `photos.zip/train.jsonl` does, and the rest of the path."""
    path = Path(pattern)
    for each in (path, *path.parents):
        if each.name.lower().endswith(ARCHIVE_SUFFIXES) and os.path.isfile(each):  # noqa: PTH113
            return each, path.relative_to(each)
    return None


def unpacked(archive: Path, cache: Path) -> Path:
    """The folder of its files, which is made once. Nothing is left of an archive that is refused."""
    try:
        status = archive.stat()
        stamp = f"{os.path.realpath(archive)!a} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        folder = cache / "archives" / hashlib.sha256(stamp.encode()).hexdigest()[:32]
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with building(folder) as draft:
                    _unpack(archive, draft)
    except DataError as error:
        raise DataError(f"{archive.name} {error}") from None
    except _DAMAGE:
        raise DataError(f"{archive.name} is not a whole zip or tar archive. Copy or pack it again.") from None
    except (OSError, RuntimeError, ValueError) as error:  # zipfile raises RuntimeError for a feature that it lacks.
        cause = getattr(error, "strerror", None) or error
        raise DataError(
            f"{archive.name} cannot be unpacked ({cause!s:.100}). Unpack it, and name the folder."
        ) from None
    return folder


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files are ever made, so no path can lead out through a link."""
    most, total = max(HARMLESS_BYTES, MOST_EXPANSION * archive.stat().st_size), 0
    free = shutil.disk_usage(folder).free - _SPARE_BYTES
    members = _zipped(archive) if archive.name.lower().endswith(".zip") else _tarred(archive)
    for number, (name, length, content) in enumerate(members, 1):
        path = _path_of(name)
        if path.is_absolute() or ".." in path.parts:
            raise DataError(f"holds {name!r:.100}, which leads out of it. Pack it again with relative paths.")
        if len(path.parts) > _MOST_LEVELS:
            raise DataError(f"has folders over {_MOST_LEVELS} levels deep. Check it, and unpack it first.")
        # Both libraries give no more of a member than its stated size.
        if (total := total + max(length, _LEAST_FILE_BYTES)) > most:
            raise DataError(f"unpacks to over {MOST_EXPANSION} times its size. Check it, and unpack it first.")
        if total > free:
            raise DataError(
                f"unpacks to more than the {size(max(0, free))} that the cache's disk can spare. Make room."
            )
        if number > MOST_MEMBERS:
            raise DataError(f"holds over {MOST_MEMBERS:,} files. Unpack it, and name the folder.")
        if content and "__MACOSX" not in path.parts:
            with (folder / _path_of(content)).open("rb") if isinstance(content, str) else content as opened:
                _write(folder / path, opened, name)


def _path_of(name: str) -> PurePosixPath:
    return PurePosixPath(name.replace("\\", "/"))


def _write(file: Path, content: IO[bytes], name: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as copy:
            shutil.copyfileobj(content, copy)
    except (FileExistsError, NotADirectoryError):
        raise DataError(f"holds {name!r:.100} twice. Pack it again.") from None


def _zipped(archive: Path) -> Iterator[Member]:
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            if member.flag_bits & 1:
                raise DataError("is locked with a password. Unpack it, and name the folder.")
            # Of bzip2 and LZMA, zipfile unpacks a block into memory whole, whatever size the member states.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DataError("is compressed by another method than Deflate. Unpack it, and name the folder.")
            if stat.S_ISLNK(member.external_attr >> 16):
                raise _not_a_file(member.filename)
            if not member.filename.endswith(("/", "\\")):
                with opened.open(member) as content:
                    yield _name_of(member), member.file_size, content


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Info-ZIP write UTF-8 without the flag that says so, and zipfile then reads it as cp437."""
    try:
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    except UnicodeError:
        return member.filename


class _TarMember(tarfile.TarInfo):
    """tarfile would read a long name or an extended header into memory whole, whatever its size."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "type" and not self.isfile() and getattr(self, "size", 0) > _MOST_HEADER_BYTES:
            raise DataError(f"has a header of over {size(_MOST_HEADER_BYTES)}. Check it, and unpack it first.")


def _tarred(archive: Path) -> Iterator[Member]:
    sizes: dict[str, int] = {}
    with tarfile.open(archive, tarinfo=_TarMember) as opened:
        for member in opened:
            header = member.offset_data - member.offset  # It counts, since tarfile keeps every one in memory.
            if member.isfile():
                sizes[member.name] = member.size
                yield member.name, header + member.size, opened.extractfile(member)
            # tar writes the second name of a file as a hard link. To seek back would unpack the archive anew each time.
            elif member.islnk() and member.linkname in sizes:
                yield member.name, header + sizes[member.linkname], member.linkname
            elif member.isdir():
                yield member.name, header, None
            else:
                raise _not_a_file(member.name)


def _not_a_file(name: str) -> DataError:
    return DataError(f"holds {name!r:.100}, which is a link or a device. Pack the files themselves, as `tar -h` does.")
