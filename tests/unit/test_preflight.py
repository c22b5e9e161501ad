import sys
from dataclasses import replace
from importlib.metadata import version
from itertools import accumulate

import pytest
import torch

from support import tiny
from support.machines import CPU, with_cards, with_gpus
from trainwright.backend import InputError
from trainwright.backend.config.schema import ComputeConfig
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.core.tasks import task_class
from trainwright.backend.manager.diagnostics.doctor import examine
from trainwright.backend.manager.scheduling.slurm import warning_seconds
from trainwright.backend.preflight import check
from trainwright.backend.preflight.compute import place
from trainwright.backend.preflight.hardware import versions
from trainwright.backend.preflight.hardware.machine import _gpus_for_a_job, this_machine
from trainwright.backend.store.model_description import read_description


def test_problems_of_every_kind_come_together_and_no_run_is_created(workspace, config):
    bad = config | {
        "train.batch_size": 0,
        "data.eval": "gone.jsonl",
        "lora.targets": ["q_proj", "v_porj"],
        "data.max_length": 999,
    }
    with pytest.raises(InputError) as refusal:
        workspace.train(bad)
    problems = {problem.key: problem.message for problem in refusal.value.problems}
    assert set(problems) == {"train.batch_size", "data.eval", "lora.targets", "data.max_length"}
    assert problems["lora.targets"].startswith(
        "v_porj matches no layer of this model. Choose among down_proj, gate_proj"
    )
    assert not workspace.runs_dir.exists()


def test_known_mistakes_do_not_wait_for_the_model_to_be_described(workspace, config, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(check, "describe_into", lambda *_: pytest.fail("it waited"))
    report = workspace.check(
        config | {"model": {"name": tmp_path, "from_scratch": True}, "seed": "x", "data.train": "gone"}
    )
    assert [error.key for error in report.errors] == ["seed", "data.train"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("./gone", "is not a folder"),
        ("not a name!", "neither a folder nor a hub id"),
        ("owner/gone", "hub did not provide"),
    ],
)
def test_a_model_that_is_not_there_is_named(workspace, config, name, cause):
    (error,) = workspace.check(config | {"model.name": name}).errors
    assert error.key == "model.name"
    assert cause in error.message


@pytest.mark.parametrize(
    ("machine", "expected"),
    [
        (CPU, (1, "fp32")),
        (replace(CPU, cpu_has_bf16=True), (1, "bf16")),
        (with_gpus(4), (4, "bf16")),
        (with_gpus(2, capability=(7, 0)), (2, "fp16")),
    ],
)
def test_auto_follows_the_hardware(machine, expected):
    placement = place(ComputeConfig(), machine)
    assert (placement.processes, placement.precision) == expected
    assert placement.errors == placement.warnings == []


@pytest.mark.parametrize(
    ("machine", "asked", "key"),
    [
        (CPU, {"strategy": "zero3"}, "strategy"),
        (CPU, {"strategy": "ddp", "offload": True}, "offload"),
        (CPU, {"compile": True}, "compile"),
        (CPU, {"nodes": 2}, "nodes"),
        (CPU, {"launcher": "slurm"}, "launcher"),
        (CPU, {"devices": [0]}, "devices"),
        (CPU, {"attention": "cudnn"}, "attention"),
        (with_gpus(), {"processes": 3}, "processes"),
        (with_gpus(), {"devices": [1, 1]}, "devices"),
        (with_gpus(), {"attention": "flash", "precision": "fp32"}, "attention"),
        (with_gpus(capability=(7, 0)), {"precision": "bf16"}, "precision"),
    ],
)
def test_what_the_machine_cannot_do_is_refused(machine, asked, key):
    assert [error.key for error in place(ComputeConfig(**asked), machine).errors] == [f"compute.{key}"]


