"""Fit least squares: on the condensed rows, and then on finer passes where it must.

The Hessian is constant, so a step is plain `sgd` on the preconditioned gradient. Each stage finds
the gradient with more care than the last, and at more expense. It runs only if that one fell short.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor

from ..costs import half_square
from ..families.builtin import squares_by_column
from ..model import LinearModel
from ..rows.arrays import Arrays, is_small
from ..rows.operator import Block, Operator
from ..rows.source import Rows
from ..rows.sums import LEAST_ROUGH, ROUGH, Moments
from ..steps import Step, sgd
from ..support.devices import CPU
from ..support.double_double import EPSILON, two_sum
from ..support.limits import LIMITS
from ..support.parallel import unthreaded
from ..support.tensors import in_torch, native, to_device, to_host, to_numpy, with_gradient
from .axes import Span, Spectrum
from .convex import minimise_convex
from .driver import Evaluation, Run, SquaresRecord
from .preconditioners import Factor, Preconditioner, SampledFactor, Triangle
from .problem import (
    STRIDES,
    Evidence,
    Penalty,
    Problem,
    Solution,
    factorised,
    factorised_sample,
    has_a_gram,
    has_a_span,
    is_wide,
    solution_of,
    unrotated,
)
from .small import minimise_small
from .stopping import ErrorScale, Rounding, SquaresStop

MIN_ROWS_PER_COLUMN = 8  # in a sample
SHORTFALL = 1e-3  # the step on a sample leaves this share of the way to its minimum
TRUSTED = 1e-7  # of a target's spread: a whitened gradient this small proves a sample's factor
ROUGHEST = 1e-9  # what rounding may cost under l1: an upper bound, and so looser
TINY = 2**14  # numbers: so few rows are as quick to read as their sums
LEAST_PIVOT = 1e-7  # for which a plain pass over the rows still rounds little enough

SquaresStep: TypeAlias = Callable[[Tensor, Tensor, Evaluation], SquaresRecord]


def minimise_squares(
    rows: Rows,
    intercept: bool,
    penalty: Penalty,
    max_steps: int,
    tol: float | None = None,
    spectrum: Spectrum | None = None,
) -> Solution:
    """A penalty spares wide rows their Gram matrix, unless the fit fails without it.

    Their `spectrum` under this ridge may be known from choosing it.
    """
    if not has_a_gram(rows) or (is_wide(rows) and penalty.holds_every_column):
        found = _without_a_gram(rows, intercept, penalty, max_steps, tol, spectrum)
        if found.evidence.status == "converged" or not has_a_gram(rows):
            return found
    if not penalty.is_one_ridge:
        return _by_active_sets(unrotated(rows, intercept, penalty), max_steps)
    if max_steps > 1 and (small := minimise_small(rows, intercept, penalty)):
        return small
    sample = _sample(rows, intercept, penalty)
    solution = sample and _from_a_sample(sample, rows, max_steps)
    return solution or _from_a_factor(factorised(rows, intercept, penalty), max_steps)


def _without_a_gram(
    rows: Rows,
    intercept: bool,
    penalty: Penalty,
    max_steps: int,
    tol: float | None,
    spectrum: Spectrum | None,
) -> Solution:
    """Invert one ridge by the rows' span. Otherwise take squares as any other cost is taken."""
    if penalty.is_one_ridge and penalty and has_a_span(rows, penalty):
        problem = Span(rows, intercept, penalty, spectrum).inverted()
        run = SquaresRun(problem, max_steps)
        step = preconditioned(problem.preconditioner, run.compensated_step)
        run.step_once(on_rows(problem), step)
        if is_small(rows) or not run.finishes(on_rows(problem), step):
            run.finishes(run.compensated(None), step)
        if run.evidence.status == "converged" or has_a_gram(rows):
            return run.solution()
    targets = squares_by_column(rows, intercept)
    return minimise_convex(rows, intercept, targets, penalty, max_steps, tol)[0]


