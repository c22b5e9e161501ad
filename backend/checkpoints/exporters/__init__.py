"""Export formats. Each module of this folder is one: its name is the format's, and it defines `EXPORTER`."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

from trainwright.backend.checkpoints.gguf.report import GgufReport, Quantization
from trainwright.backend.checkpoints.manifest import Manifest
from trainwright.backend.checkpoints.outputs import Finding, Job, Recorded
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal
from trainwright.backend.store.evaluations import EvaluationReport
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Level
from trainwright.backend.units import listed

DEFAULT_FORMAT = "hf"


class RejectedError(Exception):
    """Discards the export. Its arguments are the reasons."""

    def __init__(self, *problems: str, levels: Sequence[Level] = ()) -> None:
        super().__init__(*problems)
        self.levels = list(levels)


@dataclass
class Asked:
    """An export, before it is a job."""

    spec: RunSpec
    model: Path
    base: Path | None
    cache: Path
    merge: bool
    dtype: Precision | None
    quantize: list[Quantization]


@dataclass
class Exporter(ABC):
    """One export of a verified checkpoint. The export job calls `size`, `write` and `verify`, in that order."""

    spec: RunSpec
    manifest: Manifest
    recorded: Recorded
    source: Path
    """The checkpoint's model folder, which must only be read."""
    base: Path | None
    """The base model's folder, if the checkpoint is an adapter."""
    draft: Path
    """The empty folder to fill."""
    merge: bool
    dtype: Precision
    run_job: Callable[[Job], Finding]
    """Waits for a device, and runs the job there in a fresh process."""
    run: RunFolder
    quantize: Sequence[Quantization]
    threads: int
    say: Callable[[str], None]
    evaluations: Sequence[EvaluationReport] = ()
    """The checkpoint's, newest first, for the model card."""
    measured: Finding = field(default_factory=Finding)
    """How far the export's outputs are from the trained model's. The exporter sets it, and the report shows it."""
    gguf: GgufReport | None = None
    """The same for GGUF files."""

    @classmethod
    def settle(cls, asked: Asked) -> None:
        """Refuse at once what the format cannot do, and fill in its defaults."""
        if asked.quantize:
            raise refusal("quantize", "applies only to the gguf format. Ask for that format, or leave it out.")

    @abstractmethod
    def size(self) -> int:
        """About how many bytes it will write."""

    @abstractmethod
    def write(self) -> Manifest:
        """Fill the draft, and return its manifest. The job then lists the files in it, with their checksums."""

    @abstractmethod
    def verify(self) -> Verdict:
        """Check the finished draft as its next user will load it. It is kept only if the verdict is `ok`."""


def exporter_for(name: str) -> type[Exporter]:
    if name not in (formats := [module.name for module in pkgutil.iter_modules(__path__)]):
        raise refusal("format", f"{name} is not an export format. Use {listed(formats, 'or')}.")
    exporter: type[Exporter] = import_module(f"{__name__}.{name}").EXPORTER
    return exporter
