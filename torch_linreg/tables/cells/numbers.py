"""Numbers as people write them: decimal commas, thousands separators, currency and % signs."""

import pyarrow as pa
import pyarrow.compute as pc

from ..read.marks import MARKS

CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|SEK|NOK|DKK|PLN|kr\.?|zł)"
VARIED = 10  # distinct numbers, which are seldom codes or levels
SPACE = r"[\s\p{Zs}]"


def _grammar(decimal: str, group: str) -> str:
    indian = rf"[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # 1,23,456
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{3}})+|{indian}"
    return rf"^[-+]?((\d+|{grouped})({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?$"


GRAMMAR = {"point": _grammar(r"\.", ","), "comma": _grammar(",", r"\.")}


def without_marks(text: pa.Array) -> pa.Array:
    """Trimmed text, null where it is one of the marks for a missing number."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.match_substring_regex(text, f"^{MARKS}?$"), None, text)


def signs(text: pa.Array) -> pa.Array:
    """Each cell's currency or percent sign, or null."""
    return pc.struct_field(pc.extract_regex(text, rf"(?P<sign>{CURRENCY}|%)"), "sign")


def undecorated(text: pa.Array) -> pa.Array:
    """Only the minus sign, digits, points and commas of each number. 12% is 12."""
    rewrites = [
        ("[−–]", "-"),
        (rf"^([-+(]?){SPACE}*{CURRENCY}{SPACE}*", r"\1"),
        (rf"{SPACE}*(?:{CURRENCY}|%)(\)?)$", r"\1"),
        (r"^\((.*)\)$", r"-\1"),  # accountants' negatives
        (r"^(.*\d)-$", r"-\1"),
        ("^-$", "0"),  # and their zero, $ -
    ]
    for pattern, replacement in rewrites:
        text = pc.replace_substring_regex(text, pattern, replacement, max_replacements=1)
    gap = r"[\p{Zs}'’]"
    spaced = pc.match_substring_regex(text, rf"^[-+]?\d{{1,3}}({gap}\d{{3}})+([.,]\d+)?$")
    return pc.if_else(spaced, pc.replace_substring_regex(text, gap, ""), text)


def read_numbers(bare: pa.Array, decimal: str) -> pa.Array:
    """Undecorated text as float64, with a decimal "point" or "comma"; null where it is not that."""
    text = pc.if_else(pc.match_substring_regex(bare, GRAMMAR[decimal]), bare, None)
    text = pc.replace_substring(text, "," if decimal == "point" else ".", "")
    return pc.cast(pc.replace_substring(text, ",", "."), pa.float64())
