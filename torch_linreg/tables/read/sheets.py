"""A workbook's sheets as rows of values, of which the empty ones are left out."""

import re
import zipfile
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import python_calamine as calamine

from ...errors import InputError
from .extents import require_compact_ods, require_compact_xlsx

Rows: TypeAlias = dict[int, list[Any]]  # by the number that the spreadsheet shows beside each


class Book:
    def __init__(self, source: str, stream: IO[bytes]) -> None:
        self.source = source
        self.archive = zipfile.is_zipfile(stream) and zipfile.ZipFile(stream)
        if self.archive and "content.xml" in self.archive.namelist():
            require_compact_ods(source, self.archive)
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
            require_compact_xlsx(self.source, self.archive, name)
        try:
            return self.book.get_sheet_by_name(name, load_merged_cells=True)
        except calamine.MergedCellsNotSupported:  # the library lists them only in Excel's formats
            return self.book.get_sheet_by_name(name, load_merged_cells=False)

    def fill_merged(self, sheet: calamine.CalamineSheet, rows: Rows) -> None:
        """Cells merged downward hold the top one's value, in rows that have any of their own."""
        try:
            ranges = sheet.merged_cell_ranges
            (_, first) = sheet.start or (0, 0)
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


def rows_of(sheet: calamine.CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    """Those that are not empty, from the first column that is used."""
    for number, row in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if row.count("") < len(row) and any(not isinstance(c, str) or c.strip() for c in row):
            yield number, row
