"""Run the loop to the minimum: whitened steps in float64, then compensated ones where they pay."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..history import History
from ..loop import Step, descend, sgd
from ..model import LinearModel
from ..rows.arrays import Rows
from .coordinates import Coordinates, factorise
from .double_double import EPSILON, Wide, widen
from .passes.fused import quickest_pass
from .passes.objective import Objective, Pass, compensated_pass
from .sampling import SHORTFALL, Sample, draw_sample
from .steps import Whitened, carrying
from .stopping import Evidence, Stopper
from .units import Units, survey

SMALL = 2**21  # numbers in X times targets: up to here the last digits cost milliseconds


@dataclass(frozen=True)
class Solution:
    units: Units
    coordinates: Coordinates
    theta: Wide  # (k, p), in standard units
    cost: Tensor  # (k,), in standard units
    history: History
    evidence: Evidence


def is_small(rows: Rows) -> bool:
    return rows.count * (rows.X.shape[1] + 1) * rows.Y.shape[1] <= SMALL


def minimise(rows: Rows, intercept: bool, l2: Tensor, max_steps: int) -> Solution:
    """Each stage is dearer and more careful than the last, and runs only if that one fell short."""
    narrow = rows.X.is_floating_point() and rows.X.itemsize < 8
    tolerance = 1e-6 if narrow and not is_small(rows) else 1e-10
    run, evaluate = Descent(rows, tolerance, max_steps), quickest_pass(rows)

    if not is_small(rows) and (sample := draw_sample(rows, intercept, l2)):
        run.start(sample.units, sample.coordinates)
        run.warm_up(evaluate, sample)
        run.go(evaluate, sgd((1 - sample.momentum) ** 2, sample.momentum), sample)
        if run.converged or run.steps == max_steps:
            return run.solution()

    units = survey(rows, intercept, l2)
    run.start(units, factorise(rows, units))
    run.go(evaluate, sgd(lr=1.0))
    if is_small(rows) or not run.converged:
        run.go(Pass(partial(compensated_pass, low=run.low), EPSILON**2), carrying(run.low))
    return run.solution()


class Descent:
    """A model in standard units on its way down."""

    evidence: Evidence

    def __init__(self, rows: Rows, tolerance: float, max_steps: int) -> None:
        self.rows, self.tolerance, self.max_steps = rows, tolerance, max_steps

    def start(self, units: Units, coordinates: Coordinates) -> None:
        self.units, self.coordinates, self.steps = units, coordinates, 0
        self.model = LinearModel(len(units.penalty), self.rows.Y.shape[1], bias=False)
        self.model.to(self.rows.device, torch.float64)
        self.low = torch.zeros_like(self.model.weight)
        self.costs: list[Tensor] = []
        self.history = History({"theta": self.model.weight})

    def warm_up(self, evaluate: Pass, sample: Sample) -> None:
        """One minibatch step, from the sample's start nearly to its own minimum."""
        self.model.load_state_dict({"weight": sample.start})
        if self.max_steps > 1:
            objective = Objective(evaluate, self.units, self.costs)
            step = Whitened(self.coordinates, sgd(lr=1 - SHORTFALL))
            descend(self.model, objective, [sample.rows], step, self.history)
            self.steps += 1

    def go(self, evaluate: Pass, step: Step, sample: Sample | None = None) -> None:
        """Steps on all rows, until they settle, stall or run out."""
        if self.steps == self.max_steps:
            return
        objective, whitened = (
            Objective(evaluate, self.units, self.costs),
            Whitened(self.coordinates, step),
        )
        stopper = Stopper(self.model.weight, objective, whitened, self.tolerance, sample)
        batches = stopper.batches(self.rows, self.max_steps - self.steps)
        descend(self.model, objective, batches, whitened, self.history)
        self.steps += stopper.steps
        self.evidence = stopper.evidence
        # In whitened coordinates a full step lowers the cost by half its squared length.
        self.cost = (self.costs[-1] - whitened.gradient.square().sum(dim=1) / 2).clamp(min=0)

    @property
    def converged(self) -> bool:
        return self.evidence.status == "converged"

    def solution(self) -> Solution:
        """The end of the run, with its history translated to the user's units."""
        theta, history, units = Wide(self.model.weight.detach(), self.low), self.history, self.units
        costs = (torch.stack([*self.costs, self.cost]) * units.y_scale * units.y_scale).mean(dim=1)
        history.close(float(costs[-1]))
        history.cost = costs[:-1].cpu().numpy()
        path = torch.from_numpy(history.parameters.pop("theta")).to(self.rows.device)
        weights, biases = units.coefficients(widen(path))
        history.parameters["weight"] = weights.cpu().numpy()
        if units.intercept:
            history.parameters["bias"] = biases.cpu().numpy()
        return Solution(units, self.coordinates, theta, self.cost, history, self.evidence)
