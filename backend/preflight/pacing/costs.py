"""The likely seconds of a step, an evaluation and a save, from sizes and stated rates. Nothing is timed."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainwright.backend.config.tasks import is_text_score
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.preflight.memory import Workload
from trainwright.backend.store.records import SAMPLE_TOKENS, SAMPLED_ROWS, Compute, Costs
from trainwright.backend.telemetry.readings import GpuReading

_DISK_BYTES_PER_SECOND = 1e9
"""For all ranks together."""
_GPU_MFU = 0.4
_GPU_TFLOPS = {(7, 0): 125, (7, 5): 65, (8, 0): 312, (9, 0): 989, (10, 0): 2250, (10, 3): 2250}
"""Dense 16-bit, of the data-centre card of each compute capability."""
_OTHER_GPU_TFLOPS = 200
_FP32_SLOWDOWN = 12
_CORE_FLOPS = 1e11
_LAUNCHES_PER_STEP = 10
"""In forward passes: a step also launches the backward pass, the adapters and the optimizer."""


@dataclass(frozen=True)
class _Rates:
    """Of one rank. All but the last are for a second."""

    flops: float
    read_bytes: float
    """From the device's own memory."""
    exchanged_bytes: float
    """With the other ranks."""
    copied_bytes: float
    """Off the device, for a save."""
    layer_seconds: float
    """The host's part in one layer's forward pass, however few the tokens."""


def _rates(compute: Compute, gpus: Sequence[GpuReading]) -> _Rates:
    if compute.device == "cpu":
        return _Rates(_CORE_FLOPS * compute.threads, 1e10, 1e9, 1e9, 5e-4)
    peak = 1e12 * min(_GPU_TFLOPS.get(gpu.capability or (0, 0), _OTHER_GPU_TFLOPS) for gpu in gpus)
    flops = _GPU_MFU * peak / (_FP32_SLOWDOWN if compute.precision == "fp32" else 1)
    return _Rates(flops, 2e12, 2e11 if compute.nodes == 1 else 5e10, 5e9, 1e-3)


def _weights_of_a_token(work: Workload) -> float:
    """Those that it is multiplied by."""
    head = 0 if work.config.task_spec.has_new_head else work.model.embedding_rows * work.model.hidden_size
    return work.active_parameters / (2 if work.config.task_spec.head == "seq2seq_lm" else 1) + head


def _scored_tokens(work: Workload, held_out: TokenRows) -> int:
    """The length of the answers that a text metric scores, or 0 without one."""
    if not any(map(is_text_score, [work.recipe.metric, *work.config.task_spec.score_names])):
        return 0
    asked, longest = work.config.eval.max_new_tokens, int(held_out.targets.max())
    return longest if asked == "auto" else min(longest, asked)


def likely_costs(
    work: Workload, compute: Compute, gpus: Sequence[GpuReading], held_out: TokenRows | None, checkpoint_bytes: int
) -> Costs:
    rates, weights, recipe = _rates(compute, gpus), _weights_of_a_token(work), work.recipe
    token = 2 * weights / rates.flops / compute.ranks
    launches, width = work.model.layers * rates.layer_seconds, 4 if compute.precision == "fp32" else 2
    is_gathered = compute.shards > 1 and compute.strategy != "zero2"
    gathering = is_gathered * width * work.model.parameters / rates.exchanged_bytes
    reducing = (compute.ranks > 1) * 4 * recipe.trainable_parameters / rates.exchanged_bytes

    # The backward pass is two forward passes' worth, or one where the weights are frozen.
    passes = (2 if recipe.adapter else 3) + bool(work.config.grpo.beta)
    beside = recipe.frozen_model.parameters / work.model.parameters if recipe.frozen_model else 0
    matmuls = (passes + beside) * token * work.data.train_tokens / recipe.steps_per_epoch
    one_pass = launches + width * weights / rates.read_bytes + gathering

    def answering(data: TokenRows, rows: int, new_tokens: int) -> float:
        prompts = min(rows, len(data)) * float(data.lengths.mean())
        return token * prompts + new_tokens * one_pass if rows and new_tokens else 0.0

    asked, evaluation, samples = work.config.eval, 0.0, 0.0
    sampling = 0.0
    if settings := work.config.sampling:  # As if samples were half as long as they may be.
        matmuls, new_tokens = matmuls / 2, settings.max_new_tokens / 2
        rows = min(work.config.train.batch_size, work.data.train_rows) * settings.generations
        sampling = new_tokens * (one_pass * -(-rows // (compute.ranks * SAMPLED_ROWS[compute.device])) + rows * token)
    if held_out and settings:
        rows = min(asked.max_generated_rows, len(held_out))
        evaluation = (1 + beside) * token * rows * (float(held_out.lengths.mean()) + new_tokens) + new_tokens * one_pass
    elif held_out:
        evaluation = (1 + beside) * token * int(held_out.lengths.sum()) + one_pass
        evaluation += answering(held_out, asked.max_generated_rows, _scored_tokens(work, held_out))
    if held_out:
        samples = answering(held_out, asked.samples * work.config.task_spec.generates, SAMPLE_TOKENS)
    return Costs(
        step=max(matmuls, _LAUNCHES_PER_STEP * launches) + 2 * gathering + reducing + sampling,
        evaluation=evaluation,
        samples=samples,
        save=checkpoint_bytes / compute.ranks / rates.copied_bytes,
        writing=checkpoint_bytes / _DISK_BYTES_PER_SECOND,
    )
