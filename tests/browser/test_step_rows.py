"""The panel of a step's rows, and the same rows over HTTP and in brief."""

import json
import re
from types import SimpleNamespace

import httpx
import pytest
from playwright.sync_api import expect

from support import tiny
from support.console import HOSTILE, Console
from support.written import step_line
from trainwright.backend import Workspace
from trainwright.backend.manager.scheduling.submission import create_run

ROWS, BATCH, ODD_LINE = 45, 20, 27


@pytest.fixture(scope="module")
def site(tmp_path_factory, config):
    """One epoch in the file's order, with its steps written, not trained."""
    folder = tmp_path_factory.mktemp("step-rows")
    rows = [{"prompt": "the bird", "completion": "the red stone" + " and" * (line % 7)} for line in range(1, ROWS + 1)]
    rows[ODD_LINE - 1]["completion"] = HOSTILE
    file, workspace = tiny.write_jsonl(folder / "chats.jsonl", rows), Workspace(folder / "runs")
    settings = {"data.train": str(file), "data.shuffle": False, "data.eval_fraction": 0, "train.batch_size": BATCH}
    _, plan = workspace.plan(config | settings | {"train.epochs": 1})
    run = create_run(workspace.runs_dir, plan)
    run.update_state(status="stopped")
    with run.events_file.open("w") as events:
        for step, start in enumerate(range(0, ROWS, BATCH), 1):
            tokens = int(plan.data.train.lengths[start : start + BATCH].sum())
            print(json.dumps(json.loads(step_line(step, step + 0.5, step)) | {"tokens": tokens}), file=events)
    with Console(workspace.runs_dir) as console:
        yield SimpleNamespace(console=console, run=run, file=file)


def places(*lines):
    return [f"chats.jsonl, line {line}" for line in lines]


def test_the_panel_is_stepped_paged_and_closed_by_keyboard(site, page):
    page.goto(f"{site.console.origin}/?token={site.console.token}")
    page.goto(f"{site.console.origin}/run?id={site.run.id}")
    expect(page.locator(".live h1")).to_be_visible()
    panel = page.locator("#step-rows")
    shown = panel.locator("li b")
    expect(panel).to_have_count(0)
    chart = page.get_by_role("application").first
    expect(chart.locator(".main-svg").first).to_be_visible()
    for key in ("End", "ArrowLeft"):
        chart.press(key)
    expect(page.locator(".rows-brief b").first).to_have_text(places(ODD_LINE)[0])
    chart.press("Enter")
    expect(panel).to_be_focused()
    expect(shown.first).to_have_text(places(ODD_LINE)[0])
    expect(panel.locator("li pre mark").first).to_have_text(f"{HOSTILE}<|end|>")
    expect(panel.locator(".step-facts")).to_contain_text(re.compile(r"Epoch 1\s+Loss 2.5\s+.*\s+20 rows"))
    expect(panel.locator("li").last).to_be_attached()
    expect(shown.first).to_be_in_viewport()

    page.keyboard.press("Escape")
    expect(chart).to_be_focused()
    for key in ("End", "ArrowLeft", "Enter"):
        chart.press(key)

    panel.get_by_label("Order of the rows").select_option("file")
    expect(shown).to_have_text(places(*range(21, 37)))
    panel.get_by_role("button", name="Next rows").press("Enter")
    expect(shown).to_have_text(places(*range(37, 41)))
    expect(panel.get_by_role("button", name="Next rows")).to_be_focused()
    page.reload()
    expect(shown).to_have_text(places(*range(37, 41)))

    panel.get_by_role("button", name="Previous step").press("Enter")
    expect(shown).to_have_text(places(*range(1, 17)))
    expect(panel.get_by_role("button", name="Previous step")).to_be_disabled()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(panel.locator("h2")).to_have_text("Rows of step 2")
    site.file.write_text("")
    page.keyboard.press("Enter")
    expect(shown).to_have_text(places(*range(41, 46)))
    expect(panel.locator(".notice")).to_contain_text("chats.jsonl has changed since the run began")
    expect(panel.get_by_role("button", name="Next step")).to_be_disabled()
    page.keyboard.press("Escape")
    expect(panel).to_have_count(0)
    assert "rows=" not in page.url

    page.evaluate("() => { trainwright.setQuery({ rows: 9 }); trainwright.refresh() }")
    expect(panel.locator(".notice")).to_contain_text("has not trained a step 9")
    panel.get_by_role("button", name="Previous step").click()
    expect(shown).to_have_count(5)


def test_the_route_and_the_tooltips_fragment(site):
    headers = {"Authorization": f"Bearer {site.console.token}"}
    with httpx.Client(base_url=site.console.origin, headers=headers, trust_env=False, timeout=600) as client:
        found = client.get(f"/api/runs/{site.run.id}/steps/2/rows?start=5&limit=2").json()
        assert (found["total_rows"], [row["place"] for row in found["rows"]]) == (BATCH, places(26, 27))
        for rest, status in (("4/rows", 404), ("x/rows", 422), ("1/rows?order=odd", 422), ("1/rows?limit=-1", 422)):
            assert client.get(f"/api/runs/{site.run.id}/steps/{rest}").status_code == status
        brief, lacking = (client.get(f"/live/run/rows-brief?id={site.run.id}&step={step}").text for step in (2, 4))
    assert re.findall(r"line (\d+)", brief)[0] == str(ODD_LINE) and brief.count("<p>") == 3 and "and 17 more" in brief
    assert "<span>&lt;img src=x" in brief and "<img" not in brief
    assert "cannot be shown" in lacking
