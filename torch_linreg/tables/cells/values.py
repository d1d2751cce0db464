"""Read cells as numbers, dates or labels, once it is known how their column is written.

Arrow reads numbers and dates as a program writes them. The rest of this module reads them as people
do: with decimal commas, thousands separators, currency signs, units and names of months. A date
becomes days since 1970-01-01, in UTC where it gives a time zone.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...support.tensors import Floats
from ..table import FLAGS, NA_MARKS, SYMBOLS, ending_in_no_digit

CURRENCY = r"(?:[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR|SEK|NOK|DKK|PLN|kr\.?|zł)"
VARIED = 10  # distinct numbers, which are seldom codes or levels
SPACE = r"[\s\p{Zs}]"


class Style(NamedTuple):
    """A style says how a column writes its numbers or dates."""

    kind: str  # "number" or "date"
    name: str | None  # such as "comma" or "day-first"; None if all read the column alike
    notices: Sequence[str] = ()
    gaps: Sequence[float] = ()  # the numbers declared to be missing


class Labels(NamedTuple):
    """Labels are a text column's distinct spellings, and which one each row has."""

    spellings: list[str]
    indices: NDArray[np.int32]

    def where(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        """Return which rows have a spelling that passes the test."""
        return np.array(list(map(test, self.spellings)), dtype=bool)[self.indices]


def read_labels(column: pa.ChunkedArray, null: str = "") -> Labels:
    encoded = as_text(plain_array(column), null).dictionary_encode()
    return Labels(encoded.dictionary.to_pylist(), np.asarray(encoded.indices))


def read_values(cells: pa.Table, styles: Mapping[str, Style]) -> dict[str, Floats]:
    """Return each of these columns as float64, with NaN where it is missing."""
    found = {}
    for name, style in styles.items():
        found[name] = _read(plain_array(cells[name]), style.kind, style.name)
        if style.gaps:
            found[name] = np.where(np.isin(found[name], style.gaps), np.nan, found[name])
    return found


def _read(cells: pa.Array, kind: str, style: str | None) -> Floats:
    if is_temporal(cells):
        return _temporal_days(cells)
    if is_numeric(cells):
        return np.asarray(cells.to_numpy(zero_copy_only=False), dtype=np.float64)
    if kind == "number" and style != "comma":
        plain = plain_numbers(cells)
        if plain is not None:
            return np.asarray(plain)
    encoded = cells.dictionary_encode(null_encoding="encode")
    text = pc.utf8_trim_whitespace(encoded.dictionary)
    if kind == "date":
        values = read_dates(text, style or "day-first")
    else:
        bare = undecorated(split_suffixes(without_marks(text))[0])
        values = np.asarray(read_numbers(bare, style or "point"))
    return np.asarray(values[np.asarray(encoded.indices)])


def plain_array(column: pa.ChunkedArray) -> pa.Array:
    """Return the column in one piece, as numbers, times or text."""
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    kind = column.type
    if pa.types.is_dictionary(kind):
        return plain_array(pa.chunked_array([values.dictionary])).take(values.indices)
    if pa.types.is_decimal(kind):
        text = pc.cast(values, pa.string())
        return pc.cast(text, pa.float64()) if kind.scale else text  # a long id keeps every digit
    if is_numeric(values) or is_temporal(values):
        return values
    try:
        return pc.cast(values, pa.string())
    except pa.ArrowException:  # lists, structs and bytes
        return pa.array([None if v is None else str(v) for v in values.to_pylist()], pa.string())


def as_text(values: pa.Array, null: str = "") -> pa.Array:
    """Return cells as text, with `null` where missing. Whole numbers such as ids stay in full."""
    if pa.types.is_floating(values.type):
        values = pc.if_else(pc.is_nan(values), None, values)
        with suppress(pa.ArrowInvalid):
            values = pc.cast(values, pa.int64())
    return pc.cast(values, pa.string()).fill_null(null)


def is_numeric(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def is_temporal(values: pa.Array) -> bool:
    return bool(pa.types.is_temporal(values.type) and not pa.types.is_time(values.type))


# Numbers and dates as a program writes them

LIKE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
IS_MISSING = re.compile(rf"\s*(?:{NA_MARKS}|{SYMBOLS})?\s*")
TRIAL = 8  # cells that are tried first, as a cast that fails is slow to say so


def plain_numbers(text: pa.Array) -> pa.Array | None:
    """Cast to float64, if every cell is a plain number or a mark for a missing one."""
    return _cast(text, pa.float64(), float)


def plain_dates(text: pa.Array) -> pa.Array | None:
    """Cast to timestamps, if every cell is a mark or like 2024-01-31 12:00, with no time zone.

    The time of day may be left out.
    """
    return _cast(text, pa.timestamp("us"), datetime.fromisoformat)


def _cast(text: pa.Array, kind: pa.DataType, trial: Callable[[str], object]) -> pa.Array | None:
    head = [cell for cell in text[:TRIAL].to_pylist() if cell and not IS_MISSING.fullmatch(cell)]
    with suppress(ValueError):
        list(map(trial, map(str.strip, head)))
        is_padded = any(cell != cell.strip() for cell in head)
        return _null_marks(pc.utf8_trim_whitespace(text) if is_padded else text).cast(kind)
    return None


def _null_marks(text: pa.Array) -> pa.Array:
    """Null the marks without copying any text, looking only at the cells that end in no digit."""
    odd = ending_in_no_digit(text)
    if not len(odd):
        return text
    encoded = text.take(odd).fill_null("").dictionary_encode()
    marks = np.array([bool(IS_MISSING.fullmatch(cell)) for cell in encoded.dictionary.to_pylist()])
    valid = np.ones(text.offset + len(text), dtype=bool)
    valid[text.offset + odd] = ~marks[np.asarray(encoded.indices)]
    buffers = [pa.py_buffer(np.packbits(valid, bitorder="little")), *text.buffers()[1:]]
    return pa.Array.from_buffers(text.type, len(text), buffers, offset=text.offset)


# Numbers as people write them


def _grammar(decimal: str, group: str) -> str:
    indian = rf"[1-9]\d?({group}\d\d)+{group}\d{{3}}"  # 1,23,456
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{3}})+|{indian}"
    return rf"^[-+]?((\d+|{grouped})({decimal}\d*)?|{decimal}\d+)([eE][-+]?\d+)?$"


