"""Paths that users give."""

import errno
import os
from pathlib import Path

from trainwright.backend.errors import refusal, spelt_out

_MOST_NAME_BYTES, _MOST_PATH_BYTES = 255, 4095
_SHOWN = 200


def path_fault(place: str | os.PathLike[str]) -> str | None:
    """Why no file can have this path, as a sentence that lacks its subject."""
    text = os.fspath(place)
    try:
        encoded = os.fsencode(text)
    except UnicodeEncodeError:
        return "has a character that no path can hold. Leave it out."
    if b"\0" in encoded:
        return "has a NUL character, which no path can hold. Leave it out."
    if len(encoded) > _MOST_PATH_BYTES or max(map(len, encoded.split(b"/"))) > _MOST_NAME_BYTES:
        return f"is too long: a name may have {_MOST_NAME_BYTES} bytes, and a path {_MOST_PATH_BYTES:,}. Shorten it."
    return None


def is_plain_name(name: str) -> bool:
    """Whether it is safe to join to a folder: the name of one entry, which is not hidden."""
    return name[:1] not in ("", ".") and "/" not in name and spelt_out(name) == name and not path_fault(name)


def shown_path(place: str | os.PathLike[str]) -> str:
    text = os.fspath(place).replace("\0", "\\0")
    return text if len(text) <= _SHOWN else f"{text[:_SHOWN]}…"


def with_home(text: str) -> str:
    """With `~` expanded if it can be. For a config, whose check names the key of a path that leads nowhere."""
    return text if path_fault(text) else os.path.expanduser(text)  # noqa: PTH111  Path's raises for an unknown user.


def user_path(place: str | os.PathLike[str]) -> Path:
    """With `~` expanded, as a shell would. A path that no file can have is refused."""
    if fault := path_fault(place):
        raise refusal(shown_path(place), fault)
    first, slash, rest = os.fspath(place).partition("/")
    if not first.startswith("~"):
        return Path(place)
    home = with_home(first)
    # A system account such as `nobody` names a home that is not meant to exist.
    if home != first and (first == "~" or os.path.isdir(home)):
        return Path(home + slash + rest)
    if os.path.lexists(first):  # Such as Excel's `~$rows.xlsx`.
        return Path(place).absolute()
    raise refusal(shown_path(place), f"starts with {first}, but no such user has a home folder. Give the full path.")


def absolute(place: str | os.PathLike[str]) -> Path:
    """As `user_path`, with links followed."""
    path = Path(os.path.realpath(user_path(place)))
    try:
        path.stat()
    except OSError as error:  # It need not exist yet.
        if error.errno == errno.ELOOP:
            raise refusal(shown_path(place), "leads through a link that loops. Mend the link.") from None
    return path
