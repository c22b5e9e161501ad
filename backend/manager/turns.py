"""A turn on a device, for work that is not training: it waits for the runs, and makes way for the next one."""

import fcntl
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainwright.backend.errors import refusal
from trainwright.backend.manager.devices import CPU, devices_claimed, devices_in_use, turn_file
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.queue import dispatch
from trainwright.backend.preflight.machine import this_machine
from trainwright.backend.store.records import Compute

_POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Turn:
    root: Path
    device: str

    @property
    def environment(self) -> dict[str, str]:
        """For the process that does the work."""
        return {"CUDA_VISIBLE_DEVICES": "" if self.device == CPU else self.device}

    def is_wanted(self) -> bool:
        """Whether a run now wants the device. Ask about once a second, and leave when it does."""
        return self.device in devices_claimed(self.root)


@contextmanager
def device_turn(root: Path, give_up: Callable[[], bool] = lambda: False, cpu: bool = False) -> Iterator[Turn | None]:
    """Waits for one GPU, or for the cores if `cpu` or there is none. Yields None if `give_up` came true first."""
    machine = this_machine()
    gpus = [gpu.uuid for gpu in machine.gpus] if machine.torch_has_cuda and not cpu else []
    while not give_up():
        dispatch(root)  # A run whose supervisor has died holds nothing.
        with queue_lock(root):
            taken = devices_claimed(root) | devices_in_use(root).keys()
            device = next((device for device in gpus or [CPU] if device not in taken), None)
            if device:
                lock = turn_file(root, device).open("ab")
                if device != CPU:  # Cores can be shared for the moment that it takes to make way.
                    fcntl.flock(lock, fcntl.LOCK_SH)
        if device:
            try:
                with lock:
                    yield Turn(root, device)
            finally:
                dispatch(root)
            return
        time.sleep(_POLL_SECONDS)
    yield None


@contextmanager
def devices_now(root: Path, compute: Compute, share: bool) -> Iterator[list[str]]:
    """All the GPUs that a run would take, for a short while. Somebody is waiting for the answer, so this does not."""
    dispatch(root)
    with ExitStack() as held:
        held.callback(dispatch, root)
        with queue_lock(root):
            taken = devices_claimed(root) | devices_in_use(root).keys()
            devices = sorted(compute.gpus or [CPU], key=taken.__contains__)[: compute.processes]
            if taken.intersection(devices) and not share:
                message = "the devices are in use, which would spoil the figures. Try again later, or share them."
                raise refusal("compute.share_devices", message, "compute.share_devices=true")
            for device in devices:
                fcntl.flock(held.enter_context(turn_file(root, device).open("ab")), fcntl.LOCK_SH)
        yield devices if compute.gpus else []
