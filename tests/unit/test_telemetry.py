import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from support.telemetry import sleeper
from trainwright.backend.store.records import Heartbeat
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry import processes, sensors
from trainwright.backend.telemetry.host import HOST, HostMonitor
from trainwright.backend.telemetry.processes import safe_command
from trainwright.backend.telemetry.readings import GpuReading
from trainwright.backend.telemetry.use import use_of


@pytest.fixture
def gpus(stand_in_nvml):
    def read(function="read_gpus", **environment):
        code = (
            "import pydantic_core as p, trainwright.backend.telemetry.gpus as g; "
            f"print(p.to_json(g.{function}()).decode())"
        )
        return json.loads(
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | stand_in_nvml | environment)
        )

    return read


def test_each_reading_comes_through_the_real_binding_or_fails_alone(gpus, tmp_path):
    (tmp_path / "pid").write_text("4242")
    first, second = gpus(NVML_PID_FILE=str(tmp_path / "pid"))
    assert first == {
        "uuid": "GPU-aaaa-0000",
        "index": 0,
        "name": "Stand-in 0",
        "capability": [9, 0],
        "load_percent": 94,
        "memory_used_bytes": 31 << 30,
        "memory_total_bytes": 80 << 30,
        "temperature_celsius": 61,
        "power_watts": 412.5,
        "power_limit_watts": 700,
        "throttled_by": ["heat"],
        "clock_mhz": 1110,
        "max_clock_mhz": 1980,
        "pids": [4242],
        "run_id": None,
        "display_bytes": 0,
        "mig_slice": None,
        "mig_path": None,
        "virtual": False,
    }
    assert [second[name] for name in ("load_percent", "power_watts", "throttled_by", "pids")] == [None] * 4
    assert (second["temperature_celsius"], second["memory_used_bytes"]) == (62, 7 << 30)


@pytest.mark.parametrize(
    ("setting", "temperatures"),
    [("1", [62]), ("1,0", [62, 61]), ("GPU-bbbb", [62]), ("0,7,1", [61]), ("", []), ("-1", [])],
)
def test_a_process_confined_to_a_gpu_gets_that_gpus_readings(gpus, setting, temperatures):
    assert [gpu["temperature_celsius"] for gpu in gpus("visible_gpus", CUDA_VISIBLE_DEVICES=setting)] == temperatures


@pytest.mark.parametrize(
    ("readings", "pid", "in_use", "display_mib"),
    [
        pytest.param({"USED_MIB": 1300, "DRAWING_MIB": 1229}, "", False, 1229, id="a desktop"),
        pytest.param({"USED_MIB": 1300, "DRAWING_MIB": 1229, "LOAD": 35}, "77", False, 1229, id="its browser computes"),
        pytest.param({"USED_MIB": 1229, "DISPLAY": 1}, "", False, 1229, id="seen from a container"),
        pytest.param({"USED_MIB": 1229, "DRAWING_MIB": -1}, "", False, 1229, id="seen from WSL"),
        pytest.param({"USED_MIB": 1229}, "", True, 0, id="a hidden program, and no display"),
        pytest.param({"USED_MIB": 9000, "DISPLAY": 1}, "", True, 1536, id="a hidden program beside a display"),
        pytest.param({"USED_MIB": 2500, "DISPLAY": 1, "LOAD": 97}, "", True, 2500, id="a small and busy one"),
        pytest.param({"USED_MIB": 2400, "DRAWING_MIB": 1229}, "4242", True, 1229, id="a program beside a desktop"),
        pytest.param({"USED_MIB": 14000, "DRAWING_MIB": 13900}, "", True, 3072, id="a game"),
        pytest.param({"USED_MIB": 600, "LOAD": 94}, "", True, 0, id="a hidden program that is small and busy"),
        pytest.param({"USED_MIB": 600, "LOAD": 94, "DISPLAY": 1}, "", True, 600, id="the same beside a display"),
        pytest.param({"USED_MIB": 600}, "4242", False, 0, id="an idle notebook"),
        pytest.param({"USED_MIB": 0, "LOAD": 100}, "", False, 0, id="load with no memory, as after a crash"),
    ],
)
def test_a_display_is_no_owner_and_its_memory_is_not_offered(gpus, tmp_path, readings, pid, in_use, display_mib):
    (tmp_path / "pid").write_text(pid)
    environment = {f"NVML_{name}": str(value) for name, value in ({"LOAD": 3} | readings).items()}
    gpu = GpuReading(**gpus(NVML_PID_FILE=str(tmp_path / "pid"), **environment)[0])
    assert (use_of(tmp_path, gpu, {}).kind == "other", gpu.usable_bytes) == (in_use, (80 << 30) - (display_mib << 20))


