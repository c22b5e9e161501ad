"""Each rank's peak memory while a sharded model loads, on a random Llama in bf16. It stops each run once it has loaded.

Arguments are the numbers of ranks (1, 2 and 4 without any), or set a key for all, as in `compute.strategy=zero3`.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file, save_file

from trainwright.backend import Workspace
from trainwright.backend.core.workers.random_llamas import write_llamas
from trainwright.backend.manager.run_info import read_history
from trainwright.backend.store.benchmark import Llamas, LlamaShape
from trainwright.backend.store.events import LoadingPeak
from trainwright.backend.store.run_folder import RunFolder

SHAPE = LlamaShape(
    hidden_size=1024,
    intermediate_size=4096,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=4,
    vocab_size=32_000,
    tie_word_embeddings=False,
)
METHODS = {"full fine-tuning": [], "LoRA": ["lora.rank=16"]}


def write_model(folder: Path) -> None:
    """In one file, as models of this size are published. It stays mapped until its last tensor has been copied."""
    write_llamas(Llamas(shapes={folder: SHAPE}))
    parts = list(folder.glob("*.safetensors"))
    tensors = {name: tensor for part in parts for name, tensor in load_file(part).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in (*parts, folder / "model.safetensors.index.json"):
        file.unlink()


def loading_peaks(workspace: Workspace, config: dict[str, object], overrides: list[str]) -> list[LoadingPeak]:
    run = workspace.train(config, overrides)
    try:
        while not (peaks := read_history(RunFolder(Path(run.dir))).loading):
            if (run := workspace.show(run.id)).status not in ("queued", "running"):
                sys.exit(run.diagnosis or "The run was not sharded.")
            time.sleep(0.2)
    finally:
        if run.status in ("queued", "running"):
            workspace.stop(run.id, force=True)
    return peaks


if __name__ == "__main__":
    settings, counts = ([each for each in sys.argv[1:] if ("=" in each) == is_key] for is_key in (True, False))
    with tempfile.TemporaryDirectory() as name:
        workspace, model, data = Workspace(Path(name) / "runs"), Path(name) / "model", Path(name) / "rows.jsonl"
        write_model(model)
        data.write_text("".join(json.dumps({"input_ids": [row, 1, 2, 3]}) + "\n" for row in range(16)))
        config: dict[str, object] = {"task": "pretrain", "model.name": model, "data.train": data}
        print(f"{SHAPE.stored_bytes // 2:,} parameters, {SHAPE.stored_bytes >> 20:,} MiB of files. In MiB, by rank:")
        for method, changes in METHODS.items():
            for ranks in counts or ("1", "2", "4"):
                placed = ["compute.strategy=fsdp", "compute.precision=bf16", f"compute.processes={ranks}"]
                peaks = loading_peaks(workspace, config, [*placed, *changes, *settings])
                columns = {
                    "own, added": [peak.own_bytes - peak.before_bytes for peak in peaks],
                    "own, before": [peak.before_bytes for peak in peaks],
                    "mapped": [peak.mapped_bytes for peak in peaks],
                    "GPU": [peak.device_bytes for peak in peaks],
                }
                figures = "; ".join(f"{key} {[each >> 20 for each in row]}" for key, row in columns.items() if any(row))
                print(f"{method} on {ranks}: {figures}", flush=True)
