"""Cells that do not belong among a column's numbers or dates: words, and other units.

With `or_levels`, the column could be fitted as levels instead.
"""

from typing import TypeAlias

from ...support.options import option
from ..read.table import shown
from .profile import DATE_KINDS, NUMBER_KINDS, Cell, Profile
from .suffixes import are_mixed_units, may_be_omitted, unit_of

Doubt: TypeAlias = tuple[Cell, str] | None  # with the rest of a sentence about it


def stray(found: Profile, kind: str, or_levels: bool) -> Doubt:
    kinds: tuple[str, ...] = "infinite", *(DATE_KINDS if kind == "number" else NUMBER_KINDS)
    if found.has_words:
        kinds += ("word",)
    # A unit on a few numbers alone is as likely a slip of the finger.
    are_few = 2 * found.counts["suffixed"] <= found.count(NUMBER_KINDS)
    if found.units and "" in found.suffixes and are_few:
        kinds += ("suffixed",)
    if not (cell := found.earliest(kinds)):
        return None
    more = f" ({found.count(kinds):,} such cells)" * (found.count(kinds) > 1)
    what = "finite number" if cell == found.first.get("infinite") else kind
    advice = f"Correct the cell, or give {option('na', cell.text.strip())} if it marks a gap"
    advice += f", or {option('categorical')} if the column holds codes" * or_levels
    return cell, f"is not a {what}{more}. {advice}"


def mixed_units(found: Profile, or_levels: bool) -> Doubt:
    """A bare number may share the others' unit, but not beside 50% or 5k, nor 50p beside £1."""
    signs = [
        cell for sign, cell in found.signs.items() if sign or "%" in found.signs or found.units
    ]
    units = list(found.units.values())
    if "" in found.suffixes and not all(map(may_be_omitted, found.units)):
        units.append(found.suffixes[""])
    mixed = sorted(signs if len(signs) > 1 else units)
    if len(mixed) < 2:
        return None
    advice = "Write the whole column in one"
    advice += f", or leave it out with {option('drop')}" * or_levels
    return mixed[1], f"and the earlier {shown(mixed[0].text)} are in different units. {advice}"


def on_mixed_units(found: Profile) -> str | None:
    """For a column of text that is measurements in several."""
    if found.counts["word"] > found.counts["suffixed"] or len(found.units) < 2:
        return None
    if not are_mixed_units(found.suffixes, len(found.numbers)):
        return None
    one, other, *_ = (shown(cell.text) for cell in found.units.values())
    return f"has numbers in different units, such as {one} and {other}"


def doubt_about_the_unit(found: Profile, fitted: str) -> Doubt:
    """At prediction. `fitted` is as Profile.unit gives it."""
    (sign, _, unit) = fitted.partition(" ")
    own_sign = found.unit.partition(" ")[0]
    signs = {sign, own_sign} - {""}
    if len(signs) == 2 and ("%" in signs or "fraction" not in signs):
        cells = list(found.signs.values() or found.first.values())
    elif unit or found.units:
        fitting = {unit, ""} if may_be_omitted(unit) else {unit}
        cells = [cell for suffix, cell in found.suffixes.items() if unit_of(suffix) not in fitting]
    else:
        return None
    had = {"fraction": "fractions", "": "none"}.get(fitted, fitted.strip())
    what = f"may be in another unit than the fitted table, which had {had}. Write it the same way"
    return (min(cells), what) if cells else None


def on_suffixes(name: str, found: Profile, or_levels: bool) -> list[str]:
    if not (cell := found.first.get("suffixed")):
        return []
    if found.units:
        advice = f" If they are levels, give {option('categorical')}." * or_levels
        return [f"{name!r} is read as numbers with a unit, like {shown(cell.text)}.{advice}"]
    count = found.counts["suffixed"]
    return [f"Flags dropped from numbers in {name!r}, as in {shown(cell.text.strip())}: {count:,}."]
