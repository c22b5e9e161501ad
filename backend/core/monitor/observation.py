"""Watching the first step, so that the asked / ran table holds what happened and not what was configured."""

import os
import socket
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.core.batching.packed_attention import TILED_MARK
from trainwright.backend.core.modeling.classes import parameters_in
from trainwright.backend.core.modeling.quantization import observe_quantization
from trainwright.backend.core.strategies.base import Strategy, held_size, local_part, whole_size
from trainwright.backend.core.strategies.zero import zero_stage
from trainwright.backend.errors import FixableError, TrainwrightError
from trainwright.backend.store.events import Observation, Value
from trainwright.backend.units import counted, word

BLOCK_MARK = "trainwright::block"
TOWER_BLOCK_MARK = "trainwright::tower_block"
TILE_MARK = "trainwright::tile"
OFFLOAD_MARK = "trainwright::offload"
BACKWARD_MARK = "trainwright::backward"

_PRECISIONS = {"float": "fp32", "c10::BFloat16": "bf16", "c10::Half": "fp16"}
_KERNELS = {
    "flash_attention": "flash",
    "efficient_attention": "efficient",
    "cudnn_attention": "cudnn",
    "attention_math": "math",
    TILED_MARK: "tiled",
}
_LIBRARIES = ("transformers", "accelerate", "peft", "deepspeed", "bitsandbytes")
_SAMPLED_VALUES = 4096
_before_backward: list[Callable[[], None]] = []


@contextmanager
def operators_run() -> Iterator[list[Any]]:
    """Yields a list that, once the block ends, holds the profiler's record of each operator.

    Only those before the first backward pass come with their inputs' types, which cost three times all the rest.
    """
    events: list[Any] = []

    @contextmanager
    def recorded(with_types: bool) -> Iterator[None]:
        with torch.autograd.profiler.profile(record_shapes=with_types) as profile:
            yield
        # The raw events, since building the profiler's tree of them takes seconds.
        events.extend(profile.kineto_results.events())

    def leave_out_types() -> None:
        recording.close()
        recording.enter_context(recorded(with_types=False))

    with ExitStack() as recording:
        recording.enter_context(recorded(with_types=True))
        _before_backward.append(leave_out_types)
        try:
            yield events
        finally:
            _before_backward.clear()


def marked_backward() -> AbstractContextManager[object]:
    """Surrounds each backward pass."""
    if _before_backward:
        _before_backward.pop()()
    return torch.profiler.record_function(BACKWARD_MARK)


