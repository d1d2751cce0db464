"""What the report says and draws, against pandas and statsmodels."""

import io
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from looking import HOSTILE, PHONE, boxes, overprinted, points, resize
from pypdf import PdfReader
from scipy.stats import norm

pytestmark = pytest.mark.slow


def facts(page):
    names, texts = (page.locator(f"#facts {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, texts, strict=True))


def ranking(page):
    names = page.locator("#effects b").all_inner_texts()
    sizes = page.locator("#effects data").evaluate_all("(all) => all.map((each) => +each.value)")
    return dict(zip(names, sizes, strict=True))


def chart(page, title):
    return page.locator(f".plot[aria-label='{title}']")


def cells(table):
    return table.locator("tbody tr").evaluate_all(
        """(rows) => rows.filter((row) => row.checkVisibility()).map(
          (row) => [...row.cells].map((cell) => cell.firstChild.textContent))"""
    )


def spread(values):
    return np.abs(values - np.mean(values)).mean()


@pytest.fixture
def ames(visit, reference):
    path = reference("real/AmesHousing.txt")
    return visit("fit", path, "--target", "SalePrice", "--missing", "fill", "--report")


def test_it_opens_with_the_answer(visit, reference):
    path = reference("real/california_housing.csv")
    options = "--features", "median_income,latitude", "--weights", "households", "--robust", "HC1"
    options += "--holdout-by", "housing_median_age"
    page = visit("fit", path, "--target", "median_house_value", *options, "--report")
    first = float(re.search(r"from (\d+) on", page.inner_text("#scores"))[1])
    table = pd.read_csv(path)
    seen, unseen = (table[(table.housing_median_age < first) == side] for side in (True, False))
    exact = smf.wls(
        "median_house_value ~ median_income + latitude", seen, weights=seen.households
    ).fit()
    own, held_out = (
        np.average((exact.predict(t) - t.median_house_value) ** 2, weights=t.households) ** 0.5
        for t in (seen, unseen)
    )
    lead = page.inner_text("#lead")
    assert f"{len(unseen):,} held-out rows" in lead
    assert f"error is {held_out:,.0f} in the units of median_house_value" in lead
    assert f"R² of the fit is {exact.rsquared:.3f}" in lead
    assert "most on median_income; then latitude" in lead
    assert cells(page.locator("#scores"))[1][1:] == [f"{own:,.0f}", f"{held_out:,.0f}"]
    found = facts(page)
    assert found["Data"] == "california_housing.csv"
    assert found["Weights"] == "households, taken as precision"
    assert (found["Cost"], found["Penalty"], found["Errors"][:3]) == ("squares", "none", "HC1")
    assert found["Columns"].startswith("2 of the 9")
    assert "ocean_proximity" in found["Not features"]
    assert "every row and column" not in page.inner_text("main")


@pytest.mark.parametrize("options", [[], ["--l2", 1], ["--lr", 0.1, "--epochs", 3]], ids=str)
def test_names_stay_text_and_captions_promise_only_what_is_shown(visit, hostile_table, options):
    page = visit("fit", *hostile_table[1], *options, "--report")
    for place in "h1", "#lead", "#facts", "#effects", ".terms":
        assert HOSTILE in page.inner_text(place)
    text = page.inner_text("main")
    assert page.locator(".js-plotly-plot").count() == (5 if options else 6)
    assert page.locator(".whisker").count() == (0 if options else 2)
    assert {"97.5%" in text, "95%" in text, "VIF" in text} == {not options}
    assert ("not converged" in page.inner_text("#lead")) == ("--lr" in options)
    assert facts(page)["Penalty"].startswith("l2 = 1," if "--l2" in options else "none")


def test_the_ranking_does_not_depend_on_any_reference_level(visit, rng, saved):
    table = pd.DataFrame(rng.normal(size=(400, 3)), columns=["x", "u", "z"])
    table["kind"], table["side"] = rng.choice(list("bcd"), 400), rng.choice(list("pq"), 400)
    table["town"] = rng.choice(list("klmn"), 400)
    table["region"] = np.where(table.town < "m", "north", "south")
    table.loc[0, "kind"] = "a"
    table["y"] = 3 * table.x + table.u * (table.side == "p") + 2 * (table.town == "k")
    table["y"] += 100 * (table.kind == "a") + rng.normal(size=400)
    exact = smf.ols("y ~ x + z + kind + u * side + town", table).fit()
    parts = exact.model.exog * exact.params.to_numpy()
    patterns = {"x": "x", "z": "z", "kind": "kind", "u, side": "u|side", "town, region": "town"}
    expected = {
        name: spread(parts[:, exact.params.index.str.match(pattern)].sum(axis=1))
        for name, pattern in patterns.items()
    }
    renamed = table.replace({"a": "z", "p": "z", "k": "z", "north": "z"})
    for data, reference in (table, "kind=a (1 row)"), (renamed, "kind=b"):
        formula = "y ~ x + z + kind + u * side + town + region"
        page = visit("fit", saved(data), "--formula", formula, "--report")
        found = {", ".join(sorted(k.split(", "))): size for k, size in ranking(page).items()}
        assert found == pytest.approx(
            {", ".join(sorted(k.split(", "))): v for k, v in expected.items()}
        )
        assert next(iter(found)) == "x"
        assert f"Reference: {reference}" in page.inner_text("#effects")
        assert page.locator("#effects .undetermined b").all_inner_texts() == ["town, region"]
        assert page.locator("#effects .doubtful b").all_inner_texts() == ["z"]
        marked = page.locator(".terms tr:has-text('undetermined') span").all_inner_texts()
        assert any(name.startswith("region=") for name in marked)
        assert not {"x", "z", "u"} & {*marked}


def test_the_rows_that_decide_a_large_fit_are_drawn_and_numbered(visit, rng, write, blocks_of):
    x = rng.normal(size=20_000)
    x[776] = 40
    y = x + rng.normal(size=20_000)
    y[12_344], y[3] = 5000, np.nan
    table = pd.DataFrame({"x": x, "y": y})
    blocks_of(2**16)
    page = visit("fit", write(table.to_csv(index=False)), "--target", "y", "--report")
    for title in "Predicted against actual", "Residuals", "Residuals in row order", "Influence":
        assert "12345" in chart(page, title).locator(".textpoint").all_text_contents()
        assert (
            "777" in chart(page, title).locator(".textpoint").all_text_contents()
            or "order" in title
        )
    exact = smf.ols("y ~ x", table).fit()
    influence = exact.get_influence().cooks_distance[0]
    rows = {int(row[0]): row for row in cells(page.locator("#rows"))}
    assert set(exact.resid.index[np.argsort(-influence)[:4]] + 1) <= set(rows)
    assert float(rows[12_345][-1]) == pytest.approx(influence[12_343], rel=1e-3)

    normal, residuals = points(chart(page, "Normal Q-Q plot"), 0)
    assert 2500 < len(normal) < 3500
    ranks = np.searchsorted(np.sort(exact.resid), residuals - 1e-9) + 0.5
    assert norm.cdf(normal) == pytest.approx(ranks / 19_999, abs=0.03)
    assert normal.max() == pytest.approx(norm.isf(0.5 / 19_999))


def test_a_held_out_row_that_spoils_the_score_is_drawn_too(visit, rng, saved):
    table = pd.DataFrame({"x": rng.normal(size=20_000), "day": np.arange(20_000.0)})
    table["y"] = table.x + rng.normal(size=20_000)
    table.loc[19_000, "y"], table.loc[5, "y"] = 5000, -900
    data = saved(table)
    page = visit("fit", data, "--formula", "y ~ x", "--holdout-by", "day", "--report")
    plot = chart(page, "Residuals in row order")
    assert {"6", "19001"} <= set(plot.locator(".textpoint").all_text_contents())
    rows, residuals = points(plot, 1)
    assert rows.min() > 16_000
    missed = table.y - smf.ols("y ~ x", table[:16_000]).fit().predict(table)
    assert residuals == pytest.approx(missed.to_numpy()[rows.astype(int) - 1])
    assert ["19001", "held out", "5,000"] in [row[:3] for row in cells(page.locator("#rows"))]
    assert "table.parquet" in page.inner_text("#notices")
    assert str(data.parent) not in page.inner_text("main")


def test_it_quotes_no_cell_of_an_id(command, rng, saved, tmp_path):
    table = pd.DataFrame(rng.normal(size=(40, 2)), columns=["x", "y"])
    table["email"] = [f"patient{number}@clinic.example" for number in range(40)]
    command("fit", saved(table), "--target", "y", "--report", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "nearly unique per row" in page
    assert "clinic.example" not in page


def test_levels_with_no_intercept_are_not_tested_against_zero(visit, rng, saved):
    table = {"kind": rng.choice(list("abc"), 90), "y": 100 + rng.normal(size=90)}
    options = "--no-intercept", "--cost", "quantile:0.9"
    page = visit("fit", saved(table), "--target", "y", *options, "--report")
    assert page.inner_text("#effects small") == "3 terms."
    assert "About 90% of the points" in page.inner_text("main")
    assert chart(page, "The cost, step by step").count() == 0


def test_ames_is_ranked_by_column_and_its_terms_can_be_searched(ames):
    first = list(ranking(ames))[:5]
    assert "Gr Liv Area" in first[0]
    assert {"Neighborhood", "Overall Qual"} <= set(first)
    assert not {"Roof Matl", "Misc Feature"} & set(ranking(ames))  # each rests on one house

    card = ames.locator(".terms").first
    everything = cells(card)
    assert len(everything) == 299
    assert "against ClyTile" in card.locator("tr:has-text('Roof Matl=Metal')").inner_text()
    card.locator("button:text-is('p')").click()
    found = [row[4] for row in cells(card)]
    known = [float(p.lstrip("<")) for p in found if p != "–"]
    assert (known, found[-1]) == (sorted(known), "–")
    card.locator("input").fill("neighbor")
    assert card.locator("output").inner_text() == "27 of 299"
    for _ in range(2):
        card.locator("button:text-is('coefficient')").click()
    levels = [row for row in everything if row[0].startswith("Neighborhood")]
    assert cells(card) == sorted(levels, key=lambda row: -float(row[1]))
    card.locator("button:text-is('coefficient')").click()
    card.locator("input").fill("undetermined")
    assert {"Gr Liv Area", "1st Flr SF"} <= {row[0] for row in cells(card)}
    card.locator("input").fill("")
    assert cells(card) == everything

    resize(ames, PHONE)
    card.locator(".scroll").evaluate("(box) => box.scrollTo(300, 4000)")
    box, heading, name = (boxes(card.locator(s))[-1] for s in (".scroll", "thead th", "tbody th"))
    assert (heading["top"], name["left"]) == pytest.approx((box["top"], box["left"]), abs=1)
    assert name["width"] < box["width"] * 0.6
    assert min(track["width"] for track in boxes(ames.locator(".track"))) > 200
    assert overprinted(ames) == []


def test_long_names_are_whole_on_a_phone(visit, rng, saved):
    names = [
        f"the mean of all that was measured at {side} end of the longest pier" for side in "AB"
    ]
    table = pd.DataFrame(rng.normal(size=(30, 3)), columns=[*names, "y"])
    page = visit("fit", saved(table), "--target", "y", "--report")
    resize(page, PHONE)
    assert sorted(ranking(page)) == names
    assert max(box["right"] for box in boxes(page.locator("#effects b"))) < PHONE["width"]


def test_it_prints_whole(ames):
    names = [row[0] for row in cells(ames.locator(".terms").first)]
    ames.locator(".terms input").first.fill("Pool")
    sheets = [sheet.extract_text() for sheet in PdfReader(io.BytesIO(ames.pdf())).pages]
    sheets = ["".join(text.split()).replace("ﬁ", "fi").replace("ﬂ", "fl") for text in sheets]
    assert [name for name in names if name.replace(" ", "") not in "".join(sheets)] == []
    ends = {"Predictedagainstactual": "actualSalePrice", "Q-Qplot": "normalquantile"}
    ends |= {"Residualsinroworder": "datarow", "Thecost,stepbystep": "cost(logscale)"}
    for title, axis in ends.items():
        assert [axis in sheet for sheet in sheets if title in sheet] == [True]
    assert all("std.error" in sheet for sheet in sheets if "rows,against" in sheet)


def test_a_run_on_dependent_columns_has_one_set_of_coefficients(visit, command, write):
    data = write("a,b,y\n-1,-3,0\n0,0,2\n1,3,1\n0.5,1.5,4\n")
    fit = "fit", data, "--target", "y", "--lr", 0.1, "--epochs", 2000
    a, b = command(*fit, "--json").json["coefficients"].values()
    page = visit(*fit, "--report")
    assert [float(row[1]) for row in cells(page.locator(".terms"))[1:]] == pytest.approx([a, b])
    assert ranking(page) == pytest.approx({"a, b": spread((a + 3 * b) * np.array([-1, 0, 1, 0.5]))})


@pytest.mark.parametrize(("cost", "classes"), [("logistic", 2), ("softmax", 3)])
def test_a_classifier_gets_its_calibration_and_its_path(visit, rng, saved, command, cost, classes):
    x = 1000 * rng.normal(size=4000)
    kind = (x / 1000 + rng.logistic(size=4000) > 1) + (rng.normal(size=4000) > 1) * (classes - 2)
    data = saved({"x": x, "y": np.array([HOSTILE, "b", "c"])[kind]})
    fit = "fit", data, "--target", "y", "--cost", cost, "--l2", "cv", "--folds", 2
    found = command(*fit, "--json").json
    page = visit(*fit, "--report")
    assert HOSTILE in page.inner_text("main")
    assert "log odds" in page.inner_text("main")
    assert f"accuracy is {found['measures']['accuracy']:.1%}" in page.inner_text("#lead")
    assert page.locator(".js-plotly-plot").count() == 4

    slopes = pd.DataFrame(found["coefficients"], index=["x"]).loc["x"].to_numpy()
    h = np.outer(x, slopes) + pd.Series(found["intercept"]).to_numpy()
    each = np.exp(h) / (np.exp(h).sum(axis=1, keepdims=True) + (classes == 2))
    came_true = kind == (each.argmax(axis=1) if classes > 2 else 1)
    tenths = pd.DataFrame({"p": each.max(axis=1), "y": came_true})
    tenths = tenths.groupby(pd.qcut(tenths.p, 10), observed=True).mean()
    assert pytest.approx(tenths.to_numpy(), abs=0.02) == points(chart(page, "Calibration"), 0).T

    path = chart(page, "Choosing the penalty")
    penalties, errors = points(path, 1)
    assert (list(penalties), list(errors)) == (found["path"]["l2"], found["path"]["error"])
    chosen = points(path, 2)[1, errors.argmin()]
    assert abs(chosen) == pytest.approx(np.abs(slopes).max() * x.std(), rel=1e-3)


def test_a_series_shows_its_waves_in_row_order(visit, rng, saved):
    rows = np.arange(1, 30_001)
    table = {"x": rng.normal(size=30_000), "y": np.sin(rows / 1000) + rng.normal(size=30_000)}
    page = visit("fit", saved(table), "--target", "y", "--hac", 20, "--report")
    residuals = smf.ols("y ~ x", pd.DataFrame(table)).fit().resid.to_numpy()
    plot = chart(page, "Residuals in row order")
    at, drawn = points(plot, 0)
    assert drawn == pytest.approx(residuals[at.astype(int) - 1])
    means = np.reshape([rows, residuals], (2, 150, 200)).mean(axis=2)
    assert points(plot, -1) == pytest.approx(means)
    assert "lag 20" in facts(page)["Errors"]


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        ("x,y\n1,3\n2,5\n3,7\n", ["--target", "y"], "is 1.000"),
        ("x,y\n1,3\n2,3\n3,3\n", ["--target", "y"], "error is 0 "),
        ("x,y\n1,3\n2,4\n3,8\n", ["--formula", "y ~ 1"], "error is 2.16 "),
        ("a,b,c,y\n1,5,2,3\n2,1,7,4\n", ["--target", "y"], "a, b, c together"),
        ("x,y\n1,3\n2,4\n3,9\n4,9\n", ["--target", "y", "--l1", 99], "same for every row"),
        ("x,y\n1,3\n2,4\n3,9\n4,9\n", ["--target", "y", "--cost", "quantile:0.4"], "pinball loss"),
        ("x,y\n1,3\n2,4\n3,9\n4,9\n", ["--formula", "log(y) ~ x - 1"], "in the units of y,"),
        ("a,b,c,y\n1,5,2,6\n2,1,7,3\n4,4,1,8\n0,9,3,9\n3,3,3,6\n", ["--target", "y"], "b; then a."),
        ("x,y\n1,0\n2,4\n3,9\n4,9\n", ["--target", "y", "--cost", "poisson"], "pseudo-R²"),
    ],
)
def test_the_smallest_tables(command, write, tmp_path, content, options, said):
    assert command("fit", write(content), *options, "--report", tmp_path / "page").code == 0
    text = (tmp_path / "page").read_text("utf-8")
    body = text[text.index("<main>") : text.index("</main>")]
    assert said in re.search('id="lead">(.*)</p>', body)[1]
    assert not re.search(r"\b(nan|inf)\b", body)
