"""The `trainwright` commands. Exit status: 0 fine, 1 the run or verification failed, 2 the input was refused."""

import io
import sys
import threading
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from trainwright.backend.cli import checkpoint_commands, output
from trainwright.backend.cli.arguments import (
    Config,
    Detach,
    Json,
    Overrides,
    Run,
    RunsDir,
    Start,
    opened,
    starting_from,
    tell,
)
from trainwright.backend.cli.data_output import print_data
from trainwright.backend.cli.follow import follow, showing_progress
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.gpu_report.report import TITLES
from trainwright.backend.manager.gpu_report.runner import FILE, MINUTES
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import listed

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(checkpoint_commands.app)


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


def _conclude(run: RunInfo, as_json: bool) -> None:
    tell(run, as_json, output.print_run)
    raise typer.Exit(1 if run.status in ("failed", "interrupted") else 0)


@app.command()
def data(
    context: typer.Context,
    file: Annotated[str, typer.Argument(help="A file, folder or glob, or a data set on the hub.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.text=body or data.eval=FILE."),
    ] = None,
    task: Annotated[str | None, typer.Option(help="Default: the one that the rows suit best.")] = None,
    model: Annotated[str | None, typer.Option(help="Count in this model's tokens, and use its chat template.")] = None,
    row: Annotated[int | None, typer.Option(min=1, help="Show this row, in place of the first three.")] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Examine every row of a large file, not only its start.")
    ] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Say how data is read: its rows, shape and lengths, and which tokens would be learned."""
    settings = [f"{key}={value}" for key, value in (("task", task), ("model.name", model)) if value]
    with opened(context, runs_dir, as_json) as workspace, showing_progress(workspace):
        report = workspace.data(file, [*settings, *(overrides or ())], row=row, whole=whole)
    tell(report, as_json, print_data)


@app.command("import")
def import_config(
    context: typer.Context,
    files: Annotated[
        list[Path],
        typer.Argument(help="A LLaMA-Factory, Axolotl or TRL config, with any accelerate or DeepSpeed file."),
    ],
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Print our YAML for another tool's config, with every key that was not carried over."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.import_config(*files), as_json, lambda imported: print(output.inert(imported.yaml), end=""))


@app.command()
def check(
    context: typer.Context,
    config: Config,
    overrides: Overrides = None,
    start: Start = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also train three real steps, one on the longest rows; save and verify.")
    ] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Report every problem of a config at once, before anything is spent."""
    with opened(context, runs_dir, as_json) as workspace:
        overrides = starting_from(workspace, start) + (overrides or [])
        with showing_progress(workspace):
            report = workspace.check(config, overrides, rehearse=rehearse)
    tell(report, as_json, output.print_check)
    raise typer.Exit(0 if report.ok else 2)


@app.command()
def train(
    context: typer.Context,
    config: Config,
    overrides: Overrides = None,
    start: Start = None,
    detach: Detach = False,
    foreground: Annotated[
        bool, typer.Option("--foreground", help="Skip the queue and run in this process. A signal saves and stops.")
    ] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Queue a run and follow it. Ctrl-C only detaches."""
    with opened(context, runs_dir, as_json) as workspace:
        if detach and foreground:
            raise refusal("--detach", "cannot be used with --foreground. Keep one of the two.")
        overrides = starting_from(workspace, start) + (overrides or [])
        with showing_progress(workspace):
            report, plan = workspace._preflight(config, overrides)
        if plan is None:
            raise InputError(*report.errors)
        output.print_problems("warning", report.warnings)

        def announce(run_id: str) -> None:
            output.say(f"Run {run_id}", stderr=True)
            if foreground:
                threading.Thread(target=follow, args=(workspace, run_id), daemon=True).start()

        run = workspace._submit(plan, foreground, announce)
        if not detach:
            run = follow(workspace, run.id)
    _conclude(run, as_json)


@app.command("list")
def list_runs(context: typer.Context, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """List all runs, newest first."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.list(), as_json, output.print_runs)


@app.command()
def show(context: typer.Context, run: Run, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """Show a run's progress, and what was asked beside what ran."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.show(run), as_json, output.print_run)


@app.command()
def metrics(context: typer.Context, run: Run, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """Print each step's loss, rate, gradient norm, tokens and time."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.metrics(run), as_json, output.print_metrics)


@app.command()
def logs(context: typer.Context, run: Run, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """Print a run's log."""
    with opened(context, runs_dir, as_json) as workspace:
        lines = workspace.logs(run).splitlines()
    tell(lines, as_json, lambda lines: sys.stdout.writelines(f"{output.inert(line)}\n" for line in lines))


@app.command()
def wait(context: typer.Context, run: Run, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """Follow a run until it ends."""
    with opened(context, runs_dir, as_json) as workspace:
        info = follow(workspace, workspace.show(run).id)
    _conclude(info, as_json)


@app.command()
def stop(
    context: typer.Context,
    run: Run,
    force: Annotated[bool, typer.Option("--force", help="Kill it now, without saving.")] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Save after the current step, and stop. A queued run is cancelled."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.stop(run, force=force), as_json, output.print_run)


@app.command()
def resume(
    context: typer.Context,
    run: Run,
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Only compute keys.")] = None,
    detach: Detach = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Go on from the newest whole checkpoint, under the same id."""
    with opened(context, runs_dir, as_json) as workspace:
        info = workspace.resume(run, overrides or ())
        if not detach:
            info = follow(workspace, info.id)
    _conclude(info, as_json)


@app.command()
def move(
    context: typer.Context,
    run: Run,
    position: Annotated[int, typer.Argument(help="1 is the next to start.")],
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Give a queued run another place in the queue."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.move(run, position), as_json, output.print_run)


@app.command()
def timeline(context: typer.Context, run: Run, runs_dir: RunsDir = None, as_json: Json = False) -> None:
    """Print each start, save, alert, restart and end of a run."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.timeline(run), as_json, output.print_timeline)


@app.command()
def doctor(
    context: typer.Context,
    selftest: Annotated[
        bool, typer.Option("--selftest", help="Also train a tiny model under each strategy, and compare the results.")
    ] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Report versions, drivers, devices, and combinations of them that are known to be bad."""
    with opened(context, runs_dir, as_json) as workspace:
        report = workspace.doctor(selftest=selftest)
    tell(report, as_json, output.print_doctor)
    raise typer.Exit(0 if report.ok else 1)


@app.command("gpu-report")
def gpu_report(
    context: typer.Context,
    to: Annotated[Path, typer.Option(help="The Markdown file to write. An earlier report is replaced.")] = Path(FILE),
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PART", help=f"Run just this part: {listed(TITLES, 'or')}. May be repeated."),
    ] = None,
    minutes: Annotated[float, typer.Option(help="The time limit of the whole.")] = MINUTES,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Test and time this machine's GPU with no network, and write a report. With no GPU it runs small."""
    with opened(context, runs_dir, as_json) as workspace:
        report = workspace.gpu_report(to, only=only or (), minutes=minutes, say=partial(output.say, stderr=True))
    tell(report, as_json, output.print_gpu_report)
    raise typer.Exit(0 if report.ok else 1)
