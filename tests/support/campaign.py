"""Killing the processes of runs at seeded random moments, and checking that no trace of it is left."""

import contextlib
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

import psutil

from support.commands import folder_of, processes_of, until, weights
from support.console import TRAINWRIGHT
from trainwright.backend.checkpoints.verify.verification import verify_checkpoint
from trainwright.backend.workers import program_of

TARGETS = ("rank", "launcher", "supervisor", "console")
STEPS = 150


class Campaign:
    def __init__(self, workspace, config, seed):
        self.workspace, self.rng, self.kills = workspace, random.Random(seed), Counter()
        schedule = {"train.steps": STEPS, "checkpoint.every_steps": 6, "eval.every_steps": 30}
        self.config = config | schedule | {"recovery.max_restarts": 100, "eval.samples": 0}
        self.console, self.undisturbed = None, {}

    def __enter__(self):
        self._replace_console()
        return self

    def __exit__(self, *_):
        self.console.kill()
        self.console.wait()

    def _replace_console(self):
        """Without waiting for the new one, or the run would be over before the next blow."""
        if self.console:
            self.__exit__()
        command = [TRAINWRIGHT, "ui", "--port", "0", "--runs-dir", self.workspace.runs_dir]
        self.console = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def disturb(self, compute, blows):
        """One run. Each blow is a target and a moment: `starting`, `training` or `saving`."""
        config, workspace = self.config | {"compute": compute}, self.workspace
        if str(compute) not in self.undisturbed:
            self.undisturbed[str(compute)] = workspace.wait(workspace.train(config).id)
        expected, run = self.undisturbed[str(compute)], workspace.train(config)
        for target, moment in blows:
            self._strike(run, target, moment)
        ended = workspace.wait(run.id, timeout=600)

        assert ended.status == "finished", ended.diagnosis
        assert weights(ended) == weights(expected)
        losses, wanted = ([(step.step, step.loss) for step in workspace.metrics(each.id)] for each in (ended, expected))
        assert losses == wanted
        until(lambda: not processes_of(ended), 30)
        indexed = workspace.checkpoints()
        assert run.id in {info.run_id for info in indexed}
        assert all(info.ok and verify_checkpoint(Path(info.dir)).ok for info in indexed)
        assert not list(Path(ended.dir).glob("checkpoints/.*"))
        return ended

    def _strike(self, run, target, moment):
        folder = folder_of(run)
        ranks = folder.spec().compute.ranks
        until(lambda: len(self._processes(run)["rank"]) == ranks or folder.state().status == "finished")
        attempt = folder.state().attempt
        if moment == "starting":
            time.sleep(self.rng.uniform(0, 3))
        else:
            past = folder.state().resume_step + self.rng.randint(1, 14)

            def reached():
                beats = folder.heartbeats(attempt)
                is_over = folder.state().status == "finished"
                return is_over or any(beat.step >= past and beat.phase == moment for beat in beats)

            until(reached, pause=0.002)
            time.sleep(self.rng.uniform(0, 0.015))
        if target == "console":
            assert self.console.poll() is None
            self._replace_console()
            self.kills[target, moment] += 1
            return
        if not (candidates := self._processes(run)[target]):
            return  # The run has finished.
        doomed = processes_of(run)
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(candidates).kill()
            self.kills[target, moment] += 1
        if target == "supervisor":
            until(lambda: not set(doomed) & set(processes_of(run)), 30)
            self._replace_console()  # As after a reboot.
        until(lambda: folder.state().attempt > attempt or folder.state().status == "finished")

    def _processes(self, run):
        programs = {"rank": "rank", "launcher": "torchrun", "supervisor": "supervisor"}
        running = {process: program_of(process.info["cmdline"]) for process in processes_of(run)}
        return {target: [each for each in running if running[each] == name] for target, name in programs.items()}
