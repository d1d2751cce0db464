"""The test that several coefficients are all zero."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..solver.solution import Solution
from ..support.tensors import Floats
from ..support.text import for_stdout, number

UNTIED = 1e-5  # the most that a combination may lean on a dependency, in standard units


@dataclass(frozen=True)
class JointTest:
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
        name = f"χ²({self.restrictions})" if self.degrees_of_freedom is None else name
        return f"{name} = {number(self.statistic, '.5g')}"


def testable(solution: Solution, terms: NDArray[np.intp]) -> Floats:
    """(q, p): a basis for the combinations of these terms that the data determines.

    Testing those is the same as comparing the fit with one that lacks the terms.
    """
    units = solution.units
    dependent = solution.coordinates.dependent
    chosen: Floats = (terms[:, None] == np.arange(units.size)).astype(float)
    if not dependent.any():
        return chosen
    of_theta = chosen.copy()
    if units.intercept:
        of_theta[terms == 0] = units.origin
    forth, back = solution.coordinates.ties
    sizes = np.linalg.norm(of_theta, axis=1, keepdims=True)
    tied = of_theta[:, dependent]
    leaning = (tied @ forth[dependent] @ back[:, dependent] - tied) / sizes
    combinations, strengths, _ = np.linalg.svd(leaning)
    return np.asarray(combinations.T[(strengths > UNTIED).sum() :] @ (chosen / sizes))
