"""Jobs, tidying and damage as a person meets them in Chromium.

A run that only claims to be training holds the cores, so whatever needs them waits, and nothing imports torch.
"""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
from browser.conftest import context, page  # noqa: F401
from playwright.sync_api import expect

from support.commands import until
from support.console import HOSTILE, Console, field
from support.disks import mounted
from support.jobs import without_processes
from support.machines import held_by_another_program
from support.written import holding, write_run
from trainwright.backend import InputError, Workspace
from trainwright.backend.checkpoints.exporters.hf import HuggingFaceFolder
from trainwright.backend.checkpoints.manifest import CoarseMerge
from trainwright.backend.errors import refusal
from trainwright.backend.manager.actions import exports
from trainwright.backend.manager.jobs.kinds import export
from trainwright.backend.manager.scheduling import leases

ODD = "模型 v1.0#50%?'x"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("pages")
    busy = write_run(root, "busy", 3, total=100, status="running")
    with holding(busy), Console(root, {"CUDA_VISIBLE_DEVICES": ""}) as console:
        yield SimpleNamespace(root=root, console=console, workspace=Workspace(root), busy=busy)


@pytest.fixture(scope="module")
def tab(context, site):  # noqa: F811
    """One for the live pages of all these tests, since starting Gradio takes longer than any of them."""
    faults = []
    with context.new_page() as tab:
        tab.on("pageerror", faults.append)
        tab.goto(f"{site.console.origin}/runs?token={site.console.token}")
        expect(tab.locator("#runs")).to_be_visible()
        yield tab
    assert faults == []


@pytest.fixture
def visit(tab, site):
    def go(path, **query):
        tab.goto(f"{site.console.origin}/{path}?{urlencode(query)}")
        expect(tab.locator(".live .card:visible").first).to_be_visible()

    return go


@pytest.fixture
def run(site, trained):
    """A copy of the LoRA run, in a folder whose name every address must escape."""
    yield shutil.copytree(trained["lora"].path, site.root / ODD)
    for job in site.workspace.jobs():
        site.workspace.cancel_job(job.id, wait=False)
        site.workspace.delete_job(site.workspace.wait_job(job.id, 60).id)
    for folder in (ODD, "exports"):
        shutil.rmtree(site.root / folder, ignore_errors=True)


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def test_an_export_is_one_job_that_outlives_the_page_and_the_console(tab, visit, site, run):
    visit("checkpoint", run=ODD, step=6)
    tab.get_by_role("button", name="Export", exact=True).dblclick()
    job = tab.locator("#export .job")
    expect(job).to_contain_text("Waiting for the run “busy”")
    press(tab, "Export")
    expect(tab.get_by_role("button", name="Export", exact=True)).to_be_enabled()
    assert len(site.workspace.jobs()) == 1
    tab.get_by_label("Push to the Hub as").fill("typed before")
    tab.reload()
    expect(tab.get_by_label("Push to the Hub as")).to_have_value("typed before")
    tab.get_by_label("Push to the Hub as").fill("")
    site.console.kill()
    site.console.start()
    expect(job.locator(".status")).to_have_text("waiting")
    expect(tab.locator("#jobs-active")).to_have_text("1")

    tab.get_by_label("Base model folder").fill("/typed/meanwhile")
    press(job, "Cancel")
    expect(job.locator(".status")).to_have_text("cancelled")
    expect(tab.get_by_label("Base model folder")).to_have_value("/typed/meanwhile")
    press(tab, "Export")
    expect(tab.locator("#export-answer")).to_contain_text("/typed/meanwhile: has no config.json")

    tab.get_by_label("Base model folder").fill("")

    visit("jobs")
    press(tab, "Retry")
    named = re.compile("Export step 6, merged.*· lora.*Waiting for the run “busy”", re.S)
    expect(tab.locator(".job")).to_contain_text(named)
    visit("checkpoints")
    expect(tab.locator(".job")).to_contain_text(named)
    visit("jobs")
    press(tab, "Cancel")
    press(tab, "Dismiss")
    expect(tab.locator(".live")).to_contain_text("No jobs yet")


