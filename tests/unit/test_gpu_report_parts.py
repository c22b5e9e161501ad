"""The GPU report's judgements, against stand-ins for a GPU's driver, its size and its tests."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from trainwright.backend.config.loading import load_config
from trainwright.backend.core.workers.describe import describe
from trainwright.backend.core.workers.random_llamas import _lay_out, write_llamas
from trainwright.backend.core.workers.stock_loop import StockLoop
from trainwright.backend.manager.gpu_report import gpu_tests, long_row, loops, speed
from trainwright.backend.manager.gpu_report.cases import LONG_ON_GPU, ON_CPU, ON_GPU, rated_flops
from trainwright.backend.manager.gpu_report.loops import Timing
from trainwright.backend.manager.gpu_report.sheet import TURN_FILE, Sheet
from trainwright.backend.preflight.hardware.machine import Machine
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.benchmark import Llamas, StockJob
from trainwright.backend.store.files import building
from trainwright.backend.telemetry.readings import GpuReading

TINY = ON_CPU[1]


def sheet_for(name, folder):
    (folder / TURN_FILE).touch()
    return Sheet(name, folder)


def h100s(count, gibibytes=80):
    card = {"name": "NVIDIA H100 80GB HBM3", "capability": (9, 0), "memory_total_bytes": gibibytes << 30}
    return [GpuReading(uuid=f"GPU-{index}", index=index, memory_used_bytes=0, **card) for index in range(count)]


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llamas")
    shallow = TINY.shape.model_copy(update={"num_hidden_layers": 1})
    write_llamas(Llamas(shapes={folder / "deep": TINY.shape, folder / "shallow": shallow}))
    return folder


def test_a_random_llama_loads_whole_and_a_shallower_one_takes_no_disk(llamas):
    model, found = AutoModelForCausalLM.from_pretrained(llamas / "deep", output_loading_info=True)
    assert not any(found.values())
    matrices = [each.float() for each in model.parameters() if each.ndim == 2]
    assert 2 * sum(each.numel() for each in matrices) == TINY.shape.stored_bytes
    assert all(each.std().item() == pytest.approx(0.02, rel=0.05) for each in matrices)
    assert len({tuple(each[0, :4].tolist()) for each in matrices}) == len(matrices)
    assert {file.stat().st_nlink for file in (llamas / "shallow").glob("*.safetensors")} == {2}


@pytest.mark.parametrize("case", ON_GPU[:2], ids=lambda case: case.title)
def test_model_flops_are_those_that_torch_counts(case):
    import peft

    norms = (2 * case.shape.num_hidden_layers + 1) * case.shape.hidden_size
    assert case.shape.stored_bytes // 2 + norms == {"8B": 8_030_261_248, "1B": 1_235_814_400}[case.model]  # As Meta's.
    case = replace(case, shape=case.shape.model_copy(update={"num_hidden_layers": 2}))
    with torch.device("meta"):
        config = AutoConfig.for_model("llama", **case.shape.model_dump())
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        if case.method == "lora":
            model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
        hidden = torch.zeros(1, case.length, config.hidden_size, requires_grad=True)
        mask = torch.zeros(1, 1, case.length, case.length)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=hidden, attention_mask=mask, use_cache=False).logits.sum().backward()
    counts = counter.get_flop_counts()["Global"]
    causal = counts[torch.ops.aten.mm] + counts[torch.ops.aten.bmm] / 2  # Eager attention fills the whole square.
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert case.flops_per_token(trained) * case.length == pytest.approx(causal, rel=1e-4)


@pytest.mark.parametrize(("room", "setting"), [(4, (64, False)), (3, (32, False)), (0.5, (32, True)), (0, None)])
def test_the_stock_loop_takes_the_largest_micro_batch_that_fits(llamas, tmp_path, monkeypatch, room, setting):
    monkeypatch.setattr("trainwright.backend.core.workers.stock_loop.peak_flops", lambda *_: 1.0)
    ids = np.random.RandomState(0).randint(2048, size=(2, 4, 16))
    np.save(tmp_path / "tokens.npy", ids)
    files = {"model": llamas / "deep", "tokens": tmp_path / "tokens.npy"}
    loop = StockLoop(StockJob(**files, device="cpu", precision="fp32", adapter=None, learning_rate=1e-3))
    expected = loop.model(input_ids=torch.tensor(ids[0]), labels=torch.tensor(ids[0])).loss.item()

    def run_out(model, _arguments, named):
        if len(named["input_ids"]) / (4 if model.is_gradient_checkpointing else 1) > room:
            raise torch.OutOfMemoryError

    loop.model.register_forward_pre_hook(run_out, with_kwargs=True)
    result = loop.measure()
    assert (result and (result.micro_batch_tokens, result.activation_checkpointing)) == setting
    assert result is None or result.first_loss == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def described(tmp_path_factory):
    """The full-size models with no weights, which is all that planning needs."""
    folder = tmp_path_factory.mktemp("speed")
    for name, shape in {case.model: case.shape for case in (*ON_GPU, LONG_ON_GPU)}.items():
        _lay_out(folder / name, shape)
        (folder / name / "model.safetensors").touch()
        config = load_config({"task": "pretrain", "model.name": folder / name, "data.train": "unused"}).config
        with building(description_folder(locate_model(config.model), config, folder / "cache")) as draft:
            describe(draft, "pretrain", config.model)
    return folder


@pytest.fixture
def timed(described, monkeypatch):
    """The speed part on stand-in GPUs. `seconds` gives a step's time for a loop and a case's title, or raises."""

    def run(gpus, seconds, loss=lambda loop: 12.0):
        def timing(loop, plan):
            step = seconds(loop, plan.config.name)
            # The first steps are slow, as when Triton compiles, and one later step is too.
            ends = np.cumsum([30, 9, step, step, 5 * step, step]).tolist() if step else None
            is_lean = plan.compute.tiled_mlp and plan.compute.activation_offloading
            each_token = {"ours": 20 if is_lean else 90, "stock": 700, "liger": 150}[loop] << 10
            peak = (2 << 30) + each_token * plan.data.summary.longest_row * plan.compute.activation_checkpointing
            return ends and Timing(ends, loss(loop), peak, plan.compute.strategy, 700e12)

        class Stock:
            def __init__(self, _plan, liger):
                self.time = lambda _sheet, plan: timing("liger" if liger else "stock", plan)

            __enter__, __exit__ = lambda self: self, lambda *_: None

        machine = Machine(cores=16, memory_bytes=128 << 30, cpu_has_bf16=False, gpus=gpus, torch_has_cuda=True)
        monkeypatch.setattr("trainwright.backend.preflight.hardware.machine.this_machine", lambda: machine)
        monkeypatch.setattr(speed, "this_machine", lambda: machine)
        monkeypatch.setattr(speed, "free_disk_bytes", lambda _: 40 << 30)
        monkeypatch.setattr(loops, "find_spec", lambda _: True)
        for module in (speed, long_row):
            monkeypatch.setattr(module, "time_ours", lambda _sheet, plan: timing("ours", plan))
            monkeypatch.setattr(module, "stock_process", Stock)
        monkeypatch.setattr(Sheet, "write_model", lambda *_: None)
        speed.measure_all(sheet := sheet_for("speed", described))
        return sheet.part, {(each.model, each.method, each.loop): each for each in sheet.part.measurements}

    return run


def test_the_estimate_covers_the_peaks_that_were_measured_on_an_h200(timed):
    """Those of "Speed on a GPU" in the manual."""
    measured = {("8B", "lora"): 77.9, ("1B", "lora"): 20.1, ("1B", "full"): 38.0, (ON_GPU[-1].model, "full"): 61.5}
    _, found = timed(h100s(1, gibibytes=139), lambda *_: 1)
    for case, gibibytes in measured.items():
        assert 1 <= found[*case, "trainwright"].estimated_peak_bytes / (gibibytes * (1 << 30)) <= 1.15, case


def test_on_one_h100_targets_are_judged_and_what_fails_or_does_not_fit_stops_no_other_case(timed):
    def seconds(loop, case):
        if (loop, case) == ("ours", "1B, full"):
            raise speed.TrainwrightError("The device ran out of memory.")
        special = {("liger", "1B, LoRA"): 1.2, ("stock", "1B, LoRA"): None, ("stock", LONG_ON_GPU.title): None}
        return special.get((loop, case), {"ours": 1, "stock": 2, "liger": 1.5}[loop])

    part, found = timed(h100s(1), seconds)
    rows = {row[0]: row[1:4] for row in part.tables[0].rows}
    # 16,384 tokens a second, of 4 × 7.505e9 + 6 × 41.9e6 + 6 × 32 × 4,096 × 2,048 FLOPs each, on 989 TFLOP/s.
    assert rows["8B, LoRA"] == ["2.00×", "1.50×: met", "52.8%: met"]
    assert rows["1B, LoRA"] == ["–", "1.20×: missed", "9.0%: missed"]
    assert found["8B", "lora", "trainwright"].tokens_per_second == 16_384
    assert "out of memory" in found["1B", "lora", "stock"].reason
    assert found["8B", "full", "trainwright"].reason.startswith("does not fit 1 device")
    assert found[ON_GPU[-1].model, "full", "trainwright"].estimated_peak_bytes < 80 << 30
    assert found["1B", "full", "stock"].tokens_per_second == 8192
    assert part.problems == ["1B, full, trainwright: The device ran out of memory."]
    assert {row[0]: (row[1], row[4]) for row in part.tables[2].rows} == {
        "trainwright, tiles and offloading": ("20.0 KiB", "24,576"),
        "trainwright": ("90.0 KiB", "24,576"),
        "stock": ("–", "–"),
        "stock + Liger": ("150 KiB", "16,384"),
    }
    assert part.long_rows[1].reason == "out of memory (OOM) at 8,192 tokens"


def test_on_eight_h100s_full_fine_tuning_of_8b_is_sharded_and_a_loss_that_differs_is_a_failure(timed):
    part, found = timed(h100s(8), lambda *_: 2, loss=lambda loop: 12.5 if loop == "liger" else 12.0)
    ours = found["8B", "full", "trainwright"]
    assert (ours.settings, ours.tokens_per_second) == ("fsdp", 8 * 8192)
    assert ours.mfu == pytest.approx(8192 * (6 * 7.505e9 + 1.61e9) / 989e12, rel=1e-3)
    assert "one GPU" in found["8B", "full", "stock"].reason
    assert [problem.count("from that of stock + Liger") for problem in part.problems] == [1, 1, 0, 1, 1]
    assert part.problems[2].endswith("and of stock + Liger are 5.0e-01 apart.")


def test_a_model_that_the_gpu_or_the_disk_has_no_room_for_is_not_written():
    def left_out(gpus, free):
        return {case.model: reason[:12] for case, reason in speed.obstacles_to_writing(ON_GPU, gpus, free).items()}

    assert left_out(h100s(1), 19 << 30) == {}
    assert left_out(h100s(1), 10 << 30) == {"8B": "no room on t"}
    assert left_out(h100s(1, 12), 99 << 30) == {"8B": "does not fit"}


def test_a_gpu_is_rated_by_the_whole_words_of_its_name():
    names = ("NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40", "NVIDIA RTX A1000", "NVIDIA H100 MIG 1g.10gb")
    assert [rated_flops(name) for name in names] == [756e12, 312e12, None, None, None]


@pytest.mark.parametrize(
    ("body", "outcome", "problem"),
    [
        ("@pytest.mark.gpu\ndef test_a(): pass\ndef test_b(): assert False", "running", None),
        ("@pytest.mark.gpu\ndef test_a(): pass\n@pytest.mark.gpu\ndef test_b(): assert False", "running", "::test_b"),
        ("import gone\n@pytest.mark.gpu\ndef test_a(): pass", "running", "1 error"),
        ("@pytest.mark.gpu\ndef test_a(): pytest.skip('no card')", "not run", None),
        ("@pytest.mark.gpu\ndef helper(): pass", "not run", None),
        ("def test_a(): pass", "not run", None),
    ],
)
def test_only_gpu_tests_that_ran_and_passed_are_a_pass(tmp_path, monkeypatch, body, outcome, problem):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    (tmp_path / "pyproject.toml").write_text('[tool.pytest.ini_options]\nmarkers = ["gpu"]')
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_console.py").write_text("import a_library_that_is_not_installed")
    (tmp_path / "tests/test_kernels.py").write_text(f"import pytest\n{body}\n")
    gpu_tests.run_tests(sheet := sheet_for("tests", tmp_path), tmp_path)
    assert sheet.part.outcome == outcome
    assert problem in sheet.part.problems[0] if problem else not sheet.part.problems
