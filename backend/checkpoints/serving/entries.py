"""What the model cards, the console, the command and the APIs all show of serving a model."""

from typing import Literal

from pydantic import BaseModel

from trainwright.backend.units import listed

Engine = Literal["llama-server", "ollama", "vllm", "vllm-adapter", "transformers"]
TITLES: dict[Engine, str] = {
    "llama-server": "llama-server",
    "ollama": "Ollama",
    "vllm": "vLLM",
    "vllm-adapter": "vLLM with LoRA",
    "transformers": "transformers serve",
}


class NeededExport(BaseModel):
    """The arguments of the export that gives an engine the form that it reads."""

    format: str
    merge: bool = False

    @property
    def options(self) -> str:
        """As the `export` command takes them."""
        return "--merge" if self.merge else f"--format {self.format}"


class ServingEntry(BaseModel):
    """How one engine serves the model, or why it cannot."""

    engine: Engine
    title: str
    command: str | None = None
    """For a POSIX shell. None if the engine would refuse these files, or would serve another model than was trained."""
    note: str = ""
    """Without a command, why there is none."""
    warnings: list[str] = []
    """Where what it serves is known to differ from what was trained."""
    tested: bool = False
    """Whether Trainwright's tests run this line, for a tiny model, and compare its answer with `generate`."""
    base_url: str | None = None
    model: str | None = None
    """The name that a request must give."""
    client: str | None = None
    """Python that asks the endpoint through the `openai` package."""
    needs: NeededExport | None = None
    export: str | None = None
    """The name of the kept export that the command serves, if a checkpoint's own files would not do."""


class Serving(BaseModel):
    entries: list[ServingEntry] = []
    obstacle: str | None = None
    """Why there are no entries."""

    @property
    def offered(self) -> list[ServingEntry]:
        return [each for each in self.entries if each.command]

    @property
    def withheld(self) -> list[list[ServingEntry]]:
        """The other entries, with those together that have one reason."""
        by_reason: dict[str, list[ServingEntry]] = {}
        for entry in (each for each in self.entries if not each.command):
            by_reason.setdefault(entry.note, []).append(entry)
        return list(by_reason.values())

    @property
    def withheld_in_words(self) -> list[str]:
        """A line for each reason, with the command that removes it."""
        lines = []
        for alike in self.withheld:
            advice = f" Use `trainwright export RUN {needs.options}`." if (needs := alike[0].needs) else ""
            lines.append(f"{listed(each.title for each in alike)}: {alike[0].note}{advice}")
        return lines


def withheld(engine: Engine, why: str, needs: NeededExport | None = None) -> ServingEntry:
    return ServingEntry(engine=engine, title=TITLES[engine], note=why, needs=needs)
