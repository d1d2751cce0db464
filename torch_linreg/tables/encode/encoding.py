"""Learn the encoding from the training rows: levels, their shares, and means to fill gaps with."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...support.options import option
from ...support.text import listed
from ..cells.dates import read_dates
from ..cells.values import Style
from ..options import Recipe
from ..read.table import shown
from .counting import Counting
from .features import Candidate, Feature, Numeric
from .levels import learn_levels
from .powers import centre_for, with_means
from .selection import Selection, refuse_too_wide
from .tally import Tally


def learn_features(
    selection: Selection, recipe: Recipe, counting: Counting
) -> tuple[list[Feature], list[str]]:
    """In the table's order, and their notices."""
    tally = counting.tally if _has_to_learn(selection, recipe) else Tally()
    found, numeric, notices = dict[str, Feature](), [], []
    for column in (column for column in selection.candidates if not column.style):
        counts, reference = tally.spellings[column.name], recipe.intercept or bool(found)
        levels, said = learn_levels(column, counts, recipe.spellings, reference)
        found |= {column.name: levels} if levels else {}
        notices += said
    has_constant = recipe.intercept or bool(found)  # a full set of levels is one too
    for column in selection.candidates:
        if column.style:
            feature, said = _numeric(column, column.style, tally, recipe, has_constant)
            numeric += [feature] if feature else []
            notices += said
    if recipe.missing == "fill" and recipe.degree > 1:
        numeric = with_means(numeric, counting.splits)
    found |= {feature.name: feature for feature in numeric}
    return [found[column.name] for column in selection.candidates if column.name in found], notices


def _has_to_learn(selection: Selection, recipe: Recipe) -> bool:
    """Plain numbers are their own terms, so their rows can be counted while they are fitted."""
    text = any(not column.style for column in selection.candidates)
    return text or recipe.missing == "fill" or recipe.degree > 1


def require_terms(features: list[Feature], source: str, notices: Sequence[str]) -> list[str]:
    terms = [term for feature in features for term in feature.terms]
    widest = sorted(features, key=lambda feature: -len(feature.terms))[:3]
    largest = listed([f"{feature.name!r} ({len(feature.terms):,})" for feature in widest])
    drop, choose = option("drop"), option("features")
    refuse_too_wide(len(terms), source, f"Use {drop} or {choose}; the widest are {largest}")
    if not terms:
        advice = " ".join([*notices, f"Add a feature, or check {choose} and {drop}."])
        raise InputError(f"{source} has no usable column besides the target. {advice}")
    for term, count in Counter(terms).most_common(1):
        if count > 1:
            raise InputError(f"{source}: two terms would be named {term!r}. Rename that column.")
    return terms


def _numeric(
    column: Candidate, written: Style, tally: Tally, recipe: Recipe, has_constant: bool
) -> tuple[Numeric | None, list[str]]:
    """Only beside a constant term do powers about any centre give the same curves."""
    name, found, notices = column.name, column.profile, []
    kind, style = written.kind, written.name
    if not (sums := tally.sums.get(name, np.ones(2)))[0]:
        return None, [f"Left out {name!r}: it has no values in the rows used."]
    mean, values = float(sums[1] / sums[0]), tally.values.get(name, {0.0})
    # The powers of a column with two values, such as a flag, would only repeat it.
    degree = recipe.degree if len(values) > 2 else 1
    least, most = min(values), max(values)
    if not (abs(mean) < 1e300 and max(-least, most) < 1e300 ** (1 / degree)):
        raise InputError(
            f"Powers of {name!r} overflow. Give a lower {option('degree')}, or use larger units."
        )
    centre = centre_for(least, most, mean, degree) if has_constant else 0.0
    if kind == "date":
        text = min(found.first.values()).text
        days = read_dates(pa.array([text.strip()]), style or "day-first")[0]
        reading = f" ({shown(text)} is {np.datetime64(int(days // 1), 'D')})" if style else ""
        notices.append(f"{name!r} holds dates{reading}, and counts as days since 1970-01-01.")
    elif style is None and not all(value.is_integer() for value in map(float, found.numbers)):
        style = "point"  # stored numbers, which any program writes that way
    fill, gaps = [mean] if recipe.missing == "fill" else None, tally.filled[name] > 0
    return Numeric(name, kind, style, found.unit, degree, fill, gaps, centre), notices
