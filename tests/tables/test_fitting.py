"""Encoding and fitting a table, against independent fits of the same encoding."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from oracles import digits
from sklearn.linear_model import Ridge

import torch_linreg as tl


def independent_fit(table, target):
    """Least squares by NumPy on pandas' dummies: the target and its fitted values."""
    X = pd.get_dummies(table.drop(columns=target), drop_first=True).astype(float)
    X = X.loc[:, X.std() > 0]
    A = np.c_[np.ones(len(X)), (X - X.mean()) / X.std()]
    return table[target].to_numpy(), A @ np.linalg.lstsq(A, table[target], rcond=1e-10)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "options", "left_out", "rows"),
    [
        ("california_housing.csv", "median_house_value", [], [], 20433),
        ("winequality-red.csv", "quality", [], [], 1599),
        ("auto-mpg.csv", "MPG", ["--drop", "Car-Name"], ["Car-Name"], 392),
        ("auto-mpg.csv", "MPG", [], ["Car-Name"], 392),
        ("AmesHousing.txt", "SalePrice", [], [], 2274),
        ("bike_hour.csv", "cnt", ["--drop", "casual"], ["casual"], 17379),
        ("penguins_raw.csv", "Body Mass (g)", [], ["Individual ID"], 330),
    ],
)
def test_real_tables(reference, command, tmp_path, name, target, options, left_out, rows):
    path, model = reference(f"real/{name}"), tmp_path / "model.safetensors"
    report = command("fit", path, "--target", target, *options, "--json", "--out", model).json
    table = pd.read_csv(path, sep=None, engine="python", dtype=str, keep_default_na=False)
    total, table = len(table), table.drop(columns=left_out)
    for column, cells in table.items():
        numbers = pd.to_numeric(cells, errors="coerce")
        if column in ("dteday", "Date Egg"):
            table[column] = pd.to_datetime(cells).astype("int64")
        elif (numbers.notna() | cells.isin(["", "NA", "?"])).all():
            table[column] = numbers
    table = table.dropna()
    y, fitted = independent_fit(table, target)

    assert report["converged"]
    assert (report["rows_used"], report["rows_dropped"]) == (rows, total - rows)
    assert report["r2"] == pytest.approx(1 - np.var(y - fitted) / np.var(y), abs=1e-9)
    predicted = pd.read_csv(io.StringIO(command("predict", model, path, "--interval", 0.9).out))
    assert len(predicted) == total
    predicted = predicted.loc[table.index]
    assert_allclose(predicted.prediction, fitted, atol=1e-8 * y.std())
    assert (predicted.lower < predicted.prediction).all()


@pytest.fixture
def table(rng):
    a, b, kind = rng.normal(size=60), rng.normal(size=60) * 1e4, rng.choice(list("qpr"), 60)
    y = a + b / 1e4 + (kind == "q") + rng.normal(size=60)
    return pd.DataFrame({"a": a, "b": b, "kind": kind, "y": y})


def test_levels():
    cells = ["b", " B", "NA", "", "a", "b ", "a", "NA"]
    data = {"k": cells, "j": list("uvuvvuuv"), "y": range(8)}
    assert tl.fit_table(data, "y").fit.names == ["k=b", "k=NA", "k=(missing)", "j=v"]
    everything = tl.fit_table(data, "y", intercept=False).fit.names
    assert everything == ["k=a", "k=b", "k=NA", "k=(missing)", "j=v"]


def test_codes_sort_as_numbers_and_match_however_written(write):
    path = write("code,y\n020,1\n100,5\n3,2\n020,1\n")
    result = tl.fit_table(path, "y", categorical=["code"])
    assert result.model.coefficients == pytest.approx({"code=020": -1, "code=100": 3})
    assert result.predict({"code": [20.0, 3.0]}).prediction == pytest.approx([1, 2])


def test_unique_text_is_left_out_but_never_numbers(table):
    table = table.assign(id=range(60), name=[f"n{i}" for i in range(60)], same="x")
    result = tl.fit_table(table, "y")
    assert result.fit.names == ["a", "b", "kind=q", "kind=r", "id"]
    assert [notice.split(":")[0] for notice in result.notices] == [
        "Left out 'name'",
        "Left out 'same'",
    ]
    assert len(tl.fit_table(table, "y", features="name").fit.names) == 59


