"""Whether vLLM, given an adapter and its base, would serve the model that was trained.

It refuses some adapters. It loads others without an error, and leaves out the layers that it does not adapt.
"""

import re
from pathlib import Path

from trainwright.backend.checkpoints.base.adapter import AdapterTensors
from trainwright.backend.checkpoints.base.lineage import LINEAGE_FILE, Lineage, is_hidden
from trainwright.backend.checkpoints.outputs import OUTPUTS_FILE, Recorded
from trainwright.backend.checkpoints.serving.engines import VLLM_RANKS
from trainwright.backend.checkpoints.verify.base_model import base_folder
from trainwright.backend.checkpoints.verify.caveats import has_towers
from trainwright.backend.checkpoints.verify.model_files import CONFIG_FILE, Settings, read_settings
from trainwright.backend.store.files import read_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.units import listed

_SETTINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "biases",
    "layer_replication": "replicated layers",
    "alora_invocation_tokens": "activated LoRA",
}
_BLOCK = re.compile(r"\.\d+\.")
_ROUTED = re.compile(r"\.(experts|router)(\.|$)|\.gate$")
_LANGUAGE_MODEL = re.compile(r"(^|\.)(language_model|text_model)\.")


def rank_of(tensors: AdapterTensors) -> int:
    return max((parts["lora_A.weight"][0] for parts in tensors.lora.values() if "lora_A.weight" in parts), default=1)


def vllm_obstacle(folder: Path, recorded: Recorded, settings: Settings, tensors: AdapterTensors) -> str | None:
    """In words. `settings` are the adapter's."""
    if found := _unsupported(recorded, settings, tensors):
        return f"This adapter has {listed(found)}, which vLLM would refuse or might leave out."
    if (rank := rank_of(tensors)) > VLLM_RANKS[-1]:
        return f"This adapter's rank is {rank:,}, and vLLM takes at most {VLLM_RANKS[-1]}."
    if recorded.quantize != "none" or recorded.loading.published:
        return "This adapter was trained on a quantized base, whose weights vLLM may not compute with in the same way."
    if recorded.base is None or _is_on_a_result(folder, recorded.base):
        return "This adapter's base is the result of another run. On the original model it would give other outputs."
    if not (recorded.loading.base_class or _names_a_text_model(recorded.base)):
        return "This adapter may not fit the class that its base names, on which it would then change nothing."
    return None


def _unsupported(recorded: Recorded, settings: Settings, tensors: AdapterTensors) -> list[str]:
    layers = tensors.lora
    holds = {words: settings.get(key) for key, words in _SETTINGS.items()} | {
        "embeddings of its own": tensors.whole and not settings.get("modules_to_save"),
        "LoRA on experts or routers": settings.get("target_parameters") or any(map(_ROUTED.search, layers)),
        "LoRA on a head or projection outside the model's blocks": not all(map(_BLOCK.search, layers)),
        "LoRA outside the language model": _has_towers(recorded) and not all(map(_LANGUAGE_MODEL.search, layers)),
    }
    return [words for words, found in holds.items() if found]


def _has_towers(recorded: Recorded) -> bool:
    return recorded.loading.has_processor or recorded.loading.auto_class != "AutoModelForCausalLM"


def _is_on_a_result(folder: Path, base: ModelSource) -> bool:
    if not (folder / LINEAGE_FILE).exists():  # Earlier releases kept none.
        return is_hidden(base.name) or (Path(base.name).is_absolute() and Path(base.name, OUTPUTS_FILE).exists())
    lineage = read_record(folder / LINEAGE_FILE, Lineage)
    return lineage.model_copy(update={"stages": lineage.stages[:-1]}).of_base.parent is not None


def _names_a_text_model(base: ModelSource) -> bool:
    """Earlier releases recorded no class, and trained some models with towers under other names than a server's."""
    folder = base_folder(base.name, base.revision)
    config = (read_settings(folder / CONFIG_FILE) if folder else None) or {}
    named = config.get("architectures")
    return (
        isinstance(named, list) and any(str(each).endswith("ForCausalLM") for each in named) and not has_towers(config)
    )
