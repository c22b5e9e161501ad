"""A pinned model is never lost, and a model stays on offer without its resume state."""

import io
import multiprocessing
import random
import shutil
import subprocess
import tarfile
import time
from pathlib import Path

import pytest

from support.commands import command, folder_of, weights
from support.jobs import without_processes
from support.written import write_run
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.catalogue import prune, publish
from trainwright.backend.manager.scheduling.launcher import launch
from trainwright.backend.store.files import write_record

TRIES = 200


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def cut(file):
    """Through a new file, which leaves any other link to it whole."""
    content = file.read_bytes()
    file.unlink()
    file.write_bytes(content[: len(content) // 2])


def cut_state(checkpoint):
    cut(next((checkpoint / "state").glob("*.distcp")))


def test_a_resume_that_passes_pinned_steps_keeps_them_and_finishes(workspace, copy_of, tmp_path):
    """In a hard-linked copy, which must not write to its original either."""
    original = copy_of("full")
    subprocess.run(["cp", "-al", workspace.runs_dir, tmp_path / "linked"], check=True)
    linked, untouched = Workspace(tmp_path / "linked"), contents(Path(original.dir))
    run = folder_of(linked.show(original.id))
    for step in (2, 4, 6):
        linked.pin(run.id, step)
    cut_state(run.checkpoint(2))
    shutil.rmtree(run.checkpoint(4) / "state")
    cut(run.checkpoint(6) / "model/tokenizer.json")
    before = {step: contents(run.checkpoint(step)) for step in (2, 4, 6)}
    assert not linked.verify(run.id).ok

    command(linked, "resume", run.id)
    ended = linked.wait(run.id)
    assert (ended.status, weights(ended)) == ("finished", weights(original))
    assert contents(run.checkpoint(2)) == before[2]
    assert contents(run.checkpoint(4)) == before[4]
    assert contents(run.checkpoints / "step-000006-damaged-1") == before[6]
    found = [(info.step, info.ok, info.pinned, info.resumable) for info in linked.checkpoints(run.id)]
    assert found == [(2, True, True, False), (4, True, True, False), (6, True, True, True)]
    alerts = "\n".join(ended.alerts)
    assert "Step 2: This checkpoint was passed over, to go on from step 0. Its model is whole, but" in alerts
    assert "Step 4: This step was not saved again, since its earlier checkpoint is pinned." in alerts
    assert "kept in checkpoints/step-000006-damaged-1." in alerts
    assert contents(Path(original.dir)) == untouched


def test_a_stop_at_a_pinned_step_saves_the_next(workspace, copy_of):
    run = folder_of(copy_of("full"))
    run.checkpoint(6).rename(run.checkpoint(1))
    for step in (1, 2):
        workspace.pin(run.id, step)
    run.update_state(status="stopped", attempt=2, resume_step=0)
    run.stop_file.touch()
    assert launch([run], run.spec().compute, []).wait() == 0
    assert run.checkpoint_steps() == [1, 2, 3, 4]


def race(tries, pin, rival):
    """Two processes, which begin each try together. Returns the tries whose pin succeeded."""
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2, timeout=60)

    def each_try(act, longest_pause):
        rng, done = random.Random(longest_pause), []
        for number in tries:
            barrier.wait()
            time.sleep(rng.uniform(0, longest_pause))
            try:
                act(number)
                done.append(number)
            except InputError:
                pass
        return done

    other = context.Process(target=each_try, args=(rival, 0.0035))
    other.start()
    pinned = each_try(pin, 0.002)
    other.join()
    assert other.exitcode == 0
    return pinned


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("rival", ["delete", "prune"])
def test_a_pin_that_succeeds_keeps_its_checkpoint(tmp_path, rival):
    model = write_run(tmp_path / "model", "race", 2, saves=(1, 2), config={"checkpoint.keep": 1})
    copies = [Workspace(shutil.copytree(model.path.parent, tmp_path / str(number))) for number in range(TRIES)]
    runs, spec = [type(model)(each.runs_dir / model.id) for each in copies], model.spec()
    rivals = {"delete": lambda n: copies[n].delete_checkpoint(model.id, 1), "prune": lambda n: prune(runs[n], spec)}
    pinned = race(range(TRIES), lambda number: copies[number].pin(model.id, 1), rivals[rival])
    assert pinned == [number for number, run in enumerate(runs) if run.checkpoint(1).exists()]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_pin_that_races_a_new_save_of_its_step_keeps_the_checkpoint_that_it_answered_with(workspace, copy_of):
    run, answers = folder_of(copy_of("lora")), {}
    copies = [type(run)(shutil.copytree(run.path, workspace.runs_dir / f"try-{number}")) for number in range(15)]
    for each in copies:  # The checkpoint of another step stands in for a new one.
        each.checkpoint(6).rename(each.drafts)

    def pin(number):
        answers[number] = workspace.pin(copies[number].id, 4).created_at

    race(range(len(copies)), pin, lambda number: publish(copies[number], copies[number].drafts, 4))
    kept = [workspace.checkpoint(each.id, 4) for each in copies]
    assert [(info.pinned, info.created_at) for info in kept] == [(True, answers[number]) for number in range(15)]


def test_a_model_whose_state_is_cut_stays_on_offer(workspace, copy_of, monkeypatch, tmp_path):
    run = copy_of("full")
    best = workspace.checkpoint(run.id, "best").step
    for step in (2, 4, 6):
        cut_state(folder_of(run).checkpoint(step))
    found = command(workspace, "checkpoints", run.id, "--json")
    assert [(info["ok"], info["resumable"], len(info["state_problems"])) for info in found] == [(True, False, 1)] * 3
    assert (workspace.show(run.id).model_dir, workspace.checkpoint(run.id, "best").step) == (run.model_dir, best)
    assert Path(workspace.starting_point(run.id), "model.safetensors").read_bytes() == weights(run)
    without_processes(monkeypatch)
    assert workspace.export(run.id, tmp_path / "export").ok
    with tarfile.open(fileobj=io.BytesIO(b"".join(workspace.checkpoint_archive(run.id, None).stream()))) as archive:
        (name,) = [name for name in archive.getnames() if name.endswith("model.safetensors")]
        assert archive.extractfile(name).read() == weights(run)


def test_the_only_checkpoint_that_can_be_resumed_from_is_not_pruned(workspace, copy_of):
    run = folder_of(copy_of("full"))
    spec = run.spec()
    one = spec.config.checkpoint.model_copy(update={"keep": 1})
    write_record(run.spec_file, spec.model_copy(update={"config": spec.config.model_copy(update={"checkpoint": one})}))
    for step in (4, 6):
        cut_state(run.checkpoint(step))
    best = next(info.step for info in workspace.checkpoints(run.id) if info.best)
    prune(run, run.spec())
    assert (best, run.checkpoint_steps()) == (6, [2, 6])
