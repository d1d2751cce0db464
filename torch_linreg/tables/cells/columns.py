"""Decide what each column holds and how it is written, refusing to guess.

That includes refusing words among numbers, mixed units, and numbers that may be codes for a missing
value. Wherever `or_levels` is true, the advice says that the column could be levels.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import TypeAlias

import pyarrow as pa

from ...errors import InputError, option, repeated
from ...support.parallel import in_parallel
from ...support.text import listed
from ..find.body import empty_table
from ..options import ReadOptions
from ..table import FILE_ROWS, BatchCache, CellBatch, Table, quote_cell
from .missing_codes import (
    Extremes,
    by_column,
    format_code,
    is_like_a_code,
    numbers_among,
    with_nulls,
)
from .profile import (
    DATE_KINDS,
    NUMBER_KINDS,
    Cell,
    Kind,
    Profile,
    date_ambiguity,
    may_be_lists,
    profile,
)
from .values import VARIED, Style, are_mixed_units, is_numeric, may_be_omitted, unit_of

STYLES = {"number": ("point", "comma"), "date": ("day-first", "month-first")}
AMBIGUOUS_KINDS = {"number": ("point?", "comma?"), "date": ("date?",)}
OPTIONS = {"number": "decimal", "date": "dates"}
AMBIGUITIES = {"number": "a decimal or a thousands separator", "date": "day or month first"}

_BadCell: TypeAlias = tuple[Cell, str] | None  # with the rest of a sentence about it


Profiles: TypeAlias = dict[str, Profile]


class Columns:
    """This holds what one pass over a table found in each column, and the batches that it read.

    Text that is plainly numbers is kept as numbers, unless its column is named in `verbatim`. With
    `unchanged`, every cell is kept as it was, even one that is declared missing.
    """

    def __init__(
        self,
        table: Table,
        options: ReadOptions,
        verbatim: Collection[str] = (),
        unchanged: bool = False,
    ) -> None:
        self.table = table
        self.verbatim = set(verbatim)
        self.unchanged = unchanged
        self.na = by_column(options.na, table)
        self.not_na = by_column(options.not_na, table)
        self.given = {"number": options.decimal, "date": options.dates}
        self.batches = BatchCache(self._reread if table.reread else None)
        self.file_rows = Counter[int]()
        # Files with different delimiters have different origins, and prove nothing of each other.
        own: dict[str, Profiles] = {}
        for start, rows, found in self._scan():
            self.file_rows[start // FILE_ROWS] += rows
            own = _by_delimiter(own, {table.delimiter(start): found})
        self.by_delimiter = table.ranks.merge(own, _by_delimiter)
        self.profiles = reduce(_merged, self.by_delimiter.values(), Profiles())
        self.file_rows, notices = table.ranks.merge((self.file_rows, table.notices()))
        self._in_use: dict[str, set[str]] = {}
        self.notices = tuple(dict.fromkeys(notices))
        if not self.file_rows.total():
            raise empty_table(table.source)

    def _scan(self) -> Iterator[tuple[int, int, Profiles]]:
        """Yield each part's start, rows and profiles. Large files of numbers go unread."""
        statistics = self.table.statistics()
        if self.na or any(_may_have_codes(ranges.cells) for ranges, _ in statistics):
            statistics = []
        size = sum(rows * ranges.cells.nbytes // 2 for ranges, rows in statistics)
        if not self.batches.forgo(size):
            for batch, found in in_parallel(self._profile, self.table.batches):
                self.batches.add(batch)
                yield batch.start, len(batch.cells), found
            return
        first = next(self.table.batches)  # for examples of its cells
        yield first.start, 0, self._profile(first)[1]
        for ranges, rows in statistics:
            found = self._profile(ranges)[1]
            for column in found.values():
                column.counts["number"] = rows
            yield ranges.start, rows, found

    def _profile(self, batch: CellBatch) -> tuple[CellBatch, dict[str, Profile]]:
        found = {}
        kept = {}
        cells = with_nulls(batch.cells, self.na)
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            found[name], numbers = profile(column, batch.start)
            as_written = self.unchanged or name in self.verbatim or found[name].declared is not None
            kept[name] = column if numbers is None or as_written else numbers
            is_typed = numbers is not None or is_numeric(column)
            found[name].kept_as_numbers = is_typed and not as_written
        return batch if self.unchanged else CellBatch(batch.start, pa.table(kept)), found

    def _reread(self) -> Iterator[CellBatch]:
        assert self.table.reread
        for start, cells in self.table.reread():
            yield CellBatch(start, cells if self.unchanged else with_nulls(cells, self.na))

    def kind(self, name: str) -> Kind:
        found = self.profiles[name]
        return found.kind if found.declared is None else "text"

    @property
    def text_kept_as_numbers(self) -> list[str]:
        """Return the text columns of which a part was kept as numbers, so 3.10 became 3.1."""
        profiles = self.profiles.items()
        return [n for n, found in profiles if found.kept_as_numbers and self.kind(n) == "text"]

    def style(self, name: str, kind: str, codes: bool = True, usual: str | None = None) -> Style:
        """Return how the column writes its numbers or dates, after checking every cell is one.

        The user's option decides, or its own cells; or else the other columns together with the
        `usual` style. With `codes`, a stray cell may mean that the column should be levels.
        """
        found = self.profiles[name]
        self._refuse_strays(name, kind, codes)
        notices = _suffix_notices(name, found, codes)
        gaps = numbers_among(self.na.get(name, ())) if kind == "number" else []
        own = {style: found.first[style] for style in STYLES[kind] if style in found.first}
        if given := self.given[kind]:
            for other in own.keys() - {given}:
                what = f"does not fit {option(OPTIONS[kind], given)}. Correct one"
                raise self._error(name, own[other], what)
            return Style(kind, given, notices, gaps)
        like = "the fitted table" if usual else "other columns"
        for delimiter, profiles in self.by_delimiter.items():
            if usual != "comma":
                self._refuse_lists(name, delimiter)
            unclear = profiles[name].earliest(AMBIGUOUS_KINDS[kind])
            if unclear and not profiles[name].earliest(STYLES[kind]):
                style, voted = self._resolve_style(name, kind, unclear, usual, delimiter)
                own.setdefault(style, unclear)
                read = (
                    f"Read {quote_cell(unclear.text)} in {name!r} as {option(OPTIONS[kind], style)}"
                )
                if voted:
                    notices.append(f"{read}, like {like}.")
        if len(own) == 2:
            earlier, later = sorted(own.values())
            what = f"and the earlier {quote_cell(earlier.text)} are written in different styles, "
            what += f"{' and '.join(STYLES[kind])}. Write the column one way"
            raise self._error(name, later, what)
        return Style(kind, next(iter(own), None), notices, gaps)

    def _refuse_lists(self, name: str, delimiter: str) -> None:
        found = self.by_delimiter[delimiter][name]
        if _may_be_lists(found, delimiter) and "comma" not in self._styles_in_use(delimiter):
            advice = f"Give {option('decimal', 'comma')}, or {option('categorical')} for a level"
            what = f"is ambiguous: it could be a decimal or a list of choices. {advice} per list"
            raise self._error(name, found.first["comma"], what)

    def _resolve_style(
        self, name: str, kind: str, unclear: Cell, usual: str | None, delimiter: str
    ) -> tuple[str, bool]:
        """Return the style of a column whose cells read both ways, and whether others chose it."""
        found = self.by_delimiter[delimiter][name]
        votes = (self._styles_in_use(delimiter) | {usual}) & set(STYLES[kind])
        only_points = found.earliest(("comma?", "date?")) is None
        if only_points and ("grouped" in found.first or "€" in found.signs) and usual != "point":
            votes |= {"comma"} if votes else {"point", "comma"}
        elif only_points and votes <= {"point"} and (votes or delimiter != ";"):
            return "point", False
        if len(votes) != 1:
            advice = " or ".join(option(OPTIONS[kind], style) for style in STYLES[kind])
            what = f"is ambiguous: it could have {AMBIGUITIES[kind]}, and nothing settles which"
            raise self._error(name, unclear, f"{what}. Give {advice}")
        return str(votes.pop()), True

    def require_unit(self, name: str, fitted: str) -> None:
        if bad_cell := _cell_unlike_fitted_unit(self.profiles[name], fitted):
            raise self._error(name, *bad_cell)

    def _error(self, name: str, cell: Cell, what: str) -> InputError:
        return self.table.error(cell.row, name, f"{quote_cell(cell.text)} {what}.")

    def _styles_in_use(self, delimiter: str) -> set[str]:
        if delimiter not in self._in_use:
            self._in_use[delimiter] = {
                style
                for name, found in self.by_delimiter[delimiter].items()
                for style in STYLES.get(self.kind(name), ())
                if style in found.first
                and not (style == "comma" and _may_be_lists(found, delimiter))
            }
        return self._in_use[delimiter]

    def _refuse_strays(self, name: str, kind: str, codes: bool) -> None:
        found = self.profiles[name]
        if bad_cell := _stray_cell(found, kind, codes) or _cell_in_another_unit(found, codes):
            raise self._error(name, *bad_cell)
        if about := date_ambiguity(found.lookalikes, found.counts["date"], found.short_years):
            raise InputError(f"{self.table.source}, column {name!r}: {about}")


def refuse_missing_codes(columns: Columns, used: Mapping[str, Sequence[float]]) -> None:
    """Refuse to fit, or predict from, a number that may be a code for a missing value.

    Each column that is `used` comes with bounds within which numbers are real, if any.
    """
    found = [(name, code) for name in used for code in _suspects(columns, name, used[name])]
    if not found:
        return
    (name, code), *others = found
    codes = list(dict.fromkeys(format_code(code) for _, code in found))
    more = listed([f"{format_code(code)} in {name!r}" for name, code in others], 5)
    so_may = f" So may {more}." if more else ""
    rows = columns.profiles[name].extremes.codes[code]
    raise InputError(
        f"{columns.table.source}, column {name!r}: {format_code(code)} is in {rows:,} rows, far "
        f"outside the other values, so it may be a code for a gap.{so_may}"
        f" Give {repeated('na', codes)} to read it as missing, or {repeated('not_na', codes)} if "
        "it is real."
    )


def _suspects(columns: Columns, name: str, bounds: Sequence[float]) -> list[float]:
    found = columns.profiles[name]
    if "" not in found.signs or "" not in found.suffixes:  # $999 is a price
        return []
    rest = found.extremes.without(numbers_among(columns.na.get(name, ())))
    rest = rest.merge(Extremes(Counter(), *bounds))
    real = numbers_among(columns.not_na.get(name, ()))
    return [code for code in rest.suspects(len(found.numbers) >= VARIED) if code not in real]


def describe_mixed_units(found: Profile) -> str | None:
    """Say so if a column of text is measurements in several units."""
    if found.counts["word"] > found.counts["suffixed"] or len(found.units) < 2:
        return None
    if not are_mixed_units(found.suffixes, len(found.numbers)):
        return None
    one, other, *_ = (quote_cell(cell.text) for cell in found.units.values())
    return f"has numbers in different units, such as {one} and {other}"


def _may_have_codes(ranges: pa.Table) -> bool:
    return any(is_like_a_code(end) for column in ranges.columns for end in column.to_numpy())


def _may_be_lists(found: Profile, delimiter: str) -> bool:
    """Return whether commas may part lists. Semicolons are there for the sake of decimal commas."""
    return delimiter != ";" and may_be_lists(found.lookalikes, found.counts["comma"])


def _merged(first: Profiles, second: Profiles) -> Profiles:
    return {name: first[name].merge(found) for name, found in second.items()} if first else second


def _by_delimiter(first: dict[str, Profiles], second: dict[str, Profiles]) -> dict[str, Profiles]:
    return first | {mark: _merged(first.get(mark, {}), found) for mark, found in second.items()}


def _stray_cell(found: Profile, kind: str, or_levels: bool) -> _BadCell:
    """Find the first cell that is not of the column's kind."""
    kinds: tuple[str, ...] = "infinite", *(DATE_KINDS if kind == "number" else NUMBER_KINDS)
    if found.has_words:
        kinds += ("word",)
    # A unit on a few numbers alone is as likely a slip of the finger.
    are_few = 2 * found.counts["suffixed"] <= found.count(NUMBER_KINDS)
    if found.units and "" in found.suffixes and are_few:
        kinds += ("suffixed",)
    cell = found.earliest(kinds)
    if not cell:
        return None
    more = f" ({found.count(kinds):,} such cells)" if found.count(kinds) > 1 else ""
    what = "finite number" if cell == found.first.get("infinite") else kind
    advice = f"Correct the cell, or give {option('na', cell.text.strip())} if it marks a gap"
    if or_levels:
        advice += f", or {option('categorical')} if the column holds codes"
    return cell, f"is not a {what}{more}. {advice}"


def _cell_in_another_unit(found: Profile, or_levels: bool) -> _BadCell:
    """Find a cell in another unit than an earlier one.

    A bare number may share the others' unit, but not beside 50% or 5k, nor 50p beside £1.
    """
    signs = [
        cell for sign, cell in found.signs.items() if sign or "%" in found.signs or found.units
    ]
    units = list(found.units.values())
    if "" in found.suffixes and not all(map(may_be_omitted, found.units)):
        units.append(found.suffixes[""])
    mixed = sorted(signs if len(signs) > 1 else units)
    if len(mixed) < 2:
        return None
    advice = "Write the whole column in one"
    if or_levels:
        advice += f", or leave it out with {option('drop')}"
    return mixed[1], f"and the earlier {quote_cell(mixed[0].text)} are in different units. {advice}"


def _cell_unlike_fitted_unit(found: Profile, fitted: str) -> _BadCell:
    """Find a cell in another unit than the `fitted` one, which is as Profile.unit gives it."""
    sign, _, unit = fitted.partition(" ")
    own_sign = found.unit.partition(" ")[0]
    signs = {sign, own_sign} - {""}
    if len(signs) == 2 and ("%" in signs or "fraction" not in signs):
        cells = list(found.signs.values() or found.first.values())
    elif unit or found.units:
        fitting = {unit, ""} if may_be_omitted(unit) else {unit}
        cells = [cell for suffix, cell in found.suffixes.items() if unit_of(suffix) not in fitting]
    else:
        return None
    had = {"fraction": "fractions", "": "none"}.get(fitted, fitted.strip())
    what = f"may be in another unit than the fitted table, which had {had}. Write it the same way"
    return (min(cells), what) if cells else None


def _suffix_notices(name: str, found: Profile, or_levels: bool) -> list[str]:
    cell = found.first.get("suffixed")
    if not cell:
        return []
    if found.units:
        advice = f" If they are levels, give {option('categorical')}." if or_levels else ""
        return [f"{name!r} is read as numbers with a unit, like {quote_cell(cell.text)}.{advice}"]
    count = found.counts["suffixed"]
    return [
        f"Flags dropped from numbers in {name!r}, as in {quote_cell(cell.text.strip())}: {count:,}."
    ]
