"""GGUF export in Chromium: once for real, and over written records in a console that has no llama.cpp."""

import hashlib
import json
import re
import time
from pathlib import Path

from playwright.sync_api import expect

from support import gguf
from support.batched import Launch
from support.console import Console
from support.llama_cpp import python_without_llama_cpp
from support.written import holding, write_run
from support.written_gguf import TOO_FAR, write_gguf_export
from trainwright.backend.units import number, percent, size


def cells(place, name):
    return place.locator(f"[data-quantize={name}] :is(th, td)")


def tick_box(page, name):
    return page.get_by_role("checkbox", name=re.compile(f"^{name}"))


def test_two_quantizations_are_exported_compared_and_downloaded(page, workspace, llama_cpp, convertible, tmp_path):
    launch = Launch(workspace, 1, cpu=True)
    trained = launch.add(gguf.settings(tmp_path) | {"model.name": convertible, "checkpoint.reload_check": False})
    launch.run()
    trained.folder.update_state(status="finished", ended_at=time.time())
    checkpoint = workspace.checkpoints(trained.folder.id)[-1]
    with Console(workspace.runs_dir, {"CUDA_VISIBLE_DEVICES": ""}) as console:
        page.goto(f"{console.origin}/checkpoint?run={checkpoint.run_id}&step={checkpoint.step}&token={console.token}")
        expect(page.get_by_label("Weights")).to_be_visible()
        page.locator("#engine-ollama").click()
        body = page.get_by_role("button", name="Export as GGUF, q4_k_m").get_attribute("data-body")
        assert json.loads(body) == {"format": "gguf", "merge": False, "step": checkpoint.step, "quantize": ["q4_k_m"]}
        expect(tick_box(page, "q4_k_m")).to_be_hidden()
        page.get_by_label("GGUF, for").check()
        for label in ("Weights", "Dtype"):
            expect(page.get_by_label(label)).to_be_hidden()
        expect(page.locator("#llama-cpp")).to_have_count(0)
        tick_box(page, "q8_0").check()

        job, busy = page.locator("#export .job"), write_run(workspace.runs_dir, "busy", 3, total=9, status="running")
        with holding(busy):
            page.get_by_role("button", name="Export", exact=True).dblclick(delay=100)
            expect(job).to_contain_text("Waiting for the run “busy”")
            page.locator("#engine-llama-server").click()
            expect(page.locator("#serving-note")).to_contain_text("An export of this step is under way")
            page.reload()
            expect(job).to_contain_text("Waiting for the run “busy”")
            for name in ("q8_0", "q4_k_m"):
                expect(tick_box(page, name)).to_be_checked()
            busy.update_state(status="finished")
        (asked,) = workspace.jobs()
        assert workspace.wait_job(asked.id).status == "done"

        (kept,) = workspace.exports()
        assert [each.quantize for each in kept.gguf.kept] == kept.quantize == ["q8_0", "q4_k_m"]
        file = kept.gguf.kept[-1]
        content = Path(kept.model_dir, file.file).read_bytes()
        figures = [
            say for each in (file.from_trained, file.from_base) for say in (number(each.kl), percent(each.top_token))
        ]
        for place in (job, page.locator("#exports")):
            expect(cells(place, "q4_k_m")).to_have_text(["q4_k_m", size(len(content)), *figures, "Download Modelfile"])
            expect(place.locator(".answer")).to_contain_text(f"The smallest file, q4_k_m ({size(len(content))})")
        with page.expect_download() as download:
            job.get_by_role("link", name=f"Download {file.file}").click()
        got = Path(download.value.path()).read_bytes()
        assert (download.value.suggested_filename, got[:4], got == content) == (file.file, b"GGUF", True)
        assert f"{hashlib.sha256(got).hexdigest()}  {file.file}" in Path(kept.model_dir, "SHA256SUMS").read_text()
        with page.expect_download() as download:
            job.get_by_role("link", name="Download the Modelfile for q4_k_m").click()
        assert download.value.suggested_filename == file.modelfile
        assert file.file in Path(download.value.path()).read_text()
        page.set_viewport_size({"width": 390, "height": 800})
        fits = "cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)"
        assert page.locator("#exports [data-quantize] :is(th, td)").evaluate_all(fits)
        page.goto("about:blank")


def test_the_form_says_what_stands_in_the_way_and_a_failure_what_to_try(page, tmp_path):
    (root := tmp_path / "runs").mkdir()
    chat = write_run(root, "chat", 50, saves=(50,))
    labels = write_run(root, "intents", 16, saves=(16,), labels=("a", "b"), config={"task": "classify"})
    failed, _ = write_gguf_export(chat, 50, "q2_k")
    without = {"TRAINWRIGHT_LLAMA_CPP": "", "PIP_NO_INDEX": "1"}  # So that setting it up fails at once.
    with Console(root, without, python=python_without_llama_cpp(tmp_path / "python")) as console:
        page.goto(f"{console.origin}/checkpoint?run={labels.id}&step=16&token={console.token}")
        form, export = page.locator("#export"), page.get_by_role("button", name="Export", exact=True)
        expect(form).to_contain_text("is offered only for causal language models")
        expect(page.get_by_label("Dtype")).to_be_visible()
        expect(page.get_by_label("GGUF, for")).to_be_hidden()

        page.goto(f"{console.origin}/checkpoint?run={chat.id}&step=50")
        job = page.locator(f"#job-{failed}")
        expect(job.locator(".notice")).to_have_text(TOO_FAR)
        expect(cells(job, "q2_k")).to_have_text(["q2_k", "8.0 KiB", "1.75", "41.0%", "0.875", "55.0%", "✕ failed"])
        with page.expect_request("**/export-later") as request:
            job.get_by_role("button", name="Export as q8_0").click()
        assert request.value.post_data_json == {"step": 50, "format": "gguf", "quantize": ["q8_0"]}
        expect(page.locator("#tw-toast")).to_contain_text(advice := "Press “Set up llama.cpp” in the export form")

        page.get_by_label("GGUF, for").check()
        page.get_by_role("checkbox", name="q4_k_m 58.4 MiB").uncheck()  # 10^8 weights of 4.9 bits.
        export.click()
        expect(page.locator("#export-answer")).to_have_text("Quantizations: needs at least one ticked.")
        tick_box(page, "q6_k").check()
        export.click()
        expect(page.locator("#export-answer")).to_contain_text(advice)
        page.reload()
        expect(tick_box(page, "q6_k")).to_be_checked()
        expect(tick_box(page, "q4_k_m")).not_to_be_checked()
        page.get_by_role("button", name="Set up llama.cpp").click()
        expect(page.locator("#llama-cpp .job")).to_have_attribute("data-status", "failed")

        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        page.goto("about:blank")
