"""Reading the evaluations that are kept, from Python, the command line and HTTP. The rows are model-written."""

import csv
import io
import json
import shutil
import time

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from support.evaluated import made_up_rows, write_evaluation
from support.written import write_run
from trainwright.backend import InputError
from trainwright.backend.cli.app import app
from trainwright.backend.errors import RunNotFoundError
from trainwright.backend.store.drafts import drafting
from trainwright.backend.units import change, span
from trainwright.webui.api import REFUSALS, api_routes, refused


@pytest.fixture
def run(workspace):
    return write_run(workspace.runs_dir, "sums", 10, saves=(5, 10))


@pytest.fixture
def keep(workspace, run):
    return lambda rows, **more: write_evaluation(workspace.runs_dir, {"/data/valid.jsonl": rows}, run, 10, **more)


def numbers(workspace, kept, **asked):
    return [row.number for row in workspace.evaluation_rows(kept.id, **{"limit": None} | asked).rows]


def difference(row, name):
    return row.model.scores[name] - row.base.scores[name]


def table_of(content):
    return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))


def test_the_worst_regressions_come_first_in_each_metrics_own_direction(workspace, keep):
    kept = keep(rows := made_up_rows(60))

    def by(key):
        return [row.number for row in sorted(rows, key=key)]

    worst = by(lambda row: (difference(row, "exact_match"), -difference(row, "loss")))
    assert numbers(workspace, kept) == worst
    assert numbers(workspace, kept, order="best") == worst[::-1]
    assert numbers(workspace, kept, metric="loss") == by(lambda row: -difference(row, "loss"))
    assert numbers(workspace, kept, order="file") == list(range(1, 61))
    assert numbers(workspace, kept, offset=55, limit=10) == worst[55:]
    (first,) = workspace.evaluation_rows(kept.id, limit=1).rows
    assert first.model_dump() == rows[worst[0] - 1].model_dump() | {"change": "worse"}


def test_rows_without_the_score_come_last_and_a_model_alone_goes_by_its_own(workspace, keep):
    rows = made_up_rows(8)
    rows[2].model.scores["chrf"] = None
    kept = keep(rows)
    assert [numbers(workspace, kept, metric="chrf", order=order)[-1] for order in ("worst", "best")] == [3, 3]
    for row in rows:
        row.base = None
    expected = [row.number for row in sorted(rows, key=lambda row: -row.model.scores["loss"])]
    assert numbers(workspace, keep(rows, metric="loss")) == expected


def test_a_metric_that_only_a_whole_file_has_gives_way_to_one_of_the_rows(workspace, keep):
    kept = keep(rows := made_up_rows(8))
    for row in rows:
        del row.model.scores["exact_match"], row.base.scores["exact_match"]
    kept.rows_file(0).write_text("".join(row.model_dump_json() + "\n" for row in rows))
    found = workspace.evaluation_rows(kept.id)
    assert (found.metric, found.metrics) == ("chrf", ["chrf", "loss"])
    with pytest.raises(InputError, match=r"exact_match is not a score .* Use chrf or loss"):
        workspace.evaluation_rows(kept.id, metric="exact_match")


def test_filters_and_search_combine_and_are_counted(workspace, keep):
    rows = made_up_rows(60)
    rows[4].prompt, rows[6].base.answer, rows[9].reference = 'Die STRAẞE "A"\n\u2028', 'strasse "a"', "\x01Straße b"
    kept = keep(rows)
    tests = {
        "all": lambda row: True,
        "worse": lambda row: difference(row, "exact_match") < 0,
        "better": lambda row: difference(row, "exact_match") > 0,
        "cut_off": lambda row: row.number % 7 == 0,
        "seen": lambda row: row.number % 5 == 0,
        "unseen": lambda row: row.number % 5,
    }
    expected = {only: [row.number for row in rows if test(row)] for only, test in tests.items()}
    assert {only: numbers(workspace, kept, only=only, order="file") for only in tests} == expected
    assert workspace.evaluation_rows(kept.id).counts == {only: len(found) for only, found in expected.items()}
    searches = {"straße": [5, 7, 10], ' Straße "a" ': [5, 7], "line 60": [60], "prompt": [], "null": [], "\\": []}
    assert {text: numbers(workspace, kept, search=text, order="file") for text in searches} == searches
    found = workspace.evaluation_rows(kept.id, search="straße", only="seen")
    assert (found.found, found.total, found.counts["all"], found.counts["cut_off"]) == (2, 60, 3, 1)


