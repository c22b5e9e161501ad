"""A real console process, and a real browser to open it in."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

TRAINWRIGHT = str(Path(sys.executable).with_name("trainwright"))


class Console:
    def __init__(self, runs_dir, environment=None, arguments=(), python=sys.executable):
        self.python = python
        self.runs_dir, self.environment, self.arguments, self.port = runs_dir, environment or {}, arguments, 0

    def start(self):
        """On the same port as before, if it has run before."""
        options = ["--port", str(self.port), "--runs-dir", self.runs_dir, *self.arguments]
        command = [self.python, TRAINWRIGHT, "ui", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | self.environment)
        self.address, self.origin, self.port, self.token = re.search(
            r"((http://127\.0\.0\.1:(\d+))\S*/\?token=(\S+))", self.process.stdout.readline()
        ).groups()
        return self

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


@contextmanager
def chromium():
    """The machine's own if it has one, or else Playwright's."""
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


HOSTILE = "<img src=x onerror=alert(1)>${alert(2)}{{7*7}}"


def field(page, key):
    return page.locator(f'[id="field-{key}"]').locator("input, textarea")


def open_sample(page, address):
    """The New run form, without what another test left in this browser."""
    page.goto(address)
    if page.locator("#draft[data-source]").get_attribute("data-source") == "kept":
        page.get_by_role("button", name="Reset form").click()
        expect(page.locator("#draft")).to_have_attribute("data-source", "sample")
    expect(field(page, "data.train")).to_have_value(re.compile("lighthouse.jsonl$"))


def fill_in(page, address, model_dir, file):
    """The New run form, with a model and an uploaded file."""
    open_sample(page, address)
    field(page, "model.name").fill(str(model_dir))
    page.locator("#upload input[type=file]").set_input_files(file)
    expect(field(page, "data.train")).to_have_value(re.compile(f"{file.name}$"))


def choose(page, control, option):
    page.locator(f'[id="{control}"] input').click()
    page.get_by_role("option", name=option, exact=True).click()


def unfold(page, *groups):
    for group in groups:
        title = page.get_by_role("button", name=re.compile(f"^{group}"))
        title.evaluate("title => title.classList.contains('open') || title.click()")  # An error opens its own.
        title.locator("..").get_by_test_id("accordion-content").locator(".block:visible").first.wait_for()
        # A frame after a group is first drawn, Gradio sets its fields again, over whatever was typed that fast.
        page.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame) }")
