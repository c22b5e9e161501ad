"""How the commands print. Users' text is never read as markup, and cannot steer the terminal."""

import re
import shlex
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from pydantic_core import to_json
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trainwright.backend.checkpoints.base.lineage import in_words
from trainwright.backend.config.tasks import stored_metric
from trainwright.backend.errors import Problem
from trainwright.backend.manager.comparison import Comparison
from trainwright.backend.manager.diagnostics.doctor import DoctorReport
from trainwright.backend.manager.gpu_report.report import GpuReport
from trainwright.backend.preflight.check import CheckReport
from trainwright.backend.store.events import Sample, Sampling, StepMetrics
from trainwright.backend.store.records import Compute, DataSummary, Notice, Recipe
from trainwright.backend.store.summaries import RunInfo
from trainwright.backend.units import MISSING, change, counted, duration, number, percent, size, word

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STATUS_STYLES = {"running": "blue", "finished": "green", "failed": "red", "interrupted": "yellow", "damaged": "red"}


def console(stderr: bool = False) -> Console:
    # In a pipe there is no width to fit, and a wrapped id or path would be of no use.
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=1000 if piped else None)


def inert(text: str) -> str:
    return _CONTROL.sub("\ufffd", text)


def clock(moment: float, seconds: bool = False) -> str:
    """In this machine's zone, which it names."""
    return time.strftime(f"%Y-%m-%d %H:%M{':%S' * seconds} %Z", time.localtime(moment))


def say(text: str, style: str = "", stderr: bool = False) -> None:
    console(stderr).print(Text(inert(text), style), soft_wrap=True)


def print_json(value: object) -> None:
    print(to_json(value, indent=2, ensure_ascii=sys.stdout.encoding != "utf-8").decode())


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(*headers, box=None, pad_edge=False, show_header=any(headers), header_style="dim")
    table.columns[0].no_wrap = True
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(inert(cell)) for cell in row))
    for line in _rendered(table):
        print(line)


def _rendered(table: Table) -> list[str]:
    screen = console()
    with screen.capture() as capture:
        screen.print(table)
    return [line.rstrip() for line in capture.get().splitlines()]


def print_problems(kind: str, problems: Sequence[Problem]) -> None:
    for problem in problems:
        say(f"{kind}: {problem}", "red" if kind == "error" else "yellow", stderr=True)
        if problem.fix:
            say(f"  try: {shlex.join(problem.fix)}", "dim", stderr=True)


def _packing(data: DataSummary, recipe: Recipe) -> list[tuple[str, str]]:
    if not data.packs:
        return []
    full = percent(data.train_tokens / data.packs / recipe.max_length)
    return [("Packing", f"{counted(data.packs, 'pack')} of up to {recipe.max_length:,} tokens, {full} full")]


def _targets(data: DataSummary) -> str:
    if data.labels:
        return counted(len(data.labels), "label") + ", any number a row" * data.multi_label
    is_scored = data.outputs is not None and "label" in data.columns
    return "a score for each row" if is_scored else counted(data.target_tokens, "trained token")


def _each_reward(rewards: Mapping[str, float | None]) -> str:
    return ", ".join(f"{name} {number(value)}" for name, value in rewards.items())


def _sampled(sampling: Sampling | None, reward_title: str) -> list[tuple[str, str]]:
    if sampling is None:
        return []
    answers = f"{number(sampling.answer_tokens)} tokens on average, {percent(sampling.cut_off_share)} cut off"
    rows = [("Samples", f"{sampling.samples:,}, of {answers}")]
    if sampling.reward is None:
        return rows
    reward = f"{number(sampling.reward)} ({_each_reward(sampling.rewards)})"
    return [(reward_title, reward), *rows, ("Flat groups", percent(sampling.flat_share))]


