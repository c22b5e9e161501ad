"""A rank's exception in a sentence, and whether a restart could help."""

import errno
import os

import torch
import torch.distributed as dist

from trainwright.backend.errors import TrainwrightError, disk_full
from trainwright.backend.store.records import Fault
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.host import free_disk_bytes

_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "std::bad_alloc")
_DISK_FULL = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_PASSING = ("NCCL", "gloo", "CUDA error", "Connection", "timed out", os.strerror(errno.EIO), os.strerror(errno.ESTALE))
_NO_MODEL = ("GatedRepoError", "RepositoryNotFoundError", "RevisionNotFoundError", "LocalEntryNotFoundError")


def explain(error: BaseException, run: RunFolder) -> tuple[str, Fault]:
    text, chain = str(error), _chain(error)
    if isinstance(error, TrainwrightError):
        return text, "lasting"
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in text for sign in _OUT_OF_MEMORY):
        return "The device ran out of memory.", "memory"
    free, needed = free_disk_bytes(run.path), run.spec().estimate.checkpoint_bytes
    # torch's own writer reports a full disk as a wrong position in its file.
    if any(sign in str(each) for each in chain for sign in _DISK_FULL) or ("unexpected pos" in text and free < needed):
        return disk_full(needed, free), "lasting"
    if any(type(each).__name__ in _NO_MODEL for each in chain):
        return (
            f"The weights of {run.spec().model.name} could not be fetched. Check the network and, for a gated model, "
            "accept its terms and run `hf auth login`; then resume."
        ), "lasting"
    if "No available kernel" in text or "No viable backend" in text:
        return (
            "compute.attention: that kernel cannot run this model on this device, with its dropout, mask and "
            "precision. Resume with compute.attention=auto."
        ), "lasting"
    if "deterministic" in text and run.spec().config.compute.deterministic:
        return "compute.deterministic: this model needs a kernel that cannot repeat. Resume without it.", "lasting"
    passing = isinstance(error, dist.DistError) or any(sign in text for sign in _PASSING)
    first_line = next((line for line in text.splitlines() if line.strip()), "")
    words = f"Training failed with {type(error).__name__}: {first_line:.400} The log has the full traceback."
    return words, "passing" if passing and "device-side assert" not in text else "lasting"


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
