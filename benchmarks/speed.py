"""Our speed and memory against TRL's, on the same tokens, precision and threads. It runs on CUDA if there is a GPU.

Each of TRL's settings is tried for two steps. Its fastest then alternates with our defaults, with and without our
allocator settings. Two further cases are one long row, at three lengths, and the time to the first step.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from support import tiny
from support.console import TRAINWRIGHT
from trainwright.backend import Workspace
from trainwright.backend.allocator import KEEP_FREED_MEMORY
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.store.run_folder import RunFolder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = {
    "lora": {"lora.rank": 16},
    "full": {},
    "qlora": {"lora.rank": 16, "model.quantize": "4bit"},
    "dora": {"lora.rank": 16, "lora.dora": True},
    "dropout": {"lora.rank": 16, "lora.dropout": 0.05},
}
LENGTHS = 1024, 3072, 6144
OUR_ALLOCATOR = {"GLIBC_TUNABLES": KEEP_FREED_MEMORY}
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
    def __init__(self, options, settings, folder):
        self.options, self.folder = options, folder
        self.config = {
            "task": options.task,
            "model.name": options.model,
            "data.train": str(options.data.resolve()),
            "data.eval_fraction": 0,
            "data.shuffle": False,
            "train.steps": options.steps,
            "train.batch_size": options.batch_size,
            "train.schedule": "constant",
            "train.warmup_steps": 0,
            "compute.processes": 1,
            "checkpoint.every_steps": options.steps,  # TRL does not save between its steps either.
            "checkpoint.reload_check": False,
        } | settings
        self.steps, self.batch_size = self.config["train.steps"], self.config["train.batch_size"]
        report, self.plan = Workspace(folder / "plan").plan(self.config)
        if not self.plan:
            sys.exit("\n".join(map(str, report.errors)))
        self.rows = [self.plan.data.train[row] for row in range(self.steps * self.batch_size)]
        self.tokens = np.reshape([len(row.ids) for row in self.rows], (-1, self.batch_size)).sum(1).tolist()

    def ours(self, cold, queued=False):
        """From the command line. A `cold` start has never seen the model or the data."""
        runs = Path(tempfile.mkdtemp(dir=self.folder))
        (runs / "run.json").write_text(json.dumps(self.config))
        cache = runs / "cache" if cold else self.folder / "plan/.cache"
        command, started = (
            [TRAINWRIGHT, "train", runs / "run.json", *["--foreground"] * (not queued), "--json", "--runs-dir", runs],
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
                row
                for _, row in sorted(enumerate(rows), key=lambda each: (each[0] // self.batch_size, -len(each[1].ids)))
            ]
        (self.folder / "rows.json").write_text(json.dumps([for_trl(row) for row in rows]))
        job = {"task": self.options.task, "model": self.options.model, "steps": steps}
        job |= {key: self.config.get(key) for key in ("lora.rank", "lora.dora", "lora.dropout", "model.quantize")}
        job |= {"rows": str(self.folder / "rows.json"), "options": options, "batch_size": self.batch_size}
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


def fastest_setting(contest):
    tried = [name for name in trl_settings(contest.options.task) if name not in (DEFAULTS, LEANEST)]
    trials = {name: show(f"TRL, {name} (trial)", contest.trl(name, min(2, contest.steps))) for name in tried}
    return max(trials, key=lambda name: trials[name].tokens_per_second)


def losses_agree(contest, ours, others):
    gap = max(abs(a - b) for other in others for a, b in zip(ours.losses, other.losses, strict=True))
    print(f"  losses differ by at most {gap:.1e}", flush=True)
    is_exact = contest.plan.compute.precision == "fp32" and not contest.config.get("lora.dropout")
    return gap <= (1e-3 if is_exact else 5e-2)


def compare(contest, options):
    best, is_cpu = options.best or fastest_setting(contest), contest.plan.compute.device == "cpu"
    ours, theirs = [], defaultdict(list)
    for number in range(options.rounds):
        ours.append(show(f"Trainwright, {'warm' if number else 'cold'} cache", contest.ours(cold=not number)))
        is_tuned = is_cpu and number % 2 == 0
        name, environment = (f"{best}, our allocator settings", OUR_ALLOCATOR) if is_tuned else (best, {})
        theirs[name].append(show(f"TRL, {name}", contest.trl(best, contest.steps, environment)))
    for name in (LEANEST, DEFAULTS) if options.others else ():
        theirs[name].append(show(f"TRL, {name}", contest.trl(name, contest.steps)))
    speed = statistics.median(each.tokens_per_second for each in ours)
    for name, runs in theirs.items():
        print(f"  {speed / statistics.median(each.tokens_per_second for each in runs):.2f} times TRL with {name}")
    return losses_agree(contest, ours[0], [each for runs in theirs.values() for each in runs])


def compare_long_rows(options, folder):
    """The peak for each further token of one row, all of it trained, with LoRA and activation checkpointing."""
    rng = random.Random(0)
    texts = tiny.write_jsonl(folder / "long.jsonl", [{"text": tiny.sentence(rng, 2 * LENGTHS[-1], 2 * LENGTHS[-1])}])
    settings = METHODS["lora"] | {"task": "pretrain", "data.train": str(texts), "train.batch_size": 1, "train.steps": 1}
    settings |= {"compute.activation_checkpointing": True}
    peaks, agreed = defaultdict(list), []
    for length in LENGTHS:
        contest = Contest(options, settings | {"data.max_length": length}, folder)
        print(f"one row of {contest.tokens[0]:,} tokens in {contest.plan.compute.precision}", flush=True)
        ours, theirs = show("Trainwright", contest.ours(cold=False)), show("TRL", contest.trl(LEANEST, 1))
        for name, measure in (("Trainwright", ours), ("TRL", theirs)):
            peaks[name].append((contest.tokens[0], measure.peak_bytes))
        agreed.append(losses_agree(contest, ours, [theirs]))
    for name, (*shorter, (many, high)) in peaks.items():
        slopes = (f"{(high - low) / (many - few) / 1024:,.0f} KiB from {few:,}" for few, low in shorter)
        print(f"  {name}, for each further token: {'; '.join(slopes)}", flush=True)
    return all(agreed)


def compare_starts(options, folder):
    """Seconds from the command to the start of the first step, with LoRA."""
    contest = Contest(options, METHODS["lora"] | {"train.steps": 1, "train.batch_size": 1}, folder)
    starts = {
        "TRL": partial(contest.trl, SINGLE, 1),
        "Trainwright, --foreground": partial(contest.ours, cold=False),
        "Trainwright, through the queue": partial(contest.ours, cold=False, queued=True),
        "Trainwright, --foreground, a model's first use": partial(contest.ours, cold=True),
    }
    rounds = [{name: start() for name, start in starts.items()} for _ in range(3)]
    print("seconds to the first step")
    for name in starts:
        print(f"  {name:48}" + ", ".join(f"{each[name].first_step_began:.1f}" for each in rounds), flush=True)
    theirs, *ours = rounds[0].values()
    return losses_agree(contest, theirs, ours)


def write_offline_inputs(folder):
    """SmolLM2-135M's shape with random weights, and model-written chats of uneven length."""
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    shape |= {"num_key_value_heads": 3, "vocab_size": 49152, "max_position_embeddings": 8192, "initializer_range": 0.02}
    rng = random.Random(0)

    def turn(role):
        return {"role": role, "content": tiny.sentence(rng, 5, min(600, 5 + int(rng.lognormvariate(4.5, 1))))}

    chats = [{"messages": [turn("user"), turn("assistant")]} for _ in range(2000)]
    model = tiny.make_model(folder / "model", head_dim=64, tie_word_embeddings=True, **shape)
    return str(model), tiny.write_jsonl(folder / "chats.jsonl", chats)


def main():
    cases = {"long-row": compare_long_rows, "start": compare_starts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="Without it, random weights and chats: no network is used.")
    parser.add_argument("--task", choices=("sft", "dpo"), default="sft")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *cases], default=[*METHODS, *cases])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2, help="Every second one leaves TRL its own allocator.")
    parser.add_argument(
        "--best", choices=list(trl_settings("sft")), help="Skip the trials, and take this as TRL's best."
    )
    parser.add_argument("--others", action="store_true", help="Also run its defaults and its leanest setting.")
    options, agreed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        if not options.data:
            options.model, options.data = write_offline_inputs(Path(name))
        for method in options.methods:
            if method in cases:
                agreed.append(cases[method](options, Path(name)))
                continue
            contest = Contest(options, METHODS[method], Path(name))
            compute = contest.plan.compute
            print(f"{method}: {sum(contest.tokens):,} tokens on {compute.device} in {compute.precision}", flush=True)
            agreed.append(compare(contest, options))
    sys.exit(None if all(agreed) else "The losses do not agree.")


if __name__ == "__main__":
    main()
