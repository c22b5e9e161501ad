"""Generation for many prompts, in batches that give each the answer that it has alone."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from trainwright.backend.core.batching.collators import Ids
from trainwright.backend.core.batching.packed_attention import ROW_ATTENTION
from trainwright.backend.core.device import Group, device_fault, is_out_of_memory
from trainwright.backend.core.modeling.classes import caps_attention
from trainwright.backend.core.modeling.decoding import CacheSize, Decoder
from trainwright.backend.core.modeling.rope import rope_limit
from trainwright.backend.core.modeling.transformers_internals import attention_of, supports_sdpa
from trainwright.backend.core.tasks.base import Task
from trainwright.backend.core.tasks.generation.sampler import Sampler, Seed
from trainwright.backend.data.images import RowImage
from trainwright.backend.data.tokenize.encoding import EncodedRow
from trainwright.backend.store.records import PROMPT_TOKENS, SAMPLED_ROWS, cache_budget
from trainwright.backend.telemetry.limits import memories

_TOKENS_PER_PASS = {"cpu": 32, "cuda": 256}
"""About so many take as long as one more pass through the weights. More padding than that earns another batch."""
_PROOF_LENGTHS, _PROOF_ROOMS = (5, 23, 12), (1, 3, 3)


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    room: int
    """The most new tokens."""
    images: Sequence[RowImage] = ()
    seed: Seed = ()
    """For a sample."""


@dataclass(frozen=True)
class _Batching:
    """What a model was shown to bear, with each row's logits unchanged, and what its cache takes."""

    together: bool = True
    padded: bool = True
    sheds_rows: bool = True
    cache: CacheSize = field(default_factory=CacheSize)


_ALONE = _Batching(together=False, padded=False, sheds_rows=False)
_BEST_FIRST = [_Batching(True, padded, sheds_rows) for padded in (True, False) for sheds_rows in (True, False)]
_proved: WeakKeyDictionary[nn.Module, dict[bool, _Batching]] = WeakKeyDictionary()
"""For prompts with images, and for those without."""


@contextmanager
def generating(network: PreTrainedModel, attention: str = "eager") -> Iterator[None]:
    """The fast paths and the chosen kernel are for training's shapes, so the model's own code runs meanwhile.

    `attention` is what takes the place of padding-free attention.
    """
    unpadded = attention_of(network) == ROW_ATTENTION
    compiled = any(hasattr(module, "is_compiled") for module in network.modules())
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if unpadded:
        network.set_attn_implementation(attention)
    try:
        with sdpa_kernel(kernels), torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            yield
    finally:
        if unpadded:
            network.set_attn_implementation(ROW_ATTENTION)


def positions_of(network: Any) -> float:
    """The most tokens in a sequence. MPT has a name of its own for that."""
    text = network.config.get_text_config(decoder=True)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    return limit if limit and limit > 0 else math.inf


def stop_tokens(task: Task) -> set[int]:
    """The model's own, and the one that the run teaches."""
    own: Any = task.network.generation_config.eos_token_id if task.network.can_generate() else None
    own = task.tokenizer.eos_token_id if own is None else own
    return {
        each
        for each in (*(own if isinstance(own, list) else [own]), task.spec.recipe.stop_token_id)
        if each is not None
    }


def generate(
    task: Task, prompts: Sequence[Prompt], on_done: Callable[[list[int]], None], sampler: Sampler | None = None
) -> list[list[int]]:
    """Each prompt's new tokens, with the one that stopped it. Every rank must call this together, and gets them all.

    `on_done` is given the numbers of the prompts that each batch has finished. Without a `sampler` it is greedy.
    """
    if not prompts:
        return []
    written: dict[int, list[int]] = {}
    # Eager attention holds a score for each pair of a prompt's tokens, and copies the cache for each group of heads.
    is_eager = task.spec.config.compute.attention == "eager" or caps_attention(task.network.config)
    with (
        generating(task.network, "sdpa" if supports_sdpa(task.network) and not is_eager else "eager"),
        task.strategy.evaluating(),
    ):
        for with_images in (False, True):
            if some := {number: each for number, each in enumerate(prompts) if bool(each.images) == with_images}:
                for done in _Generation(task, some, sampler).batches():
                    written |= done
                    on_done(list(done))
    return [written[number] for number in range(len(prompts))]


