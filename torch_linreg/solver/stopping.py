"""When to stop: on evidence from all the rows, which does not depend on units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..rows.source import Rows, is_small
from ..support.double_double import EPSILON
from ..support.tensors import Floats, to_numpy
from .coordinates import Factor
from .gauge import Gauge, lengths, worst_share
from .passes.one_pass import Pass
from .problem import Problem
from .sampling import Sample
from .steps import Whitened

MIN_PROGRESS = 0.5  # a gradient that does not shrink to this share of the last one has stalled
COST_TOLERANCE = 1e-8  # relative: standard errors rest on it


@dataclass(frozen=True)
class Evidence:
    """Why the fit stopped. It has converged if `error` is within `tolerance`."""

    status: str  # "converged", "stalled" or "out of steps"
    error: float  # estimated relative error of the worst coefficient
    tolerance: float
    gradient: float  # the whitened gradient over the target's range: 0 at the minimum
    factor: str  # "sample", "cholesky", "qr" where the rank had to be decided, or "diagonal"
    compensated: bool  # whether the last steps used double-double arithmetic


def tolerance_for(rows: Rows) -> float:
    narrow = rows.schema.dtype.is_floating_point and rows.schema.dtype.itemsize < 8
    return 1e-6 if narrow and not is_small(rows) else 1e-10


class Stopper:
    """Yields all rows as one batch, until the steps have nothing more to give."""

    evidence: Evidence
    cost: Floats  # (k,), after the latest step
    first_cost: Floats
    first_gradient: Floats

    def __init__(self, theta: Tensor, factor: Factor | Sample) -> None:
        self.theta = theta.detach()
        self.factor = factor
        self.steps = 0
        self.gauge = Gauge(factor.problem, factor.coordinates)
        rows = factor.problem.rows
        self.last_digits = is_small(rows)
        self.tolerance = tolerance_for(rows)

    def batches(
        self, evaluate: Pass, step: Whitened, costs: list[Tensor], most: int
    ) -> Iterator[Problem]:
        """Until `most` steps have been taken in all. `costs` gains each target's at every step."""
        previous = np.full(len(self.theta), np.inf)
        method = self.factor.coordinates.method
        while self.steps < most:
            yield self.factor.problem
            gradient = self.note(costs[-1], step)
            move = np.abs(self.gauge.as_reported(to_numpy(step.direction)))
            error, settled = self._assess(evaluate, self._error_left(move, gradient, previous))
            stalled = not (gradient < MIN_PROGRESS * previous)[~settled].any()
            short = "stalled" if stalled else "out of steps"
            largest = float(gradient.max())
            status = "converged" if error <= self.tolerance else short
            precise = evaluate.compensated
            self.evidence = Evidence(status, error, self.tolerance, largest, method, precise)
            if stalled:
                return
            previous = gradient

    def note(self, cost_before: Tensor, step: Whitened) -> Floats:
        """Count a step. Returns the length of each target's whitened gradient."""
        cost = to_numpy(cost_before)
        gradient = lengths(to_numpy(step.gradient))
        if not self.steps:
            self.first_cost = cost
            self.first_gradient = gradient
        self.steps += 1
        # In whitened coordinates a full step lowers the cost by half its squared length.
        self.cost = np.maximum(cost - gradient**2 / 2, 0)
        return gradient

    def is_too_rough(self, evaluate: Pass) -> bool:
        """Whether its rounding alone would keep this pass from converging, near where θ is."""
        return self._assess(evaluate, np.zeros(()))[0] > self.tolerance

    def knows_the_cost(self, evaluate: Pass) -> bool:
        """From sums it is a difference, whose digits are few if the residuals are small."""
        if evaluate.compensated or not evaluate.condensed:
            return True
        error = evaluate.roundoff * self._cancelling(to_numpy(self.theta))[:, 0] ** 2
        return bool((error <= COST_TOLERANCE * 2 * self.cost).all())

    def _error_left(self, move: Floats, gradient: Floats, previous: Floats) -> Floats:
        """In each coefficient, after a step. Its move is the error that there was before it."""
        factor = self.factor
        reach = self.gauge.reach
        if isinstance(factor, Sample):
            return np.maximum(move, factor.error_left(gradient, previous)[:, None] * reach)
        # The factor is trusted only as far as the steps so far have borne it out.
        share = np.fmax(factor.coordinates.contraction, gradient / self.first_gradient)
        if self.last_digits:  # the cost wants them too, and is off by this share of its fall
            share[share * gradient**2 > EPSILON * self.cost] = 1
        share = share[:, None]
        return np.where(share < 1, share * np.maximum(gradient[:, None] * reach, move), move)

    def _assess(self, evaluate: Pass, left: Floats) -> tuple[float, NDArray[np.bool_]]:
        """The worst relative error, and for each target whether more steps would be wasted."""
        theta = to_numpy(self.theta)
        noise = np.sqrt(2 * self.cost[:, None])
        value = self.gauge.values(theta)
        size = np.maximum(value, self.gauge.least_sizes(theta, noise, self.tolerance))
        terms = self._cancelling(theta) if evaluate.condensed else noise
        rounding = self.gauge.rounding(theta, terms, evaluate.roundoff)

        enough = EPSILON / 8 * value if self.last_digits else self.tolerance * size
        settled = np.asarray((left <= np.maximum(enough, rounding)).all(axis=1))
        return worst_share(np.maximum(left, rounding), size), settled

    def _cancelling(self, theta: Floats) -> Floats:
        """(k, 1): the size of what cancels in a residual. The first cost is that of the target."""
        return np.asarray(np.sqrt(self.gauge.effects(theta) ** 2 + 2 * self.first_cost[:, None]))
