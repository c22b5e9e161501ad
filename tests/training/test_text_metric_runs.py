"""A text metric in training: its values, the checkpoint that it picks, and all that shows or ranks by it."""

from statistics import fmean
from types import SimpleNamespace

import pytest
import sacrebleu
import torch
from starlette.datastructures import QueryParams
from transformers import AutoTokenizer

from support import reference, tiny
from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.errors import InputError
from trainwright.backend.manager.extension.creation import create_extension
from trainwright.backend.manager.extension.planning import plan_extension
from trainwright.backend.store.queries import CheckpointQuery
from trainwright.webui.pages import compare
from trainwright.webui.pages.run import page

HELD_OUT, MOST = tiny.chats(7, seed=5), 20
NAME = "judge.py:errors:lower"
JUDGE = """
from scripted import SCORES

def errors(prediction, reference):
    return 1 / next(SCORES)

errors.lower_is_better = True
"""


def scripted(folder, *inverses):
    """A metric with these values' inverses, one at each evaluation of a single row."""
    folder.mkdir(exist_ok=True)
    (folder / "judge.py").write_text(JUDGE.replace("scripted", f"scripted_{folder.name}"))
    (folder / f"scripted_{folder.name}.py").write_text(f"SCORES = iter({inverses})")
    return {"eval.metric": f"{folder}/judge.py:errors", "eval.max_generated_rows": 1, "eval.max_new_tokens": 2}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, config, model):
    folder = tmp_path_factory.mktemp("text-metric")
    launch = Launch(workspace := Workspace(folder / "runs"), 2)
    plain = config | {"model.name": model("llama-dropout"), "train.steps": 4, "eval.every_steps": 4}
    plain |= {"data.eval": tiny.write_jsonl(folder / "valid.jsonl", HELD_OUT), "compute.strategy": "ddp"}
    chrf = plain | {"eval.metric": "chrf", "eval.max_new_tokens": MOST}
    often = plain | {"train.steps": 6, "eval.every_steps": 1, "checkpoint.keep": 9}
    made = SimpleNamespace(
        workspace=workspace,
        folder=folder,
        plain=launch.add(plain),
        ddp=launch.add(chrf),
        fsdp=launch.add(chrf | {"compute.strategy": "fsdp"}),
        own=launch.add(often | scripted(folder / "own", 1, 2, 8, 4, 5, 10, 10) | {"eval.patience": 2}),
        failing=launch.add(often | scripted(folder / "failing", 1, 0, 2) | {"train.steps": 2}),
    )
    scripted(folder / "own", 0)  # The run has its own copy.
    launch.run()
    return made


def alerts(run):
    return [each.message for each in run.history.timeline if each.kind == "alert"]


def test_generating_leaves_the_losses_as_they_are_with_dropout_on(runs):
    assert runs.ddp.losses == runs.plain.losses
    assert [(each.scores.keys(), each.generated) for each in runs.plain.history.evaluations] == [({"loss"}, None)] * 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_score_is_that_of_stock_generation_for_each_last_reply(runs, strategy):
    run = getattr(runs, strategy)
    tokenizer, network = AutoTokenizer.from_pretrained(run.model_dir), reference.load_stock(run.model_dir).eval()
    scores, cut_off = [], 0
    for *earlier, last in (row["messages"] for row in HELD_OUT):
        ids = torch.tensor([tokenizer.apply_chat_template(earlier, add_generation_prompt=True)["input_ids"]])
        new = network.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=MOST)[0, ids.shape[1] :]
        answer = tokenizer.decode(new, skip_special_tokens=True)
        scores.append(sacrebleu.sentence_chrf(answer, [last["content"]]).score / 100)
        cut_off += int(new[-1]) not in (1, 3)
    found = run.history.evaluations[-1]
    assert found.scores["chrf"] == pytest.approx(fmean(scores)) != 0
    assert (found.generated.rows, found.generated.cut_off) == (7, cut_off)
    assert run.history.evaluations[0].generated.cut_off == 7 > 4 * cut_off > 0 and not alerts(run)
    shown = page.view(runs.workspace, QueryParams({"id": run.folder.id}))
    assert "Validation chrF" in shown and f"{cut_off} of 7 cut off" in shown


