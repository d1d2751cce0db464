"""Learn a text column's levels from its spellings, or the classes of a text target.

At prediction, recover the level of a cell whose spelling was lost in a typed column.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...costs import Cost
from ...errors import InputError, option
from ...families import family_of
from ...support.limits import LIMITS
from ...support.parallel import Item
from ...support.tensors import Floats
from ...support.text import listed, quoted
from ..cells.columns import Columns
from ..cells.values import Labels, as_text, is_numeric, plain_array, plain_numbers, read_labels
from ..options import Recipe
from ..table import SPREADSHEET_ERRORS, BatchCache, Table, quote_cell, tidy
from .features import (
    MISSING,
    PANDAS_NULLS,
    Categorical,
    SelectedColumn,
    case_is_careless,
    case_may_matter,
    level_key,
    zeros_may_matter,
)

MAX_LEVELS = 2000

BOOLEANS = ["false", "true"]
MISSING_LABELS = (PANDAS_NULLS - {"None"}) | {"?"}  # None is as likely to be an outcome


class LevelSums(NamedTuple):
    """These are the counts and sums over the rows that have one spelling."""

    rows: int = 0  # in the whole table, so that a holdout or dropped rows decide nothing
    used: int = 0  # the training rows, over which the rest are sums
    weight: float = 0.0
    target: float = 0.0
    squares: float = 0.0  # of the target

    def plus(self, other: "LevelSums") -> "LevelSums":
        return LevelSums(*map(add, self, other))


def learn_levels(
    column: SelectedColumn, spellings: Mapping[str, LevelSums], choice: str | None, reference: bool
) -> tuple[Categorical | None, list[str]]:
    """Return the feature and its notices. `choice` is the user's: to keep or merge spellings."""
    name = column.name
    declared = column.profile.declared
    alike = by_level_key(column, spellings)
    if notices := id_notices(column, alike):
        return None, notices

    weights = dict[str, float]()
    rows = dict[str, int]()
    merged = []
    verbatim = declared is not None or choice == "keep"
    careless = any(case_is_careless(group) for group in alike.values() if len(group) > 1)
    for group in alike.values():
        apart = len(group) > 1 and _are_distinct(column, group, choice, careless)
        verbatim |= apart
        separate = [{text: count} for text, count in group.items()] if apart else [group]
        for level in separate:
            if any(count.used for count in level.values()):
                commonest = min(level, key=lambda text: (-level[text].used, text))
                weights[commonest] = sum(count.weight for count in level.values())
                rows[commonest] = sum(count.used for count in level.values())
                if len(level) > 1:
                    merged.append(" and ".join(map(quote_cell, sorted(level))))
    if merged and choice is None:
        keep = option("spellings", "keep")
        some = listed(sorted(merged), 3)
        notices.append(f"Each of these is one level of {name!r}, unless you give {keep}: {some}.")
    has_uncounted = len(spellings) > LIMITS.counted_spellings
    if has_uncounted or len(weights) > MAX_LEVELS:
        or_more = " or more" if has_uncounted else ""
        raise InputError(
            f"{column.source}, column {name!r}: {len(weights):,} levels{or_more}, "
            f"and the limit is {MAX_LEVELS:,}. Group the rare ones, or leave it out with "
            f"{option('drop')}."
        )
    if len(weights) == 1 and reference:
        return None, [*notices, f"Left out {name!r}: it is the same in every row used."]
    numeric = [level for level in weights if re.match(r"(?i)\W*\d|[a-z]{3}-\d\d$", level)]
    if len(numeric) > max(len(weights) / 2, 4) and not column.is_code and declared is None:
        notices.append(
            f"{name!r} is fitted as {len(weights):,} levels, like {quote_cell(min(numeric))}. "
            "If it holds numbers, write them in one unit, with no words; or dates as 2024-01-31."
        )
    kept = sorted(weights.keys() & (PANDAS_NULLS - {"None"}))
    if column.missing == "drop" and kept:
        notices.append(
            f"{quote_cell(kept[0])} is a level of {name!r}, so its rows are kept. If it marks "
            f"a gap, give {option('na', f'{name}={kept[0]}')}."
        )
    place = {level: at for at, level in enumerate([*(declared or ()), MISSING])}
    order = place.__getitem__ if weights.keys() <= place.keys() else _level_order
    levels = sorted(weights, key=order)
    total = sum(weights.values())
    shares = [weights[level] / total for level in levels]
    counts = [rows[level] for level in levels]
    return Categorical(name, levels, shares, reference, verbatim, counts, column.missing), notices


