"""How long a checkpoint holds up training, on two CPU ranks under FSDP, and the bytes that each rank writes.

Usage: python benchmarks/saving.py
"""

import json
import tempfile
from pathlib import Path

from support import tiny
from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.store.events import Saved
from trainwright.backend.store.files import write_record

SHAPE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 10, "initializer_range": 0.02}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4}


def measure(folder: Path) -> None:
    config = {
        "task": "sft",
        "model.name": tiny.make_model(folder / "base", **SHAPE, **HEADS),
        "data": {"train": tiny.write_jsonl(folder / "chats.jsonl", tiny.chats(2)), "eval_fraction": 0},
        "train": {"steps": 1, "batch_size": 2, "warmup_steps": 0},
        "compute": {"strategy": "fsdp", "precision": "fp32", "kernels": "none"},
    }
    launch = Launch(Workspace(folder / "runs"), 2, cpu=True)
    runs = [launch.add(config) for _ in range(2)]
    # A CPU run stages only what is small beside its estimate. A boundless one gets it the path that a GPU takes.
    spec = runs[1].folder.spec()
    spec.estimate.peak_bytes = 1 << 50
    write_record(runs[1].folder.spec_file, spec)
    launch.run()
    for run in runs:
        assert run.failure is None, run.failure
        (saved,) = (event for event in run.history.timeline if isinstance(event, Saved))
        figures = {
            "parameters": spec.estimate.parameters,
            "staged": saved.staged,
            "pause seconds": round(saved.seconds, 2),
            "total seconds": round(saved.seconds + saved.background_seconds, 2),
            "MiB by rank": [count >> 20 for count in saved.rank_bytes],
        }
        print(json.dumps(figures))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch))
