"""Arrays large enough for the kernels, and for a sampled factor."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from oracles import conditioned, digits

import torch_linreg as tl
from torch_linreg.rows import kernels

ROWS, COLUMNS = 220_000, 40


@pytest.fixture(scope="module")
def original():
    rng = np.random.default_rng(0)
    X = conditioned(rng, ROWS, COLUMNS, 1e3) + rng.uniform(1, 5, COLUMNS)
    return X, X @ rng.uniform(1, 2, COLUMNS) + 3 + 0.1 * rng.normal(size=ROWS)


@pytest.fixture
def problem(original):
    return original[0].copy(), original[1].copy()


@pytest.fixture(params=["cholesky", "sample"])
def factor(request):
    if request.param == "sample":
        request.getfixturevalue("by_a_sample")
    return request.param


def by_qr(X, y, weights=None):
    X, y = X.astype(float), y.astype(float)
    root = np.ones(len(y)) if weights is None else np.sqrt(weights)
    centred = [(A - np.average(A, 0, weights)).T * root for A in (X, y)]
    Q, R = np.linalg.qr(centred[0].T)
    return np.linalg.solve(R, Q.T @ centred[1])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "promised"), [("f4", 6), ("f8", 10)])
@pytest.mark.parametrize("order", "CF")
def test_ordinary_data_needs_no_compensated_steps(problem, factor, dtype, promised, order):
    X, y = (values.astype(dtype, order) for values in problem)
    result = tl.fit(X, y)
    assert digits(result.coef, by_qr(X, y)) >= promised
    assert (result.evidence.factor, result.evidence.compensated) == (factor, False)
    centred = X - X.mean(axis=0, dtype=float)
    expected = result.residual_sd * np.sqrt(np.diag(np.linalg.inv(centred.T @ centred)))
    assert digits(result.stderr, expected) >= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", ["sorted", "rare level", "late outliers", "sampled outlier", "drift", "heavy row"]
)
@pytest.mark.usefixtures("by_a_sample")
def test_what_a_sample_misses_costs_no_digits(problem, kind):
    (X, y), weights = problem, None
    if kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    elif kind == "rare level":
        X[:, 0] = np.isin(np.arange(ROWS), [1, 2, ROWS - 2])
    elif kind == "late outliers":
        X[-3:-1, :2] += [[1e3, 0], [0, 1e4]]
    elif kind == "sampled outlier":
        X[0, 0] += 1e4
    elif kind == "drift":
        X *= np.geomspace(1, 30, ROWS)[:, None]
    else:
        weights = np.where(np.arange(ROWS) == 1, 1e6, np.arange(ROWS) % 3)
    result = tl.fit(X, y, weights=weights)
    expected = by_qr(X, y, weights)
    assert np.abs(result.coef - expected).max() < 1e-10 * np.abs(expected).max()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.usefixtures("by_a_sample")
def test_a_dependency_is_still_named(problem, dtype):
    X = problem[0].astype(dtype)
    X[:, 2] = X[:, 0] + X[:, 1]
    assert tl.fit(X, problem[1]).dependent == ["x0", "x1", "x2"]


@pytest.mark.parametrize("row", [0, ROWS - 2], ids=["sampled", "not sampled"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.usefixtures("by_a_sample")
def test_a_non_finite_number_is_located(problem, row, value):
    X, y = problem
    y[row] = value
    with pytest.raises(tl.InputError, match=f"y has .* at row {row} "):
        tl.fit(X, y)
    X[row, 7] = value
    with pytest.raises(tl.InputError, match=f"X has .* at row {row}, column 7"):
        tl.fit(X, y)


@pytest.mark.usefixtures("by_a_sample")
def test_the_kernels_use_no_more_threads_than_torch_may(problem, monkeypatch):
    kernel, busy, overlaps = kernels.products, threading.Lock(), []

    def watched(*arguments):
        overlaps.append(busy.locked())
        with busy:
            kernel(*arguments)

    monkeypatch.setattr(kernels, "products", watched)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        tl.fit(*problem)
    finally:
        torch.set_num_threads(threads)
    assert set(overlaps) == {False}


@pytest.mark.slow
def test_under_threads_and_joblib(problem):
    expected = by_qr(*problem)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: tl.fit(*problem).coef, range(3)))
    found += joblib.Parallel(2)([joblib.delayed(lambda X, y: tl.fit(X, y).coef)(*problem)] * 2)
    assert digits(found, [expected] * 5) >= 10


@pytest.mark.slow
def test_a_new_process_finds_the_kernel_in_the_cache(problem):
    tl.fit(*problem)
    script = "import numpy, torch_linreg; X = numpy.eye(220_000, 40); torch_linreg.fit(X, X[:, 0])"
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"}
    log = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "data loaded" in log
    assert "data saved" not in log


def in_a_new_process(script, **environment):
    setup = "import numpy as np, torch_linreg as tl\nX = np.random.rand(220_000, 40)\n"
    setup += "def slope(_=None): return tl.fit(X, 2 * X[:, 0]).coef[0]\n"
    line = [sys.executable, "-c", setup + script]
    return float(subprocess.check_output(line, env=os.environ | environment, timeout=60))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_fit_in_a_forked_pool_after_one_in_the_parent():
    script = """
import multiprocessing
slope()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(sum(pool.map_async(slope, range(2)).get(40)))
"""
    assert in_a_new_process(script, OMP_NUM_THREADS="2") == pytest.approx(4)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files")
def test_a_cache_that_cannot_be_written(tmp_path):
    script = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))\n"
    found = in_a_new_process(script + "print(slope())", NUMBA_CACHE_DIR=str(tmp_path))
    assert found == pytest.approx(2)
