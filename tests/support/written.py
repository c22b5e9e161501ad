"""Run folders written straight from the records: any state, and any number of them, with nothing trained."""

import fcntl
import json
import math
import random
import time
from contextlib import contextmanager

import numpy as np

from trainwright.backend.checkpoints import side_files
from trainwright.backend.checkpoints.manifest import MANIFEST_FILE, LiveModel, Manifest, TrainerState, file_entry
from trainwright.backend.checkpoints.verify.verdict import Verdict
from trainwright.backend.config.loading import load_config
from trainwright.backend.config.tasks import reward_name
from trainwright.backend.data.tokenize.tokens import ROW
from trainwright.backend.store.claims import active_runs
from trainwright.backend.store.events import (
    Began,
    Evaluation,
    Observation,
    Observed,
    Pace,
    Sample,
    Saved,
    StepMetrics,
    StepSamples,
)
from trainwright.backend.store.files import write_record
from trainwright.backend.store.model_description import ModelSource
from trainwright.backend.store.records import Compute, DataFile, DataSummary, Estimate, Recipe, RunSpec, RunState
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Level
from trainwright.backend.telemetry.readings import HostReading, RankReading, TelemetrySample

GIB = 1 << 30
STEP_SECONDS = 0.5
TOKENS = 2000
_STEP = StepMetrics(step=1, attempt=1, loss=1, learning_rate=1, grad_norm=1, tokens=1, tokens_seen=1, step_seconds=1)


