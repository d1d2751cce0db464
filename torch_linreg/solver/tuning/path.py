"""The penalties to try, and what they gave."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import ConvergenceError
from ...support.tensors import Floats

L1_DECADES, L1_POINTS = 3, 33  # below the penalty that zeroes everything; and points in each
FEW_POINTS = 8  # where each costs more
L2_POINTS = 4
MAX_DECADES = 16
WORTH_GOING_ON = 1e-4  # of the error or of its fall so far, gained by the last decade


Stretch: TypeAlias = tuple[Floats, Floats]  # l1 and l2, each (targets, points)


class Strength(NamedTuple):
    """A penalty as it was asked for: `value` times `columns`."""

    value: float | None  # None to cross-validate it
    columns: Floats  # (d,)


@dataclass(frozen=True)
class Path:
    """One entry per penalty tried. Several targets add a first axis."""

    l1: Floats
    l2: Floats
    error: Floats  # the weighted mean of `measure` over the rows, each when its fold was held out
    stderr: Floats  # of that mean, from how the folds differ
    coef: Floats  # fitted to all the rows, with the axes of the result's `coef` last
    measure: str
    folds: int


class Walked(NamedTuple):
    errors: Floats  # (targets, points, folds)
    coef: Floats  # (targets, points, ...)


class Terrain(NamedTuple):
    """What a way of fitting says of the penalties that matter, and how it tries some."""

    gradient: Floats  # (targets, d), by each coefficient where all are zero
    curvature: Floats  # (d,), the Hessian's diagonal there
    walk: Callable[[Floats, Floats], Walked]  # for l1 and l2, each (targets, points)
    weights: Floats  # (folds,)
    measure: str
    l1_points: int  # in a decade
    of_residuals: bool  # if not, an error can fade for ever while the coefficients only grow


def find_path(terrain: Terrain, l1: Strength, l2: Strength) -> Path:
    """Where both are to be chosen, l1 has a path at every decade of l2."""
    shares, found = terrain.weights / terrain.weights.sum(), list[tuple[Floats, ...]]()

    def go_down(tops: Floats, decades: int, points: int, pair: Callable[[Floats], Stretch]) -> None:
        """And on, a decade at a time, for as long as the error is still falling."""
        error, end = np.empty((len(tops), 0)), decades * points + 1
        while (done := error.shape[1]) < end:
            penalties = pair(tops[:, None] * 10.0 ** -(np.arange(done, end) / points))
            errors, coef = terrain.walk(*penalties)
            found.append((*penalties, errors, coef))
            error = np.c_[error, errors @ shares]
            earlier = np.fmin.reduce(error[:, :-points], axis=1)
            worth = WORTH_GOING_ON * (earlier if terrain.of_residuals else error[:, 0] - earlier)
            falling = error[:, -1] < earlier - worth
            end += points * bool(falling.any() and end < MAX_DECADES * points)

    if (fixed := l1.value) is not None:
        top, decades = _l2_range(terrain, l2)
        tops = np.full(len(terrain.gradient), top)
        go_down(tops, decades, L2_POINTS, lambda grid: (np.full_like(grid, fixed), grid))
    else:
        ridges = [*_l2_decades(terrain, l2), 0.0] if l2.value is None else [l2.value]
        points = terrain.l1_points if len(ridges) == 1 else FEW_POINTS
        for ridge in ridges:
            go_down(*_l1_range(terrain, l1), points, partial(_beside_ridge, ridge))

    l1s, l2s, errors, coef = (np.concatenate(parts, axis=1) for parts in zip(*found, strict=True))
    error = errors @ shares
    if np.isnan(error).all(axis=1).any():
        raise ConvergenceError(
            "The cross-validation converged at no penalty. Give the penalty as a number."
        )
    stderr = np.sqrt((errors - error[..., None]) ** 2 @ shares / (len(shares) - 1))
    return Path(l1s, l2s, error, stderr, coef, terrain.measure, len(shares))


def _beside_ridge(ridge: float, grid: Floats) -> Stretch:
    return grid, np.full_like(grid, ridge)


def best_of(path: Path) -> tuple[Floats, Floats]:
    """Each target's l1 and l2."""
    at = np.arange(len(path.error)), least_errors(path.error)
    return path.l1[at], path.l2[at]


def least_errors(error: Floats) -> NDArray[np.intp]:
    """Each target's point. Of errors that differ only by rounding, the first wins."""
    least = np.nanmin(error, axis=1, keepdims=True)
    return np.asarray((error <= least + 1e-12 * abs(least)).argmax(axis=1))


def _l1_range(terrain: Terrain, l1: Strength) -> tuple[Floats, int]:
    """Columns in small units enter late, so the path is longer by as much as the units differ."""
    varies = (terrain.curvature > 0) & (l1.columns > 0)
    pull = np.abs(terrain.gradient[:, varies]) / l1.columns[varies]
    if not varies.any():
        return np.ones(len(pull)), L1_DECADES
    units, tops = np.sqrt(terrain.curvature[varies]) / l1.columns[varies], pull.max(axis=1)
    lowest = (pull / units).max(axis=1) * units.min()
    extra = np.nan_to_num(np.log10(tops / lowest)).max()
    return np.where(tops > 0, tops, 1.0), min(L1_DECADES + round(extra), MAX_DECADES)


def _l2_range(terrain: Terrain, l2: Strength) -> tuple[float, int]:
    """From where every coefficient is nearly zero to where none is changed much."""
    sizes = terrain.curvature[l2.columns > 0] / l2.columns[l2.columns > 0]
    sizes = sizes[sizes > 0] if sizes.any() else np.ones(1)
    top = math.ceil(math.log10(100 * sizes.sum()))
    return 10.0**top, min(top - math.floor(math.log10(1e-4 * sizes.min())), 2 * MAX_DECADES)


def _l2_decades(terrain: Terrain, l2: Strength) -> list[float]:
    top, decades = _l2_range(terrain, l2)
    return [top / 10**decade for decade in range(2, decades - 1)]
