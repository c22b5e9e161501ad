"""Each row of a batch gets the answer that stock `generate` gives it alone."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from support import tiny
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.core.device import Group
from trainwright.backend.core.tasks.generation import batches as generation
from trainwright.backend.core.tasks.generation.answers import prompt_and_reference, write_answers
from trainwright.backend.data.tokenize.encoding import EncodedRow

MOST = 14
END = 3
STOPS = list(range(1, 330, 12))
"""So many that a random model's answers end at every length."""
_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = tiny.ARCHITECTURES["llama"][1]
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 20,
    "short_factor": [1.0] * 4,
    "factor": 8.0,
    "long_factor": [3.0, 5.0, 7.0, 9.0],
}
MODELS = {
    **{name: tiny.ARCHITECTURES[name] for name in ("llama", "gemma2", "mixtral", "bloom")},
    **tiny.SEQ2SEQ,
    "few positions": ("gpt2", _SMALL | {"n_positions": 28}),
    "longrope": ("phi3", _LLAMA | {"original_max_position_embeddings": 20, "rope_parameters": _LONG_ROPE}),
    "heads that differ by layer": (
        "gemma4_text",
        _LLAMA | {"head_dim": 8, "global_head_dim": 16, "vocab_size_per_layer_input": 400},
    ),
    "state space": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "ignores its mask": ("rwkv", {"hidden_size": 32, "num_hidden_layers": 2}),
    "counts padding as positions": (
        "bart",
        tiny.SEQ2SEQ["bart"][1] | {"is_encoder_decoder": False, "is_decoder": True},
    ),
}
TOKENIZER = tiny.make_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"], special_tokens=True)


