"""Hidden files and folders that are on their way in or out.

Each is locked by its process. The kernel drops the lock when that dies, which tells a leftover from work in progress.
"""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainwright.backend.errors import is_disk_full

_MOST_NAME_BYTES = 245
"""A longer one is cut, between characters, to leave room for what a draft's name adds."""


def _hidden(path: Path) -> Path:
    name = os.fsdecode(os.fsencode(path.name)[:_MOST_NAME_BYTES])
    return path.with_name(f".{name if name == path.name else name[:-3]}.{secrets.token_hex(4)}")


def is_draft(path: Path) -> bool:
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{8}", path.name))


def drafts_in(folder: Path, of: str) -> list[Path]:
    """`of` is a glob for the names that they are drafts of."""
    with contextlib.suppress(OSError):  # A folder that cannot be read has none of ours.
        return [path for path in folder.glob(f".{of}.*") if is_draft(path) and not path.is_symlink()]
    return []


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    # NFS locks a file only if it is open for writing, which a folder cannot be.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _kept(path: Path) -> Iterator[None]:
    with _opened(path) as descriptor:
        with contextlib.suppress(OSError):  # Where the disk has no locks, no sweep can take one either.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        path.stat()  # A sweep may have come before the lock did.
        yield


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """An empty draft beside `folder`. It is deleted at the end, unless it was renamed."""
    with contextlib.ExitStack() as stack:
        while True:
            (draft := _hidden(folder)).mkdir(parents=True)
            with contextlib.suppress(FileNotFoundError):
                stack.enter_context(_kept(draft))
                break
        stack.callback(_delete, draft)
        yield draft


def replace_file(path: Path, content: bytes, durable: bool) -> None:
    """SMB refuses to read or write a locked file but through the descriptor that holds the lock, so it ends early."""
    while True:
        draft = _hidden(path)
        try:
            with draft.open("wb") as file:
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.write(content)
                file.flush()
                if durable:
                    os.fsync(file)
            with contextlib.suppress(FileNotFoundError):  # A sweep came just before the lock, or just after it.
                draft.replace(path)
                return
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None  # A draft's name means nothing to a user.
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


def remove_folder(folder: Path) -> None:
    """Take the folder away in one step, so that no reader meets half of it."""
    if folder.is_symlink():  # What it leads to is not the workspace's.
        folder.unlink()
        return
    with _kept(folder):
        try:
            folder = folder.rename(_hidden(folder))
        except OSError as error:
            # On a full disk even a new name may find no room, and deleting is how room is made.
            if not is_disk_full(error):
                raise
        shutil.rmtree(folder)


def sweep_drafts(folder: Path, of: str) -> None:
    """Delete those whose process has died."""
    for draft in drafts_in(folder, of):
        # It is locked, or has just been renamed, or the disk is read-only.
        with contextlib.suppress(OSError), _opened(draft) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _delete(draft)
