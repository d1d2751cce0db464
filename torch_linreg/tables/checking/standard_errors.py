"""Give a table's fit the standard errors that were asked for: robust, HAC or clustered."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import bad_option
from ...fitting.result import Fit
from ...stats.covariance import Clusters, ErrorKind, Scores, Windows
from ...support.parallel import merged
from ...support.tensors import Batch, Floats
from ..encode.design import Design
from ..encode.features import Categorical, factors_of
from ..encode.splits import ValueBatch
from ..rows import file_of, reduce_training
from .series import by_period

INTERCEPT = "(intercept)"


def errors_for(design: Design, fit: Fit, by_time: bool) -> ErrorKind:
    """Find the errors that were asked for. With `by_time`, lags are counted in the time column."""
    recipe = design.recipe
    if recipe.cluster and fit.can_test:
        return _clustered(design, fit)
    if recipe.hac is not None and fit.can_test:
        return _hac(design, fit, recipe.hac, by_time)
    return fit.statistics.kind(recipe.robust) if recipe.robust else fit.errors


def _hac(design: Design, fit: Fit, lags: int, by_time: bool) -> ErrorKind:
    """Find HAC errors: Newey and West's, or Driscoll and Kraay's for a panel."""
    if lags >= fit.rows_used:
        raise bad_option("hac", lags, f"Use fewer lags than the {fit.rows_used:,} rows")
    scores = fit.statistics.scores()

    def of(batch: Batch, values: ValueBatch) -> Windows:
        return Windows.of(scores.of(batch) @ scores.to_moves, lags, file_of(values))

    time = design.splits.selection.roles.time
    order = "their order" if time is None else f"the order of {time!r}"
    about = f"Newey and West's, up to lag {lags:,} of the rows in {order}"
    freedom = None
    if by_time:
        windows, periods = _period_windows(design, fit, scores, lags)
        if periods < fit.rows_used:
            freedom = periods - 1
            about = (
                f"Driscoll and Kraay's, up to lag {lags:,} of the {periods:,} values of {time!r}, "
                "with the rows of each taken together"
            )
    else:
        windows = reduce_training(design, fit, of, Windows.merge)
    inner, _ = windows.joined()
    return ErrorKind("HAC", about, freedom, inner=inner)


def _period_windows(design: Design, fit: Fit, scores: Scores, lags: int) -> tuple[Windows, int]:
    """Return the windows over the scores of each period, and how many periods there are."""
    windows: Windows | None = None
    periods = 0
    for sums in by_period(design, fit, scores.of, len(scores.to_moves)):
        windows = merged([windows, Windows.of(sums @ scores.to_moves, lags, 0)], Windows.merge)
        periods += len(sums)
    if windows is None or periods <= max(lags, 1):
        time = design.splits.selection.roles.time
        raise bad_option(
            "hac",
            lags,
            f"It needs more times than lags, and at least two: {time!r} has {periods:,}",
        )
    return windows, periods


class _TopTwo(NamedTuple):
    """This holds each column's largest value, and the largest outside the cluster of that one."""

    values: Floats  # (2, columns)
    clusters: NDArray[np.int64]  # (2, columns)

    @staticmethod
    def of(values: Floats, clusters: NDArray[np.int64]) -> "_TopTwo":
        """Search `values` of shape (columns, rows), which is far quicker than the transpose."""
        columns = np.arange(len(values))
        clusters = np.broadcast_to(clusters, values.shape)
        first = values.argmax(axis=1)
        others = np.where(clusters == clusters[columns, first][:, None], -np.inf, values)
        second = others.argmax(axis=1)
        largest = np.array([values[columns, first], others[columns, second]])
        return _TopTwo(largest, clusters[columns, [first, second]])

    def merge(self, other: "_TopTwo") -> "_TopTwo":
        values = np.vstack([self.values, other.values])
        return _TopTwo.of(values.T, np.vstack([self.clusters, other.clusters]).T)

    def outside(self, clusters: NDArray[np.int64]) -> Floats:
        return np.asarray(np.where(self.clusters[0] == clusters, self.values[1], self.values[0]))


