"""Every config key, declared once. The form, its help, the overrides and the reference page all come from here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from trainwright.backend.config.tasks import (
    CUSTOM_METRIC,
    CUSTOM_PATTERN,
    ON_POLICY_DISTILL,
    VARIANTS,
    MetricName,
    RewardName,
    TaskName,
    TaskSpec,
)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("a number is needed")
    return value


def _not_a_decimal(value: object) -> object:
    if isinstance(value, float):
        raise ValueError("1.10 has already become 1.1")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float | Mapping) else value


_NUMERIC = BeforeValidator(_not_a_switch)

Auto = Literal["auto"]
Count = Annotated[int, Field(ge=1), _NUMERIC]
Whole = Annotated[int, Field(ge=0), _NUMERIC]
Positive = Annotated[float, Field(gt=0), _NUMERIC]
NonNegative = Annotated[float, Field(ge=0), _NUMERIC]
Fraction = Annotated[float, Field(ge=0, lt=1), _NUMERIC]
Seed = Annotated[int, Field(ge=0, lt=2**32), _NUMERIC]
Text = Annotated[str, Field(min_length=1), BeforeValidator(_not_a_decimal)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(_listed)]
CustomMetric = Annotated[str, Field(pattern=f"^{CUSTOM_PATTERN}$", json_schema_extra={"format": CUSTOM_METRIC})]

Precision = Literal["fp32", "bf16", "fp16"]
StrategyName = Literal["ddp", "fsdp", "hsdp", "zero2", "zero3"]
Attention = Literal["auto", "flash", "efficient", "cudnn", "math", "eager"]
Kernels = Literal["auto", "liger", "native", "none"]
Tracker = Literal["tensorboard", "mlflow", "wandb"]
Split = Literal["train", "eval"]
Schedule = Literal["cosine", "linear", "constant"]

TEMPLATE_NAMES = ("plain", "chatml")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class ModelConfig(Section):
    name: Text = Field(title="Model")
    """A Hugging Face model id, or a model folder. A peft LoRA adapter is trained further, on its own base."""
    revision: Text | None = Field(None, title="Revision")
    """A branch, tag or commit of a hub model. The run records the commit it resolves to."""
    base: Text | None = Field(None, title="Adapter's base")
    """For an adapter as the model: its base model's id or folder, if that is not where the adapter says."""
    from_scratch: bool = Field(False, title="From scratch")
    """Take only the architecture and tokenizer, and start from random weights."""
    quantize: Literal["none", "4bit", "8bit"] = Field("none", title="Quantise")
    """With LoRA, hold the frozen linear layers in 4 bits (NF4, as in QLoRA) or 8. It saves memory, not time."""
    chat_template: Text | None = Field(None, title="Chat template")
    """Replaces the model's own template: `plain`, `chatml`, Jinja text, or a file that holds it."""
    chat_template_kwargs: dict[str, JsonValue] = Field({}, title="Chat template arguments")
    """Variables for the chat template, such as `{enable_thinking: false}`. A row's own `chat_template_kwargs` win."""
    train_vision: bool = Field(False, title="Train the vision tower")
    """Also train the vision tower and the projector; with LoRA, their linear layers. It needs rows with images."""
    processor_kwargs: dict[str, JsonValue] = Field({}, title="Image processor arguments")
    """Settings of the model's image processor, such as `{do_image_splitting: false}`. Checkpoints keep them."""
    trust_remote_code: bool = Field(False, title="Trust remote code")
    """Run the Python code that comes with the model. Read that code first."""


