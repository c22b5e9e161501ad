"""Chats as other tools write them, under real templates."""

import functools
import json

import pytest
from transformers import AutoTokenizer

from support.rows import examples_of, learned_text, said, warnings_of
from support.trl_templates import control_tokens, template

ASKED, REPLY = {"role": "user", "content": "red"}, {"role": "assistant", "content": "old"}
CALL = {"name": "wind", "arguments": {"port": "Brest"}}
TEMPLATES = ("gemma4", "gptoss", "glm4moe", "qwen3", "deepseekv3", "llama3_1")


def with_tokens(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(sorted({token for name in TEMPLATES for token in control_tokens(name)}), special_tokens=True)
    tokenizer.save_pretrained(folder)


@pytest.fixture
def under(prepare, model):
    def under(name, rows, **changes):
        folder = model(prepare=with_tokens, max_position_embeddings=16384)
        chat_template = name if name in ("plain", "chatml") else template(name)
        return prepare(rows, model__name=folder, model__chat_template=chat_template, data__max_length=16384, **changes)

    return under


@pytest.fixture
def read(saved):
    return lambda row, task=None, **columns: examples_of(saved("a.jsonl", json.dumps(row)), task, **columns)[0]


def shown(plan, row=0):
    return "".join(text for text, _ in plan.encoder.pieces(plan.data.train[row]))


def test_every_way_of_writing_a_tool_exchange_is_the_same_chat(read):
    call = {"type": "function", "function": CALL}
    result = {"role": "tool", "content": "calm"}
    expected = [ASKED, REPLY | {"content": "wait", "reasoning_content": "why", "tool_calls": [call] * 2}, result, REPLY]
    thought, text = {"type": "thinking", "thinking": "why"}, {"type": "text", "text": "wait"}
    use, answer = (
        {"type": "tool_use", "name": "wind", "input": CALL["arguments"]},
        {"type": "tool_result", "content": "calm"},
    )
    as_turn = {"role": "tool_call", "content": json.dumps(CALL)}
    for turns in (
        [REPLY | {"content": [thought, text, use, use]}, ASKED | {"content": [answer]}, REPLY],
        [REPLY | {"content": [thought, text, use, use, answer, "old"]}],
        [REPLY | {"content": "wait", "reasoning": "why"}, as_turn, as_turn, result, REPLY],
    ):
        assert read({"messages": [ASKED, *turns]}).messages == expected
    gemma = REPLY | {"tool_calls": [call], "tool_responses": [{"name": "wind", "response": {"knots": 2}}]}
    assert said(read({"messages": [ASKED, gemma]}))[1:] == [
        ("assistant", ""),
        ("tool", '{"knots": 2}'),
        said(read({"messages": [REPLY]}))[0],
    ]


def test_a_completion_that_is_the_whole_chat_has_its_request_once(read):
    rule = {"role": "system", "content": "be brief"}
    for completion in ([rule, ASKED, REPLY], json.dumps([rule, ASKED, REPLY])):
        chat = read({"prompt": "red", "input": "lamp", "completion": completion})
        assert said(chat) == [("system", "be brief"), ("user", "red\n\nlamp"), ("assistant", "old")]
        assert chat.learned_replies == [2]


def test_a_chat_with_a_rejected_reply_is_a_pair_and_still_a_chat(read):
    row = {"messages": [ASKED, REPLY, ASKED, REPLY], "rejected_response": "new"}
    pair = read(row, "dpo")
    assert (said(pair.chosen)[3], said(pair.rejected)[3]) == (("assistant", "old"), ("assistant", "new"))
    assert pair.rejected.learned_replies == [3]
    assert read(row, "sft").messages == row["messages"]


def test_template_variables_are_the_configs_unless_a_row_has_its_own(under):
    rows = [
        {"messages": [ASKED, REPLY]},
        {"messages": [ASKED, REPLY], "chat_template_kwargs": {"enable_thinking": True}},
    ]
    report, plan = under("glm4moe", rows, model__chat_template_kwargs={"enable_thinking": False})
    assert ["/nothink" in shown(plan, row) for row in (0, 1)] == [True, False]
    assert report.warnings == []
    # Whatever serves the model gets the saved template, and passes no variables.
    tokenizer = AutoTokenizer.from_pretrained(plan.config.model.name)
    render = functools.partial(tokenizer.apply_chat_template, [ASKED], tokenize=False, add_generation_prompt=True)
    assert render(chat_template=plan.recipe.chat_template) == render(
        chat_template=template("glm4moe"), enable_thinking=False
    )


def test_a_variable_that_the_template_lacks_is_refused_or_named(under):
    report, _ = under("qwen3", [{"messages": [ASKED, REPLY]}], model__chat_template_kwargs={"enable_thinkng": False})
    assert report.errors[0].key == "model.chat_template_kwargs"
    report, _ = under("qwen3", [{"messages": [ASKED, REPLY], "chat_template_kwargs": {"effort": "low"}}])
    assert '"effort"' in warnings_of(report)


def test_the_fix_for_lost_reasoning_keeps_it(under, workspace):
    thinking = REPLY | {"reasoning_content": "why"}
    report, plan = under("qwen3_6", [{"messages": [ASKED, thinking, ASKED, thinking]}])
    (warning,) = (warning for warning in report.warnings if "reasoning of earlier replies" in warning.message)
    report, plan = workspace.plan(plan.config.model_dump(), warning.fix)
    assert "".join(learned_text(plan)).count("why") == 2
    assert "reasoning" not in warnings_of(report)


def test_an_empty_reasoning_block_is_trained_on_only_if_the_row_has_it(under):
    _, plan = under(
        "qwen3", [{"messages": [ASKED, REPLY | {"content": text}]} for text in ("old", "<think>\n\n</think>\n\nold")]
    )
    assert shown(plan, 0) == shown(plan, 1)
    assert [learned_text(plan, row) for row in (0, 1)] == [["old<|im_end|>"], ["<think>\n\n</think>\n\nold<|im_end|>"]]


def test_a_model_that_stops_on_the_next_role_is_saved_to_stop_there(under):
    _, plan = under("glm4moe", [{"messages": [ASKED, REPLY]}])
    assert plan.encoder.vocabulary.added[plan.recipe.stop_token_id] == "<|user|>"


def test_a_reply_that_is_a_dialogue_stays_a_reply(read):
    dialogue = "Human: who\n\nAssistant: me"
    for chosen in ("old", f"{dialogue}!"):
        pair = read({"prompt": "write a scene", "chosen": chosen, "rejected": dialogue}, "dpo")
        assert said(pair.rejected) == [("user", "write a scene"), ("assistant", dialogue)]
    assert said(read({"prompt": "write a scene", "completion": dialogue}))[1] == ("assistant", dialogue)
    for prompt in ("who", "\n\nHuman: who\n\nAssistant:"):
        pair = read({"prompt": prompt, "chosen": dialogue, "rejected": f"{dialogue}!"}, "dpo")
        assert said(pair.chosen) == [("user", "who"), ("assistant", "me")]


def test_the_gaps_that_pandas_leaves_are_nothing(read):
    gaps = dict.fromkeys(("reasoning_content", "weight", "name"), float("nan")) | {"tool_calls": "[]"}
    assert read({"messages": [ASKED, REPLY | gaps]}).messages == [ASKED, REPLY]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6_v2", "nemotron_3_nano", "chatml"])
def test_a_reply_is_trained_from_its_first_space_or_tag_wherever_it_stands(under, name):
    turns = [REPLY | {"content": "<b>old</b>"}, ASKED, REPLY | {"content": "    return 1"}]
    _, plan = under(name, [{"messages": turns}])
    first, last = learned_text(plan)
    assert first == "<b>old</b><|im_end|>"
    assert last == ("    " if "    return" in shown(plan) else "") + "return 1<|im_end|>"


def test_an_empty_result_inside_a_reply_is_not_trained_on(under):
    call = REPLY | {"tool_calls": [{"function": CALL | {"arguments": {"x": 1, "x2": 2}}}]}
    _, plan = under("gemma4", [{"messages": [ASKED, call, {"role": "tool", "name": "wind", "content": ""}, REPLY]}])
    assert "response:wind" in shown(plan)
    assert "response:wind" not in "".join(learned_text(plan))


class TestCases:
    @pytest.mark.parametrize(
        ("file", "name", "learned"),
        [
            *(
                ("reasoning_field", name, name in ("plain", "chatml", "qwen3"))
                for name in ("llama3_1", "gemma4", "plain", "chatml", "qwen3")
            ),
            ("reasoning_inline", "deepseekv3", False),
        ],
    )
    def test_reasoning(self, under, cases, file, name, learned):
        report, plan = under(name, cases / f"{file}.jsonl")
        assert ("WHY" in learned_text(plan)[0], "reasoning" in warnings_of(report)) == (learned, not learned)

    def test_turn_flags(self, under, cases):
        _, plan = under("chatml", cases / "turn_flags.jsonl")
        assert [learned_text(plan, row) for row in range(3)] == [["A2<|im_end|>"]] * 3

    def test_text_and_call(self, under, cases):
        call, *texts = learned_text(under("gemma4", cases / "text_and_call.jsonl")[1])
        assert (call.endswith("<tool_call|><|tool_response>"), "Oban" in call) == (True, True)
        assert texts == ["SAY<turn|>", "A1<turn|>"]
        report, plan = under("gptoss", cases / "text_and_call.jsonl")
        assert [text[-8:] for text in learned_text(plan)] == ["<|call|>", "return|>"]
        assert "the text beside a tool call" in warnings_of(report)

    def test_parallel_calls(self, under, cases):
        assert (
            "all but one of a reply's parallel" in under("gptoss", cases / "parallel_calls.jsonl")[0].errors[0].message
        )

    def test_the_next_role_ends_a_reply(self, under, cases):
        call, *replies = learned_text(under("glm4moe", cases / "call_then_two_replies.jsonl")[1])
        assert (call.endswith("</tool_call><|observation|>"), replies) == (True, ["A1<|user|>", "A2<|user|>"])

    def test_calls_as_turns(self, under, cases):
        first, last = learned_text(under("qwen3", cases / "calls_as_turns.jsonl")[1])
        assert (first[:3], first.count("<tool_call>"), first.count("<|im_end|>"), last) == ("SAY", 2, 1, "A1<|im_end|>")

    def test_string_arguments(self, under, cases):
        _, plan = under("deepseekv3", file := cases / "string_arguments.jsonl")
        tokenizer, turns = (
            AutoTokenizer.from_pretrained(plan.config.model.name),
            json.loads(file.read_text())["messages"],
        )
        assert shown(plan) == tokenizer.apply_chat_template(turns, chat_template=template("deepseekv3"), tokenize=False)
        assert '{"port": "Oban"}' in learned_text(plan)[0]

    def test_template_arguments(self, under, cases):
        assert "Q1/nothink" in shown(under("glm4moe", cases / "template_arguments.jsonl")[1])

    def test_whole_chat_as_reply(self, cases):
        chat = examples_of(cases / "whole_chat_as_reply.jsonl", "sft", prompt="prompt", completion="chosen")[0]
        assert said(chat) == [("user", "Q0"), ("assistant", "GOOD")]

    @pytest.mark.parametrize(("file", "turns"), [("transcript_pairs", 4), ("rejected_response", 2)])
    def test_pairs(self, under, cases, file, turns):
        report, plan = under("chatml", cases / f"{file}.jsonl", task="dpo")
        assert learned_text(plan) == ["GOOD<|im_end|>", "BAD<|im_end|>"]
        assert (shown(plan).count("<|im_start|>"), report.warnings) == (2 * turns, [])

    def test_images(self, prepare, cases):
        (error,) = prepare(file := cases / "public/lf_mllm_demo.json")[0].errors
        assert error.fix == ("data.columns.images=none",)
        assert "<image>" not in shown(prepare(file, data__columns__images="none")[1])

    def test_typed_parts_with_loss_weights(self, under, cases):
        report, plan = under("plain", cases / "public/lf_v1_sft_demo.jsonl")
        assert (len(plan.data.train), report.warnings) == (500, [])
        assert learned_text(plan)[0].startswith("Hello! I am")

    def test_typed_reasoning_and_calls(self, under, cases):
        _, plan = under("chatml", file := cases / "public/lf_reason_tool_use_demo_50.jsonl")
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        assert len(plan.data.train) == len(rows) == 50
        for number, row in enumerate(rows):
            kinds = [part["type"] for turn in row["messages"] for part in turn["content"]]
            learned = "".join(learned_text(plan, number))
            assert learned.count("<think>") == kinds.count("reasoning")
            assert learned.count('<tool_call>{"name"') == kinds.count("tool_call")

    @pytest.mark.parametrize(("file", "pairs"), [("lf_v1_dpo_demo.jsonl", 10), ("torchtune_hh_rlhf_tiny.json", 1)])
    def test_public_pairs(self, under, cases, file, pairs):
        report, plan = under("plain", cases / "public" / file, task="dpo")
        assert (len(plan.data.train), report.warnings) == (pairs, [])


@pytest.mark.parametrize(("text_flag", "call_flag"), [(True, True), (False, False), (True, False), (False, True)])
def test_a_call_that_a_flag_parts_from_its_reply_is_named(under, text_flag, call_flag):
    call = {"role": "tool_call", "content": json.dumps(CALL), "loss": call_flag}
    turns = [ASKED, REPLY | {"loss": text_flag}, call, {"role": "tool", "content": "calm"}, REPLY]
    report, _ = under("qwen3", [{"messages": turns}])
    assert ("kept apart from the reply" in warnings_of(report)) == (text_flag != call_flag)