@pytest.fixture(autouse=True)
def one_thread():
    """Two crawl on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def task_of(name="llama"):
    kind, settings = MODELS[name]
    tokens = {"vocab_size": len(TOKENIZER), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = AutoConfig.for_model(kind, **tokens | settings | {"initializer_range": 0.3, "init_std": 0.3})
    torch.manual_seed(0)
    auto = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    network = auto.from_config(config).eval()
    network.generation_config.eos_token_id = STOPS
    spec = SimpleNamespace(
        config=SimpleNamespace(
            task_spec=TASKS["seq2seq" if config.is_encoder_decoder else "sft"],
            model=SimpleNamespace(quantize="none"),
            compute=SimpleNamespace(attention="auto"),
        ),
        recipe=SimpleNamespace(stop_token_id=END),
        compute=SimpleNamespace(precision="fp32", micro_batch_tokens=512),
    )
    strategy = SimpleNamespace(forward=lambda compute: compute(), evaluating=nullcontext)
    group = Group(torch.device("cpu"), 0, 1)
    return SimpleNamespace(
        network=network, tokenizer=TOKENIZER, spec=spec, strategy=strategy, group=group, images=None, beat=lambda: None
    )


def row_of(task, prompt, reply=(40, 41)):
    ids = np.array([*prompt, *reply, END], np.int32)
    split = len(prompt) * task.network.config.is_encoder_decoder
    return EncodedRow(ids, np.arange(len(ids)) >= len(prompt), split=split)


def prompts(count=12):
    rng = random.Random(1)
    return [[rng.randrange(4, 330) for _ in range(rng.choice((2, 7, 8, 17, 25)))] for _ in range(count)]


def alone(task, prompt):
    config = task.network.config
    room = min(MOST, getattr(config, "n_positions", 999) - len(prompt))
    ids = torch.tensor([prompt])
    made = task.network.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, eos_token_id=[*STOPS, END]
    )
    new = made[0, 1 if config.is_encoder_decoder else len(prompt) :].tolist()
    cut_off = new[-1] not in (*STOPS, END)
    kept = [each for each in (new if cut_off else new[:-1]) if each > END]
    return TOKENIZER.decode(kept).strip(), cut_off, len(new)


def answers(task, asked, **options):
    written = write_answers(task, [row_of(task, each) for each in asked], list(range(len(asked))), MOST, **options)
    return [(each.answer, each.cut_off, each.new_tokens) for each in written]


def shapes_given_to(network):
    seen = []
    network.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs["input_ids"].shape), with_kwargs=True)
    return seen


@pytest.mark.parametrize("name", MODELS)
def test_each_row_gets_the_answer_that_it_has_alone(name):
    task = task_of(name)
    assert answers(task, prompts()) == [alone(task, each) for each in prompts()]


def test_rows_share_a_batch_leave_it_when_they_finish_and_are_not_repeated():
    task, done = task_of(), []
    wanted = [alone(task, each) for each in prompts(24)]
    assert {cut_off for _, cut_off, _ in wanted} == {True, False}
    answers(task, prompts(2))  # The trial of what the model bears is made once.
    seen, logits = shapes_given_to(task.network), set()
    task.network.lm_head.register_forward_hook(lambda _, __, output: logits.add(output.shape[1]))
    assert answers(task, prompts(24) * 2, on_batch=done.append) == wanted * 2
    assert (seen[0], len(seen), done, logits) == ((24, 25), MOST, [48], {1})
    assert sum(rows for rows, _ in seen) < 1.15 * sum(count for _, _, count in wanted) < 24 * MOST


def test_an_answer_may_outgrow_the_room_that_its_cache_began_with():
    task = task_of()
    task.network.generation_config.eos_token_id = task.spec.recipe.stop_token_id = 1
    written = write_answers(task, [row_of(task, each) for each in prompts(3)], [0, 1, 2], 150)
    assert max(each.new_tokens for each in written) > 130
    for prompt, found in zip(prompts(3), written, strict=True):
        ids = task.network.generate(torch.tensor([prompt]), max_new_tokens=150)[0, len(prompt) :]
        assert found.answer == TOKENIZER.decode(ids[(ids > END)]).strip()


def test_a_batch_keeps_its_cache_within_the_budget(monkeypatch):
    # Two layers' keys and values, for two heads of eight in fp32, of three rows with 25 tokens and their answers.
    monkeypatch.setattr(generation, "cache_budget", lambda *_: 2 * 2 * 2 * 8 * 4 * 3 * (25 + MOST))
    task = task_of()
    seen = shapes_given_to(task.network)
    answers(task, [[token] * 25 for token in range(5, 12)])
    assert [rows for rows, width in seen if width == 25] == [3, 3, 1]


def test_a_batch_that_runs_out_of_memory_is_halved():
    task = task_of()
    wanted = [alone(task, each) for each in prompts()]

    def refuse_many(_module, _arguments, inputs):
        if len(inputs["input_ids"]) > 3:
            raise torch.OutOfMemoryError

    task.network.register_forward_pre_hook(refuse_many, with_kwargs=True)
    seen = shapes_given_to(task.network)
    assert answers(task, prompts()) == wanted
    assert (3, 25) in seen


def test_the_models_own_generation_defaults_are_set_aside_and_kept():
    task = task_of()
    wanted, own = [alone(task, each) for each in prompts(4)], task.network.generation_config
    own.update(do_sample=True, num_beams=3, repetition_penalty=9.0, no_repeat_ngram_size=1, min_new_tokens=MOST)
    own.update(suppress_tokens=list(range(2, 200)), forced_eos_token_id=1, stop_strings=["a"], num_return_sequences=2)
    assert answers(task, prompts(4)) == wanted
    assert task.network.generation_config is own and own.num_beams == 3


def test_the_last_trained_reply_is_the_reference_and_keeps_its_reasoning_markers():
    task = task_of()
    asking = "<|start|>user\nred<|end|>\n<|start|>assistant\n"
    prompt = f"<s>{asking}bird<|end|>\n{asking}"
    parts = [*prompt.partition("bird<|end|>"), "<think>the river</think>lamp<|end|>", "\n"]
    pieces = [TOKENIZER.encode(part, add_special_tokens=False) for part in parts]
    learned = np.repeat([False, True, False, True, False], [len(piece) for piece in pieces])
    data = [EncodedRow(np.concatenate(pieces, dtype=np.int32), learned)]
    asked, reference = prompt_and_reference(task, data, 0)
    assert (asked.tolist(), reference.tolist()) == ([*pieces[0], *pieces[1], *pieces[2]], pieces[3][:-1])
    (written,) = write_answers(task, data, [0], None)
    assert (written.prompt, written.reference) == (prompt.strip(), "<think>the river</think>lamp")
