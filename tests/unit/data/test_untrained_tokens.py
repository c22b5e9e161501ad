"""Template tokens that a base model has never learned, and that LoRA would leave frozen."""

import functools

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from support import hub, tiny
from trainwright.backend.preflight.embeddings import untrained_tokens
from trainwright.backend.store.model_description import ModelSource, read_description

END, SPARE = 3, [*range(330, 334)]
SETTINGS = {"vocab_size": 334, "pad_token_id": None}  # A pad token starts as zeros, and so is unlearned too.


@functools.cache
def with_end_token(size, drift):
    """Four reserved tokens share one row. That of the end of turn is `size` times it, plus `drift` of a random one."""

    def prepare(folder):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        tokenizer.add_tokens([f"<|reserved_{number}|>" for number in SPARE], special_tokens=True)
        tokenizer.save_pretrained(folder)
        weights = load_file(folder / "model.safetensors")
        table = weights["model.embed_tokens.weight"]
        table[SPARE] = table[SPARE[0]].clone()
        table[END] = size * table[SPARE[0]] + drift * table[END]
        save_file({name: each.to(torch.bfloat16) for name, each in weights.items()}, folder / "model.safetensors")

    return prepare


def advice(report):
    assert report.errors == []
    return [warning for warning in report.warnings if warning.key == "lora.train_embeddings"]


@pytest.mark.parametrize(("size", "drift"), [(0, 0), (1, 0.03)], ids=["zero", "like the reserved ones"])
def test_a_frozen_token_that_was_never_learned_is_named_with_an_offer_to_train_it(prepare, model, size, drift):
    base = model(prepare=with_end_token(size, drift), **SETTINGS)
    (warning,) = advice(prepare(tiny.chats(3), model__name=base, lora__rank=2)[0])
    assert "has never learned <|end|>, which" in warning.message
    assert warning.fix == ("lora.train_embeddings=true",)
    for mended in ({"lora__train_embeddings": True}, {"lora__rank": 2, "model__chat_template": "plain"}, {}):
        assert advice(prepare(tiny.chats(3), model__name=base, **mended)[0]) == []


def test_a_token_that_tuning_has_moved_only_a_little_raises_no_alarm(prepare, model):
    tuned = model(prepare=with_end_token(1, 0.17), **SETTINGS)
    assert advice(prepare(tiny.chats(3), model__name=tuned, lora__rank=2)[0]) == []


def test_a_hub_model_is_judged_without_downloading_its_weights(prepare, model, monkeypatch, tmp_path):
    base = model(prepare=with_end_token(0, 0), **SETTINGS)
    description = read_description(prepare(tiny.chats(3), model__name=base)[1].model_folder)
    (tmp_path / "acme").mkdir()
    (tmp_path / "acme/base").symlink_to(base)
    with hub.serving(tmp_path) as server:
        address = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        source = ModelSource(name="acme/base", revision=hub.COMMIT)
        assert untrained_tokens(source, description, [2, END], [2, END, *SPARE]) == [END]
        assert server.bytes_sent < (base / "model.safetensors").stat().st_size / 3
