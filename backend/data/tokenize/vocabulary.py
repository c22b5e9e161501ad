"""Text as ids: a model's tokens or, where no model has been named, characters."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from trainwright.backend.data.tokenize.chat import Span
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, ModelDescription

Ids = NDArray[np.int32]
Flags = NDArray[np.bool_]
Marked = tuple[str, Sequence[Span] | None]
"""A text, and the characters of it that are learned; None for all of them."""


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

    def encode(self, texts: Sequence[Marked]) -> list[tuple[Ids, Flags]]:
        encoded = []
        for text, spans in texts:
            learned = np.full(len(text), spans is None)
            for start, end in spans or ():
                learned[start:end] = True
            encoded.append((np.frombuffer(text.encode("utf-32-le"), dtype=np.int32), learned))
        return encoded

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
        self.fingerprint = hashlib.sha256((source + json.dumps([model.special_tokens, self.size])).encode()).hexdigest()
        framed = tokenizer.encode("a")
        content = [at for at, special in enumerate(framed.special_tokens_mask) if not special]
        self.opening, self.closing = framed.ids[: content[0]], framed.ids[content[-1] + 1 :]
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

    def decode(self, ids: Ids) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=False))

    def special_in(self, text: str) -> list[str]:
        return self._special.findall(text)


def _within(offsets: Sequence[Span], spans: Sequence[Span]) -> Flags:
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    learned = np.zeros(len(offsets), dtype=np.bool_)
    for start, end in spans:
        learned |= (ends > start) & (starts < end)
    return learned
