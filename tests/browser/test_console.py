"""The console in Chromium, used as a person would."""

import re
import tarfile
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from support import reference, tiny
from support.commands import until
from support.console import Console
from support.tiny import claim_another_layer
from trainwright.backend.telemetry.gpus import read_gpus

HOSTILE = "<img src=x onerror=alert(1)>${alert(2)}{{7*7}}"


def field(page, key):
    return page.locator(f'[id="field-{key}"]').locator("input, textarea")


def fill_in(page, console, model_dir, file):
    page.goto(console.address)
    expect(field(page, "data.train")).to_have_value(re.compile("lighthouse.jsonl$"))
    field(page, "model.name").fill(str(model_dir))
    page.locator("#upload input[type=file]").set_input_files(file)
    expect(field(page, "data.train")).to_have_value(re.compile(f"{file.name}$"))
    expect(page.locator("#preview")).to_contain_text(file.name)


def shown_step(page):
    return int(page.locator("#step").inner_text().split()[1].replace(",", ""))


def test_upload_train_watch_lose_the_console_download_verify_and_load(page, workspace, model, stand_in_nvml, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": HOSTILE}, {"role": "assistant", "content": HOSTILE}]},
        *tiny.chats(199),
    ]
    # Hidden from CUDA, the stand-in's GPUs are read but never trained on, whichever torch is installed.
    with Console(workspace.runs_dir, stand_in_nvml | {"CUDA_VISIBLE_DEVICES": ""}) as console:
        fill_in(page, console, model(), tiny.write_jsonl(tmp_path / "my chats.jsonl", rows))
        expect(page.locator("#verdict")).to_contain_text("200 rows (messages), 10 held out")
        expect(page.locator("#preview pre mark")).to_have_text(HOSTILE + "<|end|>")
        field(page, "name").fill(HOSTILE)
        field(page, "train.epochs").fill("10")
        expect(page.locator("#verdict")).to_contain_text("240 steps")
        page.get_by_role("button", name="Start").click()

        expect(page.locator("h1")).to_have_text(HOSTILE)
        (run,) = workspace.list()
        rank = psutil.Process(until(lambda: (now := workspace.show(run.id)).step > 5 and now.rank_pids)[0])
        rank.suspend()  # So that the run outlasts the console, however fast the machine.
        Path(stand_in_nvml["NVML_PID_FILE"]).write_text(str(rank.pid))
        expect(page.locator("#devices")).to_contain_text(
            re.compile(r"GPU 0.*94%.*31\.0 GiB of 80\.0 GiB.*Rank 0.*iB RAM", re.S)
        )
        expect(page.locator(".chips")).to_contain_text("✓ weights moved")
        before = shown_step(page)
        assert before > 5
        assert not any("torch/lib" in mapped.path for mapped in psutil.Process(console.process.pid).memory_maps())

        console.kill()
        expect(page.locator("#tw-offline")).to_be_visible()
        console.start()
        expect(page.locator("#tw-offline")).to_be_hidden()
        page.get_by_role("link", name="Machine").click()
        expect(page.locator("#gpu-0")).to_contain_text(
            re.compile(f"slowed by heat.*Held by {re.escape(HOSTILE)}", re.S)
        )
        expect(page.locator("#gpu-1")).to_contain_text(re.compile(r"Load\s*unavailable.*62 °C", re.S))
        page.locator("#gpu-0 a").click()
        expect(page.locator(".status")).to_have_text("running")
        readings = page.locator("polyline").first.get_attribute("data-readings")
        assert readings.startswith("step 1: ")
        assert f"step {before}: " in readings

        page.get_by_role("button", name="Save and stop").click()
        expect(page.locator(".progress")).to_contain_text("saving, then stopping")
        rank.resume()
        page.get_by_role("button", name="Resume").click()
        expect(page.locator(".status")).to_have_text("finished")
        expect(page.locator("#held-out")).to_contain_text("↓")
        assert shown_step(page) == 240
        for tab, text in {
            "Asked / ran": "matrix products",
            "Timeline": "Resumed from step",
            "Config": HOSTILE,
            "Log": "step 240",
        }.items():
            page.get_by_role("tab", name=tab).click()
            expect(page.locator("[id^=tab-]")).to_contain_text(text)
        page.reload()
        expect(page.locator("#tab-log")).to_be_visible()

        page.get_by_role("link", name="Checkpoints").click()
        page.get_by_role("button", name="Verify").first.click()
        expect(page.locator("#tw-toast")).to_contain_text("Verified.")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").first.click()
        with tarfile.open(download.value.path()) as archive:
            archive.extractall(tmp_path / "download", filter="data")

        page.set_viewport_size({"width": 390, "height": 844})
        for path in (f"run?id={run.id}", f"runs?compare={run.id}", "checkpoints", "machine", f"?clone={run.id}"):
            page.goto(f"{console.origin}/{path}")
            expect(page.locator(".live .card, #verdict .good").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
        expect(field(page, "train.epochs")).to_have_value("10")

    (folder,) = (tmp_path / "download").iterdir()
    assert workspace.verify(folder).ok
    plan = workspace._preflight(workspace._folder(run.id).spec().config.model_dump())[1]
    held_out = [rows[index] for index in plan.data.held_out.selection]
    loss = reference.chat_loss(reference.load_stock(folder), folder, held_out)
    assert loss == pytest.approx(workspace.show(run.id).eval_loss, abs=0.02)
    assert loss < reference.chat_loss(reference.load_stock(model()), folder, held_out) - 0.1


def test_empty_pages_mistakes_in_the_form_and_a_failed_run(page, workspace, model, chat_file):
    with Console(workspace.runs_dir) as console:
        page.goto(console.origin)
        page.get_by_label("Token").fill(console.token)
        page.get_by_role("button", name="Open").click()
        expect(page.get_by_role("button", name="Start")).to_be_in_viewport()
        pages = {
            "runs": "No runs yet",
            "checkpoints": "No checkpoints yet",
            "run?id=<b>": "<b>: no such run",
            "machine": "Nothing is training",
        }
        for path, text in pages.items():
            page.goto(f"{console.origin}/{path}")
            expect(page.locator(".live")).to_contain_text(text)
        expect(page.locator(".live")).to_contain_text("GPU 0" if read_gpus() else "No GPU")

        fill_in(page, console, model(prepare=claim_another_layer), chat_file)
        page.get_by_role("button", name="Training").click()
        field(page, "lora.rank").fill("0")
        field(page, "train.learning_rate").fill(HOSTILE)
        expect(page.locator("#verdict")).to_contain_text("2 things to mend")
        expect(page.locator('[id="field-lora.rank"]')).to_have_attribute("data-error", re.compile("^0 is not allowed"))
        page.get_by_role("button", name="Start").click()
        page.get_by_role("radio", name="All weights").check()
        expect(field(page, "lora.rank")).to_be_hidden()
        assert workspace.list() == []
        field(page, "train.learning_rate").fill("3e-4")
        expect(page.locator("#verdict")).to_contain_text("at 3e-4")
        expect(page.locator("[data-error]")).to_have_count(0)
        page.get_by_role("button", name="Start").click()
        expect(page.get_by_role("alert").first).to_contain_text("lacks 9 of the weights")

        page.get_by_role("link", name="Runs").click()
        expect(page.locator("tbody .status")).to_have_text("failed")
        page.get_by_label("Search").press_sequentially("finished")
        expect(page.locator(".live")).to_contain_text("No run matches")
        expect(page.get_by_label("Search")).to_have_value("finished")
