"""Images on a run's and a checkpoint's page."""

import base64
import io
import json
import shutil

from playwright.sync_api import expect

from support import images
from support.console import Console
from support.written import write_run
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
    images.drawn(0).save(file := tmp_path / "<b>shape.png")
    with Console(tmp_path / "runs") as console:
        page.goto(f"{console.origin}/run?id={run.id}&tab=samples&token={console.token}")
        second = page.locator("section:has(.shown-images)").last
        expect(second.locator("img")).to_have_attribute("src", data_url(1))
        expect(second.locator(".columns pre")).to_have_text(["1 at 0", "1 at 50", "a shape"])

        page.goto(f"{console.origin}/checkpoint?run={run.id}&step=50")
        page.get_by_label("Images").set_input_files([file, file])
        expect(page.locator("#playground img")).to_have_count(2)
        page.get_by_role("button", name="Remove").click()
        expect(page.locator("#playground img")).to_have_count(0)

        (tmp_path / "notes.png").write_text("no image")
        page.get_by_label("Images").set_input_files([file, tmp_path / "notes.png"])
        with page.expect_request("**/ask") as sent:
            page.get_by_role("button", name="Ask").click()
        first = json.loads(sent.value.post_data)["images"][0]
        assert base64.b64decode(first.partition(",")[2]) == file.read_bytes()
        expect(page.locator("#playground output")).to_contain_text("images: image 2 is not an image")

        for given in (str(file), "https://example.invalid/a.png"):
            refused = page.request.post(
                sent.value.url,
                data={"prompt": "What?", "images": [given]},
                headers={"Authorization": f"Bearer {console.token}"},
            )
            assert "Paths and addresses are not read" in refused.json()["errors"][0]["message"]
