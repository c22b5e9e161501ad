"""Loads tensors that have names and shapes but no values, on the meta device, and says how they fit the model.

transformers and peft do the renaming and converting, so whatever they would load is accepted.
"""

import json
import re
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedModel

from trainwright.backend.checkpoints.verify.architecture import Fit, FitRequest, Narrow, Tie
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, Settings, plain_name
from trainwright.backend.core.modeling.classes import auto_class_of
from trainwright.backend.core.modeling.peft_internals import as_loaded, auto_class_for
from trainwright.backend.core.modeling.transformers_internals import load_on_meta, meta_device_safe_creation_ops
from trainwright.backend.workers import receive, send

_PEFT_PREFIX = "base_model.model."
# Each of these can make a library import or fetch code that the config names, and none changes a tensor's shape.
_NAMES_CODE = re.compile(r"auto_map|_?(attn|experts)_implementation\w*|megatron_\w+")


class _NoAnswerError(Exception):
    """Carries the reason to `dry_load`."""

    def __init__(self, fit: Fit) -> None:
        self.fit = fit


def dry_load(question: FitRequest) -> Fit:
    tensors = {name: torch.empty(shape, device="meta") for name, shape in question.shapes.items()}
    try:
        _require_known_type(question.config, is_own=question.adapter is None)
        with warnings.catch_warnings(action="ignore"):
            if question.adapter is not None:
                return _fit_adapter(question.config, question.adapter, tensors)
            fit = _fit_model(question.config, tensors)
            fit.generation_fault = _generation_fault(question.generation or {})
            return fit
    except _NoAnswerError as error:
        return error.fit


def _generation_fault(settings: Settings) -> str | None:
    try:
        transformers.GenerationConfig.from_dict(dict(settings))
    except (ValueError, TypeError) as error:
        return " ".join(str(error).split())[:300].rstrip(".")
    return None


@contextmanager
def _on_meta() -> Iterator[None]:
    try:
        with torch.device("meta"), meta_device_safe_creation_ops():
            yield
    except Exception as error:  # A config can be wrong in any way.
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        # A missing library, a download, or a step that needs real values says nothing against the folder.
        if isinstance(error, ImportError | OSError | NotImplementedError) or "meta tensor" in cause:
            raise _NoAnswerError(Fit(obstacle=f"it cannot be built here ({cause})")) from None
        raise _NoAnswerError(Fit(unbuildable=cause)) from None


def _without_code(settings: Any) -> Any:
    if not isinstance(settings, dict):
        return settings
    return {key: _without_code(value) for key, value in settings.items() if not _NAMES_CODE.fullmatch(key)}


def _require_known_type(settings: Settings, is_own: bool) -> None:
    """An adapter is not to blame for its base's config."""
    kind = settings.get("model_type")
    if isinstance(kind, str) and kind in CONFIG_MAPPING:
        return
    # A model that is newer than transformers would name a new class too.
    if is_own and "auto_map" not in settings and (known := _declared_class(settings)):
        cause = f"its model_type is {kind}, but that of {known.__name__} is {known.config_class.model_type}"
        raise _NoAnswerError(Fit(unbuildable=cause))
    raise _unknown(settings, f"the model type {kind}" if kind else "a config without a model_type")


def _declared_class(settings: Settings) -> Any:
    with suppress(_NoAnswerError):
        return _model_class(settings)
    return None


def _require_body(settings: Settings, tensors: dict[str, Tensor]) -> None:
    """The Auto classes go by the model_type alone. Unless the config names a class of that type, try its body."""
    config, declared = _config(AutoConfig, settings), _declared_class(settings)
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    agrees = declared is None or any(isinstance(part, declared.config_class or object) for part in parts)
    if (settings.get("architectures") and agrees) or settings.get("quantization_config"):
        return
    if type(config) not in transformers.MODEL_MAPPING:
        return
    body = _build(AutoModel, settings)
    needed = len(body.state_dict())
    report, _ = load_on_meta(body, dict(tensors))
    # Only a gross lack counts, since a model with a head may leave out a part of the body, such as the pooler.
    if report.mismatched_keys or len(report.missing_keys) > needed / 2:
        unfit = len(report.mismatched_keys) + len(report.missing_keys)
        cause = f"it describes a {type(body).__name__}, but {unfit:,} of its {needed:,} tensors are not stored so"
        raise _NoAnswerError(Fit(unbuildable=cause))


def _model_class(settings: Settings, name: object = None) -> Any:
    declared = settings.get("architectures")
    name = name or (declared[0] if isinstance(declared, list) and declared else None)
    if not name:
        raise _NoAnswerError(Fit(obstacle="config.json names no architecture"))
    found = getattr(transformers, str(name), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise _unknown(settings, str(name))
    return found


def _unknown(settings: Settings, what: str) -> _NoAnswerError:
    if "auto_map" in settings:
        return _NoAnswerError(Fit(obstacle="it is defined by code that comes with the model, which is never run"))
    return _NoAnswerError(Fit(obstacle=f"transformers {transformers.__version__} does not know {what}"))


def _config(kind: Any, settings: Settings, **changes: Any) -> Any:
    """Through a file, since transformers brings old settings up to date only in reading one."""
    with tempfile.TemporaryDirectory() as folder, _on_meta():
        Path(folder, CONFIG_FILE).write_text(json.dumps(_without_code(settings)))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False, **changes)
        own = getattr(kind, "config_class", None) or type(config)
        # The text half of a model that also sees images takes its own part of the config.
        return config if isinstance(config, own) else own.from_pretrained(folder, **changes)


