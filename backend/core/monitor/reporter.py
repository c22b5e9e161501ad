"""What a rank tells the outside: its heartbeat and, from rank 0, the run's events."""

import os
import socket
import threading
import time

import psutil
import torch

from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.core.device import peak_bytes
from trainwright.backend.core.monitor.alerts import SampleTrends, Trends
from trainwright.backend.core.monitor.trackers import Trackers
from trainwright.backend.store.events import Alert, Evaluation, Event, Saved, StepMetrics, StepSamples
from trainwright.backend.store.files import LineWriter, write_record
from trainwright.backend.store.history import HistoryReader
from trainwright.backend.store.records import FailureKind, Heartbeat, Phase
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import number


class Reporter:
    def __init__(self, run: RunFolder, attempt: int, rank: int) -> None:
        self.device: torch.device | None = None
        self._file = run.ranks / f"{rank}.json"
        spec = run.spec()
        self._trends, self._metric = Trends(), stored_metric(spec.recipe.metric)
        self._of_samples = SampleTrends(spec)
        self._trackers = Trackers(run, spec, self._warn) if rank == 0 else None
        self._writing = threading.Lock()
        self._events = LineWriter(run.events_file) if rank == 0 else None
        self._samples = LineWriter(run.samples_file) if rank == 0 and spec.config.task_spec.has_rewards else None
        self.heartbeat = Heartbeat(
            rank=rank,
            host=socket.gethostname(),
            pid=os.getpid(),
            pid_created_at=psutil.Process().create_time(),
            attempt=attempt,
            time=0,
            step=0,
            phase="starting",
            peak_bytes=0,
        )

    @property
    def step(self) -> int:
        return self.heartbeat.step

    def recall(self, run: RunFolder) -> None:
        """After a restart, so that trends go on from where they were."""
        if self._events:
            history = HistoryReader(run.events_file).read()
            events: list[Event] = [*history.steps, *history.evaluations]
            for event in events:
                self._warnings(event)

    def _warnings(self, event: Event) -> list[str]:
        found = self._trends.warning(event), self._trends.answer_warning(event, self._metric)
        return [*filter(None, found), *self._of_samples.warnings(event)]

    def _warn(self, message: str) -> None:
        self.record(Alert(step=self.step, message=message))

    def close(self) -> None:
        if self._trackers:
            self._trackers.close()

    def enter(self, phase: Phase, step: int) -> None:
        self.heartbeat.phase, self.heartbeat.step = phase, step
        self.beat()

    def fail(self, diagnosis: str, fault: FailureKind, fix: tuple[str, ...], kernel: str | None) -> None:
        self.heartbeat.failure, self.heartbeat.fault, self.heartbeat.kernel = diagnosis, fault, kernel
        self.heartbeat.fix = list(fix)
        self.beat()

    def beat(self) -> None:
        with self._writing:
            self.heartbeat.time, self.heartbeat.peak_bytes = time.time(), peak_bytes(self.device)
            write_record(self._file, self.heartbeat, durable=False)

    def beat_if_due(self) -> None:
        """Between the micro-batches of a long step."""
        if abs(time.time() - self.heartbeat.time) > 1:
            self.beat()

    def keep(self, samples: StepSamples) -> None:
        if self._samples:
            samples.attempt, samples.time = self.heartbeat.attempt, time.time()
            self._samples.append(samples)

    def record(self, event: Event) -> None:
        if self._events:
            event.attempt, event.time = self.heartbeat.attempt, time.time()
            self._events.append(event)
            if line := _log_line(event):
                print(f"{time.strftime('%H:%M:%S %Z')}  step {event.step}  {line}", flush=True)
            if self._trackers:
                self._trackers.record(event)
            for warning in self._warnings(event):
                self._warn(warning)


def _log_line(event: Event) -> str | None:
    match event:
        case StepMetrics():
            return ("" if event.reward is None else f"reward {number(event.reward)}  ") + (
                f"loss {number(event.loss)}  rate {number(event.learning_rate)}  "
                f"gradient norm {number(event.grad_norm)}  {event.step_seconds:.2f} s"
            )
        case Evaluation():
            scores = [f"{name} {number(score)}" for name, score in event.scores.items()]
            cut_off = [f"cut off {each.cut_off:,} of {each.rows:,}"] if (each := event.generated) else []
            return "validation " + "  ".join(scores + cut_off)
        case Saved():
            return f"checkpoint saved {event.words}"
        case Alert():
            return event.message
    return None
