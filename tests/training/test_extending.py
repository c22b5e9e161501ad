"""An extension against the one longer run that it stands for, through the real core."""

import math
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

from support import tiny
from support.batched import Launch, Trained
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.base.lineage import lineage_at
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, read_manifest
from trainwright.backend.errors import InputError
from trainwright.backend.manager.supervision.attempt import Attempt
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder import HeldRun, RunFolder

PER_EPOCH = 10
LORA = {"lora.rank": 4, "lora.dropout": 0.1}


def in_bf16(folder):
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, config, model):
    """By name: the parent, its extension and the longer run."""
    folder = tmp_path_factory.mktemp("extending")
    workspace = Workspace(folder / "runs")
    launch, chats = Launch(workspace, 1, cpu=True), tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(40))
    plain = config | {"model.name": str(model("llama-dropout")), "data.train": str(chats), "checkpoint.keep": 9}
    constant = plain | {"train.schedule": "constant", "train.warmup_steps": 2, "eval.every_steps": 5}
    pairs = {"task": "dpo", "data.train": str(tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(40)))}
    rounded = {"model.name": str(model(prepare=in_bf16)), "lora.train_embeddings": True}
    cases = {
        "full, from an epoch's end": (constant, PER_EPOCH, 14),
        "lora, from mid-epoch": (constant | LORA, 4, 13),
        "embeddings over a bf16 base": (constant | LORA | rounded, 3, 5),
        "fp16": (constant | {"compute.precision": "fp16"}, 3, 5),
        "dpo of under an epoch": (constant | pairs, 3, 7),
        "kto with lora": (constant | pairs | LORA | {"task": "kto"}, 3, 5),
        "patience": (constant | {"eval.patience": 2, "eval.every_steps": 1, "train.learning_rate": 0}, 1, 9),
    }
    parents = {name: launch.add(each | {"train.steps": steps}) for name, (each, steps, _) in cases.items()}
    longer = {name: launch.add(each | {"train.steps": total}) for name, (each, _, total) in cases.items()}
    cosine = launch.add(plain | LORA | {"train.steps": 4, "train.learning_rate": 0.01})
    launch.run()

    tiny.write_jsonl(chats, tiny.chats(40, seed=5))
    (folder / "pairs.jsonl").unlink()
    found = {
        name: (parents[name], launch.add_extension(parents[name], f"train.steps={total}"), longer[name])
        for name, (_, _, total) in cases.items()
    }
    once = launch.add_extension(parents["lora, from mid-epoch"], "train.epochs=1")
    found["cosine"] = cosine, launch.add_extension(cosine, "train.steps=8"), None
    found["ended early"] = longer["patience"], launch.add_extension(longer["patience"], "train.steps=20"), None
    workspace.remove(parents["dpo of under an epoch"].folder.id)
    launch.run()
    found["twice"] = once, launch.add_extension(once, "train.steps=13"), longer["lora, from mid-epoch"]
    launch.run()
    return found


def assert_same(extended, longer):
    def numbers(run):
        return [each.model_dump(exclude={"attempt", "time", "step_seconds"}) for each in run.steps]

    assert numbers(extended) == numbers(longer)
    assert extended.history.evaluations[-1].scores == longer.history.evaluations[-1].scores
    assert extended.weights.keys() == longer.weights.keys()
    assert all(torch.equal(value, longer.weights[name]) for name, value in extended.weights.items())


@pytest.mark.parametrize(
    "name",
    [
        "full, from an epoch's end",
        "lora, from mid-epoch",
        "twice",
        "embeddings over a bf16 base",
        "fp16",
        "dpo of under an epoch",
        "kto with lora",
    ],
)
def test_with_a_constant_rate_it_is_the_longer_run_bit_for_bit_whatever_became_of_the_data(runs, name):
    _, extended, longer = runs[name]
    assert_same(extended, longer)
    assert "This equals one run of" in extended.folder.spec().extension.schedule


def test_two_ranks_extend_as_exactly_and_find_the_reference_of_rows_that_the_parent_never_reached(
    workspace, config, model, tmp_path
):
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(40))
    config = config | {"task": "dpo", "data.train": str(pairs), "model.name": str(model("llama-dropout"))}
    config |= {"train.schedule": "constant", "compute.strategy": "fsdp", "eval.every_steps": 9}
    launch = Launch(workspace, 2, cpu=True)
    parent, longer = launch.add(config | {"train.steps": 2}), launch.add(config | {"train.steps": 4})
    launch.run()
    extended = launch.add_extension(parent, "train.steps=4")
    launch.run()
    assert_same(extended, longer)
    assert np.array_equal(*(np.load(run.folder.reference / "train.npy") for run in (extended, longer)))


