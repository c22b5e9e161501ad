"""Parts of rows that do not reach the tokens as they were written."""

import re
from dataclasses import dataclass
from typing import Any

from trainwright.backend.errors import Problem

_BOOKKEEPING = re.compile(
    r"(.*_)?(ids?|idx|index|uid|uuid|guid|hash|md5|sha\d*|ur[il]|timestamp|time|date|version|scores?|ratings?|rank)"
    r"|(id|score|rating|num|n)_.*|.*_(at|len|length|count|tokens|model)|unnamed:_\d+|__index_level_\d+__|"
    r"|source|origin|dataset(_name)?|split|subset|licen[cs]e|author|generator|model(_name)?|created|category|tags"
    r"|type|length|tokens|answer_start|finish_reason|signature|cache_control|parallel_tool_calls|label_(text|name)"
)
_ABOUT_THE_ROW = ("meta", "metadata")
_PROSE_WORDS = 6
_UNSPACED = re.compile(r"[^\x00-\u0dff]{12}")
"""Prose in a script that has no spaces, such as Chinese or Thai."""


@dataclass(frozen=True)
class Omission:
    message: str
    """What is left out, then the next step."""
    key: str = ""
    """The config key that it concerns, if not the data itself."""
    fix: tuple[str, ...] = ()


@dataclass(frozen=True)
class LeftOut(Problem):
    """An omission, with the rows that have it."""

    rows: int = 0
    first: str = ""
    """The place of the first."""


def is_bookkeeping(names: tuple[str, ...], value: Any) -> bool:
    """Ids, scores and provenance, by the path to a value. Prose is never that, whatever it is called."""
    if isinstance(value, str) and (len(value.split(None, _PROSE_WORDS)) >= _PROSE_WORDS or _UNSPACED.search(value)):
        return False
    return any(name in _ABOUT_THE_ROW for name in names) or bool(_BOOKKEEPING.fullmatch(names[-1]))


def unheeded_flag(shown: str) -> Omission:
    return Omission(
        f"{shown} has no effect there, so the row is trained on like any other. To leave something out of the loss, "
        'remove the row, or give a reply "weight": 0.'
    )
