"""Extending through the real command, API, queue and supervisor."""

import shutil

import httpx
import pytest

from support import written
from support.commands import command, folder_of
from support.console import Console
from trainwright.backend.errors import InputError


def contents(run):
    return {file: file.read_bytes() for file in folder_of(run).path.rglob("*") if file.is_file()}


def test_a_queued_extension_outlives_its_parent_and_never_starts_from_scratch(workspace, finished):
    workspace.checkpoints(finished.id)
    steps = workspace.metrics(finished.id)
    preview = command(workspace, "extend", finished.id, "train.steps=15", "--preview")
    assert "Goes on from step 12 to step 15. The learning rate warms up from 0 to" in preview
    assert "is the new total" in command(workspace, "extend", finished.id, "train.steps=3", status=2)
    before = contents(finished)
    blocker = written.write_run(workspace.runs_dir, "in the way", 1, total=9, status="running")
    with written.holding(blocker), Console(workspace.runs_dir) as console:
        headers = {"Authorization": f"Bearer {console.token}"}
        with httpx.Client(base_url=f"{console.origin}/api/runs", headers=headers, timeout=120, trust_env=False) as api:
            asked = {"overrides": ["train.steps=15", "compute.processes=1"]}
            planned = api.post(f"/{finished.id}/extend/preview", json=asked).json()
            answer = api.post(f"/{finished.id}/extend", json=asked)
            assert answer.status_code == 201, answer.text
            child = answer.json()
            assert [each["id"] for each in api.get(f"/{finished.id}/extensions").json()] == [child["id"]]
            assert api.post(f"/{finished.id}/extend", json={"overrides": ["seed=1"]}).is_client_error
            assert "is queued" in api.post(f"/{child['id']}/extend", json=asked).text
        lost = command(workspace, "extend", finished.id, "train.epochs=2", "--step", 8, "--detach", "--json")
        assert (child["status"], child["step"], child["parent"]["run_id"]) == ("queued", 12, finished.id)
        assert (child["tokens_per_second"], lost["extension"]["step"]) == (None, 8)
        assert contents(finished) == before
        with pytest.raises(InputError, match="would resume from step 12"):
            workspace.delete_checkpoint(child["id"], 12)
        workspace.remove(finished.id)
        workspace.clean(yes=True)

    shutil.rmtree(folder_of(workspace.show(lost["id"])).checkpoint(8) / "state")
    with pytest.raises(InputError, match="has no whole checkpoint with optimizer state"):
        workspace.resume(lost["id"])

    done = command(workspace, "resume", child["id"], "--json")
    assert (done["status"], done["step"]) == ("finished", 15)
    assert workspace.metrics(child["id"])[:12] == steps
    assert [[each.step, each.learning_rate] for each in workspace.metrics(child["id"])[12:]] == planned["rates"]
    best = min(workspace.history(child["id"]).evaluations[1:], key=lambda each: each.scores["loss"])
    assert [each.step for each in workspace.checkpoints(child["id"]) if each.best] == [best.step]
    assert all(each.ok for each in workspace.checkpoints(child["id"]))
    assert any("compute.processes from 2 to 1" in each.message for each in workspace.timeline(child["id"]))
