"""Runs, Run and Compare as a person uses them: several runs at once, rows that move, the log, and times."""

import datetime
import re
import shutil
from types import SimpleNamespace
from urllib.parse import urlencode
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from support.console import HOSTILE, Console, field
from support.written import holding, trained_on, write_run
from trainwright.backend import Workspace
from trainwright.backend.store.run_folder import RunFolder
from trainwright.backend.units import size

LONG = "a sweep over the learning rate of the small model on chats, number "
NO_TIME = "It read <time class='' datetime='never'></time>."
ODD = "模型 v1.0#50%?'x"


def scoring(name, best):
    """Best at step 20 of 50, and worse before and after."""
    sign = 1 if name == "loss" else -1
    return lambda step: {"scores": {"loss": 0.1} | {name: best + sign * abs(step - 20) / 100}}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("run-pages")
    site = SimpleNamespace(root=root, workspace=Workspace(root))
    site.slow = trained_on(write_run(root, f"{LONG}1", 50, evaluation=scoring("loss", 1.5)))
    fast = write_run(root, f"{LONG}2", 50, saves=(20,), evaluation=scoring("loss", 1.25))
    site.fast = trained_on(fast, learning_rate=8e-4, sha256="b" * 64, revision="2" * 40)
    site.other = trained_on(write_run(root, "other rows", 50, evaluation=scoring("loss", 1.4)), held_out=range(1, 51))
    for name, accuracy in (("weak", 0.7), ("strong", 0.9)):
        write_run(root, name, 50, evaluation=scoring("accuracy", accuracy), config={"task": "classify"})
    site.running = write_run(root, "running", 3, total=100, status="running")
    with holding(site.running), Console(root) as site.console:
        yield site


@pytest.fixture
def visit(page, site):
    def go(path, **query):
        page.goto(f"{site.console.origin}/{path}?{urlencode(query | {'token': site.console.token}, doseq=True)}")
        expect(page.locator(".live .card:visible").first).to_be_visible()

    return go


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def redraw(page):
    page.evaluate("trainwright.refresh()")


def test_several_runs_are_sorted_selected_renamed_annotated_and_removed(page, visit, site):
    spare = [write_run(site.root, f"spare {n}", 10, saves=(10,), config={"seed": 7 + n}) for n in range(8)]
    visit("runs", sort="score")
    names = page.locator("#runs .lead a")
    expect(page.locator("#mixed-tasks")).to_contain_text("mixes tasks")
    page.get_by_label("Score", exact=True).select_option("accuracy")
    expect(page.locator("#runs [data-label='Best accuracy']")).to_contain_text(["90.0%at step 20", "70.0%", "–"])
    expect(page.locator("#mixed-tasks")).to_have_count(0)
    page.get_by_role("button", name="Best validation accuracy").press("Enter")
    expect(names.first).to_have_text("weak")
    expect(page.locator("#sort-score")).to_be_focused()

    page.get_by_label("Search").fill("spare")
    expect(names).to_have_count(8)
    page.get_by_label("Select all runs on this page").press("Space")
    expect(page.locator("#ticked")).to_contain_text("8 runs selected")
    page.keyboard.press("Enter")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name")).to_be_focused()
    page.keyboard.type("{nope}\n")
    expect(page.locator("#relabel").get_by_role("alert")).to_contain_text("{nope}, which cannot be filled in")
    page.get_by_label("Name").fill("{name}, seed {seed}")
    expect(page.locator("#new-names")).to_contain_text("spare 7 → spare 7, seed 14")
    page.keyboard.press("Enter")
    expect(button(page, "Rename")).to_be_focused()
    assert [site.workspace.show(run.id).name for run in spare] == [f"spare {n}, seed {7 + n}" for n in range(8)]

    site.workspace.annotate(spare[0].id, "Its own")
    page.evaluate("(id) => trainwright.setQuery({id})", [*(run.id for run in spare), "removed in another tab"])
    button(page, "Annotate").click()
    page.get_by_label("Note").first.fill(HOSTILE)
    button(page, "Save").dblclick()
    expect(page.locator("#runs .note")).to_have_text([HOSTILE] * 7 + ["Its own"])
    assert site.workspace.show(spare[0].id).note == f"Its own\n{HOSTILE}"

    for run in spare[:2]:
        site.workspace.pin(run.id, 10)
    button(page, "Remove").click()
    sheet = page.locator("[data-editing=removal]")
    expect(sheet).to_contain_text(re.compile("Remove 6 of 8 runs.*spare 0, seed 7 stays. It has step 10 pinned", re.S))
    page.locator(f"#kept-{spare[1].id} button").click()
    freed = size(sum(site.workspace.removal(run.id).freed_bytes for run in spare[1:]))
    expect(sheet).to_contain_text(f"deletes 7 checkpoints, with the metrics and logs, frees {freed}")
    button(page, "Remove 7 runs for good").click()
    expect(page.locator("#tw-toast")).to_have_text(f"Removed 7 runs, which freed {freed}.")
    expect(page.locator("#ticked")).to_contain_text("1 run selected")
    assert [run.path.exists() for run in spare] == [True] + [False] * 7


