"""When to stop: on evidence from all the rows, which does not depend on units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..support.double_double import EPSILON
from ..support.native import beside
from ..support.tensors import Floats, to_numpy
from .coordinates import Factor
from .passes.one_pass import Pass
from .problem import SQUARES, Problem
from .sampling import Sample
from .steps import Whitened

NEGLIGIBLE = 1e-14  # of the largest effect: an error this small passes even for a coefficient of 0
STDERR_ROWS = 10_000  # more rows do not tighten the tolerance of a coefficient near zero
MIN_PROGRESS = 0.5  # a gradient that does not shrink to this share of the last one has stalled
COST_TOLERANCE = 1e-8  # relative: standard errors rest on it


@dataclass(frozen=True)
class Evidence:
    """Why the fit stopped. It has converged if `error` is within `tolerance`."""

    status: str  # "converged", "stalled" or "out of steps"
    error: float  # estimated relative error of the worst coefficient
    tolerance: float
    gradient: float  # the whitened gradient over the target's range: 0 at the minimum
    factor: str  # "sample", "cholesky" or "qr"
    compensated: bool  # whether the last steps used double-double arithmetic


class Stopper:
    """Yields all rows as one batch, until the steps have nothing more to give.

    It judges on the host, in NumPy, where so many small operations are quickest.
    """

    evidence: Evidence
    cost: Floats  # (k,), after the latest step

    def __init__(
        self, theta: Tensor, factor: Factor | Sample, tolerance: float, last_digits: bool
    ) -> None:
        self.theta, self.problem, self.coordinates = (
            theta.detach(),
            factor.problem,
            factor.coordinates,
        )
        self.sample = factor if isinstance(factor, Sample) else None
        self.tolerance, self.last_digits, self.steps = tolerance, last_digits, 0
        self.first: tuple[Floats, Floats] | None = None  # the cost and the gradient's length
        units, P = self.problem.units, self.coordinates.P
        self.origin = units.origin if units.intercept else None
        self.level = units.y_shift / units.y_scale

        # How far each coefficient moves per unit of whitened gradient, and per unit of effect.
        self.spread, self.reach = self.coordinates.spread, self.coordinates.reach.copy()
        self.per_effect = 1 / np.where(self.spread > 0, self.spread, np.inf)
        if self.origin is not None:
            self.reach[0] = np.linalg.norm(to_numpy(beside(self.origin, P) @ P))
            self.per_effect[0] = np.linalg.norm(self.per_effect * self.origin)
        # And how far with a unit of rounding in each term of the gradient, judged by a few trials.
        trials = beside(_trials(len(P)) * self.spread, P) @ P @ P.T
        self.sensitivity = np.sqrt(np.square(self._as_reported(to_numpy(trials))).mean(axis=0))

    def batches(
        self, evaluate: Pass, step: Whitened, costs: list[Tensor], most: int
    ) -> Iterator[Problem]:
        """Until `most` steps have been taken in all. `costs` gains each target's at every step."""
        previous = np.full(len(self.theta), np.inf)
        while self.steps < most:
            yield self.problem
            self.steps += 1
            gradient, cost = (
                np.sqrt(np.square(to_numpy(step.gradient)).sum(axis=1)),
                to_numpy(costs[-1]),
            )
            self.first = self.first or (cost, gradient)
            # In whitened coordinates a full step lowers the cost by half its squared length.
            self.cost = np.maximum(cost - gradient**2 / 2, 0)
            move = np.abs(self._as_reported(to_numpy(step.direction)))
            error, settled = self._assess(evaluate, self._error_left(move, gradient, previous))
            stalled = not (gradient < MIN_PROGRESS * previous)[~settled].any()
            status = (
                "converged" if error <= self.tolerance else "stalled" if stalled else "out of steps"
            )
            method, largest = self.coordinates.method, float(gradient.max())
            self.evidence = Evidence(
                status, error, self.tolerance, largest, method, evaluate.compensated
            )
            if stalled:
                return
            previous = gradient

    def is_too_rough(self, evaluate: Pass) -> bool:
        """Whether its rounding alone would keep this pass from converging, near where θ is."""
        return self._assess(evaluate, np.zeros(()))[0] > self.tolerance

    def knows_the_cost(self, evaluate: Pass) -> bool:
        """From sums it is a difference, whose digits are few if the residuals are small."""
        if evaluate.compensated or not evaluate.condensed:
            return True
        error = evaluate.roundoff * self._magnitude(to_numpy(self.theta) * self.spread) ** 2
        return bool((error[:, 0] <= COST_TOLERANCE * 2 * self.cost).all())

    def _error_left(self, move: Floats, gradient: Floats, previous: Floats) -> Floats:
        """In each coefficient, after a step. Its move is the error that there was before it."""
        if self.sample:
            return np.maximum(
                move, self.sample.error_left(gradient, previous)[:, None] * self.reach
            )
        if self.problem.cost != SQUARES or not self.first:
            return move
        # The factor is trusted only as far as the steps so far have borne it out.
        contraction = np.fmax(self.coordinates.contraction, gradient / self.first[1])
        if self.last_digits:  # the cost wants them too, and is off by this share of its fall
            contraction[contraction * gradient**2 > EPSILON * self.cost] = 1
        left = (contraction * gradient)[:, None] * self.reach
        return np.where(
            contraction[:, None] < 1, np.maximum(left, contraction[:, None] * move), move
        )

    def _assess(self, evaluate: Pass, left: Floats) -> tuple[float, NDArray[np.bool_]]:
        """The worst relative error, and for each target whether more steps would be wasted."""
        theta = to_numpy(self.theta)
        value, effects = self._as_reported(theta), np.abs(theta * self.spread)
        if self.origin is not None:
            value[:, 0] += self.level
        value, largest = np.abs(value), effects.max(axis=1, keepdims=True)
        noise = self.problem.cost.typical_slope(self.cost[:, None])
        negligible = NEGLIGIBLE * np.maximum(largest, noise) * self.per_effect

        # A coefficient near zero is measured against its standard error instead of itself.
        stderr = noise * self.reach / math.sqrt(min(self.problem.rows.count, STDERR_ROWS))
        size = np.maximum(value, np.minimum(stderr, largest * self.per_effect))
        size = np.maximum(size, negligible / self.tolerance)

        # Rounding in the gradient can hold the steps at a wrong point, where they look finished.
        # No credit is taken for averaging over rows, because rows that repeat round alike.
        terms = self._magnitude(effects) if evaluate.condensed else noise
        typical_effect = np.sqrt(np.square(effects).mean(axis=1, keepdims=True))
        rounding = evaluate.roundoff * self.sensitivity * terms
        rounding += min(evaluate.roundoff, EPSILON) * self.reach * typical_effect

        enough = EPSILON / 8 * value if self.last_digits else self.tolerance * size
        settled = (left <= np.maximum(enough, rounding)).all(axis=1)
        error = np.maximum(left, rounding)
        return float(np.where(error == 0, 0.0, error / size).max()), settled

    def _magnitude(self, effects: Floats) -> Floats:
        """(k, 1): the size of the terms that cancel in a residual. At θ = 0, that is the target."""
        squares = 2 * self.first[0] if self.first else 0.0
        return np.asarray(np.sqrt(np.square(effects).sum(axis=1) + squares)[:, None])

    def _as_reported(self, theta: Floats) -> Floats:
        """With the intercept taken at x = 0, as the user sees it, and not at the mean row."""
        reported = theta.copy()
        if self.origin is not None:
            reported[:, 0] = (theta * self.origin).sum(axis=1)
        return reported


@lru_cache(maxsize=4)
def _trials(size: int) -> Floats:
    return np.random.default_rng(0).standard_normal((16, size))
