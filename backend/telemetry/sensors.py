"""The host's heat and power, where it gives them. Most virtual machines and containers give neither."""

import contextlib
import time
from pathlib import Path

import psutil

POWERCAP = Path("/sys/class/powercap")

_CPU_CHIPS = ("coretemp", "k10temp", "zenpower", "cpu_thermal", "cpu-thermal", "x86_pkg_temp", "soc_thermal")
_LEAST_SECONDS = 0.25
_MOST_SECONDS = 60
"""In a longer time an energy counter may have wrapped twice."""
_HEAT_SECONDS = 5
"""psutil reads every sensor of the machine, which takes long on a large one."""


def _cpu_celsius() -> float | None:
    """Of the hottest core or package. A disk's or a network card's sensor says nothing of the CPU."""
    with contextlib.suppress(AttributeError, OSError, ValueError):  # psutil has no sensors on macOS.
        chips = psutil.sensors_temperatures()
        return max((each.current for name in _CPU_CHIPS for each in chips.get(name, ()) if each.current), default=None)
    return None


def _energy_counters() -> dict[str, tuple[int, int]]:
    """RAPL's, for each CPU package: microjoules so far, and where they wrap. Most kernels let only root read them."""
    try:
        return {
            zone.name: (int((zone / "energy_uj").read_text()), int((zone / "max_energy_range_uj").read_text()))
            for zone in POWERCAP.glob("intel-rapl:*")
            if (zone / "name").read_text().startswith("package")
        }
    except (OSError, ValueError):
        return {}


class Sensors:
    """Power is a difference between two moments, so the first reading of it is None."""

    def __init__(self) -> None:
        self._heat: tuple[float, float | None] | None = None
        self._energy: tuple[float, dict[str, tuple[int, int]], float | None] | None = None

    def celsius(self) -> float | None:
        if self._heat is None or time.monotonic() - self._heat[0] >= _HEAT_SECONDS:
            self._heat = time.monotonic(), _cpu_celsius()
        return self._heat[1]

    def watts(self) -> float | None:
        now, counters = time.monotonic(), _energy_counters()
        then, before, watts = self._energy or (now - _MOST_SECONDS, {}, None)
        if now - then < _LEAST_SECONDS:
            return watts
        watts = None
        if now - then < _MOST_SECONDS and counters.keys() == before.keys():
            used = sum((count - before[zone][0]) % (most + 1) for zone, (count, most) in counters.items())
            watts = round(used / 1e6 / (now - then), 1) or None  # A hypervisor's counter stands still.
        self._energy = now, counters, watts
        return watts