def observe_first_pass(
    events: list[Any], strategy: Strategy, planned: dict[str, Observation]
) -> dict[str, Observation]:
    """`events` covers one forward and backward pass. `planned` is what was found and proved before it."""
    asked, chosen = strategy.spec.config.compute, strategy.spec.compute
    backward_began = min(event.start_ns() for event in events if event.name() == BACKWARD_MARK)
    forward = [event for event in events if event.start_ns() < backward_began]
    backward = [event for event in events if event.start_ns() >= backward_began]
    marks = Counter(event.name() for event in backward)
    recomputed = marks[BLOCK_MARK] + marks[TOWER_BLOCK_MARK]
    parameters = list(strategy.model.parameters())
    total = sum(whole_size(parameter) for parameter in parameters)
    frozen = sum(map(whole_size, parameters_in(strategy.model, getattr(strategy.model, "frozen_parts", []))))
    trained = sum(whole_size(parameter) for parameter in parameters if parameter.requires_grad)
    held = sum(map(held_size, parameters)) / total
    shares = strategy.group.sum(*(held * (rank == strategy.group.rank) for rank in range(strategy.group.size)))

    places: list[Any] = [None] * strategy.group.size
    dist.all_gather_object(places, (int(os.environ["GROUP_RANK"]), socket.gethostname()))
    nodes = sorted(set(places))

    def entry(key: str, ran: Value, note: str) -> Observation:
        reason = chosen.reasons.get(key)
        return Observation(asked=getattr(asked, key), ran=ran, note=f"{note}; {reason}" if reason else note)

    compiled = sum(event.name().startswith("Torch-Compiled Region") for event in forward)
    stepped = strategy.optimised()
    optimised = sum(local_part(parameter).numel() for parameter in stepped) / trained
    home = local_part(stepped[0]).device.type
    quantize, (quantized, evidence) = strategy.spec.config.model.quantize, observe_quantization(parameters)
    lean: dict[str, Observation] = {}
    if blocks := planned.get("checkpointed_blocks"):
        lean["checkpointed_blocks"] = entry("checkpointed_blocks", marks[BLOCK_MARK], blocks.note)
    if chosen.activation_offloading or asked.activation_offloading is True:
        sent = sum(event.name() == OFFLOAD_MARK for event in forward)
        note = (
            f"{counted(sent, 'block input')} went to pinned main memory, and {marks[OFFLOAD_MARK]:,} had to come back"
        )
        note = note if chosen.device == "cuda" else "on a CPU they are in main memory already"
        lean["activation_offloading"] = entry("activation_offloading", sent > 0, note)
    if (tiles := planned.get("tiled_mlp")) and tiles.ran:
        note = f"{tiles.note}; {counted(marks[TILE_MARK], 'tile')} ran again in the backward pass"
        lean["tiled_mlp"] = entry("tiled_mlp", marks[TILE_MARK] > 0, note)
    entries = {
        "precision": entry("precision", *_precision(forward)),
        "attention": entry("attention", *_attention(forward, backward)),
        "strategy": entry(
            "strategy",
            _sharding(parameters),
            f"parameters held by each rank: {', '.join(f'{share:.0%}' for share in shares)}; optimizer state "
            f"on rank 0: {optimised:.0%}",
        ),
        "processes": entry(
            "processes", len(shares) // len(nodes), f"on {strategy.group.device.type}, over {dist.get_backend()}"
        ),
        "nodes": entry("nodes", len(nodes), ", ".join(name for _, name in nodes)),
        "compile": entry("compile", compiled > 0, f"{compiled} compiled regions ran"),
        **(
            {
                "offload": entry(
                    "offload", home == "cpu" and strategy.offloads(), f"the optimizer's weights are on {home}"
                )
            }
            if asked.offload
            else {}
        ),
        "activation_checkpointing": entry(
            "activation_checkpointing", recomputed > 0, f"{recomputed} blocks ran again in the backward pass"
        ),
        **lean,
        **(
            {"quantize": Observation(asked=quantize, ran=quantized, note=evidence)}
            if {quantize, quantized} != {"none"}
            else {}
        ),
        "trainable_parameters": Observation(
            asked=strategy.spec.recipe.trainable_parameters if strategy.spec.recipe.adapter else total - frozen,
            ran=trained,
            note=f"{trained / total:.2%} of {total:,}",
        ),
        "libraries": Observation(
            asked=None,
            ran=f"torch {torch.__version__}",
            note=", ".join(f"{name} {sys.modules[name].__version__}" for name in _LIBRARIES if name in sys.modules),
        ),
    }
    return entries | planned | lean


def _sharding(parameters: Sequence[Tensor]) -> str:
    """Told by the marks that each strategy leaves on the parameters themselves."""
    for parameter in parameters:
        if isinstance(parameter, DTensor):
            return "hsdp" if parameter.device_mesh.ndim == 2 else "fsdp"
        if stage := zero_stage(parameter):
            return stage
    return "ddp"


def _precision(forward: list[Any]) -> tuple[str, str]:
    """The type of most matmuls. Models keep a few, such as a router's, in fp32 on purpose.

    A mixture's experts are judged apart: on a GPU, one grouped matmul does the work of them all.
    """

    def dtypes(*names: str) -> Counter[str]:
        found = (event.dtypes()[0] for event in forward if event.name() in names)
        return Counter(_PRECISIONS.get(each, each) for each in found if each)  # A compiler's tracing leaves no type.

    plain = dtypes("aten::mm", "aten::addmm", "aten::addmm_")
    grouped = dtypes("aten::_grouped_mm", "transformers::grouped_mm_fallback")
    ran, count = plain.most_common(1)[0]
    experts = f"; the experts' ran in {'+'.join(sorted(grouped))}" if grouped else ""
    return "+".join(sorted({ran, *grouped})), f"{count:,} of {plain.total():,} matmuls{experts}"