class ColumnsConfig(Section):
    messages: Text | None = Field(None, title="Chat")
    """The field that holds a whole chat."""
    prompt: Text | None = Field(None, title="Prompt")
    """The field that holds the request, as text or as turns."""
    input: Text | None = Field(None, title="Input")
    """A field that follows the request after a blank line, or `none`."""
    completion: Text | None = Field(None, title="Reply")
    """The field that holds the reply to train on or, for `grpo`, the reference answer."""
    chosen: Text | None = Field(None, title="Chosen reply")
    """The field that holds the better reply of a pair."""
    rejected: Text | None = Field(None, title="Rejected reply")
    """The field that holds the worse reply of a pair."""
    source: Text | None = Field(None, title="Source")
    """The field to translate or summarise, such as `translation.en`."""
    target: Text | None = Field(None, title="Target")
    """The field that holds its translation or summary."""
    text: Text | None = Field(None, title="Text")
    """The field that holds the text or, for `tag`, its words. In a table with no header, the column's number."""
    text_pair: Text | None = Field(None, title="Second text")
    """The field that holds the second text of a sentence pair, or `none`."""
    label: Text | None = Field(None, title="Label")
    """The field that holds the class or classes, the score, the words' tags, or whether a reply is wanted."""
    input_ids: Text | None = Field(None, title="Token ids")
    """The field that holds token ids."""
    system: Text | None = Field(None, title="System prompt")
    """The field that holds a system prompt, or `none`."""
    tools: Text | None = Field(None, title="Tools")
    """The field that holds the tools on offer, or `none`."""
    images: Text | None = Field(None, title="Images")
    """The field that holds a chat's image or images, as paths or bytes, or `none`."""


if TYPE_CHECKING:  # mypy cannot follow a Literal that is built at run time.
    Role = str
else:
    Role = Literal[*ColumnsConfig.model_fields]


class DataSource(Section):
    path: Text = Field(title="Path")
    """A file, folder or glob, or a data set on the hub."""
    weight: Positive = Field(1, title="Weight")
    """How often each row is seen in an epoch. A fraction is a seeded sample of the rows."""
    max_rows: Annotated[int, Field(ge=1, le=10**15), _NUMERIC] | None = Field(None, title="Max rows")
    """Read only this many rows, from the start."""
    columns: dict[Role, Text] | None = Field(None, title="Column mapping")
    """Replaces `data.columns` for this source."""


Sources = Annotated[list[Text | DataSource], Field(min_length=1), BeforeValidator(_listed)]


class DataConfig(Section):
    train: Sources = Field(title="Training data")
    """Files, folders, archives or globs, relative to the config file; or data sets on the hub, as `owner/name`. An item
    may be `{path, weight, max_rows, columns}`: a weight of 2 shows each of its rows twice an epoch."""
    eval: Sources | None = Field(None, title="Validation data")
    """As `data.train`, without weights. Without it, part of the training data is held out for validation."""
    eval_fraction: Auto | Fraction = Field("auto", title="Validation split")
    """The share of training rows to hold out; 0 for none. `auto` is 5%, at most 500 rows, and none under 20 rows."""
    split_seed: Seed | None = Field(None, title="Validation split seed")
    """Decides which rows are held out and, for `mlm`, how they are masked. Without it, `seed` does."""
    max_length: Auto | Annotated[int, Field(ge=2), _NUMERIC] = Field("auto", title="Max length (tokens)")
    """Longer rows are truncated, but never an image. `auto` is 2,048 for chats and 1,024 for text, with the tokens of
    images on top, within the model's limit."""
    shuffle: bool = Field(True, title="Shuffle")
    """Reorder the rows in each epoch. When off, step k takes the file's k-th batch of rows."""
    skip_bad_rows: bool = Field(False, title="Skip bad rows")
    """Skip and count the rows that cannot be read, instead of refusing the run."""
    encoding: Text | None = Field(None, title="Encoding")
    """The character encoding of text files, such as `cp1250`. Without it, the encoding is detected."""
    multi_label: Auto | bool = Field("auto", title="Multi-label")
    """For `classify`, whether a row may have several labels: a list, ones and zeros, or names between commas.
    `auto` decides from all rows."""
    packing: bool = Field(False, title="Packing")
    """For `pretrain`, batch documents in packs of `data.max_length` tokens. They still do not attend to each other."""
    max_image_pixels: Count = Field(1024 * 1024, title="Max image size (pixels)")
    """A larger image is scaled down to this area, in its own proportions, before the model's processor sees it."""
    columns: ColumnsConfig = ColumnsConfig()

    @property
    def by_split(self) -> dict[Split, list[DataSource]]:
        given: dict[Split, list[str | DataSource] | None] = {"train": self.train, "eval": self.eval}
        return {
            split: [DataSource(path=item) if isinstance(item, str) else item for item in items]
            for split, items in given.items()
            if items
        }


