"""Descend with no Hessian, and know when to stop.

Its steps converge at a steady rate, and not by leaps as Newton's do. So the evidence is what the
latest eighth of them gained, beside what the eighth before did.
"""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..costs import logistic
from ..errors import InputError, NoMinimumError
from ..families import family_of
from ..rows.arrays import suits_threads
from ..rows.operator import MAX_VECTORS, Block, Operator, PlainBlock
from ..support.devices import outside_autocast
from ..support.limits import LIMITS
from ..support.parallel import one_blas_thread, one_torch_thread
from ..support.progress import announce
from ..support.tensors import Floats, in_torch, on_host, to_numpy
from .axes import Axes
from .driver import Objective, Run, Status, Verdict
from .preconditioners import Factor
from .quasi_newton import QuasiNewton, QuasiNewtonRecord
from .separation import FADED, Separation
from .stopping import NOT_FINITE, PASSABLE, PATIENCE, STEEP, ErrorScale

TOL = 1e-8  # of the cost, by default
NARROW_TOL = 1e-10  # about as near as gradients in float32 can take it
WORTH_THREADS = 2**24  # rows × coefficients
MARGIN = 2  # times what the latest steps gained
SLOWEST = 100.0  # and at most so many times more, if the gains are not shrinking
LEAST_COST = 1e-12  # of its fall so far: a cost nearer zero than this is measured against this
LONG = 32  # steps, after which classes are also fitted one at a time, to look for separation
LOGISTIC = family_of(logistic)
SETTLED = 0.1  # the most that any row's h may still move, if that could be a sign of separation
NARROW_CONDITION = 1e4  # beyond which float32 leaves the least axis mostly rounding
DECADES = 12  # from 1, within which the scales must be of columns that are multiplied in float32


