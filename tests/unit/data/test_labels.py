"""Sentence pairs, several labels a row, scores and tags, from a file to tokens; and which head a run gets."""

import csv
import json
import random
from collections import Counter

import datasets
import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from support import labelling, tiny
from support.labelling import MOODS, TAGS, with_head, with_languages, word_pieces
from support.rows import examples_of, warnings_of
from trainwright.backend.data.rows import DataError
from trainwright.backend.data.schemas.labelled import Labelled, Tagged
from trainwright.backend.data.schemas.tags import in_iobes
from trainwright.backend.data.tokenize.vocabulary import Tokens
from trainwright.backend.preflight import models
from trainwright.backend.store.model_description import DESCRIPTION_FILE, read_description


@pytest.fixture
def plan_of(prepare, model):
    def plan_of(rows, task="classify", base=word_pieces, **changes):
        return prepare(rows, task=task, model__name=model("bert", task, base), **changes)

    return plan_of


@pytest.fixture
def file_of(tmp_path):
    return lambda rows: tiny.write_jsonl(tmp_path / "rows.jsonl", rows)


def with_labels(*labels):
    return [{"text": f"red {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("text", "text_pair"),
        ("sentence1", "sentence2"),
        ("premise", "hypothesis"),
        ("question", "sentence"),
        ("question1", "question2"),
        ("text_a", "text_b"),
        ("query", "passage"),
    ],
)
def test_a_pair_is_known_by_its_names_in_any_order(file_of, first, second):
    file = file_of([{"idx": 0, second: "two", "label": "same", first: "one"}])
    assert examples_of(file) == [Labelled("one", "same", "two")]
    assert examples_of(file, text=first, text_pair="none") == [Labelled("one", "same")]
    assert examples_of(file, text=second, text_pair=first) == [Labelled("two", "same", "one")]


def roberta_frame(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, truncation_side="left")
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    tokenizer.save_pretrained(folder)


def no_frame(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("base", [word_pieces, roberta_frame, no_frame])
def test_a_pair_is_framed_and_truncated_as_the_tokenizer_does(plan_of, model, base):
    rng, stock = random.Random(0), AutoTokenizer.from_pretrained(model("bert", "classify", base))
    rows = [
        {"text": tiny.sentence(rng, 1, 9), "text_pair": tiny.sentence(rng, 1, 9), "label": number % 2}
        for number in range(150)
    ]
    for length in (9, 12, 25):
        report, plan = plan_of(rows, base=base, data__max_length=length)
        assert ("nothing between the two texts" in warnings_of(report)) == (base is no_frame)
        for row, ours in zip(rows, plan.data.train, strict=True):
            theirs = stock(row["text"], row["text_pair"], truncation=True, max_length=length)
            assert ours.ids.tolist() == theirs.input_ids
            assert (None if ours.types is None else ours.types.tolist()) == theirs.get("token_type_ids")
        longer = sum(len(stock(row["text"], row["text_pair"]).input_ids) > length for row in rows)
        assert plan.data.summary.rows_cut == longer


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("text_pair.jsonl", "text", "text_pair"), ("question_and_sentence.jsonl", "question", "sentence")],
)
def test_both_halves_of_the_reported_pairs_are_trained_on(plan_of, model, cases, name, first, second):
    stock = AutoTokenizer.from_pretrained(model("bert", "classify", word_pieces))
    rows = map(json.loads, (cases / name).read_text().splitlines())
    trained = plan_of(cases / name)[1].data.train
    assert [row.ids.tolist() for row in trained] == [stock(row[first], row[second]).input_ids for row in rows]