def print_sample(sample: Sample, title: str) -> None:
    say(f"{title}: {sample.place}", "bold")
    rows = [
        ("Prompt", sample.prompt),
        ("Answer", sample.answer),
        *([("Reference", sample.reference)] if sample.reference is not None else []),
        ("Length", counted(sample.tokens, "token") + ", cut off" * sample.cut_off),
        ("Reward", f"{number(sample.reward)} ({_each_reward(sample.rewards)})"),
        ("Advantage", change(sample.advantage, False)),
    ]
    print_table(("", ""), rows)


def _tokens(data: DataSummary) -> str:
    if data.samples_per_row:
        return f"at most {data.train_tokens:,} per epoch, with {counted(data.samples_per_row, 'sample')} a prompt"
    return f"{data.train_tokens:,} per epoch, with {_targets(data)}"


def _print_samples(samples: Sequence[Sample]) -> None:
    for count, sample in enumerate(samples, 1):
        print()
        print_sample(sample, f"Sample {count} of {len(samples)}")
    if samples:
        print()


def print_check(report: CheckReport) -> None:
    print_problems("error", report.errors)
    print_problems("warning", report.warnings)
    data, recipe, compute, estimate = report.data, report.recipe, report.compute, report.estimate
    if not (report.ok and data and recipe and compute and estimate):
        if report.rehearsal and report.rehearsal.sampling:
            print_table(("", ""), _sampled(report.rehearsal.sampling, "Mean reward"))
            _print_samples(report.rehearsal.samples)
        return
    method = "full fine-tuning"
    if recipe.adapter:
        method = f"{'DoRA' if recipe.adapter.dora else 'LoRA'} of rank {recipe.adapter.rank}"
    if recipe.adapter and recipe.adapter.start:
        method += f", from the adapter {recipe.adapter.start.name}"
    noun, shape = ("prompt", "") if data.samples_per_row else ("row", f" ({data.shape})")
    rows = [
        ("Data", f"{counted(data.train_rows, noun)} for training{shape}, {data.eval_rows:,} for validation"),
        ("Tokens", _tokens(data)),
        *([("Head", data.outputs.note)] if data.outputs else []),
        *(("" if number else "Each epoch", source.describe()) for number, source in enumerate(data.mixture)),
        *_packing(data, recipe),
        ("Training", f"{method} ({recipe.trainable_parameters:,} parameters), {counted(recipe.steps, 'step')}"),
        ("Learning rate", f"{number(recipe.learning_rate)} after {counted(recipe.warmup_steps, 'warm-up step')}"),
        (
            "Compute",
            f"{counted(compute.processes, 'process', 'processes')} on {compute.device}, {compute.strategy}, "
            f"{compute.precision}" + (f", on each of {compute.nodes} nodes" if compute.nodes > 1 else ""),
        ),
        *[("", compute.reasons.get("processes", ""))] * (bool(compute.gpus) and "processes" in compute.reasons),
        *_activations(compute),
        *([("Pauses", report.spacing.describe()), ("", report.spacing.reason)] if report.spacing else []),
        ("Kernels", report.kernels or ""),
        ("Memory", f"about {size(estimate.peak_bytes)} of {size(estimate.available_bytes)} per process"),
        ("", ", ".join(f"{part} {size(count)}" for part, count in estimate.parts.items() if count)),
        ("Disk", f"about {size(estimate.disk_bytes)} of {size(report.free_disk_bytes)} free"),
        *(("" if number else "Not in checkpoints", line) for number, line in enumerate(report.left_out)),
    ]
    if trial := report.rehearsal:
        figures = f"{size(trial.peak_bytes)} peak memory, {number(trial.tokens_per_second)} tokens/s"
        rows.append(("Dry run", f"{figures}, about {duration(trial.seconds_to_finish)} in total; checkpoint verified"))
        rows += _sampled(trial.sampling, "Mean reward")
    print_table(("", ""), rows)
    _print_samples(trial.samples if trial else [])
    if not estimate.fits:
        say("The run can start, but is likely to run out of memory (OOM). See the warning above.", "yellow")
    else:
        say("Ready to train.", "green")


