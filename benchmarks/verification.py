"""How verification does on real models: `public` looks for false alarms, and `speed` races `sha256sum`.

`public` downloads configs, tokenizers and safetensors, about 6 GB. `speed` writes 4 GB to the temporary folder.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from trainwright.backend.checkpoints.manifest import (
    MANIFEST_FILE,
    MODEL_FOLDER,
    LiveModel,
    Manifest,
    TrainerState,
    file_entry,
)
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.store.files import write_record

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google/flan-t5-small",
    "google-bert/bert-base-uncased",
    "dslim/bert-base-NER",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "FacebookAI/roberta-base",
    "sentence-transformers/all-mpnet-base-v2",
    "facebook/bart-large-cnn",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "microsoft/resnet-50",
    "facebook/detr-resnet-50",
]
FILES = [
    *("config.json", "generation_config.json", "modules.json", "model*.safetensors", "model.safetensors.index.json"),
    *("tokenizer*", "special_tokens_map.json", "chat_template.jinja", "vocab.*", "merges.txt", "spiece.model"),
]
WIDTH, INNER, TOKENS, REPEATS = 2048, 8192, 32000, 3
# In a process of its own, so that its start is timed and its peak memory is its own.
VERIFY = """
import re, sys
from pathlib import Path
from trainwright.backend.checkpoints.verify.verification import verify_folder
verdict = verify_folder(Path(sys.argv[1]), Path(sys.argv[2]) if sys.argv[2:] else None)
assert verdict.ok and any("names and shapes" in line or "live model" in line for line in verdict.checked), verdict
print(int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024, "MiB at most")
"""


def public():
    import transformers
    from huggingface_hub import snapshot_download

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in MODELS:
        folder = Path(snapshot_download(name, allow_patterns=FILES))
        verdict = verify_folder(folder)
        (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
        try:
            _, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
            stock = f"finds missing {sorted(report['missing_keys']) or 'nothing'}"
        except ImportError:
            stock = "lacks a library for it"
        print(f"{'passes' if verdict.ok else 'FAILS '} {name} ({architecture}); stock transformers {stock}")
        for line in (*verdict.problems, verdict.levels[1].summary):
            print(f"         {line}", flush=True)


def write_llama(checkpoint, layers):
    """Random bf16 weights in one file, with a manifest. The names come from transformers."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(hidden_size=WIDTH, intermediate_size=INNER, vocab_size=TOKENS, num_hidden_layers=layers)
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(checkpoint / MODEL_FOLDER)
    with torch.device("meta"):
        shapes = {name: list(tensor.shape) for name, tensor in LlamaForCausalLM(config).state_dict().items()}
    header, offset = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, offset + 2 * math.prod(shape)]}
        offset += 2 * math.prod(shape)
    text, rng = json.dumps(header).encode(), np.random.default_rng(0)
    weights = checkpoint / MODEL_FOLDER / "model.safetensors"
    with weights.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            file.write(rng.integers(0x3000, 0x3F00, math.prod(shape), dtype="<u2").tobytes())
    files = {f"{MODEL_FOLDER}/{path.name}": file_entry(path) for path in weights.parent.iterdir()}
    live = LiveModel(embedding_rows=TOKENS, tied=False, stop_token_id=None, updated=True, base=None, began_at=0)
    manifest = Manifest(created_at=0, progress=TrainerState(), scores={}, files=files, tensors=shapes, live=live)
    write_record(checkpoint / MANIFEST_FILE, manifest)
    return weights


def speed():
    for layers in (2, 28):
        with tempfile.TemporaryDirectory() as scratch:
            ours, theirs, cache = (Path(scratch) / name for name in ("ours", "theirs", "cache"))
            weights = write_llama(ours, layers)
            theirs.mkdir()
            for path in weights.parent.iterdir():
                (theirs / path.name).hardlink_to(path)
            verify_folder(theirs, cache)
            verify = [sys.executable, "-P", "-c", VERIFY]
            commands = {
                "sha256sum": ["sha256sum", weights],
                "openssl sha256": ["openssl", "sha256", weights],
                "our checkpoint": [*verify, ours],
                "another tool's, answer cached": [*verify, theirs, cache],
                "another tool's, with the core process": [*verify, theirs],
            }
            seconds, printed = {name: [] for name in commands}, {}
            for _ in range(REPEATS):  # In turns, so that a busy spell slows all alike.
                for name, command in commands.items():
                    began = time.perf_counter()
                    printed[name] = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
                    seconds[name].append(time.perf_counter() - began)
            size = weights.stat().st_size
            print(f"{size / 1e9:.2f} GB in the page cache, median of {REPEATS}:")
            for name, times in seconds.items():
                took = statistics.median(times)
                share = statistics.median(seconds["sha256sum"]) / took
                memory = printed[name].strip() if "MiB" in printed[name] else ""
                print(f"  {name:38} {took:5.1f} s {size / took / 1e6:6,.0f} MB/s {share:5.0%} of sha256sum  {memory}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("public", "speed"):
        {"public": public, "speed": speed}[part]()
