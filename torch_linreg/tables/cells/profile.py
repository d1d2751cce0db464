"""Count the kinds of cell in a column, so that it is typed from all of its rows.

Each batch gets a profile, and the profiles are merged. Lookalikes are cells that read as numbers or
dates, in a column that as a whole may suggest something else.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import option
from ..table import SYMBOLS, string_buffers
from .missing_codes import Extremes
from .values import (
    CURRENCY,
    LIKE_THOUSANDS,
    MONTH_NAME,
    VARIED,
    are_flags,
    are_one_unit,
    as_text,
    is_numeric,
    is_temporal,
    plain_array,
    plain_dates,
    plain_numbers,
    read_dates,
    read_numbers,
    signs,
    split_suffixes,
    two_digit_years,
    undecorated,
    unit_of,
    without_marks,
)

# "number" and "date" read the same either way. Those with "?" have two different readings.
NUMBER_KINDS = ("number", "point", "comma", "point?", "comma?", "infinite")
DATE_KINDS = ("date", "day-first", "month-first", "date?")
MAX_EXAMPLES = 16

Kind: TypeAlias = Literal["number", "date", "text", "empty"]

MAY_BE_A_VALUE = rf"^\W*(?:{CURRENCY}\W*)?\d|(?i)^(?:{MONTH_NAME})\W\d|^\W*inf"
MAX_DECLARED = 100_000  # levels whose order is kept

CHOICES = r"(?:0|[1-9]\d?)(?:,[1-9]\d?)?"
YEAR_SPAN = r"\d{4}[-/]\d\d"
LOOKALIKE = f"^(?:{CHOICES}|{YEAR_SPAN})$"


class Cell(NamedTuple):
    row: int
    text: str

    @staticmethod
    def at(row: int, cells: pa.Array, start: int) -> "Cell":
        """Return a cell of a batch whose first row is `start`."""
        return Cell(start + row, str(cells[row].as_py()))


@dataclass
class Profile:
    """A profile has a column's counts of each kind of cell, with examples for messages."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, Cell] = field(default_factory=dict)  # of each kind
    signs: dict[str, Cell] = field(default_factory=dict)  # the first with each currency, % or ""
    suffixes: dict[str, Cell] = field(default_factory=dict)  # the first with each suffix or ""
    words: set[str] = field(default_factory=set)  # a few distinct ones
    numbers: set[float] = field(default_factory=set)  # a few distinct ones
    short_years: set[int] = field(default_factory=set)  # as read, of dates with two digits for one
    lookalikes: Counter[str] = field(default_factory=Counter)  # the cells that match LOOKALIKE
    precision: float = 2.0**-52
    largest: float = 0.0
    extremes: Extremes = field(default_factory=Extremes)
    declared: list[str] | None = None  # the levels of a categorical type, if in a known order
    kept_as_numbers: bool = False  # some batch of it, whose spelling is therefore lost

    def merge(self, later: "Profile") -> "Profile":
        return Profile(
            self.counts + later.counts,
            _earliest(self.first, later.first),
            _earliest(self.signs, later.signs),
            _earliest(self.suffixes, later.suffixes),
            set(sorted(self.words | later.words)[:MAX_EXAMPLES]),
            set(sorted(self.numbers | later.numbers)[:MAX_EXAMPLES]),
            self.short_years | later.short_years,
            self.lookalikes + later.lookalikes,
            max(self.precision, later.precision),
            max(self.largest, later.largest),
            self.extremes.merge(later.extremes),
            _merge_declared(self.declared, later.declared),
            self.kept_as_numbers or later.kept_as_numbers,
        )

    @property
    def kind(self) -> Kind:
        """Return what the cells hold, whatever the column's type declares."""
        numbers = self.count((*NUMBER_KINDS, "duration"))
        dates = self.count(DATE_KINDS)
        words = self.counts["word"] if self.has_words else 0
        if self.units and not are_one_unit(self.suffixes, len(self.numbers), bool(words)):
            numbers -= self.counts["suffixed"]
            words += self.counts["suffixed"]
            if words > numbers + dates:
                return "text"
        # One word such as "unknown" in most rows does not make varied numbers into levels.
        placeholder = len(self.words) <= 2 and len(self.numbers) >= VARIED
        if words > numbers + dates and not placeholder:
            return "text"
        if not numbers + dates:
            return "text" if self.counts["symbol"] else "empty"
        return "date" if dates > numbers else "number"

    @property
    def only_values(self) -> bool:
        """Return whether it holds only numbers or dates, and marks for missing ones."""
        return self.kind in ("number", "date") and not self.counts["word"]

    @property
    def units(self) -> dict[str, Cell]:
        """Return the first number with each unit, in order."""
        units = dict[str, Cell]()
        if any(self.signs) or not are_flags(self.suffixes):  # beside pounds, 50 p is pence
            for suffix in sorted(filter(None, self.suffixes), key=self.suffixes.__getitem__):
                units.setdefault(unit_of(suffix), self.suffixes[suffix])
        return units

    @property
    def unit(self) -> str:
        """Return any currency or % sign, then a space and any unit.

        With neither, it is "fraction" if no number is beyond 1.
        """
        written = max(self.signs, default="") + "".join(f" {unit}" for unit in self.units)
        return written or ("fraction" if 0 < self.largest <= 1 else "")

    @property
    def has_words(self) -> bool:
        """Return whether it has words. The column's unit alone is only a missing number."""
        return not self.units.keys() >= set(map(unit_of, self.words))

    @property
    def has_many_words(self) -> bool:
        """Return whether it has as many distinct words as were looked for, or none repeats."""
        return len(self.words) >= min(MAX_EXAMPLES, self.counts["word"])

    @property
    def examples(self) -> set[str]:
        """Return a few cells of a column of text."""
        return self.words | {cell.text for cell in self.units.values()}

    def count(self, kinds: tuple[str, ...]) -> int:
        return sum(self.counts[kind] for kind in kinds)

    def earliest(self, kinds: tuple[str, ...]) -> Cell | None:
        return min((self.first[kind] for kind in kinds if kind in self.first), default=None)

    def add(self, kind: str, where: NDArray[np.bool_], cells: pa.Array, start: int) -> None:
        if where.any():
            self.counts[kind] += int(np.count_nonzero(where))
            self.first[kind] = Cell.at(int(where.argmax()), cells, start)


