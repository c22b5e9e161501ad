"""From examples to token ids, with a flag on each token that is to be learned."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from trainwright.backend.config.schema import TaskName
from trainwright.backend.data.chat import ChatFormat, Span, plain_template
from trainwright.backend.data.rows import DataError, Row, read_rows
from trainwright.backend.data.shapes import Chat, Example, Labelled, recognise
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, ModelDescription

_BATCH_ROWS = 256
_BATCH_CHARACTERS = 1 << 22
_FAULTS_SHOWN = 5

_Targets = list[Span] | str | None
"""The replies of a chat, or a label; None where every token is learned."""
_Prepared = tuple[Row, str | list[int], _Targets]


@dataclass(frozen=True)
class EncodedRow:
    ids: NDArray[np.int32]
    learned: NDArray[np.bool_]
    """Whether each token is a target or, for `mlm`, may be masked to become one."""
    line: int
    cut: bool = False
    label: str | None = None

    @property
    def targets(self) -> int:
        return int(self.learned.sum()) if self.label is None else 1


class Encoder:
    def __init__(
        self, model_folder: Path, model: ModelDescription, task: TaskName, max_length: int, template: str | None
    ) -> None:
        source = (model_folder / TOKENIZER_FOLDER / "tokenizer.json").read_text(encoding="utf-8")
        self.tokenizer = Tokenizer.from_str(source)
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.task: TaskName = task
        self.max_length = max_length
        self.shapes: dict[str, None] = {}
        """The shapes met so far, in order."""
        self._embedding_rows = model.embedding_rows
        self._bos, self._eos = (self._special_ids(model, role) for role in ("bos_token", "eos_token"))
        if self.tokenizer.encode("a").ids[:1] != self._bos:
            self._bos = []
        # For `mlm` and `classify` the tokenizer frames each row, as with [CLS] and [SEP].
        self._causal = task in ("sft", "pretrain")
        self._opening: list[int] = []
        self._closing: list[int] = []
        if not self._causal:
            framed = self.tokenizer.encode("a")
            content = [at for at, special in enumerate(framed.special_tokens_mask) if not special]
            self._opening, self._closing = framed.ids[: content[0]], framed.ids[content[-1] + 1 :]
            self._bos = self._eos = []
        self._room = max(1, max_length - len(self._opening) - len(self._closing))
        self._special = [number for number, token in self.tokenizer.get_added_tokens_decoder().items() if token.special]
        self.chat: ChatFormat | None = None
        if task == "sft":
            control = [token.content for token in self.tokenizer.get_added_tokens_decoder().values()]
            template = template or model.chat_template or plain_template(bool(self._bos))
            self.chat = ChatFormat(template, model.special_tokens, [token for token in control if token.strip()])
        settings = [task, max_length, template, model.special_tokens, model.embedding_rows]
        self.fingerprint = hashlib.sha256((source + json.dumps(settings)).encode()).hexdigest()
        """Covers all that decides the tokens and targets of a given file."""

    def _special_ids(self, model: ModelDescription, role: str) -> list[int]:
        token_id = self.tokenizer.token_to_id(model.special_tokens.get(role, ""))
        return [] if token_id is None else [token_id]

    def encode_file(self, file: Path, limit: int | None = None) -> Iterator[EncodedRow]:
        """Raises one `DataError` for all bad rows, after the last good one."""
        carried: tuple[int, NDArray[np.int32]] | None = None
        for batch in _batches(self._prepared(file, limit)):
            texts = [content for _, content, _ in batch if isinstance(content, str)]
            # The template writes any BOS itself; the tokenizer must not add a second.
            encodings = iter(self.tokenizer.encode_batch(texts, add_special_tokens=False))
            for row, content, targets in batch:
                encoding = next(encodings) if isinstance(content, str) else None
                ids = np.array(encoding.ids if encoding is not None else content, dtype=np.int32)
                self._check_ids(row, ids)
                if encoding is None:
                    yield self._limited(row.line, ids, np.ones(len(ids), dtype=np.bool_))
                elif isinstance(targets, str):
                    framed = self._framed(ids[: self._room]) if len(ids) else ids
                    label = targets if len(ids) else None
                    yield EncodedRow(
                        framed, np.zeros(len(framed), dtype=np.bool_), row.line, len(ids) > self._room, label
                    )
                elif targets is not None:
                    yield self._limited(row.line, ids, _within(encoding.offsets, targets))
                else:
                    if carried and not row.continues:
                        yield self._end_text(*carried)
                    *whole, rest = self._cut_text(ids, carried[1] if carried and row.continues else None)
                    yield from (self._text_row(row.line, piece) for piece in whole)
                    carried = row.line, rest
        if carried:
            yield self._end_text(*carried)

    def _prepared(self, file: Path, limit: int | None) -> Iterator[_Prepared]:
        shape = None
        faults: list[str] = []
        for row in islice(read_rows(file), limit):
            if limit and row.continues:
                break
            try:
                if row.fault:
                    raise DataError(row.fault)
                shape = shape or recognise(row.value, self.task)
                self.shapes[shape.name] = None
                yield row, *self._rendered(shape.example(row.value))
            except DataError as error:
                faults.append(f"{row.place}: {error}")
                if shape is None:
                    break
        if faults:
            more = [f"{len(faults) - _FAULTS_SHOWN:,} more rows are bad."] if len(faults) > _FAULTS_SHOWN else []
            raise DataError("\n".join(faults[:_FAULTS_SHOWN] + more))
        if shape is None:
            raise DataError(f"{file.name} holds no rows. Choose another file.")

    def _rendered(self, example: Example) -> tuple[str | list[int], _Targets]:
        if isinstance(example, Labelled):
            return example.text, example.label
        if not isinstance(example, Chat):
            return example, None
        assert self.chat is not None
        return self.chat.render(example)

    def _check_ids(self, row: Row, ids: NDArray[np.int32]) -> None:
        if len(ids) and ids.max() >= self._embedding_rows:
            raise DataError(
                f"{row.place}: token id {ids.max()} is past the model's {self._embedding_rows:,} embeddings. "
                "Use the model that this data and tokenizer were made for."
            )

    def _limited(self, line: int, ids: NDArray[np.int32], learned: NDArray[np.bool_]) -> EncodedRow:
        if self._causal:
            learned[:1] = False  # Nothing comes before it to predict it from.
        else:
            learned &= ~np.isin(ids, self._special)
        return EncodedRow(ids[: self.max_length], learned[: self.max_length], line, cut=len(ids) > self.max_length)

    def _framed(self, ids: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.array([*self._opening, *ids.tolist(), *self._closing], dtype=np.int32)

    def _cut_text(self, ids: NDArray[np.int32], carried: NDArray[np.int32] | None) -> list[NDArray[np.int32]]:
        """Two texts never share a row, so neither can attend to the other."""
        if carried is None:
            carried = np.array([] if ids[:1].tolist() == self._bos else self._bos, dtype=np.int32)
        ids = np.concatenate([carried, ids])
        return np.split(ids, range(self._room, len(ids), self._room))

    def _text_row(self, line: int, piece: NDArray[np.int32]) -> EncodedRow:
        ids = self._framed(piece)
        return self._limited(line, ids, np.ones(len(ids), dtype=np.bool_))

    def _end_text(self, line: int, piece: NDArray[np.int32]) -> EncodedRow:
        """The last row of a text, closed with EOS if there is room and it is not empty."""
        closed = piece[-1:].tolist() in ([], self._bos, self._eos) or len(piece) == self._room
        return self._text_row(line, piece if closed else np.append(piece, np.array(self._eos, dtype=np.int32)))

    def pieces(self, row: EncodedRow) -> list[tuple[str, bool]]:
        """The row as text, in runs that are learned or not."""
        ends = [*(np.flatnonzero(np.diff(row.learned)) + 1).tolist(), len(row.ids)]
        pieces, shown = [], 0
        for end in ends:
            # Decoding from the start keeps the spaces and characters that span a boundary.
            text = self.tokenizer.decode(row.ids[:end].tolist(), skip_special_tokens=False)
            text = text if end == len(row.ids) else text.rstrip("\ufffd")
            pieces.append((text[shown:], bool(row.learned[end - 1 : end].any())))
            shown = len(text)
        return pieces


def _batches(items: Iterable[_Prepared]) -> Iterator[list[_Prepared]]:
    batch: list[_Prepared] = []
    characters = 0
    for item in items:
        batch.append(item)
        characters += len(item[1])
        if len(batch) == _BATCH_ROWS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _within(offsets: Sequence[Span], spans: Sequence[Span]) -> NDArray[np.bool_]:
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    learned = np.zeros(len(offsets), dtype=np.bool_)
    for start, end in spans:
        learned |= (ends > start) & (starts < end)
    return learned
