"""Dates and times as days since 1970-01-01, in UTC where they give a time zone."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...support.tensors import Floats

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
NAME = (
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
    rf"{DAY}(?:st|nd|rd|th|\.)?[- ]{NAME}[-, ]+{ANY_YEAR}",
    f"{NAME} {DAY}(?:st|nd|rd|th)?,? {YEAR}",
    rf"{MONTHS_YEAR}[-/](?P<month>\d\d)(?P<day>)",
    rf"(?P<month>\d\d?)/{MONTHS_YEAR}(?P<day>)",
    f"{NAME}[- ]{YEAR}(?P<day>)",
)
BY_ORDER = {
    "day-first": f"{DAY}[-/.]{MONTH}[-/.]{ANY_YEAR}",
    "month-first": f"{MONTH}[-/.]{DAY}[-/.]{ANY_YEAR}",
}


def read_dates(text: pa.Array, order: str) -> Floats:
    """Days, reading 01/02/2024 "day-first" or "month-first"; NaN where a cell is not a date."""
    text, days = pc.ascii_lower(text), np.full(len(text), np.nan)
    for pattern in (*UNAMBIGUOUS, BY_ORDER[order]):
        unread = np.flatnonzero(np.isnan(days))
        parts = pc.extract_regex(text.take(unread), f"^{pattern}{TIME}$")
        if len(matched := unread[parts.is_valid().to_numpy(zero_copy_only=False)]):
            days[matched] = _days(parts.drop_null())
    return days


def _days(parts: pa.StructArray) -> Floats:
    def number(name: str, absent: str = "0") -> Floats:
        digits = parts.field(name)
        return np.asarray(pc.cast(pc.if_else(pc.equal(digits, ""), absent, digits), pa.float64()))

    def is_(name: str, start: str) -> pa.Array:
        return np.asarray(pc.starts_with(parts.field(name), start))

    named = pc.index_in(pc.utf8_slice_codeunits(parts.field("month"), 0, 3), pa.array(MONTHS))
    month = np.asarray(pc.add(named, 1)) if named.null_count == 0 else number("month")
    year = number("year")
    day = number("day", absent="1")
    hour = number("hour")
    short = np.asarray(pc.utf8_length(parts.field("year"))) == 2
    year = year + short * np.where(year < 69, 2000, 1900)  # as POSIX does
    months = ((year - 1970) * 12 + month - 1).astype("int64").astype("datetime64[M]")
    first, following = (m.astype("datetime64[D]").astype("int64") for m in (months, months + 1))
    real = (month >= 1) & (month <= 12) & (day >= 1) & (day <= following - first) & (hour <= 24)

    hour = np.where(is_("half", "a"), hour % 12, np.where(is_("half", "p"), hour % 12 + 12, hour))
    zone_sign = np.where(is_("zone_hours", "-"), -1, 1)
    minutes = (hour - number("zone_hours")) * 60 + number("minute")
    seconds = (minutes - zone_sign * number("zone_minutes")) * 60 + number("second")
    return np.where(real, first + day - 1 + seconds / 86400, np.nan)


def two_digit_years(text: pa.Array, days: Floats) -> set[int]:
    """The years that were chosen for those of the dates that have no century."""
    in_full = np.asarray(pc.match_substring_regex(text, r"^[^:]*\d{4}").fill_null(True))
    short = days[~np.isnan(days) & ~in_full]
    years = short.astype("int64").astype("datetime64[D]").astype("datetime64[Y]")
    return set((np.unique(years).astype("int64") + 1970).tolist())


def temporal_days(values: pa.Array) -> Floats:
    """The same for Arrow's dates and timestamps, and the length in days of its durations."""
    times = values.to_numpy(zero_copy_only=False)
    since = times - np.datetime64(0, "D") if times.dtype.kind == "M" else times
    whole = since.astype("timedelta64[D]")
    days: Floats = whole / np.timedelta64(1, "D") + (since - whole) / np.timedelta64(1, "D")
    return days
