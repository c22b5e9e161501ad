"""Text in any encoding comes out as it was written, and the report shows how it was read."""

import gzip
import itertools
import json
import random

import pytest

from support.rows import values_of, warnings_of
from trainwright.backend import InputError
from trainwright.backend.config.documents import read_document
from trainwright.backend.data.formats import count_rows
from trainwright.backend.data.rows import DataError

POLISH = ["Proszę o zwrot pieniędzy", "Paczka przyszła uszkodzona", "Życzę miłego dnia", "PÓŁ"]
RUSSIAN = ["Посылка пришла вовремя", "Верните деньги за заказ", "Спасибо за помощь"]
WRITTEN = {
    "cp1250": POLISH,
    "iso8859-2": ["Proszę sprawdzić zamówienie", "Książka jest świetna", "Wciąż czekam na odpowiedź"],
    "cp1251": RUSSIAN,
    "koi8-r": RUSSIAN,
    "cp1253": ["Ευχαριστώ για τη βοήθεια", "Το δέμα δεν έφτασε ακόμη"],  # noqa: RUF001
    "cp1254": ["Siparişim henüz gelmedi", "Teşekkür ederim, çok sağ olun", "Kartım çalışmıyor, yardım eder misiniz"],  # noqa: RUF001
    "cp932": ["荷物がまだ届いていません", "表示がおかしいので返金してください"],
    "gbk": ["我的包裹还没有到", "请问怎么申请退款", "女"],
    "cp949": ["배송이 아직 안 왔어요", "환불을 받고 싶습니다"],
    "utf-16-le": POLISH + RUSSIAN,
    "utf-16-be": ["荷物がまだ届いていません", "plain"],
    "utf-32-le": POLISH,
}
WESTERN = ["Café", "naïve", "Größe", "€10", "£5", "el niño", "città è", "a\xa0b", "It’s “so” – yes…", "20°C", "É!"]


def table(texts):
    return "text;label\n" + "".join(f"{text};{'ab'[number % 2]}\n" for number, text in enumerate(texts))


def texts_of(file):
    return [row["text"] for row in values_of(file)]


@pytest.mark.parametrize("encoding", WRITTEN)
def test_the_encoding_is_detected(saved, encoding):
    texts = WRITTEN[encoding]
    assert texts_of(saved("rows.csv", table(texts).encode(encoding))) == list(texts)
    array = json.dumps([{"text": text} for text in texts], ensure_ascii=False)
    assert texts_of(saved("rows.json.gz", gzip.compress(array.encode(encoding)))) == list(texts)


@pytest.mark.parametrize("encoding", ["gbk", "cp932", "cp949"])
def test_long_lines_of_two_byte_characters_are_detected(saved, encoding):
    draw = random.Random(0)
    parts = [*WRITTEN[encoding], "7", " order A-12 "]
    for _ in range(10):
        texts = ["".join(draw.choices(parts, k=draw.randint(1, 30))).strip() for _ in range(40)]
        assert texts_of(saved("rows.csv", table(texts).encode(encoding))) == texts
        array = json.dumps([{"text": text} for text in texts], ensure_ascii=False)
        assert texts_of(saved("rows.json", array.encode(encoding))) == texts


def test_a_few_western_accents_are_not_taken_for_another_alphabet(saved):
    for texts in (*([text] for text in WESTERN), *itertools.combinations(WESTERN, 2), WESTERN):
        assert texts_of(saved("rows.csv", table(texts).encode("cp1252"))) == list(texts)


@pytest.mark.parametrize("pattern", ["cost £{}", "price {} €", "{} µg", "{} ± 2", "naïve {}", "Perché è {}?"])
def test_a_western_accent_in_every_row_is_no_evidence_against_it(saved, pattern):
    texts = [pattern.format(number) for number in range(300)]
    assert texts_of(saved("rows.csv", table(texts).encode("cp1252"))) == texts


def test_rows_with_a_shared_accent_do_not_hide_those_that_tell(saved):
    texts = [f"It’s a nice café, number {number}" for number in range(3000)] + POLISH
    assert texts_of(saved("rows.csv", table(texts).encode("cp1250"))) == texts


@pytest.mark.parametrize("encoding", ["cp1251", "gbk"])
def test_accents_are_found_late_in_json_without_spaces(saved, encoding):
    texts = ["plain"] * 30_000 + [text.replace(" ", "-") for text in WRITTEN[encoding]]
    array = json.dumps([{"text": text} for text in texts], ensure_ascii=False, separators=(",", ":"))
    assert texts_of(saved("rows.json", array.encode(encoding))) == texts


def test_a_wrong_encoding_is_shown_by_a_line_that_it_garbles(workspace, saved):
    file = saved("rows.csv", table(["It’s fine", "“So”", "plain", "Dziękuję"]).encode("cp1250"))
    assert 'line 5 has "Dziêkujê' in warnings_of(workspace.data(file, ["data.encoding=cp1252"]))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1250"])
def test_accents_may_begin_after_megabytes_of_ascii(saved, encoding):
    texts = [f"{number} {'plain words ' * 80}" for number in range(3000)] + POLISH
    assert texts_of(saved("rows.csv", table(texts).replace("\n", "\r\n").encode(encoding))) == list(texts)