def write_run(root, name, steps=60, *, total=None, config=None, labels=(), saves=(), evaluation=None, **state):
    """`evaluation` gives further fields of the one at a step, and `state` further fields of the run's state."""
    number = len(list(root.glob("2*")))
    run, began = RunFolder(root / f"260101-0000-{number:06x}"), time.time() - 90_000 + 10 * number
    run.checkpoints.mkdir(parents=True)
    spec = _spec(name, began, total or steps, config or {}, list(labels))
    write_record(run.spec_file, spec, durable=False)
    state = {"status": "finished", "attempt": 1, "queued_at": began, "peak_bytes": 3 * GIB} | state
    ended = None if state["status"] in ("queued", "running") else began + steps * STEP_SECONDS
    write_record(run.state_file, RunState(ended_at=ended, **state), durable=False)
    if not steps:
        return run

    rng, floor = random.Random(number), 0.8 + number % 7 / 10
    ran = {"precision": "bf16", "attention": "flash", "strategy": "ddp", "processes": 1}
    observed = {key: Observation(asked="auto", ran=value, note="Seen in the first step.") for key, value in ran.items()}
    parts = {"batching": 0.004, "forward": 0.16, "backward": 0.3, "waiting": 0.006, "update": 0.03}
    pace = {"parts": parts, "rank_seconds": [0.5], "flops_per_second": 54e9, "peak_flops_per_second": 100e9}
    with run.events_file.open("w") as file:

        def write(kind, step, **fields):
            file.write(kind(step=step, attempt=1, time=began + step * STEP_SECONDS, **fields).model_dump_json() + "\n")

        write(Began, 0)
        write(Observed, 0, entries=observed)
        for step in range(steps + 1):
            loss = floor + 2 * math.exp(-4 * step / spec.recipe.steps)
            fields = {"scores": {"loss": loss + 0.1}, "rows": 50} | (evaluation(step) if evaluation else {})
            if step:
                file.write(step_line(step, loss + rng.gauss(0, 0.05), began + step * STEP_SECONDS))
            if step and step % 10 == 0:
                write(Pace, step, **pace)
            if step % spec.recipe.eval_every_steps == 0:
                write(Evaluation, step, seconds=0.5, **fields)
            if step in saves:
                write(Saved, step, seconds=1.2)
                _write_checkpoint(run, step, began, fields["scores"])
    host = HostReading(
        cores=8, cpu_percent=91, memory_used_bytes=0, memory_total_bytes=16 * GIB, disk_free_bytes=0, disk_total_bytes=0
    )
    with run.telemetry_file(0).open("w") as file:
        for second in range(int(steps * STEP_SECONDS)):
            rank = RankReading(rank=0, pid=0, cpu_percent=720, memory_bytes=min(3 * GIB, (second + 1) * GIB // 4))
            file.write(TelemetrySample(time=began + second, host=host, ranks=[rank], gpus=[]).model_dump_json() + "\n")
    return run


def write_sampling_run(root, name, steps=60, *, config=None, answer="It is 4.", top=0.9, logged=None, **others):
    """Of `grpo`, unless `config` says otherwise. Each reward is `top * step / steps`, and half of that in validation.

    A step's best sample is `answer` and the step's number.
    """
    config = config or {"task": "grpo", "grpo.rewards": ["exact_match", "/home/me/judge.py:brief"]}
    given = _spec(name, 0, steps, config, []).config
    names = [*map(reward_name, given.grpo.rewards)]

    def rewards(step, share=1):
        each = dict.fromkeys(names, share * top * step / steps)
        return {"reward": sum(given.grpo.weights) * share * top * step / steps, "rewards": each}

    def evaluation(step):
        found = rewards(step, 0.5)
        scores = {"reward": found["reward"]} | {f"reward/{name}": value for name, value in found["rewards"].items()}
        return {"scores": scores, "generated": {"rows": 50, "cut_off": 3, "max_new_tokens": 256}}

    def sample(step, text, share, advantage):
        facts = {"place": f"sums.jsonl, line {step}", "prompt": "What is 2 + 2?", "reference": "4", "tokens": 12}
        return Sample(answer=text, cut_off=advantage < 0, advantage=advantage, **facts, **rewards(step, share))

    run = write_run(root, name, steps, config=config, evaluation=evaluation if names else None, **others)
    events, samples = [json.loads(line) for line in run.events_file.read_text().splitlines()], []
    for event in (each for each in events if each["kind"] == "step"):
        step, count = event["step"], given.train.batch_size * given.sampling.generations
        event["sampling"] = {"samples": count, "answer_tokens": 100 + step, "cut_off_share": 0.25, "logprob_gap": 1e-3}
        if names:
            event["sampling"] |= rewards(step) | {"reward_std": 0.3, "flat_share": 0.5, "logged": logged or {}}
            event |= {"reward": event["sampling"]["reward"], "loss": 1e-8}
            best, worst = sample(step, f"{answer} {step}", 1.1, 1.5), sample(step, "Let me think", 0, -0.5)
            samples.append(StepSamples(step=step, attempt=1, best=best, worst=worst).model_dump_json() + "\n")
    run.events_file.write_text("".join(json.dumps(each) + "\n" for each in events))
    if samples:
        run.samples_file.write_text("".join(samples))
    return run


def trained_on(run, *, sha256="a" * 64, held_out=range(50), tokens=9, cut=False, revision="1" * 40, **recipe):
    """Gives a written run its data file, its validation rows, its model's commit, and other resolved values."""
    spec = run.spec()
    spec.data.train_files, spec.model.revision = [DataFile(path="/chats.jsonl", sha256=sha256)], revision
    spec.recipe = spec.recipe.model_copy(update=recipe)
    write_record(run.spec_file, spec, durable=False)
    rows = np.zeros(len(held_out), ROW)
    rows["digest"], rows["length"], rows["targets"], rows["cut"] = held_out, tokens, tokens, cut
    run.data("eval").mkdir(parents=True)
    rows.tofile(run.data("eval") / "rows.bin")
    np.save(run.data("eval") / "selection.npy", np.arange(len(rows)))
    return run


@contextmanager
def holding(run):
    """As its supervisor would, so that a run written as running stays so, and queued ones wait behind it.

    All active runs are cancelled at the end, since none of them could really be started.
    """
    with run.lock_file.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield run
        finally:
            for each, _ in reversed(active_runs(run.path.parent)):
                each.update_state(status="cancelled")


def step_line(step, loss, moment):
    values = {"step": step, "time": moment, "loss": loss, "learning_rate": 2e-4, "grad_norm": loss and loss / 2}
    values |= {"tokens": TOKENS, "tokens_seen": TOKENS * step, "step_seconds": STEP_SECONDS}
    return json.dumps(vars(_STEP) | values, separators=(",", ":")) + "\n"


def _spec(name, began, steps, changes, labels):
    config = load_config({"task": "sft", "model.name": "owner/model", "data.train": "/chats.jsonl"} | changes).config
    parts = {"weights": GIB, "gradients": GIB // 2, "optimiser": GIB, "activations": GIB // 2, "logits": GIB // 4}
    counts = dict.fromkeys(("rows_skipped", "rows_cut", "rows_dropped"), 0)
    counts |= {"rows_read": 1000, "train_rows": 950, "eval_rows": 50, "train_tokens": 99_000, "target_tokens": 50_000}
    files = {"train_files": [], "eval_files": [], "skipped": []}
    return RunSpec(
        name=name,
        created_at=began,
        config=config,
        model=ModelSource(name=config.model.name, revision=None),
        data=DataSummary(shape="messages", columns={}, longest_row=512, labels=labels, **files, **counts),
        recipe=Recipe(
            steps=steps,
            steps_per_epoch=60,
            learning_rate=2e-4,
            warmup_steps=0,
            max_length=2048,
            eval_every_steps=max(1, min(1000, steps // 5)),
            metric="reward" if config.task_spec.has_rewards else "loss",
            save_every_steps=[steps],
            adapter=None,
            trainable_parameters=10**8,
            chat_template=None,
            stop_token_id=None,
        ),
        compute=Compute(
            device="cpu",
            gpus=[],
            nodes=1,
            processes=1,
            threads=8,
            strategy="ddp",
            precision="bf16",
            activation_checkpointing=False,
            compile=False,
            micro_batch_tokens=2048,
            reasons={},
        ),
        estimate=Estimate(
            peak_bytes=sum(parts.values()),
            available_bytes=16 * GIB,
            parts=parts,
            checkpoint_bytes=GIB,
            disk_bytes=3 * GIB,
            parameters=10**8,
        ),
    )


def _write_checkpoint(run, step, began, scores):
    """It has a verdict, but no model that could be loaded. It takes a kibibyte for each step, up to 50."""
    folder = run.checkpoint(step)
    (folder / "model").mkdir(parents=True)
    (folder / "model/model.safetensors").write_bytes(bytes(1024 * min(step, 50)))
    manifest = Manifest(
        created_at=began + step * STEP_SECONDS,
        progress=TrainerState(step=step),
        scores=scores,
        files={"model/model.safetensors": file_entry(folder / "model/model.safetensors")},
        tensors={f"model.layers.{number // 9}.weight_{number % 9}": [576, 576] for number in range(270)},
        live=LiveModel(embedding_rows=1, tied=True, stop_token_id=None, updated=True, base=None, began_at=began),
    )
    write_record(folder / MANIFEST_FILE, manifest, durable=False)
    levels = [
        Level(number=number, name=name, outcome="passed", summary="Written by a test.")
        for number, name in enumerate(("Files", "Tensors"), 1)
    ]
    verdict = Verdict(ok=True, problems=[], checked=[], verified_at=time.time(), levels=levels)
    record = side_files._Files(verdict=verdict, stamps=side_files.stamps_of(folder))
    write_record(side_files.verdict_file(folder), record, durable=False)
