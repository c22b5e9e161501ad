"""The commands that hand a run over."""

import sys

import typer

from trainwright.backend.cli import output
from trainwright.backend.cli.arguments import Run, command
from trainwright.backend.manager.results import RepeatConfig
from trainwright.backend.manager.workspace import Workspace

app = typer.Typer()


def _print_config(found: RepeatConfig) -> None:
    output.print_problems("warning", found.notes)
    # It is bound for a file, where another locale's escapes would become part of a name or a path.
    sys.stdout.buffer.write(found.yaml.encode())


@command(app, _print_config)
def config(workspace: Workspace, run: Run) -> RepeatConfig:
    """Print a config that trains a run again, and warn of data or a model that has changed since."""
    return workspace.config(run)
