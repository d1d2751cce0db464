"""The penalty on the coefficients."""

from dataclasses import dataclass

from torch import Tensor

from .double_double import Wide
from .units import Units


@dataclass(frozen=True)
class Ridge:
    """Σ cⱼ θⱼ² / 2, for each row of θ (k, p). It adds the curvature c to the Hessian's diagonal."""

    curvature: Tensor

    def __call__(self, theta: Tensor) -> Tensor:
        return (self.curvature * theta.square()).sum(dim=1) / 2

    def wide_gradient(self, theta: Wide) -> Wide:
        """What autograd gives, to twice the digits."""
        return theta.times(self.curvature)

    def in_units(self, units: Units) -> "Ridge":
        """On θ in place of w. The intercept is never penalised."""
        return Ridge(units.lead(self.curvature / units.scale / units.scale, 0.0))

    def __bool__(self) -> bool:
        return bool(self.curvature.any())
