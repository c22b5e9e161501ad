"""What `torch.cuda` and `torch.distributed` say of the simulated GPU."""

import ctypes
import os
import sys
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
import torch.distributed as dist

NAME = "Simulated GPU"
_device = None
gpu_generator = torch.Generator().manual_seed(1)


def waits():
    """How often the host has waited for the device."""
    return _device.add_waits(0)


@contextmanager
def waits_put_back():
    """For the simulation's own copies, which a GPU would not make."""
    before = waits()
    yield
    _device.add_waits(before - waits())


class Event:
    def __init__(self, *_, **__):
        self.time = 0.0

    def record(self, *_):
        self.time = time.perf_counter()
        return self

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)

    def query(self):
        return True

    def wait(self, *_):
        pass

    def synchronize(self):
        _device.add_waits(1)


class Stream(torch.Stream):
    def __new__(cls, *_, **__):
        return super().__new__(cls, torch.device("cuda", _device.get_device()))

    def __init__(self, *_, **__):
        pass

    def record_event(self, event=None):
        return (event or Event()).record()

    def query(self):
        return True

    def wait_event(self, _):
        pass

    wait_stream = wait_event


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _device.get_device() if index is None else index


def _exchange(index):
    before = _device.get_device()
    if index >= 0:
        _device.set_device(index)
    return before


def install(device, capability):
    global _device
    _device, count = device, os.environ.get("CUDA_VISIBLE_DEVICES", "0").count(",") + 1
    device.add_waits.argtypes, device.add_waits.restype = [ctypes.c_long], ctypes.c_long
    device.resize_storage.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    device.install(count)
    properties = SimpleNamespace(
        name=NAME,
        major=capability[0],
        minor=capability[1],
        total_memory=80 << 30,
        multi_processor_count=4,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
    )
    vars(torch.cuda).update(
        # bitsandbytes would load CUDA's own library. Its layers still take their CUDA branches, on its torch kernels.
        is_available=lambda: not sys._getframe(1).f_globals["__name__"].startswith("bitsandbytes"),
        _lazy_init=lambda: None,
        _initialized=True,
        device_count=lambda: count,
        current_device=lambda: device.get_device(),
        set_device=lambda chosen: device.set_device(_index(chosen)),
        _exchange_device=_exchange,
        _maybe_exchange_device=_exchange,
        get_device_properties=lambda *_: properties,
        is_bf16_supported=lambda *_, **__: capability >= (8, 0),
        synchronize=lambda *_: device.add_waits(1),
        Event=Event,
        Stream=Stream,
        current_stream=Stream,
        stream=lambda _: nullcontext(),
        is_current_stream_capturing=lambda: False,
        empty_cache=lambda: None,
        reset_peak_memory_stats=lambda *_: None,
        max_memory_reserved=lambda *_: 0,
        mem_get_info=lambda *_: (80 << 30, 80 << 30),
        memory_reserved=lambda *_: 0,
        memory_allocated=lambda *_: 0,
        # For `normal_` and `uniform_`. Its dropout draws from the CPU's generator.
        manual_seed=lambda seed: gpu_generator.manual_seed(int(seed) ^ 1),
        manual_seed_all=lambda seed: gpu_generator.manual_seed(int(seed) ^ 1),
        get_rng_state=lambda *_: gpu_generator.get_state(),
        set_rng_state=lambda state, *_: gpu_generator.set_state(state),
    )

    torch.backends.cudnn.version = lambda: 91900

    def resize(storage, size, own=torch.UntypedStorage.resize_):
        return (device.resize_storage(storage._cdata, size), storage)[1] if storage.is_cuda else own(storage, size)

    def clone(storage, own=torch.UntypedStorage.clone):
        """For `deepcopy`. A build without CUDA has no constructor for a storage there."""
        if not storage.is_cuda:
            return own(storage)
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()

    def join(backend, *arguments, device_id=None, own=dist.init_process_group, **options):
        return own("gloo" if backend == "nccl" else backend, *arguments, **options)

    torch.UntypedStorage.resize_, torch.UntypedStorage.clone, dist.init_process_group = resize, clone, join
