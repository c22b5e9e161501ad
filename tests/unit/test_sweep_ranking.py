"""What is said of a sweep's runs, whose curves are written here."""

import math
import shutil
from statistics import mean, stdev

import pytest

from support.written import holding
from support.written_sweeps import write_sweep
from trainwright.backend import InputError, RunNotFoundError, Workspace
from trainwright.backend.manager.sweeps import ranking
from trainwright.backend.manager.sweeps.pruning import Pruner, median_to_beat

RATE = "train.learning_rate"


def falling_to(loss):
    return [loss + step / 10 for step in (4, 3, 2, 1, 0)]


def report_of(workspace, keys, curves, **more):
    """A curve may be given as its last and best loss."""
    curves = {
        (texts,) if isinstance(texts, str) else texts: falling_to(curve) if isinstance(curve, float) else curve
        for texts, curve in curves.items()
    }
    sweep, runs = write_sweep(workspace.runs_dir, keys, curves, **more)
    return workspace.show_sweep(sweep), runs


def test_runs_are_ranked_by_their_best_checkpoints_not_their_last_scores(workspace):
    overfit = [1.5, 1.0, 1.6, 2.0, 2.5]
    report, runs = report_of(workspace, [RATE], {"1e-4": 1.4, "3e-4": overfit, "1e-3": 1.2})
    assert report.runs == [run.id for run in runs]
    assert report.best == runs[1].id
    found = [(each.values[RATE], each.rank, each.score, each.step) for each in report.ranking]
    assert found == [("3e-4", 1, 1.0, 20), ("1e-3", 2, 1.2, 50), ("1e-4", 3, 1.4, 50)]
    assert report.verdict.startswith("“learning_rate=3e-4” wins: loss 1 at step 20, against 1.2")
    assert report.verdict.endswith("50 validation rows. With one seed each, a small lead may be chance.")
    assert report.warnings == []
    (axis,) = report.axes
    assert (axis.scale, [(each.number, each.best) for each in axis.points]) == (
        "log",
        [(1e-4, 1.4), (3e-4, 1.0), (1e-3, 1.2)],
    )
    shutil.rmtree(runs[1].checkpoint(20))  # A score that has no checkpoint cannot be used.
    after = workspace.show_sweep(report.id)
    assert after.best == runs[2].id
    assert "“learning_rate=3e-4” reached 1 at step 20, of which it has no checkpoint" in after.warnings[-1].message


def test_a_run_that_has_ended_is_read_again_only_once_it_has_changed(workspace, monkeypatch):
    report, runs = report_of(workspace, ["lora.rank"], {"2": 1.0, "4": 1.1})
    read, real = [], ranking.read_details
    monkeypatch.setattr(ranking, "read_details", lambda run: read.append(run) or real(run))
    workspace.rename(runs[1].id, "renamed")
    assert workspace.show_sweep(report.id).ranking[1].run.name == "renamed"
    assert read == [runs[1]]


def test_failed_and_diverged_runs_rank_last_whatever_they_once_scored(workspace):
    curves = {"1": [0.1, None, None, None, None], "0.5": [9.0] * 5, "0.1": [0.2], "0.01": 1.0, "0.001": 2.0}
    report, runs = report_of(workspace, [RATE], curves, changes={("0.1",): {"status": "failed"}})
    assert (report.best, report.status, report.edges) == (runs[3].id, "finished", [])
    assert [(each.rank, each.diverged) for each in report.ranking] == [
        *((1, False), (2, False)),
        *((None, True), (None, True), (None, False)),
    ]
    failed = {(text,): {"status": "failed"} for text in "12"}
    report, _ = report_of(workspace, [RATE], {"1": [1.0], "2": [1.0]}, changes=failed)
    assert (report.best, report.status, report.verdict) == (None, "failed", "No winner: every run failed or diverged.")


def test_a_higher_score_wins_where_that_is_better_and_the_loss_orders_a_tie(workspace):
    def scored(accuracy, loss):
        return {
            "evaluation": lambda step: {"scores": {"loss": loss, "accuracy": accuracy if step else 0.1}},
            "rows": {"metric": "accuracy"},
        }

    changes = {("2",): scored(0.5, 0.1), ("4",): scored(0.9, 0.7), ("8",): scored(0.9, 0.6)}
    report, runs = report_of(workspace, ["lora.rank"], dict.fromkeys("248", 1.0), changes=changes)
    assert [(each.run.id, each.rank) for each in report.ranking] == [(runs[2].id, 1), (runs[1].id, 1), (runs[0].id, 3)]
    assert (report.best, report.within_spread, report.edges) == (runs[2].id, True, [])
    assert "tie at accuracy 90.0%" in report.verdict


