"""Each problem of `solve` is the problem that `fit` solves."""

import pickle

import numpy as np
import pytest
import torch
from batches import COSTS, agrees_with_fit, data
from second_device import pretend
from torch.nn import functional as F

import torch_linreg as tl
from torch_linreg import costs


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("l2", [0.0, 0.05])
@pytest.mark.parametrize("intercept", [True, False])
def test_every_cost_agrees_with_fit(name, l2, intercept, device):
    X, y, weights = (each.to(device) for each in data(name, 3, 80, 4))
    agrees_with_fit(X, y, cost=COSTS[name], l2=l2, intercept=intercept)
    agrees_with_fit(X, y, cost=COSTS[name], l2=l2, intercept=intercept, weights=weights)


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("l2", [0.0, 0.05])
def test_offsets_and_units_cost_no_digits(name, l2):
    X, y, _ = data(name, 2, 80, 4)
    X = (X + torch.tensor([1e7, 0, -3e4, 10])) * torch.tensor([1, 1e-7, 1e5, 1e9])
    agrees_with_fit(X, y, cost=COSTS[name], l2=l2)


@pytest.mark.parametrize("name", ["squares", "huber", "own scale"])
@pytest.mark.parametrize(("offset", "unit"), [(1e9, 1.0), (0.0, 1e-9), (0.0, 1e9)])
def test_nor_do_those_of_the_target(name, offset, unit):
    X, y, _ = data(name, 2, 80, 4)
    cost = costs.huber(0.7 * unit) if name == "huber" else COSTS[name]
    agrees_with_fit(X, y * unit + offset, cost=cost)


@pytest.mark.parametrize("unit", [1e-200, 1e-160, 1e200])
def test_columns_whose_squares_are_out_of_range(unit):
    X, y, _ = data("squares", 2, 30, 3)
    agrees_with_fit(X * unit, y)


@pytest.mark.parametrize("name", ["squares", "logistic"])
@pytest.mark.parametrize("degree", [4, 6, 7])
def test_ill_conditioned_columns(name, degree):
    X, y, _ = data(name, 3, 200, 1)
    agrees_with_fit(X.sigmoid() ** torch.arange(1, degree + 1), y, cost=name, rtol=1e-8)


@pytest.mark.parametrize("name", ["squares", "logistic", "poisson", "own scale", "log cosh"])
@pytest.mark.parametrize("l2", [0.0, [0.1, 0, 2], [[0.1], [3.0]], [[0.1, 0, 2], [0, 1, 1]]])
def test_several_targets(name, l2):
    X, y, weights = data(name, 3, 60, 3)
    y = torch.stack([y, y.roll(1, 0)], dim=-1)
    agrees_with_fit(X, y, cost=COSTS[name], l2=l2, weights=weights)


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("l2", [0.1, np.linspace(0.01, 1, 40), np.r_[0, np.ones(39)]])
def test_more_columns_than_rows(name, l2):
    X, y, weights = data(name, 2, 18, 40)
    agrees_with_fit(X + 100, y, cost=COSTS[name], l2=l2, weights=weights)


def test_more_columns_than_rows_with_no_penalty():
    X, y, weights = data("squares", 3, 10, 25)
    X = X * torch.logspace(-3, 3, 25) + 5
    agrees_with_fit(X, y, weights=weights)
    agrees_with_fit(X, y, intercept=False)


def test_a_head_on_thousands_of_features_needs_no_large_hessian():
    X, y, _ = data("softmax", 2, 25, 5000)
    found = tl.solve(X, y, cost="softmax", l2=0.1)
    slopes = (found.predict(X) - F.one_hot(y)) / 25
    assert (slopes.mT @ X + 0.1 * found.coef).abs().max() < 1e-13
    assert slopes.sum(dim=1).abs().max() < 1e-13


@pytest.mark.parametrize("name", COSTS)
def test_dependent_columns_in_some_problems_get_the_least_norm(name):
    X, y, _ = data(name, 4, 80, 4)
    X[1, :, 3] = 1.8 * X[1, :, 0] + 32
    X[2, :, 1] = 0.1
    X[3, :, 2] = 0
    found = agrees_with_fit(X, y, cost=COSTS[name])
    assert not found.coef[2, ..., 1].any()


