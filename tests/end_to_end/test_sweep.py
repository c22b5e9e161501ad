"""A real sweep from the command line, with a run that diverges and one that is ended early."""

import signal
import subprocess

import yaml

from support import planted
from support.commands import command
from support.console import TRAINWRIGHT


def test_a_sweep_outlives_ctrl_c_and_a_diverged_run_and_ends_its_poor_one(workspace, config, tmp_path, monkeypatch):
    planted.plant(monkeypatch, tmp_path, "poor_run_waits_to_be_judged")
    settings = {"train.steps": 10, "data.eval_fraction": 0.25, "train.schedule": "constant"}
    (file := tmp_path / "run.yaml").write_text(yaml.safe_dump(config | settings))
    arguments = ["sweep", file, "--vary", "train.learning_rate=1e30,3e-3,1e-2,1e-7", "--prune"]
    with subprocess.Popen(
        [TRAINWRIGHT, *arguments, "--runs-dir", workspace.runs_dir],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as first:
        assert any(line.startswith("Sweep ") for line in first.stderr)
        first.send_signal(signal.SIGINT)
        assert "The runs continue" in first.stderr.read()
    assert first.returncode == 0

    (sweep,) = workspace.sweeps()
    report = command(workspace, "sweeps", sweep.id, "--wait", "--json")
    diverged, *good, poor = report["runs"]
    losses = {run: min(each.scores["loss"] for each in workspace.history(run).evaluations[1:]) for run in good}
    assert report["best"] == min(losses, key=losses.get)
    assert report["ranking"][0]["score"] == min(losses.values())
    assert report["statuses"] == {"failed": 1, "finished": 2, "ended early": 1}
    *_, third, last = report["ranking"]
    assert (last["run"]["id"], last["diverged"], last["rank"]) == (diverged, True, None)
    assert (third["run"]["id"], third["run"]["status"], third["run"]["step"]) == (poor, "stopped", 5)
    assert third["ended_early"] == third["run"]["diagnosis"]
    assert "by step 4 of 10" in third["ended_early"]

    resumed = workspace.wait(workspace.resume(poor).id)
    assert (resumed.status, resumed.step, resumed.diagnosis) == ("finished", 10, None)
    extended = workspace.extend(report["best"], ["train.steps=1000"])
    assert extended.sweep_id is None
    assert workspace.show_sweep(sweep.id).statuses == {"failed": 1, "finished": 3}
