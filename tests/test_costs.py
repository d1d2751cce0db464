"""Autograd against the formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
