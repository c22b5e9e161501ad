"""Following work that takes a while: tokenizing, or a run until it ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from trainwright.backend.cli.output import console, say
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import duration, number

PLAIN_LINE_SECONDS = 15


@contextmanager
def showing_progress() -> Iterator[Callable[[float], None]]:
    """Yields the `on_progress` that shows tokenization."""
    screen, said_at = console(stderr=True), time.monotonic()
    columns = (TextColumn("Tokenizing"), BarColumn(bar_width=24), TaskProgressColumn(), TimeRemainingColumn())
    with Progress(
        *columns, console=screen, transient=True, disable=not screen.is_terminal, redirect_stdout=False
    ) as progress:
        bar = progress.add_task("", total=1, visible=False)

        def show(share: float) -> None:
            nonlocal said_at
            progress.update(bar, completed=share, visible=True)
            if not screen.is_terminal and time.monotonic() - said_at > PLAIN_LINE_SECONDS:
                said_at = time.monotonic()
                say(f"Tokenizing: {share:.0%}", stderr=True)

        yield show


def follow(workspace: Workspace, run_id: str) -> RunInfo:
    """A progress bar on a terminal, and a line now and then elsewhere. Ctrl-C only detaches."""
    screen = console(stderr=True)
    columns = (BarColumn(bar_width=24), TextColumn("{task.description}", markup=False))
    printed_at = -float("inf")
    try:
        with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as progress:
            bar = progress.add_task("")
            while (run := workspace.progress(run_id)).status in ACTIVE:
                progress.update(bar, description=progress_line(run), completed=run.step, total=run.total_steps)
                if not screen.is_terminal and time.monotonic() - printed_at > PLAIN_LINE_SECONDS:
                    printed_at = time.monotonic()
                    say(progress_line(run), stderr=True)
                time.sleep(0.25)
    except KeyboardInterrupt:
        say(f"Detached. The run continues: `trainwright wait {run_id}` follows it again.", stderr=True)
    return workspace.show(run_id)


def progress_line(run: RunInfo) -> str:
    if not run.step or run.status == "queued":
        return run.phase or f"queued: waiting for {run.waiting_for or 'its devices'}"
    figure = f"reward {number(run.reward)}" if run.has_rewards else f"loss {number(run.loss)}"
    return (
        f"step {run.step:,} of {run.total_steps:,}  {figure}  {number(run.tokens_per_second)} tokens/s  "
        f"{duration(run.seconds_left)} left  {run.phase or run.status}"
    )
