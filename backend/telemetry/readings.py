"""What is measured. A reading that the machine cannot give is None, never 0."""

from pathlib import Path

from pydantic import BaseModel, ValidationError

from trainwright.backend.store.files import read_tail


class HostReading(BaseModel):
    cores: int
    cpu_percent: float | None
    memory_used_bytes: int
    memory_total_bytes: int
    disk_free_bytes: int
    disk_total_bytes: int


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
    run_id: str | None = None


class Sample(BaseModel):
    """One line of a run's `telemetry.jsonl`."""

    time: float
    host: HostReading
    ranks: list[RankReading]
    gpus: list[GpuReading]


def recent_samples(path: Path, limit_bytes: int = 1 << 18) -> list[Sample]:
    samples = []
    for line in read_tail(path, limit_bytes).splitlines():
        try:
            samples.append(Sample.model_validate_json(line))
        except ValidationError:
            continue  # The line that the limit cut, or one still being written.
    return samples
