"""The Log tab: a window on the log, and a search of all of it."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from markupsafe import Markup, escape
from rich.color import ColorSystem
from rich.style import Style
from rich.text import Text
from starlette.datastructures import QueryParams

from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.layout import View
from trainwright.webui.pages.run.reading import Reading
from trainwright.webui.rendering import render

_FOLLOWED_BYTES = 1 << 15
_HELD_BYTES = 1 << 16
"""More, so that a window which stops following keeps all its lines, and has room for new ones."""
_COLOURS = {1: "bad", 2: "good", 3: "warn", 4: "blue", 5: "magenta", 6: "cyan"}
"""A terminal's, by number. Black and white would vanish in one of the themes."""


def tab(run: Reading) -> dict[str, Any]:
    """It follows the log's end unless the address says where it begins."""
    start = queries.whole(run.query, "from", -1)
    follows, find = start < 0, run.query.get("find", "")
    window = run.workspace.log_window(
        run.info.id, None if follows else start, _FOLLOWED_BYTES if follows else _HELD_BYTES
    )
    search = {"id": run.info.id, "find": find, "after": queries.whole(run.query, "after")}
    return {
        "log": window,
        "lines": {offset: _marked_up(line, find) for offset, line in window.lines.items()},
        "follows": follows,
        "page_bytes": _HELD_BYTES,
        "find": find,
        "search": search,
        "search_key": hash(tuple(search.values())),
        "found_line": queries.whole(run.query, "line", -1),
    }


def matches_view(workspace: Workspace, query: QueryParams) -> str:
    find, after = query.get("find", ""), queries.whole(query, "after")
    found = workspace.search_log(query.get("id", ""), find, after)
    lines = [(match, _marked_up(match.text, find)) for match in found.matches]
    return render("run/log_matches.html", lines=lines, next_offset=found.next_offset, after=after)


def _marked_up(line: str, find: str) -> Markup:
    return _styled(line, find) if "\x1b" in line or (find.strip() and find.lower() in line.lower()) else escape(line)


@functools.lru_cache(maxsize=2048)
def _styled(line: str, find: str) -> Markup:
    text = Text.from_ansi(line)
    found = [each.span() for each in re.finditer(re.escape(find), text.plain, re.IGNORECASE)] if find.strip() else []
    edges = [edge for span in found for edge in span]
    pieces = (Markup().join(_spans(piece)) for piece in text.divide(edges))
    return Markup().join(
        Markup("<mark>{}</mark>").format(piece) if number % 2 else piece for number, piece in enumerate(pieces)
    )


def _spans(text: Text) -> Iterator[Markup]:
    """Rich gives each stretch of a decoded line one style."""
    end = 0
    for span in text.spans:
        yield escape(text.plain[end : span.start])
        yield Markup('<span class="{}">{}</span>').format(_classes(span.style), text.plain[span.start : span.end])
        end = span.end
    yield escape(text.plain[end:])


def _classes(style: Style | str) -> str:
    style = Style.parse(style) if isinstance(style, str) else style
    number = style.color and style.color.downgrade(ColorSystem.STANDARD).number
    classes = {_COLOURS.get((number or 0) % 8, ""): number, "bold": style.bold, "faint": style.dim}
    return " ".join(name for name, applies in classes.items() if name and applies)


PARTS: dict[str, View] = {"log": matches_view}
