"""GRPO on the preset's task: held-out accuracy before and after, and steps an hour against TRL's `GRPOTrainer`.

Both train on the same prompts in the same order, with the same rewards and settings, and each draws its own samples.
Each of TRL's ways to batch is tried for two steps, and its fastest then runs all the steps.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import lookup_task
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainwright.assets import ASSETS
from trainwright.backend import Workspace
from trainwright.backend.allocator import KEEP_FREED_MEMORY
from trainwright.backend.config.loading import load_config
from trainwright.backend.store.run_folder import RunFolder

PRESET = ASSETS / "presets" / "14-grpo.yaml"
HELD_OUT = 200
TRL_SETTINGS = {
    "defaults": {"per_device_train_batch_size": 8},
    **{
        f"{size} at a time, no checkpointing": {"per_device_train_batch_size": size, "activation_checkpointing": False}
        for size in (8, 16, 64)
    },
}


def accuracy(model, tokenizer, rows, most):
    """Of greedy answers, by stock transformers in fp32, in words."""
    right = within = 0
    for start in range(0, len(rows), 50):
        some = rows[start : start + 50]
        chats = [[{"role": "user", "content": row["prompt"]}] for row in some]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.no_grad():
            written = model.generate(**inputs, max_new_tokens=most, do_sample=False)[:, inputs["input_ids"].shape[1] :]
        answers = tokenizer.batch_decode(written, skip_special_tokens=True)
        right += sum(answer.strip() == row["answer"] for answer, row in zip(answers, some, strict=True))
        within += sum(row["answer"] in answer for answer, row in zip(answers, some, strict=True))
    return f"{right / len(rows):.1%} are exact, and {within / len(rows):.1%} hold the value somewhere"


def ours(folder, overrides):
    workspace = Workspace(folder / "runs")
    run = workspace.wait(workspace.train(PRESET, overrides).id)
    if run.status != "finished":
        sys.exit(run.diagnosis)
    steps = workspace.metrics(run.id)
    return run, {
        "seconds": [each.step_seconds for each in steps],
        "rewards": [each.reward for each in steps],
        "lengths": [each.sampling.answer_tokens for each in steps],
        "gap": max(each.sampling.logprob_gap for each in steps),
    }


def theirs(job, options, steps, allocator):
    command = [sys.executable, Path(__file__).with_name("grpo_peer.py"), json.dumps(job | options | {"steps": steps})]
    variables = os.environ | ({"GLIBC_TUNABLES": KEEP_FREED_MEMORY} if allocator else {})
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    return json.loads(done.stdout.splitlines()[-1]) if not done.returncode else sys.exit(done.stderr)


def report(name, found):
    first, last = (fmean(found["rewards"][part]) for part in (slice(5), slice(-5, None)))
    print(
        f"{name}: {3600 / fmean(found['seconds']):,.0f} steps an hour; the first 3 steps took "
        f"{fmean(found['seconds'][:3]):.1f} s each; reward {first:.2f} in the first 5 and {last:.2f} in the last 5; "
        f"answers of {fmean(found['lengths']):.1f} tokens",
        flush=True,
    )


def report_accuracy(config, run):
    tokenizer = AutoTokenizer.from_pretrained(config.model.name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(config.model.name, dtype=torch.float32)
    held_out = lookup_task.rows(HELD_OUT, held_out=True), config.grpo.max_new_tokens
    before = accuracy(model, tokenizer, *held_out)
    model = (
        peft.PeftModel.from_pretrained(model, run.model_dir) if config.lora else model.from_pretrained(run.model_dir)
    )
    print(f"Of the answers to {HELD_OUT} held-out prompts, before training {before}.")
    print(f"After it, {accuracy(model, tokenizer, *held_out)}.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="Of the preset, such as train.steps=20.")
    parser.add_argument("--alone", action="store_true", help="Leave TRL out.")
    parser.add_argument("--trl", choices=TRL_SETTINGS, help="Take this of TRL's settings, without trials.")
    parser.add_argument("--long", action="store_true", help="Ask for long answers, and measure only the speed.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = load_config(PRESET, options.overrides).config
        rows = lookup_task.write(folder / "prompts.jsonl", config.train.steps * config.train.batch_size)
        if options.long:
            rows.write_text(rows.read_text().replace(lookup_task.INSTRUCTION, "Then tell the whole story at length."))
        plain = ["data.eval_fraction=0", "data.shuffle=false", "train.warmup_steps=0", "compute.processes=1"]
        saving = [f"checkpoint.every_steps={config.train.steps}", "checkpoint.reload_check=false"]
        run, found = ours(folder, [f"data.train={rows}", *plain, *saving, *options.overrides])
        report("Trainwright", found)
        memory = f"{run.peak_bytes / 2**30:.2f} GiB at the peak, {run.estimated_peak_bytes / 2**30:.2f} estimated"
        print(f"  widest log-probability gap {found['gap']:.3f}; {memory}; a late step: {run.step_parts}")

        if not options.long:
            report_accuracy(config, run)
        if options.alone:
            return

        job = config.model_dump(include={"grpo", "train"}) | {
            "model": config.model.name,
            "rank": config.lora and config.lora.rank,
            "precision": RunFolder(Path(run.dir)).spec().compute.precision,
            "rows": str(rows),
        }
        trials = {}
        for label, settings in () if options.trl else TRL_SETTINGS.items():
            trials[label] = fmean(theirs(job, {"options": settings}, 2, allocator=True)["seconds"])
            print(f"  TRL, {label}: {trials[label]:.1f} s a step", flush=True)
        best = options.trl or min(trials, key=trials.get)
        peer = theirs(job, {"options": TRL_SETTINGS[best]}, config.train.steps, allocator=True)
        report(f"TRL ({best}, with our allocator settings)", peer)
        print(f"Ours is {fmean(peer['seconds']) / fmean(found['seconds']):.2f} times as fast.")


if __name__ == "__main__":
    main()
