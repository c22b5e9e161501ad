"""The commands that work on checkpoints."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from trainwright.backend.cli.arguments import Run, command, parse_step
from trainwright.backend.cli.checkpoint_output import (
    print_checkpoints,
    print_export,
    print_exports,
    print_status,
    print_verdict,
    print_waiting,
)
from trainwright.backend.cli.job_commands import print_jobs
from trainwright.backend.cli.output import say
from trainwright.backend.config.schema import Precision
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import (
    DEFAULT_FORMAT,
    QUANTIZATIONS,
    ExportReport,
    JobInfo,
    KeptExport,
    Turn,
    Update,
    Verdict,
    turns_of,
)
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.paths import absolute
from trainwright.backend.store.drafts import replace_file
from trainwright.backend.store.summaries import CheckpointInfo

app = typer.Typer()

Cpu = Annotated[bool, typer.Option("--cpu", help="Load the model on the CPU, without waiting for a GPU.")]
AsJob = Annotated[bool, typer.Option("--detach", help="Return at once. `trainwright jobs` lists the job.")]


def _or_its_job(in_words: Callable[[Any], None]) -> Callable[[Any], None]:
    return lambda result: print_jobs(result) if isinstance(result, JobInfo) else in_words(result)


def _status(result: Verdict | ExportReport | JobInfo) -> int:
    return 0 if isinstance(result, JobInfo) or result.ok else 1


@command(app, print_checkpoints)
def checkpoints(
    workspace: Workspace, run: Annotated[str | None, typer.Argument(help="List only this run's checkpoints.")] = None
) -> list[CheckpointInfo]:
    """List checkpoints, with their validation scores and verification results."""
    for each in workspace.waiting():
        print_status(f"{each.work.capitalize()} is waiting for {each.waiting_for}. See `trainwright waiting`.")
    return workspace.checkpoints(run)


@command(app, lambda result: print_waiting(result) if isinstance(result, list) else say("It will run on the CPU."))
def waiting(
    workspace: Workspace,
    cpu: Annotated[str | None, typer.Option(metavar="ID", help="Run this work on the CPU instead.")] = None,
) -> object:
    """List the reload checks, exports and playground questions that are waiting for a device."""
    if cpu is None:
        return workspace.waiting()
    workspace.use_cpu(cpu)
    return {"ok": True, "id": cpu}


def _print_answers(last: Update) -> None:
    if last.failed:
        say(last.status, "red", stderr=True)
        return
    for title, text in (("Checkpoint", last.answer), ("Base model", last.base_answer)):
        say(title, "bold")
        for line in text.splitlines():
            say(f"  {line}")
    for words in last.notes:
        say(words, "yellow", stderr=True)


def _read_history(file: Path) -> list[Turn]:
    if not file.parent.is_dir():
        raise refusal(str(file), "is in a folder that does not exist. Make it, or name another file.")
    try:
        return turns_of(json.loads(file.read_bytes().strip() or b"[]")) if file.exists() else []
    except ValueError as error:
        raise refusal(str(file), f"is not JSON ({error}). Mend it, or name a new file.") from None


@command(app, _print_answers, lambda last: int(last.failed))
def ask(
    workspace: Workspace,
    run: Run,
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An image to show first. Repeat it for more.")
    ] = None,
    step: Annotated[
        str | None, typer.Option(metavar="N|best", help="Default: the newest undamaged checkpoint.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most new tokens in each answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy decoding.")] = 0,
    cpu: Cpu = False,
    system: Annotated[str | None, typer.Option(help="A system prompt, for a chat model.")] = None,
    history: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Continue the conversation in this JSON file, and add the new turn to it."),
    ] = None,
) -> Update:
    """Ask a checkpoint and its base model, as the playground does."""
    last, turns, images = Update(status=""), _read_history(history) if history else [], image or []
    asked = run, parse_step(step), prompt, max_tokens, temperature, cpu
    for update in workspace.ask(*asked, images=images, system=system, history=turns):
        if update.status != last.status and not update.done:
            print_status(update.status)
        last = update
    if history and not last.failed:
        turns.append(last.as_turn(prompt, [str(absolute(each)) for each in images]))
        written = json.dumps([turn.model_dump() for turn in turns], indent=2, ensure_ascii=False)
        replace_file(history, f"{written}\n".encode(errors="replace"), durable=True)
    return last


@command(app, _or_its_job(print_verdict), _status)
def verify(
    workspace: Workspace,
    target: Annotated[str, typer.Argument(metavar="RUN|FOLDER", help="A run, or a model folder from any tool.")],
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Only this checkpoint of the run.")] = None,
    behaviour: Annotated[
        bool, typer.Option("--behaviour", help="Also reload the model in a fresh process and compare its outputs.")
    ] = False,
    base: Annotated[Path | None, typer.Option(help="The folder of its base model.")] = None,
    cpu: Cpu = False,
    repair: Annotated[bool, typer.Option("--repair", help="Write a repaired copy, if no data was lost.")] = False,
    to: Annotated[Path | None, typer.Option(help="The new folder for that copy.")] = None,
    detach: AsJob = False,
) -> Verdict | JobInfo:
    """Check a run's checkpoints, or any model folder, for damaged or missing files and tensors."""
    if repair != (to is not None):
        raise refusal("--repair", "and --to DIR go together, since the original is never changed. Give both.")
    if repair and (step or behaviour or base or cpu or detach):
        raise refusal("--repair", "takes only a folder and --to. Verify the copy afterwards for the other checks.")
    if detach:
        return workspace.verify_folder_later(target, parse_step(step), behaviour=behaviour, base=base, cpu=cpu)
    if to is None:
        return workspace.verify(target, parse_step(step), behaviour=behaviour, base=base, cpu=cpu, say=print_status)
    return workspace.repair(target, to)


