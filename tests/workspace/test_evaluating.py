"""`evaluate` with real models: from the console in Chromium, from the command line and over HTTP."""

import csv
import io
import json
import re
import shutil
import tarfile
from types import SimpleNamespace

import pytest
from browser.conftest import context, page  # noqa: F401
from fastapi import FastAPI
from fastapi.testclient import TestClient
from playwright.sync_api import expect
from typer.testing import CliRunner

from support import tiny
from support.console import HOSTILE, Console
from support.jobs import without_processes
from support.written import holding, write_run
from trainwright.backend import Workspace
from trainwright.backend.cli.app import app
from trainwright.webui.api import api_routes


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("evaluating")
    shutil.copytree(trained["lora"].path, root / trained["lora"].id)
    with Console(root, {"CUDA_VISIBLE_DEVICES": ""}) as console:
        yield SimpleNamespace(root=root, console=console, workspace=Workspace(root), run=trained["lora"].id)


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def test_the_form_leads_through_a_failure_and_a_cancel_to_the_verdict(page, site, tmp_path):  # noqa: F811
    test_file = tiny.write_jsonl(tmp_path / "test.jsonl", [*tiny.chats(9, seed=7), {"messages": HOSTILE}])
    general = tiny.write_jsonl(tmp_path / "general.jsonl", tiny.chats(5, seed=8))
    page.goto(f"{site.console.origin}/checkpoint?run={site.run}&step=4&evaluate=open&token={site.console.token}")
    form = page.locator("#evaluate-form")
    form.locator("input[type=file]").set_input_files([test_file, general])
    expect(form.get_by_label("Data files")).to_have_value(re.compile(r"uploads/.*/test.jsonl\n.*/general.jsonl$"))
    form.get_by_label("Metrics").click()
    page.get_by_role("option", name="chrf").click()
    form.get_by_label("At step").fill("2")
    form.get_by_label("Max new tokens").fill("few")
    press(form, "Evaluate")
    expect(form).to_contain_text("Max new tokens: must be a whole number.")
    form.get_by_label("Max new tokens").fill("3")

    site.console.kill()
    expect(page.locator("#tw-offline")).to_be_visible()
    site.console.start()
    expect(page.locator("#tw-offline")).to_be_hidden()
    page.reload()
    expect(form.get_by_label("Max new tokens")).to_have_value("3")
    form.get_by_role("button", name="Evaluate", exact=True).dblclick()
    job = page.locator("#jobs .job")
    expect(job).to_have_attribute("data-status", "failed")
    expect(job).to_contain_text("line 10")
    assert len(site.workspace.jobs()) == 1

    with holding(busy := write_run(site.root, "busy", 3, total=100, status="running")):
        page.evaluate("sessionStorage.clear()")  # As in another tab: the link alone fills in the form.
        page.get_by_role("link", name="Add data.skip_bad_rows=true to the form").click()
        expect(form.get_by_label("Other settings")).to_have_value("data.skip_bad_rows=true")
        press(form, "Evaluate")
        expect(job).to_contain_text("Waiting for")
        press(job, "Cancel")
        expect(job).to_have_attribute("data-status", "cancelled")
        busy.update_state(status="finished")
    press(job, "Retry")
    expect(page.locator("#verdict")).to_be_visible()
    (report,) = site.workspace.evaluations()
    assert (report.model.step, report.base.step, report.metric, report.max_new_tokens) == (4, 2, "chrf", 3)
    assert [file.rows for file in report.files] == [9, 5]
    expect(page.locator("#verdict h2")).to_have_text(report.summary)
    expect(page.locator("#rows .compared")).to_have_count(9)

    page.get_by_role("link", name="Jobs").click()
    page.get_by_role("link", name="Open the evaluation").click()
    expect(page.locator("#verdict")).to_be_visible()
    page.evaluate("sessionStorage.clear()")
    page.get_by_role("link", name="Allow 6 tokens…").click()
    filled = {"Max new tokens": "6", "At step": "2", "Other settings": "data.skip_bad_rows=true"}
    for label, value in filled.items():
        expect(form.get_by_label(label)).to_have_value(value)
    expect(form.locator(".token")).to_have_text("chrf")


def test_the_command_and_the_route_give_the_same_report(workspace, copy_of, monkeypatch, tmp_path):
    def cli(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments), "--runs-dir", str(workspace.runs_dir)])
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    without_processes(monkeypatch)
    run = copy_of("lora")
    data, sheet = tiny.write_jsonl(tmp_path / "test.jsonl", tiny.chats(12, seed=9)), tmp_path / "rows.csv"
    asked = ("--data", data, "--step", 2, "--metric", "loss", "--max-rows", 10, "data.max_length=200")
    report = cli("evaluate", "lora", *asked, "--csv", sheet, "--json")
    loss = report["scores"]["loss"]
    assert report["verdict"] in ("better", "worse", "unclear") and report["model"]["step"] == 2
    assert loss["interval"][0] < loss["difference"] == pytest.approx(loss["model"] - loss["base"])
    assert report["asked"]["overrides"] == ["data.max_length=200"]
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        assert [line["row"] for line in csv.DictReader(file)] == [str(number) for number in range(1, 11)]
    assert report["summary"] in cli("jobs", "--wait", report["id"])

    (served := FastAPI()).include_router(api_routes(workspace))
    body = {"target": workspace.checkpoint("lora", 2).model_dir, "data": str(data), "metrics": ["loss"], "max_rows": 10}
    answer = TestClient(served).post("/api/evaluate", json=body).json()
    assert answer["scores"]["loss"]["difference"] == pytest.approx(loss["difference"])

    job = cli("evaluate", "lora", "--metric", "loss", "--detach", "--json")
    assert workspace.wait_job(job["id"]).status == "done"
    with tarfile.open(fileobj=io.BytesIO(b"".join(workspace.checkpoint_archive("lora", 6).stream()))) as archive:
        card = archive.extractfile(f"{run.id}-step-6/README.md").read().decode()
    section = card[card.index("## Evaluations") : card.index("## Recipe")]
    assert "validation rows" in section and "SHA-256" not in section and "/" not in section
    assert f"| loss | {workspace.checkpoint('lora', 6).scores['loss']:.4g} |" in section
