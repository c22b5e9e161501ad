import os

import pytest
from playwright.sync_api import expect

from support.console import chromium
from support.llama_cpp import convertible, llama_cpp, ollama  # noqa: F401

PATIENCE_MS = 1000 * float(os.environ.get("BROWSER_PATIENCE_SECONDS", 180))

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def context():
    """Shared, so that Gradio's scripts are fetched and compiled once."""
    with chromium() as browser:
        yield browser.new_context(viewport={"width": 1366, "height": 768})


@pytest.fixture
def page(context):
    """A page that fails its test on a script error, an alert, or an attempt to reach another host.

    It says no to a request for confirmation, unless `page.confirms` is set.
    """
    faults = []

    def answer(dialog):
        (page.questions if dialog.type == "confirm" else faults).append(dialog.message)
        dialog.accept() if page.confirms else dialog.dismiss()

    with context.new_page() as page:
        page.confirms, page.questions = False, []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", faults.append)
        page.on("dialog", answer)
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(sent.url),
        )
        yield page
    assert faults == []