def test_liger_is_refused_on_a_cpu_unless_triton_interprets(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for machine, devices in ((CPU, "auto"), (with_gpus(), "cpu")):
        (error,) = place(ComputeConfig(kernels="liger", devices=devices), machine).errors
        assert (error.key, "need a GPU" in error.message) == ("compute.kernels", True)
    assert not place(ComputeConfig(kernels="liger"), with_gpus()).errors
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert not place(ComputeConfig(kernels="liger"), CPU).errors


@pytest.mark.parametrize(("module", "package"), [("liger_kernel", "liger-kernel"), ("triton", "triton")])
def test_a_missing_liger_is_refused_if_asked_for_and_warned_of_under_auto(monkeypatch, module, package):
    monkeypatch.setitem(sys.modules, module, None)
    machine = replace(with_gpus(), missing_for_liger=this_machine().missing_for_liger)
    asked, auto, native = (place(ComputeConfig(kernels=each), machine) for each in ("liger", "auto", "native"))
    for (problem,) in (asked.errors, auto.warnings):
        assert (problem.key, package in problem.message) == ("compute.kernels", True)
        assert "pip install -e '.[liger]'" in problem.message
    assert asked.warnings == auto.errors == native.errors == native.warnings == []
    assert place(ComputeConfig(devices="cpu"), machine).warnings == []


def test_cudnn_attention_is_allowed_with_a_warning():
    placement = place(ComputeConfig(attention="cudnn"), with_gpus())
    (warning,) = placement.warnings
    assert (placement.errors, warning.key, "anew for each shape" in warning.message) == ([], "compute.attention", True)


def test_doctor_shows_the_versions_of_liger_and_triton(tmp_path):
    facts = examine(tmp_path, selftest=False).facts
    assert (facts["liger-kernel"], facts["triton"]) == (version("liger-kernel"), version("triton"))


RTX_4090, GT_1030, V100, A2000, SLICE = ((8, 9), 24), ((6, 1), 2), ((7, 0), 32), ((8, 6), 6), ((9, 0), 10, "MIG")


@pytest.mark.parametrize(
    ("cards", "asked", "pool", "processes", "precision"),
    [
        ([GT_1030, RTX_4090], {}, [1], 1, "bf16"),
        ([RTX_4090, V100, RTX_4090], {}, [0, 2], 2, "bf16"),
        ([A2000, V100], {}, [1], 1, "fp16"),
        ([((8, 6), 45), ((8, 6), 48)], {}, [0, 1], 2, "bf16"),
        ([GT_1030, RTX_4090], {"processes": 1}, [1], 1, "bf16"),
        ([GT_1030, V100, RTX_4090], {"processes": 2}, [2, 1], 2, "fp16"),
        ([GT_1030, RTX_4090], {"devices": [0, 1]}, [0, 1], 2, "fp16"),
        ([SLICE, SLICE], {}, [0, 1], 1, "bf16"),
        ([SLICE, A2000, A2000], {"processes": 2}, [1, 2], 2, "bf16"),
    ],
)
def test_auto_takes_the_best_kind_of_card(cards, asked, pool, processes, precision):
    placement = place(ComputeConfig(**asked), with_cards(*cards))
    assert ([gpu.index for gpu in placement.gpus], placement.processes) == (pool, processes)
    assert (placement.precision, placement.errors) == (precision, [])


def test_auto_says_which_cards_it_passed_over():
    reasons = place(ComputeConfig(), with_cards(GT_1030, RTX_4090)).reasons
    assert reasons["processes"] == "one for each GPU; GPU 0 would hold the others back"


@pytest.mark.parametrize("asked", [{"processes": 2}, {"devices": [0, 1]}])
def test_several_mig_slices_are_refused_and_the_fix_works(asked):
    (error,) = place(ComputeConfig(**asked), with_cards(SLICE, SLICE)).errors
    assert ("a slice trains alone" in error.message, error.fix) == (True, ("compute.processes=1",))
    assert not place(ComputeConfig(**asked | {"processes": 1}), with_cards(SLICE, SLICE)).errors


@pytest.mark.parametrize(
    ("resources", "count"), [("gpu:8", 8), ("gpu:a100:4(S:0-1)", 4), ("gpu:1g.10gb:7", 1), ("(null)", 0)]
)
def test_a_job_asks_for_all_of_a_nodes_gpus_but_for_one_slice(resources, count):
    assert _gpus_for_a_job(resources) == count


def test_the_estimate_is_set_against_what_the_display_leaves(workspace, config, monkeypatch):
    machine = with_gpus(1, memory=8 << 30)
    machine.gpus[0].display_bytes = 1229 << 20
    monkeypatch.setattr(check, "machine_for", lambda _: machine)
    assert workspace.check(config).estimate.available_bytes == (8192 - 1229) << 20


def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence():
    (warning,) = place(ComputeConfig(), replace(with_gpus(), torch_has_cuda=False)).warnings
    assert "built without CUDA" in warning.message


def test_auto_turns_to_leaner_settings_only_when_memory_is_short(workspace, config, model, monkeypatch):
    config = config | {"model.name": model(num_hidden_layers=24), "train.batch_size": 32, "train.learning_rate": "auto"}

    def resolved(memory):
        monkeypatch.setattr(check, "machine_for", lambda _: with_gpus(memory=memory))
        report = workspace.check(config)
        return report.compute.strategy, report.compute.activation_checkpointing, [item.key for item in report.warnings]

    assert resolved(80 << 30) == ("ddp", False, [])
    assert resolved(1 << 20) == ("fsdp", True, ["compute"])


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"compute.micro_batch_tokens": 10**6, "train.batch_size": 4000}, ("compute.micro_batch_tokens=auto",)),
        ({}, ("lora.rank=16",)),
    ],
)
def test_a_run_that_does_not_fit_is_offered_the_smallest_change_that_does(
    workspace, config, model, monkeypatch, changes, fix
):
    config = config | {"model.name": model(hidden_size=512, intermediate_size=1024)} | changes
    memory = workspace.check(config, fix).estimate.peak_bytes
    monkeypatch.setattr(check, "machine_for", lambda _: replace(CPU, memory_bytes=memory))
    assert [each.fix for each in workspace.check(config).warnings if each.key == "compute"] == [fix]
    assert "compute" not in [each.key for each in workspace.check(config, fix).warnings]


