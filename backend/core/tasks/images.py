"""What a causal task adds for rows with images: their tensors, and the proofs that the model sees them rightly.

All ranks run the same proofs on the same rows, since a sharded model needs every rank in each forward pass.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from trainwright.backend.core.batching.collators import Batch
from trainwright.backend.core.batching.images import ImageCollator, ImageLoader, Inputs
from trainwright.backend.core.device import device_fault, is_out_of_memory
from trainwright.backend.core.modeling.classes import parameters_in
from trainwright.backend.core.modeling.processor import blank, load_processor, noise
from trainwright.backend.core.strategies.base import Strategy, local_part
from trainwright.backend.core.strategies.zero import zero_stage
from trainwright.backend.core.tasks.fast_paths import body_of
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import FixableError, in_brief
from trainwright.backend.store.events import Observation
from trainwright.backend.store.model_description import TOKENIZER_FOLDER, read_description
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import counted, listed

Measure = Callable[[Sequence[EncodedRow]], Tensor]
"""The log-probability of each target in a batch of these sequences."""

# A processor that cuts images into tiles may cut a narrow one into fewer.
_BLANK_SIZES = ((64, 64), (256, 32))


class ImageBatches:
    def __init__(self, run: RunFolder, network: Any, strategy: Strategy, rope_limit: int | None) -> None:
        self._network, self._strategy, self._group = network, strategy, strategy.group
        spec, model = strategy.spec, read_description(run.base_model)
        assert model.images, "check refuses images for a model that takes none"
        processor = load_processor(
            run.base_model / TOKENIZER_FOLDER, spec.config.model.trust_remote_code, config=network.config
        )
        collator = ImageCollator(processor, model.images)
        self._loader, self._towers = ImageLoader(collator), model.vision_towers
        self._modules = {name: each for name, each in network.named_modules() if name in self._towers}
        self._is_sharded = spec.compute.shards > 1 and spec.compute.strategy != "zero2"
        self._longest = 0 if rope_limit else model.max_positions or np.inf
        self._blank, self._together = None, True
        if self._is_sharded or spec.config.model.train_vision:
            image = min(map(blank, _BLANK_SIZES), key=lambda each: len(collator.tokens_of(each)))
            ids = collator.tokens_of(image)
            self._blank = EncodedRow(ids, np.zeros(len(ids), np.bool_), images=[_row_image(image, 0, len(ids))])
        for name, tower in self._modules.items():
            # Dropout in a frozen tower is only noise, and a batch's statistics would tie each row to the others.
            for module in [tower] if name in spec.recipe.frozen else _batch_norms(tower):
                _keep_in_eval_mode(module)

    def completed(self, sequences: Sequence[EncodedRow]) -> Sequence[EncodedRow]:
        """With a blank image after the last target of a batch that has no image, where the towers must run in each.

        A sharded tower needs every rank, and a trained one must get the same updates however the rows are shared out.
        """
        if self._blank is None or any(each.images for each in sequences):
            return sequences
        at = min(range(len(sequences)), key=lambda number: len(sequences[number].ids))
        row, extra = sequences[at], self._blank
        if len(row.ids) + len(extra.ids) > self._longest:
            return [*sequences, extra]
        longer = EncodedRow(
            np.append(row.ids, extra.ids),
            np.append(row.learned, extra.learned),
            images=[image.moved(len(row.ids)) for image in extra.images],
        )
        return [*sequences[:at], longer, *sequences[at + 1 :]]

    def expect(self, batches: Iterable[Sequence[EncodedRow]]) -> None:
        self._loader.expect(map(self.completed, batches))

    def inputs(self, sequences: Sequence[EncodedRow]) -> Inputs:
        return {name: self._uploaded(value) for name, value in self._loader.inputs(sequences).items()}

    def _uploaded(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._uploaded(each) for each in value]
        return self._group.upload(value.contiguous().numpy()) if isinstance(value, Tensor) else value

    def costs(self, data: TokenRows, budget: int) -> NDArray[np.int32]:
        """Each row's length for the step plan. One that must go alone fills a micro-batch."""
        if self._together:
            return data.lengths
        return np.where(data.image_counts > 0, np.maximum(data.lengths, budget), data.lengths)

    def body_obstacle(self) -> str | None:
        """Why the model's body cannot be called by itself on images, if so."""
        inside = set(body_of(self._network).modules())
        return None if inside.issuperset(self._modules.values()) else "the model's body does not take images"

    def observe_swap(self, row: EncodedRow, place: str, own: Tensor, measure: Measure) -> Observation:
        """`own` is what `measure` gave for the row. It is asked again, since a GPU may not repeat itself exactly."""
        others = [_row_image(noise((each.width, each.height), 0), each.start, each.end) for each in row.images]
        swapped, again = measure([replace(row, images=others)]), measure([row])
        changed = bool((swapped - own).abs().max() > 4 * (again - own).abs().max())
        losses = f"from {-own.mean():.4f} to {-swapped.mean():.4f}"
        note = f"with noise in place of its images, the loss of {place} went {losses}"
        # A loss that is not finite has an alert of its own.
        return Observation(asked=True, ran=not self._any_rank(not changed and bool(own.isfinite().all())), note=note)

    def observe_batching(self, row: EncodedRow, other: EncodedRow, own: Tensor, measure: Measure) -> Observation:
        """Whether rows with images of other shapes, and rows with none, may share a micro-batch."""
        text = _text_of(row)
        alone, calls = self._with_tower_calls(partial(measure, [other]))
        obstacle = None
        try:
            together, more_calls = self._with_tower_calls(partial(measure, [text, other, row]))
            if self.differs(together[text.targets :], torch.cat([alone, own])):
                obstacle = "they gave other outputs in one micro-batch"
        except (TypeError, ValueError, IndexError, RuntimeError) as error:
            if is_out_of_memory(error) or device_fault(error, self._group.device):
                raise
            self._strategy.recover()
            obstacle, more_calls = f"the model does not take them in one micro-batch ({in_brief(error)})", calls
        if self._is_sharded and not calls == more_calls == self._with_tower_calls(partial(measure, [text]))[1]:
            raise FixableError(
                "This model runs its vision tower once for each image, so ranks with different images would wait for "
                "each other for ever. Resume with compute.strategy=ddp or zero2.",
                "compute.strategy=ddp",
            )
        self._together = not self._any_rank(obstacle is not None)
        note = "rows of text and rows with images gave the same outputs together as alone"
        return Observation(asked="auto", ran="together" if self._together else "alone", note=obstacle or note)

    def _with_tower_calls(self, measure: Callable[[], Tensor]) -> tuple[Tensor, list[nn.Module]]:
        calls: list[nn.Module] = []
        with ExitStack() as hooks:
            for module in (each for tower in self._modules.values() for each in tower.modules()):
                if self._is_sharded and next(module.parameters(recurse=False), None) is not None:
                    hooks.enter_context(module.register_forward_pre_hook(lambda called, _: calls.append(called)))
            return measure(), calls

    def differs(self, found: Tensor, expected: Tensor) -> bool:
        """Of log-probabilities, by more than rounding on any rank."""
        errors = (found - expected).abs()
        error, limit = (errors.max(), 1e-3) if self._strategy.dtype == torch.float32 else (errors.mean(), 0.2)
        return self._any_rank(bool(error > limit))

    def _any_rank(self, flag: bool) -> bool:
        return self._group.sum(flag)[0] > 0

    def observe_gradients(self, loss: Callable[[Batch], Tensor], batch: Batch) -> Observation:
        """One backward pass by the path of every step, whose gradients are then dropped."""
        strategy = self._strategy
        with strategy.accumulating(True):
            strategy.backward(strategy.forward(partial(loss, batch)))
        strategy.recover()
        reached = {}
        for name in self._towers:
            if trained := [each for each in parameters_in(self._network, [name]) if each.requires_grad]:
                flags = torch.stack([_has_gradient(each).to(self._group.device) for each in trained])
                reached[name] = sum(count > 0 for count in self._group.sum(flags)), len(trained)
        strategy.drop_gradients()
        parts = [f"{name} ({some:,} of {counted(all_, 'tensor')})" for name, (some, all_) in reached.items()]
        idle = [name for name, (some, _) in reached.items() if not some]
        note = f"no gradient reached {listed(idle)}" if idle else f"a gradient reached {listed(parts or ['no tower'])}"
        return Observation(asked=True, ran=bool(reached) and not idle, note=note)