def test_a_refused_push_a_coarse_merge_and_a_damaged_export_each_have_their_button(tab, visit, site, run, monkeypatch):
    def refuse(_folder, repository, *_):
        raise refusal(repository, f"could not be pushed to ({HOSTILE}).")

    without_processes(monkeypatch)
    monkeypatch.setattr(exports, "require_pushable", lambda *_: None)
    monkeypatch.setattr(export, "push_folder", refuse)
    monkeypatch.setattr(HuggingFaceFolder, "_coarse_merge", lambda _: CoarseMerge(dtype="bf16", drift=2, base_drift=1))
    visit("runs")
    with pytest.raises(InputError, match="could not be pushed"):
        site.workspace.export(ODD, merge=True, dtype="bf16", push="me/model")
    expect(tab.locator("#jobs-failed")).to_have_text("1")
    visit("jobs")
    expect(tab.locator("#jobs-failed")).to_be_hidden()

    visit("checkpoint", run=ODD, step=6)
    job = tab.locator("#export .job").last
    expect(job).to_contain_text(f"me/model could not be pushed to ({HOSTILE})")
    expect(job).to_contain_text("further from the trained model")
    assert tab.request.head(job.get_by_role("link", name="Download").evaluate("link => link.href")).ok
    press(job, "Export in fp32")
    until(lambda: site.workspace.jobs()[0].title == "Export step 6, merged, fp32")

    (kept,) = site.workspace.exports()
    expect(tab.locator("#exports .lead b")).to_have_text("Step 6 of lora, merged, bf16")
    Path(kept.model_dir, "model.safetensors").write_bytes(b"cut")
    expect(tab.locator("#exports")).to_contain_text("damaged")
    expect(tab.locator("#exports, #export").get_by_role("link", name="Download")).to_have_count(0)
    press(tab.locator("#exports"), "Export again")
    until(lambda: sum(job.title == "Export step 6, merged, bf16" for job in site.workspace.jobs()) == 1)


def test_a_job_that_waits_for_a_gpu_is_sent_to_the_cpu(tab, visit, site, run, monkeypatch):
    held_by_another_program(monkeypatch)
    without_processes(monkeypatch, in_turn=True)
    monkeypatch.setattr(leases, "_PATIENCE_SECONDS", 1e9)  # Or it would leave the GPU by itself.
    monkeypatch.setattr(leases, "devices_claimed", lambda _: {})
    site.workspace.verify_later(ODD, 6)
    visit("jobs")
    expect(tab.locator(".job")).to_contain_text("Waiting for another program")
    press(tab, "Use the CPU")
    expect(tab.locator(".job")).to_contain_text(re.compile(r"done.*Verified\.", re.S))


def test_a_damaged_run_offers_its_whole_checkpoints_and_a_way_forward(tab, visit, site, run):
    (run / "state.json").write_text("")
    (run / "checkpoints/step-000002/model/adapter_model.safetensors").write_text("cut")
    next((run / "checkpoints/step-000004/state").glob("*.distcp")).write_text("cut")
    visit("run", id=ODD)
    expect(tab.locator(".status")).to_have_text("damaged")
    expect(tab.locator("#damage")).to_contain_text("state.json is damaged")
    expect(tab.locator("#damage a")).to_have_text(["step 6", "step 4"])
    tab.get_by_role("link", name="step 4").click()
    expect(tab.locator("#resume-state")).to_contain_text("No run can resume from this step, but its model is whole")
    expect(tab.locator("#playground")).to_be_visible()
    assert tab.request.head(tab.get_by_role("link", name="Download").evaluate("link => link.href")).ok
    tab.go_back()
    press(tab, "Resume")
    expect(tab.locator(".status")).to_have_text("finished")

    (run / "run.json").write_text("")
    expect(tab.locator("#damage button")).to_have_text(["New run from step 6", "Remove the run"])
    expect(tab.get_by_role("link", name="Clone")).to_have_count(0)


def test_in_a_read_only_workspace_a_button_says_why_it_cannot_write(tab, visit, site, run):
    with mounted(site.root, "--bind", "-o", "ro", site.root):
        visit("checkpoint", run=ODD, step=6)
        expect(tab.locator("#read-only")).to_be_visible()
        press(tab, "Delete")
        expect(tab.locator("#tw-toast")).to_contain_text("read-only: it is mounted so")
    expect(tab.locator("#read-only")).to_have_count(0)
    assert [each.step for each in site.workspace.checkpoints(ODD)] == [2, 4, 6]


def test_a_start_outlives_its_page_and_one_that_failed_is_mended_in_the_form(page, site, run, config):  # noqa: F811
    asked = config | {"name": "mended", "task": "classify", "report.webhook": "http://127.0.0.1:9/password"}
    failed = site.workspace.wait_job(site.workspace.train_later(asked | {"train.epochs": "many"}).id, 180)
    page.goto(f"{site.console.origin}/runs?token={site.console.token}")
    expect(page.locator("#starts .job")).to_contain_text(re.compile("failed.*train.epochs", re.S))
    page.get_by_role("link", name="Edit in the form").click()
    expect(field(page, "train.epochs")).to_have_value("many")
    field(page, "train.epochs").fill("3")
    press(page, "Start")
    expect(page.locator("#starting")).to_contain_text("Not started")
    page.locator("#starting").get_by_role("button", name="Set Task to").click()
    expect(page.locator("#starting")).to_be_empty()

    page.reload()  # The link has had its turn.
    expect(field(page, "train.epochs")).to_have_value("3")
    assert "password" not in page.content() + page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_role("button", name="Start").dblclick()
    expect(page.locator("#starting [data-job]")).to_be_attached()
    page.goto("about:blank")
    job, lender = site.workspace.jobs()  # The failure that the form showed has been replaced.
    assert lender.id == failed.id
    started = site.workspace.spec(site.workspace.wait_job(job.id, 180).run_id).config
    assert (started.name, started.train.epochs, started.report.webhook) == ("mended", 3, asked["report.webhook"])
