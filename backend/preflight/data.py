"""Reading a run's data through to tokens."""

import time
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from trainwright.backend.config.schema import TEMPLATE_NAMES, RunConfig, SamplingSettings, Split
from trainwright.backend.config.tasks import TaskName
from trainwright.backend.data.hub import is_excerpt
from trainwright.backend.data.mixing import Indices, pack_bounds, packing_order, weighted
from trainwright.backend.data.reading import Reading
from trainwright.backend.data.rows import blamed_on
from trainwright.backend.data.schemas.mapping import ColumnMapping
from trainwright.backend.data.sources import Files, Found, files_of
from trainwright.backend.data.tokenize.cache import Tokeniser
from trainwright.backend.data.tokenize.encoding import Encoder
from trainwright.backend.data.tokenize.image_tokens import ImageTokenizer
from trainwright.backend.data.tokenize.ingestion import OnProgress
from trainwright.backend.data.tokenize.templates import chat_format
from trainwright.backend.data.tokenize.tokens import TokenRows, hold_out
from trainwright.backend.data.tokenize.vocabulary import Characters, Tokens
from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.preflight.labels import resolve_outputs
from trainwright.backend.preflight.processor import ImageTokens
from trainwright.backend.preflight.recipe import held_out_count, resolve_max_length
from trainwright.backend.preflight.sources import owners, shares
from trainwright.backend.store.model_description import ModelDescription
from trainwright.backend.store.records import DataFile, DataSummary
from trainwright.backend.text import decode

_NO_LIMIT = 1 << 30
_TEXT_CHARACTERS = 4096


@dataclass(frozen=True)
class PreparedData:
    read: dict[Split, TokenRows]
    """All rows of `data.train`, and of any `data.eval`."""
    train: TokenRows
    """The rows of an epoch, with the repeats that weights ask for."""
    held_out: TokenRows | None
    summary: DataSummary
    partial: bool
    positions: int | None = None
    """The most that the model has."""


def read_template(config: RunConfig) -> str | None:
    template = config.model.chat_template
    if template is None or "{" in template or template in TEMPLATE_NAMES:
        return template
    try:
        return decode(Path(template).read_bytes())
    except (OSError, ValueError):
        message = f"{template} is no readable file. Give {', '.join(TEMPLATE_NAMES)}, Jinja text, or a file of it."
        raise refusal("model.chat_template", message) from None


def make_encoder(config: RunConfig, folder: Path, model: ModelDescription) -> Encoder:
    tokens = Tokens(folder, model)
    with blamed_on("model.chat_template"):
        chat = chat_format(tokens, model, config, read_template(config))
    processor = ImageTokens(folder, model.images, config.model.trust_remote_code) if model.images else None
    images = ImageTokenizer(tokens, config.data.max_image_pixels, processor, model.image_support.obstacle)
    with_images = (model.max_positions or _NO_LIMIT) if config.data.max_length == "auto" else None
    with blamed_on("data.max_length"):
        return Encoder(tokens, config.variant, resolve_max_length(config, model), images, chat, with_images)


def character_encoder(config: RunConfig, is_text: bool) -> Encoder:
    """For reading rows with no model: characters stand in for tokens."""
    characters, limit = Characters(), _TEXT_CHARACTERS if is_text else _NO_LIMIT
    return Encoder(characters, config.variant, limit, ImageTokenizer(characters, config.data.max_image_pixels))


def row_problems(config: RunConfig, files: Files, cache: Path) -> list[Problem]:
    """The bad rows that a glance finds with no model."""
    encoder = character_encoder(config, config.task_spec.rows == "text")
    tokeniser = Tokeniser(encoder, config.data.skip_bad_rows, cache, None, config.data.encoding)
    problems = []
    for split, sources in files.items():
        try:
            with blamed_on(f"data.{split}"):
                tokeniser.glance(sources)
        except InputError as error:
            problems += error.problems
    return problems


def layout_of(source: Found, task: TaskName | None, config: RunConfig) -> ColumnMapping:
    """What can be said of its first file at once, with no tokenizer."""
    with source.advised(), Reading(source.files[0], config.data.encoding) as reading:
        return reading.layout(task, source.columns)


