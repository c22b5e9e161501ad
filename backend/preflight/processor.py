"""The tokens that a model's processor gives an image of some size, from the cache or from a core process."""

import contextlib
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from trainwright.backend.data.images import Size
from trainwright.backend.data.rows import DataError
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.store.image_input import ImageInput
from trainwright.backend.store.model_description import TOKENIZER_FOLDER
from trainwright.backend.units import listed
from trainwright.backend.workers import Worker, encoded, worker


class ImageSizes(BaseModel):
    sizes: tuple[Size, ...]
    """Of one row's images, since some processors treat several otherwise than one."""


class Expansions(BaseModel):
    texts: list[str] = []
    obstacle: str | None = None


class _Known(Versioned):
    answers: list[tuple[list[str], list[tuple[Size, ...]]]] = []
    """Each with all the sizes that it is the answer for."""


class ImageTokens:
    """Call it with the sizes of a row's images. Its process starts with the first that are new, and ends on `close`."""

    def __init__(self, description_folder: Path, images: ImageInput, trust_remote_code: bool) -> None:
        self.fingerprint = description_folder.name
        """It changes with the model's files, `model.processor_kwargs` and the version of transformers."""
        self._arguments = (description_folder / TOKENIZER_FOLDER, images.placeholder, trust_remote_code)
        self._file = description_folder.with_suffix(".images.json")
        self._exits, self._lock = contextlib.ExitStack(), threading.Lock()
        self._worker: Worker | None = None
        self._texts: dict[tuple[Size, ...], tuple[str, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """It may be called with sizes again afterwards."""
        with self._lock:
            if self._worker is None:
                return
            self._worker = None
            self._exits.close()
            by_answer: dict[tuple[str, ...], list[tuple[Size, ...]]] = {}
            for sizes, texts in (self._read() | self._texts).items():
                by_answer.setdefault(texts, []).append(sizes)
        with contextlib.suppress(OSError):  # It is only a cache.
            known = _Known(answers=[(list(texts), sizes) for texts, sizes in by_answer.items()])
            write_record(self._file, known, durable=False)

    def __call__(self, sizes: Sequence[Size]) -> list[str]:
        """The text that takes the place of each image's placeholder."""
        key = tuple(sizes)
        with self._lock:
            self._texts = self._texts or self._read()
            if key not in self._texts:
                self._texts[key] = tuple(map(sys.intern, self._ask(key)))
            return list(self._texts[key])

    def _read(self) -> dict[tuple[Size, ...], tuple[str, ...]]:
        try:
            answers = read_record(self._file, _Known).answers
        except InputError:
            return {}
        return {sizes: tuple(texts) for texts, all_sizes in answers for sizes in all_sizes}

    def _ask(self, sizes: tuple[Size, ...]) -> list[str]:
        self._worker = self._worker or self._exits.enter_context(worker("image-tokens", *self._arguments))
        process = self._worker.process
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(encoded(ImageSizes(sizes=sizes)))
        if not (line := process.stdout.readline()):
            raise refusal("model.name", f"its processor cannot be run: {self._worker.death()}. Check again.")
        answer = Expansions.model_validate_json(line)
        if answer.obstacle:
            pixels = listed([f"{width:,} × {height:,}" for width, height in sizes])
            raise DataError(f"the model's processor does not take an image of {pixels} pixels ({answer.obstacle}).")
        return answer.texts