def test_a_users_function_picks_the_best_checkpoint_and_ends_the_run(runs):
    workspace, run = runs.workspace, runs.own
    assert [each.scores[NAME] for each in run.history.evaluations] == [1, 0.5, 0.125, 0.25, 0.2]
    assert len(run.steps) == 4 and any("validation errors (judge.py) did not improve" in each for each in alerts(run))
    assert sum("had not ended after 2 tokens" in each for each in alerts(run)) == 1
    assert [each.step for each in workspace.checkpoints(run.folder.id) if each.best] == [2]
    assert f"{NAME}: 0.2" in (run.folder.checkpoint(4) / "model/README.md").read_text()
    assert [each.id for each in workspace.list("score", NAME)[:2]] == [run.folder.id, runs.failing.folder.id]
    good = workspace.find_checkpoints(CheckpointQuery(metric=NAME, worst_score=0.2, sort="score"), 0, 9, 60)
    assert [each.step for each in good.items] == [4, 2]


def test_a_function_that_fails_later_loses_a_score_and_not_the_run(runs):
    assert [each.scores[NAME] for each in runs.failing.history.evaluations] == [1, None, 0.5]
    assert len(runs.failing.steps) == 2
    assert any("judge.py line 5 raised ZeroDivisionError" in each for each in alerts(runs.failing))


def test_runs_are_compared_by_a_text_metric_only_where_that_is_fair(runs):
    same = runs.workspace.compare([runs.ddp.folder.id, runs.fsdp.folder.id])
    assert same.metric == "chrf" and "on the same 7 validation rows" in same.verdict
    ids = [("id", run.folder.id) for run in (runs.own, runs.failing)]
    shown = compare.view(runs.workspace, QueryParams([*ids, ("metric", NAME)]))
    assert "the code of their metric was changed" in shown and "Judge by errors (judge.py)" in shown


def test_the_printed_config_names_the_code_that_the_run_was_scored_with(runs):
    edited, whole = (runs.workspace.config(run.folder.id) for run in (runs.own, runs.failing))
    assert whole.config["eval"]["metric"] == f"{runs.folder}/failing/judge.py:errors"
    assert edited.config["eval"]["metric"] == f"{runs.own.folder.path}/metric/judge.py:errors"
    assert "eval.metric" in {note.key for note in edited.notes} - {note.key for note in whole.notes}
    again = runs.workspace.check(edited.config)
    assert again.recipe.metric_sha256 == runs.own.folder.spec().recipe.metric_sha256


def test_an_extension_keeps_the_runs_own_copy_and_refuses_other_code_under_its_name(runs, cache):
    parent, more = runs.workspace.details(runs.own.folder.id), ["train.steps=9"]
    with pytest.raises(InputError, match="has other code than the run was scored with"):
        plan_extension(parent, [*more, f"eval.metric={parent.spec.config.eval.metric}"], None)
    assert plan_extension(parent, [*more, "eval.metric=exact_match"], None).spec.recipe.metric == "exact_match"
    for key in ("eval.max_new_tokens", "eval.max_generated_rows"):
        with pytest.raises(InputError, match=f"{key}.*would not compare with the earlier steps"):
            plan_extension(parent, [*more, f"{key}=3"], None)
        assert plan_extension(parent, [*more, f"{key}=3", "eval.metric=chrf"], None)
    longer = create_extension(plan_extension(parent, more, None), cache)
    longer.update_state(status="stopped")
    assert (longer.metric_code / "scripted_own.py").read_text() == "SCORES = iter((1, 2, 8, 4, 5, 10, 10))"
