"""Our speed and memory against TRL's, on the same tokens, precision and threads. It runs on CUDA if there is a GPU.

Each of TRL's settings is tried for one step. Its defaults and its leanest setting then run in full, and its fastest
alternates with our defaults.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from support.console import TRAINWRIGHT
from trainwright.backend import Workspace
from trainwright.backend.allocator import KEEP_FREED_MEMORY
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.store.run_folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16
DEFAULTS, LEANEST, SINGLE = "defaults", "single rows, checkpointing", "single rows"


def trl_settings(task):
    def plain(rows, **others):
        return {"per_device_train_batch_size": rows, "activation_checkpointing": False} | others

    settings = {
        DEFAULTS: {"per_device_train_batch_size": 8},
        LEANEST: {"per_device_train_batch_size": 1},
        "checkpointing off": plain(8),
        SINGLE: plain(1),
        "length grouping": plain(2, grouped=True),
    }
    if task == "sft":  # DPOTrainer has no padding-free mode.
        settings |= {f"padding-free, {rows} rows": plain(rows, padding_free=True) for rows in (2, 4)}
    return settings


@dataclass
class Measure:
    losses: list
    tokens_per_second: float
    peak_bytes: int
    first_step_began: float
    first_step_ended: float
    share_of_peak: float | None = None


def measured(losses, spans, tokens, peak_bytes, started):
    seconds = sum(ended - began for began, ended in spans)
    return Measure(
        losses, sum(tokens[: len(spans)]) / seconds, peak_bytes, spans[0][0] - started, spans[0][1] - started
    )


class Contest:
    def __init__(self, options, lora, folder):
        self.options, self.lora, self.folder = options, lora, folder
        self.config = {
            "task": options.task,
            "model": {"name": options.model},
            "data": {"train": str(options.data.resolve()), "eval_fraction": 0, "shuffle": False},
            "lora": {"rank": 16} if lora else None,
            "train": {"steps": options.steps, "batch_size": BATCH_SIZE, "schedule": "constant", "warmup_steps": 0},
            "compute": {"processes": 1},
            "checkpoint": {"reload_check": False},
        }
        report, self.plan = Workspace(folder / "plan").plan(self.config)
        if not self.plan:
            sys.exit("\n".join(map(str, report.errors)))
        self.rows = [self.plan.data.train[row] for row in range(options.steps * BATCH_SIZE)]
        self.tokens = np.reshape([len(row.ids) for row in self.rows], (-1, BATCH_SIZE)).sum(1).tolist()

    def ours(self, cold):
        """From the command line. A `cold` start has never seen the model or the data."""
        runs = Path(tempfile.mkdtemp(dir=self.folder))
        (runs / "run.json").write_text(json.dumps(self.config))
        cache = runs / "cache" if cold else self.folder / "plan/.cache"
        command, started = (
            [TRAINWRIGHT, "train", runs / "run.json", "--foreground", "--json", "--runs-dir", runs],
            time.time(),
        )
        run = json.loads(output_of(command, {"TRAINWRIGHT_CACHE": str(cache)}))
        history = read_history(RunFolder(Path(run["dir"])))
        spans = [(step.time - step.step_seconds, step.time) for step in history.steps]
        measure = measured([step.loss for step in history.steps], spans, self.tokens, run["peak_bytes"], started)
        measure.share_of_peak = run["share_of_peak"]
        return measure

    def trl(self, setting, steps, environment=None):
        options, rows = dict(trl_settings(self.options.task)[setting]), self.rows
        if options.pop("grouped", False):  # Within each step, so that the steps keep their rows.
            rows = [
                row for _, row in sorted(enumerate(rows), key=lambda each: (each[0] // BATCH_SIZE, -len(each[1].ids)))
            ]
        (self.folder / "rows.json").write_text(json.dumps([for_trl(row) for row in rows]))
        job = {"task": self.options.task, "model": self.options.model, "lora": self.lora, "steps": steps}
        job |= {"rows": str(self.folder / "rows.json"), "options": options, "batch_size": BATCH_SIZE}
        job |= {"precision": self.plan.compute.precision, "rate": self.plan.recipe.learning_rate}
        compute = self.plan.compute
        devices = {"OMP_NUM_THREADS": str(compute.threads), "CUDA_VISIBLE_DEVICES": "".join(compute.gpus[:1])}
        command, started = [sys.executable, Path(__file__).with_name("speed_peer.py"), json.dumps(job)], time.time()
        found = json.loads(output_of(command, devices | (environment or {})).splitlines()[-1])
        return measured(found["losses"], found["spans"], self.tokens, found["peak_bytes"], started)


def for_trl(row):
    if not row.split:
        return {"input_ids": row.ids.tolist(), "labels": np.where(row.learned, row.ids, -100).tolist()}
    chosen, rejected = row.sequences()
    start = int(chosen.learned.argmax())
    replies = {
        "chosen_ids": chosen.ids[chosen.learned].tolist(),
        "rejected_ids": rejected.ids[rejected.learned].tolist(),
    }
    return {"prompt_ids": chosen.ids[:start].tolist(), **replies}


def output_of(command, environment):
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout[-3000:] + result.stderr[-3000:])
    return result.stdout


def show(name, measure):
    share = f"  {measure.share_of_peak:.0%} of peak" if measure.share_of_peak else ""
    print(
        f"  {name:48}{measure.tokens_per_second:8,.0f} tokens/s{measure.peak_bytes / 2**20:8,.0f} MiB  first step from "
        f"{measure.first_step_began:.1f} to {measure.first_step_ended:.1f} s{share}",
        flush=True,
    )
    return measure


def other_settings(contest, best, steps):
    others = {name: show(f"TRL, {name}", contest.trl(name, steps)) for name in (LEANEST, DEFAULTS)}
    if contest.plan.compute.device == "cpu":
        tuned = contest.trl(best, steps, {"GLIBC_TUNABLES": KEEP_FREED_MEMORY})
        others["best with our allocator settings"] = show(f"TRL, {best}, our allocator settings", tuned)
    return others


def compare(contest, options):
    best = options.best
    if not best:
        tried = [name for name in trl_settings(options.task) if name not in (DEFAULTS, LEANEST)]
        speeds = {name: show(f"TRL, {name} (one step)", contest.trl(name, 1)).tokens_per_second for name in tried}
        best = max(speeds, key=speeds.get)
    ours, theirs = [], []
    for number in range(options.rounds):
        ours.append(show(f"Trainwright, {'warm' if number else 'cold'} cache", contest.ours(cold=not number)))
        theirs.append(show(f"TRL, {best}", contest.trl(best, options.steps)))
    others = {} if options.only_best else other_settings(contest, best, options.steps)
    gap = max(
        abs(a - b) for other in (*theirs, *others.values()) for a, b in zip(ours[0].losses, other.losses, strict=True)
    )
    speed = statistics.median(each.tokens_per_second for each in ours)
    ratios = {"best": statistics.median(each.tokens_per_second for each in theirs)}
    ratios |= {name: each.tokens_per_second for name, each in others.items() if name != LEANEST}
    print("  " + "; ".join(f"{speed / theirs:.2f} times its {name}" for name, theirs in ratios.items()))
    if others:
        print(f"  {max(each.peak_bytes for each in ours) / others[LEANEST].peak_bytes:.2f} times its leanest memory")
    print(f"  losses differ by at most {gap:.1e}")
    return gap <= (1e-3 if contest.plan.compute.precision == "fp32" else 5e-2)


def write_offline_inputs(folder):
    """SmolLM2-135M's shape with random weights, and model-written chats of uneven length."""
    import random

    from support import tiny

    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    shape |= {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192, "initializer_range": 0.02}
    rng = random.Random(0)

    def turn(role):
        return {"role": role, "content": tiny.sentence(rng, 5, min(600, 5 + int(rng.lognormvariate(4.5, 1))))}

    chats = [{"messages": [turn("user"), turn("assistant")]} for _ in range(2000)]
    model = tiny.make_model(folder / "model", head_dim=64, tie_word_embeddings=True, **shape)
    return str(model), tiny.write_jsonl(folder / "chats.jsonl", chats)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="Without it, random weights and chats: no network is used.")
    parser.add_argument("--task", choices=("sft", "dpo"), default="sft")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--methods", nargs="+", choices=("lora", "full"), default=["lora", "full"])
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--best", choices=list(trl_settings("sft")), help="Skip the trials, and take this as TRL's best."
    )
    parser.add_argument("--only-best", action="store_true", help="Skip its defaults and its leanest setting.")
    options, agreed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        if not options.data:
            options.model, options.data = write_offline_inputs(Path(name))
        for method in options.methods:
            contest = Contest(options, method == "lora", Path(name))
            compute = contest.plan.compute
            print(f"{method}: {sum(contest.tokens):,} tokens on {compute.device} in {compute.precision}", flush=True)
            agreed.append(compare(contest, options))
    sys.exit(None if all(agreed) else "The losses do not agree.")


if __name__ == "__main__":
    main()
