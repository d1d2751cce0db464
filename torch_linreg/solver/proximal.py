"""Least squares with an l1 penalty, or with a penalty of its own for each target."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ..loop import descend
from ..model import LinearModel
from ..rows.source import Rows, is_small
from ..support.tensors import Floats, beside, to_numpy
from .coordinates import unrotated
from .gauge import Gauge
from .moments import ExactSums, Moments, moments_of
from .passes.choice import quickest_pass
from .passes.compensated import compensated_sums
from .passes.one_pass import Pass
from .problem import Penalty, Problem, in_standard_units
from .quadratic import Quadratic, unthreaded, violation
from .solution import Solution, Trail, model_at_zero, solution_of
from .stopping import COST_TOLERANCE, Evidence, tolerance_for

ROUGHEST = 1e-9  # what the rounding of the sums may cost: an upper bound, and so looser
LEAST_PIVOT = 1e-7  # for which a plain pass over the rows still rounds little enough
OPTIMAL = 1e-14  # of the target's spread: a violation this small is rounding


class Proximal:
    """For each target, the step to the bottom of its quadratic and its penalty together."""

    def __init__(self, gram: Floats, penalty: Penalty, targets: int) -> None:
        self.penalties = [penalty.of_target(at) for at in range(targets)]
        shared: dict[bytes | int, Quadratic] = {}  # without l1, equal ridges have one factor
        self.quadratics = []
        for at, own in enumerate(self.penalties):
            key = at if own.l1.any() else own.l2.tobytes()
            shared[key] = shared.get(key) or Quadratic(gram + np.diag(own.l2))
            self.quadratics.append(shared[key])

    @property
    def least_pivot(self) -> float:
        return min(quadratic.least_pivot for quadratic in self.quadratics)

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        theta = to_numpy(parameters[0])
        gradient = to_numpy(gradients[0])
        each = zip(self.quadratics, theta, gradient, self.penalties, strict=True)
        with unthreaded(theta.shape[1]):
            self.move = np.array([bowl.step(at, slope, own.l1)[0] for bowl, at, slope, own in each])
        self.violation = violation(theta, gradient, np.array([p.l1 for p in self.penalties]))
        parameters[0].add_(beside(self.move, parameters[0]))


def minimise_proximal(rows: Rows, intercept: bool, penalty: Penalty, max_steps: int) -> Solution:
    """On the rows' sums; and if their rounding could matter, on the rows or on exact sums."""
    problem = in_standard_units(rows, rows.sums().extent, intercept, penalty)
    moments = moments_of(rows.sums(), problem.units)
    run = ProximalDescent(problem, moments, max_steps)
    over = run.go(_on_moments(moments)) and run.sums_will_do()
    if not (over or moments.exact or is_small(rows)) and run.step.least_pivot > LEAST_PIVOT:
        over = run.go(quickest_pass(rows))
    if not over:
        moments = moments_of(rows.sums(exact=True), problem.units)
        low = torch.zeros_like(run.model.weight)
        sums = cast(ExactSums, moments.exact)
        run.go(compensated_sums(low, sums, moments.roundoff))
    path = run.history.parameters["theta"]
    costs = np.array([*run.costs, run.costs[-1]])
    trail = Trail(path, costs, np.zeros_like(path[0]), run.evidence)
    return solution_of(trail, problem, run.coordinates, moments)


class ProximalDescent:
    """A model in standard units. One step reaches the minimum, and the next ones check it."""

    evidence: Evidence

    def __init__(self, problem: Problem, moments: Moments, max_steps: int) -> None:
        self.problem = problem
        self.moments = moments
        self.max_steps = max_steps
        gram = to_numpy(moments.gram)
        targets = problem.rows.schema.outputs
        self.coordinates = unrotated(np.sqrt(gram.diagonal()), problem.rows.device)
        self.gauge = Gauge(problem, self.coordinates)
        self.tolerance = tolerance_for(problem.rows)
        self.step = Proximal(gram, problem.penalty, targets)
        self.model, self.history = model_at_zero(targets, self.coordinates)
        self.costs: list[Floats] = []

    def go(self, evaluate: Pass) -> bool:
        """Whether it converged."""
        descend(self.model, self._objective, self._batches(evaluate), self.step, self.history)
        return self.evidence.status == "converged"

    def sums_will_do(self) -> bool:
        """For the coefficients, and for the cost, which from sums is a difference."""
        roundoff = self.moments.roundoff
        effects = self.gauge.effects(to_numpy(self.model.weight))
        in_the_cost = roundoff * (effects[:, 0] ** 2 + self.moments.squares)
        precise = roundoff / self.step.least_pivot <= max(self.tolerance, ROUGHEST)
        return precise and bool((in_the_cost <= COST_TOLERANCE * self.costs[-1]).all())

    def _objective(self, model: LinearModel, evaluate: Pass) -> Tensor:
        each = evaluate.costs(model, self.problem)
        self.costs.append(np.maximum(to_numpy(each), 0))
        return each.sum()

    def _batches(self, evaluate: Pass) -> Iterator[Pass]:
        previous = np.inf
        tolerance = self.tolerance
        spread = np.sqrt(self.moments.squares)[:, None]
        while len(self.costs) < self.max_steps:
            yield evaluate
            theta = to_numpy(self.model.weight)
            noise = np.sqrt(2 * self.costs[-1])[:, None]
            error = self.gauge.relative(self.step.move, theta, noise, tolerance)
            left = np.nan_to_num(abs(self.step.violation) * self.gauge.per_effect / spread).max()
            stalled = error > previous / 2
            if stalled and left <= OPTIMAL:  # among columns that tie, any share is a minimum
                error = float(left)
            status = "converged" if error <= tolerance else "stalled" if stalled else "out of steps"
            precise = evaluate.compensated
            self.evidence = Evidence(status, error, tolerance, float(left), "diagonal", precise)
            if status != "out of steps":
                return
            previous = error


def _on_moments(moments: Moments) -> Pass:
    """The mean of (θ·z − t)² / 2, multiplied out."""

    def costs(model: LinearModel, problem: Problem) -> Tensor:
        theta = model.weight
        varying = (theta * (theta @ moments.gram / 2 - moments.cross.T)).sum(dim=1)
        constant: Tensor = beside(moments.squares / 2, theta)
        return varying + constant + problem.penalty(theta)

    return Pass(costs, moments.roundoff, condensed=True)
