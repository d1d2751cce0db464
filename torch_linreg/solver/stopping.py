"""When to stop: on evidence from all the rows, which does not depend on units.

Near a minimum, a full step is about the error that there was before it. So a run has converged
when its next step would change no coefficient by more than a tolerance times that coefficient's
size. `ErrorScale` defines the size. `SquaresStop` and `NewtonStop` add what else must hold for a
short step to be evidence. All this is on the host, and needs only the record of each step.
The exception is `Separation`, which reads the rows again if it suspects that there is no minimum.
"""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import InputError
from ..rows.arrays import is_small
from ..support.double_double import EPSILON
from ..support.tensors import Floats, to_device, to_numpy
from .driver import NewtonRecord, Objective, Point, SquaresRecord, Status, Verdict
from .problem import Problem
from .separation import Separation

NEGLIGIBLE = 1e-14  # of the largest effect: an error this small passes even for a coefficient of 0
STDERR_ROWS = 10_000  # more rows do not tighten the tolerance of a coefficient near zero


class ErrorScale:
    """This says what an error in a coefficient is measured against.

    A coefficient's effect is its size times its column's spread.
    """

    def __init__(self, problem: Problem, offset: Floats, typical: Floats | None = None) -> None:
        """`offset` was taken from h. `typical` has the spreads, if wild cells count for less."""
        self.rows, self.units = problem.operator
        self.preconditioner = problem.preconditioner
        self.offset = offset
        self.spread = self.preconditioner.spread
        self.typical = self.spread if typical is None else typical
        # How far each coefficient moves per unit of whitened gradient, and per unit of effect.
        self.reach = self.preconditioner.reach.copy()
        self.per_effect = 1 / np.where(self.spread > 0, self.spread, np.inf)
        if self.units.intercept:
            origin = to_device(self.units.origin, self.rows.device)
            self.reach[0] = lengths(to_numpy(self.preconditioner.whiten(origin)))
            self.per_effect[0] = lengths(self.per_effect * self.units.origin)

    def as_reported(self, theta: Floats) -> Floats:
        """Take the intercept at x = 0, as the user sees it, and not at the mean row."""
        reported = theta.copy()
        if self.units.intercept:
            reported[:, 0] = (theta * self.units.origin).sum(axis=1)
        return reported

    def sizes(self, theta: Floats, noise: Floats | float, tolerance: float) -> list[Floats]:
        """Return the coefficients' absolute values, and the sizes to measure their errors against.

        One near zero is measured against its standard error, for residuals of size `noise`.
        """
        values = self.as_reported(theta)
        if self.units.intercept:
            values[:, 0] += self.offset
        values = np.abs(values)
        largest = np.abs(theta * self.typical).max(axis=1, keepdims=True)
        stderr = noise * self.reach / math.sqrt(min(self.rows.count, STDERR_ROWS))
        negligible = NEGLIGIBLE / tolerance * np.maximum(largest, noise) * self.per_effect
        least = np.maximum(np.minimum(stderr, largest * self.per_effect), negligible)
        return [values, np.maximum(values, least)]

    def relative(self, move: Floats, theta: Floats, noise: float) -> float:
        """Return the most that this move changes any coefficient, over that coefficient's size."""
        return _worst_share(np.abs(self.as_reported(move)), self.sizes(theta, noise, AIM)[1])

    def largest_effect(self, theta: Floats) -> float:
        """Return the largest term of h, as a root mean square. It sets the rounding of h."""
        return float(np.abs(theta * self.typical).max())

    @cached_property
    def sensitivity(self) -> Floats:
        """Return how far each coefficient moves with a unit of rounding in the gradient's terms."""
        trials = to_device(_trials(len(self.spread)) * self.spread, self.rows.device)
        moves = to_numpy(self.preconditioner.unwhiten(self.preconditioner.whiten(trials)))
        return lengths(self.as_reported(moves).T) / math.sqrt(len(moves))


def lengths(rows: Floats) -> Floats:
    return np.asarray(np.sqrt((rows * rows).sum(axis=-1)))


def _worst_share(errors: Floats, sizes: Floats) -> float:
    return float(np.where(errors == 0, 0.0, errors / sizes).max())


@lru_cache(maxsize=4)
def _trials(size: int) -> Floats:
    return np.random.default_rng(0).standard_normal((16, size))


# Least squares

MIN_PROGRESS = 0.5  # a gradient that does not shrink to this share of the last one has stalled
COST_TOLERANCE = 1e-8  # relative: standard errors rest on it
OPTIMAL = 1e-14  # of the target's spread: a violation this small is rounding


class Rounding(NamedTuple):
    """This is the error in one way of finding the gradient of squares."""

    roundoff: float  # relative to the size of its terms
    of_sums: bool = False  # whether those are as large as the targets, or only as their residuals

    @property
    def is_compensated(self) -> bool:
        return self.roundoff < EPSILON


