"""Each process's peak memory and the run's disk, from the model's shapes. `benchmarks/memory.py` measures its error."""

from dataclasses import dataclass
from functools import cached_property

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.preflight.hardware.kernels import liger_may_run
from trainwright.backend.store.model_description import Linear, ModelDescription, lies_in
from trainwright.backend.store.records import Compute, DataSummary, Estimate, Recipe, logits_at_once

_RUNTIME_BYTES = {"cpu": 520 << 20, "cuda": 1400 << 20}
"""The libraries in main memory; or CUDA's context, with the buffers of NCCL and cuBLAS."""
_TOKENIZER_SWELLING = 12
_GAPS = {"cpu": 1.1, "cuda": 1.2}
"""An allocator cannot fill every gap between tensors that come and go."""
_QUANTIZED_BYTES = {"4bit": 0.52, "8bit": 1.0}
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2.1, "sgd": 0}


@dataclass(frozen=True)
class Workload:
    config: RunConfig
    model: ModelDescription
    data: DataSummary
    recipe: Recipe

    @cached_property
    def body(self) -> list[Linear]:
        return [linear for linear in self.model.linears if not linear.is_head]

    @cached_property
    def language(self) -> list[Linear]:
        """The layers of the body that every token passes through."""
        return [linear for linear in self.body if linear.part != "tower"]

    @cached_property
    def frozen_parameters(self) -> int:
        if self.recipe.adapter:
            return self.model.parameters
        return sum(self.model.towers[name] for name in self.recipe.frozen)

    @cached_property
    def body_parameters(self) -> int:
        return sum(linear.inputs * linear.outputs for linear in self.body)


