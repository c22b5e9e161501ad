"""Models that a run only asks: a teacher, a reward model, or a copy of the one that it began with."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from trainwright.backend.checkpoints.base.adapter import ADAPTER_FOLDER
from trainwright.backend.checkpoints.base.download import download_weights
from trainwright.backend.checkpoints.base.identity import change_in
from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Loading, Recorded, read_recorded
from trainwright.backend.core.modeling.classes import caps_attention
from trainwright.backend.core.modeling.embeddings import fit_embeddings
from trainwright.backend.core.modeling.stock import load_weights
from trainwright.backend.core.strategies.inference import Alone, Inference
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.causal import CausalTask
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.scoring.messages import Weights
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.run_folder import RunFolder


def load_frozen(task: Task, run: RunFolder, made_for: str) -> Any:
    """The run's teacher or reward model. One from elsewhere is loaded as for the task that it was `made_for`."""
    frozen = task.spec.recipe.frozen_model
    assert frozen
    if not frozen.is_kept:
        weights = Weights(folder=_folder_of(frozen.source, run))
    elif change := change_in(frozen.adapter or frozen.source, run.frozen_model):
        raise TrainwrightError(f"The run's copy of {frozen.name}, {run.frozen_model}, {change}. Restore it.")
    else:
        weights = Weights(folder=run.frozen_model, base=_folder_of(frozen.source, run) if frozen.adapter else None)
    if (weights.folder / OUTPUTS_FILE).exists():
        recorded, weights.recorded_in = read_recorded(weights.folder), weights.folder
        weights.quantize = recorded.quantize if frozen.adapter else "none"
        return _loaded(task, weights, recorded)
    brings_head = made_for == "reward" and frozen.adapter is not None
    loading = Loading.plain(frozen.auto_class, frozen.embedding_rows)
    loading.labels, loading.new_modules = ["reward"] * brings_head, ["score"] * brings_head
    return _loaded(task, weights, Recorded.stand_in(made_for, loading, task.spec.compute.precision))


def tokenizer_of(task: Task, run: RunFolder) -> Any:
    """That of the run's teacher or reward model."""
    frozen, trust = task.spec.recipe.frozen_model, task.spec.config.model.trust_remote_code
    assert frozen
    if (run.frozen_model / "tokenizer_config.json").exists():
        return AutoTokenizer.from_pretrained(run.frozen_model, trust_remote_code=trust)
    return AutoTokenizer.from_pretrained(_folder_of(frozen.source, run), trust_remote_code=trust)


def load_reference(task: Task, run: RunFolder) -> Any:
    spec, adapter = task.spec, task.spec.recipe.adapter
    weights = Weights(folder=_folder_of(spec.model, run), quantize=spec.config.model.quantize)
    if adapter and adapter.start:
        weights.base, weights.folder = weights.folder, run.base_model / ADAPTER_FOLDER
    rows = adapter.embedding_rows if adapter else None
    loading = Loading.plain(spec.recipe.auto_class or "AutoModelForCausalLM", rows)
    loading.unquantized = adapter.unquantized if adapter else []
    return _loaded(task, weights, Recorded.stand_in(spec.config.task, loading, spec.compute.precision))


def _folder_of(source: ModelSource, run: RunFolder) -> Path:
    if source.revision:
        return download_weights(source.name, source.revision)
    try:
        return find_base(source, run.path.parent)
    except NoBaseError:
        raise TrainwrightError(
            f"{source.name} is gone, or is no longer the model that the run began with. Put that back, then resume."
        ) from None


def _loaded(task: Task, weights: Weights, recorded: Recorded) -> Any:
    spec = task.spec
    task.beat()
    network = load_weights(
        weights, recorded, task.group.device, task.strategy.dtype, spec.config.model.trust_remote_code
    )
    if spec.config.compute.attention == "eager" or caps_attention(network.config):
        network.set_attn_implementation("eager")
    if getattr(text := network.config.get_text_config(), "output_router_logits", False):
        text.output_router_logits = False
    return network.requires_grad_(False)


def running_alone(task: Task, network: Any) -> Inference:
    """Each rank holds the whole of it, and asks it without the others."""
    return Inference(task.spec, Alone(task.group.device, 0, 1), network)


def as_language_model(task: CausalTask, network: Any) -> CausalTask:
    """With the fast paths that are proved on it, at the task's temperature."""
    fit_embeddings(network, len(task.tokenizer))
    frozen = CausalTask(task.spec, network, running_alone(task, network), task.tokenizer)
    frozen.temperature = task.temperature
    return frozen
