"""Text as ids: a model's tokens or, where no model has been named, characters."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding, Tokenizer

from trainwright.backend.data.tokenize.chat import Span
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, ModelDescription

Ids = NDArray[np.int32]
Flags = NDArray[np.bool_]
Marked = tuple[str, Sequence[Span] | None]
"""A text, and the characters of it that are learned; None for all of them."""
Located = tuple[Ids, Callable[[int], int]]
"""A text's ids, and where in the text the token at a given place begins."""


@dataclass(frozen=True)
class Framed:
    """A text or a pair of texts as the tokenizer hands it to a model."""

    ids: Ids
    types: NDArray[np.uint8] | None
    """The `token_type_ids`, for a model that takes them."""
    content: Flags
    """False for the tokens of the frame."""
    starts: NDArray[np.int64]
    """Where in its text each token begins."""
    uncut_length: int


class Characters:
    unit = "character"
    fingerprint = "characters"
    model: ModelDescription | None = None
    size = 2**31
    bos: list[int] = []
    eos: list[int] = []
    opening: list[int] = []
    closing: list[int] = []
    """What the tokenizer puts around a text when it is left to itself, such as [CLS] and [SEP]."""
    special: dict[int, str] = {}
    separates_pairs = True

    def encode(self, texts: Sequence[Marked]) -> list[tuple[Ids, Flags]]:
        encoded = []
        for text, spans in texts:
            learned = np.full(len(text), spans is None)
            for start, end in spans or ():
                learned[start:end] = True
            encoded.append((np.frombuffer(text.encode("utf-32-le"), dtype=np.int32), learned))
        return encoded

    def locate(self, texts: Sequence[str]) -> list[Located]:
        return [(ids, lambda at: at) for ids, _ in self.encode([(text, None) for text in texts])]

    def offsets(self, text: str) -> NDArray[np.int64]:
        """Where each token of `encode` begins and ends."""
        return np.column_stack([np.arange(len(text)), np.arange(len(text)) + 1])

    @property
    def target_frame(self) -> tuple[list[int], list[int]]:
        return (self.model and self.model.target_frame) or (self.opening, self.closing)

    def frame(self, rows: Sequence[Sequence[str]], max_length: int) -> list[Framed]:
        """Each row is a text or a pair."""
        framed = []
        for ids, _ in self.encode([("\n".join(texts), None) for texts in rows]):
            places = np.arange(min(len(ids), max_length))
            framed.append(Framed(ids[places], None, places >= 0, places, len(ids)))
        return framed

    def decode(self, ids: Ids) -> str:
        return ids.astype("<i4").tobytes().decode("utf-32-le", errors="replace")

    def special_in(self, text: str) -> list[str]:
        return []


class Tokens(Characters):
    unit = "token"

    def __init__(self, model_folder: Path, model: ModelDescription) -> None:
        source = (model_folder / TOKENIZER_FOLDER / "tokenizer.json").read_text(encoding="utf-8")
        self.tokenizer = tokenizer = Tokenizer.from_str(source)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.model, self.size = model, model.embedding_rows
        self._has_types, self._truncates_left = model.token_types, model.truncates_left
        facts = [model.special_tokens, self.size, model.target_frame, model.token_types, model.truncates_left]
        self.fingerprint = hashlib.sha256((source + json.dumps(facts)).encode()).hexdigest()
        framed = tokenizer.encode("a")
        content = [at for at, special in enumerate(framed.special_tokens_mask) if not special]
        self.opening, self.closing = framed.ids[: content[0]], framed.ids[content[-1] + 1 :]
        pair = tokenizer.encode("a", "a")
        self.separates_pairs = model.token_types or None in pair.sequence_ids[content[0] : pair.sequence_ids.index(1)]
        bos, eos = (tokenizer.token_to_id(model.special_tokens.get(role, "")) for role in ("bos_token", "eos_token"))
        self.bos, self.eos = framed.ids[: int(framed.ids[0] == bos)], [] if eos is None else [eos]
        added = tokenizer.get_added_tokens_decoder()
        self.added: dict[int, str] = {number: token.content for number, token in added.items() if token.content.strip()}
        self.special = {number: token.content for number, token in added.items() if token.special}
        self._special = re.compile("|".join(map(re.escape, self.special.values())) or "(?!)")

    def encode(self, texts: Sequence[Marked]) -> list[tuple[Ids, Flags]]:
        # A chat template writes any BOS itself; the tokenizer must not add a second.
        encodings = self.tokenizer.encode_batch([text for text, _ in texts], add_special_tokens=False)
        return [
            (
                np.array(each.ids, dtype=np.int32),
                np.ones(len(each), np.bool_) if spans is None else _within(each.offsets, spans),
            )
            for each, (_, spans) in zip(encodings, texts, strict=True)
        ]

    def locate(self, texts: Sequence[str]) -> list[Located]:
        encodings = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return [(np.array(each.ids, dtype=np.int32), partial(_start_of, each)) for each in encodings]

    def offsets(self, text: str) -> NDArray[np.int64]:
        return np.array(self.tokenizer.encode(text, add_special_tokens=False).offsets, dtype=np.int64)

    def frame(self, rows: Sequence[Sequence[str]], max_length: int) -> list[Framed]:
        inputs = [tuple(texts) if len(texts) == 2 else texts[0] for texts in rows]
        return [self._cut(each, max_length) for each in self.tokenizer.encode_batch(inputs)]

    def _cut(self, whole: Encoding, max_length: int) -> Framed:
        # The library's own truncation also builds every pairing of the pieces that it cuts off, which for two long
        # texts takes gigabytes.
        sides = np.array([-1 if side is None else side for side in whole.sequence_ids], dtype=np.int8)
        kept = np.ones(len(sides), np.bool_)
        if (excess := len(sides) - max_length) > 0:
            first, second = np.flatnonzero(sides == 0), np.flatnonzero(sides == 1)
            room = max(0, len(first) + len(second) - excess)
            shorter, longer = sorted((first, second), key=len)
            share = min(len(shorter), room // 2)
            for places, count in ((shorter, share), (longer, room - share)):
                kept[places[: len(places) - count] if self._truncates_left else places[count:]] = False
        return Framed(
            np.array(whole.ids, np.int32)[kept],
            np.array(whole.type_ids, np.uint8)[kept] if self._has_types else None,
            sides[kept] >= 0,
            np.array([start for start, _ in whole.offsets], np.int64)[kept],
            len(sides),
        )

    def decode(self, ids: Ids) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def special_in(self, text: str) -> list[str]:
        return self._special.findall(text)


def first_tokens(word_ends: Sequence[int], starts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The words that have a token, and the first token of each. The space before a word counts as part of it."""
    words, firsts = np.unique(np.searchsorted(word_ends, starts, "right"), return_index=True)
    return words[words < len(word_ends)], firsts[words < len(word_ends)]


def _start_of(encoding: Encoding, token: int) -> int:
    return (encoding.token_to_chars(token) or (0, 0))[0]


def _within(offsets: Sequence[Span], spans: Sequence[Span]) -> Flags:
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    learned = np.zeros(len(offsets), dtype=np.bool_)
    for start, end in spans:
        learned |= (ends > start) & (starts < end)
    return learned
