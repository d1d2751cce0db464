"""Rows in the order of a column of times, against statsmodels on the sorted table."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from scipy.signal import lfilter
from statsmodels.stats.stattools import durbin_watson

import torch_linreg as tl

HAC = {"cov_type": "HAC", "cov_kwds": {"maxlags": 6}}


@pytest.fixture
def series(rng):
    x, noise = lfilter([1], [1, -0.9], rng.normal(size=(2, 300)))
    table = pd.DataFrame({"year": 1720 + np.arange(300), "x": x, "y": x + noise})
    return table.assign(n=rng.poisson(np.exp(table.y / 9)))


def shuffled(table):
    return table.sample(frac=1, random_state=0)


@pytest.fixture(params=["at once", "in stretches"])
def stretches(request, limits):
    if request.param == "in stretches":
        limits(ordered_sums=200)


@pytest.mark.parametrize("order", [shuffled, lambda table: table[::-1], lambda table: table])
def test_time_orders_the_rows(series, as_source, stretches, order):
    series.loc[5, "x"] = series.loc[77, "year"] = np.nan
    result = tl.fit_table(as_source(order(series)), formula="y ~ x", hac=6, time="year")
    peer = smf.ols("y ~ x", series.dropna()).fit(**HAC)
    assert_allclose(result.fit.covariance(), peer.cov_params())
    assert result.diagnostics.durbin_watson == pytest.approx(durbin_watson(peer.resid))
    assert result.missing == {"x": 1, "year": 1}
    assert "in the order of 'year'" in str(result)


def test_dates_as_written_and_another_cost(series, command, write):
    days = pd.date_range("2023-06-01", periods=300, freq="B").strftime("%d/%m/%Y")
    path = write(shuffled(series.assign(day=days)).to_csv(index=False))
    fit = ["fit", path, "--formula", "n ~ x", "--cost", "poisson", "--hac", 6, "--json"]
    peer = smf.poisson("n ~ x", series).fit(disp=0, **HAC)
    assert command(*fit, "--time", "day").json["stderr"]["x"] == pytest.approx(peer.bse["x"])
    assert "--time day" in command(*fit).err


@pytest.mark.slow
def test_the_rows_of_one_time_count_together(panel, as_source, stretches):
    result = tl.fit_table(as_source(shuffled(panel)), formula="y ~ kind + x", hac=3, time="year")
    periods = {"time": panel.year.to_numpy() - 2000, "maxlags": 3, "use_correction": False}
    peer = smf.ols("y ~ kind + x", panel).fit(cov_type="hac-groupsum", cov_kwds=periods)
    assert_allclose(result.to_frame().p, 2 * stats.t.sf(abs(peer.tvalues), 19))
    assert_allclose(result.fit.covariance(), peer.cov_params())
    means = peer.resid.groupby(panel.year).mean()
    assert result.diagnostics.durbin_watson == pytest.approx(durbin_watson(means))
    assert "Driscoll and Kraay's, up to lag 3 of the 20 values of 'year'" in str(result)


def test_time_shows_the_dependence_that_shuffling_hid(series):
    assert not tl.fit_table(shuffled(series), formula="y ~ x").diagnostics.dependent
    assert tl.fit_table(shuffled(series), formula="y ~ x", time="year").diagnostics.dependent


TIMES = {
    "year": np.arange(60) + 30,
    "when": 1800 + 5 * np.arange(60),
    "day": pd.date_range("2024-01-01", periods=60),
    "month": pd.date_range("2001-01-01", periods=60, freq="MS").strftime("%Y%m").astype(int),
}


@pytest.mark.parametrize("name", TIMES)
def test_rows_out_of_order_are_refused(series, name):
    table = series[["x", "y"]][:60].assign(**{name: TIMES[name]})
    for wrong in shuffled(table), pd.concat([table[30:], table[:30]]):
        with pytest.raises(tl.InputError, match=f"not in the order of '{name}'.*time='{name}'"):
            tl.fit_table(wrong, formula="y ~ x", hac=6)
    assert not tl.fit_table(table[::-1], formula="y ~ x", hac=6).notices
    assert tl.fit_table(shuffled(table), formula="y ~ x", hac=0).converged


@pytest.mark.parametrize("index", [pd.date_range, pd.period_range])
def test_so_are_rows_out_of_the_order_of_their_index(series, index):
    table = series[["x", "y"]].set_axis(index("2001-01-01", periods=300))
    with pytest.raises(tl.InputError, match="sort_index"):
        tl.fit_table(shuffled(table), "y", hac=6)
    assert not tl.fit_table(table[::-1], "y", hac=6).notices


def test_and_shuffled_quarters(classic):
    table = classic("macrodata")
    with pytest.raises(tl.InputError, match="order of 'year' and 'quarter'"):
        tl.fit_table(shuffled(table), formula="infl ~ unemp", hac=4)
    assert not tl.fit_table(table, formula="infl ~ unemp", hac=4).notices


def test_files_out_of_order_are_refused(series, as_source):
    with pytest.raises(tl.InputError, match="not in the order of 'year'"):
        tl.fit_table(as_source(pd.concat([series[50:], series[:50]])), formula="y ~ x", hac=6)


def test_other_columns_are_no_evidence_against_the_order(series, rng):
    table = series[:40].assign(area=rng.choice(np.arange(1700, 2200), 40, replace=False))
    born = rng.permutation(pd.date_range("1990-01-01", periods=40))
    expected = smf.ols("y ~ x", table).fit(**HAC).bse["x"]
    for each in table.drop(columns="year"), table.assign(born=born):
        assert tl.fit_table(each, formula="y ~ x", hac=6).fit.stderr == pytest.approx([expected])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"time": "firm"}, "the time 'firm' must be numbers"),
        ({"time": "yaer"}, "Did you mean 'year'"),
        ({"time": [1, 2]}, "name of a column"),
        ({"time": "year", "hac": 20}, "more times than lags.*'year' has 20"),
    ],
)
def test_what_is_refused(panel, options, words):
    with pytest.raises(tl.InputError, match=words):
        tl.fit_table(panel, formula="y ~ x", **options)
