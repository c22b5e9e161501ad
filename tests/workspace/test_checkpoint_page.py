"""The playground and "New run from this" in Chromium, with real models and real jobs."""

import re
import shutil
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from browser.conftest import context, page  # noqa: F401
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

from support.commands import until
from support.console import HOSTILE, Console, field
from support.stock import by_its_card
from support.written import holding, write_run
from trainwright.backend import Workspace

MARKUP = f'  {HOSTILE} &amp;\n  ![a](http://127.0.0.1:9/a.png) [b](/runs) $$c$$ src="/file'


@pytest.fixture(scope="module")
def site(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("checkpoint")
    shutil.copytree(trained["lora"].path, root / trained["lora"].id)
    with Console(root, {"CUDA_VISIBLE_DEVICES": ""}) as console:

        def address(run, step):
            return f"{console.origin}/checkpoint?run={run.id}&step={step}&token={console.token}"

        yield SimpleNamespace(root=root, console=console, workspace=Workspace(root), address=address)


@contextmanager
def cores_taken(site):
    busy = write_run(site.root, "busy", 3, total=100, status="running")
    with holding(busy):
        yield
        busy.update_state(status="finished")


def press(place, name):
    place.get_by_role("button", name=name, exact=True).click()


def said(page, side):  # noqa: F811
    return page.locator(f"#{side}-chat .message-content")


def continued(network, tokenizer, prompts):
    """Each prompt with its answer, by stock transformers."""
    chat = [{"role": "system", "content": "quietly"}]
    for prompt in prompts:
        chat.append({"role": "user", "content": prompt})
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        ids = network.generate(input_ids=inputs["input_ids"], max_new_tokens=5, do_sample=False)
        chat.append({"role": "assistant", "content": tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], True)})
    return [message["content"] for message in chat[1:]]


def test_a_conversation_is_stopped_retried_and_continued_after_a_restart(page, site, trained, model):  # noqa: F811
    page.goto(site.address(trained["lora"], 6))
    box, status = page.get_by_label("Prompt", exact=True), page.locator("#playground-status [role=status]")
    page.get_by_label("System prompt").fill("quietly")
    page.locator("#playground").get_by_label("Max new tokens").fill("0")
    box.fill(MARKUP)
    box.press("Enter")
    expect(status).to_contain_text("Max new tokens: must be between 1 and")
    expect(box).to_have_value(MARKUP)
    expect(page.get_by_role("button", name="Upload a file")).to_be_hidden()

    page.locator("#playground").get_by_label("Max new tokens").fill("5")
    with cores_taken(site):
        page.get_by_role("button", name="Send").dblclick(delay=100)
        expect(status).to_contain_text("Waiting for the run “busy”")
        page.get_by_role("button", name="Stop").press("Enter")
        expect(status).to_have_text("Stopped.")
        expect(box).to_be_focused()
        until(lambda: not site.workspace.waiting())
        press(page, "Retry")
        expect(status).to_contain_text("Waiting for the run “busy”")
        page.reload()
        expect(status).to_have_text(interrupted := "The last answer was interrupted. Retry asks again.")
        press(page, "Retry")
        expect(status).to_contain_text("Waiting for the run “busy”")
        with page.expect_event("load"):  # Gradio reloads a page that lost the console in mid-answer.
            site.console.kill()
            expect(gradios := page.get_by_text("Connection to the server was lost")).to_be_attached()
            expect(ours := page.locator("#tw-offline")).to_be_visible()
            expect(gradios).to_be_hidden()
            links = page.get_by_role("navigation").first.bounding_box()
            assert ours.bounding_box()["y"] > links["y"] + links["height"]
            box.fill("the red bird")
            site.console.start()
    expect(box).to_have_value("the red bird")
    expect(status).to_have_text(interrupted)
    press(page, "Retry")
    expect(status).to_contain_text("Done.")
    press(page, "Send")
    expect(said(page, "base")).to_have_count(4)
    expect(status).to_contain_text(re.compile("Done.*The base model's answer was cut short at 5 new tokens", re.S))

    network, tokenizer = by_its_card(trained["lora"].checkpoint(6) / "model")
    sides = {"checkpoint": network, "base": AutoModelForCausalLM.from_pretrained(model())}
    wanted = {side: continued(each, tokenizer, [MARKUP, "the red bird"]) for side, each in sides.items()}
    page.reload()
    for side, texts in wanted.items():
        expect(said(page, side)).to_have_text(texts)
        assert said(page, side).first.text_content() == MARKUP
    expect(status).to_contain_text("Done.")
    expect(page.locator("#chats .message-content span *")).to_have_count(0)

    box.fill(long := "bird " * 300)
    box.press("Enter")
    expect(status).to_contain_text(re.compile(r"side of the conversation has \d+ tokens.*Nothing was cut"))
    press(page, "Take back")
    expect(box).to_have_value(long)
    expect(said(page, "base")).to_have_count(4)
    press(page, "Clear")
    expect(page.locator("#chats")).to_be_hidden()

    labeller = write_run(site.root, "intents", 16, saves=(16,), labels=("a", "b"), config={"task": "classify"})
    page.goto(site.address(labeller, 16))
    expect(box).to_have_attribute("placeholder", re.compile("^A text to"))
    expect(box).to_have_value("")
    for label in ("System prompt", "Max new tokens", "Weights"):
        expect(page.locator("#playground").get_by_label(label)).to_be_hidden()


