"""Training on chats with images, against stock transformers given one row at a time."""

import json
import threading

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

from support import images, tiny
from support.batched import Launch
from trainwright.backend import InputError, Workspace
from trainwright.backend.core.modeling.processor import load_processor
from trainwright.backend.core.workers.playground import Answerer
from trainwright.backend.manager.jobs import playground

ROWS = 4
ONE_STEP = {"train.steps": 1, "train.optimizer": "sgd", "train.learning_rate": 1.0, "train.max_grad_norm": 1e9}
ONE_STEP |= {"train.warmup_steps": 0, "train.schedule": "constant", "train.weight_decay": 0}
# Two rows a step, in order: the second step has no image at all, and the others one row of text.
THREE_STEPS = {"train.steps": 3, "train.batch_size": 2, "train.learning_rate": 3e-3, "checkpoint.every_steps": 2}
TRAINED_TOWERS = {"model.train_vision": True}
ADAPTED = images.LOADABLE[0]
SMALLEST = {"compute.micro_batch_tokens": 16, "compute.activation_checkpointing": True}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cache):
    folder = tmp_path_factory.mktemp("images")
    workspace = Workspace(folder / "runs")
    one, two, runs = Launch(workspace, 1), Launch(workspace, 2), {}
    chats = tiny.write_jsonl(folder / "chats.jsonl", images.image_chats(folder, ROWS))
    mixed = tiny.write_jsonl(folder / "mixed.jsonl", images.image_chats(folder, 6, 1, images=(2, 0, 0, 0, 0, 1)))
    pairs = tiny.write_jsonl(folder / "pairs.jsonl", images.image_pairs(folder, ROWS))
    common = {"data.eval_fraction": 0, "data.shuffle": False, "train.batch_size": ROWS, "compute.precision": "fp32"}

    def config(name, data, *changes):
        if not (model := folder / name).exists():
            images.make_wrapper(model, name, own_pixtral=name == "mistral3")
        settings = {"model.name": str(model), "model.trust_remote_code": name == "mistral3", "data.train": str(data)}
        settings |= common | {key: value for each in changes for key, value in each.items()}
        return images.described(settings, cache)

    with images.processors_in_this_process():
        for name in images.LOADABLE:
            runs[name] = one.add(config(name, chats, ONE_STEP, TRAINED_TOWERS))
        runs["frozen"] = one.add(config("llava", chats, ONE_STEP, {"data.eval": str(mixed), "eval.samples": 6}))
        still = {"train.batch_size": 1, "train.learning_rate": 0, "eval.every_steps": ROWS}
        runs["shuffled"] = one.add(config("llava", chats, still, {"data.shuffle": True, "data.eval_fraction": 0.25}))
        runs["dpo"] = one.add(config("gemma3", pairs, ONE_STEP, {"task": "dpo"}))
        towers = config("qwen3_vl", mixed, THREE_STEPS, TRAINED_TOWERS)
        unsplit = {"model.processor_kwargs": {"do_image_splitting": False} if ADAPTED == "idefics3" else {}}
        adapter = config(ADAPTED, mixed, THREE_STEPS, {"lora.rank": 4}, unsplit)
        for name, settings in (("towers", towers), ("adapter", adapter)):
            runs[name] = one.add(settings)
            runs[name, "small"] = one.add(settings | SMALLEST)
            for strategy in ("ddp", "fsdp", "zero3"):
                runs[name, strategy] = two.add(settings | {"compute.strategy": strategy} | SMALLEST)
        runs["blind"] = one.add(config("llava", chats, ONE_STEP), "blind tower")
        runs["cut off"] = one.add(config("llava", chats, ONE_STEP, TRAINED_TOWERS), "detached tower")
        runs["mixed up"] = one.add(config("llava", chats, ONE_STEP), "images mixed up")
        one.run()
        runs["resumed"] = two.add_resumed(runs["towers"], 2, ["compute.strategy=fsdp"])
        two.run()
        runs["again"] = one.add_resumed(runs["towers"], 2)
        one.run()
    return runs | {"folder": folder}


