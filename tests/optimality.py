"""Hard problems for every cost, and their optimality conditions, worked out without the package."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import lsq_linear
from scipy.special import expit, softmax

HALF = 0.5 - 1e-12, 0.5 + 1e-12  # the shares of the weight between which a median lies


class Kind(NamedTuple):
    cost: object  # as `fit` takes it
    draw: Callable  # y, from a generator and the true h
    slope: Callable  # of each row's cost, from h and y. It never falls as h grows.


def _noisy(rng, h):
    return 10.0 ** rng.integers(-2, 4) * (h + rng.standard_t(rng.choice([1, 3]), len(h)))


def _binary(rng, h):
    return (rng.random(len(h)) < expit(h)).astype(float)


def _counts(rng, h):
    return rng.poisson(np.exp(h + rng.choice([-1, 3]))).astype(float)


def _amounts(rng, h):
    return rng.gamma(2, np.exp(h + 3))


def _classes(rng, h):
    return (np.outer(h, [0, 1, -0.5]) + rng.gumbel(size=(len(h), 3))).argmax(axis=1)


def _logistic_slope(h, y):
    return (1 - y) * expit(h) - y * expit(-h)


KINDS = {
    "squares": Kind("squares", _noisy, lambda h, y: h - y),
    "logistic": Kind("logistic", _binary, _logistic_slope),
    "softmax": Kind("softmax", _classes, None),
    "poisson": Kind("poisson", _counts, lambda h, y: np.exp(h) - y),
    "huber": Kind("huber", _noisy, None),
    "huber:1": Kind("huber:1", _noisy, lambda h, y: np.clip(h - y, -1, 1)),
    "quantile": Kind("quantile:0.8", _noisy, lambda h, y: np.where(h > y, 0.2, -0.8)),
    "own gamma": Kind(
        lambda h, y: (y / h.exp() + h).mean(), _amounts, lambda h, y: 1 - y * np.exp(-h)
    ),
    "own poisson": Kind(lambda h, y: (h.exp() - y * h).mean(), _counts, lambda h, y: np.exp(h) - y),
    "own logistic": Kind(F.binary_cross_entropy_with_logits, _binary, _logistic_slope),
    "own expectile": Kind(
        lambda h, y: (torch.where(h > y, 0.1, 0.9) * (h - y) ** 2 / 2).mean(),
        _noisy,
        lambda h, y: np.where(h > y, np.float32(0.1), np.float32(0.9)) * (h - y),
    ),
    "own absolute": Kind(F.l1_loss, _noisy, lambda h, y: np.sign(h - y)),
}


def hard_problem(name, seed, rows, columns=(1, 2, 4, 8), decades=(1, 6)):
    """X, y and the options of `fit`. The columns have heavy tails, or wild cells, or both."""
    rng = np.random.default_rng(seed)
    columns = rng.choice(columns)
    X = rng.standard_t(rng.choice([1, 1.5, 3, 30]), (rows, columns))
    X /= X.std(axis=0)
    y = KINDS[name].draw(rng, (X @ rng.normal(size=columns) * 2).clip(-8, 8))
    for _ in range(rng.choice([0, 1, 3])):  # every sample has row 0, and none has row 1
        row = rng.choice([0, 1, rng.integers(rows)])
        X[row, rng.integers(columns)] = rng.choice([-1, 1]) * 10 ** rng.uniform(*decades)
    X = (X + rng.choice([0, 5])) * 10.0 ** rng.integers(-2, 3, columns)
    options = {"l1": rng.choice([0, 0, 1e-3]), "l2": rng.choice([0, 1e-3]), "weights": None}
    if rng.random() < 0.4:
        options["weights"] = rng.lognormal(0, 1.5, rows) * (rng.random(rows) < 0.9)
    return X, y, options


def violation(name, result, X, y, l1=0.0, l2=0.0, weights=None, within=1e-8):
    """How far zero is from being a subgradient, as a share of the gradient's terms.

    Each h may be off by `within` of its terms, so a row at a kink may have any slope between its
    two. The slopes that balance best are found by bounded least squares.
    """
    weights = np.ones(len(y)) if weights is None else weights
    X, y, weights = X[weights > 0], y[weights > 0], weights[weights > 0] / weights.sum()
    A = np.c_[np.ones(len(X)), X]
    theta = np.c_[np.atleast_1d(result.intercept), np.atleast_2d(result.coef)]
    h = A @ theta.T
    doubt = within * (abs(A - np.median(A, axis=0) * (np.arange(A.shape[1]) > 0)) @ abs(theta.T))
    doubt += 1e-14 * abs(A) @ abs(theta.T)
    worst = 0.0
    for at, own in enumerate(theta):
        shift = doubt * (np.arange(len(theta)) == at)
        with np.errstate(over="ignore"):
            low = _slopes(name, h - shift, h, y, weights)[:, at]
            high = _slopes(name, h + shift, h, y, weights)[:, at]
        worst = max(worst, _imbalance(A * weights[:, None], low, high, own, l1, l2))
    return worst


def _slopes(name, h, fitted, y, weights):
    if name == "softmax":
        return softmax(h, axis=1) - np.eye(3)[y]
    if name == "huber":
        sizes = abs(fitted[:, 0] - y)
        middle = [np.quantile(sizes, q, weights=weights, method="inverted_cdf") for q in HALF]
        delta = 1.345 / 0.6744897501960817 * np.mean(middle)
        return np.clip(h - y[:, None], -delta, delta)
    return KINDS[name].slope(h, y[:, None])


def _imbalance(A, low, high, theta, l1, l2):
    penalised = np.arange(len(theta)) > 0
    middle, half = (low + high) / 2, (high - low) / 2
    gradient = A.T @ middle + penalised * (l2 * theta + l1 * np.sign(theta))
    terms = abs(A).T @ abs(middle) + penalised * (l2 * abs(theta) + l1)
    if not np.isfinite(gradient).all():
        return np.inf
    held = l1 * penalised * (theta == 0)
    # Leave out the columns that l1 holds whatever the slopes are, and those with no terms at all.
    open_ = (abs(gradient) + abs(A).T @ abs(half) >= held) & (terms > 0)
    A, gradient, terms, held = A[:, open_], gradient[open_], terms[open_], held[open_]
    if not open_.any():
        return 0.0
    of_rows = A * half[:, None] / terms
    of_rows = of_rows[np.argsort(-abs(of_rows).max(axis=1))[:40]]
    of_l1 = (np.flatnonzero(held)[:, None] == np.arange(len(held))) * held / terms
    levers = np.r_[of_rows, of_l1]
    best = lsq_linear(levers.T, -gradient / terms, bounds=(-1, 1), method="bvls", tol=1e-15)
    return abs(best.fun).max()
