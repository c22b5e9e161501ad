"""A row has the loss that the stock model gives it alone: in a pack, under a weight, and beside a row past LongRoPE's
limit."""

import random
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import reference, tiny
from support.batched import Launch
from trainwright.backend import Workspace

RATE, LIMIT, PACK = 0.1, 32, 48
LONG_ROPE = {
    "original_max_position_embeddings": LIMIT,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "original_max_position_embeddings": LIMIT,
        "short_factor": [1.0] * 4,
        "factor": 8.0,
        "long_factor": [3.0, 5.0, 7.0, 9.0],
    },
}
_RNG = random.Random(0)
IDS = [[_RNG.randrange(4, 300) for _ in range(length)] for length in (9, LIMIT, 70, LIMIT + 1, 5, 20, 12, 40)]
TEXTS = [tiny.sentence(_RNG) for _ in range(30)]
PAIRS = [
    {"prompt": "red bird", "chosen": tiny.sentence(_RNG, chosen, chosen), "rejected": tiny.sentence(_RNG, other, other)}
    for chosen, other in ((2, 30), (30, 3), (2, 4), (28, 35))
]
LAYOUTS = {
    "one pass": (1, {"micro_batch_tokens": 4096}),
    "a pass a row": (1, {"micro_batch_tokens": 1}),
    "padded": (1, {"micro_batch_tokens": 4096, "kernels": "none"}),
    "sharded": (2, {"micro_batch_tokens": 110, "strategy": "fsdp", "activation_checkpointing": True}),
}


def with_long_rope(folder):
    """The `model` fixture takes only changes that can be hashed."""
    tiny.make_model(folder, "phi3", **LONG_ROPE)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("alone")
    launches = {count: Launch(Workspace(folder / "runs"), count) for count in (1, 2)}
    ids = tiny.write_jsonl(folder / "ids.jsonl", [{"input_ids": row} for row in IDS])
    other_ids = tiny.write_jsonl(folder / "others.jsonl", [{"input_ids": row[::-1]} for row in IDS])
    texts = [
        tiny.write_jsonl(folder / f"texts-{start}.jsonl", [{"text": text} for text in TEXTS[start:end]])
        for start, end in ((0, 22), (22, 30))
    ]
    base = {
        "task": "pretrain",
        "model.name": model("phi3", prepare=with_long_rope),
        "data": {"shuffle": False, "eval_fraction": 0},
        "train": {"steps": 3, "batch_size": 4, "learning_rate": RATE, "optimizer": "sgd", "schedule": "constant"},
        "train.max_grad_norm": 0,
        "compute.precision": "fp32",
    }
    configs = {
        "rope": base | {"data.train": ids, "data.eval": other_ids},
        "pairs": base | {"task": "dpo", "data.train": tiny.write_jsonl(folder / "pairs.jsonl", PAIRS)},
        "packs": base
        | {"model.name": model(), "data.train": [texts[0], {"path": texts[1], "weight": 2}], "train.steps": 5}
        | {"data.packing": True, "data.max_length": PACK},
    }
    runs = SimpleNamespace(
        of={
            (name, layout): launches[processes].add(config | {"compute": compute})
            for name, config in configs.items()
            for layout, (processes, compute) in LAYOUTS.items()
        },
        shuffled=launches[2].add(
            configs["packs"] | {"data.shuffle": True, "train.steps": None, "train.epochs": 2, "eval.every_steps": 2}
        ),
    )
    launches[2].run()
    runs.resumed = launches[1].add_resumed(runs.shuffled, 2)
    runs.cut = launches[1].add_resumed(runs.shuffled, 2)
    table = runs.cut.folder.data("train") / "rows.bin"
    table.write_bytes(table.read_bytes()[:-45])
    launches[1].run()
    return runs


