"""The rows that the report draws: some at random, and always the extreme and the influential."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...costs import Likelihood, squares
from ...fitting.result import expected
from ...stats.residuals import ALONE
from ...support.tensors import Floats
from ...tables.checking.holdout import places_of
from ...tables.checking.walking import walk
from ...tables.encode.design import Design
from ...tables.result import TableFit

MAX_POINTS = 3000
AT_EACH_END = 10  # rows kept for being the lowest or the highest in some way
NAMED = 4  # rows for each way of standing out
STRETCHES = 150  # of the table, each with its mean residual


class Points(NamedTuple):
    """Fitted rows in their order. What a fit cannot give is NaN."""

    row: Floats  # counting the table's from 1
    actual: Floats  # under softmax, the place of its class
    predicted: Floats  # and the probability of that class
    residual: Floats  # times the root of its relative weight; Pearson's under a likelihood
    leverage: Floats
    distance: Floats  # Cook's
    at_random: Floats  # 1 if it was drawn by lot

    def at(self, rows: NDArray[np.intp]) -> "Points":
        return Points(*(values[rows] for values in self))


class Sample(NamedTuple):
    points: Points
    named: NDArray[np.intp]  # those of the points that stand out, the most notable first
    trend: tuple[Floats, Floats]  # the mean row and residual of each stretch, from all the rows


def sample_of(design: Design, result: TableFit) -> Sample:
    kept, sums = np.empty((len(Points._fields), 0)), np.zeros((3, STRETCHES))
    length = max(design.splits.file_rows.total() / STRETCHES, 1)
    for points in _all_points(design, result):
        stretch = ((points.row - 1) // length).astype(int)
        sums += [np.bincount(stretch, v, STRETCHES) for v in (None, points.row, points.residual)]
        kept = np.hstack([kept, points])
        kept = kept[:, _worth_keeping(Points(*kept))]
    counts, rows, residuals = sums[:, sums[0] > 0]
    points = Points(*kept)
    named = _standing_out(points, result)
    return Sample(points, named, (rows / counts, residuals / counts))


def ranks_of(points: Points, rows: int) -> tuple[NDArray[np.intp], Floats]:
    """Their order by residual, and about what share of all the rows lies below each.

    The rows at both ends are all there, and each of the others stands for several.
    """
    order = np.argsort(points.residual)
    stands_for = np.ones(len(order))
    middle = stands_for[AT_EACH_END:-AT_EACH_END]
    middle += (rows - len(order)) / max(len(middle), 1)
    return order, (np.cumsum(stands_for) - stands_for / 2) / rows


def _all_points(design: Design, result: TableFit) -> Iterator[Points]:
    model, fit, rng = result.model, result.fit, np.random.default_rng(0)
    influence = fit.variances.residuals(0) if result.converged or fit.cost != squares else None
    mean_weight = design.tally.weight / design.tally.used
    for batch, values in walk(design, fit):
        y, each = values.y, expected(model.line.predict(batch.X.numpy()), model.cost)
        found = influence.of(batch) if influence else None
        if each.shape[1] > 1:
            y = places_of(design, model, y)
            predicted = each[np.arange(len(y)), y.astype(int)]
            residual = np.sqrt((1 - predicted) / np.maximum(predicted, 1e-300))
        elif found and isinstance(model.cost, Likelihood):
            predicted, residual = each[:, 0], found.residual * mean_weight**-0.5
        else:
            predicted = each[:, 0]
            residual = (y - predicted) * (values.weights / mean_weight) ** 0.5
        first, unknown = int(values.places[0]), np.full(len(y), np.nan)
        yield Points(
            row=(values.places - first + design.splits.in_the_table(first) + 1).astype(float),
            actual=y,
            predicted=predicted,
            residual=np.where(found.leverage > 1 - ALONE, 0, residual) if found else residual,
            leverage=found.leverage if found else unknown,
            distance=found.distance if found else unknown,
            at_random=(rng.random(len(y)) < MAX_POINTS / result.rows_used).astype(float),
        )


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    known = np.flatnonzero(np.isfinite(values))
    return known[np.argsort(-values[known], kind="stable")[:count]]


def _worth_keeping(points: Points) -> NDArray[np.intp]:
    either_way = points.actual, points.predicted, points.residual
    ways = *either_way, *(-values for values in either_way), points.leverage, points.distance
    ends = (_largest(values, AT_EACH_END) for values in ways)
    return np.unique(np.concatenate([np.flatnonzero(points.at_random), *ends]))


def _standing_out(points: Points, result: TableFit) -> NDArray[np.intp]:
    """Where there is no leverage, a prediction far from the others marks a remote row."""
    remoteness, count = points.leverage, min(NAMED, math.ceil(result.rows_used / 20))
    if np.isnan(remoteness).all() and not result.model.classes:
        remoteness = np.abs(points.predicted - np.median(points.predicted))
    each = [_largest(v, count) for v in (np.abs(points.residual), points.distance, remoteness)]
    in_turn = (found[place] for place in range(count) for found in each if place < len(found))
    return np.array(list(dict.fromkeys(in_turn)), dtype=np.intp)
