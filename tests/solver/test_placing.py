"""A user's cost that holds tensors of its own, or raises an error outside its domain."""

import numpy as np
import pytest
import statsmodels.api as sm
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose
from peers import errors, estimates, made_for

import torch_linreg as tl


@pytest.fixture
def shares(rng):
    """The probability is linear in X, and near enough to 0 and 1 for a step to overshoot."""
    X = rng.uniform(-1, 1, (400, 2))
    y = rng.beta(20 * (p := 0.5 + X @ [0.3, 0.19]), 20 * (1 - p))
    A = sm.add_constant(X)
    exact = np.array([0.5, 0.3, 0.19])
    for _ in range(200):
        exact = sm.WLS(y, A, 1 / (A @ exact * (1 - A @ exact))).fit().params
    return X, y, exact


def test_a_cost_that_refuses_predictions_outside_its_domain(shares, device):
    X, y, exact = shares
    result = tl.fit(X, y, cost=F.binary_cross_entropy, device=device)
    assert_allclose(estimates(result), exact, rtol=1e-8)
    written_out = tl.fit(X, y, cost=lambda h, y: -(y * h.log() + (1 - y) * (1 - h).log()).mean())
    assert_allclose(errors(result), errors(written_out), rtol=1e-6)
    assert result.device.type == device


def test_such_a_cost_with_a_tensor_beside_the_rows(shares, device):
    X, y, exact = shares
    cost = torch.nn.BCELoss(torch.ones(1, dtype=torch.float64, device=device))
    assert_allclose(estimates(tl.fit(X, y, cost=cost, device=device)), exact, rtol=1e-8)


@pytest.mark.slow
def test_such_a_cost_with_weights_and_a_chosen_penalty(shares, device):
    X, y, exact = shares
    options = {"weights": np.full(len(y), 3.0), "l2": "cv", "folds": 2, "device": device}
    assert_allclose(estimates(tl.fit(X, y, cost=F.binary_cross_entropy, **options)), exact, 0.05)


@pytest.mark.parametrize("row", [0, 1], ids=["among those tried", "not"])
def test_a_target_outside_its_domain_leaves_the_device_working(shares, row, device):
    X, y, _ = shares
    y[row] = 2
    with pytest.raises(tl.InputError, match=r"between 0 and 1|within its domain"):
        tl.fit(X, y, cost=F.binary_cross_entropy, device=device)
    assert torch.ones(2, device=device).sum() == 2


def test_a_minimum_beyond_its_domain(rng, device):
    X, y = made_for("logistic", rng, columns=1)
    with pytest.raises(tl.ConvergenceError, match="where it is finite"):
        tl.fit(X, y, cost=F.binary_cross_entropy, device=device)


def test_a_distribution_that_checks_its_arguments(rng, device):
    X, y = made_for("poisson", rng)

    def cost(h, y):
        return -torch.distributions.Poisson(h).log_prob(y).mean()

    written_out = tl.fit(X, y + 5, cost=lambda h, y: (h - y * h.log()).mean())
    assert_allclose(tl.fit(X, y + 5, cost=cost, device=device).coef, written_out.coef, rtol=1e-8)


@pytest.mark.cuda
@pytest.mark.parametrize("held", ["cpu", "cuda"])
@pytest.mark.parametrize("streamed", [False, True])
def test_the_rows_may_go_to_a_gpu_wherever_its_tensors_are(rng, held, streamed, limits):
    limits(gpu_work=0)
    X, y = made_for("logistic", rng)
    cost = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor([3.0], device=held))
    result = tl.fit(*([[(X, y)]] if streamed else [X, y]), cost=cost)
    exact = sm.GLM(y, sm.add_constant(X), sm.families.Binomial(), var_weights=1 + 2 * y)
    exact = exact.fit(tol=1e-14, cov_type="HC0")
    assert result.device.type == "cuda"
    assert_allclose(estimates(result), exact.params, rtol=1e-8)
    assert_allclose(errors(result), exact.bse, rtol=1e-6)


@pytest.mark.cuda
def test_a_cost_of_classes_with_a_tensor_on_the_host(rng):
    X, y = made_for("softmax", rng)
    cost = torch.nn.CrossEntropyLoss(torch.ones(3, dtype=torch.float64))
    coef = tl.fit(X, y, cost=cost, device="cuda").coef
    assert_allclose(coef - coef[0], tl.fit(X, y, cost="softmax").coef, rtol=1e-8)
