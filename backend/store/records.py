"""The records of a run folder that are replaced whole."""

import math
from typing import Literal

from pydantic import BaseModel

from trainwright.backend.allocator import KEPT_BYTES
from trainwright.backend.config.schema import Precision, RunConfig, Schedule, StrategyName
from trainwright.backend.config.tasks import MetricSpec, is_text_score, stored_metric
from trainwright.backend.errors import Problem
from trainwright.backend.store.events import Sample, Sampling
from trainwright.backend.store.files import Versioned
from trainwright.backend.store.model_description import AutoClass, ModelSource, Outputs, Published
from trainwright.backend.units import counted, duration, percent

Status = Literal["queued", "running", "finished", "stopped", "failed", "interrupted", "cancelled"]
Phase = Literal[
    "starting", "loading the model", "choosing kernels", "preparing", "training", "evaluating", "saving", "done"
]
NoticeKind = Literal["began", "saved", "alert", "stall", "restart", "changed", "ended"]
FailureKind = Literal["memory", "kernel", "passing", "lasting"]
"""A lasting fault would only repeat; a passing one may be gone after a restart."""

ACTIVE: tuple[Status, ...] = ("queued", "running")

SAMPLE_TOKENS = 48
"""The longest of the answers that an evaluation writes for the run's page."""
PAUSE_SHARE = 0.05
PAUSE_SECONDS = {"cpu": 60, "cuda": 15}
"""What a run may spend however short it is, so that it keeps its validation curve."""


def pause_budget(training_seconds: float, floor: float = max(PAUSE_SECONDS.values())) -> float:
    """The seconds that evaluations and saves may take."""
    return max(floor, training_seconds * PAUSE_SHARE / (1 - PAUSE_SHARE))


def cache_budget(device: str, total_bytes: float, processes: int) -> float:
    """For one process's key-value cache. What is free would change from run to run, and with it a 16-bit answer."""
    return total_bytes / 8 if device == "cuda" else min(2 << 30, total_bytes / 8) / processes


def logits_at_once(device: str, width: int) -> int:
    """The size of one chunk of the loss: the core keeps to it, and the memory estimate counts on it.

    On a CPU its `width` bytes each stay just under the size that the allocator would hand back after every chunk.
    """
    return (KEPT_BYTES - (16 << 10)) // width if device == "cpu" else 1 << 27


WIDE_LOGITS_AT_ONCE = {"cpu": 1 << 19, "cuda": 1 << 24}
"""Of a chunk, the logits that distillation holds in fp32, in about six copies."""
SAMPLED_ROWS = {"cpu": 96, "cuda": 256}
"""The most in a batch that is generated."""
PROMPT_TOKENS = {"cpu": 8192, "cuda": 32768}
"""The most in such a batch. They need far less memory than a micro-batch's, since no activation is kept."""
OFFLOAD_PAGE_BYTES = 1 << 24
"""Activations are offloaded in pages of one size, since torch rounds pinned memory up to a power of two."""
_LEAST_TILE_TOKENS = {"cpu": 1, "cuda": 4096}
_MOST_TILES = 32


class DataFile(BaseModel):
    path: str
    sha256: str


class SourceShare(BaseModel):
    """What one item of `data.train` gives to an epoch."""

    path: str
    weight: float
    max_rows: int | None
    columns: dict[str, str]
    rows: int
    """After `max_rows`, the validation split and the weight, as are the tokens."""
    tokens: int
    trained_tokens: int
    """For a task that has a label for each row, its rows."""
    row_share: float
    trained_share: float

    @property
    def settings(self) -> str:
        """Those that are not the default, in words."""
        parts = [f"weight {self.weight:.4g}"] * (self.weight != 1)
        return ", ".join(parts + ([f"first {counted(self.max_rows, 'row')}"] if self.max_rows else []))

    def describe(self, estimated: bool = False, name: str | None = None) -> str:
        rows = f"{'about ' * estimated}{counted(self.rows, 'row')} ({percent(self.row_share)})"
        trained = f", {counted(self.trained_tokens, 'trained token')} ({percent(self.trained_share)})"
        return f"{rows}{trained * (self.trained_tokens != self.rows)} from {name or self.path}" + (
            f" ({self.settings})" if self.settings else ""
        )


def is_mixture(sources: list[SourceShare]) -> bool:
    """Whether their shares say more than the totals do."""
    return len(sources) > 1 or any(source.weight != 1 or source.max_rows for source in sources)