@pytest.mark.parametrize("gap", [0, 2000])
@pytest.mark.parametrize("bad_first", [True, False])
def test_one_bad_byte_in_utf8_is_named_and_garbles_nothing(saved, bad_first, gap):
    bad, filler, good = b"caf\xe9;a\n", b"plain words;a\n" * gap, table(POLISH).encode()[11:]
    content = b"text;label\n" + (bad + filler + good if bad_first else good + filler + bad)
    with pytest.raises(DataError, match=f"line {2 if bad_first else 6 + gap} is not UTF-8 text, unlike the rest"):
        values_of(saved("rows.csv", content))


def test_a_line_of_utf8_among_windows_text_is_named(saved):
    content = table(["Très bien", "Déjà reçu", "À côté"]).encode("cp1252") + "Café;a\n".encode()
    with pytest.raises(DataError, match="line 5 is UTF-8, though other lines are Windows-1252"):
        values_of(saved("rows.csv", content))


def test_text_that_was_garbled_before_it_was_saved_is_read_with_a_warning(workspace, saved):
    texts = ["Très bien", "Déjà reçu", "CafÃ©"]
    file = saved("rows.json", json.dumps(texts, ensure_ascii=False, indent=1).encode("cp1252"))
    assert values_of(file) == list(texts)
    assert "Line 4 looks like UTF-8" in warnings_of(workspace.data(file))


def test_what_only_looks_like_another_encoding_stays_as_written(saved):
    texts = ["\x1b[31mred\x1b[0m", "1 +AGEAYgBj- 2", "~{<:Ky2;S{#,NpJ)l6HK!#~}", '<meta charset="koi8-r"> é']
    for text in texts:
        assert texts_of(saved("a.md", text)) == [text]


def test_text_that_is_padded_with_nul_is_not_taken_for_binary_data(saved):
    text = "hello there\n" * 50 + "\0" * 3000
    assert "".join(texts_of(saved("a.txt", text))) == text


def test_the_report_shows_a_decoded_line_unless_the_file_is_unicode(workspace, saved):
    report = workspace.data(saved("rows.csv", table(["plain", *POLISH]).encode("cp1250")))
    lines = f'line 3 has "{POLISH[0]};b" and line 4 has "{POLISH[1]};a"'
    assert f"read as Windows-1250, in which {lines}. If that is wrong, set data.encoding." in warnings_of(report)
    for encoding in ("utf-8", "utf-16"):
        assert "read as" not in warnings_of(workspace.data(saved("rows.csv", table(POLISH).encode(encoding))))


def test_the_polish_case(workspace, cases):
    report = workspace.data(cases / "polish_cp1250.csv")
    assert report.preview[0].pieces[0].text == "Dziękuję za pomoc"
    assert 'Windows-1250, in which line 2 has "Dziękuję' in warnings_of(report)


@pytest.mark.parametrize(("written", "given"), [("cp1257", "cp1257"), ("utf-8-sig", "utf8"), ("utf-16", "utf-16-le")])
def test_data_encoding_overrides_the_guess(workspace, saved, written, given):
    file = saved("rows.csv", table(["ū", "b"]).encode(written))
    report = workspace.data(file, [f"data.encoding={given}"], row=1)
    assert (report.preview[0].pieces[0].text, report.columns["text"]) == ("ū", "text")
    assert count_rows(file, 60, given) == (2, True)


def test_data_encoding_on_a_utf8_file_is_obeyed_with_a_warning(workspace, saved):
    report = workspace.data(saved("rows.csv", table(["Café", "b"])), ["data.encoding=cp1252"])
    assert report.preview[0].pieces[0].text == "CafÃ©"
    assert "Line 2 looks like UTF-8" in warnings_of(report)


@pytest.mark.parametrize(
    ("written", "given", "cause"),
    [
        ("cp1250", "polish", "names no encoding"),
        ("cp1250", "base64", "names no encoding"),
        ("cp1250", "idna", "names no encoding"),
        ("cp1250", "utf-8", "line 2 is not utf-8 text. Change or remove data.encoding"),
        ("cp1250", "ascii", "line 2 is not ascii text"),
        ("cp1250", "utf-16", "is not utf-16 text"),
        ("utf-16", "cp1250", "has Unicode's byte-order mark"),
    ],
)
def test_an_encoding_that_cannot_be_right_is_refused(workspace, saved, written, given, cause):
    with pytest.raises(InputError, match=cause):
        workspace.data(saved("rows.csv", table(POLISH).encode(written)), [f"data.encoding={given}"])


@pytest.mark.parametrize(
    ("encoding", "name"), [("cp1252", "résumé à l’été"), ("cp1250", " ".join(POLISH)), ("utf-16", "ū")]
)
def test_a_config_is_decoded_in_the_same_way(saved, encoding, name):
    assert read_document(saved("run.yaml", f"name: {name}\n".encode(encoding))) == {"name": name}


def test_the_column_names_on_offer_follow_data_encoding(workspace, saved):
    file = saved("rows.csv", "text;label;ū\nred;a;1\nold;b;2\n".encode("cp1257"))
    assert workspace.columns(str(file), "cp1257") == ["text", "label", "ū"]