def test_no_second_press_cancels_the_run_that_takes_the_first_ones_place(page, visit, site):
    queued = [write_run(site.root, f"queued {n}", 0, total=9, status="queued", attempt=0) for n in range(6)]
    dead = write_run(site.root, "dead", 10, total=100, status="interrupted", diagnosis=NO_TIME)
    visit("runs")
    page.evaluate("const now = Date.now(); Date.now = () => now")  # Every press is quick, however slow the machine.
    sent, names = [], page.locator("#queue .lead a")
    page.on("request", lambda request: request.method == "POST" and sent.append(request.url.split("/")[-2]))

    place = button(page, "Cancel").first.bounding_box()
    spot = place["x"] + 9, place["y"] + 9
    page.mouse.click(*spot)
    expect(names).to_have_count(5)
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).id", spot) == f"cancel-{queued[1].id}"
    page.mouse.click(*spot)
    page.mouse.click(*spot, click_count=2)
    page.mouse.move(0, 0)

    button(page, "Cancel").nth(1).focus()
    page.keyboard.down("Enter")
    expect(names).to_have_count(4)
    page.keyboard.down("Enter")
    page.keyboard.up("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#queue")).to_be_focused()

    page.locator(f"#down-{queued[3].id}").press("Enter")
    expect(names).to_have_text([f"queued {n}" for n in (1, 4, 3, 5)])
    expect(page.locator(f"#down-{queued[3].id}")).to_be_focused()
    button(page, "Stop").click()
    expect(page.locator(f"#run-{dead.id} .status")).to_have_text("stopped")
    assert sent == [queued[0].id, queued[2].id, queued[3].id, dead.id]
    assert site.workspace.recover() == []

    page.evaluate("const later = Date.now() + 1000; Date.now = () => later")
    page.set_viewport_size({"width": 1366, "height": 500})
    first, second = (button(page, "Cancel").nth(n).bounding_box() for n in (0, 1))
    page.mouse.move(first["x"] + 9, first["y"] + first["height"] / 2)
    page.mouse.wheel(0, second["y"] - first["y"])
    page.wait_for_function("(id) => document.getElementById(id).matches(':hover')", arg=f"cancel-{queued[4].id}")
    page.evaluate("document.dispatchEvent(new Event('tw-drawn'))")
    assert page.locator("[aria-disabled]").count() == 0
    button(page, "Cancel").first.click()
    expect(names).to_have_count(3)


def test_a_run_is_renamed_annotated_and_removed_with_its_forms_outliving_redraws_and_the_console(page, visit, site):
    written = write_run(site.root, "before", 10, saves=(4, 10))
    run = RunFolder(shutil.move(written.path, site.root / ODD))
    visit("run", id=ODD, edit="name")
    expect(page.get_by_label("Name")).to_have_value("before")
    page.get_by_label("Name").fill(" ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The name is empty. Give the run a name.")
    page.get_by_label("Name").fill(HOSTILE)
    site.workspace.annotate(ODD, "From elsewhere")
    expect(page.locator("#note")).to_have_text("From elsewhere")
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text(HOSTILE)

    button(page, "Edit note").click()
    note = page.get_by_role("textbox", name="Note")
    expect(note).to_have_value("From elsewhere")
    note.fill("<b>first\nsecond")
    site.console.kill()
    button(page, "Save").click()
    expect(page.locator("#tw-offline")).to_be_visible()
    with page.expect_event("load"):  # Gradio's doing, after a request that found no console.
        site.console.start()
    expect(note).to_have_value("<b>first\nsecond")
    button(page, "Save").click()
    expect(page.locator("#note")).to_have_text("<b>first\nsecond")
    assert site.workspace.show(ODD).note == "<b>first\nsecond"

    page.get_by_role("tab", name="Charts").press("End")
    expect(page.get_by_role("tabpanel", name="Log")).to_be_visible()
    page.keyboard.press("ArrowLeft")
    expect(page.get_by_role("tab", name="Config", selected=True)).to_be_focused()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download YAML").click()
    assert download.value.path().read_text() == site.workspace.config(ODD).yaml

    site.workspace.pin(ODD, 4)
    button(page, "Remove").click()
    expect(page.locator("#removal")).to_contain_text("step 4 pinned")
    expect(button(page, "Remove for good")).to_have_count(0)
    button(page, "Unpin step 4").click()
    expect(page.locator("#removal")).to_contain_text("This deletes its 2 checkpoints")
    freed = size(site.workspace.removal(ODD).freed_bytes)
    expect(page.locator("#removal")).to_contain_text(f"frees {freed}")
    button(page, "Remove for good").click()
    expect(page.locator("#runs")).to_be_visible()
    expect(page.locator("#tw-toast")).to_have_text(f"Freed {freed}.")
    assert not run.path.exists()


