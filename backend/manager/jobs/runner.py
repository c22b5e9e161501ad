"""Doing a job's work once it has its turn, and recording how it ended."""

import contextlib
import os
import shutil
import signal
import threading
import time
import traceback
from importlib import import_module
from pathlib import Path

from trainwright.backend.errors import InputError, Problem, RunNotFoundError, disk_problem, in_brief, spelt_out
from trainwright.backend.manager.jobs.context import Interrupted, JobContext
from trainwright.backend.manager.jobs.folder import JobFolder
from trainwright.backend.manager.jobs.line import is_unwanted
from trainwright.backend.store.files import write_record

_POLL_SECONDS = 0.2
_PATIENCE_SECONDS = 20
"""For work that is inside a library's native code, which no Python exception reaches."""


def run_here(root: Path, folder: Path) -> None:
    """In the job's own process. It watches for a cancel itself, so nobody ever signals it by a recorded pid."""
    job = JobContext(root, JobFolder(folder))

    def interrupt(*_: object) -> None:
        if job.can_stop:
            job.can_stop = False  # Its cleaning up is not interrupted in turn.
            raise Interrupted

    def watch() -> None:
        while not is_unwanted(folder):
            time.sleep(_POLL_SECONDS)
        signal.pthread_kill(main_thread, signal.SIGTERM)
        time.sleep(_PATIENCE_SECONDS)
        if job.can_stop:
            os._exit(1)

    with contextlib.suppress(OSError):  # Only relative paths need it, and they are then reported as missing.
        os.chdir(job.spec.cwd)
    main_thread = threading.get_ident()
    signal.signal(signal.SIGTERM, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    do(job)


def do(job: JobContext) -> None:
    state = job.state
    try:
        try:
            state.status = "running"
            job.say("Starting.")
            result = import_module(f"{__package__}.kinds.{job.spec.kind}").work(job, **job.folder.arguments())
        finally:
            job.can_stop = False
        state.result = result.model_dump(mode="json")
        state.status = "done" if state.result.get("ok", True) else "failed"
    except Interrupted:
        state.status = "cancelled" if job.folder.cancel_file.exists() else "failed"
        if state.status == "failed":
            state.errors = [Problem("job", "was told to end, as in a shutdown. Retry it.")]
    except InputError as error:
        state.status, state.errors, state.not_found = "failed", error.problems, isinstance(error, RunNotFoundError)
    except OSError as error:
        state.status, state.errors = "failed", [disk_problem(error)]
        if error.errno:
            state.os_error = (error.errno, str(error.strerror), error.filename and spelt_out(str(error.filename)))
    except Exception as error:
        with contextlib.suppress(OSError):
            traceback.print_exc()
        message = f"failed with {in_brief(error)}. Retry it, or report this with {job.folder.log_file}."
        state.status, state.errors = "failed", [Problem("job", message)]
    state.ended_at, state.progress = time.time(), None
    shutil.rmtree(job.folder.held, ignore_errors=True)
    job.folder.reserve_file.unlink(missing_ok=True)
    write_record(job.folder.state_file, state)
