"""A kink has no curvature to steer by. So it is rounded off, over a width that shrinks to zero."""

import math
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from ...costs import Cost, Quantile, RowCost
from .derivatives import Totals, derivatives, totals_of
from .run import TOLERANCE, Outcome, TargetRun
from .targets import centred

SHRINK = 0.1
NARROWEST = 1e-15  # of the target's spread
REACH = 1e3  # of that spread: how far off a cost's kinks are looked for


def hyperbola(x: Tensor, left: Tensor | float, right: Tensor | float, width: float) -> Tensor:
    """It has those slopes far from 0, and turns from one to the other over about that width."""
    return (left + right) / 2 * x + (right - left) / 2 * torch.sqrt(x * x + width * width)


@dataclass(frozen=True)
class RoundedQuantile(RowCost):
    q: float
    width: float

    def of_rows(self, h: Tensor, y: Tensor) -> Tensor:
        return hyperbola(h - y, -self.q, 1 - self.q, self.width)

    def slope(self, h: Tensor, y: Tensor) -> Tensor:
        return 0.5 - self.q + (h - y) / torch.sqrt((h - y) ** 2 + self.width**2) / 2


def rounded(cost: Cost, width: float, spread: float) -> Totals:
    if isinstance(cost, Quantile):
        return totals_of(RoundedQuantile(cost.q, width))
    return partial(_rounded_by_search, totals_of(cost), width, REACH * spread)


def _rounded_by_search(
    totals: Totals, width: float, reach: float, h: Tensor, y: Tensor, weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The least of cost(u) + hyperbola(h − u), which for a quantile's cost is the one above.

    Bisection finds each row's u, where the two have the same slope.
    """

    def slope(u: Tensor) -> Tensor:
        return derivatives(totals, u, y)[1]

    at, high = h.detach(), reach + 2 * y.abs()
    low = -high
    left, right = slope(low), slope(high)
    middle, half = (left + right) / 2, (right - left) / 2
    for _ in range(72):
        u = (low + high) / 2
        beyond = slope(u) > middle + half * (at - u) / torch.sqrt((at - u) ** 2 + width**2)
        low, high = torch.where(beyond, low, u), torch.where(beyond, u, high)

    # At a kink u stays still as h moves. Elsewhere the two curvatures share the move.
    turning = half * width**2 / ((at - u) ** 2 + width**2) ** 1.5
    own = cast(Tensor, derivatives(totals, u, y, second=True)[2]).view(u.shape)
    smooth = slope(high) - slope(low) <= 1e-6 * half
    u = u + torch.where(smooth, turning / (turning + own), 0.0).nan_to_num(1.0) * (h - at)
    (value, total), rest = totals(u, y, weights), hyperbola(h - u, left, right, width)
    return value + (rest if weights is None else rest * weights).sum().detach(), total + rest.sum()


def through_the_kinks(run: TargetRun, aim: float) -> Outcome:
    """Once the same rows stay at their kinks, the minimum moves in step with the width.

    So each stage starts where the last two point, and two that point to the same θ at a width of
    zero have found it.
    """
    newton, target = run.newton, run.target
    spread = target.spread if target.of_residuals else centred(run.reader.rows, target, True).spread
    width = min(max(run.width, aim * spread) / SHRINK**2, spread) if run.width else spread
    before = limit = None

    def is_close() -> bool:
        return newton.aim.fall <= 0.01 * width * newton.slope / run.reader.rows.count

    while (outcome := run.go(rounded(run.cost, width, spread), aim, is_close)) != "out of steps":
        theta = run.theta
        change = 0 * theta if before is None else theta - before
        change[theta == 0] = 0  # as the l1 penalty has them
        latest = theta + change * SHRINK / (1 - SHRINK)
        run.error = math.inf if limit is None else run.relative(latest - limit, 1e-4 * spread)
        if outcome != "converged" and width > TOLERANCE * spread:
            return "stalled"
        found = width <= 10 * aim * spread and run.error <= aim
        if found or outcome != "converged" or width < NARROWEST * spread:
            run.move_to(latest)
            run.width = width
            return "converged" if run.error <= max(aim, TOLERANCE) else "stalled"
        run.move_to(theta + change * SHRINK)
        width, before, limit = width * SHRINK, theta, latest
    return outcome
