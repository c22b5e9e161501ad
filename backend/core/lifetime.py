"""Tying a process to its parent, so that nothing outlives a killed supervisor or launcher and keeps its GPU."""

import ctypes
import os
import signal
import sys

PARENT_VARIABLE = "TRAINWRIGHT_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have died before the call above.
    if os.environ.get(PARENT_VARIABLE, str(os.getppid())) != str(os.getppid()):
        sys.exit(1)
    os.environ[PARENT_VARIABLE] = str(os.getpid())
