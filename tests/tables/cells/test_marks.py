"""What is written for a missing number."""

import numpy as np
import pytest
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


def test_stars_with_no_numbers_are_levels(write):
    assert read(write("x,y\n*,1\n***,2\n**,3\n*,1\n"))[0] == ["x=**", "x=***"]


def test_a_mark_is_a_level_in_a_column_that_proves_to_be_text(write, blocks_of):
    blocks_of(2**12)
    text = "x,y\n" + "1,1\nNA,2\n" * 1000 + "a,3\n" * 2000
    assert read(write(text))[0] == ["x=a", "x=na"]


def test_a_spreadsheet_error_is_no_class(write):
    path = write("x,y\n1,a\n2,b\n3,#REF!\n4,a\n5,b\n")
    assert tl.fit_table(path, "y", cost="logistic").rows_used == 4
