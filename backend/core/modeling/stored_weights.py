"""A model folder's tensors under their stored names, each read only when it is used."""

import functools
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from trainwright.backend.checkpoints.verify.model_files import read_model_files, read_settings
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.core.modeling.deferred import Deferred, computed


def stored_weights(folder: Path) -> dict[str, Deferred]:
    """All that a loader would read, whether or not the model has a place for them."""
    weights = {
        name: computed(mapped, functools.partial(_read, file, name))
        for file in read_model_files(folder, Findings(1, "")).files
        for name, mapped in load_file(file).items()
    }
    return weights or _pickled(folder)


def _read(file: Path, name: str) -> Tensor:
    """Mapped anew each time, so that its pages leave the process with the tensor."""
    with safe_open(file, framework="pt") as opened:
        return opened.get_tensor(name)  # type: ignore[no-any-return]


def _pickled(folder: Path) -> dict[str, Deferred]:
    index = read_settings(folder / WEIGHTS_INDEX_NAME)
    files = sorted(set(index["weight_map"].values())) if index else [WEIGHTS_NAME]
    tensors = {name: each for file in files for name, each in load_state_dict(folder / file, weights_only=True).items()}
    return {name: computed(each, functools.partial(torch.clone, each)) for name, each in tensors.items()}
