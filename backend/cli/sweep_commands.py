"""The commands that start, follow and steer sweeps."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from trainwright.backend.cli.arguments import Config, Overrides, Start, command, starting_from
from trainwright.backend.cli.follow import PLAIN_LINE_SECONDS, progress_line, showing_progress
from trainwright.backend.cli.output import STATUS_STYLES, clock, console, inert, print_problems, print_table, say
from trainwright.backend.cli.tidying_commands import print_removal, remove_several
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import Removals, SweepCheck, SweepInfo, SweepReport, SweepRun
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.units import MISSING, counted

app = typer.Typer()

Detach = Annotated[bool, typer.Option("--detach", help="Return as soon as the runs are queued.")]
Result = SweepReport | SweepCheck | Removals | list[SweepInfo]


def _tally(info: SweepInfo) -> str:
    return ", ".join(f"{count} {status}" for status, count in info.statuses.items())


def _status(entry: SweepRun) -> Text:
    if entry.diverged:
        return Text("diverged", "red")
    return Text("ended early" if entry.ended_early else entry.run.status, STATUS_STYLES.get(entry.run.status, ""))


def _print_report(report: SweepReport) -> None:
    say(f"Sweep {report.id}: {report.name} ({_tally(report)})", "bold")
    say(report.verdict, "green" if report.best and not report.within_spread else "")
    print()
    metric = stored_metric(report.metric or "score")
    rows: list[tuple[str | Text, ...]] = [
        (
            str(entry.rank or MISSING),
            entry.run.id,
            *entry.values.values(),
            _status(entry),
            metric.format(entry.score),
            f"{entry.step or MISSING}/{entry.run.total_steps}",
        )
        for entry in report.ranking
    ]
    print_table(("Rank", "Run", *report.varied, "Status", f"Best {metric.title}", "At step"), rows)
    if report.groups and report.comparable and any(group.scores for group in report.groups):
        print()
        print_table(
            ("Over seeds", "Ranked runs", f"Mean {metric.title}", "Standard deviation"),
            [
                (each.label, f"{len(each.scores)} of {len(each.runs)}", *map(metric.format, (each.mean, each.spread)))
                for each in report.groups
            ],
        )
    for entry in report.ranking:
        if entry.run.diagnosis:
            say(f"{entry.run.id}: {entry.run.diagnosis}", "dim")
    print_problems("warning", report.warnings)
    for edge in report.edges:
        say(f"  try: trainwright sweeps {report.id} --widen {edge.key}", "dim", stderr=True)


def _print(result: Result) -> None:
    if isinstance(result, SweepReport):
        _print_report(result)
    elif isinstance(result, Removals):
        print_removal(result)
    elif isinstance(result, SweepCheck):
        print_problems("error", result.errors)
        print_problems("warning", result.warnings)
        if result.ok:
            print_table(result.varied, [list(each.values.values()) for each in result.combinations])
            say(f"Ready to queue {counted(len(result.combinations), 'run')}.", "green")
    elif result:
        rows = [(each.id, each.name, ", ".join(each.varied), _tally(each), clock(each.created_at)) for each in result]
        print_table(("Id", "Name", "Varies", "Runs", "Started"), rows)
    else:
        say("No sweeps yet. Start one with `trainwright sweep CONFIG --vary KEY=A,B`.")


def _exit_status(result: Result) -> int:
    """Some runs of a sweep are expected to fail, so it has failed only if all have."""
    if isinstance(result, SweepCheck):
        return 0 if result.ok else 2
    if isinstance(result, SweepReport):
        return int(result.status == "failed" or "interrupted" in result.statuses)
    return int(isinstance(result, Removals) and bool(result.problems))


@contextmanager
def _checking() -> Iterator[tuple[Callable[[str], None], Callable[[float], None]]]:
    """Yields the `say` and `on_progress` of a check. Only a slow one says where it is."""
    said_at = time.monotonic()

    def now_and_then(text: str) -> None:
        nonlocal said_at
        if time.monotonic() - said_at > 3:
            said_at = time.monotonic()
            say(text, "dim", stderr=True)

    with showing_progress() as show_progress:
        yield now_and_then, show_progress


def _follow(workspace: Workspace, report: SweepReport) -> SweepReport:
    """As for one run, Ctrl-C only detaches."""
    screen, printed_at = console(stderr=True), -math.inf
    columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
    try:
        say(f"Sweep {report.id}, of {counted(len(report.runs), 'run')}", stderr=True)
        print_problems("warning", report.warnings)
        with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as progress:
            bar = progress.add_task("")
            while (info := workspace.sweep_progress(report.id)).status in ACTIVE:
                left = sum(info.statuses.get(status, 0) for status in ACTIVE)
                line = f"{len(info.runs) - left} of {len(info.runs)} ended"
                if info.current:
                    run = workspace.show(info.current)
                    line += f"  {inert(run.name)}: {progress_line(run)}"
                progress.update(bar, description=line, completed=len(info.runs) - left, total=len(info.runs))
                if not screen.is_terminal and time.monotonic() - printed_at > PLAIN_LINE_SECONDS:
                    printed_at = time.monotonic()
                    say(line, stderr=True)
                time.sleep(0.5)
    except KeyboardInterrupt:
        again = f"`trainwright sweeps {report.id} --wait` follows them again, and --stop stops them all"
        say(f"Detached. The runs continue: {again}.", stderr=True)
    return workspace.show_sweep(report.id)


@command(app, _print, _exit_status)
def sweep(
    workspace: Workspace,
    config: Config,
    overrides: Overrides = None,
    vary: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=A,B,…", help="A key and its values; with --random, also a range. May be repeated."),
    ] = None,
    random: Annotated[int | None, typer.Option(metavar="N", help="Draw N combinations instead of taking all.")] = None,
    random_seed: Annotated[int | None, typer.Option(help="Of the draw. Default: the config's seed.")] = None,
    prune: Annotated[bool, typer.Option("--prune", help="End poor runs early, by the median rule.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the combinations, and list them.")] = False,
    start: Start = None,
    detach: Detach = False,
) -> SweepReport | SweepCheck:
    """Check every combination, queue a run for each, and follow them. Ctrl-C detaches, and the runs continue."""
    overrides = starting_from(workspace, start) + (overrides or [])
    with _checking() as (tell, show_progress):
        begin: Callable[..., SweepReport | SweepCheck] = workspace.check_sweep if check else workspace.sweep
        options = {"random": random, "random_seed": random_seed, "prune": prune}
        result = begin(config, vary or (), overrides, **options, say=tell, on_progress=show_progress)
    return result if detach or isinstance(result, SweepCheck) else _follow(workspace, result)


@command(app, _print, _exit_status)
def sweeps(
    workspace: Workspace,
    sweep: Annotated[str | None, typer.Argument(help="A sweep's id, a unique start or end of it, or its name.")] = None,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="With --resume, compute keys.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Follow its runs until all have ended.")] = False,
    stop: Annotated[bool, typer.Option("--stop", help="Cancel its queued runs; the others save and stop.")] = False,
    resume: Annotated[bool, typer.Option("--resume", help="Queue its stopped and failed runs again.")] = False,
    end: Annotated[str | None, typer.Option(metavar="RUN", help="End this run of it early, as a poor one.")] = None,
    widen: Annotated[
        str | None, typer.Option(metavar="KEY[=A,B,…]", help="Add runs such as the winner, for more values of a key.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Delete its runs.")] = False,
    force: Annotated[bool, typer.Option("--force", help="With --stop or --remove, as those commands take it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="With --remove, do not ask.")] = False,
    detach: Detach = False,
) -> Result:
    """List the sweeps, newest first; or rank one's runs, or follow, stop, resume, widen or remove them together."""
    actions = sum((wait, stop, resume, remove, end is not None, widen is not None))
    if actions > 1:
        raise refusal("sweeps", "takes one of --wait, --stop, --resume, --end, --widen and --remove. Keep one.")
    for name, is_given, needs, has in (
        ("--force", force, "--stop or --remove", stop or remove),
        ("--yes", yes, "--remove", remove),
        ("--detach", detach, "--resume or --widen", resume or widen),
        ((overrides or [""])[0], overrides, "--resume", resume),
    ):
        if is_given and not has:
            raise refusal(name, f"would be ignored without {needs}. Add that, or leave it out.")
    if sweep is None:
        if actions:
            raise refusal("sweep", "is missing. Give its id, which `trainwright sweeps` lists.")
        return workspace.sweeps()
    if stop:
        return workspace.stop_sweep(sweep, force=force)
    report = workspace.show_sweep(sweep)
    if remove:
        return remove_several(workspace, report.runs, yes, force)
    if end is not None:
        if workspace.show(end).id not in report.runs:
            raise refusal(end, f"is not a run of sweep {report.id}. Name one that is.")
        workspace.end_early(end)
        return workspace.show_sweep(report.id)
    if resume:
        report = workspace.resume_sweep(report.id, overrides or ())
    elif widen is not None:
        key, _, values = widen.partition("=")
        with _checking() as (tell, show_progress):
            report = workspace.widen_sweep(report.id, key, values or None, say=tell, on_progress=show_progress)
    return _follow(workspace, report) if actions and not detach and report.status in ACTIVE else report