def example_rows(data: TokenRows) -> tuple[int, int]:
    """The shortest row with an image before a target, and the shortest whose images take other tokens, if any."""
    having = np.flatnonzero(data.image_counts)
    having = having[np.argsort(data.lengths[having], kind="stable")]
    first = next((int(row) for row in having if _learns_from_image(data[int(row)].sequences()[0])), int(having[0]))
    tokens = data.image_tokens
    others = [*having[tokens[having] != tokens[first]][:1], *having[having != first][:1], first]
    return first, int(others[0])


def _learns_from_image(row: EncodedRow) -> bool:
    return bool(row.images) and bool(row.learned[row.images[0].end :].any())


def _text_of(row: EncodedRow) -> EncodedRow:
    """A few tokens of text, from a row that has images."""
    ids = row.ids[row.learned][:8]
    return EncodedRow(np.append(ids, ids[:1]), np.arange(len(ids) + 1) > 0)


def _row_image(image: Image.Image, start: int, end: int) -> RowImage:
    file = io.BytesIO()
    image.save(file, "BMP")
    return RowImage(file.getvalue(), image.width * image.height, image.width, image.height, start, end)


def _batch_norms(tower: nn.Module) -> list[nn.Module]:
    return [each for each in tower.modules() if isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)]


def _keep_in_eval_mode(module: nn.Module) -> None:
    module.eval()
    vars(module)["train"] = lambda _mode=True: module


def _has_gradient(parameter: Tensor) -> Tensor:
    """In this rank's share. Every rank must call this, in the same order."""
    gradient = parameter.grad
    if zero_stage(parameter):
        from deepspeed.utils import safe_get_full_grad

        gradient = safe_get_full_grad(parameter)
    return torch.tensor(False) if gradient is None else local_part(gradient).ne(0).any()
