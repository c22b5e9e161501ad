"""The console under load: 1,000 runs with 5,000 checkpoints, one of them of 100,000 steps with a 200 MB log.

The runs are written from the records, not trained. The long one stays "running", and gains five steps a second.
Run it with `PYTHONPATH=tests python benchmarks/console_load.py`.
"""

import itertools
import json
import os
import re
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from support import charts
from support.console import Console, chromium
from support.written import holding, step_line, write_run
from trainwright.backend.manager.run_info import open_index

RUNS = 1000
STEPS = 100_000
LOG_BYTES = 200_000_000
SPIKE_STEP = 54_321
BROWSERS = 20
WATCH_SECONDS = 20
POLLS_AN_HOUR = 7200
SHOWN = ".live .card:not([hidden])"
NOTE_STEPS = """() => {
    window.seen = {};
    const shown = () => document.querySelector("#step").textContent.split(" ")[1].replaceAll(",", "");
    const note = () => { window.seen[shown()] ??= Date.now() / 1000 };
    new MutationObserver(note).observe(document.querySelector("#step"), {subtree: true, characterData: true});
}"""
NOTE_FIRST_SIGHT = f"""new MutationObserver((_, observer) => {{
    const undrawn = document.querySelector(".plot:not(:has(.main-svg))");
    if (undrawn || !document.querySelector({SHOWN + ", #start"!r})) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => {{ window.openedMs = performance.now() }}));
}}).observe(document, {{subtree: true, childList: true}})"""
NOTE_ZOOM = """() => {
    window.zoomMs = null;
    const start = () => document.querySelector("#chart-loss .plot").figure.x[0];
    const before = start();
    addEventListener("pointerup", ({ timeStamp }) => document.addEventListener("tw-charted", function drawn() {
        if (start() === before) return;
        document.removeEventListener("tw-charted", drawn);
        requestAnimationFrame(() => setTimeout(() => { window.zoomMs = performance.now() - timeStamp }));
    }), {once: true});
}"""


