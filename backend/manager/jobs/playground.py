"""Trying a checkpoint beside its base model, in a core process that holds a device only while nobody else wants it."""

import contextlib
import io
import math
import os
import queue
import select
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trainwright.backend.checkpoints.base.location import NoBaseError, find_base
from trainwright.backend.checkpoints.manifest import MODEL_FOLDER
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.playground_messages import CheckedTurn, Question, Turn, Update
from trainwright.backend.checkpoints.salvage import spec_or_stand_in
from trainwright.backend.checkpoints.side_files import identity_of
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.data.images import MOST_IMAGE_BYTES, decode_image
from trainwright.backend.data.rows import DataError
from trainwright.backend.errors import InputError, refusal
from trainwright.backend.manager.jobs.names import RunNames
from trainwright.backend.manager.jobs.side_process import POLL_SECONDS, side_process
from trainwright.backend.manager.scheduling.leases import Lease, Need, lease_device
from trainwright.backend.manager.scheduling.needs import need_to_load
from trainwright.backend.paths import user_path
from trainwright.backend.store.image_input import ImageInput
from trainwright.backend.store.model_description import read_description
from trainwright.backend.store.run_folder import RunFolder, is_run
from trainwright.backend.units import size
from trainwright.backend.workers import Worker, encoded

MOST_TOKENS = 4096
MOST_IMAGES = 8
_MOST_CHARACTERS = 100_000

ImageFile = bytes | str | os.PathLike[str]
"""A file's contents, or its path."""
History = Sequence[Turn | Mapping[str, Any]]


@dataclass
class _Asked:
    question: Question
    need: Need
    latest: Update = field(default_factory=lambda: Update(status="Waiting for an earlier question."))
    changed: threading.Event = field(default_factory=threading.Event)
    abandoned: bool = False

    def tell(self, update: Update) -> None:
        self.latest = update
        self.changed.set()

    def fail(self, status: str) -> None:
        self.tell(self.latest.model_copy(update={"status": status, "done": True, "failed": True}))