def id_notices(column: SelectedColumn, alike: dict[str, dict[str, LevelSums]]) -> list[str]:
    """Return the notice that a column is left out as an id, if it is one. It quotes no cell."""
    if column.asked_for or column.profile.declared is not None or not _is_an_id(alike):
        return []
    return [
        f"Left out {column.name!r}: its text is nearly unique per row. If it holds numbers, write "
        f"them in one unit; if it holds levels, give it to {option('categorical')}."
    ]


def by_level_key(
    column: SelectedColumn, spellings: Mapping[str, LevelSums]
) -> dict[str, dict[str, LevelSums]]:
    """Group the spellings that may be one level."""
    alike = defaultdict[str, dict[str, LevelSums]](dict)
    for spelling, count in spellings.items():
        text = tidy(spelling) if column.profile.declared is None else spelling
        if not text or (column.missing and column.is_missing(text)):
            text = MISSING
        group = alike[level_key(text)]
        group[text] = count.plus(group.get(text, LevelSums()))
    return alike


def with_reference(feature: Categorical, reference: str | None) -> Categorical:
    """Return the feature with its reference level moved to the front."""
    if reference is None:
        return feature
    first = feature.position(reference)
    if first < 0:
        raise InputError(
            f"{feature.name!r} has no level {reference!r} in the rows used. Choose the reference "
            f"from {quoted(feature.levels)}."
        )

    def moved(values: Sequence[Item]) -> list[Item]:
        return [values[first], *values[:first], *values[first + 1 :]]

    levels = moved(feature.levels)
    shares = moved(feature.shares)
    counts = moved(feature.counts)
    return replace(feature, levels=levels, shares=shares, counts=counts)


def _is_an_id(alike: Mapping[str, Mapping[str, LevelSums]]) -> bool:
    """Return whether nearly every row has its own value, and those that repeat are no groups."""
    filled = [
        reduce(LevelSums.plus, group.values()) for key, group in alike.items() if key != MISSING
    ]
    sizes = Counter(count.rows for count in filled)
    rows = sum(count.rows for count in filled)
    if len(filled) <= max(20, rows / 2):
        return 2 < len(alike) == rows == len(filled)
    a_panel = any(groups >= sizes[1] for size, groups in sizes.items() if size > 1)
    return not (a_panel or (sizes[1] < rows / 2 and _targets_agree(filled)))


def _targets_agree(groups: list[LevelSums]) -> bool:
    """Return whether a one-way F test finds the target more alike within groups than by chance."""
    from scipy.special import betainc

    _, used, _, target, squares = np.array(
        [count for count in groups if count.used] or [LevelSums()]
    ).T
    with np.errstate(all="ignore"):
        within = squares.sum() - (target**2 / used).sum()
        share = np.clip(within / (squares.sum() - target.sum() ** 2 / used.sum()), 0, 1)
    p = betainc((used.sum() - len(used)) / 2, (len(used) - 1) / 2, share)
    return bool(p < 0.01 and used.sum() > len(used))


def _are_distinct(
    column: SelectedColumn, group: Mapping[str, LevelSums], choice: str | None, careless: bool
) -> bool:
    """Return whether spellings that differ only in case or leading zeros are separate levels.

    In a column whose case is `careless` elsewhere, so is that of a phrase.
    """
    if choice:
        return choice == "keep"
    if column.profile.declared is not None:
        return True
    by_case = case_may_matter(group)
    if by_case and column.is_code:
        return True
    by_case &= not (careless and " " in min(group))
    rows = sorted(count.rows for count in group.values())
    one_row_differs = sum(rows[:-1]) == 1 and rows[-1] > 1
    is_a_typo = one_row_differs and (not by_case or len(min(group)) == 1)
    if (by_case or zeros_may_matter(group)) and not is_a_typo:
        spelled = listed(list(map(quote_cell, sorted(group))))
        how = "case" if by_case else "zeros"
        raise InputError(
            f"{column.source}, column {column.name!r}: {spelled} differ only in {how}, "
            f"and could be distinct codes. Give {option('spellings', 'keep')} for a level each, or "
            f"{option('spellings', 'merge')} for one level."
        )
    return False


def _level_order(level: str) -> tuple[int, float, str, str]:
    """Return a key that sorts numbers by value, then words, then the missing level."""
    key = level_key(level)
    if re.fullmatch(r"-?\d+(\.\d+)?", key):
        return 0, float(key), key, level
    return (2 if key == MISSING else 1), 0.0, key, level