def test_a_diagnosis_fix_is_one_click_or_else_a_clone(page, visit, site, config):
    run = RunFolder(site.root / site.workspace.train(config).id)  # It waits behind the running one.
    run.update_state(status="failed", diagnosis="It ran out.", fix=["lora.rank=4", "train.learning_rate=0.00123"])
    visit("run", id=run.id)
    page.get_by_role("link", name="Clone with the fix").click()
    expect(field(page, "train.learning_rate")).to_have_value("0.00123")
    expect(page.get_by_role("radio", name="LoRA", exact=True)).to_be_checked()
    page.go_back()
    run.update_state(fix=["compute.micro_batch_tokens=77"])
    expect(page.locator("#diagnosis")).to_contain_text("Sets compute.micro_batch_tokens=77.")
    button(page, "Resume with the fix").click()
    expect(page.locator("#progress .status")).to_have_text("queued")
    assert run.spec().compute.micro_batch_tokens == 77


def test_compare_tells_what_really_differs_and_names_a_winner_only_fairly(page, visit, site):
    visit("compare", id=[site.slow.id, site.fast.id])
    expect(page.locator("#winner")).to_have_text(
        f"“{LONG}2” wins: loss 1.25 at step 20, against 1.5 for “{LONG}1”, on the same 50 validation rows."
    )
    expect(page.locator("#results .key")).to_have_text([f"{LONG}1", f"{LONG}2"])
    expect(page.locator("#results tbody tr")).to_contain_text(
        [re.compile(r"finished\s+1\.5\s+at step 20"), re.compile(r"winner\s+finished\s+1\.25\s+at step 20")]
    )
    expect(page.locator("#differences tbody td")).to_have_text(
        [
            *("Base modelThe same name, but different contents.", "commit 111111111111", "commit 222222222222"),
            "Training dataThe same path, but different contents.",
            *("chats.jsonl, sha256 aaaaaaaa", "chats.jsonl, sha256 bbbbbbbb"),
            *("train.learning_rate", "2e-4 (auto)", "8e-4 (auto)"),
        ]
    )
    page.evaluate("(id) => trainwright.setQuery({id})", [site.slow.id, site.other.id, "gone"])
    expect(page.locator("#winner")).to_have_text("No winner: they were scored on different validation rows.")
    expect(page.locator("#compare-notices")).to_contain_text("left out: gone")


def test_the_log_holds_still_while_it_is_read_and_is_searched_whole(page, visit, site):
    def log(*lines):
        with site.running.log_file.open("a") as file:
            file.writelines(f"{line}\n" for line in lines)
        redraw(page)

    def top_line():
        return page.locator("#log").evaluate("""(log) => {
            const line = [...log.children].find((each) => each.offsetTop >= log.scrollTop);
            return [line.textContent, line.offsetTop - log.scrollTop];
        }""")

    site.running.log_file.write_text(f"\x1b[31mNee\x1b[1mdle\x1b[0m {HOSTILE}\n")
    visit("run", id=site.running.id, tab="log")
    lines, box = page.locator("#log > div"), page.locator("#log")
    log(*(f"step {n} {'.' * 60}" for n in range(5000)), " 10%\r 50%\r\x1b[K\x1b[32m100%\x1b[0m\r")
    box.scroll_into_view_if_needed()
    expect(lines.last).to_be_in_viewport()
    assert (lines.last.text_content(), lines.last.locator(".good").text_content()) == ("100%", "100%")

    box.evaluate("(log) => log.scrollTo({top: 2000, behavior: 'instant'})")
    expect(page.locator("#log-place")).to_have_text("Held still.")
    before = top_line()
    log(*(f"later {n}" for n in range(500)))
    expect(lines.last).to_have_text("later 499")
    assert top_line() == before
    box.press("End")
    expect(page.locator("#log-place")).to_contain_text("Following")
    log(*["newer"] * 50, "newest")
    expect(lines.last).to_have_text("newest")
    expect(lines.last).to_be_in_viewport()

    page.get_by_label("Search the log").fill("needle")
    expect(page.locator(".matches button")).to_have_text([f"1Needle {HOSTILE}"])
    page.locator(".matches button").press("Enter")
    expect(page.locator("#log .found mark")).to_have_text("Needle")
    page.get_by_label("Search the log").fill("step 3")
    button(page, "Later matches").click()
    page.locator(".matches button", has_text="step 3100 ").click()
    expect(page.locator("#log .found")).to_contain_text("step 3100 ")
    expect(page.locator("#log .found")).to_be_in_viewport()


def test_times_are_in_the_browsers_zone_and_name_it(page, visit, site):
    page.context.new_cdp_session(page).send("Emulation.setTimezoneOverride", {"timezoneId": "Asia/Kathmandu"})
    (saved,) = site.workspace.checkpoints(site.fast.id)
    local = datetime.datetime.fromtimestamp(saved.created_at, ZoneInfo("Asia/Kathmandu"))
    wanted = re.compile(rf"^[^<]*\b{local.day}\b[^<]*{local:%H:%M:%S} GMT\+5:45$")
    visit("run", id=site.fast.id, tab="timeline")
    expect(page.locator(".timeline p", has_text="Saved a checkpoint").locator("time")).to_have_text(wanted)
    page.get_by_role("tab", name="Checkpoints").click()
    expect(page.locator("[data-label=Saved][title], [data-label=Saved] [title]")).to_have_attribute("title", wanted)