def _attention(forward: list[Any], backward: list[Any]) -> tuple[str, str]:
    def kernels(events: list[Any]) -> set[str]:
        names = {event.name() for event in events if event.name().startswith(("aten::_", TILED_MARK))}
        return {kernel for name in names for pattern, kernel in _KERNELS.items() if pattern in name}

    ahead = kernels(forward) or {"eager"}
    # The math and eager kernels have no backward operator: autograd goes through their parts.
    back = kernels(backward) | (ahead & {"math", "eager"})
    return "+".join(sorted(ahead | back)), f"forward {'+'.join(sorted(ahead))}, backward {'+'.join(sorted(back))}"


def require_as_asked(entries: dict[str, Observation], strategy: Strategy, planned: dict[str, Observation]) -> None:
    """Whatever `auto` chose must have taken effect too, since the memory estimate stands on it.

    Where the model had a say, as in how many blocks there are, what was `planned` for it must have.
    """
    counts = entries["trainable_parameters"]
    if counts.asked != counts.ran:
        raise TrainwrightError(
            f"{word(counts.ran)} parameters would be trained, where {word(counts.asked)} were asked for. With LoRA, "
            "set lora.targets to the attention layers."
        )
    if (quantized := entries.get("quantize")) and quantized.asked not in ("none", quantized.ran):
        raise TrainwrightError(
            f"model.quantize: {quantized.asked} was asked for, but {quantized.ran} ran. Choose a model that is not "
            "quantised, and whose layers are plain linear ones."
        )
    if (images := entries.get("images")) and not images.ran:
        raise TrainwrightError(
            f"The images have no effect on the loss ({images.note}), so the run would learn nothing from them. Put "
            "each image before the reply that describes it; if they are, choose another model."
        )
    if (towers := entries.get("train_vision")) and not towers.ran:
        raise FixableError(
            f"model.train_vision was asked for, but {towers.note}. Start the run without model.train_vision.",
            "model.train_vision=false",
        )
    for key in (key for key in entries if key in ComputeConfig.model_fields and key != "kernels"):
        wanted = planned[key].ran if key in planned else getattr(strategy.spec.compute, key, entries[key].asked)
        if key == "checkpointed_blocks" and entries[key].asked == "auto" and entries[key].ran:
            continue  # A pass may leave blocks out, as LayerDrop does.
        if wanted not in ("auto", entries[key].ran):
            raise TrainwrightError(
                f"compute.{key}: {str(wanted).lower()} was asked for, but {str(entries[key].ran).lower()} ran "
                f"({entries[key].note}). The run was stopped at its first step. Choose another value, or check the "
                "versions of torch and transformers."
            )


@contextmanager
def weights_must_move(strategy: Strategy, step: int, entries: dict[str, Observation]) -> Iterator[None]:
    """Surrounds an update with a rate and a gradient above zero, and adds its finding to `entries`."""

    def samples() -> list[Tensor]:
        # From the model, not the optimizer, which may hold parameters that the model no longer uses.
        parts = [local_part(value).detach().flatten() for value in strategy.model.parameters() if value.requires_grad]
        return [part[:: 1 + len(part) // _SAMPLED_VALUES].clone() for part in parts]

    before = samples()
    yield
    changes = torch.stack([(old != new).any() for old, new in zip(before, samples(), strict=True)])
    moved = sum(count > 0 for count in strategy.group.sum(changes))
    note = f"{moved:,} of {len(before):,} trainable tensors changed in the update of step {step:,}"
    if strategy.spec.recipe.adapter and 0 < moved < len(before):
        note += "; LoRA's A matrices get a gradient only once B has left zero"
    entries["weights_moved"] = Observation(asked=True, ran=moved > 0, note=note)
    if not moved:
        raise TrainwrightError(
            "The first update changed no weight, so the run would learn nothing. If train.learning_rate is "
            "tiny, raise it."
        )
