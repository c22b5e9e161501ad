"""The spacing of evaluations and saves, and the batch that fills the GPUs, at the size of an 8B model."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from support.machines import CPU, with_gpus
from support.written import write_run
from trainwright.backend.config.loading import load_config
from trainwright.backend.core.tasks import evaluation
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.core.workers.random_llamas import _lay_out
from trainwright.backend.manager.extension.planning import plan_extension
from trainwright.backend.manager.gpu_report.cases import ON_GPU
from trainwright.backend.manager.run_info import read_details
from trainwright.backend.preflight import check
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.events import Answer, Validation
from trainwright.backend.store.files import building

LORA = {"lora.rank": 16}


@pytest.fixture(scope="module")
def large(tmp_path_factory, cache):
    """Full fine-tuning of Llama 3.1 8B, with no weights, on 2,000 rows of 500 tokens."""
    folder = tmp_path_factory.mktemp("large")
    _lay_out(model := folder / "8B", ON_GPU[0].shape)
    (model / "model.safetensors").touch()
    rows = (json.dumps({"input_ids": [row, *range(499)]}) + "\n" for row in range(2000))
    (data := folder / "rows.jsonl").write_text("".join(rows))
    config = {"task": "pretrain", "model.name": model, "data.train": data, "data.max_length": 512}
    loaded = load_config(config).config
    with building(description_folder(locate_model(loaded.model), loaded, cache)) as draft:
        describe(draft, "pretrain", loaded.model)
    return config


@pytest.fixture
def planned(large, workspace, cache, monkeypatch):
    monkeypatch.setattr(check, "free_disk_bytes", lambda _: 1 << 42)

    def plan(changes=(), fix=(), machine=None, in_sweep=False):
        monkeypatch.setattr(check, "machine_for", lambda _: machine or with_gpus(8))
        report, _ = check.preflight(large | dict(changes), fix, workspace.runs_dir, cache, in_sweep=in_sweep)
        assert report.ok, report.errors
        return report

    return plan


def intervals(report):
    return report.recipe.eval_every_steps, report.recipe.save_every_steps


def warning(report, *sections):
    return next((each for each in report.warnings if each.key.startswith(sections)), None)


def played_out(report):
    """The seconds of pauses and of steps, from a clock that goes through the run step by step."""
    costs, recipe = report.spacing.costs, report.recipe
    each = costs.evaluation + costs.samples * report.spacing.samples_throughout
    now, saved, written = each, 0, 0
    for step in range(1, recipe.steps + 1):
        last = step == recipe.steps
        now += costs.step + (costs.evaluation + costs.samples if last else each * (step % recipe.eval_every_steps == 0))
        if last or now - saved >= 1800 or any(step % every == 0 for every in recipe.save_every_steps):
            now = saved = max(now, written) + costs.save
            written = now + costs.writing
    return now - recipe.steps * costs.step, recipe.steps * costs.step


def test_96_gb_are_saved_once_in_119_steps_and_the_validation_curve_stays(planned, cli, large, tmp_path):
    report = planned()
    assert (report.recipe.steps, round(report.estimate.checkpoint_bytes / 1e9)) == (119, 96)
    assert intervals(report) == (24, [119])
    (pauses, steps), costs = played_out(report), report.spacing.costs
    assert report.spacing.seconds == pytest.approx(pauses)
    before_the_end = pauses - costs.evaluation - costs.samples - costs.save
    assert before_the_end / (before_the_end + steps) < 0.05
    assert report.estimate.disk_bytes == report.estimate.checkpoint_bytes
    (tmp_path / "run.json").write_text(json.dumps(large, default=str))
    printed = cli("check", tmp_path / "run.json")
    assert "evaluates every 24 steps, saves at the end, writes sample answers" in printed and "thinned from" in printed


@pytest.mark.parametrize(("changes", "steps"), [({}, [119]), ({"eval.every_steps": 24}, [0, 24, 119])])
def test_costly_samples_wait_for_the_end_unless_the_interval_was_set(planned, workspace, monkeypatch, changes, steps):
    report, old = planned(changes), write_run(workspace.runs_dir, "run", 1).spec()
    spec = old.model_copy(update={"recipe": report.recipe, "spacing": report.spacing})
    found = Validation(scores=dict.fromkeys(spec.config.task_spec.score_names, 1.0))
    task = SimpleNamespace(spec=spec, text_metrics={}, validate=lambda *_: found)
    monkeypatch.setattr(evaluation, "_sample_answers", lambda *_: [Answer(prompt="", wanted="", written="")])
    assert [step for step in (0, 24, 119) if evaluation.evaluate(task, [], step).samples] == steps
    assert old.spacing is None and old.writes_samples_at(0)


def test_the_likely_step_is_near_what_a_real_gpu_took(planned):
    report = planned(LORA | {"train.batch_size": 32}, machine=with_gpus(1, memory=141 << 30))
    assert 1_900 * 500 / 60 / report.spacing.costs.step == pytest.approx(15_005, rel=0.25)  # docs/performance.md


@pytest.mark.parametrize(
    "changes",
    [
        {"train.epochs": 30},
        {"train.epochs": 300},
        {"train.epochs": 100, "eval.every_steps": 500},
        {"train.epochs": 100, "eval.every_steps": 250, "data.eval_fraction": 0},
        LORA | {"train.epochs": 60, "checkpoint.every_steps": 200, "data.eval_fraction": 0.5},
    ],
)
def test_pauses_take_under_a_twentieth_of_a_long_run_and_what_was_set_is_kept(planned, changes):
    report = planned(changes)
    pauses, steps = played_out(report)
    assert steps > 1200 and pauses / (pauses + steps) < 0.05
    assert report.spacing.seconds == pytest.approx(pauses, rel=0.25)
    evaluate, (save,) = intervals(report)
    assert (evaluate, save) == (changes.get("eval.every_steps", evaluate), changes.get("checkpoint.every_steps", save))
    assert max(evaluate, save) % min(evaluate, save) == 0
    assert not warning(report, "eval", "checkpoint")


def test_evaluations_are_thinned_where_they_are_the_cost_and_a_short_run_keeps_its_five(planned, workspace, config):
    evaluate, saves = intervals(planned(LORA | {"data.eval_fraction": 0.5}, machine=with_gpus(1)))
    assert evaluate > 63 / 4 and saves == [evaluate]
    assert intervals(planned(LORA, machine=with_gpus(1))) == (24, [24])  # Its sample answers give way.
    short = workspace.check(config | {"eval.samples": 2})
    assert intervals(short) == (2, [2]) and short.spacing.samples_throughout
    assert intervals(workspace.check(config | {"eval.every_steps": 1, "train.steps": 10**6})) == (1, [1])


@pytest.mark.parametrize("held", [{"changes": {"eval.patience": 2}}, {"in_sweep": True}])
def test_the_machine_never_moves_evaluations_that_end_or_rank_a_run(planned, held):
    reports = [planned(machine=each, **held) for each in (with_gpus(8), with_gpus(4, (8, 0)), CPU)]
    assert [intervals(report) for report in reports] == [(24, [24])] * 3
    assert warning(reports[0], "eval.every_steps").fix


@pytest.mark.parametrize(
    ("key", "value"), [("checkpoint.every_steps", 10), ("eval.every_steps", 2), ("checkpoint.every_minutes", 0.5)]
)
def test_a_costly_interval_is_warned_of_with_one_that_would_do(planned, key, value):
    changes = {"train.epochs": 30, key: value}
    found = warning(planned(changes), "eval", "checkpoint")
    assert (found.key, [each.partition("=")[0] for each in found.fix]) == (key, [key])
    mended = planned(changes, found.fix)
    assert mended.spacing.share <= 0.05 and not warning(mended, "eval", "checkpoint")


def test_an_extension_is_spaced_by_its_parents_costs_and_one_of_an_old_run_as_before(planned, workspace):
    run = write_run(workspace.runs_dir, "parent", 60, saves=(60,))
    details = read_details(run)
    start = details.checkpoints[0].model_copy(update={"resumable": True})

    def extended(spacing):
        parent = replace(details, spec=details.spec.model_copy(update={"spacing": spacing}))
        return intervals(plan_extension(parent, ["train.steps=120"], start).spec)

    assert (extended(planned().spacing), extended(None)) == ((24, [120]), (24, [24]))


def test_a_batch_that_starves_the_gpus_is_warned_of_with_the_size_that_fills_them(planned):
    found = warning(planned(), "train.batch_size")
    assert found.fix == ("train.batch_size=128",)  # 8,192 tokens are 16 rows of 500, on each of 8.
    assert "each of the 8 GPUs about 1,000 tokens" in found.message and "15 steps instead of 119" in found.message
    assert not warning(mended := planned(fix=found.fix), "train.batch_size") and mended.recipe.steps == 15
    assert warning(planned({"train.steps": 400}), "train.batch_size").fix == ("train.batch_size=128", "train.steps=50")
    long_rows = {"train.batch_size": 1, "compute.processes": 16, "compute.micro_batch_tokens": 200}
    assert warning(planned(long_rows, machine=with_gpus(16)), "train.batch_size").fix == ("train.batch_size=16",)


@pytest.mark.parametrize(
    ("changes", "machine"),
    [
        (LORA, with_gpus(1)),
        ({"compute.processes": 8}, replace(CPU, cores=8)),
        ({"data.eval_fraction": 0.7}, with_gpus(8)),
        ({"train.steps": 20}, with_gpus(8)),
        ({"compute.micro_batch_tokens": 1024}, with_gpus(8)),
    ],
    ids=["full enough", "on a CPU", "few rows", "few steps", "no larger pass"],
)
def test_a_larger_batch_is_not_advised_where_it_would_not_help(planned, changes, machine):
    assert not warning(planned(changes, machine=machine), "train.batch_size")
