"""What it means for a row that its chat template left a part out, and what to do about it."""

import json
import re
from collections.abc import Iterator, Mapping

from trainwright.backend.data.omissions import Omission, unheeded_flag
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.fields import TEMPLATE_KWARGS
from trainwright.backend.data.schemas.messages import FLAGS, REASONING
from trainwright.backend.data.tokenize.dialect import END_THINK, THINK, Dialect
from trainwright.backend.data.tokenize.marks import TOOLS, Marked, Unmarked, is_own_key
from trainwright.backend.data.tokenize.replies import USE_PLAIN

_TEMPLATE = "model.chat_template"
_OTHER_TEMPLATE = "Use a model whose template has them, or set model.chat_template to plain or chatml."
_ABOUT_REASONING = re.compile(r"\b[a-z_]*(?:think|reason)[a-z_]*\b")
_RESULT_TAGS = re.compile(r"<(tool_response|tool_result)>")


NO_STOP_IN_MID_CHAT = Omission(
    "the chat template ends a reply with no token of this tokenizer, so replies in mid-chat learn no stop. Use the "
    "model's own template, or plain.",
    _TEMPLATE,
    (USE_PLAIN,),
)


class Audit:
    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._words = frozenset(re.findall(r"\w+", dialect.template))
        self._reasoning_fixes: dict[bool, tuple[str, ...]] = {}

    def omissions(self, chat: Chat, marked: Marked, missing: Mapping[int, bool]) -> list[Omission]:
        """`missing` has the number of each such part, and whether some of it is there."""
        trained = chat.learned_replies
        lost = [self._judged(chat, trained, marked, missing, number) for number in missing]
        return [*lost, *self._unheeded(chat, trained, marked)]

    def _judged(
        self, chat: Chat, trained: list[int], marked: Marked, missing: Mapping[int, bool], number: int
    ) -> Omission:
        """A row is refused if its replies would follow from nothing, or its results from no call."""
        part, partly = marked.parts[number], missing[number]
        role = "" if part.turn == TOOLS else chat.messages[part.turn]["role"]
        if part.kind == "reasoning":
            return self._lost_reasoning(chat, number, marked)
        if part.kind == "key":
            return _unknown_key(part.name)
        if part.kind == "description":
            what = "descriptions of tools or their parameters"
        elif part.kind == "tool":
            what = "this row's tools"
        elif part.kind == "call":
            several = any(other[:2] == part[:2] and at not in missing for at, other in enumerate(marked.parts))
            what = "all but one of a reply's parallel tool calls" if several else "this row's tool calls"
        elif part.kind == "argument":
            what = f'the argument "{part.name:.60}" of a tool call' if part.name else "a tool call's arguments"
        elif role == "assistant":
            what = "the text beside a tool call" if "tool_calls" in chat.messages[part.turn] else "replies"
        else:  # Some write a system turn only if it comes first.
            what = f"later {role} turns" if part.turn and role == "system" else f"{role} turns"
        needed = part.kind in ("tool", "call") or (part.kind == "text" and role != "assistant")
        if needed and not partly and part.turn <= max(trained, default=TOOLS):
            raise DataError(f"the chat template leaves out {what}. {_OTHER_TEMPLATE}", USE_PLAIN)
        message = f"the chat template leaves out {'part of ' * partly}{what}. {_OTHER_TEMPLATE}"
        return Omission(message, _TEMPLATE, (USE_PLAIN,))

    def _lost_reasoning(self, chat: Chat, number: int, marked: Marked) -> Omission:
        earlier = self._dialect.writes_reasoning and any(
            message["role"] in ("user", "assistant") for message in chat.messages[marked.parts[number].turn + 1 :]
        )
        if earlier not in self._reasoning_fixes:
            self._reasoning_fixes[earlier] = next(self._keeping(chat, number, marked), ())
        fix = self._reasoning_fixes[earlier]
        if fix:
            step = f"To train on it, set {fix[0]}."
        elif earlier:
            step = "To train on it, give each such reply a row that ends with it, or use a template that keeps it."
        else:
            step = (
                "To train on it, use a model whose template writes it, or set model.chat_template to plain or chatml."
            )
        whose = "the reasoning of earlier replies" if earlier else "the replies' reasoning"
        return Omission(f"the chat template leaves out {whose}. {step}", _TEMPLATE, fix)

    def _keeping(self, chat: Chat, number: int, marked: Marked) -> Iterator[tuple[str, ...]]:
        """The settings of the template's own switches with which it writes this part."""
        for name in sorted(set(_ABOUT_REASONING.findall(self._dialect.template)) - chat.template_kwargs.keys()):
            for value in (True, False):
                try:
                    rendered = self._dialect.render(marked.messages, marked.tools, chat.template_kwargs | {name: value})
                except DataError:
                    continue
                if any(Unmarked(rendered).written(number)):
                    yield (f"model.{TEMPLATE_KWARGS}={{{name}: {json.dumps(value)}}}",)

    def _unheeded(self, chat: Chat, trained: list[int], marked: Marked) -> Iterator[Omission]:
        """What holds no text, and so could take no mark."""
        for name in chat.template_kwargs:
            if name not in self._words:
                yield Omission(
                    f'"{TEMPLATE_KWARGS}" sets "{name:.60}", which the chat template lacks. Check its spelling.'
                )
        for turn, message in enumerate(chat.messages):
            if message.get("weight") == 1:
                yield Omission(
                    f"a {message['role']} turn is flagged to be trained on, but only replies are. Remove the flag."
                )
            is_call = "tool_calls" in message and not message["content"]
            if is_call and turn and chat.messages[turn - 1]["role"] == "assistant":
                yield Omission(
                    "a tool call is kept apart from the reply before it, which so ends without it, because their "
                    "flags or other keys differ. Give both the same, or write them as one turn."
                )
            if REASONING in message and END_THINK in message["content"]:
                yield Omission(f"a reply has reasoning both in a field and between {THINK} tags. Keep one of the two.")
            for key, value in message.items() if len(message) > 2 else ():
                if isinstance(value, dict) and (flags := FLAGS.keys() & value.keys()):
                    yield unheeded_flag(f'"{key:.60}.{min(flags)}"')
                unmarked = (
                    is_own_key(message, key) and value not in ("", [], {}) and value == marked.messages[turn][key]
                )
                if unmarked and key not in self._words:
                    yield _unknown_key(key)
        for turn in trained:
            if tag := _RESULT_TAGS.search(chat.messages[turn]["content"]):
                yield Omission(f"a reply holds {tag[0]}, so a tool's result is trained on. Move it to a tool turn.")


def _unknown_key(key: str) -> Omission:
    return Omission(
        f'the key "{key:.60}" of a turn has no effect, since the chat template does not write it. Move it into the '
        'text, or remove it; to leave a reply out of the loss, give it "weight": 0.'
    )
