"""Loading a model to be scored, with stock transformers and peft, as its next user would."""

from typing import Any

import torch

from trainwright.backend.checkpoints.outputs import Loading, Recorded, read_recorded
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.modeling.embeddings import fit_embeddings
from trainwright.backend.core.modeling.stock import load_weights
from trainwright.backend.core.tasks import task_class
from trainwright.backend.core.tasks.classify import give_pad_token
from trainwright.backend.scoring.messages import Weights
from trainwright.backend.store.model_description import ModelDescription
from trainwright.backend.store.records import RunSpec


def load_network(weights: Weights, spec: RunSpec, model: ModelDescription, tokenizer: Any, device: torch.device) -> Any:
    recorded = read_recorded(weights.recorded_in) if weights.recorded_in else _as_if_recorded(spec, model)
    dtype, trust = DTYPES[spec.compute.precision], spec.config.model.trust_remote_code
    network = load_weights(weights, recorded, device, dtype, trust)
    fit_embeddings(network, len(tokenizer))  # As training did, if a base model has no row for some tokens.
    if spec.config.task_spec.has_new_head:
        give_pad_token(network.config, tokenizer)
    return network


def _as_if_recorded(spec: RunSpec, model: ModelDescription) -> Recorded:
    """For a model from elsewhere."""
    task, brings_head = spec.config.task_spec, model.head_owner == "the adapter"
    loading = Loading(
        auto_class=task_class(task).auto_class_in(spec).__name__,
        generates=task.generates,
        grown_rows=model.embedding_rows,
        labels=model.head_labels if brings_head else [],
        new_modules=model.head_modules if brings_head else [],
        pad_token_id=None,
    )
    return Recorded.stand_in(task.name, loading, spec.compute.precision)