@pytest.mark.parametrize(("architecture", "lean"), [("llama", True), ("gemma2", False), ("mixtral", False)])
def test_the_estimate_counts_on_lean_norms_only_where_all_of_a_blocks_are(workspace, config, model, architecture, lean):
    _, plan = workspace.plan(config | {"model.name": model(architecture)})
    assert read_description(plan.model_folder).lean_norms is lean


@pytest.mark.parametrize(("changes", "input_bytes"), [({"lora.rank": 4}, 2), ({}, 4)])
def test_where_liger_may_run_the_estimate_has_the_input_of_each_norm(
    workspace, config, model, monkeypatch, changes, input_bytes
):
    """Two norms a block. Trained embeddings are fp32, and so then is the residual stream."""
    shape = {"model.name": model(hidden_size=64, num_hidden_layers=4), "compute.precision": "bf16"}
    config = config | shape | changes | {"train.batch_size": 32, "compute.micro_batch_tokens": 500}

    def more_than_native(machine, kernels):
        monkeypatch.setattr(check, "machine_for", lambda _: machine)
        asked, native = (workspace.check(config | {"compute.kernels": each}).estimate for each in (kernels, "native"))
        return asked.peak_bytes - native.peak_bytes

    kept = 500 * 64 * input_bytes * 2 * 4
    for kernels in ("auto", "liger"):
        assert kept < more_than_native(with_gpus(1), kernels) < 1.6 * kept  # With gaps, and a block at work.
    assert more_than_native(CPU, "auto") == 0


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_with_no_kernels_the_estimate_has_what_whole_logits_really_take(
    workspace, config, tmp_path, monkeypatch, precision, dtype
):
    texts = tiny.write_jsonl(tmp_path / "texts.jsonl", [{"text": f"row {n} " * 20} for n in range(40)])
    changes = {"task": "pretrain", "data.train": texts, "compute.precision": precision, "compute.kernels": "none"}
    monkeypatch.setattr(check, "machine_for", lambda _: CPU)
    _, plan = workspace.plan(config | changes | {"train.batch_size": 32, "compute.micro_batch_tokens": 500})
    head = torch.zeros(read_description(plan.model_folder).embedding_rows, 2, dtype=dtype)
    hidden, every = torch.zeros(500, 2, dtype=dtype, requires_grad=True), torch.arange(500)

    def loss(logits):
        return torch.nn.functional.cross_entropy(logits.index_select(0, every).float(), every * 0)

    with torch.profiler.profile(profile_memory=True) as profile:
        loss(hidden @ head.T).backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert plan.estimate.parts["logits"] == pytest.approx(peak, rel=0.02)


