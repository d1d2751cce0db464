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
from .conjugate import ConjugateGradients, products_are_quick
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


class QuasiNewtonRecord(NamedTuple):
    """This records where the last step led."""

    is_kept: bool  # if not, that step was shortened
    cost: float  # with the penalty
    slope: float  # a row's, by h, as a root mean square
    gradient: float  # the whitened length of what breaks the optimality conditions
    bound: float  # the most that a ridge lets the cost be above its minimum
    excess: float  # the most by which a gradient breaks those conditions, as a share of its l1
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
    """This holds a point in native arrays. The one that was last kept has every field."""

    theta: Native
    gradient: Native  # of all but the l1 penalty
    whitened: Native  # the same on the axes
    violation: Native  # on the axes
    cost: float = math.nan
    direction: Native = None  # of the full step, on the axes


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
        if is_precise and isinstance(rows, Block) and products_are_quick(objective, self.axes):
            self.conjugate = ConjugateGradients(objective, self.axes, rows)
        self.rounding = COST_ROUNDING if is_precise else NARROW_ROUNDING
        self.is_first = True
        self.share = 1.0
        self.backtracks = 0

    def __call__(self, theta: Tensor, gradient: Tensor, found: Evaluation) -> QuasiNewtonRecord:
        if self.is_first and self.kept >= self.due:
            self._find_curvature(theta, found)
        here, figures, at = self._look(theta, gradient, found)
        cost, squared_slope, squared_gradient, bound, excess, curvature, *of_the_step = figures
        promised, slope_along, product, squared_length = of_the_step or [0.0] * 4

        is_kept = self.is_first
        fall = (promised - slope_along) / 2  # which has digits when the costs have lost theirs
        if not self.is_first:
            better = is_better(self.base.cost, promised, 1, cost, slope_along, self.rounding)
            is_kept = promised >= 0 and better
            if promised > 1e3 * self.rounding * abs(cost):
                fall = self.base.cost - cost
        if not is_kept:
            self.share *= shortening(promised, slope_along, self.backtracks)
            self.backtracks += 1
        elif math.isfinite(cost + squared_gradient):
            if product > 0:
                self._remember(here.whitened - self.base.whitened, product)
            if self.kept >= self.due:
                self._find_curvature(theta, found)
            self._keep(here._replace(cost=cost), squared_slope**0.5)
        if not self.is_first:
            theta.copy_(self._next_point())

        return QuasiNewtonRecord(
            is_kept=is_kept,
            cost=cost,
            slope=squared_slope**0.5,
            gradient=squared_gradient**0.5,
            bound=bound,
            excess=excess,
            curvature=curvature,
            length=squared_length**0.5,
            curvature_along=product / squared_length if squared_length else math.nan,
            fall=fall,
            theta=at,
        )

    def _look(
        self, theta: Tensor, gradient: Tensor, found: Evaluation
    ) -> tuple[_Base, list[float], Floats | None]:
        """Return the point; and from the step's one wait, the figures that judge it, and any θ."""
        penalty = self.objective.penalty
        whiten = self.axes.preconditioner.whiten
        left = penalty.violation(theta, gradient)
        whitened = native(whiten(gradient))
        violation = native(whiten(left)) if penalty.has_l1 else whitened
        here = _Base(native(theta.detach().clone()), native(gradient), whitened, violation)
        figures = [
            native(found.costs)[0],
            native(found.squared_slope)[()],
            _dot(violation, violation),
            self._bound(native(left)),
            self._excess(native(left)),
            native(self.curvature.mean).mean(),
            *([] if self.is_first else self._figures_of_the_step(here)),
        ]
        xp = library(whitened)
        if not self.reports_theta:
            return here, on_host(xp.stack(figures)).tolist(), None
        numbers = on_host(xp.hstack([xp.stack(figures), here.theta.reshape(-1)]))
        return here, numbers[: len(figures)].tolist(), numbers[len(figures) :].reshape(theta.shape)

    def _figures_of_the_step(self, here: _Base) -> list[Native]:
        """Return its slopes at both ends, the first negated; its product s·y; and its length."""
        base = self.base
        slope_along = _dot(here.whitened, self.step)
        if self.objective.penalty.has_l1:
            xp = library(here.theta)
            signs = xp.sign(xp.where(here.theta == 0, base.theta, here.theta))
            l1 = native(self.objective.penalty.tensors[0])
            slope_along = slope_along + _dot(l1 * signs, here.theta - base.theta)
        product = _dot(here.whitened - base.whitened, self.step)
        length = _dot(self.step * self.variance, self.step)
        return [-_dot(base.violation, self.step), slope_along, product, length]

    def _remember(self, change: Native, product: float) -> None:
        if self.objective.penalty.has_l1:  # so that the pairs learn the curvature of those in use
            change *= self.step != 0
        self.pairs.add(self.step, change, product)

    def _bound(self, violation: Native) -> Native:
        """Twice over, take the fall that is left if the ridge is all the columns' curvature."""
        first = int(self.objective.operator.units.intercept)
        l2 = native(self.objective.penalty.tensors[1])
        squares = violation * violation
        curvature = native(self.curvature.mean) + l2[:first, None]
        of_intercepts = (squares[:, :first].T / curvature).sum()
        return of_intercepts + (squares[:, first:].sum(0) / l2[first:]).sum()

    def _excess(self, violation: Native) -> Native:
        penalty = self.objective.penalty
        l1 = native(penalty.tensors[0])
        if not penalty.has_l1:
            return l1[0]
        return library(l1).where(l1 > 0, abs(violation) / l1, 0.0).max()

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
