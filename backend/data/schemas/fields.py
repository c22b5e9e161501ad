"""The names that people give to the fields of a row, and what each name stands for."""

import functools
import json
import re
from typing import Any

from trainwright.backend.data.rows import DataError, Row

Fields = dict[str, Any]
Names = tuple[str, ...]

CHATS = ("messages", "conversations", "conversation", "chat", "turns", "input.messages")
QUESTIONS = ("question", "query", "problem")
REPLIES = ("completion", "output", "response", "answer", "solution", "reply", "answers.text")
REFERENCES = ("answer", "ground_truth", "reward_model.ground_truth", "reference", *REPLIES, "target")
SOURCES = ("source", "src", "input", "input_text", "document", "article", "dialogue", "text", "translation.*")
TARGETS = ("target", "tgt", "output", "target_text", "summary", "highlights", "translation.*")
CHOSEN = ("chosen", "preferred_output", "chosen_response", "response_chosen", "accepted", "chosen_messages")
REJECTED = ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_messages")
THUMBS = ("label", "kto_tag", "thumbs_up", "thumbs")
TEXTS = ("text", "sentence", "content", "review", "message", "comment", "tweet", "sms", "utterance", "document", "body")
LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "target", "label_text")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt")
IMAGES = ("images", "image", "image_paths", "image_path", "image_files", "image_file", "file_name", "file_names")
"""The last two are those of the `metadata.jsonl` in an image folder of Hugging Face's."""
TEMPLATE_KWARGS = "chat_template_kwargs"
TOOLS = ("tools", "functions", "input.tools")

KNOWN = frozenset(
    (*CHATS, *QUESTIONS, *REPLIES, *SOURCES, *TARGETS, *CHOSEN, *REJECTED, *TEXTS, *LABELS, *CONTEXTS, *SYSTEMS)
) | {"prompt", "instruction", "input_ids"}


@functools.lru_cache(maxsize=1024)
def field_name(written: str) -> str:
    """In any case, and with any stray spaces."""
    return re.sub(r"[\s-]+", "_", written.replace("\ufeff", "").replace("\u200b", "").strip()).lower()


def fields_of(row: Row) -> Fields:
    """The fields of an object inside the row come too, by names such as `translation.en`."""
    if row.fault:
        raise DataError(row.fault)
    if isinstance(value := row.value, str):
        return {"text": value}
    if isinstance(value, list) and value and all(isinstance(turn, dict) for turn in value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise DataError(f"the row is {shown(value)}, not an object with named fields. Mend or remove it.")
    fields = {field_name(name): item for name, item in value.items()}
    if len(fields) < len(value):
        raise DataError("two of its fields differ only in case or spaces. Rename one.")
    for name, item in list(fields.items()):
        if isinstance(item, dict):
            fields |= {f"{name}.{field_name(inner)}": part for inner, part in item.items()}
    return fields


def unpacked(name: str, value: Any) -> Any:
    """Many data sets keep JSON inside a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise DataError(f'"{name}" holds {shown(value)}, which is not valid JSON. Mend or remove the row.') from None


def shown(value: Any) -> str:
    return f"{json.dumps(value, default=str):.40}"


def checked_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise DataError(f'"{name}" holds {shown(value)}, not text. Mend or remove the row.')
    return value


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
