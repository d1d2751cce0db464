"""The explorer and the report, in a real browser."""

import numpy as np
import pandas as pd
import pytest
from browser import CHROMIUM, chromium

import torch_linreg as tl

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")

HOSTILE = "</script><img src=x onerror=alert(1)><b>%{x}"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, command, tmp_path):
    """Run a command that ends in the option for its page, and open it. Errors and requests fail."""
    page, faults, path = browser.new_page(), [], tmp_path / "page.html"
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on(
        "request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or faults.append(r.url)
    )

    def run(*arguments):
        assert command(*arguments, path).code == 0
        page.goto(path.as_uri())
        return page

    yield run
    page.evaluate("new Promise(requestAnimationFrame)")
    page.close()
    assert faults == []


def values(page, *ids):
    return [float(page.get_attribute(f"#{id}", "data-value")) for id in ids]


def test_sliders_move_the_line_the_cost_and_the_gradients(visit):
    page = visit("explore", "--out")
    page.fill("#b-slider", "25")
    assert values(page, "cost", "dw", "db") == pytest.approx([733.71875, -126.7625, -37.75])
    page.wait_for_function("() => document.getElementById('line').data?.[1].y[0] === 25")
    assert "0 − 0.01 × (−126.76" in page.inner_text("#update")
    page.focus("#w-slider")
    page.keyboard.press("ArrowRight")
    assert values(page, "w")[0] > 0
    assert page.locator("#surface canvas").count() > 0


def test_steps_match_train_and_predict(visit):
    page = visit("explore", "--out")
    history = tl.train(tl.LinearModel(1), *tl.load_houses(), lr=0.01, epochs=100)
    page.focus("#step")
    page.keyboard.press("Enter")
    assert values(page, "steps", "w", "b") == pytest.approx([1, 2.086375, 0.6275])
    page.evaluate("for (let i = 1; i < 100; i++) document.getElementById('step').click()")
    found = page.evaluate("path.map((p) => [p.w, p.b, p.cost])")
    w, b = (history.parameters[name].ravel() for name in ("weight", "bias"))
    np.testing.assert_allclose(found, np.c_[w, b, [*history.cost, history.final_cost]], rtol=1e-11)
    page.fill("#new-x", "2.8")
    assert values(page, "prediction", "best-prediction") == pytest.approx([54.194158, 56.600775])


def test_the_four_rates_match_train_without_a_bias(visit):
    page = visit("explore", "--out")
    for index, card in enumerate(page.locator("#rates .card").all()):
        rate, model = (
            float(card.locator("p").get_attribute("data-value")),
            tl.LinearModel(1, bias=False),
        )
        try:
            history, diverged = tl.train(model, *tl.load_houses(), lr=rate, epochs=8), False
        except tl.DivergenceError as error:
            history, diverged = error.history, True
        drawn = card.locator(".plot").evaluate("(plot) => plot.data[1].x")
        np.testing.assert_allclose(drawn, history.parameters["weight"].ravel(), rtol=1e-11)
        assert diverged == (index == 3)


def test_play_converges_or_diverges_and_reset_recovers(visit):
    page = visit("explore", "--out")
    assert page.inner_text("#limit") == "0.1674"
    page.select_option("#speed", "100")
    page.fill("#rate", "0.2")
    page.click("#play")
    page.wait_for_selector("#status:has-text('Diverged')")
    page.click("#reset")
    page.fill("#rate", "0.16")
    page.evaluate("advance(6000)")
    page.click("#play")
    page.wait_for_selector("#status:has-text('Converged')")
    assert values(page, "w", "b") == pytest.approx([1670 / 129, 5251 / 258])


@pytest.fixture
def hostile_table(rng, tmp_path):
    table = pd.DataFrame(
        {HOSTILE: rng.normal(size=20_000), "k": rng.choice(["a", HOSTILE], 20_000)}
    )
    table[f"y{HOSTILE}"] = 3 * table[HOSTILE] + rng.normal(size=20_000)
    table.to_parquet(tmp_path / "table")
    return table, [tmp_path / "table", "--target", f"y{HOSTILE}"]


def test_a_large_table_on_a_phone_with_names_that_stay_text(visit, hostile_table):
    table, arguments = hostile_table
    page = visit("explore", *arguments, "--out")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")
    assert "sample of 600" in page.inner_text("#rows")
    assert page.locator("#features b").all_inner_texts() == [HOSTILE, f"k={max('a', HOSTILE)}"]
    assert page.text_content("#line .xtitle") == HOSTILE
    page.fill("#new-x", "2")
    before = values(page, "best-prediction")
    page.check("#centre")
    page.fill("#new-x", "2")
    assert values(page, "best-prediction", "db") == pytest.approx(
        [*before, -table.iloc[:, -1].mean()]
    )
    page.uncheck("#centre")
    page.locator("#features button").nth(1).click()
    page.fill("#w", "2")
    expected = ((2 * (table.k == "a") - table.iloc[:, -1]) ** 2).mean() / 2
    assert values(page, "cost") == pytest.approx([expected], rel=1e-12)


@pytest.mark.parametrize("options", [[], ["--l2", 1], ["--lr", 0.1, "--epochs", 3]])
def test_report(visit, hostile_table, options):
    page = visit("fit", *hostile_table[1], *options, "--report")
    assert HOSTILE in page.inner_text("h1")
    assert HOSTILE in page.inner_text("table")
    assert HOSTILE in page.text_content("#figure-0")
    assert page.locator(".js-plotly-plot").count() == 5
    assert ("97.5%" in page.inner_text("table")) == (not options)


@pytest.mark.parametrize(("cost", "classes"), [("logistic", 2), ("softmax", 3)])
def test_the_report_of_a_classifier(visit, rng, write, cost, classes):
    x = rng.normal(size=90)
    y = np.array([HOSTILE, "b", "c"])[(x + rng.logistic(size=90) > 0) + (x > 0.5) * (classes - 2)]
    data = write(pd.DataFrame({"x": x, "y": y}).to_csv(index=False))
    options = "--cost", cost, "--l2", "cv", "--folds", 2
    page = visit("fit", data, "--target", "y", *options, "--report")
    titles = page.locator("h3").all_inner_texts()
    assert titles[1:3] == ["Probabilities against outcomes", "Choosing the penalty"]
    assert page.locator(".js-plotly-plot").count() == len(titles) == 4
    assert HOSTILE in page.inner_text("body")
    assert "log odds" in page.inner_text("body")