class LoraConfig(Section):
    rank: Count = Field(16, title="LoRA rank")
    """The inner size of each adapter."""
    alpha: Auto | Positive = Field("auto", title="LoRA alpha")
    """An adapter's output is scaled by alpha / rank. `auto` is twice the rank."""
    dropout: Fraction = Field(0.0, title="LoRA dropout")
    """Dropout on each adapter's input."""
    targets: Literal["all-linear"] | Texts = Field("all-linear", title="LoRA targets")
    """The layers that get an adapter: names such as `[q_proj, v_proj]`, or a regular expression for whole names.
    `all-linear` is the language model's linear layers, without its output head and routers."""
    experts: bool = Field(False, title="Adapt experts")
    """In a mixture of experts, also adapt the routed experts."""
    dora: bool = Field(False, title="DoRA")
    """Learn each output's magnitude apart from its direction. Slower."""
    rslora: bool = Field(False, title="Rank-stabilised")
    """rsLoRA: scale by alpha / √rank instead of alpha / rank."""
    train_embeddings: bool = Field(False, title="Train embeddings")
    """Also fully train the token embeddings and the output head. Use it for tokens that are new to the model."""


class PreferenceConfig(Section):
    beta: Positive = Field(0.1, title="Beta")
    """For `dpo` and `kto`, how close the model stays to the reference; for `orpo`, the weight of the odds ratio."""


class GrpoConfig(Section):
    rewards: Annotated[list[RewardName | CustomMetric], BeforeValidator(_listed)] = Field([], title="Rewards")
    """What scores each sample. `exact_match` and `final_number` compare it with the row's reference answer.
    `FILE.py:FUNCTION` is a function with TRL's signature. It is your own code, and runs with your permissions."""
    reward_weights: Annotated[list[Annotated[float, _NUMERIC]], BeforeValidator(_listed)] | None = Field(
        None, title="Reward weights"
    )
    """One for each reward, in the same order. Without them, each counts once."""
    pattern: Text | None = Field(None, title="Pattern")
    """For the `pattern` reward, a regular expression. An answer that holds a match scores 1."""
    target_length: Count | None = Field(None, title="Target length (tokens)")
    """For the `length` reward. An answer up to this long scores 1, which falls to 0 at `grpo.max_new_tokens`."""
    reward_model: Text | None = Field(None, title="Reward model")
    """For the `reward_model` reward: a run or checkpoint of the `reward` task, or any model that gives one score."""
    generations: Annotated[int, Field(ge=2, le=4096), _NUMERIC] = Field(8, title="Generations")
    """Samples for each prompt. They form a group, within which they are compared."""
    max_new_tokens: Count = Field(256, title="Longest sample (tokens)")
    """A sample that has not ended by then is cut off."""
    temperature: Positive = Field(1.0, title="Temperature")
    """For sampling, and for the log-probabilities in the loss. The model's own generation defaults never apply."""
    top_p: Annotated[float, Field(gt=0, le=1), _NUMERIC] = Field(1.0, title="Top-p")
    """Sample only from the likeliest tokens that make up this probability."""
    top_k: Count | None = Field(None, title="Top-k")
    """Sample only from so many of the likeliest tokens."""
    beta: NonNegative = Field(0.0, title="KL coefficient (beta)")
    """The weight of the KL term, which holds the model near the one that the run began with. Above 0, full
    fine-tuning keeps a frozen copy of that model in memory."""
    mask_truncated: bool = Field(False, title="Leave out cut-off answers")
    """Samples that were cut off are still scored, but add nothing to the loss or its denominator."""
    scale_rewards: Literal["group", "batch", "none"] = Field("group", title="Scale rewards")
    """Divide each advantage by the standard deviation of the rewards in its group, or in the step, or by nothing."""
    reward_input: Literal["auto", "text", "messages"] = Field("auto", title="Reward input")
    """The form in which your functions get prompts and completions. `auto` is that of the row's prompt, as in TRL."""
    allow_none: bool = Field(False, title="Allow None as a reward")
    """A function may return None for a sample that it does not apply to, as long as another reward scores that."""
    reward_seconds: Positive = Field(60, title="Reward time limit (seconds)")
    """A reward that takes longer over one step's samples stops the run."""

    @property
    def weights(self) -> list[float]:
        return self.reward_weights or [1.0] * len(self.rewards)


