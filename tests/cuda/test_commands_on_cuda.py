"""The commands and their side processes on a simulated GPU that also drives a display, with no network."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

from support import simulated_cuda, tiny
from support.commands import command
from support.on_cuda import needs_bitsandbytes, needs_liger, only_simulated, short_config
from trainwright.backend.config.documents import nested
from trainwright.backend.workers import program_of

pytestmark = [only_simulated, needs_liger, needs_bitsandbytes]

_STOCK = """
import sys
from support import simulated_cuda
simulated_cuda.start()
from transformers import AutoModelForCausalLM
AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="cuda").train()
"""
_ASK = """
import sys
from pathlib import Path
from trainwright.backend.manager.jobs.playground import Playground
playground = Playground(Path(sys.argv[1]))
print(list(playground.ask(Path(sys.argv[2]), "the red bird", max_tokens=3))[-1].model_dump_json())
playground.close()
"""


@pytest.fixture(autouse=True)
def desktop(monkeypatch, stand_in_nvml):
    card = {"CUDA_VISIBLE_DEVICES": "0", "NVML_DISPLAY": "1", "NVML_USED_MIB": "1229", "NVML_LOAD": "3"}
    for name, value in (stand_in_nvml | simulated_cuda.environment() | card | {"USE_HUB_KERNELS": "1"}).items():
        monkeypatch.setenv(name, value)


def python(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.skipif(
    Version(transformers.__version__) < Version("5.27") or not any(Path(each, "kernels").is_dir() for each in sys.path),
    reason="this transformers fetches no kernels by itself",
)
def test_stock_transformers_fails_here_for_want_of_a_kernel_from_the_hub(model):
    assert "kernels-community" in python(_STOCK, model()).stderr


def test_a_qlora_run_is_queued_trained_reloaded_merged_asked_and_evaluated_on_the_gpu(
    workspace, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRAINWRIGHT_TEST_CUDA_PROGRAMS", str(log := tmp_path / "programs"))
    settings = {"lora.rank": 4, "model.quantize": "4bit", "compute.kernels": "liger", "compute.precision": "auto"}
    config = nested(short_config(tmp_path, model) | settings | {"eval.samples": 0})
    (file := tmp_path / "run.yaml").write_text(json.dumps(config, default=str))
    command(workspace, "train", file)
    (run,) = workspace.list()
    assert [run.observed[key].ran for key in ("precision", "kernels", "quantize")] == ["bf16", "liger", "4bit"]
    assert (run.status, run.restarts, run.observed["processes"].note[:7]) == ("finished", 0, "on cuda")

    reloaded = command(workspace, "verify", run.id, "--behaviour", "--json")["levels"][-1]
    assert (reloaded["number"], reloaded["outcome"]) == (3, "passed")
    export = command(workspace, "export", run.id, "--merge", "--to", tmp_path / "merged", "--json")
    assert (export["ok"], export["dtype"]) == (True, "bf16")

    asked = python(_ASK, workspace.runs_dir, Path(run.model_dir).parent)
    answer = json.loads(asked.stdout)
    assert (answer["done"], answer["failed"]) == (True, False)
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.chats(3))
    scored = command(workspace, "evaluate", run.id, "--data", rows, "--max-new-tokens", "3", "--json")
    assert (scored["precision"], scored["device"][:3]) == ("bf16", "GPU")
    assert scored["scores"]["loss"]["difference"] and scored["generated_tokens"]
    programs = [program_of(line.split("\0")) for line in log.read_text().splitlines()]
    assert programs == ["rank", "reload", "reload", "reload", "playground", "evaluate"]
