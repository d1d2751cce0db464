"""Cross-validate any cost: a run for each fold, which starts each point from the last two."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ...costs import quantile
from ...errors import NoMinimumError, option
from ...families import Family, Target
from ...families.family import class_weights
from ...rows.source import Rows
from ...support.progress import announce
from ...support.tensors import Floats, to_numpy
from ..axes import Axes
from ..convex import (
    ConvexRun,
    about_typical_rows,
    is_dear,
    set_up,
    start_at_a_constant,
    to_minimum,
)
from ..preconditioners import Diagonal, Preconditioner
from ..problem import Penalty, Problem, scaled, unrotated
from .path import FEW_POINTS, CVProblem, PathErrors, Strength, could_be_chance

PATH_AIM = 1e-3  # before the last of Newton's steps, which leaves far less
PATH_TOL = 1e-4  # of the cost, for steps without a Hessian
PATH_STEPS = 500  # for each point
PRIOR = 0.01  # per row: a normal prior on each intercept, with a deviation of 10
MIDDLING = 1e-3  # of a typical column's variance: the ridge for which the axes are found
INDEPENDENT = 1e-12  # of a column's variance: less of its own than this is rounding


def convex_cv_problem(
    rows: Rows,
    intercept: bool,
    targets: list[Target],
    l1: Strength,
    l2: Strength,
    by_column: Callable[[Floats], Floats] | None = None,
) -> CVProblem:
    """If the rows have been turned, `by_column` gives a gradient by the standardised columns."""
    problem, deviations, penalty = _set_up(rows, intercept, targets[0].outputs, l1, l2)
    problem, typical = about_typical_rows(problem, penalty)
    axes = cache(partial(Axes.of, problem))
    units = problem.operator.units
    folds = rows.fold_weights
    held_out = [rows.fold(fold, inside=True) for fold in folds]

    def started(
        some: Rows,
        target: Target,
        problem: Problem,
        typical: Preconditioner,
        axes: Callable[[], Axes],
    ) -> _PathRun:
        # The intercept of a class that these rows lack would fall for ever, but for a prior.
        lacks_a_class = target.classes is not None and len(class_weights(some)) < target.outputs
        prior = units.lead(0 * l2.columns, PRIOR / some.count if lacks_a_class else 0.0)
        own = Penalty(0 * prior, prior, rows.device)
        run = _PathRun(problem, typical, target, own, PATH_STEPS, PATH_TOL, axes)
        run.objective = run.objective.on(some)
        start_at_a_constant(run)
        return run

    # Each target's last run is on all the rows.
    training = [*(rows.fold(fold, inside=False) for fold in folds), rows]
    runs = [
        [started(some, target, problem, typical, axes) for some in training] for target in targets
    ]

    def try_point(own: list[_PathRun], at_l1: float, at_l2: float) -> tuple[Floats, Floats]:
        announce("penalty", " and ".join(f"{each:.2g}" for each in (at_l1, at_l2) if each))
        penalty = Penalty(at_l1 * l1.columns, at_l2 * l2.columns).in_units(problem.operator)
        errors = np.full(len(folds), np.nan)
        if all(run.reaches(penalty, at_l1 or at_l2) for run in own):
            errors[:] = list(map(_error, held_out, own))
        coef = own[-1].theta[:, units.columns] / units.scale
        return errors, coef if len(coef) > 1 else coef[0]

    def try_path(l1s: Floats, l2s: Floats) -> PathErrors:
        each = zip(runs, l1s, l2s, strict=True)
        found = [list(map(partial(try_point, own), a, b)) for own, a, b in each]
        return PathErrors(*(np.array([[at[i] for at in path] for path in found]) for i in (0, 1)))

    @cache
    def directions() -> Floats | None:
        """Return the columns made orthonormal in turn, if their products are known."""
        if problem.moments is None:
            return None
        gram = to_numpy(problem.moments.gram)
        damping = np.where(gram.diagonal() > 0, INDEPENDENT * gram.diagonal(), 1.0)
        return np.linalg.inv(np.linalg.cholesky(gram + np.diag(damping * len(gram)), upper=True))

    def is_explained() -> bool:
        scores = []
        for run in (own[-1] for own in runs):
            _, gradient, slope, _ = run.end
            of_cost = to_numpy(gradient) - run.objective.penalty.l2 * run.theta
            of_cost *= (rows.count * len(of_cost)) ** 0.5 / slope
            by_coef = of_cost[:, units.columns] * units.scale
            scores.append(by_column(by_coef) if by_column else by_coef / deviations)
            if not by_column and (turn := directions()) is not None:
                scores.append(of_cost @ turn)
        return all(map(could_be_chance, scores))

    # l1 holds the columns at zero for this, and so needs a diagonal.
    plain = replace(problem, preconditioner=Diagonal.of(typical.spread, rows.device))
    at_zero = (
        started(rows, target, plain, plain.preconditioner, partial(Axes.of, plain))
        for target in targets
    )
    gradients, curvatures = zip(*map(_at_zero, at_zero), strict=True)
    family = targets[0].family
    return CVProblem(
        gradient=np.array(gradients)[:, units.columns] * units.scale,
        curvature=np.mean(curvatures) * deviations**2,
        units=units,
        try_path=try_path,
        measure="mean absolute error" if family.needs_scale else "mean cost",
        l1_points=FEW_POINTS,
        of_residuals=family.of_residuals,
        weights=np.array(list(folds.values())),
        is_explained=is_explained,
    )


def _set_up(
    rows: Rows, intercept: bool, outputs: int, l1: Strength, l2: Strength
) -> tuple[Problem, Floats, Penalty]:
    """Return a problem for the whole path, the columns' deviations, and the penalty that it has."""
    none = Penalty(0 * l1.columns, 0 * l2.columns)
    is_large = is_dear(outputs, rows.schema.columns + intercept)
    problem = (scaled if is_large and not rows.streamed else unrotated)(rows, intercept, none)
    units = problem.operator.units
    deviations = problem.preconditioner.spread[units.columns] * units.scale
    varies = (deviations > 0) & (l2.columns > 0)
    if not (is_large and varies.any()):
        return problem, deviations, none
    if l1.value != 0:
        return set_up(rows, intercept, replace(none, l1=l1.columns)), deviations, none
    middle = MIDDLING * np.median(deviations[varies] ** 2 / l2.columns[varies])
    ridge = replace(none, l2=middle * l2.columns)
    return set_up(rows, intercept, ridge), deviations, ridge


