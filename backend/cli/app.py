"""The `trainwright` commands. Exit status: 0 fine, 1 the run or verification failed, 2 the input was refused."""

import io
import sys
import threading
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from trainwright.backend.cli import (
    checkpoint_commands,
    evaluation_commands,
    handover_commands,
    job_commands,
    machine_commands,
    output,
    row_commands,
    sweep_commands,
    tidying_commands,
)
from trainwright.backend.cli.arguments import (
    Config,
    Detach,
    Overrides,
    Run,
    RunsDir,
    Start,
    command,
    parse_step,
    starting_from,
)
from trainwright.backend.cli.data_output import print_data
from trainwright.backend.cli.follow import follow, showing_progress
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.diagnostics.doctor import DoctorReport
from trainwright.backend.manager.gpu_report.report import TITLES, GpuReport
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES
from trainwright.backend.manager.results import CheckReport, Comparison, DataReport, ExtensionPreview, Imported, RunSort
from trainwright.backend.manager.scheduling.standby import standing_by
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.events import StepMetrics
from trainwright.backend.store.records import ACTIVE, Notice
from trainwright.backend.store.run_folder.log import plain
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import listed

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (
    sweep_commands,
    checkpoint_commands,
    evaluation_commands,
    job_commands,
    tidying_commands,
    handover_commands,
    row_commands,
    machine_commands,
):
    app.add_typer(group.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(version("trainwright"))
        raise typer.Exit


@app.callback()
def options(
    context: typer.Context,
    runs_dir: RunsDir = None,
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train Hugging Face models, with proof that the run you asked for is the run you got."""
    context.obj = runs_dir
    if isinstance(sys.stdout, io.TextIOWrapper):  # A cluster's shell may have an ASCII or Latin-1 locale.
        sys.stdout.reconfigure(errors="backslashreplace")


def _run_status(run: RunInfo) -> int:
    return 1 if run.status in ("failed", "interrupted", "damaged") else 0


@command(app, print_data)
def data(
    workspace: Workspace,
    file: Annotated[
        str, typer.Argument(help="A file, folder or glob, a dataset on the Hub, or a list as data.train takes.")
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.text=body or data.eval=FILE."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="Default: the task that fits the rows best.")] = None,
    model: Annotated[str | None, typer.Option(help="Use this model's tokenizer and chat template.")] = None,
    row: Annotated[int | None, typer.Option(min=1, help="Show this row instead of the first three.")] = None,
    whole: Annotated[bool, typer.Option("--all", help="Read every row of a large file, not only its start.")] = False,
) -> DataReport:
    """Show how data is read: its rows, format, column mapping and lengths, and the loss mask of a few rows."""
    settings = [f"{key}={value}" for key, value in (("task", task), ("model.name", model)) if value]
    with showing_progress() as show_progress:
        return workspace.data(file, [*settings, *(overrides or ())], row=row, whole=whole, on_progress=show_progress)


@command(app, lambda imported: print(output.inert(imported.yaml), end=""), name="import")
def import_config(
    workspace: Workspace,
    files: Annotated[
        list[Path],
        typer.Argument(help="A LLaMA-Factory, Axolotl or TRL config, with any accelerate or DeepSpeed file."),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Choose the rewards, as in grpo.rewards=rewards.py:mine."),
    ] = None,
) -> Imported:
    """Convert another tool's config to Trainwright's YAML, and list every key that was not carried over."""
    return workspace.import_config(*files, overrides=overrides or ())


@command(app, output.print_check, lambda report: 0 if report.ok else 2)
def check(
    workspace: Workspace,
    config: Config,
    overrides: Overrides = None,
    start: Start = None,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse", help="Also do a dry run: three steps, one on the longest rows, then a verified save."
        ),
    ] = False,
) -> CheckReport:
    """Report every problem in a config and estimate its memory use, without starting a run."""
    overrides = starting_from(workspace, start) + (overrides or [])
    with showing_progress() as show_progress:
        return workspace.check(config, overrides, rehearse=rehearse, on_progress=show_progress)


@command(app, output.print_run, _run_status)
def train(
    workspace: Workspace,
    config: Config,
    overrides: Overrides = None,
    start: Start = None,
    detach: Detach = False,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Skip the queue and run in this process. A signal saves and stops.")
    ] = False,
) -> RunInfo:
    """Queue a run and follow it. Ctrl-C detaches, and the run continues."""
    if detach and foreground:
        raise refusal("--detach", "cannot be used with --foreground. Keep one of the two.")
    overrides = starting_from(workspace, start) + (overrides or [])
    followers: list[threading.Thread] = []

    def announce(run_id: str) -> None:
        output.say(f"Run {run_id}", stderr=True)
        if foreground:
            followers.append(threading.Thread(target=follow, args=(workspace, run_id), daemon=True))
            followers[0].start()

    with standing_by(workspace.runs_dir, foreground):
        with showing_progress() as show_progress:
            report, plan = workspace.plan(config, overrides, on_progress=show_progress)
        if plan is None:
            raise InputError(*report.errors)
        output.print_problems("warning", report.warnings)
        run = workspace.submit(plan, foreground=foreground, on_created=announce)
    if followers and run.status not in ACTIVE:
        followers[0].join()  # Python aborts if it exits while a thread is inside a compiled library.
    return run if detach else follow(workspace, run.id)


@command(app, output.print_runs, name="list")
def list_runs(
    workspace: Workspace,
    sort: Annotated[RunSort, typer.Option(help="score is the best validation --metric, best first.")] = "created",
    metric: Annotated[str, typer.Option(help="The validation score for --sort score.")] = "loss",
) -> list[RunInfo]:
    """List all runs, newest first."""
    runs = workspace.list(sort, metric)
    with_loss = [run for run in runs if run.loss is not None and not run.has_rewards]
    scored = [run for run in runs if metric in run.best_scores] if sort == "score" else with_loss
    if sort in ("score", "loss") and len(tasks := sorted({run.task for run in scored})) > 1:
        output.say(f"warning: the tasks differ ({listed(tasks)}), so their scores are not comparable.", "yellow", True)
    return runs


@command(app, output.print_comparison)
def compare(
    workspace: Workspace,
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Ids or names.")],
    metric: Annotated[str | None, typer.Option(help="Default: the score that picks their best checkpoints.")] = None,
) -> Comparison:
    """Show what differs between runs, their best scores, and the winner if one can be named fairly."""
    return workspace.compare(runs, metric)


@command(app, output.print_run)
def show(workspace: Workspace, run: Run) -> RunInfo:
    """Show a run's progress, and each setting that was asked for beside what ran."""
    return workspace.show(run)


@command(app, output.print_metrics)
def metrics(workspace: Workspace, run: Run) -> list[StepMetrics]:
    """Print each step's loss or reward, learning rate, gradient norm, tokens and time."""
    return workspace.metrics(run)


class _LogLines(list[str]):
    """For `--json`, the lines as they were written. Only the text tells a carriage return from a new line."""

    def __init__(self, text: str) -> None:
        super().__init__(text.splitlines())
        self.text = text

    def print(self) -> None:
        lines = self.text.removesuffix("\n").split("\n") if self.text else []
        sys.stdout.writelines(f"{output.inert(plain(line))}\n" for line in lines)


@command(app, _LogLines.print)
def logs(
    workspace: Workspace,
    run: Run,
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Only the lines that hold it, numbered.")] = None,
) -> _LogLines:
    """Print a run's log, without colour codes and what progress bars overwrote. With --json, it is as written."""
    if search is None:
        return _LogLines(workspace.logs(run))
    matches = workspace.search_log(run, search, most=sys.maxsize).matches
    return _LogLines("".join(f"{each.line}: {each.text}\n" for each in matches))


@command(app, output.print_run, _run_status)
def wait(workspace: Workspace, run: Run) -> RunInfo:
    """Follow a run until it ends."""
    return follow(workspace, workspace.show(run).id)


@command(app, output.print_run)
def stop(
    workspace: Workspace,
    run: Run,
    force: Annotated[bool, typer.Option("--force", help="Kill the run now, without saving.")] = False,
) -> RunInfo:
    """Save a checkpoint after the current step, and stop. A queued or interrupted run will not start again."""
    return workspace.stop(run, force=force)


@command(app, output.print_run, _run_status)
def resume(
    workspace: Workspace,
    run: Run,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Only compute keys.")] = None,
    fix: Annotated[bool, typer.Option("--fix", help="Make the change that the run's diagnosis advises.")] = False,
    detach: Detach = False,
) -> RunInfo:
    """Resume a run from its newest undamaged checkpoint, under the same id."""
    info = workspace.resume(run, overrides or (), fix=fix)
    return info if detach else follow(workspace, info.id)


def _print_extension(result: RunInfo | ExtensionPreview) -> None:
    if isinstance(result, RunInfo):
        output.print_run(result)
    else:
        output.print_problems("warning", result.warnings)
        output.say(_takeover(result.step, result.total_steps, result.schedule))


def _takeover(step: int, total: int, schedule: str) -> str:
    return f"Goes on from step {step:,} to step {total:,}. {schedule}"


@command(app, _print_extension, lambda result: _run_status(result) if isinstance(result, RunInfo) else 0)
def extend(
    workspace: Workspace,
    run: Run,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[KEY=VALUE]...",
            help="The new total, as train.epochs or train.steps. Also the name, the learning rate, its schedule and "
            "warm-up, and any compute, eval, checkpoint, recovery or report key.",
        ),
    ] = None,
    step: Annotated[
        str | None, typer.Option(help="A checkpoint's step, or `best`. Default: the newest with optimizer state.")
    ] = None,
    preview: Annotated[bool, typer.Option("--preview", help="Only say what schedule it would take.")] = False,
    detach: Detach = False,
) -> RunInfo | ExtensionPreview:
    """Train a finished or stopped run on, as a new run with the same adapter, optimizer state and data order."""
    if preview:
        return workspace.preview_extension(run, overrides or (), step=parse_step(step))
    info = workspace.extend(run, overrides or (), step=parse_step(step))
    assert info.extension
    output.print_problems("warning", workspace.spec(info.id).warnings)
    output.say(f"Run {info.id}", stderr=True)
    output.say(_takeover(info.extension.step, info.total_steps, info.extension.schedule), stderr=True)
    return info if detach else follow(workspace, info.id)


