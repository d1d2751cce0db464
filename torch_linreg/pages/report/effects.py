"""The ranking as bars. They are HTML, so that any name can be read at any width."""

import math
from collections.abc import Iterator
from html import escape
from typing import TypeAlias

import numpy as np

from ...support.text import counted, listed, p_value
from ...tables.encode.features import Categorical, factors_of
from ...tables.result import TableFit
from .ranking import Contribution
from .writing import amount, breakable

Interval: TypeAlias = tuple[float, float]

MAX_BARS = 20
MAX_NAMES = 12  # for one bar


def effects(result: TableFit, ranking: list[Contribution], changed: str) -> str:
    """`changed` is what h is, in words."""
    shown = ranking[:MAX_BARS]
    rest = ranking[MAX_BARS:]
    bounds = _bounds(result)
    whiskers = [_whisker(result, each, bounds) for each in shown]
    longest = max([each.size for each in shown] + [high for _, high in filter(None, whiskers)]) or 1
    bars = "".join(
        f'<li class="{_kind(each)}"><b>{breakable(listed(each.names, MAX_NAMES))}</b>'
        f"{_track(each.size, whisker, longest)}<data value={each.size!r}>{amount(each.size)}</data>"
        f"<small>{breakable(' '.join(_details(result, each, bounds)))}</small></li>"
        for each, whisker in zip(shown, whiskers, strict=True)
    )
    caption = [
        f"Each bar is how far a column moves {changed} from the mean, up or down, on average over "
        "the rows. Columns that overlap can offset one another."
    ]
    if any(whiskers):
        caption.append("A thin line is the 95% interval of a column with one term.")
    if "doubtful" in map(_kind, shown):
        caption.append("A pale bar could be chance.")
    if "undetermined" in map(_kind, shown):
        caption.append("A striped bar has undetermined terms: only their sum is known.")
    if rest:
        caption.append(f"The other {len(rest):,} are each {amount(rest[0].size)} or less.")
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
    """Of each term that has one coefficient and an interval."""
    if not result.at_fit or result.model.is_softmax:
        return {}
    table = result.inference()
    first = int(result.model.has_intercept)
    pairs = np.c_[table.lower, table.upper][first:].tolist()
    return {at: (low, high) for at, (low, high) in enumerate(pairs) if math.isfinite(low)}


def _whisker(result: TableFit, each: Contribution, bounds: dict[int, Interval]) -> Interval | None:
    at, *others = each.terms
    if others or at not in bounds or not each.size:
        return None
    low, high = sorted(each.size * end / result.model.line.coef[0, at] for end in bounds[at])
    return max(low, 0), high


def _details(result: TableFit, each: Contribution, bounds: dict[int, Interval]) -> Iterator[str]:
    coef = result.model.line.coef
    (at, *others) = each.terms
    if result.fit.variances.penalised and not coef[:, each.terms].any():
        yield "The penalty leaves it out."
    elif each.undetermined:
        reason = "the data cannot tell these effects apart" if others else "it does not vary"
        yield f"Undetermined: {reason}."
    elif not others and not result.model.is_softmax:
        interval = " (95%: {} to {})".format(*map(amount, bounds[at])) if at in bounds else ""
        change = ("+" if coef[0, at] > 0 else "") + amount(coef[0, at])
        yield f"{change} {_per(result, result.fit.names[at])}{interval}."
    elif others:
        yield f"{len(each.terms):,} terms{' together' * (len(each.names) > 1)}."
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