class SquaresStop:
    """This ends a descent of least squares when its steps have nothing more to give.

    That is when the error left is within the tolerance, or past the last digit for a small problem
    that has a factor, or when the gradient fails to halve. It has converged only if the error that
    rounding could hide is within the tolerance too.
    """

    first: SquaresRecord | None = None
    latest: SquaresRecord

    def __init__(self, problem: Problem) -> None:
        rows = problem.operator.rows
        self.scale = ErrorScale(problem, problem.y.shift / problem.y.scale)
        self.to_last_digit = is_small(rows) and problem.penalty.is_one_ridge
        is_narrow = rows.schema.dtype.is_floating_point and rows.schema.dtype.itemsize < 8
        self.tolerance = 1e-6 if is_narrow and not is_small(rows) else 1e-10

    def note(self, record: SquaresRecord) -> Verdict:
        """Remember a step, and stop with no test of convergence."""
        self.first = self.first or record
        self.latest = record
        return Verdict(is_final=True)

    def under(self, rounding: Rounding) -> Callable[[SquaresRecord], Verdict]:
        """Return the stop for one descent, whose gradients have this rounding."""
        previous: Floats = np.full(1, np.inf)

        def stop(record: SquaresRecord) -> Verdict:
            nonlocal previous
            self.note(record)
            error, settled = self._assess(self._error_left(previous), rounding)
            # This is also true once every target has settled.
            is_final = not (record.gradient < MIN_PROGRESS * previous)[~settled].any()
            previous = record.gradient
            if is_final and record.violation <= OPTIMAL:  # among columns that tie, any share does
                error = min(error, record.violation)
            status: Status = "stalled" if is_final else "out of steps"
            if error <= self.tolerance:
                status = "converged"
            return Verdict(is_final, status, error, float(record.gradient.max()))

        return stop

    def is_too_rough(self, rounding: Rounding) -> bool:
        """Tell whether this rounding alone would keep a descent from converging, near here."""
        return not rounding.is_compensated and self._assess(0.0, rounding)[0] > self.tolerance

    def knows_the_cost(self, rounding: Rounding) -> bool:
        """From sums the cost is a difference, whose digits are few if the residuals are small."""
        if rounding.is_compensated or not rounding.of_sums:
            return True
        error = rounding.roundoff * (self._effects() ** 2 + 2 * self._first.cost)
        return bool((error <= COST_TOLERANCE * 2 * self.latest.cost_after).all())

    def _error_left(self, previous: Floats) -> Floats:
        """Estimate each coefficient's error after the latest step."""
        _, move, gradient, *_ = self.latest
        move = np.abs(self.scale.as_reported(move))
        reach = self.scale.reach
        preconditioner = self.scale.preconditioner
        # The preconditioner is trusted only as far as the steps so far have borne it out.
        share = np.fmax(preconditioner.contraction, gradient / self._first.gradient)
        if self.to_last_digit:  # the cost wants them too, and is off by this share of its fall
            share[share * gradient**2 > EPSILON * self.latest.cost_after] = 1
        share = share[:, None]
        left = np.where(share < 1, share * np.maximum(gradient[:, None] * reach, move), move)
        return np.maximum(left, preconditioner.hidden_error(gradient, previous)[:, None] * reach)

    def _assess(self, left: Floats | float, rounding: Rounding) -> tuple[float, NDArray[np.bool_]]:
        """Return the worst relative error, and for each target whether more steps are wasted.

        Rounding in the gradient can hold the steps at a wrong point, where they look finished. No
        credit is taken for averaging over rows, because rows that repeat round alike.
        """
        scale = self.scale
        noise = np.sqrt(2 * self.latest.cost_after)[:, None]
        values, sizes = scale.sizes(self.latest.theta, noise, self.tolerance)
        effects = self._effects()[:, None]
        terms = np.sqrt(effects**2 + 2 * self._first.cost[:, None]) if rounding.of_sums else noise
        in_residuals = min(rounding.roundoff, EPSILON) * effects / len(scale.spread) ** 0.5
        bias = rounding.roundoff * terms * scale.sensitivity + in_residuals * scale.reach
        enough = EPSILON / 8 * values if self.to_last_digit else self.tolerance * sizes
        settled = np.asarray((left <= np.maximum(enough, bias)).all(axis=1))
        return _worst_share(np.maximum(left, bias), sizes), settled

    def _effects(self) -> Floats:
        return lengths(self.latest.theta * self.scale.spread)

    @property
    def _first(self) -> SquaresRecord:
        """The first step started from zero, so its cost is that of the target itself."""
        return self.first or self.latest


# Any other cost

