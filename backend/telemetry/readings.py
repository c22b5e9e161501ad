"""What is measured. A reading that the machine cannot give is None, never 0."""

import contextlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainwright.backend.store.files import read_tail
from trainwright.backend.store.run_folder import RunFolder

_THROTTLED_SAMPLES = 10


class HostReading(BaseModel):
    cores: int
    cpu_percent: float | None
    memory_used_bytes: int
    memory_total_bytes: int
    disk_free_bytes: int
    disk_total_bytes: int


class RankDeath(BaseModel):
    """What a launcher saw of a rank that a signal ended, and that could therefore report nothing itself."""

    rank: int
    signal: str

    @staticmethod
    def file(run: RunFolder) -> Path:
        return run.ranks / f"death-{run.state().attempt}.json"


class RankReading(BaseModel):
    rank: int
    pid: int
    cpu_percent: float | None
    """100 is one whole core."""
    memory_bytes: int


class GpuReading(BaseModel):
    uuid: str
    index: int | None = None
    """As nvidia-smi numbers it, whatever CUDA_VISIBLE_DEVICES says."""
    name: str | None = None
    capability: tuple[int, int] | None = None
    load_percent: int | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    temperature_celsius: int | None = None
    power_watts: float | None = None
    power_limit_watts: float | None = None
    throttled_by: list[str] | None = None
    pids: list[int] | None = None
    """Of the processes that compute on it. A desktop's programs, which also draw, are left out."""
    run_id: str | None = None
    display_bytes: int = 0
    """The part of the used memory that a desktop holds."""
    mig_slice: int | None = None
    """Its number on the card that `index` names, whose temperature and power it shows."""
    mig_path: str | None = None
    """A slice's other name in CUDA_VISIBLE_DEVICES: `MIG-`, its card's UUID, and its GPU and compute instances."""
    virtual: bool = False
    """A hypervisor's share of a card (vGPU)."""

    @property
    def is_slice(self) -> bool:
        return self.uuid.startswith("MIG-")

    @property
    def has_bf16(self) -> bool:
        return self.capability is None or self.capability >= (8, 0)

    @property
    def label(self) -> str:
        if self.index is None:
            return self.uuid
        return f"GPU {self.index}" + ("" if self.mig_slice is None else f" slice {self.mig_slice}")

    @property
    def usable_bytes(self) -> int | None:
        """What a run can have once other work has ended."""
        return self.memory_total_bytes and self.memory_total_bytes - self.display_bytes


class TelemetrySample(BaseModel):
    """One line of a run's `telemetry.jsonl`."""

    time: float
    host: HostReading
    ranks: list[RankReading]
    gpus: list[GpuReading]


def spread_samples(path: Path, most: int = 240) -> list[TelemetrySample]:
    """Samples from the whole run, the newest among them, in a time that does not grow with the file."""
    if not path.exists():
        return []
    size = path.stat().st_size
    with path.open("rb") as file:
        width = len(file.readline())
        # A stride that changes only when the file doubles keeps a chart from flickering as it grows.
        stride = 1 << (size // most).bit_length()
        tail = max(0, size - 4 * width)
        lines = []
        for offset in range(0, tail if stride > 2 * width else 0, stride):
            file.seek(offset)
            lines += [file.readline(), file.readline()]  # The first is most often the end of a line.
        file.seek(tail if lines else 0)
        lines += file.readlines()
    samples = {}
    for line in lines:
        with contextlib.suppress(ValidationError):
            sample = TelemetrySample.model_validate_json(line)
            samples[sample.time] = sample
    return [samples[time] for time in sorted(samples)]


def throttled_gpus(path: Path, run_id: str) -> list[GpuReading]:
    """The run's GPUs that were slowed in each of the last few samples. A busy GPU at its power cap is healthy."""
    samples = []
    for line in read_tail(path, 1 << 16).splitlines()[-_THROTTLED_SAMPLES:]:
        with contextlib.suppress(ValidationError):
            samples.append(TelemetrySample.model_validate_json(line))
    slowed = [
        {gpu.uuid: gpu for gpu in sample.gpus if gpu.run_id == run_id and set(gpu.throttled_by or ()) - {"power cap"}}
        for sample in samples
    ]
    if len(slowed) < _THROTTLED_SAMPLES:
        return []
    return [gpu for uuid, gpu in slowed[-1].items() if all(uuid in each for each in slowed)]