def test_a_dependency_that_float32_has_rounded_is_one():
    X, y, _ = data("squares", 2, 80, 3)
    X = X.float()
    X[1, :, 2] = 1.8 * X[1, :, 0] + 32
    agrees_with_fit(X, y, rtol=1e-5)


def test_one_row_and_no_columns():
    found = tl.solve(torch.tensor([[2.0, 3.0]]), torch.tensor([5.0]))
    assert (found.coef.tolist(), found.intercept.item()) == ([0, 0], 5)
    assert tl.solve(torch.empty(4, 0), torch.arange(4.0)).intercept == 1.5


@pytest.mark.parametrize("cost", ["squares", "huber", "huber:1", COSTS["log cosh"]])
def test_an_exact_fit(cost):
    X = data("squares", 2, 30, 3)[0]
    found = tl.solve(X, X @ torch.tensor([1.0, 2, 3]).double() + 4, cost=cost)
    torch.testing.assert_close(found.coef, X.new_tensor([[1, 2, 3]] * 2), rtol=1e-12, atol=0)


@pytest.mark.parametrize("cost", ["huber", "huber:0.01", "huber:1"])
def test_huber_with_outliers_that_are_far_away(cost):
    X, y, _ = data("squares", 3, 101, 3)
    y[:, ::10] += 1e6
    agrees_with_fit(X, y, cost=cost)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_poisson_at_any_rate(unit):
    X, y, _ = data("poisson", 3, 100, 3)
    agrees_with_fit(X, y * unit, cost="poisson")


def test_separated_classes_under_a_faint_penalty():
    X = data("logistic", 3, 50, 3)[0]
    agrees_with_fit(X, X[..., 0] > 0, cost="logistic", l2=1e-9, rtol=1e-8)


def test_softmax_takes_any_labels_or_shares():
    X, y, _ = data("softmax", 2, 80, 3)
    assert agrees_with_fit(X, 5 * y - 2, cost="softmax").classes == (-2, 3, 8)
    agrees_with_fit(X, F.one_hot(y) * 0.7 + 0.1, cost="softmax")


def test_a_cost_that_takes_an_exposure_as_a_column_of_y():
    def cost(h, y):
        return (y[:, 1] * h[:, 0].exp() - y[:, 0] * h[:, 0]).mean()

    X, y, exposure = data("poisson", 2, 80, 3)
    agrees_with_fit(X, torch.stack([y, exposure], dim=-1), cost=cost, l2=0.1)


def test_a_cost_that_is_not_finite_at_zero():
    X, y, _ = data("poisson", 2, 80, 2)
    agrees_with_fit(X, y + 20, cost=lambda h, y: (h - y * h.log()).mean())


# Leading axes


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("padding", [0.0, -100.0, 1e200, torch.nan])
def test_rows_of_weight_zero_are_absent(name, padding):
    X, y, _ = data(name, 3, 90, 3)
    present = torch.arange(90) < torch.tensor([[60], [90], [75]])
    X = X.masked_fill(~present[..., None], padding).requires_grad_()
    y = y.masked_fill(~present, padding if y.is_floating_point() else -100)
    found = tl.solve(X, y, cost=COSTS[name], weights=present)
    (gradient,) = torch.autograd.grad(found.coef.square().sum(), X)
    assert not gradient[~present].any()

    rows = X[0, :60].detach().requires_grad_()
    alone = tl.solve(rows, y[0, :60], cost=COSTS[name])
    torch.testing.assert_close(found.coef[0], alone.coef, rtol=1e-10, atol=1e-13)
    (expected,) = torch.autograd.grad(alone.coef.square().sum(), rows)
    torch.testing.assert_close(gradient[0, :60], expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("name", ["squares", "logistic", "softmax", "own scale", "log cosh"])
@pytest.mark.parametrize("at_once", [1, 2000, 2**20])
def test_every_input_may_bring_an_axis(name, at_once, limits):
    limits(solved_at_once=at_once)
    X, y, weights = data(name, 2, 60, 3)
    l2 = torch.tensor([0.0, 0.1, 1.0], dtype=torch.float64)
    shaped = l2.view(3, 1, 1, 1, *[1] * (1 + (name == "softmax")))
    cost = COSTS[name]
    found = tl.solve(X[:, None, None], y[:, None], cost=cost, l2=shaped, weights=weights)
    assert found.intercept.shape[:4] == (3, 2, 2, 2)
    for a, b, c, d in (0, 1, 0, 1), (2, 0, 1, 1), (1, 1, 1, 0):
        expected = tl.fit(X[b], y[c], cost=cost, l2=l2[a], weights=weights[d])
        np.testing.assert_allclose(found.coef[a, b, c, d], expected.coef, rtol=1e-9, atol=1e-12)
        predicted = found.predict(X[0])[a, b, c, d]
        np.testing.assert_allclose(predicted, expected.predict(X[0]), rtol=1e-9)


def test_rolling_windows():
    (X,), (y,), _ = data("squares", 1, 300, 2)
    agrees_with_fit(X.unfold(0, 280, 1).mT, y.unfold(0, 280, 1))


def test_many_targets_of_one_x_on_any_axes():
    X, y, weights = data("squares", 12, 30, 3)
    y = y.view(2, 1, 3, 2, 30).mT
    X = X[:4, None]
    found = tl.solve(X, y, weights=weights[0], l2=0.1).coef
    expected = tl.solve(X.expand(2, 4, 3, 30, 3), y, weights=weights[0], l2=0.1).coef
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-15)


