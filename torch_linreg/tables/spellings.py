"""When two spellings are one level."""

import re
from collections.abc import Collection

from .table import fold, tidy

MISSING = "(missing)"
# What pandas.read_csv turns into a null, besides a blank.
NULLED = {"NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null", "None"}
SHORT_WORDS = {"no", "on", "off", "ok", "na", "n/a"}


def level_key(spelling: str) -> str:
    """The same for spellings that differ in case, or as 020, 20 and 20.0 do in a spreadsheet."""
    key = fold(spelling) or MISSING
    whole = re.fullmatch(r"(-?)0*(\d+)(\.0)?", key)
    return whole[1] + whole[2] if whole else key


def level_order(level: str) -> tuple[int, float, str, str]:
    """Numbers by value, then words, then the missing level."""
    key = level_key(level)
    if re.fullmatch(r"-?\d+(\.\d+)?", key):
        return 0, float(key), key, level
    return 1 + (key == MISSING), 0.0, key, level


def case_may_matter(spellings: Collection[str]) -> bool:
    """For spellings of one key: true of AA and Aa, mW and MW, or Type A and Type a.

    Case is careless in a word, which has three different letters, and in a longer phrase.
    """
    split = [tidy(spelling).split() for spelling in spellings]
    differing = [set(words) for words in zip(*split, strict=False) if len(set(words)) > 1]
    if not differing or any(map(_is_a_word, differing)):
        return False
    phrase = len(split[0]) > 2 or (len(split[0]) == 2 and len("".join(split[0])) > 11)
    return not phrase and any(letter.isalpha() for letter in min(differing[0]))


def _is_a_word(cases: set[str]) -> bool:
    folded = min(cases).casefold()
    runs = re.findall(r"[^\W\d_]+", folded)
    unusual = [word for word in cases if word not in (word.lower(), word.upper(), word.title())]
    spelled_out = any(len(set(run)) > 2 for run in runs) and not re.search(r"\d", folded)
    return folded in SHORT_WORDS or (spelled_out and len(unusual) < 2)


def zeros_may_matter(spellings: Collection[str]) -> bool:
    """For spellings of one key: true of 01 and 1."""
    return len({s.removesuffix(".0") for s in spellings if re.fullmatch(r"-?[\d.]+", s)}) > 1