class DistillConfig(Section):
    teacher: Text | None = Field(None, title="Teacher")
    """A hub id, a model folder, or a run or checkpoint. It needs the student's vocabulary."""
    kl: Literal["forward", "reverse"] = Field("forward", title="KL direction")
    """`forward` is KL(teacher ‖ student), which covers all that the teacher might write. `reverse` is
    KL(student ‖ teacher), which keeps to its likeliest answers."""
    on_policy: bool = Field(False, title="On-policy")
    """Learn on the student's own samples instead of the data's replies. The rows then need only prompts."""
    temperature: Positive = Field(1.0, title="Temperature")
    """Both models' logits are divided by it, and any samples are drawn at it."""
    max_new_tokens: Count = Field(256, title="Longest sample (tokens)")
    """With `distill.on_policy`, a sample that has not ended by then is cut off."""


@dataclass(frozen=True)
class SamplingSettings:
    """Of a task that trains on the model's own answers."""

    max_new_tokens: int
    temperature: float
    generations: int = 1
    top_p: float = 1.0
    top_k: int | None = None

    def most_tokens(self, prompts: int, their_tokens: int) -> int:
        """Of the prompts' samples, each with its prompt."""
        return self.generations * (their_tokens + prompts * self.max_new_tokens)


class TrainConfig(Section):
    epochs: Positive | None = Field(None, title="Epochs")
    """Passes over the data. One, unless this or `train.steps` is set."""
    steps: Count | None = Field(None, title="Steps")
    """Optimizer steps, instead of `train.epochs`. As an override, either replaces the config's other."""
    batch_size: Count = Field(16, title="Global batch size")
    """Rows in each optimizer step, over all processes: packs with `data.packing`, and prompts for `grpo`.
    Accumulation is automatic."""
    learning_rate: Auto | NonNegative = Field("auto", title="Learning rate")
    """The peak rate. `auto` is 2e-4 for LoRA, 5e-4 from scratch, and else 2e-5 (5e-5 for `mlm`, `classify`,
    `regress` and `tag`, 2e-4 for `seq2seq`). For `dpo`, `orpo` and `kto` it is 5e-5 with LoRA and 2e-6
    without; for `grpo`, 2e-5 and 1e-6."""
    schedule: Schedule = Field("cosine", title="Schedule")
    """How the learning rate decays after the warm-up."""
    warmup_steps: Auto | Whole | Fraction = Field("auto", title="Warm-up steps")
    """Steps over which the rate climbs from 0, or their share, rounded up. `auto` is 3%, rounded down."""
    weight_decay: NonNegative = Field(0.0, title="Weight decay")
    """Decoupled weight decay. Biases and norms are excluded."""
    max_grad_norm: NonNegative = Field(1.0, title="Gradient clipping")
    """The gradient is scaled down to this norm; 0 turns clipping off."""
    optimizer: Literal["adamw", "adamw_8bit", "sgd"] = Field("adamw", title="Optimizer")
    """`adamw_8bit` keeps its state in 8 bits, through bitsandbytes. `sgd` is gradient descent with no momentum."""
    betas: Annotated[list[Fraction], Field(min_length=2, max_length=2)] = Field([0.9, 0.999], title="AdamW betas")
    """The decay rates of AdamW's two moving averages."""


