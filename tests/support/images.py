"""Tiny vision-language models with their processors' files, and chats about images that are drawn by code."""

import functools
import json
import random
from importlib.util import find_spec
from unittest.mock import patch

import transformers
from packaging.version import Version
from PIL import Image, ImageDraw

from support.families import family_model
from support.tiny import make_tokenizer, sentence
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.modeling.processor import expansions, load_processor
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.preflight.processor import ImageTokens
from trainwright.backend.store.files import building

_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_QWEN = {
    "tokens": {
        "image_token": "<|image_pad|>",
        "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>",
        "vision_end_token": "<|vision_end|>",
    },
    "marker": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {"vision_config": {"patch_size": 8, "num_position_embeddings": 16}},
    "processor": {"processor_class": "Qwen3VLProcessor"},
    "image_processor": {
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": 8,
        "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64},
    },
}
# Pixtral's processor imports one function from the torchvision backend, which the PIL backend has too.
_PIXTRAL_WITHOUT_TORCHVISION = """
import importlib, sys
package = "transformers.models.pixtral"
if not importlib.util.find_spec("torchvision"):
    sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(f"{package}.image_processing_pil_pixtral")

class TinyPixtralProcessor(importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor):
    pass
"""  # noqa: E501
WRAPPERS = {
    "idefics3": {
        "tokens": {"image_token": "<image>"},
        "more_tokens": ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
        + [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)],
        "config": {"vision_config": {"image_size": 32, "patch_size": 8}, "pad_token_id": 1},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 64},
            "max_image_size": {"longest_edge": 32},
        },
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "config": {"vision_config": {"image_size": 24, "patch_size": 8}},
        "processor": {
            "processor_class": "LlavaProcessor",
            "patch_size": 8,
            "vision_feature_select_strategy": "default",
            "num_additional_image_tokens": 1,
        },
        "image_processor": {
            "image_processor_type": "CLIPImageProcessor",
            "size": {"shortest_edge": 24},
            "crop_size": {"height": 24, "width": 24},
        },
    },
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "marker": "<start_of_image>",
        "config": {"vision_config": {"image_size": 32, "patch_size": 8}, "mm_tokens_per_image": 4},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
        "image_processor": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
    },
    "gemma4": {
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"},
        "config": {
            "vision_config": {"patch_size": 4, "pooling_kernel_size": 2, "position_embedding_size": 256},
            "text_config": {"use_bidirectional_attention": "vision"},
        },
        "processor": {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
        },
        "image_processor": {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 4,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
    },
    "qwen3_vl": _QWEN,
    "qwen3_5": _QWEN,
    "qwen2_5_vl": _QWEN
    | {"config": {"vision_config": {"patch_size": 8}}, "processor": {"processor_class": "Qwen2_5_VLProcessor"}},
    "mistral3": {
        "tokens": {"image_token": "[IMG]"},
        "more_tokens": ["[IMG_BREAK]", "[IMG_END]"],
        "config": {"vision_config": {"image_size": 64, "patch_size": 8}},
        "processor": {"processor_class": "PixtralProcessor", "patch_size": 8, "spatial_merge_size": 2},
        "image_processor": {
            "image_processor_type": "PixtralImageProcessor",
            "patch_size": 8,
            "size": {"longest_edge": 64},
        },
    },
}
# In the oldest transformers that is supported, two more processors import torchvision.
_ALL_LOAD = find_spec("torchvision") or Version(transformers.__version__) >= Version("5.27")
LOADABLE = [name for name in WRAPPERS if _ALL_LOAD or name not in ("idefics3", "gemma4")]


