"""A kink has no curvature to steer by. So it is rounded off, over a width that shrinks to zero.

Each width is a stage, with a descent of its own. Once the same rows stay at their kinks, the
minimum moves in step with the width, so the answer at width zero follows from the last two stages.
That extrapolation, and not the loop, gives such a fit its last digits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..families import Family, Target
from ..families.function import FunctionFamily
from ..support.tensors import Floats, to_numpy
from .driver import Point, Status, Verdict
from .newton import NARROWEST, NewtonRun
from .preconditioners import DAMPINGS
from .stopping import AIM, PASSABLE, PATIENCE, NewtonStop

BOLD = 0.1  # the share of its width that a stage passes on, if it took no more than EASY steps
CAUTIOUS = 0.5  # and if it took more
EASY = 2
CLOSE = 0.02  # of the width: how near its minimum a stage comes, or nearer if rounding allows
RESIDUAL_ROUNDING = 1e-13  # of the target's spread
STEP_ROUNDING = 1e-15  # of the size of h
TAILS = 1e-5  # of a row's slope over that spread: the bends' tails give this much curvature
LEAST_SPREAD = 1e-3  # of the size of h, whose rounding is then RESIDUAL_ROUNDING of the spread
NARROW_ENOUGH = 5e-3  # of the median residual, for a fit along a path of penalties
REACH = 1e3  # of the widest width: how far off a cost's kinks are looked for


def through_the_kinks(run: NewtonRun, aim: float) -> Verdict:
    """Narrow the bends until two stages point to the same θ, or until rounding ends them."""
    target = run.objective.target
    if not target.family.of_residuals:
        target = target.centred(run.objective.operator.rows, intercept=True)
    error = math.inf
    best = last = None
    for limit in _limits(run, aim, target):
        spread = _spread(run, target)
        # A bend can hold a coefficient at zero, until it is narrower still.
        narrow_enough = aim * spread * (0.1 if run.objective.penalty.has_l1 else 10)
        if last is not None and run.width <= 10 * aim * spread:
            moves = limit - last, _where_it_matters(run, limit - last, spread)
            change = min(run.scale.relative(move, run.theta, 1e-4 * spread) for move in moves)
            if change <= max(error, aim):
                error = change
                best = limit
            if change <= aim and run.width <= narrow_enough:
                break
        last = limit
    if best is not None:
        run.move_to(best)
    status: Status = "stalled" if run.has_steps_left else "out of steps"
    if error <= max(aim, PASSABLE):
        status = "converged"
    return Verdict(True, status, error, run.newton.point.gradient if run.width else math.nan)


def near_the_minimum(run: NewtonRun, q: float) -> Verdict:
    """Fit a quantile well enough to judge a penalty: with a bend far narrower than its residuals.

    The next penalty starts at the same width, so that most need only one descent.
    """
    target = run.objective.target
    width = run.width or target.spread * BOLD
    while True:
        verdict = run.minimise(_StageStop(run, width, BOLD), _SmoothedQuantile(q, width))
        run.width = width
        enough = NARROW_ENOUGH * max(run.typical_residual(), LEAST_SPREAD * _spread(run, target))
        if verdict.status != "converged" or width <= 2 * enough:
            return verdict
        width = max(BOLD * width, enough)


def _limits(run: NewtonRun, aim: float, target: Target) -> Iterator[Floats]:
    """After each stage, yield where θ is heading as the width goes to zero, and start the next."""
    family = run.objective.target.family
    spread = _spread(run, target)
    widest = max(spread, abs(target.mean[0] - target.shift))
    width = min(100 * max(run.width, aim * spread), widest) if run.width else widest
    sparse = run.objective.penalty.l1 > 0
    before = None
    shrink = BOLD
    while width > NARROWEST * max(target.spread, run.size):
        spread = _spread(run, target)
        share = CLOSE
        if aim < PASSABLE and width <= 10 * PASSABLE * spread:
            share = min(CLOSE, (RESIDUAL_ROUNDING * spread / width) ** 2)
        smoothed: Family = _SmoothedBySearch(family, width, REACH * widest)
        if family.quantile is not None:
            smoothed = _SmoothedQuantile(family.quantile, width)
        if run.minimise(_StageStop(run, width, share), smoothed).status != "converged":
            return
        run.width = width

        theta = run.theta
        rest = 0 * theta if before is None else (theta - before) * shrink / (1 - shrink)
        rest[sparse & (theta == 0)] = 0
        falls_to_zero = sparse & (np.abs(theta + rest) < 0.1 * np.abs(rest))
        yield np.where(falls_to_zero, 0.0, theta + rest)

        before = theta
        shrink = BOLD if len(run.newton.point.lengths) <= EASY else CAUTIOUS
        run.move_to(theta + rest * (1 - shrink))
        width *= shrink


def _spread(run: NewtonRun, target: Target) -> float:
    """Return what the widths are shares of. If most of y is nearly one value, h is far coarser."""
    return max(target.spread, LEAST_SPREAD * run.size)


def _where_it_matters(run: NewtonRun, move: Floats, spread: float) -> Floats:
    """Take out the move's part along a flat stretch, where any point is a minimum.

    The stages wander there. The median of a level with two rows is such a stretch. A coefficient
    that l2 holds has none.
    """
    newton = run.newton
    preconditioner = run.objective.preconditioner
    unresolved = 100 * DAMPINGS[0] * float(newton.base.hessian.diagonal().max())
    directions = newton.directions_below(TAILS * newton.point.slope / spread + unresolved)
    scale = preconditioner.spread
    basis = np.linalg.qr((to_numpy(preconditioner.unwhiten(directions.T)) * scale).T)[0]
    along = (move * scale) @ basis @ basis.T / np.where(scale > 0, scale, np.inf)
    return np.where(run.objective.penalty.l2 > 0, move, move - along)


class _StageStop(NewtonStop):
    """This ends a stage once its steps gain only a share of the width, for one row's h.

    If their gains stop shrinking, as they do along a flat stretch, or the steps are as small as
    rounding, the share CLOSE is near enough.
    """

    def __init__(self, run: NewtonRun, width: float, share: float) -> None:
        super().__init__(run.objective, run.scale, AIM)
        self.width = width
        self.share = share
        self.last_fall = math.inf

    def _is_near_enough(self, point: Point) -> bool:
        is_creeping = point.fall > self.last_fall / 2 and not self._is_held_back(point)
        self.last_fall = point.fall
        share = CLOSE if is_creeping or self._is_rounding(point, point.length) else self.share
        # In an exact fit every row is at the bottom of its bend, and has no slope until it leaves.
        slope = max(point.slope, point.curvature * self.width)
        is_near = point.fall <= share * self.width * slope / self.objective.operator.rows.count
        return is_near and point.length < point.radius / 4

    def _given_up(self, point: Point) -> Status | None:
        latest = point.lengths[-PATIENCE:]
        is_stuck = len(latest) == PATIENCE and self._is_rounding(point, max(latest))
        return "stalled" if is_stuck or self.idle >= PATIENCE else None

    def _is_rounding(self, point: Point, length: float) -> bool:
        return length <= STEP_ROUNDING * self.scale.largest_effect(point.theta + point.move)


def _bend(x: Tensor, left: Tensor | float, right: Tensor | float, width: float) -> Tensor:
    """Return a curve with those slopes far from 0, which turns over about that width.

    This is the logarithmic barrier of an interior-point method, on which Newton's steps do well.
    """
    size = torch.sqrt(x * x + width * width)
    rounded_size = size - width * torch.log((size + width) / (2 * width))
    return (left + right) / 2 * x + (right - left) / 2 * rounded_size


@dataclass
class _SmoothedQuantile(Family):
    """The one kink is at h = y, so the cost is the bend itself."""

    q: float
    width: float

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return _bend(h - y, -self.q, 1 - self.q, self.width)


@dataclass
class _SmoothedBySearch(FunctionFamily):
    """This is the least of cost(u) + bend(h − u), for a cost whose kinks may be anywhere."""

    kinked: Family
    width: float
    reach: float

    def totals(self, h: Tensor, y: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        width = self.width
        formula = self.kinked.formula

        def slope(u: Tensor) -> Tensor:
            return formula.slope(u, y) if formula else self.kinked.derivatives(u, y).slope

        # Bisection finds each row's u, where the cost and the bend have the same slope.
        at = h.detach()
        high = self.reach + 2 * y.abs()
        low = -high
        left = slope(low)
        right = slope(high)
        middle = (left + right) / 2
        half = (right - left) / 2
        for _ in range(72):
            u = (low + high) / 2
            size = torch.sqrt((at - u) ** 2 + width**2)
            is_beyond = slope(u) > middle + half * (at - u) / (width + size)
            low = torch.where(is_beyond, low, u)
            high = torch.where(is_beyond, u, high)

        # At a kink u stays still as h moves. Elsewhere the two curvatures share the move.
        of_bend = half * width / (size * (size + width))
        own = cast(Tensor, self.kinked.derivatives(u, y, second=True).curvature).view_as(u)
        is_smooth = slope(high) - slope(low) <= 1e-6 * half
        u = u + torch.where(is_smooth, of_bend / (of_bend + own), 0.0).nan_to_num(1.0) * (h - at)
        weighted, total = self.kinked.totals(u, y, weights)
        rest = _bend(h - u, left, right, width)
        return weighted + (rest if weights is None else rest * weights).sum(), total + rest.sum()