def _status(run: RunInfo) -> Text:
    return Text(run.status, STATUS_STYLES.get(run.status, ""))


def print_runs(runs: Sequence[RunInfo]) -> None:
    if not runs:
        say("No runs yet. Start one with `trainwright train CONFIG` or `trainwright ui`.")
        return
    rows = [
        (
            run.id,
            run.name,
            _status(run),
            f"{run.step}/{run.total_steps}",
            f"reward {number(run.reward)}" if run.has_rewards else number(run.loss),
            number(run.eval_loss),
            duration(run.seconds_left),
            ", ".join(f"{name} {stored_metric(name).format(best.value)}" for name, best in run.best_scores.items()),
        )
        for run in runs
    ]
    print_table(
        ("Id", "Name", "Status", "Step", "Loss", "Validation loss", "Time left", "Best validation scores"), rows
    )


def print_comparison(found: Comparison) -> None:
    def best(run: RunInfo, name: str) -> str:
        score = run.best_scores.get(name)
        return f"{stored_metric(name).format(score.value)} at step {score.step:,}" if score else MISSING

    metrics = dict.fromkeys(name for run in found.runs for name in run.best_scores)
    rows: list[Sequence[str | Text]] = [
        ("Run", *found.labels),
        ("Status", *map(_status, found.runs)),
        *((f"Best {stored_metric(name).title}", *(best(run, name) for run in found.runs)) for name in metrics),
        *((each.key, *each.values) for each in found.differences),
    ]
    print_table([""] * (1 + len(found.runs)), rows)
    for each in found.differences:
        if each.note:
            say(f"{each.key}: {each.note}", "dim")
    say(f"\n{found.verdict}", "green" if found.winner else "yellow")


def _activations(compute: Compute) -> list[tuple[str, str]]:
    blocks = counted(compute.checkpointed_blocks, "block") if compute.checkpointed_blocks else "every block"
    savings = {
        f"checkpointing of {blocks}": compute.activation_checkpointing,
        "tiled MLPs": compute.tiled_mlp,
        "offloading": compute.activation_offloading,
    }
    return [("Activations", ", ".join(name for name, is_on in savings.items() if is_on))] * any(savings.values())


def _pauses(run: RunInfo) -> list[tuple[str, str]]:
    if not run.time_parts:
        return []
    parts = ", ".join(f"{part} {duration(seconds)}" for part, seconds in run.time_parts.items())
    planned = f" (estimated {percent(run.estimated_pause_share)})" * (run.estimated_pause_share is not None)
    return [("Pauses", f"{percent(run.pause_share)} of the time{planned}: {parts}")]


def _losses(run: RunInfo) -> list[tuple[str, str]]:
    first = f", from {number(run.first_eval_loss)}" if run.eval_loss else ""
    return [("Training loss", number(run.loss)), ("Validation loss", number(run.eval_loss) + first)]


