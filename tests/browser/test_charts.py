"""The charts by mouse, touch and keyboard, and the gate in front of them."""

import json
import re
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from PIL import Image
from playwright.sync_api import expect

from support import charts
from support.console import HOSTILE, Console
from support.telemetry import gpu, write_gpu_run
from support.written import STEP_SECONDS, TOKENS, holding, step_line, write_run

STEPS, SPIKE, NOT_FINITE = 20_000, 12_345, [15_000, 15_002]
PAUSE, DIP = (605, 2400), 2403


def load_at(second):
    return 0 if PAUSE[0] < second <= PAUSE[1] else 4 if second == DIP else 96


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("charts")
    run = write_run(root, "long", STEPS, total=50 * STEPS, status="running")
    lines, losses = run.events_file.read_text().splitlines(keepends=True), {}
    for at, event in enumerate(map(json.loads, lines)):
        if event["kind"] == "step":
            losses[event["step"]] = {SPIKE: 98.5, **dict.fromkeys(NOT_FINITE)}.get(
                event["step"], round(event["loss"], 3)
            )
            lines[at] = step_line(event["step"], losses[event["step"]], event["time"])
    run.events_file.write_text("".join(lines))
    other = write_run(root, f"<a href='http://elsewhere.example'>x</a>{HOSTILE}", 1500)
    paused = write_gpu_run(root, "paused", 3000, lambda second: [gpu(0, load_at(second))], pause=PAUSE)
    with holding(run), Console(root) as console:
        yield SimpleNamespace(console=console, run=run, other=other, paused=paused, losses=losses, step=STEPS)


def visit(page, site, path):
    page.goto(f"{site.console.origin}/{path}&token={site.console.token}")
    expect(page.locator(".plot .main-svg").first).to_be_visible()


def train_a_step(page, site):
    site.step += 1
    with site.run.events_file.open("a") as events:
        events.write(step_line(site.step, 1.0, time.time()))
    expect(page.locator("#step")).to_contain_text(f"step {site.step:,} ")


def width(axis):
    return axis["range"][1] - axis["range"][0]


def test_a_drag_zooms_to_single_steps_and_holds_through_new_steps_and_a_reload(page, site):
    visit(page, site, f"run?id={site.run.id}")
    assert charts.axis(page, "x")["range"] == [0, site.step]
    assert charts.line(page)[SPIKE] == 98.5
    assert [each["x"] for each in charts.traces(page) if each["name"] == "not finite"] == [NOT_FINITE]

    charts.drag(page, SPIKE - 500, SPIKE + 500, meanwhile=lambda: train_a_step(page, site))
    charts.until_axis(page, "x", lambda axis: width(axis) < 1100, "gradient-norm")
    charts.drag(page, SPIKE - 15, SPIKE + 15)
    charts.until_axis(page, "x", lambda axis: width(axis) < 35, "gradient-norm")
    zoomed, near = charts.axis(page, "x")["range"], range(SPIKE - 10, SPIKE + 11)
    assert [charts.line(page)[step] for step in near] == [site.losses[step] for step in near]
    train_a_step(page, site)
    assert charts.axis(page, "x")["range"] == zoomed
    expect(page.get_by_role("button", name="Reset zoom")).to_have_css("opacity", "1")
    page.reload()
    assert charts.axis(page, "x")["range"] == charts.axis(page, "x", "throughput")["range"] == zoomed

    page.get_by_label("X-axis").select_option("tokens")
    charts.until_axis(page, "x", lambda axis: axis["range"] == pytest.approx([TOKENS * end for end in zoomed]))
    page.mouse.dblclick(*charts.pixel(page, TOKENS * SPIKE))
    charts.until_axis(page, "x", lambda axis: axis["range"] == [0, TOKENS * site.step])
    train_a_step(page, site)
    charts.until_axis(page, "x", lambda axis: axis["range"] == [0, TOKENS * site.step])
    assert "rows=" not in page.url

    visit(page, site, f"run?id={site.run.id}&smooth=0&zoom=step_14900_15100")
    dots = page.locator("#chart-loss .point").evaluate_all("dots => dots.map((dot) => dot.__data__.x)")
    assert dots.count(15_001) == 1  # It lies between two gaps.


def test_one_cursor_reads_a_spike_in_every_chart_and_the_scale_can_be_changed(page, site):
    visit(page, site, f"run?id={site.run.id}")
    x, y = charts.pixel(page, SPIKE, 0.9)
    page.mouse.move(x + 4, y)
    expect(page.locator(".tip")).to_contain_text(re.compile(f"^step {SPIKE:,}training98.5smoothed"))
    expect(page.locator("#chart-gradient-norm .reading")).to_have_text("49.25")
    expect(page.locator("#chart-throughput .reading")).to_have_text("4,000 tokens/s")
    page.mouse.click(x + 4, y)
    expect(page).to_have_url(re.compile(f"rows={SPIKE}$"))

    assert [each["isFaint"] for each in charts.traces(page) if each["name"] == "training"] == [True, False]
    page.get_by_role("button", name="Ignore outliers").click()
    charts.until_axis(page, "y", lambda axis: 2.5 < axis["range"][1] < 4)
    page.get_by_role("button", name="Log scale").click()
    charts.until_axis(page, "y", lambda axis: axis["type"] == "log" and 2.5 < 10 ** axis["range"][1] < 4)
    page.get_by_label("Smoothing").select_option("0")
    page.wait_for_function("document.querySelector('#chart-loss .canvas').data.every(({opacity}) => !(opacity < 1))")


