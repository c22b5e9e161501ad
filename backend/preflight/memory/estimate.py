"""Each process's peak memory, part by part, and the run's disk."""

from trainwright.backend.preflight.memory.sampling import divergence_bytes, sampling_bytes, second_model_parts
from trainwright.backend.preflight.memory.saved_tensors import activation_bytes
from trainwright.backend.preflight.memory.workload import Workload, value_bytes
from trainwright.backend.store.model_description import lies_in
from trainwright.backend.store.records import Compute, Estimate, logits_at_once

_RUNTIME_BYTES = {"cpu": 535 << 20, "cuda": 1400 << 20}
"""The libraries in main memory; or CUDA's context, with the buffers of NCCL and cuBLAS."""
_COMPILED_MATMULS_BYTES = 60 << 20
"""In 16 bits on a CPU, oneDNN keeps 96 of about 0.6 MiB."""
_RECORD_BYTES = 60 << 10
"""What the profiler keeps of one call of a linear layer, with the operators around it."""
_TOKENIZER_SWELLING = 12
_SAVED_FILES_BYTES = 2 << 30
"""About what the ranks of a node hold together of the weights that they are saving."""
_GAPS = {"cpu": 1.1, "cuda": 1.2}
"""An allocator cannot fill every gap between tensors that come and go.

With checkpointing a CPU hands back those over 1 MiB, but the measured peaks still need this allowance.
"""
_QUANTIZED_BYTES = {"4bit": 0.52, "8bit": 1.0}
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2.1, "sgd": 0}


