"""Learn the encoding from the training rows: levels, their shares, and means to fill gaps with."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce

import numpy as np
import pyarrow as pa

from ...errors import InputError
from ...support.options import option
from ...support.text import listed
from ..cells.dates import read_dates
from ..read.table import shown
from .features import Feature, Numeric
from .levels import learn_levels
from .powers import centre_for, with_means
from .selection import Selection, Split, refuse_too_wide
from .tally import Tally


def learn(selection: Selection, splits: Iterable[Split]) -> tuple[list[Feature], Tally]:
    tally, recipe, source = Tally(), selection.recipe, selection.columns.table.source
    for split in splits:
        tally.add(split, selection)
    tally = reduce(Tally.merge, selection.columns.ranks.gather(tally))
    _require_rows(tally, selection)

    found: dict[str, Feature] = {}
    for name in selection.text:
        if levels := learn_levels(
            name, tally.spellings[name], selection, reference=recipe.intercept or bool(found)
        ):
            found[name] = levels
    has_constant = recipe.intercept or bool(found)
    numeric = (
        _numeric(n, tally, selection, has_constant)
        for n in selection.features
        if n not in selection.text
    )
    numbers = {feature.name: feature for feature in numeric if feature}
    if recipe.missing == "fill" and recipe.degree > 1:
        numbers = with_means(list(numbers.values()), splits, selection.columns.ranks)
    found |= numbers
    features = [found[name] for name in selection.features if name in found]

    terms = [term for feature in features for term in feature.terms]
    widest = sorted(features, key=lambda feature: -len(feature.terms))[:3]
    largest = listed([f"{feature.name!r} ({len(feature.terms):,})" for feature in widest])
    refuse_too_wide(
        len(terms),
        source,
        f"Use {option('drop')} or {option('features')}; the widest are {largest}",
    )
    if not terms:
        raise InputError(
            f"{source} has no usable column besides the target. "
            + " ".join(
                [
                    *selection.columns.notices,
                    f"Add a feature, or check {option('features')} and {option('drop')}.",
                ]
            )
        )
    for term, count in Counter(terms).most_common(1):
        if count > 1:
            raise InputError(f"{source}: two terms would be named {term!r}. Rename that column.")
    return features, tally


def _require_rows(tally: Tally, selection: Selection) -> None:
    recipe, columns = selection.recipe, selection.columns
    lost, present = tally.dropped - tally.weightless, columns.rows - tally.weightless
    if lost and (lost == present or (lost > present / 2 and recipe.missing is None)):
        counts = listed([f"{name!r} ({count:,})" for name, count in tally.missing.most_common()])
        raise InputError(
            f"{columns.table.source}: {lost:,} of {present:,} rows would be dropped for missing "
            f"values, in {counts}. Give {option('missing', 'fill')} to fill features with their "
            f"means, leave those columns out with {option('drop')}, or give "
            f"{option('missing', 'drop')} to accept the loss."
        )
    if not present:
        raise InputError(f"All weights in {selection.weights!r} are zero. Make some positive.")
    if not tally.used or (recipe.holdout and not tally.held_out):
        raise InputError(
            f"{option('holdout', recipe.holdout)} leaves {tally.used:,} rows to fit and "
            f"{tally.held_out:,} to test on. Choose a share that leaves some for both."
        )


def _numeric(name: str, tally: Tally, selection: Selection, has_constant: bool) -> Numeric | None:
    """Only beside a constant term do powers about any centre give the same curves."""
    (kind, style), found = selection.styles[name], selection.columns.profiles[name]
    sums, notices = tally.sums.get(name, np.ones(2)), selection.columns.notices
    if not sums[0]:
        notices.append(f"Left out {name!r}: it has no values in the rows used.")
        return None
    mean, values = float(sums[1] / sums[0]), tally.values.get(name, {0.0})
    # The powers of a column with two values, such as a flag, would only repeat it.
    degree = selection.recipe.degree if len(values) > 2 else 1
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
    fill = [mean] if selection.recipe.missing == "fill" else None
    return Numeric(name, kind, style, found.unit, degree, fill, tally.filled[name] > 0, centre)
