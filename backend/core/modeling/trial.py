"""Trying a shrunk random copy of an architecture, to find before a run what would crash it or make it learn nothing.

Only a finding about the architecture counts. A copy that cannot be built, or that fails where the model itself does
not, is the shrinker's fault, and proves nothing.
"""

import contextlib
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainwright.backend.core.modeling.cached_generation import cached_differences
from trainwright.backend.core.modeling.shrinking import PLAIN_TOKENS, WINDOW, random_model, shrunk_settings
from trainwright.backend.errors import in_brief

_ROUNDING = 1e-3
_ROWS, _LENGTH = 3, 2 * WINDOW + 4  # Long enough for windows and sparse attention to leave keys out.


def architecture_obstacle(skeleton: Any) -> str | None:
    """Why a model, given on the meta device, cannot learn to predict the next token, as the end of a sentence."""
    if not type(skeleton).__module__.startswith("transformers.models."):
        return None  # A model's own code may read its config in any way.
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        for model in shrunk_copies(skeleton):
            rows = _rows(model)
            try:
                with torch.no_grad():
                    _logits(model.train(), rows)
                    logits = _logits(model.eval(), rows)
            except Exception as error:  # A model can fail in any way.
                if _fails_alike(skeleton, rows, error):
                    return f"it cannot be trained on text alone ({in_brief(error)})"
                continue
            for test in (_looks_ahead, _reads_padding, _needs_its_cache, _has_no_gradient):
                with contextlib.suppress(Exception):
                    if obstacle := test(model, rows, logits):
                        return obstacle
            break
    return None


def shrunk_copies(skeleton: Any) -> Iterator[Any]:
    for narrow in (True, False):
        try:
            config = type(skeleton.config).from_dict(shrunk_settings(skeleton.config.to_dict(), narrow))
            model = random_model(type(skeleton), config)
        except Exception:  # A config may raise anything about settings that it does not like.
            continue
        yield model


def _rows(model: Any) -> Tensor:
    most = min(PLAIN_TOKENS, getattr(model.config.get_text_config(), "vocab_size", PLAIN_TOKENS))
    return torch.randint(most // 2, most, (_ROWS, _LENGTH), generator=torch.Generator().manual_seed(0))


def _logits(model: Any, rows: Tensor, mask: Tensor | None = None) -> Tensor:
    mask = torch.ones_like(rows) if mask is None else mask
    logits: Tensor = model(input_ids=rows, attention_mask=mask, use_cache=False).logits
    # A model may rule tokens out with an infinite or huge logit, which would drown the others.
    return logits.where(logits.abs() < 1e4, 0)


def _fails_alike(skeleton: Any, rows: Tensor, error: Exception) -> bool:
    """Whether the model itself, at its full size, stops at the same line for the same cause."""

    def signature(failure: Exception) -> object:
        frame = traceback.extract_tb(failure.__traceback__)[-1]
        return type(failure), str(failure), frame.filename, frame.lineno

    try:
        with torch.no_grad(), torch.device("meta"):
            _logits(skeleton, rows.to("meta"))
    except Exception as own:
        return signature(own) == signature(error)
    return False


def _differs(found: Tensor, expected: Tensor) -> bool:
    """In most rows, since rounding can send one token to another expert."""
    errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
    return bool(errors.amax(1).median() > _ROUNDING)


@torch.no_grad()
def _looks_ahead(model: Any, rows: Tensor, logits: Tensor) -> str | None:
    changed = torch.cat([rows[:, :-4], rows[:, -4:].roll(1, 0)], 1)
    if _differs(_logits(model, changed)[:, :-4], logits[:, :-4]):
        return "each token sees those after it, so it would learn to copy the next one and not to predict it"
    return None


@torch.no_grad()
def _reads_padding(model: Any, rows: Tensor, logits: Tensor) -> str | None:
    padded, mask = (torch.nn.functional.pad(each, (0, 5)) for each in (rows, torch.ones_like(rows)))
    if _differs(_logits(model, padded, mask)[:, :_LENGTH], logits):
        return "padding changes its outputs, so what it learns from a row would depend on the rest of the batch"
    return None


@torch.no_grad()
def _needs_its_cache(model: Any, rows: Tensor, _logits: Tensor) -> str | None:
    if cached_differences(model, rows)[0] > _ROUNDING:
        return "it computes other outputs in training than in generation, so it would not be served as it was trained"
    return None


def _has_no_gradient(model: Any, rows: Tensor, _: Tensor) -> str | None:
    with torch.enable_grad():
        logits = _logits(model.train(), rows)
        if not logits.requires_grad:
            return "its outputs have no gradient"
        try:
            logits.sum().backward()
        except RuntimeError as error:
            if "modified by an inplace operation" in str(error):
                return "its code overwrites a tensor that the backward pass needs, so it has no gradient"
    return None
