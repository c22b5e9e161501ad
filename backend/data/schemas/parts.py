"""A row's fields by the part that they play."""

from dataclasses import dataclass
from typing import Any

from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.fields import Fields, Names, checked_text, is_texts


@dataclass(frozen=True)
class Parts:
    fields: Fields
    names: dict[str, Names]
    numeric: frozenset[str]
    """Fields that hold numbers throughout, and are read as their digits."""
    inside_prompt: frozenset[str]
    """Inputs that this file's prompts already hold."""
    image_field: str | None = None
    """The one that the file's first rows have."""
    text_alone: bool = False
    """Whether images are to be left out."""
    row: Any = None
    """As the file has it."""

    def name(self, role: str) -> str | None:
        return next((name for name in self.names.get(role, ()) if self.fields.get(name) not in (None, "")), None)

    def required(self, role: str) -> tuple[str, Any]:
        name = self.names[role][0]
        if name not in self.fields:
            raise DataError(f'"{name}" is missing, though other rows have it. Add it or remove the row.')
        return name, self.fields[name]

    def as_text(self, name: str) -> str:
        value = self.fields[name]
        if name in self.numeric and type(value) in (int, float) and value == value:
            return str(value)
        return checked_text(name, value)

    def text(self, role: str) -> str:
        """A list of texts is sentences or, where it is what is learned, alternatives of which the first is taken."""
        name, value = self.required(role)
        if is_texts(value):
            return str(value[0]) if role in ("completion", "target") else " ".join(map(str.strip, value))
        return self.as_text(name)
