"""Learn a text column's levels from its spellings, or leave it out."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import InputError, listed
from .features import Categorical
from .selection import Selection
from .spellings import MISSING, case_may_matter, level_key, level_order, zeros_may_matter
from .table import shown, tidy

MAX_LEVELS = 2000
MAX_SPELLINGS = 100_000  # counted per column; any further ones are not


class Count(NamedTuple):
    rows: int = 0  # in the whole table, so that a holdout or dropped rows decide nothing
    used: int = 0  # of the training rows
    weight: float = 0.0  # likewise

    def plus(self, other: "Count") -> "Count":
        return Count(self.rows + other.rows, self.used + other.used, self.weight + other.weight)


def learn_levels(
    name: str, spellings: Mapping[str, Count], selection: Selection, reference: bool
) -> Categorical | None:
    notices, declared = selection.columns.notices, selection.columns.profiles[name].declared
    alike = defaultdict[str, dict[str, Count]](dict)
    for spelling, count in spellings.items():
        text = (tidy(spelling) if declared is None else spelling) or MISSING
        group = alike[level_key(text)]
        group[text] = count.plus(group.get(text, Count()))

    asked_for = declared is not None or name in selection.named + selection.codes
    if not asked_for and _is_an_id(alike):
        example = min(alike[min(alike.keys() - {MISSING})])
        notices.append(
            f"Left out {name!r}: its text is nearly unique per row, like {shown(example)}. "
            "If it holds numbers, remove any units; if it holds levels, give it to --categorical."
        )
        return None

    weights, merged, verbatim = dict[str, float](), [], declared is not None
    for group in alike.values():
        apart = len(group) > 1 and _are_distinct(name, group, selection)
        verbatim |= apart
        for level in [{text: count} for text, count in group.items()] if apart else [group]:
            if any(count.used for count in level.values()):
                commonest = min(level, key=lambda text: (-level[text].used, text))
                weights[commonest] = sum(count.weight for count in level.values())
                merged += [" and ".join(map(shown, sorted(level)))] * (len(level) > 1)
    if merged and selection.recipe.spellings is None:
        notices.append(
            f"Each of these is one level of {name!r}, unless you give --spellings keep: "
            f"{listed(sorted(merged), 3)}."
        )
    if not _is_usable(name, list(weights), len(spellings) > MAX_SPELLINGS, selection, reference):
        return None
    place = {level: at for at, level in enumerate([*(declared or ()), MISSING])}
    levels = sorted(
        weights, key=place.__getitem__ if weights.keys() <= place.keys() else level_order
    )
    total = sum(weights.values())
    return Categorical(
        name, levels, [weights[level] / total for level in levels], reference, verbatim
    )


def _is_an_id(alike: Mapping[str, Mapping[str, Count]]) -> bool:
    """Many values, and one row is the commonest size for a value's group. In a panel it is not."""
    sizes = Counter(sum(count.rows for count in group.values()) for group in alike.values())
    if MISSING in alike:
        sizes[sum(count.rows for count in alike[MISSING].values())] -= 1
    distinct, rows = sizes.total(), sum(size * groups for size, groups in sizes.items())
    if 2 < distinct == rows and MISSING not in alike:
        return True
    return distinct > max(20, rows / 2) and all(sizes[1] > n for s, n in sizes.items() if s > 1)


def _are_distinct(name: str, group: Mapping[str, Count], selection: Selection) -> bool:
    """Whether spellings that differ only in case or in leading zeros are levels of their own."""
    if selection.recipe.spellings:
        return selection.recipe.spellings == "keep"
    if selection.columns.profiles[name].declared is not None:
        return True
    by_case = case_may_matter(group)
    if by_case and name in selection.codes:
        return True
    rows = sorted(count.rows for count in group.values())
    a_slip = sum(rows[:-1]) == 1 < rows[-1]  # a single cell among others
    if (by_case or zeros_may_matter(group)) and not a_slip:
        spelled, how = listed(list(map(shown, sorted(group)))), "case" if by_case else "zeros"
        raise InputError(
            f"{selection.columns.table.source}, column {name!r}: {spelled} differ only in {how}, "
            "and could be distinct codes. Give --spellings keep for a level each, or "
            "--spellings merge for one level."
        )
    return False


def _is_usable(
    name: str, levels: list[str], uncounted: bool, selection: Selection, reference: bool
) -> bool:
    notices = selection.columns.notices
    if len(levels) > MAX_LEVELS or uncounted:
        raise InputError(
            f"{selection.columns.table.source}, column {name!r}: {len(levels):,} levels"
            f"{' or more' * uncounted}, and the limit is {MAX_LEVELS:,}. "
            "Group the rare ones, or leave it out with --drop."
        )
    if len(levels) == 1 and reference:
        notices.append(f"Left out {name!r}: it is the same in every row used.")
        return False
    numeric = [level for level in levels if re.match(r"\W*\d|[a-z]{3}-\d\d$", level, re.IGNORECASE)]
    known_codes = name in selection.codes or selection.columns.profiles[name].declared is not None
    if len(numeric) > max(len(levels) / 2, 4) and not known_codes:
        notices.append(
            f"{name!r} is fitted as {len(levels):,} levels, like {shown(min(numeric))}. "
            "If it holds numbers or dates, remove the other text or write the dates as 2024-01-31."
        )
    return True
