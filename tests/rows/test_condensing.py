"""Every way of condensing rows, against sums in long double."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from torch_linreg.rows.arrays import to_arrays
from torch_linreg.rows.condensing import exact_sums, plain_sums, threaded_sums

pytestmark = pytest.mark.slow

WAYS = {
    "torch": plain_sums,
    "numpy": lambda rows: threaded_sums(rows, rows.scattered(), compiled=False),
    "kernel": lambda rows: threaded_sums(rows, rows.scattered(), compiled=True),
    "exact": exact_sums,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2"])
@pytest.mark.parametrize("layout", ["C", "F", "strided"])
@pytest.mark.parametrize(("m", "weighted"), [(3, False), (9001, False), (9001, True)])
def test_sums_and_extent(rng, way, dtype, layout, m, weighted):
    X, Y = rng.normal(size=(m, 10)) * 7 + 30, rng.normal(size=(m, 2))
    X[:, :6], X[m - 2, 2] = X[:, :6].round(), 0.5  # a fraction that no sample has
    X = X.astype(dtype)[:, ::2] if layout == "strided" else X[:, :5].astype(dtype, order=layout)
    v = np.arange(1, m + 1) % 3 / 2 if weighted else np.ones(m)
    v[m - 2] = 1
    sums = way(to_arrays(X, Y, v if weighted else None, "cpu", None))

    given = np.hstack([X, Y], dtype=np.longdouble)[v > 0]
    A = np.c_[np.ones(len(given)), (given - sums.shift) / sums.scale]
    expected, bound = (A.T * v[v > 0]) @ A, np.outer(sums.rounding, sums.rounding)
    bound += 1e-15 * np.sqrt(np.outer(expected.diagonal(), expected.diagonal())).astype(float)
    assert (np.abs(sums.products.high - expected[:6]) <= bound[:6]).all()
    assert (np.abs(sums.diagonal - expected.diagonal()) <= bound.diagonal()).all()
    assert_array_equal(sums.extent[:2], [given.min(axis=0), given.max(axis=0)])
    assert_array_equal(sums.extent.whole, (given == given.round()).all(axis=0))
    assert_allclose(sums.extent.mean, np.average(given, 0, v[v > 0]), rtol=1e-11)
