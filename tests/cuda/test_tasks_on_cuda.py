"""On CUDA, with Liger's kernels, each task learns what the model's own code learns on a CPU in fp32.

They run on a GPU where there is one, and otherwise on the simulated one.
"""

import json
from types import SimpleNamespace

import pytest

from support import tiny
from support.batched import Launch
from support.on_cuda import (
    HAS_BITSANDBYTES,
    HAS_LIGER,
    assert_learned_the_same,
    needs_bitsandbytes,
    needs_liger,
    short_config,
    store_in_bf16,
)
from support.sweep import SWEEP
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.preflight.hardware.machine import this_machine

HALF = "bf16" if all(gpu.has_bf16 for gpu in this_machine().gpus) else "fp16"
MODELS = dict.fromkeys(("sft", "pretrain", "dpo", "orpo", "kto", "reward"), "llama")
MODELS |= {"classify": "distilbert", "regress": "distilbert", "tag": "bert", "mlm": "bert", "seq2seq": "t5"}
METHODS = {
    "full": {},
    "lora": {"lora.rank": 4},
    "qlora": {"lora.rank": 4, "model.quantize": "4bit"},
    "8bit": {"lora.rank": 4, "model.quantize": "8bit"},
    "dora": {"lora.rank": 4, "lora.dora": True},
    "qdora": {"lora.rank": 4, "lora.dora": True, "model.quantize": "4bit"},
}
CASES = [
    *((task, MODELS[task], "full", "fp32") for task in MODELS),
    *((task, MODELS[task], "lora", HALF) for task in MODELS),
    *((task, MODELS[task], "qlora", HALF) for task in (MODELS if SWEEP else ("sft", "dpo", "classify"))),
    *(("sft", "llama", method, "fp16") for method in ("full", "lora", "8bit", "dora")),
    *(("sft", "llama", method, HALF) for method in ("8bit", "qdora")),
    ("sft", "gemma2", "full", "fp32"),
    *(("sft", name, "full", HALF) for name in (tiny.ARCHITECTURES if SWEEP else ("llama", "mistral", "mixtral"))),
    *(("sft", name, "lora", "fp32") for name in (tiny.ARCHITECTURES if SWEEP else ("granite",))),
]
CASES = [case for case in dict.fromkeys(CASES) if case[1] != "llama-dropout"]
CASES = [case for case in CASES if HAS_BITSANDBYTES or "model.quantize" not in METHODS[case[2]]]
CHANGES = {
    "mixtral": {"num_local_experts": 32, "num_experts_per_tok": 32},  # Or rounding would pick other experts.
    "mistral": {"sliding_window": 3},
    "t5": {"feed_forward_proj": "gated-gelu"},  # Among so few tokens, one ReLU that rounds the other way would show.
}
IN_THE_REPORT = {
    *(("sft", "llama", method, HALF) for method in ("full", "lora", "qlora", "8bit")),
    *(("sft", name, "full", HALF) for name in ("mistral", "mixtral")),
    *((task, MODELS[task], "lora", HALF) for task in ("dpo", "classify")),
    ("sft", "llama", "full", "fp32"),
    ("sft", "llama", "lora", "fp16"),
}
WITHOUT_LIGER = ("distilbert", "bert", "t5")


