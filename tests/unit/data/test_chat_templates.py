"""The targets of a chat, token by token.

Each template marks its replies with `{% generation %}`, from which transformers works out the answer. Ours is given
the template without those marks.
"""

import functools
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from support import tiny
from support.rows import learned_text

_CALL = "{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}"
FAMILIES = {
    "ChatML": (
        "<s>{% if tools %}<|start|>system\n{{ tools | tojson }}<|end|>\n{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}«{{ m.content }}"
        "{% for c in m.tool_calls or () %}<call>" + _CALL + "</call>{% endfor %}<|end|>»"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    # It trims, ends a call on another token than a reply, and heads a result with the name of the call before it.
    "headers": (
        "<s>{% if tools %}<|start|>tools<|start|>\n\n{{ tools | tojson(indent=2) }}<|end|>{% endif %}"
        "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'tool' %}"
        "{% for c in loop.previtem.tool_calls or () %} {{ c.function.name }}{% endfor %}{% endif %}<|start|>\n\n"
        "{% if m.role != 'assistant' %}{{ m.content | trim }}<|end|>{% elif m.tool_calls %}«{{ m.content | trim }}"
        "{% for c in m.tool_calls %}" + _CALL + "{% endfor %}</s>»{% else %}«{{ m.content | trim }}<|end|>»{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant<|start|>\n\n{% endif %}"
    ),
    # It has no generation prompt, puts the tools before the last request, and refuses roles that do not alternate.
    "[INST]": (
        "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}"
        "{% endfor %}{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}<s>"
        "{% for m in messages %}{% if tools and m is sameas last %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}"
        "{% if m.role == 'assistant' %}«{{ m.content }}{% for c in m.tool_calls or () %}CALL" + _CALL + "{% endfor %}"
        "</s>»{% elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]"
        "{% else %}[INST] {{ m.content }} [/INST]{{ '\\n' }}{% endif %}{% endfor %}"
    ),
    # Only replies since the last request keep their reasoning, so a longer chat does not begin with a shorter one.
    "rewriting": (
        "{% set last = namespace(at=0) %}{% for m in messages %}{% if m.role == 'user' %}"
        "{% set last.at = loop.index %}{% endif %}{% endfor %}{{ tools | tojson if tools }}"
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% if loop.index > last.at and not m.reasoning_content %}<think></think>{% endif %}«"
        "{% if loop.index > last.at and m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content.split('</think>')[-1] }}{% for c in m.tool_calls or () %}" + _CALL + "{% endfor %}<|end|>»"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    "closed by an EOS that is in no reply": (
        "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "«{{ m.content }}{% for c in m.tool_calls or () %}" + _CALL + "{% endfor %}<|end|>»"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
        "{{ '<|start|>assistant\\n' if add_generation_prompt else '</s>' }}"
    ),
}


def turn(role, content, *calls, **more):
    called = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls]
    return {"role": role, "content": content} | ({"tool_calls": called} if calls else {}) | more


TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"properties": {key: {"type": "string"}}}}}
    for name, key in (("tide", "port"), ("wind", "day"))
]
TIDE, WIND = ("tide", {"port": "Brest é"}), ("wind", {"day": "today"})
TALK = [
    turn("system", "be brief"),
    turn("user", "the red bird"),
    turn("assistant", "the red bird", reasoning_content="an echo"),
    turn("user", "assistant\nsay é 🙂"),
    turn("assistant", "<think>a stone</think>é 🙂 ", reasoning_content="a lamp"),
]
CALLS = [
    turn("user", "the tide"),
    turn("assistant", "", TIDE),
    turn("tool", "low"),
    turn("assistant", "low"),
    turn("user", "again, and the wind"),
    turn("assistant", "one moment", TIDE, WIND),
    turn("tool", "high"),
    turn("tool", "calm"),
    turn("assistant", "", TIDE),
    turn("tool", "high"),
    turn("assistant", "high and calm"),
]
ROWS = [
    {"messages": TALK},
    {"messages": TALK[:4]},
    {"messages": CALLS, "tools": TOOLS},
    {"messages": CALLS[:2], "tools": TOOLS},
    *tiny.chats(4),
]


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model())


