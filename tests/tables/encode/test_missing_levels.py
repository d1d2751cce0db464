"""A level that is missing is dropped or marked, as a missing number is."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import torch_linreg as tl


@pytest.fixture
def table(rng):
    x, a, k = rng.normal(size=90), rng.integers(1, 4, 90), rng.choice(list("pqr"), 90)
    table = pd.DataFrame({"x": x, "a": a * 1.0, "k": k, "y": x + a + rng.normal(size=90)})
    table.loc[:8, "a"] = np.nan
    table.loc[7:12, "k"] = None
    return table


@pytest.mark.parametrize("missing", [None, "drop"])
def test_union_wages(reference, missing):
    path = reference("studies/nlswork.csv.gz")
    result = tl.fit_table(path, formula="ln_wage ~ tenure + C(union)", missing=missing)
    assert result.rows_used == 19_010
    assert result.model.coefficients["tenure"] == pytest.approx(0.036229, abs=5e-7)


@pytest.mark.parametrize("mark", ["", "NA", ".", "?", "#N/A", "-99"])
@pytest.mark.parametrize(
    "asked", [{"formula": "y ~ C(a) + x"}, {"target": "y", "features": "a,x", "categorical": "a"}]
)
def test_a_missing_number_is_no_level(table, write, tmp_path, mark, asked):
    path = write(table.to_csv(index=False, na_rep=mark))
    result = tl.fit_table(path, na="-99", **asked)
    peer = smf.ols("y ~ C(a) + x", table).fit()
    assert result.missing == {"a": 9}
    assert_allclose(result.to_frame().estimate, peer.params)

    result.save(tmp_path / "m")
    found = tl.load(tmp_path / "m").predict(path, interval=0.9)
    assert_allclose(found.prediction, peer.fittedvalues.reindex(table.index))
    assert np.isnan(found.lower[:9]).all()
    assert found.notices == ["Rows with a missing number or level, and so no prediction: 9."]
    assert np.isfinite(result.predict({"a": [8], "x": [0]}).prediction).all()


def test_fill_gives_every_mark_one_level(table):
    marks = ["", "NA", ".", "?", "nan", "--", "", ".", "NA"]
    written = table.assign(a=[*marks, *map(str, table.a[9:])])
    result = tl.fit_table(written, formula="y ~ C(a) + x", missing="fill")
    peer = smf.ols("y ~ C(a) + x", table.fillna({"a": 9})).fit()
    assert result.fit.names == ["a=2.0", "a=3.0", "a=(missing)", "x"]
    assert_allclose(result.predict(written).prediction, peer.fittedvalues)


@pytest.mark.parametrize("kind", ["object", "category"])
@pytest.mark.parametrize("formula", ["y ~ k + C(a) + x", "y ~ k * x + C(a)"])
def test_drop_takes_blank_text_too(table, kind, formula):
    frame = table.astype({"k": kind, "a": kind})
    result = tl.fit_table(frame, formula=formula, missing="drop")
    assert (result.rows_dropped, result.missing) == (13, {"a": 9, "k": 6})
    expected = smf.ols(formula, table).fit().fittedvalues.reindex(table.index)
    assert_allclose(result.predict(frame).prediction, expected)
    assert "k=(missing)" in tl.fit_table(frame, formula=formula).fit.names


def test_a_column_that_is_left_out_drops_no_rows(table):
    notes = [f"note {row}" if row % 3 == 0 else "" for row in range(90)]
    wider = table.assign(note=notes, unasked=np.nan)
    result = tl.fit_table(wider, "y", missing="drop", categorical="unasked")
    assert result.missing == {"a": 9, "k": 6}
    assert "Left out 'note'" in " ".join(result.notices)


def test_na_in_text_is_dropped_only_if_declared(table):
    table = table.fillna({"k": "NA"})
    kept = tl.fit_table(table, formula="y ~ k", missing="drop")
    assert kept.rows_dropped == 0
    assert "na='k=NA'" in kept.notices[0]
    assert tl.fit_table(table, formula="y ~ k", missing="drop", na="k=NA").rows_dropped == 6
