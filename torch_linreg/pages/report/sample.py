"""Reduce a table to what the report's charts draw: a sample of rows, and a calibration curve.

The sample has some rows at random, and always the extreme and the influential ones.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from ...stats.residuals import ALONE
from ...support.tensors import Floats
from ...tables.checking.holdout import scorable_rows
from ...tables.encode.design import Design
from ...tables.model import TableModel
from ...tables.result import TableFit
from ...tables.rows import as_batch

MAX_POINTS = 3000
AT_EACH_END = 10  # rows kept for being the lowest or the highest in some way
NOTABLE = 4  # rows for each way of standing out
STRETCHES = 150  # of the table, each with its mean residual

EDGES = np.linspace(-20, 20, 4001)  # in log odds: fine bins, which are then joined into groups
MAX_GROUPS = 10
MIN_GROUP = 10  # rows
Z = 1.959964  # standard errors, for 95%


class Points(NamedTuple):
    """These are some rows of the table. What a fit cannot give is NaN."""

    row: NDArray[np.int64]  # counting the table's from 1
    held_out: NDArray[np.bool_]
    at_random: NDArray[np.bool_]  # whether it was drawn at random
    actual: Floats  # under softmax, the place of its class
    predicted: Floats  # and the probability of that class
    residual: Floats  # times the root of its relative precision; Pearson's under a likelihood
    leverage: Floats
    distance: Floats  # Cook's

    def at(self, rows: NDArray[Any]) -> "Points":
        return Points._make(values[rows] for values in self)

    @property
    def alone(self) -> NDArray[np.bool_]:
        """Mark the rows of leverage 1, which a term fits whatever their target."""
        return self.leverage > 1 - ALONE


class PlotSample(NamedTuple):
    points: Points  # in the table's order
    notable: Points  # those that stand out, the most notable first
    trend: tuple[Floats, Floats]  # the mean row and residual of each stretch, from all the rows


def sample_of(design: Design, result: TableFit) -> PlotSample:
    sums = np.zeros((3, STRETCHES))
    length = max(design.splits.file_rows.total() / STRETCHES, 1)
    kept = list[Points]()
    notable = list[Points]()
    for held_out in (False, True) if result.scored_holdout else (False,):
        own = list[Points]()
        for points in _all_points(design, result, held_out):
            at = ((points.row - 1) // length).astype(int)
            sums += [np.bincount(at, v, STRETCHES) for v in (None, points.row, points.residual)]
            own = [_worth_keeping(_concatenated([*own, points]))]
        kept += own
        notable.append(_notable(own[0], result))
    points = _concatenated(kept)
    counts, rows, residuals = sums[:, sums[0] > 0]
    trend = rows / counts, residuals / counts
    return PlotSample(points.at(np.argsort(points.row)), _concatenated(notable), trend)


def has_residuals(result: TableFit) -> bool:
    """Return whether the residuals are more than rounding."""
    return not (result.converged and result.fit.is_exact)


def shares_below(residuals: Floats, rows: int) -> Floats:
    """Estimate what share of all the rows has a lower residual than each of their sample.

    The rows at both ends are all there, and each of the others stands for several.
    """
    stands_for = np.ones(len(residuals))
    middle = stands_for[AT_EACH_END:-AT_EACH_END]
    middle += (rows - len(residuals)) / max(len(middle), 1)
    return (np.cumsum(stands_for) - stands_for / 2)[residuals.argsort().argsort()] / rows


def _all_points(design: Design, result: TableFit, held_out: bool) -> Iterator[Points]:
    model = result.model
    fit = result.fit
    tally = design.tally
    has_figures = result.converged or not model.family.is_quadratic
    of_the_fit = fit.statistics.residuals() if has_figures else None
    mean_weight = tally.weight / tally.used
    rng = np.random.default_rng(int(held_out))
    for X, part in scorable_rows(design, model, held_out):
        y = part.y
        each = model.family.expected(model.predictor(X).h)
        predicted = each[np.arange(len(y)), y.astype(int)] if model.is_softmax else each[:, 0]
        influence = of_the_fit.of(as_batch(fit, X, part)) if of_the_fit else None
        if model.is_softmax:
            residual = np.sqrt((1 - predicted) / np.maximum(predicted, 1e-300))
        elif influence and model.family.is_likelihood:
            residual = influence.residual
        else:
            residual = y - predicted
            if model.precision_column:
                residual *= (part.weights / mean_weight) ** 0.5
        leverage = np.full(len(y), np.nan)
        distance = np.full(len(y), np.nan)
        if influence and not held_out:
            leverage = influence.leverage
            distance = influence.distance
        points = Points(
            row=design.splits.row_numbers(part.places),
            held_out=np.full(len(y), held_out),
            at_random=rng.random(len(y)) < MAX_POINTS / (tally.used + tally.held_out),
            actual=y,
            predicted=predicted,
            residual=residual,
            leverage=leverage,
            distance=distance,
        )
        yield points._replace(residual=np.where(points.alone, 0, residual))  # and not rounding


def _concatenated(parts: Iterable[Points]) -> Points:
    return Points._make(map(np.concatenate, zip(*parts, strict=True)))


def _largest(values: Floats, count: int) -> NDArray[np.intp]:
    known = np.flatnonzero(np.isfinite(values))
    if len(known) > count:
        known = np.sort(known[np.argpartition(-values[known], count)[:count]])
    return known[np.argsort(-values[known], kind="stable")]


def _worth_keeping(points: Points) -> Points:
    either_way = points.actual, points.predicted, points.residual
    ways = [*either_way, *(-values for values in either_way), points.distance, points.leverage]
    ways.append(np.where(points.alone, np.nan, points.leverage))
    ends = (_largest(values, AT_EACH_END) for values in ways)
    return points.at(np.unique(np.concatenate([np.flatnonzero(points.at_random), *ends])))


def _notable(points: Points, result: TableFit) -> Points:
    """Choose the rows with the largest residuals, Cook's distances and leverages, in turn.

    Rare levels make many rows of leverage 1, so one speaks for them all. Where there is no
    leverage, a prediction far from the others marks a remote row.
    """
    remoteness = points.leverage.copy()
    remoteness[np.flatnonzero(points.alone)[1:]] = np.nan
    if np.isnan(remoteness).all() and not (result.model.classes or points.held_out.any()):
        remoteness = np.abs(points.predicted - np.median(points.predicted))
    count = min(NOTABLE, math.ceil(len(points.row) / 20)) if has_residuals(result) else 0
    each = [_largest(v, count) for v in (np.abs(points.residual), points.distance, remoteness)]
    in_turn = (found[place] for place in range(count) for found in each if place < len(found))
    return points.at(np.array(list(dict.fromkeys(in_turn)), dtype=np.intp))


class Calibration(NamedTuple):
    """Each array has an entry for each group of about equal weight, from the least probable up."""

    predicted: Floats
    observed: Floats
    lower: Floats  # Wilson's bounds on that share
    upper: Floats


def calibration(design: Design, model: TableModel, held_out: bool) -> Calibration:
    """Compare predicted and observed shares of all rows. Softmax uses the likeliest class."""
    bins = np.zeros((5, len(EDGES) + 1))
    for X, part in scorable_rows(design, model, held_out):
        each = model.expected(model.predictor(X).h)
        v = part.weights
        probability = each.max(axis=1)
        y = part.y == each.argmax(axis=1) if model.is_softmax else part.y
        at = np.searchsorted(EDGES, logit(probability))
        summed = None, v, v * probability, v * y, v * v
        bins += [np.bincount(at, own, len(EDGES) + 1) for own in summed]

    bins = bins[:, bins[0] > 0]
    count = np.clip(bins[0].sum() // MIN_GROUP, 2, MAX_GROUPS)
    group = (count * (np.cumsum(bins[1]) - bins[1] / 2) / bins[1].sum()).astype(int)
    _, weight, predicted, observed, squares = np.add.reduceat(
        bins, np.unique(group, return_index=True)[1], axis=1
    )
    size = weight**2 / squares if model.weights_are == "sampling" else weight  # Kish's, of a survey
    share = observed / weight
    shrinkage = Z**2 / size
    middle = (share + shrinkage / 2) / (1 + shrinkage)
    margin = np.sqrt(shrinkage * share * (1 - share) + shrinkage**2 / 4) / (1 + shrinkage)
    return Calibration(predicted / weight, share, middle - margin, middle + margin)
