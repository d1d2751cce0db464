"""Refuse a sheet that a stray cell stretches, before calamine makes room for all its empty ones."""

import re
import string
import zipfile
from collections.abc import Iterator
from functools import reduce
from typing import IO, Any
from xml.etree import ElementTree

from ...errors import InputError

MAX_SPARSE = 2**22  # cells from A1 to the last row and column, if so few of them are filled:
SPARSE = 0.01
LETTERS = string.ascii_uppercase.encode()
DIGITS = string.digits.encode()
CELL = re.compile(rb"""<(?:\w+:)?c\s[^>]*?\br=["']([A-Z]{1,3}\d+)["'][^>]*(?<!/)>(?!</)""")
ODS_TAG = re.compile(rb"<table:(table|table-row|(?:covered-)?table-cell)([\s/][^>]*|)>")


def require_compact_xlsx(source: str, archive: zipfile.ZipFile, name: str) -> None:
    rows = columns = filled = 0
    for part in _parts_of(archive, name):
        for cells in _found(archive.open(part), CELL):
            names = b" ".join(cells)
            rows = max(rows, *map(int, set(names.translate(None, LETTERS).split())))
            columns = max(columns, *map(_column_number, set(names.translate(None, DIGITS).split())))
            filled += len(cells)
    _require_compact(f"{source}, sheet {name!r},", rows, columns, filled)


def require_compact_ods(source: str, archive: zipfile.ZipFile) -> None:
    """All of its sheets, as they are read together. A row or a cell may stand for many."""
    rows = columns = filled = row = column = 0
    for tags in _found(archive.open("content.xml"), ODS_TAG):
        for tag, attributes in tags:
            repeated = re.search(rb'-repeated="(\d+)', attributes)
            count = int(repeated[1]) if repeated else 1
            if tag == b"table":
                _require_compact(source, rows, columns, filled)
                rows = columns = filled = row = 0
            elif tag == b"table-row":
                row = row + count
                column = 0
            else:
                column += count
                if b"value-type" in attributes:
                    rows = row
                    columns = max(columns, column)
                    filled = filled + 1
    _require_compact(source, rows, columns, filled)


def _require_compact(source: str, rows: int, columns: int, filled: int) -> None:
    if rows * columns > max(MAX_SPARSE, filled / SPARSE):
        raise InputError(
            f"{source} reaches to {_column_letters(columns)}{rows} with only {filled:,} cells "
            f"filled, and the limit for so sparse a sheet is {MAX_SPARSE:,} cells. Delete the rows "
            "and columns beyond the table, or copy it to a new workbook."
        )


def _parts_of(archive: zipfile.ZipFile, name: str) -> list[str]:
    """The file in the archive that holds a sheet."""
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    sheets = (sheet for sheet in book.iterfind(".//{*}sheet") if sheet.get("name") == name)
    ids = {value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}
    targets = tuple(
        link.get("Target", "").lstrip("/").lower() for link in links if link.get("Id") in ids
    )
    return [part for part in archive.namelist() if part.lower().endswith(targets)]


def _found(stream: IO[bytes], tag: re.Pattern[bytes]) -> Iterator[list[Any]]:
    """The groups of each match, a block at a time."""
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
