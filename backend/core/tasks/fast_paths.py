"""Proofs, on the very model being trained, that each fast path computes what the model itself does.

All ranks run the same probes and take the same answer, since a sharded model needs every rank in each forward pass.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from trainwright.backend.core.batching.collators import Ids, padded_inputs, unpadded_inputs
from trainwright.backend.core.batching.packed_attention import ROW_ATTENTION
from trainwright.backend.core.device import device_fault, is_out_of_memory
from trainwright.backend.core.kernels.ops.cross_entropy import LogitTransform
from trainwright.backend.core.modeling.transformers_internals import attention_of, can_switch_attention
from trainwright.backend.core.strategies.base import Strategy

# Config keys that limit how far back a token may look. The probe's rows are too short to reach such a limit.
_WINDOW_KEYS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")


def body_of(network: PreTrainedModel) -> nn.Module:
    """The part whose first output goes to the output head. transformers' `base_model` may hold the head as well."""
    body, head = network.base_model, network.get_output_embeddings()
    if head not in body.modules():
        return body
    owner = next(each for each in body.modules() if head in each.children())
    return next((each for each in owner.children() if isinstance(each, PreTrainedModel)), body)


def probe_rows(network: PreTrainedModel, *lengths: int) -> list[Ids]:
    vocabulary = network.config.get_text_config().vocab_size
    random = np.random.RandomState(0)
    return [random.randint(vocabulary // 8, vocabulary // 2, length).astype(np.int32) for length in lengths]


def difference(found: Tensor, expected: Tensor) -> float:
    """The worst position's error, relative to its size."""
    errors = (found.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())


def _rounding(strategy: Strategy) -> float:
    return 1e-3 if strategy.dtype == torch.float32 else 0.15


def agreed(strategy: Strategy, probe: Callable[[], str | None]) -> str | None:
    try:
        obstacle = probe()
    except (TypeError, ValueError, AttributeError, NotImplementedError, IndexError, RuntimeError) as error:
        if is_out_of_memory(error) or device_fault(error, strategy.group.device):
            raise
        obstacle = f"the architecture does not allow it ({str(error).splitlines()[0]:.120})"
        strategy.recover()
    (objections,) = strategy.group.sum(obstacle is not None)
    return (obstacle or "it was not exact on another rank") if objections else None


def find_logit_transform(network: PreTrainedModel, strategy: Strategy) -> tuple[LogitTransform | None, str | None]:
    """How to get the model's logits from its last hidden states, or else why that cannot be done."""
    head, config = network.get_output_embeddings(), network.config.get_text_config()
    if not isinstance(head, nn.Linear) or type(head).forward is not nn.Linear.forward:
        return None, "the output head is not a plain linear layer"
    if getattr(config, "output_router_logits", False):
        return None, "the model adds a loss that balances its experts"
    scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
    scale /= getattr(config, "logits_scaling", None) or 1
    # A wrapper may leave out what its text config asks for.
    candidates = [LogitTransform(scale, getattr(config, "final_logit_softcapping", None)), LogitTransform(1, None)]
    inputs, _ = padded_inputs(probe_rows(network, 4), strategy.group)
    seen: dict[str, Tensor] = {}

    def substitute(_head: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> Tensor:
        # Logits far larger than a fresh model gives, so that any cap on them shows.
        sweep = torch.linspace(-100, 100, output.shape[-1], device=output.device).to(output.dtype)
        seen.update(hidden=arguments[0], logits=sweep.expand_as(output))
        return seen["logits"].clone()

    def probe() -> str | None:
        with head.register_forward_hook(substitute):
            logits = strategy.forward(lambda: network(**inputs, use_cache=False).logits)
        hidden = strategy.forward(lambda: body_of(network)(**inputs, use_cache=False)[0])
        limit = 1e-5 if strategy.dtype == torch.float32 else 1e-2
        candidates[:] = [each for each in candidates if difference(each(seen["logits"].float()), logits) <= limit]
        if not candidates or difference(hidden, seen["hidden"]) > limit:
            return "the model changes its states or logits around the output head"
        return None

    obstacle = agreed(strategy, probe)
    return None if obstacle else candidates[0], obstacle


def windows_of(network: PreTrainedModel) -> dict[str, Any]:
    """The lengths past which its attention no longer reaches every earlier token, by config key."""
    config = network.config.get_text_config()
    unused = {"sliding_window"} if set(getattr(config, "layer_types", None) or ()) == {"full_attention"} else set()
    return {key: window for key in _WINDOW_KEYS if key not in unused and (window := getattr(config, key, None))}


def try_unpadded(network: PreTrainedModel, strategy: Strategy, max_length: int, eager: bool) -> str | None:
    """Switch the model to padding-free packing; or leave it as it was, and say why."""
    config = network.config.get_text_config()
    first, other, second = probe_rows(network, 7, 7, 5)
    original = attention_of(network)

    def states(inputs: dict[str, Any]) -> Tensor:
        return strategy.forward(lambda: body_of(network)(**inputs, use_cache=False)[0][0])

    def probe() -> str | None:
        if not can_switch_attention(network):
            return "the architecture has attention code of its own"
        if getattr(config, "attn_temperature_tuning", False):
            return "its attention scales a query by its place in the batch"
        alone = torch.cat([states(padded_inputs([row], strategy.group)[0]) for row in (first, second)])
        network.set_attn_implementation(ROW_ATTENTION)
        inputs, _ = unpadded_inputs([first, second], strategy.group, eager)
        together = states(inputs)
        beside_another = states(unpadded_inputs([other, second], strategy.group, eager)[0])
        if difference(beside_another[len(first) :], together[len(first) :]) > 1e-4:
            return "packed rows would attend to each other"
        if difference(together, alone) > _rounding(strategy):
            return "padding-free packing gave other outputs than each row alone"
        for key, window in windows_of(network).items():
            if window < max_length and window not in inputs["row_layout"].windows_met:
                return f"its {key} is applied only through a mask"
        return None

    obstacle = agreed(strategy, probe)
    if obstacle and original and attention_of(network) != original:
        network.set_attn_implementation(original)
    return obstacle


def try_sharing(network: PreTrainedModel, strategy: Strategy, eager: bool) -> str | None:
    """Why packed rows may not share the tokens that they begin with, if so."""
    adapter, config = strategy.spec.recipe.adapter, network.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        return "the loss that balances the experts counts every token"
    start, first, second = probe_rows(network, 3, 2, 3)

    def states(share: bool) -> Tensor:
        rows = [np.append(start, first), np.append(start, second)]
        inputs, places = unpadded_inputs(rows, strategy.group, eager, share)
        hidden = strategy.forward(lambda: body_of(network)(**inputs, use_cache=False)[0][0])
        return hidden[strategy.group.upload(np.concatenate(places))]

    def probe() -> str | None:
        if difference(states(share=True), apart := states(share=False)) > _rounding(strategy):
            return "shared tokens gave other outputs"
        strategy.host.train()
        try:
            is_steady = torch.equal(states(share=False), apart) and not (adapter and adapter.dropout)
        finally:
            strategy.host.eval()
        return None if is_steady else "with dropout, each row must draw its own noise"

    return agreed(strategy, probe)
