"""A tiny random model folder of any architecture in transformers, saved as its publisher would save it."""

import contextlib

import torch
import transformers
from transformers import AutoConfig
from transformers.models.auto import modeling_auto

from support.family_settings import PUBLISHED, TINY
from support.tiny import CHATML, make_tokenizer
from trainwright.backend.core.modeling.shrinking import random_model, shrunk_settings

# Where a model type is in both, its publisher saves the wrapper.
CLASS_NAMES = dict(
    modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
)


def family_class(model_type):
    return getattr(transformers, CLASS_NAMES[model_type])


def merged(settings, changes):
    """A change to a config inside the config keeps that one's other settings."""
    inner = {key for key, value in changes.items() if isinstance(value, dict) and isinstance(settings.get(key), dict)}
    return settings | changes | {key: merged(settings[key], changes[key]) for key in inner}


def _for_the_tokenizer(settings):
    ours = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    # Larger than the usual 0.02, so that attention is far from uniform and a fault in it shows.
    ours |= {"initializer_range": 0.1, "init_std": 0.1}
    return {
        key: _for_the_tokenizer(value) if isinstance(value, dict) else ours.get(key, value)
        for key, value in settings.items()
    }


def family_model(model_type, **changes):
    """The first shrunk copy that reads text, or else the first that can be built at all."""
    config = AutoConfig.for_model(model_type, **merged({}, PUBLISHED.get(model_type, {})))
    built, failures = [], []
    for narrow in (True, False):
        settings = _for_the_tokenizer(shrunk_settings(config.to_dict(), narrow))
        try:
            small = type(config).from_dict(merged(merged(settings, TINY.get(model_type, {})), changes))
            built.append(random_model(family_class(model_type), small))
        except Exception as error:
            failures.append(error)
            continue
        with contextlib.suppress(Exception), torch.no_grad():
            built[-1](input_ids=torch.arange(5, 25)[None], use_cache=False)
            return built[-1]
    if not built:
        raise failures[0]
    return built[0]


def make_family(folder, model_type, template=CHATML, **changes):
    """`changes` are settings of the shrunk config, such as `text_config={"tie_word_embeddings": False}`.

    The vocabulary has 384 rows. The tokenizer uses the first 330, and tokens for images and the like start at 340.
    """
    family_model(model_type, **changes).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder
