"""From examples to token ids, with a flag on each token that is to be learned."""

import hashlib
import json
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainwright.backend.config.tasks import VARIANTS, TaskName
from trainwright.backend.data.image_files import ImageFiles
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.omissions import Omission
from trainwright.backend.data.rows import DataError, Row
from trainwright.backend.data.schemas.chats import Chat, Pair
from trainwright.backend.data.schemas.examples import Example
from trainwright.backend.data.schemas.image_slots import IMAGE
from trainwright.backend.data.schemas.label_forms import as_written
from trainwright.backend.data.schemas.labelled import Labelled, Tagged
from trainwright.backend.data.schemas.prompts import Prompt
from trainwright.backend.data.tokenize.chat import ChatFormat, without_template
from trainwright.backend.data.tokenize.image_tokens import Expanded, ImageTokenizer
from trainwright.backend.data.tokenize.vocabulary import Characters, Flags, Framed, Ids, Located, Marked, first_tokens

WANTED, UNWANTED = "wanted", "unwanted"

Decode = Callable[[Ids], str]

_NO_SEPARATOR = Omission(
    "its tokenizer puts nothing between the two texts of a pair, so the model is not told where the first ends. "
    "End each first text with a mark, or choose an encoder such as BERT.",
    "model.name",
)
_CONTEXT_TOKENS = 16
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
    types: NDArray[np.uint8] | None = None
    """The `token_type_ids`."""
    score: float | None = None
    tags: Sequence[str] = ()
    """One for each learned token, which is the first of its word."""
    words_lost: int = 0
    """Those with a tag but no token: past `max_length`, or made of characters that the tokenizer drops."""
    images: Sequence[RowImage] = ()
    """In the order in which they appear."""
    cuts_image: bool = False
    """Whether an image lies past the cut, wholly or in part. Nothing is learned from such a row."""
    prompt: bytes = b""
    """For a row that is a prompt, its `PromptRow` as JSON."""

    @property
    def targets(self) -> int:
        is_one = self.label is not None or self.score is not None or bool(self.prompt)
        return int(np.count_nonzero(self.learned)) or int(is_one)

    def replies(self) -> NDArray[np.int64]:
        """Where each run of learned tokens starts and ends."""
        return np.flatnonzero(np.diff(self.learned, prepend=False, append=False)).reshape(-1, 2)

    def run_ends(self) -> list[int]:
        """Of the runs of tokens that are learned or not. An image is a run of its own, as is a token with a tag."""
        edges = self.learned[1:] | self.learned[:-1] if self.tags else np.diff(self.learned)
        of_images = {at for image in self.images for at in (image.start, image.end) if at}
        return sorted({*(np.flatnonzero(edges) + 1).tolist(), *of_images, len(self.ids)})

    def pieces(self, decode: Decode) -> list[tuple[str, bool]]:
        """One sequence as text, in the runs of `run_ends`, each with whether it is learned."""
        pieces, bounds = [], [0, *self.run_ends()]
        for start, end in pairwise(bounds):
            # Decoding from an earlier run keeps the spaces and characters that span a boundary.
            first = bounds[bisect_right(bounds, max(0, start - _CONTEXT_TOKENS)) - 1]
            before, text = decode(self.ids[first:start]).rstrip("\ufffd"), decode(self.ids[first:end])
            text = text if end == len(self.ids) else text.rstrip("\ufffd")
            pieces.append((text[len(before) :], bool(self.learned[end - 1 : end].any())))
        return pieces

    def sequences(self) -> list[Self]:
        bounds = [(0, self.split), (self.split, len(self.ids))] if self.split else [(0, len(self.ids))]
        return [
            replace(
                self,
                ids=self.ids[start:end],
                learned=self.learned[start:end],
                split=0,
                images=tuple(image.moved(-start) for image in self.images if start <= image.start < end),
            )
            for start, end in bounds
        ]


@dataclass(frozen=True)
class Rendered:
    """An example that is ready for the tokenizer."""

    example: Example
    texts: list[Marked]
    omissions: Sequence[Omission] = ()
    expanded: Sequence[Expanded] = ()
    """One for each text, if the example has images."""