def _build(kind: Any, settings: Settings, **changes: Any) -> Any:
    config = _config(kind, settings, **changes)
    with _on_meta():
        return kind(config) if issubclass(kind, PreTrainedModel) else kind.from_config(config, trust_remote_code=False)


def _fit_model(settings: Settings, tensors: dict[str, Tensor]) -> Fit:
    if "auto_map" not in settings:
        _require_body(settings, tensors)
    kind = _model_class(settings)
    if settings.get("quantization_config"):
        return Fit(obstacle="the weights are quantised, which gives them other names and shapes")
    model = _build(kind, settings)
    needed, rows = model.state_dict(keep_vars=True), _embedding_rows(model)
    groups = _shared(needed)
    report, places = load_on_meta(model, tensors)
    missing = _still_missing(report.missing_keys, groups) - report.conversion_errors.keys()

    body = model.base_model_prefix + "." if model.base_model is not model else ""
    # The head of a tied model is its embeddings, which belong to the body.
    tied_to_body = {name for group in groups if any(each.startswith(body) for each in group) for name in group}
    head = {name for name in missing if not name.startswith(body)} - tied_to_body
    # One that differs from a needed name only in its numbers belongs to a layer that the config does not have.
    patterns = {_unnumbered(name) for name in needed}
    spare = {
        name for name in report.unexpected_keys if _unnumbered(name) in patterns or _unnumbered(body + name) in patterns
    }
    spare -= _predicting_ahead(settings, spare)
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False) if ".running_" not in name}
    # T5 is tied whatever its config says, and lets a stored head that differs untie it.
    untied = _config(kind, settings | {"tie_word_embeddings": False})
    return Fit(
        architecture=kind.__name__,
        missing=sorted(missing - head),
        missing_head=sorted(head),
        misshapen={name: (list(found), list(wanted)) for name, found, wanted in report.mismatched_keys},
        unjoinable=sorted(report.conversion_errors),
        surplus=sorted(spare),
        unused=[name for name, place in places.items() if place not in needed and place not in spare],
        buffers=[name for name, place in places.items() if place in buffers],
        ties=[] if getattr(untied, "tie_word_embeddings", False) else _ties(groups, places),
        embedding_rows=rows,
        chats=_chats(model),
    )


def _predicting_ahead(settings: Settings, names: Collection[str]) -> set[str]:
    """Those of the layers for multi-token prediction, which a config declares and transformers does not build."""
    text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
    counts = [value for key, value in text.items() if re.search("(nextn|mtp).*layers", key) and isinstance(value, int)]
    if not counts or not isinstance(first := text.get("num_hidden_layers"), int):
        return set()
    numbers = {name: re.search(r"layers\.(\d+)\.", name) for name in names}
    return {name for name, number in numbers.items() if number and 0 <= int(number[1]) - first < max(counts)}


def _unnumbered(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "#", name)