def test_huber_finds_its_scale_in_the_small_groups_of_a_panel(reference):
    import pandas as pd

    table = pd.read_csv(reference("studies/nlswork.csv.gz")).dropna(subset=["age", "tenure"])
    for worker, l2 in (7, 0.0), (138, 1e-3), (286, 1e-3), (161, 1e-3):
        rows = table[table.idcode == worker]
        X = torch.tensor(rows[["age", "year", "tenure"]].to_numpy(float))
        agrees_with_fit(X[None], torch.tensor(rows.ln_wage.to_numpy())[None], cost="huber", l2=l2)


def test_a_class_of_next_to_no_weight():
    X, y, _ = data("logistic", 2, 40, 2)
    agrees_with_fit(X, y, weights=1e-87**y, cost="logistic", l2=0.01)


def test_y_is_flat_or_has_targets_by_where_its_rows_are():
    def shape(X, y):
        return tuple(tl.solve(torch.randn(X), torch.randn(y)).coef.shape)

    assert shape((9, 2), (9, 4)) == shape((9, 2), (4, 9)) == (4, 2)
    assert shape((3, 9, 2), (9,)) == shape((3, 9, 2), (3, 9)) == (3, 2)
    assert shape((3, 9, 2), (9, 4)) == shape((3, 9, 2), (3, 9, 4)) == (3, 4, 2)
    assert shape((9, 9, 2), (9, 9)) == (9, 2)
    assert shape((9,), (9,)) == (1,)
    X, y = torch.randn(9, 2).double(), torch.randn(9, 9).double()
    np.testing.assert_allclose(tl.solve(X, y).coef, tl.fit(X, y).coef, rtol=1e-9)


# Types and devices


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_results_have_the_type_of_x_and_all_its_digits(name, dtype):
    X, y, _ = data(name, 2, 80, 3)
    X = (X + 3).to(dtype)
    with torch.autocast("cpu"):
        found = tl.solve(X, y, cost=COSTS[name], l2=0.01)
        assert found.coef.dtype == found.intercept.dtype == found.predict(X).dtype == dtype
    exact = tl.solve(X.double(), y, cost=COSTS[name], l2=0.01)
    torch.testing.assert_close(
        found.coef, exact.coef.to(dtype), rtol=torch.finfo(dtype).eps, atol=0
    )


def test_whole_numbers_lists_and_arrays():
    found = tl.solve([[1], [2], [3]], np.array([3, 5, 7]))
    torch.testing.assert_close(found.predict([0, 4]), torch.tensor([1, 9], dtype=torch.float64))


def test_times_in_whole_seconds():
    seconds = torch.arange(100) + 1_700_000_000
    found = tl.solve(seconds, torch.arange(100.0)).predict(seconds)
    torch.testing.assert_close(found, torch.arange(100.0).double(), rtol=0, atol=1e-6)


def test_coefficients_that_the_type_cannot_hold():
    X, y, _ = data("squares", 3, 30, 2)
    y[1] *= 1e7
    with pytest.raises(tl.InputError, match=r"too large for torch.float16 in problem 1\."):
        tl.solve(X.half(), y)