def _digest(content: object) -> int:
    data = content.tobytes() if isinstance(content, np.ndarray) else _CANONICAL.encode(content).encode()
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def _hashes(images: Sequence[RowImage]) -> list[str]:
    return [hashlib.sha256(image.data).hexdigest() for image in images]


def _chats_of(example: Example) -> list[Chat]:
    if isinstance(example, Pair):
        return [example.chosen, example.rejected]
    return [example] if isinstance(example, Chat) else []


def _labelled(line: int, example: Labelled | Tagged, framed: Framed) -> EncodedRow:
    texts = [example.text, example.pair] if isinstance(example, Labelled) and example.pair else [example.text]
    answer = example.label if isinstance(example, Labelled) else example.tags
    row = EncodedRow(
        framed.ids,
        np.zeros(len(framed.ids), dtype=np.bool_),
        line,
        cut=framed.uncut_length > len(framed.ids),
        uncut_length=framed.uncut_length,
        digest=_digest([*texts, answer]),
        prompt_digest=_digest(" \0 ".join(texts).casefold().split()),
        types=framed.types,
    )
    if isinstance(example, Tagged):
        return _with_tags(row, example, framed)
    if not (framed.content.any() and "".join(texts).strip()):
        return row
    return replace(row, score=answer) if isinstance(answer, float) else replace(row, label=as_written(answer))


def _with_tags(row: EncodedRow, example: Tagged, framed: Framed) -> EncodedRow:
    ends = np.cumsum([len(word) + 1 for word in example.words]) - 1
    places = np.flatnonzero(framed.content)
    words, firsts = first_tokens(ends.tolist(), framed.starts[places])
    row.learned[places[firsts]] = True
    return replace(row, tags=[example.tags[word] for word in words], words_lost=len(ends) - len(words))