class DataSummary(BaseModel):
    shape: str
    columns: dict[str, str]
    train_files: list[DataFile]
    eval_files: list[DataFile]
    rows_read: int
    """In the files; of a plain text, its lines."""
    rows_skipped: int
    """Bad rows, left out because `data.skip_bad_rows` said so."""
    skipped: list[str]
    """The first few of those, each with its place and fault."""
    rows_cut: int
    rows_dropped: int
    """Rows left out because nothing in them could be learned."""
    train_rows: int
    eval_rows: int
    train_tokens: int
    target_tokens: int
    longest_row: int
    labels: list[str]
    """The classes or tags, in the order of the model's outputs."""
    outputs: Outputs | None = None
    """For a model that labels or scores. Runs of earlier releases have none."""
    sources: list[SourceShare] = []
    packs: int | None = None
    """With `data.packing`, those of an epoch. `train.batch_size` then counts packs."""
    fullest_pack: int = 0
    """In tokens."""
    rows_with_images: int = 0
    """Among those of an epoch."""
    most_images: int = 0
    most_image_tokens: int = 0
    """In one row, of either split. A pair counts both sides."""
    samples_per_row: int = 0
    """For a task that samples. The counts of tokens, and `longest_row`, are then the most that there can be."""

    @property
    def multi_label(self) -> bool:
        return bool(self.outputs and self.outputs.multi_label)

    @property
    def mixture(self) -> list[SourceShare]:
        return self.sources if is_mixture(self.sources) else []

    @property
    def longest_item(self) -> int:
        """The most tokens in one of what `train.batch_size` counts."""
        return max(self.longest_row * max(1, self.samples_per_row), self.fullest_pack)


class Adapter(BaseModel):
    rank: int
    alpha: float
    dropout: float
    targets: list[str]
    new_modules: list[str]
    """Trained and saved whole, since the base model has no such head."""
    embeddings: bool
    dora: bool
    rslora: bool
    parameters: list[str] = []
    """Adapted weights that belong to no linear layer, such as stacked experts: peft's `target_parameters`."""
    unquantized: list[str] = []
    """The heads and towers of a model that has towers, for `model.quantize` to leave out."""
    start: ModelSource | None = None
    """The adapter that is trained further, if this is no new one. The rest applies only then."""
    saved_modules: list[str] = []
    """Its `modules_to_save` other than a new head: copies of the base's own, which are trained whole."""
    saved_parameters: int = 0
    embedding_rows: int | None = None
    """Set if it holds embeddings, which each checkpoint then holds too."""


class FrozenModel(BaseModel):
    """A teacher or a reward model, which each process holds whole beside the model that it trains."""

    name: str
    """The hub id or folder, which may hold an adapter."""
    source: ModelSource
    """The whole model, or that adapter's base."""
    adapter: ModelSource | None
    is_kept: bool
    """Whether the run has its own links to the folder, since it is a checkpoint that may be pruned."""
    auto_class: AutoClass
    parameters: int
    hidden_size: int
    embedding_rows: int
    max_positions: int | None


class Ramp(BaseModel):
    """A second warm-up, from which an extension's schedule begins anew."""

    after: int
    """The last step of the earlier schedule."""
    first: float
    """The rate that the earlier schedule had reached."""
    peak: float
    warmup_steps: int


class Costs(BaseModel):
    """The seconds that one of each is likely to take."""

    step: float
    evaluation: float
    """Its scores alone."""
    samples: float = 0
    """Its sample answers, on top of that."""
    save: float
    """For which it holds up training."""
    writing: float
    """A checkpoint to the disk, while training goes on."""


class Spacing(BaseModel):
    """What a run's evaluations and saves were expected to cost when their intervals were chosen."""

    costs: Costs
    intervals: str
    """The recipe's, in words."""
    seconds: float
    share: float
    """Of the time that they and the steps take."""
    reason: str
    samples_throughout: bool = True
    """If not, only the last evaluation writes sample answers."""

    def describe(self) -> str:
        return f"{self.intervals}: about {duration(self.seconds)}, {percent(self.share)} of the run"


