"""Real chat templates in llama-server, as the export hands them over."""

import json
import os
from dataclasses import replace
from datetime import datetime
from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from support import gguf, trl_templates
from trainwright.backend.checkpoints.gguf import programs, server
from trainwright.backend.checkpoints.gguf.prompts import CHATS, check_prompts
from trainwright.backend.checkpoints.gguf.staging import stage, template_for_llama_cpp
from trainwright.backend.checkpoints.gguf.tokens import TrainedTokens
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.data.tokenize.dialect import Dialect
from trainwright.backend.data.tokenize.templates import NAMED_TEMPLATES

TEMPLATES = {name: trl_templates.template(name) for name in trl_templates.NAMES if "training" not in name}
TEMPLATES |= NAMED_TEMPLATES | {
    "plain, as earlier releases saved it": NAMED_TEMPLATES["plain"].replace("or []", "or ()"),
    "qwen3, with thinking off": "{% set enable_thinking = enable_thinking | default(False) %}\n" + TEMPLATES["qwen3"],
}
CHANGED_BY_THE_SERVER = ["gemma4", "qwen3_5_nothink", "qwen3, with thinking off", "llama3_1"]
SOME = [*CHANGED_BY_THE_SERVER, *NAMED_TEMPLATES, "plain, as earlier releases saved it", "qwen3", "gptoss", "mistral"]


@pytest.fixture(scope="module")
def model(tmp_path_factory, llama_cpp):
    folder = gguf.make_model(tmp_path_factory.mktemp("templates") / "model", num_hidden_layers=1)
    tokens, staged = TrainedTokens.of(folder, True, None), folder.with_name("staged")
    staged.mkdir()
    stage(folder, staged, tokens, trust_code=False)
    with pytest.MonkeyPatch.context() as patch:
        gguf.converting_by_fork(patch)
        programs.convert(llama_cpp, staged, file := folder.with_name("model.gguf"), "f16", "model")
    programs.set_space_prefix(llama_cpp, file, "f16", False)
    return folder, tokens, file


@pytest.fixture
def served(model, llama_cpp, monkeypatch, tmp_path):
    """The tiny tokenizer knows none of a template's tokens, so each prompt gets its BOS."""

    def serve(name, as_exported=True):
        trained = TEMPLATES[name]
        trained = trained if "bos_token" in trained else "{{ bos_token }}" + trained
        tokens = replace(model[1], dialect=Dialect(trained, trl_templates.SPECIAL_TOKENS))
        (file := tmp_path / "template").write_text(template_for_llama_cpp(tokens) if as_exported else trained)
        given = programs.environment() | {"LLAMA_ARG_CHAT_TEMPLATE_FILE": str(file)}
        monkeypatch.setattr(server, "environment", lambda: given)
        return tokens, server.serving(llama_cpp, model[2], 1)

    return serve


def problems_of(tokens, running):
    check_prompts(running, tokens, True, found := Findings(2, "Prompts"))
    return [fault.words for fault in found.faults]


@pytest.mark.parametrize("name", SOME)
def test_llama_server_writes_the_prompt_that_transformers_does(name, served, model):
    tokens, serving = served(name)
    chat = CHATS["a multi-turn chat"]
    stock = AutoTokenizer.from_pretrained(model[0]).apply_chat_template(
        chat["messages"], chat_template=tokens.dialect.template, add_generation_prompt=True
    )
    with serving as running:
        assert problems_of(tokens, running) == []
        assert running.tokenize(running.apply_template(chat), as_prompt=True) == stock.input_ids


@pytest.mark.parametrize("name", CHANGED_BY_THE_SERVER)
def test_left_as_it_was_trained_the_template_writes_another_prompt(name, served):
    tokens, serving = served(name, as_exported=False)
    with serving as running:
        [problem] = problems_of(tokens, running)
    assert problem.startswith("A wrong chat template")


def test_a_date_that_changes_during_the_check_is_no_fault(served, monkeypatch):
    tokens, serving = served("llama3_2")
    monkeypatch.setattr(chat_template_utils, "datetime", Mock(now=lambda: datetime(1999, 12, 31)))
    assert "31 Dec 1999" in tokens.render(CHATS["a plain chat"]["messages"])
    apply = server.Server.apply_template

    def after_midnight(*arguments):
        monkeypatch.setattr(chat_template_utils, "datetime", datetime)
        return apply(*arguments)

    monkeypatch.setattr(server.Server, "apply_template", after_midnight)
    with serving as running:
        assert problems_of(tokens, running) == []


@pytest.mark.parametrize(("named", "others"), [(1, [1]), ([2, 1, 50256], [1]), (50256, []), (None, [])])
def test_other_stop_tokens_are_those_that_the_tokenizer_has(model, named, others):
    """Or the Modelfile would stop each reply at the word "None"."""
    assert replace(model[1], sampling={"eos_token_id": named}).other_stops == others


@pytest.mark.skipif(not os.environ.get("TRAINWRIGHT_TEST_SWEEP"), reason="make test-sweep runs it")
@pytest.mark.parametrize("name", TEMPLATES)
def test_no_template_passes_with_another_prompt(name, served):
    tokens, serving = served(name)
    chat = CHATS["a multi-turn chat"]
    try:
        with serving as running:
            problems = problems_of(tokens, running)
            written = None if problems else running.apply_template(chat)
    except programs.LlamaCppError as error:
        problems = [str(error)]
    if problems:
        pytest.xfail(problems[0])
    assert f"<s>{written}" == tokens.render(chat["messages"])


def test_the_converter_gets_no_code_that_the_run_did_not_trust(model, tmp_path):
    source = gguf.make_model(tmp_path / "source", num_hidden_layers=1, auto_map={"AutoConfig": "own.Config"})
    (source / "own.py").write_text("raise SystemExit")
    for trusted in (False, True):
        (staged := tmp_path / str(trusted)).mkdir()
        stage(source, staged, model[1], trusted)
        assert (staged / "own.py").exists() == trusted
        assert ("auto_map" in json.loads((staged / "config.json").read_text())) == trusted
