"""The table of known shapes."""

from trainwright.backend.config.tasks import RowKind, TaskName
from trainwright.backend.data.schemas import chats, documents, fields, prompts
from trainwright.backend.data.schemas.chats import Chat
from trainwright.backend.data.schemas.fields import Names
from trainwright.backend.data.schemas.labelled_shapes import LABELLED_SHAPES
from trainwright.backend.data.schemas.parts import Parts
from trainwright.backend.data.schemas.shape import Shape

_AROUND: dict[str, Names] = {"system": fields.SYSTEMS, "tools": fields.TOOLS, "images": fields.IMAGES}
_WITH_INPUT = _AROUND | {"input": fields.CONTEXTS}
OPTIONAL_ROLES = tuple(_WITH_INPUT)
_PROMPTS = (*fields.CHATS, "instruction", "prompt", *fields.QUESTIONS, "input")
_REPLIED: tuple[RowKind, ...] = ("chat", "source and target")
RANKED: tuple[RowKind, ...] = ("preference pair",)
PROMPTED: tuple[RowKind, ...] = ("prompt",)
_ASKED = ("prompt", "instruction", *fields.QUESTIONS, "input")
_REFERENCE = {"completion": tuple(dict.fromkeys(fields.REFERENCES))}


def _exchange(name: str, prompts: Names, replies: Names = fields.REPLIES) -> Shape:
    return Shape(name, _REPLIED, chats.read_exchange, {"prompt": prompts, "completion": replies}, _WITH_INPUT)


def _thumbed(shape: Shape) -> Shape:
    def read(parts: Parts) -> Chat:
        chat = shape.read(parts)
        assert isinstance(chat, Chat)
        return chats.with_thumb(chat, parts)

    return Shape("thumbs up/down", ("rated chat",), read, {"label": fields.THUMBS} | shape.needs, shape.may_have)


def _beside(chosen: Names, **others: Names) -> dict[str, Names]:
    return others | {"rejected": fields.REJECTED, "chosen": chosen}


_CHATS = (
    Shape("messages", ("chat",), chats.read_chat, {"messages": fields.CHATS}, _AROUND),
    _exchange("prompt/completion", ("prompt",), ("completion",)),
    _exchange("instruction", ("instruction",)),
    _exchange("prompt/completion", ("prompt", *fields.CHATS)),
    _exchange("question/answer", fields.QUESTIONS),
)
# The most particular first, for rows that fit several.
SHAPES = (
    Shape("preference pairs", RANKED, chats.read_pair, _beside(fields.CHOSEN, prompt=_PROMPTS), _WITH_INPUT),
    Shape("preference pairs", RANKED, chats.read_pair, _beside(fields.CHOSEN), _AROUND),
    # As ms-swift has them: the row's own reply is the chosen one.
    Shape(
        "preference pairs",
        RANKED,
        chats.read_pair,
        _beside(fields.REPLIES, prompt=_PROMPTS),
        _WITH_INPUT,
        fields.CHOSEN,
    ),
    Shape("preference pairs", RANKED, chats.read_pair, _beside(fields.CHATS), _AROUND, fields.CHOSEN + fields.REPLIES),
    *map(_thumbed, _CHATS),
    *_CHATS,
    *LABELLED_SHAPES,
    Shape(
        "source/target",
        ("source and target", "chat"),
        chats.read_exchange,
        {"source": fields.SOURCES, "target": fields.TARGETS},
        {"system": fields.SYSTEMS, "images": fields.IMAGES},
    ),
    Shape("token ids", ("text",), documents.read_ids, {"input_ids": ("input_ids",)}),
    Shape("text", ("text",), documents.read_text, {"text": fields.TEXTS}),
    Shape("prompts", PROMPTED, prompts.read_prompt, {"prompt": _ASKED}, _WITH_INPUT | _REFERENCE),
    Shape("prompts", PROMPTED, prompts.read_prompt, {"messages": fields.CHATS}, _AROUND | _REFERENCE),
)


def roles_of(task: TaskName) -> set[str]:
    return {role for shape in SHAPES if shape.suits(task) for role in (*shape.needs, *shape.may_have)}