@pytest.mark.parametrize("name", COSTS)
def test_a_device_with_no_float64(name):
    X, y, weights = (t.float() if t.is_floating_point() else t for t in data(name, 2, 60, 3))
    expected = tl.solve(X, y, cost=COSTS[name], weights=weights)
    with pretend("mps"):
        X, y, weights = (each.to("mps") for each in (X, y, weights))
        found = tl.solve(X, y, cost=COSTS[name], weights=weights)
        assert found.coef.device == found.intercept.device == found.predict(X).device == X.device
        assert torch.equal(found.coef.cpu(), expected.coef)


@pytest.mark.parametrize("name", COSTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_with_autograd_off(name, mode):
    expected = tl.solve(*data(name, 2, 60, 3)[:2], cost=COSTS[name]).coef
    with mode():
        X, y, weights = data(name, 2, 60, 3)
        found = tl.solve(X, y, cost=COSTS[name], weights=0 * weights + 1).coef
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-13)


def test_inputs_and_the_random_state_are_left_alone():
    given = data("log cosh", 2, 60, 3)
    copies = [each.clone() for each in given]
    state = torch.get_rng_state()
    tl.solve(given[0], given[1], cost=COSTS["log cosh"], weights=given[2])
    assert all(map(torch.equal, [*given, torch.get_rng_state()], [*copies, state]))


@pytest.mark.parametrize("name", ["softmax", "log cosh"])
def test_a_result_can_be_pickled(name):
    X, y, _ = data(name, 2, 60, 3)
    found = tl.solve(X, y, cost=COSTS[name])
    assert torch.equal(pickle.loads(pickle.dumps(found)).predict(X), found.predict(X))


# What is refused


@pytest.mark.parametrize(
    "cost",
    [
        costs.quantile(0.5),
        "quantile:0.9",
        F.l1_loss,
        lambda h, y: (1 - y.sign() * h).relu().mean(),
        lambda h, y: ((h - y).abs() / 100 + (h - y) ** 2).mean(),
        lambda h, y: (h.exp() - y * h + (h - y).abs()).mean(),
        lambda h, y: ((h - y).abs() - 0.3).relu().mean(),
    ],
)
def test_a_kink_is_refused(cost):
    with pytest.raises(tl.InputError, match=r"has a kink.*Use fit"):
        tl.solve(*data("squares", 2, 60, 3)[:2], cost=cost)


@pytest.mark.parametrize(
    "cost",
    [
        F.smooth_l1_loss,
        torch.nn.HuberLoss(delta=0.01),
        lambda h, y: (1 - y.sign() * h).relu().square().mean(),
        lambda h, y: (h - y).pow(4).mean(),
    ],
)
def test_a_jump_in_the_curvature_is_no_kink(cost):
    agrees_with_fit(*data("squares", 2, 60, 3)[:2], cost=cost)


@pytest.mark.parametrize(
    ("cost", "words"),
    [
        (lambda h, y: (h - y).square().sum(), "not a mean"),
        (lambda h, y: (h - y).square().log1p().mean(), "not convex"),
        (lambda h, y: (torch.ones(60) * (h - y) ** 2).mean(), "failed on"),
        (lambda h, y: ((h - y)[h > y] ** 2).sum() / len(h), "torch.where"),
    ],
)
def test_a_cost_that_cannot_be_used(cost, words):
    with pytest.raises(tl.InputError, match=words):
        tl.solve(*data("squares", 2, 60, 3)[:2], cost=cost)


@pytest.mark.parametrize("cost", ["logistic", "softmax", F.binary_cross_entropy_with_logits])
@pytest.mark.parametrize("how", ["wholly", "by a flag", "one class"])
def test_a_problem_with_no_minimum_is_named(cost, how, limits):
    limits(solved_at_once=1000)
    X, y, _ = data("logistic", 6, 80, 3)
    if how == "wholly":
        y[4] = X[4, :, 0] > 0
    elif how == "one class":
        y[4] = 0
    else:
        X[4] = X[4] > 0.8
        y[4, X[4, :, 1] == 1] = 1
    with pytest.raises(tl.NoMinimumError, match=r"no minimum in problem 4: .*l2"):
        tl.solve(X, y, cost=cost)
    with pytest.raises(tl.NoMinimumError, match=r"in problem \(1, 1\): ") as caught:
        tl.solve(X.view(2, 3, 80, 3), y.view(2, 3, 80), cost=cost)
    assert caught.value.problems.tolist() == [[False] * 3, [False, True, False]]


