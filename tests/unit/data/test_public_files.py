"""Public data sets as their makers published them. They are not in the repository: see the `public_data` fixture."""

import csv
import json

import pytest
from transformers import AutoTokenizer

from support.rows import examples_of, said, warnings_of
from trainwright.backend import InputError
from trainwright.backend.data.schemas.labelled import Labelled

FILES = {
    "alpaca_instructions.json": (1100, "instruction", "sft"),
    "banking77_test.csv": (3080, "text with a label", "classify"),
    "banking77_train.csv": (10_003, "text with a label", "classify"),
    "dolly_1000.jsonl": (1000, "instruction", "sft"),
    "dolly_native.json": (1402, "instruction", "sft"),
    "gsm8k_test.jsonl": (1319, "question/answer", "sft"),
    "gsm8k_test.parquet": (1319, "question/answer", "sft"),
    "imdb_quoted.tsv": (245, "text with a label", "classify"),
    "kto_messages.json": (300, "thumbs up/down", "kto"),
    "openai_dpo.jsonl": (284, "preference pairs", "dpo"),
    "openai_tool_calls.jsonl": (86, "messages", "sft"),
    "openai_toy_chat.jsonl": (5, "messages", "sft"),
    "preference_sharegpt.json": (100, "preference pairs", "dpo"),
    "preference_strings.json": (1100, "preference pairs", "dpo"),
    "prompt_completion_train.jsonl": (1800, "prompt/completion", "sft"),
    "prompt_completion_valid.jsonl": (144, "prompt/completion", "sft"),
    "sharegpt_plain.json": (500, "ShareGPT", "sft"),
    "sharegpt_tools.json": (300, "ShareGPT", "sft"),
    "sms_spam_noheader.tsv": (5574, "text with a label", "classify"),
    "summarisation_scitldr.jsonl": (619, "source/target", "seq2seq"),
    "text_wikisql.jsonl": (1000, "text", "pretrain"),
    "tinyshakespeare.txt": (40_000, "text", "pretrain"),
    "translation_en_ro.jsonl": (10, "source/target", "seq2seq"),
    "wikitext2_valid.txt": (3760, "text", "pretrain"),
}


@pytest.fixture
def report(workspace, public_data):
    return lambda name, *overrides: workspace.data(public_data / name, overrides, whole=True)


@pytest.fixture
def read(public_data):
    """Our examples, beside the rows as the standard library reads them."""

    def read(name):
        text = (public_data / name).read_text(encoding="utf-8")
        rows = json.loads(text) if name.endswith(".json") else map(json.loads, text.strip().split("\n"))
        return list(zip(examples_of(public_data / name), rows, strict=True))

    return read


def test_no_file_is_left_out(public_data):
    assert {file.name for file in public_data.iterdir() if file.suffix != ".md"} == set(FILES)


@pytest.mark.parametrize("name", FILES)
def test_each_file_is_read_with_no_options(report, name):
    found = report(name)
    assert (found.rows, found.shape, found.task) == FILES[name]


@pytest.mark.parametrize(
    ("name", "extra", "reply"),
    [
        ("dolly_1000.jsonl", "input", "output"),
        ("dolly_native.json", "context", "response"),
        ("alpaca_instructions.json", "input", "output"),
    ],
)
def test_an_instruction_is_said_once_with_any_input_after_it(read, name, extra, reply):
    for chat, row in read(name):
        request = row["instruction"] + (f"\n\n{row[extra]}" if row[extra].strip() else "")
        assert said(chat) == [("user", request), ("assistant", row[reply])]


def test_pairs_are_read_as_pairs_with_only_their_last_reply_learned(read, report):
    replies = {
        "preference_strings.json": lambda row: (row["chosen"], row["rejected"]),
        "preference_sharegpt.json": lambda row: (row["chosen"]["value"], row["rejected"]["value"]),
        "openai_dpo.jsonl": lambda row: tuple(row[f"{no}preferred_output"][0]["content"] for no in ("", "non_")),
    }
    for name, expected in replies.items():
        for pair, row in read(name):
            assert (said(pair.chosen)[-1][1], said(pair.rejected)[-1][1]) == expected(row)
            assert pair.chosen.messages[:-1] == pair.rejected.messages[:-1] != []
            assert pair.chosen.learned_replies == [len(pair.chosen.messages) - 1]
    assert sum(said(pair.chosen)[0][0] == "system" for pair, _ in read("preference_sharegpt.json")) == 29
    assert report("preference_strings.json").rows_dropped == 6
    assert '"chosen" and "rejected" unused' in warnings_of(report("preference_strings.json", "task=sft"))


def test_unwanted_replies_are_never_taught(read, report):
    assert all(
        chat.wanted == row["label"] and len(chat.learned_replies) == 1 for chat, row in read("kto_messages.json")
    )
    assert report("kto_messages.json").labels == {"wanted": 150, "unwanted": 150}
    with pytest.raises(InputError, match="Set task to kto"):
        report("kto_messages.json", "task=sft")


def calls_of(chat):
    return [call["function"] for message in chat.messages for call in message.get("tool_calls", ())]


