"""Five failures of the usual stack. Each test first shows the failure there, and then its absence here."""

import json
import random
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSequenceClassification, AutoTokenizer

from support import reference, tiny
from support.batched import Launch, torchrun
from support.naive import fuse_qkv
from support.sweep import SWEEP
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.catalogue import list_checkpoints, surplus, verify_and_record
from trainwright.backend.checkpoints.verify.verification import verify_folder

ROWS = tiny.chats(5)
IDS = [{"input_ids": random.Random(length).choices(range(4, 300), k=length)} for length in range(5, 29, 3)]
SAVES = {
    "ddp": {},
    "zero2": {"strategy": "zero2"},
    "zero3": {"strategy": "zero3"},
    "fsdp": {"strategy": "fsdp"},
    "compile": {"compile": True},
    "views": {},
}
COMPILED = ["fsdp", "zero2", "zero3"] if SWEEP else ["zero2"]


@pytest.fixture(scope="module")
def naive(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("naive")
    with (folder / "errors.txt").open("w") as errors:
        torchrun(2, "support.naive", model("phi3"), model("bert", "mlm"), folder, stderr=errors)
    return folder


@pytest.fixture(scope="module")
def ours(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("ours")
    launch = Launch(Workspace(folder / "runs"), 2, cpu=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(IDS), folder / "ids.parquet")
    base = {
        "data": {"shuffle": False, "eval_fraction": 0},
        "train": {"steps": 4, "batch_size": 4, "learning_rate": 5e-3},
        "eval.every_steps": 4,
        "compute.precision": "fp32",
    }
    chats = base | {
        "task": "sft",
        "data.train": tiny.write_jsonl(folder / "chats.jsonl", ROWS),
        "compute.strategy": "fsdp",
    }
    texts = tiny.write_jsonl(folder / "texts.jsonl", tiny.labelled(12))
    phi3 = chats | {"model.name": model("phi3", attention_dropout=0.2), "compute.precision": "bf16"}
    masked = base | {"task": "mlm", "model.name": model("bert", "mlm"), "data.train": texts}
    half = base | {
        "task": "classify",
        "model.name": model("distilbert", "classify"),
        "data.train": texts,
        "compute.precision": "fp16",
    }
    pretrain = base | {
        "task": "pretrain",
        "model.name": model(),
        "data.train": folder / "ids.parquet",
        "checkpoint": {"every_steps": 1, "keep": 2},
    }
    runs = SimpleNamespace(
        phi3=[launch.add(phi3 | {"compute.activation_checkpointing": on}) for on in (False, True)],
        uneven=launch.add(chats | {"model.name": model(), "compute.micro_batch_tokens": 40}),
        pretrain=launch.add(pretrain | {"compute": {"attention": "math", "activation_checkpointing": True}}),
        scratch=[
            launch.add(pretrain | {"model.from_scratch": True, "compute.strategy": name}) for name in ("ddp", "fsdp")
        ],
        masked={
            name: launch.add(masked | {"compute": compute}, "views" if name == "views" else None)
            for name, compute in SAVES.items()
        },
        compiled={
            name: launch.add(
                chats
                | {
                    "model.name": model(),
                    "lora.rank": 4,
                    "compute": {"strategy": name, "compile": True, "activation_checkpointing": True},
                },
                "no code generation",
            )
            for name in COMPILED
        },
        half=launch.add(half),
        half_sabotaged=launch.add(half, "no autocast"),
    )
    launch.run()
    return runs


@pytest.fixture
def accelerator():
    yield lambda **options: Accelerator(cpu=True, **options)
    AcceleratorState._reset_state(reset_partial_state=True)


def test_phi3_under_fsdp_with_checkpointing_and_bf16(naive, ours):
    assert "tensor a (20) must match the size of tensor b (10)" in (naive / "cache-0.txt").read_text()
    off, on = ours.phi3
    assert (on.ran["strategy"], on.ran["precision"], on.ran["activation_checkpointing"]) == ("fsdp", "bf16", True)
    assert [(step.loss, step.grad_norm) for step in on.steps] == [(step.loss, step.grad_norm) for step in off.steps]


def test_uneven_ranks_and_a_step_of_one_row_count_tokens_exactly(naive, ours, model):
    assert (naive / "cache-1.txt").exists()
    counts = {json.loads(file.read_text() or "30") for file in naive.glob("count-*.json")}
    assert counts - {30} or "op.preamble.length <= op.nbytes" in (naive / "errors.txt").read_text()
    tokenizer = AutoTokenizer.from_pretrained(model())
    lengths = [len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in ROWS]
    assert [step.tokens for step in ours.uneven.steps] == [sum(lengths[:4]), lengths[4]] * 2


def test_pretraining_from_parquet_keeps_the_chosen_kernel_in_recomputation(ours, model):
    usual = AutoModelForCausalLM.from_pretrained(model()).train()
    usual.gradient_checkpointing_enable({"use_reentrant": True})
    ids = torch.arange(10)[None]
    with sdpa_kernel(SDPBackend.MATH):
        loss = usual(input_ids=ids, labels=ids).loss
    with torch.profiler.profile() as profile:
        loss.backward()
    assert any("flash_attention" in event.name for event in profile.events())

    run = ours.pretrain
    assert run.history.observed["attention"].note == "forward math, backward math"
    plain = reference.plain_loop(
        model(), IDS, steps=4, batch_size=4, rate=5e-3, label=lambda _, row: (row["input_ids"],) * 2
    )
    assert run.losses == pytest.approx([step["loss"] for step in plain], abs=1e-5)
    assert [step.learning_rate for step in run.steps] == pytest.approx([step["rate"] for step in plain])
    assert all(verify_and_record(run.folder.checkpoint(step)).ok for step in (1, 2, 3, 4))
    spec = run.folder.spec()
    assert [info.step for info in surplus(list_checkpoints(run.folder, spec), spec.config.checkpoint.keep)] == [2, 1]


def test_from_scratch_starts_from_the_seed_alone(ours):
    ddp, fsdp = ours.scratch
    assert fsdp.losses == pytest.approx(ddp.losses, abs=1e-5)


def test_the_usual_saves_lose_weights(naive, model, accelerator, tmp_path):
    assert any("empty" in problem or "No weights" in problem for problem in verify_folder(naive / "zero3").problems)
    bert = AutoModelForMaskedLM.from_pretrained(model("bert", "mlm"))
    assert not torch.compile(bert).state_dict().keys() & bert.state_dict().keys()
    fuse_qkv(bert)
    accelerator().save_model(bert, tmp_path)
    assert "bert.encoder.layer.0.attention.self.value.weight" not in load_file(tmp_path / "model.safetensors")


@pytest.mark.parametrize("name", SAVES)
def test_our_saves_hold_every_tensor_and_tie_again(ours, model, name):
    run = ours.masked[name]
    assert run.losses == pytest.approx(ours.masked["ddp"].losses, abs=1e-4)
    assert run.ran["compile"] == (name == "compile")
    assert run.weights.keys() == load_file(model("bert", "mlm") / "model.safetensors").keys()
    loaded, report = AutoModelForMaskedLM.from_pretrained(run.model_dir, output_loading_info=True)
    assert not any(report.values())
    assert loaded.get_output_embeddings().weight is loaded.get_input_embeddings().weight
    ids = torch.arange(10)[None]
    expected = AutoModelForMaskedLM.from_pretrained(ours.masked["ddp"].model_dir)(ids).logits
    torch.testing.assert_close(loaded(ids).logits, expected, atol=2e-3, rtol=0)
    assert verify_folder(run.model_dir).ok


@pytest.mark.parametrize("strategy", COMPILED)
def test_compile_changes_nothing_under_any_sharding(ours, model, strategy):
    run, plain = (
        ours.compiled[strategy],
        reference.plain_loop(model(), ROWS, steps=4, batch_size=4, rate=5e-3, lora=True),
    )
    assert run.ran["compile"]
    assert run.losses == pytest.approx([step["loss"] for step in plain], abs=1e-4)


def test_fp16_classification_really_runs_in_fp16_or_stops(ours, model, accelerator):
    usual = accelerator(mixed_precision="fp16")
    network, dtypes = AutoModelForSequenceClassification.from_pretrained(model("distilbert", "classify")), []
    network.classifier.register_forward_hook(lambda _module, _inputs, output: dtypes.append(output.dtype))
    usual.prepare(network)(torch.arange(10)[None])
    assert (usual.mixed_precision, dtypes) == ("fp16", [torch.float32])

    assert ours.half.ran["precision"] == "fp16"
    assert all(step.loss_scale > 1 for step in ours.half.steps)
    assert ours.half.ran["weights_moved"]
    assert "fp16 was asked for, but fp32 ran" in ours.half_sabotaged.failure
