"""Run the loop to the minimum: whitened steps in float64, then compensated ones where they pay."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..history import History
from ..loop import Step, descend, sgd
from ..model import LinearModel
from .coordinates import Coordinates, factorise
from .double_double import Wide, widen
from .objective import Objective, Pass, compensated_pass, plain_pass
from .rows import Rows
from .steps import Whitened, carrying
from .stopping import EPSILON, Evidence, Stopper
from .units import Units, survey

# Relative error of a gradient's sum. A CPU adds a chunk's rows in sequence, a GPU in a tree.
PLAIN_ROUNDOFF = {"cpu": 32 * EPSILON, "cuda": 2 * EPSILON}
SMALL = 2**21  # numbers in X times targets: up to here the last digits cost milliseconds


@dataclass(frozen=True)
class Solution:
    units: Units
    coordinates: Coordinates
    theta: Wide  # (k, p), in standard units
    cost: float  # in standard units
    history: History
    evidence: Evidence


def is_small(rows: Rows) -> bool:
    return rows.count * (rows.X.shape[1] + 1) * rows.Y.shape[1] <= SMALL


def minimise(rows: Rows, intercept: bool, l2: Tensor, max_steps: int) -> Solution:
    tolerance = 1e-6 if rows.X.is_floating_point() and rows.X.itemsize < 8 else 1e-10
    units = survey(rows, intercept, l2)
    run = Descent(rows, units, factorise(rows, units), 1e-10 if is_small(rows) else tolerance)
    run.go(plain_pass, sgd(lr=1.0), max_steps, PLAIN_ROUNDOFF[rows.device.type])
    if is_small(rows) or run.evidence.status != "converged":
        run.go(partial(compensated_pass, low=run.low), carrying(run.low), max_steps, EPSILON**2)
    return run.solution()


class Descent:
    """A model in standard units on its way down from zero."""

    evidence: Evidence

    def __init__(
        self, rows: Rows, units: Units, coordinates: Coordinates, tolerance: float
    ) -> None:
        self.rows, self.units, self.coordinates, self.tolerance = (
            rows,
            units,
            coordinates,
            tolerance,
        )
        self.model = LinearModel(len(units.penalty), rows.Y.shape[1], bias=False)
        self.model.to(rows.device, torch.float64)
        self.low = torch.zeros_like(self.model.weight)
        self.history = History({"theta": self.model.weight})
        self.steps = 0

    def go(self, evaluate: Pass, step: Step, max_steps: int, roundoff: float) -> None:
        if self.steps == max_steps:
            return
        objective, whitened = Objective(evaluate, self.units), Whitened(self.coordinates, step)
        stopper = Stopper(self.model.weight, objective, whitened, self.tolerance, roundoff)
        batches = stopper.batches(self.rows, max_steps - self.steps)
        descend(self.model, objective, batches, whitened, self.history)
        self.steps += stopper.steps
        self.evidence = stopper.evidence
        # In whitened coordinates a full step lowers the cost by half its squared length.
        self.cost = max(float(objective.costs.sum() - whitened.gradient.square().sum() / 2), 0.0)

    def solution(self) -> Solution:
        """The end of the run, with its history translated to the user's units."""
        theta, history, units = Wide(self.model.weight.detach(), self.low), self.history, self.units
        y_scale, k = float(units.y_scale), len(theta.high)
        history.close(self.cost / k * y_scale * y_scale)
        history.cost = (torch.from_numpy(history.cost) / k * y_scale * y_scale).numpy()
        path = torch.from_numpy(history.parameters.pop("theta")).to(self.rows.device)
        weights, biases = units.coefficients(widen(path))
        history.parameters["weight"] = weights.cpu().numpy()
        if units.intercept:
            history.parameters["bias"] = biases.cpu().numpy()
        return Solution(units, self.coordinates, theta, self.cost, history, self.evidence)
