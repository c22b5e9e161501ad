"""The peak memory of a merged export, on random models in bf16, against peft's own merge in fp32.

Usage: python benchmarks/merging.py [dense] [experts]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support import tiny
from support.jobs import in_threads
from trainwright.backend import Workspace

SHAPE = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 32000}
CASES = {
    "dense": ("llama", {"num_hidden_layers": 24, "intermediate_size": 4096}),
    "experts": (
        "qwen3_moe",
        {"num_hidden_layers": 12, "num_experts": 16, "moe_intermediate_size": 512, "head_dim": 64},
    ),
}
IMPORTS = "import sys, time, torch; from peft import PeftModel; from transformers import AutoModelForCausalLM as Auto"
PEFT = f"""{IMPORTS}
model = PeftModel.from_pretrained(Auto.from_pretrained(sys.argv[1], dtype=torch.float32), sys.argv[2])
model.merge_and_unload().to(torch.bfloat16).save_pretrained(sys.argv[3], max_shard_size="2GB")
"""


def peaks(work: Callable[[], object]) -> list[dict[str, int]]:
    """Of each process that the work starts. Pages of mapped files count as resident, but the kernel can drop them."""
    found: dict[int, dict[str, int]] = {}
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        while not done.done():
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    now, most = child.memory_info(), found.setdefault(child.pid, {"own MiB": 0, "resident MiB": 0})
                    most["own MiB"] = max(most["own MiB"], (now.rss - now.shared) >> 20)
                    most["resident MiB"] = max(most["resident MiB"], now.rss >> 20)
            time.sleep(0.02)
        done.result()
    return [most for most in found.values() if most["own MiB"] > 100]


def measure(folder: Path, case: str) -> None:
    family, shape = CASES[case]
    base = tiny.make_model(folder / "base")
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **shape), dtype=torch.bfloat16)
    model.save_pretrained(base)
    figures: dict[str, object] = {"model": case, "parameters": model.num_parameters()}
    del model
    workspace = Workspace(folder / "runs")
    config = {"task": "sft", "model.name": base, "data.train": tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(2))}
    config |= {"lora.rank": 16, "train.steps": 1, "train.batch_size": 1, "train.warmup_steps": 0}
    config |= {"data.eval_fraction": 0, "eval.samples": 0, "checkpoint.reload_check": False, "compute.devices": "cpu"}
    run = workspace.train(config, foreground=True)
    assert run.status == "finished", run.diagnosis

    def export() -> None:
        with pytest.MonkeyPatch.context() as patch:
            in_threads(patch)  # So that the job's processes are children of this one.
            report = workspace.export(run.id, folder / "merged", merge=True, dtype="bf16")
        assert report.ok, report.problems

    def python(*arguments: object) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, "-c", *map(str, arguments)], check=True, capture_output=True)

    (figures["libraries alone"],) = peaks(python(f"{IMPORTS}; time.sleep(0.5)"))
    (figures["peft"],) = peaks(python(PEFT, base, run.model_dir, folder / "by-peft"))
    figures["merge"], figures["reload check"] = peaks(export)
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), name)
