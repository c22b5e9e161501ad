"""What a run must know of its base model's stored tensors to hand all of them back.

It is noted in the run's folder before the first step, with the tensors that training will not hold as they are: those
that loading drops, and frozen ones, which a 16-bit run rounds. So neither a save nor a resume needs the base.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from trainwright.backend.checkpoints.base.contents import CONTENTS_FILE, Contents
from trainwright.backend.checkpoints.base.files import SideFiles
from trainwright.backend.checkpoints.base.identity import Identity
from trainwright.backend.checkpoints.base.location import base_at_hand, identity_file
from trainwright.backend.checkpoints.base.tensors import base_tensors, hub_tensor_names, in_parts
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, Settings, read_settings
from trainwright.backend.checkpoints.verify.verification import folder_caveats
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.config.tasks import TaskSpec
from trainwright.backend.core.device import DTYPES
from trainwright.backend.core.modeling.transformers_internals import places_of, revert_weight_conversion
from trainwright.backend.core.modeling.weights.deferred import Deferred
from trainwright.backend.core.modeling.weights.stored import quantization_of, stored_weights
from trainwright.backend.store.files import Versioned, building, read_record, sync, write_record
from trainwright.backend.store.run_folder import RunFolder

SHARD_BYTES = 2 << 30
_FOLDER, _RECORD = "tensors", "inheritance.json"
_ADDED_BY_PEFT = re.compile(r"\.(base_layer|original_module)(?=\.)")
_OTHER_SENSES = re.compile("vision|visual|audio")


class Inheritance(Versioned):
    """The default is that of a run from an earlier release, which inherits nothing."""

    base_class: str | None = None
    """The class that the base's config names, if that does the run's task."""
    is_whole: bool | None = None
    """Whether a full model of this run holds each of the base's tensors. A plain one has no quantised base's scales."""
    places: dict[str, str] = {}
    """The model's name for each stored tensor that it uses, unless it is another kind of model than its base."""
    unused: list[str] | None = None
    """What loading calls the others."""
    may_be_infinite: list[str] = []
    """By their stored names."""


def read_inheritance(run: RunFolder) -> Inheritance:
    file = run.base_model / _FOLDER / _RECORD
    return read_record(file, Inheritance) if file.exists() else Inheritance()


def inherited_tensors(run: RunFolder) -> dict[str, Deferred]:
    """Those that a full checkpoint takes from the base, byte for byte."""
    folder = run.base_model / _FOLDER
    return stored_weights(folder) if any(folder.glob("*.safetensors")) else {}


def inherit(run: RunFolder, network: Any) -> None:
    """For rank 0, once the model has been loaded from its base, and before it is sharded."""
    spec, target = run.spec(), run.base_model / _FOLDER
    if spec.recipe.auto_class is None or target.exists():
        return
    folder = base_at_hand(spec.model, run.path)
    settings = (read_settings(folder / CONFIG_FILE) if folder else None) or {}
    is_loaded = not spec.config.model.from_scratch
    stored = stored_weights(folder, DTYPES[spec.compute.precision]) if folder and is_loaded else {}
    state = {_ADDED_BY_PEFT.sub("", name): value for name, value in network.state_dict(keep_vars=True).items()}
    places = places_of(network, stored, state)
    used = {name: place for name, place in places.items() if place in state}
    infinite = {name: value for name, value in network.named_buffers() if name in state and value.isinf().any()}
    carries = bool(stored) and _can_carry(network, settings, spec.config.task_spec)
    inheritance = Inheritance(
        base_class=_named_class(settings, network, spec.config.task_spec),
        is_whole=carries and not quantization_of(settings),
        places=used if carries else {},
        unused=sorted({place for place in places.values() if place not in state}),
        may_be_infinite=sorted(
            {name for name, place in places.items() if place in infinite or place not in state}
            | revert_weight_conversion(network, infinite).keys()
        ),
    )
    frozen = {name for name, value in network.named_parameters() if not value.requires_grad}
    wanted = [name for name in stored if name not in used or used[name] in frozen]
    with building(target) as draft:
        if carries and not spec.recipe.adapter:  # A merge reads them from the base.
            _write_shards({name: stored[name] for name in wanted}, draft)
        write_record(draft / _RECORD, inheritance)
        if folder and is_loaded:
            write_record(draft / identity_file(run).name, Identity.of(folder))


def describe_contents(folder: Path, skeleton: Any, source: ModelConfig, task: TaskSpec, files: SideFiles) -> None:
    """For the process that describes a model, which has built it on the meta device."""
    base = base_folder(source.name, source.revision)
    settings = (read_settings(base / CONFIG_FILE) if base else None) or {}
    names: Collection[str] = (base_tensors(base) if base else None) or ()
    if not names and not Path(source.name).is_absolute():
        names = hub_tensor_names(source.name, source.revision) or ()
    elif not names and base and any(base.glob("pytorch_model*.bin")):
        names = stored_weights(base)
    state = skeleton.state_dict()
    unplaced = {name: place for name, place in places_of(skeleton, names, state).items() if place not in state}
    if quantization_of(settings):  # Scales and the like become part of their layer's weight.
        layers = {name.rpartition(".")[0] for name in state}
        owners = {name: {place.rsplit(".", depth)[0] for depth in (1, 2, 3)} for name, place in unplaced.items()}
        unplaced = {name: place for name, place in unplaced.items() if not owners[name] & layers}
    are_carried = _can_carry(skeleton, settings, task)
    contents = Contents(
        side_files=files,
        architecture=type(skeleton).__name__,
        unplaced=in_parts(unplaced, names) if unplaced else None if names or are_carried else "any tensors",
        has_towers=any(map(_OTHER_SENSES.search, unplaced)),
        are_carried=are_carried,
        caveats=[each.words for each in folder_caveats(base)] if base else [],
    )
    write_record(folder / CONTENTS_FILE, contents)


def _can_carry(network: Any, settings: Settings, task: TaskSpec) -> bool:
    """Not into another kind of model, where they would be dead weight."""
    if network.config.model_type != settings.get("model_type"):
        return False
    return not task.has_new_head or type(network).__name__ in (settings.get("architectures") or ())


def _named_class(settings: Settings, network: Any, task: TaskSpec) -> str | None:
    """From the base's own file, so that the reload check does not depend on how training chose its class."""
    if not task.generates or network.is_remote_code():
        return None
    if bool(settings.get("is_encoder_decoder")) and not network.config.is_encoder_decoder:
        return None
    kinds = (getattr(transformers, str(name), None) for name in settings.get("architectures") or ())
    return next((kind.__name__ for kind in kinds if hasattr(kind, "can_generate") and kind.can_generate()), None)  # type: ignore[union-attr]


def _copy_of(tensor: Deferred) -> Tensor:
    """As it is read, each tensor keeps a mapping of its whole file, and a shard's worth can use up the addresses."""
    return tensor.read().clone(memory_format=torch.contiguous_format)


def _write_shards(tensors: dict[str, Deferred], folder: Path) -> None:
    shards: list[list[str]] = []
    filled = SHARD_BYTES
    for name, tensor in tensors.items():
        if filled >= SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += tensor.nbytes
    for number, names in enumerate(shards, 1):
        file = folder / f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        save_file({name: _copy_of(tensors[name]) for name in names}, file)
        file.chmod(folder.stat().st_mode & 0o666)  # It would be readable by its owner alone.
        sync(file)
