"""The tokens of chats with images, against those of the model's own processor."""

import functools
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache
from transformers import AutoProcessor

from support import tiny
from support.images import described, drawn, image_chats, image_pairs, make_wrapper, processors_in_this_process
from support.rows import learned_text, warnings_of
from trainwright.backend.core.modeling.processor import load_processor
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.manager.scheduling.submission import create_run
from trainwright.backend.preflight.sources import changed_data

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# As LLaVA's: it moves images to the front, writes no BOS, and writes nothing for content that is a string.
PARTS_ONLY = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% for part in m.content | selectattr('type', 'equalto', 'image') %}<image>\n{% endfor %}"
    "{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text | trim }}{% endfor %}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def wrapper(tmp_path_factory, cache):
    """A model's folder, described here and not in a process of its own."""

    @functools.cache
    def make(kind="idefics3", task="sft"):
        if kind != SMOLVLM:
            folder = make_wrapper(tmp_path_factory.mktemp("models") / kind, kind)
        elif isinstance(weights := try_to_load_from_cache(SMOLVLM, "model.safetensors"), str):
            folder = Path(weights).parent
        else:
            pytest.skip(f"{SMOLVLM} has not been downloaded")
        described({"task": task, "model.name": folder, "data.train": "unused"}, cache)
        return folder

    return make


@pytest.fixture(autouse=True)
def _no_worker():
    with processors_in_this_process():
        yield


def random_chat(rng, folder, number):
    """Several turns, with images before, between and after their texts."""
    messages, names = [], []
    for _ in range(rng.choice([1, 1, 2])):
        parts = [{"type": "text", "text": tiny.sentence(rng, 1, 4) + rng.choice(["", " ", "\n"])}]
        for _ in range(rng.choice([0, 1, 1, 2])):
            parts.insert(rng.randint(0, len(parts)), {"type": "image"})
            names.append(f"{number}-{len(names)}.png")
            drawn(rng.random()).save(folder / names[-1])
        reply = [{"type": "text", "text": tiny.sentence(rng, 1, 4)}]
        messages += [{"role": "user", "content": parts}, {"role": "assistant", "content": reply}]
    return {"messages": messages, "images": names}


def stock_ids(processor, messages, names, folder, **options):
    paths = (str(folder / name) for name in names)
    filled = [
        turn
        | {"content": [part | {"path": next(paths)} if part["type"] == "image" else part for part in turn["content"]]}
        for turn in messages
    ]
    inputs = processor.apply_chat_template(filled, tokenize=True, return_dict=True, return_tensors="pt", **options)
    return inputs["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        *((kind, None) for kind in ("idefics3", "llava", "gemma3", "gemma4", "qwen3_vl", SMOLVLM)),
        ("llava", PARTS_ONLY),
        ("gemma3", "plain"),
    ],
    ids=lambda value: f"{value!s:.12}",
)
def test_ids_are_the_processors_and_only_replies_are_trained(prepare, wrapper, tmp_path, kind, template):
    rng, folder = random.Random(1), wrapper(kind)
    rows = [random_chat(rng, tmp_path, number) for number in range(2 if kind == SMOLVLM else 10)]
    rows += image_chats(tmp_path, 1, images=[0])
    report, plan = prepare(rows, model__name=folder, model__chat_template=template)
    assert plan, report.errors
    # AutoProcessor would also load these two's video processors, which need torchvision.
    processor = (
        load_processor(folder, False) if kind in ("gemma4", "qwen3_vl") else AutoProcessor.from_pretrained(folder)
    )
    options = {"chat_template": template and plan.recipe.chat_template}
    for number, row in enumerate(rows):
        ours = plan.data.train[number]
        assert ours.ids.tolist() == stock_ids(processor, row["messages"], row["images"], tmp_path, **options)
        replies = [turn["content"][0]["text"] + plan.encoder.chat.stop_token for turn in row["messages"][1::2]]
        assert [text.strip() for text in learned_text(plan, number)] == replies
        assert [bytes(image.data) for image in ours.images] == [
            (tmp_path / name).read_bytes() for name in row["images"]
        ]
        outside = np.ones(len(ours.ids), bool)
        for image in ours.images:
            outside[image.start : image.end] = False
        assert not np.isin(ours.ids[outside], plan.encoder.vocabulary.model.images.token_ids).any()
    assert plan.data.summary.rows_with_images == sum(bool(row["images"]) for row in rows)
    assert plan.data.summary.most_images == max(len(row["images"]) for row in rows)
    assert plan.recipe.max_length >= plan.data.summary.longest_row


def test_each_side_of_a_pair_is_the_processors(prepare, wrapper, tmp_path):
    rows, folder = image_pairs(tmp_path, 3), wrapper(task="dpo")
    plan, processor = prepare(rows, model__name=folder, task="dpo")[1], AutoProcessor.from_pretrained(folder)
    for number, row in enumerate(rows):
        sides = plan.data.train[number].sequences()
        for side, name in zip(sides, ("chosen", "rejected"), strict=True):
            assert side.ids.tolist() == stock_ids(processor, row["prompt"] + row[name], row["images"], tmp_path)
            assert len(side.images) == len(row["images"])
        assert [image.start for image in sides[0].images] == [image.start for image in sides[1].images]


