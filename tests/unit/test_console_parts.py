"""The console's parts that need neither a server nor a browser."""

import asyncio
import html
import json
import re

import pytest
from starlette.datastructures import QueryParams

from support.evaluated import made_up_rows, write_evaluation
from support.written import step_line, write_run
from support.written_sweeps import write_sweep
from trainwright.backend import InputError, Workspace
from trainwright.backend.manager.run_info import open_index, read_history
from trainwright.backend.store.history import HistoryReader
from trainwright.backend.store.queries import CheckpointQuery
from trainwright.backend.store.run_folder import RunFolder
from trainwright.webui.pages import LIVE_PAGES, build_pages, polling
from trainwright.webui.pages.run import page as run
from trainwright.webui.rendering import render
from trainwright.webui.server import uploads
from trainwright.webui.server.proxy import as_root_path


def test_a_long_history_is_read_whole_and_its_spike_reaches_the_page(tmp_path):
    folder = write_run(tmp_path, "long", 3000, total=6000)
    before = read_history(folder)
    with folder.events_file.open("a") as events:
        events.writelines(step_line(step, {4321: 99.0, 4400: None}.get(step, 1.0), 0) for step in range(3001, 6001))
    for history in (read_history(folder), HistoryReader(folder.events_file).read()):
        assert [step.step for step in history.steps] == list(range(1, 6001))
        assert history.steps[4399].loss is None
    assert len(before.steps) == 3000
    page = run.view(Workspace(tmp_path), QueryParams({"id": folder.id}))
    line = json.loads(html.unescape(re.search('data-figure="(.*?)"', page)[1]))["lines"][0]
    assert {4321: 99, 4400: None}.items() <= dict(zip(line["x"], line["y"], strict=True)).items()
    assert len(page) < 100_000


def test_a_sweep_of_long_runs_is_parsed_once_and_sends_a_small_page(tmp_path, monkeypatch):
    sweep, runs = write_sweep(tmp_path, ["seed"], {(str(seed),): [2.0] for seed in range(20)})
    for folder in runs:
        with folder.events_file.open("a") as events:
            events.writelines(step_line(step, 1.0 + step % 2, 0) for step in range(11, 1501))
    workspace, query = Workspace(tmp_path), QueryParams({"id": sweep})
    page = LIVE_PAGES["sweep"].view(workspace, query)
    lines = json.loads(html.unescape(re.findall('data-figure="(.*?)"', page)[1]))["lines"]
    assert [line["y"][-1] for line in lines] == pytest.approx([1.5] * 20, abs=0.02)  # Smoothed, not 1 or 2.
    assert len(page) < 150_000
    monkeypatch.setattr(HistoryReader, "_take", None)
    assert LIVE_PAGES["sweep"].view(workspace, query) == page


@pytest.fixture
def many(tmp_path):
    for number in range(7):
        write_run(tmp_path, f"Run {'Émile' if number % 2 else '100%'}", 10, saves=(2, 10))
    return tmp_path


def test_the_index_pages_and_searches(many):
    index = open_index(many)
    ids = [info.id for info in index.runs()]
    pages = [index.find_runs("", start, 3) for start in (0, 3, 6, 60)]
    assert [[info.id for info in page.items] for page in pages] == [ids[:3], ids[3:6], ids[6:], ids[6:]]
    assert [index.find_runs(words, 0, 9).found for words in ("ÉMILE run", "%", "_", "finished")] == [3, 4, 0, 7]


def test_the_index_sorts_and_filters_checkpoints_as_python_would(many):
    index = open_index(many)
    everything = index.checkpoints()
    found = index.find_checkpoints(CheckpointQuery(worst_score=2.1, sort="score", descending=False), 0, 50)
    losses = sorted(info.scores["loss"] for info in everything if info.scores["loss"] <= 2.1)
    assert [info.scores["loss"] for info in found.items] == losses
    assert 7 < len(losses) < 14
    small = index.find_checkpoints(CheckpointQuery(words="émile", most_bytes=2048), 0, 50)
    assert (small.found, small.found_disk_bytes, small.disk_bytes) == (3, 3 * 2048, 7 * 12 * 1024)


