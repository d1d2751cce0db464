"""Cells that read as numbers or dates, in a column that as a whole suggests something else."""

import re
from collections import Counter

import numpy as np

from ...support.options import option

CHOICES = r"(?:0|[1-9]\d?)(?:,[1-9]\d?)?"
YEAR_SPAN = r"\d{4}[-/]\d\d"
LOOKALIKE = f"^(?:{CHOICES}|{YEAR_SPAN})$"


def may_be_lists(lookalikes: Counter[str], commas: int) -> bool:
    """Whether each comma could part two ticked choices, as 1,2 does where 2 is ticked elsewhere."""
    listed = [cell for cell in lookalikes if "," in cell]
    pairs = [tuple(map(int, cell.split(","))) for cell in listed]
    alone = {int(cell) for cell in lookalikes if cell.isdecimal()}
    if sum(map(lookalikes.__getitem__, listed)) != commas:
        return False
    if any(one == other or (one == 0 and 0 not in alone) for one, other in pairs):
        return False
    if all(one < other for one, other in pairs):
        elsewhere = alone | {one for one, _ in pairs}
        return any(other in elsewhere for _, other in pairs)
    return any(alone.issuperset(pair) for pair in pairs)


def doubt_about_dates(lookalikes: Counter[str], dates: int, short_years: set[int]) -> str | None:
    shaped = (cell for cell in lookalikes if re.fullmatch(YEAR_SPAN, cell))
    spans = [cell for cell in shaped if (int(cell[:4]) + 1) % 100 == int(cell[5:])]
    if len(spans) > 2 and sum(map(lookalikes.__getitem__, spans)) == dates:
        return (
            f"each cell, like {min(spans)!r}, could be a span of two years and not a month. Write "
            f"the first year alone, or the month with a day, or give it to {option('categorical')}."
        )
    if _torn_apart(short_years):
        return (
            f"its two-digit years would run from {min(short_years)} to {max(short_years)}, which "
            "looks like the wrong century for some. Write the years with four digits."
        )
    return None


def _torn_apart(years: set[int]) -> bool:
    """Whether they would lie closer together if the latest belonged to the century before."""
    if max(years, default=0) < 2040:
        return False
    return bool(np.diff(sorted(years)).max(initial=0) > min(years) + 100 - max(years))
