"""One real run in Chromium, from an uploaded file to a model that loads."""

import re
import tarfile
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from support import charts, reference, tiny
from support.commands import until
from support.console import HOSTILE, Console, choose, field, fill_in, unfold


def shown_step(page):
    return int(page.locator("#step").inner_text().split()[1].replace(",", ""))


def test_upload_train_watch_lose_the_console_download_verify_and_load(page, workspace, model, stand_in_nvml, tmp_path):
    rows = [
        {"messages": [{"role": "user", "content": HOSTILE}, {"role": "assistant", "content": HOSTILE}]},
        *tiny.chats(199),
    ]
    # Hidden from CUDA, the stand-in's GPUs are read but never trained on, whichever torch is installed.
    with Console(workspace.runs_dir, stand_in_nvml | {"CUDA_VISIBLE_DEVICES": ""}) as console:
        fill_in(page, console.address, model(), tiny.write_jsonl(tmp_path / "my chats.jsonl", rows))
        expect(page.locator("#verdict")).to_contain_text("190 rows for training (messages), 10 for validation")
        expect(page.locator("#preview pre mark")).to_have_text(HOSTILE + "<|end|>")
        field(page, "train.epochs").fill("10")
        page.get_by_role("radio", name="Full fine-tuning").check()
        field(page, "train.learning_rate").fill("2e-3")
        unfold(page, "Compute")
        choose(page, "field-compute.tiled_mlp", "true")
        expect(page.locator("#verdict")).to_contain_text("240 steps at learning rate 0.002")
        page.get_by_role("button", name="Dry run").click()
        expect(page.locator("#rehearsal")).to_contain_text(
            re.compile(r"passed.*iB measured, against .*iB estimated.*tokens/s.*saved and verified", re.S)
        )
        assert workspace.list() == []
        field(page, "name").fill(HOSTILE)
        expect(page.locator("#rehearsal")).to_be_hidden()
        page.get_by_role("button", name="Start").click()

        expect(page.locator("h1")).to_have_text(HOSTILE)
        (run,) = workspace.list()
        rank = psutil.Process(until(lambda: (now := workspace.show(run.id)).step > 5 and now.rank_pids)[0])
        rank.suspend()  # So that the run outlasts the console, however fast the machine.
        Path(stand_in_nvml["NVML_PID_FILE"]).write_text(str(rank.pid))
        expect(page.locator("#devices")).to_contain_text(
            re.compile(r"GPU 0.*94%.*31\.0 GiB of 80\.0 GiB.*Rank 0.*iB RAM", re.S)
        )
        expect(page.locator(".chips")).to_contain_text(re.compile(r"✓ tiled MLPs\s*✓ weights updated"))
        expect(page.locator(".chips")).not_to_contain_text("checkpointing")
        before = shown_step(page)
        assert before > 5
        assert not any("torch/lib" in mapped.path for mapped in psutil.Process(console.process.pid).memory_maps())

        console.kill()
        expect(page.locator("#tw-offline")).to_be_visible()
        console.start()
        expect(page.locator("#tw-offline")).to_be_hidden()
        page.get_by_role("link", name="Machine").click()
        expect(page.locator("#gpu-0")).to_contain_text(
            re.compile(f"Used by run {re.escape(HOSTILE)}.*throttled by heat", re.S)
        )
        expect(page.locator("#gpu-1 [data-label=Utilization]")).to_have_text("unavailable")
        expect(page.locator("#gpu-1 [data-label=Temperature]")).to_have_text("62 °C")
        page.locator("#gpu-0 a").click()
        expect(page.locator(".status")).to_have_text("running")
        assert {1, before} <= charts.line(page).keys()

        page.get_by_role("button", name="Save and stop").click()
        expect(page.locator(".progress")).to_contain_text("saving, then stopping")
        rank.resume()
        page.get_by_role("button", name="Resume").click()
        expect(page.locator(".status")).to_have_text("finished")
        expect(page.locator("#held-out")).to_contain_text("↓")
        assert shown_step(page) == 240
        for tab, text in {
            "Asked / ran": "matmuls",
            "Charts": "Step time breakdown",
            "Samples": "At step 240",
            "Timeline": "Resumed from the checkpoint",
            "Config": HOSTILE,
            "Log": "step 240",
        }.items():
            page.get_by_role("tab", name=tab).click()
            expect(page.locator("[id^=tab-]")).to_contain_text(text)
        page.reload()
        expect(page.locator("#tab-log")).to_be_visible()

        page.get_by_role("link", name="Checkpoints").click()
        page.get_by_role("link", name="Open").first.click()
        expect(page.locator("#levels [data-outcome]")).to_have_text(["passed"] * 3)
        page.get_by_role("button", name="Verify files and tensors").click()
        expect(page.locator("#tw-toast")).to_contain_text("Verified.")

        page.get_by_label("Prompt", exact=True).fill("the red bird")
        page.locator("#playground").get_by_label("Max new tokens").fill("6")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#playground-status")).to_contain_text("Done.")
        trained, base = page.locator("#chats .bot-row").all_inner_texts()
        assert trained != base

        page.get_by_role("button", name="Export").click()
        expect(page.locator("#export .job")).to_contain_text("✓ Verified in fp32")
        with page.expect_download() as download:
            page.locator("#exports").get_by_role("link", name="Download").click()
        with tarfile.open(download.value.path()) as archive:
            archive.extractall(tmp_path / "download", filter="data")

        page.get_by_role("button", name="New run from this").click()
        expect(field(page, "model.name")).to_have_value(re.compile(f"{run.id}-step-240$"))
        assert workspace.verify(field(page, "model.name").input_value()).ok
        expect(field(page, "train.epochs")).to_have_value("10")

    (folder,) = (tmp_path / "download").iterdir()
    assert workspace.verify(folder).ok
    plan = workspace.plan(workspace.spec(run.id).config.model_dump())[1]
    held_out = [rows[index] for index in plan.data.held_out.selection]
    loss = reference.chat_loss(reference.load_stock(folder), folder, held_out)
    assert loss == pytest.approx(workspace.show(run.id).eval_loss, abs=0.02)
    assert loss < reference.chat_loss(reference.load_stock(model()), folder, held_out) - 0.1