class EvalConfig(Section):
    every_steps: Auto | Count = Field("auto", title="Evaluate every (steps)")
    """A run also evaluates at its start and end. `auto` is the checkpoint interval, or else five evaluations; or
    fewer, to keep evaluations and saves within 5% of all but the shortest runs."""
    metric: Auto | MetricName | CustomMetric = Field("auto", title="Best checkpoint by")
    """The validation score that picks the best checkpoint. `auto` is the task's default, such as loss or accuracy.
    A text metric, such as exact_match or your own `FILE.py:FUNCTION`, scores generated answers."""
    max_new_tokens: Auto | Count = Field("auto", title="Longest answer (tokens)")
    """For a text metric. `auto` leaves room for the longest validation reply, and half as much again."""
    max_generated_rows: Count = Field(128, title="Rows to generate")
    """How many validation rows are answered at each evaluation, at most, for a text metric or a task that samples.
    A loss on the data's own replies is of them all."""
    patience: Count | None = Field(None, title="Stop early after (evaluations)")
    """Early stopping: finish once this many evaluations in a row have not improved that score."""
    samples: Whole = Field(2, title="Sample answers")
    """How many validation prompts are answered at each evaluation, for the run's page. With `eval.every_steps` at
    `auto`, only the last may answer them, to save time."""


class SlurmConfig(Section):
    partition: Text | None = Field(None, title="Slurm partition")
    """As sbatch's `--partition`."""
    account: Text | None = Field(None, title="Slurm account")
    """As sbatch's `--account`."""
    time: Text | None = Field(None, title="Slurm time limit")
    """As sbatch's `--time`. Shortly before it is up, the run saves and is queued again."""
    setup: Texts | None = Field(None, title="Slurm set-up")
    """Shell lines that run first in the job, such as `module load cuda`."""
    extra_args: Texts | None = Field(None, title="More sbatch arguments")
    """Each is passed to sbatch as one argument, such as `--mem=0`."""


class ComputeConfig(Section):
    processes: Auto | Count = Field("auto", title="Processes")
    """Training processes on each node. `auto` is one for each of its GPUs, or one on a CPU."""
    devices: Literal["auto", "cpu"] | Annotated[list[Whole], Field(min_length=1), BeforeValidator(_listed)] = Field(
        "auto", title="Devices"
    )
    """GPU numbers such as `[0, 1]`, counted among the visible ones. `auto` takes any that are free."""
    strategy: Literal[Auto, StrategyName] = Field("auto", title="Strategy")
    """`ddp` gives each process the whole model; the others shard it. `auto` is the simplest that fits."""
    offload: bool = Field(False, title="Offload to CPU memory")
    """With a sharding strategy, keep the optimizer, and any sharded weights, in main memory. Slower."""
    precision: Literal[Auto, Precision] = Field("auto", title="Precision")
    """Mixed precision: the dtype of matmuls. Trained weights stay fp32. `auto` is bf16 where the hardware has it."""
    attention: Attention = Field("auto", title="Attention kernel")
    """The attention kernel, forward and backward. `auto` leaves the choice to torch, among all but cuDNN's."""
    kernels: Kernels = Field("auto", title="Kernels")
    """`liger` is Liger's Triton kernels beside ours, `native` ours alone, and `none` the model's own code with every
    fast path off. `auto` times Liger's against ours on the GPU, and takes the faster."""
    activation_checkpointing: Auto | bool = Field("auto", title="Activation checkpointing")
    """Gradient checkpointing: recompute blocks in the backward pass. `auto` does so if memory is short."""
    checkpointed_blocks: Auto | Count = Field("auto", title="Checkpointed blocks")
    """How many blocks are recomputed. `auto` is all of them if `compute.activation_checkpointing` is true, and
    otherwise as few as memory allows."""
    activation_offloading: Auto | bool = Field("auto", title="Activation offloading")
    """On a GPU, keep the inputs of checkpointed blocks in pinned main memory. `auto` does so if memory is short."""
    tiled_mlp: Auto | bool = Field("auto", title="Tiled MLP")
    """Run each MLP in tiles along the sequence, and recompute it tile by tile. `auto` does so if memory is short, or
    if `compute.activation_checkpointing` is true and rows are long."""
    compile: Auto | bool = Field("auto", title="Compile")
    """Compile each block with `torch.compile`, which makes the first steps slow. `auto` does not."""
    micro_batch_tokens: Auto | Count = Field("auto", title="Micro-batch (tokens)")
    """The most tokens in one forward pass; a longer row goes alone. Gradient accumulation fills the batch."""
    deterministic: bool = Field(False, title="Deterministic")
    """On CUDA, use only kernels that repeat bit for bit, so that a resume is exact. Slower. A CPU always repeats."""
    share_devices: bool = Field(False, title="Share devices")
    """Start even if another run or program is using the devices, instead of waiting for them."""
    launcher: Literal["local", "slurm"] = Field("local", title="Launcher")
    """`slurm` submits the run with `sbatch`. The workspace must be on a disk that the nodes share."""
    nodes: Count = Field(1, title="Nodes")
    """Machines, under Slurm."""
    slurm: SlurmConfig = SlurmConfig()


