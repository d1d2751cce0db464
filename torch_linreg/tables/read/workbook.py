"""Choose the sheet of a workbook that holds the table, and read it.

A sheet that a stray cell stretches is refused first, before calamine makes room for all of its
empty cells.
"""

import datetime
import math
import re
import string
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from typing import IO, Any, NamedTuple, TypeAlias
from xml.etree import ElementTree
from xml.etree.ElementTree import ParseError

import pyarrow as pa
import python_calamine as calamine

from ...errors import InputError, option
from ...support.text import listed
from ..find.body import empty_table
from ..find.ends import End, find_end
from ..find.layout import HEAD_ROWS, Layout, find_layout
from ..find.shapes import Record
from ..options import ReadOptions
from ..table import WantedColumns, match_key

MAX_SPARSE = 2**22  # cells from A1 to the last row and column of a sparse sheet
SPARSE = 0.01  # the share of those that are filled, below which a sheet is sparse
LETTERS = string.ascii_uppercase.encode()
DIGITS = string.digits.encode()
CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3}\d+)["'][^>]*(?<!/)>(?!</)""")
ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)([\s/][^>]*|)>")


Rows: TypeAlias = dict[int, list[Any]]  # by the number that the spreadsheet shows beside each


@dataclass(frozen=True)
class Sheet:
    """This is the table that was found on a sheet."""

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


def read_sheet(
    source: str, stream: IO[bytes], wanted: WantedColumns, options: ReadOptions
) -> Sheet:
    try:
        book = _Workbook(source, stream)
        names = [name for name in book.names if match_key(options.sheet or name) == match_key(name)]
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
    rows = {number: row for number, row in _filled_rows(sheet) if number > layout.above}
    book.fill_merged(sheet, rows)

    source = f"{source}, sheet {sheet.name!r}"
    sure = _sure_rows(rows, layout) - (options.skip_footer or 0)
    end = find_end(source, _records(islice(rows.items(), max(sure - 1, 0), None)), layout, options)
    last = max((number for number in rows if number < end.line), default=0)
    comments = {record.line for record in end.comments}
    empty = [""] * len(layout.names)
    kept = [n for n in range(layout.above + 1, last + 1) if n not in comments]
    if not kept:
        raise empty_table(source)
    columns = zip(*(rows.get(number, empty) for number in kept), strict=True)
    cells = pa.table(list(map(_column, columns)), names=layout.names)
    others = [name for name in names if name != sheet.name]
    choice = f"Read sheet {sheet.name!r}. {option('sheet')} chooses another: {listed(others)}."
    return Sheet(source, layout, end, cells, kept, [choice] if others else [])


class _Workbook:
    """This opens a workbook's sheets, once each is known to be compact."""

    def __init__(self, source: str, stream: IO[bytes]) -> None:
        self.source = source
        self.archive = zipfile.is_zipfile(stream) and zipfile.ZipFile(stream)
        if self.archive and "content.xml" in self.archive.namelist():
            _require_compact_ods(source, self.archive)
        stream.seek(0)
        self.book = calamine.CalamineWorkbook.from_filelike(stream)

    @property
    def names(self) -> list[str]:
        return self.book.sheet_names

    @property
    def hidden(self) -> set[str]:
        visible = calamine.SheetVisibleEnum.Visible
        return {sheet.name for sheet in self.book.sheets_metadata if sheet.visible != visible}

    def open(self, name: str) -> calamine.CalamineSheet:
        if self.archive and "xl/workbook.xml" in self.archive.namelist():
            _require_compact_xlsx(self.source, self.archive, name)
        try:
            return self.book.get_sheet_by_name(name, load_merged_cells=True)
        except calamine.MergedCellsNotSupported:  # the library lists them only in Excel's formats
            return self.book.get_sheet_by_name(name, load_merged_cells=False)

    def fill_merged(self, sheet: calamine.CalamineSheet, rows: Rows) -> None:
        """Give cells merged downward the top one's value, in rows that have any of their own."""
        try:
            ranges = sheet.merged_cell_ranges
            _, first = sheet.start or (0, 0)
        except calamine.MergedCellsNotSupported:
            return self._refuse_merges()
        for (top, left), (bottom, _) in ranges:
            if 0 <= left - first < len(rows.get(top + 1, ())):
                for below in filter(rows.__contains__, range(top + 2, bottom + 2)):
                    rows[below][left - first] = rows[top + 1][left - first]

    def _refuse_merges(self) -> None:
        content = self.archive.read("content.xml") if self.archive else b""
        if re.search(rb'number-rows-spanned="(?!1")', content):
            raise InputError(
                f"{self.source} has cells merged downward, which cannot be read from an "
                "OpenDocument file. Save it as .xlsx."
            )


class _Candidate(NamedTuple):
    sheet: calamine.CalamineSheet
    layout: Layout


