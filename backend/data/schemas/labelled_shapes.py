"""The shapes of rows that have labels, the most particular first."""

from trainwright.backend.data.schemas import fields, labelled
from trainwright.backend.data.schemas.shape import Shape

LABELLED_SHAPES = (
    Shape(
        "text with a label", ("labelled text",), labelled.read_labelled, {"text": fields.TEXTS, "label": fields.LABELS}
    ),
)
