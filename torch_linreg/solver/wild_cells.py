"""Put columns that have wild cells in the units of their typical cells."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..rows.arrays import Arrays
from ..rows.operator import Operator
from ..rows.source import Rows
from ..support.double_double import power_of_two
from ..support.tensors import Batch, Floats, to_device, to_floats, to_numpy
from .preconditioners import Diagonal, Factor, Preconditioner
from .problem import Penalty, Problem, has_a_gram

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
