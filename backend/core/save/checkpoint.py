"""Writing a checkpoint's files under a hidden name, and counting their values. Every rank takes part."""

import contextlib
import copy
import json
import math
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, cast

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from trainwright.backend.checkpoints.base.adapter import LABELS_FILE, is_spare_copy
from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE, agree_on_template, agree_with_tokenizer
from trainwright.backend.checkpoints.card import write_card
from trainwright.backend.checkpoints.manifest import (
    MODEL_FOLDER,
    STATE_FOLDER,
    LiveModel,
    Manifest,
    TrainerState,
)
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Loading, write_recorded
from trainwright.backend.checkpoints.tensors import stored_tensors
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE, INDEX_FILE
from trainwright.backend.checkpoints.verify.stopping import stop_config_on, stop_tokenizer_on
from trainwright.backend.core.modeling.transformers_internals import revert_weight_conversion
from trainwright.backend.core.modeling.weights.deferred import Deferred
from trainwright.backend.core.save.finalize import PendingCheckpoint
from trainwright.backend.core.save.inheritance import (
    SHARD_BYTES,
    Inheritance,
    copy_of,
    inherited_tensors,
    read_inheritance,
)
from trainwright.backend.core.save.reference_outputs import read_tokenizer, record_outputs
from trainwright.backend.core.strategies.base import Strategy, whole_size
from trainwright.backend.core.tasks import task_class
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.model_description import TOKENIZER_FOLDER
from trainwright.backend.store.run_folder import RunFolder

Tensors = dict[str, Tensor]


def write_checkpoint(
    run: RunFolder,
    strategy: Strategy,
    network: PreTrainedModel,
    progress: TrainerState,
    scores: dict[str, float | None],
) -> PendingCheckpoint:
    group = strategy.group
    # A name that is never used again, since another node's view of a shared disk can lag.
    draft = run.drafts / f"{run.state().attempt}-{progress.step}"
    model = draft / MODEL_FOLDER
    tokenizer = read_tokenizer(run.base_model / TOKENIZER_FOLDER)
    inheritance = read_inheritance(run) if group.rank == 0 else Inheritance()
    loading = _loading(run, strategy, network, inheritance)
    recorded = record_outputs(strategy, network, run.base_model / TOKENIZER_FOLDER, loading)
    if group.rank == 0:
        shutil.copytree(run.base_model / TOKENIZER_FOLDER, model, copy_function=shutil.copyfile)
        _write_configs(model, strategy, network)
        if (stop := _stop_token(strategy, network)) is not None:
            stop_tokenizer_on(model, tokenizer.id_to_token(stop))
            stop_config_on(model, stop)
        agree_with_tokenizer(model)
        if strategy.spec.recipe.chat_template:
            agree_on_template(model)
        write_recorded(model, recorded)
    group.wait_for_all()

    shapes: dict[str, list[int]] = {}
    homes: dict[str, str] = {}
    inherited = inherited_tensors(run) if group.rank == 0 else {}
    added: set[str] = set()
    for name, tensors in (
        _adapter_files(strategy, network)
        if strategy.spec.recipe.adapter
        else _model_files(strategy, network, inheritance, inherited, added)
    ):
        safetensors.torch.save_file(tensors, model / name, metadata={"format": "pt"})
        shutil.copymode(model / OUTPUTS_FILE, model / name)  # It would be readable by its owner alone.
        shapes |= {key: list(tensor.shape) for key, tensor in tensors.items()}
        homes |= dict.fromkeys(tensors, name)
    if len(shards := set(homes.values())) > 1:
        total = sum((model / name).stat().st_size for name in shards)
        (model / INDEX_FILE).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2))
    if group.rank == 0:
        write_card(model, run, strategy.spec, progress, scores)
    strategy.save_state(draft / STATE_FOLDER)
    mine, manifest = _my_files(draft, strategy), None
    if group.rank == 0:
        _require_every_value(model, strategy, network, added)
        live = _live_model(run, strategy, network, progress.step, inheritance)
        live.renamed = [] if strategy.spec.recipe.adapter else sorted(inheritance.places.keys() - shapes.keys())
        manifest = Manifest(
            created_at=time.time(), progress=progress.model_copy(), scores=scores, files={}, tensors=shapes, live=live
        )
    return PendingCheckpoint(draft, run, group.rank, group.size, mine, manifest)


def _my_files(draft: Path, strategy: Strategy) -> list[Path]:
    """Those that this rank is to sync and hash."""
    group = strategy.group
    group.wait_for_all()
    seen: list[Any] = [None] * group.size
    dist.all_gather_object(seen, [path for path in draft.rglob("*") if path.is_file()])
    # Each file goes to a rank that has seen it, and surely the one that wrote it has.
    holders = {path: [rank for rank, listed in enumerate(seen) if path in listed] for listed in seen for path in listed}
    return [path for number, (path, ranks) in enumerate(holders.items()) if ranks[number % len(ranks)] == group.rank]


