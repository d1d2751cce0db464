"""Every way of finding the objective's gradient, against plain autograd and the formulas."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peers import made_for

import torch_linreg as tl
from torch_linreg import costs
from torch_linreg.families import family_of
from torch_linreg.rows.arrays import to_arrays
from torch_linreg.solver import squares
from torch_linreg.solver.driver import Objective
from torch_linreg.solver.problem import Penalty, factorised


def exact_sums(problem):
    rows, units = problem.operator
    return squares.SquaresRun(problem, 1).compensated(rows.sums(True).moments(units, problem.y))


STAGES = {
    "condensed": lambda problem: (squares.on_triangle, problem.triangle),
    "moments": lambda problem: (partial(squares.on_moments, problem.penalty), problem.moments),
    "in memory": lambda problem: (
        partial(squares.on_block, problem),
        problem.operator.in_memory(1),
    ),
    "plain": squares.on_rows,
    "compiled": squares.on_rows,
    "compensated": lambda problem: squares.SquaresRun(problem, 1).compensated(None),
    "exact sums": exact_sums,
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "wide"])
def test_cost_and_gradient_of_squares(
    rng, device, limits, stage, targets, weighted, intercept, layout
):
    if stage == "compiled":
        if device != "cpu":
            pytest.skip("CPU only")
        limits(compiled_numbers=0)
    m, d, layout = (1001, 301, "C") if layout == "wide" else (20_003, 13, layout)
    X = rng.normal(size=(m, 2 * d)) * 7 + 3
    X = X[:, ::2] if layout == "strided" else X[:, :d].astype("f4", order=layout)
    Y, weights = rng.normal(size=(m, targets)), rng.integers(0, 4, m) if weighted else None
    l2 = rng.uniform(size=d) * weighted
    problem = factorised(to_arrays(X, Y, weights, device, None), intercept, Penalty(0 * l2, l2))
    assert problem.operator.is_compiled(targets) == (stage == "compiled")
    units = problem.operator.units
    model = tl.LinearModel(d + intercept, targets, bias=False, random=True).to(
        device, torch.float64
    )
    objective, rows, *_ = STAGES[stage](problem)
    loss = objective(model, rows).costs.sum()
    (gradient,) = torch.autograd.grad(3 * loss, model.weight)

    repeated = np.repeat(np.arange(m), 1 if weights is None else weights)
    Z = torch.tensor((X[repeated] - units.shift) / units.scale, device=device)
    Z = torch.cat([torch.ones_like(Z[:, :1]), Z], dim=1) if intercept else Z
    T = torch.tensor((Y[repeated] - problem.y.shift) / problem.y.scale, device=device)
    penalty = (Z.new_tensor(l2 / units.scale**2) * model.weight[:, int(intercept) :] ** 2).sum() / 2
    expected = targets * tl.cost(model(Z), T) + penalty
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    (by_autograd,) = torch.autograd.grad(3 * expected, model.weight)
    torch.testing.assert_close(gradient, by_autograd, rtol=1e-11, atol=1e-13)
    if not weighted:
        by_formula = 3 * targets * tl.analytic_gradients(model, Z, T)[0]
        torch.testing.assert_close(gradient, by_formula, rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize("name", ["poisson", "softmax", "own"])
@pytest.mark.parametrize("form", ["in memory", "blocks", "compiled"])
@pytest.mark.parametrize("layout", ["C", "F", "strided"])
@pytest.mark.parametrize("intercept", [True, False])
def test_cost_gradient_and_hessian_of_any_cost(rng, limits, name, form, layout, intercept):
    if form == "compiled":
        limits(compiled_numbers=0)
    formula = costs.named(name.replace("own", "poisson"))
    X, y = made_for(str(formula), rng, 203, 6)
    v = rng.uniform(size=203)
    X = X[:, ::2] if layout == "strided" else X[:, :3].astype("f4", order=layout)
    rows = to_arrays(X, y, v, "cpu", None)
    problem = factorised(rows, intercept, Penalty(np.zeros(3), np.zeros(3)))
    operator = problem.operator
    units = operator.units
    cost = (lambda h, y: (h.exp() - y * h).mean()) if name == "own" else formula
    (target,) = family_of(cost).targets(rows, intercept)
    Z = torch.tensor(np.c_[np.ones((203, int(intercept))), (X - units.shift) / units.scale])

    def mean_cost(theta):
        return formula.of_rows(*formula.paired(Z @ theta.T, y))[:, 0] @ torch.tensor(v / v.sum())

    theta = torch.tensor(rng.normal(size=(target.outputs, units.size)))
    model = tl.LinearModel(units.size, target.outputs, bias=False)
    model.weight = torch.nn.Parameter(theta)
    objective = Objective(operator, target, problem.penalty, problem.preconditioner)
    batch = operator.in_memory(target.outputs) if form == "in memory" else operator
    for curved in False, True:
        found = objective(model, batch, curved)
        assert found.costs.item() == pytest.approx(float(mean_cost(theta)), rel=1e-13)
        (gradient,) = torch.autograd.grad(found.costs.sum(), model.weight)
        assert_allclose(gradient, torch.func.grad(mean_cost)(theta), rtol=1e-11)
    P = torch.block_diag(*[problem.preconditioner.P] * target.outputs)
    hessian = torch.autograd.functional.hessian(mean_cost, theta).reshape(len(P), -1)
    assert_allclose(found.hessian, P.T @ hessian @ P, rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", ["poisson", "softmax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offset", [0, 1e4])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_first_order_objective(rng, device, limits, name, dtype, offset, intercept):
    limits(array_rows=64)
    formula = costs.named(name)
    X, y = made_for(name, rng, 603, 6)
    X = (X + offset).astype("f4")[:, ::2]
    v = rng.uniform(size=603)
    rows = to_arrays(X, y, v, device, None)
    problem = factorised(rows, intercept, Penalty(np.zeros(3), np.full(3, 0.1)))
    units = problem.operator.units
    (target,) = family_of(formula).targets(rows, intercept)
    model = tl.LinearModel(units.size, target.outputs, bias=False, random=True)
    model = model.to(device, torch.float64)
    objective = Objective(problem.operator, target, problem.penalty, problem.preconditioner, dtype)
    found = objective.first_order(model, problem.operator).costs.sum()

    Z = np.c_[np.ones((603, int(intercept))), (X - units.shift) / units.scale]
    each = formula.of_rows(*formula.paired(model(Z), y))[:, 0]
    expected = each @ each.new_tensor(v / v.sum()) + problem.penalty(model.weight).sum()
    close = partial(torch.testing.assert_close, rtol=0, atol=100 * torch.finfo(dtype).eps)
    close(found, expected)
    close(*(torch.autograd.grad(cost, model.weight)[0] for cost in (found, expected)))


def test_the_formulas_for_the_curvature_of_softmax(rng):
    family = family_of(costs.softmax)
    h = torch.tensor(rng.normal(size=(50, 4)))
    y = torch.tensor(rng.integers(4, size=50))
    moves = rng.normal(size=(4, 50))
    expected = family.derivatives(h, y, second=True).curvature.numpy()
    assert_allclose(family.own_curvatures(h.clone(), y), expected.diagonal(0, 1, 2))
    found = family.curvature_times(h.clone(), y)(moves.copy())
    assert_allclose(found, np.einsum("nab,bn->an", expected, moves))
