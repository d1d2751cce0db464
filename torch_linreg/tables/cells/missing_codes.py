"""Handle numbers and words that stand for a missing value.

The user may declare them, for any column as -99 or for one as age=-99. An undeclared number is
suspected if it looks like a code and lies far outside the rest of its column, as -999 may.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..options import scope_of
from ..table import Table
from .values import as_text, plain_array

Declared: TypeAlias = Mapping[str, Sequence[str]]  # by column

NINES = r"(?:0\.)?9[9.]*[6-9]"  # 99, 998, 99.99
OF_EITHER_SIGN = rf"{NINES}|999\d|77+|88+|32767|214748364[78]|\d{{21,}}"
NEGATIVE = r"[1-9]|[1-9]\d?00+|\d?999[\d.]*|(\d)\1\1+|32768"  # -1, -9900, -999.25, -666
LIKE_A_CODE = re.compile(rf"-(?:{NEGATIVE})|-?(?:{OF_EITHER_SIGN})|65535")
MAX_CODES = 12  # at each end of a batch
WIDE = 9  # a gap that is no accident of small whole numbers


def applies_to(table: Table, entry: str) -> bool:
    """Return whether an entry of `na` is for every column, or for one that the table has."""
    name, _ = scope_of(entry)
    return name is None or table.has(name)


def by_column(entries: Iterable[str], table: Table) -> Declared:
    """Return the values that the entries declare for each column."""
    declared = dict[str, list[str]]()
    for name, value in map(scope_of, entries):
        for column in table.columns if name is None else [table.find(name)]:
            declared.setdefault(column, []).append(value)
    return declared


def numbers_among(values: Iterable[str]) -> list[float]:
    numbers = []
    for value in values:
        with suppress(ValueError):
            numbers.append(float(re.sub(r",(?=\d\d?$)", ".", value)))  # -99,9
    return numbers


def with_nulls(cells: pa.Table, declared: Declared) -> pa.Table:
    """Put nulls in place of the declared values.

    Text matches in any case. That 9.0 is a declared 9 is left to `read_values`.
    """
    for name in declared.keys() & set(cells.column_names):
        at = cells.column_names.index(name)
        column = cells[name]
        if pa.types.is_floating(column.type):
            with np.errstate(over="ignore"):
                codes = np.array(numbers_among(declared[name]), f"f{column.type.byte_width}")
            is_gap = pa.array(np.isin(np.asarray(column), codes))
        else:
            is_gap = _matches(column, declared[name])
        if pc.any(is_gap).as_py():
            # Arrow cannot pick from every type, such as Polars' text. Categories keep their order.
            plain = column if pa.types.is_dictionary(column.type) else plain_array(column)
            cells = cells.set_column(at, name, pc.if_else(is_gap, None, plain))
    return cells


def _matches(column: pa.ChunkedArray, values: Sequence[str]) -> pa.Array:
    text = pc.utf8_trim_whitespace(as_text(plain_array(column)))
    return pc.is_in(pc.utf8_lower(text), pc.utf8_lower(pa.array(values)))


@dataclass(frozen=True)
class Extremes:
    """This holds a column's code-like values at either end, and the range of the rest."""

    codes: Counter[float] = field(default_factory=Counter)
    least: float = math.inf
    most: float = -math.inf

    @staticmethod
    def of(values: NDArray[Any], least: Any, most: Any) -> "Extremes":
        """Find the extremes of a batch. Its least and most values as a rule settle them."""
        codes = Counter[float]()
        while len(codes) < MAX_CODES:
            ends = set(filter(is_like_a_code, (least, most)))
            if not ends:
                break
            for end in ends:
                codes[float(format_code(end))] = int(np.count_nonzero(values == end))
                values = values[values != end]
            finite = values[np.isfinite(values)]
            if not finite.size:
                return Extremes(codes)
            least = finite.min()
            most = finite.max()
        return Extremes(codes, float(least), float(most))

    def merge(self, other: "Extremes") -> "Extremes":
        least = min(self.least, other.least)
        most = max(self.most, other.most)
        return Extremes(self.codes + other.codes, least, most)

    def without(self, codes: Collection[float]) -> "Extremes":
        left = Counter({code: rows for code, rows in self.codes.items() if code not in codes})
        return Extremes(left, self.least, self.most)

    @property
    def bounds(self) -> list[float]:
        """Return the range of all values, rounded outward to one digit to give no row away."""
        ends = min([self.least, *self.codes]), max([self.most, *self.codes])
        pairs = zip((ROUND_FLOOR, ROUND_CEILING), ends, strict=True)
        rounded = [float(Context(1, way).create_decimal(repr(end))) for way, end in pairs]
        return rounded if all(map(math.isfinite, rounded)) else []

    def suspects(self, is_varied: bool) -> list[float]:
        """Return the codes that repeat, far outside the rest. Those near it become part of it."""
        least = self.least
        most = self.most
        left = set(self.codes)
        while left:
            gap, code = min((max(least - code, code - most), code) for code in left)
            is_far = 0 < (most - least) * (1 if gap >= WIDE else 3) < gap
            if is_far or (is_varied and _has_the_wrong_sign(code, least)):
                break
            least = min(least, code)
            most = max(most, code)
            left.remove(code)
        return sorted(code for code in left if self.codes[code] > 1)


def is_like_a_code(value: Any) -> bool:
    return bool(LIKE_A_CODE.fullmatch(format_code(value))) and (value < 0 or value > 50)


def _has_the_wrong_sign(code: float, least: float) -> bool:
    """Return whether a code is negative where the values are not, as -200 is beside counts.

    Their size does not matter, but -1 must also be well short of them.
    """
    is_plain = least - code >= WIDE or bool(re.fullmatch(f"-{NINES}", format_code(code)))
    return is_plain and code < 10 * min(least, 0)


def format_code(value: Any) -> str:
    """Format a number in the fewest digits that its type needs."""
    return np.format_float_positional(value, trim="-")
