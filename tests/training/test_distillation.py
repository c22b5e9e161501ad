"""Distillation against plain PyTorch, with whole logits and none of our code."""

from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM, AutoTokenizer

from support import reference, rewarded, tiny
from support.batched import Launch
from support.jobs import without_processes
from support.rewarded import stopping_often
from trainwright.backend import Workspace

ROWS, HELD_OUT = tiny.chats(12), tiny.chats(5, seed=1)
LORA, RATE = {"lora.rank": 4}, 0.3
ON_POLICY = {"distill.on_policy": True, "distill.max_new_tokens": 6, "distill.kl": "reverse"}
# The student, the teacher, and the settings. Gemma 2 caps its logits, Granite scales them, and Bloom needs padding.
CASES = {
    "forward": ("llama", "wider", {}),
    "reverse": ("llama", "wider", LORA | {"distill.kl": "reverse", "distill.temperature": 2}),
    "capped": ("gemma2", "granite", {"distill.kl": "reverse", "distill.temperature": 0.5}),
    "padded teacher": ("llama", "bloom", LORA),
    "more rows": ("more rows", "wider", {}),
    "own code": ("llama", "more rows", {"compute.kernels": "none", "distill.temperature": 2}),
}
LAYOUTS = [("forward", "fsdp"), ("reverse", "ddp"), ("on-policy", "fsdp")]


def sharper(folder):
    weights = load_file(file := folder / "model.safetensors")
    save_file({name: 1.5 * each for name, each in weights.items()}, file, {"format": "pt"})


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("distill")
    workspace = Workspace(folder / "runs")
    one, two = (Launch(workspace, count) for count in (1, 2))
    models = {name: model(name) for name in ("llama", "gemma2", "granite", "bloom")}
    models |= {"wider": model("llama", "sft", sharper, hidden_size=48), "more rows": model(vocab_size=352)}
    base = {
        "task": "distill",
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "data.shuffle": False,
        "train": rewarded.TRAIN | {"learning_rate": RATE},
        "eval.every_steps": 3,
        "compute.precision": "fp32",
    }
    configs = {
        name: base | {"model.name": models[student], "distill.teacher": models[teacher]} | settings
        for name, (student, teacher, settings) in CASES.items()
    }
    prompts = {"data.train": tiny.write_jsonl(folder / "prompts.jsonl", [{"prompt": "a bird"}, {"prompt": "the"}] * 6)}
    student = {"model.name": model("llama", "sft", stopping_often), "checkpoint.every_steps": 1, "checkpoint.keep": 3}
    configs["on-policy"] = configs["forward"] | ON_POLICY | prompts | student
    runs = SimpleNamespace(workspace=workspace, configs=configs, folder=folder, model=model)
    runs.alone = {
        name: one.add(config, "recorded samples" if "on-" in name else None) for name, config in configs.items()
    }
    small = {"compute.micro_batch_tokens": 40}
    runs.spread = {each: two.add(configs[each[0]] | small | {"compute.strategy": each[1]}) for each in LAYOUTS}
    runs.chunked = one.add(configs["capped"], "small chunks")
    one.run()
    two.run()
    runs.resumed = one.add_resumed(runs.alone["on-policy"], 1)
    configs["taught"] = configs["forward"] | {"distill.teacher": runs.alone["reverse"].model_dir.parent}
    runs.alone["taught"] = one.add(configs["taught"])
    workspace.rename(runs.alone["forward"].folder.id, "the first")
    runs.by_name = one.add(configs["forward"] | {"distill.teacher": "the first", "seed": 1})
    one.run()
    return runs


def divergence(student, teacher, config, examples):
    batch = reference.padded(examples)
    counts = batch.pop("labels")[:, 1:] != -100
    own, theirs = (each(**batch).logits[:, :-1][counts] for each in (student, teacher))
    width, temperature = min(own.shape[1], theirs.shape[1]), config.get("distill.temperature", 1)
    own, theirs = (Categorical(logits=each[:, :width] / temperature) for each in (own, theirs.detach()))
    return (kl_divergence(own, theirs) if config.get("distill.kl") == "reverse" else kl_divergence(theirs, own)).mean()


def teacher_of(config):
    folder = config["distill.teacher"]
    return reference.load_stock(folder / "model" if (folder / "model").exists() else folder)


def examples_of(config, rows):
    tokenizer = AutoTokenizer.from_pretrained(config["model.name"])
    return [reference.labelled_chat(tokenizer, row) for row in rows]


def assert_as_plain_pytorch(run, config, batches):
    student, teacher = (
        AutoModelForCausalLM.from_pretrained(config["model.name"], attn_implementation="eager"),
        teacher_of(config),
    )
    if "lora.rank" in config:
        torch.manual_seed(0)
        student = peft.get_peft_model(student, peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
    first = {name: each.clone() for name, each in rewarded.weights_of(student).items()}
    trained = [each for each in student.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, RATE)
    for step, examples in zip(run.steps, batches, strict=True):
        (loss := divergence(student, teacher, config, examples)).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, 1.0)
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4) and loss > 1e-3
        optimizer.step()
        optimizer.zero_grad()
    assert rewarded.update_error(run.weights, first, rewarded.weights_of(student)) < 1e-4
    return student, teacher


