"""Machine and a run's telemetry, with eight GPUs and with one, through the stand-in for NVIDIA's library."""

import json
import os
import re
import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import psutil
import pytest
from playwright.sync_api import expect

from support.charts import drag, line, traces
from support.commands import until
from support.console import HOSTILE, TRAINWRIGHT, Console
from support.telemetry import HEAT, UUIDS, as_rank, card, gpu, sample, set_cards, sleeper, write_gpu_run
from support.written import holding, write_run
from trainwright.backend.manager.recorder import recorded_file
from trainwright.backend.store.files import write_record
from trainwright.backend.telemetry.history import HistoryWriter

SECRET, DIP, SECONDS = "hunter2-of-another-user", 700, 1500
HIDDEN_PID = 1 << 23  # Above any that Linux gives.


def readings(second):
    hot = {"throttled_by": ["heat"], "temperature_celsius": 88}
    return [gpu(n, 4 if (n, second) == (1, DIP) else 96, **hot if n == 3 else {}) for n in range(8)]


@pytest.fixture(scope="module")
def scene(tmp_path_factory, stand_in_nvml):
    """A run holds four GPUs. GPU 4 has another program, 5 and 6 have hidden ones, and a queued run waits for 6."""
    root = tmp_path_factory.mktemp("machine")
    environment = stand_in_nvml | {"NVML_GPUS": "8", "NVML_CARDS_FILE": str(root / "cards")}
    run = write_gpu_run(root, HOSTILE, SECONDS, readings, status="running")
    run.update_state(gpus=UUIDS[:4])
    queued = write_run(root, "next", 0, total=9, status="queued", config={"compute.devices": [6]})
    spec = queued.spec()
    spec.compute.gpus = [UUIDS[6]]
    write_record(queued.spec_file, spec)
    (file := recorded_file(root)).parent.mkdir(parents=True)
    earlier, yesterday = HistoryWriter(file, of_run=False), time.time() - 80_000
    for second in range(0, 600, 2):
        earlier.append(sample(yesterday + second, [gpu(7, 55)]))
    with ExitStack() as stack:
        stack.enter_context(holding(run))
        ranks = [stack.enter_context(sleeper(environment, run.path)) for _ in range(2)]
        other = stack.enter_context(sleeper(environment, root, "--api-key", SECRET))
        for number, rank in enumerate(ranks):
            as_rank(run, number, rank)
        cards = {
            0: card(96, 61_000, pid=ranks[0].pid, pid_mib=60 << 10),
            1: card(96, 61_000, pid=HIDDEN_PID, pid_mib=59 << 10),  # Rank 1, as a container's driver names it.
            3: card(96, 900, 88, HEAT),
            4: card(0, 20_500, pid=other.pid, pid_mib=20 << 10),
            5: card(50, 9300, pid=HIDDEN_PID + 1, pid_mib=9 << 10),
            6: card(94, 600),
        }
        set_cards(root / "cards", cards)
        yield SimpleNamespace(
            console=stack.enter_context(Console(root, environment)),
            run=run,
            queued=queued,
            ranks=ranks,
            other=other,
            environment=environment,
            yesterday=yesterday,
        )


def visit(page, console, path):
    page.goto(f"{console.origin}/{path}{'&' if '?' in path else '?'}token={console.token}")
    page.locator("#host-charts .js-plotly-plot").first.wait_for()


def bottom(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] + box["height"]


def test_eight_gpus_fit_one_screen_with_their_owners_and_processes(page, scene):
    visit(page, scene.console, "machine")
    expect(page.locator("#gpu-0")).to_contain_text(re.compile(r"96%\s*59\.6 GiB of 80\.0 GiB\s*60 °C\s*636 W of 700 W"))
    expect(page.locator("#gpu-0 .use")).to_have_text(f"Used by run {HOSTILE}")
    expect(page.locator("#gpu-3")).to_contain_text("throttled by heat")
    expect(page.locator("#gpu-7 .use")).to_have_text("Free")
    expect(page.locator(".finding")).to_contain_text(f"{HOSTILE}: GPU 3 is throttled by heat.")
    assert [each["name"] for each in traces(page, "gpu-power")] == [f"GPU {n}" for n in range(8)]
    assert bottom(page, "#gpu-charts") <= 768

    user, rows = psutil.Process().username(), page.locator("#processes tbody tr", has_text=re.compile(r"GPU \d"))
    expected = [
        rf"python\S* serve\.py\s+GPU 0\s+{scene.ranks[0].pid}\s+{user}\s+60\.0 GiB\s+0\.0 cores\s+\S+ MiB\s.*, rank 0",
        rf"GPU 1\s+{scene.ranks[1].pid}\s+{user}\s+59\.0 GiB.*, rank 1",
        rf"serve\.py …\s+GPU 4\s+{scene.other.pid}\s+{user}\s+20\.0 GiB.*Another program",
        rf"Cannot be seen from here\s+GPU 5\s+{HIDDEN_PID + 1}\s+–\s+9\.0 GiB",
        r"Cannot be seen from here\s+GPU 6\s+–\s+–\s+600 MiB",
    ]
    expect(rows).to_have_text([re.compile(each, re.S) for each in expected])
    assert SECRET not in page.content()

    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")