def test_missing_numbers_are_dropped_and_counted_or_filled(table):
    table.loc[:39, "a"], table.loc[[0, 59], "y"] = np.nan, np.nan
    with pytest.raises(tl.InputError, match=r"41 of 60 rows.*'a' \(40\).*missing='fill'"):
        tl.fit_table(table, "y")
    dropped = tl.fit_table(table, "y", missing="drop")
    assert (dropped.rows_used, dropped.rows_dropped, dropped.missing) == (19, 41, {"a": 40, "y": 2})

    filled, known = tl.fit_table(table, "y", missing="fill"), table.dropna(subset="y")
    _, fitted = independent_fit(
        known.assign(a=known.a.fillna(known.a.mean()), m=known.a.isna()), "y"
    )
    assert_allclose(filled.predict(known).prediction, fitted)
    marker = known.y[known.a.isna()].mean() - known.y[known.a.notna()].mean()
    alone = tl.fit_table(table, "y", features="a", missing="fill").model.coefficients
    assert alone["a=(missing)"] == pytest.approx(marker)


def test_weights(table, rng):
    table["v"] = rng.integers(0, 3, 60)
    table.loc[table.v == 0, "kind"] = "absent"
    result, kept = tl.fit_table(table, "y", weights="v"), table[table.v > 0]
    A = sm.add_constant(pd.get_dummies(kept[["a", "b", "kind"]], drop_first=True).astype(float))
    expected = sm.WLS(kept.y, A, kept.v).fit()
    assert (result.rows_used, result.rows_dropped) == (len(kept), 60 - len(kept))
    assert_allclose([result.fit.coef, result.fit.stderr], [expected.params[1:], expected.bse[1:]])
    found = result.predict(kept, interval=0.95)
    assert_allclose(np.c_[found.lower, found.upper], expected.get_prediction().conf_int(obs=True))
    with pytest.raises(tl.InputError, match=r"row 1, column 'v'.*negative"):
        tl.fit_table(table.assign(v=-1), "y", weights="v")


def test_l2_penalises_standardised_columns(table):
    X = pd.get_dummies(table.drop(columns="y"), drop_first=True).astype(float)
    ridge = Ridge(alpha=0.5 * 60).fit(X / X.std(ddof=0), table.y)
    assert_allclose(tl.fit_table(table, "y", l2=0.5).fit.coef, ridge.coef_ / X.std(ddof=0))


def test_degree():
    x, flag = np.arange(12.0), np.arange(12) % 2
    result = tl.fit_table(
        {"x": x, "flag": flag, "y": 1 + x - 2 * x**2 + x**3 + flag}, "y", degree=3
    )
    assert result.model.coefficients == pytest.approx({"x": 1, "x^2": -2, "x^3": 1, "flag": 1})
    assert result.predict({"x": [20], "flag": [0]}).prediction == pytest.approx([7221])


@pytest.mark.parametrize(("start", "step", "degree"), [(2000, 1, 6), (2000, 1, 12), (-1.7e9, 7, 3)])
@pytest.mark.parametrize("options", [{}, {"missing": "fill"}, {"intercept": False}])
def test_powers_of_a_column_far_from_zero(rng, tmp_path, start, step, degree, options):
    u = np.tile(np.arange(25), 2)
    table = pd.DataFrame({"x": start + step * u, "k": ["a"] * 25 + ["b"] * 25})
    curve = np.cos(u[:25] / 1.7) + 0.01 * rng.normal(size=25)
    table["y"] = np.r_[curve, curve + 1]
    tl.fit_table(table, "y", degree=degree, **options).save(tmp_path / "m")
    expected = np.polynomial.Chebyshev.fit(u[:25], curve, degree)
    new = {"x": [start + step * 3.5, start + step * 25, None], "k": ["a"] * 3}
    filled = curve.mean() if "missing" in options else np.nan
    found = tl.load(tmp_path / "m").predict(new).prediction
    assert_allclose(found, [expected(3.5), expected(25), filled], atol=1e-9)


@pytest.mark.parametrize("degree", [3, 4, 6])
@pytest.mark.parametrize("step", [1, 1 / 12])
def test_powers_of_a_float32_column(rng, degree, step):
    year, y = np.float32(2000 + step * np.arange(25)), rng.normal(size=25)
    found = tl.fit_table(pd.DataFrame({"year": year, "y": y}), "y", degree=degree)
    expected = np.polynomial.Chebyshev.fit(np.float64(year), y, degree)(np.float64(year))
    assert_allclose(found.predict({"year": year}).prediction, expected, atol=1e-5)


