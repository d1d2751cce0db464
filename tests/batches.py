"""Batches of problems for `solve`, under each kind of cost."""

import numpy as np
import torch
from torch.nn import functional as F

import torch_linreg as tl

COSTS = {
    "squares": tl.cost,
    "logistic": tl.costs.logistic,
    "softmax": tl.costs.softmax,
    "poisson": tl.costs.poisson,
    "huber": tl.costs.huber(0.7),
    "own scale": tl.costs.huber(),
    "log cosh": lambda h, y: torch.logaddexp(h - y, y - h).mean(),
    "cross entropy": F.cross_entropy,
}


def data(name, problems, rows, columns):
    """Return X, a y that suits the cost, and weights, in float64."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(problems, rows, columns))
    h = X @ rng.normal(size=columns) / (2 * columns**0.5)
    if name == "logistic":
        y = (h + rng.logistic(size=h.shape) > 0).astype(float)
    elif name in ("softmax", "cross entropy"):
        y = (h + rng.logistic(size=h.shape)).argsort().argsort() * 3 // rows
    elif name == "poisson":
        y = rng.poisson(np.exp(h + 1)).astype(float)
    else:
        y = h + rng.standard_t(3, size=h.shape)
    return tuple(map(torch.from_numpy, (X, y, rng.uniform(0.5, 2, size=h.shape))))


def agrees_with_fit(X, y, weights=None, rtol=1e-9, **settings):
    """Hold every coefficient to its own size, unless its effect is nothing beside the others'."""
    found = tl.solve(X, y, weights=weights, **settings)
    assert found.coef.device == X.device
    for at, rows in enumerate(X):
        own = None if weights is None else weights[at]
        expected = tl.fit(rows, y[at], weights=own, **settings)
        rows = rows.double().cpu().numpy()
        spread = np.ptp(rows, axis=0)
        spread[spread == 0] = 1
        effects = expected.coef * spread
        atol = rtol / 100 * np.abs(effects).max()
        np.testing.assert_allclose(found.coef[at].cpu().numpy() * spread, effects, rtol, atol)
        np.testing.assert_allclose(found.intercept[at].cpu(), expected.intercept, rtol, atol)
    return found
