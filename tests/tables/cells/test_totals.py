"""A row of totals is refused, and a row that only happens to add up is not."""

import itertools

import pytest

import torch_linreg as tl


def as_csv(columns):
    rows = zip(*columns.values(), strict=True)
    return "\n".join(",".join(map(str, row)) for row in [columns, *rows])


@pytest.mark.parametrize(
    "columns",
    [
        {"group": list("abababab"), "y": [0, 1, 0, 0, 0, 0, 1, 1]},
        {"group": list("abababab"), "y": [1, 2, 1, 3, 1, 2, 10, 4]},
        {"group": list("abababac"), "y": [0, 1, 0, 0, 1, 0, 0, 2]},
        {"x": [1, 0, 0, 0, 0, 0, 1, 0], "y": [0, 1, 0, 0, 0, 0, 1, 1]},
        {"x": [1, -1, 1, -1, 1, -1, 1, 1], "y": [1, 1, -1, -1, 1, -1, 1, 1]},
    ],
)
def test_a_sum_by_chance_is_data(write, columns):
    assert tl.fit_table(write(as_csv(columns)), "y").rows_used == 8


def test_no_column_of_flags_has_a_total(write):
    for y in itertools.product([0, 1], repeat=5):
        path = write(as_csv({"y": [0, 1, *y]}))
        assert tl.fit_table(path, formula="y ~ 1").rows_used == 7


@pytest.mark.parametrize(
    "columns",
    [
        {"group": [*"ababab", "Nation"], "y": [3, 5, 2, 8, 1, 4, 23]},
        {"group": ["", *"babab", ""], "y": [3, 5, 2, 8, 1, 4, 23]},
        {"x": [3, 5, 2, 8, 1, 4, 23], "y": [0, 0, 7, 0, 0, 0, 7]},
        {"group": list("abababa"), "x": [3, 5, 2, 8, 1, 4, 23], "y": [1, 0, 1, 1, 0, 1, 4]},
    ],
)
def test_a_total_is_refused(write, columns):
    with pytest.raises(tl.InputError, match=r"row 8.*sum of the rows above"):
        tl.fit_table(write(as_csv(columns)), "y")
