"""Files as they are really saved give the rows of a clean file, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import re
import time
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.rows import examples_of, rows_of, said, values_of, warnings_of
from trainwright.backend.data.formats import count_rows, json_rows, long_text
from trainwright.backend.data.rows import MOST_NESTING, MOST_ROW_CHARACTERS, DataError
from trainwright.backend.data.schemas.labelled import Labelled

TABLE = [["Café, twice", "good"], ['A "fair" price; paid', "bad"], ["null", "good"], ["Two\nlines", "bad"]]
TABLE += [[f"{text} again", label] for text, label in TABLE]
RECORDS = [{"text": text, "label": label} for text, label in TABLE]
HEADED = [["text", "label"], *TABLE]

TEXTS = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('",;\t\n|\\ '), max_size=12)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
NEWLINES = st.sampled_from(["\n", "\r\n", "\r"])


def delimited(rows, separator=",", **dialect):
    csv.writer(text := io.StringIO(), delimiter=separator, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), content := io.BytesIO())
    return content.getvalue()


SAME_ROWS = {
    "mark.csv": delimited(HEADED).encode("utf-8-sig"),
    "windows.csv": delimited(HEADED, ";").replace("\n", "\r\n").encode("cp1252"),
    "unicode text.txt": delimited(HEADED, "\t").encode("utf-16"),
    "no mark.tsv": delimited(HEADED, "\t").encode("utf-16-le"),
    "tabs.csv": delimited(HEADED, "\t"),
    "hint.csv": "sep=|\n" + delimited(HEADED, "|"),
    "title.csv": "Reviews, spring\n\nExported by the shop\n" + delimited([[" Text ", "LABEL"], *TABLE]),
    "padded title.csv": delimited([["Reviews", ""], ["", ""], *HEADED, ["", ""]]),
    "no header.csv": delimited(TABLE),
    "label first.tsv": delimited([row[::-1] for row in TABLE], "\t"),
    "joined.csv": delimited([*HEADED[:5], HEADED[0], *HEADED[5:]]),
    "trailing.csv": delimited([*row, ""] for row in HEADED),
    "spaces.csv": "id, text, label\n"
    + "".join(f"1,{delimited([row[:1]])[:-1]}, {row[1]}\n" for row in TABLE[:2])
    + "".join(f'1, "{text}", {label}\n' for text, label in [(a.replace('"', '""'), b) for a, b in TABLE[2:]]),
    "ROWS.CSV.GZ": gzip.compress(delimited(HEADED).encode()),
    "lines.json": lines(RECORDS),
    "lines.txt": lines(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": RECORDS}),
    "joined.jsonl": lines(RECORDS[:4]).rstrip() + "\ufeff" + lines(RECORDS[4:]),
    "keys.jsonl": lines({" Text": text, "LABEL ": label} for text, label in TABLE),
    "columns.json": json.dumps({"text": [row[0] for row in TABLE], "label": [row[1] for row in TABLE]}),
    "frame.json": json.dumps({name: {n: row[name] for n, row in enumerate(RECORDS)} for name in ("text", "label")}),
    "packed.jsonl": gzip.compress(lines(RECORDS).encode()),
    "rows.parquet": parquet(RECORDS),
    "rows.parquet.gz": gzip.compress(parquet(RECORDS)),
    "rows.xlsx": workbook(notes=[["About this file"]], rows=[["Reviews"], [], [" Text", "Label"], *TABLE]),
    "indented.xlsx": workbook(rows=[[None, *row] for row in TABLE]),
    "workbook.csv": workbook(rows=HEADED),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_table_gives_the_same_rows_however_it_was_saved(saved, name):
    file = saved(name, SAME_ROWS[name])
    assert examples_of(file) == [Labelled(*row) for row in TABLE]
    assert count_rows(file, 60) == (len(TABLE), True)


@given(
    rows=st.lists(st.fixed_dictionaries({"text": TEXTS, "n": st.integers() | st.lists(TEXTS)}), min_size=1, max_size=5),
    layout=st.sampled_from(["lines", "array", "indented", "indented objects"]),
    encoding=ENCODINGS,
    newline=NEWLINES,
    chunk=st.sampled_from([7, 64, 1 << 18]),
)
def test_json_gives_back_what_was_written_with_its_lines(tmp_path_factory, rows, layout, encoding, newline, chunk):
    text = {
        "lines": "\n\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "array": json.dumps(rows, ensure_ascii=False),
        "indented": json.dumps(rows, indent=2),
        "indented objects": "\n".join(json.dumps(row, indent=1) for row in rows),
    }[layout]
    file = tmp_path_factory.getbasetemp() / "saved.json"
    file.write_text(text, encoding=encoding, newline=newline)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_CHUNK_CHARACTERS", chunk)
        found = rows_of(file)
    assert [row.value for row in found] == rows
    starts = re.finditer(r'\{\s*"(text|n)": ', text)
    assert [row.line for row in found] == [text.count("\n", 0, start.start()) + 1 for start in starts]


@given(
    rows=st.lists(st.tuples(TEXTS.filter(str.strip), TEXTS), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=ENCODINGS,
    newline=NEWLINES,
)
def test_delimited_text_gives_back_what_was_written(tmp_path_factory, rows, separator, quoting, encoding, newline):
    file = tmp_path_factory.getbasetemp() / "saved.csv"
    text = delimited([("prompt", "completion"), *rows], separator, quoting=quoting)
    file.write_text(text, encoding=encoding, newline=newline)
    assert [(row["prompt"], row["completion"]) for row in values_of(file)] == rows


@given(text=st.text("ab é\n.", max_size=200), encoding=ENCODINGS, newline=NEWLINES)
def test_a_long_text_loses_nothing_between_its_blocks(tmp_path_factory, text, encoding, newline):
    file = tmp_path_factory.getbasetemp() / "saved.md"
    file.write_text(text, encoding=encoding, newline=newline)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_text, "_BLOCK_CHARACTERS", 16)
        assert "".join(row["text"] for row in values_of(file)) == text


@pytest.mark.parametrize("name", ["title.csv", "ROWS.CSV.GZ", "array.jsonl", "lines.json", "rows.parquet", "rows.xlsx"])
@given(at=st.floats(0, 1), lost=st.sampled_from([0, 1, 4, 10**6]), noise=st.binary(max_size=4))
def test_a_damaged_file_gives_rows_or_a_message_never_a_crash(tmp_path_factory, name, at, lost, noise):
    content = SAME_ROWS[name] if isinstance(SAME_ROWS[name], bytes) else SAME_ROWS[name].encode()
    start, file = int(at * len(content)), tmp_path_factory.getbasetemp() / name
    file.write_bytes(content[:start] + noise + content[start + lost :])
    try:
        examples_of(file)
    except DataError as error:
        assert all(name in line or "more rows" in line for line in str(error).split("\n"))


def test_a_count_that_has_no_time_at_all_is_still_near(saved):
    count, exact = count_rows(saved("rows.csv", delimited(HEADED) + delimited(TABLE) * 5000), seconds=0)
    assert not exact
    assert count == pytest.approx(40_008, rel=0.1)


def archive():
    with zipfile.ZipFile(content := io.BytesIO(), "w") as file:
        file.writestr("rows.csv", delimited(HEADED))
    return content.getvalue()


REFUSED = {
    "empty.jsonl": ("", "holds no rows"),
    "header.csv": ("text,label\n", "holds no rows"),
    "fence.json": ("```json\n[]\n```", "line 1: this is a Markdown fence"),
    "fence.csv": (f"```csv\n{delimited(HEADED)}```\n", "line 13: this is a Markdown fence"),
    "comment.jsonl": ("// rows\n" + lines(RECORDS), "line 1: this is a comment"),
    "curly.jsonl": (lines(RECORDS) + "{\u201ctext\u201d: 1}", "line 9: it has curly quotes"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:80], "line 7: this is not valid JSON"),
    "twice.jsonl": ('{"messages": [{"role": "user", "content": "a", "content": "b"}]}', '"content" is given twice'),
    "twice.csv": ("text,label,Text\na,b,c\n", 'two columns named "text"'),
    "comma.csv": ("text,label\na,1\nb,c,2\nd,1\n", "line 3: it has 3 cells"),
    "quote.csv": ('text,label\na,1\n"b,2\nc,1\n', "line 3: its quotes do not pair up"),
    "mixed.csv": ("text,label\né,1\n".encode() + "é,2\n".encode("cp1252"), "line 3 is not UTF-8"),
    "picture.txt": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + b"x" * 99, "binary data"),
    "cut.jsonl.gz": (gzip.compress(lines(RECORDS).encode())[:-20], "cut short or damaged"),
    "cut.parquet": (parquet(RECORDS)[:-20], "not a whole Parquet file"),
    "two.xlsx": (workbook(one=HEADED, two=HEADED), 'several sheets ("one", "two")'),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
    "rows.zip": (archive(), "is an archive, which a pattern does not open"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(saved, name):
    content, cause = REFUSED[name]
    with pytest.raises(DataError, match=f"^{re.escape(name)}.*{re.escape(cause)}"):
        examples_of(saved(name, content))


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("windows.csv", "read as Windows-1252"),
        ("title.csv", "2 lines above line 4 left out"),
        ("no header.csv", "it has no header"),
        ("columns.json", "one list for each field"),
        ("rows.xlsx", 'only the sheet "rows"'),
    ],
)
def test_what_was_decided_for_the_user_is_said(workspace, saved, name, note):
    assert note in warnings_of(workspace.data(saved(name, SAME_ROWS[name])))


def test_quotes_between_tabs_are_text_unless_a_writer_put_them_there(workspace, saved):
    rows = [["a", '"Come in'], ["b", 'a 12" record'], ["a", 'she said "no"'], ["b", 'gone"']]
    assert examples_of(saved("bare.tsv", "".join(f"{label}\t{text}\n" for label, text in rows))) == [
        Labelled(text, label) for label, text in rows
    ]
    either_way = saved("either.tsv", 'label\ttext\na\t"Come in\nb\tgone"\nb\tlast\n')
    assert "quotes join lines 2 to 3" in warnings_of(workspace.data(either_way))


def test_a_stray_nul_does_not_make_text_binary(saved):
    assert values_of(saved("rows.csv", "text,label\nfixed width\0,a\n")) == [{"text": "fixed width\0", "label": "a"}]


@pytest.mark.parametrize("name", ["rows.csv", "rows.tsv", "rows.xlsx", "rows.jsonl", "rows.parquet"])
def test_words_like_null_stay_text(saved, name):
    words = ["null", "NA", "None", "nan", "N/A", "007", "true"]
    rows = [{"prompt": word, "completion": word} for word in words]
    table = [["prompt", "completion"], *([word, word] for word in words)]
    content = {"csv": delimited(table), "tsv": delimited(table, "\t"), "xlsx": workbook(rows=table)}
    file = saved(name, (content | {"jsonl": lines(rows), "parquet": parquet(rows)})[name[5:]])
    assert [said(chat) for chat in examples_of(file)] == [[("user", word), ("assistant", word)] for word in words]


def test_a_workbooks_numbers_and_dates_are_read_as_they_are_shown(saved):
    cells = [3, 3.0, 0.1 + 0.2, True, datetime.date(2024, 2, 1), "a_x000D_\nb"]
    file = saved("rows.xlsx", workbook(rows=[["question", "answer"], *(["How many?", cell] for cell in cells)]))
    assert [row["answer"] for row in values_of(file)] == ["3", "3", "0.3", "true", "2024-02-01", "a\nb"]


def test_a_workbooks_shared_texts_are_read_with_their_runs_and_without_phonetic_hints(saved):
    main = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    texts = ["<t>text</t>", "<r><t>half </t></r><r><t>bold</t></r>", "<t>word</t><rPh><t>hint</t></rPh>"]
    cells = "".join(f'<row r="{n}"><c r="A{n}" t="s"><v>{at}</v></c></row>' for n, at in enumerate((0, 2, 1), 1))
    with zipfile.ZipFile(io.BytesIO(workbook())) as empty:
        parts = {name: empty.read(name).decode() for name in empty.namelist()}
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    declared = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", declared)
    parts["xl/sharedStrings.xml"] = f"<sst {main}>{''.join(f'<si>{text}</si>' for text in texts)}</sst>"
    parts["xl/worksheets/sheet1.xml"] = f"<worksheet {main}><sheetData>{cells}</sheetData></worksheet>"
    with zipfile.ZipFile(file := saved("rows.xlsx", ""), "w") as book:
        for name, part in parts.items():
            book.writestr(name, part)
    assert examples_of(file) == ["word", "half bold"]


def test_the_parts_of_openpyxl_that_are_used_give_what_its_public_reader_does(saved):
    cells = ["word", 7, 2.5, datetime.datetime(2024, 2, 1, 9, 30), datetime.time(9, 30), datetime.timedelta(hours=30)]
    book = openpyxl.Workbook()
    book.epoch = openpyxl.utils.datetime.MAC_EPOCH
    for row in [["question", "answer"], *(["When?", cell] for cell in cells)]:
        book.active.append(row)
    book.create_sheet("hidden").append(["question", "answer"])
    book["hidden"].sheet_state = "hidden"
    book.save(file := saved("rows.xlsx", ""))
    expected = [(row[1].row, str(row[1].value)) for row in openpyxl.load_workbook(file).active.iter_rows(min_row=2)]
    assert [(row.line, row.value["answer"]) for row in rows_of(file)] == expected


def test_an_array_may_hold_what_strict_json_parsers_refuse(saved):
    file = saved("rows.json", '[{"text": "two\nlines", "score": NaN, "id": 123456789012345678901234567890},\n]')
    assert examples_of(file) == ["two\nlines"]


def test_a_field_of_mixed_types_matters_only_if_it_is_used(saved):
    rows = [{"id": 1, "text": "a"}, {"id": "two", "text": "b"}, {"id": [3], "text": "c"}]
    assert examples_of(saved("rows.jsonl", lines(rows))) == ["a", "b", "c"]
    with pytest.raises(DataError, match=r'rows\.jsonl, line 4: "text" holds 4, not text'):
        examples_of(saved("rows.jsonl", lines([*rows, {"id": 4, "text": 4}])))


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [("a.jsonl", '{"text": "a"}\n{"text": "', '"}'), ("a.json", '[\n{"text": "', '"}]'), ("a.csv", 'text\n"', '"')],
)
def test_a_row_past_the_size_limit_is_refused_quickly_and_one_below_it_is_read(saved, name, before, after):
    file = saved(name, before + "x" * (MOST_ROW_CHARACTERS - 20) + after)
    assert len(examples_of(file)[-1]) == MOST_ROW_CHARACTERS - 20
    file, began = saved(name, before + "x" * 3 * MOST_ROW_CHARACTERS + after), time.process_time()
    with pytest.raises(DataError, match="line 2: the row is over the limit of 8,000,000 characters"):
        examples_of(file)
    assert time.process_time() - began < 2


@pytest.mark.parametrize("form", ['{"text": "a"}\n%s\n', '[{"text": "a"},\n%s]'])
def test_nesting_past_the_limit_is_refused(saved, form):
    def nested(levels):
        return saved("rows.json", form % f'{{"text": "b", "more": {"[" * (levels - 1)}{"]" * (levels - 1)}}}')

    assert examples_of(nested(MOST_NESTING)) == ["a", "b"]
    for levels in (MOST_NESTING + 1, 100_000):
        with pytest.raises(DataError, match="line 2: it is nested too deeply"):
            examples_of(nested(levels))