def _shared(state: dict[str, Tensor]) -> list[list[str]]:
    names = defaultdict(list)
    for name, tensor in state.items():
        names[id(tensor)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _still_missing(missing: Collection[str], groups: list[list[str]]) -> set[str]:
    """Any one name of a tied tensor serves for all."""
    return set(missing) - {name for group in groups if any(each not in missing for each in group) for name in group}


def _ties(groups: list[list[str]], places: dict[str, str]) -> list[Tie]:
    stored = {place: name for name, place in places.items()}
    return [
        Tie(stored=[stored[name] for name in group if name in stored], absent=[n for n in group if n not in stored])
        for group in groups
    ]


def _chats(model: Any) -> bool:
    return model.can_generate() and not getattr(model.config, "is_encoder_decoder", False)


def _embeddings(model: Any) -> nn.Embedding | None:
    try:
        layer = model.get_input_embeddings()
    except (NotImplementedError, AttributeError):  # It does not read tokens.
        return None
    return layer if isinstance(layer, nn.Embedding) else None


def _embedding_rows(model: Any) -> int | None:
    layer = _embeddings(model)
    return None if layer is None else len(layer.weight)


def _fit_adapter(settings: Settings, adapter: Settings, tensors: dict[str, Tensor]) -> Fit:
    if adapter.get("peft_type") != "LORA":
        return Fit(obstacle=f"only LoRA adapters are rebuilt, and this one is {adapter.get('peft_type')}")
    if (kind := auto_class_for(str(adapter.get("task_type")))) is None:
        mapping = adapter.get("auto_mapping")
        kind = _model_class(settings, mapping.get("base_model_class") if isinstance(mapping, dict) else None)
    writes_text = kind is AutoModelForCausalLM or (issubclass(kind, PreTrainedModel) and kind.can_generate())
    if not writes_text or (served := auto_class_of(_config(AutoConfig, settings))) is AutoModelForCausalLM:
        return _fit_on(_base_for(kind, settings, tensors), adapter, tensors)
    # Whichever class made it, a server puts it on the one that the base's config names.
    whole = _base_for(served, settings, tensors)
    with suppress(_NoAnswerError):
        part = _base_for(kind, settings, tensors)
        narrow = None if type(part.config) is type(whole.config) else _widened(part, whole, served, tensors)
        if narrow and not (fit := _fit_on(part, adapter, tensors)).surplus:
            return fit.model_copy(update={"narrow": narrow})
    return _fit_on(whole, adapter, tensors)


def _widened(part: Any, whole: Any, served: Any, tensors: dict[str, Tensor]) -> Narrow | None:
    """None if the adapter's names need no change, or belong neither to the language model's body nor to its head."""
    here, there = ({module: f"{name}." for name, module in model.named_modules()} for model in (part, whole))
    bodies = [child for child in part.children() if isinstance(child, PreTrainedModel)]
    pairs = [(body, module) for body in bodies for module in there if type(module) is type(body)]
    pairs.append((part.get_output_embeddings(), whole.get_output_embeddings()))
    prefixes = {
        _PEFT_PREFIX + here[old]: _PEFT_PREFIX + there[new] for old, new in pairs if old in here and new in there
    }
    names = {
        name: new + name.removeprefix(old) for name in tensors for old, new in prefixes.items() if name.startswith(old)
    }
    if len(names) != len(tensors) or all(old == new for old, new in names.items()):
        return None
    # By their full names, since a short one would match the towers' layers too.
    targets = sorted(
        {name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0] for name in names.values() if ".lora_" in name}
    )
    return Narrow(
        fits=type(part).__name__,
        base_class=type(whole).__name__,
        auto_class=served.__name__,
        names=names,
        settings={"target_modules": targets, "layers_to_transform": None, "layers_pattern": None, "auto_mapping": None},
    )


def _fit_on(network: Any, adapter: Settings, tensors: dict[str, Tensor]) -> Fit:
    import peft  # Two seconds that a whole model need not spend.

    rows = _embedding_rows(network)
    with _on_meta():
        # The other ways to begin an adapter read the base's values, or files that the config names.
        config = peft.LoraConfig.from_peft_type(**_without_code(adapter) | {"init_lora_weights": True})
        model = peft.get_peft_model(network, config)
    needed = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    # Beside what it needs, an adapter may hold any of the base's tensors: embeddings that grew or were trained.
    state = model.state_dict(keep_vars=True)
    allowed = state | needed
    found = {plain_name(name): tensor for name, tensor in as_loaded(model, config, tensors).items()}
    missing = needed.keys() - found.keys()
    head = {name for name in missing if ".lora_" not in name and not name.endswith(".bias")}
    head |= {name for name in missing if name.removesuffix("bias") + "weight" in head}
    return Fit(
        architecture=f"this adapter on {type(network).__name__}",
        missing=sorted(missing - head),
        missing_head=sorted(head),
        misshapen={
            name: (list(tensor.shape), list(allowed[name].shape))
            for name, tensor in found.items()
            if name in allowed and tensor.shape != allowed[name].shape
        },
        surplus=sorted(found.keys() - allowed.keys()),
        ties=_ties(_shared(state), {name: name for name in tensors}),
        embedding_rows=rows,
        chats=_chats(network),
    )


def _base_for(kind: Any, settings: Settings, tensors: dict[str, Tensor]) -> Any:
    """The base as it was when the adapter was made: no config keeps its labels or its added tokens."""
    # What depends on the number of labels shows in building the model with two of them and with three.
    unlabelled = {key: value for key, value in settings.items() if key not in ("id2label", "label2id")}
    two, three = (_build(kind, unlabelled, num_labels=count).state_dict() for count in (2, 3))
    labels = [
        len(stored)
        for name in two
        if two[name].shape != three[name].shape and (stored := tensors.get(_PEFT_PREFIX + name)) is not None
        if stored.dim() and len(stored)
    ]
    network = _build(kind, unlabelled, num_labels=labels[0]) if labels else _build(kind, settings)
    layer = _embeddings(network)
    for name in (name for name, module in network.named_modules() if module is layer):
        for ending in ("weight", "base_layer.weight"):
            stored = tensors.get(f"{_PEFT_PREFIX}{name}.{ending}")
            if stored is not None and stored.dim() == 2 and len(stored) not in (0, _embedding_rows(network)):
                with _on_meta():
                    network.resize_token_embeddings(len(stored), mean_resizing=False)
                return network
    return network


def main() -> None:
    send(dry_load(receive(FitRequest)))
