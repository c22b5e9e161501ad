"""Images on a run's and a checkpoint's page."""

import base64
import io
import shutil

from playwright.sync_api import expect

from support import images
from support.console import Console
from support.written import holding, write_run
from trainwright.backend.checkpoints.outputs import Loading, Recorded, write_recorded
from trainwright.backend.checkpoints.side_files import verdict_file
from trainwright.backend.config.loading import load_config
from trainwright.backend.preflight.models import description_folder, locate_model
from trainwright.backend.store.events import Answer


def data_url(seed):
    images.drawn(seed).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def samples(step):
    answer = {"prompt": "[image]What is this?", "wanted": "a shape"}
    return {"samples": [Answer(**answer, written=f"{seed} at {step}", images=[data_url(seed)]) for seed in (0, 1)]}


def test_samples_show_their_images_and_the_playground_sends_those_chosen(page, cache, tmp_path):
    model = images.make_wrapper(tmp_path / "model")
    config = load_config(images.described({"model.name": str(model), "data.train": "unused"}, cache)).config
    run = write_run(tmp_path / "runs", "shapes", 50, saves=(50,), evaluation=samples)
    shutil.copytree(description_folder(locate_model(config.model), config, cache), run.base_model)
    lacks = dict.fromkeys(("grown_rows", "pad_token_id"))
    loading = Loading(auto_class="AutoModelForCausalLM", generates=True, labels=[], new_modules=[], **lacks)
    ran = {"precision": "fp32", "quantize": "none", "device": "cpu", "attention": "sdpa", "own_code": False}
    write_recorded(run.checkpoint(50) / "model", Recorded(task="sft", base=None, loading=loading, probe=None, **ran))
    verdict_file(run.checkpoint(50)).unlink()  # Or the new file would be found to be in no manifest.
    images.drawn(0).save(file := tmp_path / "<b>shape.png")
    with Console(
        tmp_path / "runs", {"GRADIO_TEMP_DIR": str(tmp_path / "gradio"), "CUDA_VISIBLE_DEVICES": ""}
    ) as console:
        page.goto(f"{console.origin}/run?id={run.id}&tab=samples&token={console.token}")
        second = page.locator("section:has(.shown-images)").last
        expect(second.locator("img")).to_have_attribute("src", data_url(1))
        expect(second.locator(".columns pre")).to_have_text(["1 at 0", "1 at 50", "a shape"])

        page.goto(f"{console.origin}/checkpoint?run={run.id}&step=50")
        box, chosen = page.get_by_label("Prompt", exact=True), page.locator("#prompt input[type=file]")
        expect(page.get_by_role("button", name="Upload a file")).to_be_visible()
        (tmp_path / "notes.png").write_text("no image")
        chosen.set_input_files([file, tmp_path / "notes.png"])
        expect(page.locator("#prompt img")).to_have_count(2)
        box.press("Enter")
        expect(page.locator("#playground-status")).to_contain_text("Images: notes.png is not an image")
        page.get_by_role("button", name="Remove file").last.click()
        expect(page.locator("#prompt img")).to_have_count(1)

        with holding(write_run(tmp_path / "runs", "busy", 3, total=100, status="running")):  # So no model is loaded.
            box.fill("What is this?")
            box.press("Enter")
            expect(page.locator("#playground-status")).to_contain_text("Waiting for the run “busy”")
            page.reload()
            shown = page.locator("#chats img")
            expect(shown).to_have_count(2)
            assert page.request.get(shown.last.evaluate("image => image.src")).body() == file.read_bytes()
            page.get_by_role("button", name="Retry").click()
            page.get_by_role("button", name="Stop").click()
            page.get_by_role("button", name="Take back").click()
            expect(box).to_have_value("What is this?")
            expect(page.locator("#prompt img")).to_have_count(1)

        for given in (str(file), "https://example.invalid/a.png"):
            for asked in ({"images": [given]}, {"history": [{"prompt": "a", "answer": "b", "images": [given]}]}):
                refused = page.request.post(
                    f"{console.origin}/api/runs/{run.id}/checkpoints/50/ask",
                    data={"prompt": "What?"} | asked,
                    headers={"Authorization": f"Bearer {console.token}"},
                )
                assert "Paths and addresses are not read" in refused.json()["errors"][0]["message"]
