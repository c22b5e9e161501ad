"""Giving a shrunk random copy of a model an image from its real processor, to find before a run what would spoil it.

A copy that fails proves nothing by itself, since the shrinker may be at fault. One that fails only with the user's
settings, or that runs and gives the wrong thing, does.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from trainwright.backend.core.modeling.processor import SettingError, first_line, noise, process
from trainwright.backend.core.modeling.shrinking import PLAIN_TOKENS
from trainwright.backend.core.modeling.trial import shrunk_copies

_REPLY = 6


def trial_obstacle(skeleton: Any, marker: str, own: Any, with_settings: Any | None) -> str | None:
    """Why the model cannot learn from images, as the end of a sentence. The others are its processors."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
        warnings.simplefilter("ignore")
        for model in shrunk_copies(skeleton):
            try:
                inputs = _inputs(skeleton, model, own, marker)
                logits = _logits(model, inputs)
                changed = inputs["input_ids"].clone()
                changed[:, -1] += 1
                others = _logits(model, inputs | {"input_ids": changed})
            except Exception:  # A model can fail in any way.
                continue
            if logits.shape[1] != changed.shape[1]:
                return "it adds an image's tokens by itself, where its processor should"
            if (others - logits)[:, -_REPLY:-1].norm() > 1e-3 * logits[:, -_REPLY:-1].norm():
                return "with an image, each token sees those after it"
            if with_settings:
                _require_fit(model, _inputs(skeleton, model, with_settings, marker))
            break
    return None


def _require_fit(model: Any, inputs: dict[str, Any]) -> None:
    try:
        _logits(model, inputs)
    except Exception as error:
        raise SettingError(f"the model does not take what its processor then gives ({first_line(error)})") from None


def _inputs(skeleton: Any, model: Any, processor: Any, marker: str) -> dict[str, Any]:
    """With the copy's ids for the tokens that the config names, and plain ones for all others."""
    inputs = process(processor, [f"a{marker}" + " a" * _REPLY], [[noise((112, 56), 0)]])
    real = inputs["input_ids"]
    inputs["input_ids"] = PLAIN_TOKENS // 2 + real % (PLAIN_TOKENS // 4)
    for key, value in skeleton.config.to_dict().items():
        if key.endswith(("_id", "_index")) and type(value) is int:
            inputs["input_ids"][real == value] = getattr(model.config, key)
    return inputs


def _logits(model: Any, inputs: dict[str, Any]) -> Tensor:
    logits: Tensor = model(**inputs, use_cache=False).logits
    return logits.where(logits.abs() < 1e4, 0)
