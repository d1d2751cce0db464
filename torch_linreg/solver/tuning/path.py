"""The penalties to try, and what they gave. Pickled estimators name `Path`, so it cannot move."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import ConvergenceError
from ...rows.units import Units
from ...support.tensors import FLOAT32, Floats
from ..axes import Spectrum

L1_DECADES = 3  # below the penalty that zeroes everything
L1_POINTS = 33  # in a decade
FEW_POINTS = 8  # where each costs more
L2_POINTS = 4
MAX_DECADES = 16
WORTH_GOING_ON = 1e-4  # of the error or of its fall so far, gained by the last decade
PLAIN_RISE = 0.01  # of the error's fall


_Points: TypeAlias = tuple[Floats, Floats]  # l1 and l2, each (targets, points)


class Strength(NamedTuple):
    """This is a penalty as it was asked for: `value` times `columns`."""

    value: float | None  # None to cross-validate it
    columns: Floats  # (d,)


@dataclass(frozen=True)
class Path:
    """It has one entry per penalty tried. Several targets add a first axis."""

    l1: Floats
    l2: Floats
    error: Floats  # the weighted mean of `measure` over the rows, each when its fold was held out
    stderr: Floats  # of that mean, from how the folds differ
    coef: Floats  # fitted to all the rows, with the axes of the result's `coef` last
    measure: str
    folds: int


class PathErrors(NamedTuple):
    errors: Floats  # (targets, points, folds)
    coef: Floats  # (targets, points, ...)


class CVProblem(NamedTuple):
    """This says which penalties matter for a cost, and how to try some of them."""

    gradient: Floats  # (targets, d), by each coefficient where all are zero
    curvature: Floats  # (d,), the Hessian's diagonal there
    units: Units
    try_path: Callable[[Floats, Floats], PathErrors]  # for l1 and l2, each (targets, points)
    measure: str
    l1_points: int  # in a decade
    of_residuals: bool  # if not, an error can fade for ever while the coefficients only grow
    weights: Floats  # of the rows that each fold holds out
    # For a path that is worth cutting short: whether the latest fit's residuals follow no column.
    # One in small units, or a difference of two, enters late and can bring the error down again.
    is_explained: Callable[[], bool] | None = None
    folds: int = 0  # if they are not as many as the weights
    spectrum: Spectrum | None = None  # of wide rows under an l2 of 1, which the fit can use too

    @property
    def faint(self) -> NDArray[np.bool_]:
        """Mark the columns that vary by no more than their own rounding, or that of the widest."""
        precision = np.minimum(self.units.precision, FLOAT32)
        is_small = self.curvature < precision**2 * self.curvature.max(initial=0.0)
        return np.asarray(self.units.steady | is_small)


class Range(NamedTuple):
    """A range says how far a path goes, in decades below its top."""

    tops: Floats  # (targets,), the strongest penalties
    decades: int
    trials: Floats  # the decades beyond that, at which faint columns would enter the fit


def find_path(problem: CVProblem, l1: Strength, l2: Strength, candidates: Floats | None) -> Path:
    """Try the candidates, or else a range of penalties. If both are chosen, l1 has many paths."""
    shares = problem.weights / problem.weights.sum()
    found = list[tuple[Floats, ...]]()

    def errors_at(penalties: _Points) -> Floats:
        errors, coef = problem.try_path(*penalties)
        found.append((*penalties, errors, coef))
        return errors

    def try_decades(span: Range, points: int, pair: Callable[[Floats], _Points]) -> None:
        """Go through the range, and on a decade at a time for as long as the error is falling."""
        tops = span.tops[:, None]
        so_far = np.empty((len(tops), 0, len(shares)))
        end = span.decades * points + 1
        while (done := so_far.shape[1]) < end:
            upto = min(done + max(points // 8, 1), end) if problem.is_explained else end
            errors = errors_at(pair(tops * 10.0 ** -(np.arange(done, upto) / points)))
            so_far = np.concatenate([so_far, errors], axis=1)
            if (
                problem.is_explained
                and _has_turned(so_far, shares, points)
                and problem.is_explained()
            ):
                return
            if upto < end:
                continue
            error = so_far @ shares
            earlier = np.fmin.reduce(error[:, :-points], axis=1)
            worth = WORTH_GOING_ON * (earlier if problem.of_residuals else error[:, 0] - earlier)
            falling = error[:, -1] < earlier - worth
            if falling.any() and end < MAX_DECADES * points:
                end += points
            elif len(ahead := span.trials[span.trials * points >= end]):
                trials = problem.try_path(*pair(tops * 10.0**-ahead)).errors
                if _clearly_less(trials, so_far, shares):
                    end = int(ahead[-1]) * points + 1

    if candidates is not None:
        grid = np.tile(candidates, (len(problem.gradient), 1))
        if l1.value is not None:
            errors_at(_with_lasso(l1.value, grid))
        else:
            for ridge in candidates.tolist() if l2.value is None else [l2.value]:
                errors_at(_with_ridge(ridge, grid))
    elif l1.value is not None:
        try_decades(_l2_range(problem, l2), L2_POINTS, partial(_with_lasso, l1.value))
    else:
        ridges = [*_l2_decades(problem, l2), 0.0] if l2.value is None else [l2.value]
        points = problem.l1_points if len(ridges) == 1 else FEW_POINTS
        for ridge in ridges:
            try_decades(_l1_range(problem, l1), points, partial(_with_ridge, ridge))

    l1s, l2s, errors, coef = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
    error = errors @ shares
    if np.isnan(error).all(axis=1).any():
        raise ConvergenceError(
            "The cross-validation converged at no penalty. Give the penalty as a number."
        )
    folds = problem.folds or len(shares)
    return Path(l1s, l2s, error, _stderr(errors, shares), coef, problem.measure, folds)


def _has_turned(errors: Floats, shares: Floats, points: int) -> bool:
    """Tell whether every target's error has risen for half a decade, by more than chance would."""
    error = np.nan_to_num(errors @ shares, nan=np.inf)
    each = np.arange(len(error))
    best = error.argmin(axis=1)
    if (error.shape[1] - 1 - best < points // 2).any():
        return False
    rise = errors[:, -1] - errors[each, best]
    least = np.fmax(2 * _stderr(rise, shares), PLAIN_RISE * abs(error[:, 0] - error[each, best]))
    return bool(((rise @ shares > least) & (error[:, -1] > error[:, -2])).all())


def could_be_chance(scores: Floats) -> bool:
    """Tell whether these z statistics are no larger than as many of pure noise might be."""
    squares = np.nan_to_num(scores).ravel() ** 2
    if not len(squares):
        return True
    is_each_small = squares.max() < 2 * math.log(len(squares)) + 8
    return bool(is_each_small and squares.mean() < 1 + 4 * (2 / len(squares)) ** 0.5)


def _with_lasso(lasso: float, grid: Floats) -> _Points:
    return np.full_like(grid, lasso), grid


def _with_ridge(ridge: float, grid: Floats) -> _Points:
    return grid, np.full_like(grid, ridge)


def least_errors(error: Floats) -> NDArray[np.intp]:
    """Return each target's best point. Of errors that differ only by rounding, the first wins."""
    least = np.nanmin(error, axis=1, keepdims=True)
    return np.asarray((error <= least + 1e-12 * abs(least)).argmax(axis=1))


def _l1_range(problem: CVProblem, l1: Strength) -> Range:
    """Columns in small units enter late, so the path is longer by as much as the units differ."""
    varies = (problem.curvature > 0) & (l1.columns > 0)
    pull = np.abs(problem.gradient[:, varies]) / l1.columns[varies]
    if not varies.any():
        return Range(np.ones(len(pull)), L1_DECADES, np.empty(0))
    units = np.sqrt(problem.curvature[varies]) / l1.columns[varies]
    tops = pull.max(axis=1)
    later = np.nan_to_num(np.log10(tops / (pull / units).max(axis=1))[:, None] - np.log10(units))
    ends = L1_DECADES + later.max(axis=0).round()
    return _range(np.where(tops > 0, tops, 1.0), ends, problem.faint[varies], MAX_DECADES)


def _l2_range(problem: CVProblem, l2: Strength) -> Range:
    """Go from where every coefficient is nearly zero to where none is changed much."""
    varies = (problem.curvature > 0) & (l2.columns > 0)
    sizes = problem.curvature[varies] / l2.columns[varies] if varies.any() else np.ones(1)
    faint = problem.faint[varies] if varies.any() else np.zeros(1, bool)
    top = math.ceil(math.log10(100 * sizes.sum()))
    ends = top - np.floor(np.log10(1e-4 * sizes))
    return _range(np.full(len(problem.gradient), 10.0**top), ends, faint, 2 * MAX_DECADES)


def _range(tops: Floats, ends: Floats, faint: NDArray[np.bool_], most: int) -> Range:
    """Each column needs a path of `ends` decades. A faint one gets only a few trials."""
    decades = int(min(ends.max() if faint.all() else ends[~faint].max(), most))
    trials = np.unique(np.minimum(ends[faint, None] - np.arange(5), most))
    return Range(tops, decades, trials[trials > decades])


def _clearly_less(trials: Floats, so_far: Floats, shares: Floats) -> bool:
    """Tell whether any trial beats its target's best point by twice the standard error."""
    best = np.nan_to_num(so_far @ shares, nan=np.inf).argmin(axis=1)
    gains = so_far[np.arange(len(best)), best, None] - trials
    least = WORTH_GOING_ON * np.abs(trials @ shares)
    return bool((gains @ shares > np.maximum(2 * _stderr(gains, shares), least)).any())


def _stderr(errors: Floats, shares: Floats) -> Floats:
    """Return that of the mean over the folds, which are the last axis."""
    deviations = errors - (errors @ shares)[..., None]
    return np.asarray(np.sqrt(deviations**2 @ shares / (len(shares) - 1)))


def _l2_decades(problem: CVProblem, l2: Strength) -> list[float]:
    tops, decades, _ = _l2_range(problem, l2)
    return [float(tops[0]) / 10**decade for decade in range(2, decades - 1)]
