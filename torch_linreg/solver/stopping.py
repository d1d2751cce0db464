"""When to stop: on evidence from a pass over all rows that does not depend on units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..support.double_double import EPSILON
from .problem import Problem
from .sampling import Sample
from .steps import Whitened

NEGLIGIBLE = 1e-14  # of the largest effect: an error this small passes even for a coefficient of 0
STDERR_ROWS = 10_000  # more rows do not tighten the tolerance of a coefficient near zero
MIN_PROGRESS = 0.5  # a gradient that does not shrink to this share of the last one has stalled


@dataclass(frozen=True)
class Evidence:
    """Why the fit stopped. It has converged if `error` is within `tolerance`."""

    status: str  # "converged", "stalled" or "out of steps"
    error: float  # estimated relative error of the worst coefficient
    tolerance: float
    gradient: float  # the whitened gradient over the target's range: 0 at the minimum
    factor: str  # "sample", "cholesky" or "qr"
    compensated: bool  # whether the last steps used double-double arithmetic


@dataclass
class Stopper:
    """Yields all rows as one batch, until the steps have nothing more to give."""

    theta: Tensor  # detached
    problem: Problem
    roundoff: float  # of the pass
    step: Whitened
    tolerance: float
    sample: Sample | None  # if the factor is from one

    def __post_init__(self) -> None:
        self.units, self.coordinates = self.problem.units, self.step.coordinates
        self.compensated = self.roundoff < EPSILON
        self.steps = 0
        # How far each coefficient moves per unit of whitened gradient, and per unit of effect.
        spread, self.reach = self.coordinates.spread, self.coordinates.reach.clone()
        self.per_effect = torch.where(spread > 0, 1 / spread, 0.0)
        if self.units.intercept:
            self.reach[0] = (self.units.origin @ self.coordinates.P).norm()
            self.per_effect[0] = (self.per_effect * self.units.origin[0]).norm()
        # And how far with a unit of rounding in each term of the gradient, judged by a few trials.
        generator = torch.Generator().manual_seed(0)
        trials = torch.randn(16, len(spread), generator=generator, dtype=spread.dtype, device="cpu")
        moves = (trials.to(spread) * spread) @ self.coordinates.P @ self.coordinates.P.T
        self.sensitivity = self._as_reported(moves).square().mean(dim=0).sqrt()

    def batches(self, costs: list[Tensor], max_steps: int) -> Iterator[Problem]:
        """`costs` gains each target's at every step."""
        previous = self.theta.new_full((len(self.theta),), math.inf)
        while self.steps < max_steps:
            yield self.problem
            self.steps += 1
            gradient = self.step.gradient.norm(dim=1)
            error, settled = self._assess(costs[-1], gradient, previous)
            stalled = not (gradient < MIN_PROGRESS * previous)[~settled].any()
            short, most = "stalled" if stalled else "out of steps", float(gradient.max())
            status = "converged" if error <= self.tolerance else short
            factor = self.coordinates.method
            self.evidence = Evidence(status, error, self.tolerance, most, factor, self.compensated)
            if stalled:
                return
            previous = gradient

    def _assess(self, cost: Tensor, gradient: Tensor, previous: Tensor) -> tuple[float, Tensor]:
        """The worst relative error, and for each target whether more steps would be wasted."""
        value = self._as_reported(self.theta)
        if self.units.intercept:
            value[:, 0] += self.units.y_shift / self.units.y_scale
        value = value.abs()
        move = self._as_reported(self.step.direction).abs()
        if self.sample:
            move = move.maximum(self.sample.error_left(gradient, previous)[:, None] * self.reach)
        noise = self.problem.cost.typical_slope(cost[:, None])
        effects = (self.theta * self.coordinates.spread).abs()
        largest = effects.amax(dim=1, keepdim=True)
        negligible = NEGLIGIBLE * largest.maximum(noise) * self.per_effect

        # A coefficient near zero is measured against its standard error instead of itself.
        stderr = noise * self.reach / math.sqrt(min(self.problem.rows.count, STDERR_ROWS))
        size = value.maximum(stderr.minimum(largest * self.per_effect))
        size = size.maximum(negligible / self.tolerance)

        # Rounding in the gradient can hold the steps at a wrong point, where they look finished.
        # No credit is taken for averaging over rows, because rows that repeat round alike.
        typical_effect = effects.square().mean(dim=1, keepdim=True).sqrt()
        rounding = self.roundoff * self.sensitivity * noise
        rounding += min(self.roundoff, EPSILON) * self.reach * typical_effect

        enough = EPSILON * value if self.compensated else self.tolerance * size
        settled = (move <= enough.maximum(rounding)).all(dim=1)
        error = move.maximum(rounding)
        return float(torch.where(error == 0, 0.0, error / size).max()), settled

    def _as_reported(self, theta: Tensor) -> Tensor:
        """With the intercept taken at x = 0, as the user sees it, and not at the mean row."""
        if not self.units.intercept:
            return theta
        return torch.cat([theta @ self.units.origin.T, theta[:, 1:]], dim=1)
