"""Describing a model without loading its weights, and exporting its tokenizer, for the layers that have no torch."""

import copy
import inspect
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig, AutoTokenizer

from trainwright.backend.checkpoints.base.adapter import (
    ADAPTER_FOLDER,
    PROCESSOR_FILES,
    AdapterTensors,
    has_tokenizer,
    head_labels,
)
from trainwright.backend.checkpoints.base.agreement import TEMPLATE_FILE
from trainwright.backend.checkpoints.base.files import carry_side_files
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.config.tasks import TASKS, TaskName
from trainwright.backend.core.kernels.ops.norm import norms_that_keep_outputs
from trainwright.backend.core.modeling.classes import auto_class_of, language_model, parameters_in, towers
from trainwright.backend.core.modeling.embeddings import embedding_weights, fit_embeddings
from trainwright.backend.core.modeling.layers import linear_layers, lone_matrices, routing_of
from trainwright.backend.core.modeling.processor import SettingError
from trainwright.backend.core.modeling.transformers_internals import (
    class_loaded_by,
    supports_sdpa,
    without_named_kernels,
)
from trainwright.backend.core.modeling.trial import architecture_obstacle
from trainwright.backend.core.modeling.weights.published import published_form
from trainwright.backend.core.save.inheritance import describe_contents
from trainwright.backend.core.tasks import task_class
from trainwright.backend.core.workers.image_support import describe_images
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.preflight.models import Described
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import (
    DESCRIPTION_FILE,
    TOKENIZER_FOLDER,
    Linear,
    ModelDescription,
    lies_in,
)
from trainwright.backend.workers import send

# Configs have several names for each of these. They feed only the memory estimate.
_ACTIVATION_KEYS = ("dense_act_fn", "hidden_activation", "hidden_act", "activation_function", "activation")
_ATTENTION_DROPOUT_KEYS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "dropout_rate")
_WHOLE_SCORE_KEYS = ("attn_logit_softcapping", "relative_attention_num_buckets")


class _UnsuitedError(TrainwrightError):
    """The architecture cannot be trained rightly, whatever is done to its files."""


class _WrongTaskError(TrainwrightError):
    """The model would suit another task."""


def _has_lean_norms(model: nn.Module, layers: int, width: int) -> bool:
    norms = {each for each in model.modules() if "Norm" in type(each).__name__ and _count(each) >= width}
    lean = norms & norms_that_keep_outputs(model)
    return len(lean) >= 2 * layers and len(norms - lean) <= 1


def _inner_norm_values(model: Any, outside: Collection[str], layers: int, width: int) -> int:
    total = 0
    for name, weight in model.named_parameters():
        path, _, kind = name.rpartition(".")
        if kind == "weight" and "Norm" in type(model.get_submodule(path)).__name__ and not lies_in(path, outside):
            owner, _, leaf = path.rpartition(".")
            # `q_norm` may have the weight of one head, but it takes all that `q_proj` gives.
            projection = getattr(model.get_submodule(owner), f"{leaf.partition('_')[0]}_proj", None)
            total += getattr(projection, "out_features", weight.numel())
    return max(0, total - (2 * layers + 1) * width)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _heads(model: Any) -> dict[str, nn.Module]:
    """What lies outside the model's body."""
    output = model.get_output_embeddings() or language_model(model).get_output_embeddings()
    if output in set(model.base_model.modules()):  # T5 has no wrapper around its body, and Llama 4's head is in it.
        return {name: module for name, module in model.named_modules() if module is output}
    children = model.named_children() if model.base_model is not model else ()
    return {name: child for name, child in children if child is not model.base_model and _count(child)}


def _shared_short_names(model: nn.Module, linears: list[Linear]) -> list[str]:
    names = {linear.name for linear in linears}
    others = {name.rpartition(".")[2] for name, _ in model.named_modules() if name not in names}
    return sorted(others & {name.rpartition(".")[2] for name in names})


def _target_frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    framed = tokenizer(text_target="a", return_special_tokens_mask=True)
    content = [at for at, special in enumerate(framed.special_tokens_mask) if not special]
    return framed.input_ids[: content[0]], framed.input_ids[content[-1] + 1 :]


