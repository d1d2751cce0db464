"""Count the kinds of cell in a column, so that it is typed from all its rows."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from .extremes import Extremes
from .numbers import VARIED
from .suffixes import are_flags, are_one_unit, unit_of

# "number" and "date" read the same either way. Those with "?" have two different readings.
NUMBER_KINDS = ("number", "point", "comma", "point?", "comma?", "infinite")
DATE_KINDS = ("date", "day-first", "month-first", "date?")
MAX_EXAMPLES = 16

Kind: TypeAlias = Literal["number", "date", "text", "empty"]


class Cell(NamedTuple):
    row: int
    text: str

    @staticmethod
    def at(row: int, cells: pa.Array, start: int) -> "Cell":
        """Of a batch whose first row is `start`."""
        return Cell(start + row, str(cells[row].as_py()))


@dataclass
class Profile:
    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, Cell] = field(default_factory=dict)  # of each kind
    signs: dict[str, Cell] = field(default_factory=dict)  # the first with each currency, % or ""
    suffixes: dict[str, Cell] = field(default_factory=dict)  # likewise: see suffixes.py
    words: set[str] = field(default_factory=set)  # a few distinct ones
    numbers: set[float] = field(default_factory=set)  # likewise
    short_years: set[int] = field(default_factory=set)  # as read, of dates with two digits for one
    lookalikes: Counter[str] = field(default_factory=Counter)  # see lookalikes.py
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
            _declared(self.declared, later.declared),
            self.kept_as_numbers or later.kept_as_numbers,
        )

    @property
    def kind(self) -> Kind:
        """What the cells hold, whatever the column's type declares."""
        numbers = self.count((*NUMBER_KINDS, "duration"))
        dates = self.count(DATE_KINDS)
        words = self.counts["word"] if self.has_words else 0
        if self.units and not are_one_unit(self.suffixes, len(self.numbers), bool(words)):
            numbers = numbers - self.counts["suffixed"]
            words = words + self.counts["suffixed"]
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
        """Whether it holds numbers or dates, with nothing else but marks for missing ones."""
        return self.kind in ("number", "date") and not self.counts["word"]

    @property
    def units(self) -> dict[str, Cell]:
        """The first number with each, in order."""
        units = dict[str, Cell]()
        if any(self.signs) or not are_flags(self.suffixes):  # beside pounds, 50 p is pence
            for suffix in sorted(filter(None, self.suffixes), key=self.suffixes.__getitem__):
                units.setdefault(unit_of(suffix), self.suffixes[suffix])
        return units

    @property
    def unit(self) -> str:
        """Any currency or % sign, then a space and any unit; or "fraction" if none is beyond 1."""
        written = max(self.signs, default="") + "".join(f" {unit}" for unit in self.units)
        return written or ("fraction" if 0 < self.largest <= 1 else "")

    @property
    def has_words(self) -> bool:
        """The column's unit alone is none, but a missing number."""
        return not self.units.keys() >= set(map(unit_of, self.words))

    @property
    def has_many_words(self) -> bool:
        """Whether it has as many different words as were looked for, or none that repeats."""
        return len(self.words) >= min(MAX_EXAMPLES, self.counts["word"])

    @property
    def examples(self) -> set[str]:
        """Of a column of text."""
        return self.words | {cell.text for cell in self.units.values()}

    def count(self, kinds: tuple[str, ...]) -> int:
        return sum(self.counts[kind] for kind in kinds)

    def earliest(self, kinds: tuple[str, ...]) -> Cell | None:
        return min((self.first[kind] for kind in kinds if kind in self.first), default=None)

    def add(self, kind: str, where: NDArray[np.bool_], cells: pa.Array, start: int) -> None:
        if where.any():
            self.counts[kind] += int(np.count_nonzero(where))
            self.first[kind] = Cell.at(int(where.argmax()), cells, start)


def _earliest(a: dict[str, Cell], b: dict[str, Cell]) -> dict[str, Cell]:
    return {key: min(cell, a.get(key, cell)) for key, cell in (a | b).items()}


def _declared(a: list[str] | None, b: list[str] | None) -> list[str] | None:
    """Parts of a table may each declare only the levels they use, and then give no common order."""
    if a is None or b is None:
        return b if a is None else a
    shorter, longer = sorted([a, b], key=len)
    return longer if set(shorter) <= set(longer) else []
