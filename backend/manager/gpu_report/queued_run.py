"""The part that takes one small run through its whole life, as a user would."""

import time

from trainwright.assets import ASSETS
from trainwright.backend.errors import InputError, TrainwrightError
from trainwright.backend.manager.gpu_report.sheet import POLL_SECONDS, Sheet
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.backend.store.records import ACTIVE
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import number, size, word

_STEPS = 100
"""Enough for a stop to land among them, though each takes milliseconds."""


def follow_a_run(sheet: Sheet) -> None:
    workspace, model = Workspace(sheet.folder / "runs"), sheet.folder / "model"
    config = {
        "task": "sft",
        "model.name": model,
        "data.train": ASSETS / "samples" / "lighthouse.jsonl",
        "lora": {"rank": 4},
        "train": {"steps": _STEPS, "batch_size": 4, "learning_rate": 2e-3},
        "eval": {"every_steps": _STEPS, "samples": 1},
        "checkpoint": {"reload_check": False},  # It is asked for below, and waited for.
    }
    sheet.say("Writing and checking a tiny model.")
    sheet.write_model("hardware", TorchBuild, model)
    if errors := workspace.check(config).errors:
        raise InputError(*errors)
    sheet.wait_for_turn()
    stages, observed = sheet.table("Stage", "Result", "Evidence"), sheet.table("Setting", "Asked", "Ran", "Evidence")
    run_id = workspace.train(config).id

    def follow(doing: str, until_step: int = _STEPS + 1) -> RunInfo:
        while True:
            run = workspace.show(run_id)
            observed[:] = [[key, word(each.asked), word(each.ran), each.note] for key, each in run.observed.items()]
            if run.status not in ACTIVE or run.step >= until_step:
                return run
            summary = f"Waiting for {run.waiting_for}." if run.waiting_for else f"{doing}: {run.phase or 'queued'}."
            if summary != sheet.part.summary:
                sheet.say(summary)
            time.sleep(POLL_SECONDS)

    def require(stage: str, holds: object, evidence: str) -> None:
        stages.append([stage, "passed" if holds else "failed", evidence])
        if not holds:
            sheet.keep_log(workspace.logs(run_id))
            raise TrainwrightError(f"{stage}: {evidence}")

    follow("The queued run", until_step=1)
    workspace.stop(run_id, wait=False)
    stopped = follow("Stopping")
    saved = [each.step for each in workspace.checkpoints(run_id) if each.ok]
    evidence = f"{stopped.status} at step {stopped.step} of {_STEPS}, with whole checkpoints of steps {saved}"
    require("Stop", stopped.status == "stopped" and saved == [stopped.step], stopped.diagnosis or evidence)

    workspace.resume(run_id)
    run = follow("The resumed run")
    starts = [each.step for each in workspace.timeline(run_id) if each.kind == "began"]
    steps = [each.step for each in workspace.metrics(run_id)]
    sheet.part.notes += [*run.alerts, *(f"Warning: {message}" for message in run.warnings)]
    require(
        "Resume",
        run.status == "finished" and starts == [0, stopped.step] and steps == list(range(1, _STEPS + 1)),
        run.diagnosis or f"{run.status} with {len(steps)} steps, in attempts that began after steps {starts}",
    )
    require(
        "Learn",
        run.eval_loss and run.first_eval_loss and run.eval_loss < run.first_eval_loss,
        f"validation loss from {number(run.first_eval_loss)} to {number(run.eval_loss)}",
    )

    verdict = workspace.verify(run_id, _STEPS, behaviour=True, say=lambda words: sheet.say(f"Verifying. {words}"))
    reloaded = verdict.levels[-1]
    passed = verdict.ok and (reloaded.number, reloaded.outcome) == (3, "passed")
    require("Verify at level 3", passed, " ".join(verdict.problems) or reloaded.summary)

    export = workspace.export(run_id, sheet.folder / "out", merge=True, say=lambda words: sheet.say(f"Export. {words}"))
    evidence = (
        f"{size(export.size_bytes)} in {export.dtype}, drift {number(export.drift)} (bound {number(export.bound)})"
    )
    require("Export, merged", export.ok, " ".join(export.problems) or evidence)
    sheet.say(f"Stopped at step {stopped.step} of {_STEPS}, resumed, verified and exported.")
