"""Tests and intervals: for the coefficients, and for new rows."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import require_share
from ..support.tensors import Floats
from ..support.text import for_stdout, number, prints_anywhere

BY_TERM = "estimate", "stderr", "t", "p", "lower", "upper"


@prints_anywhere
@dataclass(frozen=True)
class CoefficientTable:
    """It has one entry per term, the intercept first. Several targets add a first axis."""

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

    @staticmethod
    def of(
        terms: list[str], estimate: Floats, stderr: Floats, freedom: float, level: float
    ) -> "CoefficientTable":
        """Make a table that has no F test."""
        from scipy.special import stdtr

        spread = np.where(stderr > 0, stderr, np.nan)  # an exact fit has errors of zero
        t = estimate / spread
        p = 2 * stdtr(freedom, -np.abs(t))
        margin = t_quantile(level, freedom) * spread
        bounds = estimate - margin, estimate + margin
        return CoefficientTable(
            terms, estimate, stderr, t, p, *bounds, *np.full((2, len(t)), np.nan)
        )

    def columns(self) -> dict[str, Any]:
        """Return columns with an entry for each term, of one target after another."""
        names = {"term": self.terms * len(self.targets or [""])}
        if self.targets:
            names = {"target": [name for name in self.targets for _ in self.terms]} | names
        return names | {name: getattr(self, name).ravel() for name in BY_TERM}

    def to_frame(self) -> Any:
        """Return a pandas DataFrame with a row for each term."""
        import pandas as pd

        index = ["target", "term"] if self.targets else "term"
        return pd.DataFrame(self.columns()).set_index(index)


@dataclass(frozen=True)
class JointTest:
    """This is the test that several coefficients are all zero."""

    statistic: float  # F, or χ² where the tests are by z
    restrictions: int  # how many of the coefficients the data can tell apart
    degrees_of_freedom: int | None  # None for χ²
    p: float

    @staticmethod
    def of(wald: float, restrictions: int, freedom: int | None) -> "JointTest":
        from scipy.special import chdtrc, fdtrc

        if freedom is None:
            return JointTest(wald, restrictions, None, float(chdtrc(restrictions, wald)))
        f = wald / (restrictions or math.nan)
        return JointTest(f, restrictions, freedom, float(fdtrc(restrictions, freedom, f)))

    def __str__(self) -> str:
        return for_stdout(self.describe())

    def describe(self) -> str:
        name = f"F({self.restrictions}, {self.degrees_of_freedom})"
        if self.degrees_of_freedom is None:
            name = f"χ²({self.restrictions})"
        return f"{name} = {number(self.statistic, '.5g')}"


@dataclass(frozen=True)
class Uncertainty:
    """For z = (1, x − centre), the variance of h(x) is ‖z·root‖² times that of a typical row."""

    root: Floats  # (1 + d, rank)
    row_sd: Floats  # (k,), the residual standard deviation of a row of mean weight
    mean_weight: float
    degrees_of_freedom: int

    def half_width(self, centred: Floats, level: float, weights: Floats | None) -> Floats:
        """Return half the width of the interval that holds a new row's target, (n, k)."""
        own = 1.0 if weights is None else self.mean_weight / np.where(weights > 0, weights, np.nan)
        leverage = np.square(self.root[0] + centred @ self.root[1:]).sum(axis=1)
        spread = np.outer(np.sqrt(own + leverage), self.row_sd)
        return t_quantile(level, self.degrees_of_freedom) * spread


def require_level(level: float) -> None:
    require_share(level, "The level", 0.95)


def t_quantile(level: float, degrees_of_freedom: float) -> float:
    """Return how many standard errors each way make an interval of this level."""
    from scipy.special import stdtrit

    require_level(level)
    return -float(stdtrit(degrees_of_freedom, (1 - level) / 2))