class _ColumnRanges(NamedTuple):
    """This holds enough of some columns to tell which are constant outside one cluster."""

    most: _TopTwo
    least: _TopTwo  # of their negatives

    @staticmethod
    def of(values: Floats, clusters: NDArray[np.int64]) -> "_ColumnRanges":
        return _ColumnRanges(_TopTwo.of(values, clusters), _TopTwo.of(-values, clusters))

    def merge(self, other: "_ColumnRanges") -> "_ColumnRanges":
        return _ColumnRanges(self.most.merge(other.most), self.least.merge(other.least))

    def constants(self) -> Iterator[tuple[int, float]]:
        """Yield each such column, with the value that it has in all the other clusters."""
        for clusters in self.most.clusters[0], self.least.clusters[0]:
            most = self.most.outside(clusters)
            for column in np.flatnonzero(most == -self.least.outside(clusters)):
                yield int(column), float(most[column])


_Totals: TypeAlias = tuple[Clusters, list[_ColumnRanges]]  # one for each column of clusters


def _clustered(design: Design, fit: Fit) -> ErrorKind:
    """Find clustered errors, in one pass over the rows."""
    statistics = fit.statistics
    scores = statistics.scores()
    factors = {f.name: f for f in factors_of(design.features) if isinstance(f, Categorical)}

    def of(batch: Batch, values: ValueBatch) -> _Totals:
        assert values.clusters is not None
        first_levels = [f.positions(values.labels[name]) == 0 for name, f in factors.items()]
        columns = np.ascontiguousarray(np.vstack([batch.X.numpy().T, *first_levels]))
        ranges = [_ColumnRanges.of(columns, keys) for keys in values.clusters.T]
        return Clusters.of(values.clusters, scores.of(batch)), ranges

    def add(a: _Totals, b: _Totals) -> _Totals:
        return a[0].merge(b[0]), list(map(_ColumnRanges.merge, a[1], b[1]))

    clusters, ranges = reduce_training(design, fit, of, add)
    inner, sizes = clusters.covariance(scores.to_moves)
    lost = set(_terms_of_one_cluster(design, list(factors), ranges))
    terms = [INTERCEPT, *design.terms] if fit.has_intercept else design.terms
    unjudged = tuple(at for at, term in enumerate(terms) if term in lost)

    names = design.splits.selection.roles.clusters
    each = (f"{name!r} ({size:,} clusters)" for name, size in zip(names, sizes, strict=True))
    freedom = min(sizes) - 1
    about = f"clustered by {' and '.join(each)}"
    if statistics.family.tests_by_t:
        about += f", and the tests have {freedom:,} degrees of freedom"
    rows = statistics.weighting.observations
    correction = (rows - 1) / max(rows - statistics.coefficients, 1)
    return ErrorKind("clustered", about, freedom, unjudged, inner * correction)


def _terms_of_one_cluster(
    design: Design, factors: list[str], ranges: list[_ColumnRanges]
) -> Iterator[str]:
    """Yield the terms with which the model can fit rows of one cluster apart from the rest.

    The residuals cancel there, so that cluster's noise is missing from those terms' errors.
    `ranges` are of the terms, and then of each factor's first level.
    """
    count = len(design.terms)
    for column, constant in chain.from_iterable(each.constants() for each in ranges):
        if column >= count:
            if constant == 0:
                yield from _relative_to_the_first_level(design, factors[column - count])
        elif constant == 0:
            yield design.terms[column]
        elif design.recipe.intercept:
            yield from (design.terms[column], INTERCEPT)


def _relative_to_the_first_level(design: Design, name: str) -> Iterator[str]:
    """Yield the terms whose coefficients are measured from a factor's reference level."""
    by_names = {frozenset(f.name for f in factors_of([each])): each for each in design.features}
    for names, feature in by_names.items():
        own = (f for f in factors_of([feature]) if isinstance(f, Categorical) and f.name == name)
        if any(factor.reference for factor in own):
            base = by_names.get(names - {name})  # which is the effect at the reference level
            yield from feature.terms + (base.terms if base else [INTERCEPT])
