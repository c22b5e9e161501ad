"""The third level: a fresh process reproduces what the live model answered."""

import shutil
import threading
import time

import pytest
import torch

from support import machines
from support.batched import Launch
from support.commands import command, until
from support.damage import as_if_saved_so, rewrite, set_values
from support.jobs import in_threads
from support.side_processes import side_processes
from support.stock import by_its_card
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.outputs import read_recorded
from trainwright.backend.checkpoints.verify import architecture
from trainwright.backend.core.workers import reload
from trainwright.backend.core.workers.dry_load import dry_load
from trainwright.backend.manager.jobs.reload_check import check_when_free
from trainwright.backend.manager.scheduling import leases
from trainwright.backend.store.claims import CPU, turn_file
from trainwright.backend.store.files import is_held


def third(workspace, run):
    return workspace.checkpoints(run.folder.id)[-1].levels[2]


def test_every_kind_of_run_is_reproduced(kinds, in_process):
    for name, run in kinds.items():
        assert run.failure is None, name
        verdict = Workspace(run.folder.path.parent).verify(run.model_dir, behaviour=True)
        assert verdict.levels[2].outcome == "passed", (name, verdict.problems, verdict.levels[2].summary)


def test_the_recorded_outputs_are_those_of_the_stock_model(kinds):
    probe = read_recorded(kinds["whole"].model_dir).probe
    logits = by_its_card(kinds["whole"].model_dir)[0](torch.tensor(probe.rows)).logits.flatten(0, 1)
    expected = logits.gather(1, torch.tensor(probe.columns))
    torch.testing.assert_close(torch.tensor(probe.values)[:, :-1], expected, atol=1e-4, rtol=0)


def test_recording_outputs_leaves_no_trace_on_training_with_dropout(kinds):
    often, once = kinds["dora, saved often"], kinds["dora"]
    assert (often.folder.checkpoint_steps(), once.folder.checkpoint_steps()) == ([1, 2], [2])
    torch.testing.assert_close(often.weights, once.weights, atol=0, rtol=0)


def store_more_than_is_loaded(folder):
    more = rewrite(lambda all: all | {"mtp.weight": torch.ones(3), "lm_head.weight": all[EMBEDDINGS].clone()})
    more(folder / "model.safetensors")


def test_sharded_and_compiled_runs_are_whole_and_are_reproduced(workspace, config, model, in_process):
    launch = Launch(workspace, 2)
    short = config | {"train.steps": 2, "checkpoint.every_steps": 1, "data.eval_fraction": 0}
    short["model.name"] = model(prepare=store_more_than_is_loaded)
    lora = {"lora.rank": 2, "lora.train_embeddings": True}
    runs = [
        launch.add(short | {"compute.strategy": "ddp", "compute.precision": "fp16"}),
        launch.add(short | {"compute.strategy": "ddp", "compute.compile": True}, "no code generation"),
        launch.add(short | {"compute.strategy": "fsdp", "compute.precision": "bf16"}),
        launch.add(short | {"compute.strategy": "fsdp"} | lora),
        launch.add(short | {"compute.strategy": "zero2"}),
        launch.add(short | {"compute.strategy": "zero3"}),
        launch.add(short | {"compute.strategy": "zero3"} | lora),
    ]
    launch.run()
    for run in runs:
        assert run.failure is None
        verdict = workspace.verify(run.folder.id, behaviour=True)
        assert (verdict.problems, verdict.levels[2].outcome) == ([], "passed"), run.folder.spec().compute
        assert run.folder.spec().recipe.adapter or {"mtp.weight", "lm_head.weight"} <= run.weights.keys()


SAVED_WRONG = {
    "a weight": ("whole", "model.safetensors", rewrite(lambda all: all | {NORM: all[NORM] * 1.001})),
    "the config": ("whole", "config.json", lambda file: set_values(file, hidden_act="gelu")),
    "the adapter's scale": ("lora", "adapter_config.json", lambda file: set_values(file, lora_alpha=4)),
    "what cannot load": ("whole", "config.json", lambda file: set_values(file, num_hidden_layers=3)),
}
NORM, EMBEDDINGS = "model.norm.weight", "model.embed_tokens.weight"


@pytest.mark.parametrize("fault", SAVED_WRONG)
def test_what_only_the_third_level_can_see_is_damage(workspace, run_of, fault, in_process):
    kind, file, spoil = SAVED_WRONG[fault]
    run = run_of(kind)
    spoil(run.model_dir / file)
    as_if_saved_so(run.model_dir.parent)
    assert workspace.verify(run.folder.id).ok
    verdict = workspace.verify(run.folder.id, behaviour=True)
    assert [level.outcome for level in verdict.levels] == ["passed", "passed", "failed"]
    assert not workspace.verify(run.folder.id).ok
    assert workspace.checkpoints(run.folder.id)[-1].ok is False


def test_a_verdict_is_kept_until_the_step_is_saved_anew(workspace, run_of, in_process):
    run = run_of("lora")
    assert workspace.verify(run.folder.id).levels[2].outcome == "not run"
    workspace.verify(run.folder.id, behaviour=True)
    kept = third(workspace, run)
    assert kept.outcome == "passed"
    workspace.verify(run.folder.id)
    (workspace.runs_dir / "index.db").unlink(missing_ok=True)
    assert workspace.checkpoints()[0].levels[2] == kept
    set_values(run.model_dir.with_name("manifest.json"), created_at=1.0)
    assert third(workspace, run).outcome == "not run"


