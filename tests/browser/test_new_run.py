"""The New run form, and the pages of an empty workspace. Nothing is trained."""

import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from playwright.sync_api import expect

from support import tiny
from support.commands import until
from support.console import HOSTILE, Console, choose, field, fill_in, open_sample, unfold
from support.images import described, drawn, make_wrapper
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.presets import load_presets
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.telemetry.gpus import read_gpus
from trainwright.webui.pages.new_run.wording import render

START_AND_WAIT = """() => new Promise((answered) => {
    const start = document.getElementById("start");
    new MutationObserver(() => start.disabled || answered()).observe(start, {attributeFilter: ["disabled"]});
    start.click();
})"""


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    with Console(tmp_path_factory.mktemp("form") / "runs") as console:
        yield console


def spelled(page):
    """The config that the form spells, by dotted key, once it has been checked."""
    expect(page.locator("#answer.stale")).to_have_count(0)
    return flattened(yaml.safe_load(page.locator("#source pre").first.inner_text()))


def verdict(page):
    expect(page.locator("#answer.stale")).to_have_count(0)
    return page.locator("#verdict")


@contextmanager
def held_back(page, address):
    """Requests to the address wait until the end. It gives a function that waits for the first."""
    held, is_over = [], False
    page.route(address, lambda route: route.continue_() if is_over else held.append(route))
    yield lambda: until(lambda: page.wait_for_timeout(20) or held)
    is_over = True
    for route in held:
        route.continue_()
    page.unroute(address)


def drop(page, zone, *files):
    page.locator(f"#{zone} input[type=file]").set_input_files(files)


def test_the_token_opens_pages_that_say_they_are_empty(page, console):
    page.context.clear_cookies()
    page.goto(console.origin)
    page.get_by_label("Token").fill(console.token)
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("button", name="Start")).to_be_in_viewport()
    page.goto(f"{console.origin}/jobs")
    expect(page.locator(".live", has_text="No jobs yet")).to_be_visible()
    page.goto(f"{console.origin}/run?id=<b>")
    expect(page.locator(".live", has_text="<b>: no such run")).to_be_visible()
    # Machine lists whatever else keeps the CPU busy, such as other tests.
    idle = re.compile("othing is training|Belongs to")
    for link, text in {"Runs": "No runs yet", "Checkpoints": "No checkpoints yet", "Machine": idle}.items():
        page.locator(".top").get_by_role("link", name=link).click()
        expect(page.locator(".live", has_text=text)).to_be_visible()
        expect(page.locator(".top [aria-current]")).to_have_text(link)
    expect(page.locator(".live", has_text="GPU 0" if read_gpus() else "No GPU")).to_be_visible()
    page.go_back()
    expect(page.locator(".live", has_text="No checkpoints yet")).to_be_visible()


