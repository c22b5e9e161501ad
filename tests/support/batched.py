"""Many runs in one torchrun launch, since starting the processes takes far longer than training a tiny model."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from unittest.mock import patch

from safetensors.torch import load_file

from support import machines, simulated_cuda
from trainwright.backend.config.documents import flattened, nested
from trainwright.backend.manager.extension.creation import create_extension
from trainwright.backend.manager.extension.planning import plan_extension
from trainwright.backend.manager.run_info import read_details, read_history
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.preflight.hardware.machine import cache_of, this_machine
from trainwright.backend.store.files import write_record
from trainwright.backend.store.run_folder import RunFolder


@dataclass(frozen=True)
class Trained:
    folder: RunFolder

    @property
    def history(self):
        return read_history(self.folder)

    @property
    def failure(self):
        beats = self.folder.heartbeats(self.folder.state().attempt)
        assert beats, "it never started"
        return next((beat.failure for beat in beats if beat.failure), None)

    @property
    def steps(self):
        assert self.failure is None, self.failure
        return self.history.steps

    @property
    def losses(self):
        return [step.loss for step in self.steps]

    @property
    def ran(self):
        return {key: entry.ran for key, entry in self.history.observed.items()}

    @property
    def model_dir(self):
        assert self.failure is None, self.failure
        return self.folder.checkpoint(self.folder.spec().recipe.steps) / "model"

    @property
    def weights(self):
        return {name: value for file in self.model_dir.glob("*.safetensors") for name, value in load_file(file).items()}


class Launch:
    """Collects runs that have passed the real preflight, then trains them in order with the real core."""

    def __init__(self, workspace, processes, cpu=False, simulate=None):
        """On CUDA and NCCL wherever there is a GPU. Otherwise, on simulated ones of that capability, if any."""
        self.workspace, self.processes, self.jobs = workspace, processes, []
        is_real = not cpu and has_gpus()
        self.simulated = None if is_real else simulate
        self.shares_a_gpu = is_real and not has_gpus(processes)
        self.devices = "auto" if is_real or simulate else "cpu"

    def _machine(self):
        machine = this_machine()
        if self.simulated:
            gpus = machines.with_gpus(self.processes, tuple(map(int, self.simulated.split(".")))).gpus
            machine = replace(machine, gpus=gpus, torch_has_cuda=True, driver=None)
        elif self.shares_a_gpu:
            machine = replace(machine, gpus=machine.gpus[:1] * self.processes, driver=None)
        else:
            return nullcontext()
        return patch("trainwright.backend.preflight.hardware.machine.this_machine", lambda: machine)

    def add(self, config, sabotage=None):
        # Writing sample answers would take longer than all else in a tiny run.
        config = {"eval.samples": 0} | flattened(nested(config))
        config |= {"compute.processes": self.processes, "compute.devices": self.devices}
        with self._machine():
            report, plan = self.workspace.plan(config)
        assert plan, report.errors
        return self._queue(create_run(self.workspace.runs_dir, plan), sabotage)

    def add_resumed(self, finished, step, overrides=(), sabotage=None):
        """A copy of a finished run, as if it had been killed some time after its checkpoint of `step`."""
        copy = RunFolder(self.workspace.runs_dir / f"{finished.folder.id}-{self.processes}-{len(self.jobs)}")
        shutil.copytree(finished.folder.path, copy.path)
        for later in copy.checkpoint_steps():
            if later > step:
                shutil.rmtree(copy.checkpoint(later))
        placed = [f"compute.processes={self.processes}", f"compute.devices={self.devices}"]
        with self._machine():
            write_record(copy.spec_file, respecified(copy, [*placed, *overrides]))
        copy.update_state(resume_step=step)
        return self._queue(copy, sabotage)

    def add_extension(self, parent, *overrides):
        plan = plan_extension(read_details(parent.folder), overrides, None)
        with self._machine():
            return self._queue(create_extension(plan, cache_of(self.workspace.runs_dir)), None)

    def _queue(self, folder, sabotage):
        folder.ranks.mkdir(exist_ok=True)
        folder.update_state(status="stopped", attempt=folder.state().attempt + 1)
        self.jobs.append((str(folder.path), sabotage))
        return Trained(folder)

    def run(self, processes=None):
        """With fewer `processes`, a sabotage must stand in for the other ranks."""
        variables = {"TRAINWRIGHT_TEST_SHARED_GPU": "1"} if self.shares_a_gpu else {}
        if self.simulated:
            variables = simulated_cuda.environment(self.simulated)
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self.processes)))
        torchrun(processes or self.processes, "support.ranks", json.dumps(self.jobs), variables=variables, check=True)
        self.jobs = []


def has_gpus(count=1):
    machine = this_machine()
    return machine.torch_has_cuda and len(machine.gpus) >= count


def torchrun(processes, module, *arguments, variables=(), **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(processes)]
    command += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)} | dict(variables)
    environment.pop("USE_HUB_KERNELS", None)  # The core has set it in this process, and must do so in each.
    return subprocess.run([*command, "-m", module, *map(str, arguments)], env=environment, timeout=1200, **options)