def test_terms_say_where_their_powers_are_centred():
    table = {"year": range(2000, 2025), "y": [(i - 12) ** 6 for i in range(25)]}
    assert tl.fit_table(table, "y", degree=3).fit.names == ["year", "year^2", "year^3"]
    assert tl.fit_table(table, "y", degree=6).model.coefficients["(year-2012)^6"] == pytest.approx(
        1
    )
    with pytest.raises(tl.InputError, match=r"powers of 'year'.*intercept=False"):
        tl.fit_table(table, "y", degree=10, intercept=False)


def test_degree_keeps_filip_at_its_ceiling(reference):
    result = tl.fit_table(reference("nist/Filip.csv"), "y", degree=10)
    assert (
        digits(
            [result.fit.intercept, result.fit.coef[-1]], [-1467.48961422980, -4.02962525080404e-5]
        )
        > 7.1
    )


def test_float32_columns_keep_their_precision():
    c = np.arange(20.0)
    data = pd.DataFrame({"c": c, "f": (1.8 * c + 32).astype("f4"), "y": 2 * c + np.sin(c)})
    assert tl.fit_table(data, "y").fit.dependent == ["c", "f"]


def test_holdout_learns_everything_from_the_training_rows(table):
    table["row"] = [f"r{i}" for i in range(60)]
    names = tl.fit_table(table, "y", features="row", intercept=False, holdout=0.25).fit.names
    training = table.pop("row").radd("row=").isin(names)
    assert training.sum() == 45
    table.loc[::7, "a"] = np.nan
    result = tl.fit_table(table, "y", holdout=0.25, missing="fill")
    alone, held = tl.fit_table(table[training], "y", missing="fill"), table[~training]
    assert result.model.coefficients == pytest.approx(alone.model.coefficients)
    errors = alone.predict(held).prediction - held.y, table.y[training].mean() - held.y
    found = result.holdout.rmse, result.holdout.baseline_rmse
    assert found == pytest.approx(np.sqrt(np.mean(np.square(errors), axis=1)))
    assert tl.fit_table(table, "y", holdout=0.25, missing="fill", seed=1).holdout != result.holdout


def test_limits_are_refused_before_anything_is_encoded():
    codes = [f"c{i % 1900}" for i in range(20_000)]
    with pytest.raises(tl.InputError, match=r"11,394 columns after encoding.*limit is 10,000"):
        tl.fit_table(dict.fromkeys("abcdef", codes) | {"y": range(20_000)}, "y")
    with pytest.raises(tl.InputError, match=r"column 'k': 2,001 levels.*limit is 2,000"):
        tl.fit_table({"k": [f"c{i % 2001}" for i in range(20_000)], "y": range(20_000)}, "y")


def test_a_pandas_categorical_is_levels_and_an_index_is_not_a_title(write):
    result = tl.fit_table(
        pd.DataFrame({"k": pd.Categorical([1, 2, 30] * 2), "y": [0, 5, 1] * 2}), "y"
    )
    assert result.model.coefficients == pytest.approx({"k=2": 5, "k=30": 1})
    lettered = tl.fit_table({"k": list("abab"), "j": list("uuvv"), "y": [0, 1, 2, 3]}, "y")
    assert lettered.predict(write(",k,j\nr1,a,v\nr2,b,v\n")).prediction == pytest.approx([2, 3])


def test_names_that_differ_in_case_are_two_columns(write, tmp_path):
    path = write("T,t,y\n1,0,2\n0,1,3\n2,2,10\n5,1,13\n")
    result = tl.fit_table(path, "Y")
    assert result.model.coefficients == pytest.approx({"T": 2, "t": 3})
    assert result.predict({"t": [1], "T": [10]}).prediction == pytest.approx([23])
    for fitted in result, tl.fit_table(path, "T"):
        with pytest.raises(tl.InputError, match="no column 't', and 'T' is another"):
            fitted.predict({"T": [1], "y": [1]})
    with pytest.raises(tl.InputError, match="any of 'AB', 'ab'"):
        tl.fit_table({"AB": [1, 2], "ab": [2, 1]}, "Ab")
    write("y,t,T\n23,1,10\n", "more.csv")
    assert tl.fit_table(tmp_path, "y").model.coefficients == pytest.approx({"T": 2, "t": 3})
