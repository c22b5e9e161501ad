"""The rows of the step that a chart points at, and that step's or the newest one's best and worst sample."""

import contextlib
import re
from dataclasses import dataclass
from typing import Any, Self, cast
from urllib.parse import urlencode

from starlette.datastructures import QueryParams

from trainwright.backend.config.tasks import TASKS
from trainwright.backend.errors import InputError
from trainwright.backend.manager.results import RowOrder, StepRow
from trainwright.backend.manager.workspace import Workspace
from trainwright.webui import queries
from trainwright.webui.pages.layout import View
from trainwright.webui.pages.run.reading import Reading
from trainwright.webui.rendering import render

_ORDERS: dict[RowOrder, str] = {
    "rare": "Most rare tokens",
    "trained": "Most trained tokens",
    "longest": "Longest",
    "truncated": "Truncated first",
    "file": "File order",
    "batch": "Batch order",
}
_PAGE_ROWS, _BRIEF_ROWS, _BRIEF_CHARACTERS = 16, 3, 120


@dataclass(frozen=True)
class Shown:
    """What the address asks for."""

    step: int
    order: RowOrder
    start: int

    @classmethod
    def of(cls, query: QueryParams) -> Self:
        step, order = queries.whole(query, "rows"), cast(RowOrder, queries.choice(query, "rows_order", _ORDERS))
        # A page belongs to its step and order, so that whatever changes either of them begins at the first row.
        page = re.fullmatch(rf"{step}-{order}-([0-9]{{1,9}})", query.get("rows_page", ""))
        return cls(step, order, int(page[1]) if page else 0)

    def page(self, start: int) -> str:
        return f"{self.step}-{self.order}-{start}"


def overview(run: Reading) -> dict[str, Any]:
    shown, samples = Shown.of(run.query), None
    if run.info.has_rewards:
        with contextlib.suppress(InputError):
            samples = run.workspace.samples(run.info.id, shown.step or None)
    if not shown.step:
        return {"step_rows": None, "step_samples": samples}
    orders = {name: title for name, title in _ORDERS.items() if name != "trained" or not run.spec.config.sampling}
    asked = {"id": run.info.id, "rows": shown.step, "rows_order": shown.order, "rows_page": shown.page(shown.start)}
    panel = {"shown": shown, "orders": orders, "address": f"live/run/rows?{urlencode(asked)}"}
    return {"step_rows": panel, "step_samples": samples}


def rows_view(workspace: Workspace, query: QueryParams) -> str:
    run, shown = query.get("id", ""), Shown.of(query)
    found = workspace.rows(run, shown.step, order=shown.order, start=shown.start, limit=_PAGE_ROWS, thumbnails=True)
    if not found.rows:
        return rows_view(workspace, QueryParams({**query, "rows_page": ""}))
    return render("run/step_rows_list.html", found=found, shown=shown, size=_PAGE_ROWS, task=TASKS[found.task])


def brief_view(workspace: Workspace, query: QueryParams) -> str:
    try:
        found = workspace.rows(query.get("id", ""), queries.whole(query, "step"), order="rare", limit=_BRIEF_ROWS)
    except InputError:  # The panel has room to say why.
        return render("run/step_rows_brief.html", found=None)
    line = _end_of_prompt if found.are_prompts else _one_line
    return render("run/step_rows_brief.html", found=found, lines=[*map(line, found.rows)])


def _end_of_prompt(row: StepRow) -> str:
    """Since all prompts begin alike."""
    text = " ".join("".join(piece.text for piece in row.sequences[0].pieces).split())
    return text if len(text) <= _BRIEF_CHARACTERS else f"…{text[-_BRIEF_CHARACTERS:]}"


def _one_line(row: StepRow) -> str:
    """From the first reply on, since all chats begin alike."""
    sequence = next((each for each in row.sequences if each.learned), row.sequences[0])
    first = next((at for at, piece in enumerate(sequence.pieces) if piece.learned and piece.tag is None), 0)
    text = "".join(piece.text for piece in sequence.pieces[first:])
    label = f"{sequence.label}: " if sequence.label else ""
    return (label + " ".join(text.split(maxsplit=_BRIEF_CHARACTERS)))[:_BRIEF_CHARACTERS]


PARTS: dict[str, View] = {"rows": rows_view, "rows-brief": brief_view}
