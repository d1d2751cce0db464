"""When two spellings are one level."""

import re
from collections.abc import Collection

from ..cells.plain import IS_MISSING
from ..read.table import fold, tidy

MISSING = "(missing)"
# What pandas.read_csv turns into a null, besides a blank.
NULLED = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}
SHORT_WORDS = {"no", "on", "off", "ok", "na", "n/a"}


def level_key(spelling: str) -> str:
    """The same for spellings that differ in case, or as 020, 20 and 20.0 do in a spreadsheet."""
    key = fold(spelling) or MISSING
    whole = re.fullmatch(r"(-?)0*(\d+)(\.0)?", key)
    return whole[1] + whole[2] if whole else key


def is_blank(spelling: str) -> bool:
    return level_key(spelling) == MISSING


def marks_no_number(spelling: str) -> bool:
    """Return whether a cell would be missing in a column of numbers, as a blank, NA or ? is."""
    return is_blank(spelling) or bool(IS_MISSING.fullmatch(spelling))


def case_may_matter(spellings: Collection[str]) -> bool:
    """For spellings of one key: true of AA and Aa, or Type A and Type a, where no word differs."""
    differing = _differing(spellings)
    return bool(differing) and not any(map(_is_a_word, differing))


def case_is_careless(spellings: Collection[str]) -> bool:
    """True of Leeds and LEEDS; and of 90Nm at 3500 and 90nm at 3500, a quantity within a phrase."""
    in_phrase = " " in tidy(min(spellings))
    return any(
        _is_a_word(cases) or (in_phrase and min(cases)[0].isdigit())
        for cases in _differing(spellings)
    )


def _differing(spellings: Collection[str]) -> list[set[str]]:
    """For each of their words that they write in different cases, those ways."""
    words = map(set, zip(*(tidy(spelling).split() for spelling in spellings), strict=False))
    return [cases for cases in words if len(cases) > len(set(map(str.casefold, cases)))]


def _is_a_word(cases: set[str]) -> bool:
    folded = min(cases).casefold()
    spelled_out = any(len(set(run)) > 2 for run in re.findall(r"[^\W\d_]+", folded))
    like_a_code = re.search(r"\d", folded) or re.fullmatch(r"(?:(.)\1\W?)+", folded)  # aabbcc
    unusual = [word for word in cases if word not in (word.lower(), word.upper(), word.title())]
    return folded in SHORT_WORDS or (spelled_out and not like_a_code and len(unusual) < 2)


def zeros_may_matter(spellings: Collection[str]) -> bool:
    """For spellings of one key: true of 01 and 1."""
    return len({s.removesuffix(".0") for s in spellings if re.fullmatch(r"-?[\d.]+", s)}) > 1
