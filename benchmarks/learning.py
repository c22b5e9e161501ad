"""Whether DPO and seq2seq learn on real models, judged by stock transformers and peft on rows that the run never saw.

Arguments: `dpo` and a JSON array of `instruction`, `input`, `chosen` and `rejected`; or `seq2seq` and SciTLDR's JSONL.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import peft
import torch
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from trainwright.backend import Workspace

HELD_OUT = 100
CONFIGS = {
    "dpo": {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "lora.rank": 16, "train.steps": 25},
    "seq2seq": {"model.name": "google/flan-t5-small", "train.epochs": 1},
}


def ranked_right(folder, rows):
    """By DPO's reward: how much likelier the adapter makes a reply. A tie counts as wrong."""
    model, tokenizer = (
        peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
    )

    def log_probability(row, side):
        asked = [{"role": "user", "content": "\n\n".join(filter(None, (row["instruction"], row["input"])))}]
        prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
        reply = [*tokenizer.encode(row[side], add_special_tokens=False), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1).logits[0, :-1]
        return logits.log_softmax(-1)[range(len(reply)), reply].sum().item()

    def margins():
        return [log_probability(row, "chosen") - log_probability(row, "rejected") for row in rows]

    tuned = margins()
    with model.disable_adapter():
        return fmean(new > old for new, old in zip(tuned, margins(), strict=True))


def rouge_l(folder, rows):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    scores, scorer = [], RougeScorer(["rougeL"])
    for start in range(0, len(rows), 20):
        batch = rows[start : start + 20]
        inputs = tokenizer([" ".join(row["source"]) for row in batch], padding=True, return_tensors="pt")
        written = tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=64), skip_special_tokens=True)
        scores += [
            scorer.score(row["target"][0], text)["rougeL"].fmeasure for row, text in zip(batch, written, strict=True)
        ]
    return fmean(scores)


if __name__ == "__main__":
    task, text = sys.argv[1], Path(sys.argv[2]).read_text()
    rows = json.loads(text) if task == "dpo" else [json.loads(line) for line in text.splitlines()]
    random.Random(0).shuffle(rows)
    with tempfile.TemporaryDirectory() as name, torch.no_grad():
        (Path(name) / "train.json").write_text(json.dumps(rows[HELD_OUT:]))
        config = CONFIGS[task] | {"task": task, "data": {"train": Path(name) / "train.json", "eval_fraction": 0.02}}
        workspace = Workspace(Path(name) / "runs")
        run = workspace.train(config | {"eval.every_steps": 1000, "checkpoint.reload_check": False}, foreground=True)
        if run.status != "finished":
            sys.exit(run.diagnosis)
        print(f"{run.step} steps at {run.tokens_per_second:.0f} tokens a second; the run's own scores: {run.scores}")
        if task == "dpo":
            print(f"Pairs ranked right: {ranked_right(run.model_dir, rows[:HELD_OUT]):.0%} of {HELD_OUT}")
        else:
            before, after = (rouge_l(folder, rows[:HELD_OUT]) for folder in (config["model.name"], run.model_dir))
            print(f"ROUGE-L of {HELD_OUT} rows: {before:.1%} before, {after:.1%} after")
        print("Verified, with a reload:", workspace.verify(run.id, behaviour=True).ok)