def estimate_memory(work: Workload, compute: Compute, available_bytes: int | None) -> Estimate:
    config, model, trained = work.config, work.model, work.recipe.trainable_parameters
    # On a CPU, offloading moves nothing.
    on_device = not (config.compute.offload and compute.device == "cuda")
    state = trained * _OPTIMIZER_BYTES[config.train.optimizer]
    rows = -(-config.train.batch_size // compute.ranks)
    tokens = work.tokens_at_once(compute)
    passing = _passing_gradients(work, compute) + _stack_gradient(work, compute)
    parts = {
        "weights": _weights(work, compute, on_device) + _merged_experts(work, compute),
        "gradients": on_device * trained * 4 / compute.shards + passing,
        "optimiser": on_device * state / compute.shards,
        "activations": _GAPS[compute.device] * activation_bytes(work, compute, tokens),
        "logits": _logits(work, compute, tokens),
        "runtime": _RUNTIME_BYTES[compute.device],
    }
    if work.data.most_images:
        parts["images"] = _images(work, compute, min(tokens, rows * work.data.most_image_tokens), parts["activations"])
    if rows * work.data.longest_item <= compute.micro_batch_tokens:
        # In a step of one pass, most gradients come only as the activations go.
        late = on_device * (trained - _with_lasting_gradients(work, compute)) * 4 / compute.shards
        parts["activations"] -= 0.5 * min(parts["activations"], late)
    if config.sampling:  # Sampling is over before a step's first activation is kept.
        passes = parts["activations"] + parts["logits"]
        parts["sampling"] = max(0, _GAPS[compute.device] * sampling_bytes(work, compute, available_bytes) - passes)
    shrunk = 1 - _spared_by_quantizing(work, compute) / (value_bytes(compute) * model.parameters)
    parts |= second_model_parts(work, compute, tokens, shrunk)
    if compute.device == "cpu":
        if config.train.optimizer == "adamw_8bit" and not work.recipe.adapter:
            parts["optimiser"] += 8 * model.embedding_rows * model.hidden_size  # It unpacks a state to update it.
        parts["runtime"] += _main_memory_overhead(work, compute, tokens)
        if compute.shards > 1:  # A save gathers a file's tensors, beside what the allocator keeps.
            parts["runtime"] += min(trained * 4, _SAVED_FILES_BYTES // compute.processes)
        later = sum(count for name, count in parts.items() if name not in ("weights", "runtime"))
        parts["runtime"] += max(0, _mapped_while_loading(work) - later)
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


def _main_memory_overhead(work: Workload, compute: Compute, tokens: int) -> float:
    """The tokenizer, compiled matmuls, and the records of the pass that fills the asked / ran table."""
    tiles = -(-tokens // work.mlp_tokens(compute, tokens))
    task = work.config.task_spec
    if task.head == "causal_lm" and task.rows in ("chat", "text", "prompt") and not work.data.most_images:
        tiles = min(tiles, 2)  # That pass cuts such rows short.
    calls = len(work.language) * (1 + tiles)  # About half of the layers are the MLPs', and each tile runs twice.
    compiled = _COMPILED_MATMULS_BYTES * (compute.precision != "fp32")
    return _TOKENIZER_SWELLING * work.model.tokenizer_bytes + compiled + _RECORD_BYTES * calls


def _mapped_while_loading(work: Workload) -> int:
    """The files stay mapped while the weights are copied from them."""
    return 0 if work.config.model.from_scratch else work.model.parameters * work.model.stored_bytes


def _adds_in_place(work: Workload, compute: Compute) -> bool:
    """Whether kernels add gradients straight to their totals."""
    return compute.unwrapped and work.has_kernels


def _weights(work: Workload, compute: Compute, on_device: bool) -> float:
    model, width, trained = work.model, value_bytes(compute), work.recipe.trainable_parameters
    held: float = trained * 4 + work.frozen_parameters * width
    quantized = _QUANTIZED_BYTES.get(work.config.model.quantize)
    spared = _spared_by_quantizing(work, compute)
    held -= spared
    if compute.shards == 1 or compute.strategy == "zero2":
        if width == 4:
            return held
        # A product that is not fused keeps a 16-bit copy of its fp32 master for the backward pass.
        fused = not work.recipe.adapter and work.has_fused_linears(compute)
        head = min(trained, model.embedding_parameters) * (not work.recipe.adapter or work.recipe.adapter.embeddings)
        blocks = trained - head - fused * work.linear_parameters
        return held + 2 * (head + blocks * _share_kept(work, compute))
    # Gathered for a while: the embeddings and two blocks, each beside the buffer that it arrived in.
    two_blocks = 2 * (width * work.body_parameters - spared) / model.layers
    gathered = 2 * (width * (model.parameters - work.body_parameters) + two_blocks)
    if quantized:  # Only the packed values are sharded. Each rank holds all of their scales.
        gathered += work.linear_parameters * (quantized - 0.5) * (1 - 1 / compute.shards)
    if compute.strategy == "zero3" and (recomputed := compute.blocks_recomputed(model.layers)) < model.layers:
        # Autograd keeps each gathered weight for the backward pass.
        gathered = width * (model.parameters - work.body_parameters * recomputed / model.layers)
    return on_device * held / compute.shards + gathered


def _spared_by_quantizing(work: Workload, compute: Compute) -> float:
    quantized = _QUANTIZED_BYTES.get(work.config.model.quantize)
    return work.linear_parameters * (value_bytes(compute) - quantized) if quantized else 0


def _share_kept(work: Workload, compute: Compute) -> float:
    """Of the blocks, those that hold their tensors for the backward pass at one time."""
    return max(1, work.model.layers - compute.blocks_recomputed(work.model.layers)) / work.model.layers


def _merged_experts(work: Workload, compute: Compute) -> float:
    """peft adds an adapter into a copy of its whole stack, which the backward pass needs."""
    adapted = sum(each.parameters for each in work.projections if each.stacked and each.adapted)
    return value_bytes(compute) * adapted * _share_kept(work, compute)


def _stack_gradient(work: Workload, compute: Compute) -> int:
    """A stack of experts gets its gradient whole, even for an adapter. It is then copied to its weight's type."""
    adapter, width = work.recipe.adapter, value_bytes(compute)
    stacks = (each.parameters for each in work.projections if each.stacked and (each.adapted or not adapter))
    return max(stacks, default=0) * (width + (width if adapter else 4))


def _with_lasting_gradients(work: Workload, compute: Compute) -> int:
    """The parameters whose gradients keep their memory from step to step."""
    adapter = work.recipe.adapter
    if not _adds_in_place(work, compute) or (adapter and not adapter.embeddings):
        return 0
    if adapter or not work.has_fused_linears(compute):
        return work.model.embedding_parameters
    return work.recipe.trainable_parameters - sum(each.parameters for each in work.projections if each.stacked)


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
    chunked_in_place = in_place and task.head == "causal_lm" and not work.has_balancing_loss
    looked_up_in_place = in_place and model.plain_embedding and not compute.compile
    copies = (not looked_up_in_place) + (not task.has_new_head and not chunked_in_place)
    return buckets + 4 * model.embedding_rows * model.hidden_size * copies


def _images(work: Workload, compute: Compute, tokens: int, activations: float) -> float:
    """What the pixels and the vision tower add to the peak, for a micro-batch with so many image tokens."""
    assert work.model.images
    tower, width = work.model.images.tower, value_bytes(compute)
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
        return 2 * value_bytes(compute) * tokens * vocabulary
    if any(each.is_head and each.name in work.adapted for each in work.model.linears):
        return 16 * tokens * vocabulary  # With an adapter on the head, the logits are whole.
    targets = min(1, 2 * work.data.target_tokens / work.data.train_tokens) * tokens
    if task.head == "seq2seq_lm":
        return 16 * targets * vocabulary
    if work.config.distill.teacher:
        is_chunked = work.has_kernels and not work.has_balancing_loss
        whole = (2 * value_bytes(compute) * tokens + 28 * targets) * vocabulary
        return divergence_bytes(work, compute, targets) if is_chunked else whole
    if not work.has_kernels or work.has_balancing_loss:
        # Of every position; then the targets' are copied, widened to fp32 and normalised.
        return (value_bytes(compute) * tokens + (12 - value_bytes(compute)) * targets) * vocabulary
    chunk = min(tokens * vocabulary, logits_at_once(compute.device, value_bytes(compute)))
    return chunk * (value_bytes(compute) if compute.device == "cpu" else 8)