def test_mistakes_show_under_their_fields_and_start_nothing(page, console, model, chat_file):
    fill_in(page, console.address, model(), chat_file)
    unfold(page, "Training")
    field(page, "lora.rank").fill("0")
    field(page, "train.learning_rate").fill(HOSTILE)
    expect(page.locator("#verdict")).to_contain_text("2 problems to fix")
    expect(page.locator('[id="field-lora.rank"]')).to_have_attribute("data-error", re.compile("^0 is not allowed"))
    page.evaluate(START_AND_WAIT)  # Mended any sooner, the form could still be started.
    page.get_by_role("radio", name="Full fine-tuning").check()
    expect(field(page, "lora.rank")).to_be_hidden()
    field(page, "train.learning_rate").fill("3e-5")
    expect(page.locator("#verdict")).to_contain_text("at learning rate 3e-5")
    expect(page.locator("[data-error]")).to_have_count(0)
    expect(page.locator("#estimate")).to_contain_text(re.compile(r"iB of .*iB free.*weights .*activations ", re.S))
    expect(page.locator("#disk")).to_have_text(re.compile("iB for checkpoints, of .*iB free"))
    assert Workspace(console.runs_dir).list() == []

    unfold(page, "Compute")
    field(page, "train.batch_size").fill("1000000000")
    field(page, "compute.micro_batch_tokens").fill("100000000000")
    expect(page.locator("#verdict h2")).to_have_text("Likely to run out of memory (OOM)")
    page.get_by_role("button", name="Set Micro-batch (tokens) to auto").click()
    expect(page.locator("#verdict h2")).to_have_text("✓ Ready")
    expect(field(page, "compute.micro_batch_tokens")).to_have_value("")
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_a_fix_takes_one_click_and_any_row_and_column_can_be_chosen(page, console, model, tmp_path):
    rows = [row | {"note": f"note {number}"} for number, row in enumerate(tiny.labelled(60), 1)]
    fill_in(page, console.address, model("llama", "classify"), tiny.write_jsonl(tmp_path / "labels.jsonl", rows))
    page.get_by_role("button", name="Set Task to Text classification").click()
    expect(field(page, "task")).to_have_value("Text classification")
    counts = {label: sum(row["label"] == label for row in rows) for label in ("warm", "wet, cold", "<hard>")}
    for label, count in counts.items():
        expect(page.locator(".balance .gauge", has_text=label).locator("b")).to_have_text(str(count))
    assert sum(int(text or 0) for text in page.locator("#lengths small:first-child").all_inner_texts()) == 60

    page.get_by_label("Row", exact=True).fill("57")
    expect(page.locator("#preview")).to_contain_text(re.compile(f"line 57.*{rows[56]['text']}", re.S))
    unfold(page, "Column mapping")
    expect(field(page, "data.columns.chosen")).to_be_hidden()
    field(page, "data.columns.text").fill("not")  # Which the form has yet to take.
    assert page.locator("#verdict h2").is_hidden()
    page.get_by_role("option", name="note", exact=True).click()
    expect(page.locator("#preview pre")).to_contain_text("note 57")
    page.get_by_label("Row", exact=True).fill("61")
    expect(page.locator("#preview")).to_contain_text("The data has 60 rows")


def test_presets_tasks_and_an_import_fill_in_the_form(page, console, tmp_path):
    # With no such model, each check is over at once.
    fill_in(page, console.address, tmp_path / "absent", tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(4)))
    unfold(page, "YAML", "Import a config", "Recovery")
    preset = next(each for each in load_presets() if "model.quantize" in each.values)
    choose(page, "preset", preset.title)
    expect(page.locator("#source")).to_contain_text("4bit")
    field(page, "recovery.max_restarts").fill("7")
    page.get_by_role("checkbox", name="mlflow").check()
    expect(page.locator("#source")).to_contain_text("mlflow")
    config = spelled(page)
    assert (config["recovery.max_restarts"], config["report.trackers"]) == (7, ["mlflow"])
    assert config["data.train"].endswith("pairs.jsonl")

    unfold(page, "Training")
    expect(field(page, "lora.rank")).to_be_visible()
    expect(field(page, "preference.beta")).to_be_hidden()
    choose(page, "field-task", TASKS["dpo"].title)
    expect(field(page, "preference.beta")).to_be_visible()

    foreign = {"stage": "sft", "finetuning_type": "lora", "model_name_or_path": str(tmp_path / "other"), "lora_rank": 4}
    (tmp_path / "factory.yaml").write_text(yaml.safe_dump(foreign | {"learning_rate": 0.003, HOSTILE: 1}))
    page.locator("#foreign input[type=file]").set_input_files(tmp_path / "factory.yaml")
    expect(page.locator("#imported dl")).to_contain_text(HOSTILE)
    expect(field(page, "lora.rank")).to_have_value("4")
    expect(field(page, "train.learning_rate")).to_have_value("0.003")
    expect(field(page, "preference.beta")).to_be_hidden()
    expect(page.locator("#preset input")).to_have_value("")


