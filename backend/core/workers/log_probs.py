"""The next-token distributions of a trained model and of its base, for another engine's to be compared with."""

import gc
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainwright.backend.checkpoints.outputs import Finding, Job, LogProbsRequest, Passage, Recorded
from trainwright.backend.core.device import DTYPES, is_out_of_memory
from trainwright.backend.core.modeling.probing import difference_from, logits_of
from trainwright.backend.core.modeling.stock import add_adapter, as_trained, load_base, load_whole


def write_log_probs(job: Job, asked: LogProbsRequest, recorded: Recorded, device: torch.device) -> Finding:
    """The finding says whether what was loaded is the model that was trained."""
    assert recorded.probe
    dtype = DTYPES[recorded.precision]
    loading = recorded, device, dtype, job.trust_code
    network = load_base(job.base, *loading) if job.base else load_whole(job.model, *loading)
    adapted = add_adapter(network, job.model) if job.base else None
    with as_trained(recorded, device, dtype):
        difference = difference_from(recorded.probe, logits_of(network, recorded.probe.rows, device))
        np.save(asked.trained_file, _log_probs(network, asked.passages, device))
        if adapted is not None:
            with adapted.disable_adapter():
                np.save(asked.base_file, _log_probs(network, asked.passages, device))
    if adapted is None and asked.base:
        del network
        gc.collect()
        try:
            network = load_base(asked.base, *loading)
            with as_trained(recorded, device, dtype):
                of_base = _log_probs(network, asked.passages, device)
        except Exception as error:  # Loading can fail in any way, and a whole model does not need its base.
            if is_out_of_memory(error):
                raise
        else:
            np.save(asked.base_file, of_base)
    return Finding(difference=difference, bound=recorded.bound(device.type))


def _log_probs(network: Any, passages: list[Passage], device: torch.device) -> Tensor:
    rows = [logits_of(network, [each.ids], device)[each.positions].log_softmax(1).cpu() for each in passages]
    return torch.cat(rows).clamp(min=-1e4)  # Some models rule tokens out with an infinity.
