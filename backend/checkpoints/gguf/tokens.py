"""How the trained model's text became tokens, which is what llama.cpp is held to."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from trainwright.backend.checkpoints.verify.model_files import GENERATION_FILE, Settings, read_settings
from trainwright.backend.checkpoints.verify.verdict import Findings
from trainwright.backend.checkpoints.verify.vocabulary import read_vocabulary
from trainwright.backend.data.schemas.messages import Message
from trainwright.backend.data.tokenize.dialect import REQUEST, Dialect

_SPACE = "\u2581"


@dataclass(frozen=True)
class TrainedTokens:
    tokenizer: Tokenizer
    dialect: Dialect | None
    """None for a model that was trained on plain text."""
    bos: int | None
    stop: int | None
    """The token that was trained to end a reply or a text."""
    sampling: Settings

    @classmethod
    def of(cls, model: Path, is_chat: bool, stop: int | None) -> Self:
        """Of a model folder that has passed verification."""
        vocabulary = read_vocabulary(model, Findings(1, "Files"))
        assert vocabulary
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        bos, eos = (vocabulary.ids.get(vocabulary.roles.get(role, "")) for role in ("bos_token", "eos_token"))
        dialect = Dialect(vocabulary.template, vocabulary.roles) if is_chat and vocabulary.template else None
        return cls(tokenizer, dialect, bos, eos if stop is None else stop, read_settings(model / GENERATION_FILE) or {})

    @property
    def other_stops(self) -> list[int]:
        """Those on which `generate` also stops. A config may still name a token that the tokenizer lacks."""
        stops = self.sampling.get("eos_token_id")
        named: list[Any] = stops if isinstance(stops, list) else [stops]
        return [each for each in named if each != self.stop and each in range(self.tokenizer.get_vocab_size())]

    @property
    def begins_with_bos(self) -> bool:
        if self.dialect:
            return self.encode(self.dialect.tried([REQUEST], prompt=True))[:1] == [self.bos]
        return bool(self.tokenizer.encode("a").ids[:1] == [self.bos])

    @property
    def is_sentencepiece(self) -> bool:
        return self.tokenizer.token_to_id(_SPACE) is not None

    @property
    def space_probe(self) -> str:
        """A word where a chat has them, after a special token, or at the start of a plain text."""
        return f"{self.spelt(self.stop) if self.dialect and self.stop is not None else ''}a"

    @property
    def has_space_prefix(self) -> bool:
        return any(self.spelt(each).startswith(_SPACE) for each in self.encode(self.space_probe))

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = True, /, **variables: object
    ) -> str:
        """`messages` are as an OpenAI client sends them, with a call's arguments as JSON text."""
        assert self.dialect
        return self.dialect.render([self.dialect.adapted(_parsed(each)) for each in messages], tools, variables, prompt)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def spelt(self, token: int) -> str:
        return str(self.tokenizer.id_to_token(token))


def _parsed(message: Message) -> Message:
    calls = copy.deepcopy(message.get("tool_calls", []))
    for function in (call["function"] for call in calls):
        if isinstance(function["arguments"], str):
            function["arguments"] = json.loads(function["arguments"])
    return message | {"tool_calls": calls} if calls else message
