"""Fit any cost but squares: set up each target, choose its start, and take it to its minimum."""

import math
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cache, partial
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..costs import squares
from ..errors import InputError
from ..families import Family, LikelihoodFamily, Target
from ..rows.arrays import Arrays
from ..rows.operator import Operator, rows_at_once
from ..rows.source import Rows
from ..rows.units import Scaling
from ..support.double_double import power_of_two
from ..support.limits import LIMITS
from ..support.tensors import Batch, Floats, to_device, to_floats, to_numpy
from .axes import Axes, Span
from .driver import Verdict
from .hessian_free import TOL, Reached, without_hessian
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
    has_a_gram,
    has_a_span,
    is_wide,
    scaled,
    solution_of,
    unrotated,
)
from .smoothing import near_the_minimum, through_the_kinks
from .stopping import AIM, PASSABLE, NewtonStop
from .working_set import WorkingSet, renewed_working_set

ROWS_PER_COEFFICIENT = 80, 800  # in samples whose Hessians are right to about 11% and 3.5%
LEAST_COEFFICIENTS = 25  # to size a sample by
SAMPLE_AIM = 0.1  # a sample's own minimum is further than this from that of all the rows
MANY_OUTPUTS = 16  # beyond which each row's matrix of curvatures is too dear
SAMPLED_HESSIAN = 400  # coefficients, up to which that of a sample pays
SPARSE_HESSIAN = 2048  # coefficients in use under l1, up to which the active set is the quicker
STEEPER = 10  # times a row's slope: a whitened gradient is at most 1 if the sample is typical


def minimise_convex(
    rows: Rows,
    intercept: bool,
    targets: list[Target],
    penalty: Penalty,
    max_steps: int,
    tol: float | None = None,
) -> tuple[Solution, list[Target]]:
    """Return the solution, and the targets as they ended, each with any scale that it found.

    Samples are only a short cut to the minimum. Any other verdict comes from a fit without them.
    """
    solve = partial(_minimise, targets, penalty, max_steps, tol)
    if samples := _samples(rows, targets[0]):
        with suppress(InputError):
            sampled = None
            if penalty.is_one_ridge:
                each = (factorised_sample(sample, intercept, penalty) for sample in samples)
                sampled = next(filter(None, each), None)
            problem = sampled.on(rows) if sampled else set_up(rows, intercept, penalty)
            found = solve(problem, samples)
            if found[0].evidence.status == "converged":
                return found
    if not penalty and has_a_span(rows, penalty) and has_a_gram(rows):
        # As a rule such rows are separated, which their span shows far sooner than their rank.
        solve(Span(rows, intercept, penalty).confined(), [])
    return solve(set_up(rows, intercept, penalty), [])


def set_up(rows: Rows, intercept: bool, penalty: Penalty) -> Problem:
    """Choose the steps' coordinates. A rank is needed only where no penalty holds some column."""
    is_held = penalty.holds_every_column
    if has_a_span(rows, penalty) and (is_held or not has_a_gram(rows)):
        return Span(rows, intercept, penalty).confined()
    is_large = is_wide(rows) or (rows.schema.columns > LIMITS.principal_axes and not rows.streamed)
    if not has_a_gram(rows) or (is_held and is_large):
        return scaled(rows, intercept, penalty)
    if penalty.ridge_shape is None:
        return unrotated(rows, intercept, penalty)
    problem = factorised(rows, intercept, Penalty(0 * penalty.ridge_shape, penalty.ridge_shape))
    return replace(problem, penalty=penalty.in_units(problem.operator))