@pytest.mark.parametrize(("steady", "is_close"), [([1.1, 1.2, 1.3], True), ([0.3, 0.4, 0.5], False)])
def test_with_several_seeds_the_best_mean_wins_and_a_lead_within_their_spread_is_told(workspace, steady, is_close):
    lucky = [0.9, 1.5, 1.6]
    scores = {"4": lucky, "8": steady}
    curves = {(rank, str(seed)): scores[rank][seed] for seed in range(3) for rank in scores}
    report, runs = report_of(workspace, ["lora.rank", "seed"], curves)
    assert report.best == runs[1].id
    assert [each.label for each in report.groups] == ["rank=8", "rank=4"]
    found = [figure for each in report.groups for figure in (each.mean, each.spread)]
    assert found == pytest.approx([mean(steady), stdev(steady), mean(lucky), stdev(lucky)])
    assert report.within_spread == ("within the spread" in report.verdict) == is_close
    assert [edge.key for edge in report.edges] == ["lora.rank"]


def test_a_setting_that_diverged_with_one_seed_does_not_win_by_the_other(workspace):
    curves = {("1", "0"): 0.5, ("1", "1"): [None] * 5, ("0.1", "0"): 1.0, ("0.1", "1"): 1.1}
    report, runs = report_of(workspace, [RATE, "seed"], curves)
    assert report.best == runs[2].id
    assert "1 run of it failed or diverged" in report.verdict


def test_a_mean_over_seeds_that_includes_a_stopped_run_is_told(workspace):
    curves = {("cosine", "0"): 1.0, ("cosine", "1"): [2.9, 2.8], ("linear", "0"): 1.2, ("linear", "1"): 1.3}
    report, _ = report_of(
        workspace, ["train.schedule", "seed"], curves, changes={("cosine", "1"): {"status": "stopped"}}
    )
    assert ["include 1 run that did not train to the end" in each.message for each in report.warnings] == [True]


def test_a_text_metric_is_of_the_rows_that_were_answered(workspace):
    def scored(share):
        return {"evaluation": lambda step: {"scores": {"chrf": share * step / 50}}, "rows": {"metric": "chrf"}}

    config, changes = {"eval.metric": "chrf", "eval.max_generated_rows": 8}, {("2",): scored(0.5), ("4",): scored(0.4)}
    report, _ = report_of(workspace, ["lora.rank"], {"2": 1.0, "4": 1.0}, config=config, changes=changes)
    assert "on the same 8 validation rows" in report.verdict


@pytest.mark.parametrize(
    ("key", "values", "winner", "beyond"),
    [
        (RATE, "1e-4,3e-4,9e-4", "9e-4", ["0.0027", "0.0081"]),
        (RATE, "3e-4,9e-5,1e-3", "9e-5", ["3e-5", "1e-5"]),
        ("lora.rank", "8,16,32", "32", ["64", "128"]),
        ("lora.rank", "2,4,8", "2", ["1"]),
        ("train.epochs", "1,2,3", "3", ["4", "5"]),
        ("train.weight_decay", "0.911,0.912", "0.912", ["0.913", "0.914"]),
        ("lora.dropout", "0.4,0.6,0.8", "0.8", None),
        ("train.weight_decay", "0,0.1", "0", None),
        ("lora.rank", "8,16,32", "16", None),
        ("seed", "1,2,3", "3", None),
        ("train.schedule", "cosine,linear", "linear", None),
    ],
)
def test_a_winner_at_the_edge_is_told_with_the_values_beyond_it(workspace, key, values, winner, beyond):
    curves = {text: 1.0 if text == winner else 2.0 for text in values.split(",")}
    changes = {(text,): {"rows": {"learning_rate": 0.1}} for text in curves}
    report, _ = report_of(workspace, [key], curves, changes=changes)
    assert [(edge.value, edge.values) for edge in report.edges] == ([(winner, beyond)] if beyond else [])
    assert ["grid's edge" in each.message for each in report.warnings] == [True] * bool(beyond)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [({"held_out": range(1, 51)}, "different validation rows"), ({"tokens": 5}, "different tokens")],
)
def test_no_winner_is_named_among_scores_that_cannot_be_compared(workspace, rows, cause):
    report, _ = report_of(workspace, ["lora.rank"], {"4": 2.0, "8": 1.0}, changes={("8",): {"rows": rows}})
    assert (report.best, report.comparable, report.edges) == (None, False, [])
    assert [(each.rank, each.score) for each in report.ranking] == [(None, 2.0), (None, 1.0)]
    assert cause in report.verdict


