"""Faults planted in the ranks, and exact resume.

Each test names the runs that it `needs`. Those of the selected tests are trained together, in four launches at most.
"""

import hashlib
import io
import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_leaves
from transformers import AutoTokenizer, GenerationConfig

from support import reference, tiny
from support.batched import Launch
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.manifest import read_manifest
from trainwright.backend.checkpoints.verify.verification import verify_folder
from trainwright.backend.cli.output import print_run
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.manager.run_info import read_run, read_timeline
from trainwright.backend.manager.scheduling.submission import respecified
from trainwright.backend.manager.supervision.attempt import final_checkpoint
from trainwright.backend.store.events import Pace, Saved
from trainwright.backend.units import size

WRITE_FAULTS = {
    "full disk": [("The disk is full: a checkpoint needs", "lasting")] * 2,
    "bad disk": [("Input/output error", "passing")] * 2,
    "bad writer": [("Rank 1 could not write its share", "lasting"), ("ValueError: planted", "lasting")],
}
"""What each rank says of it."""


def spoil_generation_config(folder):
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": False, "temperature": 0.6, "top_p": 0.9, "eos_token_id": 1})
    )


def store_more(folder):
    """Its tied head, and tensors that loading drops."""
    tensors = load_file(folder / "model.safetensors")
    more = {f"mtp.{number}.weight": torch.full((5000,), number + 1.0).bfloat16() for number in range(4)}
    more["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | more, folder / "model.safetensors", {"format": "pt"})


def untie_in_the_file(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, folder / "model.safetensors")


def add_tokens(folder):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|new|>"]})
    tokenizer.save_pretrained(folder)


def text_labels(tokenizer, row):
    ids = [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]
    return ids, ids


STRATEGIES = ["ddp", "fsdp", "zero2", "zero3"]
TEXTS = [{"text": chat["messages"][0]["content"]} for chat in tiny.chats(8)]
RESUMED = ["full", "lora fp16", "zero3 lora", "fsdp qlora", *STRATEGIES]

needs = pytest.mark.needs


def fresh_runs(folder, config, model):
    """By name: the processes, the config and any sabotage."""
    short = config | {"train.steps": 4, "eval.every_steps": 4}
    in_order = short | {"data.shuffle": False, "data.eval_fraction": 0, "compute.micro_batch_tokens": 4096}
    recomputed = {"compute.activation_checkpointing": True}
    # Nineteen training rows make epochs of five steps, so step 3 is inside one and step 5 at its end.
    resumable = config | {
        "data.train": tiny.write_jsonl(folder / "twenty.jsonl", tiny.chats(20)),
        "train.steps": 8,
        "checkpoint.every_steps": 1,
        "compute.micro_batch_tokens": 70,
    }
    dropout = resumable | {"model.name": model("llama-dropout")}
    same_rows, texts = tiny.write_jsonl(folder / "same.jsonl", tiny.chats(1) * 9), folder / "texts.jsonl"
    pretrain = {"task": "pretrain", "data.train": tiny.write_jsonl(texts, TEXTS), "train.schedule": "linear"}
    text, long_rows = " ".join(row["text"] for row in TEXTS), in_order | {"train.steps": 1}
    long_text = tiny.write_jsonl(folder / "long.jsonl", [{"text": text}])
    long_pair = tiny.write_jsonl(folder / "pair.jsonl", [{"prompt": "the", "chosen": text, "rejected": text[5:]}])
    grown = short | {
        "model.name": model(prepare=add_tokens),
        "compute.strategy": "fsdp",
        "model.chat_template": tiny.CHATML + "<|new|>",
    }
    experts = short | {"model.name": model("mixtral"), "train.steps": 2}
    unsteady = {"train.learning_rate": 1.0, "train.schedule": "constant"}
    runs = {
        "fp32": (1, short),
        "same rows": (2, in_order | {"data.train": same_rows, "train.learning_rate": 0}),
        "pretrain": (2, in_order | pretrain),
        "impatient": (1, config | {"train.steps": 200, "eval": {"every_steps": 5, "patience": 2}}),
        "no compile": (1, short | {"compute.compile": True}, "no compile"),
        "long text": (1, long_rows | {"task": "pretrain", "data.train": long_text}, "few logits"),
        "long pair": (1, long_rows | {"task": "orpo", "data.train": long_pair}, "few logits"),
        "warned": (2, short, "warning"),
        "untied": (1, short | {"model.name": model(prepare=untie_in_the_file)}),
        "inherited": (
            2,
            short | {"model.name": model(prepare=store_more), "compute.strategy": "zero3"},
            "small shards",
        ),
        "grown full": (2, grown),
        "grown lora": (2, grown | {"lora.rank": 4}),
        "always NaN": (2, in_order | {"train.steps": 20}, "always NaN"),
        "stale": (2, short | {"compute.strategy": "fsdp"}, "stale optimizer"),
        "no autocast": (1, short | {"compute.precision": "fp16"}, "no autocast"),
        "kernel ignored": (1, short | {"compute.attention": "math"}, "kernel ignored"),
        "no recomputation": (1, short | recomputed, "no recomputation"),
        "misnamed score": (1, short | {"data.eval_fraction": 0.2}, "misnamed score"),
        "dropped": (2, short, "dropped tensor"),
        **{
            fault: (2, short | {"train.steps": 2, "checkpoint.every_steps": 1, "compute.strategy": "fsdp"}, fault)
            for fault in WRITE_FAULTS
        },
        "generation": (1, short | {"model.name": model(prepare=spoil_generation_config)}),
        "whole full": (1, dropout),
        "whole lora fp16": (1, dropout | {"lora.dropout": 0.3, "compute.precision": "fp16"}),
        "whole zero3 lora": (2, dropout | {"compute.strategy": "zero3", "lora.dropout": 0.3}),
        "whole fsdp qlora": (2, dropout | {"compute.strategy": "fsdp", "lora.dropout": 0.3, "model.quantize": "4bit"}),
        "fsdp without recomputation": (2, dropout | {"compute.strategy": "fsdp"}),
        "sharded": (2, resumable | {"compute.strategy": "fsdp"}),
        "single": (1, resumable),
        "slow saves": (2, short | unsteady | {"train.steps": 7, "eval.every_steps": 1}, "slow saves"),
        "slow asked saves": (2, in_order | {"checkpoint.every_steps": 1, "compute.strategy": "fsdp"}, "slow saves"),
        "experts ddp": (2, experts),
        "experts fsdp": (2, experts | {"compute.strategy": "fsdp"}, "experts in their files"),
        "ballast": (2, short | {"train.steps": 2, "compute.strategy": "fsdp"}, "ballast"),
    }
    for kernel in ("flash", "math", "eager"):
        runs[f"kernel {kernel}"] = (1, short | {"compute.attention": kernel} | recomputed)
    for name in STRATEGIES:
        strategy = {"compute.strategy": name}
        whole = dropout | strategy | (recomputed if name == "fsdp" else {})
        runs |= {
            f"whole {name}": (2, whole, "no room to stage"),
            f"late {name}": (2, whole | {"checkpoint.every_steps": 3, "checkpoint.keep": 9}, "late write"),
            f"one NaN {name}": (2, in_order | strategy | {"checkpoint.every_steps": 1}, "one NaN"),
            f"offloaded {name}": (2, short | strategy | {"compute.offload": True}),
            f"counted {name}": (
                2,
                short | strategy | {"train.batch_size": 8, "compute.micro_batch_tokens": 90},
                "counting",
            ),
            f"answering {name}": (2, short | strategy | {"eval.samples": 2}),
            f"foreign {name}": (2, short | strategy | recomputed, "foreign default device"),
        }
    return runs


def resumed_runs(fresh):
    """By name: the processes, the fresh run, the step or else its place among the checkpoints, and any overrides."""
    runs = {
        "impatient resumed": (1, "impatient", -2),
        "gathered": (1, "sharded", 3, "compute.strategy=ddp", "compute.micro_batch_tokens=500"),
        "scattered": (2, "single", 3, "compute.strategy=fsdp"),
    }
    for name in RESUMED:
        runs |= {f"{name} from {step}": (fresh[f"whole {name}"][0], f"whole {name}", step) for step in (3, 5)}
    runs |= {f"late {name} resumed": (2, f"late {name}", 3) for name in STRATEGIES}
    return runs


def needed_by(test):
    parameters = test.callspec.params if hasattr(test, "callspec") else {}
    return [name.format(**parameters) for name in test.get_closest_marker("needs").args]


@pytest.fixture(scope="module")
def trained(request, tmp_path_factory, config, model):
    folder = tmp_path_factory.mktemp("guarantees")
    launches = {count: Launch(Workspace(folder / "runs"), count, cpu=True) for count in (1, 2)}

    def train():
        for launch in launches.values():
            if launch.jobs:
                launch.run()

    wanted = {name for test in request.session.items if test.path == request.path for name in needed_by(test)}
    fresh = fresh_runs(folder, config, model)
    resumed = {name: recipe for name, recipe in resumed_runs(fresh).items() if name in wanted}
    wanted |= {source for _, source, *_ in resumed.values()}
    runs = {name: launches[count].add(*recipe) for name, (count, *recipe) in fresh.items() if name in wanted}
    train()
    for name, (count, source, step, *overrides) in resumed.items():
        step = runs[source].folder.checkpoint_steps()[step] if step < 0 else step
        runs[name] = launches[count].add_resumed(runs[source], step, overrides)
    train()
    return runs


@pytest.fixture
def runs(request, trained):
    """Only those that the test names, so that it also passes alone."""
    return {name: trained[name] for name in needed_by(request.node)}


@needs("same rows")
def test_a_short_last_step_is_divided_by_what_it_holds(runs):
    steps = runs["same rows"].steps
    assert steps[0].tokens == 4 * steps[2].tokens
    assert [step.loss for step in steps] == pytest.approx([steps[0].loss] * 4, abs=1e-5)
    assert [step.grad_norm for step in steps] == pytest.approx([steps[0].grad_norm] * 4, rel=1e-5)


@needs("slow saves", "slow asked saves")
def test_slow_saves_are_thinned_on_all_ranks_but_never_the_best_the_last_or_those_asked_for(runs):
    run = runs["slow saves"]
    losses = {each.step: each.scores["loss"] for each in run.history.evaluations[1:]}
    wanted = [step for step in losses if step == 7 or losses[step] <= min(map(losses.get, range(1, step + 1)))]
    assert len(run.steps) == len(losses) == 7 > len(wanted)
    assert run.folder.checkpoint_steps() == wanted
    assert sum("Saves take longer than planned" in each for each in read_run(run.folder).alerts) == 1
    assert runs["slow asked saves"].folder.checkpoint_steps() == [1, 2, 3, 4]


@needs("fp32")
def test_a_run_reports_the_share_of_its_time_that_evaluations_and_saves_took(runs, capsys):
    events = [json.loads(line) for line in runs["fp32"].folder.events_file.read_text().splitlines()]
    pauses = [each["seconds"] for each in events if each["kind"] in ("evaluation", "saved")]
    steps, info = sum(each.get("step_seconds", 0) for each in events), read_run(runs["fp32"].folder)
    assert len(pauses) == 3 and all(pauses)
    assert info.pause_share == pytest.approx(sum(pauses) / (sum(pauses) + steps))
    print_run(info)
    assert f"{info.pause_share:.1%} of the time (estimated " in capsys.readouterr().out


@needs("ballast", "fp32")
def test_each_ranks_passing_peak_is_recorded_while_a_sharded_model_loads(runs):
    run = runs["ballast"]
    lean, heavy = ((peak.own_bytes - peak.before_bytes) >> 20 for peak in run.history.loading)
    assert lean < 200 < heavy < 456
    assert run.ran["loading_memory"] == size(max(peak.own_bytes for peak in run.history.loading))
    assert "loading_memory" not in runs["fp32"].ran


@needs("long {kind}")
@pytest.mark.parametrize("kind", ["text", "pair"])
def test_no_proof_makes_the_logits_of_a_whole_long_row(runs, kind):
    assert runs[f"long {kind}"].steps[0].tokens > 100


@needs("experts ddp", "experts fsdp")
def test_no_rank_stacks_all_of_a_sharded_models_experts_and_it_trains_and_saves_the_same(runs):
    sharded, whole = runs["experts fsdp"], runs["experts ddp"]
    assert sharded.losses == pytest.approx(whole.losses, abs=1e-5)
    torch.testing.assert_close(sharded.weights, whole.weights, atol=1e-3, rtol=0)


@needs("pretrain")
def test_pretraining_learns_every_token_of_each_text_alone(runs, model):
    plain = reference.plain_loop(model(), TEXTS, steps=4, batch_size=4, rate=5e-3, schedule="linear", label=text_labels)
    assert runs["pretrain"].losses == pytest.approx([step["loss"] for step in plain], abs=1e-5)


@needs("kernel {kernel}", "fp32")
@pytest.mark.parametrize("kernel", ["flash", "math", "eager"])
def test_the_chosen_kernel_runs_forward_and_backward_and_changes_nothing(runs, kernel):
    run = runs[f"kernel {kernel}"]
    assert run.history.observed["attention"].note == f"forward {kernel}, backward {kernel}"
    assert run.losses == pytest.approx(runs["fp32"].losses, abs=1e-5)


@needs("one NaN {strategy}", "one NaN ddp")
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_nan_on_one_rank_is_shown_updates_nothing_and_names_its_rows(runs, strategy):
    run = runs[f"one NaN {strategy}"]
    assert run.losses[2:] == pytest.approx(runs["one NaN ddp"].losses[2:], abs=1e-5)
    assert [(step.loss is None, step.updated) for step in run.steps] == [
        (False, True),
        (True, False),
        (False, True),
        (False, True),
    ]
    before, after = (load_file(run.folder.checkpoint(step) / "model/model.safetensors") for step in (1, 2))
    assert all(torch.equal(before[name], after[name]) for name in before)
    (alert,) = [event for event in run.history.timeline if event.kind == "alert"]
    assert alert.step == 2
    assert "chats.jsonl, line 5; chats.jsonl, line 6" in alert.message


@needs("always NaN")
def test_a_lasting_nan_ends_the_run(runs):
    assert "not finite in 5 steps in a row" in runs["always NaN"].failure
    assert len(runs["always NaN"].history.steps) == 6


@needs("{name}")
@pytest.mark.parametrize(
    ("name", "diagnosis"),
    [
        ("no compile", "compute.compile: true was asked for, but false ran"),
        ("stale", "The first update changed no weight"),
        ("no autocast", "compute.precision: fp16 was asked for, but fp32 ran"),
        ("kernel ignored", "compute.attention: math was asked for, but flash ran"),
        ("misnamed score", "The task returned the scores los, but its TaskSpec declares loss."),
        ("no recomputation", "compute.activation_checkpointing: true was asked for, but false ran"),
    ],
)
def test_a_request_that_did_not_take_effect_ends_the_run_at_its_first_step(runs, name, diagnosis):
    run = runs[name]
    assert diagnosis in run.failure
    assert run.history.steps == []


@needs("dropped")
def test_a_save_that_lacks_a_tensor_is_never_published(runs):
    assert "was not published" in runs["dropped"].failure
    assert runs["dropped"].folder.checkpoint_steps() == []


def saves_of(run):
    return {event.step: event for event in run.history.timeline if isinstance(event, Saved)}


def contents_of(checkpoint):
    """Its weights and its optimizer state, by the libraries' own readers."""
    found = {name: each for file in checkpoint.glob("model/*.safetensors") for name, each in load_file(file).items()}
    for file in checkpoint.glob("state/zero/*optim_states.pt"):
        leaves = tree_leaves(torch.load(file, weights_only=False)["optimizer_state_dict"])
        found |= {(file.name, at): each for at, each in enumerate(leaves) if isinstance(each, torch.Tensor)}
    if (checkpoint / "state/.metadata").exists():
        dcp_to_torch_save(checkpoint / "state", whole := io.BytesIO())
        found |= torch.load(io.BytesIO(whole.getvalue()))
    return found


@pytest.mark.parametrize("strategy", STRATEGIES)
@needs("whole {strategy}", "late {strategy}", "late {strategy} resumed")
def test_a_checkpoint_written_after_later_steps_holds_its_own_step_and_resumes_exactly(runs, strategy):
    straight, late, resumed = runs.values()
    assert late.losses == straight.losses == resumed.losses
    assert (saves_of(late)[3].staged, saves_of(straight)[3].staged) == (True, False)
    expected = contents_of(straight.folder.checkpoint(3))
    assert len(expected) > len(straight.weights)
    torch.testing.assert_close(contents_of(late.folder.checkpoint(3)), expected, rtol=0, atol=0)
    torch.testing.assert_close(resumed.weights, straight.weights, rtol=0, atol=0)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("way", ["whole", "late"])
@needs("{way} {strategy}")
def test_each_rank_writes_its_half_whether_or_not_there_is_room_for_a_copy(runs, way, strategy):
    (run,) = runs.values()
    checkpoint, saved = run.folder.checkpoint(8), saves_of(run)[8]
    files = {str(file.relative_to(checkpoint)): file for file in checkpoint.rglob("*") if file.is_file()}
    del files["manifest.json"]
    listed = {name: entry.sha256 for name, entry in read_manifest(checkpoint).files.items()}
    assert listed == {name: hashlib.sha256(file.read_bytes()).hexdigest() for name, file in files.items()}
    large = sum(file.stat().st_size for file in files.values() if file.suffix in (".safetensors", ".distcp", ".pt"))
    assert sum(saved.rank_bytes) == large
    assert saved.rank_bytes == pytest.approx([large / 2] * 2, rel=0.1)
    torch.testing.assert_close(
        dict(reference.load_stock(run.model_dir).named_parameters()), run.weights, rtol=0, atol=0
    )
    assert not any(run.folder.drafts.iterdir())
    said = [notice.message for notice in read_timeline(run.folder) if notice.kind == "saved"][-1]
    assert ("over half of the 1.0 KiB of main memory free" if way == "whole" else "written in the background") in said


@pytest.mark.parametrize("fault", WRITE_FAULTS)
@needs("{fault}")
def test_a_write_that_fails_in_one_ranks_background_fails_both_and_keeps_the_checkpoint_before(runs, fault):
    run = runs[fault].folder
    beats = sorted(run.heartbeats(1), key=lambda beat: beat.rank)
    for beat, (words, kind) in zip(beats, WRITE_FAULTS[fault], strict=True):
        assert words in beat.failure and beat.fault == kind
    assert run.checkpoint_steps() == list(saves_of(runs[fault])) == [1]
    assert verify_folder(run.checkpoint(1) / "model").problems == []


@needs("inherited")
def test_the_ranks_between_them_hand_back_every_tensor_of_the_base(runs, model):
    saved, base = runs["inherited"].weights, load_file(Path(model(prepare=store_more), "model.safetensors"))
    assert saved.keys() == base.keys()
    assert {name for name in base if torch.equal(saved[name], base[name])} == {name for name in base if "mtp" in name}
    assert torch.equal(saved["lm_head.weight"], saved["model.embed_tokens.weight"])
    assert verify_folder(runs["inherited"].model_dir).problems == []


@needs("generation")
def test_a_generation_config_that_cannot_be_saved_is_repaired_and_stops_on_the_trained_token(runs, model):
    with pytest.raises(ValueError, match="temperature"):
        GenerationConfig.from_pretrained(model(prepare=spoil_generation_config)).validate(strict=True)
    saved = GenerationConfig.from_pretrained(runs["generation"].model_dir)
    saved.validate(strict=True)
    assert not saved.do_sample
    assert saved.eos_token_id == [tiny.make_tokenizer().convert_tokens_to_ids("<|end|>"), 1]


@needs("whole {name}", "{name} from {step}")
@pytest.mark.parametrize("step", [3, 5])
@pytest.mark.parametrize("name", RESUMED)
def test_resume_is_bit_exact_with_dropout_on(runs, name, step):
    whole, resumed = runs[f"whole {name}"], runs[f"{name} from {step}"]
    assert [metrics.attempt for metrics in resumed.steps] == [1] * step + [2] * (8 - step)
    numbers = {"step", "loss", "grad_norm", "learning_rate", "tokens_seen", "loss_scale"}
    assert [metrics.model_dump(include=numbers) for metrics in resumed.steps] == [
        metrics.model_dump(include=numbers) for metrics in whole.steps
    ]
    assert all(torch.equal(weight, resumed.weights[key]) for key, weight in whole.weights.items())


@needs("whole full", "fp32", "whole ddp", "whole fsdp", "fsdp without recomputation")
def test_dropout_is_on_and_recomputation_repeats_it(runs):
    assert [runs["whole full"].ran["shared_prefixes"], runs["fp32"].ran["shared_prefixes"]] == [False, True]
    assert runs["whole full"].losses[0] != pytest.approx(runs["whole ddp"].losses[0], abs=1e-4)
    assert runs["whole fsdp"].losses == pytest.approx(runs["fsdp without recomputation"].losses, abs=1e-5)


@needs("gathered", "scattered", "sharded", "single")
def test_a_run_resumes_on_another_layout_within_rounding(runs):
    assert (runs["gathered"].ran["processes"], runs["scattered"].ran["strategy"]) == (1, "fsdp")
    assert runs["gathered"].losses == pytest.approx(runs["sharded"].losses, abs=1e-5)
    assert runs["scattered"].losses == pytest.approx(runs["single"].losses, abs=1e-5)


@needs("whole zero3")
def test_deepspeed_refuses_to_reshard_and_names_both_counts(runs, workspace, config):
    with pytest.raises(InputError, match=r"saved by 2 under zero3.*for 1 under zero3"):
        respecified(runs["whole zero3"].folder, ["compute.processes=1"])
    assert "cannot reshard" in workspace.check(config | {"compute.strategy": "zero2"}).warnings[0].message


@needs("offloaded {strategy}", "fp32")
@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_offload_changes_nothing(runs, strategy):
    assert runs[f"offloaded {strategy}"].ran["offload"]
    assert runs[f"offloaded {strategy}"].losses == pytest.approx(runs["fp32"].losses, abs=1e-5)


@needs("foreign {strategy}", "fp32")
@pytest.mark.parametrize("strategy", STRATEGIES[:2])
def test_no_tensor_or_collective_of_the_loop_is_off_the_ranks_device(runs, strategy):
    assert runs[f"foreign {strategy}"].losses == pytest.approx(runs["fp32"].losses, abs=1e-5)


@needs("counted {strategy}")
@pytest.mark.parametrize("strategy", STRATEGIES[:2])
def test_a_step_waits_for_the_device_once_and_reduces_gradients_no_more_than_it_must(runs, strategy):
    assert runs[f"counted {strategy}"].failure is None
    counts = json.loads((runs[f"counted {strategy}"].folder.path / "counts-0.json").read_text())
    assert counts["reads"] == ["tolist"]
    assert counts["passes"] > 1
    if strategy == "ddp":  # The gradients, DDP's list of unused parameters, and the step's totals.
        assert counts["collectives"] == {"allreduce": 3}
    else:  # Two blocks and the root.
        assert (counts["collectives"]["reduce_scatter_base"], counts["collectives"]["allreduce"]) == (
            3 * counts["passes"],
            1,
        )


@needs("impatient", "impatient resumed")
def test_a_run_ends_early_when_its_patience_is_spent_and_a_resume_ends_there_too(runs):
    scores = [each.scores["loss"] for each in runs["impatient"].history.evaluations]
    ends = [5 * at for at in range(2, len(scores)) if min(scores[: at - 1]) <= min(scores[at - 1 : at + 1])]
    assert ends[0] == len(runs["impatient"].steps) == len(runs["impatient resumed"].steps) < 200
    assert final_checkpoint(runs["impatient"].folder, runs["impatient"].folder.spec()).step == ends[0]


@needs("answering {strategy}", "fp32")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero3"])
def test_sample_answers_are_the_saved_models_own_and_change_nothing(runs, strategy):
    run = runs[f"answering {strategy}"]
    assert run.losses == pytest.approx(runs["fp32"].losses, abs=1e-5)
    tokenizer, loaded = AutoTokenizer.from_pretrained(run.model_dir), reference.load_stock(run.model_dir)
    held_out = TokenRows.open(run.folder.data("eval"))
    expected = {}
    for row in map(held_out.__getitem__, range(2)):
        prompt = torch.tensor(row.ids[None, : row.learned.argmax()]).long()
        ids = loaded.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=48)[0]
        written = tokenizer.decode(ids[prompt.shape[1] :], skip_special_tokens=True)
        expected[tokenizer.decode(prompt[0]).strip()] = written.strip()
    assert {each.prompt: each.written for each in run.history.evaluations[-1].samples} == expected