def _tokenizer(source: ModelConfig, adapter: Path, config: Any) -> Any:
    """An adapter's own, if it has one. It may also bring only a template."""
    trust = source.trust_remote_code
    if has_tokenizer(adapter):
        named = {} if (adapter / "tokenizer_config.json").exists() else {"config": config}
        tokenizer: Any = AutoTokenizer.from_pretrained(adapter, trust_remote_code=trust, **named)
    else:
        tokenizer = AutoTokenizer.from_pretrained(source.name, revision=source.revision, trust_remote_code=trust)
    if (adapter / TEMPLATE_FILE).exists():
        tokenizer.chat_template = (adapter / TEMPLATE_FILE).read_text(encoding="utf-8")
    return tokenizer


def _embedding_rows(network: Any, held: dict[str, list[int]], tokens: int) -> int | None:
    """Those of the embeddings that an adapter holds."""
    weights = embedding_weights(network)
    names = (name for name, value in network.named_parameters(remove_duplicate=False) if name in held)
    rows = next((held[name][0] for name in names if any(network.get_parameter(name) is each for each in weights)), None)
    if rows and rows < tokens:
        raise TrainwrightError(f"the adapter's embeddings have {rows:,} rows, but the tokenizer has {tokens:,} tokens")
    return rows


def describe(folder: Path, task: TaskName, source: ModelConfig) -> None:
    trust = source.trust_remote_code
    config = without_named_kernels(
        AutoConfig.from_pretrained(source.name, revision=source.revision, trust_remote_code=trust)
    )
    spec = TASKS[task]
    kind, stored_bytes = task_class(spec), getattr(config.dtype, "itemsize", 4)
    if obstacle := kind.obstacle(config):
        raise _WrongTaskError(f"it is a {config.model_type} model, but {task} {obstacle}")
    auto_class = auto_class_of(config, kind.auto_class)
    if not (class_loaded_by(auto_class, config) or getattr(config, "auto_map", None)):
        lack = f"transformers has no {auto_class.__name__} for it, which {task} needs"
        raise _UnsuitedError(f"it is a {config.model_type} model, and {lack}")
    adapter = folder / ADAPTER_FOLDER
    held = AdapterTensors.of(adapter).whole if adapter.exists() else {}
    tokenizer = _tokenizer(source, adapter, config)
    tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)
    if not (folder / TOKENIZER_FOLDER / "tokenizer.json").exists() or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise TrainwrightError("it has no tokenizer that can be saved as tokenizer.json")
    if spec.head == "masked_lm" and tokenizer.mask_token is None:
        raise TrainwrightError(f"its tokenizer has no mask token, which {task} needs")

    # Before `skeleton` and the first target, which change them.
    saved_labels = [str(name) for _, name in sorted(config.id2label.items())]
    has_target = spec.head == "seq2seq_lm"
    assumes_language = has_target and hasattr(tokenizer, "tgt_lang") and tokenizer.tgt_lang is None

    def skeleton(labels: int) -> Any:
        with torch.device("meta"):
            config.num_labels = labels
            network = auto_class.from_config(copy.deepcopy(config), trust_remote_code=trust)
            fit_embeddings(network, len(tokenizer), _embedding_rows(network, held, len(tokenizer)))
        return network

    model, text = skeleton(2), config.get_text_config()
    if not (hasattr(text, "num_hidden_layers") and hasattr(text, "hidden_size")):
        raise _UnsuitedError(f"it is a {config.model_type} model, whose config gives no one depth and width")
    if spec.head == "causal_lm" and (obstacle := architecture_obstacle(model)):
        raise _UnsuitedError(f"it is a {config.model_type} model, and {obstacle}")
    per_label = _count(skeleton(3)) - _count(model) if spec.has_new_head else 0
    outside = {name: sum(each.numel() for each in parameters_in(model, [name])) for name in towers(model)}
    heads = {name: child for name, child in _heads(model).items() if name not in outside}
    positions = getattr(text, "max_position_embeddings", None)
    if positions and spec.adds_special_tokens and not spec.generates:  # RoBERTa's first two positions cannot be used.
        positions = min(positions, tokenizer.model_max_length)
    linears = linear_layers(model, heads, outside)
    last = [each.name for each in linears if each.is_head][-1:] if spec.has_new_head else []
    own_head = next((held[name] for each in last if (name := f"{each}.weight") in held), None)
    saved_labels = saved_labels if type(model).__name__ in (config.architectures or ()) else []
    for file in adapter.glob(PROCESSOR_FILES):
        shutil.copyfile(file, folder / TOKENIZER_FOLDER / file.name)
    side_files = carry_side_files(source.name, source.revision, folder / TOKENIZER_FOLDER)
    describe_contents(folder, model, source, spec, side_files)
    # After the base's side files have been copied into the folder: it writes model.processor_kwargs into them.
    support = describe_images(folder / TOKENIZER_FOLDER, model, bool(outside), source)
    template, embeddings = support.chat_template or tokenizer.chat_template, embedding_weights(model)
    description = ModelDescription(
        architecture=type(model).__name__,
        parameters=_count(model) - 2 * per_label,
        head_modules=list(heads),
        head_parameters=sum(map(_count, heads.values())) - 2 * per_label,
        parameters_per_label=per_label,
        layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        heads=getattr(text, "num_attention_heads", None) or 0,
        lean_norms=_has_lean_norms(model, text.num_hidden_layers, text.hidden_size),
        activation=str(next(filter(None, (getattr(text, key, None) for key in _ACTIVATION_KEYS)), "")),
        hidden_dropout=any(isinstance(each, nn.Dropout) and each.p > 0 for each in model.modules())
        or bool(getattr(text, "dropout", 0)),
        attention_dropout=any(getattr(text, key, 0) for key in _ATTENTION_DROPOUT_KEYS),
        whole_scores=not supports_sdpa(model) or any(getattr(text, key, None) for key in _WHOLE_SCORE_KEYS),
        stored_bytes=stored_bytes,
        tokenizer_bytes=(folder / TOKENIZER_FOLDER / "tokenizer.json").stat().st_size,
        embedding_rows=len(model.get_input_embeddings().weight),
        plain_embedding=type(model.get_input_embeddings()) is nn.Embedding,
        embedding_name=next(name for name, value in model.named_parameters() if value is embeddings[0]),
        embedding_parameters=sum(weight.numel() for weight in embeddings),
        max_positions=positions,
        linears=linears,
        fused_experts=any(each.ndim == 3 and "experts" in name for name, each in model.named_parameters()),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        head_labels=head_labels(adapter, own_head[0]) if own_head else saved_labels if spec.has_new_head else [],
        head_owner="the adapter" if own_head else "the base model",
        token_types="token_type_ids" in tokenizer.model_input_names
        and "token_type_ids" in inspect.signature(model.forward).parameters,
        truncates_left=tokenizer.truncation_side == "left",
        target_frame=_target_frame(tokenizer) if has_target else None,
        assumed_language=tokenizer.src_lang if assumes_language else None,
        auto_class=auto_class.__name__,
        towers=outside,
        image_support=support,
        published=published_form(source.name, model, outside),
        matrices=lone_matrices(model, outside),
        inner_norm_values=_inner_norm_values(model, outside, text.num_hidden_layers, text.hidden_size),
        routing=routing_of(model, outside),
        other_layers=_shared_short_names(model, linears),
    )
    write_record(folder / DESCRIPTION_FILE, description)


def main(folder: str, task: TaskName, model: str) -> None:
    try:
        describe(Path(folder), task, ModelConfig.model_validate_json(model))
    except SettingError as error:
        send(Described(obstacle=str(error), key="model.processor_kwargs"))
        raise SystemExit(str(error)) from None
    except Exception as error:
        cause = "it needs model.trust_remote_code" if "trust_remote_code" in str(error) else str(error).strip()
        if isinstance(error, ImportError):  # Its later lines say what to install.
            cause = " ".join(cause.split()).partition(" Please note")[0]
        cause = cause.partition("\n")[0].rstrip(".") or type(error).__name__
        wrong_task, unsuited = isinstance(error, _WrongTaskError), isinstance(error, _UnsuitedError)
        send(Described(obstacle=cause, wrong_task=wrong_task, unsuited=unsuited))
        raise SystemExit(cause) from None  # Earlier releases read it from standard error.
    send(Described())
