"""Each part of a row reaches the tokens, on its side of the loss mask, or is named."""

import itertools
import json
import random
import re

import pytest

from support import tiny
from support.rows import learned_text, warnings_of
from support.trl_templates import template

ASKED, REPLY = {"role": "user", "content": "red"}, {"role": "assistant", "content": "old"}


@pytest.fixture
def prepare(prepare, model):
    return lambda rows, **changes: prepare(
        rows, **{"model__name": model(max_position_embeddings=8192), "data__max_length": 8192} | changes
    )


class Row:
    """A row in a random dialect. Each value is a word of its own, with where it belongs and what would name it."""

    def __init__(self, seed):
        self.random, self._numbers, self.words = random.Random(seed), itertools.count(), {}
        self.task = self.random.choice(["sft", "sft", "sft", "dpo"])
        self.value = self._pair() if self.task == "dpo" else self.random.choice([self._chat] * 3 + [self._exchange])()
        for name in self._some("passage", "images", "hint"):
            self.value[name] = self.random.choice([str, lambda word: [word], lambda word: {"en": word}])(
                self.word(False, name)
            )

    def word(self, trained, name=None):
        word = f"w{next(self._numbers)}w"
        self.words[word] = trained, name
        return word

    def _some(self, *names):
        return [name for name in names if self.random.random() < 0.25]

    def _turn(self, role, trained=False, name=None):
        text = self.word(trained, name)
        content = self.random.choice([text, [{"type": "text", "text": text}], [{"type": "text", "value": text}]])
        turn = self.random.choice([{"role": role, "content": content}, {"from": role, "value": content}])
        if isinstance(content, list) and self._some("note"):
            content[0]["note"] = self.word(trained, "note")
        return turn | {key: self.word(trained, key) for key in self._some("mood", "name") if role != "tool"}

    def _reply(self, trained, name=None):
        turn, key = self._turn("assistant", trained, name), self.random.choice(["reasoning_content", "thinking"])
        body = "content" if "content" in turn else "value"
        match self._some("field")[:1] or self._some("inline")[:1]:
            case ["field"]:
                turn[key] = self.word(trained, "reasoning")
            case ["inline"] if isinstance(turn[body], str):
                turn[body] = f"<think>\n{self.word(trained, 'reasoning')}\n</think>\n\n{turn[body]}"
        return turn

    def _call(self, trained):
        arguments = {self.word(trained): self.word(trained), self.word(trained): 7}
        return {"name": "wind", "arguments": self.random.choice([dict, json.dumps])(arguments)}

    def _tool_use(self, trained, flag):
        calls = [self._call(trained) for _ in range(self.random.choice([1, 1, 2]))]
        turns = [self._reply(trained, "text beside a tool call") | flag]
        if self._some("as turns"):
            turns += [{"role": "tool_call", "content": json.dumps(call)} | flag for call in calls]
        else:
            turns[0]["tool_calls"] = [{"type": "function", "function": call} for call in calls]
            turns[0]["tool_calls"][0] |= {key: self.word(trained, key) for key in self._some("purpose")}
        return turns + [self._turn("tool") | {"name": "wind"} for _ in calls]

    def _chat(self):
        turns, rounds = [self._turn("system") for _ in self._some("system")], self.random.randint(1, 3)
        for last in (at == rounds - 1 for at in range(rounds)):
            trained = last or not self._some("flagged")
            flag = {} if trained else self.random.choice([{"loss": False}, {"loss_weight": 0.0}, {"masked": True}])
            turns += [self._turn("user"), *(self._tool_use(trained, flag) if self._some("calls") else ())]
            turns.append(self._reply(trained) | flag)
        system = {name: self.word(False, name) for name in self._some("system")}
        return {"messages": self.random.choice([list, list, json.dumps])(turns)} | system

    def _exchange(self):
        row = {"instruction": self.word(False), "output": self.word(True)}
        row |= {name: self.word(False, name) for name in self._some("input", "context", "system", "system_prompt")}
        return row | {name: [[self.word(False), self.word(True)]] for name in self._some("history")}

    def _pair(self):
        request = [self._turn("user")]
        sides = {side: [*request, self._reply(True)] for side in ("chosen", "rejected")}
        return sides | {name: self.word(False, name) for name in self._some("prompt", "system")}


@pytest.mark.parametrize("name", ["plain", "qwen3", "gemma4", "gptoss", "glm4moe", "llama3_1", "deepseekv3", "smolvlm"])
def test_no_part_of_a_random_row_vanishes_unnamed(prepare, name):
    read = 0
    for seed in range(40):
        row = Row(f"{name} {seed}")
        chat_template = name if name == "plain" else template(name)
        report, plan = prepare([row.value], task=row.task, model__chat_template=chat_template)
        if plan is None:
            assert re.search("the chat template (failed|leaves out)", report.errors[0].message), row.value
            continue
        read += 1
        pieces = [piece for sequence in plan.data.train[0].sequences() for piece in plan.encoder.pieces(sequence)]
        for word, (trained, named_as) in row.words.items():
            sides = {learned for text, learned in pieces if word in text}
            named = named_as is not None and named_as in warnings_of(report)
            assert sides == {trained} or (not sides and named), (word, row.value, pieces, report.warnings)
    assert read >= 20


