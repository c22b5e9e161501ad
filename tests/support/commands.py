"""Using the installed command, and waiting for what it starts."""

import json
import subprocess
import time
from pathlib import Path

import psutil

from support.console import TRAINWRIGHT
from trainwright.backend.store.run_folder import RunFolder


def command(workspace, *arguments, status=0):
    result = subprocess.run(
        [TRAINWRIGHT, *map(str, arguments), "--runs-dir", workspace.runs_dir],
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == status, result.stdout + result.stderr
    assert "Traceback" not in result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout + result.stderr


def until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return value


def folder_of(run):
    return RunFolder(Path(run.dir))


def processes_of(run):
    """Found by their command lines, not by anything that the run recorded."""
    return [process for process in psutil.process_iter(["cmdline"]) if run.dir in (process.info["cmdline"] or ())]


def weights(run):
    return (Path(run.model_dir) / "model.safetensors").read_bytes()


def stepping(workspace, run_id, past=0):
    def reached():
        run = workspace.show(run_id)
        assert run.status in ("queued", "running"), run.diagnosis
        return run.step > past and run.rank_pids and run

    return until(reached)
