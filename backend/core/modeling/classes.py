"""Which of transformers' classes a model is, and which of its parts are not the language model."""

import re
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForMultimodalLM, PreTrainedModel

from trainwright.backend.core.modeling.transformers_internals import class_loaded_by
from trainwright.backend.store.model_description import lies_in

# For a wrapper, AutoModelForCausalLM may give the whole, only the text part, or nothing.
_GENERATING = (AutoModelForImageTextToText, AutoModelForCausalLM, AutoModelForMultimodalLM)
_OTHER_SENSES = re.compile("vision|visual|image|video|audio|speech|multi_modal")


def auto_class_of(config: Any, of_task: Any = AutoModelForCausalLM) -> Any:
    """The `Auto` class that gives the class that the config names, which is the one that servers load."""
    if of_task is not AutoModelForCausalLM:
        return of_task
    own_code = getattr(config, "auto_map", None) or {}
    known = {auto: kind for auto in _GENERATING if (kind := class_loaded_by(auto, config))}
    named = [auto for auto, kind in known.items() if kind.__name__ in (config.architectures or ())]
    return next(iter([*named, *(auto for auto in _GENERATING if auto.__name__ in own_code), *known]), of_task)


def caps_attention(config: Any) -> bool:
    """transformers 5.17 would give such a model SDPA, and the cap on its attention scores would be ignored."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def language_model(network: Any) -> Any:
    """The part of a wrapper that is built from its text config. Any other model is its own."""
    text = network.config.get_text_config()
    if text is network.config:
        return network
    parts = (each for each in network.modules() if isinstance(each, PreTrainedModel) and each is not network)
    return next((each for each in parts if type(each.config) is type(text)), network)


def towers(network: Any) -> list[str]:
    """The names of the modules, and of lone parameters, that serve only images or sound: encoders and projectors."""
    language = language_model(network)
    if language is network or network.config.is_encoder_decoder:
        # No one module is its language model, so its towers are known by their names.
        if not _has_other_senses(network.config):
            return []
        found = [name for name, _ in network.named_modules() if _OTHER_SENSES.search(name.rpartition(".")[2])]
        return [name for name in found if not lies_in(name.rpartition(".")[0], found)]
    own = {language, network.get_input_embeddings(), network.get_output_embeddings()}
    if network.base_model is not network and network.get_output_embeddings() is None:
        own |= set(network.children()) - {network.base_model}  # A classifier's head.

    def beside(module: nn.Module, prefix: str) -> list[str]:
        names = [prefix + name for name, _ in module.named_parameters(recurse=False)]
        for name, child in module.named_children():
            if child not in own and next(child.parameters(), None) is not None:
                names += beside(child, f"{prefix}{name}.") if own & set(child.modules()) else [prefix + name]
        return names

    return beside(network, "")


def _has_other_senses(config: Any) -> bool:
    parts = {name: part for name in config.sub_configs if (part := getattr(config, name, None))}
    return any(_OTHER_SENSES.search(name) or _has_other_senses(part) for name, part in parts.items())


def parameters_in(network: nn.Module, parts: list[str]) -> list[nn.Parameter]:
    return [value for name, value in network.named_parameters() if lies_in(name, parts)]