def test_bookkeeping_and_copies_need_no_warning(prepare):
    row = {"id": 7, "prompt_id": "a1", "source": "web", "score": 0.5, "meta": {"batch": 3}, "prompt": "red"}
    turns = [ASKED | {"id": "m1", "loss_weight": 0}, REPLY | {"timestamp": "today", "loss_weight": 1}]
    assert prepare([row | {"messages": turns}])[0].warnings == []


def test_a_field_is_named_with_its_count_wherever_it_first_comes(prepare):
    rows = [{"messages": [ASKED, REPLY]}] * 300
    rows += [rows[0] | {"source": "the lamp stands near the old river", "depth": 3}] * 2
    (warning,) = prepare(rows)[0].warnings
    assert warning.key == "data.train"
    assert '"source" and "depth" are never shown' in warning.message
    assert "2 rows" in warning.message
    assert "line 301" in warning.message


def test_shards_make_one_warning(prepare, tmp_path):
    (tmp_path / "shards").mkdir()
    for number in range(3):
        tiny.write_jsonl(tmp_path / "shards" / f"{number}.jsonl", [{"prompt": "a", "completion": "b", "hint": "c"}])
    (warning,) = prepare(tmp_path / "shards")[0].warnings
    assert "3 rows" in warning.message


def test_a_task_with_no_template_names_all_but_the_texts(prepare, model):
    row = {"prompt": [ASKED], "completion": [REPLY | {"reasoning_content": "why"}], "page": "lamp"}
    report, _ = prepare([row], task="seq2seq", model__name=model("t5", "seq2seq"), data__max_length=64)
    assert '"reasoning_content" is left out' in warnings_of(report)
    assert '"page" is never shown' in warnings_of(report)


@pytest.mark.parametrize(
    ("turn", "named"),
    [
        (REPLY | {"train_detail": [{"begin_offset": 0, "train": False}]}, '"train_detail"'),
        (REPLY | {"mask": True}, '"mask"'),
        (REPLY | {"content": "<tool_response>low</tool_response> old"}, "a tool's result is trained on"),
        (ASKED | {"loss": True}, "a user turn is flagged to be trained on"),
    ],
)
def test_what_a_turn_asks_for_in_vain_is_named(prepare, turn, named):
    assert named in warnings_of(prepare([{"messages": [ASKED, turn, REPLY]}])[0])


def test_a_template_that_cuts_a_text_short_is_found_out(prepare):
    cutting = tiny.CHATML.replace("m.content", "m.content.split('|')[0]")
    report, plan = prepare([{"prompt": "red | lamp", "completion": "old"}], model__chat_template=cutting)
    assert "leaves out part of user turns" in warnings_of(report)
    assert learned_text(plan) == ["old<|end|>"]


def test_a_template_that_acts_on_what_a_turn_says_still_gets_its_mask(prepare):
    acting = tiny.CHATML.replace("m.content", "'none' if m.content == '-' else m.content")
    turns = [ASKED | {"content": "-"}, REPLY, ASKED, REPLY | {"content": "-"}]
    report, plan = prepare([{"messages": turns}], model__chat_template=acting)
    assert learned_text(plan) == ["old<|end|>", "none<|end|>"]
    assert report.warnings == []


@pytest.mark.parametrize(
    ("beside", "named"),
    [
        ({"source": "灯塔守护人每天晚上点亮那盏旧灯"}, '"source" is never shown'),
        ({"image_url": "lamp.jpg"}, 'any images in "image_url" are never shown'),
        ({"audios": ["lamp.wav"]}, "video and audio are not supported"),
        ({"prompt": "Below is a task. Name the colour. Answer:"}, '"prompt" has the request with more around it'),
    ],
)
def test_what_looks_like_bookkeeping_or_a_copy_may_not_be(prepare, beside, named):
    assert named in warnings_of(prepare([{"instruction": "Name the colour.", "output": "red"} | beside])[0])


def test_a_tag_that_a_template_drops_with_the_reasoning_is_named(prepare):
    row = {"prompt": "red", "completion": "<answer><think>why</think>old</answer>"}
    assert "leaves out" in warnings_of(prepare([row], model__chat_template=template("qwen3"))[0])


def test_half_a_pair_is_named(workspace, saved):
    report = workspace.data(saved("pairs.csv", "premise,hypothesis,label\nred,old,yes\nlamp,,no\n"))
    assert "line 3: the pair's second text is empty" in warnings_of(report)


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"messages": [ASKED, REPLY], "weight": 0}, '"weight" has no effect there, so the row is trained on'),
        ({"messages": [ASKED, REPLY], "meta": {"train": False}}, '"meta.train" has no effect'),
        ({"messages": [ASKED, REPLY | {"metadata": {"train": False}}]}, '"metadata.train" has no effect'),
        ({"messages": [ASKED, REPLY | {"thinking": "a", "content": "<think>b</think>c"}]}, "both in a field and"),
    ],
)
def test_a_flag_in_the_wrong_place_and_reasoning_in_two_are_named(prepare, row, named):
    assert named in warnings_of(prepare([row], model__chat_template="plain")[0])


def test_a_list_of_sources_is_previewed_and_pairs_among_single_texts_are_named(workspace, saved):
    pairs = saved("pairs.csv", "premise,hypothesis,label\nred,old,a\nlamp,stone,b\n")
    texts = saved("texts.csv", "text,label\nred,a\nbird,a|b\n")
    report = workspace.data([pairs, {"path": str(texts), "weight": 2}])
    assert [source.rows for source in report.sources] == [2, 4]
    assert "texts.csv single ones" in warnings_of(report)
    assert "'a|b' is read as one label" in warnings_of(report)