def summed_loss(network, ids, labels=None):
    labels = labels or ids
    loss = network(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
    return loss * sum(label != -100 for label in labels[1:])


def mean_loss(network, rows):
    return sum(summed_loss(network, row) for row in rows) / sum(len(row) - 1 for row in rows)


def descend(model_dir, steps, loss_of):
    network, losses = AutoModelForCausalLM.from_pretrained(model_dir), []
    optimizer = torch.optim.SGD(network.parameters(), lr=RATE)
    for step in steps:
        (loss := loss_of(network, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return network, losses


def test_the_stock_model_gives_a_short_row_another_loss_beside_a_long_one(model):
    network = AutoModelForCausalLM.from_pretrained(model("phi3", prepare=with_long_rope))
    together = network(**reference.padded([(row, row) for row in IDS[:4]])).loss
    assert abs(together.item() - mean_loss(network, IDS[:4]).item()) > 5e-3


def test_each_row_takes_the_rope_factors_of_its_own_length(runs, model):
    network, losses = descend(model("phi3", prepare=with_long_rope), [IDS[:4], IDS[4:], IDS[:4]], mean_loss)
    held_out = mean_loss(network, [row[::-1] for row in IDS]).item()
    for layout in LAYOUTS:
        run = runs.of["rope", layout]
        assert run.losses == pytest.approx(losses, abs=1e-4), layout
        assert run.history.evaluations[-1].scores["loss"] == pytest.approx(held_out, abs=1e-4), layout
        assert (run.ran["rope"], run.ran["batches"]) == ("by row", "padded" if layout == "padded" else "unpadded")


def test_so_does_each_side_of_a_pair_and_its_reference(runs, model):
    folder = model("phi3", prepare=with_long_rope)
    tokenizer, start = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)

    def chat(pair, side):
        turns = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]
        return reference.labelled_chat(tokenizer, {"messages": turns})

    def dpo_loss(network, pairs):
        gains = torch.stack([summed_loss(start, *side) - summed_loss(network, *side) for side in pairs]).view(-1, 2)
        return -torch.nn.functional.logsigmoid(0.1 * (gains[:, 0] - gains[:, 1])).mean()

    sides = [chat(pair, side) for pair in PAIRS for side in ("chosen", "rejected")]
    assert [len(ids) > LIMIT for ids, _ in sides] == [False, True, True, False, False, False, True, True]
    losses = descend(folder, [sides] * 3, dpo_loss)[1]
    for layout in LAYOUTS:
        assert runs.of["pairs", layout].losses == pytest.approx(losses, abs=1e-4), layout


def test_dynamic_rope_is_never_reached(workspace, config, model):
    """It scales by the batch's longest row, but only past the model's positions."""
    report = workspace.check(config | {"model.name": model("phi3"), "data.max_length": 257})
    assert "past the model's 256 positions" in report.errors[0].message


def documents(model):
    tokenizer = AutoTokenizer.from_pretrained(model())
    return [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in TEXTS + TEXTS[22:]]


def test_a_step_is_so_many_packs_of_documents_that_each_have_their_own_loss(runs, model):
    packs = [[]]
    for document in documents(model):
        if sum(map(len, packs[-1])) + len(document) > PACK:
            packs.append([])
        packs[-1].append(document)
    epoch = [[row for pack in packs[start : start + 4] for row in pack] for start in range(0, len(packs), 4)]
    losses = descend(model(), (epoch * 2)[:5], mean_loss)[1]
    for layout in LAYOUTS:
        run = runs.of["packs", layout]
        assert 2 < run.folder.spec().recipe.steps_per_epoch == len(epoch) < 5
        assert run.losses == pytest.approx(losses, abs=1e-4), layout


def test_shuffled_packs_hold_each_token_once_an_epoch_and_resume_on_fewer_ranks(runs, model):
    steps, tokens = runs.shuffled.steps, sum(map(len, documents(model)))
    first, second = steps[: len(steps) // 2], steps[len(steps) // 2 :]
    assert (first[-1].tokens_seen, second[-1].tokens_seen) == (tokens, 2 * tokens)
    assert all(0.8 * 4 * PACK < step.tokens <= 4 * PACK for step in first[:-1])
    assert [step.tokens for step in first] != [step.tokens for step in second]
    assert runs.resumed.losses == pytest.approx(runs.shuffled.losses, abs=1e-5)


def test_a_run_whose_tokens_were_cut_does_not_go_on(runs):
    assert "rows.bin: is damaged" in runs.cut.failure
