"""The two parts that `doctor` does: the machine's facts, and the self-test."""

from dataclasses import replace

from trainwright.backend.manager.diagnostics.doctor import examine
from trainwright.backend.manager.diagnostics.selftest import run_selftest
from trainwright.backend.manager.gpu_report.sheet import Sheet
from trainwright.backend.preflight.hardware.machine import this_machine
from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.backend.units import counted


def list_facts(sheet: Sheet) -> None:
    sheet.wait_for_turn()
    sheet.say("Loading torch.")
    found = examine(sheet.folder.parents[1], selftest=False)
    sheet.table("Fact", "Value").extend(map(list, found.facts.items()))
    sheet.part.problems += map(str, found.errors)
    sheet.part.notes += [f"Warning: {warning}" for warning in found.warnings]
    sheet.say(f"doctor found {counted(len(found.errors), 'error')} and {counted(len(found.warnings), 'warning')}.")


def try_strategies(sheet: Sheet) -> None:
    machine, model = this_machine(), sheet.folder / "model"
    sheet.wait_for_turn()
    if machine.has_deepspeed:  # A build that is cut short leaves a lock, on which the next one waits for ever.
        sheet.part.notes.append("ZeRO is left to `doctor --selftest`, since DeepSpeed's first build takes minutes.")
    sheet.say("Training a tiny model under each strategy.")
    sheet.write_model("hardware", TorchBuild, model)
    trials = run_selftest(sheet.folder, model, replace(machine, has_deepspeed=False))
    rows = sheet.table("Trial", "Result", "Evidence")
    rows += [[trial.name, "passed" if trial.ok else "failed", trial.detail] for trial in trials]
    sheet.part.problems += [f"{trial.name}: {trial.detail}" for trial in trials if not trial.ok]
    sheet.say(f"{sum(trial.ok for trial in trials)} of {counted(len(trials), 'trial')} passed.")
