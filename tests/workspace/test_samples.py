"""Runs that sample, as Python, the command line and HTTP show them."""

import csv
import json
import re

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from starlette.datastructures import QueryParams

from support import tiny
from support.written import step_line, trained_on, write_run, write_sampling_run
from support.written_sweeps import write_sweep
from trainwright.backend import InputError
from trainwright.backend.checkpoints import card
from trainwright.backend.checkpoints.base.lineage import Lineage
from trainwright.backend.checkpoints.manifest import TrainerState
from trainwright.backend.checkpoints.outputs import Loading
from trainwright.backend.checkpoints.serving.entries import Serving
from trainwright.backend.cli import output
from trainwright.backend.cli.follow import progress_line
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.store.events import Began
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import FrozenModel, Rehearsal
from trainwright.webui.api import api_routes, refused
from trainwright.webui.pages.new_run import wording
from trainwright.webui.pages.run.step_rows import rows_view
from trainwright.webui.pages.sweep import charts as sweep_charts

GRPO = {"task": "grpo", "grpo.rewards": ["exact_match", "/home/me/judge.py:brief"]}
ON_POLICY = {"task": "distill", "distill.teacher": "/home/me/models/big", "distill.on_policy": True}


@pytest.fixture
def run(workspace):
    return write_sampling_run(workspace.runs_dir, "sums", 10, top=0.5, answer="4\x1b[2J", logged={'a,"b': 7})


@pytest.fixture
def get(workspace):
    (server := FastAPI()).include_router(api_routes(workspace))
    server.add_exception_handler(InputError, refused)
    return lambda route: TestClient(server).get(f"/api/{route}")


def teacher(fingerprint):
    source = ModelSource(name="/home/me/models/big", revision=None, fingerprint=fingerprint)
    sizes = {"parameters": 9, "hidden_size": 8, "embedding_rows": 9, "max_positions": None}
    facts = {"adapter": None, "is_kept": False, "auto_class": "AutoModelForCausalLM"}
    return FrozenModel(name=source.name, source=source, **facts, **sizes)


def test_every_face_gives_a_steps_samples_and_by_default_the_newest(workspace, run, cli, get):
    third = workspace.samples("sums", 3)
    assert (third.best.answer, third.worst.advantage, workspace.samples("sums").step) == ("4\x1b[2J 3", -0.5, 10)
    assert json.loads(cli("samples", "sums", 3, "--json")) == third.model_dump()
    assert (get("runs/sums/samples?step=3").json(), get("runs/sums/samples").json()["step"]) == (third.model_dump(), 10)
    printed = cli("samples", "sums", 3)
    assert "\x1b" not in printed and "Worst sample of step 3: sums.jsonl, line 3" in printed
    assert re.search(r"Reward +0.33 \(exact_match 0.165, judge.py:brief 0.165\)\nAdvantage +\+1.5", printed)
    assert [get(f"runs/sums/samples?step={step}").status_code for step in (0, 11, -1, "x")] == [404, 404, 422, 422]
    write_run(workspace.runs_dir, "chats", 3)
    with pytest.raises(InputError, match="has no rewards"):
        workspace.samples("chats")


def test_the_newest_samples_are_of_a_step_that_stands_and_has_its_line(workspace, run):
    lines = run.samples_file.read_text().splitlines(keepends=True)
    run.samples_file.write_text("".join(lines[:-1]) + lines[-1][:90])
    assert workspace.samples("sums").step == 9
    with run.events_file.open("a") as events:
        print(Began(step=4, attempt=2).model_dump_json(), file=events)
    assert workspace.samples("sums").step == 4
    with pytest.raises(InputError, match="no samples of step 6"):
        workspace.samples("sums", 6)


def test_the_metrics_of_every_face_have_the_reward_and_the_sampling(workspace, run, cli, get):
    steps = [each.model_dump() for each in workspace.metrics("sums")]
    assert [each["reward"] for each in steps] == pytest.approx([step / 10 for step in range(1, 11)])
    assert get("runs/sums/metrics").json() == steps == json.loads(cli("metrics", "sums", "--json"))
    rows = list(csv.DictReader(get("runs/sums/metrics.csv").text.splitlines()))
    wanted = {"step": "4", "reward": "0.4", "reward/exact_match": "0.2", "answer_tokens": "104", "eval_reward": "0.2"}
    assert rows[4].items() >= (wanted | {'logged/a,"b': "7"}).items()
    assert (rows[0]["reward"], rows[0]["eval_reward"], "kl" in rows[0]) == ("", "0", False)
    heading, *lines = cli("metrics", "sums").splitlines()
    assert (heading.split()[1], lines[3].split()[1], lines[3].split()[-3:]) == (
        "Reward",
        "0.4",
        ["104", "25.0%", "50.0%"],
    )


