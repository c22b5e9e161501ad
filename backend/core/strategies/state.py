"""A rank's share of the optimizer state on its way to disk. Planning it takes every rank; writing it takes no other."""

import copy
import dataclasses
import io
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

CreateFile = Callable[[Path], AbstractContextManager[Any]]
"""Opens a new binary file."""


def in_main_memory(tensor: Tensor, snapshot: bool) -> Tensor:
    """A `snapshot` shares no memory with the tensor, even if that lies in main memory already."""
    return tensor.detach().to("cpu", copy=snapshot, memory_format=torch.contiguous_format).contiguous()


def is_alone() -> bool:
    """Then a checkpoint's plan must not go through gloo. Its thread would start OpenMP threads of its own to copy it,
    and with more of those than cores, all of them sleep between operators: a CPU's steps take half as long again.
    """
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # What torch says of `no_dist`.
    return not dist.is_initialized() or dist.get_world_size() == 1


class StateShare(ABC):
    """Until it is staged, it refers to the optimizer's own tensors."""

    nbytes: int

    @abstractmethod
    def stage(self) -> None:
        """Copy it to main memory, so that training can go on."""

    @abstractmethod
    def write(self, create: CreateFile) -> bytes:
        """Returns a receipt for `finish`."""

    @abstractmethod
    def finish(self, receipts: list[bytes]) -> None:
        """For rank 0, once all ranks have written."""


class DistributedState(StateShare):
    """A torch distributed checkpoint. What several ranks hold, torch shares out among them.

    torch's own `async_save` would copy each replica on every rank, and needs a second process group.
    """

    def __init__(self, state: dict[str, Any], folder: Path) -> None:
        self._folder, self._planner, self._planned = folder, _StagingPlanner(), _PlanningWriter(folder)
        save(state, storage_writer=self._planned, planner=self._planner, no_dist=is_alone())
        self.nbytes = sum(item.tensor_storage_size() or 0 for item in self._planned.plan.items)

    def stage(self) -> None:
        self._planner.stage(self._planned.plan.items)

    def write(self, create: CreateFile) -> bytes:
        plan, results = self._planned.plan, []
        writer = FileSystemWriter(self._folder, sync_files=False, per_thread_copy_ahead=0)
        with ExitStack() as files:
            writer.fs = _Appending(lambda path: files.enter_context(create(path)))
            # One at a time, since the writer keeps all that it is given in main memory until it is done.
            for item in plan.items:
                results += writer.write_data(dataclasses.replace(plan, items=[item]), self._planner).wait()
        return pickle.dumps(results)

    def finish(self, receipts: list[bytes]) -> None:
        FileSystemWriter(self._folder, sync_files=False).finish(self._planned.metadata, [*map(pickle.loads, receipts)])


class _PlanningWriter(FileSystemWriter):
    """Notes what it is told to write."""

    plan: SavePlan
    metadata: Metadata

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        self.plan = plan
        nothing: Future[list[WriteResult]] = Future()
        nothing.set_result([])
        return nothing

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        self.metadata = metadata


class _StagingPlanner(DefaultSavePlanner):
    _staged: dict[MetadataIndex, Tensor | io.BytesIO] | None = None

    def stage(self, items: list[WriteItem]) -> None:
        live = {item.index: self.resolve_data(item) for item in items}
        self._staged = {
            index: in_main_memory(value, snapshot=True) if isinstance(value, Tensor) else value
            for index, value in live.items()
        }

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return super().resolve_data(write_item) if self._staged is None else self._staged.pop(write_item.index)


class _Appending(FileSystem):
    """A file that is created again goes on where it was."""

    def __init__(self, create: Callable[[Path], Any]) -> None:
        self._create, self._streams = create, dict[Path, Any]()

    def create_stream(self, path: Any, mode: str) -> Any:
        if path not in self._streams:
            self._streams[path] = self._create(path)
        return nullcontext(self._streams[path])


class PickledState(StateShare):
    """Files of `torch.save`, by their paths."""

    def __init__(self, files: dict[Path, Any]) -> None:
        self._files = files
        self.nbytes = sum(tensor.nbytes for tensor in _tensors_in(files).values())

    def stage(self) -> None:
        copies = {key: in_main_memory(tensor, snapshot=True) for key, tensor in _tensors_in(self._files).items()}
        self._files = copy.deepcopy(self._files, copies)

    def write(self, create: CreateFile) -> bytes:
        while self._files:
            path, content = self._files.popitem()
            with create(path) as file:
                torch.save(content, file)
        return b""

    def finish(self, receipts: list[bytes]) -> None:
        pass


def _tensors_in(value: Any) -> dict[int, Any]:
    """By their ids."""
    if isinstance(value, Tensor):
        return {id(value): value}
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {key: tensor for member in members for key, tensor in _tensors_in(member).items()}
