"""A large fit that says it has converged is within its tolerance, whichever path it took."""

from unittest import mock

import numpy as np
import pytest
from oracles import conditioned, exact_fit, refined_fit

import torch_linreg as tl
from torch_linreg.rows import kernels
from torch_linreg.solver import squares

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).eps > 1e-18, reason="the reference needs a wider long double"
)


def true_error(result, X, y, weights=None):
    """As docs/accuracy.md defines it: a coefficient near zero is measured against its error."""
    exact, stderr = refined_fit(X, y, weights)
    spread, mean = X.std(axis=0, dtype=float), X.mean(axis=0, dtype=float)
    per_effect = np.append(np.linalg.norm([1, *mean / spread]), 1 / spread)
    largest = np.abs(exact[1:] * spread).max() * per_effect
    size = np.maximum(np.abs(exact), np.minimum(stderr, largest))
    error = np.abs(np.append(result.intercept, result.coef) - exact)
    return float(np.where(error < 1e-14 * largest, 0, error / size).max())


def outlier(X, rng):
    """The first row is in every sample."""
    X[rng.choice([0, 0, rng.integers(len(X))]), 0] = rng.choice([999, 99_999, 999_999])


def oblique_outlier(X, rng):
    X[0, :2] += rng.choice([1e2, 1e4, 1e6]) * rng.normal(size=2)


def sorted_rows(X, rng):
    i = np.arange(len(X))
    X[:, 0], X[:, 1] = np.exp(rng.choice([20, 200]) * (i / len(X) - 0.9) / 4), i


def repeated_rows(X, rng):
    distinct = rng.choice([23, 60, 1009])
    order = np.arange(len(X)) % distinct
    X[:] = X[np.sort(order) if rng.random() < 0.5 else order]


def in_step_with_a_sample(X, rng):
    for stride in (101, 211, 503, 1009):
        X[::stride, 0] *= 3


def heavy_tails(X, rng):
    X[:] = rng.standard_cauchy(X.shape) if rng.random() < 0.5 else np.exp(3 * X)


def nearly_dependent(X, rng):
    X[:] = conditioned(rng, *X.shape, rng.choice([1e3, 1e6])) + 1


KINDS = [outlier, oblique_outlier, sorted_rows, repeated_rows, in_step_with_a_sample]
KINDS += [heavy_tails, nearly_dependent]
PATHS = {"plain": (450_000, 4), "compiled": (850_000, 10), "stream": (450_000, 4)}
PATHS |= {"generator": (450_000, 4), "sample": (450_000, 4), "compiled sample": (650_000, 13)}


def problem(kind, path, seed):
    rng = np.random.default_rng([KINDS.index(kind), list(PATHS).index(path), seed])
    X = rng.normal(size=PATHS[path])
    kind(X, rng)
    X = X.astype(["f4", "f8"][seed % 2])
    w = rng.normal(size=X.shape[1]) / X.std(axis=0, dtype=float) ** rng.integers(2)
    w[0] *= rng.integers(2)
    noise = np.sin(1e3 * X[:, -1]) if kind is repeated_rows else rng.normal(size=len(X))
    y = X @ w + 1 + rng.choice([1e-3, 1, 30]) * noise
    return X, y, rng.uniform(size=len(X)) if rng.random() < 0.25 else None


def fitted(X, y, weights, path, device):
    if path not in ("stream", "generator"):
        return tl.fit(X, y, weights=weights, device=device)
    parts = [np.array_split(values, 5) for values in (X, y, weights) if values is not None]
    batches = zip(*parts, strict=True)
    return tl.fit(batches if path == "generator" else list(batches), device=device)


def check(kind, path, seed, device):
    """Hold the fit to its tolerance, and see that it took the path."""
    X, y, weights = problem(kind, path, seed)
    with (
        mock.patch.object(kernels, "condense", wraps=kernels.condense) as condense,
        mock.patch.object(kernels, "products", wraps=kernels.products) as products,
        mock.patch.object(squares, "factorised_sample", wraps=squares.factorised_sample) as sample,
    ):
        result = fitted(X, y, weights, path, device)
    assert true_error(result, X, y, weights) <= (1e-6 if X.itemsize == 4 else 1e-10)

    assert condense.called == ("compiled" in path)
    assert sample.called == ("sample" in path)
    assert result.statistics.rows.streamed == (path in ("stream", "generator"))
    assert result.statistics.rows.at_hand == (path != "generator")
    if path == "compiled sample" or (path == "compiled" and kind is nearly_dependent):
        assert products.called
    if "sample" in path and kind in (sorted_rows, repeated_rows):  # the others may spoil it
        assert result.evidence.factor == "sample"


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("path", "seed"), [("plain", 5), ("plain", 10), ("stream", 1), ("generator", 3)]
)
def test_the_true_error_is_within_the_tolerance(device, kind, path, seed):
    check(kind, path, seed, device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("path", "seed"), [("compiled", 1), ("sample", 11), ("compiled sample", 2)]
)
def test_and_on_the_paths_that_only_a_cpu_takes(request, kind, path, seed):
    if "sample" in path:
        request.getfixturevalue("by_a_sample")
    check(kind, path, seed, "cpu")


@pytest.mark.parametrize("seed", range(3))
def test_eight_rows_repeated(device, seed):
    """Their roundings add up, unless every sum is short."""
    rng = np.random.default_rng(seed)
    X, Y = conditioned(rng, 8, 3, 30), rng.normal(size=(8, 2))
    result = tl.fit(np.tile(X, (150_000, 1)), np.tile(Y, (150_000, 1)), device=device)
    exact = np.array([exact_fit(X, y)[0] for y in Y.T])
    error = np.abs(result.coef / exact - 1).max()
    assert error <= max(result.evidence.error, 1e-15) <= 1e-10


@pytest.mark.usefixtures("by_a_sample")
def test_an_outlier_in_a_column_of_no_effect(device):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(450_000, 4)).astype("f4")
    X[0, 0] = 999_999
    y = X @ [0.0, 1, 2, 3] + rng.normal(size=len(X))
    assert true_error(tl.fit(X, y, device=device), X, y) <= 1e-6


@pytest.mark.slow
@pytest.mark.usefixtures("by_a_sample")
def test_sorted_columns_that_grow_exponentially(device):
    rng = np.random.default_rng(4)
    X, i = rng.normal(size=(850_000, 10)), np.arange(850_000)
    X[:, 0], X[:, 1] = np.exp(20 * i / len(X)), i
    y = X @ (rng.normal(size=10) / X.std(axis=0)) + rng.normal(size=len(X))
    assert true_error(tl.fit(X, y, device=device), X, y) <= 1e-10
