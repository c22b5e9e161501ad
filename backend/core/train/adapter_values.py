"""Giving a run's adapter its values: those of a checkpoint, or of the adapter that the run trains further."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from trainwright.backend.checkpoints.base.adapter import PREFIX, is_spare_copy
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.core.modeling.weights.deferred import Deferred, read_into_memory
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Observation
from trainwright.backend.store.model_description import lies_in
from trainwright.backend.store.records import RunSpec
from trainwright.backend.units import counted


def load_adapter(model: Any, tensors: dict[str, Tensor]) -> None:
    import peft

    # Embeddings and heads that the adapter holds whole are still in the base's stored type, which would round them.
    for name, parameter in model.named_parameters(remove_duplicate=False):
        would_round = name in tensors and tensors[name].dtype != parameter.dtype and parameter.is_floating_point()
        if (parameter.requires_grad or would_round) and parameter.dtype != torch.float32:
            if isinstance(parameter, Deferred):
                read_into_memory(parameter)
            parameter.data = parameter.data.float()
    peft.set_peft_model_state_dict(model, dict(tensors))


def start_from(folder: Path, spec: RunSpec, model: Any, network: nn.Module) -> Observation:
    """Load the adapter in `folder`, and read each of its tensors back from the model."""
    import peft

    adapter, outputs = spec.recipe.adapter, spec.data.outputs
    assert adapter and adapter.start
    stored = {name: value for name, value in load_file(folder / ADAPTER_FILE).items() if not is_spare_copy(name)}
    tensors = {name + ".weight" * name.endswith("_vector"): value for name, value in stored.items()}

    def live() -> dict[str, Tensor]:
        own = dict(model.named_parameters(remove_duplicate=False))
        named = own | peft.get_peft_model_state_dict(model, own | model.state_dict(), save_embedding_layers=False)
        return {name + ".weight" * name.endswith("_vector"): value for name, value in named.items()}

    head = {name: value for name, value in live().items() if lies_in(name.removeprefix(PREFIX), adapter.new_modules)}
    head = {name: value.detach().clone() for name, value in head.items() if not is_spare_copy(name)}
    if outputs and not outputs.kept and head:  # Its last layer is for other labels.
        last = [*head][-1].rpartition(".")[0]
        tensors = {name: value for name, value in tensors.items() if not lies_in(name, [last])}
    elif head.keys() & tensors.keys():
        vars(network)["head_is_lacking"] = False
    load_adapter(model, head | {name.replace("_vector.weight", "_vector"): value for name, value in tensors.items()})
    loaded = live()
    for name, value in tensors.items():
        if name not in loaded or not torch.equal(loaded[name].detach().cpu(), value.to(loaded[name].dtype)):
            raise TrainwrightError(
                f"The adapter's tensor {name} did not reach the model as it is stored, so this would not be that "
                "adapter. Merge it into its base with peft, and train the result."
            )
    frozen = "; the embeddings that it holds stay frozen" * bool(
        adapter.embedding_rows and not (adapter.embeddings or adapter.saved_modules)
    )
    note = (
        f"{len(tensors):,} of its {counted(len(stored), 'tensor')} read back from the model, with rank {adapter.rank} "
        f"and alpha {adapter.alpha:g}, on {spec.model.name}; the optimizer is fresh{frozen}"
    )
    return Observation(asked=adapter.start.name, ran=adapter.start.name, note=note)
