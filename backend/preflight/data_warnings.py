"""What is doubtful about data that could be read."""

import re
from collections.abc import Iterator

import numpy as np

from trainwright.backend.config.schema import RunConfig
from trainwright.backend.config.tasks import is_text_score
from trainwright.backend.data.omissions import LeftOut
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.ingestion import FEWER_IMAGE_TOKENS
from trainwright.backend.data.tokenize.tokens import TokenRows, spread
from trainwright.backend.errors import Problem
from trainwright.backend.preflight.data import PreparedData
from trainwright.backend.preflight.labels import label_warnings
from trainwright.backend.scoring.reasoning import after_reasoning, is_marker
from trainwright.backend.scoring.text import suited_metrics
from trainwright.backend.units import counted

_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval)(?![a-z])", re.IGNORECASE)
_NOTES_SHOWN = 8
_ROWS_COMPARED = 2000
_SUITS = {"final_number": "do not end in a number", "valid_json": "are not JSON"}
_FEW_WORDS = 40
_PAIRED = {"chosen", "rejected"}


def data_warnings(config: RunConfig, data: PreparedData, max_length: int) -> list[Problem]:
    return [
        *_of_reading(config, data),
        *_of_rows(data, max_length, config.data.max_length == "auto"),
        *label_warnings(config, data),
        *_of_the_split(config, data),
    ]


def metric_warnings(config: RunConfig, data: PreparedData, encoder: Encoder) -> Iterator[Problem]:
    """Of a text metric that would say little about these validation rows."""
    name, limit = config.eval.metric, config.eval.max_new_tokens
    if not any(map(is_text_score, (name, *config.task_spec.score_names))):
        return
    if (rows := data.held_out) is None:
        if is_text_score(name) and not data.partial:
            yield Problem("eval.metric", "has no validation rows to score. Set data.eval, or raise data.eval_fraction.")
        return
    has_target = config.task_spec.rows == "source and target"
    numbers = spread(len(rows), min(config.eval.max_generated_rows, _ROWS_COMPARED))
    chosen = [rows[row].sequences()[has_target] for row in numbers]
    replies = [each.ids[slice(*each.replies()[-1])] for each in chosen]
    if limit != "auto" and (long := sum(len(ids) > limit for ids in replies)):
        message = (
            f"{long:,} of {counted(len(replies), 'validation reply', 'validation replies')} would not fit in "
            f"{counted(limit, 'token')}, so a right answer would be cut off. Use at least {max(map(len, replies)):,}."
        )
        yield Problem("eval.max_new_tokens", message, ("eval.max_new_tokens=auto",))
    tokens = encoder.vocabulary
    hidden = [each for each in tokens.special if not is_marker(tokens.decode(np.array([each], np.int32)))]
    references = [tokens.decode(ids[~np.isin(ids, [*hidden, encoder.stop_token_id or -1])]) for ids in replies]
    if name in _SUITS and name not in suited_metrics(references):
        message = f"most validation replies {_SUITS[name]}, so {name} will say little. Use another, such as chrf."
        yield Problem("eval.metric", message, ("eval.metric=chrf",))
    elif name == "exact_match" and np.median([len(after_reasoning(each).split()) for each in references]) > _FEW_WORDS:
        message = (
            f"most validation replies have over {_FEW_WORDS} words, so exact_match may stay at 0 while the model "
            "improves. chrf gives credit for a partly right answer."
        )
        yield Problem("eval.metric", message, ("eval.metric=chrf",))


def _of_reading(config: RunConfig, data: PreparedData) -> Iterator[Problem]:
    for split, rows in data.read.items():
        key, summary = f"data.{split}", rows.summary
        yield from (Problem(key, note) for note in summary.notes[:_NOTES_SHOWN])
        if (more := len(summary.notes) - _NOTES_SHOWN) > 0:
            yield Problem(key, f"{counted(more, 'more note')} on the files. Preview a file alone to see its own.")
        yield from omission_warnings(key, summary.left_out)
        if summary.rows_skipped:
            yield Problem(key, f"{counted(summary.rows_skipped, 'bad row')} skipped. The first is {summary.skipped[0]}")
        if summary.special_tokens:
            found = ", ".join(f"{token} {counted(count, 'time')}" for token, count in summary.special_tokens.items())
            yield Problem(key, f"the text spells out {found}, which is read as the special token and not as letters.")
    paired = {"text_pair" in source.columns: source.path for source in data.summary.sources}
    if len(paired) > 1:
        message = f"{paired[True]} has pairs of texts, but {paired[False]} single ones. The model will expect pairs."
        yield Problem("data.train", message)
    summary = data.train.summary
    if _PAIRED.issubset(summary.unused_fields) and not config.sampling:
        yield Problem(
            "task", f'{config.task} leaves "chosen" and "rejected" unused. dpo learns from them.', ("task=dpo",)
        )
    if held := [name for name in summary.files if _HELD_OUT_NAME.search(name)]:
        message = f"{held[0]} is named like validation data. If you will evaluate on it, keep it out of training."
        yield Problem("data.train", message)