class CheckpointConfig(Section):
    every_steps: Count | None = Field(None, title="Save every (steps)")
    """With neither this nor `checkpoint.every_epochs`, a checkpoint is saved at each evaluation; or at fewer, to keep
    evaluations and saves within 5% of all but the shortest runs."""
    every_epochs: Count | None = Field(None, title="Save every (epochs)")
    """Save at the end of every so many epochs."""
    every_minutes: Positive = Field(30, title="Save every (minutes)")
    """Also save when this long has passed since the last checkpoint."""
    keep: Count = Field(2, title="Checkpoints kept")
    """Older ones are deleted. The best, the newest and the pinned are always kept."""
    reload_check: bool = Field(True, title="Reload the final model")
    """When the run has finished, load its model in a fresh process, and compare its outputs with the trained one's."""


class RecoveryConfig(Section):
    stall_seconds: Auto | Positive = Field("auto", title="Stalled after (seconds)")
    """A run with no progress for this long is stalled. `auto` is ten times its longest recent pause, at least 120."""
    max_restarts: Whole = Field(3, title="Most restarts")
    """How often the run may restart by itself from its last checkpoint, after a kill, a stall or an OOM error."""


class ReportConfig(Section):
    trackers: Annotated[list[Tracker], BeforeValidator(_listed)] = Field([], title="Trackers")
    """Also send the metrics to `tensorboard`, `mlflow` or `wandb`. One that fails never stops the run."""
    webhook: Text | None = Field(None, title="Webhook")
    """An http or https address that is sent a POST, with the run as JSON, when the run ends."""


class RunConfig(Section):
    name: Annotated[str, Field(min_length=1, max_length=200)] | None = Field(None, title="Run name")
    """A name to find the run by. Without one, it is named after its model and data."""
    seed: Seed = Field(0, title="Seed")
    """Decides initial weights, the order of rows, dropout and, without `data.split_seed`, the validation split."""
    task: TaskName = Field(title="Task")
    """What is trained: `sft` replies, `pretrain` all text, `mlm` masked tokens, `classify` labels, `regress` scores,
    `tag` the tags of words, `seq2seq` targets; `dpo`, `orpo` and `reward` the better of two replies, and `kto` replies
    marked as wanted or not; `grpo` the model's own answers, by their rewards; `distill` a teacher's distribution."""
    model: ModelConfig
    data: DataConfig
    lora: LoraConfig | None = None
    preference: PreferenceConfig = PreferenceConfig()
    grpo: GrpoConfig = GrpoConfig()
    distill: DistillConfig = DistillConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    compute: ComputeConfig = ComputeConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    report: ReportConfig = ReportConfig()

    @property
    def variant(self) -> str:
        """What the rows are read for."""
        return ON_POLICY_DISTILL if self.distill.on_policy and self.task == "distill" else self.task

    @property
    def task_spec(self) -> TaskSpec:
        return VARIANTS[self.variant]

    @property
    def sampling(self) -> SamplingSettings | None:
        if not self.task_spec.samples:
            return None
        if self.task_spec.section == "distill":
            return SamplingSettings(self.distill.max_new_tokens, self.distill.temperature)
        grpo = self.grpo
        return SamplingSettings(grpo.max_new_tokens, grpo.temperature, grpo.generations, grpo.top_p, grpo.top_k)

    @property
    def split_seed(self) -> int:
        return self.seed if self.data.split_seed is None else self.data.split_seed
