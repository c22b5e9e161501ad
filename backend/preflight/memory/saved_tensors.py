"""What the blocks keep of a micro-batch for the backward pass, and what the one at work needs beside that."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass

from trainwright.backend.preflight.hardware.kernels import liger_may_run
from trainwright.backend.preflight.memory.workload import Projection, Workload, value_bytes
from trainwright.backend.store.model_description import Linear
from trainwright.backend.store.records import Compute

_MIXES_POSITIONS = re.compile(r"(?i)att(n|ention)|mixer|mamba")
_GATES = ("gate_proj", "gate_up_proj", "wi_0")
_PASSING_STREAM_BYTES = 24
"""For each value of the residual stream: its gradient, and the fp32 tensors of a norm's or attention's."""


@dataclass(frozen=True)
class _PerToken:
    """In bytes."""

    kept: float
    """By all the blocks."""
    passing: float = 0
    """In one block's backward pass."""

    def __add__(self, other: "_PerToken") -> "_PerToken":
        return _PerToken(self.kept + other.kept, max(self.passing, other.passing))


def activation_bytes(work: Workload, compute: Compute, tokens: int) -> float:
    """At their peak. It never grows with the number of checkpointed blocks, which `auto` bisects on."""
    model, stream = work.model, work.model.hidden_size * work.stream_bytes(compute)
    attention, mlps = _attention(work, compute), _mlps(work, compute) + _experts(work, compute)
    # A token passes through the encoder or the decoder, not both. Fitted to T5, whose blocks keep more than most.
    share = (0.9 if work.config.task_spec.head == "seq2seq_lm" else 1) / model.layers
    passing = tokens * (attention.passing + _PASSING_STREAM_BYTES * model.hidden_size)
    if (tile := work.mlp_tokens(compute, tokens)) < tokens:
        block = tokens * (share * attention.kept + stream)
        passing += tile * (share * mlps.kept + mlps.passing)
    else:
        block = tokens * share * (attention.kept + mlps.kept)
        passing += tokens * mlps.passing
    # The blocks that are not checkpointed are freed before the first is recomputed.
    inputs = min(compute.blocks_recomputed(model.layers), model.layers - 1)
    on_device = min(2, inputs) if compute.activation_offloading else inputs
    return on_device * tokens * stream + (model.layers - inputs) * block + passing


def _attention(work: Workload, compute: Compute) -> _PerToken:
    """With the norm before it. Queries, keys, values and its result are kept."""
    model, layers = work.model, [each for each in work.language if _MIXES_POSITIONS.search(each.name)]
    values = sum(each.outputs + max(0, each.inputs - model.hidden_size) for each in layers) + model.inner_norm_values
    kept = value_bytes(compute) * values + _around(work, compute, layers)
    kernel_has_none = compute.device == "cpu" and model.attention_dropout
    if not (model.whole_scores or kernel_has_none or work.config.compute.attention in ("math", "eager")):
        return _PerToken(kept)
    longest = work.data.longest_row // (2 if work.config.task_spec.rows == "preference pair" else 1)
    scores = 4 * model.heads * longest
    return _PerToken(kept + scores * model.layers * (3 if model.attention_dropout else 1), 2 * scores)


def _mlps(work: Workload, compute: Compute) -> _PerToken:
    """Those that every token passes through, shared experts among them, with the norm before them."""
    model, adapter, width = work.model, work.recipe.adapter, value_bytes(compute)
    layers = [each for each in work.language if not _MIXES_POSITIONS.search(each.name)]
    gated = any(each.name.endswith(_GATES) for each in layers)
    wide = sum(each.inputs * each.outputs for each in layers) / model.hidden_size / (2 + gated)
    if gated and work.has_fused_linears(compute) and not model.hidden_dropout:
        copies = 2  # Gate and up. Their product is computed again.
    else:  # The activation's input and result, and up with the product. `gelu_new` is a chain of small operations.
        copies = 2 + 2 * gated + 3 * (model.activation == "gelu_new")
    passing = (3 + 2 * bool(adapter and adapter.dropout)) * wide / model.layers
    return _PerToken(width * copies * wide + _around(work, compute, layers), width * passing)


def _around(work: Workload, compute: Compute, layers: list[Linear]) -> float:
    """The bytes that half of each block keeps for its norm, its dropout, and its linear layers and their adapters."""
    model, adapter, width = work.model, work.recipe.adapter, value_bytes(compute)
    fused, stream = work.has_fused_linears(compute), model.hidden_size * model.layers
    # Our norms keep only their output, which the next layer keeps anyway, unless in fp16. Liger's keep their input.
    lean = fused and model.lean_norms and compute.precision != "fp16"
    norm_inputs = stream * (not lean or liger_may_run(work.config.compute, compute))
    values: float = stream * (1 + model.hidden_dropout)
    if adapter:
        adapted = [each for each in layers if each.name in work.adapted]
        taken, given = sum(each.inputs for each in adapted), sum(each.outputs for each in adapted)
        values += adapter.rank * len(adapted) + adapter.dora * given
        if not fused:  # peft casts each adapter's input, and keeps dropout's mask with its result.
            values += taken * ((width == 2) + 2 * bool(adapter.dropout)) + adapter.dora * given
    elif width == 2 and not fused:  # Each layer casts the fp32 residual stream for itself.
        values += sum(each.inputs for each in layers if each.inputs <= model.hidden_size) - stream
    return width * values + work.stream_bytes(compute) * norm_inputs


def _experts(work: Workload, compute: Compute) -> _PerToken:
    """transformers copies each token for each of its experts, and sorts the copies for a grouped matmul."""
    layers: dict[str, list[Projection]] = defaultdict(list)
    for each in work.projections:
        layers[each.layer].append(each)
    return sum((_routed(work, compute, projections) for projections in layers.values()), _PerToken(0))


def _routed(work: Workload, compute: Compute, projections: list[Projection]) -> _PerToken:
    """One layer's experts and their router."""
    last = min(projections, key=lambda each: math.prod(each.shape))
    narrow = work.model.hidden_size if work.model.hidden_size in last.shape else min(last.shape)
    wide = math.prod(last.shape) // narrow
    gated = sum(math.prod(each.shape) for each in projections) > 2 * narrow * wide
    # The activation's input, or gate, up and the activated gate. Then the output, both sorted and in the tokens' order.
    values = (3 if gated else 1) * wide + 2 * narrow
    if not work.recipe.adapter or any(each.adapted for each in projections):  # A weight's gradient needs its input.
        values += narrow + wide
    copies, width = work.experts_per_token(last), value_bytes(compute)
    router = 4 * last.experts + copies * 32  # Its probabilities, and each copy's weight and places.
    # The outputs are weighted in fp32.
    return _PerToken(copies * width * values + router, copies * max(8 * narrow, 4 * width * wide))
