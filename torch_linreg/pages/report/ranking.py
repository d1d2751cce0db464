"""Rank the columns by how far each moves the predictions, and draw the ranking as bars.

The ranking does not depend on reference levels. The bars are HTML, so that any name can be read at
any width.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import TypeAlias

import numpy as np

from ...fitting.result import Fit
from ...support.tensors import Floats
from ...support.text import counted, listed, p_value
from ...tables.encode.design import Design, encoded_batches
from ...tables.encode.features import MISSING, Categorical, Feature, Numeric, Spline, factors_of
from ...tables.formula.expressions import columns_of
from ...tables.model import TableModel
from ...tables.result import TableFit
from .. import breakable, format_number

CHANCE = 0.05  # a p value
ROUNDING = 1e-10  # of the largest size
TIED = 1e-10  # the square of one term's share in another, below which it is rounding

Interval: TypeAlias = tuple[float, float]

MAX_BARS = 20
MAX_NAMES = 12  # for one bar


@dataclass(frozen=True)
class Contribution:
    """This is what a column adds to h, or several add together if it cannot be divided."""

    names: list[str]  # of columns, or of the terms that mark their gaps
    features: list[Feature]
    terms: list[int]
    size: float  # its mean distance from its own mean, over the fitted rows
    undetermined: bool  # whether other coefficients for its terms would fit as well
    tested_by: Fit | None

    @cached_property
    def p(self) -> float:
        """Return the p value of the test that it is zero, or NaN. Only the largest few need it."""
        fit = self.tested_by
        return fit.test([fit.names[at] for at in self.terms]).p if fit else math.nan

    @property
    def may_be_chance(self) -> bool:
        return self.p > CHANCE


def rank_columns(design: Design, result: TableFit) -> list[Contribution]:
    """Return the columns' contributions, the largest first."""
    model = result.model
    fit = result.fit
    owners = [f for f in model.features for _ in f.terms]
    sources = list(_sources(model))
    tied = [[name for at in tie for name in sources[at]] for tie in _ties(model)]
    groups = _joined([*sources, *tied])
    places = [[at for at, own in enumerate(sources) if own[0] in group] for group in groups]
    can_test = result.has_statistics and fit.can_test
    sizes = _sizes(design, model, fit.statistics.means, places)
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
            undetermined=bool(np.isin(terms, model.predictor.dependencies.columns).any()),
            tested_by=fit if is_testable else None,
        )
        found.append(own)
    return sorted(found, key=lambda each: -each.size)


def columns_in(model: TableModel, features: list[Feature]) -> list[str]:
    variables = (model.derived.get(factor.name, factor.name) for factor in factors_of(features))
    return list(dict.fromkeys(column for each in variables for column in columns_of(each)))


def _sources(model: TableModel) -> Iterator[list[str]]:
    """Yield the columns that each term is made from. A term that marks gaps is its own source."""
    each = [columns_in(model, [feature]) for feature in model.features]
    uses = Counter(name for columns in each for name in columns)
    for feature, columns in zip(model.features, each, strict=True):
        marks_gaps = isinstance(feature, Numeric | Spline) and feature.indicator
        apart = marks_gaps and all(uses[name] == 1 for name in columns)
        for term in feature.terms:
            yield [term] if apart and term == f"{feature.name}={MISSING}" else columns


def _stands_for_the_intercept(feature: Feature) -> bool:
    """Return whether a feature has a term for every level.

    That those are all zero is not the test that they are all alike.
    """
    return all(
        (isinstance(factor, Categorical) and not factor.reference)
        or (isinstance(factor, Numeric) and factor.complement)
        for factor in factors_of([feature])
    )


def _ties(model: TableModel) -> list[list[int]]:
    """Return for each dependent term those that it can trade its effect with."""
    found = model.predictor.dependencies
    shares = found.forth @ found.back
    return [found.columns[row].tolist() for row in np.abs(shares * shares.T) > TIED]


def _joined(sets: Iterable[list[str]]) -> list[set[str]]:
    """Merge the sets that overlap."""
    groups = list[set[str]]()
    for new in map(set, filter(None, sets)):
        apart = [group for group in groups if group.isdisjoint(new)]
        groups = [*apart, new.union(*(group for group in groups if not group.isdisjoint(new)))]
    return groups


def _sizes(
    design: Design, model: TableModel, means: Floats, places: list[list[int]]
) -> list[float]:
    """Return each contribution's mean absolute deviation.

    A standard deviation would let the one row of a rare level put its column first. Softmax depends
    only on the differences between classes, and gets the mean over them.
    """
    coef = model.predictor.coef
    weight = design.tally.weight
    coef = coef - coef.mean(axis=0) if model.is_softmax else coef
    sizes = np.zeros(len(places))
    for X, _, weights in encoded_batches(design):
        parts = ((X[:, terms] - means[terms]) @ coef[:, terms].T for terms in places)
        sizes += [weights @ np.abs(part).mean(axis=1) / weight for part in parts]
    return list(map(float, sizes))


