"""Watching a run: its pace, stalls, what follows a failure, and warnings of trends."""

import json
import math
import random
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support.written import write_run
from trainwright.backend import core
from trainwright.backend.cli.output import print_run
from trainwright.backend.core.device import Group
from trainwright.backend.core.monitor import throughput, watchdog
from trainwright.backend.core.monitor.alerts import Trends
from trainwright.backend.core.monitor.reporter import Reporter
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.manager.supervision.diagnosis import Failure, diagnose
from trainwright.backend.manager.supervision.recovery import decide
from trainwright.backend.manager.supervision.stalls import StallClock, _findings
from trainwright.backend.store.events import Pace, StepMetrics
from trainwright.backend.store.files import write_record
from trainwright.backend.store.records import Heartbeat, RankReport, Stall
from trainwright.backend.telemetry.readings import RankDeath


def beat(time, step=0, phase="training"):
    return Heartbeat(
        rank=0, host="", pid=0, pid_created_at=0, attempt=1, time=time, step=step, phase=phase, peak_bytes=0
    )


@pytest.mark.parametrize(
    ("asked", "pace", "phase", "stopped", "limit"),
    [
        ("auto", 1, "training", False, 120),
        ("auto", 60, "training", False, 600),
        (30, 1, "evaluating", False, 30),
        (30, 1, "saving", False, 900),
        (30, 1, "saving", True, 30),
    ],
)
def test_the_limit_follows_the_runs_pace_and_phase(asked, pace, phase, stopped, limit):
    now = [0]
    clock = StallClock(asked, lambda: now[0])
    for step in range(1, 5):
        now[0] += pace
        beats = [beat(-now[0], step, phase if step == 4 else "training")]  # The rank's own clock means nothing.
        assert clock.stalled_for(beats, lambda: stopped) is None
    now[0] += limit
    assert clock.stalled_for(beats, lambda: stopped) is None
    now[0] += 1
    assert clock.stalled_for(beats, lambda: stopped) == limit + 1


def test_memory_that_runs_out_changes_only_what_was_auto(workspace, config):
    def after(changes):
        run = create_run(workspace.runs_dir, workspace.plan(config | changes)[1])
        run.update_state(status="cancelled")
        run.ranks.mkdir(exist_ok=True)
        write_record(RankDeath.file(run), RankDeath(rank=0, signal="SIGKILL"))
        failure = diagnose(run, [beat(0, 7)], 1, kernel_killed=True)
        assert failure == Failure(
            "Rank 0 was killed by the kernel while training at step 7, because memory ran out.", "memory"
        )
        return decide(failure, run, run.spec(), run.state()), run.spec().data.longest_row

    decision, _ = after({"compute.micro_batch_tokens": 999})
    assert (decision.restart_with.micro_batch_tokens, decision.restart_with.activation_checkpointing) == (999, True)
    decision, longest = after({"recovery.max_restarts": 1})
    assert (decision.restart_with.micro_batch_tokens, decision.restart_with.activation_checkpointing) == (longest, True)
    decision, longest = after({"compute": {"micro_batch_tokens": 999, "activation_checkpointing": False}})
    assert decision.restart_with is None
    assert (
        f"Resume with compute.micro_batch_tokens={longest} and compute.activation_checkpointing=true" in decision.words
    )


@pytest.mark.parametrize(
    ("curve", "warnings"),
    [
        (lambda step: 1 + 2 * math.exp(-step / 30), 0),
        (lambda step: 3 * math.exp(-step / 20) + 0.01 * (step > 200), 0),
        (lambda step: 40 if step in (90, 91) else 2, 0),
        (lambda step: 2 + max(0, step - 150) / 20, 1),
    ],
)
def test_a_diverging_loss_is_warned_of_once_and_a_noisy_one_never(curve, warnings):
    trends, rng = Trends(), random.Random(0)
    others = {"learning_rate": 0, "grad_norm": 1, "tokens": 1, "tokens_seen": 1, "step_seconds": 1}
    steps = [StepMetrics(step=step, loss=curve(step) * rng.uniform(0.7, 1.3), **others) for step in range(300)]
    assert len(list(filter(None, map(trends.warning, steps)))) == warnings


def test_the_watchdog_takes_moving_bytes_for_progress_and_never_its_own(workspace, config, monkeypatch):
    run = create_run(workspace.runs_dir, workspace.plan(config)[1])
    run.ranks.mkdir()
    run.update_state(status="cancelled")
    reporter, looks = Reporter(run, 1, 0), iter(range(400))
    reporter.enter("saving", 1)
    beats = []
    monkeypatch.setattr(reporter, "beat", lambda: beats.append(1))

    def wait(_seconds):
        if (look := next(looks)) == 300:
            (run.path / "shard").write_bytes(bytes(1 << 20))
        return look == 399

    watchdog._watch(run, reporter, False, SimpleNamespace(wait=wait))
    assert len(beats) == 1


