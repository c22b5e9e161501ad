"""`evaluate` against stock transformers and the metrics' own libraries, a row at a time."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu import sentence_chrf
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from sklearn.metrics import accuracy_score, f1_score
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from support import images, labelling, machines, tiny
from support.batched import Launch, Trained
from support.commands import until
from support.damage import set_values
from support.jobs import in_threads
from support.reference import chat_loss, labelled_chat, load_stock
from support.side_processes import side_processes
from support.stock import by_its_card
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.base.lineage import Lineage, record_lineage
from trainwright.backend.core.tasks.generation.answers import Written, prompt_and_reference_text
from trainwright.backend.core.workers import evaluate as evaluating
from trainwright.backend.data.tokenize.tokens import TokenRows
from trainwright.backend.manager.jobs.folder import job_folder
from trainwright.backend.manager.scheduling import leases
from trainwright.backend.scoring.messages import Measured, Part, Request, Side, Weights
from trainwright.backend.store.claims import CPU
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.store.summaries import Stage

LORA = {"lora.rank": 4}
TEST_CHATS, NEW_TOKENS = tiny.chats(14, seed=7), 9
COLUMNS = {
    "classify": {"text": "first", "text_pair": "none", "label": "mood"},
    "several labels": {"text": "first", "text_pair": "none", "label": "things"},
    "regress": {"text": "first", "text_pair": "second", "label": "amount"},
    "tag": {"text": "parts", "label": "marks"},
}


def with_long_rope(folder):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
    limit = {"original_max_position_embeddings": 64}
    set_values(folder / "config.json", rope_parameters=rope | limit | {"factor": 4.0}, **limit)


def greeted(chats):
    greeting = [{"role": "user", "content": "a bird"}, {"role": "assistant", "content": "the river"}]
    return [{"messages": greeting + row["messages"]} for row in chats]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    rows = {"chats": TEST_CHATS, "pairs": tiny.pairs(16), "other pairs": tiny.pairs(11, seed=1)}
    rows |= {"greeted": greeted(tiny.chats(8, seed=3))}
    rows |= {"labelled": labelling.rows(24), "other labelled": labelling.rows(30, seed=1)}
    rows |= {"images": images.image_chats(folder, 8), "text": [{"text": each["prompt"]} for each in tiny.pairs(9, 2)]}
    return {name: tiny.write_jsonl(folder / f"{name}.jsonl", content) for name, content in rows.items()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, model, config, files, cache):
    folder = tmp_path_factory.mktemp("evaluated")
    launch = Launch(Workspace(folder / "runs"), 1, cpu=True)
    short = config | {"train.steps": 4, "train.learning_rate": 2e-2, "eval.every_steps": 4}

    def of(task, name, rows):
        return {"task": task, "model.name": name, "data.train": files[rows], "data.eval": files[f"other {rows}"]}

    def labels(kind, task, prepare=labelling.word_pieces):
        columns = {f"data.columns.{role}": name for role, name in COLUMNS[kind].items()}
        return of(task, model("bert", task, prepare), "labelled") | columns

    sides = {"data.columns.source": "prompt", "data.columns.target": "chosen"}
    wrapper = images.described({"model.name": images.make_wrapper(folder / "wrapper")}, cache)
    begun = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model()), begun).save_pretrained(folder / "adapter")
    headed = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"])
    classifier = AutoModelForSequenceClassification.from_pretrained(model())
    peft.get_peft_model(classifier, headed).save_pretrained(folder / "headed")
    long_rope = model("phi3", prepare=with_long_rope)
    settings = {
        "another head": labels("classify", "classify") | {"model.name": folder / "headed"},
        "greeted": {"model.name": long_rope, "data.train": files["greeted"], "data.eval_fraction": 0},
        "an adapter, further": of("dpo", folder / "adapter", "pairs"),
        "lora": LORA | {"train.steps": 20, "eval.every_steps": 10, "data.eval_fraction": 0.2},
        "whole": {"model.name": model("gpt2"), "data.eval_fraction": 0},
        "4bit": LORA | {"model.name": model(hidden_size=64, intermediate_size=128), "model.quantize": "4bit"},
        "images": LORA | wrapper | {"data.train": files["images"], "data.eval_fraction": 0.4},
        "pretrain": {"task": "pretrain", "model.from_scratch": True, "data.train": files["text"]}
        | {"data.eval_fraction": 0.4},
        "mlm": {"task": "mlm", "model.name": model("bert", "mlm"), "data.train": files["text"]}
        | {"data.eval_fraction": 0.4, "data.split_seed": 5},
        "seq2seq": LORA | of("seq2seq", model("t5", "seq2seq"), "pairs") | sides,
        "classify": LORA | labels("classify", "classify", labelling.with_head(*labelling.MOODS)),
        "several labels": labels("several labels", "classify"),
        "regress": labels("regress", "regress"),
        "tag": labels("tag", "tag"),
        **{task: LORA | of(task, model("llama", task), "pairs") for task in ("dpo", "reward")},
        **{task: of(task, model(), "pairs") for task in ("orpo", "kto")},
    }
    with images.processors_in_this_process():
        runs = {name: launch.add(short | changes) for name, changes in settings.items()}
    launch.run()
    return runs


@pytest.fixture
def run(trained, workspace, in_process):
    def copy(name):
        assert trained[name].failure is None
        source = trained[name].folder
        return Trained(RunFolder(shutil.copytree(source.path, workspace.runs_dir / source.id)))

    return copy


def rows_of(workspace, report, file=0):
    (lines,) = workspace.runs_dir.glob(f"**/evaluations/{report.id}/rows-{file}.jsonl")
    return [json.loads(line) for line in lines.read_text().splitlines()]


def stock_answers(network, folder):
    """Each with whether it was cut off."""
    tokenizer, answers = AutoTokenizer.from_pretrained(folder), []
    for row in TEST_CHATS:
        ids = tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": [1, 3]}
        written = network.generate(input_ids=torch.tensor([ids]), **settings)[0, len(ids) :].tolist()
        answers.append((tokenizer.decode(written, skip_special_tokens=True).strip(), written[-1] not in (1, 3)))
    return answers


@pytest.mark.parametrize("kind", ["lora", "whole"])
def test_the_scores_of_text_are_those_of_stock_transformers_and_the_libraries(workspace, run, files, kind):
    checkpoint = run(kind)
    report = workspace.evaluate(checkpoint.folder.id, files["chats"], max_new_tokens=NEW_TOKENS)
    rows, references = rows_of(workspace, report), [row["messages"][-1]["content"] for row in TEST_CHATS]
    assert [row["reference"] for row in rows] == references
    assert list(report.scores) == ["loss", "perplexity", "exact_match", "rouge_l", "chrf"]
    for side, folder in (("model", checkpoint.model_dir), ("base", checkpoint.folder.spec().model.name)):
        network = load_stock(Path(folder))
        loss, answers = chat_loss(network, folder, TEST_CHATS), stock_answers(network, folder)
        assert [(row[side]["answer"], row[side]["cut_off"]) for row in rows] == answers
        assert getattr(report.files[0].cut_off, side) == sum(is_cut for _, is_cut in answers)
        assert rows[3][side]["scores"]["loss"] == pytest.approx(chat_loss(network, folder, TEST_CHATS[3:4]), abs=1e-5)
        pairs = [(answer, reference) for (answer, _), reference in zip(answers, references, strict=True)]
        wanted = {"loss": loss, "perplexity": math.exp(loss)}
        wanted["chrf"] = sum(sentence_chrf(found, [true]).score for found, true in pairs) / 100 / len(pairs)
        if all(found.isascii() for found, _ in pairs):  # Its own tokenizer drops all other letters.
            scorer = RougeScorer(["rougeL"])
            wanted["rouge_l"] = sum(scorer.score(true, found)["rougeL"].fmeasure for found, true in pairs) / len(pairs)
        assert {name: getattr(report.scores[name], side) for name in wanted} == pytest.approx(wanted, rel=1e-5)
    loss = report.scores["loss"]
    assert loss.interval[0] < loss.difference == loss.model - loss.base < loss.interval[1] < 0
    assert (report.verdict, report.summary[:42]) == ("better", "Better than its base on chats.jsonl: loss ")


@pytest.mark.parametrize(
    "kind",
    [
        *("lora", "4bit", "images", "pretrain", "mlm", "seq2seq", "classify", "several labels", "regress", "tag"),
        *("dpo", "orpo", "kto", "reward", "an adapter, further", "another head"),
    ],
)
def test_on_its_validation_rows_each_task_gets_the_scores_that_training_recorded(workspace, run, kind):
    checkpoint = run(kind)
    first, *_, last = (each.scores for each in checkpoint.history.evaluations)
    limit = int(TokenRows.open(checkpoint.folder.data("eval")).targets.max()) if kind == "seq2seq" else 3
    report = workspace.evaluate(checkpoint.folder.id, max_new_tokens=limit)
    assert {name: report.scores[name].model for name in last} == pytest.approx(last, abs=2e-5)
    if kind in ("pretrain", "several labels", "regress", "tag", "reward", "another head"):
        assert (report.base, report.verdict) == (None, "unclear")
        assert report.warnings[0].startswith("It was scored alone, since ")
        return
    # A tie is half right, or any model would beat the reference that it began as.
    first |= {"reward_accuracy": 0.5} if kind in ("dpo", "kto", "an adapter, further") else {}
    assert {name: report.scores[name].base for name in first} == pytest.approx(first, abs=2e-5)


@torch.no_grad()
def test_the_scores_of_labels_are_those_of_stock_transformers_and_the_libraries(workspace, run, files):
    rows, found = labelling.rows(30, seed=1), {}
    for kind in ("classify", "regress", "tag"):
        checkpoint = run(kind)
        found[kind] = (
            by_its_card(checkpoint.model_dir),
            workspace.evaluate(checkpoint.folder.id, files["other labelled"]),
        )

    (network, tokenizer), report = found["classify"]
    outputs = (network(**tokenizer(row["first"], return_tensors="pt")).logits.argmax() for row in rows)
    predicted, true = [network.config.id2label[int(each)] for each in outputs], [row["mood"] for row in rows]
    assert [row["model"]["answer"] for row in rows_of(workspace, report)] == predicted
    assert (report.metric, report.scores["accuracy"].model) == ("accuracy", accuracy_score(true, predicted))
    assert report.scores["macro_f1"].model == pytest.approx(f1_score(true, predicted, average="macro"))

    (network, tokenizer), report = found["regress"]
    predicted = [float(network(**tokenizer(row["first"], row["second"], return_tensors="pt")).logits) for row in rows]
    for name, measure in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
        wanted = measure(predicted, [row["amount"] for row in rows]).statistic
        assert report.scores[name].model == pytest.approx(wanted, abs=1e-4)

    (network, tokenizer), report = found["tag"]
    predicted = []
    for row in rows:
        encoded = tokenizer(row["parts"], is_split_into_words=True, return_tensors="pt")
        outputs = network(**encoded).logits[0].argmax(1).tolist()
        firsts = [encoded.word_ids().index(word) for word in range(len(row["parts"]))]
        predicted.append([network.config.id2label[outputs[at]] for at in firsts])
    assert report.scores["entity_f1"].model == pytest.approx(entity_f1([row["marks"] for row in rows], predicted))


@torch.no_grad()
def test_the_loss_of_dpo_is_the_papers(workspace, run, files):
    checkpoint = run("dpo")
    network, tokenizer = by_its_card(checkpoint.model_dir)

    def likelihood(row, side):
        turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        ids, labels = (torch.tensor([each]) for each in labelled_chat(tokenizer, {"messages": turns}))
        return -network(input_ids=ids, labels=labels).loss * (labels != -100).sum()

    def margins():
        return torch.stack([likelihood(row, "chosen") - likelihood(row, "rejected") for row in tiny.pairs(11, seed=1)])

    own = margins()
    with network.disable_adapter():
        wanted = -logsigmoid(0.1 * (own - margins())).mean()
    score = workspace.evaluate(checkpoint.folder.id, files["other pairs"], metrics="loss").scores["loss"]
    assert (score.model, score.base) == pytest.approx((float(wanted), math.log(2)), abs=1e-5)


def test_rows_that_were_trained_on_are_counted_and_scored_apart(workspace, run, tmp_path):
    checkpoint, known = run("whole"), tiny.chats(40)
    reworded = [{"messages": [row["messages"][0], {"role": "assistant", "content": "a lamp"}]} for row in known[4:6]]
    # In another shape than the training file's.
    copies = [
        {"prompt": row["messages"][0]["content"], "completion": row["messages"][1]["content"]} for row in known[1:3]
    ]
    mixed = tiny.write_jsonl(tmp_path / "mixed.jsonl", [*known[:3], *reworded, *TEST_CHATS])
    report = workspace.evaluate(
        checkpoint.folder.id, [mixed, tiny.write_jsonl(tmp_path / "copies.jsonl", copies)], metrics=["loss"]
    )
    first, second = report.files
    assert (first.overlap.rows, first.overlap.prompts, second.overlap.rows, first.cut_off) == (3, 5, 2, None)
    assert [row["seen"] for row in rows_of(workspace, report)] == ["row"] * 3 + ["prompt"] * 2 + [None] * 14
    wanted = chat_loss(load_stock(checkpoint.model_dir), checkpoint.model_dir, TEST_CHATS)
    assert first.unseen_scores["loss"].model == pytest.approx(wanted, abs=1e-5)
    assert first.warnings[0].startswith("The training data has 3 of its 19 rows, and the prompt of 2 more, so")
    assert (second.verdict, second.scores["loss"].interval) == ("unclear", None)
    assert second.summary.endswith("a verdict needs 6 distinct prompts, not 2, but every row was trained on.")


def test_chats_that_all_open_with_a_greeting_are_told_apart_by_what_follows(workspace, run, tmp_path):
    known, name = tiny.chats(8, seed=3), run("greeted").folder.id
    reworded = {"messages": [known[1]["messages"][0], {"role": "assistant", "content": "a lamp"}]}
    (folder := tmp_path / "rows").mkdir()
    file = tiny.write_jsonl(folder / "test.jsonl", greeted([known[0], reworded, *TEST_CHATS]))
    (folder / "more.docx").write_text("a bird")
    first, second = workspace.evaluate(name, [file, folder], metrics=["loss"]).files
    assert (first.distinct_prompts, first.overlap.rows, first.overlap.prompts, first.verdict) == (16, 1, 2, "better")
    # The model has LongRoPE, whose hooks must not pile up from file to file.
    assert second.scores == first.scores
    assert second.warnings[-1].startswith("Passed over ") and "more.docx" in second.warnings[-1]


def test_a_run_before_it_that_is_gone_is_named_unless_it_was_only_extended(workspace, run):
    folder, gone = run("lora").folder, Stage(run_id="gone", name="gone", step=4)
    extended = gone.model_copy(update={"run_id": run("whole").folder.id, "inherited_steps": 4})
    unchecked = "Some of what it was trained on is not in this workspace, so no row was checked against that."
    for stages, warnings in (([gone], [unchecked]), ([gone, extended], [])):
        record_lineage(folder, Lineage(original=None, stages=stages))
        assert workspace.evaluate(folder.id, metrics=["loss"]).warnings == warnings


def test_a_verdict_that_rests_on_cut_off_answers_says_so(workspace, run, files, monkeypatch):
    name, limits = run("lora").folder.id, iter([4, 0, 12, 0])

    def right_unless_cut_off(task, data, rows, *_):
        texts, cut = [prompt_and_reference_text(task, data, row) for row in rows], next(limits) + 2
        return [Written(*each, each[1], at < cut, 1) for at, each in enumerate(texts)]

    monkeypatch.setattr(evaluating, "write_answers", right_unless_cut_off)
    few, all_of_them = (workspace.evaluate(name, files["chats"], metrics=["exact_match"]) for _ in range(2))
    assert (few.verdict, few.summary[-21:]) == ("unclear", "which could be noise.")
    assert all_of_them.summary.startswith("Better than its base")
    assert all_of_them.summary.endswith(", but without the rows in which an answer was cut off it is unclear.")


def test_chats_that_two_models_would_truncate_at_different_places_are_left_out(workspace, run, files, model):
    wordy = model(template=tiny.CHATML.replace("{{ m.c", "{{ 'the river ' if m.role == 'user' }}{{ m.c"))
    tokenizer, added = AutoTokenizer.from_pretrained(wordy), {"user": "the river ", "assistant": ""}
    chats = (row["messages"] for row in TEST_CHATS)
    written = ([each | {"content": added[each["role"]] + each["content"]} for each in chat] for chat in chats)
    whole = [row for row in ({"messages": each} for each in written) if len(labelled_chat(tokenizer, row)[0]) <= 40]
    asked = {"against": wordy, "metrics": ["loss"], "overrides": ["data.max_length=40"]}
    (scores,) = workspace.evaluate(run("lora").folder.id, files["chats"], **asked).files
    assert 0 < scores.rows == len(whole) < len(TEST_CHATS)
    assert scores.scores["loss"].base == pytest.approx(chat_loss(load_stock(wordy), wordy, whole), abs=1e-5)
    assert any("would truncate at different places" in each for each in scores.warnings)


@pytest.mark.parametrize(
    ("device", "precision", "is_kept"), [("cpu", "fp32", True), ("cuda", "fp32", False), ("cpu", "bf16", False)]
)
def test_after_making_way_only_scores_that_were_computed_alike_are_kept(tmp_path, device, precision, is_kept):
    part = Part(folder=tmp_path, results=tmp_path / "results", reference=tmp_path / "reference")
    part.results.write_text(Measured(rows=[], device=device, precision=precision).model_dump_json())
    part.reference.touch()
    sides = [Side(name="base", weights=Weights(folder=tmp_path), parts=[part])]
    evaluating.Evaluator(Request(sides=sides, cpu_precision="fp32", gpu_precision="fp16", is_precision_asked=False))
    assert part.results.exists() == part.reference.exists() == is_kept


def test_a_general_file_of_another_kind_shows_what_was_forgotten(workspace, run, files, tmp_path):
    checkpoint, texts = run("whole"), [f"ZQ{number}X #{number * 37} KJV!" for number in range(10)]
    general = tiny.write_jsonl(tmp_path / "general.jsonl", [{"text": text} for text in texts])
    report = workspace.evaluate(
        checkpoint.folder.id, [files["chats"], general, files["chats"]], metrics=["loss", "chrf"], max_new_tokens=2
    )
    network, tokenizer = by_its_card(checkpoint.model_dir)
    ids = torch.tensor([[*tokenizer.encode(texts[0]), tokenizer.convert_tokens_to_ids("</s>")]])
    assert rows_of(workspace, report, 1)[0]["model"]["scores"]["loss"] == pytest.approx(
        network(ids, labels=ids).loss.item(), abs=1e-5
    )
    assert [each.verdict for each in report.files] == ["better", "worse"]
    assert report.summary.endswith("; it is worse on general.jsonl.")
    assert report.files[1].warnings == ["Its rows are not for sft, so they were scored as for pretrain."]


def test_the_sentence_keeps_its_doubts_and_a_mapping_holds_only_where_it_fits(workspace, run, tmp_path):
    name, general = run("whole").folder.id, tmp_path / "general.txt"
    general.write_text("".join(f"ZQ{number}X#{number * 37}KJV!" for number in range(10)))
    rows = [{"asked": row["prompt"], "said": row["chosen"]} for row in tiny.pairs(8, seed=5)]
    both, mapping = [tiny.write_jsonl(tmp_path / "own.jsonl", rows), general], ["data.columns.completion=said"]
    asked = {"metrics": ["exact_match"], "max_new_tokens": 1}
    report = workspace.evaluate(name, both, overrides=[*mapping, "data.columns.prompt=asked"], **asked)
    assert [row["reference"] for row in rows_of(workspace, report)] == [row["said"] for row in rows]
    assert ", but an answer was cut off in " in report.summary
    assert report.files[1].scores["loss"].difference > 0
    assert report.summary.endswith("; it may be worse on general.txt, with too few rows to tell.")
    assert any(each.startswith("Its text makes only 1 row") for each in report.files[1].warnings)
    with pytest.raises(InputError, match='names "aksed"'):
        workspace.evaluate(name, both, overrides=[*mapping, "data.columns.prompt=aksed"], **asked)


def test_exports_other_checkpoints_and_models_from_elsewhere(workspace, run, files, model, tmp_path):
    checkpoint, asked = run("lora"), {"data": files["chats"], "metrics": ["loss"]}
    name, base = checkpoint.folder.id, checkpoint.folder.spec().model.name
    own = workspace.evaluate(name, **asked).scores["loss"]
    earlier = workspace.evaluate(name, step=10, against_step=20, **asked)
    assert (earlier.scores["loss"].base, earlier.base.step) == (own.model, 20)
    wanted = chat_loss(load_stock(checkpoint.folder.checkpoint(10) / "model"), base, TEST_CHATS)
    assert earlier.scores["loss"].model == pytest.approx(wanted, abs=1e-5)
    held_out, recorded = workspace.evaluate(name, against_step=10, metrics=["loss"]), checkpoint.history.evaluations
    assert held_out.scores["loss"].base == pytest.approx(recorded[1].scores["loss"], abs=1e-5)
    assert workspace.evaluate(checkpoint.model_dir.parent, **asked).model.run_id == name

    assert workspace.export(name, tmp_path / "merged", merge=True).ok
    merged = workspace.evaluate(tmp_path / "merged", **asked)
    assert (merged.scores["loss"].model, merged.scores["loss"].base) == pytest.approx((own.model, own.base), abs=1e-5)
    assert merged.files[0].overlap is not None
    # The export's EOS is the token that ends a reply, with which its base has never seen a text end.
    of_run, of_export = (workspace.evaluate(each, files["text"]).scores["loss"] for each in (name, tmp_path / "merged"))
    assert (of_export.model, of_export.base) == pytest.approx((of_run.model, of_run.base), abs=1e-5)
    same = workspace.evaluate(tmp_path / "merged", against=name, **asked)
    assert (same.verdict, same.summary[-28:]) == ("unclear", ", so the two score the same.")

    alone = workspace.evaluate(base, **asked)
    assert (alone.scores["loss"].model, alone.base, alone.files[0].overlap) == (pytest.approx(own.base), None, None)
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, rank_pattern={"v_proj": 2})
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).save_pretrained(tmp_path / "theirs")
    wanted = chat_loss(load_stock(tmp_path / "theirs"), base, TEST_CHATS), own.base
    set_values(tmp_path / "theirs" / "adapter_config.json", base_model_name_or_path="/their/own/disk")
    with pytest.raises(InputError, match=r"model\.base: the adapter's base cannot be used"):
        workspace.evaluate(tmp_path / "theirs", **asked)
    theirs = workspace.evaluate(tmp_path / "theirs", **asked, overrides=[f"model.base={base}"]).scores["loss"]
    assert (theirs.model, theirs.base) == pytest.approx(wanted, abs=1e-5)

    other = workspace.evaluate(name, files["chats"], against=model("qwen2"), max_new_tokens=4)
    assert (other.metric, other.scores["loss"].base, other.scores["loss"].verdict) == ("chrf", None, "unclear")
    with pytest.raises(InputError, match="loss cannot compare models with different tokenizers"):
        workspace.evaluate(name, against=model("qwen2"), **asked)


def test_a_users_function_decides_in_its_own_direction(workspace, run, files, tmp_path, monkeypatch):
    code = "def size(prediction, reference):\n    return len(prediction)\nsize.lower_is_better = True\n"
    (tmp_path / "judge.py").write_text(code + "def broken(prediction, reference):\n    return 1 / 0\n")
    monkeypatch.chdir(tmp_path)
    name, asked = run("lora").folder.id, {"data": files["chats"], "max_new_tokens": NEW_TOKENS, "max_rows": 8}
    report = workspace.evaluate(name, metrics=["judge.py:size"], **asked)
    rows, score = rows_of(workspace, report), report.scores[report.metric]
    assert (len(rows), rows[-1]["place"], score.lower_is_better) == (8, "chats.jsonl, line 14", True)
    assert score.base == pytest.approx(sum(len(row["base"]["answer"]) for row in rows) / 8)
    with pytest.raises(InputError, match=r"judge\.py line 5 raised ZeroDivisionError"):
        workspace.evaluate(name, metrics=["judge.py:broken"], **asked)
    assert "Reading the rows." in job_folder(workspace.runs_dir, workspace.jobs()[0].id).state().said[-1:]
    assert len(workspace.evaluations()) == 1


def test_what_cannot_be_scored_is_refused_with_its_cause(workspace, run, files, tmp_path):
    text, labels, chats = run("whole"), run("classify").folder.id, files["chats"]
    name, odd = text.folder.id, tiny.write_jsonl(tmp_path / "odd.jsonl", [{"first": "a bird", "mood": "cross"}])
    refused = {
        "data: is missing, and the run has no validation rows": (name, {}),
        "data: is missing. Give": (text.folder.spec().model.name, {}),
        "absent.jsonl does not exist": (name, {"data": tmp_path / "absent.jsonl"}),
        "'bleu' is no metric": (name, {"data": chats, "metrics": ["bleu"]}),
        r"Did you mean rouge_l\?": (name, {"data": chats, "metrics": ["rougeL"]}),
        "accuracy is no score of sft": (name, {"data": chats, "metrics": ["accuracy"]}),
        "train.epochs: has no effect": (name, {"data": chats, "overrides": ["train.epochs=2"]}),
        "compute.precision: 'fp8' is not allowed": (name, {"data": chats, "overrides": ["compute.precision=fp8"]}),
        "max_rows: must be a whole number": (name, {"data": chats, "max_rows": 0}),
        "cannot be scored by classify": (name, {"data": chats, "overrides": ["task=classify"]}),
        "against: .* is a model for classify": (name, {"data": chats, "against": labels}),
        "no output for the label 'cross'. Its labels are positive, neutral and negative": (labels, {"data": odd}),
        "cannot change the run's validation rows": (labels, {"overrides": ["data.max_length=8"]}),
        "no such folder, and no such run": ("nothing", {"data": chats}),
    }
    for words, (target, options) in refused.items():
        with pytest.raises(InputError, match=words):
            workspace.evaluate(target, **options)
    with (weights := text.model_dir / "model.safetensors").open("r+b") as file:
        file.seek(weights.stat().st_size - 8)
        file.write(b"damaged!")
    with pytest.raises(InputError, match="is damaged, and was not scored"):
        workspace.evaluate(name, chats, step=4)
    assert workspace.evaluations() == []
    assert not list(workspace.runs_dir.glob(".scratch-*"))


def test_a_real_process_makes_way_for_a_run_and_outlasts_the_checkpoint(workspace, trained, files, monkeypatch):
    source, claimed = trained["lora"], {CPU: "run 7"}
    name = shutil.copytree(source.folder.path, workspace.runs_dir / source.folder.id).name
    in_threads(monkeypatch)
    monkeypatch.setattr(leases, "devices_claimed", lambda _: claimed)
    monkeypatch.setattr(leases, "this_machine", lambda: machines.CPU)
    job, again = (workspace.evaluate_later(name, files["chats"], max_new_tokens=2).id for _ in range(2))
    until(lambda: workspace.job(job).message == "Waiting for run 7, on the CPU.")
    workspace.delete_checkpoint(name, 20)
    claimed.clear()
    (first,) = until(lambda: side_processes("evaluate"))
    claimed[CPU] = "run 8"
    until(lambda: not first.is_running() and workspace.job(job).message == "Waiting for run 8, on the CPU.")
    claimed.clear()
    assert (again, workspace.wait_job(job).status) == (job, "done")
    wanted = chat_loss(load_stock(source.model_dir), source.model_dir, TEST_CHATS)
    assert workspace.evaluation(job).scores["loss"].model == pytest.approx(wanted, abs=1e-5)
