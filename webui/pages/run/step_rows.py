"""The rows of the step that a chart points at."""

from typing import Any

from trainwright.webui.pages.layout import View
from trainwright.webui.pages.run.reading import Reading

PARTS: dict[str, View] = {}


def overview(_run: Reading) -> dict[str, Any]:
    return {}
