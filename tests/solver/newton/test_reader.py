"""A pass for any cost, by its kernels or not, against plain autograd on the whole model."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from peers import made_for

from torch_linreg import costs
from torch_linreg.rows.arrays import to_arrays
from torch_linreg.solver.derivatives import totals_of
from torch_linreg.solver.newton.frame import frame_of
from torch_linreg.solver.newton.reading import Reader
from torch_linreg.solver.problem import Penalty
from torch_linreg.solver.targets import find_targets


@pytest.mark.parametrize("name", ["poisson", "softmax"])
@pytest.mark.parametrize("layout", ["C", "F", "strided"])
@pytest.mark.parametrize("intercept", [True, False])
def test_cost_gradient_and_hessian(rng, name, layout, intercept, monkeypatch):
    monkeypatch.setattr("torch_linreg.solver.passes.choice.WORTH_COMPILING", 0)
    (X, y), cost, v = made_for(name, rng, 203, 6), costs.named(name), rng.uniform(size=203)
    X = X[:, ::2] if layout == "strided" else X[:, :3].astype("f4", order=layout)
    rows = to_arrays(X, y, v, "cpu", None)
    frame = frame_of(rows, intercept, Penalty(np.zeros(3), np.zeros(3)), [])
    units, coordinates = frame.problem.units, frame.coordinates
    (target,) = find_targets(rows, cost, intercept)
    Z = torch.tensor(np.c_[np.ones((203, int(intercept))), (X - units.shift) / units.scale])

    def mean_cost(theta):
        return cost.of_rows(*cost.paired(Z @ theta.T, y))[:, 0] @ torch.tensor(v / v.sum())

    theta = torch.tensor(rng.normal(size=(target.outputs, units.size)))
    reader = Reader(rows, units, coordinates, target)
    for curved in False, True:
        found = reader.read(totals_of(cost), theta.numpy(), curved)
        assert found.cost == pytest.approx(float(mean_cost(theta)), rel=1e-13)
        assert_allclose(found.gradient, torch.func.grad(mean_cost)(theta), rtol=1e-11)
    P = torch.block_diag(*[coordinates.P] * target.outputs)
    hessian = torch.autograd.functional.hessian(mean_cost, theta).reshape(len(P), -1)
    assert_allclose(found.hessian, P.T @ hessian @ P, rtol=0, atol=1e-9)
