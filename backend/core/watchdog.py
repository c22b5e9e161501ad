"""A thread in each rank that tells slow work from a hang, and says where the rank is when the supervisor asks."""

import contextlib
import faulthandler
import json
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from trainwright.backend.core.reporting import Reporter
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import RankReport
from trainwright.backend.store.run_folder import RunFolder

_LOOK_SECONDS = 0.5
_LEAST_BYTES = 1 << 13
"""In one look. Looking and beating move a little themselves."""
_COMPILER_FILES = ("_dynamo/convert_frame.py", "_inductor/compile_fx.py")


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
    collective = _unfinished_collective() or next(
        (frame.name for frame in stack if frame.filename.endswith("distributed_c10d.py")), None
    )
    # Of a rank that waits, the line that matters is ours; of any other, the one that it is stuck on.
    ours = [frame for frame in stack if Path(frame.filename).parent == Path(__file__).parent]
    frame = (ours if collective and ours else stack)[-1]
    return RankReport(
        **reporter.heartbeat.model_dump(include={"rank", "host", "step", "phase"}),
        frozen=False,
        collective=collective,
        line=f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}",
        stack="".join(stack.format()),
    )


def _unfinished_collective() -> str | None:
    """From torch's flight recorder, which also knows those that a backward pass began. Its calls are private."""
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        with contextlib.suppress(AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            for entry in json.loads(getattr(torch._C._distributed_c10d, name)())["entries"]:
                if not entry["retired"]:
                    return str(entry["profiling_name"]).rpartition(":")[2].strip("_")
    return None