def test_a_spent_cosine_warms_up_again_as_it_said(runs):
    parent, extended, _ = runs["cosine"]
    assert extended.steps[:4] == parent.steps
    peak = 0.005  # Where a cosine of eight steps is after four.
    decay = [peak * (1 + math.cos(math.pi * done / 3)) / 2 for done in range(3)]
    assert [each.learning_rate for each in extended.steps[4:]] == pytest.approx([peak / 2, *decay])
    said = "warms up from 0 to 0.005 over 1 step, then decays along a cosine to 0 at the end of step 8"
    assert said in extended.folder.spec().extension.schedule
    card = (extended.model_dir / "README.md").read_text()
    assert said in card
    assert f"(`{parent.folder.id}`) at step 4" in card
    assert "It extends stage 1" in card
    assert "fits only" not in card
    assert "merged" not in card.partition("## How to serve it")[0]


def test_patience_goes_on_counting_and_starts_again_only_if_it_had_run_out(runs):
    _, extended, longer = runs["patience"]
    assert len(extended.steps) == len(longer.steps) == 2
    _, again, _ = runs["ended early"]
    assert len(again.steps) == 4
    assert [each.key for each in again.folder.spec().warnings if "counted anew" in each.message] == ["eval.patience"]


def test_config_repeats_an_exact_extension_and_says_when_it_would_not(runs):
    _, extended, _ = runs["twice"]
    workspace = Workspace(extended.folder.path.parent)
    exact = workspace.config(extended.folder.id)
    assert (exact.config["train"]["steps"], exact.config["train"]["warmup_steps"]) == (13, 2)
    assert "train.schedule" not in [note.key for note in exact.notes]
    other = workspace.config(runs["cosine"][1].folder.id)
    assert "trains another model" in other.yaml
    assert "trainwright extend RUN train.steps=8 --step 4" in other.yaml


def test_it_knows_its_parents_and_the_rows_of_their_steps(runs):
    once, twice, longer = runs["twice"]
    workspace = Workspace(twice.folder.path.parent)
    info = workspace.show(twice.folder.id)
    first = runs["lora, from mid-epoch"][0].folder.id
    assert [(each.run_id, each.step) for each in info.stages] == [(first, 4), (once.folder.id, PER_EPOCH)]
    assert info.name.endswith("on chats (to 13 steps)")
    assert [each.id for each in workspace.extensions(once.folder.id)] == [info.id]
    assert not (twice.folder.path / "parent-model").exists()
    for step in (2, 12):
        assert workspace.rows(info.id, step).rows == workspace.rows(longer.folder.id, step).rows
    differences = {each.key: each.values for each in workspace.compare([info.id, longer.folder.id]).differences}
    assert differences["Extends"][0] == f"{once.folder.id} from step 10"


@pytest.fixture
def parent(runs, workspace):
    """A copy, with checkpoints at steps 5 and 10."""
    source = runs["full, from an epoch's end"][0].folder
    shutil.copytree(source.path, workspace.runs_dir / source.id)
    return RunFolder(workspace.runs_dir / source.id)


@pytest.mark.parametrize(
    ("overrides", "key", "words"),
    [
        ([], "train.epochs", "is missing"),
        (["train.epochs=1"], "train.epochs", "already has 10 steps (1 epoch)"),
        (["train.steps=x"], "train.steps", "is not allowed"),
        (["train.epoch=2"], "train.epoch", "Did you mean train.epochs?"),
        (["train.epochs=2", "train.batch_size=8"], "train.batch_size", "order of the rows"),
        (["train.epochs=2", "data.train=other.jsonl"], "data.train", "same tokens"),
        (["train.epochs=2", "lora.rank=8"], "lora.rank", "optimizer state"),
        (["train.epochs=2", "seed=1"], "seed", "order of the rows"),
        (["train.epochs=2", "train.optimizer=sgd"], "train.optimizer", "goes on as it was"),
        (["train.epochs=2", "compute={processes: 2}"], "compute", "is a section"),
        (["train.epochs=2", "train={steps: 30}"], "train", "is a section"),
        (["train.epochs=2", "model.chat_template_kwargs.a=1"], "model.chat_template_kwargs.a", "belong to that model"),
        (["train.epochs=2", "data.columns={messages: talk}"], "data.columns", "same tokens"),
        (["train.epochs=2", "train.warmup_steps=10", "train.learning_rate=0.01"], "train.warmup_steps", "never peak"),
    ],
)
def test_what_cannot_change_is_refused_with_the_reason(workspace, parent, overrides, key, words):
    with pytest.raises(InputError) as refused:
        workspace.extend(parent.id, overrides)
    assert [(each.key, words in each.message) for each in refused.value.problems] == [(key, True)]
    assert len(workspace.list()) == 1