def omission_warnings(split_key: str, found: list[LeftOut]) -> Iterator[Problem]:
    """One warning for each, however many files have it."""
    alike: dict[str, list[LeftOut]] = {}
    for each in found:
        alike.setdefault(each.message, []).append(each)
    for message, (first, *others) in alike.items():
        rows = first.rows + sum(each.rows for each in others)
        where = first.first if rows == 1 else f"{counted(rows, 'row')}, from {first.first}"
        yield Problem(first.key or split_key, f"{where}: {message}", first.fix)


def _of_rows(data: PreparedData, max_length: int, is_auto: bool) -> Iterator[Problem]:
    summary = data.summary
    read = [rows.summary for rows in data.read.values()]
    if with_images := sum(each.rows_with_cut_images for each in read):
        longest = max(each.longest_with_cut_image for each in read)
        message = (
            f"{counted(with_images, 'row')} left out, since an image is never cut. The longest has {longest:,} tokens. "
            f"{FEWER_IMAGE_TOKENS}."
        )
        fits = longest <= (data.positions or longest)
        yield Problem("data.max_length", message, (f"data.max_length={longest}",) * fits)
    if summary.samples_per_row:
        if summary.rows_cut:
            message = (
                f"{counted(summary.rows_cut, 'prompt')} of over {max_length:,} tokens left out, since none is cut."
            )
            yield Problem("data.max_length", f"{message} Raise it to keep them.")
        return
    if cut := summary.rows_cut - with_images:
        beside = " With auto, the tokens of images come on top." * (is_auto and bool(summary.most_images))
        message = f"{counted(cut, 'row')} cut at {max_length:,} tokens. Raise it to keep their ends."
        yield Problem("data.max_length", message + beside)
    if dropped := summary.rows_dropped - with_images:
        same = ", or the same on both sides" if "chosen" in summary.columns else ""
        message = f"{counted(dropped, 'row')} left out with nothing to learn: empty, or cut too soon{same}."
        yield Problem("data.train", message)


def _of_the_split(config: RunConfig, data: PreparedData) -> Iterator[Problem]:
    if data.held_out is None:
        if config.data.eval_fraction != 0 and not data.partial:
            message = (
                "too few distinct rows to hold any out, so there will be no evaluation. Add rows, or set data.eval."
            )
            yield Problem("data.eval_fraction", message)
        return
    copies, alike = (data.held_out.count_also_in(data.train, by) for by in ("digest", "prompt_digest"))
    found = [f"{counted(copies, 'row')} also in the training data"] * bool(copies)
    found += [f"{counted(alike - copies, 'other row' if copies else 'row')} with a training row's prompt"] * (
        alike > copies
    )
    if found:
        yield Problem("data.eval", f"{', and '.join(found)}, which inflates the validation score. Remove them.")
    elif config.task_spec.rows == "chat":
        trained, held = set(_replies(data.train)), list(_replies(data.held_out))
        if (known := sum(reply in trained for reply in held)) > max(10, 0.9 * len(held)):
            message = (
                f"{known:,} of {len(held):,} validation replies are word for word in the training data, so a low "
                "validation loss will say little. Judge the model on other replies."
            )
            yield Problem("data.eval", message)


def _replies(rows: TokenRows) -> Iterator[bytes]:
    """Those of rows from throughout the data."""
    for index in range(0, len(rows), 1 + len(rows) // _ROWS_COMPARED):
        row = rows[index]
        yield from (row.ids[start:end].tobytes() for start, end in row.replies())
