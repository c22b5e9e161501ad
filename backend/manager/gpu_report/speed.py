"""The part that measures speed and memory: which cases can run here, and each loop in its turn."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.errors import InputError, TrainwrightError
from trainwright.backend.manager.gpu_report.cases import LONG_ON_CPU, LONG_ON_GPU, ON_CPU, ON_GPU, STEPS, Case
from trainwright.backend.manager.gpu_report.figures import Figures
from trainwright.backend.manager.gpu_report.long_row import LongRows
from trainwright.backend.manager.gpu_report.loops import Timing, obstacle_to, stock_process, time_ours
from trainwright.backend.manager.gpu_report.report import Loop
from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.preflight.check import CheckReport, Plan, _plan
from trainwright.backend.preflight.compute import place
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.store.benchmark import Llamas
from trainwright.backend.telemetry.host import free_disk_bytes
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.units import counted, size

_SPARE_DISK_BYTES = 1 << 30
_CASES_BEFORE_THE_LONG_ROW = 2


def measure_all(sheet: Sheet) -> None:
    machine = this_machine()
    gpus = machine.gpus if machine.torch_has_cuda else []
    cases: Sequence[Case] = ON_GPU if gpus else ON_CPU
    figures = Figures(sheet.part, cases, machine.gpus)
    long_rows = LongRows(sheet, long := LONG_ON_GPU if gpus else LONG_ON_CPU, bool(gpus))
    cases = (*cases[:_CASES_BEFORE_THE_LONG_ROW], long, *cases[_CASES_BEFORE_THE_LONG_ROW:])
    sheet.say("Writing the models.")
    for case, reason in (obstacles := obstacles_to_writing(cases, gpus, free_disk_bytes(sheet.folder))).items():
        if case is long:
            long_rows.skip(reason)
        else:
            figures.skip(case, reason)
    cases = tuple(case for case in cases if case not in obstacles)
    if cases:
        llamas = Llamas(shapes={sheet.folder / case.model: case.shape for case in cases})
        sheet.write_model("random-llamas", Llamas, llamas.model_dump_json())
    with ThreadPoolExecutor() as pool:  # Each model is described by a process, whose answer is cached.
        list(pool.map(partial(plan_for, sheet.folder, processes=1), cases))
    sheet.wait_for_turn()
    for case in cases:
        if case is long:
            long_rows.measure(lambda each, compute: plan_for(sheet.folder, each, 1, compute))
            continue
        # Only now, since `auto` looks at which GPUs are free.
        plan = plan_for(sheet.folder, case, processes=1)
        if not plan.estimate.fits and (most := place(ComputeConfig(), this_machine()).processes) > 1:
            plan = plan_for(sheet.folder, case, most)
        if plan.estimate.fits:
            _measure(sheet, figures, case, plan)
        else:
            needs, has = size(plan.estimate.peak_bytes), size(plan.estimate.available_bytes)
            among = counted(plan.compute.processes, "device")
            figures.skip(case, f"does not fit {among}: the leanest estimate is {needs} for each, of {has}")
    speeds = [each.tokens_per_second for found in (sheet.part.measurements, sheet.part.long_rows) for each in found]
    if any(speeds) or sheet.part.problems:
        sheet.say(figures.summary())
    else:
        sheet.not_run("No case fits this machine.")


def obstacles_to_writing(cases: Sequence[Case], gpus: Sequence[GpuReading], free_bytes: int) -> dict[Case, str]:
    """The cases whose model is not worth writing or cannot be written, each with the reason."""
    memory = sum(gpu.memory_total_bytes or 0 for gpu in gpus)
    obstacles: dict[Case, str] = {}
    written: dict[int, int] = {}  # By width, since a model with fewer layers shares the files of a deeper one.
    for case in cases:
        width, stored = case.shape.hidden_size, case.shape.stored_bytes
        after = written | {width: max(stored, written.get(width, 0))}
        if stored > memory > 0:
            obstacles[case] = f"does not fit: its weights alone take {size(stored)}, of {size(memory)}"
        elif sum(after.values()) + _SPARE_DISK_BYTES > free_bytes:
            obstacles[case] = f"no room on the disk for its {size(stored)}; choose another with --runs-dir"
        else:
            written = after
    return obstacles


def plan_for(folder: Path, case: Case, processes: int, compute: dict[str, bool] | None = None) -> Plan:
    """With every other `compute` key left to `auto`."""
    data, rows = folder / f"{case.title}, {case.length} on {processes}.jsonl", case.rows * processes
    ids = np.random.RandomState(0).randint(case.shape.vocab_size, size=(STEPS * rows, case.length))
    ids[:, 0] = np.arange(len(ids))  # Rows that began alike would spare us work that the stock loop does.
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    config = {
        "name": case.title,
        "task": "pretrain",
        "model.name": folder / case.model,
        "data": {"train": data, "max_length": case.length, "eval_fraction": 0, "shuffle": False},
        "lora": {"rank": 16} if case.method == "lora" else None,
        "train": {"steps": 10**6, "batch_size": rows, "schedule": "constant", "warmup_steps": 0},
        "compute": {"processes": processes, **(compute or {})},
    }
    # Not `preflight`, which wants room on the disk for a checkpoint that is never written.
    report = CheckReport()
    if (plan := _plan(config, (), folder / "runs", folder / "cache", False, None, report)) is None:
        raise InputError(*report.errors)
    return plan


def _measure(sheet: Sheet, figures: Figures, case: Case, plan: Plan) -> None:
    timers: dict[Loop, Callable[[], Timing | None]] = {}
    with ExitStack() as processes:
        for loop in get_args(Loop):
            if reason := obstacle_to(loop, plan):
                figures.skip(case, reason, loop)
            elif loop == "trainwright":
                timers[loop] = partial(time_ours, sheet, plan)
            else:
                stock = processes.enter_context(stock_process(plan, liger=loop != "stock"))
                timers[loop] = partial(stock.time, sheet, plan)
        for loop, timer in timers.items():
            sheet.say(f"{case.title}: {loop}.")
            try:
                figures.add(case, loop, plan, timer())
            except TrainwrightError as error:
                figures.skip(case, f"failed: {error}", loop)
                sheet.part.problems.append(f"{case.title}, {loop}: {error}")