def learn_classes(
    table: Table, columns: Columns, name: str, recipe: Recipe, cost: Cost
) -> tuple[Categorical, list[str]]:
    """Return a text target's classes, in the order in which they are numbered, and the notices.

    Under any cost but a classifier's, the only text that a target may have is true and false.
    """
    counts = _spellings(table, columns, name)
    family = family_of(cost)
    if set(map(level_key, counts)) <= set(BOOLEANS) and not family.is_classifier:
        notice = f"{name!r} counts true as 1 and false as 0."
        return Categorical(name, BOOLEANS, [0.5, 0.5], False), [notice]
    if not family.is_classifier:
        kind = "logistic" if len(set(map(level_key, counts))) == 2 else "softmax"
        raise InputError(
            f"{table.source}: the target {name!r} must be numbers, but it holds text, such as "
            f"{quote_cell(next(iter(counts)))}. If those are classes, give {option('cost', kind)}. "
            "Otherwise choose a column of numbers, or code this one as numbers."
        )
    if len(counts) > MAX_LEVELS:
        raise InputError(
            f"{table.source}: the target {name!r} has over {MAX_LEVELS:,} classes. Group them, or "
            "choose another target."
        )
    column = SelectedColumn(table.source, name, columns.profiles[name], None, True, False)
    spellings = {spelling: LevelSums(rows, rows, rows) for spelling, rows in counts.items()}
    found, notices = learn_levels(column, spellings, recipe.spellings, reference=False)
    assert found
    family.require_classes(found.levels)
    return found, notices


def class_indices(classes: Categorical, labels: Labels) -> Floats:
    """Return the index of each row's class, or NaN where the target is missing."""
    return np.where(labels.where(is_missing_label), np.nan, classes.positions(labels))


def _spellings(table: Table, columns: Columns, name: str) -> Counter[str]:
    counts = Counter[str]()
    for batch in columns.batches:
        if len(counts) <= MAX_LEVELS:
            spellings, indices = read_labels(batch.cells[name])
            found = zip(spellings, np.bincount(indices).tolist(), strict=False)
            counts.update({text: rows for text, rows in found if not is_missing_label(text)})
    return table.ranks.merge(counts)


def is_missing_label(spelling: str) -> bool:
    return (
        level_key(spelling) == MISSING
        or spelling.strip() in MISSING_LABELS
        or bool(re.fullmatch(SPREADSHEET_ERRORS, spelling.strip(), re.I))
    )


@dataclass
class LostSpellings:
    """This maps typed cells back to the levels that they were read from.

    pandas.read_csv turns the level None into a null, and the level 3.10 into the number 3.1.
    """

    null: str = ""  # the level that a null stands for
    numbers: dict[str, str] = field(default_factory=dict)  # and those that numbers stand for
    notices: Sequence[str] = ()

    def labels(self, column: pa.ChunkedArray) -> Labels:
        spellings, indices = read_labels(column, self.null)
        known = self.numbers if self.numbers and is_numeric(plain_array(column)) else {}
        return Labels([known.get(spelling, spelling) for spelling in spellings], indices)


def recover_spellings(
    feature: Categorical, name: str, table: Table, batches: BatchCache
) -> LostSpellings:
    """Work out which levels the nulls and numbers stand for, and refuse an ambiguous cell."""

    def only(levels: list[str], what: str, row: int, advice: str) -> str:
        if len(levels) > 1:
            choices = listed(
                ["blank" if level == MISSING else quote_cell(level) for level in levels]
            )
            cause = f"{what} could be any of the fitted levels {choices}"
            raise table.error(row, name, f"{cause}. Pass the file, or {advice}.")
        return levels[0]

    by_number = _by_number(feature.levels)
    found = LostSpellings()
    first_null = None
    spelled_out = False
    nulled = [level for level in feature.levels if level in PANDAS_NULLS and table.from_pandas]
    if not nulled and not by_number:
        return found
    for start, batch in batches:
        cells = plain_array(batch[name])
        spellings, indices = read_labels(batch[name])
        spelled_out |= not PANDAS_NULLS.isdisjoint(spellings)
        if first_null is None:
            nulls = cells.is_null(nan_is_null=True)
            if pc.any(nulls).as_py():
                first_null = start + int(np.argmax(nulls))
        for at, number in enumerate(spellings if is_numeric(cells) else ()):
            if number in by_number:
                row = start + int(np.argmax(indices == at))
                found.numbers[number] = only(
                    by_number[number], number, row, "read the column as text"
                )

    if nulled and first_null is not None and not spelled_out:
        advice = "read it with keep_default_na=False, so that a blank is '' and text stays text"
        levels = [*nulled, MISSING] if MISSING in feature.levels else nulled
        found.null = only(levels, "a null, as pandas reads such cells,", first_null, advice)
        found.notices = [f"Took the nulls in {name!r} for the level {found.null!r}."]
    return found


def _by_number(levels: list[str]) -> dict[str, list[str]]:
    """Return the levels that are numbers under their typed spelling, where that is not enough."""
    alike = defaultdict[str, list[str]](list)
    for level in levels:
        number = plain_numbers(pa.array([level])) if level[-1].isdigit() else None
        if number:
            alike[as_text(number)[0].as_py()].append(level)
    return {number: found for number, found in alike.items() if found != [number]}
