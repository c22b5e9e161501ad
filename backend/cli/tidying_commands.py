"""The commands that remove, rename and annotate runs, and free disk space."""

import sys
from typing import Annotated

import typer

from trainwright.backend.cli.arguments import Run, command
from trainwright.backend.cli.output import inert, print_problems, print_table, say
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.results import GROUPS, CleanItem, CleanReport, Removal, Removals, Usage
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import counted, listed, size

app = typer.Typer()

Also = Annotated[list[str] | None, typer.Option(metavar="RUN", help="This run too. May be repeated.")]


def _what_stays(removal: Removal) -> list[str]:
    lines = [f"Its folder is a link, and the files in {removal.link_to} stay."] if removal.link_to else []
    if shared := removal.size_bytes - removal.freed_bytes:
        lines.append(f"Another {size(shared)} has hard links elsewhere, such as in the cache, and stays.")
    if removal.exports:
        lines.append(f"Its kept exports stay: {listed(removal.exports)}.")
    return lines + removal.warnings


def print_removal(removal: Removal | Removals) -> None:
    if isinstance(removal, Removals):
        for each in removal.runs:
            if each.removed:
                print_removal(each)
        print_problems("error", removal.problems)
        return
    say(f"Removed run {removal.run_id} ({removal.name}), which freed {size(removal.freed_bytes)}.")
    for line in _what_stays(removal):
        say(line, "dim")


def remove_several(workspace: Workspace, runs: list[str], yes: bool, force: bool) -> Removals:
    if yes:
        return workspace.remove_runs(runs, force=force)
    found = workspace.removals(runs, force=force)
    if not (going := [each for each in found.runs if each.ok]):
        raise InputError(*found.problems)
    saved = counted(sum(each.checkpoints for each in going), "checkpoint")
    what = f"{counted(len(going), 'run')} with {saved}, which frees {size(found.freed_bytes)}"
    if not (sys.stdin and sys.stdin.isatty()):
        raise refusal("runs", f"none was removed, since there is no terminal to ask on. Add --yes to remove {what}.")
    for each in found.runs:
        lines = [*(_what_stays(each) if each.ok else ()), *(f"It {obstacle.message}" for obstacle in each.obstacles)]
        say(" ".join([f"{each.run_id} ({each.name}) {'goes' if each.ok else 'stays'}.", *lines]), stderr=True)
    typer.confirm(f"Permanently remove {what}?", abort=True, err=True)
    done = workspace.remove_runs([each.run_id for each in going], force=force)
    done.runs += [each for each in found.runs if not each.ok]
    done.problems += found.problems
    return done


@command(app, print_removal, lambda done: int(isinstance(done, Removals) and bool(done.problems)))
def remove(
    workspace: Workspace,
    run: Run,
    more: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="More runs to remove.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask. It is needed without a terminal.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also if another run or an export needs its files.")] = False,
) -> Removal | Removals:
    """Delete a run with its checkpoints, unless it is active, has a pinned checkpoint or is needed by other work."""
    if more:
        return remove_several(workspace, [run, *more], yes, force)
    if yes:
        return workspace.remove(run, force=force)
    removal = workspace.removal(run)
    if not (removal.ok or (force and removal.can_force)):
        raise InputError(*removal.obstacles)
    what = f"with {counted(removal.checkpoints, 'checkpoint')}, which frees {size(removal.freed_bytes)}"
    if not (sys.stdin and sys.stdin.isatty()):
        raise refusal(
            removal.run_id, f"was not removed, since there is no terminal to ask on. Add --yes to remove it {what}."
        )
    for line in [*_what_stays(removal), *map(str, removal.obstacles)]:
        say(line, stderr=True)
    typer.confirm(inert(f"Permanently remove run {removal.run_id} ({removal.name}) {what}?"), abort=True, err=True)
    return workspace.remove(removal.run_id, force=force)


def _print_names(runs: RunInfo | list[RunInfo]) -> None:
    for run in runs if isinstance(runs, list) else [runs]:
        say(f"Run {run.id} is now named {run.name}.")


