"""A step that needs only gradients: L-BFGS, which learns the curvature from how they change.

It starts from the blocks of curvature.py, and corrects those by its latest steps. Under l1 it moves
only the coefficients that are in use or are being pulled away from zero, and stops any at zero.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..rows.operator import Block, Operator
from ..support.tensors import Floats, Native, in_torch, library, native, on_host, to_numpy
from .axes import Axes
from .conjugate import ConjugateGradients, suits_conjugate_gradients
from .curvature import Curvature
from .driver import Evaluation, Objective
from .newton import is_better, shortening
from .stopping import COST_ROUNDING

SHORT = 8  # steps, for which the most curved rows are not worth finding
MOST_PAIRS = 20
FEWEST_PAIRS = 4
PAIR_NUMBERS = 2**27  # in all the steps that are remembered
NARROW_ROUNDING = 1e-6  # a relative change this small says nothing of a cost found in float32
LEAST_CURVATURE = 1e-4  # of a row's slope over the target's spread, for a cost that is straight


class Stride(NamedTuple):
    """This records where the last step led."""

    is_kept: bool  # if not, that step was shortened
    cost: float  # with the penalty
    slope: float  # a row's, by h, as a root mean square
    gradient: float  # the whitened length of what breaks the optimality conditions
    bound: float  # the most that a ridge lets the cost be above its minimum
    curvature: float  # a row's, by h, as a mean, when that was last found
    length: float  # about the root mean square of the step's change in h
    curvature_along: float  # the step
    fall: float  # of the cost over the step
    theta: Floats | None  # if it was asked for


class Pairs:
    """These are the latest steps s, and the changes y of the gradient over them, with s·y = 1.

    The two loops of L-BFGS are taken as products with R⁻¹, for the upper triangle R of SYᵀ.
    """

    def __init__(self, like: Native) -> None:
        size = math.prod(like.shape)
        count = min(max(PAIR_NUMBERS // size, FEWEST_PAIRS), MOST_PAIRS)
        zeros = library(like).zeros
        self.S, self.Y = zeros((2, count, size), dtype=like.dtype, device=like.device)
        self.inverse = zeros((count, count), dtype=like.dtype, device=like.device)
        self.added = 0

    def add(self, step: Native, change: Native, product: float) -> None:
        """Put a pair in the place of the oldest."""
        at = self.added % len(self.S)
        self.added += 1
        self.S[at] = step.reshape(-1) / product**0.5
        self.Y[at] = change.reshape(-1) / product**0.5
        self.inverse[at] = 0
        self.inverse[:, at] = 0
        self.inverse[:, at] = -(self.inverse @ (self.S @ self.Y[at]))
        self.inverse[at, at] = 1

    def solve(self, gradient: Native, curvature: Curvature) -> Native:
        """Return about H⁻¹·gradient. The blocks are first scaled to agree with the latest pair."""
        if not self.added:
            return curvature.solve(gradient[:, None])[:, 0]
        shares = self.inverse @ (self.S @ gradient.reshape(-1))
        rest = gradient - (shares @ self.Y).reshape(gradient.shape)
        latest = self.Y[(self.added - 1) % len(self.S)].reshape(gradient.shape)
        both = curvature.solve(library(rest).stack([rest, latest], 1))
        found = both[:, 0].reshape(-1) / (both[:, 1] * latest).sum()
        found += (shares - self.Y @ found) @ self.inverse @ self.S
        return found.reshape(gradient.shape)


class _Base(NamedTuple):
    """This holds the latest point that was kept, in native arrays."""

    theta: Native
    cost: float
    gradient: Native  # of all but the l1 penalty
    whitened: Native  # the same on the axes
    violation: Native  # on the axes
    direction: Native  # of the full step, also there


class QuasiNewton:
    """Each call judges the point that the last one led to, and goes on from the best so far."""

    base: _Base
    curvature: Curvature
    conjugate: ConjugateGradients | None  # which gives the directions instead, if that is quicker
    step: Native  # the last, on the axes

    def __init__(self, axes: Axes, like: Tensor, reports_theta: bool) -> None:
        self.axes = axes
        self.variance = native(axes.variance)
        self.pairs = Pairs(native(axes.preconditioner.whiten(like.detach())))
        self.reports_theta = reports_theta
        self.kept = 0  # points
        self.due = 0  # how many there will be when the curvature is next found

    def begin(self, objective: Objective, rows: Block | Operator) -> None:
        """Begin a descent, whose costs cannot be compared with those of the last."""
        self.objective = objective
        self.rows = rows
        self.conjugate = None
        is_precise = objective.dtype == torch.float64
        if (
            isinstance(rows, Block)
            and is_precise
            and suits_conjugate_gradients(objective, self.axes)
        ):
            self.conjugate = ConjugateGradients(objective, self.axes, rows)
        self.rounding = COST_ROUNDING if objective.dtype == torch.float64 else NARROW_ROUNDING
        self.is_first = True
        self.share = 1.0
        self.backtracks = 0

    def __call__(self, theta: Tensor, gradient: Tensor, found: Evaluation) -> Stride:
        penalty = self.objective.penalty
        whiten = self.axes.preconditioner.whiten
        if self.is_first and self.kept >= self.due:
            self._find_curvature(theta, found)
        here = native(theta) + 0.0
        whitened = violation = native(whiten(gradient))
        left = penalty.violation(theta, gradient)
        if penalty.has_l1:
            violation = native(whiten(left))
        figures = [
            native(found.costs)[0],
            native(found.squared_slope)[()],
            _dot(violation, violation),
        ]
        figures += [self._bound(native(left)), native(self.curvature.mean).mean()]
        if not self.is_first:
            figures += self._figures_of_the_step(here, native(gradient), whitened)
        xp = library(here)
        parts = [xp.stack(figures), here.reshape(-1)[: None if self.reports_theta else 0]]
        numbers = on_host(xp.hstack(parts))  # the one wait
        cost, slope, length_of_gradient, bound, curvature, *rest = numbers[: len(figures)].tolist()
        promised, slope_along, product, squared_length = rest or [0.0] * 4

        is_kept = self.is_first or (
            promised >= 0
            and is_better(self.base.cost, promised, 1, cost, slope_along, self.rounding)
        )
        fall = (
            promised - slope_along
        ) / 2  # which keeps its digits when the costs have lost theirs
        if not self.is_first and promised > 1e3 * self.rounding * abs(cost):
            fall = self.base.cost - cost
        if not is_kept:
            self.share *= shortening(promised, slope_along, self.backtracks)
            self.backtracks += 1
        elif math.isfinite(cost + length_of_gradient):
            if product > 0:
                change = whitened - self.base.whitened
                self.pairs.add(
                    self.step, change * (self.step != 0) if penalty.has_l1 else change, product
                )
            if self.kept >= self.due:
                self._find_curvature(theta, found)
            self._keep(_Base(here, cost, native(gradient), whitened, violation, None), slope**0.5)
        if not self.is_first:
            theta.copy_(self._next_point())
        at = numbers[len(figures) :].reshape(here.shape) if self.reports_theta else None
        along = product / squared_length if squared_length else math.nan
        sizes = slope**0.5, length_of_gradient**0.5, bound, curvature, squared_length**0.5
        return Stride(is_kept, cost, *sizes, along, fall, at)

    def _figures_of_the_step(
        self, theta: Native, gradient: Native, whitened: Native
    ) -> list[Native]:
        """Return its slopes at both ends, the first negated; its product s·y; and its length."""
        base = self.base
        slope_along = _dot(whitened, self.step)
        if self.objective.penalty.has_l1:
            xp = library(theta)
            signs = xp.sign(xp.where(theta == 0, base.theta, theta))
            l1 = native(self.objective.penalty.tensors[0])
            slope_along = slope_along + _dot(l1 * signs, theta - base.theta)
        product = _dot(whitened - base.whitened, self.step)
        length = _dot(self.step * self.variance, self.step)
        return [-_dot(base.violation, self.step), slope_along, product, length]

    def _bound(self, violation: Native) -> Native:
        """Twice over, take the fall that is left if the ridge is all the columns' curvature."""
        first = int(self.objective.operator.units.intercept)
        l2 = native(self.objective.penalty.tensors[1])
        squares = violation * violation
        of_intercepts = (
            squares[:, :first].T / (native(self.curvature.mean) + l2[:first, None])
        ).sum()
        return of_intercepts + (squares[:, first:].sum(0) / l2[first:]).sum()

    def _find_curvature(self, theta: Tensor, found: Evaluation) -> None:
        """Do it less and less often, as θ settles."""
        vars(self).pop("curvature", None)  # which frees its memory for the next
        target = self.objective.target
        least = LEAST_CURVATURE * found.slope / target.spread / target.outputs
        given = self.objective, self.axes, theta.detach(), self.rows
        self.curvature = Curvature(*given, least, takes_rows=self.kept >= SHORT)
        self.due = 2 * self.kept + 3

    def _keep(self, base: _Base, slope: float) -> None:
        if self.conjugate:
            scale = self.curvature.scale
            direction = -self.conjugate.solve(in_torch(base.theta), base.violation, scale, slope)
        else:
            direction = -self.pairs.solve(base.violation, self.curvature)
        flat = self.objective.target.flat
        if self.objective.penalty.has_l1:
            is_free = (base.theta != 0) | (direction * base.violation < 0)
            direction *= is_free
        elif flat is not None:  # the blocks have far too much curvature where the cost has none
            direction -= native(flat) @ (native(flat).T @ direction)
        self.base = base._replace(direction=direction)
        self.kept += 1
        self.is_first = False
        self.share = 1.0
        self.backtracks = 0

    def _next_point(self) -> Tensor:
        base = self.base
        preconditioner = self.axes.preconditioner
        self.step = self.share * base.direction
        move = native(preconditioner.unwhiten(in_torch(self.step)))
        if not self.objective.penalty.has_l1:
            return in_torch(base.theta + move)
        where = library(move).where
        l1 = native(self.objective.penalty.tensors[0])
        crosses = (base.theta * (base.theta + move) < 0) & (l1 > 0)
        self.step = where(crosses, -base.theta / move * self.step, self.step)
        return in_torch(where(crosses, 0.0, base.theta + move))

    def last_move(self) -> Floats:
        """Return the latest step that was kept, in θ, at any length."""
        pairs = self.pairs
        step = pairs.S[(pairs.added - 1) % len(pairs.S)].reshape(self.step.shape)
        return to_numpy(self.axes.preconditioner.unwhiten(in_torch(step)))


def _dot(a: Native, b: Native) -> Native:
    return a.reshape(-1) @ b.reshape(-1)