def test_a_check_that_could_not_run_is_not_damage(workspace, run_of, model, tmp_path, in_process, monkeypatch):
    run = run_of("lora")
    file = run.model_dir / "trainwright-outputs.json"
    set_values(file, base={"name": str(tmp_path / "moved"), "revision": None})
    as_if_saved_so(run.model_dir.parent)
    assert workspace.verify(run.folder.id, behaviour=True).ok
    assert (third(workspace, run).outcome, "is not on this machine" in third(workspace, run).summary) == (
        "not run",
        True,
    )
    with monkeypatch.context() as patch:
        patch.setattr(reload, "add_adapter", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
        assert workspace.verify(run.folder.id, behaviour=True, base=model()).ok
    assert (third(workspace, run).outcome, "not enough memory" in third(workspace, run).summary) == ("not run", True)
    workspace.verify(run.folder.id, behaviour=True, base=model())
    workspace.verify(run.folder.id, behaviour=True)
    assert third(workspace, run).outcome == "passed"


def reloaders():
    return side_processes("reload")


def test_the_check_makes_way_for_a_run_and_gives_up_on_a_deleted_checkpoint(workspace, run_of, monkeypatch):
    run, claimed = run_of("lora"), {}
    monkeypatch.setattr(leases, "devices_claimed", lambda _: claimed)
    monkeypatch.setattr(leases, "this_machine", lambda: machines.CPU)
    checker = threading.Thread(target=check_when_free, args=(workspace.runs_dir, run.model_dir.parent), daemon=True)
    checker.start()
    (first,) = until(reloaders)
    claimed[CPU] = "run 7"
    until(lambda: not first.is_running() and not is_held(turn_file(workspace.runs_dir, CPU)), 10)
    assert third(workspace, run).outcome == "not run"
    until(lambda: third(workspace, run).summary.endswith("Waiting for run 7, on the CPU."), 10)
    claimed.clear()
    (second,) = until(reloaders, 10)
    workspace.delete_checkpoint(run.folder.id, 2)
    checker.join(10)
    assert not checker.is_alive()
    assert not second.is_running()
    assert list(run.folder.checkpoints.glob("step-*")) == []


def test_a_detached_check_uses_a_real_process_and_runs_no_code_from_the_folder(workspace, run_of, tmp_path):
    run = run_of("whole")
    (run.model_dir / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    set_values(run.model_dir / "config.json", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})
    as_if_saved_so(run.model_dir.parent)
    workspace.verify(run.folder.id, 3)
    workspace.verify_later(run.folder.id, 3)
    assert "was asked for" in third(workspace, run).summary
    until(lambda: time.sleep(0.3) or "was asked for" not in third(workspace, run).summary)
    assert "Level 3, behaviour: passed" in command(workspace, "verify", run.folder.id, "--step", "3")
    assert not (tmp_path / "ran").exists()


def test_another_tools_folder_has_nothing_to_reproduce(workspace, run_of, tmp_path, monkeypatch):
    in_threads(monkeypatch)
    monkeypatch.setattr(architecture, "ask_core", dry_load)
    folder = shutil.copytree(run_of("whole").model_dir, tmp_path / "theirs", ignore=shutil.ignore_patterns("trainw*"))
    verdict = workspace.verify(folder, behaviour=True)
    assert (verdict.ok, verdict.levels[2].outcome) == (True, "not run")


def test_while_another_program_holds_the_gpu_the_check_takes_the_cpu(workspace, run_of, monkeypatch):
    machines.held_by_another_program(monkeypatch)
    in_threads(monkeypatch)
    said = []
    assert workspace.verify(run_of("lora").folder.id, behaviour=True, say=said.append).levels[2].outcome == "passed"
    assert said == [
        "Waiting for another program (pid 4242), on GPU 0.",
        "Loading the model in a fresh process, on the CPU.",
    ]


def test_a_slurm_job_does_not_wait_for_another_program_on_its_own_gpu(workspace, run_of, monkeypatch):
    machines.held_by_another_program(monkeypatch)
    said = []
    check_when_free(workspace.runs_dir, run_of("lora").model_dir.parent, say=said.append, in_job=True)
    assert said == ["Loading the model in a fresh process, on GPU 0."]


def test_a_model_that_was_quantised_on_a_gpu_waits_until_it_is_sent_to_the_cpu(workspace, run_of, monkeypatch):
    machines.held_by_another_program(monkeypatch)
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 0)
    run = run_of("4bit")
    set_values(run.model_dir / "trainwright-outputs.json", device="cuda")
    as_if_saved_so(run.model_dir.parent)
    checker = threading.Thread(target=check_when_free, args=(workspace.runs_dir, run.model_dir.parent), daemon=True)
    checker.start()
    until(workspace.waiting)
    assert "The reload check is waiting for another program (pid 4242)" in command(workspace, "checkpoints")
    (entry,) = command(workspace, "waiting", "--json")
    assert (entry["model_dir"], reloaders()) == (str(run.model_dir), [])
    command(workspace, "waiting", "--cpu", entry["id"])
    checker.join(120)
    assert third(workspace, run).outcome.startswith("passed")
    assert "only the reload" in command(workspace, "verify", run.folder.id, "--cpu", status=2)
