"""Autograd against the formulas."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm

import torch_linreg as tl


def model_at(weight, bias):
    weight = torch.as_tensor(weight, dtype=torch.float64)
    model = tl.LinearModel(weight.shape[1], len(weight)).double()
    model.load_state_dict({"weight": weight, "bias": torch.as_tensor(bias, dtype=torch.float64)})
    return model


def agrees(model, X, y, formula=tl.analytic_gradients):
    """Equal to within the rounding of the terms that are summed."""
    automatic = torch.autograd.grad(tl.cost(model(X), y), list(model.parameters()))
    with torch.no_grad():
        size = (model(X) - y.reshape(len(X), -1)).abs()
        terms = size.T @ X.abs() / size.numel(), size.sum(dim=0) / size.numel()
    claimed = [gradient for gradient in formula(model, X, y) or () if gradient is not None]
    return len(claimed) == len(automatic) and all(
        ours.shape == theirs.shape
        and bool(((ours - theirs).abs() <= 64 * torch.finfo(X.dtype).eps * scale).all())
        for ours, theirs, scale in zip(claimed, automatic, terms[: len(claimed)], strict=True)
    )


def test_houses_against_values_worked_by_hand(device):
    X, y = (values.to(device) for values in tl.load_houses())
    model = model_at([[0.0]], [25.0]).to(device)
    loss = tl.cost(model(X), y)
    assert loss.item() == pytest.approx(733.71875, rel=1e-14)
    automatic = torch.autograd.grad(loss, [model.weight, model.bias])
    for dw, db in (automatic, tl.analytic_gradients(model, X, y)):
        assert (dw.item(), db.item()) == pytest.approx((-126.7625, -37.75), rel=1e-14)


def test_at_every_step_of_a_run():
    X, y = tl.load_houses()
    path = tl.train(tl.LinearModel(1), X, y, lr=0.01, epochs=100).parameters
    models = list(map(model_at, path["weight"], path["bias"]))
    assert len(models) == 101
    assert all(agrees(model, X, y) for model in models)


@given(
    shape=st.tuples(st.integers(1, 60), st.integers(1, 9), st.integers(1, 3)),
    scales=st.tuples(*[st.integers(-5, 5)] * 3),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    bias=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_over_shapes_scales_and_types(device, shape, scales, dtype, bias, seed):
    (m, d, k), rng = shape, np.random.default_rng(seed)

    def draw(scale, *size):
        return torch.tensor(rng.normal(size=size) * 10.0**scale, dtype=dtype, device=device)

    model = tl.LinearModel(d, k, bias).to(device, dtype)
    for parameter in model.parameters():
        parameter.data = draw(scales[0], *parameter.shape)
    assert agrees(model, draw(scales[1], m, d), draw(scales[2], m, k).squeeze(1))


@pytest.mark.parametrize("factor", [2.0, -1.0], ids=["half dropped", "sign flipped"])
@pytest.mark.parametrize("wrong", [0, 1], ids=["dw", "db"])
def test_a_wrong_formula_fails_the_same_comparison(factor, wrong):
    def formula(*arguments):
        gradients = list(tl.analytic_gradients(*arguments))
        gradients[wrong] *= factor
        return gradients

    assert not agrees(model_at([[0.0]], [25.0]), *tl.load_houses(), formula)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_a_formula_must_give_one_gradient_for_each_parameter(count):
    def formula(*arguments):
        return (tl.analytic_gradients(*arguments) * 2)[:count]

    assert not agrees(model_at([[0.0]], [25.0]), *tl.load_houses(), formula)


def test_cost_matches_a_column_row_by_row_and_refuses_other_mismatches():
    column, flat = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor([1.0, 2.0, 3.0])
    assert tl.cost(column, flat) == tl.cost(flat, column) == 0
    assert tl.cost(np.array([0], dtype=np.uint8), np.array([4], dtype=np.uint8)) == 8
    for prediction, y in [(column, column.T), (column, flat[:1]), (column.expand(3, 3), flat)]:
        with pytest.raises(tl.InputError, match="shape"):
            tl.cost(prediction, y)


@pytest.mark.parametrize("bias", [True, False])
def test_state_dict_loads_into_nn_linear(bias):
    assert not any(p.any() for p in tl.LinearModel(3, 2, bias).parameters())
    model, linear, X = (
        tl.LinearModel(3, 2, bias, random=True),
        torch.nn.Linear(3, 2, bias),
        torch.eye(3),
    )
    linear.load_state_dict(model.state_dict())
    assert model.weight.all()
    assert torch.equal(model(X), linear(X))


def _pinball(q):
    return lambda h, y: torch.maximum(q * (y - h), (q - 1) * (y - h)).mean()


def _huber_at_the_mad(h, y):
    delta = 1.345 * np.median((h - y).detach().abs().cpu().numpy(), axis=0) / norm.ppf(0.75)
    each = [F.huber_loss(h[:, j], y[:, j], delta=float(delta[j])) for j in range(h.shape[1])]
    return sum(each) / len(each)


OTHERS = {
    "squares": (lambda h, y: F.mse_loss(h, y) / 2, lambda rng: rng.normal(size=(40, 3))),
    "logistic": (F.binary_cross_entropy_with_logits, lambda rng: rng.uniform(size=(40, 3))),
    "softmax": (F.cross_entropy, lambda rng: rng.integers(0, 3, 40)),
    "softmax ": (F.cross_entropy, lambda rng: rng.dirichlet([1, 1, 1], 40)),
    "poisson": (F.poisson_nll_loss, lambda rng: rng.poisson(3, (40, 3)) * 1.0),
    "huber:0.7": (partial(F.huber_loss, delta=0.7), lambda rng: rng.normal(size=(40, 3))),
    "huber": (_huber_at_the_mad, lambda rng: rng.standard_cauchy((40, 3))),
    "quantile:0.9": (_pinball(0.9), lambda rng: rng.normal(size=(40, 3))),
}


@pytest.mark.parametrize("name", OTHERS)
def test_every_cost_is_its_formula_and_autograd_gives_its_analytic_gradients(rng, device, name):
    (reference, draw), cost = OTHERS[name], tl.costs.named(name)
    X, y = (torch.tensor(part, device=device) for part in (rng.normal(size=(40, 2)), draw(rng)))
    model = tl.LinearModel(2, 3).to(device, torch.float64)
    for parameter in model.parameters():
        parameter.data = X.new_tensor(rng.normal(size=parameter.shape))

    loss = cost(model(X), y)
    torch.testing.assert_close(loss, reference(model(X), y), rtol=1e-13, atol=0)
    by_autograd = torch.autograd.grad(loss, list(model.parameters()))
    by_formula = tl.analytic_gradients(model, X, y, cost)
    torch.testing.assert_close(by_autograd, by_formula, rtol=1e-12, atol=1e-15)
    assert str(cost) == name.strip()


def test_logistic_keeps_its_digits_far_from_zero():
    h = torch.tensor([-800.0, -30.0, 30.0, 800.0], dtype=torch.float64)
    found = tl.costs.logistic.of_rows(h, torch.ones(4))
    np.testing.assert_allclose(found, np.logaddexp(0, -h.numpy()), rtol=1e-15)


@pytest.mark.parametrize(
    "text", ["hinge", "quantile", "quantile:1", "quantile:x", "huber:-1", "poisson:2"]
)
def test_a_name_that_is_no_cost(text):
    with pytest.raises(tl.InputError, match="Use "):
        tl.costs.named(text)


def test_softmax_does_not_round_a_class():
    with pytest.raises(tl.InputError, match="whole number"):
        tl.costs.softmax(torch.zeros(2, 3), [0.0, 1.5])