def test_an_automatic_warm_up_stays_the_parents_and_a_new_rate_or_schedule_is_said(workspace, runs, parent):
    def schedule(*overrides):
        return workspace.preview_extension(parent.id, ["train.steps=110", *overrides]).schedule

    assert "stays at 0.005. This equals one run of 110 steps with 2 warm-up steps." in schedule()
    assert schedule("train.warmup_steps=2") == schedule("train.warmup_steps=auto") == schedule()
    assert "decays from 0.005 linearly to 0 at the end of step 110" in schedule("train.schedule=linear")
    assert "warms up from 0.005 to 0.01 over 3 steps, then stays there" in schedule("train.learning_rate=0.01")
    cosine = runs["cosine"][0].folder
    launch = Launch(Workspace(cosine.path.parent), 1, cpu=True)
    spec = launch.add_extension(runs["cosine"][0], "train.steps=1000").folder.spec()
    assert cosine.spec().config.train.warmup_steps == "auto"
    assert spec.config.train.warmup_steps == spec.recipe.warmup_steps == 0
    assert spec.recipe.eval_every_steps == 200


@pytest.mark.parametrize(
    ("warmup", "total", "is_one_run"), [(2, 40, True), (20, 60, True), (2, 60, False), (20, 15, False)]
)
def test_a_stopped_cosine_is_one_longer_run_only_where_its_steps_so_far_would_be_the_same(
    workspace, parent, warmup, total, is_one_run
):
    """It was stopped at step 10 of 40."""
    spec = parent.spec()
    train = spec.config.train.model_copy(update={"schedule": "cosine"})
    spec.config = spec.config.model_copy(update={"train": train})
    spec.recipe.steps, spec.recipe.warmup_steps = 40, warmup
    write_record(parent.spec_file, spec)
    preview = workspace.preview_extension(parent.id, [f"train.steps={total}"])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=spec.recipe.learning_rate)
    factor = get_cosine_schedule_with_warmup(optimizer, warmup, total).lr_lambdas[0]
    longer = [spec.recipe.learning_rate * factor(step - 1) for step, _ in preview.rates]
    rates = [rate for _, rate in preview.rates]
    assert preview.equals_longer_run == (rates == pytest.approx(longer)) == is_one_run
    assert rates[-1] < max(rates) / 5  # As each says, it decays by its last step.


def test_a_reference_is_never_computed_from_a_base_that_has_changed(runs, workspace, model):
    source = runs["dpo of under an epoch"][1].folder
    run = RunFolder(shutil.copytree(source.path, workspace.runs_dir / source.id))
    shutil.rmtree(run.reference)
    spec = run.spec()
    spec.model = spec.model.model_copy(update={"name": str(model(prepare=in_bf16))})
    write_record(run.spec_file, spec)
    with pytest.raises(InputError, match="the run cannot go on, since its base model"):
        Attempt(HeldRun(run.path)).make()


def test_without_optimizer_state_it_takes_an_earlier_checkpoint_or_offers_what_works(workspace, parent):
    shutil.rmtree(parent.checkpoint(10) / "state")
    preview = workspace.preview_extension(parent.id, ["train.epochs=2"])
    assert (preview.step, [each.key for each in preview.warnings]) == (5, ["step"])
    with pytest.raises(InputError, match=r"step 10, whose optimizer state was deleted\. Extend it from step 5"):
        workspace.extend(parent.id, ["train.epochs=2"], step=10)
    shutil.rmtree(parent.checkpoint(5) / "state")
    with pytest.raises(InputError, match=f"with a fresh optimizer.*--from {parent.id}:10"):
        workspace.extend(parent.id, ["train.epochs=2"])


def test_it_keeps_the_parents_earlier_best_but_never_goes_on_from_before_its_takeover(workspace, parent):
    manifest = read_manifest(parent.checkpoint(5))
    write_record(parent.checkpoint(5) / MANIFEST_FILE, manifest.model_copy(update={"scores": {"loss": 0.1}}))
    child = Launch(workspace, 1, cpu=True).add_extension(Trained(parent), "train.epochs=2").folder
    workspace.remove(parent.id)
    found = workspace.checkpoints(child.id)
    assert [(each.step, each.best, each.resumable) for each in found] == [(5, True, False), (10, False, True)]
    assert [(each.run_id, each.step) for each in lineage_at(child, child.spec(), 5).stages] == [(parent.id, 5)]
    next((child.checkpoint(10) / "state").glob("*.distcp")).write_bytes(b"damaged")
    with pytest.raises(InputError, match="has no whole checkpoint with optimizer state from there on"):
        Attempt(HeldRun(child.path)).make()
