"""A workspace that a release made, and was still training in, when today's code replaced that release."""

import io
import json
import logging
import shutil
import tarfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import httpx
import peft
import pytest
import torch

from support import reference, tiny
from support.commands import until
from support.console import Console
from support.jobs import without_processes
from support.releases import RELEASES, Installation, copy_checkout, is_in_history, processes_in
from trainwright.backend import InputError, Workspace
from trainwright.backend.store.history import HistoryReader

STEPS = 150
"""Enough to stop a run, or upgrade under it, before it ends."""
PATIENCE = 600


class Api:
    def __init__(self, console):
        self._address, self._headers = f"{console.origin}/api/", {"Authorization": f"Bearer {console.token}"}

    def __call__(self, method, path, **body):
        options = {"headers": self._headers, "timeout": PATIENCE, "trust_env": False}
        response = httpx.request(method, self._address + path, json=body or None, **options)
        assert response.is_success, response.text
        return response.json() if "json" in response.headers["content-type"] else response.content

    def wait(self, name, status):
        run = self("GET", f"runs/{name}/wait?timeout={PATIENCE}")
        assert run["status"] == status, run["diagnosis"]
        return run


# These read the files, since asking today's `Workspace` would start the runs that the release must start.
def state_of(run):
    return json.loads(Path(run["dir"], "state.json").read_text())


def steps_taken(run):
    assert state_of(run)["status"] in ("queued", "running"), state_of(run)["diagnosis"]
    events = Path(run["dir"], "events.jsonl")
    return events.read_text().count('"kind":"step"') if events.exists() else 0


def archived(content):
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}


def use_the_release(api, folder):
    """Returns what it reported. It leaves one run training, and one queued."""
    config = {
        "task": "sft",
        "model.name": str(tiny.make_model(folder / "tiny")),
        "data.train": str(tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(40))),
        "train.batch_size": 4,
        "train.learning_rate": 2e-3,
        "compute.devices": "cpu",
        "compute.precision": "fp32",
        "eval.samples": 0,
    }
    short = config | {"train.steps": 6, "checkpoint.every_steps": 2, "checkpoint.keep": 3}
    api("POST", "runs", config=short | {"name": "finished"})
    api.wait("finished", "finished")
    api("PUT", "runs/finished/checkpoints/2/pin")
    start = api("POST", "runs/finished/checkpoints/6/starting-point")["model"]
    exported = api("POST", "runs/finished/export", step=4, to=str(folder / "exported"))

    # It saves only at its end, so all that a first save imports is imported after the upgrade.
    long = config | {"model.name": start, "lora.rank": 4, "lora.dropout": 0.1, "train.steps": STEPS}
    long |= {"checkpoint.every_steps": STEPS}
    stopped = api("POST", "runs", config=long | {"name": "stopped", "checkpoint.reload_check": False})
    until(lambda: steps_taken(stopped) > 2, PATIENCE)
    api("POST", "runs/stopped/stop")
    api.wait("stopped", "stopped")
    kept = api("POST", "runs/stopped/export", merge=True)
    assert exported["ok"] and kept["ok"]
    until(lambda: api("GET", "runs/finished/checkpoints")[-1]["levels"][-1]["outcome"] == "passed", PATIENCE, 0.2)

    names = ("finished", "stopped")
    return SimpleNamespace(
        runs=api("GET", "runs"),
        checkpoints=api("GET", "checkpoints"),
        metrics={name: api("GET", f"runs/{name}/metrics") for name in names},
        timelines={name: api("GET", f"runs/{name}/timeline") for name in names},
        exports=api("GET", "exports"),
        download=archived(api("GET", f"exports/{kept['name']}/download")),
        start=start,
        exported=exported,
        kept=kept,
        training=api("POST", "runs", config=long | {"name": "training"}),
        queued=api("POST", "runs", config=short | {"name": "queued"}),
    )


@pytest.fixture(scope="module", params=[pytest.param(each, marks=pytest.mark.xdist_group(each)) for each in RELEASES])
def old(request, tmp_path_factory):
    if not is_in_history(request.param):
        pytest.skip(f"the release {request.param} is not in this checkout's git history; fetch the whole history")
    folder = tmp_path_factory.mktemp(request.param)
    root, installation = folder / "runs", Installation.of(request.param, folder)
    today = copy_checkout(folder / "today")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("TRAINWRIGHT_CACHE")  # The workspace has its own, which the release fills.
        try:
            with Console(root, installation.environment) as console:
                old = use_the_release(Api(console), folder)
            shutil.copy(root / "index.db", folder / "index.db")
            until(lambda: steps_taken(old.training), PATIENCE)
            old.alive = [" ".join(each.info["cmdline"]) for each in processes_in(root)]
            installation.package.rename(folder / "replaced")
            today.rename(installation.package)
            assert steps_taken(old.training) < STEPS
            assert state_of(old.queued)["status"] == "queued"
            # Twice, since a process that hands over to another can slip through one look.
            until(lambda: not processes_in(root) and not processes_in(root), PATIENCE, 0.5)
            old.states = [state_of(run) for run in (old.training, old.queued)]
            old.processes, old.workspace = installation.released_processes(), Workspace(root)
            yield old
        finally:
            for process in processes_in(root):
                process.kill()


