"""pandas objects are paired by position only where their indexes do not say otherwise."""

import pandas as pd
import pytest

import torch_linreg as tl

x = pd.Series([3.0, 1, 4, 2])
CALLS = {
    "fit": lambda a, b: tl.fit(a.to_frame(), b),
    "weights": lambda a, b: tl.fit(a.to_numpy(), a, weights=b),
    "batch": lambda a, b: tl.fit([(a, b)]),
    "interval": lambda a, b: tl.fit(*tl.load_houses()).prediction_interval(a, weights=b),
    "train": lambda a, b: tl.train(tl.LinearModel(1), a, b, lr=0.01, epochs=1),
    "cost": tl.cost,
    "formula": lambda a, b: tl.analytic_gradients(tl.LinearModel(1), a, b),
    "estimator": lambda a, b: tl.LinearRegressor().fit(a.to_frame(), b),
    "sample_weight": lambda a, b: tl.LinearRegressor().fit(a.to_frame(), a, b),
    "score": lambda a, b: tl.LinearRegressor().fit(a.to_frame(), a).score(a.to_frame(), b),
    "dict": lambda a, b: tl.fit_table({"x": a, "y": b}, "y"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_indexes_in_different_orders_are_refused(call):
    with pytest.raises(tl.InputError, match=r"index of .*row 0 is labelled 1 in one and 0"):
        call(x.sort_values(), 2 * x + 1)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (list("abcd"), list("abdc")),
        ([0, 2, 3, 4], [0, 1, 3, 4]),
        ([0, 2, 3, 4], range(4)),
        (pd.date_range("2024", periods=4), pd.date_range("2024", periods=4)[::-1]),
        (pd.MultiIndex.from_product([[1, 2], [3, 4]]), [(1, 3), (2, 3), (1, 4), (2, 4)]),
    ],
)
def test_any_kind_of_index(one, other):
    with pytest.raises(tl.InputError, match="index"):
        tl.fit(x.set_axis(one), x.set_axis(other))


@pytest.mark.parametrize(
    ("one", "other"),
    [([7, 7, 1, 0], [7, 7, 1, 0]), ([9, 0, 5, 2], range(4)), (list("abcd"), [4, 5, 6, 7])],
)
def test_indexes_that_agree_or_say_nothing_pair_by_position(one, other):
    assert tl.fit(x.set_axis(one), (2 * x + 1).set_axis(other)).coef == pytest.approx([2])


def test_the_columns_of_a_dict_must_agree_even_with_row_numbers():
    with pytest.raises(tl.InputError, match="index of 'x'"):
        tl.fit_table({"x": x[1:], "y": x[:-1]}, "y")
