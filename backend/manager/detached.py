"""Starting a process of ours that outlives whoever started it."""

import os
import subprocess
import sys
from pathlib import Path


def start_detached(module: str, *arguments: object, descriptor: int | None = None, log: Path | None = None) -> None:
    """`descriptor`, which holds a lock, is handed over: it is closed here."""
    handed = [] if descriptor is None else [descriptor]
    try:
        with (log or Path(os.devnull)).open("ab") as output:
            # Through a shell that leaves at once, so that the process is nobody's child.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, "-P", "-m", module, *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                pass_fds=handed,
                start_new_session=True,
                check=True,
            )
    finally:
        for each in handed:
            os.close(each)