def as_then(now, then):
    """Today's result, without the fields that have been added since."""
    if hasattr(now, "model_dump"):
        now = now.model_dump(mode="json")
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_then(value, then[key]) for key, value in now.items() if key in then}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [as_then(*pair) for pair in zip(now, then, strict=True)]
    return now


def without_prose(results):
    """The wording of messages is not promised."""
    prose = ("summary", "message", "alerts", "warnings")
    if isinstance(results, dict):
        return {key: without_prose(value) for key, value in results.items() if key not in prose}
    return [without_prose(each) for each in results] if isinstance(results, list) else results


def assert_same(now, then):
    assert then
    assert as_then(now, without_prose(then)) == without_prose(then)


def load(folder):
    return reference.load_stock(Path(folder))


def logits(model):
    with torch.no_grad():
        return model(torch.arange(4, 40)[None]).logits


def test_the_release_ran_its_own_code_until_the_upgrade_and_none_after(old):
    def started_for(run):
        return [line for line in old.processes if run["dir"] in line]

    for run in (*old.runs, old.training):
        assert any("supervisor" in line for line in started_for(run))
        assert any("trainwright.backend.core" in line for line in started_for(run))
    assert started_for(old.queued) == []
    assert any("queue" in line and line in old.processes for line in old.alive), "no watcher was alive"


def test_a_training_run_and_a_queued_one_finish_and_are_reloaded(old):
    for run, state in zip((old.training, old.queued), old.states, strict=True):
        log = old.workspace.logs(run["id"])
        assert (state["status"], state["attempt"]) == ("finished", 1), f"{state['diagnosis']}\n{log}"
        assert "Traceback" not in log
        final = old.workspace.checkpoints(run["id"])[-1]
        assert final.step == run["total_steps"]
        assert [level.outcome for level in final.levels] == ["passed"] * 3, final.levels
    trained_by_the_release = [step["loss"] for step in old.metrics["finished"]]
    assert [step.loss for step in old.workspace.metrics("queued")] == pytest.approx(trained_by_the_release, abs=1e-5)


def test_the_rows_of_each_step_that_the_release_trained_are_found(old):
    lines = (old.workspace.runs_dir.parent / "chats.jsonl").read_text().splitlines()
    for step in old.metrics["finished"]:
        found = old.workspace.rows("finished", step["step"])
        assert (found.tokens, found.total_rows, found.notes) == (step["tokens"], 4, [])
        for row in found.rows:
            replies = [turn["content"] + "<|end|>" for turn in json.loads(lines[row.line - 1])["messages"][1::2]]
            assert [piece.text for piece in row.sequences[0].pieces if piece.learned] == replies


@pytest.mark.parametrize("index", ["kept", "rebuilt"])
def test_runs_and_checkpoints_are_listed_as_they_were(old, index, caplog):
    file = old.workspace.runs_dir / "index.db"
    if index == "kept":
        shutil.copy(file.parents[1] / "index.db", file)
    else:
        file.unlink()
    with caplog.at_level(logging.WARNING):
        runs, checkpoints = old.workspace.list(), old.workspace.checkpoints()
    assert caplog.messages == []
    assert [run.name for run in runs] == ["queued", "training", "stopped", "finished"]
    assert_same(runs[2:], old.runs)
    assert_same([each for each in checkpoints if each.run_name in old.metrics], old.checkpoints)


@pytest.mark.parametrize("name", ["finished", "stopped"])
def test_a_runs_history_is_whole(old, name):
    assert_same(old.workspace.metrics(name), old.metrics[name])
    assert_same(old.workspace.timeline(name), old.timelines[name])


def test_a_pin_holds(old):
    with pytest.raises(InputError, match="pinned"):
        old.workspace.delete_checkpoint("finished", 2)


def test_a_kept_export_is_listed_and_downloaded_as_it_was(old):
    with Console(old.workspace.runs_dir) as console:
        api = Api(console)
        assert_same(api("GET", "exports"), old.exports)
        assert archived(api("GET", f"exports/{old.kept['name']}/download")) == old.download


