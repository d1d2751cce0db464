"""Open a file, standard input or a DataFrame as a Table."""

import datetime
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..errors import InputError, listed
from .delimited import open_delimited
from .table import HEAD_ROWS, ReadOptions, Table, find_header, fold, in_batches, name_columns

Data: TypeAlias = Any  # a path, "-" for standard input, a DataFrame, or a dict of columns

TOTAL = re.compile(
    r"(grand |sub-? ?)?totals?( général| general)?|sum|summe|gesamt\w*|totale|totaal|average|mean"
)


def read_table(data: Data, options: ReadOptions, keep_gaps: bool = False) -> Table:
    """Empty rows are left out; with `keep_gaps`, only those at the foot."""
    if not isinstance(data, str | os.PathLike):
        return _typed_table("The table", _from_frame(data))
    source, content = _content(os.fspath(data))
    workbook = content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    if options.sheet is not None and not workbook:
        raise InputError(f"{source} is not a workbook, so it has no sheets. Leave out --sheet.")
    if content.startswith(b"PAR1"):
        return _typed_table(source, _from_parquet(source, content))
    if workbook:
        return _from_workbook(source, content, options, keep_gaps)

    file = open_delimited(source, lambda: io.BytesIO(content), content, options)
    blocks = list(file.blocks())
    if not any(map(len, blocks)):
        raise InputError(f"{source} is empty: no row is left above the footer.")
    cells = name_columns(source, file.header, pa.concat_tables(blocks))
    footer = options.skip_footer and options.skip_footer - file.ragged_footer_rows()
    cells, place = _without_margins(cells, file.place, footer, keep_gaps)
    return _table(source, cells, place, semicolons=file.text.delimiter == ";")


def _content(path: str) -> tuple[str, bytes]:
    source = "Standard input" if path == "-" else path
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).expanduser().read_bytes()
        return source, gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{source} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None


def _table(source: str, cells: pa.Table, place: Callable[[int], str], **details: Any) -> Table:
    if not cells.num_rows or not cells.num_columns:
        raise InputError(f"{source} is empty: it needs a header and at least one row of data.")
    return Table(source, cells.column_names, in_batches(cells), place, **details)


def _typed_table(source: str, cells: pa.Table) -> Table:
    cells = name_columns(source, cells.column_names, cells)
    return _table(source, cells, lambda index: f"{source}, row {index + 1}")


def _from_frame(frame: Any) -> pa.Table:
    try:
        if not hasattr(frame, "iloc"):
            return pa.table(frame)
        # Column by column, because pandas allows duplicate names and columns of mixed types.
        columns = [
            pa.array(column.astype("string") if column.dtype == object else column)
            for _, column in frame.items()
        ]
        return pa.table(columns, names=[str(name) for name in frame.columns])
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read this {type(frame).__name__} as a table ({error}). Pass a path, a "
            "DataFrame or a dict of columns."
        ) from None


def _from_parquet(source: str, content: bytes) -> pa.Table:
    from pyarrow import parquet

    try:
        cells = parquet.ParquetFile(pa.BufferReader(content)).read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{source} is a damaged Parquet file ({error}). Copy it again.") from None
    unnamed_index = [name for name in cells.column_names if name.startswith("__index_level_")]
    return cells.drop_columns(unnamed_index)


def _from_workbook(source: str, content: bytes, options: ReadOptions, keep_gaps: bool) -> Table:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        wanted = [n for n in book.sheet_names if fold(options.sheet or n) == fold(n)]
        if not wanted:
            raise InputError(
                f"{source} has no sheet {options.sheet!r}. Give --sheet one of: "
                f"{listed(book.sheet_names)}."
            )
        sheet = next((s for s in map(book.get_sheet_by_name, wanted) if s.height), None)
        rows = sheet.to_python(skip_empty_area=False) if sheet else []
    except CalamineError as error:
        raise InputError(
            f"{source} is not a workbook that can be read ({error}). Save it again as .xlsx or "
            "CSV, or unpack it if it is a zip archive."
        ) from None
    first = options.skip_rows
    if first is None:
        first = find_header([list(map(_cell_text, row)) for row in rows[:HEAD_ROWS]])
    if sheet is None or len(rows) < first + 2:
        raise InputError(f"{source} is empty: it needs a header and at least one row of data.")

    others = [name for name in wanted if name != sheet.name]
    notices = [f"Read sheet {sheet.name!r}. --sheet chooses another: {listed(others)}."]
    source = f"{source}, sheet {sheet.name!r}"
    header = list(map(_cell_text, rows[first]))
    columns = [_sheet_column(values) for values in zip(*rows[first + 1 :], strict=True)]
    cells, place = _without_margins(
        name_columns(source, header, pa.table(columns, names=header)),
        lambda index: f"{source}, row {first + index + 2}",
        options.skip_footer,
        keep_gaps,
    )
    return _table(source, cells, place, notices=notices if others else [])


def _sheet_column(values: tuple[Any, ...]) -> pa.Array:
    if all(type(value) in (int, float) or value == "" for value in values):
        return pa.array([None if value == "" else float(value) for value in values], pa.float64())
    return pa.array([_cell_text(value) or None for value in values], pa.string())


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, float):
        # A stored number is never ambiguous, so it must not come to look like 1.234 for 1234.
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    return str(value)


def _without_margins(
    cells: pa.Table, place: Callable[[int], str], footer: int | None, keep_gaps: bool
) -> tuple[pa.Table, Callable[[int], str]]:
    """The cells without empty rows and the footer, and where each remaining row came from."""
    filled = np.zeros(cells.num_rows, dtype=bool)
    for column in cells.columns:
        if not filled.all():
            if column.type == pa.string() and cells.num_columns > 1:
                column = pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), ""), None, column)
            filled |= column.is_valid().to_numpy()
    rows = np.flatnonzero(filled)
    rows = rows[: max(len(rows) - (footer or 0), 0)]
    if footer is None and len(rows):
        _refuse_totals(cells, rows, place)
    if keep_gaps and len(rows):
        rows = np.arange(rows[-1] + 1)
    if len(rows) < cells.num_rows:
        cells = cells.take(rows)
    return cells, lambda index: place(int(rows[index]))


def _refuse_totals(cells: pa.Table, rows: Any, place: Callable[[int], str]) -> None:
    """A row of totals near the foot would be fitted as one huge outlier."""
    for from_foot in range(min(3, len(rows) - 1), 0, -1):
        index = int(rows[-from_foot])
        for name, column in zip(cells.column_names, cells.columns, strict=True):
            label = column[index].as_py()
            is_total = isinstance(label, str) and TOTAL.fullmatch(fold(label).strip(":* "))
            if is_total and pc.index(column, label).as_py() == index:
                raise InputError(
                    f"{place(index)}, column {name!r}: {label!r} looks like a row of totals. Leave "
                    f"it out with --skip-footer {from_foot}, or keep it with --skip-footer 0."
                )