class _PathRun(ConvexRun):
    """This run goes from one penalty to the next."""

    keeps_path = False
    behind: tuple[tuple[float, Floats], ...] = ()  # the last two strengths, and their minima

    def reaches(self, penalty: Penalty, strength: float) -> bool:
        """Go on under this penalty. With separated classes, it may be too faint for a minimum."""
        first = int(self.objective.operator.units.intercept)
        l2 = np.r_[self.objective.penalty.l2[:first], penalty.l2[first:]]
        self.objective = replace(self.objective, penalty=replace(penalty, l2=l2))
        self.forget_steps()
        if len(self.behind) == 2 and not penalty.has_l1:
            (earlier, before), (last, theta) = self.behind
            share = np.log(np.divide(strength, last)) / np.log(np.divide(last, earlier))
            if 0 < share < 1.5:
                self.move_to(theta + share * (theta - before))
        try:
            has_converged = to_minimum(self, PATH_AIM).status == "converged"
        except NoMinimumError:
            if not penalty:  # a candidate of 0
                return False
            raise NoMinimumError(
                "Without one of the folds the cost has no minimum, as when the other rows all have "
                f"the same outcome. Give other {option('folds')}, or the penalty as a number."
            ) from None
        self.behind = (*self.behind[-1:], (strength, self.theta)) if has_converged else ()
        return has_converged


def _error(held_out: Rows, run: ConvexRun) -> float:
    objective = run.objective.on(held_out)
    if run.needs_scale:  # costs cannot be compared while each fit has a scale of its own
        return 2 * objective.under(Family(quantile(0.5))).cost(run.theta, penalised=False)
    return objective.cost(run.theta, penalised=False)


def _at_zero(run: _PathRun) -> tuple[Floats, float]:
    """With only the intercept, return each column's largest gradient, and a row's curvature."""
    rows, units = run.objective.operator
    target = run.objective.target
    holding_all = units.lead(np.full(len(units.scale), 1e100), 0.0)
    run.reaches(Penalty(holding_all, np.zeros(units.size), rows.device), 0.0)
    _, gradient, slope, curvature = run.end
    largest = to_numpy(gradient.abs().amax(dim=0))
    if run.width:  # with a kink, a penalty that only just holds them at zero allows others too
        return 1.1 * largest, slope / target.spread
    return largest, curvature / target.outputs
