"""Trains DistilBERT on Banking77, downloads it from the console, and scores it with stock transformers alone.

The arguments are the training and test CSV files of Banking77 (Casanueva and others, PolyAI; CC BY 4.0).
"""

import csv
import json
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import httpx

from support.console import Console
from trainwright.backend import Workspace

CONFIG = {
    "task": "classify",
    "model.name": "distilbert/distilbert-base-uncased",
    "data.eval_fraction": 0.03,
    "train": {
        "epochs": 2,
        "batch_size": 32,
        "learning_rate": 1.5e-4,
        "schedule": "linear",
        "warmup_steps": 40,
        "weight_decay": 0.01,
    },
    "compute.micro_batch_tokens": 320,
}


def download(workspace, run, folder):
    with Console(workspace.runs_dir) as console, (folder / "model.tar").open("wb") as file:
        address = f"{console.origin}/api/runs/{run.id}/checkpoints/{run.step}/download"
        with httpx.stream(
            "GET", address, headers={"Authorization": f"Bearer {console.token}"}, timeout=120
        ) as response:
            file.writelines(response.raise_for_status().iter_bytes())
    with tarfile.open(folder / "model.tar") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"{run.id}-step-{run.step}"


def accuracy(model_folder, test_file):
    from transformers import pipeline

    with Path(test_file).open(newline="", encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: len(row["text"]))
    answers = pipeline("text-classification", str(model_folder))([row["text"] for row in rows], batch_size=32)
    return sum(answer["label"] == row["category"] for answer, row in zip(answers, rows, strict=True)) / len(rows), len(
        rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        workspace, began = Workspace(Path(name) / "runs"), time.time()
        run = workspace.wait(workspace.train(CONFIG | {"data.train": sys.argv[1]}).id)
        minutes = (time.time() - began) / 60
        if run.status != "finished":
            sys.exit(run.diagnosis)
        score, count = accuracy(download(workspace, run, Path(name)), sys.argv[2])
    print(
        json.dumps({"test_accuracy": score, "test_rows": count, "held_out": run.scores, "minutes": minutes}, indent=2)
    )
