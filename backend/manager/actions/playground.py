"""Trying a checkpoint beside its base model."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from trainwright.backend.checkpoints.playground_messages import Update
from trainwright.backend.manager.actions.lookup import RunLookup, Step
from trainwright.backend.manager.jobs.playground import ImageFile, Playground, image_input_of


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
    ) -> Iterator[Update]:
        """The checkpoint's answer beside its base model's, as it is written. Closing the iterator ends it."""
        checkpoint = Path(self._undamaged(run, step).dir)
        given = [images] if isinstance(images, bytes | str | os.PathLike) else images
        return self._playground.ask(
            checkpoint, prompt, max_tokens=max_tokens, temperature=temperature, cpu=cpu, images=given
        )

    def takes_images(self, run: str) -> bool:
        """Whether `ask` may be given images for the run's checkpoints."""
        return not isinstance(image_input_of(self._folder(run)), str)

    @cached_property
    def _playground(self) -> Playground:
        return Playground(self.runs_dir)
