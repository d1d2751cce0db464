"""More columns than rows, with no matrix of columns by columns."""

import pickle
import tracemalloc
from itertools import product

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose
from optimality import KINDS, violation
from sklearn.linear_model import Lasso, LassoCV, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

import torch_linreg as tl


def wide(rng, name="squares", rows=40, columns=400):
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1)) + 3
    return X, KINDS[name].draw(rng, (X[:, :3].sum(axis=1) - 9) / 2)


@pytest.mark.parametrize("name", [name for name in KINDS if name != "huber"])
@pytest.mark.parametrize("penalty", [{"l2": 0.5}, {"l1": 0.05}, {"l1": 0.05, "l2": 0.1}], ids=str)
@pytest.mark.parametrize("rough", [False, True])
def test_every_cost_meets_its_conditions(rng, name, penalty, rough):
    X, y = wide(rng, name, rows=30, columns=250)
    weights = None
    if rough:
        X *= 10.0 ** rng.integers(-2, 3, X.shape[1])
        X[1] = X[0]
        X[:, 7] = 2
        weights = rng.integers(0, 4, len(y)).astype(float)
    result = tl.fit(X, y, cost=KINDS[name].cost, weights=weights, **penalty)
    assert violation(name, result, X, y, weights=weights, **penalty) < (
        1e-6 if name == "own absolute" else 1e-7
    )
    assert "Penalty" in str(result)


@pytest.mark.parametrize("largest", [1, 1e4, 1e9])
@pytest.mark.parametrize("intercept", [False, True])
def test_a_ridge_has_its_last_digits(rng, device, largest, intercept):
    X, y = wide(rng, rows=8, columns=210)
    X[:, 0] *= largest
    with mpmath.workdps(60):
        A = mpmath.matrix(X.tolist())
        if intercept:
            A = (mpmath.eye(8) - mpmath.ones(8) / 8) * A
        dual = mpmath.lu_solve(A * A.T + 2 * mpmath.eye(8), mpmath.matrix(y.tolist()))
        expected = np.array((A.T * dual).tolist(), float)[:, 0]
    result = tl.fit(X, y, l2=0.25, intercept=intercept, device=device)
    assert_allclose(result.coef, expected, rtol=1e-14)