def _from_a_factor(problem: Problem, max_steps: int) -> Solution:
    run = SquaresRun(problem, max_steps)
    rows = problem.operator.rows
    moments = problem.moments
    is_exact = moments and moments.exact
    step = preconditioned(problem.preconditioner, sgd(lr=1.0))
    roundoff = max(moments.roundoff if moments else 0.0, LEAST_ROUGH)
    condensed = Stage(on_triangle, problem.triangle, Rounding(roundoff, of_sums=True))
    run.step_once(condensed, step)
    may_suffice = moments and not is_exact and not is_small(rows)  # or finer steps follow anyway
    if (may_suffice or max_steps == 1) and run.finishes(condensed, step):
        return run.solution()

    def finer_stages() -> Iterator[Stage]:
        if is_exact and not (is_small(rows) and rows.at_hand):
            yield run.compensated(moments)
        elif not is_small(rows):
            yield on_rows(problem)
        if rows.at_hand:
            yield run.compensated(None)
        if moments and not is_exact:  # steps cannot settle on rows that differ a little each time
            yield run.compensated(rows.sums(exact=True).moments(problem.operator.units, problem.y))

    step = preconditioned(problem.preconditioner, run.compensated_step)
    for stage in finer_stages():
        if not run.stop.is_too_rough(stage.rounding) and run.finishes(stage, step):
            break
    return run.solution()


def _by_active_sets(problem: Problem, max_steps: int) -> Solution:
    """Under l1, or a ridge for each target, one step reaches the minimum and the next checks it."""
    l1 = problem.penalty.l1 / problem.y.scale[:, None]
    problem = replace(problem, penalty=replace(problem.penalty, l1=l1))
    operator = problem.operator
    moments = cast(Moments, problem.moments)
    run = SquaresRun(problem, max_steps)
    step = ActiveSetStep(problem, run.stop.scale)

    first = Stage(partial(on_moments, problem.penalty), moments, Rounding(moments.roundoff, True))
    is_tiny = operator.rows.count * operator.units.size <= TINY
    if is_tiny and (block := operator.in_memory(problem.y.size**2)):
        first = Stage(partial(on_block, problem), block, Rounding(ROUGH))
    is_over = run.finishes(first, step)
    is_over &= first.rounding.roundoff / step.least_pivot <= max(run.stop.tolerance, ROUGHEST)
    if not (is_over or moments.exact or is_small(operator.rows)) and step.least_pivot > LEAST_PIVOT:
        is_over = run.finishes(on_rows(problem), step)
    if not is_over:
        exact = operator.rows.sums(exact=True).moments(operator.units, problem.y)
        run.finishes(run.compensated(exact), step)
    return run.solution()


class Stage(NamedTuple):
    """A stage is an objective, the form of rows that it takes, and the error in its gradient."""

    objective: Callable[[LinearModel, Any], Evaluation]
    rows: Any
    rounding: Rounding


