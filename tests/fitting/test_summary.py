"""The table that is printed."""

import numpy as np
import pytest

import torch_linreg as tl


def cells_of(result):
    grid = result.summary().grids[0]
    return [dict(zip(grid.header, row, strict=True)) for row in grid.rows]


def test_a_p_too_small_to_hold_is_a_bound(rng):
    x = rng.normal(size=5000)
    result = tl.fit(x, x + 0.01 * rng.normal(size=5000))
    assert [row["p"] == "<1e-300" for row in cells_of(result)] == [False, True]
    assert "p <1e-300" in result.summary().grids[0].footer


@pytest.mark.parametrize("noise", 10.0 ** np.arange(-9, 2))
@pytest.mark.parametrize("unit", [1e-9, 1, 1e5, 1e12])
def test_an_interval_has_the_digits_to_contain_its_estimate(rng, noise, unit):
    X = rng.normal(size=(200, 2))
    y = X @ [1.23456789, -9.99999] + 38380.123 + noise * rng.normal(size=200)
    for row in cells_of(tl.fit(X, y * unit)):
        assert float(row["2.5%"]) < float(row["coefficient"]) < float(row["97.5%"])


@pytest.mark.parametrize("robust", [None, "HC1", "HC3"])
@pytest.mark.parametrize("size", [1, 1e7])
def test_an_exact_fit_has_no_errors_made_of_rounding(rng, robust, size):
    y, cost, other = rng.normal(size=(3, 500))
    table = tl.fit(np.c_[size * cost, size * cost + y, other], y).inference(robust=robust)
    assert (table.stderr == 0).all()
    assert np.isnan([table.t, table.p, table.lower, table.upper]).all()


def test_counts_that_add_up_exactly(reference, command):
    found = command("fit", reference("real/bike_hour.csv"), "--target", "cnt", "--json").json
    assert set(found["stderr"].values()) == {0}
    assert set(found["lower"].values()) == {None}


def test_with_weights_the_residual_sd_is_first_in_the_targets_units(rng):
    x, weights = rng.normal(size=50), rng.uniform(100, 900, 50)
    y = x + rng.normal(size=50)
    misses = y - np.polyval(np.polyfit(x, y, 1, w=weights**0.5), x)
    at_one = (weights @ misses**2 / 48) ** 0.5
    usual = at_one / weights.mean() ** 0.5
    footer = tl.fit(x, y, weights=weights).summary().grids[0].footer
    assert f"residual s.d. {usual:.6g} at the mean weight ({at_one:.6g} at weight 1)" in footer
