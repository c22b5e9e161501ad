"""`trainwright gpu-report`, small and on the CPU, and beside stand-ins for NVIDIA's library and command."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from support.commands import command, until
from support.console import TRAINWRIGHT
from trainwright.backend import InputError

# What the real one would say of the stand-in library's two GPUs.
SMI = {
    "uuid": ("GPU-aaaa-0000", "GPU-bbbb-1111"),
    "index": ("0", "1"),
    "name": ("Stand-in 0", "Stand-in 1"),
    "memory.total": ("81920", "81920"),
    "memory.used": ("31750", "7168"),
    "utilization.gpu": ("90", "[N/A]"),
    "temperature.gpu": ("61", "62"),
    "power.draw": ("405.11", "[N/A]"),
    "enforced.power.limit": ("700.00", "[N/A]"),
    "clocks_throttle_reasons.sw_power_cap": ("Not Active", "[N/A]"),
    "clocks_throttle_reasons.sw_thermal_slowdown": ("Not Active", "[N/A]"),
    "clocks_throttle_reasons.hw_thermal_slowdown": ("Active", "[N/A]"),
}
ANSWERING = """
kind, _, fields = sys.argv[1].partition("=")
if kind == "--query-compute-apps":
    print("GPU-aaaa-0000, 4242")
else:
    for gpu in (0, 1):
        print(", ".join(values[field][gpu] for field in fields.split(",")))
"""


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(code):
        (tmp_path / "nvidia-smi").write_text(f"#!{sys.executable} -S\nimport sys\n{code}")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


@pytest.fixture
def hanging(nvidia_smi, tmp_path):
    """An nvidia-smi that detaches, as a supervisor does, and hangs. Gives its process once it is there."""
    file = tmp_path / "hanging"
    nvidia_smi(
        f"import os, time\nos.fork() or (os.setsid(), os.symlink(str(os.getpid()), {str(file)!r}), time.sleep(99))"
    )
    return lambda: until(file.is_symlink) and int(str(file.readlink()))


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def left_in(workspace):
    return list(workspace.runs_dir.glob(".scratch-*"))


def test_with_no_gpu_a_real_run_and_the_speed_are_reported_small_and_it_says_so(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    # Only in fp32 do two loops agree as closely as is asked below, and some CPUs would get bf16.
    (tmp_path / "sitecustomize.py").write_text(
        "from trainwright.backend.preflight.hardware import machine\nmachine.cpu_has_bf16 = lambda: False"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    file, parts = tmp_path / "report.md", ("--only", "speed", "--only", "run")
    report = command(workspace, "gpu-report", "--to", file, *parts, "--minutes", 14, "--json")
    assert [(part["name"], part["outcome"]) for part in report["parts"]] == [("run", "passed"), ("speed", "passed")]
    text = file.read_text()
    assert "on one thread of the CPU" in text.splitlines()[2]
    assert "| Verify at level 3 | passed |" in text and "| weights_moved | true | true |" in text
    assert ": met" not in text and ": missed" not in text
    found = report["parts"][1]["measurements"]
    for ours, stock, liger in (found[:3], found[3:]):
        assert ours["first_loss"] == pytest.approx(stock["first_loss"], abs=1e-5)
        assert 0 < ours["mfu"] < 1 and 0 < stock["mfu"] < 1
        assert ours["peak_bytes"] == pytest.approx(ours["estimated_peak_bytes"], rel=0.8)
        assert (liger["tokens_per_second"], liger["reason"]) == (None, "Liger's kernels need a GPU")
    ours, stock = report["parts"][1]["long_rows"][:2]
    assert ours["first_loss"] == pytest.approx(stock["first_loss"], abs=1e-5)
    assert "tiled MLPs" in ours["settings"] and "activation checkpointing" in stock["settings"]
    assert stock["bytes_per_token"] > 4 * 2048 and "| Each further token |" in text  # It holds each token's logits.
    assert workspace.list() == left_in(workspace) == []


@pytest.mark.parametrize("wrong", [{}, {"memory.total": ("81920", "40960"), "power.draw": ("405.11", "70.00")}])
def test_each_reading_is_judged_beside_nvidia_smis(workspace, tmp_path, monkeypatch, stand_in_nvml, nvidia_smi, wrong):
    (tmp_path / "pid").write_text("4242")
    for name, value in (stand_in_nvml | {"NVML_PID_FILE": str(tmp_path / "pid")}).items():
        monkeypatch.setenv(name, value)
    nvidia_smi(f"values = {SMI | wrong}{ANSWERING}")
    arguments = ("gpu-report", "--to", tmp_path / "report.md", "--only", "nvml", "--json")
    (part,) = command(workspace, *arguments, status=int(bool(wrong)))["parts"]
    judged = {(gpu, field): judgement for gpu, field, _, _, judgement in part["tables"][0]["rows"]}
    assert [key for key in judged if judged[key] == "differs"] == [("1", "Memory (MiB)"), ("1", "Power (W)")] * bool(
        wrong
    )
    assert {judged["0", field] for field in ("Throttled by heat", "Processes", "Power (W)", "Name")} == {"agrees"}
    assert (judged["1", "Load (%)"], judged["0", "Compute capability"]) == ("neither has it", "not compared")


def test_a_card_in_mig_mode_is_compared_whole(workspace, tmp_path, monkeypatch, stand_in_nvml, nvidia_smi):
    (tmp_path / "pid").write_text("4242")
    for name, value in (stand_in_nvml | {"NVML_PID_FILE": str(tmp_path / "pid"), "NVML_SLICES": "2"}).items():
        monkeypatch.setenv(name, value)
    refused = {field: ("[Insufficient Permissions]", SMI[field][1]) for field in ("memory.total", "memory.used")}
    nvidia_smi(f"values = {SMI | refused}{ANSWERING}")
    (part,) = command(workspace, "gpu-report", "--to", tmp_path / "report.md", "--only", "nvml", "--json")["parts"]
    assert (part["outcome"], {row[0] for row in part["tables"][0]["rows"]}) == ("passed", {"0", "1"})


def test_a_part_that_hangs_is_ended_with_all_that_it_started_and_the_next_one_runs(
    workspace, tmp_path, hanging, monkeypatch
):
    monkeypatch.setattr("trainwright.backend.manager.gpu_report.runner._MOST_SHARE", {"nvml": 1 / 12, "tests": 1})
    monkeypatch.setattr("trainwright.backend.manager.gpu_report.runner._chosen", lambda _: ["nvml", "tests"])
    seen = []

    def say(words):
        seen.append(words)
        if words.startswith("tests:") and not any(each.startswith("tests:") for each in seen[:-1]):
            raise KeyboardInterrupt  # It has begun, and need not go on.

    with pytest.raises(KeyboardInterrupt):
        workspace.gpu_report(tmp_path / "report.md", minutes=1, say=say)
    assert "**Failed.** Its 5 s ran out at:" in (tmp_path / "report.md").read_text()
    assert is_gone(hanging()) and not left_in(workspace)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_or_killed_report_leaves_its_file_and_nothing_else(workspace, tmp_path, hanging, number):
    file = tmp_path / "report.md"
    arguments = ["gpu-report", "--to", file, "--only", "nvml", "--runs-dir", workspace.runs_dir]
    with subprocess.Popen(
        [TRAINWRIGHT, *arguments], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as report:
        pid = hanging()
        until(lambda: "Asking nvidia-smi" in file.read_text())
        report.send_signal(number)
    until(lambda: is_gone(pid) and not left_in(workspace), seconds=20)
    assert report.returncode and "Asking nvidia-smi" in file.read_text()
    assert ("It was interrupted" if number == signal.SIGINT else "Unfinished: nvml") in file.read_text()


ENDS_DURING_A_SLOW_CLEANUP = """
import os, sys, time
from trainwright.backend.manager.gpu_report import parts

