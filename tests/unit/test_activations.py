"""Keeping fewer activations: the tiles themselves, what `auto` chooses, and what follows an OOM error."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModel

from support import tiny
from support.machines import CPU, with_gpus
from trainwright.backend.cli.output import print_check
from trainwright.backend.core.train.blocks import first_to_recompute, recompute_in_backward, repeated_blocks
from trainwright.backend.core.train.tiles import at_positions, in_tiles
from trainwright.backend.manager.scheduling import submission
from trainwright.backend.manager.scheduling.submission import create_run, respecified
from trainwright.backend.manager.supervision import recovery
from trainwright.backend.manager.supervision.diagnosis import Failure
from trainwright.backend.preflight import check
from trainwright.backend.store.files import write_record

WIDTH, WIDE, TILE, LAYERS = 8, 40, 5, 8
ONLY_CHECKPOINTS = {"compute.tiled_mlp": False, "compute.activation_offloading": False}


class Block(nn.Module):
    def __init__(self, tiled, positions=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDE), nn.GELU(), nn.Dropout(0.3), nn.Linear(WIDE, WIDTH))
        self.tiled, self.positions, self.lengths = tiled, positions, []
        self.mlp.register_forward_pre_hook(lambda _, given: self.lengths.append(given[0].shape[-2]))

    def pieces(self, states):
        if self.tiled:
            return in_tiles(self.mlp, list(self.mlp.parameters()), states, TILE)
        return torch.cat([self.mlp(each) for each in states.flatten(0, 1)[None].split(TILE, 1)], 1).view_as(states)

    def forward(self, hidden_states):
        states = self.first(hidden_states)
        if self.positions is None:
            return states + self.pieces(states)
        return states + at_positions(self.pieces, states, self.positions)

    def gradients(self):
        torch.manual_seed(1)
        self(hidden_states=torch.randn(2, 6, WIDTH)).square().sum().backward()
        return [each.grad for each in self.parameters() if each.requires_grad], torch.rand(1)


@pytest.mark.parametrize("frozen_input", [False, True])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_tiles_give_autograds_gradients_under_dropout_and_run_twice(checkpointed, frozen_input):
    ours, plain = Block(tiled=True), Block(tiled=False)
    for each in (ours, plain):
        each.first.requires_grad_(not frozen_input)
    if checkpointed:
        recompute_in_backward(ours)
    torch.testing.assert_close(ours.gradients(), plain.gradients())
    assert ours.lengths == [5, 5, 2] * 2


def test_picking_out_positions_adds_no_third_run():
    block = Block(tiled=True, positions=torch.arange(1, 8))
    recompute_in_backward(block)
    block.gradients()
    assert block.lengths == [5, 2] * 2


def test_nothing_of_the_mlps_width_is_kept_for_more_than_a_tile():
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda each: each):
        Block(tiled=True).gradients()
    assert max(shape.numel() // WIDE for shape in kept if WIDE in shape and WIDTH not in shape) == TILE


@pytest.mark.parametrize(
    ("architecture", "trained", "count", "expected"),
    [
        ("llama", "", 2, [0, 1]),
        ("llama", "layers.1.", 2, [1, 2]),
        ("llama", "layers.3.", 2, [3]),
        ("llama", "embed", 2, [0, 1]),
        ("t5", "", 1, [0, 2]),
        ("t5", "decoder.block", None, [2, 3]),
    ],
)
def test_only_blocks_that_keep_activations_are_counted_and_in_each_stack(architecture, trained, count, expected):
    kind, sizes = (tiny.ARCHITECTURES | tiny.SEQ2SEQ)[architecture]
    sizes = sizes | {"vocab_size": 8} | ({"num_hidden_layers": 4} if kind == "llama" else {})
    network = AutoModel.from_config(AutoConfig.for_model(kind, **sizes))
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(trained in name)
    blocks = repeated_blocks(network)
    assert [blocks.index(each) for each in first_to_recompute(network, blocks, count, False)] == expected


@pytest.fixture(scope="module")
def long_rows(tmp_path_factory, config, model):
    """Rows of about 10,000 tokens, which no smaller micro-batch can split."""
    rows = [{"text": " ".join(tiny.WORDS * 400)[: 42_000 + number]} for number in range(2)]
    return config | {
        "task": "pretrain",
        "model.name": model(num_hidden_layers=LAYERS, intermediate_size=256, max_position_embeddings=1 << 15),
        "data.train": tiny.write_jsonl(tmp_path_factory.mktemp("long") / "rows.jsonl", rows),
        "data.max_length": 1 << 15,
        "data.eval_fraction": 0,
        "train.batch_size": 1,
    }


@pytest.fixture
def on(workspace, monkeypatch):
    """The check of a config on one GPU with so much memory, of which `auto` takes 85%."""

    def checked(config, needed=1 << 36, main_memory=1 << 36):
        machine = replace(with_gpus(1, memory=int(needed / 0.85) + 2), memory_bytes=main_memory)
        for module, name in (
            *product((check, submission), ["machine_for"]),
            *product((submission, recovery), ["this_machine"]),
        ):
            monkeypatch.setattr(module, name, lambda *_: machine)
        report = workspace.check(config)
        assert report.compute or report.errors
        return report

    return checked


def chosen(compute):
    return compute.blocks_recomputed(LAYERS), compute.tiled_mlp, compute.activation_offloading


def test_auto_checkpoints_as_few_blocks_as_fit(on, long_rows):
    config = long_rows | ONLY_CHECKPOINTS
    needed = on(config | {"compute.checkpointed_blocks": 3}).estimate.peak_bytes
    assert [chosen(on(config, memory).compute)[0] for memory in (1 << 36, needed, needed - 100)] == [0, 3, 4]
    assert chosen(on(config | {"compute.activation_checkpointing": True}).compute)[0] == LAYERS
    assert chosen(on(config | {"compute.checkpointed_blocks": 99}).compute)[0] == LAYERS


def test_auto_offloads_last_and_only_into_main_memory_that_is_there(on, long_rows):
    tiled = on(long_rows | {"compute.activation_checkpointing": True})
    assert chosen(tiled.compute) == (LAYERS, True, False)
    needed = tiled.estimate.peak_bytes
    assert chosen(on(long_rows, needed).compute)[1:] == (True, False)
    assert chosen(on(long_rows, needed - 100).compute)[1:] == (True, True)
    assert chosen(on(long_rows, needed - 100, main_memory=1 << 26).compute)[1:] == (True, False)
    report = on(long_rows | {"compute.activation_offloading": True}, main_memory=1 << 26)
    (warning,) = (each for each in report.warnings if each.key == "compute.activation_offloading")
    assert "128" in warning.message  # One page of 16 MiB for each block.


def test_short_rows_take_a_smaller_micro_batch_before_any_recomputation(on, config, model):
    config = config | {"model.name": model(num_hidden_layers=LAYERS), "train.batch_size": 400}
    compute = on(config, on(config | {"compute.micro_batch_tokens": 8192}).estimate.peak_bytes).compute
    assert (compute.micro_batch_tokens, *chosen(compute)) == (8192, 0, False, False)
    assert chosen(on(config | {"compute.activation_checkpointing": True}).compute) == (LAYERS, False, False)


def test_a_run_that_does_not_fit_is_told_which_of_these_keys_is_in_the_way(on, long_rows):
    config = long_rows | {"compute.activation_checkpointing": True, "compute.activation_offloading": False}
    memory = 0.85 * on(config).estimate.peak_bytes
    warnings = on(config | {"compute.tiled_mlp": False}, memory).warnings
    assert [each.fix for each in warnings if each.key == "compute"] == [("compute.tiled_mlp=auto",)]


@pytest.mark.parametrize(
    ("asked", "key"),
    [
        ({"checkpointed_blocks": 2, "activation_checkpointing": False}, "checkpointed_blocks"),
        ({"activation_offloading": True, "activation_checkpointing": False}, "activation_offloading"),
        ({"tiled_mlp": True, "compile": True}, "tiled_mlp"),
        ({"tiled_mlp": True, "strategy": "zero3"}, "tiled_mlp"),
    ],
)
def test_settings_that_exclude_each_other_are_refused_with_a_fix(workspace, config, asked, key):
    config = config | {f"compute.{name}": value for name, value in asked.items()}
    (error,) = workspace.check(config).errors
    assert error.key == f"compute.{key}"
    assert not workspace.check(config, error.fix).errors


def test_check_prints_what_will_be_done_with_the_activations(workspace, config, capsys):
    print_check(workspace.check(config | {"compute.checkpointed_blocks": 1, "compute.tiled_mlp": True}))
    assert "checkpointing of 1 block, tiled MLPs" in capsys.readouterr().out


def test_settings_that_save_nothing_are_warned_of(workspace, config, monkeypatch):
    monkeypatch.setattr(check, "machine_for", lambda _: CPU)
    report = workspace.check(config | {"compute.activation_offloading": True})
    assert "compute.activation_offloading" in [each.key for each in report.warnings]
    assert not report.compute.activation_offloading
    monkeypatch.setattr(check, "machine_for", lambda _: with_gpus(1))
    assert "compute.tiled_mlp" in [each.key for each in workspace.check(config | {"compute.tiled_mlp": True}).warnings]


def test_each_oom_error_climbs_a_step_which_a_resume_keeps_unless_it_is_told_otherwise(workspace, on, long_rows):
    on(long_rows, on(long_rows | ONLY_CHECKPOINTS | {"compute.checkpointed_blocks": 1}).estimate.peak_bytes)
    run = create_run(workspace.runs_dir, workspace.plan(long_rows)[1])
    run.update_state(status="failed")
    steps = [chosen(run.spec().compute)]
    while compute := recovery.decide(Failure("OOM.", "memory"), run, run.spec(), run.state()).restart_with:
        write_record(run.spec_file, run.spec().model_copy(update={"compute": compute}))
        steps.append(chosen(compute))
    assert steps == [(1, False, False), (LAYERS, True, False), (LAYERS, True, True)]
    assert chosen(respecified(run, [], in_job=True).compute) == steps[-1]
    changed = respecified(run, ["compute.checkpointed_blocks=5", "compute.tiled_mlp=true"])
    assert chosen(changed.compute) == (5, True, False)


def test_the_advice_after_an_oom_error_names_what_was_switched_off(workspace, on, long_rows):
    config = long_rows | ONLY_CHECKPOINTS | {"compute.activation_checkpointing": True, "compute.micro_batch_tokens": 1}
    on(config)
    run = create_run(workspace.runs_dir, workspace.plan(config)[1])
    run.update_state(status="failed")
    decision = recovery.decide(Failure("OOM.", "memory"), run, run.spec(), run.state())
    assert chosen(respecified(run, decision.fix).compute) == (LAYERS, True, True)
