"""Try a user's cost on a few rows, to see that it is a convex mean and how its outputs relate."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..costs import Cost
from ..errors import REFUSALS, InputError
from ..support.matching import require_one_number
from ..support.tensors import Floats, beside, to_numpy
from .derivatives import STRAIGHT, derivatives, totals_of
from .placing import CostNeeds, PlacedCost, needs_of

ROWS = 48
NOT_CONVEX = (
    "The cost is not convex in the prediction, so it may have many minima, and fit cannot tell "
    "which is lowest. Use a convex one, such as costs.huber() for outliers, or run train on it."
)


class CostTraits(NamedTuple):
    by_column: bool  # whether it is the mean of one cost for each column of y
    slopes: Floats  # Σ s sᵀ of some slopes s
    levels_off: bool  # whether any row has no slope left, far away
    needs: CostNeeds


def vet(given: Cost, y: Tensor) -> CostTraits:
    """Or an error, if it is no cost to minimise."""
    y = y[beside(np.linspace(0, len(y) - 1, ROWS).astype(int), y)]
    draws = beside(np.random.default_rng(0).uniform(0.1, 0.9, y.shape), y)
    guesses = [draws, y + draws, -draws]
    needs = needs_of(given, guesses, y)
    cost = PlacedCost(given, needs, y.device)
    mean = partial(_mean, cost)
    h = next((h for h in guesses if np.isfinite(mean(h, y))), None)
    if h is None:
        raise InputError(
            "The cost is not finite at any prediction that was tried. Check that y is within its "
            "domain."
        )
    few = ROWS // 4
    whole = mean(h, y)
    parts = mean(h[:few], y[:few]) / 4, mean(h[few:], y[few:]) * 3 / 4
    if not abs(sum(parts) - whole) <= 1e-6 * sum(map(abs, parts)):
        raise InputError(
            "The cost is not a mean over the rows: that of some rows is not the mean of those of "
            "their parts. End it with .mean() in place of .sum(), take no root or ratio of that, "
            "and let no row depend on another. For classes, use costs.softmax."
        )
    _require_curvature(cost, h, y)
    slopes = _require_convex(cost, y, draws, h)
    by_column = y.shape[1] == 1 or _is_by_column(mean, h, y)
    far = [derivatives(totals_of(cost), sign * STRAIGHT * draws, y)[1] for sign in (1, -1)]
    levels_off = bool((torch.cat(far).abs() < 1e-30).any())
    return CostTraits(by_column, slopes.T @ slopes, levels_off, needs)


def _mean(cost: Cost, h: Tensor, y: Tensor) -> float:
    try:
        with torch.enable_grad():
            found = cost(h.clone().requires_grad_(), y.clone())
    except REFUSALS as error:
        raise InputError(
            f"The cost failed on {len(y)} rows: {str(error).rstrip('.')}. It must take a "
            "prediction shaped like y, for any rows. Put what else it needs of each row in a "
            "column of y."
        ) from error
    require_one_number(found)
    if not found.requires_grad:
        raise InputError(
            "The cost has no gradient by the prediction. Compute it from the prediction in torch, "
            "without detach, comparisons or NumPy."
        )
    return float(found.detach())


def _require_curvature(cost: Cost, h: Tensor, y: Tensor) -> None:
    try:
        derivatives(totals_of(cost), h, y, second=True)
    except RuntimeError as error:
        raise InputError(
            f"Autograd cannot differentiate the cost twice: {str(error).rstrip('.')}. Write it "
            "with plain torch operations, or run train on it."
        ) from None


def _is_by_column(mean: Callable[[Tensor, Tensor], float], h: Tensor, y: Tensor) -> bool:
    try:
        each = [mean(h[:, j : j + 1], y[:, j : j + 1]) for j in range(y.shape[1])]
    except InputError:
        return False
    return bool(abs(np.mean(each) - mean(h, y)) <= 1e-12 * np.abs(each).mean())


def _require_convex(cost: PlacedCost, y: Tensor, draws: Tensor, valid: Tensor) -> Floats:
    """Along lines through y and through 0, no row's slope may fall. Gives the slopes, normed.

    A cost that refuses some predictions is tried on a short line through a `valid` one instead.
    """
    spread = float((y - y.mean(dim=0)).abs().max()) or 1.0
    near = spread * 2.0 ** -np.arange(-1, 30)
    direction = draws * (draws * 1e4).sin().sign()
    found = []
    lines = [(y, np.r_[-near, near[::-1]]), (0 * y, np.linspace(-4, 4, 32))]
    if cost.needs.domain:
        lines = [(valid, np.linspace(-0.1, 0.1, 32))]
    for centre, steps in lines:
        h = centre + beside(steps, y)[:, None, None] * direction
        slopes = derivatives(totals_of(cost), h.flatten(0, 1), y.repeat(len(h), 1))[1]
        defined = np.isfinite([_mean(cost, each, y) for each in h])
        found.append(to_numpy(slopes))
        along = to_numpy((slopes.view(h.shape) * direction).sum(dim=2))
        along = np.where(np.isfinite(along) & defined[:, None], along, np.nan)
        rounding = 1e-3 * abs(along[1:]) + 1e-9 * np.fmax.reduce(abs(along), axis=0)
        if (np.diff(along, axis=0) < -rounding).any():
            raise InputError(NOT_CONVEX)
    every = np.concatenate(found)
    lengths = np.linalg.norm(every, axis=1, keepdims=True)
    steep = np.isfinite(lengths) & (lengths > 1e-6 * np.nanmedian(lengths))
    return np.where(steep, every / lengths, 0.0)
