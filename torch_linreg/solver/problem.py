"""What is minimised: the weighted mean of a cost over the rows, plus a penalty."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..costs import half_square
from ..rows.schema import Extent
from ..rows.source import Rows
from ..rows.units import Units, survey
from ..support.double_double import Wide
from ..support.native import Native, beside
from ..support.tensors import Floats


@dataclass(frozen=True)
class RowCost:
    """All that the solver knows of a cost. The factor takes its curvature in h to be about 1."""

    of_rows: Callable[[Tensor, Tensor], Tensor]  # from h and y, each (n, k), to (n, k)
    typical_slope: Callable[[Floats], Floats]  # the size of a row's ∂cost/∂h, from the mean cost
    rescales: bool  # whether h, y → a·h + c, a·y + c only multiplies it by a²


def _typical_residual(mean_cost: Floats) -> Floats:
    return np.sqrt(2 * mean_cost)


SQUARES = RowCost(half_square, _typical_residual, rescales=True)


@dataclass(frozen=True)
class Ridge:
    """Σ cⱼ θⱼ² / 2, for each row of θ (k, p). It adds the curvature c to the Hessian's diagonal."""

    curvature: Floats

    def __call__(self, theta: Native) -> Native:
        return (beside(self.curvature, theta) * theta**2).sum(1) / 2

    def wide_gradient(self, theta: Wide) -> Wide:
        """What autograd gives, to twice the digits."""
        return theta.times(beside(self.curvature, theta.high))

    def in_units(self, units: Units) -> "Ridge":
        """On θ in place of w. The intercept is never penalised."""
        return Ridge(units.lead(self.curvature / units.scale / units.scale, 0.0))

    def __bool__(self) -> bool:
        return bool(self.curvature.any())


class Problem(NamedTuple):
    rows: Rows
    units: Units
    cost: RowCost
    penalty: Ridge  # in those units


def in_standard_units(
    rows: Rows, extent: Extent, intercept: bool, cost: RowCost, penalty: Ridge
) -> Problem:
    units = survey(
        extent, rows.schema, intercept, np.sqrt(penalty.curvature), targets=cost.rescales
    )
    return Problem(rows, units, cost, penalty.in_units(units))
