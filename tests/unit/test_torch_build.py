"""Whether torch can use the GPUs: what `check` and `doctor` say, and how often the core is asked."""

import shlex
import sys
from dataclasses import replace

import pytest
import torch

from support.machines import with_cards, with_gpus
from trainwright.backend.core.workers.hardware import official_builds
from trainwright.backend.manager.diagnostics.doctor import known_bad
from trainwright.backend.preflight import check
from trainwright.backend.preflight.hardware import torch_build
from trainwright.backend.preflight.hardware.machine import usable_gpus
from trainwright.backend.preflight.hardware.torch_build import Driver, TorchBuild, ask_torch

V100, H100, B200, K80 = ((7, 0), 32), ((9, 0), 80), ((10, 0), 180), ((3, 7), 12)
CUDA_13 = TorchBuild(
    version="2.13.0+cu130",
    cuda="13.0",
    usable_gpus=1,
    architectures=["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    nccl=True,
    releases={"13.0": ["sm_75", "sm_90", "sm_100"], "12.6": ["sm_70", "sm_90"], "12.9": ["sm_90", "sm_100"]},
)


def line(tag):
    index = f"https://download.pytorch.org/whl/{tag}"
    return f"`{shlex.quote(sys.executable)} -m pip install torch==2.13.0+{tag} --index-url {index}`"


@pytest.fixture
def machine_with(monkeypatch, workspace, tmp_path):
    """Returns the machine, and a list that grows each time that the core is asked."""

    def make(cards, driver=13, **changes):
        machine, asked = replace(with_cards(*cards), driver=Driver(tmp_path.name, driver)), []
        build = CUDA_13.model_copy(update={"usable_gpus": len(cards)} | changes)
        monkeypatch.setattr(check, "machine_for", lambda _: machine)
        monkeypatch.setattr(torch_build, "ask_torch", lambda: asked.append(1) or build)
        return machine, asked

    return make


@pytest.mark.parametrize(
    ("card", "driver", "changes", "words"),
    [
        (V100, 13, {}, f"has no kernels for the GPU (sm_70). Run {line('cu126')}."),
        (B200, 12, {"usable_gpus": 0}, f"needs CUDA 13.0, but the driver runs only 12. Run {line('cu129')}."),
        (H100, 11, {"usable_gpus": 0}, f"Update the driver to one for CUDA 12.6, and run {line('cu126')}."),
        (K80, 13, {}, "No official build of this version suits it."),
    ],
)
def test_check_refuses_a_torch_that_cannot_train_and_asks_the_core_once(
    workspace, config, machine_with, card, driver, changes, words
):
    _, asked = machine_with([card], driver, **changes)
    assert workspace.check(config, ["compute.devices=cpu"]).ok
    assert not asked
    for _ in range(2):
        (error,) = workspace.check(config).errors
        assert (error.key, error.fix, len(asked)) == ("torch", ("compute.devices=cpu",), 1)
        assert words in error.message


def test_a_gpu_that_would_not_open_is_asked_after_again(workspace, config, machine_with):
    machine_with([H100], usable_gpus=0)
    assert "can use 0 of the 1 GPUs" in workspace.check(config).errors[0].message
    machine_with([H100])
    assert workspace.check(config).ok


def test_a_card_without_kernels_is_left_out_unless_it_is_named(workspace, config, machine_with, cache):
    machine, _ = machine_with([V100, ((7, 5), 8)])
    report = workspace.check(config, ["train.learning_rate=auto"])
    assert (report.compute.gpus, [each.key for each in report.warnings]) == (["GPU-1"], ["torch"])
    assert [each.key for each in workspace.check(config, ["compute.devices=[0]"]).errors] == ["torch"]
    assert [gpu.uuid for gpu in usable_gpus(machine, cache)] == ["GPU-1"]


@pytest.mark.parametrize(
    ("change", "driver", "cause"),
    [
        ({}, 13, None),
        ({"architectures": ["sm_80", "compute_80"]}, 13, None),
        ({"usable_gpus": 2}, 13, None),
        ({"cuda": None}, 13, "built without CUDA"),
        ({}, 12, "the driver runs only 12"),
        ({"usable_gpus": 0}, 13, "can use 0 of the 1 GPUs"),
        ({"nccl": False}, 13, "without NCCL"),
        ({"architectures": ["sm_80", "sm_100"]}, 13, "no kernels for the GPU (sm_90)"),
    ],
)
def test_doctor_knows_bad_combinations(change, driver, cause):
    found = known_bad(with_gpus(1), CUDA_13.model_copy(update=change), Driver(None, driver))
    assert [cause in problem.message for problem in found] == [True] * bool(cause)


def test_the_real_core_answers_with_torchs_own_table_of_builds():
    build = ask_torch()
    assert (build.version, build.cuda) == (torch.__version__, torch.version.cuda)
    assert any("sm_90" in architectures for architectures in build.releases.values())


def test_the_table_is_also_read_as_torch_2_11_has_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "PYTORCH_RELEASES_CODE_CC", {"12.6": {70, 50}})
    assert official_builds() == {"12.6": ["sm_50", "sm_70"]}
