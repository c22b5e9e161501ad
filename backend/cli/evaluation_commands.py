"""The commands that evaluate a model, and that show the evaluations that are kept."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from pydantic import BaseModel
from rich.text import Text

from trainwright.backend.cli.arguments import command, parse_step
from trainwright.backend.cli.checkpoint_commands import AsJob, Cpu
from trainwright.backend.cli.checkpoint_output import print_status
from trainwright.backend.cli.job_commands import print_jobs
from trainwright.backend.cli.output import clock, print_table, say
from trainwright.backend.errors import refusal
from trainwright.backend.manager.results import (
    EvaluationFilter,
    EvaluationOrder,
    EvaluationReport,
    EvaluationRows,
    FileScores,
    JobInfo,
    Score,
)
from trainwright.backend.manager.workspace import Workspace
from trainwright.backend.paths import absolute
from trainwright.backend.store.drafts import drafting
from trainwright.backend.units import change, counted, scored, span

app = typer.Typer()

_STYLES = {"better": "green", "worse": "red", "unclear": "yellow"}
_MOST_CHARACTERS = 400

Csv = Annotated[Path | None, typer.Option(metavar="PATH", help="Write every row's answers and scores to this file.")]


class ShownEvaluation(BaseModel):
    report: EvaluationReport
    rows: EvaluationRows


def _other(report: EvaluationReport) -> str:
    return "Base" if report.base and report.base.is_base else "Other"


def _print_scores(report: EvaluationReport, scores: dict[str, Score]) -> None:
    columns = 6 if report.base else 2
    rows = [
        (
            score.title,
            scored(score.model, score.is_share),
            scored(score.base, score.is_share),
            change(score.difference, score.is_share),
            span(score.interval, score.is_share),
            Text(score.verdict, _STYLES[score.verdict]),
        )[:columns]
        for score in scores.values()
    ]
    print_table(("Metric", "Model", _other(report), "Difference", "95% interval", "Verdict")[:columns], rows)


def _print_file(report: EvaluationReport, file: FileScores) -> None:
    facts = [counted(file.rows, "row")]
    facts += [f"{file.overlap.prompts:,} seen in training"] if file.overlap else []
    if cut := file.cut_off:
        others = f" ({_other(report).lower()}: {cut.base:,})" if cut.base is not None else ""
        facts.append(f"{counted(cut.model, 'answer')} cut off{others}")
    say(f"\n{file.path}: {', '.join(facts)}", "bold")
    if len(report.files) > 1:
        say(file.summary, _STYLES[file.verdict])
    _print_scores(report, file.scores)
    for words in file.warnings:
        say(f"warning: {words}", "yellow")
    if file.unseen_scores and file.overlap:
        say(f"On the {counted(file.rows - file.overlap.prompts, 'row')} not seen in training:")
        _print_scores(report, file.unseen_scores)


def _print_report(report: EvaluationReport) -> None:
    say(report.summary, f"bold {_STYLES[report.verdict]}")
    say(f"Model: {report.model.name}" + (f"\n{_other(report)}: {report.base.name}" if report.base else ""))
    for words in report.warnings:
        say(f"warning: {words}", "yellow")
    for file in report.files:
        _print_file(report, file)


def _print_result(result: EvaluationReport | JobInfo) -> None:
    if isinstance(result, JobInfo):
        print_jobs(result)
        return
    _print_report(result)
    say(f"\n`trainwright evaluations --show {result.id}` shows its rows, worst first.", "dim")


def _print_rows(report: EvaluationReport, found: EvaluationRows) -> None:
    file = report.files[found.file]
    if not found.found:
        say("\nNo row matches.", "dim")
    for row in found.rows:
        facts = [row.place, *[f"{row.seen} seen in training"] * bool(row.seen)]
        if found.metric:
            by = file.scores[found.metric]
            values = (scored(each.scores.get(found.metric), by.is_share) for each in (row.model, row.base) if each)
            facts.append(f"{by.title} {' against '.join(values)}")
        say(f"\n{', '.join(facts)}", f"bold {_STYLES.get(row.change or '', '')}")
        texts = {"Prompt": row.prompt, "Reference": row.reference}
        for title, outcome in (("Model", row.model), (_other(report), row.base)):
            if outcome and outcome.answer is not None:
                texts[title + " (cut off)" * outcome.cut_off] = outcome.answer or "(empty)"
        print_table(("", ""), [(title, _brief(text)) for title, text in texts.items() if text])
    if found.rows and (more := found.found - found.offset - len(found.rows)):
        say(f"\n{counted(more, 'more row is', 'more rows are')} not shown.", "dim")


def _brief(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} […] {text[-half:]}"


def _print_kept(kept: Sequence[EvaluationReport] | ShownEvaluation) -> None:
    if isinstance(kept, ShownEvaluation):
        _print_report(kept.report)
        _print_rows(kept.report, kept.rows)
    elif kept:
        rows = [
            (
                each.id,
                each.model.name,
                each.base.name if each.base else "",
                ", ".join(Path(file.path).name for file in each.files),
                Text(each.verdict, _STYLES[each.verdict]),
                f"{score.title} {scored(score.model, score.is_share)}"
                + f" ({change(score.difference, score.is_share)})" * (score.difference is not None),
                clock(each.created_at),
            )
            for each, score in ((each, each.scores[each.metric]) for each in kept)
        ]
        print_table(("Id", "Model", "Beside", "Data", "Verdict", "Score", "Made"), rows)
    else:
        say("No evaluations. `trainwright evaluate RUN --data FILE` makes one.")


def _csv_target(path: Path) -> Path:
    if (target := absolute(path)).exists():
        raise refusal(str(target), "exists, and nothing is overwritten. Name a new file.")
    if not target.parent.is_dir():
        raise refusal(str(target), "is in a folder that does not exist. Make it, or name another file.")
    return target


def _write_csv(workspace: Workspace, evaluation: str, target: Path, file: int | None = None) -> None:
    with drafting(target) as folder:
        with (draft := folder / "rows.csv").open("wb") as content:
            content.writelines(workspace.evaluation_csv(evaluation, file))
        draft.rename(_csv_target(target))  # Again, since the evaluation may have taken hours.
    print_status(f"Wrote {target}.")


@command(app, _print_result)
def evaluate(
    workspace: Workspace,
    target: Annotated[str, typer.Argument(metavar="RUN|FOLDER", help="A run, a model folder, or a model on the Hub.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.columns.prompt=question.")
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="A file to score. Repeat it for more. Default: the run's validation rows."),
    ] = None,
    step: Annotated[str | None, typer.Option(metavar="N|best", help="Default: the newest undamaged one.")] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A metric or FILE.py:FUNCTION. Repeat it for more; the first decides."),
    ] = None,
    against: Annotated[
        str | None, typer.Option(metavar="RUN|FOLDER", help="Compare with this model instead of the base.")
    ] = None,
    against_step: Annotated[str | None, typer.Option(metavar="N|best", help="The step of that run.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="The most new tokens in each answer.")] = None,
    max_rows: Annotated[int | None, typer.Option(help="Score at most this many rows of each file.")] = None,
    cpu: Cpu = False,
    csv: Csv = None,
    detach: AsJob = False,
) -> EvaluationReport | JobInfo:
    """Score a model beside its base, or another model, and say whether it is better."""
    if stray := next((each for each in overrides or () if "=" not in each), None):
        raise refusal(stray, "is not KEY=VALUE. Put --data before each file, and --metric before each metric.")
    if csv and detach:
        raise refusal("--csv", "cannot go with --detach. Later, use `trainwright evaluations --show ID --csv PATH`.")
    sheet = csv and _csv_target(csv)  # Before any work is spent.
    start = workspace.evaluate_later if detach else partial(workspace.evaluate, say=print_status)
    result = start(
        target,
        data or (),
        step=parse_step(step),
        metrics=metric or (),
        against=against,
        against_step=parse_step(against_step),
        max_new_tokens=max_new_tokens,
        max_rows=max_rows,
        overrides=overrides or (),
        cpu=cpu,
    )
    if sheet:
        _write_csv(workspace, result.id, sheet)
    return result


@command(app, _print_kept)
def evaluations(
    workspace: Workspace,
    run: Annotated[str | None, typer.Argument(help="List only this run's evaluations.")] = None,
    show: Annotated[str | None, typer.Option(metavar="ID", help="Show this one, with its worst rows.")] = None,
    file: Annotated[int | None, typer.Option(help="The rows of this one of its files. The first is 0.")] = None,
    search: Annotated[str, typer.Option(help="Only rows with this text.")] = "",
    metric: Annotated[str | None, typer.Option(help="Order the rows by this. Default: the verdict's.")] = None,
    order: Annotated[EvaluationOrder, typer.Option(help="Which rows come first.")] = "worst",
    only: Annotated[EvaluationFilter, typer.Option(help="Only rows of this kind.")] = "all",
    offset: Annotated[int, typer.Option(help="Pass over this many rows.")] = 0,
    limit: Annotated[int, typer.Option(help="Show at most this many rows.")] = 5,
    csv: Csv = None,
    delete: Annotated[str | None, typer.Option(metavar="ID", help="Delete this one, and list the rest.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask before deleting.")] = False,
) -> list[EvaluationReport] | ShownEvaluation:
    """List the evaluations that are kept, newest first; or show or delete one."""
    if sum(each is not None for each in (run, show, delete)) > 1:
        raise refusal("evaluations", "takes a run, or one of --show and --delete. Keep one.")
    if show is not None:
        report = workspace.evaluation(show)
        rows = workspace.evaluation_rows(
            report.id, file or 0, search=search, metric=metric, order=order, only=only, offset=offset, limit=limit
        )
        if csv:
            _write_csv(workspace, report.id, _csv_target(csv), file)
        return ShownEvaluation(report=report, rows=rows)
    if csv or search or metric or offset or file is not None or (order, only) != ("worst", "all"):
        raise refusal("--show", "is missing. Rows and --csv are of one evaluation, so give its id.")
    if delete is not None:
        if not yes and sys.stdin.isatty():
            typer.confirm(f"Permanently delete the evaluation {delete}?", abort=True, err=True)
        workspace.delete_evaluation(delete)
    return workspace.evaluations(run)
