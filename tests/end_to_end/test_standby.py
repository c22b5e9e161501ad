"""A foreground run's rank is started during the check, and is used only if it is the one that the run would start."""

import os
from pathlib import Path

import psutil
import pytest

from support.commands import until
from trainwright.backend import InputError
from trainwright.backend.manager.scheduling.standby import standing_by
from trainwright.backend.telemetry.limits import usable_cores

pytestmark = pytest.mark.skipif(usable_cores() < 2, reason="One core has no time to spare.")

_RANK = """
import os
if "LOCAL_RANK" in os.environ:
    print("a rank began, with", os.environ.get("SOME_SETTING"))
    if "RANK_DIES" in os.environ:
        os._exit(3)
"""


@pytest.fixture
def short(config, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(_RANK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    changes = {"train.steps": 1, "data.eval_fraction": 0, "compute.processes": 1, "recovery.max_restarts": 0}
    return config | changes | {"checkpoint.reload_check": False}


def processes_in(workspace):
    """The launcher, and then its rank."""
    found = psutil.process_iter(["cmdline"])
    last_words = {each: Path((each.info["cmdline"] or [""])[-1]) for each in found}
    ours = [each for each, word in last_words.items() if word.parent == workspace.runs_dir]
    return sorted(ours, key=lambda each: "torchrun" not in each.info["cmdline"])


def test_the_rank_that_waited_trains_the_run_and_what_it_printed_is_in_the_log(workspace, short):
    with standing_by(workspace.runs_dir, foreground=True):
        plan = workspace.plan(short)[1]
        until(lambda: any("torchrun" not in each.info["cmdline"] for each in processes_in(workspace)))
        rank = processes_in(workspace)[-1]
        assert workspace.list() == []
        run = workspace.submit(plan, foreground=True)
    assert (run.status, run.restarts) == ("finished", 0), run.diagnosis
    assert [beat.pid for beat in workspace._folder(run.id).heartbeats(1)] == [rank.pid]
    assert workspace.logs(run.id).count("a rank began") == 1


@pytest.mark.parametrize("setting", ["first", "changed"])
def test_a_rank_with_another_environment_is_replaced_and_an_early_death_is_logged(
    workspace, short, monkeypatch, setting
):
    monkeypatch.setenv("RANK_DIES", "1")
    monkeypatch.setenv("SOME_SETTING", "first")
    with standing_by(workspace.runs_dir, foreground=True):
        plan = workspace.plan(short)[1]
        assert processes_in(workspace)
        monkeypatch.setenv("SOME_SETTING", setting)
        run = workspace.submit(plan, foreground=True)
        until(lambda: not processes_in(workspace))
    assert run.status == "failed"
    assert workspace.logs(run.id).splitlines() == [f"a rank began, with {setting}", "Rank 0 ended with status 3."]


def test_a_refused_run_leaves_no_rank_and_a_mistyped_or_queued_one_starts_none(workspace, short, tmp_path):
    with standing_by(workspace.runs_dir, foreground=True):
        assert not workspace.check(short | {"train.stepz": 1}).ok
        assert workspace.check(short | {"compute.processes": 2}).ok
        assert not processes_in(workspace)
    with standing_by(workspace.runs_dir, foreground=False):
        assert workspace.check(short).ok and not processes_in(workspace)
    with pytest.raises(InputError, match=r"missing\.jsonl"):
        workspace.train(short | {"data.train": tmp_path / "missing.jsonl"}, foreground=True)
    until(lambda: not processes_in(workspace))
    assert workspace.list() == []
