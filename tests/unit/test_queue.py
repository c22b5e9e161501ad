"""Who starts when, on GPUs that are stood in for. No process is started."""

import os
from dataclasses import replace

import pytest

from support.machines import with_gpus
from trainwright.backend import InputError
from trainwright.backend.manager import devices, queue, submission, turns
from trainwright.backend.manager.launcher import launch
from trainwright.backend.preflight import check


@pytest.fixture
def gpus(monkeypatch, workspace):
    machine, held = with_gpus(3), {}

    def start(_module, path, *_, descriptor, **__):
        held[path.name] = descriptor

    for module, name in ((check, "machine_for"), (submission, "machine_for"), (turns, "this_machine")):
        monkeypatch.setattr(module, name, lambda *_: replace(machine))
    monkeypatch.setattr(devices, "read_gpus", lambda: machine.gpus)
    monkeypatch.setattr(queue, "start_detached", start)

    def end(run, status):
        if status:
            workspace._folder(run.id).update_state(status=status)
        os.close(held.pop(run.id))

    yield machine.gpus, end
    for run in workspace.list():
        workspace._folder(run.id).update_state(status="cancelled")
    for descriptor in held.values():
        os.close(descriptor)


def places(workspace, *runs):
    queue.dispatch(workspace.runs_dir)
    states = [workspace._folder(run.id).state() for run in runs]
    return [
        state.gpus if state.status == "running" else workspace.show(run.id).waiting_for
        for run, state in zip(runs, states, strict=True)
    ]


def test_runs_start_in_order_as_gpus_come_free_and_never_share_unless_asked(workspace, config, gpus):
    first, wide, narrow = (workspace.train(config | {"compute.processes": count}) for count in (2, 2, 1))
    assert places(workspace, first, wide, narrow) == [["GPU-0", "GPU-1"], f"run {first.id}", f"run {wide.id}"]
    workspace.move(narrow.id, 1)
    assert places(workspace, wide, narrow) == [f"run {first.id}", ["GPU-2"]]
    sharing = workspace.train(config | {"compute": {"devices": [2], "share_devices": True}})
    gpus[1](first, "failed")
    assert places(workspace, wide, sharing) == [["GPU-0", "GPU-1"], ["GPU-2"]]
    with pytest.raises(InputError, match="is not waiting"):
        workspace.move(wide.id, 1)


def test_a_gpu_that_another_program_uses_is_left_alone(workspace, config, gpus):
    gpus[0][0].memory_used_bytes, gpus[0][1].memory_used_bytes = 30 << 30, 300 << 20
    free, pinned = (workspace.train(config | {"compute": each}) for each in ({"processes": 1}, {"devices": [0]}))
    assert places(workspace, free, pinned) == [["GPU-1"], "another program, on GPU 0"]
    assert queue.is_watched(workspace.runs_dir)
    gpus[0][0].memory_used_bytes = 0
    assert places(workspace, pinned) == [["GPU-0"]]


def test_other_work_takes_a_free_gpu_and_is_told_when_a_run_wants_it(workspace, config, gpus):
    workspace.train(config | {"compute.processes": 2})
    with turns.device_turn(workspace.runs_dir) as turn:
        assert (turn.environment, turn.is_wanted()) == ({"CUDA_VISIBLE_DEVICES": "GPU-2"}, False)
        run = workspace.train(config | {"compute.processes": 1})
        assert (run.status, turn.is_wanted()) == ("queued", True)
    assert workspace.show(run.id).status == "running"
    assert "the devices are in use" in workspace.check(config, rehearse=True).errors[0].message


def test_after_a_reboot_interrupted_runs_go_first_until_their_restarts_are_spent(workspace, config, gpus):
    run, waiting = (workspace.train(config | {"recovery.max_restarts": 1}) for _ in range(2))
    gpus[1](run, None)
    assert [(each.id, each.status, each.restarts) for each in workspace.recover()] == [(run.id, "running", 1)]
    gpus[1](run, None)
    assert workspace.recover() == []
    assert [workspace.show(each.id).status for each in (run, waiting)] == ["interrupted", "running"]


def test_a_queued_run_gets_its_submitters_settings_and_no_secret_is_kept(workspace, config, gpus, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("HF_TOKEN", "hush")
    folder = workspace._folder(workspace.train(config).id)
    monkeypatch.delenv("NCCL_DEBUG")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", lambda _, env, **__: env)
        given = launch([folder], folder.spec().compute, [])
    assert (given["NCCL_DEBUG"], "NCCL_P2P_DISABLE" in given) == ("INFO", False)
    assert "hush" not in folder.state_file.read_text()
