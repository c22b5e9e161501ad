"""Recording a few outputs of the live model, for a fresh process to reproduce from the saved files."""

import functools
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from trainwright.backend.checkpoints.outputs import Loading, Probe, Recorded
from trainwright.backend.core.modeling.probing import kept_values, logits_of
from trainwright.backend.core.modeling.transformers_internals import attention_of
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.generation import generating

_TEXT = (
    "The keeper of the lighthouse wrote down the weather each morning, and then climbed the 112 steps to clean the "
    "lamp. What did she see from the top? A red boat, three birds, and a long line of rain far out over the sea."
)
_ROWS, _ROW_TOKENS = 4, 12
_LIKELIEST, _SPREAD = 4, 8


@functools.lru_cache(maxsize=1)
def read_tokenizer(folder: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def record_outputs(strategy: Strategy, network: PreTrainedModel, tokenizer: Any, loading: Loading) -> Recorded:
    """Every rank must call this together. It is one forward pass of 48 tokens, and leaves no trace on training."""
    spec, device = strategy.spec, strategy.group.device
    text_ids = tokenizer.encode(_TEXT, add_special_tokens=False).ids
    rows = _rows(text_ids, tokenizer, spec.recipe.stop_token_id, min(_ROW_TOKENS, spec.recipe.max_length))
    probe, obstacle = None, None
    with torch.random.fork_rng(devices=[]), generating(network), strategy.evaluating():
        attention: Literal["eager", "sdpa"] = "sdpa" if attention_of(network) == "sdpa" else "eager"
        try:
            logits = strategy.forward(lambda: logits_of(network, rows, device)).cpu()
        except (TypeError, ValueError, AttributeError, NotImplementedError, IndexError) as error:
            obstacle = f"the live model did not take the fixed input ({' '.join(str(error).split()):.200})"
    if obstacle is None:
        width = logits.shape[1]
        spread = torch.linspace(0, width - 1, min(_SPREAD, width)).round().long().expand(len(logits), -1)
        columns = torch.cat([logits.topk(min(_LIKELIEST, width)).indices, spread], 1)
        if (values := kept_values(logits, columns)).isfinite().all():
            probe = Probe(text=_TEXT, text_ids=text_ids, rows=rows, columns=columns.tolist(), values=values.tolist())
        else:
            obstacle = "the live model's own outputs were not finite"
    return Recorded(
        task=spec.config.task,
        base=None if spec.config.model.from_scratch else spec.model,
        loading=loading,
        precision=spec.compute.precision,
        quantize=spec.config.model.quantize,
        device=device.type,
        attention=attention,
        own_code=network.is_remote_code(),
        probe=probe,
        obstacle=obstacle,
    )


def _rows(text_ids: list[int], tokenizer: Any, stop: int | None, length: int) -> list[list[int]]:
    """Of one length, so that none is padded. The last holds the tokens whose rows are likeliest to be new."""
    ids = (text_ids or [0]) * (_ROWS * length)
    rows = [ids[start : start + length] for start in range(0, _ROWS * length, length)]
    rows[-1][-1] = tokenizer.get_vocab_size() - 1
    if stop is not None:
        rows[-1][-2] = stop
    return rows
