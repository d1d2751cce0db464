"""Predictions and their intervals, from the few arrays that a fit leaves behind."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..support.tensors import Floats


@dataclass(frozen=True)
class Line:
    """h(x) = level + coef·(x − centre), which unlike w·x + b loses nothing to large offsets."""

    centre: Floats  # (d,)
    level: Floats  # (k,)
    coef: Floats  # (k, d)

    def predict(self, X: Floats) -> Floats:
        return self.at(self.centred(X))

    def at(self, centred: Floats) -> Floats:
        return centred @ self.coef.T + self.level

    def centred(self, X: NDArray[Any]) -> Floats:
        last_bits = np.where(abs(X) > 2**53, X & 0x7FF, 0) if X.dtype.kind in "iu" else None
        if last_bits is None:
            return np.asarray(X - self.centre)
        return np.asarray((X - last_bits) - self.centre + last_bits)  # float64 would round them off


@dataclass(frozen=True)
class Dependencies:
    """What held among the dependent columns in every fitted row.

    For those columns of x − centre and u = x·forth, u·back returns x to within slack + drift·‖u‖.
    Where it does not, another equally good set of coefficients would predict something else.
    """

    columns: NDArray[np.int64]  # (t,)
    forth: Floats  # (t, their rank)
    back: Floats  # (their rank, t)
    slack: Floats  # (t,)
    drift: Floats  # (t,)
    few_rows: bool  # fewer rows than coefficients, so that nearly every new row breaks them

    def breaches(self, centred: Floats) -> NDArray[np.bool_]:
        """(n, t): in which of the columns each row breaks a dependency."""
        x = centred[:, self.columns]
        u = x @ self.forth
        allowed = self.slack + np.outer(np.linalg.norm(u, axis=1), self.drift)
        return np.asarray(np.abs(u @ self.back - x) > allowed)

    def broken(self, centred: Floats) -> NDArray[np.bool_]:
        return np.asarray(self.breaches(centred).any(axis=1))

    def withheld(self, centred: Floats) -> NDArray[np.bool_]:
        """The rows that get no prediction. With few rows, minimum norm is the model."""
        return np.zeros(len(centred), dtype=bool) if self.few_rows else self.broken(centred)


@dataclass(frozen=True)
class Uncertainty:
    """For z = (1, x − centre), the variance of h(x) is ‖z·root‖² times that of a typical row."""

    root: Floats  # (1 + d, rank)
    row_sd: Floats  # (k,), the residual standard deviation of a row of mean weight
    mean_weight: float
    degrees_of_freedom: int

    def half_width(self, centred: Floats, level: float, weights: Floats | None) -> Floats:
        """Half the width of the interval that holds a new row's target, (n, k)."""
        own = 1.0 if weights is None else self.mean_weight / np.where(weights > 0, weights, np.nan)
        leverage = np.square(self.root[0] + centred @ self.root[1:]).sum(axis=1)
        spread = np.outer(np.sqrt(own + leverage), self.row_sd)
        return t_quantile(level, self.degrees_of_freedom) * spread


def require_level(level: float) -> None:
    if isinstance(level, str) or not 0 < level < 1:
        raise InputError(f"The level is {level}. Use a share between 0 and 1, such as 0.95.")


def t_quantile(level: float, degrees_of_freedom: float) -> float:
    """How many standard errors each way make an interval of this level."""
    from scipy.special import stdtrit

    require_level(level)
    return -float(stdtrit(degrees_of_freedom, (1 - level) / 2))