def test_a_card_in_mig_mode_is_read_as_its_slices(gpus):
    found = [GpuReading(**gpu) for gpu in gpus(NVML_SLICES="2")]
    assert [(gpu.label, gpu.uuid, gpu.memory_total_bytes >> 30, gpu.memory_used_bytes >> 20) for gpu in found] == [
        ("GPU 0 slice 0", "MIG-cccc-7", 10, 7),
        ("GPU 0 slice 2", "MIG-cccc-9", 10, 9),
        ("GPU 1", "GPU-bbbb-1111", 80, 7 << 10),
    ]
    assert (found[1].capability, found[1].temperature_celsius, found[1].load_percent) == ((9, 0), 61, None)
    assert [gpu["uuid"] for gpu in gpus(NVML_SLICES="0")] == ["GPU-bbbb-1111"]


@pytest.mark.parametrize(
    ("setting", "instance"), [("MIG-cccc-9", 9), ("MIG-GPU-aaaa-0000/9/0", 9), ("0", 7), ("GPU-aaaa", 7)]
)
def test_a_slice_is_found_by_any_of_its_names(gpus, setting, instance):
    (gpu,) = gpus("visible_gpus", NVML_SLICES="2", CUDA_VISIBLE_DEVICES=setting)
    assert (gpu["uuid"], gpu["memory_total_bytes"]) == (f"MIG-cccc-{instance}", 10 << 30)


def test_a_vgpu_is_told_from_a_card_that_is_passed_through(gpus):
    assert [gpus(NVML_VIRTUAL=mode)[0]["virtual"] for mode in ("1", "2")] == [False, True]


def test_a_rank_is_known_by_its_pid_and_its_birth_together(tmp_path):
    me, run = psutil.Process(), RunFolder(Path.cwd())
    beat = Heartbeat(
        rank=0,
        host=HOST,
        pid=me.pid,
        pid_created_at=me.create_time(),
        attempt=1,
        time=0,
        step=0,
        phase="training",
        peak_bytes=0,
    )
    monitor = HostMonitor(tmp_path)
    assert monitor.ranks([beat.model_copy(update={"pid_created_at": 1.0})], run) == []
    assert monitor.ranks([beat], run)[0].cpu_percent is None
    began, busy_from = time.monotonic(), time.process_time()
    while time.process_time() - busy_from < 0.4:
        pass
    (reading,) = monitor.ranks([beat], run)
    assert reading.cpu_percent == pytest.approx(100 * 0.4 / (time.monotonic() - began), rel=0.25)
    assert reading.memory_bytes == pytest.approx(me.memory_info().rss, rel=0.05)


def test_a_card_that_the_driver_says_little_of_is_judged_by_what_it_does_say(tmp_path):
    def use(**readings):
        return use_of(tmp_path, GpuReading(uuid="GPU-0", **readings), {})

    assert use(load_percent=94).kind == use(pids=[7]).kind == "other"
    assert (use().kind, use().evidence) == ("free", "the driver shows neither its memory nor its processes")


