"""Classification, masked language modelling, and a task that makes its own data."""

import json
from collections import Counter
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
from starlette.datastructures import QueryParams
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from support import reference, tiny
from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.catalogue import list_checkpoints
from trainwright.backend.core.device import Group
from trainwright.backend.core.tasks.masked import MaskedTask
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.webui.pages.run import page as run_page

ROWS, HELD_OUT = tiny.labelled(41), tiny.labelled(19, seed=1)
LABELS = ["<hard>", "warm", "wet, cold"]
CASES = [("distilbert", False), ("distilbert", True), ("llama", True)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("tasks")
    workspace = Workspace(folder / "runs")
    one, two = (Launch(workspace, count) for count in (1, 2))
    base = {
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "train": {"steps": 8, "batch_size": 8, "learning_rate": 3e-3},
        "eval.every_steps": 4,
        "compute.precision": "fp32",
    }
    sharded = {"compute": {"strategy": "fsdp", "micro_batch_tokens": 30, "activation_checkpointing": True}}
    configs = {
        (name, lora): base
        | {"task": "classify", "model.name": model(name, "classify")}
        | ({"lora.rank": 4} if lora else {})
        for name, lora in CASES
    }
    configs["mlm"] = base | {"task": "mlm", "model.name": model("bert", "mlm")}
    configs["mlm lora"] = configs["mlm"] | {"lora.rank": 4}
    runs = SimpleNamespace(
        workspace=workspace,
        own_data=one.add(base | {"task": "pretrain", "model.name": model()}, "own steps"),
        plain={key: one.add(config) for key, config in configs.items()},
        sharded={key: two.add(config | sharded) for key, config in configs.items()},
    )
    runs.reseeded = [one.add(configs["mlm"] | {"seed": 1, "data.split_seed": seed}) for seed in (0, None)]
    two.run()
    runs.resumed = one.add_resumed(runs.sharded["distilbert", True], 4, ["compute.strategy=ddp"])
    one.run()
    return runs


@pytest.mark.parametrize("case", [*CASES, "mlm", "mlm lora"], ids=str)
def test_compute_does_not_change_what_is_learned(runs, case):
    assert runs.sharded[case].losses == pytest.approx(runs.plain[case].losses, abs=1e-4)
    assert runs.sharded[case].history.evaluations[-1].scores == pytest.approx(
        runs.plain[case].history.evaluations[-1].scores, abs=1e-4
    )


def test_the_loop_trains_on_steps_that_the_task_makes_itself(runs, model):
    rows = [list(range(step, step + length)) for step in range(1, 9) for length in (5, 9)]
    plain = reference.plain_loop(model(), rows, steps=8, batch_size=2, rate=3e-3, label=lambda _, ids: (ids, ids))
    assert runs.own_data.losses == pytest.approx([step["loss"] for step in plain], abs=1e-4)
    assert runs.own_data.steps[-1].tokens_seen == 8 * 14


def test_a_resume_restores_the_head_of_an_adapter(runs):
    assert runs.resumed.losses == pytest.approx(runs.plain["distilbert", True].losses, abs=1e-4)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_stock_libraries_reproduce_the_scores_and_know_the_label_names(runs, case):
    run = runs.sharded[case]
    if case[1]:
        names = json.loads((run.model_dir / "labels.json").read_text())
        loaded = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            run.model_dir, id2label=dict(enumerate(names))
        )
    else:
        loaded = AutoModelForSequenceClassification.from_pretrained(run.model_dir)
    assert [loaded.config.id2label[number] for number in range(3)] == LABELS
    tokenizer = AutoTokenizer.from_pretrained(run.model_dir)
    logits = torch.cat([loaded.eval()(**tokenizer(row["text"], return_tensors="pt")).logits for row in HELD_OUT])
    truth, guesses = [LABELS.index(row["label"]) for row in HELD_OUT], logits.argmax(1).tolist()
    pairs = Counter(zip(truth, guesses, strict=True))

    def f1(label):
        precision, recall = pairs[label, label] / max(1, guesses.count(label)), pairs[label, label] / truth.count(label)
        return 2 * precision * recall / (precision + recall) if pairs[label, label] else 0

    last = run.history.evaluations[-1]
    assert {(real, guess): count for real, guess, count in last.confusion} == pairs
    expected = {
        "loss": torch.nn.functional.cross_entropy(logits, torch.tensor(truth)).item(),
        "accuracy": sum(pairs[label, label] for label in range(3)) / 19,
        "macro_f1": sum(map(f1, range(3))) / 3,
    }
    assert last.scores == pytest.approx(expected, abs=1e-5)


def test_the_most_accurate_checkpoint_is_best_and_the_page_shows_the_matrix(runs):
    folder = runs.plain["distilbert", False].folder
    found = list_checkpoints(folder, folder.spec())
    (best,) = [info for info in found if info.best]
    assert best.scores["accuracy"] == max(info.scores["accuracy"] for info in found)
    page = run_page.view(runs.workspace, QueryParams({"id": folder.id, "tab": "labels"}))
    assert "Confusion matrix at step 8" in page
    assert "&lt;hard&gt; predicted as" in page
    assert "<hard>" not in page


def test_the_split_seed_keeps_the_validation_rows_and_their_masks_under_another_seed(runs):
    first, pinned, free = (run.history.evaluations[0].scores for run in (runs.plain["mlm"], *runs.reseeded))
    assert first == pinned != free
    assert runs.reseeded[0].losses != runs.plain["mlm"].losses


def test_masks_follow_berts_recipe_and_the_loss_is_the_stock_models(runs, model):
    run, folder = runs.plain["mlm"], model("bert", "mlm")
    stock, data = AutoModelForMaskedLM.from_pretrained(folder), TokenRows.open(run.folder.data("train"))
    strategy = SimpleNamespace(group=Group(torch.device("cpu"), 0, 1))
    task, rows = MaskedTask(run.folder.spec(), stock, strategy, AutoTokenizer.from_pretrained(folder)), list(range(41))
    batches = [task.batch(data, rows, epoch) for epoch in range(40)]
    shown = torch.cat([batch.inputs["input_ids"].flatten()[batch.positions] for batch in batches])
    targets = torch.cat([batch.targets for batch in batches])
    assert len(targets) == 40 * task.count(data, rows, 0)
    assert len(targets) / (40 * (data.lengths - 2).sum()) == pytest.approx(0.15, abs=0.04)
    assert [(shown == 2).float().mean().item(), (shown == targets).float().mean().item()] == pytest.approx(
        [0.8, 0.1], abs=0.03
    )
    assert not np.isin(targets, [0, 1, 2, 3]).any()

    batch = batches[0]
    labels = torch.full_like(batch.inputs["input_ids"], -100)
    labels.view(-1)[batch.positions] = batch.targets
    torch.testing.assert_close(task.loss(batch, 1 / len(batch.targets)), stock(**batch.inputs, labels=labels).loss)
