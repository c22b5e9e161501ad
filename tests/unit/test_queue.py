"""Who starts when, on GPUs that are stood in for. No process is started."""

import os
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.commands import folder_of, until
from support.machines import with_gpus
from trainwright.backend import InputError
from trainwright.backend.manager.scheduling import devices, launcher, leases, needs, queue, recount, submission
from trainwright.backend.manager.scheduling.launcher import launch
from trainwright.backend.manager.scheduling.leases import Need
from trainwright.backend.preflight import check


@pytest.fixture
def gpus(monkeypatch, workspace, request):
    machine, held = with_gpus(getattr(request, "param", 3)), {}

    def start(_module, path, *_, descriptor, **__):
        held[path.name] = descriptor

    for module, name in ((check, "machine_for"), (submission, "machine_for"), (leases, "this_machine")):
        monkeypatch.setattr(module, name, lambda *_: replace(machine))
    for module in (devices, recount, leases, launcher):
        monkeypatch.setattr(module, "read_gpus", lambda: machine.gpus)
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0.02)
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(queue, "start_detached", start)

    def end(run, status):
        if status:
            folder_of(run).update_state(status=status)
        os.close(held.pop(run.id))

    yield machine.gpus, end
    for run in workspace.list():
        folder_of(run).update_state(status="cancelled")
    for descriptor in held.values():
        os.close(descriptor)


def places(workspace, *runs):
    queue.dispatch(workspace.runs_dir)
    states = [folder_of(run).state() for run in runs]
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


@pytest.mark.parametrize("gpus", [1], indirect=True)
def test_a_busy_gpu_whose_small_owner_is_hidden_is_in_use_to_the_check_the_queue_and_other_work(
    workspace, config, gpus
):
    gpus[0][0].memory_used_bytes, gpus[0][0].load_percent, said = 600 << 20, 94, []
    assert "GPU 0 is in use by another program" in workspace.plan(config)[1].compute.reasons["processes"]
    with leases.lease_device(workspace.runs_dir, Need("the export"), lambda: bool(said), said.append) as turn:
        assert (turn, said) == (None, ["Waiting for another program, on GPU 0."])
    assert places(workspace, workspace.train(config)) == ["another program, on GPU 0"]


def test_other_work_takes_a_free_gpu_and_is_told_when_a_run_wants_it(workspace, config, gpus):
    first = workspace.train(config | {"compute.processes": 2})
    with leases.lease_device(workspace.runs_dir, Need("the playground")) as turn:
        assert (turn.environment, turn.is_wanted()) == ({"CUDA_VISIBLE_DEVICES": "GPU-2"}, False)
        pinned = workspace.train(config | {"compute.devices": [2]})
        assert (pinned.status, turn.is_wanted()) == ("queued", True)
        assert places(workspace, first, pinned) == [["GPU-0", "GPU-1"], "the playground, on GPU 2"]
    assert workspace.show(pinned.id).status == "running"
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
    folder = folder_of(workspace.train(config))
    monkeypatch.delenv("NCCL_DEBUG")
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    with monkeypatch.context() as patch:
        patch.setattr("subprocess.Popen", lambda _, env, **__: env)
        given = launch([folder], folder.spec().compute, [])
    assert (given["NCCL_DEBUG"], "NCCL_P2P_DISABLE" in given) == ("INFO", False)
    assert "hush" not in folder.state_file.read_text()


def occupy(cards, *numbers):
    """Another program is on these, and on no others."""
    for gpu in cards:
        gpu.memory_used_bytes = (30 << 30) * (gpu.index in numbers)


def named(*numbers):
    return [f"GPU-{number}" for number in numbers]


def compute_of(workspace, run):
    return workspace.spec(run.id).compute


@pytest.mark.parametrize("gpus", [8], indirect=True)
def test_a_default_run_takes_the_free_cards_and_says_so(workspace, config, gpus):
    occupy(gpus[0], 2)
    run = workspace.train(config)
    assert places(workspace, run) == [named(0, 1, 3, 4, 5, 6, 7)]
    assert compute_of(workspace, run).reasons["processes"] == "one for each free GPU; GPU 2 is in use"


