"""Rows that are chats, exchanges or preference pairs."""

from dataclasses import dataclass, field, replace
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.calls import read_tools
from trainwright.backend.data.schemas.fields import IMAGES, TEMPLATE_KWARGS, checked_text, shown, unpacked
from trainwright.backend.data.schemas.image_slots import (
    IMAGE,
    SLOTS,
    GivenImage,
    asks_for_images,
    images_in,
    looks_like_images,
    with_images,
    without_images,
)
from trainwright.backend.data.schemas.messages import WRITTEN_TURNS, Message, is_transcript, is_turns, read_turns
from trainwright.backend.data.schemas.parts import Parts

_THUMBS = {
    **dict.fromkeys(("true", "1", "1.0", "yes", "up", "good"), True),
    **dict.fromkeys(("false", "0", "0.0", "-1", "no", "down", "bad"), False),
}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    first_learned: int = 0
    """Replies before this message belong to the prompt."""
    tools: list[Any] | None = None
    wanted: bool | None = None
    """A thumb up or down on the last reply."""
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    images: tuple[GivenImage, ...] = ()
    """One for each `IMAGE` in the messages."""
    images_left_out: tuple[Any, ...] = ()
    """What the row had of them, if its text is to be trained on alone."""

    @property
    def learned_replies(self) -> list[int]:
        return [
            index
            for index, message in enumerate(self.messages)
            if index >= self.first_learned and message["role"] == "assistant" and message.get("weight") != 0
        ]

    @property
    def prompt(self) -> list[Message]:
        return self.messages[: min(self.learned_replies, default=len(self.messages))]


@dataclass(frozen=True)
class Pair:
    chosen: Chat
    rejected: Chat


def thumb(value: Any) -> bool | None:
    return _THUMBS.get(str(value).strip().lower())


def holds_turns(value: Any) -> bool:
    return is_turns(value) or bool(isinstance(value, str) and WRITTEN_TURNS.match(value))


def _turns(parts: Parts, role: str, speaker: str) -> list[Message]:
    name, value = parts.required(role)
    if holds_turns(value):
        return read_turns(name, value)
    return [{"role": speaker, "content": parts.text(role)}]


def whole_chat(parts: Parts, messages: list[Message], first_learned: int) -> Chat:
    system, tools = parts.name("system"), parts.name("tools")
    if system and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": parts.as_text(system)}, *messages]
        first_learned += 1
    elif system and not messages[0]["content"].strip():
        messages = [messages[0] | {"content": parts.as_text(system)}, *messages[1:]]
    offered = read_tools(tools, parts.fields[tools]) if tools else None
    return _with_its_images(Chat(messages, first_learned, offered, template_kwargs=_template_kwargs(parts)), parts)


def _with_its_images(chat: Chat, parts: Parts) -> Chat:
    if parts.text_alone:
        messages, taken = without_images(chat.messages)
        listed = [parts.fields[name] for name in IMAGES if looks_like_images(parts.fields.get(name))]
        return replace(chat, messages=messages, images_left_out=(*taken, *listed))
    name, given = parts.image_field, []
    for each in parts.names.get("images", ()):
        if each in parts.fields and (given := images_in(each, parts.fields[each])):
            name = each
            break
    if name is None and not any(IMAGE in message["content"] for message in chat.messages):
        return chat
    messages, images = with_images(chat.messages, given, name)
    return replace(chat, messages=messages, images=images) if images else chat


def _template_kwargs(parts: Parts) -> dict[str, Any]:
    value = parts.fields.get(TEMPLATE_KWARGS)
    value = unpacked(TEMPLATE_KWARGS, value if value and value == value else {})
    if not isinstance(value, dict):
        raise DataError(f'"{TEMPLATE_KWARGS}" holds {shown(value)}, not an object. Mend or remove the row.')
    return value


def read_chat(parts: Parts) -> Chat:
    name, value = parts.required("messages")
    messages = read_turns(name, value)
    if not any(message["role"] == "assistant" for message in messages):
        raise DataError(
            f'"{name}" has no assistant turn, so there is nothing to learn. Add the reply or remove the row.'
        )
    return whole_chat(parts, messages, 0)