def name_a_hub_kernel(folder):
    store_in_bf16(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attn_implementation": "kernels-community/flash-attn"}))


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("cuda")
    workspace = Workspace(folder / "runs")
    cuda, cpu = Launch(workspace, 1, simulate="9.0"), Launch(workspace, 1, cpu=True)
    runs = SimpleNamespace(cuda={}, cpu={})
    # Only the report's cases and those of the selected tests are trained.
    selected = [item.callspec.params.get("case") for item in request.session.items if hasattr(item, "callspec")]
    for case in (each for each in CASES if each in IN_THE_REPORT or each in selected):
        task, architecture, method, precision = case
        config = short_config(folder, model, task, architecture, **CHANGES.get(architecture, {})) | METHODS[method]
        kernels = "liger" if HAS_LIGER and architecture not in WITHOUT_LIGER else "auto"
        compute = {"kernels": kernels, "precision": precision, "activation_checkpointing": method == "qlora"}
        compute |= {"micro_batch_tokens": 1} if precision == "fp16" else {}  # So that gradients add up in place.
        runs.cuda[case] = cuda.add(config | {f"compute.{key}": value for key, value in compute.items()})
        if case[:3] not in runs.cpu:
            runs.cpu[case[:3]] = cpu.add(config | {"compute.kernels": "none"})
    plain = short_config(folder, model) | {"eval.samples": 1}
    runs.others = {kernels: cuda.add(plain | {"compute.kernels": kernels}) for kernels in ("native", "none")}
    runs.named = cuda.add(short_config(folder, model, prepare=name_a_hub_kernel) | {"compute.kernels": "native"})
    jittering = short_config(folder, model, architecture="mixtral", router_jitter_noise=0.1)
    runs.jittering = [cuda.add(jittering | {"compute.kernels": each}) for each in ("liger", "native") if HAS_LIGER]
    cuda.run()
    cpu.run()
    return runs


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.gpu] * (case in IN_THE_REPORT)) for case in CASES], ids="-".join
)
def test_it_learns_what_the_models_own_code_does_on_a_cpu(runs, case):
    run, (task, architecture, _, precision) = runs.cuda[case], case
    assert_learned_the_same(run, runs.cpu[case[:3]], 2e-4 if precision == "fp32" else 0.1)
    observed = run.history.observed
    assert (run.ran["precision"], observed["processes"].note[:7]) == (precision, "on cuda")
    assert "off:" not in observed["kernels"].note
    assert not [event for event in run.history.timeline if event.kind == "alert"]
    assert verify_folder(run.model_dir).problems == []
    if HAS_LIGER and architecture == "llama":
        by_liger = "RMS norms, rotary embeddings, gated MLPs" + ", cross-entropy" * (task != "reward")
        assert observed["kernels"].note.startswith(f"liger: {by_liger};")
    if precision == "bf16" and architecture in ("llama", "mistral") and task != "reward":
        assert run.ran["attention"] == "flash"


@pytest.mark.gpu
def test_none_turns_every_fast_path_off(runs):
    ran = runs.others["none"].ran
    keys = ("kernels", "fused_layers", "batches", "shared_prefixes", "logits")
    assert [ran[key] for key in keys] == ["none", False, "padded", False, "full"]


@pytest.mark.parametrize("kernels", ["native", "none"])
@pytest.mark.gpu
def test_without_liger_it_learns_and_writes_the_same(runs, kernels):
    assert runs.others[kernels].ran["kernels"] == kernels
    assert_learned_the_same(runs.others[kernels], runs.cpu["sft", "llama", "full"], 2e-4)
    samples = [run.history.evaluations[-1].samples for run in runs.others.values()]
    assert samples[0] == samples[1] != []


@pytest.mark.gpu
def test_the_experts_matmuls_run_in_16_bits(runs):
    assert f"the experts' ran in {HALF}" in runs.cuda["sft", "mixtral", "full", HALF].history.observed["precision"].note


@needs_liger
@pytest.mark.gpu
def test_a_router_may_jitter_the_output_of_ligers_norm_in_place(runs):
    assert "liger: RMS norms" in runs.jittering[0].history.observed["kernels"].note
    assert_learned_the_same(*runs.jittering, 2e-4)


@pytest.mark.gpu
def test_a_model_whose_config_names_a_kernel_on_the_hub_trains_offline(runs):
    assert runs.named.losses == pytest.approx(runs.others["native"].losses, abs=1e-5)


@needs_liger
@needs_bitsandbytes
@pytest.mark.gpu
def test_8_bit_layers_warn_once_and_are_explained(runs):
    run = runs.cuda["sft", "llama", "8bit", HALF]
    lines = [line for line in run.folder.events_file.read_text().splitlines() if "MatMul8bitLt" in line]
    assert len(lines) == 1 and "as they always do on a GPU" in lines[0]