def _write_configs(folder: Path, strategy: Strategy, network: PreTrainedModel) -> None:
    recipe = strategy.spec.recipe
    if recipe.chat_template:
        (folder / TEMPLATE_FILE).write_text(recipe.chat_template, encoding="utf-8")
    if network.can_generate():
        network.generation_config.save_pretrained(folder)
    if recipe.adapter:
        adapter: Any = copy.deepcopy(strategy.model.active_peft_config)
        adapter.inference_mode = True
        adapter.target_modules = recipe.adapter.targets  # peft shortens a long list, and may then read more into it.
        adapter.save_pretrained(folder)
        if strategy.spec.data.labels:  # An adapter's folder cannot have a config.json, where they would otherwise be.
            (folder / LABELS_FILE).write_text(json.dumps(strategy.spec.data.labels, indent=2))
        return
    config: Any = copy.deepcopy(network.config)
    config.architectures, config.dtype = [type(network).__name__], "float32"
    if (tied := _is_tied(network)) is not None:
        config.tie_word_embeddings = tied  # Or loading would overwrite one with the other, or make up a head.
    config.save_pretrained(folder)
    if network.is_remote_code():
        custom_object_save(network, folder, config=config)


def _stop_token(strategy: Strategy, network: PreTrainedModel) -> int | None:
    return strategy.spec.recipe.stop_token_id if network.can_generate() else None


def _is_tied(network: Any) -> bool | None:
    head = network.get_output_embeddings()
    return None if head is None else head.weight is network.get_input_embeddings().weight


def _embedding_rows(network: Any) -> int:
    weight = network.get_input_embeddings().weight
    return int(getattr(weight, "ds_shape", weight.shape)[0])


def _loading(run: RunFolder, strategy: Strategy, network: PreTrainedModel, inheritance: Inheritance) -> Loading:
    adapter, config = strategy.spec.recipe.adapter, cast(Any, network.config)
    return Loading(
        auto_class=task_class(strategy.spec.config.task_spec).auto_class_in(strategy.spec).__name__,
        generates=network.can_generate(),
        grown_rows=_embedding_rows(network) if hasattr(network, "embeddings_were_added") else None,
        labels=list(config.id2label.values()) if adapter and adapter.new_modules else [],
        new_modules=adapter.new_modules if adapter else [],
        unquantized=adapter.unquantized if adapter else [],
        pad_token_id=getattr(config.get_text_config(), "pad_token_id", None),
        problem_type=getattr(config, "problem_type", None) if strategy.spec.config.task_spec.has_new_head else None,
        published=strategy.spec.recipe.published,
        takes_pairs="text_pair" in strategy.spec.data.columns,
        base_class=inheritance.base_class,
        unused=inheritance.unused,
        trained_on_images=bool(strategy.spec.data.rows_with_images),
        has_processor=bool(inheritance.base_class)
        and any((run.base_model / TOKENIZER_FOLDER).glob("*processor_config.json")),
    )


def _live_model(
    run: RunFolder, strategy: Strategy, network: PreTrainedModel, step: int, inheritance: Inheritance
) -> LiveModel:
    spec = strategy.spec
    return LiveModel(
        embedding_rows=_embedding_rows(network),
        tied=_is_tied(network),
        stop_token_id=_stop_token(strategy, network),
        updated=_was_updated(run, step),
        base=None if spec.config.model.from_scratch else spec.model,
        began_at=spec.created_at,
        keeps_base=inheritance.is_whole,
        may_be_infinite=inheritance.may_be_infinite,
    )


def _was_updated(run: RunFolder, step: int) -> bool:
    """The answer nearly always lies in the first few events, so the rest are not read."""
    with run.events_file.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # Another kind of event, or half a line.
                event = StepMetrics.model_validate_json(line)
                if event.step <= step and event.updated and event.learning_rate and event.grad_norm:
                    return True
    return False


def _gathered(strategy: Strategy, tensors: Tensors) -> Tensors:
    """Whole tensors in rank 0's memory, and nothing on the other ranks."""
    gathered = {}
    for name, tensor in tensors.items():
        whole = strategy.whole(tensor)
        if strategy.group.rank == 0:
            gathered[name] = whole.cpu().contiguous()
    return gathered


def _adapter_tensors(strategy: Strategy, network: PreTrainedModel) -> Tensors:
    """What was trained; and embeddings that were given more rows, since the base model lacks those."""
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    grown = [layer.weight for layer in layers if layer is not None and hasattr(network, "embeddings_were_added")]
    named = strategy.model.named_parameters(remove_duplicate=False)
    return {name: value for name, value in named if value.requires_grad or any(value is weight for weight in grown)}


def _embedding_names(strategy: Strategy, network: PreTrainedModel) -> list[str]:
    """Every name of the input embeddings and the output head, which an adapter holds if they grew or were trained."""
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    own = {id(getattr(layer, part, None)) for layer in layers for part in ("weight", "bias")}
    named = strategy.model.named_parameters(remove_duplicate=False)
    return [name for name, value in named if id(value) in own and not is_spare_copy(name)]


