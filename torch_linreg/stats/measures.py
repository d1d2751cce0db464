"""How well predictions do, in the terms that suit their cost."""

import numpy as np
import torch
from torch import Tensor

from ..costs import Cost, Huber, Logistic, Poisson, Quantile, Softmax
from ..rows.order import median, quantiles
from ..rows.source import Rows
from ..solver.derivatives import totals_of
from ..solver.targets import Target
from ..support.native import beside
from ..support.tensors import Floats


def compared(
    cost: Cost, constant: Floats, h: Tensor, y: Tensor, weights: Tensor | None
) -> dict[str, Floats]:
    """Weighted totals for h and for the constant, by their means' names. An error is first."""
    own, known = _measured(cost, h, y, weights), np.isfinite(constant).all()
    base = _measured(cost, beside(constant, h).expand_as(h), y, weights) if known else {}
    return {name: np.array([float(own[name]), float(base.get(name, np.nan))]) for name in own}


def _measured(cost: Cost, h: Tensor, y: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
    if not (each := _of_rows(cost, h, y)):
        return {"mean cost": totals_of(cost)(h, y, weights)[0]}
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
