"""The commands that show what a step trained on."""

from typing import Annotated

import typer

from trainwright.backend.cli import output
from trainwright.backend.cli.arguments import Run, command
from trainwright.backend.cli.data_output import print_preview
from trainwright.backend.manager.results import RowOrder, StepRows
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.store.events import StepSamples
from trainwright.backend.units import counted, number

app = typer.Typer()


def _print_rows(found: StepRows) -> None:
    output.print_problems("warning", found.notes)
    loss, norm = ("not finite" if value is None else number(value) for value in (found.loss, found.grad_norm))
    figure = f"loss {loss}" if found.reward is None else f"reward {number(found.reward)}"
    output.say(f"Step {found.step:,}, epoch {found.epoch:,}" + f": {figure}, gradient norm {norm}" * found.checked)
    noun = "prompt" if found.are_prompts else "row"
    facts = [
        counted(found.total_rows, noun) + f" ({found.truncated_rows:,} truncated)" * bool(found.truncated_rows),
        counted(found.tokens, "token") + f" ({found.trained_tokens:,} trained)" * bool(found.trained_tokens),
    ]
    output.say(", ".join(facts))
    for row in found.rows:
        rare = counted(row.rare_tokens, "rare token") + " in the row" * (len(row.sequences) > 1)
        for side, sequence in enumerate(row.sequences):
            print_preview(sequence, "token", rare if row.rare_tokens and not side else "", found.are_prompts)
    if hidden := found.total_rows - len(found.rows):
        output.say(f"\n{counted(hidden, 'other row is', 'other rows are')} not shown.", "dim")


@command(app, _print_rows)
def rows(
    workspace: Workspace,
    run: Run,
    step: Annotated[int, typer.Argument(help="The step's number, from 1.")],
    order: Annotated[RowOrder, typer.Option(help="Which rows come first.")] = "batch",
    start: Annotated[int, typer.Option(help="Pass over this many rows.")] = 0,
    limit: Annotated[int | None, typer.Option(help="Show at most this many rows.")] = None,
) -> StepRows:
    """Show the rows that a step trained on, each with its file and line, as the model saw it."""
    return workspace.rows(run, step, order=order, start=start, limit=limit)


def _print_samples(found: StepSamples) -> None:
    output.print_sample(found.best, f"Best sample of step {found.step:,}")
    print()
    output.print_sample(found.worst, f"Worst sample of step {found.step:,}")


@command(app, _print_samples)
def samples(
    workspace: Workspace,
    run: Run,
    step: Annotated[int | None, typer.Argument(help="The step's number, from 1. Default: the newest.")] = None,
) -> StepSamples:
    """Show a step's best and worst sample, each with its prompt, rewards and advantage."""
    return workspace.samples(run, step)