def test_a_mixture_is_typed_into_a_table_and_its_shares_are_shown(page, console, model, tmp_path):
    def type_in(row, column, text):
        cell = page.locator(f'#sources [data-row="{row}"][data-col="{column}"]').last
        cell.dblclick()
        expect(cell.locator("textarea")).to_be_focused()
        verdict(page)
        page.keyboard.type(text)  # Which the form has yet to take.
        assert page.locator("#verdict h2").is_hidden()
        page.keyboard.press("Enter")
        expect(field(page, "data.train")).to_have_value(re.compile(re.escape(text)))

    other = tmp_path / f"{HOSTILE}.csv"
    other.write_text("ask,tell\n" + "".join(f"red {number},old bird\n" for number in range(4)))
    fill_in(page, console.address, model(), tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(12)))
    unfold(page, "Data mixture")
    expect(page.locator("#sources")).to_contain_text("chats.jsonl")
    type_in(1, 0, str(other))
    expect(page.locator('#sources [data-row="2"][data-col="0"]')).to_be_visible()
    type_in(1, 3, "prompt: ask, completion: tell")
    type_in(1, 1, "2.25")
    expect(page.locator("#shares tbody tr").last).to_contain_text(re.compile(r"alert.*weight 2\.25\s*9 \(42\.9%\)"))
    field(page, "data.train").fill(typed := f"[{{path:  {tmp_path}/chats.jsonl,max_rows: 5}}]")
    expect(page.locator("#shares")).to_contain_text("first 5 rows")
    expect(page.locator('#sources [data-row="0"][data-col="2"]').last).to_contain_text("5")
    expect(field(page, "data.train")).to_have_value(typed)

    page.locator("#upload input[type=file]").set_input_files(tiny.write_jsonl(tmp_path / "more.jsonl", tiny.chats(3)))
    expect(page.locator("#shares")).to_contain_text(re.compile(r"first 5 rows.*more\.jsonl", re.DOTALL))


def test_an_uploaded_archive_shows_each_image_in_its_place(page, console, model, cache, tmp_path):
    (folder := tmp_path / "set").mkdir()
    drawn(0, (300, 200)).save(folder / "a.png")
    tiny.write_jsonl(folder / "rows.jsonl", [{"prompt": "red<image>stone", "completion": "old lamp", "image": "a.png"}])
    fill_in(page, console.address, model(), Path(shutil.make_archive(folder, "zip", folder)))
    expect(page.locator("#verdict")).to_contain_text("it takes text alone")
    described({"model.name": make_wrapper(tmp_path / "model")}, cache)
    field(page, "model.name").fill(str(tmp_path / "model"))
    expect(page.locator("#preview pre")).to_contain_text(re.compile(r"red300 × 200 pixels, \d+ tokens.*stone"))
    expect(page.locator("#preview img")).to_have_js_property("naturalWidth", 300)
    expect(page.locator("#preview pre mark")).to_have_text("old lamp<|end|>")
    expect(page.locator("#counts")).to_contain_text("1 with images")


def stored(page):
    return page.evaluate("JSON.stringify([sessionStorage, localStorage])")


def test_the_form_outlives_a_reload_and_other_pages_but_for_its_secrets(page, console, tmp_path):
    model = field(page, "model.name")
    fill_in(page, console.address, tmp_path / "absent", tiny.write_jsonl(tmp_path / "kept.jsonl", tiny.pairs(4)))
    choose(page, "field-task", TASKS["dpo"].title)
    page.get_by_role("radio", name="Full fine-tuning").check()
    field(page, "name").fill(HOSTILE)
    unfold(page, "YAML", "Recovery", "Compute")
    page.get_by_role("checkbox", name="mlflow").check()
    choose(page, "field-compute.launcher", "slurm")
    secrets = ("report.webhook", "compute.slurm.setup", "compute.slurm.extra_args")
    for key in secrets:
        field(page, key).fill("https://hooks.example/password")
    before = spelled(page)
    assert all(before.pop(key) for key in secrets)
    assert "password" not in stored(page)

    page.reload()
    expect(model).to_have_value(str(tmp_path / "absent"))
    page.locator(".top").get_by_role("link", name="Runs").click()
    expect(page.locator(".live .card:visible").first).to_be_visible()
    page.go_back()
    expect(page.locator("#draft").get_by_text("Webhook was not kept")).to_be_visible()
    expect(page.locator("#draft").get_by_text("Slurm set-up was not kept")).to_be_visible()
    unfold(page, "YAML")
    expect(page.locator("#source")).to_contain_text("mlflow")
    assert spelled(page) == before

    page.get_by_role("button", name="Reset form").click()
    expect(model).to_have_value(load_presets()[0].values["model.name"])
    expect(field(page, "name")).to_have_value("")
    page.get_by_role("button", name="Restore my last form").click()
    expect(page.locator("#source")).to_contain_text("mlflow")
    assert spelled(page) == before


