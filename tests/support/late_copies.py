"""The simulated GPU has no streams. Here the offloader's own is as slow as CUDA allows, and its memory is watched."""

import json
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from trainwright.backend.core.train import offloading
from trainwright.backend.core.train.activations import always_tiled
from trainwright.backend.core.train.loop import Loop


class _Streams:
    """A copy happens only once the computing stream waits for it, and until then its target holds NaN."""

    def __init__(self):
        self.queued, self.on_device, self.pages, self.most = [], [], set(), 0
        self.is_behind_compute = False

    def side_waits(self, _):
        self.is_behind_compute = True

    def compute_waits(self, _):
        for target, source, memory in self.queued:
            assert not memory.expired(), "the allocator got memory back that a copy had yet to use"
            target().copy_(source(), non_blocking=True)
        self.queued.clear()

    @contextmanager
    def on_the_side(self, _):
        assert self.is_behind_compute, "a copy could overtake the work that comes before it"
        with patch.object(torch.Tensor, "copy_", lambda *tensors, non_blocking: self._queue(*tensors, non_blocking)):
            yield
        self.is_behind_compute = False

    def _queue(self, target, source, non_blocking):
        assert non_blocking
        part, page = (target, source) if target.is_cuda else (source, target)
        memory, place = StorageWeakRef(part.untyped_storage()), (part.storage_offset(), part.shape)
        dtype, device = part.dtype, part.device

        def revived():
            """A queued copy does not keep its memory alive."""
            storage = torch.UntypedStorage._new_with_weak_ptr(memory.cdata)
            return torch.empty(0, dtype=dtype, device=device).set_(storage, *place)

        target.fill_(torch.nan)
        self.queued.append((revived, lambda: page, memory) if target.is_cuda else (lambda: page, revived, memory))
        self.pages.add(page.data_ptr())
        self.on_device = [each for each in {*self.on_device, memory} if not each.expired()]
        self.most = max(self.most, len(self.on_device)) if target.is_cuda else self.most


@contextmanager
def late_copies():
    streams, real = _Streams(), Loop.train
    cuda = SimpleNamespace(
        Stream=lambda _: SimpleNamespace(wait_stream=streams.side_waits),
        current_stream=lambda _: SimpleNamespace(wait_stream=streams.compute_waits),
        stream=streams.on_the_side,
    )

    def train(loop):
        streams.pages.clear()
        real(loop)
        seen = {"most on the device": streams.most, "pages": len(streams.pages)}
        (loop.run.path / "copies.json").write_text(json.dumps(seen))

    with ExitStack() as stack:
        stack.enter_context(patch.object(offloading, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda})))
        stack.enter_context(patch.object(offloading, "OFFLOAD_PAGE_BYTES", 2048))
        stack.enter_context(always_tiled())  # No row here is as long as a GPU's tile.
        stack.enter_context(patch.object(Loop, "train", train))
        yield
