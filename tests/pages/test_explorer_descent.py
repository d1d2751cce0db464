"""What the explorer computes, against `train` and NumPy."""

import re

import numpy as np
import pandas as pd
import pytest
from looking import drawn, enter, points, values

import torch_linreg as tl

pytestmark = pytest.mark.slow

AREA, PRICE = (np.asarray(column).ravel() for column in tl.load_houses())
BEST = [1670 / 129, 5251 / 258]


def run_to(page, step):
    enter(page, "until", str(step))
    page.click("#run")


def trained(x, y, start=(0.0, 0.0), **settings):
    """(steps + 1, 2): w and b."""
    model = tl.LinearModel(1).double()
    model.weight.data.fill_(start[0]), model.bias.data.fill_(start[1])
    try:
        history = tl.train(model, x, y, **settings)
    except tl.DivergenceError as error:
        history = error.history
    return np.column_stack([history.parameters[name].ravel() for name in ("weight", "bias")])


def path_of(page):
    return page.evaluate("run.path.map((p) => [p.w, p.b])")


def finish(page, outcome):
    page.wait_for_selector(f"#status:has-text('{outcome}')")


def test_steps_forward_and_back_match_train_and_predict(visit):
    page = visit("explore", "--out")
    history = tl.train(tl.LinearModel(1), AREA, PRICE, lr=0.01, epochs=100)
    page.focus("#step")
    page.keyboard.press("Enter")
    assert values(page, "steps", "w", "b") == pytest.approx([1, 2.086375, 0.6275])
    run_to(page, 101)
    page.click("#back")
    np.testing.assert_allclose(path_of(page), trained(AREA, PRICE, lr=0.01, epochs=100), rtol=1e-11)
    costs = page.evaluate("run.path.map((p) => p.cost)")
    np.testing.assert_allclose(costs, [*history.cost, history.final_cost], rtol=1e-11)
    enter(page, "new-x", "2.8")
    assert values(page, "prediction", "best-prediction") == pytest.approx([54.194158, 56.600775])
    run_to(page, 1)
    assert values(page, "steps", "w") == pytest.approx([1, 2.086375])
    enter(page, "rate", "0.1")
    run_to(page, 5)  # all five at the new rate
    np.testing.assert_allclose(path_of(page), trained(AREA, PRICE, lr=0.1, epochs=5), rtol=1e-11)


def test_every_rule_and_batch_matches_train_and_leaves_its_path(visit, rng, saved):
    x = 50 + 3 * rng.normal(size=710)
    y = 2 * x + rng.normal(size=710)
    x[:5] = np.nan  # which leaves a last batch of one row
    page = visit("explore", saved({"x": x, "y": y}), "--target", "y", "--out")
    x, y = x[5:], y[5:]
    page.check("#standardised-scale")
    rules = {"plain": tl.sgd, "momentum": lambda lr: tl.sgd(lr, momentum=0.9), "adam": tl.adam}
    paths = []
    for rule, batch in [(rule, batch) for rule in rules for batch in (0, 32)]:
        page.select_option("#rule", rule)
        page.select_option("#batch", str(batch))
        run_to(page, 80)
        run_to(page, 20)  # back over the ends of epochs, and on again
        run_to(page, 69)
        settings = {"batch_size": batch or None, "epochs": 3 if batch else 69}
        step = rules[rule](*values(page, "rate"))
        paths.append(trained((x - x.mean()) / x.std(), y, step=step, **settings))
        np.testing.assert_allclose(path_of(page), paths[-1], rtol=1e-9, atol=1e-12)
    drawn(page)
    for trace, path in enumerate(paths, start=1):
        np.testing.assert_allclose(points(page.locator("#contours"), trace).T, path, atol=1e-7)
    labels = page.locator("#paths li").all_inner_texts()
    assert labels[-2:] == ["Plain, batches of 32, α = 0.1: 69 steps", "Plain, α = 0.1: 69 steps"]
    page.click("#forget")
    drawn(page)
    assert page.locator("#paths li").count() == 1

    page.select_option("#speed", "100")
    page.select_option("#rule", "plain")
    page.select_option("#batch", "1")
    enter(page, "rate", "1.9")
    assert "will diverge" in page.inner_text("#status")
    enter(page, "rate", "0.3")
    page.click("#play")
    finish(page, "wandering")
    assert values(page, "steps") == [705]  # a whole epoch, where all the rows would take 50
    page.click("#remedy")
    finish(page, "Converged")
    assert values(page, "slope") == pytest.approx(np.polyfit(x, y, 1)[:1])


@pytest.mark.parametrize(
    ("file", "target", "features"),
    [
        ("bike_hour.csv", "cnt", ["registered", "dteday"]),
        ("penguins_raw.csv", "Body Mass (g)", ["Flipper Length (mm)"]),
        ("AmesHousing.txt", "SalePrice", ["Gr Liv Area"]),
    ],
)
def test_a_run_that_cannot_finish_says_so_and_one_click_mends_it(
    visit, reference, file, target, features
):
    path = reference(f"real/{file}")
    table = pd.read_csv(path, sep="\t" if file.endswith("txt") else ",")
    if "dteday" in table:
        table["dteday"] = (pd.to_datetime(table.dteday) - pd.Timestamp(0)).dt.days
    page = visit("explore", path, "--target", target, "--features", ",".join(features), "--out")
    page.select_option("#speed", "100")
    for name in features:
        page.click(f"#features button:has-text('{name}')")
        page.check("#raw-scale")
        assert "cannot reach the best line" in page.inner_text("#status")
        assert values(page, "steps") == [0]
        page.click("#remedy:has-text('Standardise')")
        finish(page, "Converged")
        assert page.is_hidden("#remedy")
        known = table[[name, target]].dropna()
        assert values(page, "slope") == pytest.approx(np.polyfit(*known.T.values, 1)[:1], rel=1e-6)


