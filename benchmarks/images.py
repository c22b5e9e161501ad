"""Whether a real vision-language model learns from images, judged from its download by stock transformers and peft.

Shapes are drawn by code, and each colour and shape has a made-up name that the base model cannot know. Arguments set
keys of the run, as in `train.steps=80`. `memory` instead compares the memory estimate with the peak of a dry run.
"""

import json
import math
import random
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color and shape is this?"
COLOURS = {"zorn": (220, 40, 40), "velm": (40, 170, 60), "quib": (40, 80, 220), "darp": (235, 205, 30)}
SHAPES = {"bloo": 40, "trisk": 3, "kwan": 4, "snev": 10}
"""By their corners: a circle, a triangle, a square and a star."""
TRAINED, HELD_OUT, TARGET = 480, 96, 0.8

# One tile of 320 pixels, which is 25 tokens. The model's own settings would make 17 tiles of 512; at 256 and below it
# no longer tells the colours apart.
SMALL = {"do_image_splitting": False, "size": {"longest_edge": 320}, "max_image_size": {"longest_edge": 320}}
CONFIG = {
    "task": "sft",
    "model": {"name": MODEL, "processor_kwargs": SMALL | {"image_seq_len": 25}},
    "lora": {"rank": 16},
    "train": {"epochs": 1, "batch_size": 4, "learning_rate": 7e-4, "schedule": "linear"},
    "eval": {"samples": 0},
}
MEMORY_CASES = {
    "frozen tower, checkpointing": ["train.batch_size=4", "compute.activation_checkpointing=true"],
    "trained tower": ["train.batch_size=1", "model.train_vision=true"],
}


def drawn(rng, colour, corners):
    """Of any size and proportion, anywhere on a pale ground, and a little turned."""
    width, height = rng.randrange(192, 321, 32), rng.randrange(192, 321, 32)
    image = Image.new("RGB", (width, height), tuple(rng.randint(190, 255) for _ in range(3)))
    radius = rng.uniform(0.2, 0.42) * min(width, height)
    x, y = rng.uniform(radius, width - radius), rng.uniform(radius, height - radius)
    turn = rng.uniform(-0.3, 0.3) + (math.pi / 4 if corners == 4 else -math.pi / 2)
    points = []
    for corner in range(corners):
        reach, angle = radius * (0.42 if corners == 10 and corner % 2 else 1), turn + 2 * math.pi * corner / corners
        points.append((x + reach * math.cos(angle), y + reach * math.sin(angle)))
    ImageDraw.Draw(image).polygon(points, fill=tuple(each + rng.randint(-20, 20) for each in colour))
    return image


def write_rows(folder, name, count, seed):
    """Each of the sixteen names equally often, and each colour and each shape once in every four rows.

    In such batches nothing is gained by guessing the commonest name, so far fewer steps are needed.
    """
    rng, names = random.Random(seed), []
    while len(names) < count:
        colours, shapes = rng.sample(list(COLOURS), 4), rng.sample(list(SHAPES), 4)
        names += [(colours[at], shapes[(at + turn) % 4]) for turn in range(4) for at in range(4)]
    with (folder / f"{name}.jsonl").open("w") as file:
        for number in range(count):
            colour, shape = names[number]
            drawn(rng, COLOURS[colour], SHAPES[shape]).save(folder / f"{name}-{number}.png")
            asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
            answer = {"role": "assistant", "content": [{"type": "text", "text": f"{colour} {shape}"}]}
            file.write(json.dumps({"messages": [asked, answer], "images": [f"{name}-{number}.png"]}) + "\n")
    return folder / f"{name}.jsonl"


def score(download, data):
    """In a process of its own, which imports nothing of ours. Prints the share of names that are exactly right."""
    import peft
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(download, padding_side="left")
    model = peft.PeftModel.from_pretrained(
        AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32), download
    )
    rows = [json.loads(line) for line in data.read_text().splitlines()]

    def share_right():
        right = 0
        for start in range(0, len(rows), 16):
            batch = rows[start : start + 16]
            texts = [processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True) for row in batch]
            images = [[Image.open(data.parent / row["images"][0])] for row in batch]
            inputs = processor(text=texts, images=images, padding=True, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :]
            answers = processor.batch_decode(ids, skip_special_tokens=True)
            right += sum(
                answer.strip() == row["messages"][1]["content"][0]["text"]
                for answer, row in zip(answers, batch, strict=True)
            )
        return right / len(rows)

    tuned = share_right()
    with model.disable_adapter():
        print(json.dumps([share_right(), tuned]))
    assert "trainwright" not in sys.modules


def learn(workspace, folder, overrides):
    began = time.monotonic()
    data = {"train": write_rows(folder, "train", TRAINED, 0), "eval_fraction": 0, "shuffle": False}
    run = workspace.train(CONFIG | {"data": data, "checkpoint": {"reload_check": False}}, overrides, foreground=True)
    if run.status != "finished":
        sys.exit(run.diagnosis)
    print(f"{run.step} steps on {TRAINED} images in {time.monotonic() - began:.0f} s; last loss {run.loss:.3f}")
    print("Observed:", run.observed["images"].note)
    archive = workspace.checkpoint_archive(run.id, None)
    with (folder / "download.tar").open("wb") as file:
        file.writelines(archive.stream())
    with tarfile.open(folder / "download.tar") as tar:
        tar.extractall(folder / "download", filter="data")
    (download,) = (each.parent for each in (folder / "download").rglob("adapter_config.json"))
    command = [sys.executable, __file__, "score", download, write_rows(folder, "held-out", HELD_OUT, 1)]
    before, after = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    print(f"Named exactly, of {HELD_OUT} held-out images: {before:.1%} by the base model, {after:.1%} after tuning")
    verified = workspace.verify(run.id, behaviour=True).ok
    print(f"Verified, with a reload: {verified}. {time.monotonic() - began:.0f} s in all")
    sys.exit(None if after >= TARGET and verified else f"The target is {TARGET:.0%}, from a verified checkpoint.")


def measure_memory(workspace, folder, overrides):
    config = CONFIG | {
        "model": {"name": MODEL, "processor_kwargs": {"do_image_splitting": False}},
        "data": {"train": write_rows(folder, "train", 16, 0), "eval_fraction": 0},
    }
    for title, settings in MEMORY_CASES.items():
        report = workspace.check(config, settings + overrides, rehearse=True)
        if not report.ok:
            sys.exit("\n".join(map(str, report.errors)))
        parts, measured = report.estimate.parts, report.rehearsal.peak_bytes
        estimate = report.estimate.peak_bytes - parts["runtime"] * (report.compute.device == "cuda")
        shares = " ".join(f"{part} {count >> 20}" for part, count in parts.items())
        error = estimate / measured - 1
        print(
            f"{title:42}{estimate >> 20:6} MiB estimated{measured >> 20:6} measured{error:+7.1%}  {shares}", flush=True
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["score"]:
        score(*map(Path, sys.argv[2:]))
    else:
        from trainwright.backend import Workspace

        with tempfile.TemporaryDirectory() as name:
            benchmark = measure_memory if "memory" in sys.argv else learn
            benchmark(Workspace(Path(name) / "runs"), Path(name), [each for each in sys.argv[1:] if "=" in each])
