"""What a run keeps of a row that is a prompt, beside its tokens."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class PromptRow(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    messages: list[dict[str, Any]]
    is_text: bool
    """Whether the row wrote its prompt as a text, and not as turns."""
    tools: list[Any] | None = None
    references: list[str]
    """Any one of them is a right answer."""
    fields: dict[str, Any]
    """All of the row's, under the names that it gave them."""

    @property
    def request(self) -> str:
        return str(self.messages[-1]["content"])
