"""Trying a checkpoint beside its base model."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from trainwright.backend.checkpoints.playground_messages import Update
from trainwright.backend.manager.actions.lookup import RunLookup, Step
from trainwright.backend.manager.jobs.playground import History, ImageFile, Playground, image_input_of


class PlaygroundActions(RunLookup):
    def ask(
        self,
        run: str,
        step: Step,
        prompt: str,
        max_tokens: int = 128,
        temperature: float = 0,
        cpu: bool = False,
        *,
        images: ImageFile | Sequence[ImageFile] = (),
        system: str | None = None,
        history: History = (),
    ) -> Iterator[Update]:
        """The checkpoint's answer beside its base model's, as it is written. Closing the iterator ends it.

        A chat model also takes a `system` prompt, and the `history` of earlier turns, of which each model sees its own
        answers. The last update's `as_turn` gives the turn to add to that.
        """
        checkpoint = Path(self._undamaged(run, step).dir)
        given = [images] if isinstance(images, bytes | str | os.PathLike) else images
        return self._playground.ask(
            checkpoint,
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            cpu=cpu,
            images=given,
            system=system,
            history=history,
        )

    def takes_images(self, run: str) -> bool:
        """Whether `ask` may be given images for the run's checkpoints."""
        return not isinstance(image_input_of(self._folder(run)), str)

    @cached_property
    def _playground(self) -> Playground:
        return Playground(self.runs_dir)
