"""How glibc's allocator treats the tensors of a run on a CPU."""

import ctypes
import os
import platform

KEPT_BYTES = 32 << 20
"""A larger block goes back to the kernel when it is freed, since it would leave a wide gap."""
_KEPT_BYTES_WHEN_SHORT = 1 << 20
_M_MMAP_THRESHOLD = -3

# glibc would hand freed tensors back to the kernel, and the next would fault every page in again. Those that still go
# back come in huge pages where the kernel has them. Its caches of small blocks are off: they pin the slivers left by
# aligning, so freed neighbours cannot be joined.
KEEP_FREED_MEMORY = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        f"mmap_threshold={KEPT_BYTES}",
        f"trim_threshold={1 << 40}",
        "hugetlb=1",
        "tcache_count=0",
        "mxfast=0",
    )
)


def hand_back_activations() -> None:
    """For activation checkpointing. The small objects of each block's graph would land in the gaps that its tensors
    leave, so that the next block's could not use them, and the heap would grow by most of what is not kept.

    A user's own settings stand.
    """
    if os.environ.get("GLIBC_TUNABLES") == KEEP_FREED_MEMORY and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _KEPT_BYTES_WHEN_SHORT)
