"""Learn the features from the training rows: levels, centres, knots, and means to fill gaps."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import cast

import numpy as np
import pyarrow as pa

from ...errors import InputError, option
from ...support.tensors import Floats
from ...support.text import listed
from ..cells.profile import DATE_KINDS, Cell
from ..cells.values import Style, read_dates
from ..formula.expressions import Formula, SplineBasis, Variable
from ..options import Recipe
from ..table import quote_cell
from .features import Categorical, Factor, Feature, Input, Numeric, Product, SelectedColumn, Spline
from .levels import learn_levels, with_reference
from .selection import Selection, refuse_too_wide
from .splits import Splits, ValueBatch
from .tally import LazyTally, Tally

_Part = dict[Variable, bool]  # for each of its text columns, whether that has a reference level

LEAST_SHARE = 1e-10  # of the top power that is not in the lower ones: six digits survive rounding


def learn_features(
    selection: Selection, recipe: Recipe, lazy_tally: LazyTally
) -> tuple[list[Feature], list[str]]:
    """Return the features in the formula's order, and the notices on them."""
    formula = selection.formula
    tally = lazy_tally.tally if _has_to_learn(selection, recipe) else Tally()
    found = dict[Variable, Factor]()
    notices = []
    for column in selection.levels:
        counts = tally.spellings[column.name]
        reference = recipe.intercept or bool(found)
        levels, column_notices = learn_levels(column, counts, recipe.spellings, reference)
        if levels:
            first = formula.references.get(column.name)
            found[Variable.of(column.name, as_levels=True)] = with_reference(levels, first)
        notices += column_notices
    has_constant = recipe.intercept or bool(found)  # a full set of levels is one too
    numeric = dict[Variable, Numeric]()
    for variable in (variable for variable in formula.variables if not variable.as_levels):
        if not tally.sums.get(variable.name, np.ones(2))[0]:
            notices.append(f"Left out {variable.name!r}: it has no values in the rows used.")
            continue
        own = _numeric(variable.name, tally, recipe, has_constant)
        earlier = [*found, *numeric] if own.indicator else []
        if any(_same_gaps(variable, other, tally) for other in earlier):
            own = replace(own, indicator=False)
        if variable.basis:
            found[variable] = _spline(own, variable.basis, lazy_tally.splits)
        else:
            numeric[variable] = own
    if recipe.missing == "fill" and recipe.degree > 1:
        numeric = dict(
            zip(numeric, _with_power_means([*numeric.values()], lazy_tally.splits), strict=True)
        )
    return _code_interactions(formula, found | numeric, recipe.intercept), notices


def learn_inputs(columns: Iterable[SelectedColumn]) -> tuple[list[Input], list[str]]:
    """Return how each column of numbers or dates is written, and the notices on them."""
    inputs = []
    notices = []
    for column in columns:
        name = column.name
        found = column.profile
        kind, style, _, gaps = cast(Style, column.style)
        if kind == "date":
            text = cast(Cell, found.earliest(DATE_KINDS)).text
            days = read_dates(pa.array([text.strip()]), style or "day-first")[0]
            reading = (
                f" ({quote_cell(text)} is {np.datetime64(int(days // 1), 'D')})" if style else ""
            )
            notices.append(f"{name!r} holds dates{reading}, and counts as days since 1970-01-01.")
        elif style is None and not all(value.is_integer() for value in map(float, found.numbers)):
            style = "point"  # stored numbers, which any program writes that way
        inputs.append(Input(name, kind, style, found.unit, found.extremes.without(gaps).bounds))
    return inputs, notices


def require_terms(
    features: list[Feature], source: str, notices: Sequence[str], may_be_none: bool
) -> list[str]:
    """Return the terms' names, or raise if there are too many, none, or two of one name."""
    widest = sorted(features, key=lambda feature: -feature.width)[:3]
    largest = listed([f"{feature.name!r} ({feature.width:,})" for feature in widest])
    drop = option("drop")
    choose = option("features")
    width = sum(f.width for f in features)
    refuse_too_wide(width, source, f"Use {drop} or {choose}; the widest are {largest}")
    terms = [term for feature in features for term in feature.terms]
    for term, count in Counter(terms).most_common(1):
        if count > 1:
            raise InputError(f"{source}: two terms would be named {term!r}. Rename that column.")
    if not terms and not may_be_none:
        advice = " ".join([*notices, f"Add a feature, or check {choose} and {drop}."])
        raise InputError(f"{source} has no usable column besides the target. {advice}")
    return terms


def _has_to_learn(selection: Selection, recipe: Recipe) -> bool:
    """Return whether the encoding needs a pass over the rows.

    Plain numbers are their own terms, so their rows can be counted while they are fitted.
    """
    learned = any(variable.as_levels or variable.basis for variable in selection.formula.variables)
    return learned or recipe.missing == "fill" or recipe.degree > 1


def _same_gaps(one: Variable, other: Variable, tally: Tally) -> bool:
    """Return whether two variables lack the same rows, as x and log(x) do. One term marks both."""
    nested = set(one.columns) <= set(other.columns) or set(other.columns) <= set(one.columns)
    return nested and not other.as_levels and tally.filled[one.name] == tally.filled[other.name]


