"""The commands that hand a run over."""

import sys
from typing import Annotated

import typer

from trainwright.backend.cli import output
from trainwright.backend.cli.arguments import Run, command, parse_step
from trainwright.backend.manager.results import RepeatConfig, Serving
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


def _print_serving(found: Serving) -> None:
    if found.obstacle:
        output.say(found.obstacle)
    for entry in found.offered:
        output.say(f"{entry.title} ({'run in our tests' if entry.tested else 'not run'})", "bold")
        if about := f"{f'From the export {entry.export}. ' * bool(entry.export)}{entry.note}".strip():
            output.say(about, "dim")
        for words in entry.warnings:
            output.say(f"warning: {words}", "yellow")
        output.say(f"\n{entry.command}\n\n{entry.client}\n")
    for words in found.withheld_in_words:
        output.say(words)


@command(app, _print_serving)
def serving(
    workspace: Workspace,
    target: Annotated[
        str, typer.Argument(metavar="RUN|EXPORT|FOLDER", help="A run, a kept export's name, or an exported folder.")
    ],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the newest undamaged one.")] = None,
) -> Serving:
    """Print the lines that serve a model with llama-server, Ollama, vLLM or transformers. It starts nothing."""
    return workspace.serving(target, parse_step(step))