def test_checkpoints_exports_and_starting_points_verify(old):
    assert old.workspace.starting_point("finished", 6) == old.start
    for target in ("finished", "stopped", old.start, old.exported["dir"], old.kept["dir"]):
        verdict = old.workspace.verify(target)
        assert [level.outcome for level in verdict.levels[:2]] == ["passed"] * 2, verdict
    reloaded = old.workspace.verify(old.kept["dir"], behaviour=True)
    assert [level.outcome for level in reloaded.levels] == ["passed"] * 3, reloaded


def test_a_checkpoint_exports_as_it_did(old, tmp_path):
    report = old.workspace.export("stopped", tmp_path / "merged", step=old.kept["step"], merge=True)
    assert_same(report, {key: old.kept[key] for key in ("ok", "run_id", "step", "kind", "dtype")})
    merged = logits(load(report.dir))
    torch.testing.assert_close(merged, logits(load(old.kept["dir"])))
    adapter = peft.PeftModel.from_pretrained(load(old.start), old.runs[0]["model_dir"])
    torch.testing.assert_close(merged, logits(adapter), atol=1e-4, rtol=0)


def test_a_run_from_a_starting_point_has_its_parent_and_a_config(old):
    run, parent = old.workspace.show("stopped"), old.workspace.show("finished")
    assert (run.parent.run_id, run.parent.name, run.parent.step) == (parent.id, "finished", 6)
    assert (run.original_model, parent.parent) == (parent.model, None)
    again = old.workspace.config("stopped")
    assert (again.notes, again.config["model"]) == ([], {"name": old.start})
    recipe = {"steps", "learning_rate", "warmup_steps", "max_length", "chat_template"}
    then, now = old.workspace.spec("stopped").recipe, old.workspace.check(again.config).recipe
    assert now.model_dump(include=recipe) == then.model_dump(include=recipe)


def test_an_adapter_exports_from_a_copy_once_its_starting_point_is_gone(old, tmp_path):
    root, start = old.workspace.runs_dir, Path(old.start)
    ignored = shutil.ignore_patterns("parent-model", "lineage.json", "jobs")  # What other tests have added.
    copy = Workspace(shutil.copytree(root, tmp_path / "copy", ignore=ignored, copy_function=shutil.copyfile))
    aside = start.rename(tmp_path / "aside")
    try:
        report = copy.export("stopped", out := tmp_path / "out")
    finally:
        aside.rename(start)
    assert report.ok, report.problems
    assert [file.name for file in out.iterdir() if b".starting-points" in file.read_bytes()] == []
    assert "1. Run `finished`" in (out / "README.md").read_text()
    torch.testing.assert_close(logits(load(out)), logits(load(old.runs[0]["model_dir"])))


def test_a_stopped_run_resumes_to_the_losses_of_an_undisturbed_one(old, tmp_path):
    """In a copy, which leaves the original as the release reported it."""
    stopped = old.runs[0]
    shutil.copytree(stopped["dir"], tmp_path / stopped["id"])
    workspace = Workspace(tmp_path)
    run = workspace.wait(workspace.resume("stopped").id, PATIENCE)
    assert run.status == "finished", run.diagnosis
    steps = workspace.metrics("stopped")
    assert [step.attempt for step in steps] == [1] * stopped["step"] + [2] * (STEPS - stopped["step"])
    assert stopped["step"] < STEPS
    undisturbed = [step.loss for step in old.workspace.metrics("training")]
    assert [step.loss for step in steps] == pytest.approx(undisturbed, abs=1e-4)


def test_its_adapter_is_extended_on_the_same_base(old, workspace):
    parent = shutil.copytree(old.training["dir"], workspace.runs_dir / old.training["id"])
    run = workspace.extend(parent.name, [f"train.steps={STEPS + 2}", "checkpoint.reload_check=false"])
    steps = workspace.metrics(parent.name)
    workspace.remove(parent.name)
    run = workspace.wait(run.id, PATIENCE)
    assert (run.status, run.step, run.parent.run_id) == ("finished", STEPS + 2, parent.name), run.diagnosis
    assert workspace.metrics(run.id)[:STEPS] == steps
    assert workspace.checkpoints(run.id)[-1].ok
    assert "fits only the result of" in Path(run.model_dir, "README.md").read_text()


def test_its_adapter_is_evaluated_as_it_was_validated(old, monkeypatch):
    without_processes(monkeypatch)
    run, evaluate = old.training, partial(old.workspace.evaluate, max_new_tokens=2)
    first, *_, last = HistoryReader(Path(run["dir"], "events.jsonl")).read().evaluations
    held_out = evaluate(run["id"]).scores["loss"]
    assert (held_out.model, held_out.base) == pytest.approx((last.scores["loss"], first.scores["loss"]), abs=1e-4)
    report = evaluate(run["id"], old.workspace.runs_dir.parent / "chats.jsonl")
    assert (report.files[0].overlap.rows, report.warnings) == (38, [])
