"""Starting a sweep from the form, and its page. Nothing is trained: a held run keeps the queue waiting."""

import math
import re
import statistics
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from support import charts
from support.console import HOSTILE, Console, field, fill_in, unfold
from support.written import holding, write_run
from support.written_sweeps import write_sweep
from trainwright.backend import Workspace

RATE = "train.learning_rate"
RATES = ["1e-5", "3e-5", "1e-4", "3e-4", "1e-3"]
FAILED = ("1e-5", "linear", "0")


def best_loss(rate, schedule, seed):
    return round(2 - 0.2 * RATES.index(rate) + 0.05 * (schedule == "linear") + 0.01 * int(seed), 3)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweeps")
    grid = [(rate, schedule, seed) for seed in "012" for rate in RATES for schedule in ("cosine", "linear")]
    # The best run ends worst, so a ranking by the last score would be the other way round.
    curves = {each: [2.5, 2.3, best_loss(*each), 2.4, 4.5 - best_loss(*each)] for each in grid} | {FAILED: [90.0]}
    changes = {FAILED: {"status": "failed", "diagnosis": "It ran out of memory."}}
    wide, runs = write_sweep(root, [RATE, "train.schedule", "seed"], curves, name=HOSTILE, changes=changes)
    with holding(write_run(root, "busy", 30, total=100, status="running")), Console(root) as console:
        ids = {each: run.id for each, run in zip(grid, runs, strict=True)}
        yield SimpleNamespace(console=console, workspace=Workspace(root), wide=wide, ids=ids)


def visit(page, site, path):
    page.goto(f"{site.console.origin}/{path}&token={site.console.token}")


def test_the_page_ranks_thirty_runs_and_plots_them(page, site):
    visit(page, site, f"sweep?id={site.wide}")
    winner = site.ids["1e-3", "cosine", "0"]
    expect(page.locator("h1")).to_contain_text(HOSTILE)
    expect(page.locator("#winner")).to_contain_text("“learning_rate=1e-3, schedule=cosine” wins")
    best = f"checkpoint?run={winner}&step=30"
    expect(page.locator("#best-checkpoint")).to_have_attribute("href", best)
    expect(page.locator("#evaluate-best")).to_have_attribute("href", f"{best}&evaluate=open")
    rival = f"data=&against={site.ids['1e-3', 'linear', '0']}&against_step=30"
    expect(page.locator("#evaluate-rival")).to_have_attribute("href", f"{best}&evaluate=open&{rival}")
    expect(page.locator("#evaluate-best")).to_be_in_viewport()
    expect(page.locator(f"#why-{site.ids[FAILED]}")).to_have_text("It ran out of memory.")
    page.get_by_role("button", name="Show all").click()
    rows = page.locator("#ranking tr[id^=rank-]")
    expect(rows).to_have_count(30)
    ranked = sorted(site.ids.keys() - {FAILED}, key=lambda each: best_loss(*each))
    assert rows.evaluate_all("rows => rows.map(({id}) => id)") == [f"rank-{site.ids[x]}" for x in (*ranked, FAILED)]

    seeds = [best_loss("1e-3", "cosine", seed) for seed in "012"]
    spread = f"{statistics.mean(seeds):.4g} ± {statistics.stdev(seeds):.4g}"
    expect(page.locator("#seeds tbody tr").first).to_contain_text(spread)

    name = "learning_rate=1e-3, schedule=cosine, seed=0"
    assert len(charts.traces(page, "training-loss")) == len(charts.traces(page, "validation-loss")) == 30
    assert charts.line(page, "validation-loss", name) == {0: 3, 10: 2.5, 20: 2.3, 30: 1.2, 40: 2.4, 50: 3.3}
    assert charts.axis(page, "y", "validation-loss")["range"][1] < 4  # Not 90, which one run blew up to.
    assert charts.line(page, "by-train-learning_rate", name) == {-3: 1.2}
    lowest = {math.log10(float(rate)): best_loss(rate, "cosine", "0") for rate in RATES}
    assert charts.line(page, "by-train-learning_rate", "best") == pytest.approx(lowest)
    assert charts.axis(page, "x", "by-train-schedule")["ticktext"] == ["cosine", "linear"]

    def colours():
        canvas = page.locator("#chart-training-loss .js-plotly-plot")
        return canvas.evaluate("canvas => new Set(canvas.data.map(({line}) => line.color)).size")

    assert colours() == 5 + 1
    page.locator("#chart-validation-loss-plot").press("ArrowDown")
    expect(page.locator(".tip .values p")).to_have_count(5)
    page.locator("#chart-by-train-learning_rate-plot").press("ArrowDown")
    expect(page.locator(".tip")).to_contain_text(f"Learning rate 1e-3{name}1.2")
    page.get_by_label("Colour by").select_option("train.schedule")
    expect(page.locator("#chart-options .legend")).to_have_text(re.compile(r"cosine\s*linear"))
    page.reload()
    assert colours() == 2
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("document.documentElement.scrollWidth <= 390")

    page.get_by_role("link", name="Open the wider grid in the form").click()
    expect(field(page, RATE)).to_have_value(", ".join([*RATES, "0.003", "0.009"]))
    expect(page.locator("#start")).to_have_text("Start 42 runs")


