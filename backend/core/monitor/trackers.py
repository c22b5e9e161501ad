"""Sending a run's metrics to `report.trackers`. Each has a process of its own, so none can stop or slow the run."""

import contextlib
import os
import queue
import subprocess
import threading
import time
from collections.abc import Callable

from pydantic_core import to_json

from trainwright.backend.config.tasks import reward_metric
from trainwright.backend.store.events import Evaluation, Event, StepMetrics
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.workers import outside_the_group, start

PATIENCE_SECONDS = 20.0
"""How long the end of a run waits for the trackers to send what they still hold."""
_BACKLOG = 100_000


class _Feed:
    """One tracker's process, and the thread that writes to it, which is all that a hang can hold up."""

    def __init__(self, run: RunFolder, name: str) -> None:
        self.lines: queue.Queue[bytes | None] = queue.Queue()
        env = outside_the_group() | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        self.process = start(
            "tracker", run.path, name, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        threading.Thread(target=self._write, daemon=True).start()

    def _write(self) -> None:
        assert self.process.stdin
        with contextlib.suppress(OSError), self.process.stdin as pipe:
            while (line := self.lines.get()) is not None:
                pipe.write(line)

    def end(self) -> str:
        """Returns what it said of its failure."""
        self.lines.put(None)
        self.process.kill()
        status = self.process.wait()
        assert self.process.stdout
        with self.process.stdout as pipe:
            os.set_blocking(pipe.fileno(), False)  # A child of the tracker's may hold it open.
            return (pipe.read(1000) or b"").decode(errors="replace") or f"it ended with status {status}"


class Trackers:
    """For rank 0's main thread, which is also the only one that `warn` is called on: once for a tracker at most."""

    def __init__(self, run: RunFolder, spec: RunSpec, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._feeds: dict[str, _Feed] = {}
        self._unstarted: dict[str, str] = {}
        for name in dict.fromkeys(spec.config.report.trackers):
            try:
                self._feeds[name] = _Feed(run, name)
            except OSError as error:  # Said later, since `warn` may well need this object.
                self._unstarted[name] = f"its process could not start ({error.strerror})"

    def record(self, event: Event) -> None:
        """Never waits."""
        if not (values := _values(event)):
            return
        for name, feed in list(self._feeds.items()):
            if feed.process.poll() is not None:
                self._give_up(name)
            elif feed.lines.qsize() > _BACKLOG:
                self._give_up(name, f"it fell {_BACKLOG:,} steps behind")
            else:
                feed.lines.put(to_json([event.step, values]) + b"\n")

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.lines.put(None)
        deadline = time.monotonic() + PATIENCE_SECONDS
        for name, feed in list(self._feeds.items()):
            try:
                if feed.process.wait(max(0, deadline - time.monotonic())):
                    self._give_up(name)
                else:
                    self._feeds.pop(name).end()
            except subprocess.TimeoutExpired:
                self._give_up(name, f"it had not finished {PATIENCE_SECONDS:g} s after the run")
        while self._unstarted:
            self._say(*self._unstarted.popitem())

    def _give_up(self, name: str, cause: str | None = None) -> None:
        said = self._feeds.pop(name).end()
        self._say(name, cause or said)

    def _say(self, name: str, cause: str) -> None:
        self._warn(
            f"report.trackers: {name} was given up, since {cause}. The run is unharmed, and `trainwright metrics` "
            "has every step."
        )


def _values(event: Event) -> dict[str, float]:
    values: dict[str, float | None] = {}
    if isinstance(event, StepMetrics):
        names = ("loss", "learning_rate", "grad_norm", "tokens_seen", "step_seconds", "loss_scale")
        values = {f"train/{name}": getattr(event, name) for name in names}
        if found := event.sampling:
            named = found.model_dump(exclude={"samples", "rewards", "logged"})
            named |= {reward_metric(name).name: mean for name, mean in found.rewards.items()}
            values |= {f"train/{name.replace(':', '/')}": value for name, value in named.items()}
    elif isinstance(event, Evaluation):
        values = {f"eval/{name.replace(':', '/')}": score for name, score in event.scores.items()}  # MLflow's names.
    return {name: value for name, value in values.items() if value is not None}