def test_with_no_kernels_no_layer_is_taken_to_be_fused(workspace, config):
    """`compile` leaves the blocks to the model's own code too."""
    config = config | {"train.batch_size": 32, "compute.micro_batch_tokens": 500, "lora.rank": 4}
    settings = ("compute.kernels=none", "compute.compile=true", "compute.kernels=native")
    none, compiled, fused = (workspace.check(config, [each]).estimate.parts["activations"] for each in settings)
    assert none == compiled > 1.3 * fused


def test_a_disk_too_small_for_one_checkpoint_is_refused(workspace, config, monkeypatch):
    monkeypatch.setattr(check, "free_disk_bytes", lambda _: 1000)
    assert [error.key for error in workspace.check(config).errors] == ["checkpoint"]


def test_epochs_and_intervals_become_steps(workspace, config):
    recipe = workspace.check(config | {"train.epochs": 1.1, "checkpoint.every_epochs": 2}).recipe
    assert (recipe.steps_per_epoch, recipe.steps, recipe.save_every_steps, recipe.eval_every_steps) == (
        10,
        11,
        [20],
        20,
    )


@pytest.mark.parametrize(("found", "refused"), [("2.11.0a0+nv", False), ("2.13.0+cpu", False), ("2.4.1", True)])
def test_versions_are_checked_before_launch_and_vendor_builds_pass(monkeypatch, found, refused):
    real = versions.version
    monkeypatch.setattr(versions, "version", lambda name: found if name == "torch" else real(name))
    assert [problem.key for problem in versions.version_problems.__wrapped__(False)] == ["torch"] * refused


@pytest.mark.parametrize(("limit", "seconds"), [(None, 300), ("1-00", 300), ("02:00:00", 300), ("3", 60), ("1:30", 30)])
def test_a_job_is_warned_in_time_to_save(limit, seconds):
    assert warning_seconds(limit) == seconds


def test_a_task_that_does_not_suit_the_model_is_refused(workspace, config, tmp_path):
    (error,) = workspace.check(config | {"model.name": tiny.make_model(tmp_path / "bert", "bert")}).errors
    assert "Set task to mlm or classify" in error.message


def test_a_tracker_that_is_not_installed_is_warned_of(workspace, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    report = workspace.check(config | {"report.trackers": ["tensorboard", "wandb"]})
    assert report.ok
    assert [each.message.split()[0] for each in report.warnings if each.key == "report.trackers"] == ["wandb"]


def test_tasks_that_share_a_cached_description_load_the_same_class():
    first = {}
    for name, task in TASKS.items():
        loads = (task_class(task).auto_class, task_class(task).obstacle)
        assert first.setdefault((task.head, task.adds_special_tokens), loads) == loads, name