AIM = 1e-10  # the relative error to stop at
PASSABLE = 1e-8  # and the most that counts as converged, if rounding stops the steps sooner
COST_ROUNDING = 1e-13  # a relative change in the cost this small says nothing
GRADIENT_ROUNDING = 1e-14  # of a row's slope
FLAT = 1e-12  # of a row's curvature
STEEP = 1e4  # times the aim: beside a larger gradient, a short step is no evidence
MARGIN = 4  # times: how much more of its error a step may leave than the last ones did
MAX_BACKTRACKS = 25  # beyond which a cost is too sharp for its curvature to guide the steps
PATIENCE = 25  # steps that gain nothing; or two, once the error is passable
NOT_FINITE = (
    "The cost or its gradient is not finite where the fit starts. Check that y is within its "
    "domain, and write it so that it cannot overflow: log(1 + eˣ) as softplus."
)


class NewtonStop:
    """This ends a descent of Newton's steps.

    It has converged when the gradient is small beside a row's slope, and the next step is within
    `aim`. If the steps stop gaining before that, PASSABLE will do. Otherwise the run has stalled,
    or has met a kink, which the caller may round off. A cost with no minimum raises an error.
    """

    def __init__(
        self, objective: Objective, scale: ErrorScale, aim: float, may_be_kinked: bool = False
    ) -> None:
        self.objective = objective
        self.scale = scale
        self.aim = aim
        self.may_be_kinked = may_be_kinked
        self.separation = Separation(objective)
        self.has_arrived = False  # whether the last step was short enough, and so is to be kept
        self.error = self.least_error = self.least_magnification = math.inf
        self.backtracks = 0
        self.idle = 0  # steps in a row that have gained nothing

    def __call__(self, record: NewtonRecord) -> Verdict:
        point = record.point
        if record.is_kept:
            self._note(point)
            self.has_arrived = self._is_near_enough(point)
        else:
            self.idle += 1
            if record.overflows:
                self.separation.overflows += 1
            else:
                self.backtracks += 1
        status = "converged" if self.has_arrived else self._given_up(point)
        return Verdict(bool(status), status or "out of steps", self.error, point.gradient)

    def _note(self, point: Point) -> None:
        """Estimate the error at a new point, and whether the step to it gained anything."""
        if not math.isfinite(point.cost + point.gradient):
            self.objective.operator.rows.extent()  # which locates a number that is not finite
            raise InputError(NOT_FINITE)
        self.separation.check(point)
        self.error = self._error(point)
        gains = (
            point.fall > COST_ROUNDING * abs(point.cost)
            or self.error < self.least_error / 2
            # While a wild row's curvature fades, it hides what the other rows have still to gain.
            or point.magnification < 0.75 * self.least_magnification
        )
        self.idle = 0 if gains else self.idle + 1
        self.least_error = min(self.least_error, self.error)
        self.least_magnification = min(self.least_magnification, point.magnification)

    def _is_near_enough(self, point: Point) -> bool:
        return self.error <= self.aim

    def _error(self, point: Point) -> float:
        """A short step is evidence only beside a small gradient: a sharp bend also makes one."""
        imbalance = self._imbalance(point)
        if imbalance > STEEP * self.aim:
            return max(imbalance, 2 * PASSABLE)
        noise = point.slope / point.curvature if point.curvature > 0 else 0.0
        error = self.scale.relative(point.move, point.theta + point.move, noise)
        if len(point.lengths) > 2:  # the step will leave a share of its error, as the last did
            error *= min(MARGIN * point.shrinking(2), 1.0)
        return max(error, imbalance) if self._is_held_back(point) else error

    def _imbalance(self, point: Point) -> float:
        """Return the gradient beyond its rounding, as a share of a row's slope at this point."""
        target = self.objective.target
        # Under a link such as eʰ, an h near 0 is rounded as coarsely as one near 1.
        least_size = min(np.abs(target.mean - target.shift).max(), 1.0)
        size = max(np.abs(point.theta).max(), least_size)
        excess = point.gradient - GRADIENT_ROUNDING * point.curvature * size
        return float(np.divide(excess, point.slope)) if excess > 0 else 0.0

    def _is_held_back(self, point: Point) -> bool:
        """Tell whether the radius has shrunk until it keeps every step short."""
        return self._imbalance(point) * self.objective.target.spread > point.radius

    def is_flat(self, point: Point) -> bool:
        """Tell whether the cost has neither slope nor curvature along the step."""
        is_level = 0 < point.gradient <= GRADIENT_ROUNDING * point.slope
        return is_level and point.curvature_along <= FLAT * point.curvature

    def _given_up(self, point: Point) -> Status | None:
        """Return why more steps would be of no use, or None to go on."""
        if self.is_flat(point):
            self.error = 0.0  # any point there is a minimum
        if self.error <= max(self.aim, PASSABLE):
            return "converged" if self.idle >= 2 else None
        is_stuck = self.idle >= PATIENCE
        is_sharp = self.backtracks > MAX_BACKTRACKS or not point.curvature > 0
        if self.may_be_kinked and (is_sharp or (is_stuck and self._is_held_back(point))):
            return "kinked"
        return "stalled" if is_stuck else None
