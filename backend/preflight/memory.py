"""A rough estimate of each process's peak memory, from the model's shapes."""

from dataclasses import dataclass

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.store.model_description import ModelDescription
from trainwright.backend.store.records import LOGITS_AT_ONCE, Compute, DataSummary, Estimate, Recipe

_RUNTIME_BYTES = {"cpu": 600 << 20, "cuda": 1200 << 20}


@dataclass(frozen=True)
class Workload:
    config: RunConfig
    model: ModelDescription
    data: DataSummary
    recipe: Recipe


def estimate_memory(work: Workload, compute: Compute, available_bytes: int | None) -> Estimate:
    model, trained = work.model, work.recipe.trainable_parameters
    width = 4 if compute.precision == "fp32" else 2
    frozen = model.parameters if work.recipe.adapter else 0
    moments = 2 if work.config.train.optimizer == "adamw" else 0
    shards = compute.shards
    weight_shards = 1 if compute.strategy == "zero2" else shards
    offloaded = work.config.compute.offload and compute.device == "cuda"
    inner = [linear for linear in model.linears if not linear.is_head]

    # Held whole for a while: autocast's copies of the masters, or a sharded model's embeddings and two blocks.
    working = trained * 2 * (width == 2)
    if weight_shards > 1:
        in_blocks = sum(linear.inputs * linear.outputs for linear in inner)
        working = 2 * width * (model.parameters - in_blocks + 2 * in_blocks // model.layers)

    if compute.strategy == "zero3" and not compute.activation_checkpointing:
        working = width * model.parameters  # Autograd keeps each gathered weight for the backward pass.

    rows = -(-work.config.train.batch_size // compute.ranks)
    tokens = max(work.data.longest_row, min(compute.micro_batch_tokens, rows * work.data.longest_row))
    # The backward pass keeps about what each linear layer takes in and gives out, and each norm's input in fp32.
    per_token = width * sum(linear.inputs + linear.outputs for linear in inner) + 8 * model.hidden_size * model.layers
    if compute.activation_checkpointing:
        per_token = 2 * per_token // model.layers + 4 * model.hidden_size * model.layers

    logits = tokens * model.embedding_rows
    parts = {
        "weights": working
        + (0 if offloaded and weight_shards > 1 else (frozen * width + trained * 4) // weight_shards),
        "gradients": 0 if offloaded else trained * 4 // shards,
        "optimiser": 0 if offloaded else trained * 4 * moments // shards,
        "activations": tokens * per_token,
        "logits": 12
        * {"classify": 0, "mlm": logits}.get(work.config.task, min(logits, LOGITS_AT_ONCE[compute.device])),
        "runtime": _RUNTIME_BYTES[compute.device],
    }
    return Estimate(
        peak_bytes=sum(parts.values()),
        available_bytes=available_bytes,
        parts=parts,
        parameters=model.parameters,
        checkpoint_bytes=trained * 4 * (1 + moments),
        disk_bytes=trained * 4 * (1 + moments) * 3,
    )