class _Generation:
    """Every rank derives the same batches, and takes its share of each."""

    def __init__(self, task: Task, prompts: dict[int, Prompt], sampler: Sampler | None) -> None:
        self._sampler, self._copies = sampler, sampler.settings.generations if sampler else 1
        """So many prompts in a row are the same."""
        self._task, self._network, self._group, self._prompts = task, task.network, task.group, prompts
        compute, self._stops = task.spec.compute, stop_tokens(task)
        self._in_step = task.group.size > 1 and compute.shards > 1 and compute.strategy != "zero2"
        self._has_encoder = bool(self._network.config.is_encoder_decoder)
        self._widest = min(positions_of(self._network), rope_limit(self._network) or math.inf)
        """Past this, a model may act on a padded batch's width, in place of each row's own length."""
        self._most_rows = SAMPLED_ROWS[task.group.device.type]
        # A sharded model cannot halve a batch that ran out of memory. Its restart halves the micro-batch.
        self._most_tokens = 8 * compute.micro_batch_tokens if self._in_step else math.inf
        self._cache_bytes = _cache_bytes(task.group)

    def batches(self) -> Iterator[dict[int, list[int]]]:
        batching = self._batching() if len(self._prompts) > 1 else _ALONE
        waiting = list(self._prompts)
        while waiting:
            # Longest first, so that a batch that is too large for the memory shows at once.
            queue, waiting = deque(sorted(waiting, key=lambda number: -len(self._prompts[number].ids))), []
            while queue:
                shares = self._take(queue, batching)
                if (written := self._gathered(shares, batching)) is None:
                    self._most_rows = (max(map(len, shares)) + 1) // 2
                    queue.extendleft(reversed([number for share in shares for number in share]))
                    continue
                done = {number: ids for number, ids in written.items() if self._is_whole(number, ids)}
                waiting += [number for number in written if number not in done]
                yield done
            batching = replace(batching, padded=False)  # For those that ran into `_widest`.

    def _is_whole(self, number: int, written: list[int]) -> bool:
        return len(written) == self._prompts[number].room or written[-1] in self._stops

    def _take(self, queue: deque[int], batching: _Batching) -> list[list[int]]:
        """A batch for each rank. Those of ranks that share a model are parts of one, so that they have one width."""
        ranks = self._group.size
        rounds = -(-len(queue) // (self._whole_groups(self._most_rows) * ranks))
        rows = -(-len(queue) // (rounds * ranks)) if batching.together else 1
        rows = min(self._most_rows, rows + -rows % self._copies) if rows > self._copies else rows
        if not self._in_step:
            return [self._batch(queue, batching, rows, 1) for _ in range(ranks)]
        batch = self._batch(queue, batching, rows, ranks)
        return [share.tolist() for share in np.array_split(batch, ranks)]

    def _whole_groups(self, rows: int) -> int:
        return rows - rows % self._copies or rows

    def _batch(self, queue: deque[int], batching: _Batching, rows: int, ranks: int) -> list[int]:
        if not queue:
            return []
        batch = [queue.popleft()]
        width, room = len(self._prompts[batch[0]].ids), self._prompts[batch[0]].room
        pads = batching.padded and (self._has_encoder or width < self._widest)
        device, cache, length = self._group.device.type, batching.cache, width + room
        in_memory = self._cache_bytes // max(1, cache.per_row + length * cache.per_token)
        prompts = max(1, PROMPT_TOKENS[device] // width) * (self._copies if batching.sheds_rows else 1)
        rows = ranks * self._whole_groups(int(max(1, min(rows, in_memory, prompts, self._most_tokens / length))))
        padding = ranks * room * _TOKENS_PER_PASS[device] if pads else 0
        while queue and len(batch) < rows and (padding := padding - width + len(self._prompts[queue[0]].ids)) >= 0:
            batch.append(queue.popleft())
        return batch

    def _gathered(self, shares: list[list[int]], batching: _Batching) -> dict[int, list[int]] | None:
        """None if a rank ran out of memory, and the batches can be smaller."""
        numbers, mine = [number for share in shares for number in share], shares[self._group.rank]
        # Each row's count of tokens comes before them. Its absence tells the others of a failure.
        table = np.zeros((len(numbers), 1 + max(self._prompts[number].room for number in numbers)), np.int64)
        for number in numbers if self._sampler else ():  # An earlier try may have been on this rank.
            cast(Sampler, self._sampler).log_probabilities.pop(number, None)
        try:
            written = self._decoded(mine, numbers if self._in_step else mine, batching) if mine or self._in_step else []
        except (RuntimeError, MemoryError) as error:
            # The other ranks of a sharded model wait inside a forward pass, so only a restart helps there.
            if self._in_step or len(mine) < 2 or not is_out_of_memory(error):
                raise
            written = []
        for number, ids in zip(mine, written, strict=False):
            table[numbers.index(number), : 1 + len(ids)] = len(ids), *ids
        if self._group.size > 1:
            table = self._group.sum_in_place(self._group.upload(table)).cpu().numpy()
        if not table[:, 0].all():
            return None
        return {number: line[1 : 1 + line[0]].tolist() for number, line in zip(numbers, table, strict=True)}

    def _decoded(self, mine: list[int], batch: list[int], batching: _Batching) -> list[list[int]]:
        """A rank with no rows of its own decodes the batch's first, to keep in step."""
        prompts = [self._prompts[number] for number in mine or batch[:1]]
        lengths = {len(self._prompts[number].ids) for number in batch}
        most = self._widest - max(lengths) if len(lengths) > 1 and not self._has_encoder else math.inf
        rooms = [int(min(each.room, most)) for each in prompts]
        decoder = Decoder(rooms, self._stops, batching.sheds_rows, self._goes_on)
        if self._sampler:
            decoder.choose = self._sampler.chooser(mine, [each.seed for each in prompts])
            # It takes the same operation on the cache as leaving a batch does.
            if batching.sheds_rows:
                distinct = {each.ids.tobytes(): each for each in prompts}
                places = {key: at for at, key in enumerate(distinct)}
                decoder.sources = self._group.upload_indices([places[each.ids.tobytes()] for each in prompts])
                prompts = list(distinct.values())
        self._run(decoder, prompts, max(lengths))
        if self._sampler:
            self._sampler.unasked.update(decoder.processors)
        return decoder.written

    def _goes_on(self, is_unfinished: bool) -> bool:
        self._task.beat()
        return self._group.sum(is_unfinished)[0] > 0 if self._in_step else is_unfinished

    def _run(self, decoder: Decoder, prompts: Sequence[Prompt], width: int) -> None:
        ids, mask = np.zeros((2, len(prompts), width), np.int64)
        for row, prompt in enumerate(prompts):
            span = slice(len(prompt.ids)) if self._has_encoder else slice(width - len(prompt.ids), width)
            ids[row, span], mask[row, span] = prompt.ids, 1
        inputs = self._group.upload_all(input_ids=ids, attention_mask=mask)
        if images := self._task.images:
            lines = zip(ids.astype(np.int32), prompts, strict=True)
            inputs |= images.inputs(
                [EncodedRow(line, np.zeros(width, np.bool_), images=each.images) for line, each in lines]
            )
        self._task.strategy.forward(partial(decoder.run, self._network, inputs))

    def _batching(self) -> _Batching:
        """Padding reaches the state of some recurrent models, and the positions of others. So it is tried."""
        shortest = sorted(self._prompts.values(), key=lambda each: len(each.ids))
        known, with_images = _proved.setdefault(self._network, {}), bool(shortest[0].images)
        if with_images not in known:
            trials = self._trial_prompts(shortest)
            alone, cache = self._alone(trials)
            best = next((each for each in _BEST_FIRST if self._bears(each, trials, alone)), _ALONE)
            known[with_images] = replace(best, cache=cache)
        return known[with_images]

    def _trial_prompts(self, shortest: list[Prompt]) -> list[Prompt]:
        """Real tokens, at three lengths. The first finishes early, and so leaves the batch."""
        if shortest[0].images:
            chosen = [shortest[0], shortest[len(shortest) // 2], shortest[1]]
        else:
            ids = np.concatenate([each.ids[::-1] for each in shortest[:3]])
            lengths = [int(min(length, max(1, self._widest - 4))) for length in _PROOF_LENGTHS]
            chosen = [Prompt(np.resize(np.roll(ids, -length), length), 0) for length in lengths]
        return [replace(each, room=room) for each, room in zip(chosen, _PROOF_ROOMS, strict=True)]

    def _bears(self, batching: _Batching, trials: list[Prompt], alone: Tensor) -> bool:
        try:
            if not batching.padded:  # Text is cut to one length, and a row with images is put beside itself.
                first = trials[0]
                trials = [replace(first if first.images else each, room=each.room) for each in trials]
                trials = [replace(each, ids=np.resize(each.ids, len(first.ids))) for each in trials]
                alone = self._alone(trials)[0]
            found, wanted = self._logits(trials, batching)[0], alone
        except Exception as error:  # A model's own code can fail in any way.
            if (self._in_step and is_out_of_memory(error)) or device_fault(error, self._group.device):
                raise
            agrees = False
        else:
            # A model may rule tokens out with an infinite or huge logit, which would drown the others.
            found, wanted = (each.where((found.abs() < 1e4) | (wanted.abs() < 1e4), 0) for each in (found, wanted))
            errors = (found - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-12)
            spec = self._task.spec
            is_exact = spec.compute.precision == "fp32" and spec.config.model.quantize == "none"
            # In 16 bits, rounding can send one token to another expert.
            agrees = bool(errors.max() < 1e-4 if is_exact else errors.median() < 0.05)
        return self._group.sum(not agrees)[0] == 0 if self._group.size > 1 else agrees

    def _alone(self, prompts: list[Prompt]) -> tuple[Tensor, CacheSize]:
        logits, sizes = zip(*(self._logits([each], _ALONE) for each in prompts), strict=True)
        return torch.cat(logits), sizes[0]

    def _logits(self, prompts: list[Prompt], batching: _Batching) -> tuple[Tensor, CacheSize]:
        """Of each prompt at each of its steps. It is fed fixed tokens, so that rounding cannot change its path."""
        seen: list[list[Tensor]] = [[] for _ in prompts]
        fed = [int(each.ids[-1]) for each in prompts]

        def note(logits: Tensor, rows: list[int]) -> Tensor:
            self._task.beat()
            for row, line in zip(rows, logits, strict=True):
                seen[row].append(line)
            return self._group.upload_indices([fed[row] for row in rows])

        decoder = Decoder([each.room for each in prompts], (), batching.sheds_rows, choose=note)
        self._run(decoder, prompts, max(len(each.ids) for each in prompts))
        wanted = [line for lines, each in zip(seen, prompts, strict=True) for line in lines[: each.room]]
        return torch.stack(wanted), decoder.cache_size


def _cache_bytes(group: Group) -> int:
    """That of the rank with the least memory, since all must plan the same batches."""
    shares = [0.0] * group.size
    if group.device.type == "cuda":
        total = torch.cuda.get_device_properties(group.device).total_memory
    else:
        total = min(each.total_bytes for each in memories())
    shares[group.rank] = cache_budget(group.device.type, total, group.size)
    return int(min(group.sum(*shares) if group.size > 1 else shares))
