"""Independent answers for the other costs, and data to ask them on."""

import numpy as np
import statsmodels.api as sm
from scipy.optimize import linprog


def dataset(name):
    data = getattr(sm.datasets, name).load_pandas()
    if name == "engel":
        return data.data[["income"]], data.data.foodexp
    return data.exog, data.endog


def estimates(result):
    return np.append(result.intercept, result.coef)


def errors(result, robust=None):
    return result.inference(robust=robust).stderr


def by_linear_program(X, y, q, weights=1.0):
    """The dual's multipliers, then made exact on the rows that the line passes through."""
    A, y = np.c_[np.ones(len(y)), X], np.asarray(y)
    bounds = np.outer(weights * np.ones(len(y)), [q - 1, q])
    rough = -linprog(-y, A_eq=A.T, b_eq=np.zeros(A.shape[1]), bounds=bounds).eqlin.marginals
    on_line = np.argsort(abs(y - A @ rough))[: A.shape[1]]
    return np.linalg.solve(A[on_line], y[on_line])


def made_for(cost, rng, rows=300, columns=3):
    """Unscaled columns, and a target that suits the cost."""
    Z = rng.normal(size=(rows, columns))
    X = Z * np.geomspace(0.01, 1000, columns) + np.geomspace(0.1, 5000, columns)
    h = Z @ np.linspace(1, -0.5, columns) / columns**0.5
    targets = {
        "logistic": 1.0 * (h + rng.logistic(size=rows) > 0),
        "softmax": np.digitize(h + rng.logistic(size=rows), [-0.7, 0.7]),
        "poisson": rng.poisson(np.exp(h + 1)),
    }
    return X, targets.get(cost, 50 * (h + rng.standard_t(2, rows)))