@pytest.mark.parametrize("name", [*CASES, "taught"])
def test_the_loss_and_the_gradient_are_plain_pytorchs(runs, name):
    run, config = runs.alone[name], runs.configs[name]
    batches = [examples_of(config, ROWS[start : start + 4]) for start in (0, 4, 8)]
    student, teacher = assert_as_plain_pytorch(run, config, batches)
    held_out = divergence(student, teacher, config, examples_of(config, HELD_OUT)).item()
    assert run.history.evaluations[-1].scores == {"loss": pytest.approx(held_out, rel=1e-4)}
    assert ("KL divergence" in run.history.observed["kernels"].note) == (name != "own code")


def test_a_run_as_the_teacher_is_its_best_checkpoint_which_the_student_keeps(runs):
    teacher = runs.alone["forward"]
    assert (
        runs.by_name.folder.spec().recipe.frozen_model.name == str(teacher.model_dir) and len(runs.by_name.steps) == 3
    )
    assert (runs.by_name.folder.frozen_model / "model.safetensors").samefile(teacher.model_dir / "model.safetensors")


def test_on_its_own_samples_it_is_plain_pytorchs_too(runs):
    run = runs.alone["on-policy"]
    steps = torch.load(run.folder.path / "sampled.pt")
    batches = [[(prompt + answer, [-100] * len(prompt) + answer) for prompt, answer in each] for each in steps]
    assert_as_plain_pytorch(run, runs.configs["on-policy"], batches)
    assert len({tuple(answer) for _, answer in steps[0]}) == 4, "each copy of a row draws its own"
    assert max(step.sampling.logprob_gap for step in run.steps) < 1e-5 and run.steps[0].reward is None


def test_it_needs_no_more_logits_than_a_chunks(runs):
    assert runs.chunked.losses == pytest.approx(runs.alone["capped"].losses, rel=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_two_processes_learn_the_same(runs, layout):
    alone, spread = runs.alone[layout[0]], runs.spread[layout]
    assert spread.ran["strategy"] == layout[1] and spread.losses == pytest.approx(alone.losses, rel=1e-5)
    assert spread.history.evaluations[-1].scores == pytest.approx(alone.history.evaluations[-1].scores, rel=1e-4)


def test_a_resume_on_its_own_samples_is_bit_exact(runs):
    whole = runs.alone["on-policy"].weights
    assert all(torch.equal(weight, whole[name]) for name, weight in runs.resumed.weights.items())


@pytest.mark.parametrize("name", ["reverse", "taught", "on-policy"])
def test_evaluate_gives_the_divergence_that_training_recorded(runs, monkeypatch, name):
    without_processes(monkeypatch)
    run, config = runs.alone[name], runs.configs[name]
    scores = runs.workspace.evaluate(run.folder.id, config["data.eval"], metrics="loss").scores
    recorded = [each.scores["loss"] for each in run.history.evaluations]
    assert [scores["loss"].base, scores["loss"].model] == pytest.approx([recorded[0], recorded[-1]], rel=1e-4)
    if name == "reverse":
        loss = reference.chat_loss(reference.load_stock(run.model_dir), config["model.name"], HELD_OUT)
        assert scores["perplexity"].model == pytest.approx(torch.tensor(loss).exp().item(), rel=1e-4)


def swap_two_tokens(folder):
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"<|start|>"', '"<|begin|>"'))


def test_check_refuses_a_teacher_that_does_not_suit(runs):
    def refusal(**changes):
        (error,) = runs.workspace.check(runs.configs["forward"] | changes).errors
        return str(error)

    other = refusal(**{"distill.teacher": runs.model("llama", "sft", swap_two_tokens)})
    assert other.startswith("distill.teacher:") and "another vocabulary" in other and "'<|begin|>'" in other
    assert "has 16 positions" in refusal(**{"distill.teacher": runs.model(max_position_embeddings=16)})
    assert refusal(**{"distill.teacher": runs.folder / "nowhere"}).startswith("distill.teacher:")
    assert "Set distill.on_policy" in refusal(**{"data.train": runs.folder / "prompts.jsonl"})


def test_check_warns_of_a_teacher_that_is_the_student(runs):
    config = runs.configs["forward"]
    warnings = runs.workspace.check(config | {"distill.teacher": config["model.name"]}).warnings
    assert any("is the student itself" in each.message for each in warnings)


def test_the_estimate_counts_the_teacher(runs):
    teacher = sum(each.numel() for each in teacher_of(runs.configs["forward"]).parameters())
    assert runs.alone["forward"].folder.spec().estimate.parts["teacher"] > 4 * teacher
