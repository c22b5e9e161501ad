"""On CUDA, GRPO and distillation draw the samples and learn the weights that they do on a CPU."""

import shutil
from types import SimpleNamespace

import pytest

from support import rewarded, tiny
from support.batched import Launch
from support.on_cuda import HAS_LIGER, assert_learned_the_same, short_config
from trainwright.backend import Workspace
from trainwright.backend.preflight.hardware.machine import this_machine

HALF = "bf16" if all(gpu.has_bf16 for gpu in this_machine().gpus) else "fp16"
NAMES = ["grpo", "distill", "on-policy"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("sampling")
    (folder / "rewards.py").write_text(rewarded.REWARDS)
    workspace, base = Workspace(folder / "runs"), short_config(folder, model)
    cuda, cpu = Launch(workspace, 1, simulate="9.0"), Launch(workspace, 1, cpu=True)
    rows = tiny.write_jsonl(folder / "prompts.jsonl", [{"prompt": word, "letter": "a"} for word in tiny.WORDS[:4]])
    grpo = {"rewards": f"{folder}/rewards.py:letters", "generations": 3, "max_new_tokens": 3, "beta": 0.1, "top_p": 0.9}
    distill = base | {"task": "distill", "distill.teacher": model()}
    configs = {
        "grpo": base
        | {"task": "grpo", "data.train": rows, "data.eval": shutil.copy(rows, folder / "again.jsonl"), "grpo": grpo},
        "distill": distill,
        "on-policy": distill | {"distill.on_policy": True, "distill.max_new_tokens": 3, "distill.kl": "reverse"},
    }
    kernels = {"compute.kernels": "liger" if HAS_LIGER else "auto"}
    runs = SimpleNamespace(
        cuda={name: cuda.add(config | kernels) for name, config in configs.items()},
        cpu={name: cpu.add(config | {"compute.kernels": "none"}) for name, config in configs.items()},
        half={
            name: cuda.add(
                configs[name] | {"compute.kernels": "native", "compute.precision": precision, "lora.rank": 4}
            )
            for name, precision in (("grpo", "fp16"), ("on-policy", HALF))
        },
    )
    cuda.run()
    cpu.run()
    return runs


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_in_fp32_it_learns_what_a_cpu_does(runs, name):
    found, expected = runs.cuda[name], runs.cpu[name]
    assert [each.reward for each in found.steps] == [each.reward for each in expected.steps]
    assert_learned_the_same(found, expected, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["grpo", "on-policy"])
def test_in_16_bits_the_sampler_stays_near_the_trainer(runs, name):
    assert all(each.sampling.logprob_gap < 0.05 for each in runs.half[name].steps)
    assert "Switched off" not in runs.half[name].folder.events_file.read_text()