PENALTIES = [{"l2": 1.0}, {"l1": 0.1}, {"l2": "cv"}, {"l1": "cv"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cost", "options"),
    [
        *product(["squares", "logistic"], PENALTIES),
        ("squares", {"l2": "cv", "folds": "loo"}),
        ("squares", {}),
    ],
    ids=str,
)
def test_fifty_thousand_columns_take_a_few_times_their_memory(rng, cost, options):
    X, y = wide(rng, cost, 100, 50_000)
    tracemalloc.start()
    try:
        result = tl.fit(X, y, cost=cost, **options)
        copy = pickle.loads(pickle.dumps(result))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_allclose(copy.statistics.deviations(), X.std(axis=0))  # which `plot_path` needs
    assert peak < 8 * X.nbytes
    assert copy.r2 == result.r2
    if options:
        assert violation(cost, result, X, y, result.l1, result.l2) < 1e-7
    else:
        spread = X.std(axis=0)
        least = np.linalg.lstsq((X - X.mean(axis=0)) / spread, y - y.mean())[0] / spread
        assert_allclose(result.coef, least, atol=1e-9 * abs(least).max())
        assert result.rank == 100


def test_wide_classes_are_separated_without_a_penalty(rng):
    X, y = wide(rng, "logistic", 30, 12_000)
    for columns in 5000, 12_000:
        with pytest.raises(tl.NoMinimumError, match="separated"):
            tl.fit(X[:, :columns], y, cost="logistic")


@pytest.mark.parametrize("penalty", [{"l2": 0.1}, {"l1": 0.05}, {}], ids=str)
@pytest.mark.parametrize("name", ["squares", "logistic", "poisson"])
def test_rows_and_columns_that_are_both_too_many(rng, device, limits, name, penalty):
    X, y = wide(rng, name, 600, 60)
    expected = tl.fit(X, y, cost=name, **penalty)
    limits(hessian_size=50, few_coefficients=20, principal_axes=20)
    found = tl.fit(X, y, cost=name, device=device, **penalty)
    assert found.history.final_cost == pytest.approx(expected.history.final_cost, rel=1e-8)
    assert found.r2 == pytest.approx(expected.r2, rel=1e-3)
    assert "No standard errors" in str(found)


def test_a_kink_needs_a_hessian(rng, limits):
    limits(hessian_size=50, few_coefficients=20, principal_axes=20)
    with pytest.raises(tl.InputError, match=r"Hessian of 61 coefficients.*limit is 50"):
        tl.fit(*wide(rng, "quantile", 600, 60), cost="quantile:0.5")


@pytest.mark.parametrize("intercept", [False, True])
def test_the_path_of_a_ridge(rng, device, intercept):
    X, y = wide(rng)
    Y = np.c_[y, X[:, 5]]
    v = rng.integers(0, 3, len(y))
    result = tl.fit(X, Y, l2="cv", weights=v, folds=KFold(4), intercept=intercept, device=device)
    for at in range(0, result.path.l2.shape[1], 7):
        l2 = result.path.l2[0, at]
        errors = np.zeros_like(Y)
        for fitted, held in KFold(4).split(X):
            peer = Ridge(l2 * v[fitted].sum(), fit_intercept=intercept)
            errors[held] = (
                peer.fit(X[fitted], Y[fitted], v[fitted]).predict(X[held]) - Y[held]
            ) ** 2
        assert_allclose(result.path.error[:, at], np.average(errors, 0, v), rtol=1e-7)
        peer = Ridge(l2 * v.sum(), fit_intercept=intercept).fit(X, Y, v)
        assert_allclose(result.path.coef[:, at], peer.coef_, atol=1e-7 * abs(peer.coef_).max())


@pytest.mark.parametrize("name", ["logistic", "softmax", "poisson"])
@pytest.mark.parametrize("rough", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_path_of_a_ridge_under_another_cost(rng, device, name, rough, intercept):
    X, y = wide(rng, name, rows=48, columns=210)
    v = np.ones(len(y))
    if rough:
        X *= 10.0 ** rng.uniform(-1, 1, X.shape[1])
        X[1] = X[0]
        v[::5] = 0
        v[1::5] = 3
    kind = PoissonRegressor if name == "poisson" else LogisticRegression
    options = {"fit_intercept": intercept, "solver": "newton-cholesky", "tol": 1e-10}

    def peer(l2, at):
        strength = {"alpha": l2} if name == "poisson" else {"C": 1 / l2 / v[at].sum()}
        return kind(**strength, **options).fit(X[at], y[at], v[at])

    def error(fitted, at):
        if name == "poisson":
            mean = fitted.predict(X[at])
            return v[at] @ (mean - y[at] * np.log(mean))
        return log_loss(y[at], fitted.predict_proba(X[at]), sample_weight=v[at], normalize=False)

    given = {"weights": v, "intercept": intercept, "device": device}
    path = tl.fit(X, y, cost=name, l2="cv", candidates=[30, 1], folds=KFold(2), **given).path
    for l2, found, coef in zip(path.l2, path.error, path.coef, strict=True):
        total = sum(error(peer(l2, fitted), held) for fitted, held in KFold(2).split(X))
        assert found == pytest.approx(total / v.sum(), rel=3e-3)
        expected = peer(l2, slice(None)).coef_.squeeze()
        assert_allclose(coef, expected, atol=0.01 * abs(expected).max())


def test_a_wide_path_ends_once_its_error_has_turned(rng):
    X, y = wide(rng, "logistic", rows=150, columns=900)
    path = tl.fit(X, y, cost="logistic", l2="cv").path
    assert 2 <= len(path.l2) - 1 - path.error.argmin() <= 12
    assert path.l2[0] == 10 ** np.ceil(np.log10(100 * y.var() * X.var(axis=0).sum()))


def test_the_path_of_the_lasso_is_the_start_of_lasso_cvs(rng, device):
    X = rng.normal(size=(60, 300))
    y = 3 * X[:, :3].sum(axis=1) + 2 * rng.normal(size=60)
    peer = LassoCV(cv=KFold(4), tol=1e-9, max_iter=10**5).fit(X, y)
    result = tl.fit(X, y, l1="cv", folds=KFold(4), device=device)
    tried = len(result.path.l1)
    assert tried < 100
    assert_allclose(result.path.l1, peer.alphas_[:tried], rtol=1e-10)
    assert_allclose(result.path.error, peer.mse_path_.mean(axis=1)[:tried], rtol=1e-5)
    assert result.l1 == pytest.approx(peer.alpha_)
    assert_allclose(result.coef, Lasso(result.l1, tol=1e-14).fit(X, y).coef_, rtol=1e-8)
    assert_allclose(result.path.coef[result.path.error.argmin()], result.coef, rtol=1e-8)


@pytest.mark.parametrize("folds", [4, "loo"])
@pytest.mark.parametrize("intercept", [False, True])
def test_a_chosen_ridge_is_fitted_as_if_it_were_given(rng, folds, intercept):
    X, y = wide(rng)
    X *= 10.0 ** rng.integers(-1, 2, X.shape[1])
    weights = rng.uniform(0.5, 2, len(y))
    options = {"weights": weights, "intercept": intercept}
    chosen = tl.fit(X, y, l2="cv", folds=folds, **options)
    given = tl.fit(X, y, l2=chosen.l2, **options)
    assert_allclose(chosen.coef, given.coef, rtol=1e-12)
    assert chosen.steps <= given.steps + 1
    assert chosen.evidence.factor == given.evidence.factor == "span"
