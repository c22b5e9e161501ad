"""The commands that work on checkpoints."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainwright.backend.cli.arguments import Json, Run, RunsDir, opened, parse_step, tell
from trainwright.backend.cli.checkpoint_output import (
    print_checkpoints,
    print_export,
    print_status,
    print_verdict,
    print_waiting,
)
from trainwright.backend.cli.output import say
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal

app = typer.Typer()

Cpu = Annotated[bool, typer.Option("--cpu", help="Load the model on the CPU, and wait for no GPU.")]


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
        for each in () if as_json else workspace.waiting():
            print_status(f"{each.work.capitalize()} is waiting for {each.waiting_for}. See `trainwright waiting`.")


@app.command()
def waiting(
    context: typer.Context,
    cpu: Annotated[str | None, typer.Option(metavar="ID", help="Have this work take the CPU.")] = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """List the reload checks, exports and playground questions that wait for a device, and for what."""
    with opened(context, runs_dir, as_json) as workspace:
        if cpu is None:
            tell(workspace.waiting(), as_json, print_waiting)
        else:
            workspace.use_cpu(cpu)
            tell({"ok": True, "id": cpu}, as_json, lambda _: say("It takes the CPU."))


@app.command()
def verify(
    context: typer.Context,
    target: Annotated[str, typer.Argument(metavar="RUN|FOLDER", help="A run, or a model folder from any tool.")],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Only this checkpoint of the run.")] = None,
    behaviour: Annotated[
        bool, typer.Option("--behaviour", help="Also reload it in a fresh process, once a device is free.")
    ] = False,
    base: Annotated[Path | None, typer.Option(help="The folder of the model that it was trained from.")] = None,
    cpu: Cpu = False,
    repair: Annotated[bool, typer.Option("--repair", help="Write a mended copy, where nothing was lost.")] = False,
    to: Annotated[Path | None, typer.Option(help="The new folder for that copy.")] = None,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Check that a run's checkpoints, or a model folder, are whole."""
    with opened(context, runs_dir, as_json) as workspace:
        if repair != (to is not None):
            raise refusal("--repair", "and --to DIR go together, since the original is never changed. Give both.")
        if repair and (step or behaviour or base or cpu):
            raise refusal("--repair", "takes only a folder and --to. Verify the copy afterwards for the other checks.")
        if to is None:
            verdict = workspace.verify(
                target, parse_step(step), behaviour=behaviour, base=base, cpu=cpu, say=print_status
            )
        else:
            verdict = workspace.repair(target, to)
    tell(verdict, as_json, print_verdict)
    raise typer.Exit(0 if verdict.ok else 1)


@app.command()
def export(
    context: typer.Context,
    run: Run,
    to: Annotated[Path, typer.Option(help="A new or empty folder.")],
    merge: Annotated[bool, typer.Option("--merge", help="Merge an adapter into its base model.")] = False,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the newest whole checkpoint.")] = None,
    dtype: Annotated[Precision | None, typer.Option(help="Default: fp32, or the run's precision for a merge.")] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Also push it to the Hub, privately.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Let anyone see what is pushed.")] = False,
    cpu: Cpu = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Write a checkpoint's model to a folder, once a fresh process has reproduced the trained model's outputs."""
    with opened(context, runs_dir, as_json) as workspace:
        report = workspace.export(
            run,
            to,
            step=parse_step(step),
            merge=merge,
            dtype=dtype,
            push=push,
            public=public,
            cpu=cpu,
            say=print_status,
        )
    tell(report, as_json, print_export)
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def pin(
    context: typer.Context,
    run: Run,
    step: Annotated[str, typer.Argument(metavar="STEP|best", help="The checkpoint's step.")],
    undo: Annotated[bool, typer.Option("--undo", help="Unpin it.")] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Keep a checkpoint from being pruned or deleted."""
    with opened(context, runs_dir, as_json) as workspace:
        tell(workspace.pin(run, parse_step(step), not undo), as_json, lambda info: print_checkpoints([info]))


@app.command()
def delete(
    context: typer.Context,
    run: Run,
    step: Annotated[int, typer.Argument(help="The checkpoint's step.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first, as it does at a terminal.")] = False,
    runs_dir: RunsDir = None,
    as_json: Json = False,
) -> None:
    """Delete a checkpoint, unless it is pinned or an active run would resume from it."""
    with opened(context, runs_dir, as_json) as workspace:
        if not yes and sys.stdin.isatty():
            typer.confirm(f"Delete the checkpoint of step {step} for good?", abort=True, err=True)
        workspace.delete_checkpoint(run, step)
    tell({"ok": True, "step": step}, as_json, lambda _: say(f"Deleted the checkpoint of step {step}."))
