"""The inputs of checkpointed blocks, kept in pinned main memory between the forward and the backward pass.

Copies run on a stream of their own, one at a time, each while a block computes. The host never waits. The computing
stream waits for a copy before it lets go of that copy's device memory, so the allocator needs no `record_stream`, and
the device never holds more than two of the inputs.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainwright.backend.core.monitor.observation import OFFLOAD_MARK
from trainwright.backend.errors import FixableError
from trainwright.backend.store.records import OFFLOAD_PAGE_BYTES


class _Offloaded:
    def __init__(self, states: Tensor, pages: list[Tensor], before: "weakref.ref[_Offloaded] | None") -> None:
        self.shape, self.dtype, self.pages = states.shape, states.dtype, pages
        self.on_device: Tensor | None = states
        self.before = before
        """The one that the backward pass needs after this, unless it has no use for it."""

    def pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each piece of the tensor on the device, with its place in main memory."""
        assert self.on_device is not None
        parts = self.on_device.view(-1).split(OFFLOAD_PAGE_BYTES // self.dtype.itemsize)
        return ((part, page.view(self.dtype)[: len(part)]) for part, page in zip(parts, self.pages, strict=True))


class Offloader:
    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._free_pages: list[Tensor] = []
        """Only the one stream uses them, so a page can be handed on while its last copy is still under way."""
        self._latest: weakref.ref[_Offloaded] | None = None
        self._in_flight: Tensor | None = None

    @contextmanager
    def taking(self, states: Tensor) -> Iterator[None]:
        """For one checkpoint. Its other arguments, such as masks and rotary tables, serve all blocks, and stay."""
        # Autograd keeps the hooks until the backward pass, so they must not refer to the tensor.
        wanted, version = (states.data_ptr(), states.shape), states._version

        def pack(tensor: Tensor) -> Tensor | _Offloaded:
            is_wanted = tensor.is_cuda and (tensor.data_ptr(), tensor.shape) == wanted
            return self._send(tensor.detach()) if is_wanted else tensor.detach()

        with saved_tensors_hooks(pack, lambda packed: packed if isinstance(packed, Tensor) else self._take(packed)):
            yield
        if states._version != version:  # Autograd does not look where there are hooks.
            raise FixableError(
                "This model's blocks change their input in place, so it cannot be copied while they run. Resume with "
                "compute.activation_offloading=false.",
                "compute.activation_offloading=false",
            )

    def _send(self, states: Tensor) -> _Offloaded:
        pages = [self._page() for _ in range(-(-states.nbytes // OFFLOAD_PAGE_BYTES))]
        saved = _Offloaded(states.contiguous(), pages, self._latest)
        weakref.finalize(saved, self._free_pages.extend, pages)
        if self._latest and (latest := self._latest()):
            latest.on_device = None  # The last block's stays, since the backward pass begins with it.
        self._latest = weakref.ref(saved)
        self._copy(saved, to_device=False)
        return saved

    def _page(self) -> Tensor:
        if self._free_pages:
            return self._free_pages.pop()
        return torch.empty(OFFLOAD_PAGE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _take(self, saved: _Offloaded) -> Tensor:
        self._fetch(saved)
        self._await_copy()
        states, saved.on_device = saved.on_device, None
        if saved.before and (following := saved.before()):
            self._fetch(following)
        assert states is not None
        return states

    def _fetch(self, saved: _Offloaded) -> None:
        if saved.on_device is None:
            saved.on_device = torch.empty(saved.shape, dtype=saved.dtype, device=self._device)
            self._copy(saved, to_device=True)

    def _copy(self, saved: _Offloaded, to_device: bool) -> None:
        self._await_copy()
        # The computing stream has yet to write the tensor, or to finish with the memory that it was given.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.profiler.record_function(OFFLOAD_MARK), torch.cuda.stream(self._stream):
            for part, page in saved.pieces():
                target, source = (part, page) if to_device else (page, part)
                target.copy_(source, non_blocking=True)
        self._in_flight = saved.on_device

    def _await_copy(self) -> None:
        if self._in_flight is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._in_flight = None
