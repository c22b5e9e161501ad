"""One launch trains a tiny run of each kind, for the tests of what is done with a model afterwards."""

import shutil

import pytest

from support import tiny
from support.batched import Launch, Trained
from support.jobs import without_processes
from trainwright.backend import Workspace
from trainwright.backend.store.run_folder import RunFolder

LORA = {"lora.rank": 4}
WEBHOOK = "http://127.0.0.1:9/a-secret-path"
# It ends a whole chat with the tokenizer's own EOS, which is not the token that ends a reply.
ENDS_WITH_EOS = tiny.CHATML + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"


@pytest.fixture(scope="session")
def kinds(tmp_path_factory, model, config):
    folder = tmp_path_factory.mktemp("kinds")
    launch = Launch(Workspace(folder / "runs"), 1, cpu=True)
    pairs = tiny.write_jsonl(folder / "pairs.jsonl", tiny.pairs(12))
    labelled = tiny.write_jsonl(folder / "labelled.jsonl", tiny.labelled(12))
    short = config | {"train.steps": 2, "train.learning_rate": 2e-2, "data.eval_fraction": 0}
    short |= {"eval.every_steps": 2, "report.webhook": WEBHOOK}

    def of(task, architecture, data):
        return {"task": task, "model.name": model(architecture, task), "data.train": data}

    sides = {"data.columns.source": "prompt", "data.columns.target": "chosen"}
    wide = model(hidden_size=64, intermediate_size=128)
    settings = {
        "whole": {"model.chat_template": ENDS_WITH_EOS, "train.steps": 3, "checkpoint.every_steps": 1}
        | {"data.eval_fraction": 0.1, "eval.every_steps": 1},
        "lora": LORA,
        "dora": LORA | {"lora.dora": True, "lora.rslora": True, "lora.dropout": 0.1},
        "tied head": LORA | {"lora.targets": ["q_proj", "lm_head"]},
        "embeddings": LORA | {"lora.train_embeddings": True},
        "grown": LORA | {"model.name": model("qwen2", vocab_size=len(tiny.make_tokenizer()))},
        "softcap": {"model.name": model("gemma2")},
        "experts": {"model.name": model("mixtral")},
        "shared experts": LORA | {"model.name": model("qwen2_moe")},
        "bf16": LORA | {"compute.precision": "bf16"},
        "4bit": LORA | {"model.name": wide, "model.quantize": "4bit"},
        "8bit": LORA | {"model.name": wide, "model.quantize": "8bit"},
        "pretrain": of("pretrain", "gpt2", labelled) | {"model.from_scratch": True, "data.max_length": 8},
        "mlm": LORA | of("mlm", "bert", labelled) | {"data.max_length": 16},
        "classify": LORA | of("classify", "distilbert", labelled),
        "whole classify": of("classify", "bert", labelled),
        "seq2seq": LORA | of("seq2seq", "t5", pairs) | sides,
        "reward": LORA | of("reward", "llama", pairs),
        "dpo": LORA | of("dpo", "llama", pairs),
        "orpo": of("orpo", "llama", pairs),
        "kto": LORA | of("kto", "llama", pairs),
    }
    settings["dora, saved often"] = settings["dora"] | {"checkpoint.every_steps": 1}
    runs = {name: launch.add(short | changes) for name, changes in settings.items()}
    launch.run()
    return runs


@pytest.fixture
def run_of(kinds, workspace):
    """Copies a run into the test's own workspace."""

    def copy(name):
        assert kinds[name].failure is None
        source = kinds[name].folder
        return Trained(RunFolder(shutil.copytree(source.path, workspace.runs_dir / source.id)))

    return copy


@pytest.fixture
def in_process(monkeypatch):
    without_processes(monkeypatch)
