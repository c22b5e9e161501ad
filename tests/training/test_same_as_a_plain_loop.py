"""The recipe decides what is learned; compute decides only how fast."""

import functools
from itertools import accumulate, product
from pathlib import Path

import pytest

from support import reference, tiny
from support.batched import Launch
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.verify.verification import verify_folder

# Thirteen rows in steps of six: every third step has one row, which is fewer than two ranks.
ROWS, HELD_OUT = tiny.chats(13), tiny.chats(9, seed=1)
RECIPE = {"steps": 7, "batch_size": 6, "rate": 5e-3, "warmup": 2, "decay": 0.1}

LAYOUTS = [(1, "ddp"), (2, "ddp"), (2, "fsdp")]
CASES = [
    *(
        ("llama", *layout, lora, tokens, False)
        for layout, lora, tokens in product(LAYOUTS, (False, True), (1, 90, 4096))
        if tokens == 90 or lora == (tokens == 1)
    ),
    *(("llama", *layout, lora, 90, True) for layout, lora in product(LAYOUTS, (False, True))),
    *(
        ("llama", 2, zero, lora, 90, recompute)
        for zero, lora, recompute in product(("zero2", "zero3"), *[(False, True)] * 2)
    ),
    ("llama", 4, "hsdp", False, 90, False),
    ("llama", 4, "hsdp", True, 90, True),
    ("llama", 1, "fsdp", False, 90, False),
    *((name, 1, "ddp", False, 120, False) for name in tiny.ARCHITECTURES if "llama" not in name),
    *((name, 1, "ddp", True, 400, False) for name in ("qwen2", "mistral", "phi3", "gemma2", "gpt2")),
    *((name, 2, "fsdp", name != "mixtral", 120, True) for name in ("gemma2", "gpt2", "bloom", "mixtral")),
]
TILED, RECOMPUTED = {"tiled_mlp": True}, {"activation_checkpointing": True}
# A tile has 32 tokens. Gemma 2 has a norm after its MLP, and Cohere's attention reads the norm before it.
LEAN = {
    "one block": ("llama", 1, False, TILED | {"checkpointed_blocks": 1}),
    "ddp": ("mixtral", 2, False, TILED),
    "fsdp": ("gemma2", 2, True, TILED | RECOMPUTED | {"strategy": "fsdp"}),
    "zero2": ("llama", 2, False, TILED | {"strategy": "zero2"}),
    "own code": ("cohere", 1, True, TILED | RECOMPUTED | {"kernels": "none"}),
}
SABOTAGED = {"mixing MLP": TILED, "no tiles": TILED, "mixing final norm": {}, None: {}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("plain")
    base = {
        "task": "sft",
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "data.shuffle": False,
        "train": {"steps": 7, "batch_size": 6, "learning_rate": 5e-3, "warmup_steps": 2, "weight_decay": 0.1},
        "eval.every_steps": 7,
        "compute.precision": "fp32",
    }
    launches = {count: Launch(Workspace(folder / "runs"), count) for count in (1, 2, 4)}
    runs = {}
    for case in CASES:
        architecture, processes, strategy, lora, tokens, recompute = case
        compute = {"strategy": strategy, "micro_batch_tokens": tokens, "activation_checkpointing": recompute}
        config = base | {"model.name": model(architecture), "compute": compute} | ({"lora.rank": 4} if lora else {})
        runs[case] = launches[processes].add(config, "small shards" if recompute or strategy == "hsdp" else None)
    for name, (architecture, processes, lora, compute) in LEAN.items():
        config = base | {"model.name": model(architecture), "compute": compute | {"micro_batch_tokens": 150}}
        runs[name] = launches[processes].add(config | ({"lora.rank": 4} if lora else {}))
    for name, compute in SABOTAGED.items():
        config = base | {"model.name": model("llama"), "compute": compute, "train": {"steps": 1, "batch_size": 1}}
        runs[name] = launches[1].add(config, name)
    for launch in launches.values():
        launch.run()
    return runs


@functools.cache
def plain(model_dir, lora):
    return reference.plain_loop(model_dir, ROWS, lora=lora, **RECIPE)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
class TestEveryLayout:
    def test_each_step_equals_the_plain_loop(self, runs, model, case):
        steps, expected = runs[case].steps, plain(model(case[0]), case[3])
        assert [step.loss for step in steps] == pytest.approx([step["loss"] for step in expected], abs=1e-4)
        assert [step.grad_norm for step in steps] == pytest.approx([step["grad_norm"] for step in expected], rel=1e-4)
        assert [step.learning_rate for step in steps] == pytest.approx([step["rate"] for step in expected], abs=1e-12)
        assert [step.tokens_seen for step in steps] == list(accumulate(step["tokens"] for step in expected))

    def test_stock_libraries_load_the_checkpoint_and_get_its_held_out_loss(self, runs, case):
        run = runs[case]
        last = run.history.evaluations[-1]
        assert last.rows == 9
        loss = reference.chat_loss(reference.load_stock(run.model_dir), run.model_dir, HELD_OUT)
        assert last.scores["loss"] == pytest.approx(loss, abs=1e-5)
        assert verify_folder(run.model_dir).problems == []

    def test_what_ran_is_what_was_asked(self, runs, case):
        architecture, processes, strategy, _, _, recompute = case
        ran = runs[case].ran
        assert (ran["processes"], ran["strategy"], ran["activation_checkpointing"]) == (processes, strategy, recompute)
        assert ran["batches"] == ("padded" if architecture == "bloom" else "unpadded")
        assert ran["logits"] == "chunked"
        assert ran["last_mlp"] == ("everywhere" if strategy == "zero3" or architecture == "bloom" else "at targets")
        assert ran["shared_prefixes"] == (architecture != "bloom")
        fused = runs[case].history.observed["fused_layers"].note
        of_llamas_kind = architecture in ("llama", "qwen2", "mistral", "phi3", "gemma2", "granite")
        for kind in ("linear layers", "gated MLPs", "RMS norms", "rotary embeddings") if of_llamas_kind else ():
            assert (kind in fused) == (strategy != "zero3")
        assert ran["trainable_parameters"] == runs[case].folder.spec().recipe.trainable_parameters


@pytest.mark.parametrize("name", LEAN)
def test_tiled_mlps_and_some_checkpointed_blocks_equal_the_plain_loop(runs, model, name):
    architecture, _, lora, compute = LEAN[name]
    run, expected = runs[name], plain(model(architecture), lora)
    assert run.losses == pytest.approx([step["loss"] for step in expected], abs=1e-4)
    assert [step.grad_norm for step in run.steps] == pytest.approx([step["grad_norm"] for step in expected], rel=1e-4)
    assert (run.ran["tiled_mlp"], run.ran.get("checkpointed_blocks")) == (True, compute.get("checkpointed_blocks"))
    assert ("with their norms" in run.history.observed["tiled_mlp"].note) == (architecture != "cohere")


def test_tiles_that_would_change_the_outputs_or_did_not_run_stop_the_run(runs):
    assert "cannot be tiled, since its MLP's output at one position depends on the others" in runs["mixing MLP"].failure
    assert "compute.tiled_mlp: true was asked for, but false ran" in runs["no tiles"].failure


def test_the_last_mlp_runs_everywhere_if_other_positions_read_its_outputs(runs):
    entry = runs["mixing final norm"].history.observed["last_mlp"]
    assert (entry.ran, entry.note) == ("everywhere", "later layers carry its outputs to other positions")


def test_mfu_does_not_count_the_matmuls_that_the_last_mlp_skips(runs):
    def weights_used(run):
        return run.history.pace.flops_per_second * run.steps[0].step_seconds / 6

    attention, mlp, head, tokens = 3 * 32 * 32, 3 * 32 * 48, 32 * 330, runs[None].steps[0].tokens
    everywhere = weights_used(runs["mixing final norm"])
    targets = (everywhere - 2 * (attention + mlp) * tokens) / head
    assert 0 < round(targets) == pytest.approx(targets, abs=0.01)
    assert weights_used(runs[None]) == pytest.approx(everywhere - (tokens - targets) * mlp, rel=1e-4)


@pytest.mark.parametrize(
    ("processes", "strategy", "held", "optimised"),
    [
        (2, "ddp", "100%", "100%"),
        (2, "fsdp", "50%", "50%"),
        (2, "zero2", "100%", "50%"),
        (2, "zero3", "50%", "50%"),
        (4, "hsdp", "50%", "50%"),
    ],
)
def test_each_rank_holds_the_share_that_its_strategy_promises(runs, processes, strategy, held, optimised):
    note = runs["llama", processes, strategy, False, 90, False].history.observed["strategy"].note
    assert note.endswith(f": {', '.join([held] * processes)}; optimizer state on rank 0: {optimised}")


def test_the_replicas_of_hsdp_share_the_writing_too(runs):
    written = runs["llama", 4, "hsdp", False, 90, False].history.timeline[-1].rank_bytes
    assert written == pytest.approx([sum(written) / 4] * 4, rel=0.25)


def test_tied_weights_are_saved_once_in_shards_and_tied_again_on_loading(runs):
    run = runs["llama", 2, "fsdp", False, 90, True]
    assert len(list(Path(run.model_dir).glob("model-*.safetensors"))) > 2
    assert "lm_head.weight" not in run.weights
    loaded = reference.load_stock(run.model_dir)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
