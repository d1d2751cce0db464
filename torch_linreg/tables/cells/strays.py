"""Cells that do not belong among a column's numbers or dates: words, and other units.

With `codes`, the column could be fitted as levels instead.
"""

from typing import TypeAlias

from ...support.options import option
from ..read.table import shown
from .profile import DATE_KINDS, NUMBER_KINDS, Cell, Profile
from .suffixes import multiplies

Doubt: TypeAlias = tuple[Cell, str] | None  # with the rest of a sentence about it


def stray(found: Profile, kind: str, codes: bool) -> Doubt:
    kinds: tuple[str, ...] = "infinite", "word", *(DATE_KINDS if kind == "number" else NUMBER_KINDS)
    # A unit on a few numbers alone is as likely a slip of the finger.
    if (
        kind == "number"
        and found.units
        and 2 * found.counts["suffixed"] <= found.count(NUMBER_KINDS)
    ):
        kinds += ("suffixed",) * ("" in found.suffixes)
    if not (cell := found.earliest(kinds)):
        return None
    more = f" ({found.count(kinds):,} such cells)" * (found.count(kinds) > 1)
    what = "finite number" if cell == found.first.get("infinite") else kind
    advice = f"Correct the cell, or give {option('na', cell.text.strip())} if it marks a gap"
    advice += f", or {option('categorical')} if the column holds codes" * codes
    return cell, f"is not a {what}{more}. {advice}"


def mixed_units(found: Profile, codes: bool) -> Doubt:
    """A bare number may share the others' unit, but not beside 50% or 5k."""
    signs = [cell for sign, cell in found.signs.items() if sign or "%" in found.signs]
    units = list(found.units.values())
    if "" in found.suffixes and any(map(multiplies, found.units)):
        units.append(found.suffixes[""])
    for earlier, later, *_ in (sorted(cells) for cells in (signs, units) if len(cells) > 1):
        advice = (
            "Write the whole column in one" + f", or leave it out with {option('drop')}" * codes
        )
        return later, f"and the earlier {shown(earlier.text)} are in different units. {advice}"
    return None


def doubt_about_the_unit(found: Profile, fitted: str) -> Doubt:
    """At prediction."""
    units = {fitted, found.unit} - {""}
    signs_differ = len(units) == 2 and ("%" in units or "fraction" not in units)
    if not (signs_differ or (found.units and found.unit != fitted)):
        return None
    cell = min(found.units.values() or found.signs.values() or found.first.values())
    had = {"fraction": "fractions", "": "none"}.get(fitted, fitted)
    what = f"may be in another unit than the fitted table, which had {had}"
    return cell, f"{what}. Write it the same way"


def on_suffixes(name: str, found: Profile, codes: bool) -> list[str]:
    if not (cell := found.first.get("suffixed")):
        return []
    if found.units:
        advice = f" If they are levels, give {option('categorical')}." * codes
        return [f"{name!r} is read as numbers with a unit, like {shown(cell.text)}.{advice}"]
    count = found.counts["suffixed"]
    return [f"Flags dropped from numbers in {name!r}, as in {shown(cell.text.strip())}: {count:,}."]