class Recipe(BaseModel):
    """The values behind each `auto` that decides what is learned. They never change."""

    steps: int
    steps_per_epoch: int
    learning_rate: float
    warmup_steps: int
    max_length: int
    eval_every_steps: int
    metric: str
    """The name of the score that picks the best checkpoint."""
    save_every_steps: list[int]
    """A checkpoint is saved at each multiple of any of these."""
    adapter: Adapter | None
    trainable_parameters: int
    chat_template: str | None
    stop_token_id: int | None
    auto_class: AutoClass | None = None
    """What loads the model. Runs of earlier releases have none, and take their task's."""
    frozen: list[str] = []
    """The towers that are not trained."""
    published: Published | None = None
    """The base model's form, if it was published quantised."""
    metric_sha256: str | None = None
    """Of the code of a user's metric."""
    reward_sha256: dict[str, str] = {}
    """Of the code of each of the user's rewards, by its name."""
    reward_fields: list[str] = []
    """Those of the rows, which the user's rewards are given."""
    frozen_model: FrozenModel | None = None
    ramp: Ramp | None = None
    stock_dropout: bool = True
    """Whether dropout must draw what the model's own code draws, as it did in the runs of earlier releases."""

    @property
    def has_base_within(self) -> bool:
        """Whether switching the adapter off gives the model that the run began with."""
        return self.adapter is not None and not (self.adapter.embeddings or self.adapter.start)

    def rate(self, step: int, schedule: Schedule) -> float:
        """The curves of transformers' schedulers, but a function of the step alone: nothing to advance or restore."""
        done, peak, warmup = step - 1, self.learning_rate, self.warmup_steps
        if ramp := self.ramp:
            peak, warmup = ramp.peak, ramp.after + ramp.warmup_steps
            if done < warmup:  # The optimizer has its moments already, so no step is spent at a rate of 0.
                return ramp.first + (peak - ramp.first) * (step - ramp.after) / (ramp.warmup_steps + 1)
        elif done < warmup:
            return peak * done / warmup
        share = (done - warmup) / max(1, self.steps - warmup)
        factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
        return peak * factors[schedule]


class Extension(BaseModel):
    """How a run took over from its parent, whose weights, optimizer state and data order it goes on with."""

    parent_id: str
    step: int
    """That of the parent's checkpoint. The run's own steps come after it."""
    schedule: str
    """Their learning rate, in words."""
    overrides: list[str]
    """Those that bear on what is learned."""
    best_score: float | None
    evaluations_since_best: int
    """With `best_score`, where early stopping's count goes on."""