def report_from(monkeypatch, file, ranks=2, states=(), timed=True, device=None):
    """Of a rank that called `Group.sum` from `file`, under the core. `states` are of NCCL's latest collectives."""
    entries = [
        {
            "profiling_name": "nccl:all_reduce",
            "state": state,
            "retired": state == "completed",
            "time_discovered_started_ns": 5 * (timed and state != "scheduled"),
        }
        for state in states
    ]
    dump = json.dumps({"entries": entries}).encode()
    monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", lambda: dump, raising=False)
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    reports, reporter = [], SimpleNamespace(heartbeat=beat(0, 6), device=device)

    def all_reduce(_tensor):
        with monkeypatch.context() as patch:
            frame = sys._getframe()
            patch.setattr(sys, "_current_frames", lambda: {threading.main_thread().ident: frame})
            reports.append(watchdog._report(reporter))

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    code = compile("def step():\n    group.sum(1)\nstep()", Path(core.__file__).parent / file, "exec")
    exec(code, {"group": Group(torch.device("cpu"), 0, ranks)})
    return reports[0]


@pytest.mark.parametrize("file", ["train/loop.py", "tasks/base.py"])
@pytest.mark.parametrize("states", [(), ("started",)])
def test_a_stall_names_the_caller_of_our_own_waits(monkeypatch, file, states):
    assert report_from(monkeypatch, file, states=states).line == f"{file}:2 in step"


@pytest.mark.parametrize(
    ("ranks", "states", "timed", "finding"),
    [
        (2, ("completed", "scheduled"), True, "is stuck in a GPU kernel"),
        (2, ("completed", "started", "scheduled"), True, "is waiting in all_reduce"),
        (2, ("completed", "scheduled"), False, "is waiting in all_reduce"),
        (1, ("completed", "scheduled"), False, "is stuck in a GPU kernel"),
        (1, ("completed",), False, "is stuck while"),
    ],
)
def test_a_rank_whose_kernel_hangs_is_told_from_one_that_waits(monkeypatch, ranks, states, timed, finding):
    (words,) = _findings([report_from(monkeypatch, "loop.py", ranks, states, timed)])
    assert words.startswith(f"Rank 0 {finding}")


@pytest.mark.parametrize(
    ("query", "in_kernel"), [(lambda: True, False), (lambda: False, True), (lambda: time.sleep(2), True)]
)
def test_a_kernel_that_hangs_before_any_collective_is_enqueued_is_named_too(monkeypatch, query, in_kernel):
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: SimpleNamespace(query=query))
    assert report_from(monkeypatch, "loop.py", 2, ("completed",), device=torch.device("cuda", 0)).in_kernel == in_kernel


@pytest.mark.parametrize("wait", [0, 0.008])
def test_the_peak_is_found_even_if_each_product_first_waits_for_a_core(monkeypatch, wait):
    monkeypatch.setattr(throughput, "seconds_taken", lambda _, work: wait + 2 * len(work.args[0]) ** 3 / 100e9)
    assert throughput.peak_flops(torch.device("cpu"), torch.float32) == pytest.approx(100e9, rel=0.06)


@pytest.mark.parametrize(("peak", "share"), [(8, 0.25), (1, None)])
def test_a_share_of_peak_is_never_above_the_whole(peak, share):
    found = Pace(step=1, parts={}, rank_seconds=[], flops_per_second=2, peak_flops_per_second=peak)
    assert found.share_of_peak == share


@pytest.mark.parametrize(("diagnosis", "shown"), [("Rank 0 is frozen. No restart is left.", True), ("No disk.", False)])
def test_a_stalls_stacks_are_shown_only_if_the_stall_ended_the_run(workspace, capsys, diagnosis, shown):
    where = {"host": "box", "phase": "training", "step": 60, "collective": None, "line": None}
    stall = Stall(
        time=0, summary="Rank 0 is frozen.", ranks=[RankReport(rank=0, frozen=True, stack="in wait", **where)]
    )
    run = write_run(workspace.runs_dir, "stalled", status="failed", diagnosis=diagnosis, stall=stall)
    print_run(workspace.show(run.id))
    printed = capsys.readouterr()
    assert ("in wait" in printed.out + printed.err) == shown
