"""Opens our pages in Chromium, on a screen of some width and on A4 paper."""

import io
import os
import unicodedata
from contextlib import contextmanager

import pytest

from tests.support.processes import BROWSER

needs_browser = pytest.mark.skipif(
    not BROWSER and not os.environ.get("CI"), reason="no Chromium on PATH"
)


@contextmanager
def opened(path, width=1200):
    """Playwright's page of that file. Anything on its console fails the test."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=BROWSER)
        page = browser.new_page(viewport={"width": width, "height": 900})
        console = []
        page.on("console", lambda message: console.append(message.text))
        page.goto(path.as_uri())
        yield page
        assert not console, f"on the console: {console}"


def spills_sideways(page):
    """Whether the page as a whole is wider than the screen. A table may scroll within it."""
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def printed(page):
    """The text of the page, as printed on A4."""
    from pypdf import PdfReader

    sheets = PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    return unicodedata.normalize("NFKC", "\n".join(sheet.extract_text() for sheet in sheets))


def lost_in_print(page):
    """The rows of tables, captions and paragraphs that are not whole on paper."""
    on_paper = _without_spaces(printed(page))
    parts = page.locator("tr, caption, figcaption, p, li").all_text_contents()
    return [part for part in parts if _without_spaces(part) not in on_paper]


def _without_spaces(text):
    return "".join(unicodedata.normalize("NFKC", text).split())
