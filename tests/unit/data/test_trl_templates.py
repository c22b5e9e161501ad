"""Every real chat template that TRL carries: the mask is right, or the row says why not.

TRL's `_training` templates mark their targets with `{% generation %}`, which is the independent answer.
"""

import functools
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from support.trl_templates import NAMES, SPECIAL_TOKENS, control_tokens, template
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.messages import read_turns
from trainwright.backend.data.tokenize.chat import ChatFormat

PARAMETERS = {"port": {"type": "string", "description": "Where."}, "day": {"type": "integer", "description": "When."}}
SCHEMA = {"type": "object", "properties": PARAMETERS, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "wind", "description": "Knots.", "parameters": SCHEMA}}]


def user(number):
    return {"role": "user", "content": f"ASK{number}"}


def reply(text, *ports, **more):
    calls = [
        {"id": f"call0000{at}", "type": "function", "function": {"name": "wind", "arguments": {"port": port, "day": 3}}}
        for at, port in enumerate(ports)
    ]
    return {"role": "assistant", "content": text} | ({"tool_calls": calls} if calls else {}) | more


def result(at):
    return {"role": "tool", "content": f"RESULT{at}", "name": "wind", "tool_call_id": f"call0000{at}"}


def inline(number):
    return reply(f"<think>\nWHY{number}\n</think>\n\nSAY{number}")


CHATS = {
    "plain": [user(1), reply("SAY1"), user(2), reply("SAY2")],
    "system": [{"role": "system", "content": "RULE1"}, user(1), reply("SAY1")],
    "flagged": [user(1), reply("WRONG1", weight=0), user(2), reply("SAY2")],
    "reasoning": [user(1), reply("SAY1", reasoning_content="WHY1"), user(2), reply("SAY2", reasoning_content="WHY2")],
    "inline": [user(1), inline(1), user(2), inline(2)],
    "tool": [user(1), reply("", "PORT1"), result(0), reply("SAY1"), user(2), reply("SAY2")],
    "tool last": [user(1), reply("", "PORT1")],
    "tool with text": [user(1), reply("SAY1", "PORT1"), result(0), reply("SAY2")],
    "tool in parallel": [
        *(user(1), reply("", "PORT1", "PORT2", reasoning_content="WHY1"), result(0), result(1)),
        reply("SAY1", reasoning_content="WHY2"),
    ],
}
TRAINED, CONTEXT = r"(?:SAY|WHY|PORT)\d", r"(?:ASK|RULE|RESULT|WRONG)\d"


def written(name, kind):
    """Or the reason for a refusal."""
    return all_written(name)[kind]


@functools.cache
def all_written(name):
    """Together, since transformers keeps fewer compiled templates than there are."""
    found = {}
    for kind, chat in CHATS.items():
        try:
            found[kind] = chat_format(name).write(Chat(read_turns("messages", chat), tools=tools_of(kind)))
        except DataError as error:
            found[kind] = str(error)
    return found


def tools_of(kind):
    return TOOLS if "tool" in kind else None


@functools.cache
def chat_format(name):
    return ChatFormat(template(name), SPECIAL_TOKENS, control_tokens(name))


def mask(text, spans):
    flags = [False] * len(text)
    for start, end in spans:
        flags[start:end] = [True] * (end - start)
    return flags


@pytest.mark.parametrize("kind", CHATS)
def test_each_part_is_on_its_side_of_the_mask_or_is_named(kind):
    for name in NAMES:
        if isinstance(found := written(name, kind), str):
            assert re.match("the chat template (failed|leaves out)", found), name
            continue
        text, trained = found.text, mask(found.text, found.spans)
        said = " ".join(omission.message for omission in found.omissions)
        for word in re.findall(f"{TRAINED}|{CONTEXT}", str(CHATS[kind])):
            if word in text:
                at = text.index(word)
                assert set(trained[at : at + len(word)]) == {bool(re.match(TRAINED, word))}, (name, word)
            else:
                assert {"WHY": "reasoning", "SAY": "the text beside a tool call"}[word[:-1]] in said, (name, word)
        assert bool(said) == any(word not in text for word in re.findall(TRAINED, str(CHATS[kind]))), (name, said)
        assert text[: found.spans[-1][1]].endswith(tuple(control_tokens(name))), name
        assert not re.search(r"(?s)^(?:<think>)?\s*</think>", text[slice(*found.spans[-1])]), name


def test_none_refuses_a_plain_chat_and_each_reply_ends_on_a_token():
    assert len(NAMES) > 100
    for name in NAMES:
        found = written(name, "plain")
        assert not isinstance(found, str), (name, found)
        assert len(found.spans) == 2, name
        assert all(found.text[:end].endswith(tuple(control_tokens(name))) for _, end in found.spans), name
        assert found.text[: found.spans[-1][1]].endswith(chat_format(name).stop_token), name


def test_a_tool_chat_is_refused_only_where_stock_transformers_fails_or_loses_a_part():
    for name in NAMES:
        for kind in (kind for kind in CHATS if "tool" in kind and isinstance(written(name, kind), str)):
            try:
                (text,), _ = render_jinja_template([CHATS[kind]], TOOLS, None, template(name), **SPECIAL_TOKENS)
            except Exception:
                continue
            needed = ["Knots.", *re.findall(r"(?:PORT|RESULT)\d", str(CHATS[kind]))]
            assert not all(word in text for word in needed), (name, kind)


def differences(text, ours, theirs):
    """Each run that only one side trains, as that side's name and the text."""
    sides = "".join("=" if one == other else "o" if one else "t" for one, other in zip(ours, theirs, strict=True))
    for run in re.finditer("o+|t+", sides):
        yield "ours" if run[0][0] == "o" else "trl", text[run.start() : run.end()], run.end() == len(text)


def is_documented(side, run, at_end):
    """The differences that docs/chats.md lists."""
    if side == "ours":
        return re.fullmatch(r"((<think>)?\s*WHY\d\s*</think>)?\s*", run)
    return re.fullmatch(r"\s*(<think>)?\s*(</think>)?\s*", run) or (at_end and run.strip() == "</s>")


def test_the_mask_is_trls_wherever_both_write_the_same_text():
    compared = 0
    for name in NAMES:
        marked = template(f"{name}_training" if f"{name}_training" in NAMES else name)
        if not re.search(r"\{%-?\s*generation", marked):
            continue
        for kind, chat in CHATS.items():
            if kind == "flagged" or isinstance(found := written(name, kind), str):
                continue
            try:
                (text,), (spans,) = render_jinja_template([chat], tools_of(kind), None, marked, True, **SPECIAL_TOKENS)
            except Exception:
                continue
            if text == found.text:
                compared += 1
                runs = differences(text, mask(text, found.spans), mask(text, spans))
                assert [run for run in runs if not is_documented(*run)] == [], (name, kind)
    assert compared > 1000
