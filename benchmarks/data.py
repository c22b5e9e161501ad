"""How reading data grows with its size.

    python benchmarks/data.py [labels] [chats] [preview] [limits]

`labels` and `chats` tokenise 100,000 and 1,000,000 rows of that kind, and `preview` opens a large file of each format.
`limits` gives small files that hold far too much, which must be refused early. `chats` takes five minutes more, and
runs only when it is named.

Each figure is of a fresh `trainwright data` process, start-up included. The rows are random words. Only the model's
config and tokenizer are downloaded. The exit status is 1 if a limit is passed.
"""

import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 1_000_000
MOST_BYTES = 1.5e9
MOST_PREVIEW_SECONDS = 3
MOST_REFUSAL_SECONDS = 3
MOST_REFUSAL_BYTES = 500e6

_WORDS = "the a red small old river stone bird lamp sings falls waits near under over quietly today and but"
_XML = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    report: dict

    def __str__(self) -> str:
        return f"{self.seconds:6.1f} s  {self.cpu_seconds:6.1f} s of CPU  {self.peak_bytes / 1e6:5.0f} MB"


def measure(file: Path, *options: str, action: str = "data", expected: int = 0) -> Measured:
    command = [sys.executable, "-c", "from trainwright.webui.main import main; main()", action, file, "--json"]
    environment = os.environ | {"TRAINWRIGHT_CACHE": str(file.with_name("cache"))}
    began = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL if expected else None}
    with subprocess.Popen([*command, *options], **pipes, env=environment, cwd=file.parent) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - began
    if os.waitstatus_to_exitcode(status) != expected:
        sys.exit(output.decode())
    return Measured(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, json.loads(output))


def exchanges(count: int) -> Iterator[tuple[str, str]]:
    """No two are equal, and late ones are as long as early ones."""
    rng = random.Random(0)
    sentences = [" ".join(rng.choices(_WORDS.split(), k=rng.randint(4, 16))) for _ in range(4096)]
    for number in range(count):
        yield f"{rng.choice(sentences)} {number:07}", rng.choice(sentences)


def write_text(file: Path, count: int, row: str, opening: str = "", closing: str = "") -> None:
    with file.open("w") as text:
        text.write(opening)
        text.writelines(row % exchange for exchange in exchanges(count))
        text.write(closing)


def write_chats(file: Path, count: int = ROWS) -> None:
    turns = [{"role": role, "content": "%s"} for role in ("user", "assistant")]
    write_text(file, count, json.dumps({"messages": turns}) + "\n")


def write_gzip(file: Path) -> None:
    write_chats(plain := file.with_suffix(""))
    with plain.open("rb") as source, gzip.open(file, "wb", compresslevel=1) as packed:
        shutil.copyfileobj(source, packed)


def write_parquet(file: Path) -> None:
    """In a process of its own, since a child's peak memory begins at its parent's."""
    write_text(table := file.with_suffix(".csv"), ROWS, "%s,%s\n", "prompt,completion\n")
    code = "import sys, pyarrow.csv as c, pyarrow.parquet as p; p.write_table(c.read_csv(sys.argv[1]), sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, table, file], check=True)


def write_workbook(file: Path) -> None:
    """With its texts in one shared table, as Excel keeps them. openpyxl would take minutes to write so many."""
    import openpyxl

    openpyxl.Workbook().save(empty := file.with_name("empty.xlsx"))
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    declared = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'.encode()
    text = "<si><t>%s</t></si>" * 2
    write_text(
        strings := file.with_name("strings"), ROWS, text, f"<sst {_XML}>{text % ('prompt', 'completion')}", "</sst>"
    )
    with (sheet := file.with_name("sheet")).open("w") as cells:
        cells.write(f"<worksheet {_XML}><sheetData>")
        row = '<row r="{0}"><c r="A{0}" t="s"><v>{1}</v></c><c r="B{0}" t="s"><v>{2}</v></c></row>'
        cells.writelines(row.format(number + 1, 2 * number, 2 * number + 1) for number in range(ROWS + 1))
        cells.write("</sheetData></worksheet>")
    with zipfile.ZipFile(empty) as parts, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
        for name in parts.namelist():
            if name != "xl/worksheets/sheet1.xml":
                book.writestr(name, parts.read(name).replace(b"</Types>", declared))
        book.write(strings, "xl/sharedStrings.xml")
        book.write(sheet, "xl/worksheets/sheet1.xml")


