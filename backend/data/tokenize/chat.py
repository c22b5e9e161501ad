"""Rendering a chat with its template, and finding the replies in the result.

Templates trim, wrap and rewrite what they are given, so a row's text is never searched for. A reply is found by
rendering the chat again with a marker in its place, and seeing what stayed the same around it.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.messages import Message

Span = tuple[int, int]

_MARKER = "\ue000reply\ue001"

_USE_PLAIN = "model.chat_template=plain"
_OTHER_TEMPLATE = "Use a model whose template has them, or set model.chat_template to plain or chatml."


def without_template(chat: Chat) -> tuple[str, list[Span]]:
    """As `ChatFormat.render`, to show a chat when no model has been named."""
    text, spans = f"tools: {json.dumps(chat.tools, ensure_ascii=False)}\n" if chat.tools else "", []
    for index, message in enumerate(chat.messages):
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        said = "\n".join(filter(None, [message["content"], *calls]))
        text += f"{message['role']}: {said}\n"
        if said.strip() and index in chat.learned_replies:
            spans.append((len(text) - len(said) - 1, len(text) - 1))
    return text, spans


class ChatFormat:
    def __init__(self, template: str, special_tokens: dict[str, str], control_tokens: Sequence[str]) -> None:
        self.template = self.fingerprint = template
        self._special_tokens = special_tokens
        self._written = {"assistant"}
        """What the template has been seen to write out."""
        longest_first = sorted(control_tokens, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        request = [{"role": "user", "content": "Hello"}]
        sample = self._render([*request, {"role": "assistant", "content": _MARKER}])
        if _MARKER not in sample:
            raise DataError("the chat template leaves out the assistant's reply, so the loss mask would be empty.")
        self._closing = sample.rpartition(_MARKER)[2]
        end_of_turn = self._control.search(self._closing)
        self._writes_stop = end_of_turn is not None
        self._after_stop = len(self._closing) - (end_of_turn.end() if end_of_turn else 0)
        asked, prompted = self._render(request), self._render(request, prompt=True)
        self._header = prompted[len(asked) :] if prompted.startswith(asked) else ""
        stop_token = end_of_turn[0] if end_of_turn else special_tokens.get("eos_token")
        if stop_token is None:
            raise DataError("neither the chat template nor the tokenizer has a token that ends a reply.")
        self.stop_token = stop_token

    def render(self, chat: Chat) -> tuple[str, list[Span]]:
        """The text that the model sees, and the characters of each reply with its end-of-turn token."""
        text = self._render(chat.messages, chat.tools)
        self._require_all_of(chat, text)
        spans: list[Span] = []
        for index in chat.learned_replies:
            if span := self._locate(chat, index, text, spans[-1][1] if spans else 0):
                spans.append(span)
        if spans and not self._writes_stop and chat.learned_replies[-1] == len(chat.messages) - 1:
            # Otherwise the model would never learn to stop.
            start, end = spans.pop()
            text = text[:end] + self.stop_token
            spans.append((start, len(text)))
        return text, spans

    def _require_all_of(self, chat: Chat, text: str) -> None:
        """Many templates pass over what they do not know, and the replies would then follow from nothing."""
        if chat.tools and "tools" not in self._written:
            if self._render(chat.messages) == text:
                raise DataError(f"the chat template leaves out this row's tools. {_OTHER_TEMPLATE}", _USE_PLAIN)
            self._written.add("tools")
        for index, message in enumerate(chat.messages[: max(chat.learned_replies, default=0)]):
            role = message["role"]
            # Some write a system turn only if it comes first.
            if (kind := f"later {role}" if index and role == "system" else role) not in self._written:
                marked = [*chat.messages[:index], message | {"content": "0" * 24}, *chat.messages[index + 1 :]]
                if self._render(marked, chat.tools) == text:
                    raise DataError(f"the chat template leaves out {kind} turns. {_OTHER_TEMPLATE}", _USE_PLAIN)
                self._written.add(kind)

    def _locate(self, chat: Chat, index: int, text: str, not_before: int) -> Span | None:
        reply = chat.messages[index]
        if not reply.get("tool_calls"):
            if not reply["content"].strip():
                return None
            # Most rows end on a bare reply, straight after the generation prompt. Those need no second rendering.
            ending, is_last = reply["content"] + self._closing, index == len(chat.messages) - 1
            if is_last and len(reply) == 2 and self._header and text.endswith(self._header + ending):
                return len(text) - len(ending), len(text) - self._after_stop
            return self._by_marker(chat, index, text)[0]
        so_far = replace(chat, messages=chat.messages[: index + 1])
        text_so_far = self._render(so_far.messages, chat.tools)
        without_calls = {"role": "assistant", "content": reply["content"]}
        if self._render([*chat.messages[:index], without_calls], chat.tools) == text_so_far:
            raise DataError(f"the chat template leaves out this row's tool calls. {_OTHER_TEMPLATE}", _USE_PLAIN)
        with contextlib.suppress(DataError):
            span, exact = self._by_marker(chat, index, text)
            if exact:
                return span
        # The template refuses a result that follows no call, or writes it differently. So the call is found in the
        # chat that ends with it, and then, as the template wrote it there, in the whole.
        span, _ = self._by_marker(so_far, index, text_so_far)
        call = text_so_far[slice(*span)] if span else ""
        in_place = span and span[0] >= not_before and text.startswith(text_so_far[: span[1]])
        start = span[0] if span and in_place else text.find(call, not_before)
        if not call or start < 0:
            message = "where the chat template writes a tool call cannot be told. Set model.chat_template to another."
            raise DataError(message, _USE_PLAIN)
        return start, start + len(call)

    def _by_marker(self, chat: Chat, index: int, text: str) -> tuple[Span | None, bool]:
        """And whether all that follows the reply stayed the same."""
        earlier, later = chat.messages[:index], chat.messages[index + 1 :]
        marked = self._render([*earlier, {"role": "assistant", "content": _MARKER}, *later], chat.tools)
        before, found, after = marked.partition(_MARKER)
        if not found:
            return None, True
        start = _shared_length(before, text)
        kept = _shared_length(after[::-1], text[start:][::-1])
        end, exact = len(text) - kept, kept == len(after)
        if self._writes_stop and exact and (stop := self._control.search(after, 0, len(self._closing) + 32)):
            end += stop.end()
        elif not exact:  # A call may end on another token, of which only a part differs from the usual one.
            end = next(
                (each.end() for each in self._control.finditer(text, start) if each.start() < end < each.end()), end
            )
        # What the template puts between the generation prompt and the reply, the model must also write itself.
        prompt = self._render(earlier, chat.tools, prompt=True) if earlier else text
        if start != len(prompt) < end and text.startswith(prompt) and prompt != self._render(earlier, chat.tools):
            start = len(prompt)
        return (start, end), exact

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        # Imported on use, since it takes a second. It is the renderer behind `apply_chat_template`, without torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: dict[str, Any] = self._special_tokens
        try:
            result = render_jinja_template(
                [messages], tools=tools, chat_template=self.template, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"the chat template failed ({error}). Mend the row or the template.") from None
        return result[0][0]


def _shared_length(first: str, second: str) -> int:
    if second.startswith(first):
        return len(first)
    return next((at for at, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(second))