GRAMMAR = {"point": _grammar(r"\.", ","), "comma": _grammar(",", r"\.")}


def without_marks(text: pa.Array) -> pa.Array:
    """Return the trimmed text, with nulls for the marks for a missing number."""
    text = pc.utf8_trim_whitespace(text)
    return pc.if_else(pc.match_substring_regex(text, f"^{NA_MARKS}?$"), None, text)


def signs(text: pa.Array) -> pa.Array:
    """Return each cell's currency or percent sign, or null."""
    return pc.struct_field(pc.extract_regex(text, rf"(?P<sign>{CURRENCY}|%)"), "sign")


def undecorated(text: pa.Array) -> pa.Array:
    """Keep only the minus sign, digits, points and commas of each number, so 12% is 12."""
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
    """Read undecorated text with a decimal "point" or "comma", giving null where it is not that."""
    text = pc.if_else(pc.match_substring_regex(bare, GRAMMAR[decimal]), bare, None)
    text = pc.replace_substring(text, "," if decimal == "point" else ".", "")
    return pc.cast(pc.replace_substring(text, ",", "."), pa.float64())


# Dates as people write them

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
MONTH_NAME = (
    "(?P<month>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|"
    r"sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
DAY = r"(?P<day>\d\d?)"
MONTH = r"(?P<month>\d\d?)"
YEAR = r"(?P<year>\d{4})"
ANY_YEAR = r"(?P<year>\d{4}|\d\d)"
MONTHS_YEAR = r"(?P<year>1[7-9]\d\d|2[01]\d\d)"  # with no day, 1/4000 and 1234-01 are not dates
TIME = (
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))?"
    r" *(?P<half>[ap]m)? *(?:z|utc|(?P<zone_hours>[-+]\d\d):?(?P<zone_minutes>\d\d)?)?)?"
)
UNAMBIGUOUS = (
    f"{YEAR}[-/.]{MONTH}[-/.]{DAY}",
    rf"{DAY}(?:st|nd|rd|th|\.)?[- ]{MONTH_NAME}[-, ]+{ANY_YEAR}",
    f"{MONTH_NAME} {DAY}(?:st|nd|rd|th)?,? {YEAR}",
    rf"{MONTHS_YEAR}[-/](?P<month>\d\d)(?P<day>)",
    rf"(?P<month>\d\d?)/{MONTHS_YEAR}(?P<day>)",
    f"{MONTH_NAME}[- ]{YEAR}(?P<day>)",
)
BY_ORDER = {
    "day-first": f"{DAY}[-/.]{MONTH}[-/.]{ANY_YEAR}",
    "month-first": f"{MONTH}[-/.]{DAY}[-/.]{ANY_YEAR}",
}


