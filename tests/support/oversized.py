"""Small files that hold far too much. As a program, it writes them all into a folder at their full size."""

import gzip
import io
import json
import sys
import zipfile
from itertools import repeat
from pathlib import Path

import openpyxl

_XML = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
_SHEET, _STRINGS, _STYLES = "xl/worksheets/sheet1.xml", "xl/sharedStrings.xml", "xl/styles.xml"
_HEADER = f'<worksheet {_XML}><sheetData><row><c t="inlineStr"><is><t>text</t></is></c></row>'
_END = "</sheetData></worksheet>"


def _flood(unit):
    return (unit * ((1 << 20) // len(unit))).encode()


def packed(before, unit):
    """Gzip files may be joined, so a megabyte is compressed only once."""
    return lambda megabytes: gzip.compress(before.encode()) + gzip.compress(_flood(unit)) * megabytes


def workbook(part, before, unit, after, cells='<c t="s"><v>0</v></c>'):
    def write(megabytes):
        openpyxl.Workbook().save(empty := io.BytesIO())
        with zipfile.ZipFile(empty) as book:
            parts = {name: book.read(name).decode() for name in book.namelist()}
        kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
        declared = f'<Override PartName="/{_STRINGS}" ContentType="{kind}"/></Types>'
        parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", declared)
        parts |= {_SHEET: f"{_HEADER}<row>{cells}</row>{_END}", _STRINGS: f"<sst {_XML}><si><t>a</t></si></sst>"}
        with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as book:
            for name in parts.keys() - {part}:
                book.writestr(name, parts[name])
            with book.open(part, "w", force_zip64=True) as large:
                large.writelines([before.encode(), *repeat(_flood(unit), megabytes), after.encode()])
        return content.getvalue()

    return write


def sheet_of(row):
    return workbook(_SHEET, _HEADER, row, _END)


def parquet_cell(megabytes):
    import pyarrow.parquet

    table = pyarrow.table({"text": ["x" * (megabytes << 20)]})
    pyarrow.parquet.write_table(table, content := io.BytesIO(), compression="zstd")
    return content.getvalue()


def plain(make):
    return lambda _: make().encode()


LONG, WIDE, BLANK = "over the limit of 8,000,000", "16,384", "almost all blank"
_CELL = f'{_HEADER}<row><c t="inlineStr"><is>'
DATA = {
    "huge cell.xlsx": (workbook(_SHEET, f"{_CELL}<t>", "x", f"</t></is></c></row>{_END}"), LONG),
    "huge shared text.xlsx": (workbook(_STRINGS, f"<sst {_XML}><si><t>", "x", "</t></si></sst>"), LONG),
    "huge attribute.xlsx": (workbook(_SHEET, f'{_HEADER}<row spans="', "x", f'"/>{_END}'), LONG),
    "many runs.xlsx": (workbook(_SHEET, _CELL, "<r><t>x</t></r>", f"</is></c></row>{_END}"), LONG),
    "many cells.xlsx": (workbook(_SHEET, f"{_HEADER}<row>", "<c/>", f"</row>{_END}"), LONG),
    "empty rows.xlsx": (sheet_of("<row/>"), "flood of empty ones"),
    "many texts.xlsx": (workbook(_STRINGS, f"<sst {_XML}>", "<si/>", "</sst>", '<c t="s"><v>999999999</v></c>'), LONG),
    "many styles.xlsx": (workbook(_STYLES, "<styleSheet><cellXfs>", "<xf/>", "</cellXfs></styleSheet>"), "styles"),
    "huge cell.parquet": (parquet_cell, LONG),
    "empty columns.csv": (plain(lambda: "text" + "," * 7_000_000 + "\na\n"), WIDE),
    "wide header.tsv": (plain(lambda: "\t".join(map(str, range(1_000_000))) + "\na\n"), WIDE),
    "wide header.csv.gz": (packed("text", ",c"), LONG),
    "wide row.jsonl": (plain(lambda: json.dumps(dict.fromkeys(map(str, range(500_000)), 0))), WIDE),
    "endless row.csv.gz": (packed('text,label\n"', 'some words\n","'), LONG),
    "blank.jsonl.gz": (packed("", "\n"), BLANK),
    "blank after rows.jsonl.gz": (packed('{"text": "a"}\n' * 2, " \r\n"), BLANK),
    "blank array.json.gz": (packed("[", " "), BLANK),
    "blank.csv.gz": (packed("text,label\n", "\n"), BLANK),
    "blank cells.csv.gz": (packed("text,label\n", ",\n"), BLANK),
    "blank.txt.gz": (packed("", "\n"), BLANK),
    "blank.parquet.gz": (packed("", "\n"), "unpacks to over"),
}
CONFIGS = {
    "config of 20,000 keys.yaml": lambda: "".join(f"key{n}: 1\n" for n in range(20_000)),
    "config of 20,000 keys.json": lambda: json.dumps({f"key{n}": 1 for n in range(20_000)}),
    "config of a long list.yaml": lambda: "a: [" + "1," * 500_000 + "]",
    "config of brackets.yaml": lambda: "a: " + "[" * 500_000,
    "config of dots.toml": lambda: "a." * 400_000 + "a = 1",
}
UNKNOWN_KEYS = {
    "config of 10,000 keys.yaml": lambda: "".join(f"key{n}: 1\n" for n in range(10_000)),
    "config of a long key.json": lambda: json.dumps({"key" * 300_000: 1}),
    "config of dots.json": lambda: json.dumps({"a." * 400_000: 1}),
}

if __name__ == "__main__":
    for name, (write, _) in DATA.items():
        Path(sys.argv[1], name).write_bytes(write(4000 if name.endswith((".gz", "cell.xlsx")) else 500))
    for name, make in (CONFIGS | UNKNOWN_KEYS).items():
        Path(sys.argv[1], name).write_text(make())
