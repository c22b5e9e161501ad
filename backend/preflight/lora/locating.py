"""Finding what `model.name` names: a whole model, or a peft LoRA adapter together with its base."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import TAKEN_FILES, AdapterTensors
from trainwright.backend.checkpoints.base.identity import weights_fingerprint
from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.verify.model_files import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_FILE,
    CONFIG_FILE,
    Settings,
    read_settings,
)
from trainwright.backend.config.schema import ModelConfig
from trainwright.backend.errors import InputError, Problem, in_brief, refusal
from trainwright.backend.preflight.models import locate_model
from trainwright.backend.store.model_description import ModelSource

_KEPT = {"r", "lora_alpha", "lora_dropout", "use_dora", "use_rslora", "modules_to_save", "target_parameters"}
_TOLD_BY_TENSORS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"}
_IDLE = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "runtime_config", "eva_config", "merge_weights"),
}
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}
"""Any other way to initialise also changes the base model's weights."""
_MERGE_IT = "Merge it into its base with peft, and train the result."


@dataclass(frozen=True)
class FoundAdapter:
    source: ModelSource
    folder: Path
    settings: Settings


def locate(model: ModelConfig, to_train: bool = True) -> tuple[ModelSource, FoundAdapter | None]:
    """The model to load, and any adapter on it. One that is only to be run may have any setting that peft has."""
    try:
        source = locate_model(model)
    except InputError:
        if (folder := _adapter_folder(model)) is None:
            raise
        adapter = _read(model, folder, to_train)
        return _base(model, adapter), adapter
    if model.base:
        raise refusal(
            "model.base", f"is for an adapter, but {model.name} is a whole model. Clear it.", "model.base=null"
        )
    return source, None


def _adapter_folder(model: ModelConfig) -> Path | None:
    if (folder := Path(model.name)).is_absolute():
        return folder if (folder / ADAPTER_CONFIG_FILE).is_file() and not (folder / CONFIG_FILE).exists() else None
    from huggingface_hub import hf_hub_download, snapshot_download

    is_offered = _is_on_hub(model)  # If not, what has been downloaded is used.
    try:
        file = hf_hub_download(
            model.name, ADAPTER_CONFIG_FILE, revision=model.revision, local_files_only=not is_offered
        )
        if is_offered:
            snapshot_download(model.name, revision=Path(file).parent.name, allow_patterns=[*TAKEN_FILES])
    except (OSError, ValueError) as error:
        if not is_offered:
            return None
        # With only some of its files, it might be trained with the base's tokenizer or template.
        message = f"{model.name} is an adapter that could not be downloaded ({in_brief(error)}). Try again."
        raise refusal("model.name", message) from None
    return Path(file).parent


def _is_on_hub(model: ModelConfig) -> bool:
    """Asked once: a download would wait through all its retries again for a hub that cannot be reached."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(model.name, ADAPTER_CONFIG_FILE, revision=model.revision), timeout=3)
    except Exception:  # Which HTTP library raises it depends on huggingface_hub's version.
        return False
    return True


def _read(model: ModelConfig, folder: Path, to_train: bool) -> FoundAdapter:
    def refused(cause: str) -> InputError:
        return refusal("model.name", f"{model.name} is an adapter {cause}")

    if model.from_scratch:
        message = f"would leave the adapter {model.name} on random weights. Turn it off."
        raise refusal("model.from_scratch", message, "model.from_scratch=false")
    if not (settings := read_settings(folder / ADAPTER_CONFIG_FILE)):
        raise refused(f"whose {ADAPTER_CONFIG_FILE} cannot be read. Restore that file.")
    if (kind := settings.get("peft_type")) != "LORA":
        raise refused(f"whose peft_type is {kind!s:.40}, and only LORA is supported. Merge it into its base first.")
    for key in ("modules_to_save", "target_parameters"):
        if not isinstance(settings.get(key) or [], list):
            raise refused(f"whose {key} is not a list of names. Mend its {ADAPTER_CONFIG_FILE}.")
    if not (folder / ADAPTER_FILE).is_file():
        advice = "Pickled weights are never opened: save it as safetensors. On the hub, check the network too."
        raise refused(f"with no {ADAPTER_FILE}. {advice}")
    try:
        AdapterTensors.of(folder)
    except ValueError as error:
        raise refused(f"whose {ADAPTER_FILE} is damaged ({error}). Restore that file.") from None
    if unkept := [
        Problem("model.name", f"{model.name} sets {key} to {value!s:.80}, which training here cannot keep. {_MERGE_IT}")
        for key, value in settings.items()
        if to_train and value and key not in _KEPT | _TOLD_BY_TENSORS | _IDLE and value not in _PLAIN.get(key, ())
    ]:
        raise InputError(*unkept)
    on_hub = not Path(model.name).is_absolute()
    source = ModelSource(
        name=model.name, revision=folder.name if on_hub else None, fingerprint=weights_fingerprint(folder)
    )
    return FoundAdapter(source, folder, settings)


def _base(model: ModelConfig, adapter: FoundAdapter) -> ModelSource:
    named, revision = adapter.settings.get("base_model_name_or_path"), adapter.settings.get("revision")
    advice = "Give its base model's folder or hub id as model.base."
    recorded = None
    with contextlib.suppress(InputError):  # An adapter of ours knows its base by content, wherever that has moved.
        recorded = read_recorded(adapter.folder).base
    if recorded and recorded.fingerprint and (not model.base or Path(model.base).is_absolute()):
        try:
            named = str(find_base(recorded, adapter.folder, Path(model.base) if model.base else None))
        except NoBaseError as error:
            raise refusal(
                "model.base", f"{model.name} cannot be used, since {error}, or give its folder here."
            ) from None
    elif model.base and model.base != named:
        named, revision = model.base, None
    if not isinstance(named, str) or not named:
        raise refusal("model.base", f"is missing, and the adapter {model.name} names no base model. {advice}")
    name = str(Path(named).absolute()) if (Path(named) / CONFIG_FILE).is_file() else named
    try:
        return locate_model(
            ModelConfig(name=name, revision=revision if isinstance(revision, str) and revision else None)
        )
    except InputError as error:
        raise refusal("model.base", f"the adapter's base cannot be used: {error.problems[0].message}") from None
