"""A step's rows, against what the model received in that step and against the lines of the data's files."""

import json
import random
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer

from support import images, labelling, tiny
from support.batched import Launch
from support.commands import command
from trainwright.backend import InputError, RunNotFoundError, Workspace, workers
from trainwright.backend.store.run_folder import RunFolder

GARBAGE = "Zq#9@ XJ%7 ~~K}| 0x^F &&Q? $$W; ZZ@8"
GARBAGE_LINE = 58
TASKS = ("mixture", "packed", "in order", "mlm", "classify", "regress", "tag", "seq2seq", "dpo", "kto", "images")


def numbered(count, seed):
    rng = random.Random(seed)
    return [{"prompt": f"{number} {tiny.sentence(rng)}", "completion": tiny.sentence(rng)} for number in range(count)]


def write_mixture(folder):
    """Two files of one name, and an archive of two. There are blank, bad, dropped and truncated rows."""
    for name in "ab":
        (folder / name).mkdir()
    lines = [json.dumps(row) for row in numbered(14, 1)]
    lines[2:2] = ["", "{broken", json.dumps({"prompt": "red " * 90, "completion": "lost"})]
    lines.append(json.dumps({"prompt": "long", "completion": "old stone " * 60}))
    (folder / "a/train.jsonl").write_text("\n".join(lines))
    tiny.write_jsonl(folder / "b/train.jsonl", numbered(5, 2))
    with zipfile.ZipFile(folder / "more.zip", "w") as archive:
        for seed in (3, 4):
            archive.write(tiny.write_jsonl(folder / f"part-{seed}.jsonl", numbered(3, seed)), f"part-{seed}.jsonl")
    return [str(folder / "a/train.jsonl"), str(folder / "more.zip"), {"path": f"{folder}/b/train.jsonl", "weight": 2.7}]


@pytest.fixture(scope="module")
def site(tmp_path_factory, model, config, cache):
    folder = tmp_path_factory.mktemp("step-rows")
    workspace, rng = Workspace(folder / "runs"), random.Random(0)
    one, two, runs = Launch(workspace, 1), Launch(workspace, 2), {}
    common = config | {"train.epochs": 2, "data.eval_fraction": 0.15, "compute.micro_batch_tokens": 96}
    common |= {"compute.kernels": "none"}

    def saved(name, rows):
        return str(tiny.write_jsonl(folder / f"{name}.jsonl", rows))

    def add(name, launch, task, data, architecture="llama", **changes):
        settings = {"task": task, "model.name": str(model(architecture, task)), "data.train": data}
        settings |= {key.replace("__", "."): value for key, value in changes.items()}
        runs[name] = launch.add(common | settings, "recording")

    texts = saved("texts", [{"text": f"{number} {tiny.sentence(rng)}"} for number in range(30)])
    pairs, labelled = saved("pairs", tiny.pairs(11)), saved("labelled", labelling.rows(11))
    mixed = {"data__skip_bad_rows": True, "data__max_length": 64, "checkpoint__every_steps": 5, "checkpoint__keep": 9}
    add("mixture", two, "sft", write_mixture(folder), **mixed)
    add("packed", two, "pretrain", texts, data__packing=True, data__max_length=40)
    add("in order", one, "pretrain", texts, data__shuffle=False, train__batch_size=7)
    add("mlm", two, "mlm", texts, "bert", train__batch_size=16)
    add("classify", one, "classify", labelled, "bert", data__columns={"text": "first", "label": "mood"})
    add("regress", one, "regress", labelled, "bert", data__columns={"text": "first", "label": "amount"})
    add("tag", one, "tag", labelled, "bert", data__columns={"text": "parts", "label": "marks"})
    add("seq2seq", one, "seq2seq", saved("sources", numbered(11, 5)), "t5")
    add("dpo", one, "dpo", pairs)
    add("kto", one, "kto", pairs)
    with images.processors_in_this_process():
        seeing = {"model.name": str(images.make_wrapper(folder / "llava", "llava")), "compute.micro_batch_tokens": 512}
        seeing |= {"data.train": saved("images", images.image_chats(folder, 6)), "train.epochs": 1}
        runs["images"] = one.add(images.described(common | seeing, cache), "recording")
    planted = [row | {"completion": "the red bird sings"} for row in numbered(120, 6)]
    planted[GARBAGE_LINE - 1]["completion"] = GARBAGE
    add("planted", one, "sft", saved("planted", planted), data__eval_fraction=0, train__learning_rate=0.02)
    runs["own steps"] = one.add(common | {"train.epochs": 1}, "own steps")
    two.run()
    runs["resumed"] = one.add_resumed(runs["mixture"], 5, sabotage="recording")
    one.run()
    return SimpleNamespace(workspace=workspace, runs=runs, folder=folder)


def all_steps(site, name):
    return [site.workspace.rows(site.runs[name].folder.id, each.step) for each in site.runs[name].steps]


