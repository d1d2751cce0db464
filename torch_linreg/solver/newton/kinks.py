"""A kink has no curvature to steer by. So it is rounded off, over a width that shrinks to zero."""

import math
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...costs import Cost, Quantile, RowCost
from ...support.tensors import Floats
from ..derivatives import Totals, derivatives, of_each_row, totals_of
from ..quadratic import DAMPING
from ..targets import Target, centred
from .run import TargetRun
from .stopping import PASSABLE, Centring, Outcome, relative

BOLD = 0.1
CAUTIOUS = 0.5  # shares of the last width, after a stage that was easy or not
CLOSE = 0.02  # of the width: how near its minimum a stage comes, or nearer if rounding allows
RESIDUAL_ROUNDING = 1e-13  # of the target's spread
FLAT = 1e-5  # of a row's slope over that spread: the bends' tails give this much curvature
LEAST_SPREAD = 1e-3  # of the size of h, whose rounding is then RESIDUAL_ROUNDING of the spread
EASY = 2  # steps
NARROWEST = 1e-15  # of the target's spread, or of the size of h
REACH = 1e3  # of that spread: how far off a cost's kinks are looked for


def bend(x: Tensor, left: Tensor | float, right: Tensor | float, width: float) -> Tensor:
    """It has those slopes far from 0, and turns from one to the other over about that width.

    This is the logarithmic barrier of an interior-point method, on which Newton's steps do well.
    """
    size = torch.sqrt(x * x + width * width)
    rounded_size = size - width * torch.log((size + width) / (2 * width))
    return (left + right) / 2 * x + (right - left) / 2 * rounded_size


def rounded(cost: Cost, width: float, spread: float) -> Totals:
    if isinstance(cost, Quantile):
        return partial(of_each_row, lambda h, y: bend(h - y, -cost.q, 1 - cost.q, width))
    return partial(_rounded_by_search, cost, width, REACH * spread)


def _rounded_by_search(
    cost: Cost, width: float, reach: float, h: Tensor, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The least of cost(u) + bend(h − u), which for a quantile's cost is the bend itself.

    Bisection finds each row's u, where the two have the same slope.
    """
    totals = totals_of(cost)

    def slope(u: Tensor) -> Tensor:
        return cost.slope(u, y) if isinstance(cost, RowCost) else derivatives(totals, u, y)[1]

    at = h.detach()
    high = reach + 2 * y.abs()
    low = -high
    left = slope(low)
    right = slope(high)
    middle = (left + right) / 2
    half = (right - left) / 2
    for _ in range(72):
        u = (low + high) / 2
        beyond = slope(u) > middle + half * (at - u) / (
            width + torch.sqrt((at - u) ** 2 + width**2)
        )
        low = torch.where(beyond, low, u)
        high = torch.where(beyond, u, high)

    # At a kink u stays still as h moves. Elsewhere the two curvatures share the move.
    size = torch.sqrt((at - u) ** 2 + width**2)
    turning = half * width / (size * (size + width))
    own = cast(Tensor, derivatives(totals, u, y, second=True)[2]).view(u.shape)
    smooth = slope(high) - slope(low) <= 1e-6 * half
    u = u + torch.where(smooth, turning / (turning + own), 0.0).nan_to_num(1.0) * (h - at)
    (value, total) = totals(u, y, weights)
    rest = bend(h - u, left, right, width)
    return value + (rest if weights is None else rest * weights).sum().detach(), total + rest.sum()


def through_the_kinks(run: TargetRun, aim: float) -> Outcome:
    """Two narrow stages that point to the same θ have found it. Rounding may end them sooner."""
    target = run.target if run.target.of_residuals else centred(run.reader.rows, run.target, True)
    error = math.inf
    best = None
    last = None
    for limit in _limits(run, aim, target):
        spread = _spread(run, target)
        # A bend can hold a coefficient at zero, until it is narrower still.
        enough = aim * spread * (0.1 if run.newton.penalty.l1.any() else 10)
        if last is not None and run.width <= 10 * aim * spread:
            moves = limit - last, _where_it_matters(run, limit - last, spread)
            change = min(relative(run, move, 1e-4 * spread) for move in moves)
            if change <= max(error, aim):
                error = change
                best = limit
            if change <= aim and run.width <= enough:
                break
        last = limit
    run.error = error
    if best is not None:
        run.move_to(best)
    if error <= max(aim, PASSABLE):
        return "converged"
    return "stalled" if len(run.history) < run.max_steps else "out of steps"


def _spread(run: TargetRun, target: Target) -> float:
    """What the widths are shares of. If most of y is nearly one value, h is far coarser than it."""
    return max(target.spread, LEAST_SPREAD * run.size)


def _where_it_matters(run: TargetRun, move: Floats, spread: float) -> Floats:
    """Less its part along a flat stretch, where every point is a minimum and the stages wander.

    The median of a level with two rows is one. A coefficient that l2 holds has none.
    """
    newton = run.newton
    reader = run.reader
    unresolved = 100 * DAMPING * newton.hessian.diagonal().max()
    flat = reader.P @ newton.collapsed(FLAT * newton.slope / spread + unresolved)
    scale = reader.coordinates.spread
    basis = np.linalg.qr(flat * scale[:, None])[0]
    along = (move * scale) @ basis @ basis.T / np.where(scale > 0, scale, np.inf)
    return np.where(newton.penalty.l2 > 0, move, move - along)


def _limits(run: TargetRun, aim: float, target: Target) -> Iterator[Floats]:
    """After each stage, where θ is heading as the width goes to zero.

    Once the same rows stay at their kinks, the minimum moves in step with the width. So two stages
    give that, and where to start the next.
    """
    spread = _spread(run, target)
    widest = max(spread, abs(target.mean[0] - target.shift))
    width = min(100 * max(run.width, aim * spread), widest) if run.width else widest
    sparse = run.newton.penalty.l1 > 0
    before = None
    shrink = BOLD
    while width > NARROWEST * max(target.spread, run.size):
        spread = _spread(run, target)
        exactly = aim < PASSABLE and width <= 10 * PASSABLE * spread
        share = min(CLOSE, (RESIDUAL_ROUNDING * spread / width) ** 2) if exactly else CLOSE
        centring = Centring(run, width, share * width, CLOSE * width)
        if centring.of(rounded(run.cost, width, widest)) != "converged":
            return
        theta = run.theta
        run.width = width
        rest = 0 * theta if before is None else (theta - before) * shrink / (1 - shrink)
        rest[sparse & (theta == 0)] = 0
        falls_to_zero = sparse & (np.abs(theta + rest) < 0.1 * np.abs(rest))
        yield np.where(falls_to_zero, 0.0, theta + rest)
        before = theta
        shrink = BOLD if len(centring.lengths) <= EASY else CAUTIOUS
        run.move_to(theta + rest * (1 - shrink))
        width *= shrink
