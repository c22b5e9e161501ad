"""From examples to token ids, with a flag on each token that is to be learned."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from trainwright.backend.config.tasks import TASKS, TaskName
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.schemas.chats import Chat, Pair
from trainwright.backend.data.schemas.examples import Example
from trainwright.backend.data.schemas.labelled import Labelled
from trainwright.backend.data.tokenize.chat import ChatFormat, without_template
from trainwright.backend.data.tokenize.vocabulary import Characters, Flags, Ids, Marked

WANTED, UNWANTED = "wanted", "unwanted"

_CANONICAL = json.JSONEncoder(default=str, check_circular=False)


@dataclass(frozen=True)
class EncodedRow:
    ids: Ids
    learned: Flags
    """Whether each token is a target or, for `mlm`, may be masked to become one."""
    line: int = 0
    cut: bool = False
    label: str | None = None
    split: int = 0
    """Where a row's second sequence begins: the rejected chat of a pair, or the target of `seq2seq`."""
    uncut_length: int = 0
    digest: int = 0
    prompt_digest: int = 0

    @property
    def targets(self) -> int:
        return int(np.count_nonzero(self.learned)) or int(self.label is not None)

    def sequences(self) -> list[Self]:
        parts = [slice(self.split), slice(self.split, None)] if self.split else [slice(None)]
        return [replace(self, ids=self.ids[part], learned=self.learned[part], split=0) for part in parts]


@dataclass(frozen=True)
class Rendered:
    """An example that is ready for the tokenizer."""

    example: Example
    texts: list[Marked]


def _digest(content: object) -> int:
    data = content.tobytes() if isinstance(content, np.ndarray) else _CANONICAL.encode(content).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


