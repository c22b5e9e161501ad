"""Next-token prediction, for `sft` and `pretrain`. They differ only in which tokens the data marks as learned."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np
from torch import Tensor, nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM, PreTrainedModel

from trainwright.backend.core.batching.collators import Batch, padded_inputs, unpadded_inputs
from trainwright.backend.core.batching.plan import Rows
from trainwright.backend.core.kernels.ops import cross_entropy
from trainwright.backend.core.strategies.base import Strategy
from trainwright.backend.core.tasks.base import Step, Task
from trainwright.backend.core.tasks.fast_paths import (
    body_of,
    find_logit_transform,
    try_sharing,
    try_unpadded,
    windows_of,
)
from trainwright.backend.core.tasks.images import ImageBatches, example_rows
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.errors import TrainwrightError
from trainwright.backend.store.events import Observation
from trainwright.backend.store.records import RunSpec
from trainwright.backend.store.run_folder import RunFolder

# A model makes the positions and the mask of an image's tokens from a batch with one row to a line.
_IMAGES_ARE_PADDED = "the rows have images"
# So that fp16 does not round a small gradient to zero.
_PROOF_SCALE = 256.0
_TRIAL_TOKENS, _OBSERVED_TOKENS = 16, 128
WORTH_SKIPPING = 0.9
"""The share of a batch's positions with a target, above which picking them out costs what it saves."""


@dataclass(frozen=True)
class UsedPositions:
    positions: Tensor
    """Each once, counted along the flattened batch."""
    among: int


USED_POSITIONS: ContextVar[UsedPositions | None] = ContextVar("used_positions", default=None)
"""While the model's body runs for the chunked head, the only positions whose outputs will be read."""