def rows_of(folder, name):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def stock(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    return model, load_processor(folder, trust_remote_code=True)


def summed_loss(model, processor, folder, messages, names):
    """Of the last message, with its end-of-turn token. Also the number of those tokens."""
    inputs = images.stock_inputs(processor, folder, messages, names)
    start = images.stock_inputs(processor, folder, messages[:-1], names, prompt=True)["input_ids"].shape[1]
    logits = model(**inputs).logits[0, start - 1 : -2]
    return torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:-1], reduction="sum"), len(logits)


def assert_step_is(run, model, loss, frozen=()):
    """With plain SGD at a rate of 1, a weight falls by its gradient."""
    loss.backward()
    assert run.losses[0] == pytest.approx(loss.item(), abs=1e-4)
    after = dict(AutoModelForImageTextToText.from_pretrained(run.model_dir).named_parameters())
    for name, before in model.named_parameters():
        idle = before.grad is None or any(part in name for part in frozen)
        expected = torch.zeros_like(before) if idle else before.grad
        torch.testing.assert_close(before - after[name], expected, atol=1e-4, rtol=1e-4, msg=name)


def chat_loss(model, processor, folder):
    rows = [summed_loss(model, processor, folder, row["messages"], row["images"]) for row in rows_of(folder, "chats")]
    return sum(loss for loss, _ in rows) / sum(count for _, count in rows)


@pytest.mark.parametrize("name", images.LOADABLE)
def test_the_first_loss_and_every_gradient_are_stock_transformers(runs, name):
    model, processor = stock(runs["folder"] / name)
    assert_step_is(runs[name], model, chat_loss(model, processor, runs["folder"]))
    expected = {"images": True, "train_vision": True, "image_batches": "together", "logits": "chunked"}
    assert runs[name].ran.items() >= (expected | {"shared_prefixes": False}).items()


def test_towers_are_frozen_unless_asked_for(runs):
    model, processor = stock(runs["folder"] / "llava")
    loss = chat_loss(model, processor, runs["folder"])
    assert_step_is(runs["frozen"], model, loss, frozen=("vision_tower", "projector"))


def test_each_row_keeps_its_images_through_the_validation_split_and_the_shuffle(runs):
    run, (model, processor) = runs["shuffled"], stock(runs["folder"] / "llava")
    rows = [
        summed_loss(model, processor, runs["folder"], row["messages"], row["images"])
        for row in rows_of(runs["folder"], "chats")
    ]
    found = [*run.losses, run.history.evaluations[0].scores["loss"]]
    assert sorted(found) == pytest.approx(sorted(loss.item() / count for loss, count in rows), abs=1e-5)


def test_dpo_shows_both_replies_their_images(runs):
    (model, processor), losses = stock(runs["folder"] / "gemma3"), []
    for row in rows_of(runs["folder"], "pairs"):
        chosen, rejected = (
            summed_loss(model, processor, runs["folder"], row["prompt"] + row[side], row["images"])[0]
            for side in ("chosen", "rejected")
        )
        margin = rejected - chosen
        losses.append(-torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach())))
    assert_step_is(runs["dpo"], model, torch.stack(losses).mean(), frozen=("vision_tower", "projector"))


@pytest.mark.parametrize("layout", ["small", "ddp", "fsdp", "zero3"])
@pytest.mark.parametrize("name", ["towers", "adapter"])
def test_compute_does_not_change_what_is_learned_though_a_rank_has_no_image(runs, name, layout):
    run, plain = runs[name, layout], runs[name]
    assert run.losses == pytest.approx(plain.losses, abs=1e-4)
    assert [step.grad_norm for step in run.steps] == pytest.approx([step.grad_norm for step in plain.steps], rel=1e-3)
    for key, value in plain.weights.items():
        # A key's bias has no true gradient, and Adam makes whole steps of its rounding errors.
        assert (run.weights[key] - value).abs().mean() < 1e-5 or "qkv.bias" in key, key
    assert run.ran["images"] is True and run.ran.get("train_vision") is (name == "towers" or None)