def received(run, step):
    """The sequences and targets of all ranks, in the last attempt that trained the step."""
    for attempt in (2, 1):
        files = run.folder.path.glob(f"received-{attempt}-*.jsonl")
        passes = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        if passes := [each for each in passes if each["step"] == step]:
            return [[item for each in passes for item in each[key]] for key in ("sequences", "targets")]
    raise AssertionError(f"step {step} was not recorded")


def text_of(sequence, marked=False):
    return "".join(piece.text for piece in sequence.pieces if piece.learned or not marked)


def written(row):
    """Its line of the file. The archive's files also lie beside it."""
    return json.loads(Path(row.path).with_name(row.file).read_text().split("\n")[row.line - 1])


@pytest.mark.parametrize("name", [*TASKS, "resumed"])
def test_each_step_has_the_rows_that_the_model_received(site, name):
    run = site.runs[name]
    tokenizer = AutoTokenizer.from_pretrained(run.folder.spec().config.model.name)
    for found, metrics in zip(all_steps(site, name), run.steps, strict=True):
        sequences, targets = received(run, found.step)
        shown = [each for row in found.rows for each in row.sequences]
        inputs = [each for each in shown if each.part != "target"]
        assert sorted(each.length for each in inputs) == sorted(map(len, sequences))
        if name != "images":
            assert sorted(map(text_of, inputs)) == sorted(map(tokenizer.decode, sequences))
        assert (found.loss, found.grad_norm, found.checked, found.notes) == (metrics.loss, metrics.grad_norm, True, [])
        assert found.trained_tokens == (0 if name in ("classify", "regress") else len(targets))
        assert found.trained_tokens == sum(row.trained_tokens for row in found.rows) == sum(s.learned for s in shown)
        tags, labels = (
            [piece.tag for each in shown for piece in each.pieces if piece.tag],
            run.folder.spec().data.labels,
        )
        if name == "mlm":
            assert sorted(tags) == sorted(tokenizer.decode([each]) for each in targets)
        elif name in ("tag", "classify"):
            assert sorted(tags or [each.label for each in shown]) == sorted(labels[each] for each in targets)
        elif name == "regress":
            assert sorted(float(each.label) for each in shown) == pytest.approx(sorted(np.ravel(targets)))
        else:
            assert sorted("".join(text_of(each, marked=True) for each in shown)) == sorted(tokenizer.decode(targets))


def test_each_row_of_a_mixture_is_at_its_line_of_its_own_file(site):
    steps = all_steps(site, "resumed")
    epochs = [[row for found in steps if found.epoch == epoch for row in found.rows] for epoch in (1, 2)]
    assert len(epochs[0]) == len(epochs[1]) == site.runs["resumed"].folder.spec().data.train_rows
    assert steps[-1].total_rows == len(epochs[0]) % 4 > 0, "the epoch must end short"
    for row in epochs[0] + epochs[1]:
        (sequence,), source = row.sequences, written(row)
        assert f"user\n{source['prompt']}<|end|>" in text_of(sequence)
        assert row.truncated == (source["prompt"] == "long")
        assert row.truncated or text_of(sequence, marked=True) == source["completion"] + "<|end|>"
    places = Counter(row.place for row in epochs[0])
    times = {
        name: {count for place, count in places.items() if place.startswith(name)} for name in ("a/", "b/", "part")
    }
    assert times == {"a/": {1}, "b/": {2, 3}, "part": {1}}
    assert "a/train.jsonl, line 18" in places
    assert {Path(row.path).name for row in epochs[0] if row.file.startswith("part")} == {"more.zip"}


def test_pairs_thumbs_and_images_are_named(site):
    for row in all_steps(site, "dpo")[0].rows:
        replies = {each.part: text_of(each, marked=True) for each in row.sequences}
        assert replies == {side: written(row)[side] + "<|end|>" for side in ("chosen", "rejected")}
    for row in (row for found in all_steps(site, "kto") for row in found.rows):
        assert row.sequences[0].label == ("wanted" if written(row)["label"] else "unwanted")
    run = site.runs["images"].folder.id
    plain, pictured = (site.workspace.rows(run, 1, thumbnails=asked).rows for asked in (False, True))
    for rows, start in ((plain, ""), (pictured, "data:image/")):
        pieces = [[piece for piece in row.sequences[0].pieces if piece.image] for row in rows]
        assert list(map(len, pieces)) == [len(written(row).get("images", ())) for row in rows]
        assert {(piece.text[:6], piece.image.thumbnail[:11]) for each in pieces for piece in each} == {
            ("[image", start)
        }


def test_a_loss_spike_leads_to_the_line_of_a_planted_row(site):
    run = site.runs["planted"]
    spike = max(run.steps[30:], key=lambda each: each.loss).step
    found = command(site.workspace, "rows", run.folder.id, spike, "--order", "rare", "--json")
    assert (found["epoch"], found["rows"][0]["place"]) == (2, f"planted.jsonl, line {GARBAGE_LINE}")
    printed = command(site.workspace, "rows", run.folder.id, spike, "--order", "rare", "--limit", 1)
    assert f"planted.jsonl, line {GARBAGE_LINE}: " in printed and f"⟦{GARBAGE}<|end|>⟧" in printed
    assert "3 other rows are not shown" in printed