def _adapter_files(strategy: Strategy, network: PreTrainedModel) -> Iterator[tuple[str, Tensors]]:
    from peft import get_peft_model_state_dict

    if tensors := _gathered(strategy, _adapter_tensors(strategy, network)):
        named = get_peft_model_state_dict(strategy.model, tensors, save_embedding_layers=False)
        # peft leaves out the base model's own tensors. Each is a copy, since tied ones share their memory.
        named |= {name: tensors[name].clone() for name in _embedding_names(strategy, network) if name in tensors}
        yield ADAPTER_FILE, named


def _distinct_tensors(network: PreTrainedModel) -> Tensors:
    """Tied weights once. They are told by being one object, since sharing memory does not make two weights one."""
    first: dict[int, tuple[str, Tensor]] = {}
    state = network.state_dict(keep_vars=True)
    followers = getattr(network, "all_tied_weights_keys", None) or {}
    for name in sorted(state, key=lambda name: name in followers):
        first.setdefault(id(state[name]), (name, state[name]))
    return dict(first.values())


def _model_files(
    strategy: Strategy,
    network: PreTrainedModel,
    inheritance: Inheritance,
    inherited: dict[str, Deferred],
    added: set[str],
) -> Iterator[tuple[str, Tensors]]:
    """`added` gains the names of what is stored beyond the model's own tensors: copies, and what loading drops."""
    shards: list[tuple[Tensors, list[str]]] = [({}, [])]
    filled, previous = 0, ""
    for name, tensor in _distinct_tensors(network).items():
        # A module's tensors stay together, since converting them to their published names can join them.
        module = name.rpartition(".")[0]
        if filled >= SHARD_BYTES and module != previous:
            shards.append(({}, []))
            filled = 0
        shards[-1][0][name] = tensor
        filled, previous = filled + whole_size(tensor) * tensor.element_size(), module
    for name in (name for name in inherited if name not in inheritance.places):
        if filled >= SHARD_BYTES:
            shards.append(({}, []))
            filled = 0
        shards[-1][1].append(name)
        filled += inherited[name].nbytes

    tied, written = _tied_in_base(network, inheritance), set[str]()
    for number, (shard, dropped) in enumerate(shards, 1):
        tensors = _gathered(strategy, shard)
        if strategy.group.rank == 0:
            stored = _as_stored(network, tensors, inheritance)
            stored |= {name: copy_of(inherited[name]) for name in stored.keys() & inheritance.places & inherited.keys()}
            copies = {twin: tensors[name].clone() for name in tensors.keys() & tied for twin in tied[name]}
            beyond = _as_stored(network, copies, inheritance) | {name: copy_of(inherited[name]) for name in dropped}
            written.update(stored)
            beyond = {name: tensor for name, tensor in beyond.items() if name not in written}
            added.update(beyond)
            suffix = f"-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else ""
            yield f"model{suffix}.safetensors", stored | beyond


def _tied_in_base(network: PreTrainedModel, inheritance: Inheritance) -> dict[str, list[str]]:
    """For each of the model's tensors, its other names under which the base stores it too."""
    first = {id(tensor): name for name, tensor in _distinct_tensors(network).items()}
    stored, tied = set(inheritance.places.values()), defaultdict(list)
    for name, tensor in network.state_dict(keep_vars=True).items():
        if name in stored and first.get(id(tensor), name) != name:
            tied[first[id(tensor)]].append(name)
    return tied


def _as_stored(network: PreTrainedModel, tensors: Tensors, inheritance: Inheritance) -> Tensors:
    """Under the base's names. transformers undoes what it converted in loading, but not a prefix that it added."""
    names, prefix = inheritance.places, f"{network.base_model_prefix}."
    by_place = {place: name for name, place in names.items()}
    stored = {}
    for name, tensor in revert_weight_conversion(network, tensors).items():
        known = (each for each in (name, name.removeprefix(prefix), prefix + name) if each in names)
        is_own = tensor is tensors.get(name)
        # Converted tensors can be views of one another, which safetensors refuses.
        stored[next(known, by_place.get(name, name) if is_own else name)] = (
            tensor if is_own else tensor.clone(memory_format=torch.contiguous_format)
        )
    return stored


def _require_every_value(folder: Path, strategy: Strategy, network: PreTrainedModel, added: Collection[str]) -> None:
    live = _adapter_tensors(strategy, network) if strategy.spec.recipe.adapter else _distinct_tensors(network)
    expected = sum(map(whole_size, live.values()))
    stored = [item for file in folder.glob("*.safetensors") for item in stored_tensors(file).items()]
    found = sum(math.prod(tensor.shape) for name, tensor in stored if name not in added)
    if found != expected:
        raise TrainwrightError(
            f"The save held {found:,} values where the model has {expected:,}, so it was not published. Earlier "
            "checkpoints are whole. Please report this, with the model's name."
        )