class CausalTask(Task):
    auto_class = AutoModelForCausalLM
    peft_task = "CAUSAL_LM"

    @staticmethod
    def obstacle(config: Any) -> str | None:
        # Encoders can be loaded as causal models too, and would then see the very tokens that they are to predict.
        encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        if encoder or config.is_encoder_decoder:
            return f"needs a decoder alone. Set task to {'seq2seq' if config.is_encoder_decoder else 'mlm or classify'}"
        return None

    def __init__(self, spec: RunSpec, network: PreTrainedModel, strategy: Strategy, tokenizer: Any) -> None:
        super().__init__(spec, network, strategy, tokenizer)
        self._eager = spec.config.compute.attention == "eager"
        self._transform = None
        self.temperature = 1.0
        """`logits` and `log_probabilities` are at it."""
        self.last_mlp_weights: int | None = None
        """Of the last block's MLP, once it is proved that it need run only where a target is predicted."""
        head_obstacle: str | None = "compute.kernels is none"
        obstacle = sharing_obstacle = head_obstacle
        if spec.config.compute.kernels != "none":
            with strategy.evaluating():
                self._transform, head_obstacle = find_logit_transform(network, strategy)
                obstacle = (
                    _IMAGES_ARE_PADDED
                    if spec.data.most_images
                    else try_unpadded(network, strategy, spec.longest_sequence, self._eager)
                )
                sharing_obstacle = "rows are padded" if obstacle else None
                if self.rope_limit:
                    sharing_obstacle = (
                        "with LongRoPE, the same tokens have other states in a long row than in a short one"
                    )
                sharing_obstacle = sharing_obstacle or try_sharing(network, strategy, self._eager)
        self.padded, self.shares_prefixes = obstacle is not None, sharing_obstacle is None
        self.observations |= {
            "batches": Observation(
                asked="auto",
                ran="padded" if self.padded else "unpadded",
                note=obstacle or "padding-free packing gave the same outputs as each row alone",
            ),
            "shared_prefixes": Observation(
                asked="auto",
                ran=self.shares_prefixes,
                note=sharing_obstacle or "tokens that begin several rows are computed once, with the same outputs",
            ),
            "logits": Observation(
                asked="auto",
                ran="full" if head_obstacle else "chunked",
                note=head_obstacle or "only at target positions, and equal to the model's own",
            ),
        }

    def open(self, run: RunFolder, beat: Callable[[], None]) -> None:
        super().open(run, beat)
        if self.spec.data.most_images:
            self.images = ImageBatches(run, self.network, self.strategy, self.rope_limit)
            with self.strategy.evaluating():
                self._prove_images(self.images)

    def _prove_images(self, images: ImageBatches) -> None:
        data = self.data if self.spec.data.rows_with_images or not self.validation else self.validation
        first, second = example_rows(data)
        row, other = data[first].sequences()[0], data[second].sequences()[0]
        self.example = first if data is self.data else self.example

        def measure(sequences: Sequence[EncodedRow]) -> Tensor:
            self.beat()
            return self.strategy.forward(partial(self.log_probabilities, self.batch_of(sequences)))

        transform, self._transform = self._transform, None
        own = measure([row])
        if transform is not None:
            self._transform = transform
            if (obstacle := images.body_obstacle()) or images.differs(chunked := measure([row]), own):
                note = obstacle or "with an image, the model's body alone gave other outputs"
                self._transform, self.observations["logits"] = None, Observation(asked="auto", ran="full", note=note)
            else:
                own = chunked
        self.observations["images"] = images.observe_swap(row, data.place(first), own, measure)
        self.observations["image_batches"] = images.observe_batching(row, other, own, measure)

    def begin(self, run: RunFolder, step: int) -> None:
        if self.images and self.spec.config.model.train_vision:
            batch = self.batch_of(self.data[self.example].sequences()[:1])
            loss = partial(CausalTask.loss, self, weight=_PROOF_SCALE / len(batch.targets))
            self.observations["train_vision"] = self.images.observe_gradients(loss, batch)

    def step(self, number: int) -> Step:
        step = super().step(number)
        if self.images:
            steps = range(number, min(number + 1, self.spec.recipe.steps) + 1)
            shares = [share for each in steps for share in self.my_share(self.data, self.rows_of_step(each)[1])]
            self.images.expect(
                [each for row in share or [self.data.shortest] for each in self.data[row].sequences()]
                for share in shares
            )
        return step

    def trial_pass(self) -> Tensor:
        return self.loss(self.batch_of([abridged(self.data[self.example])]), 0.0)

    def brief_batch(self, rows: Rows) -> Batch:
        """A row that is longer than an attention window stays so, and rows of different lengths still need padding."""
        longest = self.data.lengths[rows].max()
        windows = [each for each in windows_of(self.network).values() if isinstance(each, int) and each < longest]
        least = max([_OBSERVED_TOKENS, *(window + 1 for window in windows)])
        return self.batch_of([abridged(self.data[row], tokens) for tokens, row in enumerate(rows, least)])

    def batch(self, data: TokenRows, rows: Rows, epoch: int) -> Batch:
        return self.batch_of([data[row] for row in rows])

    def batch_of(self, sequences: Sequence[EncodedRow]) -> Batch:
        sequences = self.images.completed(sequences) if self.images else sequences
        ids = [each.ids for each in sequences]
        inputs, places = (
            padded_inputs(ids, self.group)
            if self.padded
            else unpadded_inputs(ids, self.group, self._eager, self.shares_prefixes)
        )
        inputs |= self.images.inputs(sequences) if self.images else {}
        # Each target is predicted from the position before it.
        positions = np.concatenate(
            [row[np.flatnonzero(each.learned) - 1] for row, each in zip(places, sequences, strict=True)]
        )
        targets = np.concatenate([each.ids[each.learned] for each in sequences], dtype=np.int64)
        shown = sum(image.tokens for each in sequences for image in each.images)
        batch = Batch(inputs, self.group.upload(positions), self.group.upload(targets), {}, shown)
        used, tokens = np.unique(positions), inputs["input_ids"].numel()
        if self.last_mlp_weights is None or not 0 < len(used) < WORTH_SKIPPING * tokens:
            return batch
        real = sum(map(len, ids)) - batch.spared_tokens
        return replace(batch, used=self.group.upload(used), skipped_weights=(real - len(used)) * self.last_mlp_weights)

    def loss(self, batch: Batch, weight: float) -> Tensor:
        if self.chunks_logits:
            return self._cross_entropy(batch, weight)
        output = self.network(**batch.inputs, use_cache=False)
        loss = nn.functional.cross_entropy(_at_targets(output.logits, batch), batch.targets, reduction="none").sum()
        if self.network.training and (balancing := getattr(output, "aux_loss", None)) is not None:
            loss = loss + self.network.config.router_aux_loss_coef * balancing * len(batch.targets)
        return weight * loss

    def log_probabilities(self, batch: Batch) -> Tensor:
        """Of each target."""
        if self.chunks_logits:
            return -self._cross_entropy(batch, None)
        return -nn.functional.cross_entropy(self.logits(batch), batch.targets, reduction="none")

    def logits(self, batch: Batch) -> Tensor:
        """Whole, by the model's own code, at the positions that predict the targets."""
        logits = _at_targets(self.network(**batch.inputs, use_cache=False).logits, batch)
        return logits if self.temperature == 1 else logits / self.temperature

    @property
    def chunks_logits(self) -> bool:
        """Whether it is proved that `at_head` and `logit_transform` give the model's own logits."""
        return self._transform is not None

    @property
    def logit_transform(self) -> cross_entropy.LogitTransform:
        assert self._transform
        return self._transform.at_temperature(self.temperature)

    def _cross_entropy(self, batch: Batch, weight: float | None) -> Tensor:
        settings = batch.targets, self.logit_transform, weight
        return self.at_head(batch, lambda states, head: cross_entropy.head_loss(states, head, *settings))

    def at_head(self, batch: Batch, compute: Callable[[Tensor, Any], Tensor]) -> Tensor:
        """`compute` is given the states that predict the targets, and the output head."""
        used = None if batch.used is None else UsedPositions(batch.used, batch.inputs["input_ids"].numel())
        token = USED_POSITIONS.set(used)
        try:
            hidden = body_of(self.network)(**batch.inputs, use_cache=False)[0].flatten(0, 1)
        finally:
            USED_POSITIONS.reset(token)
        head: Any = self.network.get_output_embeddings()
        # In place of the head's own forward, so that its hooks still run: ZeRO-3 gathers its weights in them.
        head.forward = lambda states: compute(states, head)
        try:
            return cast(Tensor, head(hidden.index_select(0, batch.positions)))
        finally:
            del head.forward


def abridged(row: EncodedRow, tokens: int = _TRIAL_TOKENS) -> EncodedRow:
    """That many tokens around its first target. A row with images keeps all, and loses only its later targets.

    A trial pass runs the model's own code, whose logits for a long row would set the peak.
    """
    start = max(0, min(int(row.learned.argmax()) - tokens // 2, len(row.ids) - tokens))
    learned = row.learned & (np.arange(len(row.ids)) < start + tokens)
    kept = slice(None) if row.images else slice(start, start + tokens)
    return replace(row, ids=row.ids[kept], learned=learned[kept])


def _at_targets(logits: Tensor, batch: Batch) -> Tensor:
    if batch.image_tokens and logits.shape[:2] != batch.inputs["input_ids"].shape:
        raise TrainwrightError(
            "This model adds an image's tokens by itself, so its outputs are not those of the row. Choose another."
        )
    # A position may be shared, and plain indexing would add its gradients in no fixed order.
    return logits.flatten(0, 1).index_select(0, batch.positions).float()
