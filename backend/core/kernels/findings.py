"""What a run has found out about its kernels, kept so that a resume chooses the same ones."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from trainwright.backend.errors import InputError
from trainwright.backend.paths import with_home
from trainwright.backend.store.drafts import sweep_drafts
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.run_folder import RunFolder

Seconds = dict[str, float]
"""By provider."""


class KernelResults(Versioned):
    seconds: dict[str, Seconds] = {}
    """By a hash of the call."""
    flaws: dict[str, str] = {}
    """Why a kernel failed its proof, by its name."""


class Notebook:
    """Timings also go to the workspace's cache, so that the next run on this hardware need not take them again."""

    def __init__(self, run: RunFolder, setup: str) -> None:
        cache = run.path.parent / with_home(os.environ.get("TRAINWRIGHT_CACHE") or ".cache")
        name = f"{_hash(setup)}.json"
        self._own_file, self._cache_file = run.kernels / name, cache / "kernels" / name
        self._own, self._cached = _read(self._own_file), _read(self._cache_file)
        self.flaws = self._own.flaws

    def seconds(self, call: str, measure: Callable[[], Seconds]) -> Seconds:
        key = _hash(call)
        self._own.seconds[key] = self._own.seconds.get(key) or self._cached.seconds.get(key) or measure()
        return self._own.seconds[key]

    def keep(self, flaws: dict[str, str]) -> None:
        if flaws or self.flaws or self._own.seconds:
            _write(self._own_file, KernelResults(seconds=self._own.seconds, flaws=flaws))
        if self._own.seconds.keys() - self._cached.seconds.keys():
            with contextlib.suppress(OSError):  # It is only a cache.
                _write(self._cache_file, KernelResults(seconds=self._own.seconds | _read(self._cache_file).seconds))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _read(path: Path) -> KernelResults:
    try:
        return read_record(path, KernelResults)
    except InputError:
        return KernelResults()


def _write(path: Path, findings: KernelResults) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    sweep_drafts(path.parent, "*.json")
    write_record(path, findings)