def _numeric(name: str, tally: Tally, recipe: Recipe, has_constant: bool) -> Numeric:
    """Learn a numeric variable's degree, centre and fill.

    Only beside a constant term do powers about any centre give the same curves.
    """
    weight, total = tally.sums.get(name, np.ones(2))
    mean = float(total / weight)
    values = tally.values.get(name, {0.0})
    # The powers of a column with two values, such as a flag, would only repeat it.
    degree = recipe.degree if len(values) > 2 else 1
    least = min(values)
    most = max(values)
    if not (abs(mean) < 1e300 and max(-least, most) < 1e300 ** (1 / degree)):
        raise InputError(
            f"Powers of {name!r} overflow. Give a lower {option('degree')}, or use larger units."
        )
    centre = _centre_of_powers(least, most, mean, degree) if has_constant else 0.0
    fill = [mean] if recipe.missing == "fill" else None
    return Numeric(name, degree, fill, tally.filled[name] > 0, centre)


def _centre_of_powers(least: float, most: float, mean: float, degree: int) -> float:
    """Return zero, or a round number near the mean if powers about zero would lose the curve.

    The share that is compared with LEAST_SHARE is Chebyshev's bound.
    """
    if degree == 1 or 2 * ((most - least) / 4 / max(-least, most)) ** degree >= LEAST_SHARE:
        return 0.0
    return round(mean, 1 - math.floor(math.log10(most - least)))


def _with_power_means(features: list[Numeric], splits: Splits) -> list[Numeric]:
    """Give each feature the means of its powers to fill gaps with, once its centre is known."""

    def sums(feature: Numeric, batch: ValueBatch) -> Floats:
        known = ~np.isnan(batch.numbers[feature.name])
        terms = np.ones((int(known.sum()), feature.degree + 1))
        replace(feature, fill=None).encode(batch.numbers[feature.name][known], terms[:, 1:])
        return batch.weights[known] @ terms

    totals = splits.total(tuple(sums(f, split.training) for f in features) for split in splits)
    return [replace(f, fill=(t[1:] / t[0]).tolist()) for f, t in zip(features, totals, strict=True)]


def _spline(plain: Numeric, basis: SplineBasis, splits: Splits) -> Spline:
    """Place a spline's knots. One at either end is left out, as it would add a dependent term."""
    name = plain.name
    order = splits.ordered(lambda batch: batch.numbers[plain.name])
    count = basis.knots if isinstance(basis.knots, int) else 0
    given = () if isinstance(basis.knots, int) else basis.knots
    least, *inner, most = order.at(np.linspace(0, order.count - 1, count + 2)).tolist()
    if least == most or not all(least < knot < most for knot in given):
        raise InputError(
            f"{name} has values from {least:g} to {most:g} in the rows used. A spline needs them "
            "to vary, and its knots to lie between them."
        )
    knots = [least, *(knot for knot in given or inner if least < knot < most), most]
    return Spline(name, knots, basis.degree, plain.fill[0] if plain.fill else None, plain.indicator)


def _code_interactions(
    formula: Formula, factors: dict[Variable, Factor], intercept: bool
) -> list[Feature]:
    """Choose which text columns of each interaction go without their reference level.

    An interaction spans a part for each subset of its text columns. It gets terms only for the
    parts that no earlier one has spanned, so that the formula itself makes no dependent columns. A
    variable that is not among the factors has been left out.
    """
    spanned: set[frozenset[Variable]] = {frozenset()} if intercept else set()
    features: list[Feature] = []
    for interaction in formula.interactions:
        present = [variable for variable in interaction if variable in factors]
        if not present:
            continue
        text = [variable for variable in present if variable.has_levels]
        numbers = frozenset(present) - set(text)
        parts = list[_Part]()
        for subset in _subsets(text):
            if numbers.union(subset) not in spanned:
                spanned.add(numbers.union(subset))
                _add_part(parts, dict.fromkeys(subset, True))
        for part in parts:
            own = [
                _with_coding(factors[v], part.get(v)) for v in present if v in part or v in numbers
            ]
            features.append(own[0] if len(own) == 1 else Product(own))
    return [feature for feature in features if feature.width]


def _subsets(text: list[Variable]) -> Iterator[tuple[Variable, ...]]:
    for size in range(len(text) + 1):
        yield from combinations(text, size)


def _add_part(parts: list[_Part], new: _Part) -> None:
    """Add a part, merging it with an earlier one where possible.

    A part, and the same with the contrasts of one more column, are that with all its levels.
    """
    for part in parts:
        more = [variable for variable in new if variable not in part]
        if len(more) == 1 and new == part | {more[0]: True}:
            parts.remove(part)
            return _add_part(parts, part | {more[0]: False})
    parts.append(new)


def _with_coding(factor: Factor, reference: bool | None) -> Factor:
    """Return the factor with or without a reference level. For a plain number, pass None."""
    if isinstance(factor, Categorical):
        return replace(factor, reference=bool(reference))
    return replace(factor, complement=reference is False) if isinstance(factor, Numeric) else factor
