"""The units, the weights and the stopping follow the cost that the solver is given.

The factor does not, so the residuals here are small enough for a curvature near 1.
"""

import numpy as np
import pytest
from scipy.optimize import root

from torch_linreg.rows.given import to_arrays
from torch_linreg.solver.descent import minimise
from torch_linreg.solver.problem import Ridge, RowCost

LOG_COSH = RowCost(lambda h, y: (h - y).cosh().log(), lambda cost: np.sqrt(2 * cost), False)


@pytest.mark.parametrize(("rows", "columns"), [(200, 3), (220_000, 40)], ids=["small", "large"])
def test_a_cost_that_depends_on_the_units_of_the_target(rng, device, rows, columns):
    X, v = rng.normal(size=(rows, columns)) * 5 + 1, rng.uniform(size=rows)
    y = X[:, 0] / 20 + rng.exponential(0.3, rows) - 0.1
    l2, A = rng.uniform(size=columns), np.c_[np.ones(rows), X]

    def gradient(theta):
        return A.T @ (v * np.tanh(A @ theta - y)) / v.sum() + np.append(0, l2) * theta

    solution = minimise(to_arrays(X, y, v, device, None), True, LOG_COSH, Ridge(l2), 100)
    w, b = solution.weight, solution.bias
    assert solution.evidence.status == "converged"
    expected = root(gradient, np.zeros(columns + 1), tol=1e-14).x
    np.testing.assert_allclose(np.append(b, w), expected, rtol=1e-8, atol=1e-12)