WRITERS: dict[str, Callable[[Path], None]] = {
    "rows.jsonl": write_chats,
    "rows.jsonl.gz": write_gzip,
    "rows.json": lambda file: write_text(
        file, ROWS - 1, '{"prompt": "%s", "completion": "%s"}, ', "[", '{"prompt": "a", "completion": "b"}]'
    ),
    "rows.csv": lambda file: write_text(file, ROWS, "%s,%s\n", "prompt,completion\n"),
    "rows.tsv": lambda file: write_text(file, ROWS, "%s\t%s\n", "prompt\tcompletion\n"),
    "rows.parquet": write_parquet,
    "rows.xlsx": write_workbook,
    "rows.txt": lambda file: write_text(file, ROWS, "%s %s\n"),
}


def write_labelled(file: Path, count: int) -> None:
    with file.open("w") as text:
        text.write("text,label\n")
        text.writelines(f"{request},{reply.split()[0]}\n" for request, reply in exchanges(count))


def scale(name: str, write: Callable[[Path, int], None], folder: Path) -> bool:
    """The small size runs before and after the large one, which evens out a change in the machine's other load."""
    results = []
    for number, count in enumerate((100, ROWS // 10, ROWS, ROWS // 10)):
        write(file := folder / f"{number}-{name}", count)
        results.append(result := measure(file, "--model", MODEL, "--all"))
        print(f"{name:14} {file.stat().st_size / 1e6:4.0f} MB  {result.report['rows']:9,} rows {result}", flush=True)
    _, before, large, after = results  # The first only has the model described.
    wall = 2 * large.seconds / (before.seconds + after.seconds)
    cpu = 2 * large.cpu_seconds / (before.cpu_seconds + after.cpu_seconds)
    print(f"Ten times the rows: {wall:.1f} times the time, {cpu:.1f} times the CPU time", flush=True)
    return cpu <= 10 and large.peak_bytes < MOST_BYTES


def preview(folder: Path) -> bool:
    write_chats(first := folder / "first.jsonl", 10)
    print(f"Ten rows, with the model:  {measure(first, '--model', MODEL)}", flush=True)
    slowest = 0.0
    for name, write in WRITERS.items():
        write(file := folder / name)
        bare, tokenised = measure(file), measure(file, "--model", MODEL)
        size = file.stat().st_size / 1e6
        print(
            f"{name:14} {size:4.0f} MB  says {bare.report['rows']:9,} rows {bare}   with the model {tokenised}",
            flush=True,
        )
        slowest = max(slowest, bare.seconds, tokenised.seconds)
    return slowest < MOST_PREVIEW_SECONDS


def limits(folder: Path) -> bool:
    """The files are written by a process of their own, since a child's peak memory begins at its parent's."""
    (folder := folder / "limits").mkdir()
    subprocess.run([sys.executable, Path(__file__).parents[1] / "tests/support/oversized.py", folder], check=True)
    passed = True
    for file in sorted(folder.iterdir()):
        result = measure(file, action="check" if file.name.startswith("config") else "data", expected=2)
        cause = result.report["errors"][0]["message"]
        print(f"{file.name:28} {file.stat().st_size / 1e6:4.1f} MB {result}  {cause:.90}", flush=True)
        passed &= result.seconds < MOST_REFUSAL_SECONDS and result.peak_bytes < MOST_REFUSAL_BYTES
    return passed


def main(names: list[str]) -> int:
    parts = {
        "labels": partial(scale, "labels.csv", write_labelled),
        "chats": partial(scale, "chats.jsonl", write_chats),
        "preview": preview,
        "limits": limits,
    }
    with tempfile.TemporaryDirectory() as folder:
        passed = [parts[name](Path(folder)) for name in names or ("labels", "preview", "limits")]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
