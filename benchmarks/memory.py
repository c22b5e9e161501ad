"""The memory estimate against the peak of a rehearsal, on real models.

The argument is a JSONL file with `instruction`, `input` and `output`, from which each task's rows are made; more
arguments pick cases by words of their titles, or set a key for all, as in `compute.precision=fp32`. On a GPU the peak
is what torch reserved, so CUDA's context is left out.
"""

import json
import sys
import tempfile
from pathlib import Path

from trainwright.backend import Workspace

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
CASES = {
    "SmolLM2, LoRA": ("sft", SMOL, "lora.rank=16"),
    "SmolLM2, all weights": ("sft", SMOL, "train.batch_size=4"),
    "SmolLM2, LoRA, checkpointing, long rows": (
        "sft", SMOL, "lora.rank=16", "compute.activation_checkpointing=true", "data.max_length=768",
        "train.batch_size=1",
    ),
    "SmolLM2, 4-bit LoRA": ("sft", SMOL, "lora.rank=16", "model.quantize=4bit"),
    "SmolLM2, DPO with LoRA": ("dpo", SMOL, "lora.rank=16", "train.batch_size=1"),
    "DistilGPT2, all weights": ("pretrain", GPT2),
    "DistilGPT2, all weights, FSDP on two": ("pretrain", GPT2, "compute.processes=2", "compute.strategy=fsdp"),
    "DistilBERT, classify": ("classify", "distilbert/distilbert-base-uncased"),
    "BERT, masked, 8-bit optimizer": ("mlm", "google-bert/bert-base-cased", "train.optimizer=adamw_8bit"),
    "Flan-T5 small, seq2seq": ("seq2seq", "google/flan-t5-small"),
    "GPT-2, LoRA": ("pretrain", "openai-community/gpt2", "lora.rank=16"),
    "RoBERTa, classify, checkpointing": (
        "classify", "FacebookAI/roberta-base", "compute.activation_checkpointing=true"
    ),
    "SmolLM2, ORPO, all weights": ("orpo", SMOL, "train.batch_size=2"),
}  # fmt: skip


def rows_for(task, rows):
    for number, row in enumerate(rows):
        prompt, reply = f"{row['instruction']} {row['input']}"[:500], row["output"]
        pair = {"prompt": prompt, "chosen": reply, "rejected": rows[number - 1]["output"]}
        yield {
            "sft": {"prompt": prompt, "completion": reply},
            "dpo": pair,
            "orpo": pair,
            "classify": {"text": f"{prompt} {reply}", "label": "long" if len(reply) > 300 else "short"},
            "seq2seq": {"source": reply, "target": row["instruction"][:200]},
        }.get(task, {"text": f"{prompt} {reply}"})


if __name__ == "__main__":
    source, errors = [json.loads(line) for line in Path(sys.argv[1]).read_text().splitlines()], []
    settings, words = ([each for each in sys.argv[2:] if ("=" in each) == is_key] for is_key in (True, False))
    with tempfile.TemporaryDirectory() as name:
        workspace, data = Workspace(Path(name) / "runs"), Path(name) / "rows.jsonl"
        for title, (task, model, *overrides) in CASES.items():
            if not any(word in title for word in words or [""]):
                continue
            data.write_text("".join(json.dumps(row) + "\n" for row in rows_for(task, source)))
            config = {"task": task, "model.name": model, "data": {"train": data, "max_length": 256}}
            report = workspace.check(
                config | {"train.batch_size": 2, "eval.samples": 0}, overrides + settings, rehearse=True
            )
            if not report.ok:
                sys.exit("\n".join(map(str, report.errors)))
            parts, measured = report.estimate.parts, report.rehearsal.peak_bytes
            estimate = report.estimate.peak_bytes - parts["runtime"] * (report.compute.device == "cuda")
            errors.append(estimate / measured - 1)
            shares = " ".join(f"{part} {count >> 20}" for part, count in parts.items())
            print(
                f"{title:42}{estimate >> 20:6} MiB estimated{measured >> 20:6} measured{errors[-1]:+7.1%}  {shares}",
                flush=True,
            )
    sys.exit(None if min(errors) >= -0.05 and max(errors) <= 0.15 else "Some are outside -5% to +15%.")