def test_a_busy_card_with_no_visible_owner_reads_the_same_everywhere(page, scene):
    def command(*words):
        line = [TRAINWRIGHT, *words, "--runs-dir", scene.console.runs_dir]
        return subprocess.run(line, env=os.environ | scene.environment, capture_output=True, text=True).stdout

    words = "another program", "94% load and 600 MiB held, by no process that can be seen from here"
    visit(page, scene.console, "machine")
    expect(page.locator("#gpu-6 .use")).to_have_text("In use by {} · {}".format(*words))
    expect(page.locator(f"#queued-{scene.queued.id}")).to_contain_text("next is waiting for another program, on GPU 6.")
    assert scene.queued.state().status == "queued"
    headers = {"Authorization": f"Bearer {scene.console.token}"}
    with httpx.Client(base_url=f"{scene.console.origin}/api", headers=headers, trust_env=False, timeout=180) as client:
        answer, telemetry = client.get("/machine"), client.get(f"/runs/{scene.run.id}/telemetry").json()
        assert client.get("/machine/history", params={"start": 2, "end": 1}).status_code == 422
        assert client.get("/machine/history", params={"end": scene.yesterday + 9}).json()["curves"][0]["mean"][0] == 55
    found, text = answer.json(), command("machine")
    assert [each["use"] for each in found["gpus"]] == ["run"] * 4 + ["other"] * 3 + ["free"]
    assert (found["gpus"][6]["user"], found["gpus"][6]["evidence"]) == words
    assert found["findings"] == telemetry["findings"] != []
    assert found["host"]["cpu_percent"] is not None
    assert "in use by {}: {}".format(*words) in text
    assert SECRET not in text + answer.text
    assert json.loads(command("doctor", "--json"))["facts"]["GPU 6"].endswith("in use by {}: {}".format(*words))
    assert re.search(r"GPU 1 +96% \(4% to 96%\).*GPU 3 is throttled by heat", command("telemetry", scene.run.id), re.S)


def test_a_runs_whole_life_is_charted_and_a_zoom_reaches_single_samples(page, scene):
    page.goto(f"{scene.console.origin}/run?id={scene.run.id}&token={scene.console.token}")
    expect(page.locator("#devices tr")).to_have_count(8)
    assert page.locator("#devices").evaluate("panel => panel.scrollHeight <= Math.min(200, panel.clientHeight)")
    expect(page.locator(".finding")).to_contain_text(re.compile("GPU 3 is throttled by heat.*88 °C.*Check the fans"))
    page.get_by_role("button", name="See the telemetry").press("Enter")
    expect(page.locator("#chart-gpu-utilization .js-plotly-plot")).to_be_in_viewport()
    began, whole = scene.run.state().started_at, line(page, "gpu-utilization", "GPU 1")
    assert (min(whole), max(whole)) == pytest.approx((began, began + SECONDS), abs=5)
    assert len(whole) < SECONDS / 4
    assert [load for load in whole.values() if load != 96] == [4]
    expect(page.locator(".lacks")).to_have_text("CPU temperature and CPU power: unavailable on this machine.")

    drag(page, began + DIP - 100, began + DIP + 100, "gpu-utilization")
    expect(page.locator(".grain")).to_have_text("Each point is one sample.")
    near = [began + DIP + second for second in (-1, 0, 1)]
    until(lambda: list(map(line(page, "gpu-utilization", "GPU 1").get, near)) == [96, 4, 96], 180)


def test_the_history_outlives_the_console_and_shows_its_gap(page, scene):
    visit(page, scene.console, "machine")
    before = max(line(page, "gpu-temperature", "GPU 7"))
    scene.console.kill()
    killed = time.time()
    scene.console.start()
    until(lambda: max(line(page, "gpu-temperature", "GPU 7")) > killed, 180)
    assert before in line(page, "gpu-temperature", "GPU 7")

    page.get_by_role("button", name="24 h").press("Enter")
    until(lambda: min(line(page, "gpu-utilization", "GPU 7")) < scene.yesterday + 180, 180)
    page.reload()
    expect(page.get_by_role("button", name="24 h")).to_have_attribute("aria-pressed", "true")
    assert list(dict.fromkeys(line(page, "gpu-utilization", "GPU 7").values())) == [55, None, 0]


def test_one_idle_gpu_is_recorded_with_no_run(page, tmp_path, stand_in_nvml):
    with Console(tmp_path, stand_in_nvml | {"NVML_GPUS": "1"}) as console:
        visit(page, console, "machine")
        expect(page.locator("#gpu-0 .use")).to_have_text("Free")
        until(lambda: list(line(page, "gpu-temperature").values())[:2] == [31, 31], 180)
        expect(page.locator("#processes")).not_to_contain_text("GPU 0")
        assert bottom(page, "#host-charts") <= 768
