"""Notice that a cost has no minimum, as when the classes are separated.

Newton's steps then keep their length, while the curvature along them fades. The proof is that the
cost has not risen even a long way off.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..errors import NoMinimumError, option
from ..rows.operator import Block
from ..support.tensors import Floats, to_numpy
from .driver import Objective, Point

COLLAPSED = 1e-4  # of the first curvature
FADED = 1e-10
MAX_OVERFLOWS = 20
NEARER = 1e-5  # of the distance that is beyond any minimum
LARGE_EFFECT = 10  # on h, at which a row's slope may be lost in the others' rounding
MOST_TRIED = 6  # coefficients
LONG_STREAK = 10  # steps in a row, each as long as the last and of less use


class Separation:
    """This watches one descent, and raises NoMinimumError."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.spread = objective.preconditioner.spread
        self.first_curvature = math.nan
        self.last_fall = math.inf
        self.streak = 0
        self.overflows = 0  # steps that were taken back, since the cost was not finite
        self.direction: Floats | None = None  # of a long streak

    def check(self, point: Point) -> None:
        """Look at each point that is kept."""
        if math.isnan(self.first_curvature):
            self.first_curvature = point.curvature
        is_fading = 0.05 * self.last_fall < point.fall < 0.9 * self.last_fall
        self.last_fall = point.fall
        has_collapsed = point.curvature_along <= COLLAPSED * self.first_curvature and point.fall > 0
        self.streak = self.streak + 1 if is_fading and has_collapsed else 0
        if self.streak >= LONG_STREAK and not self._is_penalised(point.move):
            self.direction = point.move
        if has_collapsed and self.is_possible:
            self._look_along(point, point.move, point.length)

    @property
    def is_possible(self) -> bool:
        return not (self.objective.target.family.of_residuals or math.isnan(self.first_curvature))

    def conclude(
        self,
        point: Point,
        travel_below: Callable[[float], tuple[Floats, float]],
        has_a_minimum: bool,
    ) -> None:
        """Look again when the descent has ended, whether or not it seems to have found a minimum.

        A step may have leapt to where nothing is left to see of the cost, not even its slope. And
        a cost that overflows far away shows only a streak of long steps.
        """
        move, length = travel_below(FADED * self.first_curvature)
        if length:
            self._look_along(point, move, length)
        if has_a_minimum:
            return
        if self.direction is not None:
            raise self._error(self.direction)
        if self.overflows > MAX_OVERFLOWS:
            raise NoMinimumError(
                "The cost has no minimum where it is finite: it falls until it becomes infinite or "
                "NaN. Write it so that it cannot overflow: log(1 + eˣ) as softplus. If classes are "
                f"separated, give {option('l2')} a small penalty too."
            )

    def look_around(self, theta: Tensor, slope: float, faded: Floats | None) -> None:
        """Try the likeliest moves, for steps that give no clean direction until very late.

        They are θ itself, the part of it that sets a class apart, and a step with no curvature.
        """
        at = to_numpy(theta)
        self.look_far(at, at, slope)
        self.look_far(at, self._of_classes_apart(theta), slope)
        if faded is not None:  # it also has a trace of other directions, and so cannot go as far
            self._try(
                at,
                faded,
                NEARER * self.objective.far(at) / np.abs(faded * self.spread).max(),
                slope,
            )

    def look_at_the_largest(self, theta: Floats, slope: float) -> None:
        """Try the largest coefficients one by one, with either end of the column held still.

        A step may have leapt to where the rows of a level have no slope left to show.
        """
        rows, units = self.objective.operator
        effects = np.abs(theta[:, units.columns])
        for place in np.argsort(-effects, axis=None)[:MOST_TRIED]:
            output, column = np.unravel_index(place, effects.shape)
            if effects[output, column] * 2 < LARGE_EFFECT:
                return
            extent = rows.extent()
            ends = np.array([extent.least[column], extent.most[column]]) - units.shift[column]
            for end in ends / units.scale[column] if units.intercept else [0.0]:
                move = np.zeros_like(theta)
                move[output, 0] = -end
                move[output, units.intercept + column] = 1
                self.look_far(theta, move * theta[output, units.intercept + column], slope)

    def look_far(self, theta: Floats, move: Floats, slope: float) -> None:
        self._try(theta, move, self.objective.far(theta) / np.abs(move * self.spread).max(), slope)

    def _of_classes_apart(self, theta: Tensor) -> Floats:
        """Return the rows of θ whose h is higher for all their class's rows than for any other."""
        operator = self.objective.operator
        target = self.objective.target
        if target.classes is None or not operator.units.intercept:
            return np.zeros(theta.shape)

        def of(block: Block) -> Tensor:
            h = block.matvec(theta)
            y = target.y(block.batch)
            depth = h.new_full(h.shape[1:], -math.inf)
            depth.scatter_reduce_(0, y, -h.gather(1, y[:, None])[:, 0], "amax")
            return torch.stack([depth, h.scatter(1, y[:, None], -math.inf).amax(dim=0)])

        depth, others = to_numpy(operator.total(of, torch.maximum, vectors=len(theta)))
        move = to_numpy(theta).copy()
        move[:, 0] -= (others - depth) / 2
        return np.where((np.isfinite(depth) & (others < -depth))[:, None], move, 0.0)

    def _is_penalised(self, move: Floats) -> bool:
        """Tell whether a penalty will stop this move in the end."""
        penalty = self.objective.penalty
        effects = np.abs(move * self.spread)
        held = np.where(penalty.l1 + penalty.l2 > 0, effects, 0)
        return bool(held.max() > 1e-3 * effects.max())

    def _look_along(self, point: Point, move: Floats, length: float) -> None:
        """Raise if the cost has not risen even a long way off."""
        self._try(point.theta, move, self.objective.far(point.theta) / length, point.slope)

    def _try(self, theta: Floats, move: Floats, times: float, slope: float) -> None:
        objective = self.objective
        if not move.any() or (objective.target.family.is_likelihood and self._is_penalised(move)):
            return
        if objective.cost(theta + move * times) <= objective.cost(theta) + 1e-3 * slope:
            raise self._error(move)

    def _error(self, move: Floats) -> NoMinimumError:
        rows, units = self.objective.operator
        effects = np.abs(move * self.spread).max(axis=0)
        least = effects.max() / 50
        of_columns = effects[units.columns]
        if np.linalg.norm(of_columns) > least:  # however many columns share it
            least = min(least, of_columns.max() / 2)
        order = [j for j in np.argsort(-of_columns) if of_columns[j] > least]
        if not order:
            return NoMinimumError(
                "The cost has no minimum: it falls for ever as the intercept moves. Check that the "
                "target is within its domain and has more than one outcome."
            )
        columns = [rows.schema.names[j] if rows.schema.names else f"x{j}" for j in order]
        error = self.objective.target.family.separated_by(columns)
        if units.intercept and np.abs(move @ units.origin).max() > least:
            error.against_zero = columns
        return error
