"""Proving, on the machine at hand, that every strategy trains the same model. It needs no network."""

from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from trainwright.assets import ASSETS
from trainwright.backend.checkpoints.verify.verification import verify_checkpoint
from trainwright.backend.errors import InputError
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.manager.scheduling.launcher import launch
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.supervision.diagnosis import diagnose
from trainwright.backend.preflight.check import preflight
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.store.run_folder import RunFolder

_STEPS = 5
_TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 5e-2}


class SelftestResult(BaseModel):
    name: str
    ok: bool
    detail: str


def run_selftest(folder: Path, model: Path, machine: Machine) -> list[SelftestResult]:
    """Each trial's losses are compared with those of one fp32 process."""
    gpus = machine.gpus if machine.torch_has_cuda else []
    many = 1 if gpus and sum(not gpu.is_slice for gpu in gpus) < 2 else 2
    strategies = ["ddp", "fsdp", *(["zero2", "zero3"] if machine.has_deepspeed else [])]
    layouts = dict.fromkeys([(1, "ddp"), *((many, strategy) for strategy in strategies)])
    halves = ["fp16", *(["bf16"] if all(gpu.capability is None or gpu.capability >= (8, 0) for gpu in gpus) else [])]
    settings = [*product(layouts, (False, True), (False, True), ["fp32"]), *product(layouts, [False], [True], halves)]

    runs: dict[str, RunFolder] = {}
    for (processes, strategy), lora, recompute, precision in settings:
        compute = {
            "processes": processes,
            "strategy": strategy,
            "activation_checkpointing": recompute,
            "precision": precision,
        }
        name = f"{strategy} ×{processes}, {'LoRA' if lora else 'full'}, {precision}{', checkpointing' * recompute}"
        runs[name] = _create(folder, model, compute, lora)
    status = {}
    for processes in dict.fromkeys([1, many]):
        batch = [run for run in runs.values() if run.spec().compute.processes == processes]
        while batch:
            compute_settings = batch[0].spec().compute
            exit_status = launch(batch, compute_settings, compute_settings.gpus[:processes]).wait()
            # A failure ends the launch, so the runs after it get another.
            reached = max(1, sum(bool(run.heartbeats(0)) for run in batch))
            if exit_status:
                status[batch[reached - 1]] = diagnose(batch[0], batch[reached - 1].heartbeats(0), exit_status).cause
            batch = batch[reached:]
    plain = {
        lora: next(run for run in runs.values() if bool(run.spec().recipe.adapter) == lora) for lora in (False, True)
    }
    return [_judge(name, run, plain[bool(run.spec().recipe.adapter)], status.get(run)) for name, run in runs.items()]


def _create(folder: Path, model: Path, compute: dict[str, Any], lora: bool) -> RunFolder:
    config = {
        "task": "sft",
        "model.name": model,
        "data.train": ASSETS / "samples" / "lighthouse.jsonl",
        "lora": {"rank": 4} if lora else None,
        "train": {"steps": _STEPS, "batch_size": 5, "learning_rate": 2e-3, "weight_decay": 0.5},
        "eval": {"every_steps": _STEPS, "samples": 0},
        "compute": compute | {"micro_batch_tokens": 256},
    }
    report, plan = preflight(config, (), folder, folder / ".cache")
    if plan is None:
        raise InputError(*report.errors)
    run = create_run(folder, plan)
    run.ranks.mkdir()
    return run


def _judge(name: str, run: RunFolder, plain: RunFolder, failure: str | None) -> SelftestResult:
    losses, expected = (
        [step.loss for step in read_history(each).steps if step.loss is not None] for each in (run, plain)
    )
    if failure or not len(losses) == len(expected) == _STEPS:
        return SelftestResult(
            name=name, ok=False, detail=failure or "It, or the run that it is compared with, lacks some steps."
        )
    difference = max(abs(found - wanted) for found, wanted in zip(losses, expected, strict=True))
    verdict, limit = verify_checkpoint(run.checkpoint(_STEPS)), _TOLERANCE[run.spec().compute.precision]
    detail = f"losses differ by at most {difference:.1e} (limit {limit:.0e}); " + (
        " ".join(verdict.problems) or "checkpoint verified"
    )
    return SelftestResult(name=name, ok=difference <= limit and verdict.ok, detail=detail)