def test_the_cursor_and_a_zoom_cross_between_steps_and_telemetry_over_a_pause(page, site):
    page.set_viewport_size({"width": 1366, "height": 1400})
    visit(page, site, f"run?id={site.paused.id}&tab=telemetry")
    began, before = site.paused.state().started_at, int(PAUSE[0] / STEP_SECONDS)

    def moment(step):
        return began + STEP_SECONDS * step + (PAUSE[1] - PAUSE[0]) * (step > before)

    def place_of_the_rule(chart):
        found = f"document.querySelector('#chart-{chart} .rule')?.getBoundingClientRect().x"
        return page.wait_for_function(found).json_value()

    for near in (before - 3, before + 3):
        page.mouse.move(*charts.pixel(page, near))
        step = int(re.sub(r"\D", "", page.locator(".tip h4").inner_text()))
        wanted = charts.pixel(page, moment(step), chart="gpu-utilization")[0]
        assert place_of_the_rule("gpu-utilization") == pytest.approx(wanted, abs=2)

    charts.drag(page, before + 100, before + 300)
    charts.until_axis(page, "x", lambda axis: width(axis) < 150, "gpu-utilization")
    wanted = [moment(step) for step in charts.axis(page, "x")["range"]]
    assert charts.axis(page, "x", "gpu-utilization")["range"] == pytest.approx(wanted, abs=0.1)

    visit(page, site, f"run?id={site.paused.id}&tab=telemetry&zoom=clock_{began + DIP - 2}_{began + DIP + 8}")
    assert charts.axis(page, "x")["range"] == [before + 2, before + 22]
    page.locator("#chart-gpu-utilization .plot").focus()
    page.keyboard.press("ArrowDown")
    expect(page.locator(".tip b")).to_have_text("4%")
    assert place_of_the_rule("loss") == pytest.approx(charts.pixel(page, before + 6)[0], abs=2)


def test_the_keyboard_finds_the_spike_zooms_into_it_and_asks_for_its_rows(page, site):
    visit(page, site, f"run?id={site.run.id}")
    page.locator("#chart-loss .plot").focus()
    page.keyboard.press("ArrowUp")
    expect(page.locator(".tip h4")).to_have_text(f"step {SPIKE:,}")
    for most in (5100, 1300):
        page.keyboard.press("+")
        charts.until_axis(page, "x", lambda axis, most=most: width(axis) < most)
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tw-said")).to_contain_text(
        re.compile(rf"step {SPIKE + 1:,}\s+training\s+{site.losses[SPIKE + 1]}")
    )
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"rows={SPIKE + 1}"))


def test_a_finger_moves_the_cursor_and_two_zoom(page, site):
    page.set_viewport_size({"width": 390, "height": 844})
    screen = page.context.new_cdp_session(page)
    screen.send("Emulation.setTouchEmulationEnabled", {"enabled": True, "maxTouchPoints": 2})
    visit(page, site, f"run?id={site.run.id}")
    page.locator("#chart-loss").scroll_into_view_if_needed()

    def touch(*moments):
        places = [[charts.pixel(page, step, 0.9) for step in steps] for steps in moments]
        for kind, fingers in zip(["Start", *["Move"] * (len(places) - 1), "End"], [*places, []], strict=True):
            points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(fingers)]
            screen.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})

    touch([5000], [8000], [SPIKE + 100])
    expect(page.locator(".tip h4")).to_have_text(f"step {SPIKE:,}")
    expect(page.locator("#chart-gradient-norm .reading")).to_have_text("49.25")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert "zoom" not in page.url
    touch([8000, 12_000], [6000, 14_000], [2000, 18_000])
    charts.until_axis(page, "x", lambda axis: axis["range"] == pytest.approx([7500, 12_500], abs=100))


def test_compared_runs_can_be_hidden_and_saved_as_an_image_with_their_names_as_text(page, site):
    visit(page, site, f"compare?id={site.run.id}&id={site.other.id}")
    assert list(charts.line(page, "training-loss", charts.traces(page, "training-loss")[1]["name"])) == [
        *range(1, 1501)
    ]
    with page.expect_download() as download:
        page.get_by_role("button", name="Save Training loss as an image").click()
    image = Image.open(download.value.path()).convert("RGB")
    assert (download.value.suggested_filename, image.size) == ("training-loss.png", (2000, 1000))
    assert {(0x24, 0x58, 0xD6), (0xDD, 0x7A, 0x0B)} <= {colour for _, colour in image.getcolors(1 << 20)}
    assert not any("<" in each["name"] for each in charts.traces(page, "training-loss"))

    with page.expect_request(re.compile(f"rows-brief\\?id={site.run.id}&step={SPIKE}$")):
        page.mouse.move(*charts.pixel(page, SPIKE, 0.9, "training-loss"))

    page.locator("[data-line]").first.click()
    charts.until_axis(page, "y", lambda axis: axis["range"][1] < 4, "training-loss")
    assert charts.axis(page, "x", "training-loss")["range"] == [0, 1500]


@pytest.mark.parametrize("pasted", ["{token} ", "\t{origin}/?token={token}"])
def test_the_gate_keeps_a_links_query_names_a_wrong_token_and_takes_a_pasted_one(page, site, pasted):
    page.context.clear_cookies()
    page.set_extra_http_headers({"Authorization": "Basic b2YgYSBwcm94eQ=="})
    query = {"id": [site.run.id, site.other.id], "hide": [f'"{HOSTILE}']}
    page.goto(f'{site.console.origin}/compare?id={site.run.id}&id={site.other.id}&hide="{HOSTILE}')
    expect(page.get_by_role("alert")).to_have_count(0)
    page.keyboard.type("not the token\n")
    expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
    page.get_by_label("Token").fill(pasted.format(**vars(site.console)))
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("Compare")
    assert parse_qs(urlsplit(page.url).query) == query
