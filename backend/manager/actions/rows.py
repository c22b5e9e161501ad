"""Finding what a step trained on."""

from numbers import Integral
from typing import get_args

from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions.lookup import RunLookup
from trainwright.backend.manager.step_rows import RowOrder, StepRows, read_step_rows, read_step_samples
from trainwright.backend.store.events import StepSamples
from trainwright.backend.units import listed


def _require_whole(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or value < 0:
            raise refusal(name, "must be a whole number, and not negative.")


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
        _require_whole(step=step, start=start, limit=0 if limit is None else limit)
        return read_step_rows(self._folder(run), int(step), order, start, limit, thumbnails)

    def samples(self, run: str, step: int | None = None) -> StepSamples:
        """The best and the worst sample of a step, by default the newest, for a run that has rewards."""
        _require_whole(step=0 if step is None else step)
        return read_step_samples(self._folder(run), None if step is None else int(step))
