"""What is dependent is named, and what the target depends on is kept."""

import itertools

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import digits, exact_fit
from scipy import linalg, sparse
from sklearn.preprocessing import OneHotEncoder, scale

import torch_linreg as tl


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def _threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def within_groups(table, group):
    """The slope of y on x with an effect for each group, and those effects."""
    x, y = (table[c] - table.groupby(group)[c].transform("mean") for c in "xy")
    slope = (x @ y) / (x @ x)
    return slope, (table.y - slope * table.x).groupby(table[group]).mean()


@pytest.mark.slow
@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize(("levels", "rows"), [(50, 20_000), (100, 9000), (300, 700)])
@pytest.mark.parametrize("towns_in_a_region", [1, 5])
def test_redundant_text_columns(device, levels, rows, towns_in_a_region):
    i = np.arange(rows)
    m = i * levels // rows
    table = pd.DataFrame({"c0": m, "c1": m // towns_in_a_region}).map("v{}".format)
    table = table.assign(x=i % 17, y=3 * (i % 17) + m + i % 7)
    result, (slope, effects) = tl.fit_table(table, "y", device=device), within_groups(table, "c0")
    found = result.model.coefficients
    assert result.fit.degrees_of_freedom == rows - levels - 1
    assert found["x"] == pytest.approx(slope, rel=1e-10)
    assert_allclose(
        result.predict(table).prediction, table.c0.map(effects) + slope * table.x, atol=1e-8
    )
    if towns_in_a_region == 1:
        assert [found["c0=v1"], found["c1=v1"]] == pytest.approx(
            [(effects.v1 - effects.v0) / 2] * 2
        )
    assert np.isfinite(result.fit.stderr[-1])


@pytest.mark.slow
def test_cars_whose_names_fix_their_engines(reference):
    path = reference("published/cars.csv.gz")
    cars = pd.read_csv(path).dropna(subset="seats")
    y, numbers = cars.pop("selling_price").to_numpy(float), cars.select_dtypes("number")
    text = cars.drop(columns=numbers.columns).fillna("").map(lambda s: " ".join(s.lower().split()))
    A = sparse.hstack([OneHotEncoder().fit_transform(text), scale(numbers)]).tocsr()
    R, order, rank, _ = linalg.lapack.dpstrf((A.T @ A).toarray(), tol=1e-8)  # pivoted Cholesky
    kept, expected = order[:rank] - 1, np.zeros(A.shape[1])
    expected[kept] = linalg.cho_solve((R[:rank, :rank], False), (A.T @ y)[kept])
    result = tl.fit_table(path, "selling_price", categorical="engine,max_power")
    assert result.fit.rank == rank
    found = [result.model.coefficients[name] for name in numbers]
    assert_allclose(found, expected[-3:] / numbers.std(ddof=0), rtol=1e-6)


@pytest.mark.parametrize("failures", [1, 2])
def test_a_decomposition_that_gives_up_is_tried_another_way(monkeypatch, failures):
    true_svd, calls = torch.linalg.svd, itertools.count()

    def svd(*arguments, **options):
        if next(calls) % 2 < failures:
            raise torch.linalg.LinAlgError("The algorithm failed to converge")
        return true_svd(*arguments, **options)

    monkeypatch.setattr(torch.linalg, "svd", svd)
    X, y = np.c_[np.arange(9), 2 * np.arange(9), np.arange(9) ** 2], np.sin(np.arange(9))
    assert digits(tl.fit(X, y).coef, exact_fit(X, y)[0]) > 13


@pytest.mark.slow
def test_a_thousand_copies_of_a_column(rng):
    x = rng.normal(size=1500)
    result = tl.fit(np.tile(x[:, None], 1000), 2 * x)
    assert (result.rank, result.coef) == (2, pytest.approx(np.full(1000, 0.002)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "columns"), [(1500, 768), (150, 200)])
def test_narrow_embeddings_predict_as_well_as_their_float32_copy(rng, dtype, rows, columns):
    turn = np.linalg.qr(rng.normal(size=(columns, columns))).Q
    X = rng.normal(size=(rows + 500, columns)) / np.arange(1, columns + 1) @ turn
    X = torch.tensor(X + rng.normal(size=columns) * 1.2e-3 / torch.finfo(dtype).eps).to(dtype)
    y = X.double().numpy() @ rng.normal(size=columns) + 1e-3 * rng.normal(size=len(X))
    narrow, wide = tl.fit(X[:rows], y[:rows]), tl.fit(X[:rows].float(), y[:rows])
    assert narrow.rank == min(rows, columns + 1)
    assert_allclose(narrow.predict(X[rows:]), wide.predict(X[rows:]), atol=1e-8)


@pytest.mark.parametrize(("start", "span"), [(1.7e9, 600), (51.5, 1.2e-5)], ids=["time", "place"])
@pytest.mark.parametrize("rows", [30, 600_000])
def test_a_column_of_a_few_float32_steps_keeps_its_effect(rng, device, start, span, rows):
    x = np.float32(start + np.linspace(0, span, rows))
    y = (x - np.float64(start)) / span + 0.05 * rng.normal(size=rows)
    c = rng.uniform(0, 30, rows)
    result = tl.fit(np.float32([x, c, 1.8 * c + 32]).T, y, device=device)
    expected = np.linalg.lstsq(np.c_[(x - np.float64(start)) / span, c, np.ones(rows)], y)[0]
    assert result.coef[0] * span == pytest.approx(expected[0], rel=1e-5)
    assert result.dependent == ["x1", "x2"]


def test_a_small_difference_of_float32_columns_keeps_its_effect(rng):
    start = np.float32(1.7e9 + rng.uniform(0, 3e7, 2000))
    end = np.float32(start + rng.uniform(0, 400, 2000))
    y = (end - start) + 200 * rng.normal(size=2000)
    slope = np.linalg.lstsq(np.c_[end - start, (start - 1.7e9) / 1e7, np.ones(2000)], y)[0][0]
    assert tl.fit(np.c_[start, end], y).coef == pytest.approx([-slope, slope], rel=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("target", ["line", "curve", "noise"])
@pytest.mark.parametrize("values", [12, 41, 20_000])
def test_rounding_is_not_taken_for_signal(rng, dtype, target, values):
    c = rng.integers(0, values, 20_000) * (40 / values)
    X = np.c_[c, 1.8 * c + 32].astype(dtype)
    y = {"line": 2.0 * X[:, 1], "curve": np.sin(c), "noise": c + rng.normal(size=len(c))}[target]
    assert tl.fit(X, y).dependent == ["x0", "x1"]


def test_powers_at_the_edge_of_float64_keep_their_last_direction():
    year = np.arange(2000.0, 2025)
    X, y = year[:, None] ** np.arange(1, 7), np.cos((year - 2012) / 1.7)
    assert digits(tl.fit(X, y).coef, exact_fit(X, y)[0]) > 10


FRAMES = {
    "arrow": pa.table,
    "record batch": pa.record_batch,
    "polars": lambda columns: pytest.importorskip("polars").DataFrame(columns),
    "pandas on arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "repeated names": lambda columns: pd.DataFrame(columns).set_axis(["t", "t"], axis=1),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_any_frame_tells_the_precision_of_its_columns(frame):
    c = np.arange(20.0)
    result = tl.fit(frame({"c": c, "f": np.float32(1.8 * c + 32)}), 2 * c + np.sin(c))
    slope = exact_fit(c, 2 * c + np.sin(c))[0][0]
    assert result.coef == pytest.approx([slope / 2, slope / 3.6], rel=1e-5)


def test_three_rows_do_not_make_float16_fahrenheit_independent():
    c = np.array([3.3, 17.1, 25.7])
    assert tl.fit(np.float16([c, 1.8 * c + 32]).T, [1, 5, 6]).dependent == ["x0", "x1"]
