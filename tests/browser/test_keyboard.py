"""Every page by keyboard alone: Tab reaches each control, shows where it is, and a screen reader can name it."""

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support.console import Console
from support.evaluated import made_up_rows, write_evaluation
from support.written import holding, write_run
from support.written_gguf import write_gguf_export
from support.written_sweeps import write_sweep

# Whatever a mouse can press. Of a set of tabs or radio buttons, Tab reaches one and the arrow keys the others.
CONTROLS = """() => {
    const pressable = "a[href], button, input, select, textarea, summary, [data-value], [data-post], .plot";
    const byArrows = "[role=tab][aria-selected=false], input[type=radio]:not(:checked)";
    const isShown = (each) => each.checkVisibility({visibilityProperty: true}) && each.getBoundingClientRect().width;
    const isUsable = (each) => !each.matches(`:disabled, ${byArrows}`) && !each.closest("[inert]");
    window.controls = [...document.querySelectorAll(pressable)].filter((each) => isShown(each) && isUsable(each));
    window.reached = new Set();
    window.unmarked = [];
    const look = (each) => [each, each.parentNode, each.closest(".wrap")].filter(Boolean).map((part) => {
        const {outlineStyle, outlineWidth, borderColor, boxShadow} = getComputedStyle(part);
        return [outlineStyle, outlineStyle === "none" || outlineWidth, borderColor, boxShadow];
    }).join();
    document.head.appendChild(document.createElement("style")).append("* {transition: none !important}");
    document.activeElement.blur();
    const before = new Map(controls.map((each) => [each, look(each)]));
    addEventListener("keyup", ({target}) => {
        reached.add(target);
        if (before.get(target) === look(target)) unmarked.push(target);
    });
    return controls.length;
}"""
FAULTS = """() => Object.fromEntries(
    Object.entries({unreached: controls.filter((each) => each.isConnected && !reached.has(each)), unmarked})
        .map(([fault, found]) => [fault, found.map((each) => each.outerHTML.slice(0, 160))]),
)"""
ROLES = "button|link|textbox|combobox|checkbox|radio|searchbox|spinbutton|tab"
NAMELESS = re.compile(rf"^\s*- (?:{ROLES})(?::.*| \[.*)?$", re.M)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("keyboard")
    done = write_run(root, "done", 50, saves=(20, 50))
    write_gguf_export(done, 50, "q8_0", "q4_k_m")
    done.log_file.write_text("a line\n" * 200)
    scored = write_evaluation(root, {"/a.jsonl": made_up_rows(30), "/b.jsonl": made_up_rows(9)}, done, 50)
    rates = {("1e-4", "0"): [2.0] * 5, ("1e-4", "1"): [2.1] * 5, ("2e-4", "0"): [1.5] * 5, ("2e-4", "1"): [1.6] * 5}
    sweep, _ = write_sweep(root, ["train.learning_rate", "seed"], rates)
    busy = write_run(root, "busy", 30, total=100, status="running")
    with holding(busy):
        write_run(root, "next", 0, total=100, status="queued", attempt=0)
        with Console(root) as console:
            yield SimpleNamespace(console=console, done=done.id, busy=busy.id, sweep=sweep, scored=scored.id)


PAGES = [
    "?",
    "runs?id={done}&id={busy}&edit=note",
    "run?id={done}&edit=name",
    "run?id={done}&tab=log&more=open",
    "run?id={busy}&tab=telemetry",
    "compare?id={done}&id={busy}",
    "sweep?id={sweep}",
    "checkpoints?",
    "checkpoint?run={done}&step=50&evaluate=open",
    "checkpoint?run={done}&step=20",
    "evaluations?evaluate=open",
    "evaluation?id={scored}",
    "jobs?",
    "storage?",
    "machine?",
]


@pytest.mark.parametrize("path", PAGES)
def test_tab_reaches_every_control_with_a_visible_focus_and_a_name(page, site, path):
    page.goto(f"{site.console.origin}/{path.format(**vars(site))}&token={site.console.token}")
    expect(page.locator(".live .card:visible, #answer:not(.stale) #verdict h2").first).to_be_visible()
    expect(page.locator(".plot:not(:has(.main-svg))")).to_have_count(0)
    if path.endswith("step=20"):
        page.get_by_label("GGUF, for").check()
        expect(page.get_by_role("checkbox", name="q4_k_m")).to_be_visible()
    for _ in range(page.evaluate(CONTROLS) + 20):
        page.keyboard.press("Tab")
    assert page.evaluate(FAULTS) == {"unreached": [], "unmarked": []}
    assert NAMELESS.findall(page.locator("body").aria_snapshot()) == []


def test_the_first_stop_skips_the_header(page, site):
    page.goto(f"{site.console.origin}/run?id={site.done}&token={site.console.token}")
    expect(page.locator("h1")).to_be_visible()
    for key in ("Tab", "Enter", "Tab"):
        page.keyboard.press(key)
    expect(page.get_by_role("button", name="Rename")).to_be_focused()
