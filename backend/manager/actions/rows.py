"""Finding what a step trained on."""

from numbers import Integral
from typing import get_args

from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.step_rows import RowOrder, StepRows, read_step_rows
from trainwright.backend.units import listed


class RowActions(RunLookup):
    def rows(
        self,
        run: str,
        step: int,
        *,
        order: RowOrder = "batch",
        start: int = 0,
        limit: int | None = None,
        thumbnails: bool = False,
    ) -> StepRows:
        """The rows that a step trained on, over all ranks: each with its place in the data, as the model saw it.

        `start` and `limit` choose a page of them, in that `order`. `thumbnails` adds a small copy of each image.
        """
        if order not in get_args(RowOrder):
            raise refusal("order", f"must be {listed(get_args(RowOrder), 'or')}.")
        for name, value in (("step", step), ("start", start), ("limit", 0 if limit is None else limit)):
            if not isinstance(value, Integral) or value < 0:
                raise refusal(name, "must be a whole number, and not negative.")
        return read_step_rows(self._folder(run), int(step), order, start, limit, thumbnails)