class Playground:
    """Any thread may ask; questions are answered one at a time. It starts nothing until the first."""

    def __init__(self, root: Path, idle_seconds: float = 120) -> None:
        self._root, self._idle_seconds = root, idle_seconds
        self._waiting: queue.SimpleQueue[_Asked] = queue.SimpleQueue()
        self._current: _Asked | None = None
        self._closed = False
        self._starting = threading.Lock()
        # A process dies with the thread that started it, so that must be one which outlives each request.
        self._keeper = threading.Thread(target=self._keep, name="playground", daemon=True)

    def ask(
        self,
        checkpoint: Path,
        prompt: str,
        *,
        max_tokens: int = 128,
        temperature: float = 0.0,
        cpu: bool = False,
        images: Sequence[ImageFile] = (),
        system: str | None = None,
        history: History = (),
    ) -> Iterator[Update]:
        """Yields at least once a second, until an update is `done`. Closing the iterator ends the answer.

        `checkpoint` is a checkpoint's folder. Refused input raises `InputError` at once. `cpu` waits for no GPU.
        """
        question = _question(checkpoint, prompt, max_tokens, temperature, images, system or "", history)
        need = need_to_load("the playground", question.model, question.base, read_recorded(question.model), cpu)
        return self._follow(_Asked(question, need))

    def close(self) -> None:
        with self._starting:
            self._closed = True
        if self._keeper.is_alive():
            self._keeper.join()

    def _follow(self, asked: _Asked) -> Iterator[Update]:
        with self._starting:
            if self._closed:
                asked.fail("The playground was closed.")
            else:
                self._waiting.put(asked)
                if self._keeper.ident is None:
                    self._keeper.start()
        try:
            while True:
                asked.changed.wait(1)
                asked.changed.clear()
                yield (update := asked.latest)
                if update.done:
                    return
        finally:
            asked.abandoned = True

    def _keep(self) -> None:
        while not self._closed:
            if asked := self._next():
                try:
                    while following := self._take_turn(asked):
                        asked = following
                except Exception as error:  # Or whoever asked, now or later, would wait for ever.
                    (self._current or asked).fail(f"The playground failed ({error}). Check the workspace and its disk.")
        while not self._waiting.empty():
            self._waiting.get().fail("The playground was closed.")

    def _next(self) -> _Asked | None:
        try:
            asked = self._waiting.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return None
        self._current = None if asked.abandoned else asked
        return self._current

    def _take_turn(self, first: _Asked) -> _Asked | None:
        """Returns the question that ended the turn by needing another kind of device, if one did."""

        def say(status: str) -> None:
            first.tell(Update(status=RunNames(self._root).in_words(status)))

        say("Looking for a device.")
        with lease_device(self._root, replace(first.need), lambda: self._closed or first.abandoned, say) as lease:
            if lease is None:
                first.fail("The playground was closed.")
                return None
            with side_process("playground", lease) as side:
                asked: _Asked | None = first
                while asked and self._answer(asked, side, lease):
                    asked, leaves_at = None, time.monotonic() + self._idle_seconds
                    while not (asked or self._closed or lease.is_wanted() or time.monotonic() > leaves_at):
                        if side.process.poll() is not None:
                            return None
                        asked = self._next()
                    if asked and not lease.suits(asked.need, first.need):
                        return asked
        return None

    def _answer(self, asked: _Asked, side: Worker, lease: Lease) -> bool:
        """Whether the process may stay for another question."""
        requests, answers = side.process.stdin, side.process.stdout
        assert requests and answers
        asked.tell(Update(status=f"Loading the model, on {lease.label}."))
        unsent, unread = encoded(asked.question), b""
        looked_at, halted = 0.0, False
        while True:
            if time.monotonic() - looked_at > POLL_SECONDS:
                looked_at = time.monotonic()
                if self._closed or lease.is_wanted():
                    wanted = "A run needed the device, so generation was stopped. Ask again to wait for it."
                    asked.fail("The playground was closed." if self._closed else wanted)
                    return False
            if asked.abandoned and not halted:
                unsent, halted = unsent + b"\n", True  # An empty line ends the answer.
            readable, writable, _ = select.select([answers], [requests] if unsent else [], [], POLL_SECONDS)
            if writable:
                with contextlib.suppress(BrokenPipeError):  # Its end then shows in the reading.
                    unsent = unsent[os.write(requests.fileno(), unsent[: select.PIPE_BUF]) :]
            if readable:
                if not (chunk := os.read(answers.fileno(), 1 << 20)):
                    asked.fail(f"The playground stopped, since {side.death()}.")
                    return False
                *lines, unread = (unread + chunk).split(b"\n")
                if lines:
                    asked.tell(Update.model_validate_json(lines[-1]))
                    if asked.latest.done:
                        return True


def image_input_of(run: RunFolder) -> ImageInput | str:
    """How the playground gives an image to the run's checkpoints, or else why it cannot."""
    try:
        spec, model = spec_or_stand_in(run), read_description(run.base_model)
    except InputError:
        return "its run's folder is gone."
    if not spec.config.task_spec.chats:
        return f"{spec.config.task} makes no chat model."
    return model.images or model.image_support.obstacle or "its run was made before images could be trained on."


def _taken_images(
    run: RunFolder, images: Sequence[ImageFile], texts: dict[str, str]
) -> tuple[list[bytes], ImageInput | None]:
    if isinstance(taken := image_input_of(run), str):
        if not images:
            return [], None
        raise refusal("images", f"this checkpoint cannot be given an image: {taken}")
    if len(images) > (most := MOST_IMAGES if taken.several else 1):
        raise refusal("images", f"there are {len(images):,}, and this model is given at most {most}. Leave some out.")
    for key, text in texts.items():
        if taken.placeholder in text:
            raise refusal(key, f"holds {taken.placeholder}, which the model keeps for images. Leave it out.")
    pixels = spec_or_stand_in(run).config.data.max_image_pixels
    return [_as_in_training(each, number, pixels) for number, each in enumerate(images, 1)], taken


