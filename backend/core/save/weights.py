"""A checkpoint's weights: which rank writes which file, and getting each file's tensors to that rank."""

import functools
import math
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from trainwright.backend.checkpoints.base.adapter import is_spare_copy
from trainwright.backend.checkpoints.verify.model_files import ADAPTER_FILE, WEIGHTS_FILE
from trainwright.backend.core.modeling.transformers_internals import revert_weight_conversion
from trainwright.backend.core.save.inheritance import SHARD_BYTES, Inheritance, inherited_tensors, read_inheritance
from trainwright.backend.core.strategies.base import Strategy, whole_size
from trainwright.backend.core.strategies.state import in_main_memory
from trainwright.backend.store.run_folder import RunFolder

LEAST_SHARD_BYTES = 256 << 20
"""A model is not cut finer than this just to give each rank a file."""

Tensors = dict[str, Tensor]


@dataclass
class Shard:
    file: str = ""
    rank: int = 0
    """The one that writes it."""
    own: list[str] = field(default_factory=list)
    """The model's tensors, by the model's names."""
    dropped: list[str] = field(default_factory=list)
    """The base's tensors that loading drops."""
    nbytes: int = 0


@dataclass(frozen=True)
class Contents:
    """Of one file, by the stored names."""

    own: Tensors
    added: Tensors
    """What is stored beyond the model's own values: copies, and what loading drops."""


class Weights(ABC):
    def __init__(self, strategy: Strategy, live: Tensors, inheritance: Inheritance) -> None:
        self._strategy, self._live, self.inheritance = strategy, live, inheritance
        self.values = sum(map(whole_size, live.values()))

    @abstractmethod
    def shards(self, staged: bool) -> list[Shard]:
        """The same on every rank."""

    @abstractmethod
    def _completing(self, shard: Shard, tensors: Tensors) -> Callable[[], Contents]: ...

    def staged_bytes(self) -> int:
        mine = (shard for shard in self.shards(staged=True) if shard.rank == self._strategy.group.rank)
        return sum(self._bytes(name) for shard in mine for name in shard.own)

    def gather(self, staged: bool, take: Callable[[str, Callable[[], Contents]], None]) -> None:
        """Every rank must call this together. `take` gets each of this rank's files, and what completes its contents.

        That needs neither the device nor another rank. Unless `staged`, it must be done before training goes on.
        """
        by_rank = defaultdict(list)
        for shard in self.shards(staged):
            by_rank[shard.rank].append(shard)
        for at_once in zip_longest(*by_rank.values()):
            shards = {shard.rank: shard for shard in at_once if shard}
            tensors = self._gathered(shards, staged)
            if mine := shards.get(self._strategy.group.rank):
                take(mine.file, self._completing(mine, tensors))
            del tensors

    def _gathered(self, shards: dict[int, Shard], snapshot: bool) -> Tensors:
        """A copy off the device holds up the next collective, so the ranks take theirs in the same turns.

        In a turn, each keeps no more on its device than the size of the largest tensor.
        """
        strategy, queues = self._strategy, {rank: deque(shard.own) for rank, shard in shards.items()}
        most = max((self._bytes(name) for shard in shards.values() for name in shard.own), default=0)
        gathered: Tensors = {}
        while any(queues.values()):
            held = {}
            for rank, queue in queues.items():
                room = most
                while queue and (room := room - self._bytes(queue[0])) >= 0:
                    name = queue.popleft()
                    if rank == strategy.group.rank:
                        held[name] = strategy.whole(self._live[name])
                    else:
                        strategy.whole(self._live[name])
            gathered |= {name: in_main_memory(held.pop(name), snapshot) for name in list(held)}
        return gathered

    def _bytes(self, name: str) -> int:
        return whole_size(self._live[name]) * self._live[name].element_size()


