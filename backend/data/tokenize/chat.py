"""Writing a chat with its template: the text, the replies in it, and each part that the template left out."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainwright.backend.data.omissions import Omission
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.fields import TEMPLATE_KWARGS
from trainwright.backend.data.schemas.messages import REASONING, Message
from trainwright.backend.data.tokenize.audit import NO_STOP_IN_MID_CHAT, Audit
from trainwright.backend.data.tokenize.dialect import END_THINK, RESERVED, THINK, Dialect
from trainwright.backend.data.tokenize.marks import Marked, Part, Unmarked
from trainwright.backend.data.tokenize.replies import Frame, Replies
from trainwright.backend.data.tokenize.replies import Span as Span
from trainwright.backend.store.image_input import ImageInput

_TAG = re.compile(r"<[^<>]+>")
_ANY_REPLY: Message = {"role": "assistant", "content": "Yes."}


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
    def __init__(
        self,
        template: str,
        special_tokens: dict[str, str],
        control_tokens: Sequence[str],
        images: ImageInput | None = None,
    ) -> None:
        self.template = template
        self._dialect = Dialect(template, special_tokens, images)
        self._frame = Frame(self._dialect, control_tokens)
        self._audit = Audit(self._dialect)
        eos = [special_tokens["eos_token"]] if "eos_token" in special_tokens else []
        self.stop_tokens = self._frame.stop_tokens + ([] if self._frame.ending else eos)
        """Any of these ends a reply."""
        if not self.stop_tokens:
            raise DataError("neither the chat template nor the tokenizer has a token that ends a reply.")
        self.stop_token = self.stop_tokens[0]

    def write(self, chat: Chat) -> Written:
        kwargs, messages = chat.template_kwargs, [*map(self._dialect.adapted, chat.messages)]
        if reserved := RESERVED & kwargs.keys():
            raise DataError(f'"{TEMPLATE_KWARGS}" sets {min(reserved)}, which is not its to set. Remove that key.')
        marked, whole, missing = self._marked(messages, chat.tools, kwargs)
        trained = chat.learned_replies
        gone = {number for number, partly in missing.items() if not partly}
        spoken = {part.turn for number, part in enumerate(marked.parts) if number not in gone and part.kind != "key"}
        omissions = self._audit.omissions(chat, marked, missing)
        replies = Replies(self._frame, marked, kwargs, whole)
        spans = replies.spans([turn for turn in trained if turn in spoken])
        text = replies.text
        if spans and not self._frame.stop_tokens:
            if trained[-1] == len(messages) - 1 and trained[-1] in spoken:  # Or the model would never learn to stop.
                text = text[: spans[-1][1]] + self.stop_token
                spans[-1] = spans[-1][0], len(text)
            if trained[0] < len(messages) - 1:
                omissions.append(NO_STOP_IN_MID_CHAT)
        return Written(text, spans, omissions)

    def write_prompt(self, chat: Chat) -> Written:
        """As a server writes it, with the generation prompt."""
        answered = self.write(replace(chat, messages=[*chat.messages, _ANY_REPLY], first_learned=len(chat.messages)))
        messages = [*map(self._dialect.adapted, chat.messages)]
        text = self._dialect.render(messages, chat.tools, chat.template_kwargs, prompt=True)
        return Written(text + self._frame.missing_prompt, [], answered.omissions)

    def _marked(
        self, messages: list[Message], tools: list[Any] | None, kwargs: Mapping[str, Any]
    ) -> tuple[Marked, Unmarked, dict[int, bool]]:
        """With the number of each part that is missing, and whether only partly."""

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
            numbers, untried = [], [numbers]
            marked, whole = Marked(messages, tools, ()), Unmarked(text)
            while untried:
                more, found = rendered({*numbers, *(some := untried.pop())})
                if found and found.text == text:
                    numbers, marked, whole = [*numbers, *some], more, found
                elif len(some) > 1:
                    untried += [some[len(some) // 2 :], some[: len(some) // 2]]
        missing = {
            number: 2 * number in whole.places or 2 * number + 1 in whole.places
            for number in numbers
            if not _is_whole(marked.parts[number], whole.written(number), text)
        }
        return marked, whole, missing


def _is_whole(part: Part, written: Iterable[str], text: str) -> bool:
    """Escaping only adds to a text, and tidying takes only spaces away."""
    if part.kind in ("text", "reasoning") and any(part.edges):
        tags = "".join(part.edges).replace(THINK, "")
        if any(tag not in text for tag in _TAG.findall(tags)):
            return False
    return any(
        len(each) >= len(part.text) or len("".join(each.split())) >= len("".join(part.text.split())) for each in written
    )
