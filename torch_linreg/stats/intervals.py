"""Tests and intervals: for the coefficients, and for new rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import require_share
from ..support.tensors import Floats
from ..support.text import prints_anywhere

BY_TERM = "estimate", "stderr", "t", "p", "lower", "upper"


@prints_anywhere
@dataclass(frozen=True)
class CoefficientTable:
    """One entry per term, the intercept first. Several targets add a first axis."""

    terms: list[str]
    estimate: Floats
    stderr: Floats
    t: Floats
    p: Floats
    lower: Floats
    upper: Floats
    f: Floats  # the test that every coefficient but the intercept is zero
    f_p: Floats
    targets: list[str] | None = None  # or classes, along that axis

    def columns(self) -> dict[str, Any]:
        """With an entry for each term, of one target after another."""
        names = {"term": self.terms * len(self.targets or [""])}
        if self.targets:
            names = {"target": [name for name in self.targets for _ in self.terms]} | names
        return names | {name: getattr(self, name).ravel() for name in BY_TERM}

    def to_frame(self) -> Any:
        """A pandas DataFrame with a row for each term."""
        import pandas as pd

        return pd.DataFrame(self.columns()).set_index(
            ["target", "term"] if self.targets else "term"
        )

    @staticmethod
    def of(
        terms: list[str], estimate: Floats, stderr: Floats, freedom: float, level: float
    ) -> "CoefficientTable":
        """With no F test."""
        from scipy.special import stdtr

        spread = np.where(stderr > 0, stderr, np.nan)  # an exact fit has errors of zero
        t = estimate / spread
        margin = t_quantile(level, freedom) * spread
        p = 2 * stdtr(freedom, -np.abs(t))
        lower = estimate - margin
        upper = estimate + margin
        no_test = np.full(len(t), np.nan)
        return CoefficientTable(terms, estimate, stderr, t, p, lower, upper, no_test, no_test)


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
    require_share(level, "The level", 0.95)


def t_quantile(level: float, degrees_of_freedom: float) -> float:
    """How many standard errors each way make an interval of this level."""
    from scipy.special import stdtrit

    require_level(level)
    return -float(stdtrit(degrees_of_freedom, (1 - level) / 2))
