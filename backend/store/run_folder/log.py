"""Reading part of a run's log as a terminal would have shown it, and searching all of it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from pydantic import BaseModel

_LONGEST_LINE_BYTES = 1 << 13
_CHUNK_BYTES = 1 << 16
"""Small, since no other thread of the process runs while one chunk is searched."""
_AROUND_MATCH = 150

_COLOUR = r"\x1b\[[0-9;]*m"
_ESCAPE = r"\x1b(?:\[[0-?]*[ -/]*[@-~]?|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)"
_ESCAPES = re.compile(_ESCAPE)
_ALL_BUT_COLOURS = re.compile(rf"({_COLOUR})|{_ESCAPE}|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class LogWindow:
    lines: dict[int, str]
    """By the byte at which each begins. Of a terminal's codes, they hold only those for colours."""
    start: int
    end: int
    size: int


class LogMatch(BaseModel):
    line: int
    """The first is 1."""
    offset: int
    """The byte at which the line begins."""
    text: str
    """Of a long line, the part around the match."""


class LogSearch(BaseModel):
    matches: list[LogMatch]
    next_offset: int | None
    """If there are more, the `offset` from which to search for them."""


def coloured(line: str) -> str:
    """A progress bar rewrites its line after each carriage return, and only what it wrote last counts."""
    written = (_ALL_BUT_COLOURS.sub(r"\1", each) for each in reversed(line.rstrip("\n").split("\r")))
    return next((each for each in written if _ESCAPES.sub("", each).strip()), "")


def plain(line: str) -> str:
    return _ESCAPES.sub("", coloured(line))


def read_window(log: BinaryIO, start: int | None, length: int) -> LogWindow:
    """The lines that begin in `length` bytes from `start`, or else in the last so many."""
    size = log.seek(0, os.SEEK_END)
    start = log.seek(max(0, size - length) if start is None or start >= size else start)
    limit = min(size, start + length)
    if start:
        log.seek(start - 1)
        start += len(log.readline(min(_LONGEST_LINE_BYTES, limit - start))) - 1
    content = log.read(limit - start)
    if not content.endswith(b"\n"):
        content += log.readline(min(_LONGEST_LINE_BYTES, size - limit))
    lines = {offset: coloured(line) for offset, line in _lines(content, start)}
    return LogWindow(lines, start, start + len(content), size)


def search(log: BinaryIO, text: str, offset: int, most: int) -> LogSearch:
    """Oldest first, whatever the case. It finds what a terminal would have shown, so colours split no word."""
    wanted, matches, start, number = text.lower(), list[LogMatch](), 0, 1
    matched = 0
    while chunk := log.read(_CHUNK_BYTES) + log.readline(_CHUNK_BYTES):
        if start + len(chunk) > offset and wanted in _ESCAPES.sub("", chunk.decode(errors="replace")).lower():
            for count, (place, line) in enumerate(_lines(chunk, start), number):
                if place < offset or count == matched or (at := (shown := plain(line)).lower().find(wanted)) < 0:
                    continue
                if len(matches) == most:
                    return LogSearch(matches=matches, next_offset=place)
                matches.append(LogMatch(line=count, offset=place, text=_around(shown, at, at + len(wanted))))
                matched = count  # A very long line spans several chunks.
        start, number = start + len(chunk), number + chunk.count(b"\n")
    return LogSearch(matches=matches, next_offset=None)


def _around(line: str, start: int, end: int) -> str:
    start, end = max(0, start - _AROUND_MATCH), end + _AROUND_MATCH
    return f"{'…' * (start > 0)}{line[start:end]}{'…' * (end < len(line))}"


def _lines(content: bytes, offset: int) -> Iterator[tuple[int, str]]:
    for line in content.removesuffix(b"\n").split(b"\n") if content else ():
        yield offset, line.decode(errors="replace")
        offset += len(line) + 1
