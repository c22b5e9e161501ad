"""Stopping, killing and resuming real processes."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support import tiny
from support.commands import command, processes_of, stepping, until, weights
from support.console import TRAINWRIGHT
from trainwright.backend import InputError
from trainwright.backend.manager.scheduling.submission import create_run

ENDLESS = {"train.steps": 10**6, "eval.every_steps": 10**6}


def test_a_run_that_is_stopped_then_killed_with_no_restarts_ends_as_an_undisturbed_one(workspace, config, model):
    config = config | {
        "model.name": model("llama-dropout"),
        "train.steps": 250,
        "checkpoint.every_steps": 10,
        "checkpoint.keep": 1,
        "recovery.max_restarts": 0,
        "eval.patience": 1000,  # So that a stop leaves out no evaluation.
    }
    run = stepping(workspace, workspace.train(config).id, past=12)
    undisturbed = workspace.train(config)
    assert undisturbed.status == "queued"

    stopped = workspace.stop(run.id)
    assert stopped.status == "stopped"
    assert workspace.checkpoints(run.id)[-1].step == stopped.step < 250
    assert workspace.timeline(run.id)[-1].message == "Stopped."
    assert workspace.wait(undisturbed.id).status == "finished"

    workspace.resume(run.id)
    rank = psutil.Process(stepping(workspace, run.id, past=stopped.step).rank_pids[0])
    draft = Path(run.dir) / "checkpoints/.drafts"

    def frozen_in_a_save():
        rank.suspend()
        until(lambda: rank.status() == psutil.STATUS_STOPPED)
        return any(draft.glob("*/model")) or rank.resume()

    until(frozen_in_a_save)
    rank.kill()
    failed = workspace.wait(run.id)
    assert failed.status == "failed"
    assert failed.diagnosis.startswith("Rank 0 was killed by SIGKILL while ")
    assert workspace.checkpoints(run.id)[-1].step < failed.step
    assert workspace.verify(run.id).ok

    workspace.resume(run.id)
    psutil.Process(stepping(workspace, run.id, past=failed.step).rank_pids[0]).parent().parent().terminate()
    shut_down = command(workspace, "wait", run.id, "--json", status=1)
    assert (shut_down["status"], shut_down["step"]) == ("interrupted", workspace.checkpoints(run.id)[-1].step)

    assert command(workspace, "resume", run.id, "--json")["status"] == "finished"
    assert [(step.step, step.loss) for step in workspace.metrics(run.id)] == [
        (step.step, step.loss) for step in workspace.metrics(undisturbed.id)
    ]
    assert weights(workspace.show(run.id)) == weights(workspace.show(undisturbed.id))
    scores = {each.step: each.scores["loss"] for each in workspace.history(run.id).evaluations}
    best = min(scores, key=scores.get)
    assert best != 250, "this recipe should overfit"
    assert [(item.step, item.best) for item in workspace.checkpoints(run.id)] == [(best, True), (250, False)]
    found, expected = (
        {alert for alert in workspace.show(each.id).alerts if "has risen" in alert} for each in (run, undisturbed)
    )
    assert found == expected
    assert f"at step {best} to" in min(expected)


def test_two_runs_at_once_a_forced_stop_and_a_signal(workspace, config, tmp_path):
    data = shutil.copy(config["data.train"], tmp_path / "mine.jsonl")
    (tmp_path / "run.json").write_text(json.dumps(config | ENDLESS | {"data.train": str(data)}))
    (tmp_path / "json.py").write_text("raise SystemExit('the working folder shadowed a module')")
    train = [TRAINWRIGHT, "train", "run.json", "--json", "--runs-dir", workspace.runs_dir]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
    # A background job inherits an ignored SIGINT, which a terminal's command never has.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
    following = subprocess.Popen([*train, "name=followed", "compute.processes=2"], **options)
    until(workspace.list)
    foreground = subprocess.Popen([*train, "name=foreground", "--foreground"], **options)
    try:
        until(lambda: len(workspace.list()) == 2)
        followed, other = stepping(workspace, "followed"), stepping(workspace, "foreground")
        os.killpg(following.pid, signal.SIGINT)
        assert json.loads(following.communicate(timeout=60)[0])["status"] == "running"
        assert len(stepping(workspace, "followed", past=followed.step).rank_pids) == 2
        assert workspace.stop(workspace.train(config).id).status == "cancelled"

        psutil.Process(followed.rank_pids[1]).suspend()
        assert command(workspace, "stop", "followed", "--force", "--json")["status"] == "stopped"
        until(lambda: not processes_of(followed), 30)
        assert workspace.timeline(followed.id)[-1].message.startswith("Stopped without saving.")
        stepping(workspace, "foreground", past=workspace.show(other.id).step)

        foreground.terminate()
        ended = json.loads(foreground.communicate(timeout=60)[0])
        assert (foreground.returncode, ended["status"]) == (0, "stopped")
        assert workspace.checkpoints(other.id)[-1].step == ended["step"]
    finally:
        following.kill()
        foreground.kill()
    tiny.write_jsonl(data, tiny.chats(41))
    with pytest.raises(InputError, match="has changed since the run began"):
        workspace.resume(other.id)


def test_a_run_that_prints_ten_megabytes_finishes_with_nobody_reading(workspace, config, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif 'LOCAL_RANK' in os.environ: print(('x' * 99 + '\\n') * 100_000)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    run = workspace.wait(workspace.train(config | {"train.steps": 1}).id)
    assert run.status == "finished"
    assert len(workspace.logs(run.id)) > 10**7


def test_a_lora_run_does_not_go_on_over_other_base_weights(workspace, config, model):
    folder = model(initializer_range=0.1)
    run = create_run(workspace.runs_dir, workspace.plan(config | {"model.name": folder, "lora.rank": 2})[1])
    shutil.copy(model() / "model.safetensors", folder)
    assert "no longer has the weights" in workspace.wait(run.id).diagnosis


def test_evaluation_memory_does_not_grow_with_its_rows(workspace, config, model, tmp_path):
    """Keeping the logits of the larger set would take gigabytes."""

    def peak(rows):
        held_out = tiny.write_jsonl(tmp_path / f"{rows}.jsonl", tiny.chats(3, seed=1)[1:2] * rows)
        changes = {
            "model.name": model(vocab_size=32_000),
            "data.eval": held_out,
            "train.steps": 1,
            "compute.micro_batch_tokens": 256,
        }
        run = workspace.wait(workspace.train(config | changes).id)
        assert run.status == "finished"
        return run.peak_bytes

    assert peak(1000) <= 1.05 * peak(100)