def prepare_data(
    config: RunConfig,
    files: Files,
    encoder: Encoder,
    cache: Path,
    glance: bool,
    progress: OnProgress | None = None,
    began: float | None = None,
) -> PreparedData:
    """A `glance` is kept shorter by the time that has passed since `began`, on the monotonic clock."""
    began = began or time.monotonic()
    tokeniser = Tokeniser(encoder, config.data.skip_bad_rows, cache, progress, config.data.encoding)
    read: dict[Split, TokenRows] = {}
    records: dict[Split, list[DataFile]] = {}
    problems = []
    for split, sources in files.items():
        try:
            with blamed_on(f"data.{split}"):
                if glance:
                    read[split], records[split] = tokeniser.glance(sources, time.monotonic() - began), []
                else:
                    read[split], records[split] = tokeniser.whole(sources)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    summaries = [rows.summary for rows in read.values()]
    partial = any(each.partial for each in summaries) or any(map(is_excerpt, files_of([*chain(*files.values())])))
    model = encoder.vocabulary.model
    labels, outputs = resolve_outputs(config, model, read, partial)
    train, held_out = read["train"], read.get("eval")
    if held_out is None and (count := held_out_count(config, len(train))):
        train, held_out = hold_out(train, count, config.split_seed, stratified=not (outputs and outputs.multi_label))
    # After the split, so that no repeat of a training row is held out.
    train, packs = _epoch(config, files["train"], train, encoder.max_length)
    summary = DataSummary(
        labels=labels,
        outputs=outputs,
        shape=train.summary.shape,
        columns=train.summary.columns,
        train_files=records["train"],
        eval_files=records.get("eval", []),
        rows_read=sum(each.rows_read for each in summaries),
        rows_skipped=sum(each.rows_skipped for each in summaries),
        skipped=[line for each in summaries for line in each.skipped],
        rows_cut=sum(each.rows_cut for each in summaries),
        rows_dropped=sum(each.rows_dropped for each in summaries),
        train_rows=len(train),
        eval_rows=len(held_out or ()),
        train_tokens=int(train.lengths.sum()),
        target_tokens=int(train.targets.sum()),
        longest_row=max(int(rows.lengths.max()) for rows in read.values()),
        sources=shares(files["train"], train),
        packs=len(packs) or None,
        fullest_pack=int(packs.max(initial=0)),
        rows_with_images=int(np.count_nonzero(train.image_counts)),
        most_images=max(int(rows.image_counts.max()) for rows in read.values()),
        most_image_tokens=max(int(rows.image_tokens.max()) for rows in read.values()),
    )
    summary = with_samples(summary, config.sampling) if config.sampling else summary
    return PreparedData(read, train, held_out or None, summary, partial, model.max_positions if model else None)


def with_samples(prompts: DataSummary, sampling: SamplingSettings) -> DataSummary:
    """As if every sample ran to the limit."""
    counts = {
        "samples_per_row": sampling.generations,
        "train_tokens": sampling.most_tokens(prompts.train_rows, prompts.train_tokens),
        "target_tokens": sampling.most_tokens(prompts.train_rows, 0),
        "longest_row": prompts.longest_row + sampling.max_new_tokens,
    }
    return prompts.model_copy(update=counts)


def _epoch(config: RunConfig, sources: list[Found], rows: TokenRows, max_length: int) -> tuple[TokenRows, Indices]:
    """Its rows, and with packing the tokens of each pack."""
    if any(source.item.weight != 1 for source in sources):
        with blamed_on("data.train"):
            rows = rows.select(weighted(owners(sources, rows), [each.item.weight for each in sources], config.seed))
    if not config.data.packing:
        return rows, np.zeros(0, dtype=np.int64)
    if config.data.shuffle:
        rows = rows.select(packing_order(rows.lengths, max_length, config.seed))
    return rows, np.add.reduceat(rows.lengths, pack_bounds(rows.lengths, max_length)[:-1], dtype=np.int64)