def _as_in_training(given: ImageFile, number: int, max_pixels: int) -> bytes:
    name, png = f"image {number}" if isinstance(given, bytes) else os.fspath(given), io.BytesIO()
    if not isinstance(given, bytes):
        if not (path := user_path(name)).is_file():
            raise refusal("images", f"{name} is not a file. Give an image's path; addresses are not fetched.")
        with path.open("rb") as file:
            given = file.read(MOST_IMAGE_BYTES + 1)
    if len(given) > MOST_IMAGE_BYTES:
        raise refusal("images", f"{name} has over {size(MOST_IMAGE_BYTES)}. Scale it down.")
    try:
        decode_image(given, max_pixels).save(png, "PNG", compress_level=1)
    except DataError as error:
        raise refusal("images", f"{name} {error}") from None
    return png.getvalue()


def turns_of(history: History) -> list[Turn]:
    shape = "Each turn has a prompt and an answer, and may have a base_answer and images."
    if not isinstance(history, list | tuple):
        raise refusal("history", f"must be a list of turns. {shape}")
    turns = []
    for number, each in enumerate(history, 1):
        try:
            turns.append(Turn.model_validate(each))
        except ValidationError as error:
            fault = error.errors()[0]
            cause = ": ".join([*map(str, fault["loc"][:1]), fault["msg"]])
            raise refusal("history", f"turn {number} cannot be read ({cause}). {shape}") from None
    return turns


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def _question(
    checkpoint: Path,
    prompt: str,
    max_tokens: int,
    temperature: float,
    images: Sequence[ImageFile] = (),
    system: str = "",
    history: History = (),
) -> Question:
    turns, system = turns_of(history), system if system.strip() else ""
    if not (prompt.strip() or images) or len(prompt) > _MOST_CHARACTERS:
        raise refusal("prompt", f"must have between 1 and {_MOST_CHARACTERS:,} characters. Type a text to try.")
    if not 1 <= max_tokens <= MOST_TOKENS:
        raise refusal("max_tokens", f"must be between 1 and {MOST_TOKENS:,}.")
    if not (math.isfinite(temperature) and temperature >= 0):
        raise refusal("temperature", "must be 0 or more; 0 is greedy decoding.")
    if (identity := identity_of(checkpoint)) is None:
        raise refusal(str(checkpoint), "is not a checkpoint, or was deleted. Choose another.")
    model, run = checkpoint / MODEL_FOLDER, RunFolder(checkpoint.parent.parent)
    if (system or turns) and not (task := TASKS[read_recorded(model).task]).chats:
        message = f"is only for a chat model, and {task.name} makes none. Leave it out."
        raise refusal("system" if system else "history", message)
    texts = {"prompt": prompt, "system": system, "history": "\n".join(turn.prompt for turn in turns)}
    files, image_input = _taken_images(run, [*(each for turn in turns for each in turn.images), *images], texts)
    unplaced = iter(files)
    earlier = [
        CheckedTurn(
            prompt=_as_utf8(turn.prompt),
            answer=turn.answer and _as_utf8(turn.answer),
            base_answer=turn.base_answer and _as_utf8(turn.base_answer),
            images=[next(unplaced) for _ in turn.images],
        )
        for turn in turns
    ]
    base, no_base = None, ""
    try:
        base = find_base(read_recorded(model).base, model)
    except NoBaseError as error:
        if (model / ADAPTER_FILE).exists():
            raise refusal(run.id, f"cannot be tried, since {error}.") from None
        no_base = f"There is nothing to compare with, since {error}."
    return Question(
        model=model,
        identity=identity,
        base=base,
        no_base=no_base,
        trust_code=is_run(run.path) and spec_or_stand_in(run).config.model.trust_remote_code,
        prompt=_as_utf8(prompt),
        max_tokens=max_tokens,
        temperature=temperature,
        images=list(unplaced),
        image_input=image_input,
        system=_as_utf8(system),
        history=earlier,
    )
