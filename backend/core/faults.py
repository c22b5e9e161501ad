"""A rank's exception in a sentence, and whether a restart could help."""

import errno
import os
from typing import NamedTuple

import torch.distributed as dist

from trainwright.backend.core.device import error_chain, is_out_of_memory
from trainwright.backend.errors import FixableError, TrainwrightError, disk_full, in_brief
from trainwright.backend.store.records import FailureKind
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes

_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_PASSING = ("NCCL", "gloo", "CUDA error", "Connection", "timed out", os.strerror(errno.EIO), os.strerror(errno.ESTALE))
_NO_MODEL = ("GatedRepoError", "RepositoryNotFoundError", "RevisionNotFoundError", "LocalEntryNotFoundError")
_NO_RESTART_MENDS = {
    (
        "no kernel image is available",
        "invalid device function",
        "device kernel image is invalid",
        "STATUS_ARCH_MISMATCH",
    ): "torch or another library has no kernels for this GPU. Install the build that `trainwright doctor` names",
    (
        "driver version is insufficient",
        "driver on your system is too old",
        "compiled with an unsupported toolchain",
        "requires a newer CUDA driver",
        "API call is not supported in the installed CUDA driver",
    ): "The NVIDIA driver is too old for this build of torch. Update it, or install a torch for an older CUDA",
    (
        "unsupported display driver / cuda driver combination",
        "forward compatibility was attempted on non supported HW",
        "Driver/library version mismatch",
    ): "The NVIDIA driver and its libraries are of different versions, as after an update. Restart the machine",
    (
        "no CUDA-capable device is detected",
        "No CUDA GPUs are available",
        "Found no NVIDIA driver",
        "invalid device ordinal",
    ): "CUDA does not see this run's GPUs. See that nvidia-smi lists them, and start a container with --gpus",
    ("system not yet initialized",): "The GPUs wait for their NVSwitch fabric. Start the nvidia-fabricmanager service",
}
"""CUDA's words, and the cause and next step."""


class KernelError(Exception):
    """Its cause came from this kernel, or from one of this provider's."""

    def __init__(self, kernel: str) -> None:
        super().__init__(kernel)
        self.kernel = kernel


class Explanation(NamedTuple):
    words: str
    fault: FailureKind = "lasting"
    fix: tuple[str, ...] = ()
    """The overrides that the words advise."""


def explain(error: BaseException, run: RunFolder) -> Explanation:
    text, chain = str(error), error_chain(error)
    if isinstance(error, TrainwrightError):
        return Explanation(text, fix=error.fix if isinstance(error, FixableError) else ())
    if is_out_of_memory(error):
        return Explanation("The device ran out of memory.", "memory")
    free, needed = free_disk_bytes(run.path), run.spec().estimate.checkpoint_bytes
    # torch's own writer reports a full disk as a wrong position in its file.
    if any(sign in str(each) for each in chain for sign in _DISK_FULL) or ("unexpected pos" in text and free < needed):
        return Explanation(disk_full(needed, free))
    if isinstance(error, KernelError):
        return Explanation(f"A kernel faulted ({in_brief(chain[1])}).", "kernel")
    for signs, advice in _NO_RESTART_MENDS.items():
        if any(sign in str(each) for each in chain for sign in signs):
            return Explanation(f"{advice}; then resume. The error was {in_brief(error)}.")
    if any(type(each).__name__ in _NO_MODEL for each in chain):
        return Explanation(
            f"The weights of {run.spec().model.name} could not be fetched. Check the network and, for a gated model, "
            "accept its terms and run `hf auth login`; then resume."
        )
    if "No available kernel" in text or "No viable backend" in text:
        return Explanation(
            "compute.attention: that kernel cannot run this model on this device, with its dropout, mask and "
            "precision. Resume with compute.attention=auto.",
            fix=("compute.attention=auto",),
        )
    if "deterministic" in text and run.spec().config.compute.deterministic:
        words = "compute.deterministic: this model needs a kernel that cannot repeat. Resume without it."
        return Explanation(words, fix=("compute.deterministic=false",))
    passing = isinstance(error, dist.DistError) or any(sign in text for sign in _PASSING)
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    words = f"Training failed with {type(error).__name__}: {first_line:.400} The log has the full traceback."
    return Explanation(words, "passing" if passing and "device-side assert" not in text else "lasting")
