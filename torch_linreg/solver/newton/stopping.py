"""When Newton's steps need a new Hessian, and when they are over."""

import math
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from ...errors import InputError
from ...support.tensors import Floats
from ..derivatives import Totals
from .run import TargetRun
from .runaway import Runaway
from .step import COST_ROUNDING

Outcome: TypeAlias = Literal["converged", "stalled", "out of steps", "kinked"]

AIM = 1e-10  # the relative error to stop at
PASSABLE = 1e-8  # and the most that counts as converged, if rounding stops the steps sooner
CHEAP = 2e7  # rows × coefficients²: up to here every step has a Hessian of its own
QUICK = 0.25  # an old Hessian is kept while each step is no more than this share of the last
MAX_SETBACKS = 25  # beyond which a cost is too sharp for its curvature to guide the steps
PATIENCE = 25  # steps that gain nothing; or two, once the error is passable
GRADIENT_ROUNDING = 1e-14  # of a row's slope
STEP_ROUNDING = 1e-15  # of the size of h
FLAT = 1e-12  # of a row's curvature


class Settling:
    """The batches of one descent, which end when a step would change next to nothing."""

    def __init__(self, run: TargetRun, aim: float) -> None:
        self.run = run
        self.newton = run.newton
        self.aim = aim
        self.runaway = Runaway(run.newton)
        self.outcome: Outcome = "out of steps"
        self.lengths: list[float] = []  # of the steps from each point that was kept
        self.setbacks = 0
        self.idle = 0
        self.least_error = math.inf
        self.least_magnified = math.inf

    def of(self, totals: Totals) -> Outcome:
        self.run.go(totals, self._batches())
        self.runaway.conclude(self.outcome == "converged" and not self._is_flat())
        return self.outcome

    def _batches(self) -> Iterator[bool]:
        while len(self.run.history) < self.run.max_steps:
            yield self._wants_a_hessian()
            if self.newton.setbacks:
                self._note_a_setback()
            elif self._note_a_step():
                self.outcome = "converged"
                return
            too_steep = self.newton.aim.gradient > self.run.gradient_limit
            if outcome := "stalled" if too_steep else self._given_up():
                self.run.move_to(self.newton.base.theta)
                self.outcome = outcome
                return

    def _wants_a_hessian(self) -> bool:
        if self.run.reader.rows.count * self.run.model.weight.numel() ** 2 <= CHEAP:
            return True
        if not self.lengths:
            return not self.newton.has_a_sound_hessian
        return bool(self.newton.setbacks) or self._shrinking(1) > QUICK

    def _shrinking(self, steps: int) -> float:
        """The largest ratio of a step to the one before, among the latest."""
        latest = self.lengths[-steps - 1 :]
        return float(np.divide(latest[1:], latest[:-1]).max(initial=0.0))

    def _note_a_setback(self) -> None:
        self.idle += 1
        if math.isfinite(self.newton.reading.cost):
            self.setbacks += 1
        else:
            self.runaway.overflows += 1

    def _note_a_step(self) -> bool:
        """Whether it was the last that is needed."""
        base = self.newton.base
        aim = self.newton.aim
        if not math.isfinite(base.cost + aim.gradient):
            self.run.reader.rows.extent()  # which locates a number that is not finite
            raise InputError(
                "The cost or its gradient is not finite where the fit starts. Check that y is "
                "within its domain, and write it so that it cannot overflow: log(1 + eˣ) as "
                "softplus."
            )
        self.runaway.check()
        self.lengths.append(aim.length)
        error = self.run.error = self._error()
        gains = aim.fall > COST_ROUNDING * abs(base.cost) or error < self.least_error / 2
        # While a wild row's curvature fades, it hides what the other rows have still to gain.
        magnified = float(self.newton.magnification.prod())
        self.idle = 0 if gains or magnified < 0.75 * self.least_magnified else self.idle + 1
        self.least_error = min(self.least_error, error)
        self.least_magnified = min(self.least_magnified, magnified)
        return self._has_arrived()

    def _has_arrived(self) -> bool:
        return self.run.error <= self.aim

    def _error(self) -> float:
        """A short step is evidence only beside a small gradient: a sharp bend also makes one."""
        newton = self.newton
        imbalance = self._imbalance()
        if imbalance > 1e4 * self.aim:
            return max(imbalance, 2 * PASSABLE)
        left = min(4 * self._shrinking(2), 1.0) if len(self.lengths) > 2 else 1.0
        noise = newton.noise if newton.curvature > 0 else 0.0
        error = left * relative(self.run, newton.aim.move, noise)
        return max(error, imbalance) if self._is_held_back() else error

    def _imbalance(self) -> float:
        """The gradient beyond its rounding, as a share of a row's slope at this same point."""
        newton = self.newton
        target = self.run.target
        # Under a link such as eʰ, an h near 0 is rounded as coarsely as one near 1.
        least_size = min(float(np.abs(target.mean - target.shift).max()), 1.0)
        size = max(float(np.abs(newton.base.theta).max()), least_size)
        excess = newton.aim.gradient - GRADIENT_ROUNDING * newton.curvature * size
        return float(np.divide(excess, newton.slope)) if excess > 0 else 0.0

    def _is_held_back(self) -> bool:
        """Whether the radius has shrunk until it keeps every step short, whatever the curvature."""
        return self._imbalance() * self.run.target.spread > self.newton.radius

    def _is_flat(self) -> bool:
        newton = self.newton
        level = 0 < newton.aim.gradient <= GRADIENT_ROUNDING * newton.slope
        return level and newton.aim.curvature <= FLAT * newton.curvature

    def _given_up(self) -> Outcome | None:
        newton = self.newton
        if self._is_flat():
            self.run.error = 0.0  # any point there is a minimum
        passable = self.run.error <= max(self.aim, PASSABLE)
        sharp = self.setbacks > MAX_SETBACKS or not newton.curvature > 0
        may_round = self.run.may_round and not passable
        if self.idle >= (2 if passable else PATIENCE):
            sharp = sharp or self._is_held_back()
            return "converged" if passable else "kinked" if sharp and may_round else "stalled"
        return "kinked" if sharp and may_round else None


class Centring(Settling):
    """For a cost that is rounded off: the steps end once they gain only `within` of one row's h.

    If their gains stop shrinking, as they do along a flat stretch, or the steps are as small as
    rounding, `close` is near enough.
    """

    def __init__(self, run: TargetRun, width: float, within: float, close: float) -> None:
        super().__init__(run, AIM)
        self.width = width
        self.within = within
        self.close = close
        self.last_fall = math.inf

    def _wants_a_hessian(self) -> bool:
        return True

    def _has_arrived(self) -> bool:
        newton = self.newton
        fall = self.newton.aim.fall
        creeping = fall > self.last_fall / 2 and not self._is_held_back()
        self.last_fall = fall
        only_rounding = newton.aim.length <= STEP_ROUNDING * self.run.size
        enough = self.close if creeping or only_rounding else self.within
        # In an exact fit every row is at the bottom of its bend, and has no slope until it leaves.
        slope = max(newton.slope, newton.curvature * self.width)
        near = fall <= enough * slope / self.run.reader.rows.count
        return near and newton.aim.length < newton.radius / 4

    def _given_up(self) -> Outcome | None:
        longest = max(self.lengths[-PATIENCE:])
        stuck = len(self.lengths) >= PATIENCE and longest <= STEP_ROUNDING * self.run.size
        return "stalled" if stuck or self.idle >= PATIENCE else None


def relative(run: TargetRun, move: Floats, noise: float) -> float:
    return run.gauge.relative(move, run.theta, np.array([[noise]]), AIM)
