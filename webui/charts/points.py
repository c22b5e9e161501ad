"""Choosing and smoothing a line's points, so that a long run costs a browser no more than a short one."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from trainwright.backend.store.history import Numbers

Indices = NDArray[np.intp]
Span = tuple[float, float]

MOST_WHOLE = 2000
"""Up to this many points in view, all are drawn."""
_BUCKETS = 300
_DIGITS = 5


def within(x: Numbers, span: Span | None) -> slice:
    """With a neighbour on each side, so that the line reaches both edges."""
    if span is None:
        return slice(0, len(x))
    start, stop = np.searchsorted(x, span[0], "left"), np.searchsorted(x, span[1], "right")
    return slice(max(0, int(start) - 1), min(len(x), int(stop) + 1))


def extremes(y: Numbers, part: slice, most_whole: int = MOST_WHOLE) -> Indices:
    """The ends, and each bucket's lowest and highest point and first gap, so that no spike or gap is lost."""
    shown = y[part]
    if len(shown) <= most_whole:
        return np.arange(part.start, part.stop)
    # A width that changes only when the line doubles keeps it from flickering as it grows.
    width = 1 << (len(shown) // min(_BUCKETS, most_whole)).bit_length()
    buckets = np.pad(shown, (0, -len(shown) % width), "edge").reshape(-1, width)
    gaps = ~np.isfinite(buckets)
    starts = part.start + width * np.arange(len(buckets))
    lowest, highest = np.where(gaps, np.inf, buckets).argmin(1), np.where(gaps, -np.inf, buckets).argmax(1)
    first_gaps = (starts + gaps.argmax(1))[gaps.any(1)]
    return np.unique(np.concatenate([[part.start, part.stop - 1], starts + lowest, starts + highest, first_gaps]))


def smoothed(y: Numbers, weight: float) -> Numbers:
    """TensorBoard's smoothing: a debiased exponential moving average, which passes over what is not finite."""
    return np.asarray(pd.Series(y).ewm(alpha=1 - weight, ignore_na=True).mean())


def without_outliers(values: Numbers) -> Numbers:
    """Those no further outside the 5th to 95th percentile than half of that range."""
    if len(values) < 5:
        return values
    low, high = np.quantile(values, 0.05, method="higher"), np.quantile(values, 0.95, method="lower")
    return values[(values >= low - (high - low) / 2) & (values <= high + (high - low) / 2)]


def rounded(values: Numbers) -> list[float]:
    """To the digits that a reading shows and one more, which takes a third of the room."""
    with np.errstate(all="ignore"):
        scale = 10.0 ** np.clip(_DIGITS - 1 - np.floor(np.log10(np.abs(values))), 0, 22)
        return (np.round(values * scale) / scale).tolist()  # type: ignore[no-any-return]
