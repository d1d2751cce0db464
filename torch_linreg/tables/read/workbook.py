"""Choose the sheet of a workbook that holds the table, and read it."""

import datetime
import math
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import python_calamine as calamine

from ...errors import InputError
from ...support.options import option
from ...support.text import listed
from ..options import ReadOptions
from .body import empty_table
from .ends import End, find_end
from .layout import HEAD_ROWS, Layout, find_layout
from .shapes import Record
from .sheets import Book, Rows, rows_of
from .table import fold
from .wanted import Wanted


@dataclass(frozen=True)
class Sheet:
    source: str
    layout: Layout
    end: End
    cells: pa.Table
    rows: list[int]  # the number that the spreadsheet shows beside each
    choice: list[str]  # the notice, if the workbook has other sheets

    def notices(self) -> list[str]:
        return [*self.choice, *self.layout.notices, *self.end.notices]

    def place(self, index: int) -> str:
        return f"{self.source}, row {self.rows[index]}"


class Opened(NamedTuple):
    sheet: calamine.CalamineSheet
    layout: Layout


def read_sheet(source: str, stream: IO[bytes], wanted: Wanted, options: ReadOptions) -> Sheet:
    try:
        book = Book(source, stream)
        names = [name for name in book.names if fold(options.sheet or name) == fold(name)]
        if not names:
            raise InputError(
                f"{source} has no sheet {options.sheet!r}. Give {option('sheet')} one of: "
                f"{listed(book.names)}."
            )
        sheet, layout = _choose(source, _tables(book, names, wanted, options), wanted)
    except (calamine.CalamineError, zipfile.BadZipFile, zlib.error, ParseError, KeyError) as error:
        raise InputError(
            f"{source} is not a workbook that can be read ({error}). Save it again as .xlsx or "
            "CSV, or unpack it if it is a zip archive."
        ) from None
    rows = {number: row for number, row in rows_of(sheet) if number > layout.above}
    book.fill_merged(sheet, rows)

    source = f"{source}, sheet {sheet.name!r}"
    sure = _sure_rows(rows, layout) - (options.skip_footer or 0)
    end = find_end(source, _records(islice(rows.items(), max(sure - 1, 0), None)), layout, options)
    last = max((number for number in rows if number < end.line), default=0)
    comments = {record.line for record in end.comments}
    empty = [""] * len(layout.names)
    if not (kept := [n for n in range(layout.above + 1, last + 1) if n not in comments]):
        raise empty_table(source)
    columns = zip(*(rows.get(number, empty) for number in kept), strict=True)
    cells = pa.table(list(map(_column, columns)), names=layout.names)
    others = [name for name in names if name != sheet.name]
    choice = f"Read sheet {sheet.name!r}. {option('sheet')} chooses another: {listed(others)}."
    return Sheet(source, layout, end, cells, kept, [choice] * bool(others))


def _tables(book: Book, names: list[str], wanted: Wanted, options: ReadOptions) -> Iterator[Opened]:
    """The sheets that hold one. Hidden sheets count only if no other does."""
    hidden = book.hidden
    found = False
    skip = options.skip_rows or 0
    for name in sorted(names, key=hidden.__contains__):
        if found and name in hidden:
            return
        sheet = book.open(name)
        head = islice(((n, row) for n, row in rows_of(sheet) if n > skip), HEAD_ROWS)
        lines = (record for record in _records(head) if not record.blank)
        if (layout := find_layout(lines, wanted, options)) and layout.shape.run:
            found = True
            yield Opened(sheet, layout)


def _choose(source: str, tables: Iterator[Opened], wanted: Wanted) -> Opened:
    """The first; or if it lacks the column that is most wanted, the only one that has it."""
    if (first := next(tables, None)) is None:
        raise empty_table(source)

    def has_it(table: Opened) -> bool:  # and values, as a sheet that describes the columns has not
        return bool(table.layout.shape.valued) and table.layout.has(wanted.names[0])

    if not wanted.names or has_it(first):
        return first
    rest = [table for table in tables if table.layout.has(wanted.names[0])]
    having = list(filter(has_it, rest)) or ([] if first.layout.has(wanted.names[0]) else rest)
    if len(having) > 1:
        raise InputError(
            f"{source} has {wanted.names[0]!r} on several sheets. Give {option('sheet')} one of: "
            f"{listed([table.sheet.name for table in having])}."
        )
    return having[0] if having else first


def _sure_rows(rows: Rows, layout: Layout) -> int:
    """How many run on from the header with a stored number, and so need no closer look."""
    for count, (number, row) in enumerate(rows.items()):
        has_no_number = all(isinstance(row[at], str) for at in layout.shape.valued)
        if has_no_number or number != layout.above + 1 + count or row[0] == layout.names[0]:
            return count
    return len(rows)


def _records(rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Record]:
    """With one blank record for each run of empty rows."""
    last = math.inf
    for number, row in rows:
        if number > last + 1:
            yield Record(number - 1, [])
        yield Record(last := number, list(map(_text, row)))


def _column(values: tuple[Any, ...]) -> pa.Array:
    if all(type(value) in (int, float) or value == "" for value in values):
        return pa.array([None if value == "" else float(value) for value in values], pa.float64())
    return pa.array([_text(value) or None for value in values], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float):
        # A stored number is never ambiguous, so it must not come to look like 1.234 for 1234.
        text = repr(value).removesuffix(".0")
        return text + "0" * (text[-4:-3] == "." and text[-3:].isdigit())
    return str(value)