def profile(column: pa.ChunkedArray, start: int) -> tuple[Profile, pa.Array | None]:
    """Return a batch's profile, and its text as numbers or dates if they can stand in for it."""
    cells = plain_array(column)
    result = Profile(declared=_declared_levels(column))
    if is_temporal(cells):
        kind = "duration" if pa.types.is_duration(cells.type) else "date"
        result.add(kind, _mask(cells.is_valid()), cells, start)
    elif is_numeric(cells):
        _add_plain(result, cells.to_numpy(zero_copy_only=False), cells, start)
        if pa.types.is_floating(cells.type):
            result.precision = float(np.finfo(f"f{cells.type.byte_width}").eps)
    elif values := _unless_all_null(plain_numbers(cells)):
        floats = values.to_numpy(zero_copy_only=False)
        _add_plain(result, floats, cells, start)
        _note_points(result, cells, values, start)
        if "point" in result.first or "point?" not in result.first:  # else 1.234 may mean 1234
            return result, pa.array(floats)
    elif values := _unless_all_null(plain_dates(cells)):
        result.add("date", _mask(values.is_valid()), cells, start)
        return result, values
    else:
        _add_written(result, cells, start)
    return result, None


def _earliest(a: dict[str, Cell], b: dict[str, Cell]) -> dict[str, Cell]:
    return {key: min(cell, a.get(key, cell)) for key, cell in (a | b).items()}


def _merge_declared(a: list[str] | None, b: list[str] | None) -> list[str] | None:
    """Merge two declared orders of levels.

    Parts of a table may each declare only the levels they use, and then give no common order.
    """
    if a is None or b is None:
        return b if a is None else a
    shorter, longer = sorted([a, b], key=len)
    return longer if set(shorter) <= set(longer) else []


