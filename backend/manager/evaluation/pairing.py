"""One file for both models: the rows that each can read, and the metrics that can be asked of them."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trainwright.backend.config.tasks import LOSS, PERPLEXITY, MetricSpec, is_custom_metric, reward_metric, reward_name
from trainwright.backend.data.tokenize.tokens import TokenRows, spread
from trainwright.backend.errors import refusal
from trainwright.backend.manager.evaluation.reading import Reader, Tokenized, same_vocabulary
from trainwright.backend.preflight.data_warnings import omission_warnings
from trainwright.backend.scoring.intervals import FEWEST_GROUPS
from trainwright.backend.scoring.text import is_text_metric
from trainwright.backend.units import counted, listed

VALIDATION_ROWS = "the run's validation rows"


@dataclass
class Paired:
    own: Tokenized
    other: Tokenized | None
    """The same rows, in the same order."""
    warnings: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return Path(self.own.file.path).name or VALIDATION_ROWS

    @cached_property
    def shares_tokens(self) -> bool:
        """If not, a loss for each token says nothing of which model is better."""
        return not self.other or same_vocabulary(self.own.encoder, self.other.encoder)

    def compares(self, metric: str) -> bool:
        is_per_token = not self.own.task.has_new_head and metric in (LOSS.name, PERPLEXITY.name)
        return self.shares_tokens or not is_per_token

    def gives(self, metric: str) -> bool:
        is_own = metric in {each.name for each in self.own_metrics}
        return is_own or (is_text_metric(metric) and self.own.task.takes_text_metrics)

    @property
    def own_metrics(self) -> list[MetricSpec]:
        """All but the text metrics."""
        task = self.own.task
        has_perplexity = not task.has_new_head and task.rows not in ("rated chat", "prompt")
        return [
            *[LOSS] * task.has_validation_loss,
            *[PERPLEXITY] * has_perplexity,
            *(each for each in task.metrics if not is_text_metric(each.name)),
            *(reward_metric(reward_name(each)) for each in self.own.config.grpo.rewards),
        ]


def pair(own: Tokenized, other: Reader | None, has_base: bool, max_rows: int | None) -> Paired:
    """Without an `other` reader, a base gets the very same tokens, so that only the weights differ."""
    paired = Paired(own, other.read_as(own) if other else own if has_base else None, list(_reading_warnings(own)))
    if other and paired.other and paired.other.rows is not own.rows:
        _keep_common_rows(paired, paired.other, other.subject.candidate.name)
    if max_rows and max_rows < (count := len(paired.own.rows)):
        chosen = spread(count, max_rows)
        paired.own, paired.other = paired.own.select(chosen), paired.other and paired.other.select(chosen)
        paired.warnings.append(f"{len(chosen):,} of its {count:,} rows were scored, evenly spaced.")
    if cut := int(np.count_nonzero(paired.own.rows.table["cut"])):
        advice = "Raise" if own.source else "Give their file as data, and raise"
        paired.warnings.append(
            f"{counted(cut, 'row was', 'rows were')} truncated to {own.encoder.max_length:,} tokens, and scored as "
            f"far as that. {advice} data.max_length to score all of each."
        )
    return paired


def _reading_warnings(own: Tokenized) -> list[str]:
    if own.source is None:
        return []
    summary, found = own.rows.summary, []
    if own.config.task != own.reader.task:
        found.append(f"Its rows are not for {own.reader.task}, so they were scored as for {own.config.task}.")
    if summary.rows_skipped:
        found.append(f"{counted(summary.rows_skipped, 'bad row was', 'bad rows were')} skipped: {summary.skipped[0]}")
    if summary.rows_dropped and own.task.samples:
        found.append(
            f"{counted(summary.rows_dropped, 'prompt was', 'prompts were')} left out, with over "
            f"{own.encoder.max_length:,} tokens. Raise data.max_length to score them."
        )
    elif summary.rows_dropped:
        found.append(
            f"{counted(summary.rows_dropped, 'row was', 'rows were')} left out, with nothing to score within "
            f"{own.encoder.max_length:,} tokens. Check for empty rows, or raise data.max_length."
        )
    if summary.long_text and len(own.rows) < FEWEST_GROUPS:
        found.append(
            f"Its text makes only {counted(len(own.rows), 'row')} of up to {own.encoder.max_length:,} tokens. For a "
            "verdict, give a longer text or lower data.max_length."
        )
    found += [note[0].upper() + note[1:] for note in (*own.passed_over, *summary.notes)]
    return found + [each.message for each in omission_warnings("data", summary.left_out)]


def _keep_common_rows(paired: Paired, other: Tokenized, name: str) -> None:
    own = paired.own
    if own.task.has_reference and paired.shares_tokens:
        paired.other = replace(own, reader=other.reader, config=other.config)
        paired.warnings.append(f"{name} got this model's chat template, since both are scored against one reference.")
        return
    if not paired.shares_tokens and (own.task.has_reference or own.task.rows == "text"):
        message = f"{name} has another tokenizer, so no score of {paired.name} can be compared."
        advice = "Set task to sft to compare generated answers" if own.task.has_reference else "Choose another model"
        raise refusal("against", f"{message} {advice}.")
    theirs, ours = _identities(other.rows), _identities(own.rows)
    if not (common := [key for key in ours if key in theirs]):
        raise refusal("against", f"{name} reads none of the rows of {paired.name} as this model does. Choose another.")
    kept = [(ours[key], theirs[key]) for key in common if _are_cut_alike(own, ours[key], other.rows, theirs[key])]
    if not kept:
        message = f"would truncate each row of {paired.name} at another place for {name} than for this model."
        raise refusal("data.max_length", f"{message} Raise it.")
    paired.own, paired.other = own.select([at for at, _ in kept]), other.select([at for _, at in kept])
    if apart := len(common) - len(kept):
        paired.warnings.append(
            f"{counted(apart, 'row was', 'rows were')} left out, which the two models would truncate at different "
            "places. Raise data.max_length to score them."
        )
    if lost := len(ours) - len(common):
        paired.warnings.append(f"{counted(lost, 'row was', 'rows were')} left out, which {name} cannot read as well.")
    if not paired.compares(LOSS.name):
        paired.warnings.append(f"{name} has another tokenizer, so loss and perplexity are not compared.")
    elif own.encoder.chat and other.encoder.chat and own.encoder.chat.template != other.encoder.chat.template:
        paired.warnings.append("Each model was prompted with its own chat template, and the two differ.")


def _are_cut_alike(own: Tokenized, at: int, other: TokenRows, their: int) -> bool:
    """If not, the two would be scored on different parts of a reply, or even answer different turns."""
    if not own.task.chats or not (own.rows.table["cut"][at] or other.table["cut"][their]):
        return True
    return np.array_equal(own.rows[at].ids, other[their].ids)


def _identities(rows: TokenRows) -> dict[tuple[int, ...], int]:
    """Each row's place among them, by its place in the data and its content, which no tokenizer changes."""
    met, found = Counter[tuple[int, ...]](), {}
    for at, key in enumerate(rows.table[["file", "line", "digest"]].tolist()):
        met[key] += 1
        found[*key, met[key]] = at
    return found


def require_metrics(metrics: list[str], files: list[Paired]) -> None:
    """The first metric must suit the first file, whose verdict it decides, and each other one some file."""
    for at, metric in enumerate(metrics):
        if not any(each.gives(metric) for each in (files if at else files[:1])):
            task = files[0].own.task
            choices = [each.name for each in files[0].own_metrics] + ["a text metric"] * task.takes_text_metrics
            shown = Path(metric).name if is_custom_metric(metric) else metric
            raise refusal("metric", f"{shown} is no score of {task.name} on these rows. Use {listed(choices, 'or')}.")
    if metrics and not files[0].compares(metrics[0]):
        raise refusal("metric", f"{metrics[0]} cannot compare models with different tokenizers. Use a text metric.")
