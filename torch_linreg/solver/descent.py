"""Run the loop to the minimum: whitened steps in float64, then compensated ones where they pay."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..history import History
from ..loop import Step, descend, sgd
from ..model import LinearModel
from ..rows.source import Rows, is_small
from ..rows.units import Units
from ..support.double_double import Wide, widen
from .coordinates import Coordinates, factorise
from .passes.choice import finest_pass, quickest_pass
from .passes.one_pass import Pass
from .problem import Problem, Ridge, RowCost, in_standard_units
from .sampling import SHORTFALL, Sample, draw_sample
from .steps import Whitened, carrying
from .stopping import Evidence, Stopper


@dataclass(frozen=True)
class Solution:
    units: Units
    penalty: Ridge  # in standard units
    coordinates: Coordinates
    theta: Wide  # (k, p), in standard units
    cost: Tensor  # (k,), in standard units
    history: History
    evidence: Evidence


def minimise(
    rows: Rows, intercept: bool, cost: RowCost, penalty: Ridge, max_steps: int
) -> Solution:
    """Each stage is dearer and more careful than the last, and runs only if that one fell short."""
    narrow = rows.schema.dtype.is_floating_point and rows.schema.dtype.itemsize < 8
    tolerance = 1e-6 if narrow and not is_small(rows) else 1e-10
    run, evaluate = Descent(tolerance, max_steps), quickest_pass(rows, cost)

    if not is_small(rows) and (sample := draw_sample(rows, intercept, cost, penalty)):
        run.start(sample.problem._replace(rows=rows), sample.coordinates)
        run.warm_up(evaluate, sample)
        run.go(evaluate, sgd((1 - sample.momentum) ** 2, sample.momentum), sample)
        if run.evidence.status == "converged" or run.steps == max_steps:
            return run.solution()

    problem = in_standard_units(rows, intercept, cost, penalty)
    run.start(problem, factorise(problem))
    run.go(evaluate, sgd(lr=1.0))
    if is_small(rows) or run.evidence.status != "converged":
        run.go(finest_pass(cost, run.low), carrying(run.low))
    return run.solution()


class Descent:
    """A model in standard units on its way down."""

    evidence: Evidence

    def __init__(self, tolerance: float, max_steps: int) -> None:
        self.tolerance, self.max_steps = tolerance, max_steps

    def start(self, problem: Problem, coordinates: Coordinates) -> None:
        self.problem, self.coordinates, self.steps = problem, coordinates, 0
        self.model = LinearModel(problem.units.size, problem.rows.schema.outputs, bias=False)
        self.model.to(problem.rows.device, torch.float64)
        self.low = torch.zeros_like(self.model.weight)
        self.costs: list[Tensor] = []
        self.history = History({"theta": self.model.weight})

    def objective(self, evaluate: Pass, model: LinearModel, problem: Problem) -> Tensor:
        costs = evaluate.costs(model.weight, problem)
        self.costs.append(costs.detach())
        return costs.sum()  # each target has its own row of θ

    def warm_up(self, evaluate: Pass, sample: Sample) -> None:
        """One minibatch step, from the sample's start nearly to its own minimum."""
        self.model.load_state_dict({"weight": sample.start})
        if self.max_steps > 1:
            step = Whitened(self.coordinates, sgd(lr=1 - SHORTFALL))
            objective = partial(self.objective, evaluate)
            descend(self.model, objective, [sample.problem], step, self.history)
            self.steps += 1

    def go(self, evaluate: Pass, step: Step, sample: Sample | None = None) -> None:
        """Steps on all rows, until they settle, stall or run out."""
        if self.steps == self.max_steps:
            return
        whitened, theta = Whitened(self.coordinates, step), self.model.weight.detach()
        stopper = Stopper(theta, self.problem, evaluate.roundoff, whitened, self.tolerance, sample)
        batches = stopper.batches(self.costs, self.max_steps - self.steps)
        descend(self.model, partial(self.objective, evaluate), batches, whitened, self.history)
        self.steps += stopper.steps
        self.evidence = stopper.evidence
        # In whitened coordinates a full step lowers the cost by half its squared length.
        self.cost = (self.costs[-1] - whitened.gradient.square().sum(dim=1) / 2).clamp(min=0)

    def solution(self) -> Solution:
        """The end of the run, with its history translated to the user's units."""
        theta, history = Wide(self.model.weight.detach(), self.low), self.history
        rows, units, _, penalty = self.problem
        costs = (torch.stack([*self.costs, self.cost]) * units.y_scale * units.y_scale).mean(dim=1)
        history.close(float(costs[-1]))
        history.cost = costs[:-1].cpu().numpy()
        path = torch.from_numpy(history.parameters.pop("theta")).to(rows.device)
        weights, biases = units.coefficients(widen(path))
        history.parameters["weight"] = weights.cpu().numpy()
        if units.intercept:
            history.parameters["bias"] = biases.cpu().numpy()
        return Solution(units, penalty, self.coordinates, theta, self.cost, history, self.evidence)
