"""A user's own cost: smooth, kinked, with several outputs, or not fit to be minimised."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from peers import by_linear_program, dataset, errors, estimates, made_for
from scipy.optimize import linprog, root
from scipy.stats import norm
from sklearn.svm import SVC

import torch_linreg as tl


def test_a_gamma_cost_with_weights_gets_sandwich_errors(rng, device):
    (X, y), weights = dataset("scotland"), rng.uniform(0.1, 3, 32)
    family = sm.families.Gamma(sm.families.links.Log())
    exact = sm.GLM(y, sm.add_constant(X), family, var_weights=weights)
    exact = exact.fit(exact.fit(tol=1e-14).params, method="newton", cov_type="HC0")
    result = tl.fit(
        X, y, cost=lambda h, y: (y * (-h).exp() + h).mean(), weights=weights, device=device
    )
    assert_allclose(estimates(result), exact.params, rtol=1e-8)
    assert_allclose(errors(result), exact.bse, rtol=1e-6)
    h = result.predict(X)
    mean_cost = np.average(y * np.exp(-h) + h, weights=weights)
    assert result.history.final_cost == pytest.approx(mean_cost, rel=1e-13)


@pytest.mark.parametrize("shape", [(300,), (300, 1), (300, 2)])
def test_it_sees_the_shapes_that_train_gives(rng, shape):
    X, y = rng.normal(size=(300, 3)), rng.normal(size=shape)

    def cost(prediction, y):
        assert prediction.shape == y.shape
        assert y.ndim == len(shape)
        return prediction.sub_(y).square().mean() / 2

    assert_allclose(tl.fit(X, y, cost=cost, l2=0.5).coef, tl.fit(X, y, l2=0.5).coef, rtol=1e-10)


def test_a_cost_that_overflows_until_the_residuals_are_small(rng):
    X = rng.normal(size=(200, 2))
    y, A = X @ [3000, -2000] + rng.exponential(size=200), np.c_[np.ones(200), X]
    result = tl.fit(X, y, cost=lambda h, y: (h - y).cosh().log().mean())
    exact = root(lambda theta: A.T @ np.tanh(A @ theta - y), [1, 3000, -2000], tol=1e-15).x
    assert_allclose(estimates(result), exact, rtol=1e-9)


def test_a_cost_with_a_domain(rng):
    X, y = made_for("poisson", rng)
    with pytest.warns(sm.tools.sm_exceptions.DomainWarning):
        exact = sm.GLM(y + 5, sm.add_constant(X), sm.families.Poisson(sm.families.links.Identity()))
    result = tl.fit(X, y + 5, cost=lambda h, y: (h - y * h.log()).mean())
    assert_allclose(
        estimates(result), exact.fit(exact.fit().params, method="newton").params, rtol=1e-8
    )


def test_a_start_near_the_edge_of_the_domain():
    X, y = dataset("engel")
    h = tl.fit(X, y, cost=lambda h, y: (y * h - h.log()).mean()).predict(X)
    A = sm.add_constant(X).T
    assert h.min() > 0
    assert_allclose(A @ (1 / h), A @ y, rtol=1e-12)  # the gradient is zero


@pytest.mark.slow
def test_a_kink_is_minimised_exactly_and_has_no_errors(device):
    X, y = dataset("engel")
    result = tl.fit(
        X, y, cost=lambda h, y: torch.where(y > h, 9 * (y - h), h - y).mean(), device=device
    )
    assert_allclose(estimates(result), by_linear_program(X, y, 0.9), rtol=1e-9)
    assert np.isnan(result.stderr).all()
    assert "kink" in result.notes[0]


def test_the_hinge_gives_a_support_vector_machine(rng):
    X = rng.normal(size=(80, 2))
    y = np.sign(X[:, 0] + rng.normal(size=80))
    result = tl.fit(X, y, cost=lambda h, y: F.relu(1 - y * h).mean(), l2=0.1)
    assert_allclose(
        result.coef, SVC(kernel="linear", C=1 / 8, tol=1e-12).fit(X, y).coef_[0], rtol=1e-6
    )


def test_a_bend_far_narrower_than_the_residuals(rng):
    X, y = made_for("huber", rng)
    result, A = tl.fit(X, y * 1e4, cost=F.huber_loss), np.c_[np.ones(300), X]
    assert abs(A.T @ np.clip(result.predict(X) - y * 1e4, -1, 1) / abs(A).sum(axis=0)).max() < 1e-9


@pytest.mark.parametrize("as_indicators", [True, False])
def test_outputs_that_the_cost_ties_together(rng, as_indicators):
    X, y = made_for("softmax", rng)
    result, built_in = (
        tl.fit(X, np.eye(3)[y] if as_indicators else y, cost=F.cross_entropy),
        tl.fit(X, y, cost="softmax"),
    )
    assert_allclose(result.coef - result.coef[0], built_in.coef, rtol=1e-8)


def test_an_exposure_in_a_column_of_y(rng):
    (X, y), years = made_for("poisson", rng), rng.uniform(1, 3, 300)

    def cost(h, y):
        return (y[:, 1] * h[:, 0].exp() - y[:, 0] * h[:, 0]).mean()

    exact = sm.GLM(y, sm.add_constant(X), sm.families.Poisson(), exposure=years).fit(
        tol=1e-14, cov_type="HC0"
    )
    table = tl.fit(X, np.c_[y, years], cost=cost).inference()
    assert_allclose(table.estimate[0], exact.params, rtol=1e-9)
    assert_allclose(table.stderr[0], exact.bse, rtol=1e-6)


REFUSED = {
    "cauchy": (lambda h, y: torch.log1p((h - y) ** 2).mean(), "not convex"),
    "capped": (lambda h, y: ((h - y) ** 2).clamp(max=1).mean(), "not convex"),
    "sigmoid": (lambda h, y: ((h.sigmoid() - y) ** 2).mean(), "not convex"),
    "sum": (lambda h, y: ((h - y) ** 2).sum(), "not a mean"),
    "root": (lambda h, y: ((h - y) ** 2).mean().sqrt(), "not a mean"),
    "variance": (lambda h, y: (h - y).var(), "not a mean"),
    "each row": (lambda h, y: (h - y) ** 2, "one number"),
    "a float": (lambda h, y: 1.0, "one number"),
    "detached": (lambda h, y: (h > y).double().mean(), "no gradient"),
    "all rows": (lambda h, y: (torch.ones(300) * (h - y) ** 2).mean(), "column of y"),
    "domain": (lambda h, y: (h - (y - 5).log()).square().mean(), "domain"),
    "linear": (lambda h, y: (h - y).mean(), "no minimum"),
    "asymptote": (lambda h, y: h.exp().mean(), "no minimum"),
    "logarithm": (lambda h, y: -(h + 5).log().mean(), "no minimum"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_cost_that_cannot_be_minimised(rng, name):
    with pytest.raises(tl.InputError, match=REFUSED[name][1]):
        tl.fit(*made_for("logistic", rng), cost=REFUSED[name][0])


@pytest.mark.parametrize(
    "cost",
    [F.binary_cross_entropy_with_logits, lambda h, y: (torch.log(1 + h.exp()) - y * h).mean()],
)
def test_separation_under_a_cost_of_ones_own(rng, cost):
    X, y = made_for("logistic", rng)
    with pytest.raises(tl.NoMinimumError, match=r"'x3'.*separated"):
        tl.fit(np.c_[X, y * (np.cumsum(y) < 4)], y, cost=cost)


@pytest.mark.slow
@pytest.mark.parametrize("cost", ["quantile:0.5", "huber:1", F.l1_loss, F.huber_loss])
def test_rare_levels_whose_medians_are_not_unique(reference, cost):
    ames = pd.read_csv(reference("real/AmesHousing.txt"), sep="\t")
    X = pd.get_dummies(ames[["Gr Liv Area", "Condition 2"]], drop_first=True, dtype=float)
    y, A = ames.SalePrice.to_numpy(float), sm.add_constant(X).to_numpy()
    r = tl.fit(X, y, cost=cost).predict(X) - y
    if "huber" in str(cost):
        assert abs(A.T @ np.clip(r, -1, 1) / A.sum(axis=0)).max() < 1e-8
    else:
        least = -linprog(-y, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=(-1, 1)).fun
        assert abs(r).sum() == pytest.approx(least, rel=1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_levels_of_two_rows_have_a_flat_minimum(seed):
    rng = np.random.default_rng(seed)
    X, y = made_for("huber", rng, 1001)
    pairs = np.eye(5).repeat(2, axis=0)
    X = np.block([[X, np.zeros((1001, 5))], [X[:10], pairs]])
    y, A = np.r_[y, y[:10] + 300 * rng.normal(size=10)], sm.add_constant(X)
    pulls = np.clip((tl.fit(X, y, cost="huber:0.001").predict(X) - y) / 0.001, -1, 1)
    assert abs(A.T @ pulls / abs(A).sum(axis=0)).max() < 1e-8


@pytest.mark.parametrize("gap", [100, 200, 300])
def test_a_bend_whose_curvature_all_but_vanishes_at_the_start(rng, gap):
    X = rng.normal(size=(150, 3))
    y = np.sign(X[:, 0]) * (gap + 30 * rng.exponential(size=150))
    X, y = np.r_[X, -X], np.r_[y, -y]  # so that the first prediction is `gap` from every row
    A = sm.add_constant(X)
    result = tl.fit(X, y, cost=lambda h, y: (h - y + F.softplus(2 * (y - h), threshold=40)).mean())
    assert abs(A.T @ np.tanh(result.predict(X) - y) / abs(A).sum(axis=0)).max() < 1e-8


def test_a_huge_target_without_an_intercept_is_not_separation(rng):
    x = rng.uniform(1, 2, 101)
    y = 1e12 * (x + rng.normal(size=101))
    least = min(y / x, key=lambda slope: abs(slope * x - y).sum())
    assert tl.fit(x, y, cost=F.l1_loss, intercept=False).coef == pytest.approx([least], rel=1e-9)


@pytest.mark.parametrize("seed", [22, 67, 108])
def test_a_power_on_which_newtons_steps_hop_across_the_minimum(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(100, 20))
    y = X.sum(axis=1) + rng.standard_t(3, 100)
    result = tl.fit(X, y, cost=lambda h, y: ((h - y).abs() ** 1.5).mean(), max_steps=60)
    r = result.predict(X) - y
    assert abs(sm.add_constant(X).T @ (np.sign(r) * abs(r) ** 0.5)).max() < 1e-5


@pytest.mark.parametrize(("delta", "given"), [(0.001, False), (0.01, False), (50, True)])
def test_errors_are_right_or_withheld_as_a_bend_narrows(rng, delta, given):
    x = rng.normal(size=3000)
    y = x + 100 * rng.normal(size=3000)
    stderr = tl.fit(x, y, cost=torch.nn.HuberLoss(delta=delta)).stderr[0]
    inside = 2 * norm.cdf(delta / 100) - 1
    pull = norm(scale=100).expect(lambda r: min(r * r, delta**2)) ** 0.5
    expected = pull / inside / 3000**0.5 if given else np.nan
    assert stderr == pytest.approx(expected, rel=0.1, nan_ok=True)


@pytest.mark.parametrize(
    ("cost", "first", "words"),
    [
        (F.multi_margin_loss, 0, "twice.*multi_margin_loss"),
        (F.cross_entropy, -100, "y has -100"),
        (torch.nn.CrossEntropyLoss(reduction="sum"), 0, "not a mean"),
        (torch.nn.CrossEntropyLoss(torch.tensor([1.0, 2, 9]).double()), 0, "not a mean"),
    ],
)
def test_a_cost_of_classes_that_cannot_be_minimised(rng, cost, first, words):
    X, y = made_for("softmax", rng)
    y[0] = first
    with pytest.raises(tl.InputError, match=words):
        tl.fit(X, y, cost=cost)


@pytest.mark.slow
def test_outputs_that_share_a_kink_are_told_so(rng):
    def two_quantiles(h, y):
        q = torch.tensor([0.1, 0.9], dtype=torch.float64)
        return torch.maximum(q * (y - h), (1 - q) * (h - y)).mean()

    X, y = made_for("quantile", rng)
    with pytest.raises(tl.ConvergenceError, match="kink it must be a mean over the columns"):
        tl.fit(X, np.c_[y, y], cost=two_quantiles)


def test_a_row_of_endless_curvature_does_not_pass_for_convergence():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(400, 3))
    y = X.sum(axis=1) + 3 + rng.standard_t(3, 400)
    alone = np.eye(400)[:, :3]  # these rows are fitted exactly, and so have no say in the rest
    result = tl.fit(np.c_[X, alone], y, cost=lambda h, y: ((h - y).abs() ** 1.4).mean())
    A, exact = sm.add_constant(X)[3:], np.zeros(4)
    for _ in range(300):
        exact = sm.WLS(y[3:], A, abs(y[3:] - A @ exact) ** -0.6).fit().params
    assert_allclose(estimates(result)[:4], exact, rtol=1e-9)
