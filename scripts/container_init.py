"""The container's first process. It runs the command in its arguments, and stays until every run has saved.

Supervisors and jobs are detached, so they become its children, and all are killed when it leaves. tini or
`docker run --init` would leave with the console, and a run would lose its steps since the last checkpoint.
"""

import contextlib
import ctypes
import os
import signal
import sys

import psutil

PR_SET_CHILD_SUBREAPER = 36
SIGNALS = {signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # In case that it is not the first after all.
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    try:
        first = os.posix_spawnp(command[0], command, os.environ, setsigmask=(), setsigdef=[signal.SIGPIPE])
    except OSError as error:
        print(f"{command[0]}: {error.strerror}. Give a whole command, such as `trainwright doctor`.", file=sys.stderr)
        return 127
    status, is_ending, told = 0, False, set[psutil.Process]()
    while True:
        received = signal.sigtimedwait(SIGNALS, 1)
        is_ending |= received is not None and received.si_signo != signal.SIGCHLD
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == first:
                    first, status, is_ending = 0, os.waitstatus_to_exitcode(ended[1]), True
        except ChildProcessError:
            return status if status >= 0 else 128 - status
        if is_ending:
            # Not their own children: a supervisor's ranks must live to save.
            for child in set(psutil.Process().children()) - told:
                told.add(child)
                with contextlib.suppress(psutil.Error):
                    child.terminate()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
