"""How quickly the console starts and shows a step, and how much memory it holds. Run it with `make bench-console`."""

import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from support.console import TRAINWRIGHT, Console, chromium
from trainwright.backend import Workspace

STARTS = 5
EMPTY_APP = """
import sys, gradio as gr
with gr.Blocks(analytics_enabled=False) as app:
    pass
app.launch(server_port=int(sys.argv[1]), ssr_mode=False)
"""
WATCH_STEPS = """() => {
    window.seen = {};
    const note = () => { window.seen[document.querySelector("#step").textContent.split(" ")[1]] ??= Date.now() / 1000 };
    new MutationObserver(note).observe(document.body, {subtree: true, characterData: true, childList: true});
}"""


def seconds_to_first_page(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with httpx.Client(headers={"Authorization": "Bearer bench"}, trust_env=False) as client:
        began = time.perf_counter()
        environment = os.environ | {"TRAINWRIGHT_TOKEN": "bench"}
        process = subprocess.Popen([*command, str(port)], cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        try:
            while process.poll() is None and time.perf_counter() - began < 60:
                try:
                    client.get(f"http://127.0.0.1:{port}/", timeout=60).raise_for_status()
                    return time.perf_counter() - began
                except httpx.ConnectError:
                    time.sleep(0.02)
            raise TimeoutError(command)
        finally:
            process.kill()
            process.wait()


def start_up(folder):
    commands = {"empty_gradio": [sys.executable, "-c", EMPTY_APP], "console": [TRAINWRIGHT, "ui", "--port"]}
    rounds = [
        {name: seconds_to_first_page(command, folder) for name, command in commands.items()} for _ in range(STARTS)
    ]
    medians = {f"{name}_start_seconds": statistics.median(each[name] for each in rounds) for name in commands}
    return medians | {"start_ratio": medians["console_start_seconds"] / medians["empty_gradio_start_seconds"]}


def in_use(folder):
    """Runs the bundled sample from the opening page, with the browser on the same cores."""
    with Console(folder / "runs") as console, chromium() as browser:

        def megabytes():
            time.sleep(5)
            return psutil.Process(console.process.pid).memory_info().rss / 1e6

        figures = {"idle_mb_after_start": megabytes()}
        page = browser.new_page()
        page.set_default_timeout(600_000)
        opened = time.time()
        page.goto(console.address)
        page.wait_for_selector("#verdict .good")
        page.click("#start")
        page.wait_for_selector("#step")
        page.evaluate(WATCH_STEPS)
        page.wait_for_selector("#held-out .good")
        figures["seconds_from_opening_page_to_lower_held_out_loss"] = time.time() - opened
        page.wait_for_selector(".status.finished")
        seen = {int(step): moment for step, moment in page.evaluate("window.seen").items()}
        workspace = Workspace(console.runs_dir)
        delays = [
            min(moment for shown, moment in seen.items() if shown >= step.step) - step.time
            for step in workspace.metrics(workspace.list()[0].id)
        ]
        figures |= {"step_shown_median_seconds": statistics.median(delays), "step_shown_worst_seconds": max(delays)}
        for path in ("runs", "checkpoints", "machine"):
            page.goto(f"{console.origin}/{path}")
            page.wait_for_selector(".live .card:visible")
        return figures | {"idle_mb_after_use": megabytes()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        results = start_up(Path(name)) | in_use(Path(name))
    print(json.dumps({key: round(value, 2) for key, value in results.items()}, indent=2))
