"""What is said of a run that is slowed, and that nothing is said of one that is not."""

from types import SimpleNamespace

import pytest

from support.telemetry import gpu, sample, write_gpu_run
from support.written import holding
from trainwright.backend import InputError
from trainwright.backend.manager.actions.machine import _last_seen
from trainwright.backend.manager.supervision.attempt import Attempt
from trainwright.backend.manager.supervision.stalls import StallClock
from trainwright.backend.store.run_folder import HeldRun

HOT = {"throttled_by": ["heat"], "temperature_celsius": 89, "clock_mhz": 1110, "max_clock_mhz": 1980}


def loads(*each):
    return lambda _second: [gpu(index, load) for index, load in enumerate(each)]


def idle_during(start, end):
    return {"gpus": lambda second: [gpu(0, 3 if start < second <= end + 1 else 95)], "pause": (start, end)}


@pytest.mark.parametrize(
    "run",
    [
        pytest.param({"gpus": loads(97, 88, 95)}, id="busy"),
        pytest.param(idle_during(0, 70), id="loading"),
        pytest.param(idle_during(20, 85), id="a long evaluation or save"),
        pytest.param(idle_during(30, 100), id="saving now"),
        pytest.param({"gpus": loads(10), "pause": (0, 88)}, id="too young to tell"),
        pytest.param({"gpus": lambda _: [gpu(0, 99, throttled_by=["power cap"])]}, id="at its power cap"),
        pytest.param({"gpus": lambda second: [gpu(0, 99, **HOT if second > 96 else {})]}, id="hot for a moment"),
        pytest.param({"gpus": lambda _: [gpu(0, 99), gpu(1, 0, None, **HOT)]}, id="another's is hot and idle"),
        pytest.param({"gpus": lambda _: [gpu(0, 0, load_percent=None)]}, id="no reading of load"),
        pytest.param({"gpus": loads(99, 99), "slow": lambda step: [1, 3][:: step % 20 // 5 - 1]}, id="slow by turns"),
        pytest.param({"gpus": loads(99, 99), "slow": lambda step: [1, 1 + 2 * (step < 190)]}, id="slow no longer"),
    ],
)
def test_there_is_no_false_alarm(workspace, run):
    with holding(write_gpu_run(workspace.runs_dir, "run", 100, status="running", **run)):
        assert workspace.telemetry("run").findings == []


@pytest.mark.parametrize(
    ("run", "cause", "words"),
    [
        ({"gpus": loads(20, 30), "batching": 0.3}, "data", ["GPUs are starved", "25% of the last", "took 60% of"]),
        ({"gpus": loads(20), "cpu": 99}, "host", ["GPU is starved, waiting for the CPU", "99% of 64 cores"]),
        ({"gpus": loads(20)}, "small steps", ["starved", "only 1% of each step", "compute.micro_batch_tokens"]),
        (
            {"gpus": lambda _: [gpu(0, 99), gpu(1, 99, **HOT)]},
            "hardware",
            ["GPU 1 is throttled by heat.", "at 89 °C and 1,110 of 1,980 MHz", "fans"],
        ),
        ({"gpus": loads(99, 99, 99), "slow": lambda _: [1, 1, 2]}, "slow device", ["rank 2, on GPU 2,", "2.0 times"]),
        ({"gpus": loads(99, 40, 97)}, "host", ["unbalanced: GPU 1 idles", "40% of the last", "others for 98%"]),
    ],
)
def test_a_slowed_run_is_told_why_in_the_same_words_everywhere(workspace, run, cause, words):
    with holding(write_gpu_run(workspace.runs_dir, "run", 100, status="running", **run)) as folder:
        (finding,) = workspace.telemetry("run").findings
        assert (finding.cause, [each for each in words if each not in finding.message]) == (cause, [])
        assert workspace.machine(1).findings == [finding]
        attempt = Attempt(HeldRun(folder.path))
        for _ in range(2):
            attempt._judge_at = 0
            attempt._look(SimpleNamespace(any_stopped=lambda: False), StallClock(600))
        assert workspace.show("run").alerts == [f"Step 0: {finding.message}"]
    assert [each.headline for each in workspace.telemetry("run").findings] == [finding.headline]


def test_a_finding_passes_with_its_cause_and_is_not_carried_into_the_next_attempt(workspace):
    write_gpu_run(workspace.runs_dir, "mended", 200, lambda second: [gpu(0, 10 if second < 140 else 95)])
    write_gpu_run(workspace.runs_dir, "resumed", 100, loads(10), attempt=2)
    assert workspace.telemetry("mended").findings == workspace.telemetry("resumed").findings == []


@pytest.mark.parametrize("asked", [{"node": 1}, {"node": -1}, {"start": float("nan")}, {"start": 2, "end": 1}])
def test_a_node_or_a_time_that_cannot_be_is_refused(workspace, asked):
    write_gpu_run(workspace.runs_dir, "run", 3, loads(10))
    with pytest.raises(InputError) as refused:
        workspace.telemetry("run", **asked)
    assert refused.value.problems[0].key == next(iter(asked))


def test_an_ended_run_shows_its_ranks_from_before_they_began_to_leave():
    samples = [sample(time, ranks=count) for time, count in enumerate([1, 2, 2, 1, 0])]
    assert [_last_seen(samples, ranks).time for ranks in (1, 2, 4)] == [3, 2, 2]