def _tables(
    book: _Workbook, names: list[str], wanted: WantedColumns, options: ReadOptions
) -> Iterator[_Candidate]:
    """Yield the sheets that hold a table. Hidden sheets count only if no other does."""
    hidden = book.hidden
    found = False
    skip = options.skip_rows or 0
    for name in sorted(names, key=hidden.__contains__):
        if found and name in hidden:
            return
        sheet = book.open(name)
        head = islice(((n, row) for n, row in _filled_rows(sheet) if n > skip), HEAD_ROWS)
        lines = (record for record in _records(head) if not record.blank)
        layout = find_layout(lines, wanted, options)
        if layout and layout.shape.run:
            found = True
            yield _Candidate(sheet, layout)


def _choose(source: str, tables: Iterator[_Candidate], wanted: WantedColumns) -> _Candidate:
    """Return the first sheet, or if it lacks the most wanted column, the only one that has it."""
    first = next(tables, None)
    if first is None:
        raise empty_table(source)

    def has_it(table: _Candidate) -> bool:
        """It must have values too, which a sheet that describes the columns has not."""
        return bool(table.layout.shape.value_columns) and table.layout.has(wanted.names[0])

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
    """Count the rows that run on from the header with a stored number, and need no closer look."""
    for count, (number, row) in enumerate(rows.items()):
        has_no_number = all(isinstance(row[at], str) for at in layout.shape.value_columns)
        if has_no_number or number != layout.above + 1 + count or row[0] == layout.names[0]:
            return count
    return len(rows)


def _records(rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Record]:
    """Yield the rows as records, with one blank record for each run of empty rows."""
    last = math.inf
    for number, row in rows:
        if number > last + 1:
            yield Record(number - 1, [])
        yield Record(number, list(map(_text, row)))
        last = number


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
        has_three_decimals = text[-4:-3] == "." and text[-3:].isdigit()
        return text + "0" if has_three_decimals else text
    return str(value)


def _filled_rows(sheet: calamine.CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Yield the numbered rows that are not empty, from the first column that is used."""
    for number, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if row.count("") < len(row) and any(not isinstance(c, str) or c.strip() for c in row):
            yield number, row


def _require_compact_xlsx(source: str, archive: zipfile.ZipFile, name: str) -> None:
    rows = 0
    columns = 0
    filled = 0
    for part in _parts_of(archive, name):
        for cells in _matches(archive.open(part), CELL):
            names = b" ".join(cells)
            rows = max(rows, *map(int, set(names.translate(None, LETTERS).split())))
            columns = max(columns, *map(_column_number, set(names.translate(None, DIGITS).split())))
            filled += len(cells)
    _require_compact(f"{source}, sheet {name!r},", rows, columns, filled)


def _require_compact_ods(source: str, archive: zipfile.ZipFile) -> None:
    """Check all the sheets, as they are read together. A row or a cell may stand for many."""
    rows = 0
    columns = 0
    filled = 0
    row = 0
    column = 0
    for tags in _matches(archive.open("content.xml"), ODS_TAG):
        for tag, attributes in tags:
            repeated = re.search(rb'-repeated="(\d+)', attributes)
            count = int(repeated[1]) if repeated else 1
            if tag == b"table":
                _require_compact(source, rows, columns, filled)
                rows = 0
                columns = 0
                filled = 0
                row = 0
            elif tag == b"table-row":
                row += count
                column = 0
            else:
                column += count
                if b"value-type" in attributes:
                    rows = row
                    columns = max(columns, column)
                    filled += 1
    _require_compact(source, rows, columns, filled)


def _require_compact(source: str, rows: int, columns: int, filled: int) -> None:
    if rows * columns > max(MAX_SPARSE, filled / SPARSE):
        raise InputError(
            f"{source} reaches to {_column_letters(columns)}{rows} with only {filled:,} cells "
            f"filled, and the limit for so sparse a sheet is {MAX_SPARSE:,} cells. Delete the rows "
            "and columns beyond the table, or copy it to a new workbook."
        )


def _parts_of(archive: zipfile.ZipFile, name: str) -> list[str]:
    """Return the files in the archive that hold a sheet."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    sheets = (sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == name)
    ids = {value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}
    targets = tuple(
        link.get("Target", "").lstrip("/").lower() for link in links if link.get("Id") in ids
    )
    return [part for part in archive.namelist() if part.lower().endswith(targets)]


def _matches(stream: IO[bytes], tag: re.Pattern[bytes]) -> Iterator[list[Any]]:
    """Yield the groups of each match, a block at a time."""
    with stream:
        rest = b""
        while block := stream.read(2**22):
            whole, bracket, tail = (rest + block).rpartition(b"<")
            rest = bracket + tail
            if found := tag.findall(whole):
                yield found


def _column_number(letters: bytes) -> int:
    return reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0)


def _column_letters(number: int) -> str:
    before, last = divmod(number - 1, 26)
    return _column_letters(before) + chr(ord("A") + last) if number else ""
