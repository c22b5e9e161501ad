"""Memory, threads and telemetry follow the process's own cgroups, and the tightest of those above them."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from support.console import TRAINWRIGHT
from support.written import write_run
from trainwright.backend.manager.scheduling import launcher
from trainwright.backend.telemetry import limits
from trainwright.backend.telemetry.host import HostMonitor, spare_memory_bytes

MB = 10**6
READ_HOST = """
import pathlib, time
from trainwright.backend.telemetry.host import HostMonitor
monitor, began = HostMonitor(pathlib.Path("/")), time.process_time()
monitor.host()
while time.process_time() - began < 0.3:
    pass
print(monitor.host().model_dump_json())
"""


@pytest.fixture
def confined():
    """Runs a command in a real cgroup with no limits, whose parent has 300 MB and one CPU."""
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = {name: place for _, names, place in entries for name in names.split(",")}
    if {"memory", "cpu"} <= own.keys():
        settings = {
            f"memory{own['memory']}": {"memory.limit_in_bytes": 300 * MB},
            f"cpu{own['cpu']}": {"cpu.cfs_period_us": 100_000, "cpu.cfs_quota_us": 100_000},
        }
    else:
        settings = {f".{own['']}": {"memory.max": 300 * MB, "cpu.max": "100000 100000"}}
    with ExitStack() as made:
        joining = ""
        try:
            for place, values in settings.items():
                outer = Path("/sys/fs/cgroup", place, f"trainwright-test-{os.getpid()}")
                for folder in (outer, outer / "inner"):
                    folder.mkdir()
                    made.callback(folder.rmdir)
                for name, value in values.items():
                    (outer / name).write_text(str(value))
                joining += f"echo $$ > '{outer}/inner/cgroup.procs' && "
        except OSError:
            pytest.skip("this user cannot make a cgroup with limits")
        yield (
            lambda *command: (
                subprocess.run(["sh", "-c", f'{joining}exec "$@"', "sh", *command], stdout=subprocess.PIPE).stdout
            )
        )


def test_a_check_and_the_telemetry_in_a_nested_cgroup_see_its_limits(confined, workspace, config, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(config | {"compute.devices": "cpu"}))
    assert workspace.check(tmp_path / "run.json").ok
    report = json.loads(
        confined(TRAINWRIGHT, "check", tmp_path / "run.json", "--json", "--runs-dir", workspace.runs_dir)
    )
    assert 0 < report["estimate"]["available_bytes"] < 300 * MB
    assert report["compute"]["threads"] == 1

    host = json.loads(confined(sys.executable, "-c", READ_HOST))
    assert (host["cores"], host["memory_total_bytes"]) == (1, pytest.approx(300 * MB, abs=1 << 16))
    assert 5 * MB < host["memory_used_bytes"] < 200 * MB
    assert host["cpu_percent"] > 0

    worker = "import os, trainwright.backend.core; print(os.environ['OMP_NUM_THREADS'])"
    assert confined("env", "-u", "OMP_NUM_THREADS", sys.executable, "-c", worker) == b"1\n"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Stands in for /proc and the cgroups of a machine with 64 CPUs. `MOUNT` is a path with a space in it."""
    monkeypatch.setattr(limits, "PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)

    def write(files):
        for name, text in files.items():
            file = tmp_path / re.sub("^MOUNT", "my groups", name)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"{text}\n".replace("MOUNT", f"{tmp_path}/my\\040groups"))

    return write


SECOND_VERSION = {
    "proc/self/cgroup": "0::/slice/job:1/step",
    "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 0:9 / MOUNT rw shared:4 - cgroup2 cgroup2 rw",
    "MOUNT/slice/memory.max": 500 * MB,
    "MOUNT/slice/memory.current": 490 * MB,
    "MOUNT/slice/memory.stat": f"anon {400 * MB}\nactive_file {30 * MB}\ninactive_file {60 * MB}",
    "MOUNT/slice/cpu.max": "250000 100000",
    "MOUNT/slice/job:1/memory.max": "max",
    "MOUNT/slice/job:1/memory.high": 300 * MB,
    "MOUNT/slice/job:1/memory.current": 50 * MB,
    "MOUNT/slice/job:1/cpu.max": "800000 100000",
    "MOUNT/slice/job:1/step/cpu.max": "max 100000",
}
FIRST_VERSION_IN_A_CONTAINER = {
    "proc/self/cgroup": "4:memory:/docker/a/job\n3:cpuset:/\n2:cpu,cpuacct:/docker/a/job\n0::/",
    "proc/self/mountinfo": "1 0 0:7 /docker/a MOUNT/memory ro - cgroup cgroup rw,memory\n"
    "2 0 0:8 / MOUNT/cpuset ro - cgroup cgroup rw,cpuset\n"
    "3 0 0:9 /docker/a MOUNT/cpu ro - cgroup cgroup rw,cpu,cpuacct",
    "MOUNT/memory/memory.limit_in_bytes": 2**63 - 4096,
    "MOUNT/memory/memory.usage_in_bytes": 490 * MB,
    "MOUNT/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {90 * MB}\nhierarchical_memory_limit {500 * MB}",
    "MOUNT/memory/job/memory.limit_in_bytes": 300 * MB,
    "MOUNT/memory/job/memory.usage_in_bytes": 50 * MB,
    "MOUNT/cpu/cpu.cfs_quota_us": 125_000,
    "MOUNT/cpu/cpu.cfs_period_us": 50_000,
    "MOUNT/cpu/job/cpu.cfs_quota_us": -1,
    "MOUNT/cpu/job/cpu.cfs_period_us": 100_000,
}


@pytest.mark.parametrize("files", [SECOND_VERSION, FIRST_VERSION_IN_A_CONTAINER], ids=["v2", "v1"])
def test_the_tightest_ancestor_decides(tree, files, tmp_path, monkeypatch):
    """Its own cgroup has 250 MB to spare, but others have left only 100 MB in the one above."""
    tree(files)
    host = HostMonitor(tmp_path).host()
    assert (spare_memory_bytes(), limits.usable_cores()) == (100 * MB, 3)
    assert (host.cores, host.memory_total_bytes, host.memory_used_bytes) == (3, 300 * MB, 200 * MB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {4, 5})
    assert (limits.usable_cores(), HostMonitor(tmp_path).host().cores) == (2, 2)


def test_a_rank_frees_memory_only_in_the_cgroups_that_it_is_in(tree):
    tree(SECOND_VERSION | {"proc/7/cgroup": "0::/slice", "proc/8/cgroup": "0::/"})
    assert [limits.memory_after({pid: 70 * MB}) for pid in (7, 8)] == [170 * MB, 100 * MB]
    assert limits.memory_after({7: 400 * MB}) == 250 * MB


def test_without_cgroups_the_machine_decides(tree, tmp_path):
    host = HostMonitor(tmp_path).host()
    assert (host.cores, limits.usable_cores(), host.memory_total_bytes) == (64, 32, psutil.virtual_memory().total)


@pytest.mark.parametrize(("cores", "threads"), [(64, "8"), (8, "2"), (1, "1")])
def test_ranks_that_start_under_a_tighter_limit_share_it(tmp_path, monkeypatch, cores, threads):
    run = write_run(tmp_path, "planned", 0, total=9)
    monkeypatch.setattr(launcher, "usable_cores", lambda: cores)
    monkeypatch.setattr(launcher, "start", lambda *_, env, **__: env)
    compute = run.spec().compute.model_copy(update={"processes": 4, "threads": 8})
    assert launcher.launch([run], compute, [])["OMP_NUM_THREADS"] == threads
