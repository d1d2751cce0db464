"""Covariance matrices, joint tests and information criteria, against statsmodels."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import torch_linreg as tl


@pytest.fixture
def X(rng):
    return rng.normal(size=(300, 4)) * [1, 30, 0.01, 1] + [0, 100, 0, 5]


@pytest.fixture
def h(X):
    return 0.5 + 0.7 * X[:, 0] + 10 * X[:, 2]


@pytest.mark.parametrize("robust", [None, "HC1", "HC3"])
@pytest.mark.parametrize("weighted", [False, True])
def test_squares(X, h, rng, device, robust, weighted):
    y, v = 1e3 * (h + rng.normal(size=300)), rng.uniform(1, 9, 300) if weighted else None
    ours = tl.fit(X, y, weights=v, device=device)
    theirs = sm.WLS(y, sm.add_constant(X), 1 if v is None else v)
    theirs = theirs.fit(cov_type=robust or "nonrobust")
    assert_allclose(ours.covariance(robust), theirs.cov_params(), rtol=1e-9)
    assert_allclose([ours.aic, ours.bic, ours.log_likelihood], [theirs.aic, theirs.bic, theirs.llf])
    for terms, at in (["x2", "x1"], [2, 3]), (["(intercept)", "x3"], [0, 4]), ("x0", [1]):
        found, expected = ours.test(terms, robust), theirs.f_test(np.eye(5)[at])
        assert (found.restrictions, found.degrees_of_freedom) == (len(at), 295)
        assert_allclose([found.statistic, found.p], [expected.fvalue, expected.pvalue], rtol=1e-8)


@pytest.mark.parametrize("robust", [None, "HC0"])
@pytest.mark.parametrize("cost", ["logistic", "poisson", "softmax"])
def test_likelihoods(X, h, rng, device, cost, robust):
    y, peer = {
        "logistic": (1.0 * (h + rng.logistic(size=300) > 0), sm.Logit),
        "poisson": (rng.poisson(np.exp(h)), sm.Poisson),
        "softmax": (np.digitize(h + rng.logistic(size=300), [0, 1]), sm.MNLogit),
    }[cost]
    ours = pickle.loads(pickle.dumps(tl.fit(X, y, cost=cost, device=device)))
    theirs = peer(y, sm.add_constant(X)).fit(disp=0, tol=1e-12, cov_type=robust or "nonrobust")
    covariance, estimate = theirs.cov_params(), theirs.params.ravel("F")
    assert_allclose(ours.covariance(robust), covariance, rtol=1e-6)
    assert_allclose([ours.aic, ours.bic], [theirs.aic, theirs.bic])
    at = [2, 3, 7, 8] if cost == "softmax" else [2, 3]
    wald = estimate[at] @ np.linalg.solve(covariance[np.ix_(at, at)], estimate[at])
    assert str(ours.test(["x1", "x2"], robust)) == f"χ²({len(at)}) = {wald:.5g}"


def test_weights_count_rows_in_a_likelihood(X, h, rng):
    y, v = rng.poisson(np.exp(h)), rng.integers(1, 4, 300)
    ours = tl.fit(X, y, cost="poisson", weights=v)
    theirs = sm.Poisson(y.repeat(v), sm.add_constant(X).repeat(v, axis=0)).fit(disp=0)
    assert_allclose([ours.aic, ours.bic], [theirs.aic, theirs.bic])


@pytest.mark.parametrize(
    "at", [[0, 1], [0, 4], [0, 1, 4], [1, 2, 3], [0, 1, 2, 5], [2, 6], [0, 1, 2, 3, 4, 5, 6]]
)
def test_dependent_terms_are_tested_as_a_fit_without_them_would(X, h, rng, at):
    X = np.c_[X, X[:, 0] + 2 * X[:, 1] + 3, X[:, 3] * 7, np.full(300, 2.0)]
    y = h + rng.normal(size=300)

    def squares_and_rank(columns):
        whole = np.c_[np.ones(300), columns]
        solution, _, rank, _ = np.linalg.lstsq(whole, y, rcond=1e-11)
        return np.square(y - whole @ solution).sum(), rank

    (full, rank), (less, lower) = squares_and_rank(X), squares_and_rank(np.delete(X, at, 1))
    found = tl.fit(X, y).test([f"x{j}" for j in at])
    assert found.restrictions == rank - lower
    assert found.statistic == pytest.approx((less - full) / (rank - lower) / full * (300 - rank))


def test_each_of_several_targets(X, h, rng):
    Y = h[:, None] + rng.normal(size=(300, 2)) * [1, 50]
    both, second = tl.fit(X, Y), tl.fit(X, Y[:, 1])
    assert_allclose(both.covariance("HC1")[1], second.covariance("HC1"))
    assert both.aic[1] == pytest.approx(second.aic)
    assert both.test(["x0", "x1"])[1].p == pytest.approx(second.test(["x0", "x1"]).p)


def test_where_there_is_no_number(X, h, rng):
    y = h + rng.normal(size=300)
    penalised, exact = tl.fit(X, y, l2=0.1), tl.fit(X, h)
    assert np.isnan(penalised.covariance()).all()
    assert not exact.covariance().any()
    for result in penalised, exact:
        assert np.isnan([result.aic, result.test("x0").p]).all()
    assert np.isnan(tl.fit(X, y, cost="huber").aic)
    assert np.isnan(tl.fit(np.c_[X, X[:, 0]], y).test("x0").p)
    with pytest.raises(tl.InputError, match=r"no column 'x00'\. Did you mean 'x0'"):
        exact.test(["x1", "x00"])


def test_a_saturated_likelihood_has_errors_since_it_knows_its_variance():
    counts = tl.fit([0, 1], [11, 1], cost="poisson")
    assert_allclose(counts.stderr, [(1 / 11 + 1 / 1) ** 0.5])
    shares = tl.fit([0, 1], [3 / 10, 12 / 20], weights=[10, 20], cost="logistic")
    assert_allclose(shares.stderr, [(1 / 3 + 1 / 7 + 1 / 12 + 1 / 8) ** 0.5])  # Woolf's formula
    for result in counts, shares:
        assert np.isnan(result.inference(robust="HC1").stderr).all()
        assert "no meaning" in str(result.summary(robust="HC0"))
        assert result.notes == []
    table = tl.fit_table({"x": [0, 1], "n": [11, 1]}, "n", cost="poisson")
    assert_allclose(table.fit.stderr, counts.stderr)
    assert table.notices == []
