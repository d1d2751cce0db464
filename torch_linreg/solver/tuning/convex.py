"""Cross-validate any cost but squares: a run for each fold, which starts each point at the last."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...costs import quantile
from ...errors import InputError, NoMinimumError, option
from ...families import Family, Target
from ...families.family import class_weights
from ...rows.source import Rows
from ...support.tensors import Batch, Floats, to_numpy
from ..convex import about_typical_rows, start_at_a_constant, to_minimum
from ..newton import NewtonRun
from ..problem import Penalty, unrotated
from .path import FEW_POINTS, CVProblem, PathErrors, Strength

PATH_AIM = 1e-3  # before the last step, which leaves far less
PATH_STEPS = 500  # for each point
PRIOR = 0.01  # per row: a normal prior on each intercept, with a deviation of 10


def convex_cv_problem(
    rows: Rows, intercept: bool, targets: list[Target], l1: Strength, l2: Strength
) -> CVProblem:
    none = Penalty(0 * l1.columns, 0 * l2.columns)
    problem, typical = about_typical_rows(unrotated(rows, intercept, none), none)
    units = problem.operator.units
    folds = sorted(rows.fold_sums)
    held_out = [rows.fold(fold, inside=True) for fold in folds]
    if rows.streamed:
        _require_the_same_order(held_out[0])

    def started(some: Rows, target: Target) -> NewtonRun:
        # The intercept of a class that these rows lack would fall for ever, but for a prior.
        lacks_a_class = target.classes is not None and len(class_weights(some)) < target.outputs
        prior = units.lead(none.l2, PRIOR / some.count if lacks_a_class else 0.0)
        run = NewtonRun(problem, typical, target, replace(problem.penalty, l2=prior), PATH_STEPS)
        run.objective = run.objective.on(some)
        start_at_a_constant(run)
        return run

    # Each target's last run is on all the rows.
    training = [*(rows.fold(fold, inside=False) for fold in folds), rows]
    runs = [[started(some, target) for some in training] for target in targets]

    def try_point(own: list[NewtonRun], at_l1: float, at_l2: float) -> tuple[Floats, Floats]:
        penalty = Penalty(at_l1 * l1.columns, at_l2 * l2.columns).in_units(problem.operator)
        errors = np.full(len(folds), np.nan)
        if all(_reaches(run, penalty) for run in own):
            errors[:] = list(map(_error, held_out, own))
        coef = own[-1].theta[:, units.columns] / units.scale
        return errors, coef if len(coef) > 1 else coef[0]

    def try_path(l1s: Floats, l2s: Floats) -> PathErrors:
        each = zip(runs, l1s, l2s, strict=True)
        found = [list(map(partial(try_point, own), a, b)) for own, a, b in each]
        return PathErrors(*(np.array([[at[i] for at in path] for path in found]) for i in (0, 1)))

    gradients, curvatures = zip(*(_at_zero(own[-1]) for own in runs), strict=True)
    spread = problem.preconditioner.spread[units.columns] * units.scale
    family = targets[0].family
    return CVProblem(
        gradient=np.array(gradients)[:, units.columns] * units.scale,
        curvature=np.mean(curvatures) * spread**2,
        units=units,
        try_path=try_path,
        measure="mean absolute error" if family.needs_scale else "mean cost",
        l1_points=FEW_POINTS,
        of_residuals=family.of_residuals,
    )


def _reaches(run: NewtonRun, penalty: Penalty) -> bool:
    """Go on under this penalty. With separated classes, it may be too faint to find the minimum."""
    first = int(run.objective.operator.units.intercept)
    l2 = np.r_[run.objective.penalty.l2[:first], penalty.l2[first:]]
    run.objective = replace(run.objective, penalty=replace(penalty, l2=l2))
    run.forget_steps()
    try:
        return to_minimum(run, PATH_AIM).status == "converged"
    except NoMinimumError:
        raise NoMinimumError(
            "Without one of the folds the cost has no minimum, as when the other rows all have the "
            f"same outcome. Give other {option('folds')}, or the penalty as a number."
        ) from None


def _error(held_out: Rows, run: NewtonRun) -> float:
    objective = run.objective.on(held_out)
    if run.needs_scale:  # costs cannot be compared while each fit has a scale of its own
        return 2 * objective.under(Family(quantile(0.5))).cost(run.theta, penalised=False)
    return objective.cost(run.theta, penalised=False)


def _at_zero(run: NewtonRun) -> tuple[Floats, float]:
    """With only the intercept, return each column's largest gradient, and a row's curvature."""
    rows, units = run.objective.operator
    holding_all = units.lead(np.full(len(units.scale), 1e100), 0.0)
    _reaches(run, Penalty(holding_all, np.zeros(units.size), rows.device))
    point = run.newton.point
    target = run.objective.target
    gradient = to_numpy(run.newton.base.gradient.abs().amax(dim=0))
    if run.width:  # with a kink, a penalty that only just holds them at zero allows others too
        return 1.1 * gradient, point.slope / target.spread
    return gradient, point.curvature / target.outputs


def _require_the_same_order(fold: Rows) -> None:
    """A row's fold goes by its place, so a source that shuffles would mix the folds."""

    def sums(batch: Batch) -> Tensor:
        return batch.weigh(torch.cat([batch.X.double(), batch.y.double()], dim=1)).sum(dim=0)

    extent = fold.extent()
    found = to_numpy(fold.total(sums)) / fold.total_weight
    if (np.abs(found - extent.mean) > 1e-6 * (extent.most - extent.least + extent.largest)).any():
        raise InputError(
            "The source gave its rows in another order when it was read again, so they would not "
            "stay in their folds. Turn off its shuffling."
        )