def test_an_image_in_a_reply_is_not_trained(prepare, wrapper, tmp_path):
    drawn(0).save(tmp_path / "a.png")
    plan = prepare([{"prompt": "red", "completion": "old<image>lamp", "image": "a.png"}], model__name=wrapper())[1]
    assert learned_text(plan) == ["old", "lamp<|end|>"]


def test_no_length_cuts_or_removes_an_image(prepare, wrapper, tmp_path):
    drawn(0, (48, 48)).save(tmp_path / "a.png")
    turns = [("user", "red"), ("assistant", "old"), ("user", "<image>"), ("assistant", "a small red lamp")]
    rows = [{"messages": [{"role": role, "content": text} for role, text in turns], "image": "a.png"}]
    rows.append({"messages": rows[0]["messages"][:2]})
    whole = prepare(rows, model__name=wrapper())[1].data.train[0]
    (image,) = whole.images
    for length in (image.start, image.start + 1, image.end - 1):
        report, plan = prepare(rows, model__name=wrapper(), data__max_length=length)
        assert (len(plan.data.train), plan.data.summary.rows_dropped, plan.data.summary.rows_with_images) == (1, 1, 0)
        (warning,) = [each for each in report.warnings if each.key == "data.max_length"]
        assert "1 row left out, since an image is never cut" in warning.message
        assert warning.fix == (f"data.max_length={len(whole.ids)}",)
    assert prepare(rows, model__name=wrapper(), data__max_length=image.end)[1].data.train[0].images == whole.images
    report, _ = prepare(rows[:1], model__name=wrapper(), data__max_length=image.start)
    assert "1 of 1 would lose an image" in report.errors[0].message


def test_an_automatic_length_leaves_room_for_images(prepare, wrapper, tmp_path):
    drawn(0, (48, 48)).save(tmp_path / "a.png")
    plan = prepare([{"prompt": "red", "completion": "old", "images": ["a.png"] * 3}], model__name=wrapper(SMOLVLM))[1]
    assert 2048 < len(plan.data.train[0].ids) <= plan.recipe.max_length <= 8192
    assert not plan.data.train[0].cut


@pytest.mark.parametrize("typed", ["<start_of_image>", "<image_soft_token>"])
def test_an_image_token_in_a_rows_text_is_refused(prepare, wrapper, typed):
    report, _ = prepare([{"prompt": f"what is {typed}", "completion": "old"}], model__name=wrapper("gemma3"))
    assert f"line 1: its text spells out {typed}, which this model keeps for images" in report.errors[0].message


def test_a_template_that_drops_images_is_refused(prepare, wrapper, tmp_path):
    template = PARTS_ONLY.replace("<image>\n", "{{ '<image>' if loop.first }}")
    report, _ = prepare(image_chats(tmp_path, 1, images=[2]), model__name=wrapper(), model__chat_template=template)
    assert "for 2 images" in report.errors[0].message


def test_a_text_model_refuses_images_and_offers_the_text_alone(prepare, tmp_path):
    rows = image_chats(tmp_path, 3, images=[0, 1, 0])
    (error,) = prepare(rows, data__skip_bad_rows=True)[0].errors
    assert "line 2: it has images, and this model cannot be trained on them: it takes text alone" in error.message
    assert error.fix == ("data.columns.images=none",)
    report, plan = prepare(rows, data__columns__images="none")
    assert len(plan.data.train) == 3
    assert "line 2: data.columns.images is none, so the images are left out" in warnings_of(report)


def test_the_split_keeps_one_image_and_prompt_on_one_side(prepare, wrapper, tmp_path):
    for number in range(10):
        drawn(number, (48, 48)).save(tmp_path / f"{number}.png")
    rows = [{"prompt": "what", "completion": word, "image": f"{n}.png"} for n in range(10) for word in ("red", "old")]
    data = prepare(rows, model__name=wrapper(), data__eval_fraction=0.3)[1].data
    trained, held = (
        {bytes(each[at].images[0].data) for at in range(len(each))} for each in (data.train, data.held_out)
    )
    assert (len(trained), len(held)) == (7, 3)


def test_a_run_keeps_its_own_images_under_its_seal(prepare, wrapper, workspace, tmp_path, cache):
    (folder := tmp_path / "set").mkdir()
    rows = image_chats(folder, 3, images=[1])
    originals = [(folder / row["images"][0]).read_bytes() for row in rows]
    run = create_run(workspace.runs_dir, prepare(tiny.write_jsonl(folder / "a.jsonl", rows), model__name=wrapper())[1])
    run.update_state(status="stopped")
    drawn(9).save(folder / rows[0]["images"][0])
    assert changed_data(run, run.spec(), cache) == []
    shutil.rmtree(folder)
    kept = TokenRows.open(run.data("train"))
    assert [bytes(kept[at].images[0].data) for at in range(3)] == originals
    with (run.data("train") / "image_bytes.bin").open("r+b") as file:
        file.write(b"?")
    assert "is damaged" in changed_data(run, run.spec(), cache)[0].message