def test_a_form_that_was_edited_during_its_start_is_not_called_started_after_a_reload(page, console):
    job = SimpleNamespace(kind="train", id="job", status="running", progress=None, message="", run_id="run")
    page.route("**/live/form/start*", lambda route: route.fulfill(body=render("starting", job=job, errors=[])))
    open_sample(page, console.address)
    field(page, "model.name").fill("/absent")
    verdict(page)
    page.get_by_role("button", name="Start").click()
    expect(page.get_by_text("Preparing the run…")).to_be_visible()
    field(page, "name").fill("the next one")
    page.wait_for_function("JSON.stringify(sessionStorage).includes('the next one')")
    page.reload()
    expect(page.get_by_text("What you have changed since is not in this run")).to_be_visible()
    job.status = "done"
    expect(page.get_by_text("without your latest changes")).to_be_visible()


def test_what_is_typed_before_the_console_has_filled_the_form_in_stays(page, console):
    page.add_init_script("localStorage.clear()")
    with held_back(page, "**/live/form/open") as asked:
        page.goto(console.address)
        asked()
        field(page, "model.name").fill("/typed/at/once")
    expect(field(page, "data.train")).to_have_value(re.compile("lighthouse.jsonl$"))
    expect(page.locator("#verdict")).to_contain_text("/typed/at/once")
    expect(field(page, "model.name")).to_have_value("/typed/at/once")


def test_a_preset_or_a_switch_loses_nothing_and_leaves_nothing_behind_unsaid(page, console, model, tmp_path):
    rows = [{"prompt": "red bird", "completion": f"old lamp {number}", "mended": "stone"} for number in range(8)]
    rate, notice = field(page, "train.learning_rate"), page.locator("#notice")
    fill_in(page, console.address, model(), tiny.write_jsonl(tmp_path / "rows.jsonl", rows))
    page.locator("#preset input").click()  # It still names the sample.
    page.get_by_role("heading", name="New run").click()
    page.locator("#preset input").focus()
    page.keyboard.press("Tab")
    expect(field(page, "task")).to_be_focused()
    page.keyboard.press("Tab")

    page.get_by_role("radio", name="Full fine-tuning").check()
    expect(notice).to_contain_text("Learning rate went from 0.0005 to auto.")
    expect(verdict(page)).to_contain_text(re.compile("8 rows for training.*at learning rate 2e-5", re.S))
    notice.get_by_role("button", name="Undo").click()
    expect(page.get_by_role("radio", name="LoRA")).to_be_checked()
    expect(rate).to_have_value("0.0005")
    rate.fill("5e-4")  # Now it is the user's own.
    page.get_by_role("radio", name="Full fine-tuning").check()
    expect(page.locator("#verdict")).to_contain_text("5e-4 is 25 times auto")
    page.get_by_role("button", name="Set Learning rate to auto").click()
    expect(rate).to_have_value("")

    unfold(page, "Column mapping")
    choose(page, "field-data.columns.completion", "mended")
    page.get_by_role("button", name="Column mapping").click()
    field(page, "train.epochs").fill("7")
    choose(page, "preset", "Chat fine-tuning with LoRA")
    expect(notice).to_contain_text("Epochs went from 7 to 2.")
    expect(verdict(page)).to_contain_text("LoRA: ")
    expect(page.locator("#preview mark")).to_have_text("stone<|end|>")
    expect(page.get_by_text("Reply: mended")).to_be_visible()
    field(page, "train.batch_size").fill("3")  # The preset changed this too, and Undo must not.
    verdict(page)
    page.reload()
    notice.get_by_role("button", name="Undo").click()
    expect(field(page, "train.epochs")).to_have_value("7")
    expect(field(page, "train.batch_size")).to_have_value("3")

    choose(page, "preset", "Pre-training from scratch")
    expect(page.get_by_text("From scratch: on")).to_be_visible()
    expect(page.get_by_text("is not used: Reply: mended")).to_be_visible()
    choose(page, "field-task", TASKS["sft"].title)
    expect(notice).to_contain_text("From scratch went from on to off.")
    unfold(page, "YAML")
    assert spelled(page).keys() == {"task", "model.name", "data.train", "data.columns.completion"}