@pytest.mark.parametrize("asked", [{"file": 1}, {"file": -1}, {"order": "x"}, {"only": "x"}, {"offset": -1}])
def test_nonsense_is_refused_by_its_name(workspace, keep, asked):
    with pytest.raises(InputError) as refusal:
        workspace.evaluation_rows(keep(made_up_rows(3)).id, **asked)
    assert [each.key for each in refusal.value.problems] == list(asked)


def test_the_csv_has_every_row_whole_and_no_formula(workspace, run):
    texts = ["=1+1", " @A1", "+x", "- item", "\tx", "'=2", "-5", "'plain", 'a,"b"\r\n=c', "日本語"]
    first, second = made_up_rows(600), made_up_rows(len(texts), name="=b.jsonl")
    for row, text in zip(second, texts, strict=True):
        row.prompt = row.reference = row.model.answer = row.base.answer = text
    kept = write_evaluation(workspace.runs_dir, {"/data/a.jsonl": first, "/data/=b.jsonl": second}, run, 10)
    table = table_of(b"".join(workspace.evaluation_csv(kept.id)))
    assert [(line["file"], int(line["row"]), line["base_answer"]) for line in table[:600]] == [
        ("a.jsonl", row.number, row.base.answer) for row in first
    ]
    assert [float(line["difference_loss"]) for line in table] == [difference(row, "loss") for row in first + second]
    assert [(line["seen_in_training"], line["model_cut_off"]) for line in table[13:15]] == [
        ("", "True"),
        ("prompt", "False"),
    ]
    for column in ("prompt", "reference", "model_answer", "base_answer"):
        assert [line[column] for line in table[600:]] == [f"'{text}" for text in texts[:6]] + texts[6:]
    assert (table[600]["file"], table[600]["place"]) == ("'=b.jsonl", "'=b.jsonl line 1")
    assert table_of(b"".join(workspace.evaluation_csv(kept.id, 1))) == table[600:]
    alike = write_evaluation(workspace.runs_dir, dict.fromkeys(("/a/test.csv", "/b/test.csv"), first[:1]), run, 10)
    assert [line["file"] for line in table_of(b"".join(workspace.evaluation_csv(alike.id)))] == [
        "/a/test.csv",
        "/b/test.csv",
    ]


def test_damage_is_named_and_hides_no_other_evaluation(workspace, keep):
    kept, other = keep(made_up_rows(9)), keep(made_up_rows(9))
    whole = kept.rows_file(0).read_bytes()
    assert len(numbers(workspace, kept)) == 9
    for content, words in ((whole[:-30], "is damaged"), (whole[: whole.index(b"\n") + 1], "has 1 row, but 9 were")):
        kept.rows_file(0).write_bytes(content)
        for read in (workspace.evaluation_rows, workspace.evaluation_csv):
            with pytest.raises(InputError, match=f"rows-0.jsonl: {words}"):
                read(kept.id)
    kept.report_file.write_text("{")
    assert [each.id for each in workspace.evaluations()] == [other.id]
    with pytest.raises(InputError, match=r"report\.json: is damaged"):
        workspace.evaluation(kept.id)
    workspace.delete_evaluation(kept.id)
    assert list(kept.path.parent.iterdir()) == [other.path]


def test_a_copy_of_a_run_has_its_own_evaluations(workspace, run, keep):
    kept = keep(made_up_rows(3))
    shutil.copytree(run.path, workspace.runs_dir / "copy")
    (copied,) = workspace.evaluations("copy")
    assert (copied.id, copied.model.run_id) == (f"{kept.id}-copy", "copy")
    assert workspace.evaluation(kept.id).model.run_id == run.id
    workspace.delete_evaluation(kept.id)
    with pytest.raises(RunNotFoundError):  # As a second click would.
        workspace.delete_evaluation(kept.id)
    assert workspace.evaluations() == [copied] == [workspace.evaluation(kept.id)]
    for nonsense in ("", "..", f"../{run.id}", "\0"):
        with pytest.raises(RunNotFoundError, match="no such evaluation"):
            workspace.delete_evaluation(nonsense)