def test_an_unfinished_sweep_has_only_a_leader_and_no_edge(workspace):
    curves = {"2": 2.0, "4": 1.0, "8": []}
    report, runs = report_of(workspace, ["lora.rank"], curves, changes={("8",): {"status": "cancelled"}})
    assert (report.status, report.best, report.edges) == ("stopped", runs[1].id, [])
    assert "leads so far" in report.verdict


def test_a_winner_that_is_no_better_than_the_start_is_told(workspace):
    report, _ = report_of(workspace, ["train.schedule"], {"cosine": 3.1, "linear": 3.2})
    assert ["no better than before training" in each.message for each in report.warnings] == [True]


def test_a_sweep_survives_whatever_a_run_folder_does(workspace, tmp_path):
    report, runs = report_of(workspace, ["lora.rank"], {"2": 1.0, "4": 1.1, "8": 1.2, "16": 1.3})
    other, _ = report_of(workspace, ["seed"], {"1": 1.0, "2": 1.1})
    assert [each.id for each in workspace.sweeps()] == [other.id, report.id]
    assert {run.id for run in workspace.find_runs("", 0, 99, sweep=report.id).items} == set(report.runs)
    with pytest.raises(InputError, match="matches 2 sweeps"):
        workspace.show_sweep("tuning")

    workspace.remove(runs[0].id)
    workspace.rename(runs[1].id, "the one")
    shutil.copytree(runs[1].path, workspace.runs_dir / "zz-backup")
    runs[2].path.rename(workspace.runs_dir / "moved")
    runs[3].spec_file.write_text("")
    (workspace.runs_dir / "index.db").unlink()
    copy = Workspace(shutil.copytree(workspace.runs_dir, tmp_path / "copy"))
    after = copy.show_sweep(report.id[-6:])
    assert (after.runs, after.best, after.removed) == ([runs[1].id, "moved", runs[3].id], runs[1].id, 1)
    assert [each.run.status for each in after.ranking] == ["finished", "finished", "damaged"]
    assert (copy.show(runs[1].id).sweep_id, copy.show("moved").sweep_name) == (report.id, "tuning")

    assert not copy.remove_sweep(other.id, yes=False).removed
    assert [each.run_id for each in copy.remove_sweep(other.id).runs if each.removed] == other.runs
    with pytest.raises(RunNotFoundError):
        copy.show_sweep(other.id)


def curve(*costs, length=5):
    return [(step / length, cost) for step, cost in enumerate(costs, 1)]


@pytest.mark.parametrize(
    ("own", "others", "found"),
    [
        (curve(9, 8), [curve(5, 4, 1), curve(7, 6, 1), curve(20, 20)], (6, 3)),
        (curve(3, 8), [curve(5, 4, 1), curve(7, 6, 1)], None),  # By its best so far, against theirs at that point.
        (curve(9, 5), [curve(5, 4), curve(7, 6)], None),  # The median itself is not poor.
        (curve(9), [curve(1, 1), curve(1, 1)], None),
        (curve(9, 9, length=10), [curve(1, 1, length=10)] * 2, None),
        (curve(9, 9, 9, 9, 9), [curve(1, 1, 1, 1, 1)] * 2, None),
        (curve(9, 9), [curve(1, 1), curve(1), [], curve(math.inf, math.inf)], None),
        (curve(9, 9), [curve(8, 7, 6, 5, 1, length=10)] * 2, (5, 2)),
    ],
)
def test_the_median_rule(own, others, found):
    assert median_to_beat(own, others) == found


@pytest.mark.parametrize("prune", [True, False])
def test_a_poor_run_is_asked_to_stop_only_if_the_sweep_says_so_and_only_once(workspace, prune):
    curves = {("2",): falling_to(1.0), ("4",): falling_to(1.2), ("8",): [2.9, 2.8]}
    _, runs = write_sweep(
        workspace.runs_dir, ["lora.rank"], curves, prune=prune, changes={("8",): {"status": "running"}}
    )
    with holding(poor := runs[2]):
        for is_due in (prune, False):
            Pruner(poor, poor.spec(), poor.state()).look()
            assert poor.stop_file.exists() == is_due
            poor.stop_file.unlink(missing_ok=True)
