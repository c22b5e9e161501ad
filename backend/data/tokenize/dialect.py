"""Running a chat template, with messages in the form that it takes. That form is found by trying, never by name."""

import functools
from collections.abc import Mapping
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.calls import arguments_as_text
from trainwright.backend.data.schemas.image_slots import IMAGE
from trainwright.backend.data.schemas.messages import REASONING, REASONING_KEYS, Message
from trainwright.backend.store.image_input import ImageInput

THINK, END_THINK = "<think>", "</think>"
RESERVED = frozenset(
    ("messages", "tools", "add_generation_prompt", "chat_template", "conversations", "continue_final_message")
) | {"return_assistant_tokens_mask"}
"""Names that the renderer has its own use for."""

ASKED, SAID, THOUGHT = "\ue000request\ue001", "\ue000reply\ue001", "\ue000reasoning\ue001"
REQUEST: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
_IMAGE_PART = {"type": "image"}
_CALL_ID = "call00001"
RESULT: Message = {"role": "tool", "content": ASKED, "name": "look", "tool_call_id": _CALL_ID}


class Dialect:
    def __init__(self, template: str, special_tokens: Mapping[str, Any], images: ImageInput | None = None) -> None:
        self.template, self._special_tokens = template, dict(special_tokens)
        self._typed = False
        """Whether it takes content only as a list of typed parts."""
        if (as_text := self._turns_written()) < 2:
            self._typed = True
            self._typed = self._turns_written() > as_text
        self._image_as_text: str | None = None
        """What is written into the text for an image, if the template knows no part of that type."""
        if images:
            written = self.tried([REQUEST | {"content": IMAGE + ASKED}, REPLY])
            self._image_as_text = None if images.placeholder in written and ASKED in written else images.marker

    def _turns_written(self) -> int:
        written = self.tried([REQUEST, REPLY])
        return (ASKED in written) + (SAID in written)

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        prompt: bool = False,
    ) -> str:
        # Imported on use, since it takes a second. It is the renderer behind `apply_chat_template`, without torch.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {**self._special_tokens, **(kwargs or {})}
        chat = [*map(self._given, messages)]
        try:
            result = render_jinja_template(
                [chat], tools=tools, chat_template=self.template, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise DataError(f"the chat template failed ({error}). Mend the row or the template.") from None
        return result[0][0]

    def tried(self, messages: list[Message], prompt: bool = False) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render(messages, prompt=prompt)
        except DataError:
            return ""

    def _given(self, message: Message) -> Message:
        if REASONING in message:
            message = dict.fromkeys(REASONING_KEYS, message[REASONING]) | message
        content = message["content"]
        if IMAGE in content and self._image_as_text:
            message = message | {"content": (content := content.replace(IMAGE, self._image_as_text))}
        elif IMAGE in content:
            parts = [part for text in content.split(IMAGE) for part in (_IMAGE_PART, {"type": "text", "text": text})]
            return message | {"content": [part for part in parts[1:] if part.get("text") != ""]}
        return message | {"content": [{"type": "text", "text": content}]} if self._typed else message

    def adapted(self, message: Message) -> Message:
        """With its reasoning and its arguments where this template will write them, if it has such a place."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        if END_THINK in content:
            if REASONING not in message and self._reasoning_moves_to == "field":
                reasoning, _, answer = content.rpartition(END_THINK)
                message = message | {REASONING: reasoning.replace(THINK, "", 1).strip(), "content": answer.lstrip("\n")}
        elif REASONING in message and self._reasoning_moves_to == "content":
            others = {key: value for key, value in message.items() if key != REASONING}
            message = others | {"content": _inline(message[REASONING], content)}
        if "tool_calls" in message and self._wants_arguments_as_text:
            message = message | {"tool_calls": [*map(_with_text_arguments, message["tool_calls"])]}
        return message

    @functools.cached_property
    def _reasoning_moves_to(self) -> str | None:
        as_field = THOUGHT in self.tried([REQUEST, REPLY | {REASONING: THOUGHT}])
        written = self.tried([REQUEST, REPLY | {"content": _inline(THOUGHT, SAID)}]).rpartition(ASKED)[2]
        inline = THOUGHT in written and written.count(END_THINK) == 1  # Not after an empty block of the template's.
        if as_field and not inline:
            return "field"
        # Any template passes the tags on as text. One that spells them out itself is that of a model which thinks so.
        return "content" if inline and not as_field and "think>" in self.template else None

    @functools.cached_property
    def writes_reasoning(self) -> bool:
        """Of a chat's last reply, at least."""
        return THOUGHT in self.tried([REQUEST, self.adapted(REPLY | {REASONING: THOUGHT})])

    @functools.cached_property
    def _wants_arguments_as_text(self) -> bool:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": "look", "arguments": {"place": "Oban"}}}
        as_object, as_text = (
            self.tried([REQUEST, {"role": "assistant", "content": "", "tool_calls": [each]}])
            for each in (call, _with_text_arguments(call))
        )
        # An object that is printed as it is comes out as Python, not as JSON.
        return '{"place": "Oban"}' in as_text and ("Oban" not in as_object or "{'place': 'Oban'}" in as_object)


def _inline(reasoning: str, answer: str) -> str:
    return f"{THINK}\n{reasoning.strip()}\n{END_THINK}\n\n{answer}"


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    return call | {"function": call["function"] | {"arguments": arguments_as_text(call["function"]["arguments"])}}
