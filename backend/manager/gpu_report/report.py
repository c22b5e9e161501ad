"""What the report holds, and its Markdown."""

import time
from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from trainwright.backend.units import MISSING

PartName = Literal["machine", "run", "nvml", "tests", "speed", "selftest"]
Outcome = Literal["passed", "failed", "cut", "not run", "running", "waiting"]
Loop = Literal["trainwright", "stock", "stock + Liger"]
LongRowLoop = Literal[Loop, "trainwright, tiles and offloading"]

HEADING = "# Trainwright GPU report"
TITLES: dict[PartName, str] = {
    "machine": "Machine and versions",
    "run": "A queued run: stopped, resumed, verified and exported",
    "nvml": "NVML beside nvidia-smi",
    "tests": "GPU tests",
    "speed": "Speed and memory",
    "selftest": "Self-test",
}


class Table(BaseModel):
    headers: list[str]
    rows: list[list[str]]


class Measurement(BaseModel):
    """One loop on one model. It has either figures or a `reason`."""

    model: str
    method: Literal["lora", "full"]
    loop: Loop
    reason: str | None = None
    tokens_per_second: float | None = None
    flops_per_second: float | None = None
    """Of the model, on each device."""
    mfu: float | None = None
    peak_bytes: int | None = None
    estimated_peak_bytes: int | None = None
    first_loss: float | None = None
    settings: str = ""


class LongRow(BaseModel):
    """One loop on one row at two lengths. It has either figures or a `reason`."""

    loop: LongRowLoop
    lengths: list[int]
    reason: str | None = None
    peak_bytes: list[int] = []
    bytes_per_token: float | None = None
    """For each token by which the second length is longer."""
    tokens_per_second: float | None = None
    """At the second length, as is the loss."""
    first_loss: float | None = None
    settings: str = ""


class Part(BaseModel):
    name: PartName
    outcome: Outcome = "waiting"
    seconds: float | None = None
    summary: str = ""
    """While it runs, what it is doing."""
    problems: list[str] = []
    notes: list[str] = []
    tables: list[Table] = []
    measurements: list[Measurement] = []
    long_rows: list[LongRow] = []
    log: str = ""
    """The end of the output of what failed."""
    may_be_cut: bool = False
    """Whether running out of time now would be no failure."""


class GpuReport(BaseModel):
    ok: bool = False
    """It has ended, and no part failed."""
    path: str
    gpus: list[str]
    """Empty if it ran on the CPU."""
    began_at: float = Field(default_factory=time.time)
    seconds: float = 0
    parts: list[Part]

    @property
    def verdict(self) -> str:
        def named(*outcomes: Outcome) -> str:
            return ", ".join(part.name for part in self.parts if part.outcome in outcomes)

        groups = {
            "Failed": named("failed"),
            "Unfinished": named("running", "waiting"),
            "Cut short": named("cut"),
            "Not run": named("not run"),
            "Passed": named("passed"),
            "Left out": ", ".join(name for name in TITLES if all(name != part.name for part in self.parts)),
        }
        return " ".join(f"{words}: {names}." for words, names in groups.items() if names)

    @property
    def device_line(self) -> str:
        if self.gpus:
            return f"On {', '.join(self.gpus)}."
        return (
            "torch has no GPU here, so this report ran small, on one thread of the CPU. It says nothing about any GPU."
        )

    def overview(self) -> Table:
        rows = [
            [
                TITLES[part.name],
                part.outcome,
                MISSING if part.seconds is None else f"{part.seconds:.0f} s",
                part.summary,
            ]
            for part in self.parts
        ]
        return Table(headers=["Part", "Result", "Time", "Summary"], rows=rows)


def markdown(report: GpuReport) -> str:
    began = time.strftime("%Y-%m-%d at %H:%M UTC", time.gmtime(report.began_at))
    blocks = [
        HEADING,
        f"**{report.device_line}**",
        f"{report.verdict} {report.seconds:.0f} s in all, from {began}.",
    ]
    blocks.append(_table(report.overview()))
    for part in report.parts:
        blocks += [f"## {TITLES[part.name]}", f"**{part.outcome.capitalize()}.** {_text(part.summary)}".strip()]
        blocks.append("\n".join(f"- **Problem:** {_text(problem)}" for problem in part.problems))
        blocks += [_table(table) for table in part.tables if table.rows]
        blocks.append("\n".join(f"- {_text(note)}" for note in part.notes))
        blocks += [f"````text\n{part.log.strip()}\n````"] if part.log.strip() else []
    return "\n\n".join(filter(None, blocks)) + "\n"


def _text(text: str) -> str:
    return " ".join(text.split()).replace("<", r"\<")


def _table(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(_text(cell).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(table.headers), "|---" * len(table.headers) + "|", *map(line, table.rows)])