def test_nothing_starts_and_no_verdict_shows_for_inputs_that_are_being_replaced(page, console, model, tmp_path):
    ready, broken, starts = page.get_by_text("✓ Ready"), tmp_path / "broken.jsonl", []
    good = tiny.write_jsonl(tmp_path / "good.jsonl", tiny.chats(8))
    broken.write_text(good.read_text() + '{"messages": [\n' + good.read_text())
    fill_in(page, console.address, model(), good)
    expect(ready).to_be_visible()
    page.on("request", lambda sent: sent.url.endswith("form/start") and starts.append(sent))

    with held_back(page, "**/gradio_api/upload?*") as asked:
        drop(page, "upload", broken)
        asked().pop().abort()
    expect(page.locator("#notice")).to_contain_text("The upload of broken.jsonl broke off")
    page.get_by_role("button", name="Dismiss").click()
    expect(ready).to_be_visible()
    with held_back(page, "**/live/form/check") as checking:
        # While it is sent, while the console moves it into the workspace, and while the form takes its path.
        for address in ("**/gradio_api/upload?*", "**/gradio_api/queue/join*", "**/live/form/edit"):
            with held_back(page, address) as asked:
                drop(page, "upload", broken)
                asked()
                assert not ready.is_visible()
                for button in ("start", "rehearse"):
                    assert page.locator(f"#{button}").is_disabled()
                    page.evaluate(f"trainwright.form.{button}()")
            expect(page.locator("#start")).to_be_enabled()
            assert page.locator("#notice").inner_text() == ""
        checking()
        assert not ready.is_visible() and page.get_by_text("Checking…").is_visible()
    expect(verdict(page)).to_contain_text("broken.jsonl, line 9")
    assert starts == [] and page.locator("#rehearsal").count() == 0

    field(page, "data.train").fill(str(broken))
    field(page, "model.name").fill(str(tmp_path / "absent"))
    expect(verdict(page)).to_contain_text(re.compile("2 problems.*absent is not a folder.*line 9", re.S))
    field(page, "model.name").fill(str(model()))
    expect(verdict(page)).to_contain_text("1 problem")
    broken.write_text(good.read_text())
    page.get_by_role("button", name="Check again").click()
    expect(ready).to_be_visible()


def test_a_config_and_then_its_accelerate_file_can_be_dropped_on_either_zone(page, console, tmp_path):
    config, machine = tmp_path / "sft.yaml", tmp_path / "accelerate.json"
    config.write_text("{model_name_or_path: /absent, dataset_name: /rows.jsonl, per_device_train_batch_size: 8}")
    machine.write_text(json.dumps({"distributed_type": "MULTI_GPU", "num_processes": 8}))
    size = field(page, "train.batch_size")
    open_sample(page, console.address)
    drop(page, "upload", config)
    expect(page.locator("#imported")).to_contain_text("import the accelerate file too")
    drop(page, "upload", tiny.write_jsonl(tmp_path / "later.jsonl", tiny.chats(3)))
    expect(field(page, "data.train")).to_have_value(re.compile("later.jsonl$"))
    page.get_by_role("button", name="Undo").click()
    expect(field(page, "train.learning_rate")).to_have_value("0.0005")  # The sample's.
    expect(field(page, "data.train")).to_have_value(re.compile("later.jsonl$"))
    expect(page.locator("#start")).to_be_enabled()
    drop(page, "upload", config)
    expect(field(page, "model.name")).to_have_value("/absent")
    field(page, "train.epochs").fill("5")
    verdict(page)
    page.reload()
    expect(field(page, "train.epochs")).to_have_value("5")
    unfold(page, "Import a config")
    drop(page, "foreign", machine)
    expect(size).to_have_value("64")
    expect(field(page, "train.epochs")).to_have_value("5")
    page.get_by_role("button", name="Remove accelerate.json").click()
    expect(size).to_have_value("8")

    rows = tmp_path / "rows.json"
    rows.write_text(json.dumps({"dataset_name": "chats", "base_model": "some/model", "data": tiny.chats(3)}))
    drop(page, "upload", machine, rows)
    expect(size).to_have_value("64")
    expect(field(page, "data.train")).to_have_value(re.compile("uploads/.*/rows.json$"))


