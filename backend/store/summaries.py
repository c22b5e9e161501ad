"""What the workspace reports of runs and checkpoints. These fields are public, as attributes and as JSON."""

from typing import Literal

from pydantic import BaseModel

from trainwright.backend.config.tasks import TASKS
from trainwright.backend.store.events import Observation, Sampling
from trainwright.backend.store.records import Extension, Stall, Status

Outcome = Literal["passed", "passed in part", "not run", "failed"]
"""From best to worst."""


class Stage(BaseModel):
    """A run whose model was trained further. Of one that an earlier release made and that is gone, less is known."""

    run_id: str | None
    name: str | None
    step: int | None
    """That of the checkpoint which was taken."""
    total_steps: int | None = None
    task: str | None = None
    method: Literal["lora", "full"] | None = None
    data: list[str] = []
    """The names of its training data."""
    created_at: float | None = None
    inherited_steps: int = 0
    """Those of its steps that the stage before it trained, if it extends that."""
    continued: bool = False
    """Whether the next run went on with the same base and any adapter, instead of taking the result as its base."""


class BestScore(BaseModel):
    value: float
    step: int


class RunInfo(BaseModel):
    id: str
    name: str
    status: Status | Literal["damaged"]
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
    share_of_peak: float | None
    """Of the device's measured speed at matmuls."""
    step_parts: dict[str, float]
    """The seconds of a recent step, by where they went."""
    seconds_left: float | None
    queued_at: float
    """Queued runs start in this order."""
    waiting_for: str | None
    created_at: float
    ended_at: float | None
    dir: str
    model_dir: str | None
    rank_pids: list[int]
    slurm_job: str | None
    restarts: int
    """Those that the run made by itself."""
    stall: Stall | None
    """The last one, with each rank's stack."""
    observed: dict[str, Observation]
    alerts: list[str]
    warnings: dict[str, str | None]
    """Those of its newest checkpoint, of its check, and of the libraries; with any explanation or fix."""
    diagnosis: str | None
    peak_bytes: int | None
    estimated_peak_bytes: int
    note: str = ""
    damaged_files: list[str] = []
    """Which of `run.json`, `state.json` and `events.jsonl` make it `damaged`. A resume needs only the first."""
    parent: Stage | None = None
    """The run whose model it began from."""
    stages: list[Stage] = []
    """Every run before it, oldest first. The last is its parent."""
    original_model: str | None = None
    """What the first of those began from, or else its own model."""
    best_scores: dict[str, BestScore] = {}
    """The best of each validation score, leaving out those from before training."""
    fix: list[str] = []
    """The overrides, each `key=value`, that the diagnosis of a failed run advises."""
    fix_needs_new_run: bool = False
    """Whether they change the recipe, which a resume may not."""
    extension: Extension | None = None
    """Set if it extends its parent. Its steps, tokens and scores then include the parent's."""
    sweep_id: str | None = None
    """With `sweep_name`, the sweep that it is part of."""
    sweep_name: str | None = None
    time_parts: dict[str, float] = {}
    """The seconds that its own `steps`, `evaluations` and `saves` took. Empty if an earlier release evaluated it."""
    pause_share: float | None = None
    """The share of the last two in those."""
    estimated_pause_share: float | None = None
    reward: float | None = None
    """The mean over the last step's samples."""
    sampling: Sampling | None = None
    """Of the last step, for a task that samples."""

    @property
    def has_rewards(self) -> bool:
        """Then it is judged by its reward, and its training loss says nothing."""
        return self.task in TASKS and TASKS[self.task].has_rewards

    @property
    def joins(self) -> list[int]:
        """The steps of its curve after which an extension took over."""
        steps = [self.extension.step] if self.extension else []
        for stage in reversed(self.stages if steps else []):
            if not stage.inherited_steps:
                break
            steps.insert(0, stage.inherited_steps)
        return steps


class Level(BaseModel):
    number: int
    name: str
    outcome: Outcome
    """`passed in part` means that nothing was wrong, but something could not be checked."""
    summary: str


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
    """Whether the model is whole. None until it has been verified."""
    problems: list[str]
    verified_at: float | None
    levels: list[Level] = []
    pinned: bool = False
    disk_bytes: int = 0
    """With the state for a resume."""
    freed_bytes: int = 0
    """What deleting it gives back, which leaves out the files that have a hard link elsewhere."""
    warnings: list[str] = []
    """What is no damage, but must be known to whoever uses the model."""
    resumable: bool = False
    """Whether a run can go on from it: its resume state is there, and nothing is known to be damaged."""
    state_problems: list[str] = []
    """Damage to the resume state, which leaves the model whole."""
    unchecked: list[str] = []
    """What verification could not check, and why."""


class WaitingWork(BaseModel):
    """Work other than training that waits for a device."""

    id: str
    work: str
    """Such as "the reload check"."""
    model_dir: str | None
    waiting_for: str
    wants_gpu: bool
    """If so, it can be sent to the CPU."""
    since: float
    run_id: str | None = None
    """With `run_name` and `step`, whose checkpoint the model is, if it is one of this workspace."""
    run_name: str | None = None
    step: int | None = None
