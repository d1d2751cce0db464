"""Newton's step, which backs off when the cost does not fall as the curvature promised."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError, option
from ..families import Family, Target
from ..families.function import NOT_CONVEX
from ..model import LinearModel
from ..rows.operator import Block, Operator
from ..rows.order import median
from ..support.limits import LIMITS
from ..support.parallel import unthreaded
from ..support.tensors import Floats, to_device, to_host, to_numpy
from .driver import Evaluation, NewtonRecord, Objective, Point, Run, Verdict, after_one_step
from .preconditioners import DAMPINGS, Diagonal, Preconditioner, cholesky_ex
from .problem import Penalty, Problem
from .stopping import COST_ROUNDING, ErrorScale, NewtonStop

SUFFICIENT = 0.1  # of the promised fall: a step that only hops across the minimum gains less
MAX_LOOSENING = 1e6  # times: how far a wild row's rounding may loosen the others' tolerance
NARROWEST = 1e-15  # the least that a kink is rounded off by, of the target's spread or of h
CHEAP = 2e7  # rows × coefficients²: up to here every step has a Hessian of its own
QUICK = 0.25  # an old Hessian is kept while each step is no more than this share of the last


class _Base(NamedTuple):
    """This holds the latest point that was kept, on the device."""

    theta: Tensor
    gradient: Tensor  # of all but the l1 penalty
    hessian: Tensor  # of the cost alone, whitened
    curvatures: Tensor
    move: Tensor
    whitened_move: Tensor  # flat


class Newton:
    """Each call judges the point that the last one led to, and goes on from the best so far.

    The Hessian and the distance travelled carry over from one descent to the next.
    """

    point: Point
    base: _Base
    travelled: Tensor  # the sum of the steps that were kept, whitened

    def __init__(self) -> None:
        self.has_started = False

    def begin(self, objective: Objective, always_curved: bool) -> None:
        """Begin a descent, on a cost or rows whose values cannot be compared with the last."""
        self.objective = objective
        self.is_first = True
        self.share = 1.0  # of the full step, which the last call took
        self.backtracks = 0  # in a row
        outputs = objective.target.outputs
        size = outputs * objective.preconditioner.size
        if size > LIMITS.hessian_size:
            raise InputError(
                f"This cost needs a Hessian of {size:,} coefficients, as one with a kink does, and "
                f"the limit is {LIMITS.hessian_size:,}. Use a smooth cost such as huber, fewer "
                f"rows or columns, or a larger {option('l1')}."
            )
        self.always_curved = always_curved or objective.operator.rows.count * size**2 <= CHEAP
        self.ridge = None
        if objective.penalty.has_l2:
            ridge = objective.preconditioner.whiten_diagonal(objective.penalty.tensors[1])
            self.ridge = torch.block_diag(*[ridge] * outputs)

    @property
    def needs_hessian(self) -> bool:
        """Tell whether the next point should have its own, or the last can be corrected."""
        if self.always_curved or not self.has_started:
            return True
        if not self.is_first:
            return self.backtracks > 0 or self.point.shrinking(1) > QUICK
        # A sample's Hessian has no curvature for a level that the sample lacks.
        curvature = self.point.curvature
        return not curvature > 0 or self.directions_below(1e-3 * curvature).numel() > 0

    def __call__(self, theta: Tensor, gradient: Tensor, found: Evaluation) -> NewtonRecord:
        here = theta.clone()
        radius = self._radius(here, found)
        # The next step is found before the point is judged, so that one wait serves for both.
        for damping in DAMPINGS:
            base, figures = self._proposal(here, gradient, found, radius, damping)
            at, move, numbers = to_host(here, base.move, figures)
            failed, slope_along, size_of_curvature, length, *rest = numbers.tolist()
            cost, slope, curvature, *_ = rest
            is_kept = self.is_first or is_better(
                self.point.cost, self.point.fall, self.share, cost, slope_along
            )
            if not (is_kept and failed):
                break
        if size_of_curvature - curvature > 1e-3 * size_of_curvature + 1e-12 * slope:
            raise InputError(NOT_CONVEX)

        if is_kept:
            self._keep(base, Point(at, move, (length,), radius, *rest))
        else:
            self.share *= shortening(self.point.fall, slope_along, self.backtracks)
            self.backtracks += 1
        theta.copy_(self.base.theta + self.share * self.base.move)
        return NewtonRecord(self.point, is_kept, not math.isfinite(cost))

    def travel_below(self, least: float) -> tuple[Floats, float]:
        """Return how θ has moved in the directions with less curvature, and that move's length."""
        directions = self.directions_below(least)
        travel = directions @ (directions.T @ self.travelled)
        move = self.objective.preconditioner.unwhiten(travel.view(len(self.base.theta), -1))
        return to_numpy(move), float(travel.norm())

    def directions_below(self, least: float) -> Tensor:
        """Return columns that span the whitened directions with less curvature than this."""
        hessian = self._penalised(self.base.hessian)
        _, failed = cholesky_ex(hessian.diagonal_scatter(hessian.diagonal() - least))
        if not failed:
            return hessian[:, :0]
        sizes, directions = torch.linalg.eigh(hessian)
        return cast(Tensor, directions[:, sizes < least])

    # The line search, on the host

    def _keep(self, base: _Base, point: Point) -> None:
        if not self.has_started:
            self.travelled = torch.zeros_like(base.whitened_move)
        if not self.is_first:
            self.travelled = self.travelled + self.share * self.base.whitened_move
            point = point._replace(lengths=self.point.lengths + point.lengths)
        self.has_started = True
        self.is_first = False
        self.base = base
        self.point = point
        self.share = 1.0
        self.backtracks = 0

    def _radius(self, theta: Tensor, found: Evaluation) -> float:
        """Return the trust region's radius, should this point be kept."""
        if not self.is_first:
            return 2 * self.share * self.point.length if self.backtracks else 4 * self.point.radius
        curvatures = self.base.curvatures if found.hessian is None else found.curvatures
        at, slope, (curvature, _) = to_host(theta, found.slope, curvatures)
        # This is how far a typical row's h is from where that row would have it.
        noise = slope / curvature if curvature > 0 else math.inf
        return min(10 * float(noise) or math.inf, self.objective.far(at))

    # The step, on the device

    def _proposal(
        self, theta: Tensor, gradient: Tensor, found: Evaluation, radius: float, damping: float
    ) -> tuple[_Base, Tensor]:
        """Return the full step from θ, and the figures that judge both."""
        penalty = self.objective.penalty
        preconditioner = self.objective.preconditioner
        own = found.hessian
        curvatures = found.curvatures
        if own is None:
            own = self._corrected(theta, gradient)
            curvatures = self.base.curvatures
        curvature, size_of_curvature = curvatures

        # No whitened axis can have more curvature than all the rows, unless a cell is wild.
        most = curvature * self.objective.operator.rows.count
        magnification = (own.diagonal() / most).nan_to_num(1.0).clamp(min=1).sqrt()
        whitened = preconditioner.whiten(gradient).flatten()
        violation = whitened
        if penalty.has_l1:
            violation = preconditioner.whiten(penalty.violation(theta, gradient)).flatten()
        left = (violation / magnification).norm()

        # As in Levenberg's method, a step where there is little curvature stays within the radius.
        hessian = self._penalised(own)
        diagonal = hessian.diagonal() + (left / radius).nan_to_num()
        if penalty.has_l1:
            step, move = self._with_l1(hessian.diagonal_scatter(diagonal), theta, whitened)
            failed = torch.zeros_like(left)
            crosses = theta.sign() != (theta + move).sign()
            growth = torch.where(crosses, (theta + move).abs() - theta.abs(), theta.sign() * move)
            fall = -whitened @ step - (penalty.tensors[0] * growth).sum()
        else:
            step, failed = _solve(hessian, diagonal, damping, -whitened)
            move = preconditioner.unwhiten(step.view(len(theta), -1))
            fall = -whitened @ step

        length = step.norm()
        figures = [
            failed,
            left if self.is_first else self._slope_along(theta, gradient),
            size_of_curvature,
            length,
            found.costs.detach()[0],  # the fields of a Point from here
            found.slope,
            curvature,
            left,
            fall,
            (step @ hessian @ step / length.square()).nan_to_num(),
            magnification.prod(),
        ]
        return _Base(theta, gradient, own, curvatures, move, step), torch.stack(figures)

    def _slope_along(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Return the objective's slope along the last step, as that arrives at θ."""
        move = self.base.move
        if self.objective.penalty.has_l1:
            signs = torch.where(theta == 0, -move.sign(), theta.sign())
            gradient = gradient + self.objective.penalty.tensors[0] * signs
        return (gradient * move).sum()

    def _corrected(self, theta: Tensor, gradient: Tensor) -> Tensor:
        """Make the last Hessian agree with how the gradient changed over the last step (BFGS)."""
        base = self.base
        if self.is_first:
            return base.hessian
        step = self.share * base.whitened_move
        of_ridge = self.objective.penalty.tensors[1] * (theta - base.theta)
        change = self.objective.preconditioner.whiten(gradient - base.gradient - of_ridge).flatten()
        expected = base.hessian @ step
        update = change.outer(change / (change @ step))
        update -= expected.outer(expected / (expected @ step))
        return base.hessian + update.where((change @ step > 0) & (expected @ step > 0), 0.0)

    def _penalised(self, hessian: Tensor) -> Tensor:
        """Add the ridge, and a curvature along what the cost ignores, so that nothing drifts."""
        if self.ridge is not None:
            hessian = hessian + self.ridge
        flat = self.objective.target.flat
        if flat is None:
            return hessian
        held = hessian.diagonal().view(len(flat), -1).mean(dim=0)
        if self.objective.penalty.has_l1:
            l1 = self.objective.preconditioner.whiten(self.objective.penalty.tensors[0])
            held = held.where(l1 == 0, 0.0)
        return hessian + (flat @ flat.T).kron(held.diag())

    def _with_l1(self, hessian: Tensor, theta: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened step and the move, from the active-set method on the host."""
        from .active_set import ActiveSet

        diagonal = cast(Diagonal, self.objective.preconditioner)
        start = diagonal.whiten(theta / diagonal.scale.square()).flatten()
        l1 = diagonal.whiten(self.objective.penalty.tensors[0].expand_as(theta)).flatten()
        H, *given = to_host(hessian, start, gradient, l1)
        step = torch.zeros_like(start)
        if math.isfinite(H.sum() + given[1].sum()):
            with unthreaded(len(H)):
                step = to_device(ActiveSet(H).step(*given)[0], theta.device)
        is_zeroed = diagonal.unwhiten((start + step).view(len(theta), -1)) == 0
        return step, torch.where(is_zeroed, -theta, diagonal.unwhiten(step.view(len(theta), -1)))


def is_better(
    before: float,
    fall: float,
    share: float,
    cost: float,
    slope_along: float,
    rounding: float = COST_ROUNDING,
) -> bool:
    """Judge a share of a step whose slope set out at −`fall`: by the cost, if that can show it."""
    promised = share * fall
    if not math.isfinite(cost + slope_along):
        return False
    if promised > rounding * abs(before):
        return slope_along <= 0 or cost <= before - SUFFICIENT * promised
    return slope_along <= 0.8 * abs(fall)


def shortening(fall: float, slope_along: float, backtracks: int) -> float:
    """Go to where the slope would cross zero, and less far with each backtrack in a row."""
    crossing = np.divide(fall, fall + slope_along)
    return float(min(crossing if crossing > 0.1 else 0.1, 0.5) * 0.5**backtracks)


def _solve(hessian: Tensor, diagonal: Tensor, damping: float, by: Tensor) -> tuple[Tensor, Tensor]:
    """Solve with this diagonal in place of the Hessian's own, and say whether that failed.

    With the damping, a flat direction gets a long step, and not an infinite one.
    """
    largest = diagonal.max()
    sizes = diagonal.where(diagonal > 0, largest.where(largest > 0, 1.0))
    R, failed = cholesky_ex(hessian.diagonal_scatter(diagonal + damping * sizes))
    return torch.cholesky_solve(by[:, None], R, upper=True)[:, 0], failed.to(by.dtype)


class NewtonRun(Run):
    """This is one target's run, with what each of its descents leaves for the next."""

    def __init__(
        self,
        problem: Problem,
        typical: Preconditioner,
        target: Target,
        penalty: Penalty,
        max_steps: int,
    ) -> None:
        """`typical` is the preconditioner of the rows that have no wild cells."""
        rows, units = problem.operator
        self.keeps_path &= target.outputs * units.size <= LIMITS.hessian_size
        super().__init__(target.outputs, units.size, rows.device, max_steps)
        family = target.family
        # Under a cost that levels off, a wild row can end with no say, and leave only the others.
        preconditioner = typical if family.levels_off else problem.preconditioner
        spread = np.minimum(preconditioner.spread, MAX_LOOSENING * typical.spread)
        self.objective = Objective(problem.operator, target, penalty, preconditioner)
        self.scale = ErrorScale(problem, np.array(target.shift), spread)
        self.newton = Newton()
        self.needs_scale = family.needs_scale
        self.may_be_kinked = target.outputs == 1 and not family.is_likelihood
        self.width = 0.0  # over which the cost was last rounded off, if it had to be
        self.max_gradient = math.inf  # a descent stalls where the whitened gradient is longer

    def converge(self, aim: float) -> Verdict:
        """Take Newton's steps on the cost itself, until the error is within `aim`."""
        return self.minimise(NewtonStop(self.objective, self.scale, aim, self.may_be_kinked))

    def minimise(self, stop: NewtonStop, stand_in: Family | None = None) -> Verdict:
        """Take Newton's steps on the cost, or on a stand-in for it, until the stop ends them."""

        def unless_too_steep(record: NewtonRecord) -> Verdict:
            verdict = stop(record)
            if verdict.gradient > self.max_gradient and not stop.has_arrived:
                return verdict._replace(is_final=True, status="stalled")
            return verdict

        objective = self.objective.under(stand_in) if stand_in else self.objective
        verdict = self._descend(objective, unless_too_steep, always_curved=bool(stand_in))
        if verdict.is_final and not stop.has_arrived:
            self.move_to(self.newton.base.theta)
        if stop.separation.is_possible:
            point = self.newton.point
            has_a_minimum = verdict.status == "converged" and not stop.is_flat(point)
            stop.separation.conclude(point, self.newton.travel_below, has_a_minimum)
        return verdict

    def step_once(self) -> None:
        """Take one step with a new Hessian, and no test of convergence."""
        self._descend(self.objective, after_one_step, always_curved=True)

    def _descend(
        self, objective: Objective, stop: Callable[[NewtonRecord], Verdict], always_curved: bool
    ) -> Verdict:
        newton = self.newton
        newton.begin(objective, always_curved)

        def evaluate(model: LinearModel, rows: Block | Operator) -> Evaluation:
            return objective(model, rows, newton.needs_hessian)

        outputs = objective.target.outputs
        rows = objective.operator.in_memory(outputs**2) or objective.operator
        with unthreaded(outputs * objective.preconditioner.size, objective.operator.rows.count):
            return self.descend(evaluate, rows, newton, stop)

    def typical_residual(self) -> float:
        residuals = partial(self.objective.residuals, self.model.weight.detach())
        return median(self.objective.operator.rows, lambda batch: residuals(batch).abs())

    @property
    def size(self) -> float:
        return self.scale.largest_effect(self.theta)
