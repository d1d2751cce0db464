"""Run the loop to the minimum: on the condensed rows, and then on finer passes where it must."""

from functools import partial

import numpy as np
from torch import Tensor

from ..loop import descend
from ..model import LinearModel
from ..rows.source import Rows, is_small
from ..steps import Step, sgd
from ..support.tensors import to_numpy
from .coordinates import Factor, factorise
from .moments import Moments
from .passes.choice import finer_passes, quickest_pass
from .passes.condensed import condensed_pass
from .passes.one_pass import Pass
from .problem import Penalty, Problem
from .sampling import SHORTFALL, Sample, draw_sample
from .solution import Solution, Trail, model_at_zero, solution_of
from .steps import Whitened, carrying
from .stopping import Stopper


def minimise(rows: Rows, intercept: bool, penalty: Penalty, max_steps: int) -> Solution:
    """Each stage is dearer and more careful than the last, and runs only if that one fell short."""
    sample = None if is_small(rows) else draw_sample(rows, intercept, penalty)
    if sample and (solution := _from_a_sample(rows, sample, max_steps)):
        return solution

    factor = factorise(rows, intercept, penalty)
    run = Descent(factor, max_steps)
    moments = factor.moments
    condensed = condensed_pass(factor.triangle, moments.roundoff if moments else 0.0)
    if max_steps > 1:
        run.leap(condensed, factor.problem, sgd(lr=1.0))
    may_do = moments and not moments.exact and not is_small(rows)  # or finer steps follow anyway
    if (may_do or max_steps == 1) and run.go(condensed, sgd(lr=1.0)):
        return run.solution(moments)
    for evaluate in finer_passes(factor, run.low):
        hopeless = not evaluate.compensated and run.stopper.is_too_rough(evaluate)
        if not hopeless and run.go(evaluate, carrying(run.low)):
            break
    return run.solution(moments)


def _from_a_sample(rows: Rows, sample: Sample, max_steps: int) -> Solution | None:
    """None if the sample's factor proves too poor for all the rows."""
    run = Descent(sample._replace(problem=sample.problem._replace(rows=rows)), max_steps)
    evaluate = quickest_pass(rows)
    momentum = sample.momentum
    run.model.load_state_dict({"weight": sample.start})
    if max_steps > 1:  # one minibatch step, nearly to the sample's own minimum
        run.leap(evaluate, sample.problem, sgd(lr=1 - SHORTFALL))
    over = run.go(evaluate, sgd((1 - momentum) ** 2, momentum))
    return run.solution(None) if over else None


class Descent:
    """A model in standard units on its way down."""

    def __init__(self, factor: Factor | Sample, max_steps: int) -> None:
        self.problem = factor.problem
        self.coordinates = factor.coordinates
        self.max_steps = max_steps
        self.model, self.history = model_at_zero(self.problem.rows.schema.outputs, self.coordinates)
        self.low = self.coordinates.P.new_zeros(self.model.weight.shape)
        self.costs: list[Tensor] = []
        self.stopper = Stopper(self.model.weight, factor)

    def objective(self, evaluate: Pass, model: LinearModel, problem: Problem) -> Tensor:
        costs = evaluate.costs(model, problem)
        self.costs.append(costs.detach())
        return costs.sum()  # each target has its own row of θ

    def leap(self, evaluate: Pass, batch: Problem, step: Step) -> None:
        """One step, which nothing is gained by judging."""
        whitened = Whitened(self.coordinates, step)
        descend(self.model, partial(self.objective, evaluate), [batch], whitened, self.history)
        self.stopper.note(self.costs[-1], whitened)

    def go(self, evaluate: Pass, step: Step) -> bool:
        """Steps on all rows, until they settle, stall or run out. True if the run is over."""
        stopper = self.stopper
        whitened = Whitened(self.coordinates, step)
        batches = stopper.batches(evaluate, whitened, self.costs, self.max_steps)
        descend(self.model, partial(self.objective, evaluate), batches, whitened, self.history)
        converged = stopper.evidence.status == "converged" and stopper.knows_the_cost(evaluate)
        return converged or stopper.steps == self.max_steps

    def solution(self, moments: Moments | None) -> Solution:
        costs = np.array([*map(to_numpy, self.costs), self.stopper.cost])
        path = self.history.parameters["theta"]
        low = to_numpy(self.low)
        trail = Trail(path, costs, low, self.stopper.evidence)
        return solution_of(trail, self.problem, self.coordinates, moments)
