"""The live pages in states that real runs seldom reach, written by hand, and all through a reverse proxy."""

import csv
import re
import tarfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support import charts
from support.commands import until
from support.console import HOSTILE, Console, field, fill_in
from support.proxy import PREFIX, reverse_proxy
from support.written import holding, step_line, write_run
from trainwright.backend import Workspace
from trainwright.backend.store.events import Answer
from trainwright.backend.store.records import Notice, RankReport, Stall

WEBHOOK = "https://name:password@hooks.example/T0/password"


def answers(step):
    return {"samples": [Answer(prompt=HOSTILE, wanted="the wanted reply", written=f"written at {step}")]}


def scores(step):
    return {"scores": {"loss": 3 - step / 100, "accuracy": step / 100}, "confusion": [(0, 0, 7), (1, 0, 2), (1, 1, 3)]}


def stall():
    rank = {"host": "box", "phase": "training", "step": 40}
    ranks = [
        RankReport(rank=0, frozen=False, collective="all_reduce", line="loop.py:9", stack=f"in {HOSTILE}", **rank),
        RankReport(rank=1, frozen=True, collective=None, line=None, stack="", **rank),
    ]
    return Stall(time=time.time(), summary="Rank 1 is frozen.", ranks=ranks)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    restart = Notice(time=time.time(), step=20, kind="restart", message="Rank 1 was killed.")
    chat = {"report.webhook": WEBHOOK, "train.batch_size": 8}
    site = SimpleNamespace(
        workspace=Workspace(root),
        chat=write_run(root, HOSTILE, 50, saves=(10, 20, 50), evaluation=answers, config=chat),
        labels=write_run(
            root, "intents", 80, saves=(16, 80), labels=("a", "<b>"), evaluation=scores, config={"task": "classify"}
        ),
        stalled=write_run(
            root, "stalled", 40, status="failed", diagnosis="It stalled.", stall=stall(), restarts=2, notices=[restart]
        ),
        running=write_run(root, "running", 30, total=100, status="running"),
        interrupted=write_run(root, "first", 10, total=100, status="interrupted"),
    )
    site.chat.log_file.write_text("".join(f"line {number} {HOSTILE}\n" for number in range(2000)))
    with holding(site.running):
        for name in ("second", "third"):
            write_run(root, name, 0, total=100, status="queued", attempt=0)
        with Console(root, arguments=["--root-path", PREFIX]) as site.console, reverse_proxy(site.console) as proxy:
            site.root = proxy.root
            yield site
    assert set(proxy.strays) <= {"/manifest.json", "/favicon.ico"}


@pytest.fixture
def visit(page, site):
    def go(path):
        page.goto(f"{site.root}/{path}{'&' if '?' in path else '?'}token={site.console.token}")
        expect(page.locator(".live .card:visible, #verdict").first).to_be_visible()

    return go


def test_the_queue_holds_what_was_interrupted_and_can_be_reordered_and_cancelled(page, visit, site):
    visit("runs")
    names = page.locator("#queue .lead a")
    expect(names).to_have_text(["first", "second", "third"])
    expect(page.locator("#queue [data-label='Waiting for']").first).to_have_text("running")
    for path in ("machine", f"run?id={site.interrupted.id}"):
        visit(path)
        expect(page.get_by_text("waiting for the run “running”").first).to_be_visible()
    visit("runs")
    page.get_by_role("button", name="Move up").last.click()
    expect(names).to_have_text(["first", "third", "second"])
    page.get_by_role("button", name="Move down").first.click()
    expect(names).to_have_text(["third", "first", "second"])
    page.get_by_role("button", name="Cancel").first.click()
    expect(names).to_have_text(["first", "second"])
    page.get_by_label("Search").press_sequentially("cancelled")
    expect(page.locator("#runs .lead a")).to_have_text(["third"])
    expect(page.get_by_label("Search")).to_have_value("cancelled")


def test_compared_runs_share_their_axes_and_show_only_the_keys_that_differ(page, visit):
    visit("runs")
    page.get_by_label(f"Select {HOSTILE}").check()
    page.get_by_label("Select running").check()
    expect(page.locator("#ticked")).to_contain_text("2 runs")
    page.get_by_role("link", name="Compare").click()
    expect(page.locator("#differences code")).to_have_text(["train.batch_size", "eval.every_steps", "report.webhook"])
    assert "password" not in page.content()
    # Fifty steps, each of 2,000 tokens and half a second.
    for axis, last in {"Tokens": 100_000, "Training time": 25, "Step": 50}.items():
        page.get_by_label("X-axis").select_option(label=axis)
        for chart in ("training-loss", "validation-loss"):
            until(lambda chart=chart, last=last: max(charts.line(page, chart)) == last)


def test_a_stall_is_shown_rank_by_rank_and_stays_open_while_the_page_polls(page, visit, site):
    visit(f"run?id={site.stalled.id}")
    expect(page.get_by_role("alert")).to_contain_text("It stalled.")
    expect(page.locator("#stall tbody tr")).to_contain_text([re.compile("40.*training.*all_reduce", re.S), "frozen"])
    page.get_by_text("loop.py:9").click()
    page.get_by_text("2 restarts").click()
    expect(page.locator("#tab-timeline")).to_contain_text("Rank 1 was killed.")
    expect(page.locator("#stall pre")).to_have_text(f"in {HOSTILE}")
    expect(page.locator("#stall pre")).to_be_visible()


def test_a_page_that_fails_is_not_called_an_outage(page, visit):
    visit("runs")
    page.route("**/live/runs*", lambda route: route.fulfill(status=500))
    expect(page.locator("#tw-offline")).to_contain_text("could not draw this page")


