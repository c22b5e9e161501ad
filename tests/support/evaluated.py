"""Evaluation folders written straight from the records, with no model run."""

import hashlib
import math
import random
import statistics
import time

from trainwright.backend.store.evaluations import (
    Candidate,
    CutOff,
    EvaluatedRow,
    EvaluationFolder,
    EvaluationReport,
    FileScores,
    Overlap,
    RowOutcome,
    Score,
)
from trainwright.backend.store.files import write_record

_METRICS = {"exact_match": ("exact match", False, True), "chrf": ("chrF", False, True), "loss": ("loss", True, False)}


def made_up_rows(count, seed=0, skill=0.7, name="valid.jsonl"):
    """Sums. Each fifth row was seen in training, and each seventh has an answer that was cut off."""
    rng, rows = random.Random(seed), []

    def outcome(right, chance, cut_off):
        is_right = rng.random() < chance and not cut_off
        scores = {
            "exact_match": float(is_right),
            "chrf": 1 if is_right else rng.random(),
            "loss": rng.random() / chance,
        }
        return RowOutcome(answer=f"It is {right + (not is_right)}.", cut_off=cut_off, scores=scores)

    for number in range(1, count + 1):
        rows.append(
            EvaluatedRow(
                number=number,
                place=f"{name} line {number}",
                prompt=f"What is {number} plus 1000?",
                reference=f"It is {number + 1000}.",
                seen=("row", "prompt")[number % 2] if number % 5 == 0 else None,
                model=outcome(number + 1000, skill, number % 14 == 0),
                base=outcome(number + 1000, 0.4, number % 14 == 7),
            )
        )
    return rows


def _scores(rows):
    found = {}
    for name, (title, lower, is_share) in _METRICS.items():
        pairs = [(row.model.scores.get(name), row.base and row.base.scores.get(name)) for row in rows]
        own = [model for model, _ in pairs if model is not None]
        score = found[name] = Score(title=title, lower_is_better=lower, is_share=is_share, model=statistics.fmean(own))
        if differences := [model - base for model, base in pairs if None not in (model, base)]:
            score.difference = statistics.fmean(differences)
            score.base = score.model - score.difference
            half = 1.96 * statistics.pstdev(differences) / math.sqrt(len(differences))
            score.interval = (score.difference - half, score.difference + half)
            if abs(score.difference) > half:
                score.verdict = "better" if (score.difference < 0) == lower else "worse"
    return found


def _file(path, rows, metric):
    scores, unseen = _scores(rows), [row for row in rows if not row.seen]
    seen = len(rows) - len(unseen)
    cut_off = [sum(row.model.cut_off for row in rows), sum(row.base.cut_off for row in rows if row.base)]
    return FileScores(
        path=path,
        sha256=hashlib.sha256(path.encode()).hexdigest(),
        rows=len(rows),
        distinct_prompts=len(rows),
        metric=metric,
        verdict=scores[metric].verdict,
        summary=f"The verdict on {path} is {scores[metric].verdict}.",
        scores=scores,
        overlap=Overlap(rows=sum(row.seen == "row" for row in rows), prompts=seen),
        unseen_scores=_scores(unseen) if seen and unseen else {},
        cut_off=CutOff(model=cut_off[0], base=cut_off[1] if rows[0].base else None),
        warnings=[f"{path} has {seen} rows that were in the training data."] * bool(seen),
    )


def write_evaluation(root, files, run=None, step=None, *, metric="exact_match", model=None, **fields):
    """`files` has each file's rows, by its path. Without `run`, it is of the folder `model`."""
    number = len([*root.glob("*/evaluations/2*"), *root.glob("evaluations/2*")])
    folder = EvaluationFolder((run.path if run else root) / "evaluations" / f"260102-0000-{number:06x}")
    folder.path.mkdir(parents=True)
    scored = [_file(path, rows, metric) for path, rows in files.items()]
    for index, rows in enumerate(files.values()):
        folder.rows_file(index).write_text("".join(row.model_dump_json() + "\n" for row in rows), encoding="utf-8")
    if run:
        name, place = f"{run.spec().name}, step {step}", str(run.checkpoint(step) / "model")
        evaluated = Candidate(name=name, folder=place, run_id=run.id, step=step)
    else:
        evaluated = Candidate(name=str(model), folder=str(model))
    has_base = next(iter(files.values()))[0].base is not None
    values = {
        "id": folder.id,
        "created_at": time.time(),
        "task": "sft",
        "model": evaluated,
        "base": Candidate(name="owner/model", folder="/home/someone/models/base", is_base=True) if has_base else None,
        "files": scored,
        "device": "cpu",
        "precision": "fp32",
        "max_new_tokens": 16,
        "seconds": 12,
        "asked": {"data": list(files)},
    }
    first = scored[0].model_dump(include={"metric", "verdict", "scores", "summary"})
    write_record(folder.report_file, EvaluationReport(**values | first | fields), durable=False)
    return folder
