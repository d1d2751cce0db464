"""The system's own browsers, headless, for the page tests and the pictures in the docs."""

from collections.abc import Iterator
from contextlib import contextmanager
from shutil import which
from typing import Any

from playwright.sync_api import Browser, sync_playwright

BROWSERS = {
    "chromium": which("chromium") or which("google-chrome"),
    "firefox": which("firefox-esr") or which("firefox"),
}
OPTIONS: dict[str, dict[str, Any]] = {
    "chromium": {"args": ["--disable-gpu", "--enable-unsafe-swiftshader"]},  # WebGL in software
    "firefox": {
        "channel": "moz-firefox",  # WebDriver BiDi, which needs no patched build
        # A page that comes back from the cache sends no event that Playwright waits for.
        "firefox_user_prefs": {"browser.sessionhistory.max_total_viewers": 0},
    },
}


@contextmanager
def launched(name: str) -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright[name].launch(executable_path=BROWSERS[name], **OPTIONS[name])
