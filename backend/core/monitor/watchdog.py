"""A thread in each rank that tells slow work from a hang, and says where the rank is when the supervisor asks."""

import contextlib
import faulthandler
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from trainwright.backend import core
from trainwright.backend.core.device import Group
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import RankReport
from trainwright.backend.store.run_folder import RunFolder

_LOOK_SECONDS = 0.5
_LEAST_BYTES = 1 << 13
"""In one look. Looking and beating move a little themselves."""
_COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")
_SHARED_CALLS = Path(inspect.getfile(Group))
"""Every wait for the device or the other ranks ends in this file, so only its caller says which wait it is."""
_CORE = Path(inspect.getfile(core)).parent


@contextlib.contextmanager
def watched(run: RunFolder, reporter: Reporter, compiles: bool) -> Iterator[None]:
    done = threading.Event()
    thread = threading.Thread(target=_watch, args=(run, reporter, compiles, done), daemon=True)
    # A signal gets a stack even from a rank whose Python is held up by native code.
    with run.stack_file(reporter.heartbeat.rank).open("w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            faulthandler.unregister(signal.SIGUSR2)
            signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def _watch(run: RunFolder, reporter: Reporter, compiles: bool, done: threading.Event) -> None:
    beat, moved = reporter.heartbeat, _bytes_moved()
    call, answer = run.roll_call_file(beat.attempt), run.answer_file(beat.attempt, beat.rank)
    while not done.wait(_LOOK_SECONDS):
        before, moved = moved, _bytes_moved()
        with contextlib.suppress(OSError):
            if call.exists() and not answer.exists():
                write_record(answer, _report(reporter), durable=False)
            elif (beat.phase in ("loading the model", "saving") and moved > before + _LEAST_BYTES) or (
                compiles and _is_compiling()
            ):
                reporter.beat()


def _bytes_moved() -> int:
    with contextlib.suppress(psutil.Error, AttributeError):
        counters = psutil.Process().io_counters()
        return int(counters.read_chars + counters.write_chars + counters.read_bytes)
    return 0


def _is_compiling() -> bool:
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    return any(frame.f_code.co_filename.endswith(_COMPILER_FILES) for frame in frames)


def _report(reporter: Reporter) -> RankReport:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    nccl, others = _recorded("_dump_nccl_trace_json"), _recorded("_dump_fr_trace_json")
    is_alone = os.environ.get("WORLD_SIZE", "1") == "1"
    in_kernel = _is_held_by_a_kernel(nccl, is_alone) if _unfinished(nccl) else _has_work_left(reporter.device)
    collective = None if is_alone or in_kernel else _collective([*nccl, *others], stack)
    return RankReport(
        **reporter.heartbeat.model_dump(include={"rank", "host", "step", "phase"}),
        frozen=False,
        collective=collective,
        in_kernel=in_kernel,
        line=_telling_line(stack, waits=bool(collective) or in_kernel),
        stack="".join(stack.format()),
    )


def _telling_line(stack: Sequence[traceback.FrameSummary], waits: bool) -> str:
    """Of a rank that waits, the line that matters is ours; of any other, the one that it is stuck on."""
    waits = waits or any(Path(frame.filename) == _SHARED_CALLS for frame in stack)
    ours = [frame for frame in stack if _CORE in (path := Path(frame.filename)).parents and path != _SHARED_CALLS]
    frame = ours[-1] if ours and waits else stack[-1]
    file = Path(frame.filename)
    return f"{file.relative_to(_CORE) if _CORE in file.parents else file.name}:{frame.lineno} in {frame.name}"


def _recorded(dump: str) -> list[dict[str, Any]]:
    """From torch's flight recorder, which also knows the collectives that a backward pass began. It is private."""
    with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
        return list(json.loads(getattr(torch._C._distributed_c10d, dump)())["entries"])
    return []


def _unfinished(entries: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [entry for entry in entries if not entry.get("retired", True) and entry.get("state") != "completed"]


def _is_held_by_a_kernel(nccl: Sequence[dict[str, Any]], is_alone: bool) -> bool:
    """The host runs ahead of its GPU, so a rank whose kernel hangs may have enqueued the next collective too.

    There it never starts, as it does on the ranks that wait. Starts are recorded only under TORCH_NCCL_ENABLE_TIMING.
    """
    states = {entry.get("state") for entry in _unfinished(nccl)}
    is_timed = any(entry.get("time_discovered_started_ns") for entry in nccl)
    return is_alone or (is_timed and "started" not in states)


def _has_work_left(device: torch.device | None) -> bool:
    """With a large model the host gets no further than a full queue of launches, which may hold up this query too."""
    if device is None or device.type != "cuda":
        return False
    done: list[bool] = []
    asking = threading.Thread(target=lambda: done.append(torch.cuda.default_stream(device).query()), daemon=True)
    asking.start()
    asking.join(_LOOK_SECONDS)
    return not any(done)


def _collective(entries: Sequence[dict[str, Any]], stack: Sequence[traceback.FrameSummary]) -> str | None:
    for entry in sorted(_unfinished(entries), key=lambda entry: entry.get("state") != "started"):
        return str(entry.get("profiling_name")).rpartition(":")[2].strip("_")
    return next((frame.name for frame in stack if frame.filename.endswith("distributed_c10d.py")), None)