@pytest.mark.parametrize("gpus", [8], indirect=True)
def test_a_default_run_waits_for_our_runs_sooner_than_take_under_half_the_cards(workspace, config, gpus):
    small, most = workspace.train(config | {"compute.processes": 1}), workspace.train(config)
    assert places(workspace, small, most) == [named(0), named(1, 2, 3, 4, 5, 6, 7)]
    gpus[1](small, "finished")
    second, behind = workspace.train(config), workspace.train(config | {"compute.processes": 1})
    assert places(workspace, second, behind) == [f"run {most.id}", f"run {second.id}"]
    gpus[1](most, "finished")
    assert sorted(places(workspace, second)[0]) == named(*range(8))


def test_a_waiting_run_is_counted_again_once_the_free_cards_have_settled(workspace, config, gpus, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(recount, "time", SimpleNamespace(time=lambda: now[0]))
    occupy(gpus[0], 0, 1, 2)
    run = workspace.train(config)
    for busy in ((1, 2), (2,), (2,)):
        occupy(gpus[0], *busy)
        assert places(workspace, run)[0].startswith("another program, on GPU")
        now[0] += 6
    assert places(workspace, run) == [named(0, 1)]
    assert compute_of(workspace, run).processes == 2


def test_a_run_that_was_planned_for_few_cards_takes_those_that_came_free(workspace, config, gpus):
    occupy(gpus[0], 1, 2)
    first, second = workspace.train(config), workspace.train(config)
    assert compute_of(workspace, second).processes == 1
    occupy(gpus[0])
    gpus[1](first, "finished")
    assert places(workspace, second) == [named(0, 1, 2)]


@pytest.mark.parametrize("short_by", [0, 1])
def test_a_run_that_fits_only_on_all_the_cards_or_not_quite_waits_for_them(
    workspace, config, gpus, model, monkeypatch, short_by
):
    monkeypatch.setattr(recount, "_SETTLE_SECONDS", 0)
    config = config | {"model.name": model(hidden_size=512, intermediate_size=1024), "compute.strategy": "fsdp"}
    needed = workspace.check(config, ["compute.activation_checkpointing=true"]).estimate.peak_bytes
    for gpu in gpus[0]:
        gpu.memory_total_bytes = needed - short_by
    occupy(gpus[0], 2)
    run = workspace.train(config)
    assert places(workspace, run) == ["another program, on GPU 2"]
    assert compute_of(workspace, run).reasons["processes"] == "it does not fit on 2 GPUs, so it waits for 3"


@pytest.mark.parametrize(
    ("strategy", "deterministic", "processes"), [("ddp", False, 3), ("zero2", False, 2), ("ddp", True, 2)]
)
def test_a_resume_is_counted_again_unless_its_checkpoint_binds_it(
    workspace, config, gpus, monkeypatch, strategy, deterministic, processes
):
    machine = replace(with_gpus(), gpus=gpus[0], has_deepspeed=True)
    for module in (check, submission):
        monkeypatch.setattr(module, "machine_for", lambda _: machine)
    occupy(gpus[0], 0)
    run = workspace.train(config | {"compute.strategy": strategy, "compute.deterministic": deterministic})
    folder_of(run).checkpoint(4).mkdir(parents=True)
    gpus[1](run, "stopped")
    occupy(gpus[0])
    workspace.resume(run.id, ["compute.micro_batch_tokens=512"])
    assert workspace.timeline(run.id)[-1].message == "The resume changed compute.micro_batch_tokens from auto to 512."
    assert len(places(workspace, run)[0]) == compute_of(workspace, run).processes == processes


@contextmanager
def asking(workspace, need):
    """Yields what the work was told, and the devices that it got."""
    said, got, done = [], [], threading.Event()

    def ask():
        with leases.lease_device(workspace.runs_dir, need, done.is_set, said.append) as turn:
            got.append(turn and turn.device)

    workspace.runs_dir.mkdir(exist_ok=True)
    (thread := threading.Thread(target=ask)).start()
    try:
        yield said, got
    finally:
        done.set()
        thread.join()


def test_work_that_waits_says_for_what_and_can_be_sent_to_the_cpu(workspace, config, gpus):
    occupy(gpus[0], 2)
    gpus[0][2].pids = [4242]
    run = workspace.train(config)
    words = "{}, on GPU 0 and GPU 1; or another program (pid 4242), on GPU 2"
    with asking(workspace, Need("the export", "either")) as (said, got):
        assert until(lambda: said) == [f"Waiting for {words.format(f'run {run.id}')}."]
        (entry,) = workspace.waiting()
        assert (entry.work, entry.waiting_for, got) == ("the export", words.format(f"the run “{run.name}”"), [])
        workspace.use_cpu(entry.id)
        assert until(lambda: got) == ["cpu"]
    assert workspace.waiting() == []
    with pytest.raises(InputError, match="is not waiting"):
        workspace.use_cpu(entry.id)


def test_work_leaves_for_the_cpu_by_itself_only_if_it_may_and_other_programs_hold_every_gpu(workspace, config, gpus):
    occupy(gpus[0], 0, 1, 2)
    workspace.train(config)  # It waits for them too, and so is no reason to stay.
    with asking(workspace, Need("the reload check", "either")) as (_, got):
        assert until(lambda: got) == ["cpu"]
    with asking(workspace, Need("the reload check", "gpu")) as (said, got):
        assert (until(lambda: said), got) == (["Waiting for another program, on GPU 0, GPU 1 and GPU 2."], [])


@pytest.mark.parametrize(
    ("quantize", "trained_on", "spare", "cpu", "devices"),
    [
        ("none", "cuda", 4000, False, ("either", "cpu")),
        ("none", "cuda", 1500, False, ("gpu", "cpu")),
        ("4bit", "cuda", 4000, False, ("gpu", "gpu")),
        ("4bit", "cuda", 4000, True, ("cpu", "cpu")),
        ("4bit", "cpu", 4000, False, ("cpu", "cpu")),
    ],
)
def test_quantised_and_large_models_keep_to_their_device(
    tmp_path, monkeypatch, quantize, trained_on, spare, cpu, devices
):
    (tmp_path / "model.safetensors").write_bytes(bytes(1000))
    monkeypatch.setattr(needs, "spare_memory_bytes", lambda: spare)
    recorded = SimpleNamespace(quantize=quantize, device=trained_on)
    found = needs.need_to_load("", tmp_path, None, recorded, cpu), needs.need_to_convert("", tmp_path, recorded, cpu)
    assert tuple(need.device for need in found) == devices


@pytest.mark.parametrize(
    ("own", "uuids", "kernel", "grows", "timed"),
    [
        ({}, named(0), "6.8.0", True, False),
        ({}, named(0, 1), "6.8.0", True, True),
        ({"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}, named(0), "6.8.0", False, False),
        ({"PYTORCH_CUDA_ALLOC_CONF": "", "TORCH_NCCL_ENABLE_TIMING": "0"}, named(0, 1), "6.8.0", False, False),
        ({"CUDA_DEVICE_MAX_CONNECTIONS": "1"}, named(0, 1), "6.8.0", True, False),
        ({}, named(0), "5.15.167.4-microsoft-standard-WSL2", False, False),
        ({}, ["MIG-0"], "6.8.0", False, False),
    ],
)
def test_the_ranks_cuda_defaults_yield_to_the_user_and_to_the_platform(
    workspace, config, gpus, monkeypatch, own, uuids, kernel, grows, timed
):
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    folder = folder_of(workspace.train(config | {"compute.processes": len(uuids)}))
    with monkeypatch.context() as patch:
        patch.setattr("platform.release", lambda: kernel)
        patch.setattr("subprocess.Popen", lambda _, env, **__: env)
        given = launch([folder], folder.spec().compute, uuids)
    assert (given.get("PYTORCH_CUDA_ALLOC_CONF") == "expandable_segments:True") == grows
    assert (given.get("TORCH_NCCL_ENABLE_TIMING") == "1") == timed
