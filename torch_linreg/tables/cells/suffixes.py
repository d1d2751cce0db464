"""What follows a number: a unit as in 1248 CC, a flag as in 5 p, or the rest of a code as in 4WD.

A suffix starts with a space if one sets it apart. A number that has none has the suffix "".
"""

import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from ..read.marks import FLAGS
from .dates import NAME
from .numbers import CURRENCY, SPACE, VARIED

UNIT = r"(?:(?:sq|cu)\.? ?)?(?:[\pL°][\pL°/·²³]*\.?|[\pL/]*(?:m|ft|s)\^?[23]|\pL+/\d+ ?\pL+)|[*#]"
NO_UNIT = rf"^ ?(?:{CURRENCY}|(?i:st|nd|rd|th|[ap]\.?m\.?|{NAME}))$"
MEASURE = (  # units that are known, and so need no space to be told from a code
    r"(?i)[kcmµ]?m([23²³]|/[hs])?|[kmµ]?g|m?l|[km]?w|kwh|[kmgt]b|[kmg]?hz|°[cf]?|ms|min|sec|hr?s?|"
    r"in|ft|sq ?ft|lbs?|oz|cc|b?hp|nm|rpm|mph|kph|mpg|kmpl|psi|bar|k?pa|k?cal|k|v|yrs?|"
    r"(year|month|week|day|hour|minute|second|mile)s?"
)
FEW_UNITS = 4


def split_suffixes(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Each cell less its suffix, and that."""
    found = pc.extract_regex(text, rf"^(?P<rest>.*?[\d.])(?P<gap>{SPACE}*)(?P<unit>{UNIT})$")
    rest, gap, unit = found.flatten()
    suffix = pc.binary_join_element_wise(pc.if_else(pc.equal(gap, ""), "", " "), unit, "")
    suffix = pc.if_else(pc.match_substring_regex(suffix, NO_UNIT), None, suffix)
    return pc.if_else(suffix.is_valid(), rest, text), suffix.fill_null("")


def are_flags(suffixes: Collection[str]) -> bool:
    """With no bare number beside them, 5 s and 3 d are seconds and days."""
    could_be = all(re.fullmatch(f"({FLAGS})?", suffix) for suffix in suffixes)
    could_be &= not {" bn", " cr"}.intersection(suffixes)  # billions and crores
    return could_be and ("" in suffixes or set("".join(suffixes)) <= set(" bepru"))


def unit_of(suffix: str) -> str:
    """The same for a plural, and in any case but where that matters: mW and MW, Mb and MB."""
    unit = re.sub(r"(?<=\w\w)s$", "", suffix.strip(" ."))
    return unit if re.search("^([mM][gW]?|[mM][A-Z][a-z]*|[kKMGT][bB])$", unit) else unit.casefold()


def are_one_unit(suffixes: Collection[str], numbers: int, has_words: bool) -> bool:
    """Whether a column with so many distinct numbers is of quantities, and not of levels."""
    written = [suffix for suffix in suffixes if suffix]
    is_apart = any(suffix.startswith(" ") for suffix in written)
    fewest = 2 if is_apart else 3 if any(map(_is_known, written)) else VARIED
    return len(set(map(unit_of, written))) == 1 and numbers >= (VARIED if has_words else fewest)


def are_mixed_units(suffixes: Collection[str], numbers: int) -> bool:
    """And not a few sizes, the words of addresses, or the letters of seats."""
    written = [suffix for suffix in suffixes if suffix]
    are_few = 1 < len(set(map(unit_of, written))) <= FEW_UNITS
    are_words = all(len(suffix) > 1 or suffix.islower() for suffix in written)
    return numbers >= VARIED and are_few and are_words and any(map(_is_known, written))


def _is_known(suffix: str) -> bool:
    return bool(re.fullmatch(MEASURE, suffix.strip()))


def may_be_omitted(unit: str) -> bool:
    """As cc may, but not k, million, or one that is unknown and could multiply likewise."""
    return unit.lower() not in ("k", "m", "mm") and _is_known(unit)