def weights_of(run: RunFolder, strategy: Strategy, network: PreTrainedModel) -> Weights:
    """Every rank must call this together."""
    return (_Adapter if strategy.spec.recipe.adapter else _WholeModel)(run, strategy, network)


class _Adapter(Weights):
    """One file, as peft expects."""

    def __init__(self, run: RunFolder, strategy: Strategy, network: PreTrainedModel) -> None:
        inheritance = read_inheritance(run) if strategy.group.rank == 0 else Inheritance()
        super().__init__(strategy, _adapter_tensors(strategy, network), inheritance)
        self._embeddings = _embedding_names(strategy, network)

    def shards(self, staged: bool) -> list[Shard]:
        return [Shard(ADAPTER_FILE, own=list(self._live))]

    def _completing(self, shard: Shard, tensors: Tensors) -> Callable[[], Contents]:
        from peft import get_peft_model_state_dict

        named = get_peft_model_state_dict(self._strategy.model, tensors, save_embedding_layers=False)
        # peft leaves out the base model's own tensors.
        named |= {name: tensors[name] for name in self._embeddings if name in tensors}
        return functools.partial(Contents, named, {})


class _WholeModel(Weights):
    def __init__(self, run: RunFolder, strategy: Strategy, network: PreTrainedModel) -> None:
        self._run, self._network, live = run, network, _distinct_tensors(network)
        # From the rank that wrote them down, since another node's view of a shared disk can lag.
        known: list[Any] = [_read_base(run, network, live) if strategy.group.rank == 0 else None]
        dist.broadcast_object_list(known)
        inheritance, self._inherited, self._dropped = known[0]
        super().__init__(strategy, live, inheritance)
        self._tied = _tied_in_base(network, inheritance)

    def shards(self, staged: bool) -> list[Shard]:
        # Converting tensors to their published names can join those of neighbouring layers, as in a fused QKV.
        modules = (list(names) for _, names in groupby(self._live, lambda name: name.split(".")[:-2] or name))
        pieces = [Shard(own=names, nbytes=sum(map(self._stored_bytes, names))) for names in modules]
        pieces += [Shard(dropped=[name], nbytes=nbytes) for name, nbytes in self._dropped.items()]
        ranks, processes = self._strategy.group.size, self._strategy.spec.compute.processes
        # Without staging, each rank of a node holds one shard at a time, and together they hold about one full one.
        most = SHARD_BYTES if staged else min(SHARD_BYTES, max(LEAST_SHARD_BYTES, SHARD_BYTES // processes))
        return share_out(pieces, ranks, most)

    def _stored_bytes(self, name: str) -> int:
        return self._bytes(name) * (1 + len(self._tied.get(name, ())))

    def _completing(self, shard: Shard, tensors: Tensors) -> Callable[[], Contents]:
        return functools.partial(self._contents, shard, tensors)

    def _contents(self, shard: Shard, tensors: Tensors) -> Contents:
        own = _as_stored(self._network, tensors, self.inheritance)
        frozen = own.keys() & self.inheritance.places & self._inherited
        inherited = inherited_tensors(self._run) if frozen or shard.dropped else {}
        own |= {name: inherited[name] for name in frozen}
        copies = {twin: tensors[name] for name in tensors.keys() & self._tied for twin in self._tied[name]}
        added = _as_stored(self._network, copies, self.inheritance) | {name: inherited[name] for name in shard.dropped}
        return Contents(own, {name: tensor for name, tensor in added.items() if name not in own})


def share_out(pieces: list[Shard], ranks: int, most_bytes: int) -> list[Shard]:
    """Joins neighbouring pieces into files of about one size, as many for each rank."""
    total = sum(piece.nbytes for piece in pieces)
    fewest = math.ceil(total / most_bytes)
    count = max(fewest, min(math.ceil(fewest / ranks) * ranks, total // LEAST_SHARD_BYTES))
    joined, before = defaultdict[int, Shard](Shard), 0
    for piece in pieces:
        shard = joined[min(count - 1, (before + piece.nbytes // 2) * count // total)]
        shard.own += piece.own
        shard.dropped += piece.dropped
        shard.nbytes += piece.nbytes
        before += piece.nbytes
    shards, loads = list(joined.values()), [0] * ranks
    for number, shard in enumerate(shards, 1):
        shard.file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS_FILE
    for shard in sorted(shards, key=lambda shard: -shard.nbytes):
        shard.rank = loads.index(min(loads))
        loads[shard.rank] += shard.nbytes
    return shards


def _read_base(run: RunFolder, network: PreTrainedModel, live: Tensors) -> tuple[Inheritance, set[str], dict[str, int]]:
    """Also the names of the tensors that are taken from the base, and the bytes of those that the model lacks."""
    inheritance, inherited = read_inheritance(run), inherited_tensors(run)
    dropped = {name: tensor.nbytes for name, tensor in inherited.items() if name not in inheritance.places}
    if dropped:  # One of the model's own may be stored under the same name, and in another rank's file.
        outline = {
            name: torch.empty(getattr(tensor, "ds_shape", tensor.shape), dtype=tensor.dtype, device="meta")
            for name, tensor in live.items()
        }
        for name in _as_stored(network, outline, inheritance):
            dropped.pop(name, None)
    return inheritance, set(inherited), dropped


def _adapter_tensors(strategy: Strategy, network: PreTrainedModel) -> Tensors:
    """What was trained; and embeddings that were given more rows, since the base model lacks those."""
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    grown = [layer.weight for layer in layers if layer is not None and hasattr(network, "embeddings_were_added")]
    named = strategy.model.named_parameters(remove_duplicate=False)
    return {name: value for name, value in named if value.requires_grad or any(value is weight for weight in grown)}


def _embedding_names(strategy: Strategy, network: PreTrainedModel) -> list[str]:
    """Every name of the input embeddings and the output head, which an adapter holds if they grew or were trained."""
    layers = (network.get_input_embeddings(), network.get_output_embeddings())
    own = {id(getattr(layer, part, None)) for layer in layers for part in ("weight", "bias")}
    named = strategy.model.named_parameters(remove_duplicate=False)
    return [name for name, value in named if id(value) in own and not is_spare_copy(name)]


def _distinct_tensors(network: PreTrainedModel) -> Tensors:
    """Tied weights once. They are told by being one object, since sharing memory does not make two weights one."""
    first: dict[int, tuple[str, Tensor]] = {}
    state = network.state_dict(keep_vars=True)
    followers = getattr(network, "all_tied_weights_keys", None) or {}
    for name in sorted(state, key=lambda name: name in followers):
        first.setdefault(id(state[name]), (name, state[name]))
    return dict(first.values())


def _tied_in_base(network: PreTrainedModel, inheritance: Inheritance) -> dict[str, list[str]]:
    """For each of the model's tensors, its other names under which the base stores it too."""
    first = {id(tensor): name for name, tensor in _distinct_tensors(network).items()}
    stored, tied = set(inheritance.places.values()), defaultdict(list)
    for name, tensor in network.state_dict(keep_vars=True).items():
        if name in stored and first.get(id(tensor), name) != name:
            tied[first[id(tensor)]].append(name)
    return tied


def _as_stored(network: PreTrainedModel, tensors: Tensors, inheritance: Inheritance) -> Tensors:
    """Under the base's names. transformers undoes what it converted in loading, but not a prefix that it added."""
    names, prefix = inheritance.places, f"{network.base_model_prefix}."
    by_place = {place: name for name, place in names.items()}
    stored = {}
    for name, tensor in revert_weight_conversion(network, tensors).items():
        known = (each for each in (name, name.removeprefix(prefix), prefix + name) if each in names)
        is_own = tensor is tensors.get(name)
        stored[next(known, by_place.get(name, name) if is_own else name)] = tensor
    return stored