def test_a_lost_index_gives_the_newest_runs_first_and_says_how_many_are_left(many):
    first, second = (open_index(many).find_runs("", 0, 9, seconds=0) for _ in range(2))
    assert [(page.total, page.unread) for page in (first, second)] == [(1, 6), (2, 5)]
    assert second.items == open_index(many).runs()[:2]


@pytest.mark.parametrize("page", LIVE_PAGES)
@pytest.mark.parametrize("junk", ["", "-1", "nan", "1e99", "'\"<x>"])
def test_nonsense_in_an_address_gives_a_page(many, page, junk):
    names = ("start", "q", "at", "until", "by", "sort", "kind", "metric", "score", "size", "show", "edit")
    folder = next(many.glob("2*")).name
    query = dict.fromkeys(names, junk) | {"id": folder, "run": folder, "step": 2 if page == "checkpoint" else junk}
    if page == "evaluation":
        kept = write_evaluation(many, {"/<x>.jsonl": made_up_rows(3)}, RunFolder(many / folder), 2)
        query |= dict.fromkeys(("file", "order", "only"), junk) | {"id": kept.id}
    if page == "sweep":
        curves = {("1", "0"): [2.0], ("2", "0"): [1.0], ("2", "1"): []}
        query |= dict.fromkeys(("colour", "runs"), junk)
        query["id"], _ = write_sweep(many, ["train.epochs", "seed"], curves, name="<x>")
    for tab in ("timeline", "log", junk) if page == "run" else (junk,):
        html = LIVE_PAGES[page].view(Workspace(many), QueryParams(query | {"tab": tab}))
        assert "<h1>" in html
        assert "<x>" not in html


def test_a_command_in_a_message_is_set_as_code_and_nothing_else_is_markup():
    html = render("not_found.html", message="<i> See `trainwright <b>`.", section="runs")
    assert "&lt;i&gt; See <code>trainwright &lt;b&gt;</code>." in html


@pytest.mark.parametrize("announced", [0, 12])
def test_an_upload_past_the_limit_leaves_nothing_behind(tmp_path, monkeypatch, announced):
    async def chunks():
        for _ in range(3):
            yield b"rows"

    monkeypatch.setattr(uploads, "MAX_UPLOAD_BYTES", 10)
    with pytest.raises(InputError, match="is over 10 B"):
        asyncio.run(uploads.receive_upload("big.jsonl", announced, chunks(), tmp_path))
    assert list((tmp_path / "uploads").iterdir()) == []


def test_a_root_path_is_tidied_or_refused():
    assert [as_root_path(text) for text in ("", "/", "a/b/", "/a")] == ["", "", "/a/b", "/a"]
    released = {"/jobs", "/storage", "/evaluation", "/evaluations", "/sweep"}  # Accepted before they were pages.
    assert {as_root_path(text) for text in released} == released
    for text in ("https://example.com/a", "/a/../b", "/a b", *({f"/{page}" for page in LIVE_PAGES} - released)):
        with pytest.raises(InputError, match="--root-path"):
            as_root_path(text)


def test_the_pages_give_gradio_only_plain_values(tmp_path):
    """It copies them for each visit. One that holds a function drags the whole app along, and a traceback with it."""
    json.dumps(build_pages(Workspace(tmp_path)).get_config_file()["components"])


def test_what_was_rendered_ahead_serves_one_opening_and_never_a_click(many, monkeypatch):
    monkeypatch.setattr(polling, "_AHEAD_SECONDS", 3600)
    workspace = Workspace(many)
    renderings, names = polling.Renderings(workspace), iter(f"new name {number}" for number in range(9))

    def shows_a_change(purpose):
        name = workspace.rename(workspace.list()[0].id, next(names)).name
        return name.encode() in renderings.get("runs", "", purpose)

    purposes = ("ahead", "first", "first", "ahead", "click")
    assert [shows_a_change(purpose) for purpose in purposes] == [True, False, True, True, True]