def test_play_ends_at_the_step_foretold_and_then_shows_an_unstable_rate(visit):
    page = visit("explore", "--out")
    assert page.inner_text("#limit") == "0.1674"
    foretold = re.search(r"at step ([\d,]+),", page.inner_text("#status"))[1].replace(",", "")
    page.click("#play")
    finish(page, "Converged")
    assert values(page, "steps", "w", "b") == pytest.approx([int(foretold), *BEST])

    enter(page, "rate", "0.2")
    page.click("#play")
    finish(page, "Diverged")
    drawn(page)
    assert "0.2 is above the stable limit of 0.1674" in page.inner_text("#status")
    assert page.inner_text("#play") != "Pause"
    low, high = page.evaluate("$('line').layout.yaxis.range")
    _, ends = points(page.locator("#line"), 1)
    assert low < ends.min() <= ends.max() < high
    assert np.abs(ends).min() > 1000

    enter(page, "rate", "1e-7")
    assert values(page, "steps") == [0]
    assert "The rate is too small" in page.inner_text("#status")
    page.click("#remedy")
    assert values(page, "rate") == [0.01]


def test_the_four_rates_and_the_count_of_steps_hold_at_every_scale(visit):
    page = visit("explore", "--out")
    centred = AREA - AREA.mean()
    for scale, x in {"raw": AREA, "centred": centred, "standardised": centred / AREA.std()}.items():
        page.check(f"#{scale}-scale")
        limit = (
            2 / np.linalg.eigvalsh(np.cov([x, x**0], bias=True) + np.outer(*[[x.mean(), 1]] * 2))[1]
        )
        assert page.inner_text("#plain-limit") == page.inner_text("#limit") == f"{limit:.4g}"
        for index, card in enumerate(page.locator("#rates .card").all()):
            rate = float(card.locator("p").get_attribute("data-value"))
            path = card.locator(".plot").evaluate(
                "(e) => e.data[1].customdata.map((p) => [p.w, p.b])"
            )
            np.testing.assert_allclose(path, trained(x, PRICE, path[0], lr=rate, epochs=8), 1e-9)
            assert (rate > limit) == (index == 3)

        said = re.search(r"rate ([\d.]+), .* take ([\d,]+) steps", page.inner_text("#raw-note"))
        rate, steps, best = float(said[1]), int(said[2].replace(",", "")), np.polyfit(x, PRICE, 1)
        shrink = np.eye(2) - rate * np.array([[np.mean(x**2), x.mean()], [x.mean(), 1]])
        left = [
            np.linalg.norm(np.linalg.matrix_power(shrink, n), 2) for n in (steps * 4 // 5, steps)
        ]
        assert left[0] > 1e-6 > left[1] / 1.05  # the rate and the count are given to three digits

    page.select_option("#speed", "100")
    page.click("#rates .card:has-text('Good') button")
    finish(page, "Converged")
    assert values(page, "rate", "w", "b") == pytest.approx([0.7, *best])


@pytest.mark.parametrize("options", [[], ["--missing", "drop"]], ids=str)
def test_a_line_keeps_the_rows_that_lack_other_columns(visit, reference, options):
    columns = "--features", "Overall Qual,Lot Frontage,Garage Yr Blt"
    ames = reference("real/AmesHousing.txt")
    page = visit("explore", ames, "--target", "SalePrice", *columns, *options, "--out")
    assert values(page, "best-slope") == pytest.approx([45_251], abs=0.5)
    assert "filled" not in page.inner_text("#notices")
    page.click("#features button:has-text('Lot Frontage')")
    known = pd.read_csv(ames, sep="\t")[["Lot Frontage", "SalePrice"]].dropna()
    assert values(page, "best-slope") == pytest.approx(np.polyfit(*known.T.values, 1)[:1])
    assert values(page, "cost") == pytest.approx([(known.SalePrice**2).mean() / 2])
    assert "2,440 of the 2,930" in page.inner_text("#rows")


def test_gaps_are_filled_if_that_is_asked_for(visit, write):
    data = write("x,y\n1,2\n,9\n3,5\n8,4\n")
    page = visit("explore", data, "--target", "y", "--missing", "fill", "--out")
    assert page.locator("#features b").all_inner_texts() == ["x=(missing)", "x"]
    page.click("#features button >> nth=1")
    enter(page, "new-x", "4")
    assert values(page, "best-prediction") == pytest.approx([5])


def test_a_rare_level_is_drawn_and_dates_are_dates(visit, rng, saved):
    days = np.arange(20_000) % 700
    kind = rng.choice(["a", "b"], 20_000).astype(object)
    kind[[77, 9000]] = "rare"
    table = {"day": np.datetime64("2011-01-01", "s") + days * 86_400, "kind": kind}
    table["y"] = days + (noise := rng.normal(size=20_000))
    page = visit("explore", saved(table), "--target", "y", "--out")
    drawn(page)
    assert any("2012" in tick for tick in page.locator("#line .xtick").all_text_contents())
    page.fill("#new-x", "2012-01-01")
    assert values(page, "best-prediction") == pytest.approx([365 + noise.mean()], abs=0.01)
    assert len(page.locator("#features b").all_inner_texts()) == 4
    page.click("#features button:has-text('kind=rare')")
    drawn(page)
    x, y = points(page.locator("#line"), 2)
    assert (len(x), sorted(y[x == 1])) == (600, sorted(table["y"][[77, 9000]]))