def test_no_penalty_mends_a_missing_class():
    X, y, _ = data("softmax", 2, 30, 2)
    y[1] %= 2
    with pytest.raises(tl.NoMinimumError, match=r"in problem 1: .*intercept=False"):
        tl.solve(X, y, cost="softmax", l2=1.0)
    assert tl.solve(X, y, cost="softmax", l2=1.0, intercept=False).coef.shape == (2, 3, 2)


@pytest.mark.parametrize("intercept", [True, False])
def test_a_group_that_counts_only_zeros(intercept):
    X = torch.tensor([[1.0, 0], [1, 0], [0, 1], [0, 1]])
    y = torch.tensor([[2.0, 3, 0, 1], [2, 3, 0, 0], [0, 0, 0, 0]])
    with pytest.raises(tl.NoMinimumError, match="in problems 1, 2: "):
        tl.solve(X, y, cost="poisson", intercept=intercept)


def test_a_flat_minimum_is_named():
    X = torch.tensor([0.0, 0, 0, 1, 1])
    y = torch.tensor([[0, 0.1, 0.2, 1, 1.1], [0, 0.1, 0.2, -50, 60]])
    with pytest.raises(tl.ConvergenceError, match=r"no single smooth minimum in problem 1.*fit"):
        tl.solve(X, y, cost="huber:1")


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("X", torch.nan, "X has NaN in problem 2, first at row 7, column 0"),
        ("X", torch.inf, "X has inf in problem 2, first at row 7"),
        ("y", torch.nan, "y has NaN in problem 2, first at row 7 "),
        ("y", 2.0, "y has 2 in problem 2.*from 0 to 1"),
        ("weights", -1.0, "weights has -1 in problem 2"),
        ("weights", torch.nan, "weights has NaN in problem 2"),
    ],
)
def test_a_bad_value_is_located(name, value, words):
    given = dict(zip(["X", "y", "weights"], data("logistic", 4, 60, 3), strict=True))
    given[name][2, 7] = value
    with pytest.raises(tl.InputError, match=words):
        tl.solve(**given, cost="logistic")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y": torch.ones(4, 59)}, r"60 rows, but y has shape \(4, 59\)"),
        ({"y": torch.ones(5, 60)}, r"do not broadcast: X has \(4,\), y has \(5,\)"),
        ({"X": torch.ones(4, 0, 3)}, "at least one row"),
        ({"weights": torch.ones(4)}, "weights has shape"),
        ({"weights": torch.arange(4)[:, None].expand(4, 60)}, "All weights are zero in problem 0"),
        ({"l2": torch.ones(4)}, r"give l2\[..., None\]"),
        ({"l2": -1}, "l2 has -1"),
        ({"l2": torch.nan}, "l2 has nan"),
        ({"l2": "cv"}, "use fit"),
        ({"cost": "softmax"}, "whole numbers"),
        ({"cost": "softmax", "y": torch.zeros(60)}, "only one class"),
        ({"cost": "softmax", "y": torch.ones(60, 2)}, "add up to 1"),
        ({"cost": "softmax", "y": torch.arange(60) % 4, "l2": torch.ones(4, 1)}, "all of y"),
        ({"cost": "softmax", "X": torch.ones(200, 200), "y": torch.arange(200)}, "limit is"),
    ],
)
def test_bad_input_is_explained(change, words):
    X, y, _ = data("squares", 4, 60, 3)
    with pytest.raises(tl.InputError, match=words):
        tl.solve(**{"X": X, "y": y} | change)


@pytest.mark.parametrize("shape", [(5, 2), (3,), (2, 5, 3)])
def test_new_rows_must_have_the_columns_and_the_axes(shape):
    found = tl.solve(*data("squares", 4, 60, 3)[:2])
    with pytest.raises(tl.InputError, match=r"\(..., rows, 3\).*against \(4,\)"):
        found.predict(torch.ones(shape))
