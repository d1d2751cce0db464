"""Rank the columns by how far each moves the predictions, whatever its reference level."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...fitting.result import Fit
from ...support.tensors import Floats
from ...tables.encode.design import Design
from ...tables.encode.features import Categorical, Feature, Numeric, Spline, factors_of
from ...tables.encode.matrix import encoded_batches
from ...tables.encode.spellings import MISSING
from ...tables.formula.expressions import columns_of
from ...tables.model import TableModel
from ...tables.result import TableFit

CHANCE = 0.05  # a p value
ROUNDING = 1e-10  # of the largest size
TIED = 1e-10  # the square of one term's share in another, below which it is rounding


@dataclass(frozen=True)
class Contribution:
    """Of a column to h; or of several together, where no way to divide it is the right one."""

    names: list[str]  # of columns, or of the terms that mark their gaps
    features: list[Feature]
    terms: list[int]
    size: float  # its mean distance from its own mean, over the fitted rows
    undetermined: bool  # whether other coefficients for its terms would fit as well
    tested_by: Fit | None

    @cached_property
    def p(self) -> float:
        """Of the test that it is nothing, or NaN. A report needs it for only the largest few."""
        fit = self.tested_by
        return fit.test([fit.names[at] for at in self.terms]).p if fit else math.nan

    @property
    def may_be_chance(self) -> bool:
        return self.p > CHANCE


def ranked(design: Design, result: TableFit) -> list[Contribution]:
    """The largest first."""
    model = result.model
    fit = result.fit
    owners = [f for f in model.features for _ in f.terms]
    sources = list(_sources(model))
    tied = [[name for at in tie for name in sources[at]] for tie in _ties(model)]
    groups = _joined([*sources, *tied])
    places = [[at for at, own in enumerate(sources) if own[0] in group] for group in groups]
    can_test = result.at_fit and fit.variances.can_test
    sizes = _sizes(design, model, fit.variances.means, places)
    negligible = ROUNDING * max(sizes, default=0)
    found = []
    for terms, size in zip(places, sizes, strict=True):
        features = list({owners[at].name: owners[at] for at in terms}.values())
        is_testable = can_test and not any(map(_stands_for_the_intercept, features))
        own = Contribution(
            names=list(dict.fromkeys(name for at in terms for name in sources[at])),
            features=features,
            terms=terms,
            size=size if size > negligible else 0.0,
            undetermined=bool(np.isin(terms, model.dependencies.columns).any()),
            tested_by=fit if is_testable else None,
        )
        found.append(own)
    return sorted(found, key=lambda each: -each.size)


def columns_in(model: TableModel, features: list[Feature]) -> list[str]:
    variables = (model.derived.get(factor.name, factor.name) for factor in factors_of(features))
    return list(dict.fromkeys(column for each in variables for column in columns_of(each)))


def _sources(model: TableModel) -> Iterator[list[str]]:
    """The columns that each term is made from. That a number is missing is a fact of its own."""
    each = [columns_in(model, [feature]) for feature in model.features]
    uses = Counter(name for columns in each for name in columns)
    for feature, columns in zip(model.features, each, strict=True):
        marks_gaps = isinstance(feature, Numeric | Spline) and feature.indicator
        apart = marks_gaps and all(uses[name] == 1 for name in columns)
        for term in feature.terms:
            yield [term] if apart and term == f"{feature.name}={MISSING}" else columns


def _stands_for_the_intercept(feature: Feature) -> bool:
    """A term for every level. That they are all zero is not the test that they are all alike."""
    return all(
        (isinstance(factor, Categorical) and not factor.reference)
        or (isinstance(factor, Numeric) and factor.complement)
        for factor in factors_of([feature])
    )


def _ties(model: TableModel) -> list[list[int]]:
    """For each dependent term, those that it can trade its effect with."""
    found = model.dependencies
    shares = found.forth @ found.back
    return [found.columns[row].tolist() for row in np.abs(shares * shares.T) > TIED]


def _joined(sets: Iterable[list[str]]) -> list[set[str]]:
    """Those that overlap become one."""
    groups = list[set[str]]()
    for new in map(set, filter(None, sets)):
        apart = [group for group in groups if group.isdisjoint(new)]
        groups = [*apart, new.union(*(group for group in groups if not group.isdisjoint(new)))]
    return groups


def _sizes(
    design: Design, model: TableModel, means: Floats, places: list[list[int]]
) -> list[float]:
    """A standard deviation would let the one row of a rare level put its column first.

    Softmax depends only on the differences between classes, and gets the mean over them.
    """
    coef = model.line.coef
    weight = design.tally.weight
    coef = coef - coef.mean(axis=0) if model.is_softmax else coef
    sizes = np.zeros(len(places))
    for X, _, weights in encoded_batches(design):
        parts = ((X[:, terms] - means[terms]) @ coef[:, terms].T for terms in places)
        sizes += [weights @ np.abs(part).mean(axis=1) / weight for part in parts]
    return list(map(float, sizes))