@command(app, _print_names)
def rename(
    workspace: Workspace,
    run: Run,
    name: Annotated[
        str, typer.Argument(help="Up to 200 characters. With --also, it may hold {name}, {id}, {n} and {config.key}.")
    ],
    also: Also = None,
) -> RunInfo | list[RunInfo]:
    """Give a run another name, also while it trains. Its id and folder stay."""
    return workspace.relabel_runs([run, *also], name=name) if also else workspace.rename(run, name)


def _print_notes(runs: RunInfo | list[RunInfo]) -> None:
    for run in runs if isinstance(runs, list) else [runs]:
        if not run.note:
            say(f"Run {run.id} has no note.", "dim", stderr=True)
        else:
            say(f"{run.id}: {run.note}" if isinstance(runs, list) else run.note)


@command(app, _print_notes)
def note(
    workspace: Workspace,
    run: Run,
    text: Annotated[
        str | None, typer.Argument(help="The new note. Empty text clears it, and - reads it from standard input.")
    ] = None,
    also: Also = None,
    append: Annotated[bool, typer.Option("--append", help="Add the text to the note.")] = False,
) -> RunInfo | list[RunInfo]:
    """Print a run's note, or replace it."""
    if text == "-":
        text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    named = [run, *(also or ())]
    runs = [*map(workspace.show, named)] if text is None else workspace.relabel_runs(named, note=text, append=append)
    return runs if also else runs[0]


def _title(item: CleanItem) -> str:
    return f"  {item.title}" + f" ({item.count:,})" * (item.count > 1)


def _print_clean(report: CleanReport) -> None:
    rows = []
    for group in report.groups:
        if group.items or group.kept:
            rows.append((group.title, "", size(group.freed_bytes), ""))
        rows += [(_title(item), size(item.size_bytes), size(item.freed_bytes), "") for item in group.items]
        rows += [(_title(item), size(item.size_bytes), "kept", item.kept_for or "") for item in group.kept]
    if rows:
        print_table(("What", "Size", "Freed" if report.cleaned else "Frees", ""), rows)
        print()
    going = [item for group in report.groups for item in group.items]
    if any(item.freed_bytes < item.size_bytes for item in going):
        say("A file that a run also has, as a hard link, frees nothing.", "dim")
    if any(item.in_form for group in report.groups for item in group.kept):
        say("Add --in-forms to take what only a form names.", "dim")
    print_problems("error", report.problems)
    if not going:
        say("There is nothing to free.")
    elif report.cleaned:
        say(f"Freed {size(report.freed_bytes)}.")
    else:
        say(f"Nothing was deleted. Add --yes to free {size(report.freed_bytes)}.")


@command(app, _print_clean, lambda report: 0 if report.ok else 1)
def clean(
    workspace: Workspace,
    yes: Annotated[bool, typer.Option("--yes", help="Delete it. Otherwise it is only shown.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="GROUP", help=f"Only this group: {listed(GROUPS, 'or')}. May be repeated."),
    ] = None,
    in_forms: Annotated[
        bool, typer.Option("--in-forms", help="Also what only a New run form has named in the last day.")
    ] = False,
) -> CleanReport:
    """Show or free the caches, starting points, uploads, drafts and ended jobs that nothing needs."""
    return workspace.clean(yes=yes, only=only or (), in_forms=in_forms)


def _print_usage(usage: Usage) -> None:
    print_table(("Part", "Size"), [(title, size(count)) for title, count in usage.parts.items()])
    if usage.largest_runs:
        print()
        rows = [
            (run.run_id, run.name, f"{run.checkpoints:,}", size(run.size_bytes), size(run.freed_bytes))
            for run in usage.largest_runs
        ]
        print_table(("Largest runs", "Name", "Checkpoints", "Size", "Removing frees"), rows)
    say(f"\nThe workspace takes {size(usage.size_bytes)}, and its disk has {size(usage.disk_free_bytes)} free.")


@command(app, _print_usage)
def storage(workspace: Workspace) -> Usage:
    """Show what takes the room in the workspace, with hard links counted once."""
    return workspace.storage()
