"""The scores of a model's evaluations in its card. Cards get published, so no row and no path goes in."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from trainwright.backend.checkpoints.card import as_code
from trainwright.backend.checkpoints.gguf.report import GGUF
from trainwright.backend.config.tasks import TASKS, Head
from trainwright.backend.store.evaluations import EvaluationReport, FileScores, Score
from trainwright.backend.units import change, counted, scored, span

_HEADING = "## Evaluations"
_CARD = re.compile(
    rf"---\n(?P<front>.*?\n)---\n(?P<before>.*?\n)({_HEADING}\n.*?\n)?(?P<after>## Recipe\n.*)", re.DOTALL
)
_ABOUT = (
    "Each difference is the evaluated model's score minus the other's, with its paired 95% interval. "
    "One whose interval holds zero is unclear."
)
_BEFORE_GGUF = "These are the checkpoint's scores, not those of the GGUF files that were made from it."
_HUB_TASKS: dict[Head, str] = {
    "causal_lm": "text-generation",
    "masked_lm": "fill-mask",
    "seq2seq_lm": "text-generation",
    "classifier": "text-classification",
    "scorer": "text-classification",
    "tagger": "token-classification",
}

Scored = tuple[EvaluationReport, FileScores]


def with_scores(card: str, evaluations: Sequence[EvaluationReport]) -> str:
    """`evaluations` are newest first, and take the place of any that the card has."""
    if not evaluations or not (parts := _CARD.fullmatch(card)):
        return card
    files = _distinct(evaluations)
    front = {key: value for key, value in yaml.safe_load(parts["front"]).items() if key != "model-index"}
    is_gguf = front.get("library_name") == GGUF
    if not is_gguf and (results := [_result(*each) for each in files if _needs_no_caveat(*each)]):
        front["model-index"] = [{"name": _public(evaluations[0].model.name), "results": results}]
    about = f"{_BEFORE_GGUF} {_ABOUT}" if is_gguf else _ABOUT
    section = "\n\n".join([_HEADING, about, *(part for each in files for part in _section(*each))])
    return f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n{parts['before']}{section}\n\n{parts['after']}"


def _distinct(evaluations: Sequence[EvaluationReport]) -> list[Scored]:
    """Of those that asked the same question, the newest."""
    found: dict[object, Scored] = {}
    for report in evaluations:
        models = [each and (each.run_id, each.step, each.folder) for each in (report.model, report.base)]
        for file in report.files:
            found.setdefault((*models, file.sha256 or file.path, file.rows, *sorted(file.scores)), (report, file))
    return list(found.values())


def _public(name: str) -> str:
    """Without the folders of any path in it. A Hub id, with its one slash, stays."""
    return re.sub(r"(?<![\w.-])(~|\.{1,2})?/.*/|(?:[^\s/]+/){2,}", "", name)


def _cell(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9 -]+", text) else as_code(text).replace("|", r"\|")


def _section(report: EvaluationReport, file: FileScores) -> list[str]:
    other, title = report.base, _cell(file.scores[file.metric].title)
    rows = counted(file.rows, "row") + " (the limit that was set)" * (file.rows == report.asked.max_rows)
    facts = [rows, *[f"SHA-256 `{file.sha256}`"] * bool(file.sha256), f"in {report.precision}"]
    facts += [f"with greedy answers of up to {counted(report.max_new_tokens or 0, 'token')}"] * bool(file.cut_off)
    said = [f"Of {as_code(_public(report.model.name))}, on {', '.join(facts)}."]
    if other:
        beside = f"{'its base, ' * other.is_base}{as_code(_public(other.name))}"
        said.append(f"Beside {beside}, the verdict by {title} is **{file.verdict}**.")
    if (cut := file.cut_off) and (cut.model or cut.base):
        others = f", and {cut.base:,} of the other's" if cut.base is not None else ""
        said.append(f"Answers that were cut off: {cut.model:,} of its own{others}.")
    parts = [f"### {as_code(Path(file.path).name)}", " ".join(said), _table(report, file.scores)]
    if file.overlap is None:
        return [*parts, "Whether these rows were in the training data is not known."]
    if not file.overlap.prompts:
        return [*parts, "None of these rows was found in the training data."]
    overlap = (
        f"**Overlap.** The training data had the prompt or text of {file.overlap.prompts:,} of these rows, and "
        f"{file.overlap.rows:,} of them whole, so these scores may be too good."
    )
    if not file.unseen_scores:
        return [*parts, overlap]
    unseen = counted(file.rows - file.overlap.prompts, "other row")
    return [*parts, f"{overlap} On the {unseen}:", _table(report, file.unseen_scores)]


def _table(report: EvaluationReport, scores: dict[str, Score]) -> str:
    other = "Base" if report.base and report.base.is_base else "Other"
    lines = [["Metric", "Model", other, "Difference", "95% interval", "Verdict"], ["---"] * 6]
    for score in scores.values():
        values = [scored(value, score.is_share) for value in (score.model, score.base)]
        values += [change(score.difference, score.is_share), span(score.interval, score.is_share)]
        lines.append([_cell(score.title), *values, score.verdict])
    return "\n".join(f"| {' | '.join(line if report.base else line[:2])} |" for line in lines)


def _needs_no_caveat(report: EvaluationReport, file: FileScores) -> bool:
    """The Hub shows `model-index` as bare numbers."""
    is_unseen = file.overlap is not None and not file.overlap.prompts
    has_values = any(score.model is not None for score in file.scores.values())
    # Any other warning, such as of rows that were left out, means that the scores are not simply the file's.
    is_plain = {*file.warnings} <= {file.cut_off and file.cut_off.warning} and not (file.cut_off and file.cut_off.model)
    return is_unseen and has_values and is_plain and report.task in TASKS


def _result(report: EvaluationReport, file: FileScores) -> dict[str, Any]:
    metrics = [
        {"type": name, "name": score.title, "value": round(score.model, 6)}
        for name, score in file.scores.items()
        if score.model is not None
    ]
    dataset = {"type": "custom", "name": Path(file.path).name} | ({"revision": file.sha256} if file.sha256 else {})
    return {"task": {"type": _HUB_TASKS[TASKS[report.task].head]}, "dataset": dataset, "metrics": metrics}