def test_tools_and_calls_are_unpacked_and_gain_no_keys(read):
    rows = read("sharegpt_tools.json")
    for chat, row in rows:
        assert calls_of(chat) == [json.loads(turn["value"]) for turn in row["conversations"] if "_call" in turn["from"]]
        assert [tool["function"] for tool in chat.tools or ()] == json.loads(row["tools"])
    assert (sum(len(calls_of(chat)) for chat, _ in rows), sum(chat.tools is None for chat, _ in rows)) == (211, 109)
    rows = read("openai_tool_calls.jsonl")
    for chat, row in rows:
        written = [call["function"] for turn in row["messages"] for call in turn.get("tool_calls", ())]
        assert calls_of(chat) == [call | {"arguments": json.loads(call["arguments"])} for call in written]
        assert chat.tools == row["tools"]
    assert sum(bool(calls_of(chat)) for chat, _ in rows) == 36


def test_odd_chats_are_kept_and_a_long_one_is_counted_as_cut(report, model):
    found = report("openai_toy_chat.jsonl", f"model.name={model(max_position_embeddings=2048)}")
    assert (found.rows_cut, found.rows_dropped) == (1, 0)
    assert "too few distinct rows to hold any out" in warnings_of(found)


def test_repeats_are_counted(report):
    expected = {
        "sharegpt_tools.json": 35,
        "prompt_completion_train.jsonl": 437,
        "prompt_completion_valid.jsonl": 21,
        "text_wikisql.jsonl": 1,
        "translation_en_ro.jsonl": 1,
        "sms_spam_noheader.tsv": 403,
    }
    assert {name: report(name).duplicates for name in expected} == expected


def test_rows_and_prompts_on_both_sides_are_reported_and_our_own_split_has_none(report, public_data):
    for train, held_out, words in (
        ("prompt_completion_train.jsonl", "prompt_completion_valid.jsonl", "16 rows also in the training data, and 32"),
        ("banking77_train.csv", "banking77_test.csv", "rows with a training row's prompt"),
    ):
        assert words in warnings_of(report(train, f"data.eval={public_data / held_out}"))
        assert "inflates" not in warnings_of(report(train))


def test_held_out_replies_that_are_all_trained_on_are_pointed_out(report):
    assert "validation replies are word for word" in warnings_of(report("sharegpt_plain.json"))
    assert "word for word" not in warnings_of(report("alpaca_instructions.json"))


def test_training_on_a_benchmarks_test_split_is_pointed_out(report):
    assert "named like validation data" in warnings_of(report("gsm8k_test.jsonl"))
    assert "named like validation data" not in warnings_of(report("dolly_1000.jsonl"))


def test_answers_are_kept_whole_in_both_formats(read, public_data):
    rows = read("gsm8k_test.jsonl")
    assert all(said(chat) == [("user", row["question"]), ("assistant", row["answer"])] for chat, row in rows)
    assert examples_of(public_data / "gsm8k_test.parquet") == [chat for chat, _ in rows]


def test_sentences_are_joined_and_alternatives_are_not(read):
    for chat, row in read("summarisation_scitldr.jsonl"):
        (_, source), (_, target) = said(chat)
        assert (source.split(), target) == (" ".join(row["source"]).split(), row["target"][0])


def test_the_direction_of_a_translation_is_asked(report, prepare, public_data):
    assert "Say which in data.columns.target" in warnings_of(report("translation_en_ro.jsonl"))
    assert "Say which in data.columns.target" in prepare(public_data / "translation_en_ro.jsonl")[0].errors[0].message


@pytest.mark.parametrize("name", ["tinyshakespeare.txt", "wikitext2_valid.txt"])
def test_a_text_stays_one_text(report, public_data, name):
    text = (public_data / name).read_text(encoding="utf-8")
    assert "".join(examples_of(public_data / name)) == text
    assert sum(each.rows for each in report(name).histogram) == -(-len(text) // 4096)


def test_a_special_token_that_the_text_spells_out_is_pointed_out(report, model):
    def add_unknown(folder):
        AutoTokenizer.from_pretrained(folder, unk_token="<unk>").save_pretrained(folder)

    found = report("wikitext2_valid.txt", f"model.name={model(prepare=add_unknown)}")
    assert "<unk> 11,718 times" in warnings_of(found)


@pytest.mark.parametrize(
    ("name", "dialect", "text_at"),
    [
        ("banking77_train.csv", {}, 0),
        ("banking77_test.csv", {}, 0),
        ("imdb_quoted.tsv", {"delimiter": "\t"}, 1),
        ("sms_spam_noheader.tsv", {"delimiter": "\t", "quoting": csv.QUOTE_NONE}, 1),
    ],
)
def test_a_table_equals_what_csv_reads_when_it_is_told_the_dialect(public_data, name, dialect, text_at):
    with (public_data / name).open(encoding="utf-8") as file:
        rows = list(csv.reader(file, **dialect))["noheader" not in name :]
    assert examples_of(public_data / name) == [Labelled(row[text_at], row[1 - text_at]) for row in rows]


def test_a_file_sorted_by_label_has_every_label_held_out(prepare, model, public_data):
    settings = {"task": "classify", "model__name": model("bert", "classify"), "data__eval_fraction": 0.1}
    held = prepare(public_data / "banking77_test.csv", **settings)[1].data.held_out.label_counts()
    assert len(held) == 77
    assert set(held.values()) <= {4, 5}