class SquaresRun(Run):
    """This fits all the targets at once, with one stop that follows them through the stages."""

    def __init__(self, problem: Problem, max_steps: int) -> None:
        rows, units = problem.operator
        super().__init__(problem.y.size, units.size, rows.device, max_steps)
        self.problem = problem
        self.stop = SquaresStop(problem)
        self.low = torch.zeros_like(self.model.weight)  # what float64 could not add to θ

    def step_once(self, stage: Stage, step: SquaresStep) -> None:
        """Take a first step, with no test of convergence, unless it would be the last."""
        if self.max_steps > 1:
            self.descend(stage.objective, stage.rows, step, self.stop.note)

    def finishes(self, stage: Stage, step: SquaresStep) -> bool:
        """Take steps until they settle or stall, and tell whether the run is over."""
        if self.has_steps_left:
            stop = self.stop.under(stage.rounding)
            _, status, error, gradient = self.descend(stage.objective, stage.rows, step, stop)
            method = self.problem.preconditioner.method
            compensated = stage.rounding.is_compensated
            tolerance = self.stop.tolerance
            self.evidence = Evidence(status, error, tolerance, gradient, method, compensated)
        converged = self.evidence.status == "converged" and self.stop.knows_the_cost(stage.rounding)
        return converged or not self.has_steps_left

    def compensated(self, moments: Moments | None) -> Stage:
        """Return a stage in double-double arithmetic: on exact sums if given, or else the rows."""
        problem = self.problem
        penalty = problem.penalty

        def objective(model: LinearModel, operator: Operator) -> Evaluation:
            theta = model.weight.detach()
            l2 = penalty.tensors[1] if penalty else None
            costs, gradient = operator.exact_least_squares(theta, self.low, problem.y, l2, moments)
            costs = costs + penalty(theta) if penalty else costs
            return Evaluation(with_gradient(costs, gradient, model.weight))

        rounding = Rounding(moments.roundoff, True) if moments else Rounding(EPSILON**2)
        return Stage(objective, problem.operator, rounding)

    def compensated_step(self, parameters: Sequence[Tensor], moves: Sequence[Tensor]) -> None:
        """Take the step θ ← θ − move, and keep in `low` what is too small to add to θ."""
        theta, low, move = map(native, (parameters[0], self.low, moves[0]))
        theta[:], low[:] = two_sum(theta, low - move)

    def solution(self) -> Solution:
        path, costs = self.path(self.stop.latest.cost_after, len(self.costs))
        low = to_numpy(self.low)
        return solution_of(self.problem, path, np.maximum(costs, 0), low, self.evidence)


# Objectives. Each gives every target's cost.


def on_triangle(model: LinearModel, rows: Triangle) -> Evaluation:
    """Take the cost of the model's prediction for the condensed rows, as a learner writes it."""
    return Evaluation(half_square(model(rows.R), rows.targets).sum(dim=0) + rows.rest / 2)


def on_block(problem: Problem, model: LinearModel, rows: Block) -> Evaluation:
    """Do the same for rows that are in memory."""
    each = half_square(model(rows.Z), in_torch(problem.y.rounded(rows.batch.y)))
    means = rows.batch.weigh(each).sum(dim=0) / problem.operator.rows.total_weight
    return Evaluation(means + problem.penalty(model.weight))


def on_moments(penalty: Penalty, model: LinearModel, rows: Moments) -> Evaluation:
    """Multiply out the mean of (θ·z − t)² / 2."""
    theta = model.weight
    varying = (theta * (model(rows.gram) / 2 - rows.cross).T).sum(dim=1)
    return Evaluation(varying + to_device(rows.squares / 2, theta.device) + penalty(theta))


def on_rows(problem: Problem) -> Stage:
    """Return a stage that reads all the rows, and gives autograd their gradient by formula."""

    def objective(model: LinearModel, operator: Operator) -> Evaluation:
        found = operator.least_squares(model.weight.detach(), problem.y)
        return Evaluation(with_gradient(*found, model.weight) + problem.penalty(model.weight))

    operator = problem.operator
    roundoff = 2 * EPSILON if operator.is_compiled(problem.y.size) else ROUGH
    return Stage(objective, operator, Rounding(roundoff))


# Steps


def preconditioned(preconditioner: Preconditioner, rule: Step) -> SquaresStep:
    """Return a step that maps the gradient to H⁻¹g, and hands that to an ordinary rule."""

    def step(theta: Tensor, gradient: Tensor, found: Evaluation) -> SquaresRecord:
        whitened = preconditioner.whiten(gradient)
        move = preconditioner.unwhiten(whitened)
        rule([theta], [move])
        at, moved, length, costs = to_host(theta.clone(), move, whitened.norm(dim=1), found.costs)
        return SquaresRecord(at, moved, length, costs)

    return step


