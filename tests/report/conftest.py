"""Headless Chromium, for the dashboard."""

import shutil

import pytest
from browser_helpers import settled
from helpers import HANG_SECONDS

from lehr.report.dashboard import page

QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page. The test fails if that page logs an error, breaks a section or asks for anything."""
    tabs, faults = [], []

    def opened(summaries=None, width=1280, fragment="", **options):
        file, tab = tmp_path / "page.html", browser.new_page(viewport={"width": width, "height": 800}, **options)
        tab.set_default_timeout(1000 * HANG_SECONDS)
        if summaries:
            file.write_text(page(summaries), encoding="utf-8")
        tab.on("pageerror", faults.append)
        tab.on("console", lambda message: faults.append(message.text))
        tab.on(
            "request",
            lambda request: request.url.startswith((file.as_uri(), "data:", "blob:")) or faults.append(request.url),
        )
        tab.goto(file.as_uri() + fragment)
        tabs.append(tab)
        return settled(tab)

    yield opened
    for tab in tabs:
        faults += settled(tab).locator(".broken").all_inner_texts()
        faults += [word for word in ("undefined", "NaN", "[object") if word in tab.text_content("main")]
        tab.close()
    assert faults == []
