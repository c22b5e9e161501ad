"""What is done to a model one block at a time. Each replaces only `forward`, so no parameter is renamed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from trainwright.backend.core.monitor.observation import BLOCK_MARK


def repeated_blocks(network: PreTrainedModel) -> list[nn.Module]:
    """The layers that are sharded and recomputed one at a time: the members of each outermost list of modules."""

    def find(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, nn.ModuleList):
            return [block for block in module if any(block.children()) and not isinstance(block, nn.ModuleList)]
        return [block for child in module.children() for block in find(child)]

    return find(network)


def recompute_in_backward(block: nn.Module) -> None:
    """Non-reentrant, so that frozen inputs do not cut LoRA's gradients; and dropout repeats, by its random state."""
    forward: Callable[..., Any] = block.forward

    def marked(*arguments: Any, **keywords: Any) -> Any:
        with torch.profiler.record_function(BLOCK_MARK):
            return forward(*arguments, **keywords)

    @functools.wraps(forward)
    def recomputing(*arguments: Any, **keywords: Any) -> Any:
        return checkpoint(marked, *arguments, use_reentrant=False, preserve_rng_state=True, **keywords)

    block.forward = recomputing


def compile_block(block: nn.Module) -> None:
    """Blocks share their code, so one compilation serves them all, for any number of tokens."""
    block.forward = torch.compile(block.forward, dynamic=True)
    vars(block)["is_compiled"] = True