class QuasiNewtonStop:
    """This ends a descent once the cost is within `tol` of its minimum.

    Given a `scale`, it asks instead that the coefficients be within `tol` of their sizes.
    """

    def __init__(
        self,
        step: QuasiNewton,
        tol: float,
        scale: ErrorScale | None,
        watch: Separation | None,
        may_be_kinked: bool,
    ) -> None:
        self.step = step
        self.tol = tol
        self.scale = scale
        self.watch = watch
        self.may_be_kinked = may_be_kinked
        self.records: list[QuasiNewtonRecord] = []  # that were kept
        self.error = self.least_gradient = math.inf
        self.tried: set[int] = set()  # the classes that have been fitted against the rest
        self.idle = 0  # steps since the gradient was at its least, which gained only rounding

    def __call__(self, record: QuasiNewtonRecord) -> Verdict:
        self.idle += 1
        if record.is_kept:
            self._note(record)
        status: Status | None = None
        is_stuck = self.idle >= PATIENCE + len(self.records) // 8
        if self.error <= self.tol:
            status = "converged"
        elif is_stuck:
            status = "converged" if self.scale and self.error <= PASSABLE else "stalled"
        return Verdict(bool(status), status or "out of steps", self.error, record.gradient)

    def _note(self, record: QuasiNewtonRecord) -> None:
        if not math.isfinite(record.cost + record.gradient):
            raise InputError(NOT_FINITE)
        self.records.append(record)
        gains = record.fall > self.step.rounding * abs(record.cost)
        if gains or record.gradient < self.least_gradient:
            self.idle = 0
        self.least_gradient = min(self.least_gradient, record.gradient)
        self.error = self._error(record) if record.gradient else 0.0
        if math.isfinite(self.error):
            announce("error", f"{self.error:.0e}, to reach {self.tol:g}")
        if self.watch:
            self._look_for_separation(record, self.watch)

    def _error(self, last: QuasiNewtonRecord) -> float:
        """A short step is evidence only beside a small gradient: a kink also makes one."""
        window = 1 if self.step.conjugate else max(len(self.records) // 8, 2)
        error = self._of_the_cost(window)
        imbalance = last.gradient / last.slope if self.may_be_kinked else 0.0
        if self.scale:
            if error > PASSABLE:
                return math.sqrt(error)
            return max(self._of_the_coefficients(window, self.scale), imbalance / STEEP)
        moved = sum(record.length for record in self.records[-window:])
        if self.watch and moved * self.step.objective.operator.rows.count**0.5 > SETTLED:
            error = max(error, 2 * self.tol)
        return max(error, imbalance**2)

    def _of_the_cost(self, window: int) -> float:
        """Go by the latest gains or by the ridge's bound, whichever says less."""
        last = self.records[-1]
        gain = abs(sum(record.fall for record in self.records[-window:]))
        smallest = LEAST_COST * sum(record.fall for record in self.records)
        gaps = np.array(
            [self._still_to_come(gain, window, 0.5 if self.step.conjugate else 1.0), last.bound]
        )
        by_gains, by_bound = gaps / np.maximum(abs(last.cost) - gaps, smallest)
        if not isinstance(self.step.axes.preconditioner, Factor):
            # With columns that are only scaled, the gains can pause for longer than any window.
            has_l1 = self.step.objective.penalty.has_l1
            least = last.excess**2 if has_l1 else last.gradient / self.records[0].slope
            by_gains = max(by_gains, least)
        return float(np.fmin(np.fmin(by_gains, by_bound), 1.0))

    def _of_the_coefficients(self, window: int, scale: ErrorScale) -> float:
        last = self.records[-1]
        earlier = self.records[-window - 1 :][0]
        theta = cast(Floats, last.theta)
        move = scale.relative(
            theta - cast(Floats, earlier.theta), theta, last.slope / last.curvature
        )
        return self._still_to_come(move, window, power=0.5)

    def _still_to_come(self, latest: float, window: int, power: float) -> float:
        """Add up a geometric series, whose ratio is this power of that of the last two gains."""
        if len(self.records) <= 2 * window:
            return math.inf
        falls = np.reshape([record.fall for record in self.records[-2 * window :]], (2, -1))
        before, after = abs(falls.sum(axis=1))
        ratio = (after / before) ** power
        conjugate = self.step.conjugate
        times = ratio / (1 - ratio) if ratio < 1 else SLOWEST
        if not conjugate:  # only Newton's steps can be trusted to gain less and less
            times = max(times, 1.0)
        elif conjugate.was_cut_short:
            times = SLOWEST
        return float(MARGIN * latest * min(times, SLOWEST))

    def _look_for_separation(self, last: QuasiNewtonRecord, watch: Separation) -> None:
        """Look less and less often, and whenever a step has found almost no curvature."""
        count = len(self.records)
        has_faded = last.curvature_along < FADED * self.records[0].curvature
        if has_faded or (count >= 8 and count.bit_count() == 1) or count % 64 == 0:
            theta = in_torch(self.step.base.theta)
            watch.look_around(theta, last.slope, self.step.last_move() if has_faded else None)
            if count >= LONG and not has_faded and watch.objective.target.classes is not None:
                self._set_a_class_apart(last, watch)

    def _set_a_class_apart(self, last: QuasiNewtonRecord, watch: Separation) -> None:
        """Fit the least curved class against the rest, which shows its separation sooner."""
        step = self.step
        objective = watch.objective
        order = np.argsort(to_numpy(step.curvature.mean))
        at = next((each for each in order if each not in self.tried), None)
        if at is None:
            return
        self.tried.add(at)
        alone = replace(objective, target=objective.target.against_the_rest(at, LOGISTIC))
        run = Run(1, objective.operator.units.size, objective.operator.rows.device, 4 * LONG)
        try:
            without_hessian(run, alone, step.axes, TOL)
        except NoMinimumError:
            theta = on_host(step.base.theta)
            move = np.zeros_like(theta)
            move[at] = run.theta[0]
            watch.look_far(theta, move, last.slope)


class Reached(NamedTuple):
    """This is what a run knows of the point where its last descent ended."""

    cost: float  # with the penalty; NaN if that was not found in float64
    gradient: Tensor  # of all but the l1 penalty
    slope: float  # a row's, by h, as a root mean square
    curvature: float  # a row's, by h, as a mean


def without_hessian(
    run: Run, given: Objective, axes: Axes, tol: float, scale: ErrorScale | None = None
) -> tuple[Verdict, Reached]:
    """Bring the cost within `tol` of its minimum; or given a `scale`, the coefficients.

    It goes as far as float32 can, if that is quicker, and then on in float64 if there is need.
    """
    operator = given.operator
    target = given.target
    penalty = given.penalty
    step = QuasiNewton(
        axes.under(penalty.tensors[1]), run.model.weight, reports_theta=scale is not None
    )
    is_held = (penalty.l1 + penalty.l2)[operator.units.columns].all()
    watch = None if is_held or target.family.of_residuals else Separation(given)
    may_be_kinked = not (target.family.is_likelihood or target.family.is_quadratic)
    stop_at = partial(QuasiNewtonStop, step, watch=watch, may_be_kinked=may_be_kinked)

    def descend(dtype: torch.dtype, stop: QuasiNewtonStop) -> Verdict:
        objective = replace(given, dtype=dtype)
        rows: Block | Operator = operator
        if operator.rows.count * run.model.weight.numel() <= WORTH_THREADS:
            rows = operator.in_memory(target.outputs, partial(PlainBlock, dtype=dtype)) or operator
        # Unless a pass has threads of its own, only a large one has a use for those of BLAS.
        is_alone = rows is not operator or suits_threads(operator.rows)
        blas = one_blas_thread(operator.rows.count * operator.units.size * is_alone)
        with blas, one_torch_thread(), outside_autocast(operator.rows.device)():
            step.begin(objective, rows)
            verdict = run.descend(objective.first_order, rows, step, stop)
        run.move_to(step.base.theta)
        return verdict

    cost = math.nan
    is_over = False
    if _suits_float32(operator, target.outputs, axes):
        stop = stop_at(NARROW_TOL if scale else max(tol, NARROW_TOL), None)
        verdict = descend(torch.float32, stop)
        is_over = verdict.status == "converged" and stop.tol == tol and not scale
        if not (is_over or run.has_steps_left):
            verdict = verdict._replace(status="out of steps")
            is_over = True
    if not is_over:
        stop = stop_at(tol, scale)
        verdict = descend(torch.float64, stop)
        cost = step.base.cost

    last = stop.records[-1]
    if watch:
        watch.look_at_the_saturated(run.theta, last.slope, axes.preconditioner)
    curvature = target.outputs * last.curvature
    return verdict, Reached(cost, in_torch(step.base.gradient), last.slope, curvature)


def _suits_float32(operator: Operator, outputs: int, axes: Axes) -> bool:
    """Converting wider rows pays only if each is then used many times."""
    rows, units = operator
    is_quicker = rows.schema.dtype.itemsize < 8 or outputs > MAX_VECTORS
    is_large = rows.count * units.size * outputs > LIMITS.small_problem // 2
    is_in_range = bool((abs(np.log10(units.scale)) < DECADES).all())
    return (
        is_quicker and is_large and is_in_range and axes.preconditioner.condition < NARROW_CONDITION
    )