class Encoder:
    def __init__(
        self,
        vocabulary: Characters,
        task: TaskName,
        max_length: int,
        images: ImageTokenizer,
        chat: ChatFormat | None = None,
        max_with_images: int | None = None,
    ) -> None:
        """With `max_with_images`, a row's image tokens come on top of `max_length`, up to that length."""
        self.vocabulary, self.max_length, self.chat = vocabulary, max_length, chat
        self.images, self._max_with_images = images, max_with_images or max_length
        self.task: TaskName = task
        self.special_met: Counter[str] = Counter()
        """Special tokens that the data itself spells out."""
        self._framed_task = VARIANTS[task].adds_special_tokens
        self._has_target = VARIANTS[task].rows == "source and target"
        self._frame = (vocabulary.opening, vocabulary.closing) if self._framed_task else ([], [])
        self._target_frame = vocabulary.target_frame if self._has_target else self._frame
        if max_length <= (added := max(sum(map(len, frame)) for frame in (self._frame, self._target_frame))):
            raise DataError(f"the tokenizer adds {added} tokens of its own to each row. Use at least {added + 1}.")
        self._room = max_length - sum(map(len, self._frame))
        self._carried: tuple[int, Ids] | None = None

    @property
    def fingerprint(self) -> list[object]:
        """All that decides the tokens and targets of a given example."""
        lengths, template = (self.max_length, self._max_with_images), self.chat and self.chat.template
        return [self.vocabulary.fingerprint, self.task, lengths, template, self.images.fingerprint]

    def limit(self, image_tokens: int) -> int:
        """Where a sequence with so many is cut."""
        return min(self.max_length + image_tokens, self._max_with_images)

    @property
    def stop_token_id(self) -> int | None:
        return int(self.vocabulary.encode([(self.chat.stop_token, None)])[0][0][-1]) if self.chat else None

    def render(self, example: Example, files: ImageFiles | None = None) -> Rendered:
        """Without `files`, the paths of images are relative to the working folder."""
        omissions: list[Omission] = []
        images = [self.images.load(chat, self.task, files or ImageFiles(Path())) for chat in _chats_of(example)]
        texts = self._texts(example, omissions)
        try:
            "".join(text for text, _ in texts).encode()
        except UnicodeEncodeError:
            raise DataError("it holds half of a Unicode character. Mend or remove the row.") from None
        if isinstance(example, list) and example and max(example) >= self.vocabulary.size:
            raise DataError(
                f"token id {max(example)} is past the model's {self.vocabulary.size:,} embeddings. Use the model that "
                "this data and tokenizer were made for."
            )
        if not any(images):
            return Rendered(example, texts, omissions)
        expanded = [
            self.images.expand(text, spans or (), own) for (text, spans), own in zip(texts, images, strict=True)
        ]
        return Rendered(example, [(each.text, each.replies) for each in expanded], omissions, expanded)

    def _texts(self, example: Example, omissions: list[Omission]) -> list[Marked]:
        if isinstance(example, list):
            return []
        if isinstance(example, Pair):
            return self._texts(example.chosen, omissions) + self._texts(example.rejected, omissions)
        if not isinstance(example, Chat):
            texts = [example if isinstance(example, str) else example.text]
            if isinstance(example, Labelled) and example.pair:
                texts.append(example.pair)
                omissions += [] if self.vocabulary.separates_pairs else [_NO_SEPARATOR]
            for text in texts:
                self.special_met.update(self.vocabulary.special_in(text))
            return [(text, None) for text in texts]
        for message in example.messages:
            self.special_met.update(self.vocabulary.special_in(message["content"]))
        if self._has_target:
            *source, target = (message["content"] for message in example.messages)
            return [("\n\n".join(source), None), (target, None)]
        if self.chat is None:
            return [without_template(example)]
        written = self.chat.write_prompt(example) if isinstance(example, Prompt) else self.chat.write(example)
        omissions += written.omissions
        return [(written.text, written.spans)]

    def encode(self, batch: Sequence[tuple[Row, Rendered]]) -> Iterator[EncodedRow]:
        """The last row of a text waits for the next batch, or for `finish`, since the text may go on."""
        located = iter(self.vocabulary.locate([item.example for _, item in batch if isinstance(item.example, str)]))
        unframed = [item for _, item in batch if not isinstance(item.example, str | Labelled | Tagged)]
        encoded = iter(self.vocabulary.encode([text for item in unframed for text in item.texts]))
        labelled = [item for _, item in batch if isinstance(item.example, Labelled | Tagged)]
        framed = iter(self.vocabulary.frame([[text for text, _ in item.texts] for item in labelled], self.max_length))
        for row, item in batch:
            if isinstance(example := item.example, str):
                yield from self._text_rows(row, example, next(located))
            elif isinstance(example, list):
                yield self._run_of_tokens(row.line, np.array(example, dtype=np.int32))
            elif isinstance(example, Labelled | Tagged):
                yield _labelled(row.line, example, next(framed))
            elif isinstance(example, Prompt):
                yield self._prompt(row.line, example, *next(encoded))
            else:
                yield self._chats(row.line, example, [next(encoded) for _ in item.texts], item.expanded)

    def finish(self) -> Iterator[EncodedRow]:
        """The last row of a text, closed with EOS if there is room and it is not empty."""
        if self._carried:
            (line, piece), self._carried = self._carried, None
            ends: tuple[list[int], ...] = ([], self.vocabulary.bos, self.vocabulary.eos)
            closed = self._framed_task or piece[-1:].tolist() in ends or len(piece) == self._room
            closing = np.array([] if closed else self.vocabulary.eos, dtype=np.int32)
            yield self._run_of_tokens(line, self._framed(np.append(piece, closing)))

    def _text_rows(self, row: Row, text: str, located: Located) -> Iterator[EncodedRow]:
        """Two texts never share a row, so neither can attend to the other."""
        ids, start_of = located
        if row.continues and self._carried:
            line, before = self._carried
        else:
            yield from self.finish()
            bos = [] if self._framed_task or ids[:1].tolist() == self.vocabulary.bos else self.vocabulary.bos
            line, before = row.line, np.array(bos, dtype=np.int32)
        cuts = range(self._room, len(before) + len(ids), self._room)
        *whole, rest = np.split(np.concatenate([before, ids]), cuts)
        for piece, end in zip(whole, cuts, strict=True):
            yield self._run_of_tokens(line, self._framed(piece))
            if row.in_long_text:
                line = row.line + text.count("\n", 0, start_of(end - len(before)))
        self._carried = line, rest

    def _run_of_tokens(self, line: int, ids: Ids) -> EncodedRow:
        kept, digest = ids[: self.max_length], _digest(ids)
        # In next-token prediction, nothing comes before the first token to predict it from.
        learned = ~np.isin(kept, [*self.vocabulary.special]) if self._framed_task else np.arange(len(kept)) > 0
        return EncodedRow(kept, learned, line, len(ids) > len(kept), None, 0, len(ids), digest, digest)

    def _framed(self, ids: Ids, is_target: bool = False) -> Ids:
        opening, closing = self._target_frame if is_target else self._frame
        kept = ids[: self.max_length - len(opening) - len(closing)]
        return np.array([*opening, *kept.tolist(), *closing], np.int32) if opening or closing else kept

    def _prompt(self, line: int, example: Prompt, ids: Ids, learned: Flags) -> EncodedRow:
        """One that is too long is left out, since a cut would take away the very place where the answer begins."""
        if self.chat and self.images.has_frame:
            ids, learned, _ = self.images.framed(ids, learned, [])
        is_cut = len(ids) > self.max_length
        return EncodedRow(
            ids[: self.max_length],
            learned[: self.max_length],
            line,
            cut=is_cut,
            uncut_length=len(ids),
            digest=_digest([example.messages, example.tools, example.template_kwargs, example.references]),
            prompt_digest=_digest([message["content"] for message in example.messages]),
            prompt=b"" if is_cut or not len(ids) else example.stored,
        )

    def _chats(
        self, line: int, example: Chat | Pair, parts: list[tuple[Ids, Flags]], expanded: Sequence[Expanded]
    ) -> EncodedRow:
        chats = _chats_of(example)
        images: list[list[RowImage]] = [[] for _ in chats]
        for side, (ids, learned) in enumerate(parts if expanded or (self.chat and self.images.has_frame) else ()):
            if expanded:
                learned, images[side] = self.images.located(expanded[side], learned)
            ids, learned, images[side] = self.images.framed(ids, learned, images[side])
            parts[side] = ids, learned
        limit = self.limit(max(sum(image.tokens for image in own) for own in images) if expanded else 0)
        cuts_image = bool(expanded) and any(image.end > limit for own in images for image in own)
        frames = (self._frame, self._target_frame)
        longest = max(len(ids) + sum(map(len, frame)) for (ids, _), frame in zip(parts, frames, strict=False))
        if self._has_target:
            usable = all(len(ids) for ids, _ in parts)
            sequences = [self._framed(ids, number == 1) for number, (ids, _) in enumerate(parts)]
            flags = [np.full(len(ids), usable and number == 1) for number, ids in enumerate(sequences)]
        else:
            sequences = [ids[:limit] for ids, _ in parts]
            flags = [(learned & (np.arange(len(learned)) > 0))[:limit] for _, learned in parts]
            # A pair teaches nothing unless both replies are there, and differ.
            same = len(parts) == 2 and np.array_equal(sequences[0], sequences[1])
            usable = all(each.any() for each in flags) and not same and not cuts_image
        hashes = [_hashes(own) for own in images] if expanded else [[]] * len(chats)
        asked = [message["content"] for message in chats[0].prompt]
        wanted = chats[0].wanted
        return EncodedRow(
            np.concatenate(sequences),
            np.concatenate(flags) & usable,
            line,
            cut=longest > limit,
            label=None if wanted is None or not usable else WANTED if wanted else UNWANTED,
            split=len(sequences[0]) if len(parts) == 2 else 0,
            uncut_length=longest,
            digest=_digest(
                [
                    (chat.messages, chat.tools, chat.wanted, *filter(None, [chat.template_kwargs, own]))
                    for chat, own in zip(chats, hashes, strict=True)
                ]
            ),
            prompt_digest=_digest(asked + hashes[0][: "".join(asked).count(IMAGE)] if expanded else asked),
            images=[
                replace(image, end=min(image.end, limit)).moved(side * len(sequences[0]))
                for side, own in enumerate(images)
                for image in own
                if image.start < limit
            ],
            cuts_image=cuts_image,
        )

    def pieces(self, row: EncodedRow) -> list[tuple[str, bool]]:
        return row.pieces(self.vocabulary.decode)
