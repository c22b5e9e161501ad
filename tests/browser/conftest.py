import pytest
from playwright.sync_api import expect

from support.console import chromium

expect.set_options(timeout=180_000)


@pytest.fixture
def page():
    """A page that fails its test on a script error, a dialog, or an attempt to reach another host."""
    faults = []
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1366, "height": 768})
        page.set_default_timeout(180_000)
        page.on("pageerror", faults.append)
        page.on("dialog", lambda dialog: faults.append(dialog.message) or dialog.dismiss())
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on(
            "request",
            lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:", "blob:")) or faults.append(sent.url),
        )
        yield page
    assert faults == []