def _declared_levels(column: pa.ChunkedArray) -> list[str] | None:
    if not pa.types.is_dictionary(column.type):
        return None
    if pa.types.is_unsigned_integer(column.type.index_type) and not column.type.ordered:
        return []  # Polars' Categorical, whose dictionary is in order of arrival
    levels = column.unify_dictionaries().chunk(0).dictionary[:MAX_DECLARED]
    return list(as_text(plain_array(pa.chunked_array([levels]))).to_pylist())


def _unless_all_null(values: pa.Array | None) -> pa.Array | None:
    return values if values and values.null_count < len(values) else None


def _add_plain(result: Profile, values: NDArray[Any], cells: pa.Array, start: int) -> None:
    """Profile numbers that are stored as such, or that Arrow has read."""
    least = values.min()
    most = values.max()
    if np.isfinite(least) and np.isfinite(most):
        result.counts["number"] = len(values)
        result.first["number"] = Cell.at(0, cells, start)
    else:
        result.add("number", np.isfinite(values), cells, start)
        least = np.fmin.reduce(values)
        most = np.fmax.reduce(values)
        if np.isinf(least) or np.isinf(most):
            result.add("infinite", np.isinf(values), cells, start)
    if "number" not in result.first:
        return
    result.largest = max(float(most), -float(least))
    result.extremes = Extremes.of(values, least, most)
    row = result.first["number"].row - start
    some = {*filter(math.isfinite, values[row : row + 256].tolist())}
    result.numbers = set(sorted(some)[:MAX_EXAMPLES])
    if result.largest:
        row = row if values[row] else int((np.abs(values) > 0).argmax())
        bare = Cell.at(row, cells, start)
        result.signs[""] = bare
        result.suffixes[""] = bare


def _note_points(result: Profile, cells: pa.Array, numbers: pa.Array, start: int) -> None:
    """Note one cell that shows the point to be decimal; failing that, one that leaves it open."""
    first = result.first.get("number")
    if first and "." in first.text and not re.fullmatch(LIKE_THOUSANDS, first.text.strip()):
        result.first["point"] = first
        return
    if not (string_buffers(cells)[1] == ord(".")).any():
        return
    for part in (cells[:64], cells):
        is_a_number = _mask(numbers[: len(part)].is_valid())
        dotted = np.flatnonzero(_mask(pc.match_substring(part, ".")) & is_a_number)
        text = pc.utf8_trim_whitespace(part.take(dotted))
        like_thousands = pc.match_substring_regex(text, LIKE_THOUSANDS)
        for kind, where in (("point", pc.invert(like_thousands)), ("point?", like_thousands)):
            for row in dotted[_mask(where)][:1]:
                result.first[kind] = Cell.at(int(row), cells, start)
        if "point" in result.first:
            return
    # No way of writing decimals gives both 950 and 1.200.
    if len(dotted) < result.counts["number"] and pc.any(pc.ends_with(text, "0")).as_py():
        result.first["grouped"] = result.first["point?"]


