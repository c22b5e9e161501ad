"""Recording a few outputs of the live model, for a fresh process to reproduce from the saved files."""

import functools
import re
from pathlib import Path
from typing import Any, Literal

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedModel

from trainwright.backend.checkpoints.outputs import ImageProbe, Loading, Probe, Recorded
from trainwright.backend.core.modeling.probing import image_logits_of, kept_values, logits_of
from trainwright.backend.core.modeling.processor import load_processor
from trainwright.backend.core.modeling.transformers_internals import attention_of
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.generation.batches import generating

_TEXT = (
    "The keeper of the lighthouse wrote down the weather each morning, and then climbed the 112 steps to clean the "
    "lamp. What did she see from the top? A red boat, three birds, and a long line of rain far out over the sea."
)
_QUESTION = "Which colours does the keeper of the lighthouse see in this image, and where?"
_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")
_ROWS, _ROW_TOKENS = 4, 12
_LIKELIEST, _SPREAD = 4, 8


@functools.lru_cache(maxsize=1)
def read_tokenizer(folder: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


@functools.lru_cache(maxsize=1)
def _read_processor(folder: Path, trust_remote_code: bool) -> Any:
    return load_processor(folder, trust_remote_code)


def record_outputs(strategy: Strategy, network: PreTrainedModel, folder: Path, loading: Loading) -> Recorded:
    """Every rank must call this together. `folder` holds the tokenizer and the processor.

    It is one forward pass of 48 tokens, and one of an image if the run has any. It leaves no trace on training.
    """
    spec, device, tokenizer = strategy.spec, strategy.group.device, read_tokenizer(folder)
    processor = _read_processor(folder, spec.config.model.trust_remote_code) if loading.trained_on_images else None
    text_ids = tokenizer.encode(_TEXT, add_special_tokens=False).ids
    # No text holds a token that stands for an image, and a model that finds one looks for the image.
    reserved = [value for key, value in vars(network.config).items() if _PLACEHOLDER.fullmatch(key)]
    last = next(token for token in reversed(range(tokenizer.get_vocab_size())) if token not in reserved)
    rows = _rows(text_ids, last, spec.recipe.stop_token_id, min(_ROW_TOKENS, spec.recipe.max_length))
    passes = [functools.partial(logits_of, network, rows, device)]
    if processor:
        question = f"{processor.image_token}{_QUESTION}"
        passes.append(functools.partial(image_logits_of, network, processor, question, device, strategy.dtype))
    kept, probe, obstacle = [], None, None
    for each in passes:
        with torch.random.fork_rng(devices=[]), generating(network), strategy.evaluating():
            attention: Literal["eager", "sdpa"] = "sdpa" if attention_of(network) == "sdpa" else "eager"
            try:
                kept.append(_kept(strategy.forward(each).cpu()))
            except (TypeError, ValueError, AttributeError, NotImplementedError, IndexError) as error:
                obstacle = f"the live model did not take the fixed input ({' '.join(str(error).split()):.200})"
    if obstacle is None and not all(values.isfinite().all() for _, values in kept):
        obstacle = "the live model's own outputs were not finite"
    if obstacle is None:
        of_text, *of_image = ({"columns": columns.tolist(), "values": values.tolist()} for columns, values in kept)
        image = ImageProbe(text=question, **of_image[0]) if of_image else None
        probe = Probe(text=_TEXT, text_ids=text_ids, rows=rows, image=image, **of_text)
    return Recorded(
        task=spec.config.task,
        base=None if spec.config.model.from_scratch else spec.model,
        loading=loading,
        precision=spec.compute.precision,
        quantize=spec.config.model.quantize,
        device=device.type,
        attention=attention,
        own_code=network.is_remote_code() or type(processor).__module__.startswith("transformers_modules"),
        probe=probe,
        obstacle=obstacle,
    )


def _kept(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which logits are kept at each position, and their values."""
    width = logits.shape[1]
    spread = torch.linspace(0, width - 1, min(_SPREAD, width)).round().long().expand(len(logits), -1)
    columns = torch.cat([logits.topk(min(_LIKELIEST, width)).indices, spread], 1)
    return columns, kept_values(logits, columns)


def _rows(text_ids: list[int], last: int, stop: int | None, length: int) -> list[list[int]]:
    """Of one length, so that none is padded. The last holds the tokens whose rows are likeliest to be new."""
    ids = (text_ids or [0]) * (_ROWS * length)
    rows = [ids[start : start + length] for start in range(0, _ROWS * length, length)]
    rows[-1][-1] = last
    if stop is not None:
        rows[-1][-2] = stop
    return rows
