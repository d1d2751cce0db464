"""Predictions and their intervals, from the few arrays that a fit leaves behind."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .arrays import Floats
from .errors import InputError


@dataclass(frozen=True)
class Line:
    """h(x) = level + coef·(x − centre), which unlike w·x + b loses nothing to large offsets."""

    centre: Floats  # (d,)
    level: Floats  # (k,)
    coef: Floats  # (k, d)

    def predict(self, X: Floats) -> Floats:
        return self.centred(X) @ self.coef.T + self.level

    def centred(self, X: NDArray[Any]) -> Floats:
        last_bits = np.where(abs(X) > 2**53, X & 0x7FF, 0) if X.dtype.kind in "iu" else None
        if last_bits is None:
            return np.asarray(X - self.centre)
        return np.asarray((X - last_bits) - self.centre + last_bits)  # float64 would round them off


@dataclass(frozen=True)
class Uncertainty:
    """For z = (1, x − centre), the variance of h(x) is ‖z·root‖² times that of a typical row.

    With dependent columns that holds only for rows that obey the same dependencies. Those are the
    rows for which (z·root)·back returns z, to within `slack`.
    """

    root: Floats  # (1 + d, rank)
    back: Floats  # (rank, 1 + d)
    slack: Floats  # (1 + d,), infinite for the columns that are in no dependency
    row_sd: Floats  # (k,), the residual standard deviation of a row of mean weight
    mean_weight: float
    degrees_of_freedom: int

    def leverage(self, centred: Floats) -> Floats:
        """‖z·root‖² for each row; NaN where the data does not determine the prediction."""
        Z = np.insert(centred, 0, 1.0, axis=1)
        U, tied = Z @ self.root, np.isfinite(self.slack)
        leverage: Floats = np.square(U).sum(axis=1)
        allowed = np.outer(1 + np.sqrt(leverage), self.slack[tied])
        leverage[(np.abs(U @ self.back[:, tied] - Z[:, tied]) > allowed).any(axis=1)] = np.nan
        return leverage

    def half_width(self, centred: Floats, level: float, weights: Floats | None) -> Floats:
        """Half the width of the interval that holds a new row's target, (n, k)."""
        own = 1.0 if weights is None else self.mean_weight / np.where(weights > 0, weights, np.nan)
        spread = np.outer(np.sqrt(own + self.leverage(centred)), self.row_sd)
        return t_quantile(level, self.degrees_of_freedom) * spread


def require_level(level: float) -> None:
    if isinstance(level, str) or not 0 < level < 1:
        raise InputError(f"The level is {level}. Use a share between 0 and 1, such as 0.95.")


def t_quantile(level: float, degrees_of_freedom: float) -> float:
    """How many standard errors each way make an interval of this level."""
    from scipy.special import stdtrit

    require_level(level)
    return -float(stdtrit(degrees_of_freedom, (1 - level) / 2))