@command(app, _or_its_job(print_export), _status)
def export(
    workspace: Workspace,
    run: Run,
    to: Annotated[Path | None, typer.Option(help="A new or empty folder. Default: keep it in the workspace.")] = None,
    format: Annotated[
        str, typer.Option(help="hf (the default), a Hugging Face model folder; or gguf, for llama.cpp and Ollama.")
    ] = DEFAULT_FORMAT,
    quantize: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TYPE,...", help=f"For gguf, a file for each of: {', '.join(QUANTIZATIONS)}. Default: f16."
        ),
    ] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge a LoRA adapter into its base model.")] = False,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the newest undamaged one.")] = None,
    dtype: Annotated[Precision | None, typer.Option(help="Default: fp32, or the run's precision for a merge.")] = None,
    push: Annotated[str | None, typer.Option(metavar="OWNER/NAME", help="Also push it to the Hub, privately.")] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the pushed repository public.")] = False,
    cpu: Cpu = False,
    base: Annotated[Path | None, typer.Option(help="The folder of an adapter's base model, if it has moved.")] = None,
    detach: AsJob = False,
) -> ExportReport | JobInfo:
    """Export a checkpoint's model. It is kept only if a fresh process reproduces the trained model's outputs."""
    start = workspace.export_later if detach else partial(workspace.export, say=print_status)
    return start(
        run,
        to,
        step=parse_step(step),
        format=format,
        merge=merge,
        dtype=dtype,
        quantize=quantize or (),
        push=push,
        public=public,
        cpu=cpu,
        base=base,
    )


@command(app, print_exports)
def exports(
    workspace: Workspace,
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="Delete this export, and list the rest.")] = None,
) -> list[KeptExport]:
    """List the exports that are kept in the workspace, newest first."""
    if delete is not None:
        workspace.delete_export(delete)
    return workspace.exports()


@command(app, lambda info: print_checkpoints([info]))
def pin(
    workspace: Workspace,
    run: Run,
    step: Annotated[str, typer.Argument(metavar="STEP|best", help="The checkpoint's step.")],
    undo: Annotated[bool, typer.Option("--undo", help="Unpin it.")] = False,
) -> CheckpointInfo:
    """Protect a checkpoint from pruning and deletion."""
    return workspace.pin(run, parse_step(step), not undo)


@command(app, lambda deleted: say(f"Deleted the checkpoint of step {deleted['step']}."))
def delete(
    workspace: Workspace,
    run: Run,
    step: Annotated[int, typer.Argument(help="The checkpoint's step.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
) -> dict[str, int]:
    """Delete a checkpoint, unless it is pinned or an active run would resume from it."""
    if not yes and sys.stdin.isatty():
        typer.confirm(f"Permanently delete the checkpoint of step {step}?", abort=True, err=True)
    workspace.delete_checkpoint(run, step)
    return {"ok": True, "step": step}
