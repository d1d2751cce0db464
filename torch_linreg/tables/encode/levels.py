"""Learn a text column's levels from its spellings, or leave it out."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...support.options import option
from ...support.parallel import Item
from ...support.text import listed, quoted
from ..read.table import shown, tidy
from .features import Candidate, Categorical
from .spellings import (
    MISSING,
    NULLED,
    case_is_careless,
    case_may_matter,
    level_key,
    zeros_may_matter,
)

MAX_LEVELS = 2000
MAX_SPELLINGS = 100_000  # counted per column; any further ones are not


class Count(NamedTuple):
    rows: int = 0  # in the whole table, so that a holdout or dropped rows decide nothing
    used: int = 0  # the training rows, over which the rest are sums
    weight: float = 0.0
    target: float = 0.0
    squares: float = 0.0  # of the target

    def plus(self, other: "Count") -> "Count":
        return Count(*map(add, self, other))


def learn_levels(
    column: Candidate, spellings: Mapping[str, Count], choice: str | None, reference: bool
) -> tuple[Categorical | None, list[str]]:
    """The feature and its notices. `choice` is the user's: to keep or merge spellings."""
    name = column.name
    declared = column.profile.declared
    alike = by_level_key(column, spellings)
    if notices := on_an_id(column, alike):
        return None, notices

    weights = dict[str, float]()
    rows = dict[str, int]()
    merged = []
    verbatim = declared is not None or choice == "keep"
    careless = any(case_is_careless(group) for group in alike.values() if len(group) > 1)
    for group in alike.values():
        apart = len(group) > 1 and _are_distinct(column, group, choice, careless)
        verbatim |= apart
        for level in [{text: count} for text, count in group.items()] if apart else [group]:
            if any(count.used for count in level.values()):
                commonest = min(level, key=lambda text: (-level[text].used, text))
                weights[commonest] = sum(count.weight for count in level.values())
                rows[commonest] = sum(count.used for count in level.values())
                merged += [" and ".join(map(shown, sorted(level)))] * (len(level) > 1)
    if merged and choice is None:
        keep = option("spellings", "keep")
        some = listed(sorted(merged), 3)
        notices.append(f"Each of these is one level of {name!r}, unless you give {keep}: {some}.")
    if (uncounted := len(spellings) > MAX_SPELLINGS) or len(weights) > MAX_LEVELS:
        raise InputError(
            f"{column.source}, column {name!r}: {len(weights):,} levels{' or more' * uncounted}, "
            f"and the limit is {MAX_LEVELS:,}. Group the rare ones, or leave it out with "
            f"{option('drop')}."
        )
    if len(weights) == 1 and reference:
        return None, [*notices, f"Left out {name!r}: it is the same in every row used."]
    numeric = [level for level in weights if re.match(r"(?i)\W*\d|[a-z]{3}-\d\d$", level)]
    if len(numeric) > max(len(weights) / 2, 4) and not column.is_code and declared is None:
        notices.append(
            f"{name!r} is fitted as {len(weights):,} levels, like {shown(min(numeric))}. "
            "If it holds numbers, write them in one unit, with no words; or dates as 2024-01-31."
        )
    if column.missing == "drop" and (kept := sorted(weights.keys() & NULLED - {"None"})):
        notices.append(
            f"{shown(kept[0])} is a level of {name!r}, so its rows are kept. If it marks a gap, "
            f"give {option('na', f'{name}={kept[0]}')}."
        )
    place = {level: at for at, level in enumerate([*(declared or ()), MISSING])}
    order = place.__getitem__ if weights.keys() <= place.keys() else _level_order
    levels = sorted(weights, key=order)
    total = sum(weights.values())
    shares = [weights[level] / total for level in levels]
    counts = [rows[level] for level in levels]
    return Categorical(name, levels, shares, reference, verbatim, counts, column.missing), notices


def on_an_id(column: Candidate, alike: dict[str, dict[str, Count]]) -> list[str]:
    """Return the notice that a column is left out as an id, if it is one. It quotes no cell."""
    if column.asked_for or column.profile.declared is not None or not _is_an_id(alike):
        return []
    return [
        f"Left out {column.name!r}: its text is nearly unique per row. If it holds numbers, write "
        f"them in one unit; if it holds levels, give it to {option('categorical')}."
    ]


def by_level_key(column: Candidate, spellings: Mapping[str, Count]) -> dict[str, dict[str, Count]]:
    """Group the spellings that may be one level."""
    alike = defaultdict[str, dict[str, Count]](dict)
    for spelling, count in spellings.items():
        text = tidy(spelling) if column.profile.declared is None else spelling
        if not text or (column.missing and column.is_missing(text)):
            text = MISSING
        group = alike[level_key(text)]
        group[text] = count.plus(group.get(text, Count()))
    return alike


def led_by(feature: Categorical, reference: str | None) -> Categorical:
    if reference is None:
        return feature
    if (first := feature.position(reference)) < 0:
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


def _is_an_id(alike: Mapping[str, Mapping[str, Count]]) -> bool:
    """Nearly a value for each row, with no sign that those which repeat are groups."""
    filled = [reduce(Count.plus, group.values()) for key, group in alike.items() if key != MISSING]
    sizes = Counter(count.rows for count in filled)
    rows = sum(count.rows for count in filled)
    if len(filled) <= max(20, rows / 2):
        return 2 < len(alike) == rows == len(filled)
    a_panel = any(groups >= sizes[1] for size, groups in sizes.items() if size > 1)
    return not (a_panel or (sizes[1] < rows / 2 and _targets_agree(filled)))


def _targets_agree(groups: list[Count]) -> bool:
    """Whether the target is more alike within the groups than chance explains: a one-way F test."""
    from scipy.special import betainc

    _, used, _, target, squares = np.array([count for count in groups if count.used] or [Count()]).T
    with np.errstate(all="ignore"):
        within = squares.sum() - (target**2 / used).sum()
        share = np.clip(within / (squares.sum() - target.sum() ** 2 / used.sum()), 0, 1)
    p = betainc((used.sum() - len(used)) / 2, (len(used) - 1) / 2, share)
    return bool(p < 0.01 and used.sum() > len(used))


def _are_distinct(
    column: Candidate, group: Mapping[str, Count], choice: str | None, careless: bool
) -> bool:
    """Whether spellings that differ only in case or in leading zeros are levels of their own.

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
    a_slip = sum(rows[:-1]) == 1 < rows[-1] and (not by_case or len(min(group)) == 1)
    if (by_case or zeros_may_matter(group)) and not a_slip:
        spelled = listed(list(map(shown, sorted(group))))
        how = "case" if by_case else "zeros"
        raise InputError(
            f"{column.source}, column {column.name!r}: {spelled} differ only in {how}, "
            f"and could be distinct codes. Give {option('spellings', 'keep')} for a level each, or "
            f"{option('spellings', 'merge')} for one level."
        )
    return False


def _level_order(level: str) -> tuple[int, float, str, str]:
    """Numbers by value, then words, then the missing level."""
    key = level_key(level)
    if re.fullmatch(r"-?\d+(\.\d+)?", key):
        return 0, float(key), key, level
    return 1 + (key == MISSING), 0.0, key, level
