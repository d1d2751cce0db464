"""Every way of making a pass over the rows, against plain autograd and the formulas."""

import numpy as np
import pytest
import torch

import torch_linreg as tl
from torch_linreg.rows.arrays import to_arrays
from torch_linreg.solver.coordinates import by_cholesky
from torch_linreg.solver.moments import moments_of
from torch_linreg.solver.passes.compensated import compensated_pass, compensated_sums
from torch_linreg.solver.passes.condensed import condensed_pass
from torch_linreg.solver.passes.fused import FUSED
from torch_linreg.solver.passes.plain import PLAIN
from torch_linreg.solver.problem import Penalty, in_standard_units


def factor_of(problem):
    return by_cholesky(problem, moments_of(problem.rows.sums(), problem.units))


def of_exact_sums(theta, problem):
    moments = moments_of(problem.rows.sums(exact=True), problem.units)
    return compensated_sums(torch.zeros_like(theta), moments.exact, moments.roundoff)


PASSES = {
    "condensed": lambda theta, problem: condensed_pass(factor_of(problem).triangle, 0),
    "plain": lambda theta, problem: PLAIN,
    "fused": lambda theta, problem: pytest.skip("CPU only") if theta.is_cuda else FUSED,
    "compensated": lambda theta, problem: compensated_pass(low=torch.zeros_like(theta)),
    "exact sums": of_exact_sums,
}


@pytest.mark.parametrize("make_pass", PASSES.values(), ids=PASSES)
@pytest.mark.parametrize("targets", [1, 3])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("layout", ["C", "F", "strided", "wide"])
def test_cost_and_gradient(rng, device, make_pass, targets, weighted, intercept, layout):
    m, d, layout = (1001, 301, "C") if layout == "wide" else (20_003, 13, layout)
    X = rng.normal(size=(m, 2 * d)) * 7 + 3
    X = X[:, ::2] if layout == "strided" else X[:, :d].astype("f4", order=layout)
    Y, weights = rng.normal(size=(m, targets)), rng.integers(0, 4, m) if weighted else None
    l2 = rng.uniform(size=d) * weighted
    rows = to_arrays(X, Y, weights, device, None)
    problem = in_standard_units(rows, rows.extent(), intercept, Penalty(0 * l2, l2))
    units = problem.units
    model = tl.LinearModel(d + intercept, targets, bias=False, random=True).to(
        device, torch.float64
    )
    loss = make_pass(model.weight, problem).costs(model, problem).sum()
    (gradient,) = torch.autograd.grad(3 * loss, model.weight)

    repeated = np.repeat(np.arange(m), 1 if weights is None else weights)
    Z = torch.tensor((X[repeated] - units.shift) / units.scale, device=device)
    Z = torch.cat([torch.ones_like(Z[:, :1]), Z], dim=1) if intercept else Z
    T = torch.tensor((Y[repeated] - units.y_shift) / units.y_scale, device=device)
    penalty = (Z.new_tensor(l2 / units.scale**2) * model.weight[:, int(intercept) :] ** 2).sum() / 2
    expected = targets * tl.cost(model(Z), T) + penalty
    torch.testing.assert_close(loss, expected, rtol=1e-12, atol=0)
    (by_autograd,) = torch.autograd.grad(3 * expected, model.weight)
    torch.testing.assert_close(gradient, by_autograd, rtol=1e-11, atol=1e-13)
    if not weighted:
        by_formula = 3 * targets * tl.analytic_gradients(model, Z, T)[0]
        torch.testing.assert_close(gradient, by_formula, rtol=1e-11, atol=1e-13)
