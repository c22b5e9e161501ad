"""What the workspace reports of runs and checkpoints. These fields are public, as attributes and as JSON."""

from typing import Literal

from pydantic import BaseModel

from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import Status


class RunInfo(BaseModel):
    id: str
    name: str
    status: Status
    phase: str | None
    task: str
    model: str
    method: Literal["lora", "full"]
    step: int
    total_steps: int
    tokens_seen: int
    loss: float | None
    eval_loss: float | None
    first_eval_loss: float | None
    scores: dict[str, float | None]
    tokens_per_second: float | None
    seconds_left: float | None
    created_at: float
    ended_at: float | None
    dir: str
    model_dir: str | None
    rank_pids: list[int]
    slurm_job: str | None
    restarts: int
    observed: dict[str, Observation]
    alerts: list[str]
    warnings: dict[str, str | None]
    """Each distinct warning of the libraries, with its explanation if we know one."""
    diagnosis: str | None
    peak_bytes: int | None
    estimated_peak_bytes: int


class CheckpointInfo(BaseModel):
    run_id: str
    run_name: str
    step: int
    created_at: float
    size_bytes: int
    """Of the model folder, which is what a download holds."""
    scores: dict[str, float | None]
    best: bool
    dir: str
    model_dir: str
    ok: bool | None
    """None until it has been verified."""
    problems: list[str]
    verified_at: float | None