def _minimise(
    targets: list[Target],
    penalty: Penalty,
    max_steps: int,
    tol: float | None,
    problem: Problem,
    samples: list[Arrays],
) -> tuple[Solution, list[Target]]:
    problem, typical = about_typical_rows(problem, penalty)
    axes = cache(partial(Axes.of, problem))
    runs = []
    verdicts = []
    for at, target in enumerate(targets):
        own = problem.penalty.of_target(at)
        run = ConvexRun(problem, typical, target, own, max_steps, tol, axes)
        run.prefers_hessian |= bool(samples)
        _start(run, samples)
        verdicts.append(to_minimum(run, AIM))
        runs.append(run)

    steps = max(len(run.costs) for run in runs)
    paths, costs = zip(*(run.path(run.final_cost(), steps) for run in runs), strict=True)
    path = np.concatenate(paths, axis=1)
    if targets[0].family.has_output_per_class and not penalty:
        path = path - path[:, :1]  # only differences matter, so the first class is the reference
    _, status, error, gradient = max(verdicts, key=lambda v: (v.status != "converged", v.error))
    tol = next((run.tol for run in runs if run.reached), None)
    method = problem.preconditioner.method
    evidence = Evidence(status, error, tol or PASSABLE, gradient, method, False, of_cost=bool(tol))
    # h stays in the cost's own units.
    shift = np.array([target.shift for target in targets for _ in range(target.outputs)])
    problem = replace(problem, y=Scaling(False, shift, np.ones(len(shift))))
    solution = solution_of(problem, path, np.hstack(costs), np.zeros_like(path[0]), evidence)
    if runs[0].has_wild_cells and targets[0].family.levels_off:
        solution = replace(solution, typical=typical)
    return solution, [run.objective.target for run in runs]


# Reaching the minimum


def is_dear(outputs: int, terms: int, few: int = 0) -> bool:
    """Tell whether a Hessian costs more than the steps that it would save."""
    return outputs * terms > (few or LIMITS.few_coefficients) or outputs > MANY_OUTPUTS


