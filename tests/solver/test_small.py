"""The short path of small problems gives what the general one does, to the last digit."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

import torch_linreg as tl
from torch_linreg.solver import squares


def drawn(seed):
    """Return a problem with its settings, whose every trait is drawn at random."""
    rng = np.random.default_rng(seed)
    m = int(rng.choice([12, 120, 1500, 9000]))
    d = int(rng.choice([1, 3, 8]))
    X = rng.standard_t(rng.choice([2, 30]), (m, d))
    X = X * np.logspace(0, -rng.choice([0, 2]), d) @ np.linalg.qr(rng.normal(size=(d, d))).Q
    y = X @ rng.normal(size=(d, 2)) + rng.choice([1e-4, 1.0]) * rng.normal(size=(m, 2))
    X = (X + rng.choice([0, 0, -5, 1e4], d)) * 10.0 ** rng.integers(-6, 7, d)
    X = X.astype(rng.choice([np.float64, np.float64, np.float32]))
    settings = {
        "intercept": rng.random() < 0.8,
        "l2": [0.0, 0.0, 0.01 * X.var(axis=0).astype(float)][rng.integers(3)],
        "weights": [None, rng.exponential(size=m), rng.integers(0, 9, m)][rng.integers(3)],
    }
    return X, [y[:, 0], y + 100][rng.integers(2)], settings


@pytest.fixture
def short_paths(monkeypatch):
    """Record, for each fit, whether the short path gave its answer."""
    taken = []
    original = squares.minimise_small

    def watched(*arguments):
        found = original(*arguments)
        taken.append(found is not None)
        return found

    monkeypatch.setattr(squares, "minimise_small", watched)
    return taken


def test_it_agrees_with_the_general_path(limits, short_paths):
    problems = list(map(drawn, range(150)))
    short = [tl.fit(X, y, **settings) for X, y, settings in problems]
    assert sum(short_paths) > 100
    limits(narrow_block=0)
    for found, (X, y, settings) in zip(short, problems, strict=True):
        expected = tl.fit(X, y, **settings)
        assert_allclose(found.coef, expected.coef, rtol=2.3e-16)
        assert_allclose(found.intercept, expected.intercept, rtol=2.3e-16)
        assert_allclose(found.stderr, expected.stderr, rtol=1e-14)
        assert_allclose(found.r2, expected.r2, atol=1e-13)
        assert_allclose(found.vif, expected.vif, rtol=1e-9)
        assert_allclose(found.predict(X), expected.predict(X), atol=1e-11 * abs(y).max())
        ends = [[each.history.cost[0], each.history.final_cost] for each in (found, expected)]
        assert_allclose(*ends, rtol=1e-9)


@pytest.mark.parametrize("repeats", [1, 500])
def test_its_digits_are_the_exact_ones(rng, repeats, short_paths):
    """Rows that repeat round alike, so their errors do not average out."""
    X = rng.normal(size=(20, 1)) + 0.02 * rng.normal(size=(20, 4)) + [0, 3, -100, 1e3]
    y = X @ rng.normal(size=4) + rng.normal(size=20)
    with mpmath.workdps(60):
        A = mpmath.matrix(np.c_[np.ones(20), X].tolist())
        exact = list(map(float, mpmath.lu_solve(A.T * A, A.T * mpmath.matrix(y.tolist()))))
    found = tl.fit(X.repeat(repeats, axis=0), y.repeat(repeats))
    assert short_paths == [True]
    assert_allclose([found.intercept, *found.coef], exact, rtol=2.3e-16)


@pytest.mark.parametrize(
    "change",
    [
        lambda X: X + 1e9,
        lambda X: X * 1e200,
        lambda X: (X * 2**58).astype(np.int64),
        lambda X: np.c_[X, X[:, 0] + 1e-9 * X[::-1, 1]],
        lambda X: np.c_[X, 1.8 * X[:, 0] + 32].astype(np.float32),
        lambda X: np.c_[X, np.full(len(X), 0.1)],
    ],
)
def test_what_needs_more_care_is_left_to_the_general_path(change, rng, short_paths):
    assert tl.fit(change(rng.normal(size=(50, 2))), rng.normal(size=50)).converged
    assert short_paths == [False]