def test_storage_clean_and_remove_know_of_them(workspace, run, keep):
    root, own = workspace.runs_dir, keep(made_up_rows(3), created_at=time.time() - 9)
    loose = write_evaluation(root, {"/a.jsonl": made_up_rows(300)}, model="/models/foreign")
    assert [[each.id for each in workspace.evaluations(of)] for of in (None, "sums")] == [[loose.id, own.id], [own.id]]
    on_disk = sum(512 * path.stat().st_blocks for path in (loose.path, *loose.path.iterdir()))
    assert workspace.storage().parts["Evaluations outside runs"] == on_disk

    left = [each.path.with_name(".260102-0000-0000ff.0123abcd") for each in (own, loose)]
    foreign = root / "evaluations/.notes.20260101"
    for folder in (*left, foreign):
        folder.mkdir()
        (folder / "rows-0.jsonl").write_text("{}")
    with drafting(own.path.with_name("260102-0000-0000fe")) as at_work:
        workspace.clean(yes=True)
        assert [path.exists() for path in (*left, at_work, foreign)] == [False, False, True, True]

    workspace.delete_checkpoint("sums", 10)
    assert len(workspace.evaluations()) == 2
    assert workspace.removal("sums").warnings == ["It takes 1 kept evaluation with it."]
    workspace.remove("sums")
    assert [each.id for each in workspace.evaluations()] == [loose.id]


def test_the_command_lists_shows_and_deletes(workspace, keep, tmp_path):
    def cli(*arguments, status=0):
        result = CliRunner().invoke(app, [*map(str, arguments), "--runs-dir", str(workspace.runs_dir)])
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    rows = made_up_rows(20)
    rows[6].prompt = "[bold]\x1b[2J needle"
    kept, sheet = keep(rows), tmp_path / "rows.csv"
    share = sum(row.model.scores["exact_match"] for row in rows) / 20
    assert f"exact match {share:.1%}" in cli("evaluations", "sums")
    words = cli("evaluations", "--show", kept.id[-6:], "--search", "needle", "--csv", sheet)
    assert all(each in words for each in ("[bold]\ufffd[2J needle", "Base (cut off)", "16 rows not seen in training"))
    assert len(table_of(sheet.read_bytes())) == 20
    assert "nothing is overwritten" in cli("evaluate", "sums", "--csv", sheet, status=2)
    assert "Put --data before each file" in cli("evaluate", "sums", "--data", "a.jsonl", "b.jsonl", status=2)
    assert "--show: is missing" in cli("evaluations", "--only", "worse", status=2)
    shown = cli("evaluations", "--show", kept.id, "--only", "seen", "--order", "file", "--json")
    assert (shown["report"]["id"], [row["number"] for row in shown["rows"]["rows"]]) == (kept.id, [5, 10, 15, 20])
    assert cli("evaluations", "--delete", kept.id, "--json") == []


def test_the_routes_give_what_python_does(workspace, keep):
    (served := FastAPI()).include_router(api_routes(workspace))
    for kind in REFUSALS:
        served.add_exception_handler(kind, refused)
    client, kept = TestClient(served), keep(made_up_rows(20))
    one = f"/api/evaluations/{kept.id}"
    stored = json.loads(kept.report_file.read_text())
    assert client.get("/api/evaluations?run=sums").json() == [client.get(one).json()] == [stored]
    rows = client.get(f"{one}/rows?only=seen&order=file&offset=1&limit=2").json()["rows"]
    assert [row["number"] for row in rows] == [10, 15]
    sheet = client.get(f"{one}/rows.csv")
    assert (len(table_of(sheet.content)), sheet.headers["content-type"]) == (20, "text/csv; charset=utf-8")
    assert [client.get(f"{one}/{end}").status_code for end in ("rows?order=x", "rows.csv?file=3")] == [422, 422]
    assert [client.delete(one).status_code for _ in range(2)] == [204, 404]


def test_a_small_difference_is_never_rounded_to_zero():
    assert [change(each, True) for each in (0.125, -0.0003, 0)] == ["+12.5 points", "-0.03 points", "0.0 points"]
    assert span((-0.5, 0.00002), False) == "-0.5 to +2e-5"
