"""Headless Chromium, for the page tests and the pictures in the docs."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        # Software WebGL, so that the 3D surface draws on a machine without a GPU.
        flags = ["--use-angle=swiftshader", "--enable-unsafe-swiftshader"]
        flags += ["--disable-gpu-compositing"]  # which would be emulated too, and is slow
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)
