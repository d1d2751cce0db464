"""pandas' own types mean the same in a frame, in Arrow and in the Parquet file."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from numpy.testing import assert_allclose

import torch_linreg as tl


@pytest.fixture(params=["frame", "dict", "arrow", "parquet", "folder"])
def stored(request, tmp_path):
    def store(frame):
        if request.param in ("parquet", "folder"):
            frame.to_parquet(tmp_path / "a.parquet")
            return tmp_path / "a.parquet" if request.param == "parquet" else tmp_path
        return {"frame": pd.DataFrame, "dict": dict, "arrow": pa.table}[request.param](frame)

    return store


@pytest.mark.parametrize("index", [pd.Index([4, 9, 5, 7, 1, 0], name="id"), [4, 9, 5, 7, 1, 0]])
def test_the_index_is_no_feature_and_whole_categories_are_levels(stored, index):
    frame = pd.DataFrame({"k": pd.Categorical([10, 2, 30] * 2), "y": [5, 0, 1] * 2}, index=index)
    found = tl.fit_table(stored(frame), "y").model.coefficients
    assert found == pytest.approx({"k=10": 5, "k=30": 1})


def test_a_stored_index_can_be_asked_for_and_is_copied_through(command, tmp_path):
    pd.DataFrame({"t": [1, 2, 4], "x": [0, 1, 0], "y": [2, 4, 8]}).set_index("t").to_parquet(
        tmp_path / "p"
    )
    assert "index, 't'" in tl.fit_table(tmp_path / "p", "y").notices[0]
    tl.fit_table(tmp_path / "p", "y", features="t").save(tmp_path / "m")
    assert command("predict", tmp_path / "m", tmp_path / "p").out.splitlines()[1] == "0,2,1,2"


@pytest.mark.parametrize("freq", ["D", "W", "M", "Q", "Y", "h"])
def test_a_period_is_the_date_it_starts(stored, freq):
    periods = pd.period_range("2024-01-01", periods=6, freq=freq)
    days = (periods.start_time - pd.Timestamp(0)) / pd.Timedelta(days=1)
    result = tl.fit_table(stored(pd.DataFrame({"p": periods, "y": 2 * days})), "y")
    assert result.predict({"p": ["1970-01-11"]}).prediction == pytest.approx([20], abs=1e-5)


def test_intervals_are_levels_in_their_order(stored):
    bins = pd.IntervalIndex.from_breaks([0, 5, 10, 20])[[2, 0, 1] * 2]
    result = tl.fit_table(stored(pd.DataFrame({"k": bins, "y": [7, 0, 1] * 2})), "y")
    assert result.fit.names == ["k=(5, 10]", "k=(10, 20]"]
    assert_allclose(result.fit.coef, [1, 7])


@pytest.mark.parametrize("form", [pd.DataFrame, dict, pa.table])
def test_the_bins_of_cut(write, form):
    frame = pd.DataFrame({"k": pd.cut([15, 1, 7] * 2, [0, 5, 10, 20]), "y": [7, 0, 1] * 2})
    result = tl.fit_table(form(frame), "y")
    assert result.fit.names == ["k=(5, 10]", "k=(10, 20]"]
    assert_allclose(result.predict(write(frame.to_csv())).prediction, frame.y, atol=1e-12)


def test_a_duration_is_a_number_of_days(stored):
    hours = np.array([-6, 1, 30, 50])
    data = stored(pd.DataFrame({"wait": pd.to_timedelta(hours, "h"), "y": hours}))
    for target, slope in ("y", 24), ("wait", 1 / 24):
        result = tl.fit_table(data, target)
        assert result.fit.coef == pytest.approx([slope])
        assert result.notices == ["'wait' holds durations, and counts in days."]


@pytest.mark.slow
def test_periods_in_a_process_that_has_not_met_pandas(tmp_path):
    frame = pd.DataFrame({"p": pd.period_range("2023-01", periods=3, freq="M"), "y": [0, 31, 59]})
    frame.assign(k=pd.interval_range(0, 1)[[0, 0, 0]]).to_parquet(tmp_path / "p")
    script = "import sys, torch_linreg as tl; print(*tl.fit_table(sys.argv[1], 'y').fit.coef)"
    found = subprocess.check_output([sys.executable, "-c", script, tmp_path / "p"])
    assert float(found) == pytest.approx(1)


@pytest.mark.parametrize("kind", [pl.String, pl.Binary, pl.Categorical, "runs"], ids=str)
def test_declared_gaps_in_any_layout_of_text(command, tmp_path, kind):
    cells = {"x": ["1", "2", "gap", "4", "5", "7"], "k": ["a", "b", "a", "gap", "a", "b"]}
    cells["y"] = [2, 7, 0, 13, 10, 17]
    if kind == "runs":
        frame = pa.table(cells | {name: pc.run_end_encode(cells[name]) for name in "xk"})
    else:
        frame = pl.DataFrame(cells).cast({"k": kind})
    result = tl.fit_table(frame, "y", na="gap")
    assert result.model.coefficients == pytest.approx({"x": 2, "k=b": 3, "k=(missing)": 5})
    assert_allclose(result.predict(frame).prediction, [2, 7, np.nan, 13, 10, 17])

    with pa.ipc.new_file(tmp_path / "data.feather", pa.table(frame).schema) as file:
        file.write_table(pa.table(frame))
    result.save(tmp_path / "m")
    lines = command("predict", tmp_path / "m", tmp_path / "data.feather").out.splitlines()
    assert lines[4].startswith("4,gap,13,1")
