"""Jobs in the test's own process, where they see what the test has patched, and start in no time."""

import os
import shutil
import threading
from contextlib import nullcontext

from trainwright.backend.core.workers import evaluate as evaluating
from trainwright.backend.core.workers.reload import do
from trainwright.backend.manager.jobs import control, line, runner, side_process
from trainwright.backend.manager.jobs.context import JobContext
from trainwright.backend.manager.jobs.kinds import evaluate
from trainwright.backend.manager.scheduling.leases import lease_device


def in_threads(monkeypatch):
    def launch(root, job, descriptor):
        def run():
            with os.fdopen(descriptor):
                if line.wait_in_line(job.path):
                    runner.do(JobContext(root, job))
                else:
                    shutil.rmtree(job.held, ignore_errors=True)

        threading.Thread(target=run, daemon=True).start()

    monkeypatch.setattr(control, "launch", launch)
    monkeypatch.setattr(control, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(line, "_POLL_SECONDS", 0.01)


def without_processes(monkeypatch, in_turn=False):
    """The core's work too, without the seconds that its process takes to start. Other tests start real ones."""

    def do_here(root, task, need, say, give_up):
        with lease_device(root, need, give_up, say) if in_turn else nullcontext(True) as lease:
            return do(task) if lease else None

    def measure_here(_root, request, *_):
        evaluator = evaluating.Evaluator(request)
        for side in request.sides:
            evaluator.score(side)
        return "the CPU"

    in_threads(monkeypatch)
    monkeypatch.setattr(evaluate, "measure", measure_here)
    monkeypatch.setattr(evaluating, "send", lambda _progress: None)
    monkeypatch.setattr(side_process, "do_when_free", do_here)
