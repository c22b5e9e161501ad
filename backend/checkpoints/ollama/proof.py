"""Comparing a layout with the trained template, on chats that share no text with those that it was derived from."""

from typing import NamedTuple

from trainwright.backend.checkpoints.ollama.layout import Layout, OllamaChat
from trainwright.backend.checkpoints.ollama.probe import said, tool
from trainwright.backend.data.schemas.messages import Message

PLAIN, MULTI_TURN, TOOLS = "plain chats", "multi-turn chats", "tool chats"

_SYSTEM = said("system", ' Answer as a "harbour master".\nBe brief.\n')
_ASK, _AGAIN = said("user", "\n When is high tide at Tórshavn? "), said("user", "And <tomorrow> & after?\n")
_ANSWER, _SHORT = said("assistant", "\n At 06:12.\n\nMind the swell. \n"), said("assistant", "Later.")
_THOUGHT = said("assistant", "At noon.", "\nThe tables say noon. \n")
_INLINE = said("assistant", "<think>\nThe tables say noon.\n</think>\n\nAt noon.")
_PORT = {"type": "string", "description": 'Such as "Oban", <any> port.'}
_OFFERED = [
    tool(
        "tides", "High & low: today's.", {"days": {"type": "integer", "description": "1, 2"}, "port": _PORT}, ["port"]
    ),
    tool("clock", "The time.", {}, []),
    tool("berths", "Free berths.", {"port": _PORT | {"enum": ["Oban", "Tórshavn"]}}, ["port"]),
]
_TIDES, _CLOCK = ("tides", {"days": 2, "port": "Tórshavn"}), ("clock", dict[str, int]())
_CALL, _RESULT = said("assistant", "", "", _TIDES), said("tool", ' {"high": "06:12"}\n')
_CHATS: dict[str, list[list[Message]]] = {
    PLAIN: [[_ASK]],
    MULTI_TURN: [[_ASK, _ANSWER, _AGAIN], [_AGAIN, _SHORT, _ASK, _ANSWER, _ASK, _SHORT, _AGAIN]],
    "chats that open with a reply": [[_ANSWER, _ASK], [_SHORT, _ASK, _ANSWER, _AGAIN]],
    "chats with a later system message": [[_ASK, _ANSWER, said("system", "Use metres. "), _AGAIN]],
    "chats with earlier reasoning": [[_ASK, _THOUGHT, _AGAIN], [_ASK, _INLINE, _AGAIN, _THOUGHT, _ASK]],
    TOOLS: [
        [_ASK],
        [_ASK, _ANSWER, _AGAIN],
        [_ASK, _CALL, _RESULT],
        [_ASK, _CALL, _RESULT, _CALL, _RESULT, _ANSWER, _AGAIN],
        [_ASK, _SHORT, _AGAIN, said("assistant", "I will look. ", "", _TIDES, _CLOCK), _RESULT, said("tool", "noon")],
        [_ASK, said("assistant", "", "It needs the tables.", _TIDES), _RESULT],
    ],
}


class Outcome(NamedTuple):
    same: list[str]
    different: dict[str, str]
    """With where the first difference lies. A kind of chat that the trained template refuses is in neither."""


def compared(chat: OllamaChat, layout: Layout) -> Outcome:
    outcome = Outcome([], {})
    for name, chats in _CHATS.items():
        if name == TOOLS and not layout.tools:
            continue
        pairs = [
            (wanted, layout.prompt(messages, tools, unthinking))
            for turns in chats
            for messages in (turns, [_SYSTEM, *turns])
            for tools in ((_OFFERED, _OFFERED[:1]) if name == TOOLS else (None,))
            for unthinking in (False, True)
            if (wanted := chat.tried(messages, tools, unthinking)) is not None
        ]
        if wrong := [pair for pair in pairs if pair[0] != pair[1]]:
            outcome.different[name] = _difference(*wrong[0])
        elif pairs:
            outcome.same.append(name)
        elif name == PLAIN:
            outcome.different[name] = "the trained template refuses even one user message"
    return outcome


def _difference(wanted: str, written: str | None) -> str:
    if written is None:
        return "Ollama refuses them"
    at = next((at for at, (one, other) in enumerate(zip(wanted, written, strict=False)) if one != other), None)
    start = max(0, (min(len(wanted), len(written)) if at is None else at) - 15)
    return f"Ollama writes {written[start : start + 50]!r} for {wanted[start : start + 50]!r}"
