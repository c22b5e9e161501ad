"""Whether llama.cpp gives the model the tokens that it was trained on, and stops where it was trained to."""

import os
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from trainwright.backend.checkpoints.gguf.server import RefusedError, Server
from trainwright.backend.checkpoints.gguf.tokens import TrainedTokens
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.data.rows import DataError
from trainwright.backend.units import counted, listed

TEXT = "The tide turns at 06:45, so don't row out early.\n\nPack 12 flares, a café au lait and `rope = 30`."
_ASKED = {"role": "user", "content": TEXT}
_MORE = [{"role": "assistant", "content": "Noted: 12 flares."}, {"role": "user", "content": "And the weather?"}]
_PORT = {"type": "string", "description": "The port's name"}
_TOOL: dict[str, Any] = {
    "name": "tide_table",
    "description": "Gives today's tides",
    "parameters": {"type": "object", "properties": {"port": _PORT}, "required": ["port"]},
}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "tide_table", "arguments": '{"port": "Oban"}'}}
_TOOL_CHAT = "a tool chat"
CHATS: dict[str, dict[str, Any]] = {
    "a plain chat": {"messages": [_ASKED]},
    "a multi-turn chat": {"messages": [_ASKED, *_MORE]},
    "a chat with a system prompt": {"messages": [{"role": "system", "content": "Answer briefly."}, _ASKED]},
    _TOOL_CHAT: {
        "messages": [
            {"role": "user", "content": "When is high water at Oban?"},
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "name": "tide_table", "tool_call_id": _CALL["id"], "content": "High water is at noon."},
        ],
        "tools": [{"type": "function", "function": _TOOL}],
    },
}
USE_HF = "Serve the Hugging Face export instead, or try a newer llama.cpp."


def check_prompts(server: Server, tokens: TrainedTokens, used_tools: bool, found: Findings) -> list[str]:
    """Returns warnings. A tool chat that differs is only one of those, if the run's rows offered no tools."""
    warnings, same = [], []
    faults: dict[str, list[str]] = {}
    for name in CHATS if tokens.dialect else ["a text"]:
        try:
            fault = _chat_fault(server, tokens, CHATS[name]) if tokens.dialect else _text_fault(server, tokens)
        except DataError:
            found.seen.append(f"the trained template has no place for {name}")
            continue
        if fault is None:
            same.append(name)
        elif name == _TOOL_CHAT and not used_tools:
            found.unseen.append("tool chats, since their prompts differ and the run records no tools column")
            warnings.append(f"Do not send this file tools or tool calls. {fault}")
        else:
            faults.setdefault(fault, []).append(name)
    for fault, names in list(faults.items())[:1]:  # The others mostly show the same fault at another place.
        found.fault(f"{fault} That is in {listed(names)}. {USE_HF}")
    if same:
        start = "one BOS" if tokens.begins_with_bos else "no BOS added"
        found.seen.append(f"the prompt ids equal training's, with {start}, for {listed(same)}")
    elif not faults:
        found.fault("The chat template renders none of the test chats, so the prompts could not be compared.")
    return warnings


def _chat_fault(server: Server, tokens: TrainedTokens, chat: dict[str, Any]) -> str | None:
    text = tokens.render(chat["messages"], chat.get("tools"))
    if "tools" in chat and _TOOL["name"] not in text:
        raise DataError("the template leaves tools out.")
    try:
        served, count = server.apply_template(chat), server.prompt_tokens(chat)
    except RefusedError as error:
        return f"The chat template fails in llama.cpp ({error})."
    ids = server.tokenize(served, as_prompt=True)
    if ids != tokens.encode(text):  # The template may write a date or a time, which has just changed.
        text = tokens.render(chat["messages"], chat.get("tools"))
    if fault := _difference(tokens, text, tokens.encode(text), served, ids):
        return fault
    return None if count == len(ids) else f"The OpenAI endpoint gives the model {count:,} tokens, not {len(ids):,}."


def _text_fault(server: Server, tokens: TrainedTokens) -> str | None:
    expected = [tokens.bos or 0] * tokens.begins_with_bos + tokens.encode(TEXT)
    return _difference(tokens, TEXT, expected, TEXT, server.tokenize(TEXT, as_prompt=True))


def _difference(tokens: TrainedTokens, text: str, expected: list[int], served: str, ids: list[int]) -> str | None:
    if ids == expected:
        return None
    bos = "" if tokens.bos is None else tokens.spelt(tokens.bos)
    wanted, given = (len(list(takewhile(lambda token: token == tokens.bos, each))) for each in (expected, ids))
    text, served = text.removeprefix(bos), served.removeprefix(bos)
    if wanted != given and (ids[given:] == expected[wanted:] or given > 1):
        name = "A missing BOS" if given < wanted else "A doubled BOS" if wanted else "An extra BOS"
        return f"{name}: the prompt begins with {given} of {bos} in llama.cpp, and with {wanted} in training."
    if text != served:
        at = len(os.path.commonprefix([text, served]))  # noqa: RUF071
        ours, theirs = (each[max(0, at - 20) : at + 40] for each in (text, served))
        return f"A wrong chat template: llama.cpp writes {theirs!r} where training wrote {ours!r}."
    at = next((at for at, pair in enumerate(zip(expected, ids, strict=False)) if pair[0] != pair[1]), len(ids) - 1)
    trained, split = ([*map(tokens.spelt, each[max(0, at - 1) : at + 3])] for each in (expected, ids))
    return f"A different tokenizer: llama.cpp splits the same text into {split} where training had {trained}."


def check_rows(server: Server, tokens: TrainedTokens, rows: Sequence[list[int]], found: Findings) -> list[str]:
    """The run's own text may have characters that the test chats lack. No part of it goes into a message."""
    texts = [*map(tokens.decode, rows)] if tokens.dialect else [tokens.decode(row[1:-1]) for row in rows]
    differ = sum(server.tokenize(text, as_prompt=False) != tokens.encode(text) for text in texts)
    words = f"llama.cpp splits the text of {differ:,} of {counted(len(rows), 'row')} otherwise than training did."
    if 2 * differ > len(rows):
        found.fault(f"A different tokenizer: {words} {USE_HF}")
    elif differ:
        return [f"{words} Answers to such text may differ."]
    elif rows:
        found.seen.append(f"it splits the text of {counted(len(rows), 'row')} of the run into the same tokens")
    return []


def check_stops(server: Server, tokens: TrainedTokens, found: Findings) -> list[str]:
    if tokens.stop is None:
        found.unseen.append("the stop token, since the tokenizer has none")
        return []
    prompt = tokens.encode(TEXT)[:4]
    if server.stops_on(prompt, tokens.stop):
        found.seen.append(f"it stops on {tokens.spelt(tokens.stop)}, the trained token")
    else:
        found.fault(
            f"A wrong stop token: llama.cpp goes on after {tokens.spelt(tokens.stop)}, which was trained to end a "
            f"reply. {USE_HF}"
        )
    others = [tokens.spelt(each) for each in tokens.other_stops if not server.stops_on(prompt, each)]
    return [f"transformers also stops on {listed(others)}, but llama.cpp does not."] if others else []