class ActiveSetStep:
    """This steps each target to the bottom of its quadratic and its penalty together."""

    def __init__(self, problem: Problem, scale: ErrorScale) -> None:
        from .active_set import ActiveSet

        moments = cast(Moments, problem.moments)
        gram = to_numpy(moments.gram)
        self.penalty = problem.penalty
        self.per_violation = scale.per_effect / np.sqrt(moments.squares)[:, None]
        shared: dict[bytes | int, ActiveSet] = {}  # without l1, equal ridges have one factor
        self.solvers = []
        for at in range(problem.y.size):
            own = self.penalty.of_target(at)
            key = at if own.has_l1 else own.l2.tobytes()
            shared[key] = shared.get(key) or ActiveSet(gram + np.diag(own.l2))
            self.solvers.append(shared[key])

    @property
    def least_pivot(self) -> float:
        return min(solver.least_pivot for solver in self.solvers)

    def __call__(self, theta: Tensor, gradient: Tensor, found: Evaluation) -> SquaresRecord:
        violation = self.penalty.violation(theta, gradient)
        at, before, left, costs = to_host(theta.clone(), gradient, violation, found.costs)
        each = zip(self.solvers, at, before, self.penalty.l1, strict=True)
        with unthreaded(theta.shape[1]):
            move, after = np.stack([solver.step(*own) for solver, *own in each], axis=1)
        theta.add_(to_device(move, theta.device))
        length = np.sqrt(np.abs((move * (after - before)).sum(axis=1)))
        worst = np.nan_to_num(np.abs(left) * self.per_violation).max()
        return SquaresRecord(at + move, move, length, costs, float(worst))


# A factor from a sample. A pass costs only m·d, where condensing costs m·d².


def _sample(rows: Rows, intercept: bool, penalty: Penalty) -> Problem | None:
    """Return None if a sample would not pay, or will not do."""
    if is_small(rows) or not isinstance(rows, Arrays) or rows.device != CPU:
        return None
    d, k, dtype, *_ = rows.schema
    least = MIN_ROWS_PER_COLUMN * (d + intercept)
    # This was measured on a CPU. A pass over narrower numbers is quicker, but condensing is not.
    to_condense = max((5 + d / 5) / max(dtype.itemsize, 4), LIMITS.condensing_passes)

    def passes(stride: int) -> float:
        """Return the whole fit's time, in passes for one target."""
        gain = 1e8 if dtype.itemsize < 8 else 1e11
        steps = 2 * math.log(gain) / math.log(rows.count // stride / (d + 1))
        return to_condense / stride + steps * k

    stride = min((each for each in STRIDES if rows.count // each >= least), key=passes, default=0)
    if not stride or rows.folds is not None or passes(stride) > to_condense:
        return None
    sample = rows.every(stride)
    return factorised_sample(sample, intercept, penalty) if sample.count >= least else None


def _from_a_sample(sample: Problem, rows: Rows, max_steps: int) -> Solution | None:
    """Take heavy-ball steps on all the rows. Return None if the sample's factor proves too poor.

    A sample can give one direction far too much weight, as when it holds an outlier. Steps there
    are then too short, and an error looks that much smaller than it is. So the run starts with an
    error planted in every direction. Even so understated, that would keep the gradient at about ten
    times what is trusted.
    """
    some = sample.operator.rows
    found = cast(Factor, sample.preconditioner)
    momentum = len(found.P) / some.count
    trusted = TRUSTED * np.sqrt(cast(Moments, sample.moments).squares)
    factor = SampledFactor(
        "sample", found.spread, found.P, momentum=momentum, trusted_below=trusted
    )
    problem = replace(sample.on(rows), preconditioner=factor)
    run = SquaresRun(problem, max_steps)

    draws = np.random.default_rng(0).uniform(-1, 1, run.low.shape)
    distance = 10 * trusted[:, None] * rows.total_weight / some.total_weight / SHORTFALL
    run.move_to(factor.unwhiten(to_device((draws + np.sign(draws) / 2) * distance, CPU)))
    stage = on_rows(problem)
    # One minibatch step goes nearly to the sample's own minimum.
    run.step_once(stage._replace(rows=sample.operator), preconditioned(factor, sgd(1 - SHORTFALL)))
    heavy_ball = preconditioned(factor, sgd((1 - momentum) ** 2, momentum))
    return run.solution() if run.finishes(stage, heavy_ball) else None
