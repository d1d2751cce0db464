"""Read one sheet of an Excel workbook."""

import datetime
import re
import zipfile
from typing import IO, Any, NamedTuple, TypeAlias

import pyarrow as pa
import python_calamine as calamine

from ...errors import InputError
from ...support.options import option
from ...support.text import listed
from ..options import ReadOptions
from .body import empty_table
from .layout import HEAD_ROWS, find_header
from .table import fold

Range: TypeAlias = tuple[tuple[int, int], tuple[int, int]]  # two corners, as (row, column)


class Sheet(NamedTuple):
    source: str
    header: list[str]
    cells: pa.Table
    first_row: int  # the number that the spreadsheet shows beside the first row of cells
    notices: list[str]

    def place(self, index: int) -> str:
        return f"{self.source}, row {self.first_row + index}"


def read_sheet(source: str, stream: IO[bytes], options: ReadOptions) -> Sheet:
    """The sheet that was asked for, or else the first visible one that is not empty."""
    try:
        book = calamine.CalamineWorkbook.from_filelike(stream)
        wanted = [name for name in book.sheet_names if fold(options.sheet or name) == fold(name)]
        if not wanted:
            raise InputError(
                f"{source} has no sheet {options.sheet!r}. Give {option('sheet')} one of: "
                f"{listed(book.sheet_names)}."
            )
        visible = calamine.SheetVisibleEnum.Visible
        hidden = {sheet.name for sheet in book.sheets_metadata if sheet.visible != visible}
        wanted.sort(key=hidden.__contains__)
        sheets = (_sheet(book, name) for name in wanted)
        sheet = next((s for s in sheets if s.height), None)
        rows = sheet.to_python(skip_empty_area=False) if sheet else []
    except calamine.CalamineError as error:
        raise InputError(
            f"{source} is not a workbook that can be read ({error}). Save it again as .xlsx or "
            "CSV, or unpack it if it is a zip archive."
        ) from None
    first = options.skip_rows
    if first is None:
        first = find_header([list(map(_text, row)) for row in rows[:HEAD_ROWS]])
    if sheet is None or len(rows) < first + 2:
        raise empty_table(source)

    try:
        _fill_merged(rows, first + 1, sheet.merged_cell_ranges)
    except calamine.MergedCellsNotSupported:
        _refuse_merges(source, stream)
    header = list(map(_text, rows[first]))
    cells = pa.table(list(map(_column, zip(*rows[first + 1 :], strict=True))), names=header)
    others = [name for name in wanted if name != sheet.name]
    notices = [f"Read sheet {sheet.name!r}. {option('sheet')} chooses another: {listed(others)}."]
    source = f"{source}, sheet {sheet.name!r}"
    return Sheet(source, header, cells, first + 2, notices if others else [])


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
