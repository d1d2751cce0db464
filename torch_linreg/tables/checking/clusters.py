"""Clustered errors for a table's fit, and the terms that they cannot judge."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...fitting.result import Fit
from ...stats.sandwiches import Clusters
from ...stats.variances import ErrorKind
from ...support.tensors import Batch
from ..encode.design import Design
from ..encode.features import Categorical, factors_of
from ..encode.splits import ValueBatch
from .walking import total

INTERCEPT = "(intercept)"


class KeyRange(NamedTuple):
    """The least and the greatest cluster among each set of rows, (cluster columns, sets)."""

    least: NDArray[np.int64]
    most: NDArray[np.int64]

    @staticmethod
    def of(keys: NDArray[np.int64], members: NDArray[np.bool_]) -> "KeyRange":
        each = np.broadcast_to(keys.T[:, :, None], (keys.shape[1], *members.shape))
        ends = np.iinfo(np.int64)
        least = each.min(axis=1, where=members, initial=ends.max)
        most = each.max(axis=1, where=members, initial=ends.min)
        return KeyRange(least, most)

    def merge(self, other: "KeyRange") -> "KeyRange":
        return KeyRange(np.minimum(self.least, other.least), np.maximum(self.most, other.most))


def choose_clustered(design: Design, fit: Fit) -> None:
    """Make clustered errors the fit's own, in one pass over the rows."""
    variances = fit.variances
    scores = variances.row_scores()
    factors = {f.name: f for f in factors_of(design.features) if isinstance(f, Categorical)}

    def of(batch: Batch, values: ValueBatch) -> tuple[Clusters, KeyRange]:
        assert values.clusters is not None
        X = batch.X.numpy()
        first_levels = [f.positions(values.labels[name]) == 0 for name, f in factors.items()]
        members = np.column_stack([X != 0, X != 1, *first_levels])
        return Clusters.of(values.clusters, scores.of(batch)), KeyRange.of(values.clusters, members)

    clusters, ranges = total(design, fit, of, lambda a, b: (a[0].merge(b[0]), a[1].merge(b[1])))
    inner, sizes = clusters.covariance(scores.to_moves)
    within_one = (ranges.least == ranges.most).any(axis=0)
    sets = zip(_terms_resting_on(design, list(factors)), within_one, strict=True)
    lost = {term for terms, is_within_one in sets if is_within_one for term in terms}
    terms = [INTERCEPT, *design.terms] if fit.has_intercept else design.terms
    unjudged = tuple(at for at, term in enumerate(terms) if term in lost)

    names = design.splits.selection.roles.clusters
    each = (f"{name!r} ({size:,} clusters)" for name, size in zip(names, sizes, strict=True))
    freedom = min(sizes) - 1
    about = f"clustered by {' and '.join(each)}"
    if not variances.is_normal:
        about += f", and the tests have {freedom:,} degrees of freedom"
    kind = ErrorKind("clustered", about, freedom, allows_dependence=True, unjudged=unjudged)
    rows = variances.observations
    variances.choose(kind, inner * (rows - 1) / max(rows - variances.coefficients, 1))


def _terms_resting_on(design: Design, factors: list[str]) -> Iterator[list[str]]:
    """Give the terms that rest on each set of rows that the model can fit apart from the rest.

    The sets are where a term is not 0, where it is not 1, and each factor's first level. If one
    lies within a cluster its residuals cancel there, so its noise is missing from those errors.
    """
    for term in design.terms:
        yield [term]
    for term in design.terms:
        yield [term, INTERCEPT] if design.recipe.intercept else []
    by_names = {frozenset(f.name for f in factors_of([each])): each for each in design.features}
    for name in factors:
        terms = []
        for names, feature in by_names.items():
            own = (
                f for f in factors_of([feature]) if isinstance(f, Categorical) and f.name == name
            )
            if any(factor.reference for factor in own):
                base = by_names.get(names - {name})  # which is the effect at the reference level
                terms += feature.terms + (base.terms if base else [INTERCEPT])
        yield terms
