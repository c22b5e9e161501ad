"""What all commands share: their common arguments, the workspace, and printing a result."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from trainwright.backend.cli import output
from trainwright.backend.errors import InputError, disk_problem, refusal
from trainwright.backend.manager.actions.lookup import Step
from trainwright.backend.manager.workspace import Workspace

Config = Annotated[Path, typer.Argument(help="A YAML, JSON or TOML config file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.epochs=3.")]
Run = Annotated[str, typer.Argument(help="A run's id, a unique start or end of it, or its name.")]
RunsDir = Annotated[Path | None, typer.Option(help="The workspace. Default: TRAINWRIGHT_RUNS, or else ./runs.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]
Detach = Annotated[bool, typer.Option("--detach", help="Return as soon as the run is queued.")]
Start = Annotated[
    str | None,
    typer.Option("--from", metavar="RUN[:STEP]", help="Start from a checkpoint's model instead of model.name."),
]


def parse_step(text: str | None) -> Step:
    if text is None:
        return None
    if text == "best":
        return "best"
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise refusal("step", "must be a step's number, or `best`.")
    return int(text)


def starting_from(workspace: Workspace, start: str | None) -> list[str]:
    """The overrides that `--from` stands for."""
    if not start:
        return []
    name, _, step = start.rpartition(":")
    if not (name and (step == "best" or step.isdecimal())):  # A run's name may have a colon of its own.
        name, step = start, ""
    if workspace.spec(name).recipe.adapter:
        words = "--from merges the adapter and starts a new one. To keep it, use `extend`, or name it as model.name."
        output.say(words, "dim", stderr=True)
    folder = workspace.starting_point(name, parse_step(step or None), say=partial(output.say, stderr=True))
    return [f"model.name={folder}", "model.revision=null", "model.base=null", "model.from_scratch=false"]


@contextmanager
def opened(context: typer.Context, runs_dir: Path | None, as_json: bool = False) -> Iterator[Workspace]:
    """The workspace, with every fault of the user's turned into a message and status 2."""
    try:
        yield Workspace(runs_dir or context.obj)
    except BrokenPipeError:
        raise
    except (InputError, OSError) as error:
        problems = error.problems if isinstance(error, InputError) else [disk_problem(error)]
        if as_json:
            output.print_json({"ok": False, "errors": problems, "warnings": []})
        output.print_problems("error", problems)
        raise typer.Exit(2) from None


def command(
    app: typer.Typer, in_words: Callable[[Any], None], status: Callable[[Any], int] = lambda _: 0, name: str = ""
) -> Callable[[Callable[..., object]], None]:
    """Makes a command of a function that takes the workspace first, and adds `--runs-dir` and `--json` to it."""

    def register(work: Callable[..., object]) -> None:
        def run(*, context: typer.Context, runs_dir: RunsDir = None, as_json: Json = False, **given: object) -> None:
            with opened(context, runs_dir, as_json) as workspace:
                result = work(workspace, **given)
            (output.print_json if as_json else in_words)(result)
            raise typer.Exit(status(result))

        # Typer reads a command's arguments from its signature.
        own, shared = (list(inspect.signature(each).parameters.values()) for each in (work, run))
        run.__signature__ = inspect.Signature(own[1:] + shared[:-1])  # type: ignore[attr-defined]
        app.command(name or work.__name__, help=work.__doc__)(run)

    return register