def history_of(parts: Parts) -> list[Message]:
    history = unpacked("history", parts.fields.get("history") or None) or []
    if history and is_turns(history):
        return read_turns("history", history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise DataError('"history" must be a list of [request, reply] pairs. Mend or remove the row.')
    return [
        {"role": role, "content": checked_text("history", text)}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def prompt_of(parts: Parts, role: str) -> list[Message]:
    turns = _turns(parts, role, "user")
    for name in parts.names.get("input", ()):
        value = parts.fields.get(name)
        # pandas writes an empty cell as NaN; an object here is the prompt itself.
        if value is None or value != value or isinstance(value, dict) or name == parts.names[role][0]:
            continue
        context, request = parts.as_text(name), turns[-1]["content"]
        if context.strip() and not (name in parts.inside_prompt and context in request):
            turns[-1]["content"] = f"{request}\n\n{context}" if request.strip() else context
    return turns


def read_exchange(parts: Parts) -> Chat:
    asking, answering = ("source", "target") if "source" in parts.names else ("prompt", "completion")
    history, prompt = history_of(parts), prompt_of(parts, asking)
    completion = _turns(parts, answering, "assistant")
    if _is_transcript_of(value := parts.required(answering)[1], parts.required(asking)[1]):
        completion = read_turns(answering, value)
    if completion[0]["role"] != "assistant":
        prompt, completion = _without_the_request(prompt, _turns(parts, asking, "user"), completion)
    # Replies in a `history` are learned, as where that field comes from; those inside a prompt are not.
    return whole_chat(parts, [*history, *prompt, *completion], 0 if history else len(prompt))


def _is_transcript_of(value: Any, prompt: Any) -> bool:
    """A reply that merely is a dialogue has neither the prompt as a request, nor the prompt as its start."""
    if not (is_transcript(value) and isinstance(prompt, str) and (asked := prompt.strip())):
        return False
    requests = [turn["content"].strip() for turn in read_turns("", value) if turn["role"] == "user"]
    return asked in requests or (is_transcript(asked) and value.lstrip().startswith(asked))


def _without_the_request(
    prompt: list[Message], request: list[Message], chat: list[Message]
) -> tuple[list[Message], list[Message]]:
    """A completion that is the whole chat has the request in it already. `prompt` is that request with its input."""
    asked, said = (
        [(turn["role"], turn["content"].replace(IMAGE, "").strip()) for turn in turns] for turns in (request, chat)
    )
    for start in range(len(chat) - len(request)):
        if said[start : start + len(request)] == asked:
            merged = [
                old if SLOTS in old and SLOTS not in new else old | new
                for old, new in zip(chat[start:], prompt, strict=False)
            ]
            return chat[:start] + merged, chat[start + len(request) :]
    return prompt, chat


def read_pair(parts: Parts) -> Pair:
    sides = [_turns(parts, role, "assistant") for role in ("chosen", "rejected")]
    given = [parts.required(role) for role in ("chosen", "rejected")]
    asked = parts.required("prompt")[1] if "prompt" in parts.names and is_transcript(given[0][1]) else None
    if all(is_transcript(value) and (not asked or _is_transcript_of(value, asked)) for _, value in given):
        sides = [read_turns(name, value) for name, value in given]
    wholes = [side for side in sides if side[0]["role"] != "assistant"]
    if len(wholes) < len(sides):
        if wholes:  # The other side stands in for all that follows the last request.
            last = max((at for at, turn in enumerate(wholes[0]) if turn["role"] == "user"), default=0)
            prompt = wholes[0][: last + 1]
        elif "prompt" in parts.names:
            prompt = [*history_of(parts), *prompt_of(parts, "prompt")]
        else:
            raise DataError("the replies have no prompt. Name its field in data.columns.prompt.")
        sides = [side if side in wholes else prompt + side for side in sides]
    shared = next((at for at, (one, other) in enumerate(zip(*sides, strict=False)) if one != other), len(sides[0]) - 1)
    if not all(side[shared:] and side[shared]["role"] == "assistant" for side in sides):
        raise DataError("the chosen and rejected chats differ before a reply. Give both the same prompt.")
    chosen, rejected = (whole_chat(parts, side, shared) for side in sides)
    if chosen.images and chosen.messages[: chosen.first_learned] != rejected.messages[: chosen.first_learned]:
        raise DataError("only one of its replies has an image marker, so the prompts would differ. Mend the row.")
    unread = parts.fields.get(parts.names["prompt"][0]) if wholes and "prompt" in parts.names else None
    if not (chosen.images or parts.text_alone) and asks_for_images(unread, markers=False):
        raise DataError("its prompt has an image, which the chosen and rejected chats lack. Put it in both.")
    return Pair(chosen, rejected)


def with_thumb(chat: Chat, parts: Parts) -> Chat:
    name, value = parts.required("label")
    if (wanted := thumb(value)) is None:
        raise DataError(f'"{name}" holds {shown(value)}. Use true for a wanted reply, and false for an unwanted one.')
    return replace(chat, wanted=wanted, first_learned=max(chat.learned_replies, default=len(chat.messages)))
