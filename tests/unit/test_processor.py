"""What is known of a model's processor before a run, and the collator that owns it."""

import functools
import json
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoProcessor, LlavaForConditionalGeneration

from support import images
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.batching.images import ImageCollator
from trainwright.backend.core.modeling.processor import SettingError, expansions, load_processor
from trainwright.backend.data.rows import DataError
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.preflight.processor import ImageTokens
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, read_description


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")
    return lambda name: root / name if (root / name).exists() else images.make_wrapper(root / name, name)


def described(model, cache, **settings):
    """The description's folder."""
    keys = images.described({"model.name": str(model), "model.processor_kwargs": settings}, cache)
    config = load_config(keys | {"data.train": "unused"}).config
    return description_folder(locate_model(config.model), config, cache)


@pytest.fixture(scope="module")
def qwen(wrapper, cache):
    folder = described(wrapper("qwen3_vl"), cache)
    return folder, read_description(folder).images, load_processor(folder / TOKENIZER_FOLDER, False)


def test_settings_go_into_the_files_that_stock_transformers_reads(wrapper, cache):
    before = {file.name: file.read_bytes() for file in wrapper("idefics3").iterdir()}
    settings = {"do_image_splitting": False, "max_image_size": {"longest_edge": 16}, "image_seq_len": 1}
    folder = described(wrapper("idefics3"), cache, **settings)
    inputs = AutoProcessor.from_pretrained(folder / TOKENIZER_FOLDER)(text="<image>", images=images.drawn(0))
    assert len(inputs["pixel_values"][0]) == 1 and inputs["input_ids"][0].count(330) == 1
    assert {file.name: file.read_bytes() for file in wrapper("idefics3").iterdir()} == before
    assert folder != described(wrapper("idefics3"), cache)


@pytest.mark.parametrize(
    ("name", "setting", "message"),
    [
        ("idefics3", {"do_image_spliting": False}, "no setting do_image_spliting. It has .*do_image_splitting"),
        ("idefics3", {"size": "large"}, "its processor (fails|cannot be loaded) with them"),
        ("idefics3", {"image_seq_len": 3}, "the model does not take what its processor then gives"),
        ("gemma3", {"do_pan_and_scan": True}, "sets do_pan_and_scan anew at each call"),
        ("qwen3_vl", {"max_pixels": 2048, "size": {"shortest_edge": 1024, "longest_edge": 9000}}, "reads size as"),
    ],
)
def test_a_setting_that_would_not_take_effect_is_refused(wrapper, cache, name, setting, message):
    with pytest.raises(SettingError, match=message):
        described(wrapper(name), cache, **setting)


def test_a_model_without_a_usable_processor_is_still_described_for_text(wrapper, cache, model, tmp_path):
    broken = shutil.copytree(wrapper("gemma3"), tmp_path / "broken")
    (broken / "processor_config.json").write_text(json.dumps({"processor_class": "Gemma3Processor"}))
    other_token = shutil.copytree(wrapper("llava"), tmp_path / "other")
    config = json.loads((other_token / "config.json").read_text())
    (other_token / "config.json").write_text(json.dumps(config | {"image_token_index": 7}))
    for folder, obstacle in [(model(), "text alone"), (broken, "processor fails"), (other_token, "different image")]:
        description = read_description(described(folder, cache))
        assert description.images is None and obstacle in description.image_support.obstacle


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (lambda logits: torch.cat([logits, logits], 1), "adds an image's tokens by itself"),
        (lambda logits: logits + logits.roll(-1, 1), "each token sees those after it"),
    ],
)
def test_a_model_that_goes_wrong_only_with_an_image_is_refused_images(wrapper, tmp_path, monkeypatch, change, obstacle):
    real, folder = LlavaForConditionalGeneration.forward, wrapper("llava")

    @functools.wraps(real)
    def forward(self, *arguments, **inputs):
        output = real(self, *arguments, **inputs)
        output.logits = output.logits if inputs.get("pixel_values") is None else change(output.logits)
        return output

    monkeypatch.setattr(LlavaForConditionalGeneration, "forward", forward)
    assert obstacle in read_description(described(folder, tmp_path)).image_support.obstacle


@pytest.mark.skipif(bool(find_spec("torchvision")), reason="nothing is missing")
def test_check_says_what_to_install(wrapper, cache):
    support = read_description(described(wrapper("mistral3"), cache)).image_support
    assert support.missing_package == "torchvision" and "`pip install torchvision`" in support.obstacle


def test_an_images_tokens_come_from_a_process_once_and_then_from_the_cache(qwen, monkeypatch):
    folder, taken, processor = qwen
    sizes = [(64, 32), (100, 90)]
    grids = processor(text=taken.marker * 2, images=[images.drawn(0, size) for size in sizes])["image_grid_thw"]
    expected = [taken.placeholder * (int(np.prod(list(grid))) // 4) for grid in grids]
    with ImageTokens(folder, taken, False) as tokens:
        with pytest.raises(DataError, match=r"does not take an image of 3,000 × 4 pixels .*aspect ratio"):
            tokens([(3000, 4)])
        assert tokens(sizes) == expected
    monkeypatch.delattr(ImageTokens, "_ask")
    assert ImageTokens(folder, taken, False)(sizes) == expected


SIZES = st.tuples(st.integers(8, 120), st.integers(8, 120))


@settings(max_examples=25)
@given(st.lists(st.lists(SIZES, max_size=3), min_size=1, max_size=4).filter(any))
def test_a_batch_has_what_the_processor_gives_each_row_alone(qwen, rows):
    _, taken, processor = qwen
    drawn = [[images.drawn(number, size) for size in sizes] for number, sizes in enumerate(rows)]
    texts = ["the bird " * number + f"{taken.marker} sings" * len(sizes) + "." for number, sizes in enumerate(rows)]
    alone = [
        processor(text=text, images=each or None, return_tensors="pt") for text, each in zip(texts, drawn, strict=True)
    ]
    found = ImageCollator(processor, taken).inputs([each["input_ids"][0].numpy() for each in alone], drawn)
    types = torch.nn.utils.rnn.pad_sequence([each["mm_token_type_ids"][0] for each in alone], batch_first=True)
    assert torch.equal(found.pop("mm_token_type_ids"), types)
    assert found.keys() == {"pixel_values", "image_grid_thw"}
    for name, value in found.items():
        assert torch.equal(value, torch.cat([each[name] for each in alone if name in each]))


def test_stored_tokens_that_the_processor_would_not_give_stop_the_run(qwen):
    _, taken, processor = qwen
    ids = np.array(processor.tokenizer.encode(expansions(processor, taken.placeholder, [(32, 32)])[0]))
    with pytest.raises(TrainwrightError, match="A row's 4 image tokens are not the 16"):
        ImageCollator(processor, taken).inputs([ids], [[images.drawn(0, (64, 64))]])
