"""Levels that differ stay apart, and a column of groups stays in the fit."""

import io

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.preprocessing import scale

import torch_linreg as tl


def table_of(spellings, repeats=3):
    return {"k": spellings * repeats, "y": list(range(len(spellings))) * repeats}


@pytest.mark.parametrize(
    "codes",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "AaBb", "aabb"],
        ["AaBbCc", "AABbCc", "x"],
        ["AABBCC", "AaBbCc", "aabbcc"],
        ["APOE genotype AA", "APOE genotype Aa", "x"],
        ["5 mW laser", "5 MW laser", "x"],
        ["mW", "MW", "kW"],
        ["a", "A", "unknown"],
        ["Type A", "Type a", "Type B"],
        ["Sox2", "SOX2", "Pax6"],
        ["01", "1", "a", "b", "c"],
    ],
)
def test_spellings_that_could_be_codes_are_asked_about(command, write, tmp_path, codes):
    path = write(pd.DataFrame(table_of(codes)).to_csv(index=False))
    with pytest.raises(tl.InputError, match=f"column 'k'.*'{codes[0]}'.*spellings='keep'"):
        tl.fit_table(path, "y")
    kept = command("fit", path, "--target", "y", "--spellings", "keep", "--out", tmp_path / "m")
    assert kept.code == 0
    assert_allclose(
        tl.load(tmp_path / "m").predict({"k": codes}).prediction, range(len(codes)), atol=1e-12
    )
    merged = tl.fit_table(path, "y", spellings="merge", intercept=False).predict({"k": codes})
    assert merged.prediction[0] == merged.prediction[1]


@pytest.mark.parametrize(
    "alike",
    [
        ["Leeds", "LEEDS", "leeds"],
        ["No", "no", "NO"],
        ["St Ives", "ST IVES"],
        ["McDonald", "MCDONALD"],
        ["90Nm@ 3500rpm", "90nm@ 3500rpm"],
        ["20", "20.0"],
    ],
)
def test_careless_spellings_are_one_level(alike):
    result = tl.fit_table(table_of([*alike, "p", "q", "r"]), "y")
    assert_allclose(result.predict({"k": alike}).prediction, (len(alike) - 1) / 2)
    assert "spellings='keep'" in result.notices[0]


def test_a_phrase_is_careless_where_others_are_and_a_rare_code_is_no_slip():
    cars = ["Nano CX", "Nano Cx", "Alto STD", "Alto Std"]
    assert tl.fit_table(table_of(cars), "y").fit.coef == pytest.approx([-2])
    with pytest.raises(tl.InputError, match="'AA', 'Aa'"):
        tl.fit_table({"k": ["AA"] * 5 + ["Aa", "BB"], "y": range(7)}, "y")
    kept = tl.fit_table(table_of(["AA", "BB"]), "y", spellings="keep")
    assert "unseen" in kept.predict({"k": ["Aa"]}).notices[0]


def test_categorical_says_that_codes_are_codes():
    result = tl.fit_table(table_of(["AA", "Aa", "Leeds", "LEEDS"]), "y", categorical="k")
    assert result.model.coefficients == pytest.approx({"k=Aa": 1, "k=LEEDS": 2.5})
    assert "unseen" in result.predict({"k": ["aa"]}).notices[0]


@pytest.mark.parametrize("order", [["3.10", "3.1", "3.2"], ["aa", "Aa", "AA"], ["020", "20", "1"]])
@pytest.mark.parametrize("form", ["pandas", "parquet", "polars"])
def test_declared_categories_keep_their_spelling_and_order(tmp_path, order, form):
    pl = pytest.importorskip("polars")
    cells, y = order[::-1] * 2, [2, 1, 0] * 2
    data = pd.DataFrame({"k": pd.Categorical(cells, ["unused", *order]), "y": y})
    data.to_parquet(tmp_path / "p")
    polars = pl.DataFrame({"k": pl.Series(cells, dtype=pl.Enum(order)), "y": y})
    result = tl.fit_table({"pandas": data, "parquet": tmp_path / "p", "polars": polars}[form], "y")
    assert result.fit.names == [f"k={level}" for level in order[1:]]
    assert_allclose(result.predict({"k": order}).prediction, [0, 1, 2], atol=1e-12)


@pytest.mark.parametrize("piped", [False, True])
def test_codes_that_were_first_taken_for_numbers_are_not_merged(write, monkeypatch, limits, piped):
    limits(text_block=2**12)
    path = write("k,y\n" + "3.1,0\n3.10,1\n" * 500 + "low,2\nhigh,3\n" * 900)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    found = tl.fit_table("-" if piped else path, "y").model.coefficients
    assert found == pytest.approx({"k=3.10": 1, "k=high": 3, "k=low": 2})


@pytest.fixture
def panel(rng):
    unit = np.repeat(np.arange(100), 2)
    effect = rng.normal(size=100)[unit]
    x = effect + rng.normal(size=200)
    return pd.DataFrame({"id": [f"u{i}" for i in unit], "x": x, "y": x + 2 * effect})


@pytest.mark.parametrize("lost", ["last row", "holdout", "attrition", "half gone", "missing"])
def test_the_ids_of_a_panel_are_levels(panel, lost):
    gone = {"last row": [199], "attrition": range(0, 80, 2), "half gone": range(0, 124, 2)}.get(
        lost, []
    )
    if lost == "missing":
        panel.loc[:150:2, "y"] = np.nan
    result = tl.fit_table(panel.drop(gone), "y", holdout=0.4 * (lost == "holdout"))
    assert result.model.coefficients["x"] == pytest.approx(1)


