"""A simulated GPU, on which the real core takes its CUDA path with real values. `start` must come before torch.

Simulated: devices and their mismatches, CUDA's autocast, autograd's device threads, waits for the device, the rules of
variable-length flash attention, and Triton's kernels in its interpreter. Not simulated: CUDA's own kernels and their
rounding, SDPA's choice among them, the allocator, streams, NCCL (gloo stands in), and time.
"""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

VARIABLE = "TRAINWRIGHT_TEST_SIMULATED_CUDA"
"""The compute capability, such as 9.0."""


def build():
    source, torch = Path(__file__).with_name("device.cpp"), Path(find_spec("torch").origin).parent
    key = hashlib.sha256(source.read_bytes() + f"{torch}{version('torch')}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"trainwright-tests-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"simulated-cuda-{key}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{torch}/include", source, f"-L{torch}/lib"]
            command += ["-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib", "-o", library.with_suffix(".part")]
            subprocess.run(command, check=True)
            library.with_suffix(".part").rename(library)
    return library


def environment(capability="9.0"):
    """For a new process. One that asks the driver which GPUs there are needs the stand-in for NVML too."""
    build()
    path = [str(Path(__file__).with_name("startup")), *sys.path]
    return {VARIABLE: capability, "PYTHONPATH": os.pathsep.join(path)}


def start_for_this_program():
    from trainwright.backend.workers import PROGRAMS, program_of

    name = program_of(sys.orig_argv)
    module = sys.orig_argv[sys.orig_argv.index("-m") + 1] if "-m" in sys.orig_argv else ""
    if (PROGRAMS[name].module if name else module).startswith(("core.", "support.")):
        if name != "torchrun" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            start()
            if name == "hardware":
                _claim_a_cuda_build()
    elif "trainwright" in " ".join(sys.orig_argv):
        from trainwright.backend.preflight.hardware import machine

        machine._torch_has_cuda = lambda: True


def _claim_a_cuda_build():
    import torch

    torch.version.cuda, torch.cuda.get_arch_list = "12.8", lambda: ["sm_75", "sm_80", "sm_90"]
    torch.distributed.is_nccl_available = lambda: True


def start():
    assert "torch" not in sys.modules, "torch has already settled that there is no GPU"
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # bitsandbytes would spend a minute on trying.
    device = ctypes.CDLL(str(build()))

    from support import interpreter
    from support.simulated_cuda import driver, kernels

    driver.install(device, tuple(map(int, os.environ[VARIABLE].split("."))))
    kernels.install()
    interpreter.install(on_device=driver.waits_put_back)