def test_the_keyboard_alone_fills_in_the_form_and_follows_an_error_to_its_field(page, console, model, tmp_path):
    def tab_to(target, key="Tab"):
        for _ in range(80):
            page.keyboard.press(key)
            if target.evaluate("target => target === document.activeElement"):
                return
        raise AssertionError(f"The keyboard does not reach {target}")

    file = tiny.write_jsonl(tmp_path / "chats.jsonl", tiny.chats(8))
    page.on("filechooser", lambda chooser: chooser.set_files(file))
    open_sample(page, console.address)
    tab_to(page.locator("#preset input"))
    page.keyboard.press("ArrowDown")
    expect(page.locator("#preset input")).to_have_attribute("aria-activedescendant", re.compile("-1$"))
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_contain_text("Chat fine-tuning with LoRA")
    expect(page.locator("#preset input")).to_be_focused()
    expect(page.locator("#preset input")).to_have_value("Chat fine-tuning with LoRA")
    tab_to(field(page, "model.name"))
    page.keyboard.insert_text(str(model()))
    tab_to(zone := page.get_by_role("button", name="Upload data"))
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("8 rows for training")
    expect(zone).to_be_focused()

    tab_to(page.get_by_role("button", name="Data mixture"))
    page.keyboard.press("Enter")
    expect(page.locator("#sources")).to_contain_text("chats.jsonl")
    for key in ("Tab", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator('#sources [data-row="0"][data-col="1"] textarea')).to_be_focused()
    page.keyboard.type("2\n")
    expect(field(page, "data.train")).to_have_value(re.compile("weight: 2"))
    tab_to(group := page.get_by_role("button", name="Training", exact=True))  # Through the table, and out of it.
    page.keyboard.press("Enter")
    expect(group).to_have_attribute("aria-expanded", "true")
    unfold(page, "Training")
    tab_to(field(page, "train.steps"))
    page.keyboard.type("3")
    expect(verdict(page).locator(".error")).to_have_text(re.compile("^Steps cannot be set together with Epochs"))
    tab_to(group, "Shift+Tab")
    page.keyboard.press("Enter")
    expect(field(page, "train.steps")).to_be_hidden()
    tab_to(page.locator("#verdict").get_by_role("link", name="Steps"))
    page.keyboard.press("Enter")
    expect(field(page, "train.steps")).to_be_focused()
    expect(field(page, "train.steps")).to_have_attribute("aria-invalid", "true")

    page.reload()
    expect(field(page, "train.steps")).to_be_visible()  # The error has opened its group.
    tab_to(page.get_by_role("button", name="Clear Epochs"), "Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#verdict")).to_contain_text("3 steps")
    expect(page.get_by_role("button", name="Check again")).to_be_focused()


def test_the_form_outlives_its_console_in_its_own_tab_and_in_a_new_one(page, console, model, chat_file, tmp_path):
    fill_in(page, console.address, model(), chat_file)
    expect(verdict(page)).to_contain_text("Ready")
    console.kill()
    try:
        page.get_by_role("radio", name="Full fine-tuning").check()
        expect(page.get_by_text("Waiting for the console…")).to_be_visible()
        field(page, "name").fill("typed meanwhile")
        expect(page.locator("#start")).to_be_disabled()
    finally:
        console.start()
    expect(verdict(page)).to_contain_text(re.compile("Full fine-tuning: .* at learning rate 2e-5"))
    drop(page, "upload", tiny.write_jsonl(tmp_path / "later.jsonl", tiny.chats(5)))
    expect(page.locator("#verdict")).to_contain_text("5 rows for training")
    with page.context.new_page() as tab:
        tab.goto(console.address)
        expect(field(tab, "name")).to_have_value("typed meanwhile")
        expect(field(tab, "data.train")).to_have_value(re.compile("later.jsonl$"))