def read_dates(text: pa.Array, order: str) -> Floats:
    """Return days, reading 01/02/2024 "day-first" or "month-first", and NaN for any other cell."""
    text = pc.ascii_lower(text)
    days = np.full(len(text), np.nan)
    for pattern in (*UNAMBIGUOUS, BY_ORDER[order]):
        unread = np.flatnonzero(np.isnan(days))
        parts = pc.extract_regex(text.take(unread), f"^{pattern}{TIME}$")
        matched = unread[parts.is_valid().to_numpy(zero_copy_only=False)]
        if len(matched):
            days[matched] = _days(parts.drop_null())
    return days


def _days(parts: pa.StructArray) -> Floats:
    def number(name: str, absent: str = "0") -> Floats:
        digits = parts.field(name)
        return np.asarray(pc.cast(pc.if_else(pc.equal(digits, ""), absent, digits), pa.float64()))

    def starts_with(name: str, start: str) -> pa.Array:
        return np.asarray(pc.starts_with(parts.field(name), start))

    named = pc.index_in(pc.utf8_slice_codeunits(parts.field("month"), 0, 3), pa.array(MONTHS))
    month = np.asarray(pc.add(named, 1)) if named.null_count == 0 else number("month")
    year = number("year")
    day = number("day", absent="1")
    hour = number("hour")
    short = np.asarray(pc.utf8_length(parts.field("year"))) == 2
    century = np.where(year < 69, 2000, 1900)  # as POSIX does
    year = np.where(short, century + year, year)
    months = ((year - 1970) * 12 + month - 1).astype("int64").astype("datetime64[M]")
    first, following = (m.astype("datetime64[D]").astype("int64") for m in (months, months + 1))
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (hour <= 24)

    hour = np.where(
        starts_with("half", "a"),
        hour % 12,
        np.where(starts_with("half", "p"), hour % 12 + 12, hour),
    )
    zone_sign = np.where(starts_with("zone_hours", "-"), -1, 1)
    minutes = (hour - number("zone_hours")) * 60 + number("minute")
    seconds = (minutes - zone_sign * number("zone_minutes")) * 60 + number("second")
    return np.where(real, first + day - 1 + seconds / 86400, np.nan)


def two_digit_years(text: pa.Array, days: Floats) -> set[int]:
    """Return the years that were chosen for those of the dates that have no century."""
    in_full = np.asarray(pc.match_substring_regex(text, r"^[^:]*\d{4}").fill_null(True))
    short = days[~np.isnan(days) & ~in_full]
    years = short.astype("int64").astype("datetime64[D]").astype("datetime64[Y]")
    return set((np.unique(years).astype("int64") + 1970).tolist())


def _temporal_days(values: pa.Array) -> Floats:
    """Return Arrow's dates and timestamps as days since 1970, and its durations in days."""
    times = values.to_numpy(zero_copy_only=False)
    since = times - np.datetime64(0, "D") if times.dtype.kind == "M" else times
    whole = since.astype("timedelta64[D]")
    days: Floats = whole / np.timedelta64(1, "D") + (since - whole) / np.timedelta64(1, "D")
    return days