def test_a_resume_is_exact(runs):
    whole, again = runs["towers"].weights, runs["again"].weights
    assert all(torch.equal(again[key], value) for key, value in whole.items())
    assert runs["resumed"].losses == pytest.approx(runs["towers"].losses, abs=1e-4)


def test_sample_answers_are_written_with_the_image(runs):
    folder, (model, processor) = runs["folder"], stock(runs["folder"] / "llava")
    samples = [each for each in runs["frozen"].history.evaluations[0].samples if each.images]
    expected = {}
    for row in rows_of(folder, "mixed"):
        inputs = images.stock_inputs(processor, folder, row["messages"][:1], row["images"], prompt=True)
        ids = model.generate(**inputs, max_new_tokens=48, do_sample=False, eos_token_id=[1, 3])[0]
        text = processor.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        expected["[image]" * len(row["images"]) + row["messages"][0]["content"][-1]["text"]] = text
    assert {len(each.images) for each in samples} == {1, 2}
    for sample in samples:
        assert sample.written == expected[sample.prompt.partition("user\n")[2].partition("<|end|>")[0]]


def test_a_run_stops_if_its_images_have_no_effect(runs):
    assert "The images have no effect on the loss" in runs["blind"].failure
    assert runs["blind"].ran["images"] is False and not runs["blind"].history.steps


def test_a_run_stops_if_a_tower_that_is_to_train_gets_no_gradient(runs):
    assert "no gradient reached model.vision_tower." in runs["cut off"].failure


def test_rows_go_alone_where_a_batch_would_mix_up_their_images(runs):
    assert runs["mixed up"].ran["image_batches"] == "alone"
    assert runs["mixed up"].losses == pytest.approx(runs["frozen"].losses, abs=1e-5)


def question(run, prompt, *files):
    return playground._question(run.model_dir.parent, prompt, 6, 0, files)


@pytest.mark.parametrize(("name", "base"), [("adapter", ADAPTED), ("towers", "qwen3_vl")])
def test_the_playground_answers_about_images_as_stock_transformers_does(runs, name, base):
    folder, run, names, updates = runs["folder"], runs[name], ["image-0-0.png", "image-2-1.png"], []
    asked = question(run, "the red bird", folder / names[0], (folder / names[1]).read_bytes())
    Answerer(updates.append).answer(type(asked).model_validate_json(asked.model_dump_json()), threading.Event())

    processor, parts = load_processor(run.model_dir, False), [{"type": "text", "text": "the red bird"}]
    chat = [{"role": "user", "content": [{"type": "image"}] * 2 + parts}]
    inputs = images.stock_inputs(processor, folder, chat, names, prompt=True)
    assert base != "idefics3" or inputs["pixel_values"].shape[1] == 2  # The checkpoint keeps model.processor_kwargs.

    def answer(model):
        ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(ids, skip_special_tokens=True)

    model = stock(folder / base)[0]
    assert (updates[-1].status, updates[-1].base_answer) == ("Done.", answer(model))
    trained = peft.PeftModel.from_pretrained(model, run.model_dir) if name == "adapter" else stock(run.model_dir)[0]
    assert updates[-1].answer == answer(trained)


@pytest.mark.parametrize(
    ("prompt", "given", "message"),
    [
        ("What?", [b"GIF89a"], "image 1 is not an image"),
        ("What?", ["https://example.invalid/a.png"], "is not a file.*addresses are not fetched"),
        ("What?", [b""] * 9, "there are 9, and this model is given at most 8"),
        ("What is <image>?", [b""], "holds <image>"),
    ],
)
def test_the_playground_refuses_what_is_no_image(runs, prompt, given, message):
    with pytest.raises(InputError, match=message):
        question(runs["adapter"], prompt, *given)
