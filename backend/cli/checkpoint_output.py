"""How checkpoints and verdicts are printed."""

import shlex
import time
from collections.abc import Sequence
from itertools import groupby

from rich.text import Text

from trainwright.backend.checkpoints.gguf.choosing import answer, fate, figures, legend, safer
from trainwright.backend.checkpoints.gguf.report import GgufReport
from trainwright.backend.cli.output import clock, print_table, say
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.manager.results import ExportReport, KeptExport, Verdict
from trainwright.backend.store.summaries import CheckpointInfo, Level, WaitingWork
from trainwright.backend.units import duration, listed, number, size

_STYLES = {"passed": "green", "passed in part": "yellow", "not run": "dim", "failed": "red"}
_DAMAGED = Text("damaged", "red")


def print_checkpoints(checkpoints: Sequence[CheckpointInfo]) -> None:
    if not checkpoints:
        say("No checkpoints yet.")
        return
    rows = [
        (
            info.run_id,
            str(info.step) + (" (pinned)" if info.pinned else ""),
            ", ".join(f"{name} {stored_metric(name).format(value)}" for name, value in info.scores.items())
            + (" (best)" if info.best else ""),
            size(info.size_bytes),
            size(info.disk_bytes),
            _verified(info),
            _reloaded(info),
            clock(info.created_at),
            info.model_dir,
        )
        for info in checkpoints
    ]
    print_table(("Run", "Step", "Validation", "Size", "On disk", "Verification", "Reloaded", "Saved", "Model"), rows)
    for run, words in dict.fromkeys((info.run_id, words) for info in checkpoints for words in info.warnings):
        say(f"warning: {run}: {words}", "yellow")
    for info in checkpoints:
        if info.ok and info.state_problems:
            words = f"The model is whole, but no run can resume from it. {info.state_problems[0]}"
            say(f"warning: {info.run_id}, step {info.step}: {words}", "yellow")


def _verified(info: CheckpointInfo) -> Text:
    if not info.ok:
        return Text("not verified") if info.ok is None else _DAMAGED
    if info.state_problems:
        return Text("model only", "yellow")
    return Text("ok in part", "yellow") if info.unchecked else Text("ok", "green")


def _reloaded(info: CheckpointInfo) -> Text:
    outcome = next((level.outcome for level in info.levels if level.number == 3), "not run")
    return Text(outcome, _STYLES[outcome])


def _model_of(work: WaitingWork) -> str:
    return f"step {work.step:,} of {work.run_name}" if work.run_name else work.model_dir or ""


def print_waiting(waiting: Sequence[WaitingWork]) -> None:
    if not waiting:
        say("No reload check, export or question is waiting for a device. For queued runs, see `trainwright list`.")
        return
    rows = [
        (each.id, each.work, each.waiting_for, duration(time.time() - each.since), _model_of(each)) for each in waiting
    ]
    print_table(("Id", "Work", "Waiting for", "So far", "Model"), rows)
    if any(each.wants_gpu for each in waiting):
        say("`trainwright waiting --cpu ID` runs one on the CPU instead.", "dim")


def print_exports(exports: Sequence[KeptExport]) -> None:
    if not exports:
        say("No exports are kept in this workspace. `trainwright export RUN` makes one.")
        return
    rows = [
        (
            each.name,
            each.run_name or "",
            size(each.size_bytes),
            *((Text("ok", "green"), each.model_dir) if each.ok else (_DAMAGED, "")),
        )
        for each in exports
    ]
    print_table(("Name", "Run", "Size", "Files", "Model"), rows)
    for each in exports:
        if each.gguf and each.ok:
            say(f"\n{each.name}", "bold")
            print_damage(each.gguf)
        for words in each.warnings:
            say(f"warning: {each.name}: {words}", "yellow")
        if each.problems:
            advice = f"Export it again, or run `trainwright exports --delete {shlex.quote(each.name)}`."
            say(f"damaged: {each.name}: {each.problems[0]} {advice}", "red")


def print_status(status: str) -> None:
    say(status, "dim", stderr=True)


def _print_levels(levels: Sequence[Level], problems: Sequence[str]) -> None:
    for level in levels:
        say(f"Level {level.number}, {level.name.lower()}: {level.outcome}", _STYLES[level.outcome])
        say(f"  {level.summary}")
    for line in problems:
        say(line, "red")


def print_verdict(verdict: Verdict) -> None:
    for words in verdict.mended:
        say(f"mended: {words}")
    for file, changes in groupby(verdict.changes, lambda change: change.file):
        say(file, "bold")
        for change in changes:
            say(f"  {change.words}")
    _print_levels(verdict.levels, verdict.problems)
    if verdict.gguf:
        say("As recorded at the export:", "bold")
        print_damage(verdict.gguf)
    for words in verdict.warnings:
        say(f"warning: {words}", "yellow")
    say(verdict.headline, _STYLES[verdict.outcome])


def print_export(report: ExportReport) -> None:
    _print_levels(report.levels, report.problems)
    if report.gguf:
        print_damage(report.gguf, report.ok)
    if not report.ok:
        say("Nothing was exported.", "red")
        if report.gguf and (larger := safer(report.gguf)):
            again = f"trainwright export {shlex.quote(report.run_id)} --step {report.step} --format gguf"
            say(f"The unquantized file passed, so try a larger one: `{again} --quantize {larger}`.", "yellow")
        return
    if report.gguf:
        _print_gguf(report, report.gguf)
    else:
        _print_folder(report)
    if report.pushed_to:
        say(f"Pushed to {report.pushed_to}")


def _print_gguf(report: ExportReport, gguf: GgufReport) -> None:
    for words in report.warnings:
        say(f"warning: {words}", "yellow")
    files = f"{listed(each.quantize for each in gguf.kept)}; {size(report.size_bytes)}"
    say(f"The GGUF export of step {report.step} is in {report.dir} ({files}). {answer(gguf)}".rstrip(), "green")
    say(f"Next: `trainwright serving {shlex.quote(report.name or str(report.dir))}` gives the lines that serve it.")


def _print_folder(report: ExportReport) -> None:
    what = {"adapter": "The adapter", "merged": "The merged model", "model": "The model"}[report.kind]
    say(f"{what} of step {report.step} is in {report.dir} ({report.dtype}, {size(report.size_bytes)}).", "green")
    base = "" if report.base_drift is None else f" With the adapter off it is {number(report.base_drift)}."
    if report.drift is not None:
        say(f"Drift from the trained model: {number(report.drift)} of the largest logit.{base}")
    for words in report.warnings:
        say(f"warning: {words}", "yellow")
    if report.fix_dtype:
        again = (
            f"trainwright export {shlex.quote(report.run_id)} --step {report.step} --merge --dtype {report.fix_dtype}"
        )
        say(f"To mend it: `{again}`, with a new --to if you gave one.", "yellow")


def print_damage(report: GgufReport, is_exported: bool = True) -> None:
    """Each GGUF file's size beside its divergence. Nothing, if it failed before any file was made."""
    if not report.files:
        return
    rows: list[tuple[str | Text, ...]] = [
        (
            each.quantize,
            size(each.size_bytes),
            *figures(each.from_trained),
            *figures(each.from_base),
            Text(lost, "red" if each.problems else "dim") if (lost := fate(each, is_exported)) else str(each.file),
        )
        for each in report.files
    ]
    if report.base_from_trained:
        rows.append(("base model", "", *figures(report.base_from_trained), "", "", Text("for scale", "dim")))
    print_table(("", "Size", "KL from trained", "Same top token", "KL from base", "Same top token", "File"), rows)
    if report.positions:
        say(legend(report), "dim")
