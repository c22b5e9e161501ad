"""The commands that work on checkpoints."""

from typing import Annotated

import typer

from trainwright.backend.cli.arguments import Json, RunsDir, opened, tell
from trainwright.backend.cli.checkpoint_output import print_checkpoints, print_verdict

app = typer.Typer()


@app.command()
def checkpoints(
    context: typer.Context,
    run: Annotated[str | None, typer.Argument(help="Only this run's.")] = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """List checkpoints, with their scores and verdicts."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.checkpoints(run), as_json, print_checkpoints)


@app.command()
def verify(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="RUN|FOLDER", help="A run, or a model folder from any tool.")],
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Check that a run's checkpoints, or a model folder, are whole."""
    with opened(context, runs_dir, as_json) as workspace:
        verdict = workspace.verify(target)
    tell(verdict, as_json, print_verdict)
    raise typer.Exit(0 if verdict.ok else 1)