def write_workspace(root):
    for number in range(RUNS - 1):
        write_run(root, f"sweep {number}", 50, saves=range(10, 51, 10), config={"seed": number})
    saves = range(STEPS // 5, STEPS + 1, STEPS // 5)
    long = write_run(root, "long", STEPS, total=2 * STEPS, saves=saves, status="running")
    lines = long.events_file.read_text().splitlines(keepends=True)
    at = next(at for at, line in enumerate(lines) if f'"step":{SPIKE_STEP},"kind":"step"' in line)
    lines[at] = step_line(SPIKE_STEP, 9.875, json.loads(lines[at])["time"])
    long.events_file.write_text("".join(lines))
    with long.log_file.open("wb") as log:
        log.writelines(itertools.repeat((b"x" * 99 + b"\n") * 10_000, LOG_BYTES // 1_000_000))
    os.sync()
    return long


class Trainer:
    """Appends steps to the long run, and remembers when."""

    def __init__(self, run):
        self.run, self.step, self.times = run, STEPS, {}

    def advance(self):
        self.step += 1
        self.times[self.step] = time.time()
        with self.run.events_file.open("a") as events:
            events.write(step_line(self.step, 1.0, time.time()))

    @contextmanager
    def running(self):
        def keep_on():
            while not done.wait(0.2):
                self.advance()

        done, thread = threading.Event(), threading.Thread(target=keep_on)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def cpu_seconds(console):
    return sum(psutil.Process(console.process.pid).cpu_times()[:2])


def client_of(console):
    headers = {"Authorization": f"Bearer {console.token}"}
    return httpx.Client(base_url=console.origin, headers=headers, timeout=60, trust_env=False)


def addresses(long):
    other = sorted(long.path.parent.glob("2*"))[0].name
    return {
        "run": f"run?id={long.id}",
        "run_telemetry": f"run?id={long.id}&tab=telemetry",
        "run_log": f"run?id={long.id}&tab=log",
        "runs": "runs",
        "runs_search": "runs?q=sweep+9",
        "compare": f"compare?id={long.id}&id={other}&by=time",
        "checkpoints": "checkpoints",
        "checkpoints_by_score": "checkpoints?sort=score&start=2500",
        "checkpoint": f"checkpoint?run={long.id}&step={STEPS}",
        "evaluations": "evaluations",
        "jobs": "jobs",
        "storage": "storage",
        "machine": "machine",
    }


def opening(console, browser, long):
    """From asking for an address until its content and charts are drawn, on a console that has yet to serve it."""
    page, figures = browser.new_page(), {}
    page.add_init_script(NOTE_FIRST_SIGHT)

    def seconds_to_open(path):
        page.goto(f"{console.origin}/{path}", wait_until="commit")
        return page.wait_for_function("window.openedMs").json_value() / 1000

    # It shows a short run, and fills the browser's cache with Gradio's and Plotly's scripts.
    short = sorted(long.path.parent.glob("2*"))[1].name
    figures["first_visit_with_an_empty_browser_cache"] = seconds_to_open(f"run?id={short}&token={console.token}")
    for name, path in addresses(long).items():
        figures[name] = seconds_to_open(path)
        if name == "run":
            spike = charts.line(page)[SPIKE_STEP] == 9.875
    figures["new_run_first_visit"], figures["new_run"] = seconds_to_open(""), seconds_to_open("")
    page.close()
    return {"seconds_to_open": figures, "spike_survives": spike}


def zooming(console, browser, trainer):
    """From the end of a drag until every chart shows the finer points, while the run gains steps."""
    page, figures = browser.new_page(), {}
    with trainer.running():
        for tab in ("charts", "telemetry"):
            page.goto(f"{console.origin}/run?id={trainer.run.id}&tab={tab}&token={console.token}")
            for reach in (20_000, 1000, 50, 5):
                charts.axis(page, "x")
                page.evaluate(NOTE_ZOOM)
                charts.drag(page, SPIKE_STEP - reach, SPIKE_STEP + reach)
                figures[f"{tab}_to_{2 * reach}_steps"] = page.wait_for_function("window.zoomMs").json_value() / 1000
    has_each_step = set(range(SPIKE_STEP - 4, SPIKE_STEP + 5)) <= charts.line(page).keys()
    page.close()
    return {"seconds_to_zoom": figures, "has_each_step": has_each_step}


def rendering(console, long):
    figures = {}
    with client_of(console) as client:
        for name, path in addresses(long).items():
            began = cpu_seconds(console)
            for _ in range(10):
                client.get(f"/live/{path}").raise_for_status()
            figures[name] = 100 * (cpu_seconds(console) - began)
    return {"cpu_ms_to_render": figures}


def many_browsers(console, browser, trainer):
    """Each is a window of its own on the long run, and all share the console's cores."""
    context = browser.new_context()
    context.request.get(console.address)
    pages = [context.new_page() for _ in range(BROWSERS)]
    for page in pages:
        page.goto(f"{console.origin}/run?id={trainer.run.id}", wait_until="commit")
        page.wait_for_selector("#step", timeout=120_000)
        page.evaluate(NOTE_STEPS)
    first, began = trainer.step + 1, cpu_seconds(console)
    with trainer.running():
        time.sleep(WATCH_SECONDS)
    cores = (cpu_seconds(console) - began) / WATCH_SECONDS
    delays = []
    for page in pages:
        seen = page.wait_for_function(f"window.seen[{trainer.step}] && window.seen").json_value()
        delays += [
            min(moment for shown, moment in seen.items() if int(shown) >= step) - trainer.times[step]
            for step in range(first, trainer.step + 1)
        ]
    context.close()
    figures = {"median_delay_seconds": statistics.median(delays), "worst_delay_seconds": max(delays)}
    return {"twenty_browsers": figures | {"console_cores": cores}}


def an_hour(console, trainer):
    """An hour's polls of the long run, replayed with no pause. Each finds a new step, and is rendered afresh."""

    def megabytes():
        time.sleep(5.5)  # The console hands freed memory back every five seconds.
        return psutil.Process(console.process.pid).memory_info().rss / 1e6

    tabs = itertools.cycle(("charts", "telemetry", "log", "timeline", "config"))
    with client_of(console) as client:
        held = [megabytes()]
        for poll in range(1, POLLS_AN_HOUR + 1):
            trainer.advance()
            client.get(f"/live/run?id={trainer.run.id}&tab={next(tabs)}").raise_for_status()
            if poll in (POLLS_AN_HOUR // 6, POLLS_AN_HOUR):
                held.append(megabytes())
    return {"an_hour_replayed": dict(zip(("mb_before", "mb_after_10_min", "mb_after_60_min"), held, strict=True))}


def without_an_index(console):
    (console.runs_dir / "index.db").unlink()
    with client_of(console) as client:
        began = time.perf_counter()
        page = client.get("/live/runs").text
        first = time.perf_counter() - began
        while 'id="indexing"' in page:
            page = client.get("/live/runs").text
    return {"index_deleted": {"seconds_to_first_rows": first, "seconds_to_all_rows": time.perf_counter() - began}}


def measure(root):
    long = write_workspace(root)
    open_index(root).refresh()
    trainer = Trainer(long)
    with holding(long), Console(root, {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root / ".hub")}) as console:
        with chromium() as browser:
            yield opening(console, browser, long)
            yield zooming(console, browser, trainer)
            yield many_browsers(console, browser, trainer)
        yield rendering(console, long)
        yield without_an_index(console)
        yield an_hour(console, trainer)
        status = Path(f"/proc/{console.process.pid}/status").read_text()
        yield {"peak_mb": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        for figures in measure(Path(name)):
            rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 2))
            print(json.dumps(rounded, indent=2), flush=True)
