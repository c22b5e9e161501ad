"""Token ids back to text, in a few megabytes.

A large tokenizer takes hundreds of them, and decoding needs only each token's spelling. So a short process loads it,
and hands those over.
"""

from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from tokenizers import Tokenizer, decoders, models

from trainwright.backend import workers


class _Spellings(BaseModel):
    joined: str
    bounds: list[int]
    decoder: str
    """A tokenizer that has the decoder and no vocabulary."""
    size: int
    mask_id: int | None


@dataclass(frozen=True)
class Spelling:
    joined: str
    bounds: NDArray[np.int32]
    decoder: decoders.Decoder | None
    size: int
    mask_id: int | None

    @classmethod
    def of(cls, tokenizer_file: Path, mask_token: str = "") -> Self:
        """Raises `WorkerError`."""
        found = workers.ask("spelling", _Spellings, tokenizer_file, mask_token)
        decoder = Tokenizer.from_str(found.decoder).decoder
        return cls(found.joined, np.array(found.bounds, np.int32), decoder, found.size, found.mask_id)

    def decode(self, ids: NDArray[np.int32]) -> str:
        """As the tokenizer does, with its special tokens. An id that it lacks gives no text."""
        ids = ids[(ids >= 0) & (ids < len(self.bounds) - 1)]
        spans = zip(self.bounds[ids].tolist(), self.bounds[ids + 1].tolist(), strict=True)
        tokens = [self.joined[start:end] for start, end in spans if end > start]
        return str(self.decoder.decode(tokens)) if self.decoder else " ".join(tokens)


def main(tokenizer_file: str, mask_token: str) -> None:
    tokenizer, bare = Tokenizer.from_file(tokenizer_file), Tokenizer(models.WordLevel())
    if tokenizer.decoder:
        bare.decoder = tokenizer.decoder
    tokens = [tokenizer.id_to_token(number) or "" for number in range(max(tokenizer.get_vocab().values()) + 1)]
    workers.send(
        _Spellings(
            joined="".join(tokens),
            bounds=[0, *accumulate(map(len, tokens))],
            decoder=bare.to_str(),
            size=tokenizer.get_vocab_size(),
            mask_id=tokenizer.token_to_id(mask_token),
        )
    )