@needs("fp32")
def test_the_time_of_a_step_is_accounted_for(runs):
    first = next(line for line in runs["fp32"].folder.events_file.read_text().splitlines() if '"pace"' in line)
    pace = Pace.model_validate_json(first)
    assert sum(pace.parts.values()) == pytest.approx(runs["fp32"].steps[0].step_seconds, rel=0.2)
    # Two layers of attention (q, k, v, o) and MLP, and the head; each weight in three products.
    body, head = 2 * 32 * (32 + 16 + 16 + 32 + 3 * 48), 32 * 330
    flops = pace.flops_per_second * runs["fp32"].steps[0].step_seconds
    assert 0.7 * body < flops / 6 / runs["fp32"].steps[0].tokens < body + head


@needs("warned")
def test_a_warning_from_every_rank_and_step_is_counted_once_and_explained(runs):
    (explanation,) = [text for message, text in runs["warned"].history.warnings.items() if "cuDNN" in message]
    assert "The result is right" in explanation


@needs("untied")
def test_a_head_that_differs_from_the_embeddings_is_not_saved_as_tied(runs, model):
    assert json.loads((model(prepare=untie_in_the_file) / "config.json").read_text())["tie_word_embeddings"]
    assert not json.loads((runs["untied"].model_dir / "config.json").read_text())["tie_word_embeddings"]
    assert torch.equal(
        reference.load_stock(runs["untied"].model_dir).lm_head.weight, runs["untied"].weights["lm_head.weight"]
    )


@needs("grown {method}")
@pytest.mark.parametrize("method", ["full", "lora"])
def test_added_tokens_get_embeddings_in_training_and_after_loading(runs, method):
    run = runs[f"grown {method}"]
    loaded = (peft.AutoPeftModelForCausalLM.from_pretrained if method == "lora" else reference.load_stock)(
        run.model_dir
    )
    (saved,) = [tensor for name, tensor in run.weights.items() if "embed_tokens" in name]
    assert len(saved) == len(AutoTokenizer.from_pretrained(run.model_dir)) == len(tiny.make_tokenizer()) + 1
    assert torch.equal(loaded.get_input_embeddings().weight, saved)
