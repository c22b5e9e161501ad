"""The shapes of rows that have labels, scores or tags, and how the values tell them apart."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any

from trainwright.backend.config.tasks import RowKind
from trainwright.backend.data.schemas import fields, labelled
from trainwright.backend.data.schemas.fields import Fields, Names
from trainwright.backend.data.schemas.labelled import Labelled
from trainwright.backend.data.schemas.parts import Parts
from trainwright.backend.data.schemas.shape import Shape

_WORDS = ("tokens", "words", *fields.TEXTS)
_TAGS = ("ner_tags", "tags", "ner", "word_labels", "slots", "pos_tags", "upos", "pos", "chunk_tags")
_LISTS = ("tags", "categories", "classes", "topics", "genres")
"""More often notes beside a text than what is to be learned from it."""
_CLASSES = (*fields.LABELS, "gold_label", "is_duplicate", *_LISTS)
_SCORES = (
    "label",
    "labels",
    "score",
    "similarity_score",
    "similarity",
    "relatedness_score",
    "rating",
    "stars",
    "target",
)
_ASKING = ("question", "query")
_PAIRS: tuple[tuple[Names, Names], ...] = (
    (fields.TEXTS, ("text_pair",)),
    *(
        ((stem + first,), (stem + second,))
        for stem in ("sentence", "text", "question")
        for first, second in (("1", "2"), ("_1", "_2"), ("_a", "_b"))
    ),
    (("premise",), ("hypothesis",)),
    (("claim",), ("evidence",)),
    (_ASKING, ("sentence", "passage", "document", "text", "answer", "context")),
)


def _shapes(noun: str, kind: RowKind, read: Callable[[Parts], Labelled], labels: Names) -> Iterator[Shape]:
    def pair(first: Names, second: Names) -> Shape:
        return Shape(
            f"sentence pair with a {noun}", (kind,), read, {"text": first, "text_pair": second, "label": labels}
        )

    yield from starmap(pair, _PAIRS)
    yield Shape(f"text with a {noun}", (kind,), read, {"text": fields.TEXTS, "label": labels}, {"text_pair": ()})
    yield pair(("prompt",), ("response", "completion"))


LABELLED_SHAPES = (
    Shape(
        "words with tags",
        ("tagged words",),
        labelled.read_tagged,
        {"text": _WORDS, "label": ("label", "labels", *_TAGS)},
    ),
    *_shapes("label", "labelled text", labelled.read_labelled, _CLASSES),
    *_shapes("score", "scored text", labelled.read_scored, _SCORES),
)

LIKELY, POSSIBLE, LAST_RESORT = range(3)


def likelihood(shape: Shape, names: Mapping[str, Names], rows: Sequence[Fields], unused: int, is_chosen: bool) -> int:
    """A last resort is taken only for a task that was asked for, and that nothing else fits.

    `is_chosen` says that the config names the label's field.
    """
    if shape not in LABELLED_SHAPES:
        return LIKELY
    text, label = names["text"][0], names["label"][0]
    values = [row[label] for row in rows if row.get(label) is not None]
    if "tagged words" in shape.kinds:
        counts = [(_count(row.get(text)), _count(row.get(label))) for row in rows]
        # A text can have as many words as labels by chance.
        is_marked = label in _TAGS or labelled.as_items(rows[0].get(text)) is not None
        is_plain = (is_marked and max(counts)[0] > 1) or len({words for words, tags in counts if words == tags}) > 2
        return LIKELY if is_plain and _mostly([words == tags for words, tags in counts]) else LAST_RESORT
    if "text_pair" in shape.needs and text in _ASKING:
        # A query that is missing, or the same throughout, is a note on where the text was found.
        queries = [str(row.get(text) or "") for row in rows]
        if not all(queries) or (len(rows) > 2 and len(set(queries)) == 1):
            return LAST_RESORT
    numbers = [labelled.as_number(value) for value in values]
    are_numbers = _mostly([number is not None for number in numbers])
    if "scored text" in shape.kinds:
        # A corpus for pre-training often has a score among its many fields.
        return LAST_RESORT if not are_numbers else POSSIBLE if unused > 2 and not names.get("text_pair") else LIKELY
    if label in _LISTS and not is_chosen:
        return LAST_RESORT
    are_scores = are_numbers and len(set(numbers)) > 2 and any(number and number % 1 for number in numbers)
    return POSSIBLE if are_scores else LIKELY


def _count(value: Any) -> int:
    return len(labelled.as_words(value) or ())


def _mostly(flags: Sequence[bool]) -> bool:
    return sum(flags) > 0.9 * len(flags)
