"""Many architectures, each in a forked child of one process that has imported the libraries."""

import contextlib
import gc
import json
import multiprocessing
import os
import resource
import signal
import tempfile
import time
import traceback
from dataclasses import asdict
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import transformers

from support.family_verdict import CRASHED, Result, judge
from support.forking import forking_workers
from support.jobs import in_threads
from trainwright.backend.workers import PACKAGE, PROGRAMS

_SECONDS, _MEMORY_BYTES = 300, 6 << 30


def read_result(folder, name):
    file = folder / f"{name}.json"
    return Result(**json.loads(file.read_text())) if file.exists() else None


def _write_result(folder, name, result):
    (folder / f"{name}.json").write_text(json.dumps(asdict(result), indent=1))


def _import_all():
    for name in ("describe", "rank", "reload", "dry-load"):
        import_module(f"{PACKAGE}.{PROGRAMS[name].module}")
    # What the libraries import only once it is needed, which would be in every child.
    for name in ("bitsandbytes", "deepspeed", "torch._dynamo", "torch._inductor.config", "torch.distributed.fsdp"):
        with contextlib.suppress(ImportError):
            import_module(name)
    gc.freeze()


def _child(folder, name, model_type, fault):
    os.setpgid(0, 0)
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    with (folder / f"{name}.log").open("wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch, forking_workers(), fault():
        in_threads(pytest.MonkeyPatch())
        os.environ["TRAINWRIGHT_CACHE"] = f"{scratch}/cache"
        result = judge(model_type, Path(scratch), traceback.print_exception)
    result.seconds = time.monotonic() - began
    _write_result(folder, name, result)


def sweep(model_types, folder, jobs=1, faults=()):
    """Yields each result, which it also keeps in `folder` beside the log of its processes.

    `faults` are further trials, each a name, a model type and a context manager that plants the fault.
    """
    os.environ.update(HF_HUB_OFFLINE="1", TOKENIZERS_PARALLELISM="false", KINETO_LOG_LEVEL="6")
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    transformers.logging.disable_progress_bar()
    _import_all()
    folder.mkdir(parents=True, exist_ok=True)
    waiting, running = [*((each, each, contextlib.nullcontext) for each in model_types), *faults], {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                name, model_type, fault = waiting.pop(0)
                (folder / f"{name}.json").unlink(missing_ok=True)
                child = multiprocessing.get_context("fork").Process(
                    target=_child, args=(folder, name, model_type, fault)
                )
                child.start()
                running[child] = name, model_type, time.monotonic() + _SECONDS
            wait([child.sentinel for child in running], timeout=1)
            for child, (name, model_type, deadline) in list(running.items()):
                if child.is_alive() and time.monotonic() < deadline:
                    continue
                cause = f"it took over {_SECONDS} s" if child.is_alive() else f"it ended with status {child.exitcode}"
                _end(child)
                del running[child]
                if not read_result(folder, name):
                    _write_result(folder, name, Result(model_type, CRASHED, cause))
                yield read_result(folder, name)
    finally:
        for child in running:
            _end(child)


def _end(child):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGKILL)
    child.join()
