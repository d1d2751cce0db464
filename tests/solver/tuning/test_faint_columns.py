"""A column as small as rounding lengthens a path only if the target depends on it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import torch_linreg as tl

pytestmark = pytest.mark.slow

DUST = {
    "far below float32": ("f4", 0, 1e-32),
    "just below float32": ("f4", 0, 1e-8),
    "below float64": ("f8", 0, 1e-17),
    "a constant that jitters": ("f4", 1, 5e-8),
}


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize(
    ("cost", "dust"), [*(("squares", dust) for dust in DUST), ("logistic", "far below float32")]
)
def test_dust_leaves_the_path_as_it_was(rng, cost, dust, penalty):
    dtype, mean, deviation = DUST[dust]
    X = rng.normal(size=(300, 5)).astype(dtype)
    y = X @ rng.normal(size=5) + rng.normal(size=300)
    y = y > 0 if cost == "logistic" else y
    dusty = np.c_[X, rng.normal(mean, deviation, 300)].astype(dtype)
    plain, found = (tl.fit(each, y, cost=cost, **{penalty: "cv"}) for each in (X, dusty))
    assert_allclose(getattr(found.path, penalty), getattr(plain.path, penalty), rtol=1e-9)
    assert_allclose(found.predict(dusty), plain.predict(X), atol=1e-6)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
@pytest.mark.parametrize("cost", ["squares", "poisson"])
def test_a_signal_in_units_as_small_as_dust_is_reached(rng, cost, penalty):
    Z = rng.normal(size=(300, 2))
    X = np.float32(Z * [1e7, 1e-2])
    y = rng.poisson(np.exp(3 + Z @ [0.5, 0.3]))
    found = tl.fit(X, y, cost=cost, **{penalty: "cv"})
    assert_allclose(found.coef, tl.fit(X, y, cost=cost).coef, rtol=0.1)
