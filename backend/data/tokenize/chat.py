"""Writing a chat with its template: the text, the replies in it, and each part that the template left out."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainwright.backend.data.omissions import Omission
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.fields import TEMPLATE_KWARGS
from trainwright.backend.data.schemas.messages import REASONING, Message
from trainwright.backend.data.tokenize.dialect import END_THINK, RESERVED, THINK, Dialect
from trainwright.backend.data.tokenize.marks import TOOLS, Marked, Part, Unmarked, is_own_key
from trainwright.backend.data.tokenize.replies import USE_PLAIN, Frame, Replies
from trainwright.backend.data.tokenize.replies import Span as Span

_TEMPLATE = "model.chat_template"
_OTHER_TEMPLATE = "Use a model whose template has them, or set model.chat_template to plain or chatml."
_ABOUT_REASONING = re.compile(r"\b[a-z_]*(?:think|reason)[a-z_]*\b")
_RESULT_TAGS = re.compile(r"<(tool_response|tool_result)>")


@dataclass(frozen=True)
class Written:
    text: str
    spans: list[Span]
    """The characters of each reply that is trained on, with its end-of-turn token."""
    omissions: list[Omission]


def without_template(chat: Chat) -> tuple[str, list[Span]]:
    """The text and the replies, to show a chat when no model has been named."""
    text, spans = f"tools: {json.dumps(chat.tools, ensure_ascii=False)}\n" if chat.tools else "", []
    replies = chat.learned_replies
    for index, message in enumerate(chat.messages):
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ())
        ]
        reasoning = f"{THINK}{message[REASONING]}{END_THINK}" if message.get(REASONING) else ""
        said = "\n".join(filter(None, [reasoning, message["content"], *calls]))
        text += f"{message['role']}: {said}\n"
        if said.strip() and index in replies:
            spans.append((len(text) - len(said) - 1, len(text) - 1))
    return text, spans


class ChatFormat:
    def __init__(self, template: str, special_tokens: dict[str, str], control_tokens: Sequence[str]) -> None:
        self.template = self.fingerprint = template
        self._dialect = Dialect(template, special_tokens)
        self._frame = Frame(self._dialect, control_tokens)
        self._words = frozenset(re.findall(r"\w+", template))
        self._reasoning_fixes: dict[bool, tuple[str, ...]] = {}
        eos = [special_tokens["eos_token"]] if "eos_token" in special_tokens else []
        self.stop_tokens = self._frame.stop_tokens + ([] if self._frame.ending else eos)
        """Any of these ends a reply."""
        if not self.stop_tokens:
            raise DataError("neither the chat template nor the tokenizer has a token that ends a reply.")
        self.stop_token = self.stop_tokens[0]

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        written = self.write(chat)
        return written.text, written.spans

    def write(self, chat: Chat) -> Written:
        kwargs, messages = chat.template_kwargs, [*map(self._dialect.adapted, chat.messages)]
        if reserved := RESERVED & kwargs.keys():
            raise DataError(f'"{TEMPLATE_KWARGS}" sets {min(reserved)}, which is not its to set. Remove that key.')
        marked, whole, missing = self._marked(messages, chat.tools, kwargs)
        trained = chat.learned_replies
        gone = [part for part, partly in missing if not partly]
        written = [part for part in marked.parts if not any(part is other for other in gone)]
        omissions = [self._judged(chat, trained, part, partly, marked, written) for part, partly in missing]
        spoken = {part.turn for part in written if part.kind != "key"}
        replies = Replies(self._frame, marked, kwargs, whole)
        spans = [span for turn in trained if turn in spoken for span in replies.spans(turn)]
        text = replies.text
        if spans and not self._frame.stop_tokens:
            if trained[-1] == len(messages) - 1 and trained[-1] in spoken:  # Or the model would never learn to stop.
                text = text[: spans[-1][1]] + self.stop_token
                spans[-1] = spans[-1][0], len(text)
            if trained[0] < len(messages) - 1:
                message = (
                    "the chat template ends a reply with no token of this tokenizer, so replies in mid-chat learn no "
                    "stop. Use the model's own template, or plain."
                )
                omissions.append(Omission(message, _TEMPLATE, (USE_PLAIN,)))
        omissions += self._unheeded(chat, trained, marked)
        return Written(text, spans, omissions)

    def _marked(
        self, messages: list[Message], tools: list[Any] | None, kwargs: Mapping[str, Any]
    ) -> tuple[Marked, Unmarked, list[tuple[Part, bool]]]:
        """With the parts that are missing, and whether only partly."""

        def rendered(only: set[int] | None = None) -> tuple[Marked, Unmarked | None]:
            marked = Marked(messages, tools, only)
            try:
                return marked, Unmarked(self._dialect.render(marked.messages, marked.tools, kwargs))
            except DataError:
                return marked, None

        text, (marked, whole) = self._dialect.render(messages, tools, kwargs), rendered()
        numbers: Sequence[int] = range(len(marked.parts))
        if whole is None or whole.text != text:
            # The template acts on what a part says, so it has read that part, which goes without marks.
            numbers = [number for number in numbers if (alone := rendered({number})[1]) and alone.text == text]
            marked, whole = rendered(set(numbers))
            if whole is None or whole.text != text:
                raise DataError(
                    f"where the chat template writes a reply cannot be told. Set {_TEMPLATE} to another.", USE_PLAIN
                )
        missing = [
            (marked.parts[number], 2 * number in whole.places or 2 * number + 1 in whole.places)
            for number in numbers
            if not any(_holds(written, marked.parts[number].text) for written in whole.written(number))
        ]
        return marked, whole, missing

    def _judged(
        self, chat: Chat, trained: list[int], part: Part, partly: bool, marked: Marked, written: list[Part]
    ) -> Omission:
        """A row is refused if its replies would follow from nothing, or its results from no call."""
        role = "" if part.turn == TOOLS else chat.messages[part.turn]["role"]
        if part.kind == "reasoning":
            return self._lost_reasoning(chat, part, marked)
        if part.kind == "key":
            return _unknown_key(part.name)
        if part.kind == "description":
            what = "descriptions of tools or their parameters"
        elif part.kind == "tool":
            what = "this row's tools"
        elif part.kind == "call":
            several = any(other[:2] == part[:2] for other in written)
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

    def _lost_reasoning(self, chat: Chat, part: Part, marked: Marked) -> Omission:
        earlier = self._dialect.writes_reasoning and any(
            message["role"] in ("user", "assistant") for message in chat.messages[part.turn + 1 :]
        )
        if earlier not in self._reasoning_fixes:
            self._reasoning_fixes[earlier] = next(self._keeping(chat, marked.parts.index(part), marked), ())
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
        for name in sorted(set(_ABOUT_REASONING.findall(self.template)) - chat.template_kwargs.keys()):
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
            for key, value in message.items() if len(message) > 2 else ():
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


def _holds(written: str, text: str) -> bool:
    """Escaping only adds to a text, and tidying takes only spaces away."""
    return len(written) >= len(text) or len("".join(written.split())) >= len("".join(text.split()))
