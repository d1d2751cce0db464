"""Leverage, Cook's distance and Durbin–Watson against statsmodels; and when there is a notice."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import torch_linreg as tl

BIKE = "cnt ~ yr + C(season) + C(hr)*workingday + C(weathersit) + temp + hum + windspeed"


def notices_on(x, y, **options):
    table = pd.DataFrame(np.c_[x]).add_prefix("x").assign(y=y)
    return " ".join(tl.fit_table(table, "y", **options).notices)


@pytest.mark.parametrize("weights", [None, "v"])
def test_squares(panel, as_source, tmp_path, weights):
    panel.loc[[0, 251], "x"], used = np.nan, panel.drop([0, 251])
    options = {"weights": weights, "diagnostics": tmp_path / "rows.csv"}
    result = tl.fit_table(as_source(panel), formula="y ~ kind + x", **options)
    weighted = smf.wls("y ~ kind + x", used, weights=used[weights] if weights else 1)
    peer = sm.OLS(weighted.wendog, weighted.wexog).fit()
    influence, written = peer.get_influence(), pd.read_csv(tmp_path / "rows.csv")
    distances = influence.cooks_distance[0]
    assert_allclose([result.fit.leverage, written.leverage], [influence.hat_matrix_diag] * 2)
    assert_allclose([result.fit.cooks_distance, written.cooks_distance], [distances] * 2)
    assert_allclose(written.standardised_residual, influence.resid_studentized_internal)
    assert list(written.row) == list(used.index + 1)
    assert result.diagnostics.row == used.index[distances.argmax()] + 1
    found = [result.fit.durbin_watson, result.diagnostics.durbin_watson]
    assert_allclose(found, sm.stats.durbin_watson(peer.resid))


@pytest.mark.parametrize(
    ("cost", "target", "family"),
    [("logistic", "up", sm.families.Binomial()), ("poisson", "n", sm.families.Poisson())],
)
def test_likelihoods(panel, device, cost, target, family):
    found = tl.fit_table(panel, formula=f"{target} ~ kind + x", cost=cost, device=device)
    peer = smf.glm(f"{target} ~ kind + x", panel, family=family).fit(tol=1e-13)
    assert_allclose(found.fit.leverage, peer.get_influence().hat_matrix_diag, rtol=1e-6)
    assert_allclose(found.fit.cooks_distance, peer.get_influence().cooks_distance[0], rtol=1e-6)
    expected = sm.stats.durbin_watson(peer.resid_pearson)
    assert found.diagnostics.durbin_watson == pytest.approx(expected)


def test_what_other_costs_have(panel):
    median = tl.fit_table(panel, formula="y ~ x", cost="quantile:0.9")
    residuals = panel.y - median.predict(panel).prediction
    expected = sm.stats.durbin_watson(residuals - residuals.mean())
    assert_allclose([median.diagnostics.durbin_watson, median.fit.durbin_watson], expected)
    assert median.fit.leverage.sum() == pytest.approx(2)
    assert np.isnan(median.fit.cooks_distance).all()
    assert tl.fit_table(panel, formula="band ~ x", cost="softmax").diagnostics is None


def test_stackloss(classic):
    result = tl.fit_table(classic("stackloss"), "STACKLOSS")
    assert result.fit.cooks_distance[20] == pytest.approx(0.692, abs=5e-4)
    assert "largest Cook's distance 0.692 (data row 21," in str(result)


def test_the_bike_model(reference):
    table = pd.read_csv(reference("real/bike_hour.csv"))[:13_915]
    plain, over_a_day = (tl.fit_table(table, formula=BIKE, hac=lags) for lags in (None, 24))
    errors = [result.to_frame().stderr["temp"] for result in (plain, over_a_day)]
    assert_allclose(errors, [5.5094, 12.8389], atol=5e-5)
    assert "Durbin–Watson 0.459" in plain.notices[0]
    assert "hac=" in plain.notices[0]
    assert not over_a_day.notices


@pytest.mark.slow
@pytest.mark.parametrize("rows", [3, 8, 30, 100, 1000])
@pytest.mark.parametrize("cost", ["squares", "huber", "poisson", "quantile:0.95"])
def test_clean_data_gets_no_notice(rng, rows, cost):
    for _ in range(25 if cost == "squares" else 4):
        X = rng.normal(size=(rows, 1 if rows < 30 else 3))
        h = 2 + 0.5 * X[:, 0]
        y = rng.poisson(np.exp(h)) if cost == "poisson" else h + rng.normal(size=rows)
        assert not notices_on(X, y, cost=cost)


def test_nor_do_the_houses(houses_csv):
    assert not tl.fit_table(houses_csv, "price").notices


@pytest.mark.parametrize("memory", [0.7, -0.9])
def test_dependent_rows(rng, memory):
    x, noise = rng.normal(size=(2, 120))
    for at in range(1, 120):
        noise[at] += memory * noise[at - 1]
    assert "hac=4" in notices_on(x, x + noise)
    assert not notices_on(x, x + noise, hac=4)


@pytest.mark.parametrize("cost", ["squares", "quantile:0.8"])
@pytest.mark.parametrize("shape", ["funnel", "bow tie", "by an idle column", "by group"])
def test_unequal_variance(rng, shape, cost):
    X = np.c_[rng.uniform(-1, 1, (600, 2)), rng.integers(0, 2, 600)]
    spreads = {"funnel": X[:, 0] + 1, "bow tie": X[:, 0] ** 2 + X[:, 1] ** 2}
    spreads |= {"by an idle column": X[:, 1] + 1, "by group": 1 + 2 * X[:, 2]}
    y = 5 * X[:, 0] + spreads[shape] * rng.normal(size=600)
    assert "robust='HC" in notices_on(X, y, cost=cost)
    assert "unequal" not in notices_on(X, y, cost=cost, robust="HC1")


@pytest.mark.parametrize(("rows", "place", "size"), [(40, 3, -15), (20_000, 0, 5000), (11, 1, 40)])
def test_an_outlier_that_decides_the_fit(rng, rows, place, size):
    x, y = rng.normal(size=(2, rows))
    x[6], y[6] = place, size
    assert "The table, row 7 has a" in notices_on(x, y)
    assert "cost='huber'" in notices_on(x, y)
    assert "One row" not in notices_on(x, y, cost="huber")


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["squares", "huber", "poisson"])
@pytest.mark.parametrize(("copies", "jitter"), [(2, 0), (5, 0), (3, 0.02)])
def test_wild_rows_do_not_hide_one_another(rng, as_source, cost, copies, jitter):
    table = pd.DataFrame({"x": rng.normal(size=400), "y": rng.poisson(5, 400)})
    wild = [3, 251, 300, 320, 399][:copies]
    table.loc[wild, "x"] = 200 * (1 + jitter * rng.normal(size=copies))
    table.loc[wild, "y"] = 7
    (notice,) = tl.fit_table(as_source(table), "y", cost=cost).notices
    assert f"decides the fit, with {copies - 1} more like it" in notice


@pytest.mark.parametrize("copies", [3, 4])
def test_nor_do_they_in_a_small_table(rng, copies):
    x, y = rng.normal(size=(2, 50))
    x[:copies] = 200
    y[:copies] = 1
    assert f"with {copies - 1} more like it" in notices_on(x, y)


def test_a_row_is_not_hidden_by_the_dispersion_that_it_causes(reference):
    table = pd.read_csv(reference("real/bike_hour.csv"))
    table.loc[1, "temp"] = -500
    result = tl.fit_table(table, formula="cnt ~ temp + hum", cost="poisson")
    assert any("One row decides the fit: The table, row 2 " in each for each in result.notices)


def test_a_masked_outlier_has_the_figures_of_a_fit_without_its_twins(rng):
    x, y = rng.normal(size=(2, 200))
    x[:4], y[:4] = 1.5, 40
    alone = sm.OLS(y[3:], sm.add_constant(x[3:])).fit().get_influence()
    figures = (
        f"{alone.hat_matrix_diag[0]:.3g} and a Cook's distance of {alone.cooks_distance[0][0]:.3g}"
    )
    assert "with 3 more like it: The table, row" in notices_on(x, y)
    assert figures in notices_on(x, y)


@pytest.mark.parametrize("size", [2, 3, 6, 9])
def test_a_small_level_or_flag_is_not_a_wild_row(rng, size):
    x, y = rng.normal(size=(2, 300))
    flag = np.arange(300) < size
    assert not notices_on(np.c_[x, flag], y)
    assert not tl.fit_table({"x": x, "kind": np.where(flag, "b", "a"), "y": y}, "y").notices


def test_a_row_far_from_the_others(rng, write):
    x = np.r_[np.full(10, 8), 19]
    path = write(pd.DataFrame({"x": x, "y": x + rng.normal(size=11)}).to_csv(index=False))
    assert "row 12 (data row 11) has a leverage of 1." in tl.fit_table(path, "y").notices[0]


def test_a_slow_table_is_checked_on_its_first_rows_unless_asked(panel, limits, tmp_path):
    limits(quick_robust=0, checked_numbers=0)
    result = tl.fit_table(panel, formula="y ~ x")
    expected = sm.stats.durbin_watson(smf.ols("y ~ x", panel).fit().resid[:500])
    assert result.diagnostics.durbin_watson == pytest.approx(expected)
    assert "in the first 500 rows" in str(result)
    assert tl.fit_table(panel, formula="y ~ x", diagnostics=tmp_path / "d").diagnostics.rows == 600


def test_the_input_is_not_overwritten(houses_csv):
    with pytest.raises(tl.InputError, match="would be overwritten"):
        tl.fit_table(houses_csv, "price", diagnostics=houses_csv)


def test_residuals_that_are_only_off_centre_are_not_dependent(rng):
    x, noise = rng.normal(size=(2, 500))
    assert not notices_on(x, x + 3 + noise, intercept=False)


@pytest.mark.parametrize("cost", ["squares", "huber", "quantile:0.5"])
def test_no_cost_is_offered_against_a_wild_feature(rng, cost):
    x, noise = rng.normal(size=(2, 100))
    table = {
        "x": np.r_[999, x[1:]],
        "kind": ["usual"] * 97 + ["rare"] * 2 + ["once"],
        "y": x + noise,
    }
    (notice,) = (n for n in tl.fit_table(table, "y", cost=cost).notices if "One row" in n)
    assert "row 1 has a leverage of 1" in notice
    assert "huber" not in notice


def test_the_district_among_the_states(classic):
    formula = "murder ~ hs_grad + poverty + single + urban"
    (notice,) = tl.fit_table(classic("statecrime"), formula=formula).notices
    assert "row 9 has" in notice


def test_lags_among_shuffled_dates(panel):
    panel["day"] = np.datetime64("2024-01-01") + np.arange(600) % 20
    assert not tl.fit_table(panel, formula="y ~ x", hac=3).notices
    shuffled = tl.fit_table(panel.sample(frac=1, random_state=0), formula="y ~ x", hac=3)
    assert "not in the order of 'day'" in shuffled.notices[0]
