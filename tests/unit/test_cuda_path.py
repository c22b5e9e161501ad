"""What can be known of the CUDA path without a GPU."""

import os
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import ANY, MagicMock

import pytest
import torch
from accelerate import PartialState
from torch.nn.attention import varlen
from transformers import AutoModelForCausalLM

from trainwright.backend.core import device
from trainwright.backend.core.batching.packed_attention import Scores, only_kernel
from trainwright.backend.core.kernels.dispatch import Dispatcher
from trainwright.backend.core.kernels.ops import attention
from trainwright.backend.core.kernels.registry import OPERATIONS
from trainwright.backend.errors import TrainwrightError


@pytest.fixture
def calls(monkeypatch):
    """Rank 3 of four, with the real accelerate over a torch that claims four GPUs and notes what it is asked."""
    calls = MagicMock(**{"cuda.device_count.return_value": 4})
    monkeypatch.setattr(os, "environ", os.environ | {"RANK": "3", "LOCAL_RANK": "3", "WORLD_SIZE": "4"})
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    monkeypatch.setattr(PartialState, "_shared_state", {})
    for name in ("is_available", "set_device", "device_count"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls.cuda, name))
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(device.dist, "init_process_group", calls.init_process_group)
    monkeypatch.setattr(device.dist, "get_rank", lambda: 3)
    monkeypatch.setattr(device.dist, "get_world_size", lambda: 4)
    monkeypatch.setattr(device, "check_cuda_p2p_ib_support", calls.peer_check)
    return calls


def join(kind="cuda", ranks=4):
    return device.join_group(SimpleNamespace(device=kind, ranks=ranks), False)


@pytest.mark.parametrize(
    "left_over",
    [
        {},
        {"ACCELERATE_TORCH_DEVICE": "cpu", "ACCELERATE_USE_CPU": "true"},
        {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_USE_SAGEMAKER": "true"},
        {"ACCELERATE_USE_FSDP": "true", "FSDP_OFFLOAD_PARAMS": "true"},
    ],
    ids=str,
)
def test_the_device_is_set_before_any_other_use_of_it_and_nccl_is_bound_to_it(calls, left_over):
    os.environ.update(left_over)
    group = join()
    made = [call for call in calls.mock_calls if "__bool__" not in call[0]]
    assert [call[0] for call in made[:2]] == ["cuda.is_available", "cuda.set_device"]
    assert {call.args[0] for call in calls.cuda.set_device.mock_calls} == {torch.device("cuda", 3)}
    assert group == device.Group(torch.device("cuda", 3), 3, 4)
    calls.init_process_group.assert_called_once_with(backend="nccl", device_id=group.device, timeout=timedelta(days=1))
    assert not any(name.startswith("NCCL_") for name in os.environ)


@pytest.mark.parametrize("threads", ["", "3,2"])
def test_on_the_cpu_neither_mpi_nor_accelerates_choice_of_threads_has_a_say(calls, monkeypatch, threads):
    os.environ.update(PMI_SIZE="9", PMI_RANK="8", OMPI_COMM_WORLD_SIZE="9", OMP_NUM_THREADS=threads)
    monkeypatch.setattr(device.dist, "is_mpi_available", lambda: True)
    monkeypatch.setattr(torch, "set_num_threads", calls.set_num_threads)
    assert join("cpu") == device.Group(torch.device("cpu"), 3, 4)
    calls.init_process_group.assert_called_once_with(backend="gloo", device_id=None, timeout=ANY, rank=3, world_size=4)
    assert (calls.set_num_threads.called, os.environ["OMP_NUM_THREADS"]) == (False, threads)


@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (lambda calls: PartialState(cpu=True), "cpu:0 over gloo in a group of 4"),
        (lambda calls: calls.cuda.device_count.configure_mock(return_value=2), "cuda:1 over nccl in a group of 4"),
        (lambda calls: setattr(device.dist, "get_world_size", lambda: 1), "cuda:3 over nccl in a group of 1"),
        (lambda calls: PartialState(backend="gloo"), "cuda:3 over gloo in a group of 4"),
    ],
    ids=["the CPU", "another rank's GPU", "one process", "another backend"],
)
def test_a_silent_fall_back_of_accelerates_stops_the_rank(calls, plant, found):
    plant(calls)
    with pytest.raises(TrainwrightError, match=f"on cuda:3 over nccl in a group of 4, but accelerate set up {found}"):
        join()


def test_counters_are_one_reduction_on_the_groups_device_whatever_they_start_as(monkeypatch):
    reduced = []
    monkeypatch.setattr(device.dist, "all_reduce", reduced.append)
    monkeypatch.setattr(torch.Tensor, "tolist", lambda _: [])
    device.Group(torch.device("meta"), 0, 2).sum(3, True, torch.ones(2))
    assert [(tensor.device.type, tensor.shape) for tensor in reduced] == [("meta", (4,))]


def test_cudnns_attention_is_off_unless_it_is_asked_for():
    with torch.nn.attention.sdpa_kernel(list(torch.nn.attention.SDPBackend.__members__.values())[1:]):
        assert torch.backends.cuda.cudnn_sdp_enabled()
        device.set_cuda_defaults()
        for asked in ("auto", "flash", "cudnn"):
            with only_kernel(asked):
                assert torch.backends.cuda.cudnn_sdp_enabled() == (asked == "cudnn")


@pytest.mark.parametrize("takes_them", [True, False])
def test_grouped_heads_are_copied_only_for_a_torch_that_cannot_take_them(monkeypatch, takes_them):
    monkeypatch.setattr(attention, "_takes_grouped_heads", lambda: takes_them)
    monkeypatch.setattr(varlen, "varlen_attn", kernel := MagicMock())
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    query, key = torch.zeros(5, 4, 8), torch.zeros(5, 2, 8)
    layout = MagicMock(lengths=[5], whole_rows=lambda *heads: heads)
    attention._flash(query, key, key, layout, Scores(1.0, None, None, 0.0, False))
    given = kernel.call_args
    assert (given.args[1] is key, given.args[1].shape[1]) == (takes_them, 2 if takes_them else 4)
    assert given.kwargs.get("enable_gqa") == (takes_them or None)


def test_ligers_kernels_are_not_given_a_tensor_whose_offsets_overflow_32_bits(model):
    network = AutoModelForCausalLM.from_pretrained(model())
    with Dispatcher(network, [each for each in OPERATIONS if each.liger_modules], False) as dispatcher:
        cases = {case.site.title: case for case in dispatcher.survey(lambda: network(torch.ones(1, 1).long()))}
    # The widest tensor of each, in values a token.
    for title, width in {"RMS norms": 32, "rotary embeddings": 32, "gated MLPs": 48}.items():
        site, (first, *rest) = cases[title].site, cases[title].example
        most = (2**31 - 1) // width
        for tokens, expected in ((most, ["liger", "native"]), (most + 1, ["native"])):
            many = first.expand(tokens, *first.shape[1:])
            assert [each.provider for each in site.kernels() if each.supports(many, *rest)] == expected, title


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("no room"),
        MemoryError(),
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes."),
    ],
    ids=repr,
)
def test_every_way_of_running_out_of_memory_is_one_fault_even_inside_another_error(error):
    outer = KeyError("checkpoint")
    assert not device.is_out_of_memory(outer)
    outer.__cause__ = error
    assert device.is_out_of_memory(error) and device.is_out_of_memory(outer)