class Compute(BaseModel):
    """The values behind each `auto` that decides only speed and memory. A resume may change them."""

    device: Literal["cpu", "cuda"]
    gpus: list[str]
    """UUIDs of the GPUs that the run may use; it takes `processes` of them."""
    nodes: int
    processes: int
    """On each node."""
    threads: int
    strategy: StrategyName
    precision: Precision
    activation_checkpointing: bool
    compile: bool
    micro_batch_tokens: int
    reasons: dict[str, str]
    """Why `auto` chose as it did, by key."""
    kernels_off: dict[str, str] = {}
    """Those that faulted, with the cause: by name, or by provider for all of its kernels."""
    checkpointed_blocks: int | None = None
    """With `activation_checkpointing`, how many of the language model's blocks. None is all of them."""
    activation_offloading: bool = False
    tiled_mlp: bool = False

    def blocks_recomputed(self, layers: int) -> int:
        return min(self.checkpointed_blocks or layers, layers) if self.activation_checkpointing else 0

    def tile_tokens(self, hidden_size: int, tokens: int) -> int:
        """The most tokens in one tile of an MLP, for a micro-batch of `tokens`.

        With as many as the model is wide, a tile's activations are about as large as the MLP's weights.
        """
        return max(hidden_size, _LEAST_TILE_TOKENS[self.device], -(-tokens // _MOST_TILES))

    @property
    def ranks(self) -> int:
        return self.nodes * self.processes

    @property
    def unwrapped(self) -> bool:
        """Whether gradients may be added up in place. Any wrapper learns of one through autograd alone."""
        return self.strategy == "ddp" and self.ranks == 1

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the model. `hsdp` keeps a copy on each node, or two on a lone one."""
        if self.strategy != "hsdp":
            return 1 if self.strategy == "ddp" else self.ranks
        return (
            self.processes // 2
            if self.nodes == 1 and self.processes > 2 and self.processes % 2 == 0
            else self.processes
        )


class Estimate(BaseModel):
    peak_bytes: int
    """For each process."""
    available_bytes: int | None
    """What each process can have, once the runs before it have ended."""
    parts: dict[str, int]
    checkpoint_bytes: int
    disk_bytes: int
    """For all the checkpoints that are kept, and one more being written."""
    parameters: int

    @property
    def fits(self) -> bool:
        return self.available_bytes is None or self.peak_bytes <= self.available_bytes


class RunSpec(Versioned):
    name: str
    created_at: float
    config: RunConfig
    model: ModelSource
    data: DataSummary
    recipe: Recipe
    compute: Compute
    estimate: Estimate
    warnings: list[Problem] = []
    """Those of the check before the run was created."""
    extension: Extension | None = None
    spacing: Spacing | None = None
    """Runs of earlier releases have none."""

    def writes_samples_at(self, step: int) -> bool:
        return not self.spacing or self.spacing.samples_throughout or step == self.recipe.steps

    @property
    def inherited_steps(self) -> int:
        """Those that its parent trained, if it is an extension."""
        return self.extension.step if self.extension else 0

    @property
    def metrics(self) -> list[MetricSpec]:
        """The validation scores besides the loss, the main one first: a text metric that was asked for, if any."""
        task = self.config.task_spec.given(self.data.multi_label)
        return [stored_metric(self.recipe.metric)] * (self.recipe.metric not in task.score_names) + list(task.metrics)

    def rows_scored(self, metric: str) -> int:
        """The validation rows that a score is of."""
        rows = self.data.eval_rows
        is_generated = is_text_score(metric) or self.config.task_spec.samples
        return min(rows, self.config.eval.max_generated_rows) if is_generated else rows

    @property
    def longest_sequence(self) -> int:
        """The limit in tokens, with that of a sample."""
        return self.recipe.max_length + (self.config.sampling.max_new_tokens if self.config.sampling else 0)

    @property
    def micro_batch_in_effect(self) -> int:
        """In tokens. A step may not fill the budget."""
        rows = -(-self.config.train.batch_size // self.compute.ranks)
        return min(self.compute.micro_batch_tokens, rows * self.data.longest_item)

    @property
    def most_tokens_at_once(self) -> int:
        """A row that is longer than a micro-batch goes alone."""
        return max(self.micro_batch_in_effect, self.data.longest_row)


class Rehearsal(BaseModel):
    """A few real steps on the longest rows, then a save and its verification."""

    ok: bool
    diagnosis: str | None
    steps: int
    peak_bytes: int | None
    tokens_per_second: float | None
    seconds_to_finish: float | None
    """Of the whole run, with its evaluations and saves."""
    verified: bool
    sampling: Sampling | None = None
    """Of all its steps together, for a task that samples."""
    samples: list[Sample] = []
    """Each step's best and worst, the best first."""


class Notice(BaseModel, extra="allow"):
    """An entry of a run's timeline."""

    time: float
    step: int
    kind: NoticeKind
    message: str


class RankReport(Versioned, extra="allow"):
    rank: int
    host: str
    step: int
    phase: Phase
    frozen: bool
    """It gives no sign of life: stopped, swapped out, or stuck outside Python."""
    collective: str | None
    """The one that it waits in."""
    line: str | None
    """The line of Python that it is held up at."""
    stack: str
    in_kernel: bool = False
    """Its GPU has not finished the work before its next collective."""


class Stall(BaseModel, extra="allow"):
    time: float
    summary: str
    ranks: list[RankReport]


class RunState(Versioned, extra="allow"):
    """It and its parts keep unknown fields, since a process from before an upgrade may rewrite it."""

    status: Status
    attempt: int = 0
    queued_at: float
    started_at: float | None = None
    ended_at: float | None = None
    resume_step: int = 0
    """The checkpoint that this attempt starts from; 0 for none."""
    gpus: list[str] = []
    diagnosis: str | None = None
    fix: list[str] = []
    """The overrides that the diagnosis of a failed run advises."""
    notices: list[Notice] = []
    """What happened around the ranks, whose own events are in `events.jsonl`."""
    restarts: int = 0
    """Those that the run made by itself."""
    restarts_forgiven: int = 0
    """Those that do not count against `recovery.max_restarts`: before the last resume, or to switch a kernel off."""
    stall: Stall | None = None
    """The last one."""
    waiting_for: str | None = None
    fewer_gpus: tuple[int, float] | None = None
    """While it waits: how many GPUs `auto` would take now, if that is fewer than planned, and since when."""
    environment: dict[str, str] = {}
    """The submitter's variables that bear on training, since a queued run is started by some other process."""
    slurm_job: str | None = None
    peak_bytes: int | None = None
    home: str | None = None
    """The folder in which it was queued, until it ends there. It tells a copy from its original."""
    metrics_lost_to: int = 0
    """A resume has accepted that `events.jsonl` lacks steps up to this one."""


class Heartbeat(Versioned):
    rank: int
    host: str
    pid: int
    pid_created_at: float
    attempt: int
    time: float
    step: int
    phase: Phase
    peak_bytes: int
    failure: str | None = None
    fault: FailureKind | None = None
    kernel: str | None = None
    """The one to blame, as in `Compute.kernels_off`."""
    fix: list[str] = []
    """The overrides that `failure` advises."""
