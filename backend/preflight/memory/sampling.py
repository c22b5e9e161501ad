"""The memory that learning from samples, or from a second model, adds to a run."""

from trainwright.backend.preflight.memory.workload import Workload, value_bytes
from trainwright.backend.store.records import (
    PROMPT_TOKENS,
    SAMPLED_ROWS,
    WIDE_LOGITS_AT_ONCE,
    Compute,
    cache_budget,
    logits_at_once,
)

_PASS_WIDTHS = 16
"""A pass without gradients holds about so many values of the model's width for each token, in its widest layer."""
_FP32_COPIES = 6
"""Of the logits at hand, while tokens are drawn or a divergence is taken."""


def second_model_parts(work: Workload, compute: Compute, tokens: int, quantized_share: float) -> dict[str, float]:
    """Each process holds these whole. `quantized_share` is what the trained model's frozen weights shrink to."""
    width, parts = value_bytes(compute), {}
    if frozen := work.recipe.frozen_model:
        name = "teacher" if work.config.distill.teacher else "reward model"
        parts[name] = float(width * (frozen.parameters + _PASS_WIDTHS * tokens * frozen.hidden_size))
    if work.config.grpo.beta and not work.recipe.has_base_within:
        parts["reference model"] = width * work.model.parameters * quantized_share
    return parts


def divergence_bytes(work: Workload, compute: Compute, targets: float) -> float:
    """A chunk of each model's logits, and a part of those in fp32."""
    logits, width = targets * work.model.embedding_rows, value_bytes(compute)
    chunk = min(logits, logits_at_once(compute.device, width))
    return 2 * width * chunk + 4 * _FP32_COPIES * min(logits, WIDE_LOGITS_AT_ONCE[compute.device])


def sampling_bytes(work: Workload, compute: Compute, available_bytes: int | None) -> float:
    """The peak while samples are drawn: the key-value cache, with a pass over the prompts or the logits."""
    if not (sampling := work.config.sampling):
        return 0
    model, width, length = work.model, value_bytes(compute), work.data.longest_row
    cached = sum(each.outputs for each in work.language if each.name.endswith(("k_proj", "v_proj")))
    per_row = width * length * (cached or 2 * model.hidden_size * model.layers)
    # Validation answers one row where a step has a group.
    answered = min(work.data.eval_rows, work.config.eval.max_generated_rows)
    wanted = max(work.config.train.batch_size * sampling.generations, answered)
    rows = min(SAMPLED_ROWS[compute.device], -(-wanted // compute.ranks))
    if available_bytes:
        total = available_bytes * (compute.processes if compute.device == "cpu" else 1)
        rows = max(1, min(rows, int(cache_budget(compute.device, total, compute.processes) // per_row)))
    prompts = min(rows, max(work.config.train.batch_size, answered)) * (length - sampling.max_new_tokens)
    prefill = width * _PASS_WIDTHS * model.hidden_size * min(prompts, PROMPT_TOKENS[compute.device])
    return rows * per_row + max(prefill, 4 * _FP32_COPIES * rows * model.embedding_rows)
