"""A turn on a device, for work that is not training: it waits for the runs, and makes way for the next one."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainwright.backend.errors import refusal
from trainwright.backend.manager.locks import queue_lock
from trainwright.backend.manager.scheduling.devices import devices_in_use
from trainwright.backend.manager.scheduling.queue import dispatch
from trainwright.backend.manager.scheduling.waiting import listed_as_waiting
from trainwright.backend.preflight.hardware.machine import cache_of, this_machine, usable_gpus
from trainwright.backend.store.claims import CPU, devices_claimed, gpus_running, hold_turn, turn_holder
from trainwright.backend.store.records import Compute
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import use_of
from trainwright.backend.units import listed

Say = Callable[[str], None]
"""Is told what is going on, in words."""

_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 3.0
"""Before other programs are taken to hold every GPU. The readings of a run that has just ended linger a moment."""


def silent(_status: str) -> None:
    pass


@dataclass
class Need:
    work: str
    """Such as "the playground"."""
    device: Literal["gpu", "either", "cpu"] = "gpu"
    """`either` takes the CPU when other programs hold every GPU, since they may never leave."""
    model_dir: Path | None = None
    is_allotted: bool = False
    """Slurm gave this job its GPUs, so another program on one is no reason to wait."""
    job: Path | None = None
    """The folder of the job that the work is part of, under whose id it waits."""


@dataclass(frozen=True)
class Lease:
    root: Path
    device: str
    label: str

    @property
    def environment(self) -> dict[str, str]:
        """For the process that does the work."""
        return {"CUDA_VISIBLE_DEVICES": "" if self.device == CPU else self.device}

    def suits(self, need: Need, taken_for: Need) -> bool:
        """Whether further work can go on in this turn."""
        return need.device in (taken_for.device, "either", "cpu" if self.device == CPU else "gpu")

    def is_wanted(self) -> bool:
        """Whether a run now wants the device. Ask about once a second, and leave when it does."""
        return self.device in devices_claimed(self.root)


@dataclass(frozen=True)
class _Option:
    device: str
    label: str
    user: str | None
    is_theirs: bool = False


@contextmanager
def lease_device(
    root: Path, need: Need, give_up: Callable[[], bool] = lambda: False, say: Say = silent
) -> Iterator[Lease | None]:
    """Waits for one GPU, or for the cores if there is none. Yields None if `give_up` came true first."""
    gpus = [] if need.device == "cpu" else usable_gpus(this_machine(), cache_of(root))
    gpus.sort(key=lambda gpu: -(gpu.memory_total_bytes or 0))
    lease, said, began = None, None, time.monotonic()
    with ExitStack() as held:
        with listed_as_waiting(root, need.work, need.model_dir, need.job) as entry:
            while not give_up():
                if entry.is_sent_to_cpu:
                    need.device, gpus = "cpu", []  # Also for the work's later turns.
                dispatch(root)  # A run whose supervisor has died holds nothing.
                with queue_lock(root):
                    may_leave = need.device == "either" and time.monotonic() - began >= _PATIENCE_SECONDS
                    options = _options(root, gpus, may_leave, need.is_allotted)
                    if free := next((option for option in options if not option.user), None):
                        held.callback(dispatch, root)
                        if free.device != CPU:  # Cores can be shared for the moment that it takes to make way.
                            held.enter_context(hold_turn(root, free.device, need.work))
                        lease = Lease(root, free.device, free.label)
                        break
                if (news := (_in_words(options), bool(gpus))) != said:
                    entry.tell(*(said := news))
                    say(f"Waiting for {news[0]}.")
                time.sleep(_POLL_SECONDS)
        yield lease


def _options(root: Path, gpus: Sequence[GpuReading], may_leave: bool, is_allotted: bool) -> list[_Option]:
    """Under the queue lock."""
    claimed, running = devices_claimed(root), gpus_running(root) if gpus else set()
    readings = {gpu.uuid: gpu for gpu in read_gpus()} if gpus else {}
    runs, options = {gpu: run for gpu, run in claimed.items() if gpu in running}, []
    for gpu in gpus:
        use = use_of(root, readings.get(gpu.uuid, gpu), runs)
        user = None if use.kind == "other" and is_allotted else use.user
        options.append(_Option(gpu.uuid, gpu.label, user or claimed.get(gpu.uuid), bool(user) and use.kind == "other"))
    if not gpus or (may_leave and all(option.is_theirs for option in options)):
        options.append(_Option(CPU, "the CPU", claimed.get(CPU) or turn_holder(root, CPU)))
    return options


def _in_words(options: Sequence[_Option]) -> str:
    places: dict[str | None, list[str]] = {}
    for option in options:
        places.setdefault(option.user, []).append(option.label)
    return "; or ".join(f"{user}, on {listed(labels)}" for user, labels in places.items())


@contextmanager
def devices_now(root: Path, compute: Compute, share: bool) -> Iterator[list[str]]:
    """All the GPUs that a run would take, for a short while. Somebody is waiting for the answer, so this does not."""
    dispatch(root)
    with ExitStack() as held:
        held.callback(dispatch, root)
        with queue_lock(root):
            taken = devices_in_use(root) | devices_claimed(root)
            devices = sorted(compute.gpus or [CPU], key=taken.__contains__)[: compute.processes]
            if (users := [taken[device] for device in devices if device in taken]) and not share:
                message = (
                    f"the devices are in use ({users[0]}), which would spoil the figures. Try again later, or share "
                    "them."
                )
                raise refusal("compute.share_devices", message, "compute.share_devices=true")
            for device in devices:
                held.enter_context(hold_turn(root, device, "a dry run"))
        yield devices if compute.gpus else []