# Units and flags after a number

UNIT = r"(?:(?:sq|cu)\.? ?)?(?:[\pL°][\pL°/·²³]*\.?|[\pL/]*(?:m|ft|s)\^?[23]|\pL+/\d+ ?\pL+)|[*#]"
NO_UNIT = rf"^ ?(?:{CURRENCY}|(?i:st|nd|rd|th|[ap]\.?m\.?|{MONTH_NAME}))$"
MEASURE = (  # units that are known, and so need no space to be told from a code
    r"(?i)[kcmµ]?m([23²³]|/[hs])?|[kmµ]?g|m?l|[km]?w|kwh|[kmgt]b|[kmg]?hz|°[cf]?|ms|min|sec|hr?s?|"
    r"in|ft|sq ?ft|lbs?|oz|cc|b?hp|nm|rpm|mph|kph|mpg|kmpl|psi|bar|k?pa|k?cal|k|v|yrs?|"
    r"(year|month|week|day|hour|minute|second|mile)s?"
)
FEW_UNITS = 4


def split_suffixes(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return each cell less its suffix, and the suffix.

    A suffix is a unit as in 1248 CC, a flag as in 5 p, or the rest of a code as in 4WD. It starts
    with a space if one sets it apart. A number that has none has the suffix "".
    """
    found = pc.extract_regex(text, rf"^(?P<rest>.*?[\d.])(?P<gap>{SPACE}*)(?P<unit>{UNIT})$")
    rest, gap, unit = found.flatten()
    suffix = pc.binary_join_element_wise(pc.if_else(pc.equal(gap, ""), "", " "), unit, "")
    suffix = pc.if_else(pc.match_substring_regex(suffix, NO_UNIT), None, suffix)
    return pc.if_else(suffix.is_valid(), rest, text), suffix.fill_null("")


def are_flags(suffixes: Collection[str]) -> bool:
    """Return whether suffixes are flags. With no bare number beside them, 5 s and 3 d are units."""
    could_be = all(re.fullmatch(f"({FLAGS})?", suffix) for suffix in suffixes)
    could_be &= not {" bn", " cr"}.intersection(suffixes)  # billions and crores
    return could_be and ("" in suffixes or set("".join(suffixes)) <= set(" bepru"))


def unit_of(suffix: str) -> str:
    """Normalise a unit's plural, and its case but where that matters: mW and MW, Mb and MB."""
    unit = re.sub(r"(?<=\w\w)s$", "", suffix.strip(" ."))
    return unit if re.search("^([mM][gW]?|[mM][A-Z][a-z]*|[kKMGT][bB])$", unit) else unit.casefold()


def are_one_unit(suffixes: Collection[str], numbers: int, has_words: bool) -> bool:
    """Return whether a column with so many distinct numbers is of quantities, and not of levels."""
    written = [suffix for suffix in suffixes if suffix]
    is_apart = any(suffix.startswith(" ") for suffix in written)
    if has_words:
        fewest = VARIED
    elif is_apart:
        fewest = 2
    elif any(map(_is_known, written)):
        fewest = 3
    else:
        fewest = VARIED
    return len(set(map(unit_of, written))) == 1 and numbers >= fewest


def are_mixed_units(suffixes: Collection[str], numbers: int) -> bool:
    """Return whether suffixes are units, and not sizes, words of addresses or letters of seats."""
    written = [suffix for suffix in suffixes if suffix]
    are_few = 1 < len(set(map(unit_of, written))) <= FEW_UNITS
    are_words = all(len(suffix) > 1 or suffix.islower() for suffix in written)
    return numbers >= VARIED and are_few and are_words and any(map(_is_known, written))


def _is_known(suffix: str) -> bool:
    return bool(re.fullmatch(MEASURE, suffix.strip()))


def may_be_omitted(unit: str) -> bool:
    """Return whether a bare number may be in this unit.

    It may be in cc, but not in k, million, or a unit that is unknown and could be a multiplier.
    """
    return unit.lower() not in ("k", "m", "mm") and _is_known(unit)
