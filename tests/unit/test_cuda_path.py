"""What can be known of the CUDA path without a GPU."""

from types import SimpleNamespace
from unittest.mock import ANY, MagicMock

import torch

from trainwright.backend.core import device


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
