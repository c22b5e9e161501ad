"""What can be known of the CUDA path without a GPU."""

from types import SimpleNamespace
from unittest.mock import ANY, MagicMock

import pytest
import torch
from torch.nn.attention import varlen
from transformers import AutoModelForCausalLM

from trainwright.backend.core import device
from trainwright.backend.core.batching.packed_attention import Scores, only_kernel
from trainwright.backend.core.kernels.dispatch import Dispatcher
from trainwright.backend.core.kernels.ops import attention
from trainwright.backend.core.kernels.registry import OPERATIONS


def test_the_device_is_set_before_any_other_use_of_it_and_nccl_is_bound_to_it(monkeypatch):
    calls = MagicMock()
    calls.dist.is_initialized.return_value = False
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(torch, "cuda", calls.cuda)
    monkeypatch.setattr(device, "dist", calls.dist)
    monkeypatch.setattr(device, "check_cuda_p2p_ib_support", calls.peer_check)
    group = device.join_group(SimpleNamespace(device="cuda"), False)
    made = [call for call in calls.mock_calls if "__bool__" not in call[0]]
    assert [call[0] for call in made[:2]] == ["cuda.is_available", "cuda.set_device"]
    assert made[1].args == (group.device,) == (torch.device("cuda", 3),)
    calls.dist.init_process_group.assert_called_once_with("nccl", device_id=group.device, timeout=ANY)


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