SEVERAL = {
    "lists": ([["a", "b"], ["a"], [], ["c", "a", "c"]], {"a": 3, "b": 1, "c": 1}, 2),
    "numbers": ([[4, 27], [4], [0]], {"4": 2, "27": 1, "0": 1}, 1),
    "written lists": (["['a', 'b']", '["a"]', "['b' 'c']"], {"a": 2, "b": 2, "c": 1}, 2),
    "commas in a list's names": ([["a, b", "c"], ["c"]], {"a, b": 1, "c": 2}, 1),
    "multi-hot": ([[1, 0, 1], [0.0, 0.0, 1.0], [False, False, False]], {"0": 1, "2": 2}, 1),
    "multi-hot as text": (["1,0,1", "0,0,1", "1,1,0"], {"0": 2, "1": 1, "2": 2}, 2),
    "one-hot": ([[1, 0], [0, 1], [0, 1]], {"0": 1, "1": 2}, 0),
    "commas": (["a", "b", "a, b", "b,c", "c"], {"a": 2, "b": 3, "c": 2}, 2),
    "a name with a comma": (["Business, Finance", "Sport"], {"Business, Finance": 1, "Sport": 1}, 0),
    "a hierarchy": (
        ["a, x", "a, y", "b, x", "b, y", "c, x"],
        dict.fromkeys(["a, x", "a, y", "b, x", "b, y", "c, x"], 1),
        0,
    ),
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_labels_are_counted_however_a_row_lists_them(workspace, file_of, plan_of, kind):
    written, counts, several = SEVERAL[kind]
    report = workspace.data(file_of(with_labels(*written)))
    assert (report.task, report.labels, report.rows_with_several_labels) == ("classify", counts, several)
    assert ("data.multi_label" in warnings_of(report)) == (kind in ("commas", "a hierarchy"))
    assert plan_of(with_labels(*written))[0].data.multi_label == bool(several)


def test_the_config_overrules_the_guess_about_commas(plan_of):
    report, _ = plan_of(with_labels("Business, Finance", "Sport"), data__multi_label=True)
    assert (report.data.labels, report.recipe.metric) == (["Business", "Finance", "Sport"], "micro_f1")
    report, _ = plan_of(with_labels(*SEVERAL["commas"][0]), data__multi_label=False)
    assert (len(report.data.labels), report.recipe.metric) == (5, "accuracy")
    assert "multi_label" not in warnings_of(report)


def test_training_and_validation_rows_are_read_in_one_way(plan_of, tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held.jsonl", with_labels("c,a"))
    report, _ = plan_of(with_labels(*SEVERAL["commas"][0]), data__eval=held_out)
    assert report.data.labels == ["a", "b", "c"]


def test_rows_are_held_out_though_no_two_have_the_same_labels(plan_of):
    rows = with_labels(*([first, second] for first in "abcdef" for second in "uvwxyz"))
    assert plan_of(rows, data__eval_fraction=0.25)[0].data.eval_rows == 9


@pytest.mark.parametrize(
    ("labels", "changes", "cause"),
    [
        ([["a", "b"], ["a"]], {"data__multi_label": False}, "it is off, but a row has the labels a, b"),
        ([[1, 0, 0], [0, 1]], {}, "of 2 to 3 items"),
        ([[], []], {}, "no row has a label"),
        (["a", "b"], {"eval__metric": "micro_f1"}, "needs several labels a row"),
        ([0.5, "high"], {"task": "regress"}, 'line 2: "label" holds "high", not a number'),
        ([0.5, "nan"], {"task": "regress"}, "not a number"),
        ([0.5, 1e30], {"task": "regress"}, "would overflow"),
        ([["O"], ["O", "O"]], {"task": "tag"}, 'line 1: "text" has 2 words, but "label" has 1 tags'),
        ([[1, -100]], {"task": "tag"}, "stands for no tag"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(plan_of, labels, changes, cause):
    report, plan = plan_of(with_labels(*labels), **changes)
    assert plan is None
    assert cause in report.errors[0].message


def test_goemotions_has_its_28_labels(workspace, cases):
    file = cases / "public" / "goemotions_dev.tsv"
    report = workspace.data(file, ["data.columns.text=1", "data.columns.label=2"], whole=True)
    with file.open(encoding="utf-8") as lines:
        labels = [row[1].split(",") for row in csv.reader(lines, delimiter="\t")]
    assert report.labels == Counter(label for row in labels for label in row)
    assert (report.rows, len(report.labels), report.rows_with_several_labels) == (5426, 28, 878)


def test_scores_given_to_classify_point_to_regress(workspace, plan_of, cases):
    report, _ = plan_of(cases / "scores.jsonl")
    assert ("task=regress",) in [warning.fix for warning in report.warnings]
    report, plan = plan_of(cases / "scores.jsonl", "regress")
    scores = [json.loads(line)["label"] for line in (cases / "scores.jsonl").read_text().splitlines()]
    assert [row.score for row in plan.data.train] == scores
    assert "regress" not in warnings_of(report)
    assert workspace.data(cases / "scores.jsonl").task == "regress"


@pytest.mark.parametrize(
    ("rows", "task"),
    [
        (with_labels(1, 5, 3), "classify"),
        (with_labels("0.5", "1", "2.5"), "regress"),
        ([{"sentence1": "a", "sentence2": "b", "score": 4}], "regress"),
        ([{"text": "a b", "score": 2.5, "url": "u", "dump": "d", "language": "en"}], "pretrain"),
        ([{"text": "a b", "tags": ["news"]}], "pretrain"),
        ([{"text": "a b", "category": each, "tags": ["news"]} for each in "cd"], "classify"),
        ([{"tokens": ["a", "b"], "ner_tags": ["O", "B-X"]}], "tag"),
        ([{"text": ["a", "b"], "labels": ["O", "B-X"]}], "tag"),
        ([{"text": "a b c", "labels": ["x", "y"]}], "classify"),
        ([{"text": text, "label": "xy"[n % 2]} for n, text in enumerate(["a b", "a b c", *"d" * 40])], "classify"),
        ([{"text": "a " * count, "label": "B-X" + " O" * (count - 1)} for count in (2, 3, 4)], "tag"),
    ],
)
def test_the_values_tell_which_task_the_rows_are_for(workspace, file_of, rows, task):
    report = workspace.data(file_of(rows * 2))
    assert report.task == task
    assert "could be the target" not in warnings_of(report)


def test_a_table_with_no_header_can_have_scores(saved):
    file = saved("bare.tsv", "".join(f"the red bird {number}\t{number / 7:.3f}\n" for number in range(9)))
    assert examples_of(file)[1] == Labelled("the red bird 1", 0.143)


def test_of_several_kinds_of_tag_the_user_chooses(file_of, saved):
    file = file_of([{"tokens": ["a", "b"], "pos_tags": ["DT", "NN"], "ner_tags": ["O", "B-X"]}] * 2)
    with pytest.raises(DataError, match='either "ner_tags" or "pos_tags"'):
        examples_of(file)
    assert examples_of(file, label="pos_tags") == [Tagged(("a", "b"), ("DT", "NN"))] * 2
    assert examples_of(saved("a.csv", "words,tags\nNew York,B-X I-X\n")) == [Tagged(("New", "York"), ("B-X", "I-X"))]


def test_each_tag_is_on_its_words_first_token_and_cut_words_are_counted(plan_of, model):
    rows = [{"tokens": row["parts"], "tags": row["marks"]} for row in labelling.rows(60)]
    rows.append({"tokens": ["bird", "\u200b", "old.stone"], "tags": ["B-BIRD", "O", "B-PLACE"]})
    stock = AutoTokenizer.from_pretrained(model("bert", "tag", word_pieces))
    report, plan = plan_of(rows, "tag", data__max_length=10)
    lost = 0
    for row, ours in zip(rows, plan.data.train, strict=True):
        theirs = stock(row["tokens"], is_split_into_words=True, truncation=True, max_length=10)
        words = sorted(set(theirs.word_ids()) - {None})
        assert ours.ids.tolist() == theirs.input_ids
        assert ours.learned.nonzero()[0].tolist() == [theirs.word_ids().index(word) for word in words]
        assert ours.tags == [row["tags"][word] for word in words]
        lost += len(row["tokens"]) - len(words)
    assert f"data.max_length: {lost} words with tags will be neither trained on nor scored" in warnings_of(report)


def test_a_byte_level_tokenizer_sees_words_as_in_running_text(plan_of, model):
    _, plan = plan_of([{"words": ["the", "river", "Ünal"], "tags": ["O", "B-X", "B-Y"]}] * 2, "tag", base=None)
    stock, row = AutoTokenizer.from_pretrained(model("bert", "tag")), plan.data.train[0]
    assert row.ids.tolist() == stock("the river Ünal").input_ids
    assert stock.convert_ids_to_tokens(row.ids[row.learned].tolist()) == ["t", "Ġr", "Ġ"]


def test_tags_in_parquet_have_their_names_and_show_in_the_preview(workspace, model, tmp_path):
    kinds = {"tokens": datasets.Value("string"), "ner_tags": datasets.ClassLabel(names=list(TAGS))}
    features = datasets.Features({name: datasets.Sequence(kind) for name, kind in kinds.items()})
    rows = {"tokens": [["the", "red", "river"], ["bird", "the"]], "ner_tags": [[0, 1, 2], [3, 0]]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "rows.parquet")
    report = workspace.data(tmp_path / "rows.parquet", [f"model.name={model('bert', 'tag', word_pieces)}"])
    assert report.labels == {"O": 2, "B-PLACE": 1, "I-PLACE": 1, "B-BIRD": 1}
    shown = [(piece.text.strip(), piece.tag) for piece in report.preview[0].pieces]
    assert shown == [("[CLS]", None), ("the", "O"), ("red", "B-PLACE"), ("river", "I-PLACE"), ("[SEP]", None)]
    plain = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"tokens": ["a", "b"], "ner_tags": [0, 1]}] * 2)
    assert "the tags are numbers" in warnings_of(workspace.data(plain))


@pytest.mark.parametrize(
    ("labels", "kept"),
    [
        (sorted(MOODS), True),
        (["Negative", "POSITIVE", "neutral"], True),
        (["negative", "positive"], True),
        ([2, 0, 1], True),
        ([0, 1], False),
        (["bad", "fair", "good"], False),
        (["negative", "mixed", "positive"], False),
        (["Positive", "positive", "neutral"], False),
    ],
    ids=str,
)
def test_a_head_is_kept_only_for_its_own_labels(plan_of, labels, kept):
    report, _ = plan_of(with_labels(*labels), base=with_head(*MOODS))
    assert report.data.outputs.kept == kept
    assert report.data.labels == (list(MOODS) if kept else sorted(map(str, labels)))
    assert report.data.outputs.note.startswith("the base model's own" if kept else "new, since")
    assert ("0 as positive, 1 as neutral, 2 as negative" in warnings_of(report)) == (labels == [2, 0, 1])


def test_a_head_of_another_kind_or_with_no_weights_is_not_kept(plan_of):
    tagger = with_head(*MOODS, kind="TokenClassification")
    assert not plan_of(with_labels(*MOODS), base=tagger)[0].data.outputs.kept
    assert not plan_of(with_labels(*MOODS), base=with_head(*MOODS), model__from_scratch=True)[0].data.outputs.kept
    assert not plan_of(with_labels(0.5, 1), "regress", with_head(*MOODS))[0].data.outputs.kept


@pytest.mark.parametrize(
    "languages", [("Nllb", "eng_Latn", "deu_Latn"), ("MBart", "en_XX", "de_DE"), ("MBart50", "en_XX", "de_DE")]
)
def test_a_target_is_framed_as_a_target(prepare, model, languages):
    folder = model("bart", "seq2seq", with_languages(*languages))
    rows = [{"source": "a red", "target": "the old stone bird"}, {"source": "the old stone bird", "target": "a red"}]
    report, plan = prepare(rows, task="seq2seq", model__name=folder, data__max_length=12)
    stock = AutoTokenizer.from_pretrained(folder)
    for row, ours in zip(rows, plan.data.train, strict=True):
        theirs = stock(row["source"], text_target=row["target"], truncation=True, max_length=12)
        assert [each.ids.tolist() for each in ours.sequences()] == [theirs.input_ids, theirs.labels]
        assert stock.convert_tokens_to_ids(languages[2]) in theirs.labels
    assert (report.data.rows_cut, "tgt_lang" in warnings_of(report)) == (2, False)


def test_a_tokenizer_with_no_target_language_is_pointed_out(prepare, model):
    folder = model("bart", "seq2seq", with_languages("Nllb", "eng_Latn", None))
    report, _ = prepare([{"source": "a", "target": "b"}], task="seq2seq", model__name=folder)
    assert "targets are marked as eng_Latn" in warnings_of(report)


def test_an_earlier_description_is_not_reused_but_still_opens(plan_of, cache, monkeypatch, tmp_path):
    _, plan = plan_of(with_labels("a", "b"))
    monkeypatch.setattr(models, "DESCRIPTION_VERSION", 1)
    assert models.description_folder(plan.source, plan.config, cache) != plan.model_folder
    facts = json.loads((plan.model_folder / DESCRIPTION_FILE).read_text())
    added = ("head_labels", "token_types", "truncates_left", "target_frame", "assumed_language")
    (tmp_path / DESCRIPTION_FILE).write_text(json.dumps({key: facts[key] for key in facts if key not in added}))
    assert Tokens(plan.model_folder, read_description(tmp_path)).target_frame == ([0], [2])


def test_a_second_text_is_not_guessed_beside_a_named_text_or_from_a_note(file_of):
    asked = file_of([{"question": "red", "answer": "old", "category": "a"}])
    assert examples_of(asked, "classify", text="question", label="category") == [Labelled("red", "a")]
    for queries in (["NO_QUERY"] * 3, ["lamp", None, "stone"]):
        rows = [{"text": "red", "label": "a", "query": query} for query in queries]
        assert examples_of(file_of(rows), "classify") == [Labelled("red", "a")] * 3


@pytest.mark.parametrize("odd", [[0, -1, 1, 0], [2, 3]])
def test_multi_hot_rows_among_others_are_refused(plan_of, odd):
    report, _ = plan_of(with_labels([0, 0, 1, 1], [1, 0, 0, 0], odd))
    assert "looks multi-hot" in report.errors[0].message


def test_flags_may_be_decimals_in_a_text(plan_of):
    report, _ = plan_of(with_labels("0.0,1.0,1.0", "1.0,0.0,0.0"), data__multi_label=True)
    assert report.data.labels == ["0", "1", "2"]


def test_a_word_that_is_never_a_label_alone_belongs_to_a_name(plan_of):
    labels = [answer + how for answer in ("Maybe", "No", "Yes") for how in ("", ", partly")]
    assert plan_of(with_labels(*labels))[0].data.labels == labels


@pytest.mark.parametrize(("labels", "warned"), [((0, 1, 2, -1), True), (("a", "b", "-"), True), ((-1, 0, 1), False)])
def test_a_mark_for_no_label_is_pointed_out(plan_of, labels, warned):
    assert ("is trained as a class" in warnings_of(plan_of(with_labels(*labels))[0])) == warned


def test_a_tag_with_no_prefix_leaves_the_others_their_entities(plan_of):
    assert in_iobes(["B-PER", "M-PER", "E-PER", "O", "[PAD]"]) == ["B-PER", "I-PER", "E-PER", "O", "O"]
    report, _ = plan_of([{"tokens": ["red", "old", "lamp"], "tags": ["B-PER", "X", "O"]}], "tag")
    assert "entity F1 counts X as O" in warnings_of(report)


@pytest.mark.parametrize("tags", ["0 -100", ["O", "\ud800"]])
def test_what_can_be_no_tag_is_refused(saved, tags):
    rows = [json.dumps({"tokens": ["red", "old"], "tags": tags})] * 2
    with pytest.raises(DataError, match=r"below 0|half of a Unicode"):
        examples_of(saved("a.jsonl", "\n".join(rows)), "tag")