def print_run(run: RunInfo) -> None:
    speed = f", at {number(run.tokens_per_second)} tokens/s" if run.tokens_per_second else ""
    rows: list[tuple[str, str | Text]] = [
        ("Run", f"{run.id}  {run.name}"),
        *([("Note", run.note)] if run.note else []),
        ("Status", _status(run)),
        *([("Waiting for", run.waiting_for)] if run.waiting_for else []),
        (
            "Step",
            f"{run.step:,} of {run.total_steps:,}"
            + (f", {duration(run.seconds_left)} left" if run.seconds_left else ""),
        ),
        *([] if run.has_rewards else _losses(run)),
        *_sampled(run.sampling, "Training reward"),
        *(
            (f"Validation {name}", stored_metric(name).format(value))
            for name, value in run.scores.items()
            if name != "loss"
        ),
        (
            "Tokens",
            f"{run.tokens_seen:,}{speed}",
        ),
        *([("MFU", percent(run.share_of_peak))] if run.share_of_peak else []),
        *_pauses(run),
        ("Peak memory", f"{size(run.peak_bytes)} (estimated {size(run.estimated_peak_bytes)})"),
        *(("After" if count else "Parent", in_words(stage)) for count, stage in enumerate(reversed(run.stages))),
        *([("Original model", run.original_model or "not recorded")] if run.parent else []),
        *([("Extension", f"after step {each.step:,}. {each.schedule}")] if (each := run.extension) else []),
        ("Model", run.model_dir or "no checkpoint yet"),
    ]
    print_table(("", ""), rows)
    if run.observed:
        print()
        entries = [(key, word(entry.asked), word(entry.ran), entry.note) for key, entry in run.observed.items()]
        print_table(("Setting", "Asked", "Ran", "Evidence"), entries)
    for message, explanation in run.warnings.items():
        say(f"warning: {message}" + (f"\n  {explanation}" if explanation else ""), "dim")
    for alert in run.alerts:
        say(alert, "yellow")
    for rank in run.stall.ranks if run.stall and run.stall.summary in (run.diagnosis or "") else ():
        say(f"\nStack of rank {rank.rank}:\n{rank.stack or 'no answer'}", "dim")
    if run.diagnosis:
        say(f"\n{run.diagnosis}", "red")
    run_id, fix = shlex.quote(run.id), shlex.join(run.fix)
    if run.fix_needs_new_run:
        say(f"  try: trainwright config {run_id} > again.yaml && trainwright train again.yaml {fix}", "dim")
    elif run.fix:
        say(f"  try: trainwright resume {run_id} --fix  (it sets {fix})", "dim")


def print_timeline(notices: Sequence[Notice]) -> None:
    rows = [(clock(each.time, seconds=True), f"{each.step:,}", each.message) for each in notices]
    print_table(("Time", "Step", "Event"), rows)


def print_metrics(steps: Sequence[StepMetrics]) -> None:
    has_rewards, samples = any(step.reward is not None for step in steps), any(step.sampling for step in steps)
    print(
        f"{'Step':>8}{'Reward' if has_rewards else 'Loss':>12}{'LR':>12}{'Grad norm':>12}{'Tokens seen':>16}"
        + f"{'Seconds':>10}"
        + f"{'Answer tokens':>15}{'Cut off':>10}" * samples
        + f"{'Flat groups':>13}" * has_rewards
    )
    for step in steps:
        figure = step.reward if has_rewards else step.loss
        lead, norm = ("not finite" if value is None else number(value) for value in (figure, step.grad_norm))
        line = f"{step.step:>8}{lead:>12}{number(step.learning_rate):>12}{norm:>12}{step.tokens_seen:>16,}"
        line += f"{step.step_seconds:>10.2f}"
        if each := step.sampling:
            line += f"{number(each.answer_tokens):>15}{percent(each.cut_off_share):>10}"
            line += f"{percent(each.flat_share):>13}" * has_rewards
        print(line)


def print_doctor(report: DoctorReport) -> None:
    print_table(("", ""), report.facts.items())
    if report.selftest:
        print()
        results = {True: Text("ok", "green"), False: Text("failed", "red")}
        rows = [(each.name, results[each.ok], each.detail) for each in report.selftest]
        print_table(("Self-test", "Result", "Evidence"), rows)
    print_problems("warning", report.warnings)
    print_problems("error", report.errors)
    say("No problems found." if report.ok else "Fix these problems before you train.", "green" if report.ok else "red")


def print_gpu_report(report: GpuReport) -> None:
    say(report.device_line)
    overview = report.overview()
    print_table(overview.headers, overview.rows)
    print_problems("error", [Problem(part.name, problem) for part in report.parts for problem in part.problems])
    say(f"The report is in {report.path}.", "green" if report.ok else "red")