def test_a_run_with_rewards_is_shown_and_sorted_by_them_and_never_by_its_loss(workspace, run, cli):
    write_sampling_run(workspace.runs_dir, "worse", 10, top=0.25)
    write_sampling_run(workspace.runs_dir, "student", 10, config=ON_POLICY)
    shown = cli("show", "sums")
    assert re.search(r"Training reward +1 \(exact_match 0.5", shown) and re.search(r"Validation reward +0.5", shown)
    assert "loss" not in shown.replace(str(workspace.runs_dir), "") and "reward 1 " in progress_line(
        workspace.show("sums")
    )
    assert re.search(r"Validation loss .*\nSamples +16, of 110 tokens", cli("show", "student"))
    assert re.search(r"worse .* reward 0.5 ", cli("list"))
    assert [each.name for each in workspace.list("reward")] == ["sums", "worse", "student"]
    write_sampling_run(workspace.runs_dir, "newest", 10)
    assert workspace.list("loss")[0].name == "student"


@pytest.mark.parametrize(
    ("changes", "recipe", "metric", "cause"),
    [
        ({"grpo.temperature": 0.5}, {}, None, None),
        ({"grpo.reward_weights": [1, 3]}, {}, None, "grpo.reward_weights"),
        ({"grpo.reward_weights": [1, 3]}, {}, "reward/exact_match", None),
        ({"grpo.rewards": ["exact_match"]}, {}, None, "grpo.rewards"),
        ({}, {"reward_sha256": {"judge.py:brief": "b" * 64}}, None, "the code of a reward"),
        ({}, {"reward_sha256": {"judge.py:brief": "b" * 64}}, "reward/exact_match", None),
        ({"grpo.max_new_tokens": 64}, {}, None, "grpo.max_new_tokens"),
        ({"eval.max_generated_rows": 9}, {}, None, "eval.max_generated_rows"),
    ],
)
def test_rewards_are_ranked_only_if_they_measure_the_same(workspace, run, changes, recipe, metric, cause):
    other = trained_on(write_sampling_run(workspace.runs_dir, "other", 10, config=GRPO | changes), **recipe)
    found = workspace.compare([trained_on(run).id, other.id], metric)
    assert found.winner == (None if cause else other.id)
    assert (f"depends on {cause}," if cause else "wins") in found.verdict


@pytest.mark.parametrize(
    ("changes", "weights", "cause"),
    [({}, "a", None), ({}, "b", "distill.teacher"), ({"distill.kl": "reverse"}, "a", "distill.kl")],
)
def test_students_are_ranked_only_by_the_same_kl_to_the_same_teacher(workspace, changes, weights, cause):
    runs = [
        trained_on(
            write_sampling_run(workspace.runs_dir, name, 10, config=ON_POLICY | more), frozen_model=teacher(name)
        )
        for name, more in (("a", {}), (weights, changes))
    ]
    assert (f"depends on {cause}," if cause else "wins") in workspace.compare([each.id for each in runs]).verdict


