"""What is measured. A reading that the machine cannot give is None, never 0."""

from pathlib import Path

from pydantic import BaseModel, Field

from trainwright.backend.store.run_folder import RunFolder


class HostReading(BaseModel):
    cores: int
    cpu_percent: float | None
    memory_used_bytes: int
    memory_total_bytes: int
    disk_free_bytes: int
    disk_total_bytes: int
    temperature_celsius: float | None = None
    power_watts: float | None = None
    """Of the CPUs, as is the temperature."""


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
    clock_mhz: int | None = None
    max_clock_mhz: int | None = None
    process_bytes: dict[int, int] = Field({}, exclude=True)
    """What each process holds, a desktop's too, by pid; 0 where the driver does not say. It is not recorded."""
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
    def slowed_by(self) -> list[str]:
        """A busy GPU at its power cap is healthy."""
        return [cause for cause in self.throttled_by or () if cause != "power cap"]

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
