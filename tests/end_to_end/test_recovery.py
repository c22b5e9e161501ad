"""Each fault that a run must survive or explain, with real processes."""

import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from support import tiny
from support.campaign import Campaign
from support.commands import command, folder_of, processes_of, until, weights
from support.disks import mounted
from support.planted import plant
from trainwright.backend import Workspace
from trainwright.backend.manager.scheduling.launcher import launch
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.supervision.diagnosis import diagnose

TWELVE_STEPS = {"train.steps": 12, "checkpoint.every_steps": 4, "checkpoint.keep": 3}
"""As the `finished` run."""


def losses(workspace, run):
    return [(step.step, step.loss) for step in workspace.metrics(run.id)]


def said(workspace, run, kind):
    return [notice.message for notice in workspace.timeline(run.id) if notice.kind == kind]


def test_kills_of_each_process_leave_the_undisturbed_runs_weights(workspace, config, model):
    events = [("kill rank", "saving"), ("kill launcher", "training"), ("kill supervisor", "saving")]
    events += [(kind, 0) for kind in ("pin", "delete", "kill console", "copy")]  # While the rank starts again.
    with Campaign(workspace, config | {"model.name": model("llama-dropout")}, seed=0) as campaign:
        run = campaign.disturb({"processes": 1, "devices": "cpu"}, events)
    assert (events, campaign.events.total(), len(campaign.pinned)) == ([], 7, 1)
    rank, launcher, supervisor = said(workspace, run, "restart")
    assert rank.startswith("Rank 0 was killed by SIGKILL while ")
    assert launcher == "The launcher was killed by SIGKILL. Restart 2 of 100."
    assert "when the console started" in supervisor
    assert run.restarts == 3


def test_a_hung_rank_and_a_frozen_one_are_named_and_a_slow_save_is_no_stall(
    workspace, finished, config, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "stalls")
    run = workspace.train(config | TWELVE_STEPS | {"compute.processes": 2, "recovery.stall_seconds": 3})
    hang = until(lambda: workspace.show(run.id).stall)
    assert "Rank 1 is behind while training at step 5" in hang.summary
    assert "in sleeps_for_ever. Rank 0 is waiting in all_reduce while training at step 6" in hang.summary
    assert re.fullmatch(r"strategies/base\.py:\d+ in backward", hang.ranks[0].line)  # DDP reduces the gradients there.
    assert [("sleeps_for_ever" in rank.stack, "in _train\n" in rank.stack) for rank in hang.ranks] == [
        (False, True),
        (True, True),
    ]

    run = workspace.wait(run.id)
    assert "Rank 0 is frozen while training at step 9" in run.stall.summary
    assert "Rank 1 is waiting in all_reduce" in run.stall.summary
    assert (run.status, run.restarts, run.diagnosis) == ("finished", 2, None)
    assert said(workspace, run, "began")[1:] == [f"Resumed from the checkpoint of step {step}." for step in (4, 8)]
    assert (weights(run), losses(workspace, run)) == (weights(finished), losses(workspace, finished))
    until(lambda: not processes_of(run), 30)