def _add_written(result: Profile, cells: pa.Array, start: int) -> None:
    """Profile text the slow way, which is taken once for each distinct text."""
    encoded = cells.dictionary_encode(null_encoding="encode")
    text = without_marks(encoded.dictionary)
    indices = np.asarray(encoded.indices)
    symbols = _mask(pc.match_substring_regex(text, f"^(?:{SYMBOLS})$"))
    result.add("symbol", symbols[indices], cells, start)
    text = pc.if_else(symbols, None, text)
    if not pc.any(pc.match_substring_regex(text, MAY_BE_A_VALUE)).as_py():
        result.add("word", _mask(text.is_valid())[indices], cells, start)
        result.words = set(text.drop_null()[:MAX_EXAMPLES].to_pylist())
        return
    rest, suffix = split_suffixes(text)
    bare = undecorated(rest)
    sign = signs(rest).fill_null("")
    point, comma = (np.asarray(read_numbers(bare, decimal)) for decimal in ("point", "comma"))
    by_point = ~np.isnan(point)
    by_comma = ~np.isnan(comma)
    number = by_point | by_comma
    day_first = np.full(len(text), np.nan)
    month_first = np.full(len(text), np.nan)
    day_first[~number] = read_dates(text.filter(~number), "day-first")
    month_first[~number] = read_dates(text.filter(~number), "month-first")
    by_day = ~np.isnan(day_first)
    by_month = ~np.isnan(month_first)
    has_comma = _mask(pc.match_substring(bare, ","))
    in_dollars = _mask(pc.match_substring_regex(text, r"^[-+(]?[$£]"))  # $1,234 has no decimals
    says_infinity = _mask(pc.match_substring_regex(text, "(?i)^[-+]?inf(inity)?$"))

    tests = {
        "missing": _mask(text.is_null()),
        "infinite": np.isinf(point) | says_infinity,
        "number": point == comma,
        "point": by_point & (~by_comma | (has_comma & in_dollars)),
        "comma": by_comma & ~by_point,
        "comma?": number & has_comma,
        "point?": number,
        "date": day_first == month_first,
        "date?": by_day & by_month,
        "day-first": by_day,
        "month-first": by_month,
        "word": ~number,
    }
    kinds = np.argmax(list(tests.values()), axis=0)  # the first test that each text passes
    for index, kind in enumerate(tests):
        if kind != "missing":
            result.add(kind, (kinds == index)[indices], cells, start)

    def firsts(labels: pa.Array, among: NDArray[np.bool_]) -> dict[str, Cell]:
        """Return the first cell with each of a few labels."""
        few = labels.filter(among).unique()[:MAX_EXAMPLES].to_pylist()
        having = {label: (among & _mask(pc.equal(labels, label)))[indices] for label in few}
        return {label: Cell.at(int(rows.argmax()), cells, start) for label, rows in having.items()}

    suffixed = number & _mask(pc.not_equal(suffix, ""))
    result.add("suffixed", suffixed[indices], cells, start)
    result.signs = firsts(sign, number & (point != 0))
    result.suffixes = firsts(suffix, suffixed | (number & (point != 0)))
    if number.any():
        values = np.where(by_point, point, comma)
        result.largest = float(np.abs(np.fmax(point, comma)[number]).max())
        result.extremes = Extremes.of(values[indices], np.nanmin(values), np.nanmax(values))
        result.numbers = set(np.unique(values[number])[:MAX_EXAMPLES].tolist())
    result.short_years = two_digit_years(text, np.fmax(day_first, month_first))
    odd = _mask(pc.match_substring_regex(text, LOOKALIKE))
    times = np.bincount(indices, minlength=len(text))[odd].tolist()
    result.lookalikes = Counter(dict(zip(text.filter(odd).to_pylist(), times, strict=True)))
    result.words = set(text.filter(kinds == len(tests) - 1)[:MAX_EXAMPLES].to_pylist())


def _mask(flags: pa.Array) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False))


def may_be_lists(lookalikes: Counter[str], commas: int) -> bool:
    """Return whether each comma could part two ticked choices, as in 1,2 where 2 is also seen."""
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


def date_ambiguity(lookalikes: Counter[str], dates: int, short_years: set[int]) -> str | None:
    """Say why a column's dates may be misread: as spans of years, or in the wrong century."""
    shaped = (cell for cell in lookalikes if re.fullmatch(YEAR_SPAN, cell))
    spans = [cell for cell in shaped if (int(cell[:4]) + 1) % 100 == int(cell[5:])]
    if len(spans) > 2 and sum(map(lookalikes.__getitem__, spans)) == dates:
        return (
            f"each cell, like {min(spans)!r}, could be a span of two years and not a month. Write "
            f"the first year alone, or the month with a day, or give it to {option('categorical')}."
        )
    if _span_a_false_century(short_years):
        return (
            f"its two-digit years would run from {min(short_years)} to {max(short_years)}, which "
            "looks like the wrong century for some. Write the years with four digits."
        )
    return None


def _span_a_false_century(years: set[int]) -> bool:
    """Return whether the years would lie closer if the latest belonged to the century before."""
    if max(years, default=0) < 2040:
        return False
    return bool(np.diff(sorted(years)).max(initial=0) > min(years) + 100 - max(years))
