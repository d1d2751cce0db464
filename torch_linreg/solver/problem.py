"""What is minimised: the weighted mean of a cost over the rows, plus a penalty."""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
from torch import Tensor

from ..rows.source import Rows
from ..rows.units import Extent, Units, survey
from ..support.double_double import Wide
from ..support.tensors import Floats, beside

Theta = TypeVar("Theta", Tensor, Floats)


@dataclass(frozen=True)
class Penalty:
    """Σ l1ⱼ |θⱼ| + l2ⱼ θⱼ² / 2, for each row of θ (k, p). Each is (p,) or (k, p)."""

    l1: Floats
    l2: Floats

    def __call__(self, theta: Theta) -> Theta:
        """Autograd sees only the smooth part. The kink is for the step to deal with."""
        sizes = abs(theta.detach() if isinstance(theta, Tensor) else theta)
        each = beside(self.l1, theta) * sizes + beside(self.l2, theta) * theta**2 / 2
        return cast(Theta, each.sum(1))

    def wide_gradient(self, theta: Wide) -> Wide:
        """What autograd gives, to twice the digits."""
        return theta.times(beside(self.l2, theta.high))

    def in_units(self, units: Units) -> "Penalty":
        """On θ in place of w. The intercept is never penalised."""
        l1 = (
            self.l1 / units.scale / units.y_scale[:, None] if np.count_nonzero(self.l1) else self.l1
        )
        return Penalty(units.lead(l1, 0.0), units.lead(self.l2 / units.scale / units.scale, 0.0))

    def of_target(self, at: int) -> "Penalty":
        return Penalty(*(each[at] if each.ndim > 1 else each for each in (self.l1, self.l2)))

    @property
    def is_one_ridge(self) -> bool:
        return self.l2.ndim == 1 and not np.count_nonzero(self.l1)

    def __bool__(self) -> bool:
        return bool(np.count_nonzero(self.l1) or np.count_nonzero(self.l2))


class Problem(NamedTuple):
    rows: Rows
    units: Units
    penalty: Penalty  # in those units


def in_standard_units(rows: Rows, extent: Extent, intercept: bool, penalty: Penalty) -> Problem:
    least_scale = np.sqrt(penalty.l2 if penalty.l2.ndim == 1 else penalty.l2.min(axis=0))
    units = survey(extent, rows.schema, intercept, least_scale)
    return Problem(rows, units, penalty.in_units(units))
