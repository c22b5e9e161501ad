"""Disturbing runs at seeded random moments, and checking that nothing is lost and no trace is left."""

import contextlib
import hashlib
import os
import random
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from support.commands import command, folder_of, processes_of, until, weights
from support.console import TRAINWRIGHT
from support.releases import processes_in
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.verify.verification import locate, verify_checkpoint, verify_folder
from trainwright.backend.errors import is_disk_full
from trainwright.backend.workers import program_of

KILLS = {"kill rank": "rank", "kill launcher": "torchrun", "kill supervisor": "supervisor"}
ACTIVE = ("queued", "running")
PATIENCE = 600
NO_DRAFTS = (".lock", ".cache", ".token", ".machine", ".waiting", ".metadata")
"""Any other hidden name is one."""


def hashes(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in Path(folder).rglob("*") if file.is_file()}


def tensors(folder):
    return {name: value.tobytes() for name, value in load_file(Path(folder, "model.safetensors")).items()}


class Campaign:
    """The workspace's parent folder takes its copies and some exports. To be filled, it must be a small disk."""

    def __init__(self, workspace, config, seed, steps=150):
        self.workspace, self.disk, self.rng = workspace, workspace.runs_dir.parent, random.Random(seed)
        schedule = {"train.steps": steps, "checkpoint.every_steps": 6, "eval.every_steps": 30}
        self.config = config | schedule | {"recovery.max_restarts": 100, "eval.samples": 0}
        self.events = Counter()
        """By kind, and by what the run was doing."""
        self.outcomes = Counter()
        self.console, self.undisturbed, self.pinned, self.exported = None, {}, {}, {}
        self._pool, self._ambushes, self._filled_in = ThreadPoolExecutor(64), [], set()

    def __enter__(self):
        self._replace_console()
        return self

    def __exit__(self, *_):
        self.console.kill()
        self.console.wait()
        for job in self.workspace.jobs():
            if job.status in ("waiting", "running"):
                self.workspace.cancel_job(job.id)
        for run in self.workspace.list():
            if run.status in ACTIVE:
                self.workspace.stop(run.id, force=True)
        self._pool.shutdown()

    def _replace_console(self):
        """Without waiting for the new one, or the run would be over before the next event."""
        if self.console:
            assert self.console.poll() is None, "the console ended by itself"
            self.console.kill()
            self.console.wait()
        command = [TRAINWRIGHT, "ui", "--port", "0", "--runs-dir", self.workspace.runs_dir]
        self.console = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def disturb(self, compute, events):
        """One run, which takes events off the list until it ends.

        Each is a kind and a moment: `training`, `saving`, or the longest pause before it in seconds.
        """
        config, workspace = self.config | {"compute": compute}, self.workspace
        if str(compute) not in self.undisturbed:
            self.undisturbed[str(compute)] = workspace.wait(workspace.train(config).id)
        expected, run = self.undisturbed[str(compute)], workspace.train(config)
        self._filled_in.clear()
        while events and (phase := self._await(run, events[0][1])):
            kind = events[0][0]
            if kind in KILLS:
                has_struck = self._kill(run, KILLS[kind])
            else:
                has_struck = getattr(self, f"_{kind.replace(' ', '_')}")(run)
            if has_struck:
                self.events[events.pop(0)[0], phase] += 1
        until(lambda: not self._goes_on(run), PATIENCE, 0.1)

        ended = workspace.show(run.id)
        assert weights(ended) == weights(expected)
        losses, wanted = ([(step.step, step.loss) for step in workspace.metrics(each.id)] for each in (ended, expected))
        assert losses == wanted
        self._check_exports()
        self._check_workspace(ended)
        return ended

    def _check_workspace(self, run):
        until(lambda: [each.pid for each in processes_in(self.disk)] == [self.console.pid], 30, 0.1)
        if self.outcomes["exports failed"]:
            # What a killed export left waits for the next one, or for the console to start.
            self.workspace.sweep_leftovers()
        indexed = self.workspace.checkpoints()
        assert run.id in {info.run_id for info in indexed}
        assert all(info.ok and verify_checkpoint(Path(info.dir)).model_ok for info in indexed)
        assert {info.model_dir: hashes(info.model_dir) for info in indexed if info.pinned} == self.pinned
        strays = [path for path in self.disk.rglob(".*") if not path.name.endswith(NO_DRAFTS)]
        strays += self.workspace.runs_dir.glob("jobs/*/checkpoint")
        assert not strays, strays

    def _check_exports(self):
        while self._ambushes:
            self._ambushes.pop().result()
        while self.exported:
            job_id, (target, expected, may_fail) = self.exported.popitem()
            job = self.workspace.wait_job(job_id, PATIENCE)
            assert job.status == "done" or may_fail, job.message
            self.outcomes[f"exports {job.status}"] += 1
            if job.status == "done" or target.exists():  # A kill may come just after the export has its name.
                assert verify_folder(target).ok
                assert tensors(locate(target).model) == expected

    def _goes_on(self, run):
        """False once it has finished. Nothing but a full disk may end it sooner, and then it is resumed."""
        folder = folder_of(run)
        if (state := folder.state()).status == "running" and not folder.is_supervised():
            self.workspace.show(run.id)
        elif state.status not in (*ACTIVE, "finished"):
            assert state.attempt in self._filled_in, state.diagnosis
            assert state.status == "interrupted" or "disk is full" in state.diagnosis, state.diagnosis
            self.outcomes["resumes after a full disk"] += 1
            self._lose_newest_state(run)
            with contextlib.suppress(InputError):  # A console that was starting has revived it.
                self.workspace.resume(run.id)
        return state.status != "finished"

    def _lose_newest_state(self, run):
        """So that the resume passes a pinned step again."""
        resumable = [info for info in self.workspace.checkpoints(run.id) if info.resumable]
        if len(resumable) > 1 and folder_of(run).state().status == "failed":
            self._pin_step(run, resumable[-1].step)
            state = Path(resumable[-1].dir, "state")
            if self.rng.random() < 0.5:
                shutil.rmtree(state)
            else:
                os.truncate(next(state.glob("*.distcp")), 100)
            self.outcomes["pinned steps trained again"] += 1

    def _await(self, run, moment):
        """What the run is doing once the moment has come; None if it has finished."""
        folder = folder_of(run)

        def beats():
            return folder.heartbeats(folder.state().attempt)

        if moment in ("training", "saving"):
            until(lambda: not self._goes_on(run) or any(beat.phase == "training" for beat in beats()), PATIENCE)
            past = max((beat.step for beat in beats()), default=0) + self.rng.randint(1, 8)

            def reached():
                return not self._goes_on(run) or any(beat.step >= past and beat.phase == moment for beat in beats())

            until(reached, PATIENCE, 0.002)
            time.sleep(self.rng.uniform(0, 0.015))
        else:
            time.sleep(self.rng.uniform(0, moment))
        phase = next((beat.phase for beat in beats() if beat.phase in ("training", "evaluating", "saving")), "starting")
        return phase if self._goes_on(run) else None

    # Each event returns whether it took place.

    def _processes(self, run, program):
        return [each for each in processes_of(run) if program_of(each.info["cmdline"]) == program]

    def _kill(self, run, program):
        folder = folder_of(run)
        attempt, doomed = folder.state().attempt, processes_of(run)
        if len(self._processes(run, "rank")) < folder.spec().compute.ranks:
            return False
        try:
            self.rng.choice(self._processes(run, program)).kill()
        except (psutil.NoSuchProcess, IndexError):
            return False
        if program == "supervisor":
            until(lambda: not set(doomed) & set(processes_of(run)), 30)
            self._replace_console()  # As after a reboot.
            until(lambda: folder.state().attempt > attempt or folder.state().status in ("finished", "failed"), PATIENCE)
        until(lambda: not self._goes_on(run) or folder.state().attempt > attempt, PATIENCE)
        return True

    def _kill_console(self, _run):
        self._replace_console()
        return True

    def _any_step(self, run):
        """Most often one that the pruner is about to take."""
        steps = folder_of(run).checkpoint_steps()
        free = [step for step in steps if str(folder_of(run).checkpoint(step) / "model") not in self.pinned]
        if not steps:
            self._await(run, "saving")
        return steps and self.rng.choice(free if free and self.rng.random() < 0.7 else steps)

    def _pin_step(self, run, step):
        try:
            model = self.workspace.pin(run.id, step).model_dir
        except InputError:
            self.outcomes["pins refused"] += 1
        else:
            assert self.pinned.setdefault(model, hashes(model)) == hashes(model) != {}

    def _delete_step(self, run, step):
        try:
            self.workspace.delete_checkpoint(run.id, step)
        except InputError:
            self.outcomes["deletes refused"] += 1

    def _pin(self, run):
        if step := self._any_step(run):
            self._pin_step(run, step)
        return step

    def _delete(self, run):
        if step := self._any_step(run):
            self._delete_step(run, step)
        return step

    def _pin_and_delete(self, run):
        if step := self._any_step(run):
            deleting = self._pool.submit(self._delete_step, run, step)
            time.sleep(self.rng.uniform(0, 0.02))
            self._pin_step(run, step)
            deleting.result()
        return step

    def _copy(self, run):
        folder, place = folder_of(run), self.disk / "copy"
        attempt, ranks = folder.state().attempt, self._processes(run, "rank")
        # It complains of the files that vanish meanwhile.
        subprocess.run(["cp", self.rng.choice(["-a", "-al"]), self.workspace.runs_dir, place], capture_output=True)
        copy = Workspace(place)
        if self.rng.random() < 0.2:
            command(copy, "list")
        assert not any(each.rank_pids or each.status in ACTIVE for each in copy.list())
        if not self._filled_in & {attempt}:  # Or it may have been interrupted itself, and is then to be revived.
            assert copy.recover() == []
        copy.stop(run.id, force=True)
        copy.sweep_leftovers()
        for job in copy.jobs():
            assert job.status not in ("waiting", "running")
        assert processes_in(place) == []
        shutil.rmtree(place)
        is_over = any(beat.phase == "done" for beat in folder.heartbeats(attempt))
        assert is_over or attempt in self._filled_in or all(rank.is_running() for rank in ranks)
        return True

    def _fill_disk(self, run):
        """To the last byte, again and again, with the commands that must work then."""
        folder = folder_of(run)
        self._filled_in.add(attempt := folder.state().attempt)
        step, deadline = self._any_step(run), time.monotonic() + self.rng.uniform(0, 0.3)
        with (hog := self.disk / "hog").open("wb", buffering=0) as file:

            def fill():
                try:
                    while True:
                        file.write(bytes(1 << 20))
                except OSError as error:
                    if not is_disk_full(error):
                        raise

            fill()
            assert run.id in [each.id for each in self.workspace.list()]
            if step:
                self._delete_step(run, step)
            while time.monotonic() < deadline:
                fill()
        hog.unlink()
        self._filled_in.update(range(attempt, folder.state().attempt + 1))
        for job in self.workspace.jobs():
            if job.status != "done" and job.id in self.exported:
                self.exported[job.id][2] = True
        return True

    def _export(self, run, blow=None):
        """It waits for the CPU until the run has ended, by when its checkpoint may have been pruned."""
        if not (step := self._any_step(run)):
            return False
        outside = self.disk / f"export-{self.events.total()}" if self.rng.random() < 0.5 else None
        try:
            expected = tensors(folder_of(run).checkpoint(step) / "model")
            job = self.workspace.export_later(run.id, outside, step=step)
        except (InputError, FileNotFoundError):  # It has just been pruned, or was exported before.
            return False
        if job.id in self.exported:
            return False
        target = Path(self.workspace._job(job.id).spec().target)
        self.exported[job.id] = [target, expected, blow is not None]
        if blow:
            waits, pause = self.rng.random() < 0.7, self.rng.uniform(0, 1) ** 2 * 3
            self._ambushes.append(self._pool.submit(self._ambush, job.id, target, waits, pause, blow))
        return True

    def _ambush(self, job_id, target, waits, pause, blow):
        """While it waits in line, or some time after it has begun to write."""
        if waits:
            job = self.workspace._job(job_id)
            until(lambda: any(target.parent.glob(f".{target.name}.*")) or not job.is_active(), 10 * PATIENCE, 0.1)
            time.sleep(pause)
        with contextlib.suppress(InputError, psutil.NoSuchProcess):  # It has ended.
            blow(job_id)

    def _cancel_export(self, run):
        return self._export(run, self.workspace.cancel_job)

    def _kill_export(self, run):
        def kill(job_id):
            for process in processes_in(self.workspace.runs_dir / "jobs" / job_id)[:1]:
                process.kill()

        return self._export(run, kill)
