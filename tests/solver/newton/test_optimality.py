"""Every cost reaches its minimum, wherever its run starts and however wild a few rows are."""

import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from optimality import KINDS, hard_problem, violation
from peers import estimates
from scipy.special import expit

import torch_linreg as tl

SAMPLED = 12_000  # rows: enough for a run to start from a sample


def assert_optimal(name, X, y, options):
    result = tl.fit(X, y, cost=KINDS[name].cost, **options)
    assert violation(name, result, X, y, **options) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", [name for name in KINDS if name != "own absolute"])
def test_the_optimality_conditions_hold(name, seed):
    assert_optimal(name, *hard_problem(name, seed, SAMPLED))


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "rows"), [(1, SAMPLED), (0, 300), (5, 300), (7, 300)])
def test_they_hold_for_a_kink_of_ones_own(seed, rows):
    assert_optimal("own absolute", *hard_problem("own absolute", seed, rows))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["logistic", "poisson", "own gamma"])
def test_they_hold_where_the_hessian_is_a_samples(name, seed):
    assert_optimal(name, *hard_problem(name, seed, 24_000, columns=[29]))


@pytest.mark.parametrize("seed", [7, 8, 12, 23])
@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson", "huber:1", "quantile"])
def test_they_hold_with_cells_up_to_a_trillion_times_too_large(name, seed):
    assert_optimal(name, *hard_problem(name, seed, 1000, decades=(6, 12)))


@pytest.mark.parametrize("name", KINDS)
def test_the_conditions_fail_a_little_way_from_the_minimum(name):
    X, y, _ = hard_problem(name, 1, 200, columns=[2], decades=(0, 1))
    assert violation(name, tl.fit(X, y, cost=KINDS[name].cost, l2=1.0), X, y) > 1e-5


def test_a_gamma_cost_that_is_astronomical_at_a_samples_minimum():
    rng = np.random.default_rng(18)
    X = rng.standard_t(1.5, (30_000, 8))
    X /= X.std(axis=0)
    y = rng.gamma(2, np.exp((X @ rng.normal(size=8) * 2).clip(-8, 8) + 3))
    result = tl.fit(X, y, cost=KINDS["own gamma"].cost, l2=1e-3)
    assert result.history.final_cost == pytest.approx(7.83, abs=0.005)
    assert violation("own gamma", result, X, y, l2=1e-3) < 1e-8


def test_a_temperature_in_the_wrong_units_is_not_separation(reference):
    bikes = pd.read_csv(reference("real/bike_hour.csv"))
    bikes.loc[1, "temp"] = 82
    result = tl.fit(bikes[["temp", "hum"]], bikes.cnt, cost="poisson")
    assert_allclose(estimates(result), [6.17943, 0.03716, -1.59826], rtol=0, atol=5e-6)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("columns", [[0], [0, 1]], ids=["a cell", "a row"])
@pytest.mark.parametrize("row", [0, 1], ids=["inside the sample", "outside"])
def test_a_code_for_missing_that_is_predicted_perfectly(rng, row, columns, streamed, device):
    X = rng.normal(size=(SAMPLED, 2))
    y = 1.0 * (rng.random(SAMPLED) < expit(X.sum(axis=1)))
    exact = sm.Logit(np.delete(y, row), sm.add_constant(np.delete(X, row, 0))).fit(disp=0)
    X[row, columns] = 99_999_999_999
    y[row] = 1
    data = [[(X[:5000], y[:5000]), (X[5000:], y[5000:])]] if streamed else [X, y]
    assert_allclose(estimates(tl.fit(*data, cost="logistic", device=device)), exact.params, 1e-8)


@pytest.mark.parametrize("cell", [1e9, 1e20, 3e38])
@pytest.mark.parametrize("name", ["logistic", "poisson", "huber:1", "quantile"])
@pytest.mark.parametrize("sign", [1, -1])
def test_one_cell_of_any_size(rng, name, cell, sign):
    X = rng.normal(size=(500, 2))
    y = KINDS[name].draw(rng, X.sum(axis=1))
    X[y.argmin(), 0] = sign * cell
    assert_optimal(name, X, y, {})


@pytest.mark.parametrize("cost", ["logistic", "poisson"])
def test_separation_is_still_named_beside_a_wild_cell(rng, cost):
    X = rng.normal(size=(SAMPLED, 2))
    y = KINDS[cost].draw(rng, X.sum(axis=1))
    X[-1, 0] = 1e10
    with pytest.raises(tl.NoMinimumError, match="separated by 'x2':"):
        tl.fit(np.c_[X, (y == 0) & (np.cumsum(y == 0) < 4)], y, cost=cost)


@pytest.mark.parametrize("name", ["poisson", "quantile"])
def test_bell_shaped_features_whose_typical_cell_is_next_to_zero(rng, name):
    x = rng.uniform(0, 10, 2000)
    X = np.exp(-((x[:, None] - np.linspace(0, 10, 15)) ** 2) / 0.3)
    y = KINDS[name].draw(rng, np.sin(x))
    result = tl.fit(X, y, cost=KINDS[name].cost, max_steps=200)
    assert violation(name, result, X, y) < 1e-6


@pytest.fixture
def wild_in_x_and_y(rng):
    def data(size):
        X = rng.normal(size=(500, 2))
        X[3, 0] = size
        return X, X @ [2, 1] + rng.normal(size=500)

    return data


@pytest.mark.parametrize(("name", "size"), [("huber", 1e9), ("huber:1", 1e9), ("quantile", 1e6)])
def test_a_wild_row_that_lies_on_the_line(wild_in_x_and_y, name, size):
    assert_optimal(name, *wild_in_x_and_y(size), {})


def test_a_row_whose_rounding_exceeds_every_residual_is_not_convergence(wild_in_x_and_y):
    with pytest.raises(tl.ConvergenceError):
        tl.fit(*wild_in_x_and_y(1e20), cost="quantile:0.8", max_steps=200)


def errors_in_many_digits(X, result):
    """Invert Fisher's information in 60 digits, with the first class as the reference."""
    B = np.c_[np.atleast_1d(result.intercept), np.atleast_2d(result.coef)]
    B = B if len(B) > 1 else np.vstack([0 * B, B])
    exact = np.vectorize(mpmath.mpf, otypes=[object])
    with mpmath.workdps(60):
        information = 0
        for row in exact(sm.add_constant(X)):
            odds = np.array([mpmath.exp(h) for h in exact(B) @ row])
            p = odds[1:] / odds.sum()
            information = information + np.kron(np.diag(p) - np.outer(p, p), np.outer(row, row))
        covariance = np.array((mpmath.matrix(information) ** -1).tolist(), dtype=float)
    return np.sqrt(covariance.diagonal()).reshape(len(B) - 1, -1)


def classes_with_a_wild_cell(classes, wild, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(150, 3))
    y = (X @ rng.normal(size=(3, classes)) + rng.gumbel(size=(150, classes))).argmax(axis=1)
    X[0, seed % 3] = wild
    return X, y


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("classes", "wild"), [(2, 1e8), (2, 1e20), (3, 1e8), (3, 999999999)])
def test_standard_errors_beside_a_wild_cell(classes, wild, seed):
    X, y = classes_with_a_wild_cell(classes, wild, seed)
    result = tl.fit(X, y, cost="logistic" if classes == 2 else "softmax")
    found = np.atleast_2d(result.inference().stderr)[1 - classes :]
    assert_allclose(found, errors_in_many_digits(X, result), rtol=1e-5)
