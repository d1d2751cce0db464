"""Rows that lie on the line, or all but, under the costs that have a kink or a bend there."""

import numpy as np
import pytest
import torch.nn.functional as F
from numpy.testing import assert_allclose
from peers import estimates

import torch_linreg as tl

BUILT_IN = ["quantile:0.5", "quantile:0.9", "quantile:0.01", "huber", "huber:1"]
LINES = {  # the intercept, the slopes, the noise and the type
    "through the origin": (0, [2], 0, "f8"),
    "a slope of zero": (1, [-1, 2, 0], 0, "f8"),
    "constant": (1, [0], 0, "f8"),
    "tiny": (0, [2e-9, 1e-9], 0, "f8"),
    "huge": (3e9, [2e9], 0, "f8"),
    "far from zero": (1e6, [2], 0, "f8"),
    "far from zero and noisy": (1e6, [2], 1e-6, "f8"),
    "barely noisy": (0, [2, -1], 1e-12, "f8"),
    "float32": (0.3, [0.7, -1], 0, "f4"),
    "float16": (0, [2], 0, "f2"),
}


def assert_found(rng, cost, line, rows):
    intercept, slopes, noise, dtype = LINES[line]
    X = rng.normal(size=(rows, len(slopes))).astype(dtype)
    y = (X @ np.array(slopes, float) + intercept + noise * rng.normal(size=rows)).astype(dtype)
    rounding = (np.finfo(dtype).eps + 1e-13) * abs(y).max().astype(float)
    found = estimates(tl.fit(X, y, cost=cost))
    assert_allclose(found, [intercept, *slopes], rtol=0, atol=4 * noise + rounding)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize("cost", BUILT_IN)
def test_a_built_in_cost_finds_the_line(rng, cost, line):
    assert_found(rng, cost, line, 1000)


@pytest.mark.slow
@pytest.mark.parametrize("line", LINES)
def test_an_absolute_error_of_ones_own_finds_the_line(rng, line):
    assert_found(rng, F.l1_loss, line, 200)


@pytest.mark.parametrize("rows", [4, 12_000])
@pytest.mark.parametrize("cost", BUILT_IN)
def test_any_number_of_rows(rng, cost, rows):
    assert_found(rng, cost, "a slope of zero", rows)


@pytest.mark.parametrize("cost", ["quantile:0.5", "huber"])
def test_the_summary_of_an_exact_line(rng, cost):
    x = rng.normal(size=1000)
    result = tl.fit(x, 2 * x, cost=cost)
    assert result.r2 == pytest.approx(1)
    assert "x0" in str(result)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1e-13, 1e-9])
@pytest.mark.parametrize("columns", ["mostly zero", "of all sizes"])
@pytest.mark.parametrize("cost", BUILT_IN)
def test_most_of_the_target_is_far_smaller_than_the_rest(cost, columns, noise):
    rng = np.random.default_rng(1)
    Z = rng.normal(size=(600, 2))
    X = Z * (rng.random((600, 1)) < 0.3) if columns == "mostly zero" else np.exp(4 * Z)
    y = X @ [2, -1] + noise * rng.normal(size=600)
    found = estimates(tl.fit(X, y, cost=cost, max_steps=300))
    assert_allclose(found, [0, 2, -1], rtol=0, atol=4 * noise + 1e-14 * abs(y).max())
