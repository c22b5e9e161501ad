"""Ready-made starting points: ordinary config files whose first line is their title."""

from dataclasses import dataclass

from trainwright.assets import ASSETS
from trainwright.backend.config.documents import Document, flattened, read_document


@dataclass(frozen=True)
class Preset:
    title: str
    values: Document
    """By dotted key."""


def load_presets() -> list[Preset]:
    presets = []
    for path in sorted((ASSETS / "presets").glob("*.yaml")):
        values = flattened(read_document(path))
        if "data.train" in values:
            values["data.train"] = str((path.parent / values["data.train"]).resolve())
        presets.append(Preset(path.read_text("utf-8").splitlines()[0].removeprefix("# "), values))
    return presets
