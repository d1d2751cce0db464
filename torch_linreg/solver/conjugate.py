"""Newton's direction by conjugate gradients, for a few rows of many coefficients on a CPU.

A product with the Hessian then takes a fraction of what the loop spends on a step. So a dozen good
directions are quicker than a hundred of L-BFGS's.
"""

import numpy as np
from torch import Tensor

from ..rows.operator import Block
from ..support.devices import CPU
from ..support.tensors import Floats, to_numpy
from .axes import Axes
from .driver import Objective

QUICK_PRODUCT = 2**20  # rows × coefficients, on the axes
MOST_PRODUCTS = 250  # for one direction
ROUGHEST = 0.3  # of the gradient, which a direction may leave
ROUNDING = 1e-14  # of a row's slope


def products_are_quick(objective: Objective, axes: Axes) -> bool:
    rows = objective.operator.rows
    target = objective.target
    is_small = rows.count * target.outputs * axes.preconditioner.size <= QUICK_PRODUCT
    has_product = target.outputs == 1 or target.family.multiplies_by_curvature
    return is_small and has_product and rows.device == CPU and not objective.penalty.has_l1


class ConjugateGradients:
    """This holds the rows on the axes, where the ridge is diagonal."""

    def __init__(self, objective: Objective, axes: Axes, block: Block) -> None:
        self.target = objective.target
        self.block = block
        self.y = self.target.y(block.batch)
        self.U = to_numpy(axes.rows_of(block, objective.operator.units))
        self.shares = (
            to_numpy(block.batch.weights_or_ones)[:, 0] / objective.operator.rows.total_weight
        )
        self.ridge = to_numpy(axes.ridge)
        self.first = 0.0  # the first gradient's squared length
        self.was_cut_short = False  # whether the last direction was left rougher than it should be

    def solve(self, theta: Tensor, gradient: Floats, scale: Floats, slope: float) -> Floats:
        """Return about H⁻¹·gradient, more closely as that shrinks. `scale`² is about H⁻¹."""
        times = self.target.family.curvature_times(self.block.matvec(theta), self.y)
        inverse = scale * scale
        flat = None if self.target.flat is None else to_numpy(self.target.flat)
        found = np.zeros_like(gradient)
        direction = np.zeros_like(gradient)
        residual = gradient.copy()
        size = enough = np.inf
        for count in range(MOST_PRODUCTS):
            preconditioned = residual * inverse
            if flat is not None:
                preconditioned -= flat @ (flat.T @ preconditioned)
            earlier = size
            size = float(np.vdot(residual, preconditioned))
            if not count:
                self.first = self.first or size
                forcing = min(ROUGHEST**2, (size / self.first) ** 0.5)
                enough = max(forcing * size, (ROUNDING * slope) ** 2)
            elif not size > enough:
                break
            direction *= size / earlier
            direction += preconditioned
            product = (times(direction @ self.U.T) * self.shares) @ self.U
            product += self.ridge * direction
            curvature = np.vdot(direction, product)
            if not curvature > 0:
                return found if count else preconditioned
            found += size / curvature * direction
            residual -= size / curvature * product
        self.was_cut_short = bool(size > enough)
        return found
