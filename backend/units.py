"""Numbers as people read them, each with its unit."""

import math
from collections.abc import Iterable, Sequence

MISSING = "–"


def size(count: float | None) -> str:
    """Bytes in binary units, which is how GPU memory is sold and reported."""
    if count is None:
        return MISSING
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.1f} {unit}" if count < 100 and unit != "B" else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    if minutes < 48 * 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes / 1440:.0f} days"


def number(value: float | None) -> str:
    """About four significant digits, whatever the magnitude."""
    if value is None:
        return MISSING
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    if value and abs(value) < 0.001:
        return f"{value:.1e}".replace("e-0", "e-").replace(".0e", "e")
    return f"{value:.4g}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def listed(items: Iterable[str], joint: str = "and") -> str:
    *others, last = items
    return f"{', '.join(others)} {joint} {last}" if others else last


def first_listed(items: Sequence[str], most: int) -> str:
    """Such as "a, b and 7 more"."""
    return listed([*items[:most], f"{len(items) - most:,} more"] if len(items) > most else items)


def word(value: str | bool | float | None) -> str:
    """A setting as a config would spell it."""
    if value is None or isinstance(value, bool):
        return MISSING if value is None else str(value).lower()
    return f"{value:,}" if isinstance(value, int) else str(value)


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.1%}"


def scored(value: float | None, is_share: bool) -> str:
    return percent(value) if is_share else number(value)


def change(difference: float | None, is_share: bool, unit: str = " points") -> str:
    """With its sign. Two shares differ by percentage points."""
    if difference is None:
        return MISSING
    sign, points = "+" if difference > 0 else "-" if difference < 0 else "", 100 * abs(difference)
    if not is_share:
        return sign + number(abs(difference))
    return f"{sign}{f'{points:.1f}' if points >= 0.1 or not points else f'{points:.1g}'}{unit}"


def span(interval: tuple[float, float] | None, is_share: bool) -> str:
    """Of a difference."""
    return MISSING if interval is None else f"{change(interval[0], is_share, '')} to {change(interval[1], is_share)}"


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