@pytest.fixture
def webhook():
    """It fails the first call, as a server that is restarting would."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            calls.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(503 if len(calls) == 1 else 204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/secret", calls
        server.shutdown()


def test_out_of_memory_shrinks_what_was_auto_and_the_webhook_hears_only_of_the_end(
    workspace, finished, config, monkeypatch, tmp_path, webhook
):
    plant(monkeypatch, tmp_path, "short_of_memory")
    run = workspace.wait(workspace.train(config | TWELVE_STEPS | {"report.webhook": webhook[0]}).id)
    smaller, recomputing = said(workspace, run, "restart")
    assert "ran out of memory. Restart 1 of 3, with compute.micro_batch_tokens=" in smaller
    assert "with compute.activation_checkpointing=true" in recomputing
    assert (run.status, run.observed["activation_checkpointing"].ran) == ("finished", True)
    found, expected = (dict(losses(workspace, each)) for each in (run, finished))
    assert found == pytest.approx(expected, abs=1e-4)
    until(lambda: len(webhook[1]) == 2, 30)
    assert [(call["run"]["id"], call["run"]["status"]) for call in webhook[1]] == [(run.id, "finished")] * 2


def test_a_resume_with_the_diagnosis_fix_finishes_the_run_that_ran_out_of_memory(
    workspace, finished, config, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "short_of_memory")
    run = workspace.wait(workspace.train(config | TWELVE_STEPS | {"recovery.max_restarts": 0}).id)
    fix = [f"compute.micro_batch_tokens={workspace.spec(run.id).data.longest_row}"]
    assert (run.status, run.fix) == ("failed", [*fix, "compute.activation_checkpointing=true"])
    resumed = command(workspace, "resume", run.id, "--fix", "--json")
    assert (resumed["status"], resumed["restarts"], resumed["fix"]) == ("finished", 0, [])
    assert dict(losses(workspace, run)) == pytest.approx(dict(losses(workspace, finished)), abs=1e-4)


def test_a_kernel_that_faults_is_switched_off_and_the_run_goes_on_with_no_restart_to_spend(
    workspace, finished, config, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "norm_kernel_faults")
    changes = {"checkpoint.every_steps": 1, "recovery.max_restarts": 0}
    run = workspace.wait(workspace.train(config | TWELVE_STEPS | changes).id)
    assert (run.status, run.restarts, run.diagnosis) == ("finished", 1, None)
    assert said(workspace, run, "restart") == [
        "A kernel faulted (RuntimeError: planted in the kernel). Restart with native RMS norms switched off; the "
        "recipe is unchanged."
    ]
    assert said(workspace, run, "began")[1].startswith("Resumed from the checkpoint of step")
    ran, off = run.observed["kernels"].note.split("; off: ")
    assert off == "native RMS norms, since it faulted while training at step 3"
    assert "RMS norms" in finished.observed["kernels"].note
    assert ("RMS norms" in ran, "gated MLPs" in ran) == (False, True)
    assert dict(losses(workspace, run)) == pytest.approx(dict(losses(workspace, finished)), abs=1e-4)
    assert folder_of(run).state().restarts_forgiven == 1


@pytest.fixture
def small_disk(tmp_path):
    with mounted(tmp_path / "disk", "-t", "tmpfs", "-o", "size=8m", "none") as disk:
        yield disk


def test_a_full_disk_keeps_earlier_checkpoints_and_says_how_much_room_is_needed(
    small_disk, config, monkeypatch, tmp_path
):
    plant(monkeypatch, tmp_path, "disk_fills_in_a_save")
    workspace = Workspace(small_disk)
    run = workspace.wait(workspace.train(config | TWELVE_STEPS).id)
    assert (run.status, run.restarts) == ("failed", 0)
    assert run.diagnosis.startswith("The disk is full: a checkpoint needs 3")
    assert [(info.step, info.ok) for info in workspace.checkpoints(run.id)] == [(4, True)]
    (small_disk / "hog").unlink()
    assert workspace.wait(workspace.resume(run.id).id).status == "finished"
    assert [step for step, _ in losses(workspace, run)] == list(range(1, 13))


def test_a_rank_with_no_room_even_for_its_last_words_still_tells_of_the_full_disk(small_disk, config):
    workspace = Workspace(small_disk)
    run = create_run(small_disk, workspace.plan(config)[1])
    run.ranks.mkdir()
    subprocess.run(["dd", "if=/dev/zero", f"of={small_disk}/hog", "bs=4k"], capture_output=True)
    status = launch([run], run.spec().compute, []).wait()
    assert (run.heartbeats(0), run.log_file.read_bytes()) == ([], b"")
    assert diagnose(run, [], status).cause.startswith("The disk is full")


def test_a_damaged_newest_checkpoint_is_passed_over_and_said_so(workspace, finished):
    expected = weights(finished)
    (Path(finished.model_dir) / "model.safetensors").write_bytes(expected[:-9])
    assert not workspace.verify(finished.id).ok
    run = workspace.wait(workspace.resume(finished.id).id)
    assert (run.status, weights(run)) == ("finished", expected)
    assert run.alerts[-1].startswith("Step 12: This checkpoint was passed over")


def test_a_fault_that_would_repeat_is_not_retried_and_the_queue_goes_on(workspace, config, tmp_path):
    tiny.claim_another_layer(tiny.make_model(tmp_path / "model"))
    (tmp_path / "run.json").write_text(json.dumps(config | {"model.name": "model"}))
    bad = command(workspace, "train", tmp_path / "run.json", "--detach", "--json")
    last, following = (workspace.train(config | {"train.steps": 1}) for _ in range(2))
    assert [last.waiting_for, following.waiting_for] == [f"run {bad['id']}", f"run {last.id}"]
    command(workspace, "move", following.id, 1)

    # Nobody asks after them meanwhile.
    until(lambda: folder_of(following).state().status == "running")
    assert workspace.stop(last.id).status == "cancelled"
    assert workspace.wait(following.id).status == "finished"
    assert "lacks 9 of the weights that LlamaForCausalLM needs" in command(workspace, "wait", bad["id"], status=1)
    assert workspace.show(bad["id"]).restarts == 0


def test_a_rehearsal_measures_the_real_thing_and_leaves_nothing(workspace, config, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(config))
    report = command(workspace, "check", tmp_path / "run.json", "train.steps=100000", "--rehearse", "--json")
    trial = report["rehearsal"]
    assert (trial["ok"], trial["verified"], trial["steps"]) == (True, True, 3)
    tokens = report["data"]["train_tokens"] * 100_000 / report["recipe"]["steps_per_epoch"]
    assert trial["seconds_to_finish"] == pytest.approx(tokens / trial["tokens_per_second"], rel=0.2)
    assert trial["peak_bytes"] > 100 << 20
    assert [path for path in workspace.runs_dir.iterdir() if path.is_dir()] == []
