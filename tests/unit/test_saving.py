"""How a checkpoint is shared among many ranks, when it is staged, and the writer of its weights."""

import hashlib
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from trainwright.backend.core.save import files, finalize, staging, weights
from trainwright.backend.core.strategies.state import DistributedState
from trainwright.backend.store.events import Saved
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.telemetry.limits import Memory

GIB = 1 << 30
LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_40M = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}


def whole_model(monkeypatch, folder, shape, ranks, rank=0, whole=None):
    """On the meta device, as one of so many ranks in nodes of eight sees it."""
    with torch.device("meta"):
        network = LlamaForCausalLM(LlamaConfig(**shape))

    def broadcast(objects):
        objects[0] = (weights.Inheritance(), set(), {})

    monkeypatch.setattr(weights.dist, "broadcast_object_list", broadcast)
    spec = SimpleNamespace(recipe=SimpleNamespace(adapter=None), compute=SimpleNamespace(processes=min(8, ranks)))
    strategy = SimpleNamespace(spec=spec, group=SimpleNamespace(rank=rank, size=ranks), whole=whole)
    return network, weights.weights_of(RunFolder(folder), strategy, network)


@pytest.mark.parametrize("staged", [True, False])
def test_eight_ranks_each_write_about_an_eighth_of_an_8b_model(monkeypatch, tmp_path, staged):
    network, model = whole_model(monkeypatch, tmp_path, LLAMA_8B, 8)
    shards, loads = model.shards(staged), Counter()
    assert [name for shard in shards for name in shard.own] == list(network.state_dict())
    for shard in shards:
        loads[shard.rank] += sum(network.get_parameter(name).nbytes for name in shard.own)
        assert sum("q_proj" in name for name in shard.own) == sum("v_proj" in name for name in shard.own)
    assert list(loads.values()) == pytest.approx([network.num_parameters() * 4 / 8] * 8, rel=0.15)
    of_blocks = [shard.nbytes for shard in shards if all(".layers." in name for name in shard.own)]
    assert max(of_blocks) < (2.5 if staged else 0.75) * GIB


def test_a_small_model_stays_one_file(monkeypatch, tmp_path):
    (shard,) = whole_model(monkeypatch, tmp_path, LLAMA_40M, 8)[1].shards(staged=True)
    assert (shard.file, shard.rank) == ("model.safetensors", 0)


def test_the_ranks_copy_at_the_same_time_and_keep_little_on_their_devices(monkeypatch, tmp_path):
    """A rank's copy delays the next collective, so the pause is the sum of the longest copy before each."""
    copied, orders = [Counter() for _ in range(8)], [[] for _ in range(8)]
    for rank, (copies, order) in enumerate(zip(copied, orders, strict=True)):

        def whole(tensor, order=order):
            order.append(tensor.shape)
            return tensor

        monkeypatch.setattr(
            weights, "in_main_memory", lambda tensor, _, to=copies, at=order: to.update({len(at): tensor.nbytes})
        )
        network, model = whole_model(monkeypatch, tmp_path, LLAMA_8B, 8, rank, whole)
        model.gather(True, lambda *_: None)
    total = network.num_parameters() * 4
    assert all(order == orders[0] for order in orders) and sum(copies.total() for copies in copied) == total
    longest = [max(copies[turn] for copies in copied) for turn in set().union(*copied)]
    assert sum(longest) < 1.5 * total / 8
    assert max(longest) <= network.lm_head.weight.nbytes


@pytest.mark.parametrize(
    ("device", "need", "spares", "obstacle"),
    [
        ("cuda", 12, [50] * 4, None),
        ("cuda", 12, [40] * 4, "a copy of 24.0 GiB would take over half of the 40.0 GiB of main memory free on node 0"),
        ("cuda", 12, [500, 500, 500, 30], "of the 30.0 GiB of main memory free on node 1"),
        ("cpu", 0.01, [50] * 4, None),
        ("cpu", 0.25, [50] * 4, "on a CPU a copy of 256 MiB would raise a rank's peak memory above its estimate"),
    ],
)
def test_a_copy_must_fit_every_node_with_all_of_its_ranks(monkeypatch, device, need, spares, obstacle):
    spec = SimpleNamespace(compute=SimpleNamespace(nodes=2, processes=2), estimate=SimpleNamespace(peak_bytes=GIB))
    given = []

    def answer(rank, total):
        cgroup, machine = Memory(1000 * GIB, (1000 - spares[rank]) * GIB), Memory(2000 * GIB, 0)
        monkeypatch.setattr(staging, "memories", lambda: [cgroup, machine])
        group = SimpleNamespace(rank=rank, size=4, device=torch.device(device), sum=total)
        return staging.obstacle_to_staging(spec, group, int(need * GIB))

    for rank in range(4):
        answer(rank, lambda *values: given.append(values) or values)
    (found,) = {answer(rank, lambda *_: list(map(sum, zip(*given, strict=True)))) for rank in range(4)}
    assert obstacle in found if obstacle else found is None


@pytest.mark.parametrize("hashed_as_written", [True, False])
def test_safetensors_reads_what_is_written_and_the_hash_is_the_files(monkeypatch, tmp_path, hashed_as_written):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 7)
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "turned": torch.randn(3, 5).bfloat16().T,
        "empty": torch.zeros(0, 4),
        "count": torch.tensor(7),
        "view": torch.randn(20)[3:9],
        "angles": torch.randn(2, dtype=torch.complex64),
    }
    written, path = files.WrittenFiles(hashed_as_written), tmp_path / "model/model.safetensors"
    with written.create(path) as file:
        files.write_safetensors(file, tensors)
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)
    entry = written.synced()[path]
    assert (entry.size, entry.sha256) == (path.stat().st_size, hashlib.sha256(path.read_bytes()).hexdigest())


def test_a_failing_rank_stays_until_rank_0_has_published_and_no_longer(monkeypatch, tmp_path):
    (folder := tmp_path / "1-4").mkdir()
    finalizer, looks = finalize.Finalizer(), []
    finalizer.start(SimpleNamespace(rank=1, folder=folder, write_share=finalize.Share), None, None)

    def sleep(_seconds):
        looks.append((tmp_path / "1-4-share-1.json").exists())
        if len(looks) == 3:
            folder.rename(tmp_path / "step-000004")

    monkeypatch.setattr(finalize, "time", SimpleNamespace(sleep=sleep, monotonic=lambda: len(looks)))
    finalizer.wait_until_published(600)
    assert looks == [True] * 3


def test_an_earlier_releases_save_reads_as_it_did():
    assert Saved.model_validate_json('{"kind": "saved", "step": 4, "seconds": 1.23}').words == "in 1.2 s"


def test_a_lone_rank_plans_its_state_without_a_collective(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributed, "gather_object", lambda *_, **__: pytest.fail("it went through gloo"))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert DistributedState({"moment": torch.ones(5)}, tmp_path).nbytes == 20
    finally:
        torch.distributed.destroy_process_group()