def make_wrapper(folder, model_type="idefics3", own_pixtral=False):
    """As publishers save them: Idefics3 and LLaVA with the older, separate files, and the others with one.

    Mistral 3's processor needs torchvision, unless it is `own_pixtral`, which needs `trust_remote_code`.
    """
    kind = WRAPPERS[model_type]
    template = _TEMPLATE.replace("MARKER", kind.get("marker", kind["tokens"]["image_token"]))
    tokenizer = make_tokenizer(template)
    tokenizer.add_tokens([*kind["tokens"].values(), *kind.get("more_tokens", ())], special_tokens=True)
    ids = {role: tokenizer.convert_tokens_to_ids(token) for role, token in kind["tokens"].items()}
    model = family_model(model_type, **kind["config"])
    for role, number in ids.items():
        for key in {f"{role}_id", f"{role}_index"} & model.config.to_dict().keys():
            setattr(model.config, key, number)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    _write(
        folder / "tokenizer_config.json", json.loads((folder / "tokenizer_config.json").read_text()) | kind["tokens"]
    )
    processor = dict(kind["processor"])
    if own_pixtral:
        (folder / "processing_tiny.py").write_text(_PIXTRAL_WITHOUT_TORCHVISION)
        processor["auto_map"] = {"AutoProcessor": "processing_tiny.TinyPixtralProcessor"}
        processor["processor_class"] = "TinyPixtralProcessor"
    if model_type in ("idefics3", "llava"):
        _write(folder / "preprocessor_config.json", kind["image_processor"])
        _write(folder / "chat_template.json", {"chat_template": template})
    else:
        processor["image_processor"] = kind["image_processor"]
    _write(folder / "processor_config.json", processor)
    return folder


def _write(path, content):
    path.write_text(json.dumps(content, indent=2))


def described(settings, cache):
    """The same settings, once their model is described in this process, which spares it one of its own."""
    config = load_config({"task": "sft", "data.train": "unused"} | settings).config
    if not (folder := description_folder(locate_model(config.model), config, cache)).exists():
        with building(folder) as draft:
            describe(draft, config.task, config.model)
    return {"task": "sft"} | settings


def processors_in_this_process():
    """Meanwhile `check` starts no process to learn an image's tokens."""
    loaded = functools.cache(load_processor)

    def ask(tokens, sizes):
        folder, placeholder, trust = tokens._arguments
        return expansions(loaded(folder, trust), placeholder, sizes)

    return patch.object(ImageTokens, "_ask", ask)


def stock_inputs(processor, folder, messages, names, prompt=False):
    """As the model's own documentation makes them."""
    text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
    opened = [[Image.open(folder / name) for name in names]] if names else None
    return processor(text=[text], images=opened, add_special_tokens=False, return_tensors="pt")


def drawn(seed, size=None):
    """Shapes on a coloured ground, in one of several sizes."""
    rng = random.Random(seed)
    width, height = size or rng.choice([(48, 48), (80, 40), (36, 70), (100, 90)])

    def colour():
        return tuple(rng.randrange(256) for _ in range(3))

    image = Image.new("RGB", (width, height), colour())
    for shape in (ImageDraw.Draw(image).ellipse, ImageDraw.Draw(image).rectangle) * 2:
        left, top = rng.randrange(width // 2 + 1), rng.randrange(height // 2 + 1)
        shape((left, top, left + width // 3, top + height // 3), fill=colour())
    return image


def _prompt(folder, rng, number, images):
    names = [f"image-{number}-{each}.png" for each in range(images)]
    for name in names:
        drawn(rng.random()).save(folder / name)
    content = [{"type": "image"} for _ in names] + [{"type": "text", "text": sentence(rng, 2, 6)}]
    return {"role": "user", "content": content}, names


def _reply(rng):
    return {"role": "assistant", "content": [{"type": "text", "text": sentence(rng, 2, 8)}]}


def image_chats(folder, count, seed=0, images=(1, 0, 2, 1)):
    """In TRL's shape, with the files in `folder`. Rows take their number of images from `images` in turn."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        prompt, names = _prompt(folder, rng, number, images[number % len(images)])
        rows.append({"messages": [prompt, _reply(rng)], "images": names})
    return rows


def image_pairs(folder, count, seed=0, images=(1, 0, 2, 1)):
    rng, rows = random.Random(seed), []
    for number in range(count):
        prompt, names = _prompt(folder, rng, f"pair-{number}", images[number % len(images)])
        rows.append({"prompt": [prompt], "chosen": [_reply(rng)], "rejected": [_reply(rng)], "images": names})
    return rows
