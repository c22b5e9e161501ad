"""Kernels are proved and timed in the run itself. One that is wrong or fails is switched off, and the run goes on."""

import json
from types import SimpleNamespace

import pytest
import torch

from support.batched import Launch
from support.on_cuda import assert_learned_the_same, needs_liger, short_config
from trainwright.backend import Workspace

pytestmark = [pytest.mark.gpu, needs_liger]

FAULTS = {
    "launch fails": ("kernel", "liger RMS norms", "shared memory"),
    "bad access": ("kernel", "liger", "illegal memory access"),
    "late bad access": ("kernel", "liger", "illegal memory access"),
    "bad memory": ("passing", None, "ECC error"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("choice")
    launch = Launch(Workspace(folder / "runs"), 1, simulate="9.0")
    auto = short_config(folder, model) | {"compute.precision": "fp16", "checkpoint.every_steps": 1}
    liger = auto | {"compute.kernels": "liger"}
    runs = SimpleNamespace(
        own=launch.add(auto | {"compute.kernels": "none"}),
        timed=launch.add(auto),
        fast_norms=launch.add(auto, "fast norms"),
        fast_mlps=launch.add(auto, "fast MLPs"),
        remembered=launch.add(auto, "fast MLPs, old cache"),
        wrong=launch.add(liger, "wrong gradient"),
        uncompiled=launch.add(auto, "no compiler"),
        refused=launch.add(liger, "no compiler"),
        faults={name: launch.add(liger, name) for name in FAULTS},
    )
    launch.run()
    runs.resumed = launch.add_resumed(runs.fast_norms, 1, sabotage="fast MLPs")
    runs.mended = launch.add_resumed(runs.refused, 0)
    runs.wrong_resumed = launch.add_resumed(runs.wrong, 1)
    launch.run()
    runs.is_simulated = launch.simulated
    return runs


def by_liger(run):
    note = run.history.observed["kernels"].note
    return note.partition(";")[0].removeprefix("liger: ").split(", ") if note.startswith("liger") else []


def alerts(run):
    return [event.message for event in run.history.timeline if event.kind == "alert"]


def test_auto_times_each_of_ligers_kernels_against_ours(runs):
    (file,) = (runs.timed.folder.path / "kernels").iterdir()
    timings = list(json.loads(file.read_text())["seconds"].values())
    assert len(timings) >= 4
    assert all(each.keys() == {"liger", "native"} and min(each.values()) > 0 for each in timings)
    assert_learned_the_same(runs.timed, runs.own, 0.02)


def test_auto_takes_the_faster_of_each_and_says_by_how_much(runs):
    assert (by_liger(runs.fast_norms), by_liger(runs.fast_mlps)) == (["RMS norms", "cross-entropy"], ["gated MLPs"])
    assert "RMS norms 2.00, rotary embeddings 0.50" in runs.fast_norms.history.observed["kernels"].note
    assert_learned_the_same(runs.fast_norms, runs.own, 0.02)
    assert_learned_the_same(runs.fast_mlps, runs.own, 0.02)


def test_the_next_run_on_this_hardware_takes_the_same_kernels_without_timing_them(runs):
    assert by_liger(runs.remembered) == ["RMS norms", "cross-entropy"]


def test_a_resume_keeps_its_kernels_whatever_a_stopwatch_would_now_say(runs):
    assert by_liger(runs.resumed) == ["RMS norms", "cross-entropy"]
    assert [step.attempt for step in runs.resumed.steps] == [1, 2]
    # A real GPU's attention adds in no fixed order.
    tolerance = {"rtol": 0, "atol": 0 if runs.is_simulated else 1e-3}
    torch.testing.assert_close(runs.resumed.weights, runs.fast_norms.weights, **tolerance)


def test_a_gradient_that_is_wrong_only_in_the_runs_type_and_width_switches_its_kernel_off(runs):
    assert by_liger(runs.wrong) == by_liger(runs.wrong_resumed) == ["RMS norms", "rotary embeddings", "cross-entropy"]
    (alert,) = alerts(runs.wrong)
    assert alert.startswith("Switched off: liger gated MLPs. In its proof a gradient was off by")
    assert "off: liger gated MLPs, since a gradient" in runs.wrong.history.observed["kernels"].note
    assert_learned_the_same(runs.wrong, runs.own, 0.02)


def test_where_triton_cannot_compile_auto_says_so_once_and_goes_on(runs):
    (alert,) = alerts(runs.uncompiled)
    assert "Failed to find C compiler" in alert
    assert runs.uncompiled.ran["kernels"] == "native"
    assert_learned_the_same(runs.uncompiled, runs.own, 0.02)


def test_liger_that_was_asked_for_and_cannot_run_at_all_stops_the_run_before_its_first_step(runs):
    assert "liger was asked for, but none of its kernels ran" in runs.refused.failure
    assert runs.refused.history.steps == []


def test_a_resume_from_the_start_finds_that_the_compiler_has_been_installed(runs):
    assert by_liger(runs.mended) == ["RMS norms", "rotary embeddings", "gated MLPs", "cross-entropy"]
    assert len(runs.mended.steps) == 2
    assert [json.loads(file.read_text())["flaws"] for file in runs.mended.folder.kernels.iterdir()] == [{}]


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_later_step_names_the_kernel_to_restart_without_if_one_is_to_blame(runs, name):
    (beat,), (fault, kernel, words) = runs.faults[name].folder.heartbeats(1), FAULTS[name]
    assert (beat.step, beat.fault, beat.kernel) == (2, fault, kernel)
    assert words in beat.failure
