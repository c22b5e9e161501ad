"""Getting the bytes of the images that one data file's rows name or hold. Addresses are never fetched."""

import base64
import hashlib
import os
import re
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from trainwright.backend.data.images import MOST_IMAGE_BYTES, RowImage, Size, checked_size
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.image_slots import ADDRESS, GivenImage
from trainwright.backend.units import size

_FILE_URI = re.compile(r"\Afile://(localhost)?", re.IGNORECASE)
_TOO_LARGE = f"is over {size(MOST_IMAGE_BYTES)}. Scale it down."


class ImageFiles:
    def __init__(self, folder: Path, within: Sequence[Path] = ()) -> None:
        """Paths are relative to `folder`. Rows that were uploaded, packed or on the hub may only point `within` it."""
        self._folder, self._within = folder, [Path(os.path.realpath(each)) for each in within]
        self._sizes: dict[tuple[str, int], Size] = {}
        self.hashes: dict[str, str] = {}
        """What `sha256` gave for each path that a row named, when it was read."""

    def load(self, given: GivenImage, number: int, max_pixels: int) -> RowImage:
        """`number` counts the row's images from 1."""
        try:
            if given.content is None:
                path = str(given.path)
                self.hashes[path] = ""
                data = self._read(path)
                digest = self.hashes[path] = hashlib.sha256(data).hexdigest()
            else:
                data = given.content if isinstance(given.content, bytes) else _decoded(given.content)
                digest = hashlib.sha256(data).hexdigest()
            if len(data) > MOST_IMAGE_BYTES:
                raise DataError(_TOO_LARGE)
            if (digest, max_pixels) not in self._sizes:
                self._sizes[digest, max_pixels] = checked_size(data, max_pixels)
        except DataError as error:
            name = f'the image "{_printable(given.path)}"' if given.path else f"its image {number}"
            raise DataError(f"{name} {error}") from None
        return RowImage(data, max_pixels, *self._sizes[digest, max_pixels])

    def sha256(self, path: str) -> str:
        """Empty for one that cannot be read."""
        try:
            return hashlib.sha256(self._read(path)).hexdigest()
        except DataError:
            return ""

    def stamp(self, path: str) -> str:
        """Stands in for `sha256` where there is no time to read the file."""
        try:
            status = self._located(path).stat()
        except (OSError, ValueError):
            return ""
        return f"{status.st_size} {status.st_ctime_ns}"

    def real_path(self, path: str) -> str:
        return os.path.realpath(self._located(path))

    def _located(self, path: str) -> Path:
        if ADDRESS.match(path):
            raise DataError("is an address, and those are never fetched. Download it, and give its path.")
        file = self._folder / (unquote(_FILE_URI.sub("", path)) if _FILE_URI.match(path) else path)
        if "\\" in path and not os.path.lexists(file):  # It was written on Windows.
            file = self._folder / path.replace("\\", "/")
        # Before the file is looked at, so that the answer does not tell whether it exists.
        if self._within and not any(map(Path(os.path.realpath(file)).is_relative_to, self._within)):
            raise DataError("lies outside the archive, upload or data set of its row. Pack them as one archive.")
        return file

    def _read(self, path: str) -> bytes:
        try:
            status = (file := self._located(path)).stat()
            if not stat.S_ISREG(status.st_mode):  # Reading a pipe or a device might never end.
                raise DataError("is not a file. Give the path of one image.")
            if status.st_size > MOST_IMAGE_BYTES:
                raise DataError(_TOO_LARGE)
            return file.read_bytes()
        except DataError:
            raise
        except (FileNotFoundError, NotADirectoryError):
            raise DataError(f"does not exist. {self._where_from(path)}") from None
        except (OSError, ValueError) as error:
            raise DataError(f"cannot be read ({getattr(error, 'strerror', None) or error}). Check its path.") from None

    def _where_from(self, path: str) -> str:
        if path.startswith("/") or _FILE_URI.match(path):
            return "Check its path."
        if self._within:
            return (
                "Paths are relative to the data file, and the image must be in the same archive. For a data set on "
                "the hub, download all of that and name its folder."
            )
        return f"Paths are relative to {self._folder}: put it there, or give the rows and images as one archive."


def _decoded(text: str) -> bytes:
    try:
        return base64.b64decode(unquote(text.partition(",")[2] if text.startswith("data:") else text) + "==", b"-_")
    except ValueError:
        raise DataError("is not valid base64. Encode it again.") from None


def _printable(path: str) -> str:
    """An address loses its query and its user, which may be secrets."""
    if ADDRESS.match(path):
        path = re.sub(r"(?<=://)[^/]*@|[?#].*", "", path)
    shown = path if len(path) <= 120 else f"{path[:40]}…{path[-70:]}"
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in shown)