class Encoder:
    def __init__(self, vocabulary: Characters, task: TaskName, max_length: int, chat: ChatFormat | None = None) -> None:
        self.vocabulary, self.max_length, self.chat = vocabulary, max_length, chat
        self.task: TaskName = task
        self.special_met: Counter[str] = Counter()
        """Special tokens that the data itself spells out."""
        self._framed_task = TASKS[task].adds_special_tokens
        self._has_target = TASKS[task].rows == "source and target"
        frame = len(vocabulary.opening) + len(vocabulary.closing) if self._framed_task else 0
        if max_length <= frame:
            raise DataError(f"the tokenizer adds {frame} tokens of its own to each row. Use at least {frame + 1}.")
        self._room = max_length - frame
        self._carried: tuple[int, Ids] | None = None

    @property
    def fingerprint(self) -> list[object]:
        """All that decides the tokens and targets of a given example."""
        return [self.vocabulary.fingerprint, self.task, self.max_length, self.chat and self.chat.fingerprint]

    @property
    def stop_token_id(self) -> int | None:
        return int(self.vocabulary.encode([(self.chat.stop_token, None)])[0][0][-1]) if self.chat else None

    def render(self, example: Example) -> Rendered:
        texts = self._texts(example)
        try:
            "".join(text for text, _ in texts).encode()
        except UnicodeEncodeError:
            raise DataError("it holds half of a Unicode character. Mend or remove the row.") from None
        if isinstance(example, list) and example and max(example) >= self.vocabulary.size:
            raise DataError(
                f"token id {max(example)} is past the model's {self.vocabulary.size:,} embeddings. Use the model that "
                "this data and tokenizer were made for."
            )
        return Rendered(example, texts)

    def _texts(self, example: Example) -> list[Marked]:
        if isinstance(example, list):
            return []
        if isinstance(example, Pair):
            return self._texts(example.chosen) + self._texts(example.rejected)
        if not isinstance(example, Chat):
            text = example if isinstance(example, str) else example.text
            self.special_met.update(self.vocabulary.special_in(text))
            return [(text, None)]
        for message in example.messages:
            self.special_met.update(self.vocabulary.special_in(message["content"]))
        if not self._has_target:
            return [self.chat.render(example) if self.chat else without_template(example)]
        *source, target = (message["content"] for message in example.messages)
        return [("\n\n".join(source), None), (target, None)]

    def encode(self, batch: Sequence[tuple[Row, Rendered]]) -> Iterator[EncodedRow]:
        """The last row of a text waits for the next batch, or for `finish`, since the text may go on."""
        encoded = iter(self.vocabulary.encode([text for _, item in batch for text in item.texts]))
        for row, item in batch:
            example, parts = item.example, [next(encoded) for _ in item.texts]
            if isinstance(example, str):
                yield from self._text_rows(row, parts[0][0])
            elif isinstance(example, list):
                yield self._run_of_tokens(row.line, np.array(example, dtype=np.int32))
            elif isinstance(example, Labelled):
                yield self._labelled(row.line, example, parts[0][0])
            else:
                yield self._chats(row.line, example, parts)

    def finish(self) -> Iterator[EncodedRow]:
        """The last row of a text, closed with EOS if there is room and it is not empty."""
        if self._carried:
            (line, piece), self._carried = self._carried, None
            ends: tuple[list[int], ...] = ([], self.vocabulary.bos, self.vocabulary.eos)
            closed = self._framed_task or piece[-1:].tolist() in ends or len(piece) == self._room
            closing = np.array([] if closed else self.vocabulary.eos, dtype=np.int32)
            yield self._run_of_tokens(line, self._framed(np.append(piece, closing)))

    def _text_rows(self, row: Row, ids: Ids) -> Iterator[EncodedRow]:
        """Two texts never share a row, so neither can attend to the other."""
        if row.continues and self._carried:
            before = self._carried[1]
        else:
            yield from self.finish()
            bos = [] if self._framed_task or ids[:1].tolist() == self.vocabulary.bos else self.vocabulary.bos
            before = np.array(bos, dtype=np.int32)
        ids = np.concatenate([before, ids])
        *whole, rest = np.split(ids, range(self._room, len(ids), self._room))
        yield from (self._run_of_tokens(row.line, self._framed(piece)) for piece in whole)
        self._carried = row.line, rest

    def _run_of_tokens(self, line: int, ids: Ids) -> EncodedRow:
        kept, digest = ids[: self.max_length], _digest(ids)
        # In next-token prediction, nothing comes before the first token to predict it from.
        learned = ~np.isin(kept, [*self.vocabulary.special]) if self._framed_task else np.arange(len(kept)) > 0
        return EncodedRow(kept, learned, line, len(ids) > len(kept), None, 0, len(ids), digest, digest)

    def _framed(self, ids: Ids) -> Ids:
        if self._room == self.max_length:
            return ids[: self._room]
        return np.array([*self.vocabulary.opening, *ids[: self._room].tolist(), *self.vocabulary.closing], np.int32)

    def _labelled(self, line: int, example: Labelled, ids: Ids) -> EncodedRow:
        framed = self._framed(ids)
        return EncodedRow(
            framed,
            np.zeros(len(framed), dtype=np.bool_),
            line,
            cut=len(ids) > self._room,
            label=example.label if example.text.strip() and len(ids) else None,
            uncut_length=len(ids) + self.max_length - self._room,
            digest=_digest([example.text, example.label]),
            prompt_digest=_digest(example.text.casefold().split()),
        )

    def _chats(self, line: int, example: Chat | Pair, parts: list[tuple[Ids, Flags]]) -> EncodedRow:
        chats = [example] if isinstance(example, Chat) else [example.chosen, example.rejected]
        longest = max(len(ids) for ids, _ in parts)
        if self._has_target:
            usable = all(len(ids) for ids, _ in parts)
            sequences = [self._framed(ids) for ids, _ in parts]
            flags = [np.full(len(ids), usable and number == 1) for number, ids in enumerate(sequences)]
        else:
            sequences = [ids[: self.max_length] for ids, _ in parts]
            flags = [(learned & (np.arange(len(learned)) > 0))[: self.max_length] for _, learned in parts]
            # A pair teaches nothing unless both replies are there, and differ.
            usable = all(each.any() for each in flags) and not (
                len(parts) == 2 and np.array_equal(sequences[0], sequences[1])
            )
        wanted = chats[0].wanted
        return EncodedRow(
            np.concatenate(sequences),
            np.concatenate(flags) & usable,
            line,
            cut=longest > self._room,
            label=None if wanted is None or not usable else WANTED if wanted else UNWANTED,
            split=len(sequences[0]) if len(parts) == 2 else 0,
            uncut_length=longest + self.max_length - self._room,
            digest=_digest([(chat.messages, chat.tools, chat.wanted) for chat in chats]),
            prompt_digest=_digest([message["content"] for message in chats[0].prompt]),
        )

    def pieces(self, row: EncodedRow) -> list[tuple[str, bool]]:
        """One sequence as text, in runs that are learned or not."""
        ends = [*(np.flatnonzero(np.diff(row.learned)) + 1).tolist(), len(row.ids)]
        pieces, shown = [], 0
        for end in ends:
            # Decoding from the start keeps the spaces and characters that span a boundary.
            text = self.vocabulary.decode(row.ids[:end])
            text = text if end == len(row.ids) else text.rstrip("\ufffd")
            pieces.append((text[shown:], bool(row.learned[end - 1 : end].any())))
            shown = len(text)
        return pieces