def test_pages_in_any_order_add_up_to_the_step(site):
    run = site.runs["mixture"].folder.id
    whole = next(found for found in all_steps(site, "mixture") if found.truncated_rows)
    keys = {
        "longest": lambda row: -row.tokens,
        "trained": lambda row: (-row.trained_tokens, -row.tokens),
        "truncated": lambda row: (not row.truncated, -row.tokens),
        "file": lambda row: (("a/", "pa", "b/").index(row.place[:2]), row.file, row.line),
    }
    for order, key in keys.items():
        pages = [site.workspace.rows(run, whole.step, order=order, start=start, limit=3) for start in (0, 3, 6)]
        assert [row for page in pages for row in page.rows] == sorted(whole.rows, key=key)
        assert {(page.total_rows, page.tokens) for page in pages} == {(whole.total_rows, whole.tokens)}


def test_it_needs_neither_torch_nor_the_cache(site, tmp_path):
    code = "import sys; from trainwright.backend import Workspace; found = Workspace(sys.argv[1]).rows(sys.argv[2], 2)"
    code += "; assert found.rows and 'torch' not in sys.modules"
    empty = ["env", f"TRAINWRIGHT_CACHE={tmp_path}"]
    subprocess.run(
        [*empty, sys.executable, "-c", code, site.workspace.runs_dir, site.runs["mlm"].folder.id], check=True
    )


def test_going_between_compared_runs_reads_their_tokenizer_once(site, monkeypatch):
    asked, ask = [], workers.ask
    monkeypatch.setattr(workers, "ask", lambda *words: asked.append(words) or ask(*words))
    for name in ("packed", "in order", "dpo") * 2:
        assert site.workspace.rows(site.runs[name].folder.id, 1).rows
    assert len(asked) <= 1


def test_what_was_not_trained_or_not_planned_is_refused(site):
    run = site.runs["in order"]
    for step in (0, 9, 10**400):
        with pytest.raises(RunNotFoundError, match="Choose one from 1 to 8"):
            site.workspace.rows(run.folder.id, step)
    for wrong in ({"step": "3"}, {"step": 1, "order": "odd"}, {"step": 1, "start": -1}, {"step": 1, "limit": 0.5}):
        with pytest.raises(InputError, match=f"^{[*wrong][-1]}: must be"):
            site.workspace.rows(run.folder.id, **wrong)
    with pytest.raises(InputError, match=r"trained on 14 tokens, but .* makes its own data"):
        site.workspace.rows(site.runs["own steps"].folder.id, 1)


@pytest.fixture
def copy(site, workspace):
    run = site.runs["in order"].folder
    return RunFolder(shutil.copytree(run.path, workspace.runs_dir / run.id))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("data/train", shutil.rmtree, "train: is missing"),
        ("data/train/ids.bin", Path.unlink, r"ids\.bin: is missing"),
        ("data/train/ids.bin", lambda file: file.write_bytes(file.read_bytes()[::-1]), r"ids\.bin: is damaged"),
        ("data/train/selection.npy", Path.unlink, r"selection\.npy: is missing"),
        ("data/train/selection.npy", lambda file: np.save(file, np.arange(20)), "does not hold the rows that the run"),
        ("data/train/selection.npy", lambda file: file.write_bytes(b""), "train: is damaged"),
        ("data/train/selection.npy", lambda file: np.save(file, np.load(file)[::-1]), "the rows planned for it have"),
        ("base/tokenizer/tokenizer.json", lambda file: file.write_text("{"), r"tokenizer\.json: could not be read"),
    ],
)
def test_a_damaged_run_never_shows_other_rows(workspace, copy, name, change, message):
    assert workspace.rows(copy.id, 1).rows
    change(copy.path / name)
    with pytest.raises(InputError, match=message):
        workspace.rows(copy.id, 1)


def test_changed_data_and_lost_metrics_are_noted_beside_the_same_rows(site, workspace, copy):
    before, file = workspace.rows(copy.id, 2), site.folder / "texts.jsonl"
    content = file.read_bytes()
    try:
        for change, words in (
            (lambda: file.write_bytes(b"\n" + content), "has changed"),
            (file.unlink, "has been mov"),
        ):
            change()
            found = workspace.rows(copy.id, 2)
            assert found.rows == before.rows
            assert [str(note).startswith(f"{file}: {words}") for note in found.notes] == [True]
    finally:
        file.write_bytes(content)
    copy.events_file.unlink()
    found = workspace.rows(copy.id, 2)
    assert (found.rows, found.checked, found.loss) == (before.rows, False, None)
    assert "could not be checked" in found.notes[0].message
