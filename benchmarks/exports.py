"""Merged exports of a real model, compared with stock transformers and peft.

Usage: python benchmarks/exports.py CHATS [fp32] [bf16] [4bit]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from trainwright.backend import Workspace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
CASES = {
    "fp32": {"compute.precision": "fp32"},
    "bf16": {"compute.precision": "bf16"},
    "4bit": {"compute.precision": "fp32", "model.quantize": "4bit", "train.steps": 4},
}


def train(workspace: Workspace, chats: Path, case: str) -> str:
    config = {"task": "sft", "model.name": MODEL, "data.train": str(chats), "data.max_length": 128}
    settings = {"lora.rank": 16, "train.steps": 3, "train.batch_size": 2, "train.learning_rate": 1e-3}
    quick = {"data.eval_fraction": 0, "eval.samples": 0, "checkpoint.reload_check": False, "checkpoint.keep": 1}
    run = workspace.train(config | settings | quick | CASES[case]).id
    if case == "4bit":
        while (info := workspace.show(run)).step < 1 and info.status in ("queued", "running"):
            time.sleep(0.2)
        stopped = workspace.stop(run)
        assert stopped.status == "stopped" and 0 < stopped.step < stopped.total_steps, stopped
        workspace.resume(run)
    ended = workspace.wait(run)
    assert ended.status == "finished", ended.diagnosis
    return run


@torch.no_grad()
def against_base_plus_adapter(merged: Path, adapter: str) -> float:
    """The largest difference of any logit, on a prompt that the export's own check never saw."""
    ids = AutoTokenizer.from_pretrained(MODEL).apply_chat_template(QUESTION, return_tensors="pt")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), adapter)
    return float((AutoModelForCausalLM.from_pretrained(merged)(**ids).logits - adapted(**ids).logits).abs().max())


def stock_answer(merged: Path) -> str:
    generator = pipeline("text-generation", str(merged))
    ids = generator(QUESTION, max_new_tokens=40, do_sample=False, return_tensors=True)[0]["generated_token_ids"]
    text: str = generator.tokenizer.decode(ids).rpartition("assistant\n")[2]
    assert text.endswith("<|im_end|>") and text.count("<|im_end|>") == 1, text
    return text


def measure(folder: Path, chats: Path, case: str) -> None:
    workspace = Workspace(folder / "runs")
    run = train(workspace, chats, case)
    verdict = workspace.verify(run, workspace.show(run).step, behaviour=True)
    assert verdict.levels[2].outcome == "passed", verdict
    print(json.dumps({"run": case, "level 3": verdict.levels[2].summary}), flush=True)
    for dtype in (None, "fp16", "bf16") if case == "fp32" else (None,):
        began, merged = time.monotonic(), folder / f"{case}-{dtype}"
        report = workspace.export(run, merged, merge=True, dtype=dtype)
        figures = report.model_dump(include={"ok", "problems", "dtype", "drift", "bound", "base_drift"})
        figures["level 3"] = report.levels[-1].summary if report.levels else None
        figures["seconds"] = round(time.monotonic() - began)
        if report.ok and report.dtype == "fp32":
            figures["answer"] = stock_answer(merged)
        if report.ok and report.dtype == case == "fp32":
            figures["largest difference from peft"] = against_base_plus_adapter(merged, workspace.show(run).model_dir)
        print(json.dumps({"run": case} | figures), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[2:] or CASES:
            measure(Path(scratch), Path(sys.argv[1]).resolve(), name)
