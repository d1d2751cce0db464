"""Learn the encoding from the training rows: levels, their shares, and means to fill gaps with."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
import pyarrow as pa

from ..arrays import Floats
from ..errors import InputError, listed
from .dates import read_dates
from .features import MISSING, Categorical, Feature, Numeric, level_key, level_order
from .powers import centre_for, with_means
from .selection import Selection, Split, refuse_too_wide
from .table import shown, tidy

MAX_LEVELS = 2000
MAX_SPELLINGS = 100_000  # counted per column; text that has more is taken to be unique per row


@dataclass
class Tally:
    """Sums over the training rows, and a count of the rest."""

    used: int = 0
    held_out: int = 0
    dropped: int = 0
    weightless: int = 0
    weight: float = 0.0
    target_sum: float = 0.0  # Σ v y
    missing: Counter[str] = field(default_factory=Counter)  # among the dropped rows
    filled: Counter[str] = field(default_factory=Counter)  # among the training rows
    sums: dict[str, Floats] = field(default_factory=dict)  # Σ v and Σ v x
    values: dict[str, set[float]] = field(default_factory=dict)  # the ends, and one per power
    spellings: dict[str, dict[str, tuple[int, float]]] = field(default_factory=dict)  # rows, weight

    def add(self, split: Split, selection: Selection) -> None:
        sample, recipe = split.training, selection.recipe
        self.used += len(sample.y)
        self.held_out += len(split.held_out.y)
        self.dropped += split.dropped
        self.weightless += split.weightless
        self.weight += float(sample.weights.sum())
        self.target_sum += float((sample.weights * sample.y).sum())
        self.missing += split.missing
        if recipe.missing == "fill" or recipe.degree > 1:
            for name, column in sample.numbers.items():
                known = ~np.isnan(column)
                values, weights = column[known], sample.weights[known]
                self.filled[name] += len(column) - len(values)
                with np.errstate(over="ignore", invalid="ignore"):
                    sums = np.array([weights.sum(), weights @ values])
                self.sums[name] = self.sums.get(name, 0) + sums
                distinct = self.values.setdefault(name, set())
                if len(distinct) <= recipe.degree:
                    distinct.update(np.unique(values)[: recipe.degree + 1].tolist())
                distinct.update([float(values.min()), float(values.max())] if len(values) else [])
        for name, (spellings, indices) in sample.labels.items():
            seen = self.spellings.setdefault(name, {})
            if len(seen) <= MAX_SPELLINGS:
                rows, totals = np.bincount(indices), np.bincount(indices, sample.weights)
                for at in np.flatnonzero(rows)[: MAX_SPELLINGS + 1].tolist():
                    self._count(name, spellings[at], int(rows[at]), float(totals[at]))

    def merge(self, other: "Tally") -> "Tally":
        """This tally with another rank's."""
        merged = Tally(
            used=self.used + other.used,
            held_out=self.held_out + other.held_out,
            dropped=self.dropped + other.dropped,
            weightless=self.weightless + other.weightless,
            weight=self.weight + other.weight,
            target_sum=self.target_sum + other.target_sum,
            missing=self.missing + other.missing,
            filled=self.filled + other.filled,
        )
        for tally in (self, other):
            for name, sums in tally.sums.items():
                merged.sums[name] = merged.sums.get(name, 0) + sums
                merged.values[name] = merged.values.get(name, set()) | tally.values[name]
            for name, spellings in tally.spellings.items():
                merged.spellings.setdefault(name, {})
                for spelling, (rows, weight) in spellings.items():
                    merged._count(name, spelling, rows, weight)
        return merged

    def _count(self, name: str, spelling: str, rows: int, weight: float) -> None:
        earlier_rows, earlier_weight = self.spellings[name].get(spelling, (0, 0.0))
        self.spellings[name][spelling] = earlier_rows + rows, earlier_weight + weight


def learn(selection: Selection, splits: Iterable[Split]) -> tuple[list[Feature], Tally]:
    tally, recipe, source = Tally(), selection.recipe, selection.columns.table.source
    for split in splits:
        tally.add(split, selection)
    tally = reduce(Tally.merge, selection.columns.ranks.gather(tally))
    _require_rows(tally, selection)

    found: dict[str, Feature] = {}
    for name in selection.text:
        if levels := _categorical(
            name, tally, selection, reference=recipe.intercept or bool(found)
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
    refuse_too_wide(len(terms), source, f"Use --drop or --features; the widest are {largest}")
    if not terms:
        raise InputError(
            f"{source} has no usable column besides the target. "
            + " ".join(
                [*selection.columns.notices, "Add a feature, or check --features and --drop."]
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
            f"values, in {counts}. Give --missing fill to fill features with their means, "
            "--drop those columns, or --missing drop to accept the loss."
        )
    if not present:
        raise InputError(f"All weights in {selection.weights!r} are zero. Make some positive.")
    if not tally.used or (recipe.holdout and not tally.held_out):
        raise InputError(
            f"--holdout {recipe.holdout:g} leaves {tally.used:,} rows to fit and "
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
    degree, least, most = (
        selection.recipe.degree if len(values) > 2 else 1,
        min(values),
        max(values),
    )
    if not (abs(mean) < 1e300 and max(-least, most) < 1e300 ** (1 / degree)):
        raise InputError(f"Powers of {name!r} overflow. Lower --degree, or use larger units.")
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


def _categorical(
    name: str, tally: Tally, selection: Selection, reference: bool
) -> Categorical | None:
    notices, spellings = selection.columns.notices, tally.spellings[name]
    rows, weight = defaultdict[str, Counter[str]](Counter), defaultdict[str, float](float)
    for spelling, (count, total) in spellings.items():
        key = level_key(spelling)
        rows[key][tidy(spelling) or MISSING] += count
        weight[key] += total

    filled, distinct = (
        tally.used - rows.get(MISSING, Counter()).total(),
        len(rows.keys() - {MISSING}),
    )
    unique = (distinct > 20 and distinct > filled / 2) or 2 < distinct == tally.used
    if (unique or len(spellings) > MAX_SPELLINGS) and name not in selection.named + selection.codes:
        example = min(rows[min(rows.keys() - {MISSING})])
        notices.append(
            f"Left out {name!r}: its text is nearly unique per row, like {shown(example)}. "
            "If it holds numbers, remove any units; if it holds levels, give it to --categorical."
        )
        return None
    if len(rows) > MAX_LEVELS:
        raise InputError(
            f"{selection.columns.table.source}, column {name!r}: {len(rows):,} levels"
            f"{' or more' * (len(spellings) > MAX_SPELLINGS)}, and the limit is {MAX_LEVELS:,}. "
            "Group the rare ones, or leave it out with --drop."
        )
    if len(rows) == 1 and reference:
        notices.append(f"Left out {name!r}: it is the same in every row used.")
        return None
    numeric = [key for key in rows if re.match(r"\W*\d|[a-z]{3}-\d\d$", key)]
    if len(numeric) > max(len(rows) / 2, 4) and name not in selection.codes:
        notices.append(
            f"{name!r} is fitted as {len(rows):,} levels, like {shown(min(rows[min(numeric)]))}. "
            "If it holds numbers or dates, remove the other text or write the dates as 2024-01-31."
        )
    keys, total = sorted(rows, key=level_order), sum(weight.values())
    levels = [min(rows[key].items(), key=lambda item: (-item[1], item[0]))[0] for key in keys]
    return Categorical(name, levels, [weight[key] / total for key in keys], reference)
