"""What is written for a missing number."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reading import read

import torch_linreg as tl

MARKS = [
    "***",
    "*",
    ":",
    ": ",
    ": c",
    "..",
    "...",
    "…",
    "--",
    "#DIV/0!",
    "#NAME?",
    "#WERT!",
    "Err:502",
]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("at", [0, 1, 3])
@pytest.mark.parametrize("form", ["{}", " {} ", "${}", "1970-01-0{}"])
def test_a_mark_is_missing(write, mark, at, form):
    rows = [f"{form.format(x)},{x}\n" for x in (2, 3, 4)]
    rows.insert(at, f"{mark},9\n")
    values = read(write("x,y\n" + "".join(rows)))[1]
    assert np.add(values, [form.startswith("1970"), 0]).tolist() == [[2, 2], [3, 3], [4, 4]]


def test_the_example_of_a_date_is_no_mark(write):
    result = tl.fit_table(write("x,y\n..,1\n13/01/2024,2\n14/01/2024,4\n"), "y")
    assert "'13/01/2024' is 2024-01-13" in result.notices[0]


def test_stars_with_no_numbers_are_levels(write):
    assert read(write("x,y\n*,1\n***,2\n**,3\n*,1\n"))[0] == ["x=**", "x=***"]


def test_a_mark_is_a_level_in_a_column_that_proves_to_be_text(write, blocks_of):
    blocks_of(2**12)
    text = "x,y\n" + "1,1\nNA,2\n" * 1000 + "a,3\n" * 2000
    assert read(write(text))[0] == ["x=a", "x=na"]


def test_a_spreadsheet_error_is_no_class(write):
    path = write("x,y\n1,a\n2,b\n3,#REF!\n4,a\n5,b\n")
    assert tl.fit_table(path, "y", cost="logistic").rows_used == 4


@pytest.mark.parametrize(
    ("cell", "na"),
    [
        ("gone", "GONE"),
        ("-9", -9),
        ("-9.00", "-9"),
        ("-9,0", -9),
        ("-9,9", "-9,90"),
        ("-9e0", [8, -9.0]),
        ("0", "X=0"),
        ("a=b", "x=a=b"),
    ],
)
def test_any_value_can_be_declared_missing(write, tmp_path, cell, na):
    result = tl.fit_table(path := write(f"x;y\n{cell};7\n1;0\n2;2\n3;4\n"), "y", na=na)
    assert (result.rows_used, result.model.coefficients) == (3, {"x": pytest.approx(2)})
    result.save(tmp_path / "model")
    assert_allclose(
        tl.load(tmp_path / "model").predict(path).prediction, [np.nan, 0, 2, 4], atol=1e-9
    )


def test_a_declared_value_is_the_missing_level_and_is_written_back(command, write, tmp_path):
    path, model = write("k,y\na,1\nn/k,2\n,2\na,1\nb,-9\n"), tmp_path / "model"
    fitted = command("fit", path, "--target", "y", "--na", "n/k", "--na", "y=-9", "--out", model)
    assert "k=(missing)" in fitted.out
    assert command("predict", model, write("k\nn/k\n")).out.splitlines()[1] == "n/k,2"


def test_a_declared_value_may_also_name_a_column(write):
    path = write("unknown,y\n1,2\n2,4\nunknown,5\n3,6\n")
    assert tl.fit_table(path, "y", na="unknown").model.coefficients == {"unknown": pytest.approx(2)}


def test_a_declared_column_must_exist():
    with pytest.raises(tl.InputError, match="Did you mean 'age'"):
        tl.fit_table({"age": [1, 2], "y": [1, 2]}, "y", na="agee=0")


def with_code(rest, code, times=2):
    x = np.r_[rest, [code] * times]
    return pd.DataFrame({"x": x, "y": np.r_[2 * np.asarray(rest), [1] * times]})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "code"),
    [
        (range(1, 5), -200),
        (range(2, 1500), -200),
        (range(-5, 2000), -999),
        (range(18, 90), 999),
        (range(18, 90), -1),
        (range(21), 99),
        (range(1, 6), -9),
        (np.linspace(0.1, 2, 30), -0.99),
        (np.linspace(300, 400, 30), -99.99),
        (range(50), 1e20),
        (range(750), -9900),
        (range(2, 24), -999.25),
    ],
)
@pytest.mark.parametrize("form", ["csv", "comma", "frame", "float32", "streamed"])
def test_a_code_stops_the_fit_and_both_ways_on_work(tmp_path, limits, rest, code, form):
    frame = data = with_code(list(rest), code).astype("f4" if form == "float32" else "f8")
    if form in ("csv", "comma"):
        style = {"sep": ";", "decimal": ","} if form == "comma" else {}
        frame.to_csv(data := tmp_path / "a", index=False, float_format="%.8g", **style)
    elif form == "streamed":
        limits(stored_cells=0)
        frame.to_parquet(data := tmp_path / "a")
    with pytest.raises(tl.InputError, match=r"'x': .* is in 2 rows.*code") as raised:
        tl.fit_table(data, "y")
    na, not_na = re.search(r" na='(.*?)'.* not_na='(.*?)'", str(raised.value)).groups()
    assert tl.fit_table(data, "y", na=na).model.coefficients == {"x": pytest.approx(2)}
    kept = tl.fit_table(data, "y", not_na=not_na)
    assert np.isfinite(kept.predict(data).prediction).sum() == kept.rows_used == len(frame)


@pytest.mark.parametrize(
    ("rest", "value", "times"),
    [
        (range(500, 600), 0, 50),
        (range(0, 99_000, 1000), 99_999, 50),
        (range(100), 5000, 3),
        (range(5), -999, 1),
        (range(-150, 150), -200, 3),
        (range(-8, 30), -9, 3),
        ([0, 1, 0, 1], -1, 5),
        ([1, 1], -1, 5),
        ([92, 95], 99, 5),
        ([0, 100, 200], -100, 5),
    ],
)
def test_zeros_caps_and_real_extremes_do_not(rest, value, times):
    frame = with_code(list(rest), value, times)
    assert tl.fit_table(frame, "y").rows_used == len(frame)


def test_only_a_used_column_of_bare_numbers_is_looked_at():
    frame = with_code(range(9), 999).assign(z=lambda rows: rows.y)
    for options in {"drop": "x"}, {"categorical": "x"}:
        assert tl.fit_table(frame, "y", **options).rows_used == 11
    assert tl.fit_table(frame.assign(x=frame.x.map("${}".format)), "y").rows_used == 11


def test_codes_are_counted_across_blocks_and_all_named(command, write, blocks_of):
    blocks_of(2**12)
    rows = [f"{at % 50},{at % 7}\n" for at in range(3000)]
    rows[5] = rows[2500] = "-999,99\n"
    path = write("x,y\n" + "".join(rows))
    advice = re.search("Give (.*) to read", command("fit", path, "--target", "y").err)[1]
    outcome = command("fit", path, "--target", "y", "--json", *shlex.split(advice))
    assert outcome.json["rows_used"] == 2998


def test_a_code_stops_a_prediction_unless_the_fit_had_such_values():
    rows = {"x": [1, 2, 999, 999]}
    with pytest.raises(tl.InputError, match="999 is in 2 rows"):
        tl.fit_table({"x": [1, 5, 9], "y": [2, 10, 18]}, "y").predict(rows)
    wide = tl.fit_table({"x": [1, 500, 900], "y": [2, 1000, 1800]}, "y")
    assert_allclose(wide.predict(rows).prediction, [2, 4, 1998, 1998])
