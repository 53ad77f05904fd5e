"""A real Chromium that can reach only this machine."""

import shutil
from contextlib import contextmanager

import pytest

CHROMIUM = shutil.which("chromium")
needs_chromium = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")


@contextmanager
def page_in_chromium(**options):
    """A page. An error in one of its scripts fails the test."""
    from playwright.sync_api import sync_playwright

    errors, offline = [], "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=[offline])
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert not errors
