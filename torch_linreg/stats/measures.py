"""How well predictions do, in the terms that suit their cost."""

import numpy as np
import torch
from torch import Tensor

from ..costs import Cost, Huber, Logistic, Poisson, Quantile, Softmax
from ..rows.order import median, quantiles
from ..rows.source import Rows
from ..solver.derivatives import totals_of
from ..solver.targets import Target
from ..support.tensors import Floats, beside


def compared(
    cost: Cost, constant: Floats, h: Tensor, y: Tensor, weights: Tensor | None, are_trials: bool
) -> dict[str, Floats]:
    """Give weighted totals for h and for the constant, by their means' names. An error is first.

    Shares have a dispersion only if the weights `are_trials`, which sets how much they should vary.
    """
    own = _measured(cost, h, y, weights, are_trials)
    base = {}
    if np.isfinite(constant).all():
        base = _measured(cost, beside(constant, h).expand_as(h), y, weights, are_trials)
    return {name: np.array([float(own[name]), float(base.get(name, np.nan))]) for name in own}


def _measured(
    cost: Cost, h: Tensor, y: Tensor, weights: Tensor | None, are_trials: bool
) -> dict[str, Tensor]:
    if not (each := _of_rows(cost, h, y)):
        return {"mean cost": totals_of(cost)(h, y, weights)[0]}
    if are_trials and isinstance(cost, Logistic | Softmax):
        chances = _by_class(cost, cost.expected(h))
        pearson = (_by_class(cost, cost.slope(h, y), total=0) ** 2 / chances).nan_to_num()
        each["dispersion"] = pearson.sum(dim=1, keepdim=True) / (chances.shape[1] - 1)
    return {
        name: (e.double() if weights is None else e * weights).sum() for name, e in each.items()
    }


def _of_rows(cost: Cost, h: Tensor, y: Tensor) -> dict[str, Tensor]:
    match cost:
        case Logistic():
            return {"log loss": cost.of_rows(h, y), "accuracy": torch.where(h > 0, y, 1 - y)}
        case Softmax():
            chosen = h.argmax(dim=1, keepdim=True)
            right = y.gather(1, chosen) if y.ndim > 1 else chosen == y[:, None]
            return {"log loss": cost.of_rows(h, y), "accuracy": right}
        case Poisson():
            deviance = 2 * (cost.of_rows(h, y) + torch.xlogy(y, y) - y)
            return {
                "mean deviance": deviance,
                "dispersion": (cost.slope(h, y) ** 2 / h.exp()).nan_to_num(),
            }
        case Huber():
            return {"mean absolute error": (h - y).abs()}
        case Quantile():
            return {"pinball loss": cost.of_rows(h, y), "share below": y < h}
    return {}


def log_constant(cost: Cost, y: Tensor, sizes: Tensor) -> Tensor:
    """Give, as (n, 1), the part of log P(y) that does not depend on the prediction.

    Each y is a rate over an exposure, or a share of some trials, and those are the `sizes`.
    """
    if isinstance(cost, Poisson):
        return torch.xlogy(sizes * y, sizes) - (sizes * y + 1).lgamma()
    if y.ndim == 1:  # every trial gave this class
        return torch.zeros_like(sizes)
    counts = sizes * _by_class(cost, y)
    return (sizes + 1).lgamma() - (counts + 1).lgamma().sum(dim=1, keepdim=True)


def _by_class(cost: Cost, values: Tensor, total: float = 1) -> Tensor:
    """Add the column for the first class, which the logistic cost leaves out."""
    return torch.cat([total - values, values], dim=1) if isinstance(cost, Logistic) else values


def best_constant(rows: Rows, target: Target) -> Floats:
    """The h to beat, which uses no feature. NaN for a user's cost."""
    match target.cost:
        case Logistic():
            return np.log(target.mean / (1 - target.mean))
        case Softmax() | Poisson():
            return np.log(target.mean)
        case Huber():
            return np.array([median(rows, target.of)])
        case Quantile(q):
            return quantiles(rows, target.of, [q])
    return np.full(target.outputs, np.nan)
