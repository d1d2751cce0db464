"""Reading a page in the browser."""

import base64
from itertools import combinations

import numpy as np

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{x}"
PHONE, ON_ITS_SIDE = {"width": 390, "height": 700}, {"width": 932, "height": 400}


def values(page, *ids):
    return [float(page.get_attribute(f"#{id}", "data-value")) for id in ids]


def enter(page, id, text):
    """In Firefox, Playwright's `fill` adds to what a number box holds."""
    page.press(f"#{id}", "ControlOrMeta+a")
    page.keyboard.type(str(text))


def drawn(page):
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def resize(page, size):
    page.set_viewport_size(size)
    page.wait_for_function(
        """() => [...document.querySelectorAll(".js-plotly-plot")].every(
          (plot) => Math.abs(plot._fullLayout.width - plot.clientWidth) < 2)"""
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def points(plot, trace):
    """(2, n). Plotly's JSON holds an array as bytes."""
    found = plot.evaluate(f"(plot) => ['x', 'y'].map((key) => plot.data.at({trace})[key])")
    return np.array(
        [
            np.frombuffer(base64.b64decode(v["bdata"]), v["dtype"]) if isinstance(v, dict) else v
            for v in found
        ]
    )


def boxes(locator):
    return locator.evaluate_all("(all) => all.map((each) => each.getBoundingClientRect().toJSON())")


def overlap(one, other, slack=1):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    return min(across, min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])) > slack


def overprinted(page):
    """The charts in which one label covers another."""
    labels = ":is(.xtick, .ytick, .x2tick, .y2tick, .textpoint) text, .xtitle, .ytitle"
    return [
        plot.get_attribute("aria-label")
        for plot in page.locator(".card .js-plotly-plot").all()
        if any(overlap(*pair, slack=2) for pair in combinations(boxes(plot.locator(labels)), 2))
    ]
