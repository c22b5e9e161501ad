import json
import re
import shutil

import pytest
from pydantic import ValidationError

from support.commands import command
from support.written import write_run
from trainwright.backend import InputError
from trainwright.backend.checkpoints.catalogue import surplus
from trainwright.backend.manager.scheduling import queue
from trainwright.backend.manager.scheduling.owners import gpus_with_owners
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.store.events import Began, Evaluation, StepMetrics
from trainwright.backend.store.files import LineWriter
from trainwright.backend.store.history import HistoryReader
from trainwright.backend.store.summaries import CheckpointInfo
from trainwright.backend.telemetry.readings import GpuReading


def step(number, attempt):
    return StepMetrics(
        step=number, attempt=attempt, loss=1, learning_rate=1, grad_norm=1, tokens=1, tokens_seen=1, step_seconds=1
    )


def test_history_drops_superseded_steps_and_survives_half_a_line(tmp_path):
    file = tmp_path / "events.jsonl"
    reader, writer = HistoryReader(file), LineWriter(file)
    for event in (step(1, 1), step(2, 1), step(3, 1), Evaluation(step=3, scores={"loss": 1}, rows=1)):
        writer.append(event)
    with file.open("a") as killed:
        killed.write('{"kind": "step", "ste')
    earlier = reader.read()
    writer = LineWriter(file)
    writer.append(Began(step=1, attempt=2))
    writer.append(step(2, 2))
    for history in (reader.read(), HistoryReader(file).read()):
        assert [(each.step, each.attempt) for each in history.steps] == [(1, 1), (2, 2)]
        assert history.evaluations == []
    assert [(each.step, each.attempt) for each in earlier.steps] == [(1, 1), (2, 1), (3, 1)]


def test_a_run_from_a_newer_release_is_refused_and_left_alone(workspace, config):
    run = create_run(workspace.runs_dir, workspace.plan(config)[1])
    newer = run.state_file.read_text().replace('"format_version": 1', '"format_version": 2')
    run.state_file.write_text(newer)
    with pytest.raises(InputError, match="format 2, from a newer Trainwright"):
        workspace.show(run.id)
    assert workspace.list() == []
    assert run.state_file.read_text() == newer


@pytest.fixture
def queued(workspace, config):
    run = create_run(workspace.runs_dir, workspace.plan(config)[1])
    yield run
    shutil.rmtree(run.path)


def edit(file, change):
    change(record := json.loads(file.read_text()))
    file.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda spec: spec["config"]["train"].update(label_smoothing=0.1), "at config.train.label_smoothing,"),
        (lambda spec: spec["config"]["compute"].update(strategy="pipeline"), "at config.compute.strategy,"),
        (lambda spec: spec["config"]["compute"].update(processes="all"), "at config.compute.processes,"),
        (lambda spec: spec["recipe"].update(label_smoothing=0.1), "at recipe.label_smoothing,"),
        (lambda spec: spec.update(format_version=2), "format 2"),
    ],
)
def test_a_run_with_a_newer_setting_stays_queued_and_asks_for_an_upgrade(workspace, queued, change, named):
    edit(queued.spec_file, change)
    before = queued.spec_file.read_text(), queued.state_file.read_text()
    queue.dispatch(workspace.runs_dir)
    for action in (workspace.show, workspace.resume):
        with pytest.raises(InputError, match=f"{named}.*newer Trainwright. Upgrade"):
            action(queued.id)
    assert (queued.spec_file.read_text(), queued.state_file.read_text()) == before


def test_a_damaged_run_is_failed_when_its_turn_comes(workspace, queued):
    edit(queued.spec_file, lambda spec: spec.pop("recipe"))
    queue.dispatch(workspace.runs_dir)
    assert queued.state().status == "failed"
    assert "is damaged" in queued.state().diagnosis


