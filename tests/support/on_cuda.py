"""What the CUDA tests share: short rows, since Triton's interpreter takes milliseconds a token, and their needs."""

import random
from importlib.util import find_spec

import pytest
from safetensors.torch import load_file, save_file

from support import tiny
from support.batched import has_gpus
from support.sweep import SWEEP

HAS_LIGER, HAS_BITSANDBYTES = (bool(find_spec(name)) for name in ("liger_kernel", "bitsandbytes"))

needs_liger = pytest.mark.skipif(not HAS_LIGER, reason="Liger is not installed")
needs_bitsandbytes = pytest.mark.skipif(not HAS_BITSANDBYTES, reason="bitsandbytes is not installed")
only_simulated = pytest.mark.skipif(has_gpus(), reason="it needs the simulated GPU, and there is a real one")
only_real = pytest.mark.skipif(not has_gpus(), reason="it needs a real GPU")

TEMPLATE = "{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
_LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2 if SWEEP else 1}
_NO_UPDATE = 1e-3
"""The size below which an update, such as that of a key's bias, is all rounding."""
RECIPE = {
    "data.shuffle": False,
    # Under plain gradient descent, equal weights mean equal gradients.
    "train": {"steps": 2, "batch_size": 2, "learning_rate": 0.2, "optimizer": "sgd", "schedule": "constant"},
    "eval.every_steps": 2,
    "compute.precision": "fp32",
}


def short_rows(task, count, seed):
    rng = random.Random(seed)
    rows = []
    for number in range(count):
        prompt, first, second = (tiny.sentence(rng, 1 + number % 2, 3) for _ in range(3))
        pair = {"prompt": prompt, "chosen": first, "rejected": f"{second} but"}
        text = {"text": f"{prompt} {first}"}
        shapes = dict.fromkeys(("dpo", "orpo", "reward"), pair) | dict.fromkeys(("pretrain", "mlm"), text)
        shapes["kto"] = {"prompt": prompt, "completion": first, "label": number % 2 == 0}
        shapes["classify"] = text | {"label": "ab"[number % 2]}
        shapes["regress"] = {"text": prompt, "text_pair": first, "label": number / 4}
        shapes["tag"] = {
            "words": f"{prompt} {first}".split(),
            "tags": ["B-X", *["O"] * len(f"{prompt} {first}".split()[1:])],
        }
        rows.append(shapes.get(task, {"prompt": prompt, "completion": first}))
    return rows


def store_in_bf16(folder):
    """As real models are. Then every precision starts from the same weights, and quantises them alike."""
    file = folder / "model.safetensors"
    save_file({name: each.bfloat16().float() for name, each in load_file(file).items()}, file, {"format": "pt"})


def short_config(folder, model, task="sft", architecture="llama", prepare=store_in_bf16, **changes):
    head = task if task in ("classify", "regress", "tag", "mlm", "seq2seq", "reward") else "sft"
    sizes = _LLAMA if architecture == "llama" else {}
    return RECIPE | {
        "task": task,
        "model.name": model(architecture, head, prepare, template=TEMPLATE, **sizes | changes),
        "data.train": tiny.write_jsonl(folder / f"{task}.jsonl", short_rows(task, 4, 0)),
        "data.eval": tiny.write_jsonl(folder / f"{task}-validation.jsonl", short_rows(task, 2, 1)),
    }


def _updates(run):
    """What training added to the base's weights, which is too little to show in the weights themselves."""
    base = load_file(f"{run.folder.spec().model.name}/model.safetensors")
    return {name: weight - base.get(name, 0) for name, weight in run.weights.items()}


def assert_learned_the_same(run, expected, within):
    assert run.losses == pytest.approx(expected.losses, rel=within, abs=within / 10)
    assert [each.grad_norm for each in run.steps] == pytest.approx(
        [each.grad_norm for each in expected.steps], rel=within
    )
    scores = [each.history.evaluations[-1].scores for each in (run, expected)]
    scores = [each.get("loss", each.get("reward")) for each in scores]
    assert scores[0] == pytest.approx(scores[1], rel=within, abs=within / 10)
    found, right = _updates(run), _updates(expected)
    assert found.keys() == right.keys()
    for name, update in right.items():
        error, limit = (found[name] - update).norm(), within * update.norm() + 1e-6 * expected.weights[name].norm()
        assert error <= limit + within * _NO_UPDATE, f"{name} is off by {error / update.norm():.1e}"