def ranking_bars(result: TableFit, ranking: list[Contribution], h_name: str) -> str:
    """Return the ranking as bars. `h_name` is what h is, in words."""
    shown = ranking[:MAX_BARS]
    rest = ranking[MAX_BARS:]
    bounds = _bounds(result)
    whiskers = [_whisker(result, each, bounds) for each in shown]
    longest = max([each.size for each in shown] + [high for _, high in filter(None, whiskers)]) or 1
    bars = "".join(
        f'<li class="{_kind(each)}"><b>{breakable(listed(each.names, MAX_NAMES))}</b>'
        f"{_track(each.size, whisker, longest)}"
        f"<data value={each.size!r}>{format_number(each.size)}</data>"
        f"<small>{breakable(' '.join(_details(result, each, bounds)))}</small></li>"
        for each, whisker in zip(shown, whiskers, strict=True)
    )
    caption = [
        f"Each bar is how far a column moves {h_name} from the mean, up or down, on average over "
        "the rows. Columns that overlap can offset one another."
    ]
    if any(whiskers):
        caption.append("A thin line is the 95% interval of a column with one term.")
    if "doubtful" in map(_kind, shown):
        caption.append("A pale bar could be chance.")
    if "undetermined" in map(_kind, shown):
        caption.append("A striped bar has undetermined terms: only their sum is known.")
    if rest:
        caption.append(f"The other {len(rest):,} are each {format_number(rest[0].size)} or less.")
    return f'<p>{escape(" ".join(caption))}</p><ol class="card" id="effects">{bars}</ol>'


def _kind(each: Contribution) -> str:
    if each.undetermined:
        return "undetermined"
    return "doubtful" if each.may_be_chance else ""


def _track(size: float, whisker: Interval | None, longest: float) -> str:
    marks = f'<i class="bar" style="width: {size / longest:.2%}"></i>'
    if whisker:
        low, high = (end / longest for end in whisker)
        marks += f'<i class="whisker" style="left: {low:.2%}; width: {high - low:.2%}"></i>'
    return f'<span class="track">{marks}</span>'


def _bounds(result: TableFit) -> dict[int, Interval]:
    """Return the interval of each term that has one coefficient and an interval."""
    if not result.has_statistics or result.model.is_softmax:
        return {}
    table = result.inference()
    first = int(result.model.has_intercept)
    pairs = np.c_[table.lower, table.upper][first:].tolist()
    return {at: (low, high) for at, (low, high) in enumerate(pairs) if math.isfinite(low)}


def _whisker(result: TableFit, each: Contribution, bounds: dict[int, Interval]) -> Interval | None:
    at, *others = each.terms
    if others or at not in bounds or not each.size:
        return None
    low, high = sorted(each.size * end / result.model.predictor.coef[0, at] for end in bounds[at])
    return max(low, 0), high


def _details(result: TableFit, each: Contribution, bounds: dict[int, Interval]) -> Iterator[str]:
    coef = result.model.predictor.coef
    at, *others = each.terms
    if result.fit.statistics.penalised and not coef[:, each.terms].any():
        yield "The penalty leaves it out."
    elif each.undetermined:
        reason = "the data cannot tell these effects apart" if others else "it does not vary"
        yield f"Undetermined: {reason}."
    elif not others and not result.model.is_softmax:
        interval = (
            " (95%: {} to {})".format(*map(format_number, bounds[at])) if at in bounds else ""
        )
        change = ("+" if coef[0, at] > 0 else "") + format_number(coef[0, at])
        yield f"{change} {_per(result, result.fit.names[at])}{interval}."
    elif others:
        together = " together" if len(each.names) > 1 else ""
        yield f"{len(each.terms):,} terms{together}."
    references = dict.fromkeys(
        f"{factor.name}={factor.levels[0]} ({counted(factor.counts[0], 'row')})"
        for factor in factors_of(each.features)
        if isinstance(factor, Categorical) and factor.reference
    )
    if references:
        yield f"Reference: {listed(list(references), MAX_NAMES)}."
    if math.isfinite(each.p):
        yield f"p {p_value(each.p)}."


def _per(result: TableFit, term: str) -> str:
    for column in result.model.inputs:
        if column.name == term:
            return "per day" if column.kind == "date" else "per unit"
    return f"per unit of {term}" if term in result.model.derived else f"for {term}"
