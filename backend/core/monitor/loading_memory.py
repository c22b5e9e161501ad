"""Each rank's peak memory while a sharded model loads."""

import threading
import weakref

import psutil

from trainwright.backend.core.device import Group, peak_bytes
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.store.events import LoadingPeak, Observation, Observed
from trainwright.backend.units import size

_SAMPLE_SECONDS = 0.01


def _sample(process: psutil.Process, peak: LoadingPeak) -> None:
    now = process.memory_info()
    mapped = getattr(now, "shared", 0)  # Only Linux tells them apart.
    peak.own_bytes, peak.mapped_bytes = max(peak.own_bytes, now.rss - mapped), max(peak.mapped_bytes, mapped)


def _watch(peak: LoadingPeak, done: threading.Event) -> None:
    process = psutil.Process()
    while not done.wait(_SAMPLE_SECONDS):
        _sample(process, peak)


class LoadingWatch:
    """It samples, since the kernel keeps one peak for own pages and mapped files together."""

    def __init__(self, group: Group) -> None:
        self._group, self._peak, self._done = group, LoadingPeak(), threading.Event()
        _sample(psutil.Process(), self._peak)
        self._peak.before_bytes = self._peak.own_bytes
        self._thread = threading.Thread(target=_watch, args=(self._peak, self._done), daemon=True)
        self._thread.start()
        weakref.finalize(self, self._done.set)  # If loading fails.

    def finish(self, reporter: Reporter) -> dict[str, Observation]:
        """Record the figures, and give their entry for asked / ran. Every rank must call this together."""
        self._done.set()
        self._thread.join()
        group, names = self._group, list(LoadingPeak.model_fields)
        _sample(psutil.Process(), self._peak)
        self._peak.device_bytes = peak_bytes(group.device) if group.device.type == "cuda" else 0
        own = [getattr(self._peak, name) for name in names]
        totals = iter(group.sum(*(value * (rank == group.rank) for rank in range(group.size) for value in own)))
        peaks = [LoadingPeak(**{name: int(next(totals)) for name in names}) for _ in range(group.size)]
        reporter.record(Observed(step=reporter.step, entries={}, loading=peaks))
        return {"loading_memory": _in_words(peaks)}


def _in_words(peaks: list[LoadingPeak]) -> Observation:
    def by_rank(name: str) -> str:
        sizes = [size(getattr(peak, name)) for peak in peaks]
        return f"{sizes[0]} each" if len(set(sizes)) == 1 else ", ".join(sizes)

    parts = [
        f"peak of its own main memory, by rank: {by_rank('own_bytes')}",
        f"up to {size(max(peak.before_bytes for peak in peaks))} of that was in use before",
        f"mapped files, which a node's ranks share and the kernel can drop: {by_rank('mapped_bytes')}",
    ]
    parts += [f"on the GPU: {by_rank('device_bytes')}"] * any(peak.device_bytes for peak in peaks)
    return Observation(asked="auto", ran=size(max(peak.own_bytes for peak in peaks)), note="; ".join(parts))
