"""Levels that differ stay apart, and a column of groups stays in the fit."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import torch_linreg as tl
from torch_linreg.tables import delimited, levels, tally


def table_of(spellings, repeats=3):
    return {"k": spellings * repeats, "y": list(range(len(spellings))) * repeats}


@pytest.mark.parametrize(
    "codes",
    [
        ["AA", "Aa", "aa"],
        ["AABB", "AaBb", "aabb"],
        ["AaBbCc", "AABbCc", "x"],
        ["mW", "MW", "kW"],
        ["a", "A", "unknown"],
        ["Type A", "Type a", "Type B"],
        ["Sox2", "SOX2", "Pax6"],
        ["01", "1", "a", "b", "c"],
    ],
)
def test_spellings_that_could_be_codes_are_asked_about(command, write, tmp_path, codes):
    path = write(pd.DataFrame(table_of(codes)).to_csv(index=False))
    with pytest.raises(tl.InputError, match=f"column 'k'.*'{codes[0]}'.*--spellings keep"):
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
        ["Tata Nano CX", "Tata Nano Cx"],
        ["90Nm@ 3500rpm", "90nm@ 3500rpm"],
        ["20", "20.0"],
    ],
)
def test_careless_spellings_are_one_level(alike):
    result = tl.fit_table(table_of([*alike, "p", "q", "r"]), "y")
    assert_allclose(result.predict({"k": alike}).prediction, (len(alike) - 1) / 2)
    assert "--spellings keep" in result.notices[0]


def test_categorical_says_that_codes_are_codes():
    result = tl.fit_table(table_of(["AA", "Aa", "Leeds", "LEEDS"]), "y", categorical="k")
    assert result.model.coefficients == pytest.approx({"k=Aa": 1, "k=LEEDS": 2.5})
    assert "unseen" in result.predict({"k": ["aa"]}).notices[0]


@pytest.mark.parametrize("order", [["3.10", "3.1", "3.2"], ["aa", "Aa", "AA"], ["020", "20", "1"]])
@pytest.mark.parametrize("form", ["pandas", "parquet", "polars"])
def test_declared_categories_keep_their_spelling_and_order(tmp_path, order, form):
    cells, y = order[::-1] * 2, [2, 1, 0] * 2
    data = pd.DataFrame({"k": pd.Categorical(cells, ["unused", *order]), "y": y})
    data.to_parquet(tmp_path / "p")
    polars = pl.DataFrame({"k": pl.Series(cells, dtype=pl.Enum(order)), "y": y})
    result = tl.fit_table({"pandas": data, "parquet": tmp_path / "p", "polars": polars}[form], "y")
    assert result.fit.names == [f"k={level}" for level in order[1:]]
    assert_allclose(result.predict({"k": order}).prediction, [0, 1, 2], atol=1e-12)


@pytest.mark.parametrize("piped", [False, True])
def test_codes_that_were_first_taken_for_numbers_are_not_merged(write, monkeypatch, piped):
    monkeypatch.setattr(delimited, "BLOCK", 2**12)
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


@pytest.mark.parametrize("lost", ["last row", "holdout", "attrition", "missing"])
def test_the_ids_of_a_panel_are_levels(panel, lost):
    gone = {"last row": [199], "attrition": range(0, 80, 2)}.get(lost, [])
    if lost == "missing":
        panel.loc[:150:2, "y"] = np.nan
    result = tl.fit_table(panel.drop(gone), "y", holdout=0.4 * (lost == "holdout"))
    assert result.model.coefficients["x"] == pytest.approx(1)


def test_a_declared_category_is_never_an_id(panel):
    once = panel[::2].astype({"id": "category"})
    assert len(tl.fit_table(once, "y").fit.names) == 100


def test_too_many_groups_are_refused_not_left_out(panel, monkeypatch):
    for module in levels, tally:
        monkeypatch.setattr(module, "MAX_SPELLINGS", 50)
    with pytest.raises(tl.InputError, match="levels or more"):
        tl.fit_table(panel, "y")
    assert tl.fit_table(panel[::2], "y").fit.names == ["x"]