def test_a_run_shows_its_pace_samples_config_and_log(page, visit, site):
    visit(f"run?id={site.chat.id}")
    expect(page.locator("#speed")).to_contain_text(re.compile("4,000 tokens/s.*54% MFU", re.S))
    expect(page.locator("#memory")).to_contain_text(re.compile(r"3\.0 GiB of 16\.0 GiB.*3\.2 GiB estimated", re.S))
    expect(page.locator("#step-parts")).to_contain_text("backward 300 ms")
    expect(page.locator("#time-parts")).to_contain_text(
        re.compile(r"% of the time.*evaluations 3\.00 s.*saves 3\.60 s", re.S)
    )
    with page.expect_download() as download:
        page.get_by_role("link", name="Metrics as CSV").click()
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["eval_loss"]] == [0, 10, 20, 30, 40, 50]
    assert [float(row["loss"]) for row in rows[1:]] == [step.loss for step in site.workspace.metrics(site.chat.id)]

    page.get_by_role("tab", name="Samples").click()
    expect(page.locator("#tab-samples pre")).to_have_text(
        [HOSTILE, "written at 0", "written at 50", "the wanted reply"]
    )
    page.get_by_label("Step", exact=True).select_option("20")
    expect(page.locator(".written pre")).to_have_text("written at 20")

    page.get_by_role("tab", name="Log").click()
    expect(page.locator(".log")).to_contain_text("line 1999 ")
    first = int(page.locator(".log").inner_text().split()[1])
    page.get_by_role("button", name="Earlier").click()
    expect(page.locator("#log > div").last).to_have_text(f"line {first - 1} {HOSTILE}")
    page.get_by_role("button", name="Start").click()
    expect(page.locator(".log")).to_contain_text("line 0 ")

    page.get_by_role("tab", name="Config").click()
    expect(page.locator("#tab-config")).to_contain_text("webhook: https://hooks.example/…")
    assert "password" not in page.content()
    page.get_by_role("link", name="Clone").click()
    page.get_by_role("button", name="Recovery").click()
    expect(field(page, "report.webhook")).to_have_value(f"https://hooks.example/… (as in run {site.chat.id})")
    expect(page.locator("#answer:not(.stale) [data-key='model.name']")).to_be_visible()
    expect(page.locator("[data-key='report.webhook']")).to_have_count(0)


def test_a_classifier_has_its_scores_charted_and_its_mistakes_listed(page, visit, site):
    visit(f"run?id={site.labels.id}")
    expect(page.locator("#chart-validation-accuracy h3")).to_have_text("Validation accuracy %")
    assert charts.line(page, "validation-accuracy") == {step: step for step in range(0, 81, 16)}
    page.get_by_role("tab", name="Labels").click()
    expect(page.locator("#tab-labels td")).to_have_text(["<b>", "a", "2 of 5"])


def test_every_page_fits_a_phone(page, visit, site):
    page.set_viewport_size({"width": 390, "height": 844})
    chat, both = site.chat.id, f"id={site.chat.id}&id={site.labels.id}"
    tabs = [f"run?id={chat}&tab={tab}" for tab in ("charts", "samples", "checkpoints", "timeline", "config", "log")]
    others = [f"run?id={site.stalled.id}", f"compare?{both}", "checkpoints", f"checkpoint?run={chat}&step=50"]
    for path in ("runs", "machine", "jobs", "storage", *tabs, *others):
        visit(path)
        expect(page.locator("h1")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, path


def test_the_sub_path_without_its_last_slash_leads_to_the_opening_page(page, site):
    answer = page.request.get(f"{site.console.origin}{PREFIX}?token={site.console.token}")
    assert (answer.status, answer.url) == (200, f"{site.console.origin}{PREFIX}/")


@pytest.mark.parametrize("rewrites", [True, False], ids=["prefix taken off", "prefix left on"])
def test_behind_a_proxy_pages_poll_and_files_go_both_ways(page, site, model, chat_file, rewrites):
    page.context.clear_cookies()
    with reverse_proxy(site.console, rewrites) as proxy:
        fill_in(page, f"{proxy.root}/?token={site.console.token}", model(), chat_file)
        assert page.url == f"{proxy.root}/"
        assert [cookie["path"] for cookie in page.context.cookies()] == [PREFIX]
        assert Path(field(page, "data.train").input_value()).read_bytes() == chat_file.read_bytes()
        expect(page.locator("#verdict")).to_contain_text("38 rows for training (messages), 2 for validation")

        page.locator(".top").get_by_role("link", name="Runs").click()
        page.locator("#runs").get_by_role("link", name="running").click()
        step = site.workspace.show(site.running.id).step
        expect(page.locator("#step")).to_have_text(f"step {step} of 100")
        with site.running.events_file.open("a") as events:
            events.write(step_line(step + 1, 1.0, time.time()))
        expect(page.locator("#step")).to_have_text(f"step {step + 1} of 100")

        page.goto(f"{proxy.root}/checkpoint?run={site.chat.id}&step=50")
        address = f"{proxy.root}/api/runs/{site.chat.id}/checkpoints/50/download"
        expect(page.locator("#curl pre")).to_contain_text(f'Bearer $TRAINWRIGHT_TOKEN" {address}')
        assert site.console.token not in page.content()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        with tarfile.open(download.value.path()) as archive:
            assert archive.getmember(f"{site.chat.id}-step-50/model.safetensors").size == 50 * 1024
        page.goto("about:blank")
    assert set(proxy.strays) <= {"/manifest.json", "/favicon.ico"}