def until_removed(sheet):
    while sheet.folder.exists():
        time.sleep(0.01)

rmdir = os.rmdir
os.rmdir = lambda *arguments, **options: (rmdir(*arguments, **options), time.sleep(0.3))
parts._PARTS["nvml"] = until_removed
parts.main("nvml", sys.argv[1])
"""


def test_a_part_that_ends_while_it_cleans_up_after_a_killed_report_still_leaves_nothing(tmp_path):
    (folder := tmp_path / "scratch" / "nvml").mkdir(parents=True)
    subprocess.run([sys.executable, "-c", ENDS_DURING_A_SLOW_CLEANUP, folder], stdin=subprocess.DEVNULL)
    assert not folder.parent.exists()


def test_bad_arguments_are_refused_before_anything_runs(workspace, tmp_path):
    file = tmp_path / "report.md"
    (tmp_path / "run.yaml").write_text("task: sft")
    for to, options, words in [
        (tmp_path / "gone" / "report.md", {}, "a folder that exists"),
        (tmp_path, {}, "Name a file"),
        (tmp_path / "run.yaml", {}, "would be overwritten"),
        (file, {"only": ["sped"]}, "sped is no part"),
        (file, {"only": "sped"}, "sped is no part"),
        (file, {"minutes": float("nan")}, "above 0"),
    ]:
        with pytest.raises(InputError, match=words):
            workspace.gpu_report(to, **options)
    assert not file.exists()
