"""The New run form, and the pages of an empty workspace. Nothing is trained."""

import re
import shutil
from pathlib import Path

import pytest
import yaml
from playwright.sync_api import expect

from support import tiny
from support.commands import until
from support.console import HOSTILE, Console, choose, field, fill_in, unfold
from support.images import described, drawn, make_wrapper
from trainwright.backend import Workspace
from trainwright.backend.config.documents import flattened
from trainwright.backend.config.presets import load_presets
from trainwright.backend.config.tasks import TASKS
from trainwright.backend.telemetry.gpus import read_gpus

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


def test_the_token_opens_pages_that_say_they_are_empty(page, console):
    page.context.clear_cookies()
    page.goto(console.origin)
    page.get_by_label("Token").fill(console.token)
    page.get_by_role("button", name="Open").click()
    expect(page.get_by_role("button", name="Start")).to_be_in_viewport()
    page.goto(f"{console.origin}/jobs")
    expect(page.locator(".live")).to_contain_text("No jobs yet")
    page.goto(f"{console.origin}/run?id=<b>")
    expect(page.locator(".live")).to_contain_text("<b>: no such run")
    for link, text in {"Runs": "No runs yet", "Checkpoints": "No checkpoints yet", "Machine": "Nothing is"}.items():
        page.locator(".top").get_by_role("link", name=link).click()
        expect(page.locator(".live")).to_contain_text(text)
        expect(page.locator(".top [aria-current]")).to_have_text(link)
    expect(page.locator(".live")).to_contain_text("GPU 0" if read_gpus() else "No GPU")
    page.go_back()
    expect(page.locator(".live")).to_contain_text("No checkpoints yet")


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
    field(page, "train.learning_rate").fill("3e-4")
    expect(page.locator("#verdict")).to_contain_text("at learning rate 3e-4")
    expect(page.locator("[data-error]")).to_have_count(0)
    expect(page.locator("#estimate")).to_contain_text(re.compile(r"iB of .*iB free.*weights .*activations ", re.S))
    expect(page.locator("#disk")).to_have_text(re.compile("iB for checkpoints, of .*iB free"))
    assert Workspace(console.runs_dir).list() == []

    unfold(page, "Compute")
    field(page, "train.batch_size").fill("1000000000")
    field(page, "compute.micro_batch_tokens").fill("100000000000")
    expect(page.locator("#verdict h2")).to_have_text("Likely to run out of memory (OOM)")
    page.get_by_role("button", name="Set compute.micro_batch_tokens=auto").click()
    expect(page.locator("#verdict h2")).to_have_text("✓ Ready")
    expect(field(page, "compute.micro_batch_tokens")).to_have_value("")
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")


def test_a_fix_takes_one_click_and_any_row_and_column_can_be_chosen(page, console, model, tmp_path):
    rows = [row | {"note": f"note {number}"} for number, row in enumerate(tiny.labelled(60), 1)]
    fill_in(page, console.address, model("llama", "classify"), tiny.write_jsonl(tmp_path / "labels.jsonl", rows))
    page.get_by_role("button", name="Set task=").click()
    expect(field(page, "task")).to_have_value("Text classification")
    counts = {label: sum(row["label"] == label for row in rows) for label in ("warm", "wet, cold", "<hard>")}
    for label, count in counts.items():
        expect(page.locator(".balance .gauge", has_text=label).locator("b")).to_have_text(str(count))
    assert sum(int(text or 0) for text in page.locator("#lengths small:first-child").all_inner_texts()) == 60

    page.get_by_label("Row", exact=True).fill("57")
    expect(page.locator("#preview")).to_contain_text(re.compile(f"line 57.*{rows[56]['text']}", re.S))
    unfold(page, "Column mapping")
    expect(field(page, "data.columns.chosen")).to_be_hidden()
    choose(page, "field-data.columns.text", "note")
    expect(page.locator("#preview pre")).to_contain_text("note 57")
    page.get_by_label("Row", exact=True).fill("61")
    expect(page.locator("#preview")).to_contain_text("The data has 60 rows")


def test_presets_tasks_and_an_import_fill_in_the_form(page, console, tmp_path):
    # With no such model, each check is over at once.
    fill_in(page, console.address, tmp_path / "absent", tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(4)))
    unfold(page, "YAML", "Import another", "Recovery")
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
        page.keyboard.type(f"{text}\n")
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


def test_the_form_outlives_a_reload_and_other_pages_but_for_its_webhook(page, console, tmp_path):
    model = field(page, "model.name")
    fill_in(page, console.address, tmp_path / "absent", tiny.write_jsonl(tmp_path / "kept.jsonl", tiny.pairs(4)))
    choose(page, "field-task", TASKS["dpo"].title)
    page.get_by_role("radio", name="Full fine-tuning").check()
    field(page, "name").fill(HOSTILE)
    unfold(page, "YAML", "Recovery")
    page.get_by_role("checkbox", name="mlflow").check()
    field(page, "report.webhook").fill("https://hooks.example/password")
    expect(page.locator("#source")).to_contain_text("hooks.example")
    before = spelled(page)
    assert before.pop("report.webhook")
    assert "password" not in stored(page)

    page.reload()
    expect(model).to_have_value(str(tmp_path / "absent"))
    page.locator(".top").get_by_role("link", name="Runs").click()
    expect(page.locator(".live .card:visible").first).to_be_visible()
    page.go_back()
    expect(page.locator("#draft").get_by_text("The webhook was not kept")).to_be_visible()
    unfold(page, "YAML")
    expect(page.locator("#source")).to_contain_text("mlflow")
    assert spelled(page) == before

    page.get_by_role("button", name="Reset form").click()
    expect(model).to_have_value(load_presets()[0].values["model.name"])
    expect(field(page, "name")).to_have_value("")
    page.get_by_role("button", name="Restore my last form").click()
    expect(page.locator("#source")).to_contain_text("mlflow")
    assert spelled(page) == before


def test_what_is_typed_before_the_console_has_filled_the_form_in_stays(page, console):
    held = {}
    page.route("**/queue/join*", lambda route: held.setdefault(id(route), route))
    page.goto(console.address)
    until(lambda: page.wait_for_timeout(20) or held)
    field(page, "model.name").fill("/typed/at/once")
    page.unroute("**/queue/join*")  # Which lets the held requests go.
    expect(field(page, "data.train")).to_have_value(re.compile("lighthouse.jsonl$"))
    expect(page.locator("#verdict")).to_contain_text("/typed/at/once")
    expect(field(page, "model.name")).to_have_value("/typed/at/once")
