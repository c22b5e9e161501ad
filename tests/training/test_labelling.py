"""Pairs, several labels, scores, tags, heads that a base already has, and targets that begin with their language."""

import functools
import json
import shutil
import threading
from operator import call
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from scipy import stats
from seqeval import metrics as seqeval
from sklearn import metrics as sklearn
from starlette.datastructures import QueryParams
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from support import labelling, tiny
from support.batched import Launch
from support.jobs import without_processes
from support.labelling import MOODS, TAGS, with_head, with_languages, word_pieces
from support.stock import by_its_card
from trainwright.backend import Workspace
from trainwright.backend.checkpoints.card import export_card
from trainwright.backend.checkpoints.manifest import read_manifest
from trainwright.backend.checkpoints.outputs import read_recorded, write_recorded
from trainwright.backend.core.device import Group
from trainwright.backend.core.tasks.classify import ClassifyTask
from trainwright.backend.core.tasks.evaluation import evaluate
from trainwright.backend.core.workers.playground import Answerer
from trainwright.backend.data.schemas.tags import in_iobes
from trainwright.backend.manager.jobs import playground
from trainwright.webui.pages.run import page as run_page

ROWS, HELD_OUT = labelling.rows(16), labelling.rows(21, seed=1)
THINGS = ["bird", "river", "sings"]
STEPS, BATCH, RATE, LENGTH = 4, 4, 3e-3, 24
TAGGER = "TokenClassification"
LORA = {"lora.rank": 4}
# Each starts from a base with its head, so that stock transformers can start from the same weights.
KINDS = {
    "pairs": ("classify", with_head(*MOODS), {"text": "first", "text_pair": "second", "label": "mood"}),
    "several": ("classify", with_head(*THINGS), {"text": "first", "label": "things"}),
    "regress": ("regress", with_head("length"), {"text": "first", "text_pair": "second", "label": "amount"}),
    "tag": ("tag", with_head(*TAGS, kind=TAGGER), {"text": "parts", "label": "marks"}),
}
NEW_HEADS = {
    "pairs": with_head("a", "b", "c"),
    "several": with_head("a", "b", "c"),
    "regress": with_head("a", kind=TAGGER),
    "tag": with_head("a", "b", "c", "d", kind=TAGGER),
}
# By task, architecture and what else is set. The tokenizer class of qwen2 adds a token to those of its base.
ON_DECODERS = {
    "classifier": ("classify", "llama", {"data.columns": {"text": "first", "label": "mood"}}),
    "4-bit": ("classify", "llama", {"data.columns": {"text": "first", "label": "mood"}, "model.quantize": "4bit"}),
    "grown": ("regress", "qwen2", {"data.columns": {"text": "first", "label": "amount"}}),
    "reward": ("reward", "gpt2", {"data.max_length": 64}),
    "tagger": ("tag", "llama", {"data.columns": {"text": "parts", "label": "marks"}}),
}
LANGUAGES = {"Nllb": ("eng_Latn", "deu_Latn"), "MBart": ("en_XX", "de_DE")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("labelling")
    workspace = Workspace(folder / "runs")
    one, two = (Launch(workspace, count, cpu=True) for count in (1, 2))
    base = {
        "data.train": tiny.write_jsonl(folder / "train.jsonl", ROWS),
        "data.eval": tiny.write_jsonl(folder / "held-out.jsonl", HELD_OUT),
        "data.shuffle": False,
        "data.max_length": LENGTH,
        "train": {"steps": STEPS, "batch_size": BATCH, "learning_rate": RATE, "schedule": "constant"}
        | {"optimizer": "sgd", "max_grad_norm": 1e9},
        "eval.every_steps": 2,
        "compute.precision": "fp32",
    }

    def config(kind, prepare=None):
        task, own, columns = KINDS[kind]
        return base | {"task": task, "model.name": model("bert", task, prepare or own), "data.columns": columns}

    def on_decoder(task, architecture, settings):
        own = {"pad_token_id": None, "vocab_size": len(tiny.make_tokenizer())}
        if "model.quantize" in settings:  # On some CPUs, stock bitsandbytes misreads rows that end inside a block.
            own |= {"hidden_size": 64, "intermediate_size": 128}
        pairs = {
            f"data.{split}": tiny.write_jsonl(folder / f"pairs-{split}.jsonl", tiny.pairs(16, seed))
            for seed, split in enumerate(("train", "eval") if task == "reward" else ())
        }
        return base | LORA | {"task": task, "model.name": model(architecture, task, **own)} | pairs | settings

    sharded = {"compute": {"strategy": "fsdp", "micro_batch_tokens": 30, "activation_checkpointing": True}}
    still = {"train.steps": 1, "train.learning_rate": 0}
    runs = SimpleNamespace(
        workspace=workspace,
        bases={kind: config(kind)["model.name"] for kind in KINDS},
        sharded={kind: two.add(config(kind) | sharded) for kind in KINDS},
        lora={kind: one.add(config(kind) | LORA) for kind in KINDS},
        new={kind: one.add(config(kind, NEW_HEADS[kind]) | still) for kind in ("pairs", "tag")},
        new_lora=one.add(config("several", NEW_HEADS["several"]) | still | LORA),
        decoders={kind: one.add(on_decoder(*each) | {"train.steps": 1}) for kind, each in ON_DECODERS.items()},
        from_nothing=one.add(config("regress", word_pieces) | still),
        translators={
            kind: one.add(
                base
                | {"task": "seq2seq", "model.name": model("bart", "seq2seq", with_languages(kind, *languages))}
                | {"data.columns": {"source": "first", "target": "mood"}, "train.steps": 1, "eval.samples": 1}
                | (LORA if kind == "Nllb" else {})
            )
            for kind, languages in LANGUAGES.items()
        },
    )
    two.run()
    runs.resumed = {kind: one.add_resumed(runs.sharded[kind], 2, ["compute.strategy=ddp"]) for kind in KINDS}
    one.run()
    return runs


def stock_batch(kind, tokenizer, rows):
    """As transformers' own examples make it."""
    options = {"truncation": True, "max_length": LENGTH, "padding": True, "return_tensors": "pt"}
    firsts, seconds = [row["first"] for row in rows], [row["second"] for row in rows]
    if kind == "tag":
        batch = tokenizer([row["parts"] for row in rows], is_split_into_words=True, **options)
        labels = torch.full_like(batch.input_ids, -100)
        for number, row in enumerate(rows):
            for word in set(words := batch.word_ids(number)) - {None}:
                labels[number, words.index(word)] = TAGS.index(row["marks"][word])
        return {**batch, "labels": labels}
    if kind == "several":
        flags = [[float(thing in row["things"]) for thing in THINGS] for row in rows]
        return {**tokenizer(firsts, **options), "labels": torch.tensor(flags)}
    labels = [row["amount"] if kind == "regress" else MOODS.index(row["mood"]) for row in rows]
    return {**tokenizer(firsts, seconds, **options), "labels": torch.tensor(labels)}


@functools.cache
def stock_losses(kind, folder):
    name = f"AutoModelFor{TAGGER if kind == 'tag' else 'SequenceClassification'}"
    model, tokenizer = getattr(transformers, name).from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for start in range(0, STEPS * BATCH, BATCH):
        loss = model(**stock_batch(kind, tokenizer, ROWS[start : start + BATCH])).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("kind", KINDS)
def test_the_loss_is_the_stock_models_on_two_ranks_after_a_resume_and_with_lora(runs, kind):
    expected = stock_losses(kind, runs.bases[kind])
    assert runs.sharded[kind].losses == pytest.approx(expected, abs=1e-5)
    assert runs.resumed[kind].losses == pytest.approx(expected, abs=1e-5)
    assert runs.lora[kind].losses[0] == pytest.approx(expected[0], abs=1e-5)
    assert runs.lora[kind].ran["head"] == runs.resumed[kind].ran["head"] == "kept"


def independent_scores(kind, logits, labels):
    if kind == "regress":
        found = logits[:, 0]
        return {
            "spearman": stats.spearmanr(found, labels).statistic,
            "pearson": stats.pearsonr(found, labels).statistic,
            "mae": sklearn.mean_absolute_error(labels, found),
        }
    if kind == "tag":
        true, found = (
            [[TAGS[tag] for tag in row[wanted >= 0]] for row, wanted in zip(side, labels, strict=True)]
            for side in (labels, logits.argmax(2))
        )
        names = {"entity_f1": "f1", "entity_precision": "precision", "entity_recall": "recall", "accuracy": "accuracy"}
        return {name: getattr(seqeval, f"{theirs}_score")(true, found) for name, theirs in names.items()}
    found = logits > 0 if kind == "several" else logits.argmax(1)
    averages = ("micro", "macro") if kind == "several" else ("macro",)
    f1 = {f"{average}_f1": sklearn.f1_score(labels, found, average=average) for average in averages}
    return f1 | {"accuracy": sklearn.accuracy_score(labels, found)}


@pytest.mark.parametrize("method", ["sharded", "lora"])
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_cards_code_and_other_libraries_reproduce_the_scores(runs, kind, method):
    run = getattr(runs, method)[kind]
    model, tokenizer = by_its_card(run.model_dir)
    names = {"pairs": MOODS, "several": THINGS, "regress": ["length"], "tag": TAGS}[kind]
    assert model.config.id2label == dict(enumerate(names))
    result = model(**(batch := stock_batch(kind, tokenizer, HELD_OUT)))
    expected = {"loss": result.loss.item()} | independent_scores(kind, result.logits, batch["labels"])
    assert all(expected.values())
    assert run.history.evaluations[-1].scores == pytest.approx(expected, abs=1e-5)


def test_a_head_for_other_labels_is_new_though_it_has_as_many(runs):
    for run in (*runs.new.values(), runs.new_lora):
        (ours,) = [value for name, value in run.weights.items() if name.endswith("classifier.weight")]
        theirs = load_file(f"{run.folder.spec().model.name}/model.safetensors")["classifier.weight"]
        assert ours.shape == theirs.shape
        assert not (ours == theirs).any()
        assert (run.ran["head"], "is for a, b, c" in run.history.observed["head"].note) == ("new", True)
    assert runs.from_nothing.ran["head"] == "new"
    assert by_its_card(runs.from_nothing.model_dir)[0].config.id2label == {0: "score"}


@pytest.mark.parametrize("kind", ["several", "regress", "tag"])
@torch.no_grad()
def test_an_adapter_reloads_and_merges_into_the_same_model(runs, kind, monkeypatch, tmp_path):
    without_processes(monkeypatch)
    run = runs.lora[kind]
    for each in (run, runs.sharded[kind]):
        verdict = runs.workspace.verify(each.folder.id, STEPS, behaviour=True)
        assert [level.outcome for level in verdict.levels] == ["passed"] * 3
    runs.workspace.export(run.folder.id, to=tmp_path / "merged", merge=True)
    (merged, tokenizer), (adapted, _) = by_its_card(tmp_path / "merged"), by_its_card(run.model_dir)
    assert (merged.config.id2label, merged.config.problem_type) == (
        adapted.config.id2label,
        adapted.config.problem_type,
    )
    batch = stock_batch(kind, tokenizer, HELD_OUT)
    torch.testing.assert_close(merged(**batch).loss, adapted(**batch).loss)


@pytest.mark.parametrize("kind", [*KINDS, *ON_DECODERS, "other size"])
@torch.no_grad()
def test_the_cards_autopeft_line_gives_the_trained_head_with_its_labels_and_pad_token(runs, kind):
    run = (runs.lora | runs.decoders | {"other size": runs.new_lora})[kind]
    model, tokenizer = by_its_card(run.model_dir, names := {})
    scores = {"regress": ["length"], "grown": ["score"], "reward": ["reward"]}
    assert "base" not in names and any(name.startswith("AutoPeftModelFor") for name in names)
    assert list(model.config.id2label.values()) == (run.folder.spec().data.labels or scores[kind])
    problems = {"several": "multi_label_classification", "other size": "multi_label_classification"}
    problems |= dict.fromkeys(scores, "regression") | dict.fromkeys(("tag", "tagger"))
    assert model.config.problem_type == problems.get(kind, "single_label_classification")

    # What the live model answered when it was saved.
    probe = read_recorded(run.model_dir).probe
    rows = [model(input_ids=torch.tensor([row])).logits for row in probe.rows]
    found = torch.cat([each.reshape(-1, each.shape[-1]) for each in rows]).logsumexp(-1)
    assert found.tolist() == pytest.approx([values[-1] for values in probe.values], abs=1e-4)
    batch = tokenizer(["the bird", "the red river sings today"], padding=True, return_tensors="pt")
    padded, alone = model(**batch).logits[0], model(**tokenizer("the bird", return_tensors="pt")).logits[0]
    torch.testing.assert_close(padded[: len(alone)], alone, atol=1e-4, rtol=0)
    assert run.folder.spec().model.name not in (run.model_dir / "README.md").read_text()


def test_the_export_of_a_head_from_an_earlier_release_gets_the_same_line(runs, tmp_path):
    run = runs.decoders["classifier"]
    recorded = read_recorded(folder := shutil.copytree(run.model_dir, tmp_path / "model"))
    recorded.loading.problem_type = recorded.loading.base_class = recorded.loading.unused = None
    write_recorded(folder, recorded)
    card = export_card(folder, run.folder.spec(), read_manifest(run.model_dir.parent), False, "")
    (folder / "README.md").write_text(card)
    config = by_its_card(folder)[0].config
    assert (config.problem_type, list(config.id2label.values())) == ("single_label_classification", sorted(MOODS))


@pytest.mark.parametrize("way", ["as saved", "config.json", "subfolder", "adapter_config.json", "auto_mapping", "self"])
def test_peft_still_takes_a_heads_size_from_nothing_in_an_adapters_folder(runs, way, tmp_path):
    """When one of these loads, save adapters that way, and take the arguments out of the card."""
    folder = shutil.copytree(runs.decoders["classifier"].model_dir, tmp_path / "adapter")
    settings, labels = json.loads((file := folder / "adapter_config.json").read_text()), dict(enumerate(MOODS))
    head = {"num_labels": len(labels), "id2label": labels}
    if way in ("config.json", "subfolder", "self"):
        config = transformers.AutoConfig.from_pretrained(settings["base_model_name_or_path"], id2label=labels)
        config.save_pretrained(folder / "base" if way == "subfolder" else folder)
    mapping = {"base_model_class": "LlamaForSequenceClassification", "parent_library": "transformers"}
    settings |= {
        "subfolder": {"subfolder": "base"},
        "adapter_config.json": head,
        "auto_mapping": {"task_type": None, "auto_mapping": mapping | head},
        "self": {"base_model_name_or_path": str(folder)},
    }.get(way, {})
    file.write_text(json.dumps(settings))
    with pytest.raises((RuntimeError, OSError), match="no file named" if way == "self" else "size mismatch"):
        peft.AutoPeftModelForSequenceClassification.from_pretrained(folder)


def test_evaluation_holds_nothing_that_grows_with_the_square_of_the_labels(runs, monkeypatch):
    run, labels = runs.lora["pairs"].folder, [*MOODS, *map(str, range(3997))]
    spec = run.spec()
    spec.data.labels = labels
    network = transformers.AutoModelForSequenceClassification.from_pretrained(
        runs.bases["pairs"], id2label=dict(enumerate(labels)), ignore_mismatched_sizes=True
    )
    monkeypatch.setattr(Group, "sum_in_place", lambda _, tensor: tensor)
    alone = Group(torch.device("cpu"), 0, 1)
    task = ClassifyTask(spec, network, SimpleNamespace(group=alone, evaluating=torch.no_grad, forward=call), None)
    task.open(run, lambda: None)
    with torch.profiler.profile(profile_memory=True) as profile:
        found = evaluate(task, task.validation, 0)
    assert sum(count for _, _, count in found.confusion) == len(HELD_OUT)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < len(labels) ** 2 / 8


def answered(run, prompt):
    updates = []
    Answerer(updates.append).answer(playground._question(run.model_dir.parent, prompt, 4, 0), threading.Event())
    return updates[-1]


@torch.no_grad()
def test_the_playground_answers_as_the_stock_model_does(runs):
    def logits(kind, *texts):
        model, tokenizer = by_its_card(runs.lora[kind].model_dir)
        return model(**tokenizer(*texts, return_tensors="pt")).logits[0]

    chances = logits("pairs", "the bird", "red river").softmax(0)
    last = answered(runs.lora["pairs"], "the bird\n\nred river")
    assert last.answer.startswith(f"{MOODS[chances.argmax()]}: {chances.max():.1%}")
    assert all(mood in last.base_answer for mood in MOODS)
    assert "takes a pair of texts" in answered(runs.lora["pairs"], "the bird").status

    chances = zip(THINGS, logits("several", "the bird").sigmoid(), strict=True)
    lines = answered(runs.lora["several"], "the bird").answer.splitlines()
    assert set(lines) == {f"{thing}: {chance:.1%}" for thing, chance in chances}

    score = answered(runs.lora["regress"], "the bird\n\nred").answer.removeprefix("Score: ")
    assert float(score) == pytest.approx(logits("regress", "the bird", "red").item(), rel=0.01)

    chances = logits("tag", "the bird, red").softmax(1)
    firsts = {"the": chances[1], "bird": chances[2], ",": chances[6], "red": chances[7]}
    lines = [f"{word}: {TAGS[each.argmax()]} ({each.max():.1%})" for word, each in firsts.items()]
    assert answered(runs.lora["tag"], "the bird, red").answer.splitlines() == lines


def test_the_run_page_has_a_line_for_each_label_or_type_of_entity(runs):
    for kind, name in (("several", "river"), ("tag", "PLACE")):
        run = runs.sharded[kind]
        tally = run.history.evaluations[-1].tallies[name]
        true = sum(row["things"].count(name) + row["marks"].count(f"B-{name}") for row in HELD_OUT)
        assert tally.true == true
        page = run_page.view(runs.workspace, QueryParams({"id": run.folder.id, "tab": "labels"}))
        assert f'{name}</td><td data-label="F1">{tally.f1:.1%}' in page


@pytest.mark.parametrize(
    ("tags", "read"),
    [
        ("O B-X L-X U-Y", "O B-X E-X S-Y"),
        ("O B I", "O B-entity I-entity"),
        ("O PER S", "O I-PER I-S"),
        ("NOUN S I", "S-NOUN S-S S-I"),
    ],
)
def test_tags_of_any_scheme_give_entities(tags, read):
    assert in_iobes(tags.split()) == read.split()


@pytest.mark.parametrize("kind", LANGUAGES)
def test_a_translation_is_trained_and_begun_in_the_targets_language(runs, kind, monkeypatch):
    run, language = runs.translators[kind], LANGUAGES[kind][1]
    base = run.folder.spec().model.name
    tokenizer, rows = AutoTokenizer.from_pretrained(base), ROWS[:BATCH]
    sides = {"text": [row["first"] for row in rows], "text_target": [row["mood"] for row in rows]}
    batch = tokenizer(**sides, truncation=True, max_length=LENGTH, padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    assert run.losses[0] == pytest.approx(AutoModelForSeq2SeqLM.from_pretrained(base)(**batch).loss.item(), abs=1e-5)

    model, tokenizer = by_its_card(run.model_dir)
    written = model.generate(**tokenizer("the bird", return_tensors="pt"), max_new_tokens=3)[0]
    start = [language] if kind == "MBart" else ["</s>", language]
    assert tokenizer.convert_ids_to_tokens(written.tolist())[: len(start)] == start

    monkeypatch.setattr(type(tokenizer), "decode", lambda self, ids, **_: " ".join(self.convert_ids_to_tokens(ids)))
    last = answered(run, "the bird")
    assert last.answer.split()[: len(start)] == last.base_answer.split()[: len(start)] == start
