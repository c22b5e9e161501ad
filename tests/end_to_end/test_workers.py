"""Starting processes of ours: their answers, their deaths, and the names by which earlier releases start them."""

import json
import os
import subprocess
import sys
from importlib import import_module

import psutil
import pytest

from support.commands import processes_of, stepping
from trainwright.backend import workers
from trainwright.backend.checkpoints.outputs import Finding
from trainwright.backend.data import hub
from trainwright.backend.preflight.hardware.torch_build import TorchBuild
from trainwright.backend.telemetry.host import memory_of_ranks

RELEASED = {
    "supervisor": "trainwright.backend.manager.supervisor",
    "queue-watcher": "trainwright.backend.manager.queue",
    "reload-check": "trainwright.backend.manager.behaviour",
    "slurm-job": "trainwright.backend.manager.job",
    "node": "trainwright.backend.manager.node",
    "rank": "trainwright.backend.core",
    "torchrun": "trainwright.backend.core.launch",
    "reload": "trainwright.backend.core.reload",
    "tracker": "trainwright.backend.core.tracker",
    "hardware": "trainwright.backend.core.hardware",
    "describe": "trainwright.backend.core.describe",
    "playground": "trainwright.backend.core.answering",
    "dry-load": "trainwright.backend.core.dry_load",
    "hub-data": "trainwright.backend.data.hub",
}


def released_command(name, *arguments):
    arguments = list(map(str, arguments))
    if name == "torchrun":
        place = arguments.index("--module") + 1
        arguments[place : place + 2] = [RELEASED["rank"]]
    return [sys.executable, "-P", "-m", RELEASED[name], *arguments]


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Puts a module on the path of every new process."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return lambda name, code: (tmp_path / f"{name}.py").write_text(code)


@pytest.mark.parametrize("name", workers.PROGRAMS)
def test_every_program_has_its_entry_point(name):
    assert callable(import_module(f"trainwright.backend.{workers.PROGRAMS[name].module}").main)


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_module_name_becomes_its_program_in_the_same_process(name, on_path):
    on_path(
        "sitecustomize",
        "import os, sys\n"
        "if sys.orig_argv[3] == 'trainwright.backend':\n"
        "    print(os.getpid(), sys.orig_argv[4:], flush=True); os._exit(0)",
    )
    old = [sys.executable, "-P", "-m", RELEASED[name], "a b", "", "-m"]
    with subprocess.Popen(old, stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate()[0] == f"{process.pid} {[name, 'a b', '', '-m']}\n"
    assert workers.program_of(old) == name


@pytest.mark.parametrize(("foreground", "processes"), [(False, 1), (True, 1), (True, 2)])
def test_a_run_finishes_when_started_by_the_released_command_lines(
    workspace, config, monkeypatch, foreground, processes
):
    monkeypatch.setattr(workers, "command", released_command)
    config = config | {"train.steps": 1, "data.eval_fraction": 0, "compute.processes": processes}
    run = workspace.wait(workspace.train(config, foreground=foreground).id, timeout=600)
    assert (run.status, run.restarts) == ("finished", 0), run.diagnosis


def test_a_released_console_finds_why_a_model_was_refused_on_the_last_line_of_standard_error(model, tmp_path):
    command = released_command("describe", tmp_path, "mlm", json.dumps({"name": str(model())}))
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode and result.stderr.splitlines()[-1].startswith("it is a llama model, but mlm needs")


def test_a_released_console_finds_a_cause_only_in_the_answer_of_a_download_that_failed():
    assert "cause" not in json.loads(workers.encoded(hub._Answer(files=["train.jsonl"])))
    output = subprocess.check_output(released_command("hub-data", "nobody/nothing", "", "train"))
    assert json.loads(output.splitlines()[-1])["cause"]


def test_what_a_library_prints_stays_out_of_the_answer_and_a_death_is_named(on_path):
    on_path("torch", "import os; print('{}'); os.write(1, b'native\\n'); raise ImportError('no libcuda')")
    with pytest.raises(workers.WorkerError, match=r"its process failed \(ImportError: no libcuda\)") as caught:
        workers.ask("hardware", TorchBuild)
    assert caught.value.log.startswith("{}\nnative\n")
    on_path("torch", "import os; os.kill(os.getpid(), 9)")
    with pytest.raises(workers.WorkerError, match="killed, most often for lack of memory"):
        workers.ask("hardware", TorchBuild)


@pytest.mark.parametrize("name", ["reload", "playground", "dry-load"])
def test_a_process_that_opens_a_saved_model_is_offline_before_its_libraries_load(name, on_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    on_path("torch", "import os, sys; sys.exit(os.environ['HF_HUB_OFFLINE'] + os.environ['USE_HUB_KERNELS'])")
    with pytest.raises(workers.WorkerError, match=r"\(10\)"):
        workers.ask(name, Finding)


def test_the_memory_of_a_real_rank_counts_as_free_after_its_run(workspace, config, monkeypatch):
    run = stepping(workspace, workspace.train(config | {"train.steps": 100_000}).id)
    rank, processes = psutil.Process(run.rank_pids[0]), processes_of(run)
    assert sorted(workers.program_of(each.cmdline()) for each in processes) == ["rank", "supervisor", "torchrun"]
    rank.suspend()
    monkeypatch.setattr(psutil, "process_iter", lambda: [psutil.Process(), rank])
    assert memory_of_ranks()[rank.pid] == rank.memory_info().rss > 0
    monkeypatch.undo()
    rank.resume()
