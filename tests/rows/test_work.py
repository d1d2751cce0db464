"""What reading the rows costs, in counts, and that the cheap ways find what the dear ones would."""

import tracemalloc

import numpy as np
import pytest
import torch
from counting import Work
from numpy.testing import assert_allclose, assert_array_equal
from second_device import pretend

import torch_linreg as tl
from torch_linreg.rows.arrays import to_arrays
from torch_linreg.rows.units import Scaling
from torch_linreg.support.devices import free_memory

pretended = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch with no GPU")

TYPES = ["float16", "bfloat16", "float32", "float64", "bool", "int8", "int64"]
TYPES += ["uint8", "uint16", "uint32", "uint64"]


def fitted(X, y, weights=None):
    """Return the fit on a pretend GPU, its work, and how often the host waited."""
    with pretend() as gpu:
        X, y, weights = (each if each is None else each.cuda() for each in (X, y, weights))
        with Work() as work:
            result = tl.fit(X, y, weights=weights)
    return result, work, gpu.syncs.total()


def problem(rng, m, d, dtype, kind):
    X = rng.normal(size=(m, d))
    if kind == "correlated":
        X = X / 30 + rng.normal(size=(m, 1)) + 100
    X = torch.from_numpy(X > 1 if kind == "flags" else X).to(getattr(torch, dtype))
    y = X.double().numpy() @ rng.normal(size=d) + rng.normal(size=m) * (kind != "exact")
    weights = torch.from_numpy(rng.uniform(0.1, 1, m)) if kind == "weighted" else None
    return X, torch.from_numpy(y), weights


@pretended
@pytest.mark.parametrize(
    ("d", "dtype", "kind", "most"),
    [
        (100, "float32", "plain", 10),
        (100, "float32", "correlated", 10),
        (300, "float32", "plain", 11),
        (100, "float32", "flags", 13),
        (100, "float32", "weighted", 15),
        (100, "float32", "exact", 18),  # which takes a second pass
        (100, "bfloat16", "plain", 19),
        (20, "float64", "plain", 6),
        (20, "float64", "weighted", 9),
        (20, "float64", "correlated", 11),  # as does this
    ],
)
def test_a_tall_fit_moves_a_few_times_its_rows(rng, d, dtype, kind, most):
    X, y, weights = problem(rng, 120_000 if d < 100 else 50_000, d, dtype, kind)
    result, work, _ = fitted(X, y, weights)
    assert work.traffic <= most * X.nbytes
    expected = tl.fit(X.double(), y, weights=weights)
    assert_allclose(result.coef, expected.coef, rtol=1e-10, atol=1e-10)


@pretended
@pytest.mark.parametrize("kind", ["plain", "flags", "weighted", "exact"])
def test_waits_do_not_grow_with_the_batches(rng, limits, kind):
    limits(gpu_batch=2**12, small_problem=0)
    few, many = (fitted(*problem(rng, m, 5, "float32", kind))[2] for m in (2000, 20_000))
    assert few == many


@pretended
@pytest.mark.parametrize("d", [256, pytest.param(768, marks=pytest.mark.slow)])
def test_dependent_columns_take_few_kernels(rng, d):
    X, y, _ = problem(rng, 3000, d, "float32", "plain")
    X = torch.nn.functional.layer_norm(X, [d])
    result, work, _ = fitted(X, y)
    assert result.evidence.factor == "qr"
    assert work.kernels <= 3000
    assert_allclose(result.coef, tl.fit(X, y).coef, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("whole", [0, 3, 39])
@pytest.mark.parametrize("weighted", [False, True])
def test_the_extent_and_sums_of_every_type(rng, device, limits, dtype, whole, weighted):
    limits(array_rows=700)
    X = rng.uniform(0, 100, (2000, 40))
    X[:, :whole] = X[:, :whole].round()
    X[1234, 1] = 0.5  # a fraction that no sample has
    X = torch.from_numpy(X).to(getattr(torch, dtype))
    y = rng.integers(5, size=2000).astype(float)
    v = np.arange(2000) % 3 / 2 if weighted else np.ones(2000)
    rows = to_arrays(X, y, v if weighted else None, device, None).uploaded()

    given = np.c_[X.double().numpy(), y][v > 0]
    sums = rows.sums()
    for extent in rows.extent(), sums.extent:
        assert_array_equal(extent[:2], [given.min(axis=0), given.max(axis=0)])
        assert_array_equal(extent.whole, (given == given.round()).all(axis=0))
        assert_allclose(extent.mean, np.average(given, 0, v[v > 0]), rtol=1e-13)
    A = np.c_[np.ones(len(given)), (given.astype(np.longdouble) - sums.shift) / sums.scale]
    error = torch.as_tensor(sums.products.high).cpu().numpy() - ((A.T * v[v > 0]) @ A)[:-1]
    bound = np.outer(sums.rounding[:-1], sums.rounding)
    assert (np.abs(error) <= 1.5 * bound).all()  # flags that hardly vary come close to it


@pytest.mark.parametrize("dtype", TYPES[:4])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("read", ["extent", "sums"])
def test_a_number_that_is_not_finite_is_located(rng, device, dtype, bad, read):
    X = torch.from_numpy(rng.normal(size=(2000, 40))).to(getattr(torch, dtype))
    X[1234, 7] = bad
    rows = to_arrays(X, np.ones(2000), None, device, None).uploaded()
    with np.errstate(all="ignore"), pytest.raises(tl.InputError, match="row 1234, column 7"):
        getattr(rows, read)()


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("intercept", [False, True])
def test_a_gpu_scales_rows_to_the_same_bits(rng, dtype, intercept):
    X = torch.from_numpy(rng.uniform(0, 100, (50, 3))).to(getattr(torch, dtype))
    y = torch.from_numpy(rng.normal(size=(50, 1)) * 1e-310)
    shift = np.array([0.0, 50.1, 1e9 / 7, 1e-311])
    scaling = Scaling(intercept, shift, 2.0 ** np.array([7, 6, 28, -1027]))
    assert_array_equal(scaling.rounded(X.cuda(), y.cuda()).cpu(), scaling.rounded(X, y))


@pytest.mark.parametrize(("m", "d", "dtype"), [(250, 2000, "f8"), (500, 10_000, "f4")])
def test_an_extent_copies_little_and_is_found_once(rng, monkeypatch, m, d, dtype):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    X = rng.random((m, d), dtype)
    rows = to_arrays(X, np.ones(m), None, "cpu", None)
    tracemalloc.start()
    extent = rows.extent()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert rows.extent() is extent


@pretended
@pytest.mark.parametrize(("allocated", "place"), [(1000, "cuda"), (9000, "cpu")])
def test_rows_are_uploaded_into_memory_that_torch_has_cached(allocated, place):
    with pretend() as gpu:
        gpu.free, gpu.reserved, gpu.allocated = 500, 10_000, allocated
        rows = to_arrays(np.ones((100, 4)), np.ones(100), None, "cuda", None)
        assert free_memory(rows.device) == 10_500 - allocated
        assert rows.uploaded().X.device.type == place


@pretended
def test_nothing_is_cached_before_cuda_has_started(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500, 1000))
    assert free_memory(torch.device("cuda", 0)) == 500
