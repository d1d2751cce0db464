"""Holding out the latest rows or whole groups."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import torch_linreg as tl


def rmse(errors):
    return np.sqrt(np.mean(np.square(errors)))


@pytest.mark.slow
@pytest.mark.parametrize(("share", "first"), [(0, 2016), (0.34, 2014), (0.01, 2019)])
@pytest.mark.parametrize("by", ["year", "day"])
def test_the_latest_rows(panel, as_source, by, share, first):
    table = panel.assign(day=[f"31/12/{year}" for year in panel.year]).sample(
        frac=1, random_state=0
    )
    found = tl.fit_table(as_source(table), formula="y ~ x + kind", holdout_by=by, holdout=share)
    past, future = table[table.year < first], table[table.year >= first]
    peer = smf.ols("y ~ x + kind", past).fit().get_prediction(future).summary_frame()
    actual = future.y.to_numpy()
    assert (found.rows_used, found.holdout.rows) == (len(past), len(future))
    assert found.holdout.rmse == pytest.approx(rmse(peer["mean"] - actual))
    assert found.holdout.coverage == np.mean(
        (peer.obs_ci_lower <= actual) & (actual <= peer.obs_ci_upper)
    )
    assert f"{by!r} from {first}{'-12-31' * (by == 'day')} on" in str(found)


def test_knots_come_from_the_training_rows(panel, as_source):
    found = tl.fit_table(as_source(panel), formula="y ~ bs(x, df=6)", holdout_by="year")
    peer = smf.ols("y ~ bs(x, df=6)", panel[panel.year < 2016]).fit()
    assert_allclose(found.to_frame().estimate, peer.params)


def test_rows_that_cannot_be_used_are_not_the_latest(panel):
    panel.loc[panel.year >= 2015, "y"] = np.nan
    panel.loc[0, "year"] = np.nan
    found = tl.fit_table(panel, formula="y ~ x", holdout_by="year", missing="fill")
    assert (found.holdout.chosen, found.missing) == ("'year' from 2012 on", {"y": 150, "year": 1})


@pytest.mark.slow
@pytest.mark.parametrize("codes", [False, True])
def test_whole_groups(panel, as_source, tmp_path, codes):
    table = panel[["x", "y"]].assign(firm=np.arange(600) // 20 if codes else panel.firm)

    def held_out(seed):
        options = {"categorical": "firm" * codes, "diagnostics": tmp_path / "rows.csv"}
        result = tl.fit_table(as_source(table), "y", holdout_by="firm", seed=seed, **options)
        rest = table.drop(pd.read_csv(tmp_path / "rows.csv").row - 1)
        assert result.fit.names == ["x"]
        assert list(rest.groupby("firm").size()) == [20] * 6
        assert result.holdout.rmse == pytest.approx(rmse(result.predict(rest).prediction - rest.y))
        return set(rest.firm)

    assert held_out(0) == held_out(0) != held_out(1)


def test_a_column_that_does_not_vary(panel):
    with pytest.raises(tl.InputError, match="'one' is the same in every row"):
        tl.fit_table(panel.assign(one=1), formula="y ~ x", holdout_by="one")


def test_a_logged_target_is_scored_in_its_own_units(panel):
    panel["price"] = np.exp(panel.y)
    found = tl.fit_table(panel, formula="log(price) ~ x", holdout_by="year").holdout
    past, future = panel[panel.year < 2016], panel[panel.year >= 2016]
    h = smf.ols("y ~ x", past).fit().predict(future)
    assert found.rmse == pytest.approx(rmse(np.exp(h) - future.price))
    assert found.baseline_rmse == pytest.approx(rmse(past.price.mean() - future.price))
    expected = {"root mean squared error of log(price)": rmse(h - future.y)}
    assert found.measures == pytest.approx(expected)


def test_when_a_random_holdout_may_flatter(rng):
    x, noise = rng.normal(size=(2, 300))
    days = np.datetime64("2024-01-01") + np.arange(300)

    def notices(y, **more):
        table = {"x": x, "y": y} | more.pop("columns", {})
        return " ".join(tl.fit_table(table, formula="y ~ x", holdout=0.2, **more).notices)

    assert not notices(x + noise)
    assert "holdout_by='day'" in notices(x + noise, columns={"day": days})
    assert not notices(x + noise, columns={"day": days}, holdout_by="day")
    assert "holdout_by=" in notices(x + noise.cumsum(), l2=0.1)


def test_levels_that_only_held_out_rows_have(panel):
    found = tl.fit_table(panel, formula="y ~ x + C(year)", holdout_by="year").holdout
    assert (found.rows, found.unseen) == (120, 120)
    assert "120 have a level that the fit never saw" in str(found)


def test_periods_written_as_text(panel):
    def notices(by):
        table = panel.assign(quarter=[f"{year}Q1" for year in panel.year])
        return " ".join(tl.fit_table(table, formula="y ~ x", holdout_by=by).notices)

    assert "held out at random" in notices("quarter")
    assert "held out at random" not in notices("firm")
