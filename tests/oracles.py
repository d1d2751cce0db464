"""Answers found without the package: exact rational arithmetic on the numbers as given."""

from fractions import Fraction

import numpy as np
import pytest


def rational(array):
    array = np.asarray(array)
    return np.array([Fraction(v) for v in array.ravel().tolist()]).reshape(array.shape)


def eliminate(A, b):
    """One solution of the consistent system A x = b, with its free unknowns at zero."""
    rows = np.column_stack([A, b])
    pivots = []
    for column in range(A.shape[1]):
        top = len(pivots)
        found = [i for i in range(top, len(rows)) if rows[i, column] != 0]
        if not found:
            continue
        rows[[top, found[0]]] = rows[[found[0], top]]
        rows[top] = rows[top] / rows[top, column]
        for i in range(len(rows)):
            if i != top:
                rows[i] = rows[i] - rows[i, column] * rows[top]
        pivots.append(column)
    x = rational(np.zeros(A.shape[1]))
    x[pivots] = rows[: len(pivots), -1]
    return x


def exact_fit(X, y, intercept=True, weights=None, l2=0.0):
    """(w, b) of least squares; of minimum norm in standardised units if there are many."""
    X, y = rational(X).reshape(len(y), -1), rational(y)
    v = rational(np.ones(len(y)) if weights is None else weights)
    v = v / v.sum()
    x_mean, y_mean = (v @ X, v @ y) if intercept else (0 * X[0], 0)
    X, y = X - x_mean, y - y_mean
    H = (X.T * v) @ X + np.diag(rational(np.broadcast_to(l2, X.shape[1])))
    g = (X.T * v) @ y
    w = eliminate(H, g)
    if not w.all():  # perhaps a free unknown; the minimum-norm answer is D⁻¹ H u for some u
        span = np.array([row / row[i] if row[i] else row for i, row in enumerate(H)])
        w = span @ eliminate(H @ span, g)
    return w.astype(float), float(y_mean - x_mean @ w)


def digits(found, true):
    """Correct significant digits of the worst entry, at most 15; absolute where the truth is 0."""
    found, true = np.asarray(found, dtype=float), np.asarray(true, dtype=float)
    error = np.abs(found - true) / np.where(true == 0, 1, np.abs(true))
    return float(-np.log10(max(error.max(), 1e-15)))


def conditioned(rng, rows, columns, condition):
    """Columns of about unit size whose matrix has the given condition number."""
    U = np.linalg.qr(rng.normal(size=(rows, columns))).Q
    V = np.linalg.qr(rng.normal(size=(columns, columns))).Q
    return U * np.geomspace(1, 1 / condition, columns) @ V * rows**0.5


def assert_same_report(found, expected, tolerance):
    """Two outputs of fit --json agree in all but the number of steps."""
    if isinstance(expected, dict):
        assert list(found) == list(expected)
        for key in expected.keys() - {"steps"}:
            assert_same_report(found[key], expected[key], tolerance)
    else:
        exact = not isinstance(expected, float)
        assert found == (expected if exact else pytest.approx(expected, tolerance))


def refined_fit(X, y, weights=None):
    """(b, w) and the classical errors at up to 10,000 rows, for too many rows to use fractions.

    QR of the centred columns, then refinement on gradients summed pairwise in long double.
    """
    X, y = np.asfortranarray(X, np.longdouble), y.astype(np.longdouble)
    v = np.ones_like(y) if weights is None else weights.astype(np.longdouble)
    v /= v.sum()
    mean = np.array([(v * column).sum() for column in X.T])
    A = np.ones((len(y), 1 + len(mean)), np.longdouble, order="F")
    np.subtract(X, mean, out=A[:, 1:])
    inverse = np.linalg.inv(np.linalg.qr((A * np.sqrt(v)[:, None]).astype(float), mode="r"))
    theta, r = np.zeros(A.shape[1], np.longdouble), y
    for _ in range(2):
        theta += inverse @ (inverse.T @ [(v * r * column).sum() for column in A.T])
        r = y - sum(value * column for value, column in zip(theta, A.T, strict=True))
    at_origin = np.vstack([np.append(1, -mean), np.eye(len(theta))[1:]])
    reach = np.linalg.norm(at_origin @ inverse, axis=1)
    return at_origin @ theta, reach * np.sqrt((v * r * r).sum() / min(len(y), 10_000))
