"""What is done to a model one block at a time. Each replaces only `forward`, so no parameter is renamed."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import copy_context
from itertools import dropwhile, groupby
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trainwright.backend.core.monitor.observation import BLOCK_MARK, TOWER_BLOCK_MARK
from trainwright.backend.core.train.offloading import Offloader


def repeated_blocks(network: PreTrainedModel) -> list[nn.Module]:
    """The layers that are sharded and recomputed one at a time: the members of each outermost list of modules."""

    def find(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return [block for block in module if any(block.children()) and not isinstance(block, nn.ModuleList)]
        return [block for child in module.children() for block in find(child)]

    return find(network)


def first_to_recompute(
    network: PreTrainedModel, blocks: list[nn.Module], count: int | None, trains_towers: bool
) -> list[nn.Module]:
    """The first that keep activations, so that the others have let go of theirs before any is recomputed.

    An encoder and a decoder each have `count`, which the memory estimate takes for a share of the layers of one.
    """

    def is_frozen(module: nn.Module) -> bool:
        return not any(each.requires_grad for each in module.parameters())

    if not trains_towers and is_frozen(network.get_input_embeddings()):
        blocks = list(dropwhile(is_frozen, blocks)) or blocks
    if not network.config.is_encoder_decoder:
        return blocks[:count]
    stacks = {module: name.rpartition(".")[0] for name, module in network.named_modules()}
    return [block for _, stack in groupby(blocks, stacks.get) for block in list(stack)[:count]]


def recompute_in_backward(block: nn.Module, offloader: Offloader | None = None, of_tower: bool = False) -> None:
    """Non-reentrant, so that frozen inputs do not cut LoRA's gradients; and dropout repeats, by its random state."""
    forward: Callable[..., Any] = block.forward

    def marked(name: str | None, states: Any, /, *arguments: Any, **keywords: Any) -> Any:
        with torch.profiler.record_function(TOWER_BLOCK_MARK if of_tower else BLOCK_MARK):
            return forward(**{name: states}, **keywords) if name else forward(states, *arguments, **keywords)

    @functools.wraps(forward)
    def recomputing(*arguments: Any, **keywords: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments, **keywords)
        # A checkpoint looks only among its positional arguments for what to save, and for the device that draws noise.
        name = None if arguments else "hidden_states" if "hidden_states" in keywords else next(iter(keywords))
        states, *others = arguments or [keywords.pop(cast(str, name))]
        # The second run must take the branches of the first, though it is later, and on a GPU in another thread.
        again = functools.partial(cast(Any, copy_context().run), marked, name)
        with offloader.taking(states) if offloader and isinstance(states, Tensor) else nullcontext():
            return checkpoint(again, states, *others, use_reentrant=False, preserve_rng_state=True, **keywords)

    block.forward = recomputing


def compile_block(block: nn.Module) -> None:
    """Blocks share their code, so one compilation serves them all, for any number of tokens."""
    block.forward = torch.compile(block.forward, dynamic=True)
    vars(block)["is_compiled"] = True
