"""Cards for the stand-in NVML, and runs whose telemetry is model-written, with nothing trained."""

import math
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from support.written import GIB, STEP_SECONDS, step_line, write_run
from trainwright.backend.store.events import Began, Pace
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.telemetry.history import HistoryWriter
from trainwright.backend.telemetry.host import HOST
from trainwright.backend.telemetry.readings import GpuReading, HostReading, RankReading, TelemetrySample

HEAT = 0x40
UUIDS = [f"GPU-{0xAAAA + 0x1111 * index if index < 6 else 0:04x}-{1111 * index:04}" for index in range(8)]


def card(load, used_mib, degrees=60, reasons=0, pid=0, pid_mib=0):
    return load, used_mib, degrees, reasons, pid, pid_mib


def set_cards(file, cards):
    """What the stand-in reads from now on, by index."""
    draft = file.with_suffix(".draft")
    draft.write_text("".join(" ".join(map(str, (index, *each))) + "\n" for index, each in cards.items()))
    draft.replace(file)


def gpu(index, load, run_id="run", **changes):
    readings = {"memory_used_bytes": (60 + index) * GIB, "temperature_celsius": 40 + load // 4 + index}
    readings |= {"memory_total_bytes": 80 * GIB, "power_watts": 70 + 5.9 * load, "power_limit_watts": 700}
    names = {"uuid": UUIDS[index], "index": index, "name": f"Stand-in {index}", "run_id": run_id}
    return GpuReading(**names | readings | {"load_percent": load, "throttled_by": []} | changes)


def sample(moment, gpus=(), cpu=30, ranks=0):
    memory = {"memory_used_bytes": 90 * GIB, "memory_total_bytes": 512 * GIB}
    host = HostReading(cores=64, cpu_percent=cpu, disk_free_bytes=GIB, disk_total_bytes=2 * GIB, **memory)
    readings = [
        RankReading(rank=n, pid=0, cpu_percent=100 + 3 * n, memory_bytes=(40 + n) * GIB // 8) for n in range(ranks)
    ]
    return TelemetrySample(time=moment, host=host, ranks=readings, gpus=list(gpus))


def write_gpu_run(root, name, seconds, gpus, *, pause=(0, 0), batching=0.004, slow=None, cpu=30, **state):
    """It trained until now, but for the seconds of `pause`. `gpus` gives the readings at a second, and `slow` the
    ranks' seconds for a token at a step.
    """
    count, began = len(gpus(0)), math.floor(time.time()) - seconds
    run = write_run(root, name, 0, total=10 * seconds, gpus=UUIDS[:count], started_at=float(began), **state)
    spec = run.spec()
    spec.compute.device, spec.compute.gpus, spec.compute.processes = "cuda", UUIDS[:count], count
    write_record(run.spec_file, spec, durable=False)
    ends = (STEP_SECONDS * number for number in range(1, int(seconds / STEP_SECONDS) + 1))
    parts = {"batching": batching, "forward": STEP_SECONDS - batching}
    with run.events_file.open("w") as file:
        file.write(Began(step=0, attempt=1, time=began).model_dump_json() + "\n")
        for step, end in enumerate((end for end in ends if not pause[0] < end <= pause[1]), 1):
            file.write(step_line(step, 1 + 2 * math.exp(-step / seconds) + math.sin(step**2) / 20, began + end))
            if step % 10 == 0:
                rates = {
                    "flops_per_second": 4,
                    "peak_flops_per_second": 10,
                    "rank_seconds": slow(step) if slow else [1],
                }
                file.write(Pace(step=step, attempt=1, time=began + end, parts=parts, **rates).model_dump_json() + "\n")
    writer = HistoryWriter(run.telemetry_file(0), of_run=True)
    for second in range(seconds):
        writer.append(sample(began + second, gpus(second), cpu, count))
    return run


@contextmanager
def sleeper(environment, folder, *arguments):
    """A Python script that has the stand-in open, as a GPU's process has the driver's library, and does nothing."""
    script = Path(environment["LD_LIBRARY_PATH"], "serve.py")
    script.write_text("import ctypes, sys; ctypes.CDLL('libnvidia-ml.so.1'); print(flush=True); sys.stdin.read()")
    command = [sys.executable, script, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=os.environ | environment, **pipes) as process:
        process.stdout.readline()
        yield process


def as_rank(run, rank, process):
    """Its working folder must be the run's."""
    run.ranks.mkdir(exist_ok=True)
    born, now = psutil.Process(process.pid).create_time(), {"time": time.time(), "step": 1, "phase": "training"}
    beat = Heartbeat(rank=rank, host=HOST, pid=process.pid, pid_created_at=born, attempt=1, peak_bytes=GIB, **now)
    write_record(run.ranks / f"{rank}.json", beat, durable=False)
