"""Today's processes, still alive when a next release that adds a config key is installed under them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import until
from support.console import TRAINWRIGHT
from support.releases import copy_checkout, processes_in
from trainwright.backend.manager.locks import take_lock
from trainwright.backend.manager.scheduling.submission import create_run

_DISPATCH_WHEN_TOLD = """
import pathlib, sys
from trainwright.backend.manager.scheduling.queue import dispatch
print("loaded", flush=True)
input()
dispatch(pathlib.Path(sys.argv[1]))
"""


def add_a_key(package):
    schema, section = package / "backend/config/schema.py", "class TrainConfig(Section):\n"
    key = '    label_smoothing: Fraction = Field(0.0, title="Label smoothing")\n    """New."""\n'
    assert section in schema.read_text()
    schema.write_text(schema.read_text().replace(section, section + key))


def fail_to_start_once(package, sign):
    """As when the next release is half installed."""
    entry = package / "backend/__main__.py"
    whole = entry.read_text()
    entry.write_text(f"open({str(sign)!r}, 'w').close()\nimport not_installed_yet\n")
    (package / "backend/config/schema.py").touch()
    until(sign.exists)
    entry.write_text(whole)


@pytest.mark.parametrize("survivor", ["watcher", "supervisor"])
def test_a_process_from_before_an_upgrade_hands_a_newer_run_to_a_fresh_one(workspace, config, tmp_path, survivor):
    root, package = workspace.runs_dir, copy_checkout(tmp_path / "site/trainwright")
    environment = os.environ | {"PYTHONPATH": str(package.parent)}
    plan = workspace.plan(config | {"train.steps": 1, "compute.devices": "cpu"})[1]
    (tmp_path / "run.json").write_text(plan.config.model_dump_json())
    first = create_run(root, plan)
    first.update_state(status="running")
    with open(take_lock(first.lock_file)):  # noqa: PTH123  This test stands in for its supervisor.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
        process = subprocess.Popen([sys.executable, "-P", "-c", _DISPATCH_WHEN_TOLD, root], **pipes)
        assert process.stdout.readline()
        if survivor == "watcher":
            waiting = create_run(root, plan)
            process.communicate(b"\n")
            waiting.update_state(waiting_for=None)
            until(lambda: waiting.state().waiting_for)  # So the watcher has loaded its code.
            fail_to_start_once(package, tmp_path / "failed")
            waiting.update_state(waiting_for=None)
            until(lambda: waiting.state().waiting_for)
        add_a_key(package)
        command = [TRAINWRIGHT, "train", tmp_path / "run.json", "train.label_smoothing=0.1", "--detach", "--json"]
        newer = Path(json.loads(subprocess.check_output([*command, "--runs-dir", root], env=environment))["dir"])
        if survivor == "watcher":
            waiting.update_state(status="cancelled")
        else:  # Or the watcher that the new code started would do the survivor's work.
            for watcher in processes_in(root):
                if watcher.pid != process.pid:
                    watcher.kill()
            until(lambda: len(processes_in(root)) == 1)
        first.update_state(status="stopped")
    if survivor == "supervisor":
        process.communicate(b"\n")

    def state():
        return json.loads((newer / "state.json").read_text())

    until(lambda: state()["status"] not in ("queued", "running"), 300)
    assert state()["status"] == "finished", state()["diagnosis"]
    assert json.loads((newer / "run.json").read_text())["config"]["train"]["label_smoothing"] == 0.1
    until(lambda: not processes_in(root))
