"""Whether the installed torch can use this machine's GPUs. A core process is asked once, and its answer is cached."""

import contextlib
import hashlib
import importlib.util
import json
import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from trainwright.backend.errors import InputError, Problem, refusal
from trainwright.backend.store.files import Versioned, read_record, write_record
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.workers import WorkerError, ask

_INDEX = "https://download.pytorch.org/whl"


@dataclass(frozen=True)
class Driver:
    version: str | None
    cuda: int | None
    """The newest major version of CUDA that it can run."""


class TorchBuild(Versioned):
    version: str
    cuda: str | None
    usable_gpus: int
    architectures: list[str]
    """Such as `sm_80` for compiled code, and `compute_90` for PTX."""
    nccl: bool
    releases: dict[str, list[str]]
    """The architectures of each official build of this version, by its CUDA version."""

    def has_kernels_for(self, gpu: GpuReading) -> bool:
        return _runs_on(self.architectures, gpu)


def ask_torch(tiny_model: Path | None = None) -> TorchBuild:
    """The same process can write a tiny model to a folder."""
    try:
        return ask("hardware", TorchBuild, tiny_model or "")
    except WorkerError as error:
        raise refusal("torch", f"the training libraries do not load: {error}. Install them again.") from None


def cached_build(cache: Path, gpus: Sequence[GpuReading], driver: Driver) -> TorchBuild:
    spec = importlib.util.find_spec("torch")
    installed = (spec.origin, Path(spec.origin).stat().st_ctime_ns) if spec and spec.origin else None
    key = [installed, driver.version, driver.cuda, sorted(gpu.uuid for gpu in gpus)]
    file = cache / "torch" / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(InputError):
        return read_record(file, TorchBuild)
    build = ask_torch()
    # A GPU that torch cannot open may be back in a moment, with nothing in the key changed.
    if _is_too_new(build.cuda, driver) or _sees_all(build, gpus):
        with contextlib.suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            write_record(file, build, durable=False)
    return build


def build_fault(build: TorchBuild, gpus: Sequence[GpuReading], driver: Driver) -> Problem | None:
    """What keeps torch from all of the machine's GPUs."""
    if not build.cuda:
        message = f"was built without CUDA, so the GPUs would stay idle. {_advice(build, gpus, driver)}"
    elif _is_too_new(build.cuda, driver):
        message = f"needs CUDA {build.cuda}, but the driver runs only {driver.cuda}. {_advice(build, gpus, driver)}"
    elif not _sees_all(build, gpus):
        message = f"can use {build.usable_gpus} of the {len(gpus)} GPUs that the driver lists. See nvidia-smi."
    elif not build.nccl:
        message = f"was built without NCCL. {_advice(build, gpus, driver)}"
    else:
        return None
    return Problem("torch", message)


def kernel_faults(build: TorchBuild, gpus: Sequence[GpuReading], driver: Driver) -> list[Problem]:
    """One for each kind among `gpus` that torch has no kernels for."""
    lacking = {gpu.capability: gpu for gpu in reversed(gpus) if not build.has_kernels_for(gpu)}
    return [
        Problem("torch", f"has no kernels for the {gpu.name or 'GPU'} (sm_{level[0]}{level[1]}). {advice}")
        for level, gpu in lacking.items()
        if level and (advice := _advice(build, [gpu], driver))
    ]


def _is_too_new(cuda: str | None, driver: Driver) -> bool:
    return bool(cuda and driver.cuda and driver.cuda < Version(cuda).major)


def _sees_all(build: TorchBuild, gpus: Sequence[GpuReading]) -> bool:
    """CUDA may show a process only one MIG slice, and then nothing beside it. torch may count cards that have none."""
    return build.usable_gpus > 0 if any(gpu.is_slice for gpu in gpus) else build.usable_gpus >= len(gpus)


def _runs_on(architectures: Iterable[str], gpu: GpuReading) -> bool:
    """Compiled code runs on later GPUs of its own major version, and PTX on any later one."""
    matches = (re.match(r"(sm|compute)_(\d+)", name) for name in architectures)
    built = [(found[1], divmod(int(found[2]), 10)) for found in matches if found]
    has = gpu.capability
    return not has or any(level <= has and (kind == "compute" or level[0] == has[0]) for kind, level in built)


def _advice(build: TorchBuild, gpus: Sequence[GpuReading], driver: Driver) -> str:
    """The oldest build that suits, since that asks least of the driver."""
    suited = [cuda for cuda, built in build.releases.items() if all(_runs_on(built, gpu) for gpu in gpus)]
    if not (cuda := min(suited, key=Version, default=None)):
        return "No official build of this version suits it. See https://pytorch.org/get-started/locally/."
    tag = f"cu{cuda.replace('.', '')}"
    # Without the tag in the version, pip would find the installed torch good enough, and change nothing.
    wanted = f"torch=={Version(build.version).base_version}+{tag}"
    line = f"`{shlex.quote(sys.executable)} -m pip install {wanted} --index-url {_INDEX}/{tag}`"
    return f"Update the driver to one for CUDA {cuda}, and run {line}." if _is_too_new(cuda, driver) else f"Run {line}."
