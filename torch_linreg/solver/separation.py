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
from ..support.parallel import added
from ..support.tensors import Floats, to_device, to_numpy
from .driver import Objective, Point
from .preconditioners import Preconditioner

COLLAPSED = 1e-4  # of the first curvature
FADED = 1e-10
MAX_OVERFLOWS = 20
NEARER = 1e-5  # of the distance that is beyond any minimum
SATURATED = 1e-6  # of a row's typical slope: a prediction with less has no say in the fit
ROUNDS = 3  # of conjugate gradients, each of which gains four digits
MOST_PRODUCTS = 100  # in a round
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
        if faded is not None:
            self._look_along_rough(at, faded, slope)

    def look_at_the_saturated(self, theta: Floats, slope: float, axes: Preconditioner) -> None:
        """Try the part of θ that moves only the predictions which have no slope left.

        Where only some rows or classes are separated, the steps stop once those are saturated.
        Conjugate gradients take from θ all that the other predictions determine.
        """
        from scipy.sparse.linalg import LinearOperator, cg

        rows = self.objective.operator.rows
        flat = self.objective.target.flat
        at = to_device(theta, rows.device)

        def product(move: Tensor) -> Floats:
            gradient = self._unsaturated_product(at, move, SATURATED * slope)
            return to_numpy(axes.whiten(gradient)).ravel()

        def as_move(whitened: Floats) -> Tensor:
            return axes.unwhiten(to_device(whitened.reshape(len(theta), -1), rows.device))

        size = len(theta) * axes.size
        gram = LinearOperator((size, size), lambda each: product(as_move(each)), dtype=float)
        move = at if flat is None else at - flat @ (flat.T @ at)
        for _ in range(ROUNDS):
            determined, _ = cg(gram, product(move), rtol=1e-4, maxiter=MOST_PRODUCTS)
            move = move - as_move(determined)
            rest = to_numpy(move)
            if np.linalg.norm(rest * self.spread) * rows.count**0.5 < 1:  # it saturates no row
                return
        self._look_along_rough(theta, rest, slope)

    def _unsaturated_product(self, theta: Tensor, move: Tensor, least_slope: float) -> Tensor:
        """Multiply a move by the Gram matrix of the predictions that have a slope at θ."""
        operator = self.objective.operator
        target = self.objective.target

        def of(block: Block) -> Tensor:
            _, slopes = target.family.slopes(block.matvec(theta), target.y(block.batch), None)
            counts = slopes.abs() > least_slope
            change = block.matvec(move) * counts
            for direction in [] if target.flat is None else target.flat.T:
                ignored = direction * counts
                share = (change @ direction) / (ignored @ direction)
                change -= ignored * share.nan_to_num()[:, None]
            return block.rmatvec(block.batch.weigh(change))

        total: Tensor = operator.plain_total(of, added, len(theta), torch.float64)
        l1, l2 = self.objective.penalty.tensors
        return total / operator.rows.total_weight + (l1 + l2) * move

    def look_far(self, theta: Floats, move: Floats, slope: float) -> None:
        self._try(theta, move, self.objective.far(theta) / np.abs(move * self.spread).max(), slope)

    def _look_along_rough(self, theta: Floats, move: Floats, slope: float) -> None:
        """Go less far along a move that also has a trace of other directions."""
        length = np.abs(move * self.spread).max()
        self._try(theta, move, NEARER * self.objective.far(theta) / length, slope)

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
