"""Least squares with an l1 penalty, or with a penalty of its own for each target."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from ..history import History
from ..loop import descend
from ..model import LinearModel
from ..rows.source import Rows
from ..support.native import beside
from ..support.tensors import Floats, to_numpy
from .coordinates import unrotated
from .gauge import Gauge
from .moments import ExactSums, Moments, moments_of
from .passes.compensated import compensated_sums
from .passes.one_pass import Pass
from .problem import Penalty, Problem, in_standard_units
from .quadratic import Quadratic, unthreaded, violation
from .solution import Solution, Trail, solution_of
from .stopping import COST_TOLERANCE, Evidence

TOLERANCE = 1e-10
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

    def __call__(self, parameters: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        theta, self.gradient = to_numpy(parameters[0]), to_numpy(gradients[0])
        each = zip(self.quadratics, theta, self.gradient, self.penalties, strict=True)
        with unthreaded(theta.shape[1]):
            self.move = np.array([bowl.step(at, slope, own.l1)[0] for bowl, at, slope, own in each])
        self.violation = violation(theta, self.gradient, np.array([p.l1 for p in self.penalties]))
        parameters[0].add_(beside(self.move, parameters[0]))


def minimise_proximal(rows: Rows, intercept: bool, penalty: Penalty, max_steps: int) -> Solution:
    """On the rows' sums: in float64, and then in twice its digits if rounding could matter."""
    problem = in_standard_units(rows, rows.sums().extent, intercept, penalty)
    moments = moments_of(rows.sums(), problem.units)
    gram, targets = to_numpy(moments.gram), rows.schema.outputs
    coordinates = unrotated(np.sqrt(gram.diagonal()), rows.device)
    gauge, step = Gauge(problem, coordinates), Proximal(gram, problem.penalty, targets)
    model = LinearModel(len(gram), targets, bias=False)
    model.weight = nn.Parameter(moments.gram.new_zeros(targets, len(gram)))
    history, costs = History({"theta": model.weight}, whole=True), list[Floats]()
    spread = np.sqrt(moments.squares)[:, None]
    evidence: list[Evidence] = []

    def objective(model: LinearModel, evaluate: Pass) -> Tensor:
        each = evaluate.costs(model, problem)
        costs.append(np.maximum(to_numpy(each), 0))
        return each.sum()

    def until_optimal(evaluate: Pass) -> Iterator[Pass]:
        previous = np.inf
        while len(costs) < max_steps:
            yield evaluate
            noise = np.sqrt(2 * costs[-1])[:, None]
            error = gauge.relative(step.move, to_numpy(model.weight), noise, TOLERANCE)
            left = float(np.nan_to_num(abs(step.violation) * gauge.per_effect / spread).max())
            stalled = error > previous / 2
            error = min(error, left) if stalled and left <= OPTIMAL else error  # columns may tie
            status = "converged" if error <= TOLERANCE else "stalled" if stalled else "out of steps"
            evidence[:] = [
                Evidence(status, error, TOLERANCE, left, "diagonal", evaluate.compensated)
            ]
            if status != "out of steps":
                return
            previous = error

    run = partial(descend, model, objective, step=step, history=history)
    run(batches=until_optimal(_on_moments(moments)))
    pivot = min(quadratic.least_pivot for quadratic in step.quadratics)
    cancelling = gauge.effects(to_numpy(model.weight)) ** 2 + spread**2
    knows_the_cost = (moments.roundoff * cancelling[:, 0] <= COST_TOLERANCE * costs[-1]).all()
    precise = moments.roundoff / pivot <= TOLERANCE and knows_the_cost
    if not (precise and evidence[0].status == "converged"):
        moments = moments_of(rows.sums(exact=True), problem.units)
        low, sums = torch.zeros_like(model.weight), cast(ExactSums, moments.exact)
        run(batches=until_optimal(compensated_sums(low, sums, moments.roundoff)))

    path = history.parameters["theta"]
    trail = Trail(path, np.array([*costs, costs[-1]]), np.zeros_like(path[0]), evidence[0])
    return solution_of(trail, problem, coordinates, moments)


def _on_moments(moments: Moments) -> Pass:
    """The mean of (θ·z − t)² / 2, multiplied out."""

    def costs(model: LinearModel, problem: Problem) -> Tensor:
        theta = model.weight
        varying = (theta * (theta @ moments.gram / 2 - moments.cross.T)).sum(dim=1)
        constant: Tensor = beside(moments.squares / 2, theta)
        return varying + constant + problem.penalty(theta)

    return Pass(costs, moments.roundoff, condensed=True)