class ConvexRun(NewtonRun):
    """This takes Newton's steps if the Hessian is small, and otherwise only if it has to."""

    def __init__(
        self,
        problem: Problem,
        typical: Preconditioner,
        target: Target,
        penalty: Penalty,
        max_steps: int,
        tol: float | None,
        axes: Callable[[], Axes],
    ) -> None:
        """Without a `tol`, it aims at the coefficients wherever Newton's steps could."""
        super().__init__(problem, typical, target, penalty, max_steps)
        is_huge = self.model.weight.numel() > LIMITS.hessian_size
        self.tol = TOL if tol is None and is_huge else tol
        self.axes = axes
        self.has_wild_cells = typical is not problem.preconditioner
        self.prefers_hessian = self.has_wild_cells
        self.reached: Reached | None = None  # if the last descent had no Hessian

    def converge(self, aim: float) -> Verdict:
        self.reached = None
        outputs = self.objective.target.outputs
        if self._takes_working_sets and not isinstance(self.objective.preconditioner, WorkingSet):
            self._renew_working_set()
        if not self._avoids_hessian:
            verdict = super().converge(aim)
            if not self._avoids_hessian:  # as it does once a working set has grown large
                return verdict

        is_possible = outputs * self.objective.preconditioner.size <= LIMITS.hessian_size
        start = self.theta
        most_steps = self.max_steps
        if is_possible:  # leave some for Newton's method
            self.max_steps = max(most_steps // 2, min(most_steps, 100))
        verdict, self.reached = without_hessian(
            self, self.objective, self.axes(), self.tol or aim, None if self.tol else self.scale
        )
        self.max_steps = most_steps
        if verdict.status == "converged" or not (is_possible and self.has_steps_left):
            return verdict
        # The cost may have a kink or no minimum, or be too ill conditioned for those steps.
        self.prefers_hessian = True
        self.newton = Newton()
        self.move_to(start)
        return self.converge(aim)

    @property
    def _avoids_hessian(self) -> bool:
        objective = self.objective
        size = objective.target.outputs * objective.preconditioner.size
        few = SPARSE_HESSIAN if objective.penalty.has_l1 else 0
        dear = is_dear(objective.target.outputs, objective.preconditioner.size, few)
        return size > LIMITS.hessian_size or (dear and not self.prefers_hessian)

    # Under l1, Newton's steps take only the columns that are in use or nearly so.

    @property
    def _takes_working_sets(self) -> bool:
        objective = self.objective
        is_large = self.model.weight.numel() > LIMITS.few_coefficients
        return objective.penalty.has_l1 and is_large and objective.target.outputs <= MANY_OUTPUTS

    def minimise(self, stop: NewtonStop, stand_in: Family | None = None) -> Verdict:
        """Descend again for as long as l1 fails to hold a column outside the working set."""
        if not self._takes_working_sets:
            return super().minimise(stop, stand_in)
        self._renew_working_set()
        while True:
            verdict = super().minimise(copy(stop), stand_in)
            if verdict.status != "converged" or not self._renew_working_set():
                return verdict
            if not self.has_steps_left or (self._avoids_hessian and not stand_in):
                return verdict._replace(status="out of steps")

    def _renew_working_set(self) -> bool:
        """Tell whether a column had to join it."""
        if self.newton.has_started:
            gradient = self.newton.base.gradient
        else:
            gradient = self.objective.at(self.model.weight.detach())[1]
        given = cast(Diagonal, self.objective.preconditioner)
        renewed = renewed_working_set(given, self.theta, gradient, self.objective.penalty.l1)
        if renewed:
            self.objective = replace(self.objective, preconditioner=renewed)
            self.newton = Newton()
        return bool(renewed)

    # Where it ended

    @property
    def end(self) -> Reached:
        if self.reached:
            return self.reached
        point = self.newton.point
        cost = math.nan if self.width else point.cost  # a smoothed cost is not the cost
        return Reached(cost, self.newton.base.gradient, point.slope, point.curvature)

    def final_cost(self) -> Floats:
        cost = self.end.cost if self.reached or self.newton.has_started else math.nan
        return np.array(self.objective.cost(self.theta) if math.isnan(cost) else cost)


def to_minimum(run: ConvexRun, aim: float) -> Verdict:
    """Take a run to the minimum of its cost, by whatever that cost needs on the way."""
    return _with_its_own_scale(run, aim) if run.needs_scale else _at_fixed_scale(run, aim)


def _at_fixed_scale(run: ConvexRun, aim: float) -> Verdict:
    q = run.objective.target.family.quantile
    has_a_known_kink = q is not None
    if q is not None and aim > PASSABLE:
        return near_the_minimum(run, q)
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


def _with_its_own_scale(run: ConvexRun, aim: float) -> Verdict:
    """Find, by its logarithm, the scale whose fit has residuals of that same median size."""
    from scipy.optimize import brentq

    target = run.objective.target
    verdicts = []

    def least() -> float:
        return math.log(50 * NARROWEST * max(target.spread, run.size))

    def wanted() -> float:
        size = run.typical_residual()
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
    size = max((rows.schema.columns + 1) * target.outputs, LEAST_COEFFICIENTS)
    has_large_hessian = is_dear(target.outputs, rows.schema.columns + 1, SAMPLED_HESSIAN)
    if not isinstance(rows, Arrays) or target.family.quantile is not None or has_large_hessian:
        return []
    strides = {
        max((stride for stride in STRIDES if rows.count // stride >= each * size), default=0)
        for each in ROWS_PER_COEFFICIENT
    }
    found = (rows.every(stride) for stride in sorted(strides - {0}, reverse=True))
    return [sample for sample in found if sample.count >= ROWS_PER_COEFFICIENT[0] * size / 2]


def _start(run: ConvexRun, samples: list[Arrays]) -> None:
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


def start_at_a_constant(run: ConvexRun) -> None:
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
    if target.outputs > 1 and mean.all() and isinstance(target.family, LikelihoodFamily):
        each = target.family.link(mean)[None]
    levels = to_device(each[np.isfinite(each).all(axis=1)], rows.device)
    if target.flat is not None:
        levels = levels - levels @ target.flat @ target.flat.T

    def costs(batch: Batch) -> Tensor:
        y = target.y(batch)
        totals = (target.family.totals(h.expand(len(y), -1), y, batch.weights) for h in levels)
        return torch.stack([weighted.detach() for weighted, _ in totals])

    found = np.zeros(1)
    if len(levels) > 1:
        totals = to_numpy(rows.total(costs, size=rows_at_once(rows, 16 * target.outputs)))
        found = np.nan_to_num(totals, nan=np.inf, posinf=np.inf, neginf=np.inf)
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
    if not has_a_gram(rows):
        return problem, given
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