def test_a_declared_category_is_never_an_id(panel):
    once = panel[::2].astype({"id": "category"})
    assert len(tl.fit_table(once, "y").fit.names) == 100


def test_too_many_groups_are_refused_not_left_out(panel, limits):
    limits(counted_spellings=50)
    with pytest.raises(tl.InputError, match="levels or more"):
        tl.fit_table(panel, "y")
    assert tl.fit_table(panel[::2], "y").fit.names == ["x"]


def both_ways(path, target, **options):
    from_file, frame = (
        tl.fit_table(path, target, **options),
        pd.read_csv(path, sep=None, engine="python"),
    )
    return from_file, frame, tl.fit_table(frame, target, **options)


@pytest.mark.parametrize("mark", ["None", "NA", "N/A", "null"])
def test_a_level_that_pandas_turns_into_a_null(write, mark):
    path = write(f"k,y\n{mark},1\nbrick,5\nstone,9\n{mark},1\n")
    from_file, frame, from_frame = both_ways(path, "y")
    assert_allclose(from_file.predict(frame).prediction, frame.y)
    assert_allclose(from_file.predict(frame[["k"]][:1].astype(float)).prediction, [1])
    assert_allclose(from_frame.predict(path).prediction, frame.y)
    assert "unseen" in from_file.predict(pd.DataFrame({"k": [mark, None]})).notices[0]


def test_a_null_is_refused_where_it_could_be_that_level_or_a_blank(write):
    pl = pytest.importorskip("polars")
    path = write("k,y\nbrick,5\nNone,1\n,3\n")
    from_file, frame, _ = both_ways(path, "y")
    with pytest.raises(tl.InputError, match=r"row 2, column 'k'.*'None', blank.*keep_default_na"):
        from_file.predict(frame)
    for faithful in pd.read_csv(path, keep_default_na=False), pl.read_csv(path), path:
        assert_allclose(from_file.predict(faithful).prediction, frame.y)
    for true_null in pl.read_csv(path).tail(1), {"k": [None]}:
        assert_allclose(from_file.predict(true_null).prediction, [3])


def test_ames_from_its_file_and_from_pandas(reference):
    path, features = reference("real/AmesHousing.txt"), ["Gr Liv Area", "Mas Vnr Type", "Alley"]
    frame = pd.read_csv(path, sep="\t")
    with pytest.raises(tl.InputError, match=r"'Mas Vnr Type'.*'None', blank"):
        tl.fit_table(path, "SalePrice", features=features).predict(frame)
    alley = tl.fit_table(path, "SalePrice", features=features[::2])
    assert_allclose(alley.predict(frame).prediction, alley.predict(path).prediction)


def test_a_code_that_pandas_turns_into_a_number(write):
    one = tl.fit_table(write("k,y\n3.10,1\n3.2,5\n"), "y", categorical="k")
    assert_allclose(one.predict({"k": [3.2, 3.1]}).prediction, [5, 1])
    two = tl.fit_table(write("k,y\n3.10,1\n3.1,5\n"), "y", categorical="k")
    with pytest.raises(tl.InputError, match=r"row 1.*'3.1', '3.10'.*as text"):
        two.predict({"k": [3.1]})


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weights": "v"}, {"intercept": False}, {"l2": 0.01}])
@pytest.mark.parametrize("rows", [600, 30_000])
def test_sums_by_level_match_the_indicator_columns(rng, device, limits, options, rows):
    limits(batch_cells=0, batch_rows=rows // 3)
    shop, day = np.sort(rng.integers(0, 90, rows)), rng.integers(0, 7, rows)
    table = pd.DataFrame(
        {"shop": [f"s{i:02}" for i in shop], "x": 1e6 + shop + rng.normal(size=rows)}
    )
    table = table.assign(day=[f"d{i}" for i in day], z=rng.normal(size=rows), v=1.0 + day / 3)
    table["y"] = table.x + np.sin(shop) + day + rng.normal(size=rows)
    found = tl.fit_table(table, "y", features="shop,x,day,z", device=device, **options).fit

    X = pd.get_dummies(table[["shop", "x", "day", "z"]], prefix_sep="=", dtype=float)[found.names]
    v, l2 = table.v if "weights" in options else np.ones(rows), options.get("l2", 0)
    A = (
        np.c_[np.ones(rows), X.assign(x=X.x - 1e6)]
        if found.has_intercept
        else X.assign(x=X.x - 1e6)
    )
    if l2:
        ridge = Ridge(alpha=l2 * rows).fit(scale(X), table.y)
        np.testing.assert_allclose(found.coef, ridge.coef_ / X.std(ddof=0), rtol=1e-7)
        return
    expected = sm.WLS(table.y - 1e6, np.asarray(A), v).fit()
    # Without an intercept, the shops' coefficients take up the shifts of x and y.
    compared = slice(-len(found.names) if found.has_intercept else -8, None)
    np.testing.assert_allclose(
        found.coef[compared], expected.params.to_numpy()[compared], rtol=1e-7
    )
    np.testing.assert_allclose(found.stderr[compared], expected.bse.to_numpy()[compared], rtol=1e-7)