def test_a_sweep_goes_from_the_form_to_its_page_and_is_stopped_resumed_and_removed(page, site, model, chat_file):
    def statuses():
        return sorted(entry.run.status for entry in site.workspace.show_sweep(sweep).ranking)

    fill_in(page, site.console.address, model(), chat_file)
    page.get_by_role("button", name="Try 3 rates").click()
    expect(page.locator("#start")).to_have_text("Start 3 runs")
    page.get_by_role("link", name="Draw some at random").click()
    expect(field(page, "random")).to_be_focused()
    unfold(page, "Sweep")
    field(page, "also").press_sequentially("Schedule: lin")
    for key in ("ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#start")).to_have_text("Start 6 runs")
    field(page, "random").fill("4")
    field(page, "prune").check()
    expect(page.locator("#start")).to_have_text("Start 4 runs")
    page.reload()
    expect(page.locator("#start")).to_have_text("Start 4 runs")
    expect(page.locator("#varies")).to_contain_text("Schedule cosine, linear")
    promised = page.locator("#combinations pre").text_content().splitlines()

    page.locator("#start").dblclick()
    page.wait_for_url(re.compile("/sweep"))
    expect(page.locator("#tally")).to_contain_text("A sweep of 4 runs, drawn at random: 4 queued. Poor ones are ended")
    (sweep,) = {each.id for each in site.workspace.sweeps()} - {site.wide}
    runs = site.workspace.show_sweep(sweep).runs
    assert [site.workspace.show(run).name for run in runs] == promised
    page.go_back()
    expect(page.locator("#start")).to_be_enabled()
    page.get_by_role("link", name="Open its sweep").click()

    page.locator(f"#end-{runs[0]}").click()
    expect(page.locator(f"#why-{runs[0]}")).to_contain_text("Ended early by hand")
    page.get_by_role("button", name="Stop all").click()
    expect(page.locator("#tw-toast")).to_contain_text("The queued runs are cancelled")
    assert statuses() == ["cancelled"] * 4
    page.get_by_role("button", name="Resume 3 runs").click()
    expect(page.locator("#tally")).to_contain_text("1 ended early, 3 queued")

    visit(page, site, "runs?")
    page.locator(f"#only-{sweep}").click()
    expect(page.locator("#runs tbody tr")).to_have_count(4)
    page.locator(f"#stop-sweep-{sweep}").click()
    expect(page.locator("#queue")).to_be_hidden()
    page.locator(f"#open-{runs[1]}").click()
    page.locator("#of-sweep").click()
    page.get_by_role("button", name="Remove", exact=True).click()
    page.get_by_role("button", name="Remove 4 runs for good").click()
    page.wait_for_url(re.compile("/runs$"))
    assert [each.id for each in site.workspace.sweeps()] == [site.wide]


def test_a_failed_check_names_its_combination_and_leads_back_to_the_form(page, site, config):
    vary = {"lora.targets": "all-linear,[nowhere]", "lora.rank": "2,4"}
    job = site.workspace.sweep_later(config | {"lora": {}}, vary)
    visit(page, site, "jobs?")
    page.locator(f"#job-{job.id}").get_by_role("link", name="Open the sweep").click()
    expect(page.locator("#sweep-start .error")).to_contain_text("(With “LoRA targets”=[nowhere].)")
    page.get_by_role("link", name="Edit in the form").click()
    expect(page.locator("#verdict h2")).to_have_text("1 problem to fix")
    expect(page.locator("#start")).to_have_text("Start 4 runs")
