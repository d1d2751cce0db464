"""The units and coordinates of the features, in which Newton's steps are taken."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...rows.arrays import Arrays
from ...rows.source import Rows
from ...rows.units import Units
from ...support.double_double import power_of_two
from ...support.tensors import Batch, Floats, beside, to_numpy
from ..coordinates import Coordinates, factorise, unrotated
from ..gauge import Gauge
from ..moments import Moments, moments_of
from ..problem import Penalty, Problem, in_standard_units
from ..sampling import factor_of_sample
from ..targets import Target
from .reading import Reader
from .run import TargetRun

WILD = 1e4  # times a typical cell's deviation: a larger standard deviation comes from wild cells
WILDEST = 1e100  # the most that a cell may be in standard units, so that its square is finite
BULK = 100  # times that deviation: most cells are within it, if any are typical
MAX_LOOSENING = 1e6  # times: how far a wild row's rounding may loosen the others' tolerance
ROUNDING = 1e-13  # of a column's sum of squares
TYPICAL_ROWS = 64  # of a batch


class Frame(NamedTuple):
    """Every target shares it."""

    problem: Problem
    coordinates: Coordinates  # those of squares, which also decide which columns are dependent
    moments: Moments | None
    typical: Coordinates  # those of the rows that have no wild cells

    def run(self, target: Target, penalty: Penalty, max_steps: int) -> TargetRun:
        rows, units, _ = self.problem
        problem = Problem(rows, for_targets(units, [target]), penalty)
        # Under a cost that levels off, a wild row can end with no say, and leave only the others.
        coordinates = self.typical if target.levels_off else self.coordinates
        spread = np.minimum(coordinates.spread, MAX_LOOSENING * self.typical.spread)
        gauge = Gauge(problem, self.coordinates, spread)
        return TargetRun(Reader(rows, units, coordinates, target), penalty, gauge, max_steps)


def frame_of(rows: Rows, intercept: bool, penalty: Penalty, samples: list[Arrays]) -> Frame:
    """From the first sample that will do, or else from all the rows."""
    if not penalty.is_one_ridge:
        return unrotated_frame(rows, intercept, penalty)
    for sample in samples:
        if factor := factor_of_sample(sample, intercept, penalty):
            problem = factor.problem._replace(rows=rows)
            return _about_typical_rows(problem, factor.coordinates, None, penalty)
    factor = factorise(rows, intercept, penalty)
    return _about_typical_rows(factor.problem, factor.coordinates, factor.moments, penalty)


def unrotated_frame(rows: Rows, intercept: bool, penalty: Penalty) -> Frame:
    units = in_standard_units(rows, rows.sums().extent, intercept, penalty).units
    moments = moments_of(rows.sums(), units)
    units = replace(units, y_scale=np.ones(len(units.y_scale)))  # h stays in the cost's own
    coordinates = unrotated(np.sqrt(to_numpy(moments.gram.diagonal())), rows.device)
    problem = Problem(rows, units, penalty.in_units(units))
    return _about_typical_rows(problem, coordinates, moments, penalty)


def for_targets(units: Units, targets: list[Target]) -> Units:
    """h stays in the cost's own units."""
    shift = np.array([target.shift for target in targets for _ in range(target.outputs)])
    return replace(units, y_shift=shift, y_scale=np.ones(len(shift)))


def _about_typical_rows(
    problem: Problem, coordinates: Coordinates, moments: Moments | None, penalty: Penalty
) -> Frame:
    """Shift and scale each column that has wild cells by its typical cells instead.

    A wild cell sets its column's mean and spread, which make the other cells look constant.
    """
    rows, units, _ = problem
    first = int(units.intercept)
    low, high = _typical_range(rows)
    centre = (low + high) / 2 if units.intercept else units.shift
    typical = np.hypot(high - centre, low - centre)
    if coordinates.method != "diagonal":  # whose spreads leave out the penalty
        typical = np.hypot(typical, np.sqrt(penalty.l2))
    wild = (typical > 0) & (coordinates.spread[first:] * units.scale > WILD * typical)
    wild &= ~coordinates.dependent[first:]
    if not wild.any():
        return Frame(problem, coordinates, moments, coordinates)

    scale = np.where(wild, power_of_two(np.maximum(typical, units.scale / WILDEST)), units.scale)
    tamed = replace(units, shift=np.where(wild, centre, units.shift), scale=scale)
    stretch = units.lead(scale / units.scale, 1.0)
    P = to_numpy(coordinates.P) * stretch[:, None]
    if units.intercept and coordinates.method != "diagonal":
        P[0] += (tamed.shift - units.shift) / scale @ P[1:]
    moved = replace(coordinates, P=beside(P, coordinates.P), spread=coordinates.spread / stretch)
    sums = rows.sums(exact=moments is not None and moments.exact is not None)
    of_all_rows = moments_of(sums, tamed)
    apart = _set_apart(coordinates, units.lead(wild, False), to_numpy(of_all_rows.gram))
    problem = Problem(rows, tamed, penalty.in_units(tamed))
    return Frame(problem, moved, of_all_rows if moments else None, apart)


def _set_apart(coordinates: Coordinates, wild: NDArray[np.bool_], gram: Floats) -> Coordinates:
    """Each wild row is wild along one axis only, so that its curvature cannot swamp another's."""
    spread = np.where(wild, 1.0, coordinates.spread)
    if coordinates.method == "diagonal":
        return unrotated(spread, coordinates.P.device)
    P = to_numpy(coordinates.P)
    others = P @ np.linalg.qr(P[wild].T, mode="complete").Q[:, wild.sum() :]
    others[wild] = 0

    # Gram-Schmidt with pivoting, for as long as an axis is wild: a row may have several such cells.
    axes = np.eye(len(P))[:, wild]
    block = gram[np.ix_(wild, wild)]
    least = np.maximum(WILD**2, ROUNDING * block.diagonal())
    while (left := np.where(block.diagonal() > least, block.diagonal(), 0.0)).any():
        pivot = left.argmax()
        shares = block[pivot] / block[pivot, pivot]
        block = block - np.outer(block[pivot], shares)
        shares[pivot] = 0
        axes = axes - np.outer(axes[:, pivot], shares)
    P = beside(np.c_[others, axes], coordinates.P)
    return replace(coordinates, P=P, spread=spread, wild=True)


def _typical_range(rows: Rows) -> Floats:
    """(2, d): each column's median, less and plus its median deviation, over all the batches.

    It is infinite where the deviations are of all sizes, as in the tails of a bell-shaped feature.
    """

    def of(batch: Batch) -> Floats:
        X = to_numpy(batch.X[:: len(batch.X) // TYPICAL_ROWS | 1].double())
        centre = np.sort(X, axis=0)[len(X) // 2]
        deviations = np.sort(abs(X - centre), axis=0)
        zeros = (deviations == 0).sum(axis=0)  # a column may be mostly one value
        places = (zeros + np.outer([1 / 2, 7 / 8], len(X) - 1 - zeros)).astype(int)
        middle, upper = np.take_along_axis(deviations, places.clip(max=len(X) - 1), axis=0)
        deviation = np.where(upper <= BULK * middle, middle, np.inf)
        return np.stack([centre - deviation, centre + deviation])

    if isinstance(rows, Arrays):
        return of(rows.spread(TYPICAL_ROWS))
    return rows.total(of, lambda a, b: np.stack([np.minimum(a[0], b[0]), np.maximum(a[1], b[1])]))
