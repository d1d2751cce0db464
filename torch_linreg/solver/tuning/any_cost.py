"""Cross-validate any other cost: a run for each fold, which starts each point from the last."""

import numpy as np
import torch

from ...costs import Quantile
from ...errors import InputError, NoMinimumError, option
from ...rows.source import Rows
from ...support.tensors import Batch, Floats, to_numpy
from ..derivatives import totals_of
from ..newton.frame import unrotated_frame
from ..newton.minimum import settle
from ..newton.run import TargetRun
from ..newton.start import start_level
from ..problem import Penalty
from ..targets import Target, class_weights
from .path import FEW_POINTS, Strength, Terrain, Walked, like_rounding

PATH_AIM = 1e-3  # before the last step, which leaves far less
PATH_STEPS = 500  # for each point
TETHER = 0.01  # per row: a normal prior on each intercept, with a deviation of 10


def terrain_of_any(
    rows: Rows, intercept: bool, targets: list[Target], l1: Strength, l2: Strength
) -> Terrain:
    none = np.zeros(rows.schema.columns)
    frame = unrotated_frame(rows, intercept, Penalty(none, none))
    units = frame.problem.units
    folds = sorted(rows.fold_sums)
    if rows.streamed:
        _require_the_same_order(rows, folds[0])

    def penalty(at_l1: float, at_l2: float) -> Penalty:
        return Penalty(at_l1 * l1.columns, at_l2 * l2.columns).in_units(units).of_target(0)

    def started(some: Rows, target: Target) -> TargetRun:
        tether = np.append([_tether(some, target)] * intercept, none)
        run = frame.run(target, Penalty(0 * tether, tether), PATH_STEPS)
        run.turn_to(some)
        start_level(run)
        return run

    training = [*(rows.beside_fold(fold, inside=False) for fold in folds), rows]
    held_out = [rows.beside_fold(fold, inside=True) for fold in folds]
    runs = [[started(some, target) for some in training] for target in targets]

    def try_one(own: list[TargetRun], at_l1: float, at_l2: float) -> tuple[list[float], Floats]:
        reached = all(_reaches(run, penalty(at_l1, at_l2)) for run in own)
        pairs = zip(held_out, own, strict=False)  # the last run is on all the rows
        errors = [_error(some, run) if reached else np.nan for some, run in pairs]
        coef = own[-1].theta[:, intercept:] / units.scale
        return errors, coef if len(coef) > 1 else coef[0]

    def walk(l1s: Floats, l2s: Floats) -> Walked:
        each = zip(runs, l1s, l2s, strict=True)
        found = [[try_one(own, *at) for at in zip(a, b, strict=True)] for own, a, b in each]
        return Walked(*(np.array([[at[i] for at in path] for path in found]) for i in (0, 1)))

    gradients, curvatures = zip(*(_at_zero(own[-1]) for own in runs), strict=True)
    gradient = np.array(gradients)[:, intercept:] * units.scale
    curvature = np.mean(curvatures) * (frame.coordinates.spread[intercept:] * units.scale) ** 2
    weights = np.array([sums.extent.weight for _, sums in sorted(rows.fold_sums.items())])
    measure = "mean absolute error" if targets[0].finds_its_scale else "mean cost"
    faint = like_rounding(curvature, units)
    return Terrain(
        gradient, curvature, faint, walk, weights, measure, FEW_POINTS, targets[0].of_residuals
    )


def _tether(training: Rows, target: Target) -> float:
    """An l2 on the intercepts. That of a class which these rows lack would fall for ever."""
    lacking = target.classes is not None and len(class_weights(training)) < target.outputs
    return TETHER / training.count if lacking else 0.0


def _reaches(run: TargetRun, penalty: Penalty) -> bool:
    """A penalty may be too faint for float64 to find its minimum, if the classes are separated."""
    first = int(run.reader.units.intercept)
    run.go_on_with(Penalty(penalty.l1, np.r_[run.newton.penalty.l2[:first], penalty.l2[first:]]))
    try:
        return settle(run, PATH_AIM) == "converged"
    except NoMinimumError:
        raise NoMinimumError(
            "Without one of the folds the cost has no minimum, as when the other rows all have the "
            f"same outcome. Give other {option('folds')}, or the penalty as a number."
        ) from None


def _error(held_out: Rows, run: TargetRun) -> float:
    """Huber's costs cannot be compared while each fit has its own δ."""
    cost, scale = (Quantile(0.5), 2) if run.target.finds_its_scale else (run.target.cost, 1)
    return scale * run.reader.on(held_out).read(totals_of(cost), run.theta, curved=False).cost


def _at_zero(run: TargetRun) -> tuple[Floats, float]:
    """The largest gradient by each coefficient, and a row's curvature, with only the intercept."""
    units = run.reader.units
    holding_all = units.lead(np.full(len(units.scale), 1e100), 0.0)
    _reaches(run, Penalty(holding_all, np.zeros(units.size)))
    newton = run.newton
    target = run.target
    gradient = np.abs(newton.base.gradient).max(axis=0)
    if run.width:  # with a kink, a penalty that only just holds them at zero allows others too
        return 1.1 * gradient, newton.slope / target.spread
    return gradient, newton.curvature / target.outputs


def _require_the_same_order(rows: Rows, fold: int) -> None:
    """A row's fold goes by its place, so a source that shuffles would mix the folds."""

    def sums(batch: Batch) -> Floats:
        values = torch.cat([batch.X.double(), batch.y.double()], dim=1)
        return to_numpy(batch.weigh(values).sum(dim=0))

    inside = rows.beside_fold(fold, inside=True)
    extent = inside.extent()
    found = inside.total(sums) / inside.total_weight
    allowed = 1e-6 * (extent.most - extent.least) + 1e-6 * extent.largest
    if (np.abs(found - extent.mean) > allowed).any():
        raise InputError(
            "The source gave its rows in another order when it was read again, so they would not "
            "stay in their folds. Turn off its shuffling."
        )