def test_a_sweep_ranks_by_the_highest_reward_and_draws_no_loss(workspace):
    def scored(top):
        return {"evaluation": lambda step: {"scores": {"reward": top * step / 50}}}

    tops = {("0.5",): 0.2, ("1",): 0.8}
    changes = {values: scored(top) for values, top in tops.items()}
    sweep, runs = write_sweep(
        workspace.runs_dir, ["grpo.temperature"], dict.fromkeys(tops, [0] * 5), config=GRPO, changes=changes
    )
    report = workspace.show_sweep(sweep)
    assert report.best == runs[1].id and "reward 0.8 at step 50" in report.verdict
    drawn = sweep_charts.of(workspace, report, QueryParams())["curves"]
    assert [each.title for each in drawn] == ["Validation reward", "Training reward"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (GRPO | {"grpo.reward_weights": [1, 0.5]}, "by `exact_match` (weight 1) and `judge.py:brief` (weight 0.5)."),
        (GRPO | {"grpo.rewards": "reward_model", "grpo.reward_model": "home/big"}, "The reward model was `big`."),
        (ON_POLICY, "Its teacher was `big`, by forward KL on its own samples."),
    ],
)
def test_the_card_names_the_rewards_or_the_teacher_without_their_folders(workspace, settings, said):
    run = trained_on(write_sampling_run(workspace.runs_dir, "run", 5, config=settings), frozen_model=teacher("a"))
    plain = {"generates": True, "grown_rows": None, "labels": [], "new_modules": [], "pad_token_id": None}
    loading, lineage = Loading(auto_class="AutoModelForCausalLM", **plain), Lineage(original="owner/model")
    text = card._card(run.spec(), TrainerState(step=5), {"reward": 1}, loading, lineage, False, Serving())
    assert said in text and "950 training prompts" in text and "max_new_tokens: 256" in text
    assert "home" not in text and "trained on." not in text


@pytest.fixture
def planned(workspace, config, tmp_path):
    rows = [{"question": f"the bird{' and' * line}", "answer": f"<b>{line}"} for line in range(1, 7)]
    settings = {"data.train": str(tiny.write_jsonl(tmp_path / "sums.jsonl", rows)), "data.eval_fraction": 0}
    settings |= {"data.shuffle": False, "grpo.generations": 3, "grpo.max_new_tokens": 8, "train.batch_size": 4}
    report, plan = workspace.plan(config | settings | {"task": "grpo", "grpo.rewards": "exact_match"})
    assert plan, report.errors
    return report, plan


def test_the_check_and_the_dry_run_tell_of_prompts_samples_and_rewards(workspace, planned, run, capsys):
    (report, plan), found = planned, workspace.samples("sums", 3)
    figures = {"peak_bytes": 9, "tokens_per_second": 9, "seconds_to_finish": 9, "steps": 3, "diagnosis": None}
    samples = [found.best.model_copy(update={"answer": "<b>4"}), found.worst]
    sampling = workspace.show("sums").sampling
    report.rehearsal = Rehearsal(ok=True, verified=True, sampling=sampling, samples=samples, **figures)
    output.print_check(report)
    page = wording.render("verdict", report=report, plan=plan, seen=None, sweep=None)
    page += wording.render("rehearsal", ticket=1, seconds=None, report=report, combination=None)
    assert "&lt;b&gt;4" in page and "12 samples a step (3 for each of 4 prompts), of at most 8 tokens" in page
    for text in (capsys.readouterr().out, re.sub("<[^>]*>", " ", page)):
        text = " ".join(text.split())
        wanted = ("6 prompts for training", f"at most {report.data.train_tokens:,}", "judge.py:brief 0.5")
        assert [
            each for each in (*wanted, "25.0% cut off", "Flat groups 50.0%", "Let me think") if each not in text
        ] == []


def test_a_steps_rows_are_its_prompts_confirmed_by_the_count_of_samples(workspace, planned, cli):
    run = create_run(workspace.runs_dir, planned[1])
    run.update_state(status="stopped")
    sampling = {"samples": 12, "answer_tokens": 5, "cut_off_share": 0, "logprob_gap": 0, "reward": 0.75}
    lines = [json.dumps(json.loads(step_line(step, 0, step)) | {"sampling": sampling}) + "\n" for step in (1, 2)]
    run.events_file.write_text("".join(lines))
    found = workspace.rows(run.id, 1)
    assert [(row.line, row.sequences[0].label, row.trained_tokens) for row in found.rows] == [
        (line, f"<b>{line}", 0) for line in range(1, 5)
    ]
    assert "reward 0.75" in (printed := cli("rows", run.id, 1)) and "Reference answer: <b>4" in printed
    panel = rows_view(workspace, {"id": run.id, "rows": "1"})
    assert "4 prompts" in panel and "<pre>&lt;b&gt;4</pre>" in panel and "Loss" not in panel
    with pytest.raises(InputError, match="trained on 12 samples, but the rows planned for it have 6"):
        workspace.rows(run.id, 2)