def test_the_hosts_heat_and_power_come_from_its_cpus_sensors_or_are_unavailable(tmp_path, monkeypatch):
    def write(zone, name, microjoules):
        (tmp_path / zone).mkdir(exist_ok=True)
        for file, text in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 10**9 - 1}.items():
            (tmp_path / zone / file).write_text(f"{text}\n")

    def read_after(seconds):
        clock.now += seconds
        host = monitor.host()
        return host.temperature_celsius, host.power_watts

    clock, chips = SimpleNamespace(now=0, monotonic=lambda: clock.now), {"nvme": [SimpleNamespace(current=90)]}
    monkeypatch.setattr(sensors, "POWERCAP", tmp_path)
    monkeypatch.setattr(sensors, "time", clock)
    monkeypatch.setattr(psutil, "sensors_temperatures", lambda: chips)
    monitor = HostMonitor(tmp_path)
    assert read_after(0) == read_after(10) == (None, None)

    chips["coretemp"] = [SimpleNamespace(current=55), SimpleNamespace(current=71)]
    zones = {"intel-rapl:0": "package-0", "intel-rapl:1": "package-1", "intel-rapl:0:0": "core", "intel-rapl:2": "psys"}
    for zone, name in zones.items():
        write(zone, name, 900_000_000)
    assert read_after(10) == (71, None)
    for zone, name in zones.items():
        write(zone, name, 100_000_000)  # 200 J more, past the counter's end.
    assert read_after(2) == (71, 2 * 200 / 2)
    assert read_after(2) == (71, None)


@pytest.mark.parametrize(
    ("name", "line", "shown"),
    [
        ("python3", "/usr/bin/python3 -u /home/ann/train.py --token SECRET", "python3 train.py …"),
        ("python", "python -m vllm.entrypoints.api_server --api-key=SECRET", "python -m vllm.entrypoints.api_server …"),
        ("python", "python -c login('SECRET')#.py", "python …"),
        ("python", "python --key=/SECRET.py", "python …"),
        ("jupyter-lab", "/venv/bin/python /venv/bin/jupyter-lab SECRET", "jupyter-lab …"),
        ("ollama", "ollama https://ann:SECRET@host/run.py", "ollama …"),
        ("worker SECRET", "worker SECRET", "worker …"),
        ("python", "python -P -m trainwright.backend rank /runs/one", "trainwright rank"),
        ("Xorg", "", "Xorg"),
    ],
)
def test_a_command_is_shown_without_its_arguments(name, line, shown):
    assert safe_command(name, line.split()) == shown


def test_a_process_is_put_down_to_its_job_and_not_taken_for_the_hosts_of_the_same_pid(
    tmp_path, stand_in_nvml, monkeypatch
):
    monkeypatch.setattr(processes, "_FIRST_PID_NAMESPACE", 0)  # As in a container.
    words = ("-m", "trainwright.backend", "job", tmp_path, tmp_path / "jobs/260101-0000-abcdef")
    with sleeper(stand_in_nvml, tmp_path, *words) as job, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as namesake:
        gpu = GpuReading(uuid="GPU-0", index=0, process_bytes={job.pid: 5, namesake.pid: 7})
        found = processes.list_processes(tmp_path, [gpu], [], HostMonitor(tmp_path))
    assert [(each.pid, each.visible, each.command, each.job_id, each.gpu_memory_bytes) for each in found] == [
        (job.pid, True, "trainwright job", "260101-0000-abcdef", 5),
        (namesake.pid, False, None, None, 7),
    ]


@pytest.mark.parametrize(("host", "is_listed"), [(99, True), (40, False)])
def test_what_crowds_the_cpu_is_listed_too(tmp_path, host, is_listed):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as busy:
        monitor = SimpleNamespace(
            host=lambda: SimpleNamespace(cpu_percent=host), load_of=lambda each: 300 if each.pid == busy.pid else 1
        )
        found = processes.list_processes(tmp_path, [], [], monitor)
    assert [(each.gpu, each.command, each.cpu_percent) for each in found] == [(None, "cat", 300)] * is_listed