def test_new_run_from_this_takes_only_someone_who_is_still_waiting_for_it(page, site, trained):  # noqa: F811
    page.goto(site.address(trained["lora"], 4))
    dialog, box = page.get_by_role("dialog"), page.get_by_label("Prompt", exact=True)
    with cores_taken(site):
        page.get_by_role("button", name="New run from this").dblclick()
        expect(dialog).to_contain_text("Waiting for the run “busy”")
        page.goto(f"{site.console.origin}/jobs")
        page.go_back()
        expect(page.locator("#merges .job")).to_have_count(1)
        expect(dialog).to_be_hidden()
        press(page, "New run from this")
        expect(dialog).to_contain_text("Waiting for the run “busy”")
        page.keyboard.press("Escape")
        box.fill("typed meanwhile")
    expect(page.get_by_role("link", name="New run from this")).to_be_visible()
    site.workspace.rename(trained["lora"].id, "renamed")
    expect(page.locator("h1")).to_contain_text("Step 4 of renamed")  # A later draw, which a departure would prevent.
    expect(box).to_be_focused()

    press(page, "New run from this")
    expect(field(page, "model.name")).to_have_value(re.compile(f"{trained['lora'].id}-step-4$"))
    page.go_back()
    expect(box).to_have_value("typed meanwhile")
    page.get_by_role("link", name="Storage").click()
    expect(page.locator("#group-starting-points")).to_contain_text("Step 4 of renamed")


def test_the_lines_that_serve_it_are_copied_and_a_button_makes_the_export_that_an_engine_needs(page, site, trained):  # noqa: F811
    run, card = trained["lora"], page.locator("#serving")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])

    def over_http(route):
        headers = {"Authorization": f"Bearer {site.console.token}"}
        found = page.request.get(f"{site.console.origin}/api/{route}", headers=headers).json()
        return {each["engine"]: each for each in found["entries"]}

    def copied(place, name):
        page.evaluate("navigator.clipboard.writeText('')")
        place.get_by_role("button", name=name).press("Enter")
        return until(lambda: page.evaluate("navigator.clipboard.readText()"))

    page.goto(site.address(run, 6))
    expect(card).to_contain_text("not run")
    line = over_http(f"runs/{run.id}/serving?step=6")["vllm-adapter"]["command"]
    assert copied(card, "Copy the command") == line and str(site.root / run.id) in line

    press(card, "transformers serve")
    card.get_by_role("button", name="Export merged").dblclick()
    expect(page.locator("#export .job")).to_have_count(1)
    page.reload()
    expect(card).to_contain_text("From the export Step 6")
    (export,) = site.workspace.exports()
    entry = over_http(f"exports/{export.name}/serving")["transformers"]
    assert copied(card, "Copy the python client") == entry["client"] and entry["model"] == export.model_dir

    page.goto(f"{site.console.origin}/checkpoints")
    page.locator("#exports summary", has_text="Serve it").press("Enter")
    assert copied(page.locator("#exports"), "Copy the command for transformers serve") == entry["command"]
