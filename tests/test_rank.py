"""What is dependent is named, and what the target depends on is kept."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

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


def test_cars_whose_names_fix_their_engines(reference):
    columns = ["name", "fuel", "transmission", "engine", "max_power"]
    cars = pd.read_csv(reference("published/cars.csv.gz")).dropna()
    cars = cars[cars.name.str.startswith("Maruti")].sort_values("name")
    table = cars[columns].map(str.lower).assign(x=cars.km_driven / 1e5, y=cars.selling_price)
    A = np.c_[pd.get_dummies(table[columns]).astype(float), table.x]
    expected, _, rank, _ = np.linalg.lstsq(A, table.y, rcond=1e-9)
    result = tl.fit_table(table, "y").fit
    assert (result.rank, result.coef[-1]) == (rank, pytest.approx(expected[-1], rel=1e-9))


def test_a_thousand_copies_of_a_column(rng):
    x = rng.normal(size=1500)
    result = tl.fit(np.tile(x[:, None], 1000), 2 * x)
    assert (result.rank, result.coef) == (2, pytest.approx(np.full(1000, 0.002)))