def estimate_memory(work: Workload, compute: Compute, available_bytes: int | None) -> Estimate:
    config, model, trained = work.config, work.model, work.recipe.trainable_parameters
    # On a CPU, offloading moves nothing.
    on_device = not (config.compute.offload and compute.device == "cuda")
    state = trained * _OPTIMIZER_BYTES[config.train.optimizer]
    rows = -(-config.train.batch_size // compute.ranks)
    tokens = max(work.data.longest_row, min(compute.micro_batch_tokens, rows * work.data.longest_item))
    parts = {
        "weights": _weights(work, compute, on_device),
        "gradients": on_device * trained * 4 / compute.shards + _passing_gradients(work, compute),
        "optimiser": on_device * state / compute.shards,
        "activations": _GAPS[compute.device] * _activations(work, compute, tokens),
        "logits": _logits(work, compute, tokens),
        "runtime": _RUNTIME_BYTES[compute.device],
    }
    if work.data.most_images:
        parts["images"] = _images(work, compute, min(tokens, rows * work.data.most_image_tokens), parts["activations"])
    if rows * work.data.longest_item <= compute.micro_batch_tokens:
        # In a step of one pass, most gradients come only as the activations go.
        late = on_device * (trained - _with_lasting_gradients(work, compute)) * 4 / compute.shards
        parts["activations"] -= 0.5 * min(parts["activations"], late)
    if compute.device == "cpu":
        if config.train.optimizer == "adamw_8bit" and not work.recipe.adapter:
            parts["optimiser"] += 8 * model.embedding_rows * model.hidden_size  # It unpacks a state to update it.
        parts["runtime"] += _TOKENIZER_SWELLING * model.tokenizer_bytes
        # The files stay mapped while the weights are copied from them.
        loading = model.parameters * model.stored_bytes * (not config.model.from_scratch)
        parts["runtime"] += max(0, loading - sum(parts[name] for name in parts if name not in ("weights", "runtime")))
    whole = {name: round(count) for name, count in parts.items()}
    checkpoint, saves = round(trained * 4 + state), -(-work.recipe.steps // min(work.recipe.save_every_steps))
    return Estimate(
        peak_bytes=sum(whole.values()),
        available_bytes=available_bytes,
        parts=whole,
        parameters=model.parameters,
        checkpoint_bytes=checkpoint,
        # The best and the newest are both kept, whatever `keep` says.
        disk_bytes=checkpoint * min(saves, max(2, config.checkpoint.keep) + 1),
    )


def _width(compute: Compute) -> int:
    return 4 if compute.precision == "fp32" else 2


def _has_kernels(work: Workload) -> bool:
    return work.config.compute.kernels != "none"


def _adds_in_place(work: Workload, compute: Compute) -> bool:
    """Whether kernels add gradients straight to their totals."""
    return compute.unwrapped and _has_kernels(work)


def _has_fused_linears(work: Workload, compute: Compute) -> bool:
    in_the_way = compute.compile or compute.strategy == "zero3" or any(each.transposed for each in work.body)
    return _has_kernels(work) and not in_the_way


def _weights(work: Workload, compute: Compute, on_device: bool) -> float:
    model, width, trained = work.model, _width(compute), work.recipe.trainable_parameters
    held: float = trained * 4 + work.frozen_parameters * width
    if quantized := _QUANTIZED_BYTES.get(work.config.model.quantize):
        held -= sum(each.inputs * each.outputs for each in work.language) * (width - quantized)
    if compute.shards == 1 or compute.strategy == "zero2":
        if width == 4:
            return held
        # A product that is not fused keeps a 16-bit copy of its fp32 master for the backward pass.
        fused = not work.recipe.adapter and _has_fused_linears(work, compute)
        head = min(trained, model.embedding_parameters) * (not work.recipe.adapter or work.recipe.adapter.embeddings)
        blocks = trained - head - fused * sum(each.inputs * each.outputs for each in work.language)
        return held + 2 * (
            head + blocks * max(1, model.layers - compute.blocks_recomputed(model.layers)) / model.layers
        )
    # Gathered for a while: the embeddings and two blocks, each beside the buffer that it arrived in.
    two_blocks = 2 * (quantized or width) * work.body_parameters / model.layers
    gathered = 2 * (width * (model.parameters - work.body_parameters) + two_blocks)
    if quantized:  # Only the packed values are sharded. Each rank holds all of their scales.
        gathered += work.body_parameters * (quantized - 0.5) * (1 - 1 / compute.shards)
    if compute.strategy == "zero3" and (recomputed := compute.blocks_recomputed(model.layers)) < model.layers:
        # Autograd keeps each gathered weight for the backward pass.
        gathered = width * (model.parameters - work.body_parameters * recomputed / model.layers)
    return on_device * held / compute.shards + gathered


def _with_lasting_gradients(work: Workload, compute: Compute) -> int:
    """The parameters whose gradients keep their memory from step to step."""
    adapter = work.recipe.adapter
    if not _adds_in_place(work, compute) or (adapter and not adapter.embeddings):
        return 0
    if adapter or not _has_fused_linears(work, compute):
        return work.model.embedding_parameters
    return work.recipe.trainable_parameters


def _passing_gradients(work: Workload, compute: Compute) -> float:
    """Those of the embeddings and the head are made whole in each pass, unless they go straight to the total."""
    model, adapter = work.model, work.recipe.adapter
    # DDP keeps its buckets beside the gradients that the micro-batches add up.
    buckets = 4 * work.recipe.trainable_parameters * (compute.strategy == "ddp" and compute.ranks > 1)
    if adapter and not adapter.embeddings:
        return buckets
    if compute.shards > 1:  # Those outside the blocks, and one block's, are copied to be reduced.
        unit = model.parameters - work.body_parameters + work.body_parameters // model.layers
        return 4 * (unit + model.embedding_rows * model.hidden_size)
    task, in_place = work.config.task_spec, _adds_in_place(work, compute)
    chunked_in_place = in_place and task.head == "causal_lm"
    looked_up_in_place = in_place and model.plain_embedding and not compute.compile
    copies = (not looked_up_in_place) + (not task.has_new_head and not chunked_in_place)
    return buckets + 4 * model.embedding_rows * model.hidden_size * copies


def _activations(work: Workload, compute: Compute, tokens: int) -> float:
    """What the backward pass needs of a micro-batch."""
    model, adapter, width = work.model, work.recipe.adapter, _width(compute)
    taken, given = sum(each.inputs for each in work.language), sum(each.outputs for each in work.language)
    wide = sum(each.inputs for each in work.language if each.inputs > model.hidden_size)
    residual = model.hidden_size * model.layers
    gated = any(each.name.endswith(("gate_proj", "gate_up_proj", "wi_0")) for each in work.language)
    plain_layers = work.config.model.quantize == "none" and not (adapter and (adapter.dropout or adapter.dora))
    fused = gated and plain_layers and _has_fused_linears(work, compute) and not model.hidden_dropout

    # Each linear layer's output, and about four values of the residual stream's width in each block. Our norms keep
    # nothing of their own, unless in fp16; Liger's keep their inputs.
    lean_norms = fused and model.lean_norms and compute.precision != "fp16"
    keeps_inputs = not lean_norms or liger_may_run(work.config.compute, compute)
    values = given + (4 if keeps_inputs else 2) * residual
    if not fused:  # The activation's result and the gate's product; `gelu_new` is a chain of small operations.
        values += wide * (1 + gated + 3 * (model.activation == "gelu_new"))
    if width == 2 and adapter and not fused:  # peft casts the input of each adapter.
        values += taken
    elif width == 2 and not adapter and not lean_norms:  # Each layer casts the fp32 residual stream for itself.
        values += taken - wide
    if model.hidden_dropout:
        values += 2 * residual
    if adapter:
        values += taken * 2 * bool(adapter.dropout) + given * 2 * adapter.dora
    per_token = width * values + (4 - width) * 2 * residual * (not adapter and keeps_inputs)
    kernel_has_none = compute.device == "cpu" and model.attention_dropout
    if model.whole_scores or kernel_has_none or work.config.compute.attention in ("math", "eager"):
        longest = work.data.longest_row / (2 if work.config.task_spec.rows == "preference pair" else 1)
        per_token += 4 * model.heads * model.layers * round(longest) * (3 if model.attention_dropout else 1)
    if work.config.task_spec.head == "seq2seq_lm":  # A token passes through the encoder or the decoder, not both.
        per_token = per_token * 2 // 3
    block, in_tile = tokens * per_token / model.layers, 0.0
    if compute.tiled_mlp and (tile := compute.tile_tokens(model.hidden_size, tokens)) < tokens:
        mlp = width * wide * (1 + gated) * (1 if fused else 2) / model.layers
        block, in_tile = block - tokens * mlp, 3 * tile * mlp
    recomputed = compute.blocks_recomputed(model.layers)
    inputs = 4 * tokens * model.hidden_size * (min(2, recomputed) if compute.activation_offloading else recomputed)
    return inputs + block * max(3 * bool(recomputed), model.layers - recomputed + 1) + in_tile


def _images(work: Workload, compute: Compute, tokens: int, activations: float) -> float:
    """What the pixels and the vision tower add to the peak, for a micro-batch with so many image tokens."""
    assert work.model.images
    tower, width = work.model.images.tower, _width(compute)
    layers = [each for each in work.body if lies_in(each.name, work.model.vision_towers)]
    # On a CPU, those of the next two micro-batches lie in the same memory.
    pixels = 4 * tokens * tower.pixel_values_per_token * (4 if compute.device == "cpu" else 2)
    wide = sum(each.inputs for each in layers if each.inputs > tower.width)
    per_layer = width * ((sum(each.outputs for each in layers) + wide) / tower.layers + 4 * tower.width)
    if work.config.compute.attention in ("math", "eager"):
        per_layer += 4 * tower.heads * tower.most_patches
    states, patches = width * tower.width * tower.layers, _GAPS[compute.device] * tokens * tower.patches_per_token
    if not work.config.model.train_vision:  # It keeps nothing, and is done before the language model begins.
        return pixels + max(0, patches * (per_layer + tower.keeps_states * states) - activations)
    if width == 2:  # Each layer keeps a cast of its input.
        per_layer += width * (sum(each.inputs for each in layers) - wide) / tower.layers
    if compute.activation_checkpointing:
        return pixels + patches * (3 * per_layer + states * 4 / width)
    return pixels + patches * per_layer * (tower.layers + 1)


def _logits(work: Workload, compute: Compute, tokens: int) -> float:
    task, vocabulary = work.config.task_spec, work.model.embedding_rows
    if task.has_new_head:  # Of every token or every row: in fp32, normalised, and with their gradients.
        positions = tokens if task.head == "tagger" else min(tokens, work.config.train.batch_size)
        return 16 * positions * len(work.data.labels)
    if task.head == "masked_lm":  # Of every position, and their gradient.
        return 2 * _width(compute) * tokens * vocabulary
    adapter = work.recipe.adapter
    if adapter and any(each.is_head for name in adapter.targets for each in work.model.linears_named(name)):
        return 16 * tokens * vocabulary  # With an adapter on the head, the logits are whole.
    targets = min(1, 2 * work.data.target_tokens / work.data.train_tokens) * tokens
    if task.head == "seq2seq_lm":
        return 16 * targets * vocabulary
    if not _has_kernels(work):  # Of every position; then the targets' are copied, widened to fp32 and normalised.
        return (_width(compute) * tokens + (12 - _width(compute)) * targets) * vocabulary
    chunk = min(tokens * vocabulary, logits_at_once(compute.device, _width(compute)))
    return chunk * (_width(compute) if compute.device == "cpu" else 8)
