"""Read one sheet of an Excel workbook."""

import datetime
import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, TypeAlias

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
from .table import fold

Range: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # two corners, as (row, column)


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


def read_sheet(
    source: str, stream: IO[bytes], wanted: Sequence[str], options: ReadOptions
) -> Sheet:
    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        names = [name for name in book.sheet_names if fold(options.sheet or name) == fold(name)]
        if not names:
            raise InputError(
                f"{source} has no sheet {options.sheet!r}. Give {option('sheet')} one of: "
                f"{listed(book.sheet_names)}."
            )
        sheet, layout = _choose(source, _tables(book, names, wanted, options), wanted)
        rows = _rows(sheet)
    except calamine.CalamineError as error:
        raise InputError(
            f"{source} is not a workbook that can be read ({error}). Save it again as .xlsx or "
            "CSV, or unpack it if it is a zip archive."
        ) from None
    try:
        _fill_merged(rows, layout.above, sheet.merged_cell_ranges)
    except calamine.MergedCellsNotSupported:
        _refuse_merges(source, stream)

    source = f"{source}, sheet {sheet.name!r}"
    end = find_end(source, _records(sheet, rows, layout.above), layout, options.skip_footer or 0)
    comments = {record.line for record in end.comments}
    below = range(layout.above + 1, int(min(end.line, len(rows) + 1)))
    if not (kept := [number for number in below if number not in comments]):
        raise empty_table(source)
    columns = zip(*(rows[number - 1][_left(sheet) :] for number in kept), strict=True)
    cells = pa.table(list(map(_column, columns)), names=layout.names)
    others = [name for name in names if name != sheet.name]
    choice = f"Read sheet {sheet.name!r}. {option('sheet')} chooses another: {listed(others)}."
    return Sheet(source, layout, end, cells, kept, [choice] * bool(others))


def _tables(
    book: calamine.CalamineWorkbook, names: list[str], wanted: Sequence[str], options: ReadOptions
) -> Iterator[Opened]:
    """The sheets that hold one. Hidden sheets count only if no other does."""
    visible, found = calamine.SheetVisibleEnum.Visible, False
    hidden = {sheet.name for sheet in book.sheets_metadata if sheet.visible != visible}
    for name in sorted(names, key=hidden.__contains__):
        if found and name in hidden:
            return
        sheet, skip = _sheet(book, name), options.skip_rows or 0
        top = max(skip, (sheet.start or (0, 0))[0])
        head = list(_records(sheet, _rows(sheet, top + HEAD_ROWS), top))
        if (layout := find_layout(head, wanted, options)) and layout.shape.run:
            found = True
            yield Opened(sheet, layout)


def _choose(source: str, tables: Iterator[Opened], wanted: Sequence[str]) -> Opened:
    """The first; or if it lacks the column that is most wanted, the only one that has it."""
    if (first := next(tables, None)) is None:
        raise empty_table(source)
    if not wanted or first.layout.has(wanted[0]):
        return first
    having = [table for table in tables if table.layout.has(wanted[0])]
    if len(having) > 1:
        raise InputError(
            f"{source} has {wanted[0]!r} on several sheets. Give {option('sheet')} one of: "
            f"{listed([table.sheet.name for table in having])}."
        )
    return [*having, first][0]


def _rows(sheet: calamine.CalamineSheet, count: int | None = None) -> list[list[Any]]:
    return sheet.to_python(skip_empty_area=False, nrows=count)


def _left(sheet: calamine.CalamineSheet) -> int:
    """The empty columns before its first cell."""
    return (sheet.start or (0, 0))[1]


def _records(sheet: calamine.CalamineSheet, rows: list[list[Any]], skip: int) -> Iterator[Record]:
    left = _left(sheet)
    for number, row in enumerate(rows[skip:], skip + 1):
        yield Record(number, list(map(_text, row[left:])))


def _sheet(book: calamine.CalamineWorkbook, name: str) -> calamine.CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except calamine.MergedCellsNotSupported:  # the library lists them only in Excel's formats
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _fill_merged(rows: list[list[Any]], first: int, ranges: list[Range]) -> None:
    """Cells merged downward hold the top one's value, in the rows that have any of their own."""
    own = [any(cell != "" for cell in row) for row in rows] if ranges else []
    for (top, left), (bottom, _) in ranges:
        for below in range(top + 1, min(bottom + 1, len(rows))):
            if top >= first and own[below] and left < len(rows[top]):
                rows[below][left] = rows[top][left]


def _refuse_merges(source: str, stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        if re.search(rb'number-rows-spanned="(?!1")', archive.read("content.xml")):
            raise InputError(
                f"{source} has cells merged downward, which cannot be read from an OpenDocument "
                "file. Save it as .xlsx."
            )


def _column(values: tuple[Any, ...]) -> pa.Array:
    if all(type(value) in (int, float) or value == "" for value in values):
        return pa.array([None if value == "" else float(value) for value in values], pa.float64())
    return pa.array([_text(value) or None for value in values], pa.string())


def _text(value: Any) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float):
        # A stored number is never ambiguous, so it must not come to look like 1.234 for 1234.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return str(value)