def test_a_change_of_state_keeps_the_fields_of_a_newer_release(queued):
    rank = {"rank": 0, "host": "a", "step": 1, "phase": "training", "frozen": False, "stack": "", "gpu": 3}
    stall = {"time": 1, "summary": "", "ranks": [rank | {"collective": None, "line": None}], "seconds": 9}
    notice = {"time": 1, "step": 1, "kind": "alert", "message": "", "node": 2}
    edit(queued.state_file, lambda state: state.update(priority=7, stall=stall, notices=[notice]))
    queued.note("ended", 1, "Stopped.", status="stopped")
    state = json.loads(queued.state_file.read_text())
    assert (state["status"], state["priority"], state["notices"][0]) == ("stopped", 7, notice)
    assert (state["stall"]["seconds"], state["stall"]["ranks"][0]["gpu"]) == (9, 3)


@pytest.mark.parametrize(
    "change",
    [{"statsu": "stopped"}, {"status": "done"}, {"attempt": "2"}, {"gpus": "GPU-0"}, {"queued_at": None}, {"stall": 1}],
    ids=str,
)
def test_a_change_of_state_with_a_wrong_field_or_type_writes_nothing(queued, change):
    before = queued.state_file.read_text()
    with pytest.raises(ValidationError, match=next(iter(change))):
        queued.update_state(**change)
    with pytest.raises(ValidationError, match=next(iter(change))):
        queued.note("alert", 0, "Too hot.", **change)
    assert queued.state_file.read_text() == before


@pytest.mark.parametrize(
    ("keep", "best", "damaged", "deleted"),
    [(1, 2, None, [4, 3, 1]), (1, 5, None, [4, 3, 2, 1]), (3, 1, None, [3, 2]), (9, 1, None, []), (1, 4, 5, [3, 2, 1])],
)
def test_the_best_and_the_newest_whole_checkpoint_are_always_kept(keep, best, damaged, deleted):
    found = [CheckpointInfo.model_construct(step=n, created_at=n, best=n == best, ok=n != damaged) for n in range(1, 6)]
    assert [info.step for info in surplus(found, keep)] == deleted


def test_a_new_checkpoint_is_kept_though_older_ones_are_of_later_steps():
    found = [
        CheckpointInfo.model_construct(step=n, created_at=at, best=False, ok=True)
        for n, at in ((2, 9), (8, 1), (10, 2))
    ]
    assert [info.step for info in surplus(found, 2)] == [8]


def test_the_queue_gives_each_run_gpus_of_its_own_in_order(workspace, config, monkeypatch):
    locks = []
    monkeypatch.setattr(queue, "start_detached", lambda *_, descriptor, **__: locks.append(open(descriptor)))  # noqa: PTH123, SIM115
    plan, names = workspace.plan(config)[1], ["GPU-a", "GPU-b", "GPU-c"]

    def submit(processes):
        compute = plan.compute.model_copy(update={"gpus": names, "processes": processes})
        return create_run(workspace.runs_dir, type(plan)(**vars(plan) | {"compute": compute}))

    runs = [submit(2), submit(2), submit(1)]
    queue.dispatch(workspace.runs_dir)
    assert [run.state().gpus for run in runs] == [["GPU-a", "GPU-b"], [], []]
    locks.pop(0).close()  # The first run's supervisor dies.
    queue.dispatch(workspace.runs_dir)
    assert [(run.state().status, run.state().gpus) for run in runs[1:]] == [
        ("running", names[:2]),
        ("running", names[2:]),
    ]
    assert runs[0].state().status == "interrupted"
    monkeypatch.setattr(
        "trainwright.backend.manager.scheduling.owners.read_gpus", lambda: [GpuReading(uuid=name) for name in names]
    )
    owners = [gpu.run_id for gpu in gpus_with_owners(queue.active_runs(workspace.runs_dir))]
    assert owners == [runs[1].id, runs[1].id, runs[2].id]
    for lock in locks:
        lock.close()


def test_a_score_that_no_task_declares_is_still_listed(workspace):
    scores = {"scores": {"loss": 1.0, "retired": 0.625}}
    run = write_run(workspace.runs_dir, "old", saves=[60], evaluation=lambda _: scores)
    for arguments in (["show", run.id], ["checkpoints"]):
        assert re.search(r"retired\s+0.625", command(workspace, *arguments))


def test_a_run_that_has_not_saved_is_not_called_damaged(workspace):
    run = write_run(workspace.runs_dir, "young", 3)
    for action in (workspace.verify, workspace.export):
        with pytest.raises(InputError, match="has saved no checkpoint"):
            action(run.id)