@command(app, output.print_run)
def move(workspace: Workspace, run: Run, position: Annotated[int, typer.Argument(help="1 starts next.")]) -> RunInfo:
    """Move a queued run to another position in the queue."""
    return workspace.move(run, position)


@command(app, output.print_timeline)
def timeline(workspace: Workspace, run: Run) -> list[Notice]:
    """Print each start, save, alert, restart and end of a run."""
    return workspace.timeline(run)


@command(app, output.print_doctor, lambda report: 0 if report.ok else 1)
def doctor(
    workspace: Workspace,
    selftest: Annotated[
        bool, typer.Option("--selftest", help="Also train a tiny model under each strategy, and compare the results.")
    ] = False,
) -> DoctorReport:
    """Report library versions, drivers and devices, and any combination that is known to fail."""
    return workspace.doctor(selftest=selftest)


@command(app, output.print_gpu_report, lambda report: 0 if report.ok else 1, name="gpu-report")
def gpu_report(
    workspace: Workspace,
    to: Annotated[Path, typer.Option(help="The Markdown file to write. An earlier report is replaced.")] = Path(FILE),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help=f"Run only this part: {listed(TITLES, 'or')}. May be repeated."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="The time limit for the whole report.")] = MINUTES,
) -> GpuReport:
    """Test and benchmark this machine's GPU offline, and write a report. Without a GPU, it runs small on the CPU."""
    return workspace.gpu_report(to, only=only or (), minutes=minutes, say=partial(output.say, stderr=True))
