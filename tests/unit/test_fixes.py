"""Each fix that a diagnosis advises can be made: by a resume, or else by a new run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from support.machines import with_gpus
from trainwright.backend import InputError
from trainwright.backend.config.documents import flattened
from trainwright.backend.core.device import join_group
from trainwright.backend.core.faults import explain
from trainwright.backend.core.kernels.selection import Kernels
from trainwright.backend.core.monitor.observation import require_as_asked
from trainwright.backend.core.monitor.steps import StepMonitor
from trainwright.backend.errors import FixableError
from trainwright.backend.manager.scheduling import submission
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.manager.supervision.diagnosis import Failure
from trainwright.backend.manager.supervision.recovery import decide
from trainwright.backend.preflight import check
from trainwright.backend.store.events import Observation

LEANEST = {
    "compute.micro_batch_tokens": 1,
    "compute.activation_checkpointing": True,
    "compute.activation_offloading": True,
}


def cannot_repeat(spec):
    raise RuntimeError("histc does not have a deterministic implementation")


def out_of_memory(spec):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def no_cuda(spec):
    join_group(spec.compute, False)


def no_liger(spec):
    Kernels.require_as_asked(SimpleNamespace(_asked="liger", _spec=spec), Observation(asked="liger", ran="native"))


def tower_for_each_image(spec):
    raise FixableError("As `ImageBatches` says it.", "compute.strategy=ddp")


def no_gradient_in_the_tower(spec):
    seen = {"trainable_parameters": Observation(asked=1, ran=1), "train_vision": Observation(asked=True, ran=False)}
    require_as_asked(seen, None, {})


def not_finite(spec):
    monitor = SimpleNamespace(_spec=spec, _number=1, _bad_steps=0, _reporter=SimpleNamespace(record=id))
    for _ in range(spec.recipe.steps):
        StepMonitor._alert_non_finite(monitor, SimpleNamespace(source=str), "loss")


@pytest.mark.parametrize(
    ("fault", "asked", "key", "value"),
    [
        (cannot_repeat, {"compute.deterministic": True}, "compute.deterministic", False),
        (no_liger, {"compute.kernels": "liger"}, "compute.kernels", "auto"),
        (no_cuda, {"compute.kernels": "liger", "compute.attention": "efficient"}, "compute.devices", "cpu"),
        (tower_for_each_image, {"compute.offload": True}, "compute.strategy", "ddp"),
        (no_gradient_in_the_tower, {}, "model.train_vision", False),
        (not_finite, {"compute.precision": "fp16", "compute.attention": "flash"}, "compute.precision", "fp32"),
        (not_finite, {"train.learning_rate": 2e-5}, "train.learning_rate", 2e-6),
        (out_of_memory, LEANEST, "compute.strategy", "fsdp"),
        (out_of_memory, LEANEST | {"train.optimizer": "adamw_8bit"}, "lora.rank", 16),
    ],
)
def test_an_advised_fix_is_accepted(workspace, config, monkeypatch, fault, asked, key, value):
    for module in (check, submission):
        monkeypatch.setattr(module, "machine_for", lambda _: replace(with_gpus(2), has_bitsandbytes=True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    run = create_run(workspace.runs_dir, workspace.plan(config | {"compute.processes": 2} | asked)[1])
    run.update_state(status="failed")
    before = run.spec()
    with pytest.raises(Exception) as raised:
        fault(before)
    words, kind, fix = explain(raised.value, run)
    run.update_state(fix=list(decide(Failure(words, kind, fix=fix), run, before, run.state()).fix))
    info = workspace.show(run.id)
    assert info.fix_needs_new_run != key.startswith("compute.")
    if info.fix_needs_new_run:
        with pytest.raises(InputError, match="Start a new run") as refused:
            workspace.resume(run.id, fix=True)
        after = workspace.plan(workspace.config(run.id).config, refused.value.problems[0].fix)[1]
    else:
        after = respecified(run, info.fix)
        assert after.recipe == before.recipe
    assert flattened(after.config.model_dump())[key] == value
