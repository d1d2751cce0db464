"""Fit any cost but squares: set up each target, choose its start, and take Newton's steps."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..costs import squares
from ..errors import InputError
from ..families import Family, Target
from ..rows.arrays import Arrays
from ..rows.operator import Operator
from ..rows.order import median
from ..rows.source import Rows
from ..rows.units import Scaling
from ..support.double_double import power_of_two
from ..support.tensors import Batch, Floats, to_device, to_floats, to_numpy
from .driver import Verdict
from .newton import NARROWEST, Newton, NewtonRun
from .preconditioners import Diagonal, Factor, Preconditioner
from .problem import (
    STRIDES,
    Evidence,
    Penalty,
    Problem,
    Solution,
    factorised,
    factorised_sample,
    solution_of,
    unrotated,
)
from .smoothing import through_the_kinks
from .stopping import AIM, PASSABLE, NewtonStop

ROWS_PER_COEFFICIENT = 80, 800  # in samples whose Hessians are right to about 11% and 3.5%
LEAST_COEFFICIENTS = 25  # to size a sample by
SAMPLE_AIM = 0.1  # a sample's own minimum is further than this from that of all the rows
STEEPER = 10  # times a row's slope: a whitened gradient is at most 1 if the sample is typical


def minimise_convex(
    rows: Rows, intercept: bool, targets: list[Target], penalty: Penalty, max_steps: int
) -> tuple[Solution, list[Target]]:
    """Return the solution, and the targets as they ended, each with any scale that it found.

    Samples are only a short cut to the minimum. Any other verdict comes from a fit without them.
    """
    if samples := _samples(rows, targets[0]):
        with suppress(InputError):
            found = _minimise(rows, intercept, targets, penalty, max_steps, samples)
            if found[0].evidence.status == "converged":
                return found
    return _minimise(rows, intercept, targets, penalty, max_steps, [])


def _minimise(
    rows: Rows,
    intercept: bool,
    targets: list[Target],
    penalty: Penalty,
    max_steps: int,
    samples: list[Arrays],
) -> tuple[Solution, list[Target]]:
    if penalty.is_one_ridge:
        each = (factorised_sample(sample, intercept, penalty) for sample in samples)
        sampled = next(filter(None, each), None)
        problem = sampled.on(rows) if sampled else factorised(rows, intercept, penalty)
    else:
        problem = unrotated(rows, intercept, penalty)
    problem, typical = about_typical_rows(problem, penalty)

    runs = []
    verdicts = []
    for at, target in enumerate(targets):
        run = NewtonRun(problem, typical, target, problem.penalty.of_target(at), max_steps)
        _start(run, samples)
        verdicts.append(to_minimum(run, AIM))
        runs.append(run)

    steps = max(len(run.costs) for run in runs)
    paths, costs = zip(*(run.path(run.final_cost(), steps) for run in runs), strict=True)
    path = np.concatenate(paths, axis=1)
    if targets[0].family.has_output_per_class and not penalty:
        path = path - path[:, :1]  # only differences matter, so the first class is the reference
    _, status, error, gradient = max(verdicts, key=lambda v: (v.status != "converged", v.error))
    evidence = Evidence(status, error, PASSABLE, gradient, problem.preconditioner.method, False)
    # h stays in the cost's own units.
    shift = np.array([target.shift for target in targets for _ in range(target.outputs)])
    problem = replace(problem, y=Scaling(False, shift, np.ones(len(shift))))
    solution = solution_of(problem, path, np.hstack(costs), np.zeros_like(path[0]), evidence)
    if runs[0].objective.preconditioner is not problem.preconditioner:
        solution = replace(solution, typical=typical)
    return solution, [run.objective.target for run in runs]


# Reaching the minimum


def to_minimum(run: NewtonRun, aim: float) -> Verdict:
    """Take a run to the minimum of its cost, by whatever that cost needs on the way."""
    return _with_its_own_scale(run, aim) if run.needs_scale else _at_fixed_scale(run, aim)


def _at_fixed_scale(run: NewtonRun, aim: float) -> Verdict:
    has_a_known_kink = run.objective.target.family.quantile is not None
    if not has_a_known_kink:
        verdict = run.converge(aim)
        if verdict.status != "kinked":
            return verdict
    theta = run.theta
    try:
        return through_the_kinks(run, aim)
    except InputError:
        if has_a_known_kink:
            raise
    # A cost that overflows far away cannot be rounded off. Its backtracks came from its steepness.
    run.may_be_kinked = False
    run.newton = Newton()
    run.move_to(theta)
    return run.converge(aim)


class _UnsettledError(Exception):
    """This ends the search for a scale."""


def _with_its_own_scale(run: NewtonRun, aim: float) -> Verdict:
    """Find, by its logarithm, the scale whose fit has residuals of that same median size."""
    from scipy.optimize import brentq

    target = run.objective.target
    verdicts = []

    def least() -> float:
        return math.log(50 * NARROWEST * max(target.spread, run.size))

    def wanted() -> float:
        residuals = partial(run.objective.residuals, run.model.weight.detach())
        size = median(run.objective.operator.rows, lambda batch: residuals(batch).abs())
        return max(math.log(size), least()) if size else least()

    def fit_at(log_scale: float) -> None:
        run.objective = run.objective.under(target.family.at_scale(math.exp(log_scale)))
        verdicts.append(_at_fixed_scale(run, aim))
        if verdicts[-1].status != "converged":
            raise _UnsettledError

    @cache
    def shortfall(log_scale: float) -> float:
        fit_at(log_scale)
        return wanted() - log_scale

    at = wanted() if run.theta.any() else math.log(target.spread)
    boldness = 1.0
    with suppress(_UnsettledError):
        while abs(gap := shortfall(at)) > aim / 100:
            further = max(at + gap + math.copysign(min(boldness * abs(gap), 0.5), gap), least())
            if shortfall(further) * gap < 0:
                fit_at(brentq(shortfall, at, further, xtol=aim / 100))
                break
            at = further
            boldness *= 2
    return verdicts[-1]


# Where a run starts


def _samples(rows: Rows, target: Target) -> list[Arrays]:
    """Return the samples that would pay, the smaller first."""
    if not isinstance(rows, Arrays) or target.family.quantile is not None:
        return []
    size = max((rows.schema.columns + 1) * target.outputs, LEAST_COEFFICIENTS)
    strides = {
        max((stride for stride in STRIDES if rows.count // stride >= each * size), default=0)
        for each in ROWS_PER_COEFFICIENT
    }
    found = (rows.every(stride) for stride in sorted(strides - {0}, reverse=True))
    return [sample for sample in found if sample.count >= ROWS_PER_COEFFICIENT[0] * size / 2]


def _start(run: NewtonRun, samples: list[Arrays]) -> None:
    """Start at the minimum of a small sample, and take the Hessian from a larger one.

    That Hessian can overstate a curvature by no more than its stride, so short steps are still
    evidence. The run will stall at once if a row that the samples lack is far from all theirs.
    """
    rows = run.objective.operator.rows
    is_near = False
    for sample in samples:
        run.objective = run.objective.on(sample)
        try:
            if is_near:
                run.step_once()
            else:
                start_at_a_constant(run)
                is_near = to_minimum(run, SAMPLE_AIM).status == "converged"
        except InputError:  # which may not be true of all the rows, and if it is they will say so
            is_near = False
    run.objective = run.objective.on(rows)
    if is_near:
        run.max_gradient = STEEPER * run.newton.point.slope
    else:
        start_at_a_constant(run)


def start_at_a_constant(run: NewtonRun) -> None:
    """Start afresh at the best of a few constants, so that nothing overflows on the way there."""
    objective = run.objective
    rows, units = objective.operator
    target = objective.target
    theta = torch.zeros_like(run.model.weight)
    run.newton = Newton()
    run.width = 0.0
    run.move_to(theta)
    if not units.intercept or target.family.of_residuals:
        return
    mean = target.mean
    each = np.array([0 * mean, mean, np.log(mean), np.log(mean / (1 - mean)), 1 / mean])
    levels = to_device(each[np.isfinite(each).all(axis=1)], rows.device)
    if target.flat is not None:
        levels = levels - levels @ target.flat

    def costs(batch: Batch) -> Tensor:
        y = target.y(batch)
        totals = (target.family.totals(h.expand(len(y), -1), y, batch.weights) for h in levels)
        return torch.stack([weighted.detach() for weighted, _ in totals])

    found = np.nan_to_num(to_numpy(rows.total(costs)), nan=np.inf, posinf=np.inf, neginf=np.inf)
    theta[:, 0] = levels[int(found.argmin())]
    run.move_to(theta)
    if found.min() == np.inf and target.classes is None:  # small residuals may not overflow
        run.minimise(NewtonStop(objective, run.scale, PASSABLE), Family(squares))
        run.newton = Newton()


# Wild cells

WILD = 1e4  # times a typical cell's deviation: a larger standard deviation comes from wild cells
WILDEST = 1e100  # the most that a cell may be in standard units, so that its square is finite
BULK = 100  # times that deviation: most cells are within it, if any are typical
SQUARES_ROUNDING = 1e-13  # of a column's sum of squares
TYPICAL_ROWS = 64  # of a batch


def about_typical_rows(problem: Problem, penalty: Penalty) -> tuple[Problem, Preconditioner]:
    """Shift and scale each column that has wild cells by its typical cells instead.

    A wild cell sets its column's mean and spread, which make the other cells look constant. Also
    return a preconditioner for the rows that have no such cells. `penalty` is in the user's units.
    """
    rows, units = problem.operator
    given = problem.preconditioner
    low, high = _typical_range(rows)
    centre = (low + high) / 2 if units.intercept else units.shift
    typical = np.hypot(high - centre, low - centre)
    if isinstance(given, Factor):  # whose spreads include the penalty
        typical = np.hypot(typical, np.sqrt(penalty.l2))
    wild = (typical > 0) & (given.spread[units.columns] * units.scale > WILD * typical)
    wild &= ~problem.rank.dependent[units.columns]
    if not wild.any():
        return problem, given

    scale = np.where(wild, power_of_two(np.maximum(typical, units.scale / WILDEST)), units.scale)
    tamed = replace(units, shift=np.where(wild, centre, units.shift), scale=scale)
    operator = Operator(rows, tamed)
    moments = rows.sums(exact=bool(problem.moments and problem.moments.exact)).moments(tamed)
    stretch = units.lead(scale / units.scale, 1.0)
    wild = units.lead(wild, False)
    typical_spread = np.where(wild, 1.0, given.spread)
    moved: Preconditioner = Diagonal.of(given.spread / stretch, rows.device)
    apart: Preconditioner = Diagonal.of(typical_spread, rows.device)
    if isinstance(given, Factor):
        P = to_numpy(given.P) * stretch[:, None]
        if units.intercept:
            P[0] += (tamed.shift - units.shift) / scale @ P[1:]
        moved = replace(given, P=to_device(P, rows.device), spread=moved.spread)
        axes = to_device(_set_apart(to_numpy(given.P), wild, to_numpy(moments.gram)), rows.device)
        apart = Factor(given.method, typical_spread, axes, rotates_rows=True)
    penalty = penalty.in_units(operator)
    return Problem(operator, problem.y, penalty, moments, moved, problem.rank), apart


def _set_apart(P: Floats, wild: NDArray[np.bool_], gram: Floats) -> Floats:
    """Make each wild row wild along one axis only, so that its curvature cannot swamp another's."""
    others = P @ np.linalg.qr(P[wild].T, mode="complete").Q[:, wild.sum() :]
    others[wild] = 0
    # Gram-Schmidt with pivoting, for as long as an axis is wild: a row may have several such cells.
    axes = np.eye(len(P))[:, wild]
    block = gram[np.ix_(wild, wild)]
    least = np.maximum(WILD**2, SQUARES_ROUNDING * block.diagonal())
    while (left := np.where(block.diagonal() > least, block.diagonal(), 0.0)).any():
        pivot = left.argmax()
        shares = block[pivot] / block[pivot, pivot]
        block = block - np.outer(block[pivot], shares)
        shares[pivot] = 0
        axes = axes - np.outer(axes[:, pivot], shares)
    return np.hstack([others, axes])


def _typical_range(rows: Rows) -> Floats:
    """Return each column's median, less and plus its median deviation, (2, d), over all batches.

    It is infinite where the deviations are of all sizes, as in the tails of a bell-shaped feature.
    """

    def of(batch: Batch) -> Floats:
        X = to_floats(batch.X[:: len(batch.X) // TYPICAL_ROWS | 1])
        centre = np.sort(X, axis=0)[len(X) // 2]
        deviations = np.sort(abs(X - centre), axis=0)
        zeros = (deviations == 0).sum(axis=0)  # a column may be mostly one value
        places = (zeros + np.outer([1 / 2, 7 / 8], len(X) - 1 - zeros)).astype(int)
        middle, upper = np.take_along_axis(deviations, places.clip(max=len(X) - 1), axis=0)
        deviation = np.where(upper <= BULK * middle, middle, np.inf)
        return np.stack([centre - deviation, centre + deviation])

    if isinstance(rows, Arrays):
        return of(rows.scattered(TYPICAL_ROWS))
    return rows.total(of, lambda a, b: np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])]))