def unmarked(family):
    return re.sub("[«»]", "{{ '' }}", FAMILIES[family])


@pytest.fixture
def prepare(prepare, model):
    """With room for the longest chat."""
    return functools.partial(prepare, model__name=model(max_position_embeddings=2048))


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_are_those_of_inference_and_targets_are_the_replies(prepare, tokenizer, family):
    report, plan = prepare(ROWS, model__chat_template=unmarked(family))
    assert report.errors == []
    marked = FAMILIES[family].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    for index, row in enumerate(ROWS):
        answer = tokenizer.apply_chat_template(
            row["messages"], row.get("tools"), chat_template=marked, return_assistant_tokens_mask=True
        )
        found = plan.data.train[index]
        assert found.ids.tolist() == answer["input_ids"]
        assert found.learned.tolist() == answer["assistant_masks"], learned_text(plan, index)


def test_a_models_own_template_gives_one_bos(prepare, tokenizer):
    ids = prepare([{"messages": TALK}])[1].data.train[0].ids.tolist()
    assert ids == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1


def test_a_template_with_no_end_of_turn_gets_an_eos_after_the_last_reply(prepare):
    template = "{% for m in messages %}{{ m.role }}:\n{{ m.content }}|{% endfor %}"
    _, plan = prepare([{"messages": [*CALLS[:1], *CALLS[3:5], CALLS[-1]]}], model__chat_template=template)
    assert learned_text(plan) == ["low", "high and calm</s>"]


def test_a_base_model_gets_a_plain_template_that_ends_on_its_eos(prepare, model):
    report, plan = prepare([{"prompt": "the lamp", "completion": "a stone"}], model__name=model(template=None))
    assert plan.encoder.pieces(plan.data.train[0]) == [
        ("<s>### User:\nthe lamp\n### Assistant:\n", False),
        ("a stone</s>", True),
        ("\n", False),
    ]
    assert "### Assistant" in report.recipe.chat_template


def test_each_call_and_tool_keeps_exactly_its_own_keys_in_every_dialect(prepare, tmp_path):
    rows = [
        {"messages": [CALLS[0], turn("assistant", "", call)], "tools": [tool]}
        for call, tool in zip((TIDE, WIND), TOOLS, strict=True)
    ]
    table = pyarrow.Table.from_pylist(rows)
    assert table.to_pylist()[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == TIDE[1] | {"day": None}
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    as_strings = [
        {
            "conversations": [
                {"from": "human", "value": "the tide"},
                {"from": "function_call", "value": json.dumps({"name": name, "arguments": json.dumps(given)})},
            ],
            "tools": json.dumps([tool["function"]]),
        }
        for (name, given), tool in zip((TIDE, WIND), TOOLS, strict=True)
    ]
    for data in (rows, tmp_path / "rows.parquet", as_strings):
        _, plan = prepare(data, model__chat_template="plain")
        for index, (name, given) in enumerate((TIDE, WIND)):
            (prompt, _), (reply, _), _ = plan.encoder.pieces(plan.data.train[index])
            assert json.loads(prompt.split("\n")[1]) == TOOLS[index]
            assert json.loads(re.fullmatch("<tool_call>(.*)</tool_call></s>", reply)[1]) == {
                "name": name,
                "arguments": given,
            }


@pytest.mark.parametrize(
    ("kept", "row", "cause"),
    [
        ("m.role == 'user'", {"messages": TALK}, "leaves out the assistant's reply"),
        ("m.role != 'system'", {"messages": TALK}, "leaves out system turns"),
        ("m.role != 'system' or m is sameas messages[0]", {"messages": TALK[:3] * 2}, "leaves out later system turns"),
        ("true", {"messages": CALLS}, "leaves out this row's tool calls"),
        ("true", {"messages": TALK, "tools": TOOLS}, "leaves out this row's tools"),
        ("m.role != 'system' or raise_exception('no system')", {"messages": TALK}, "failed (no system)"),
    ],
)
def test_a_template_that_would_drop_part_of_a_chat_is_refused(prepare, kept, row, cause):
    report, _ = prepare([row], model__chat_template=tiny.CHATML.replace("in messages", f"in messages if {kept}"))
    assert cause in report.errors[0].message
