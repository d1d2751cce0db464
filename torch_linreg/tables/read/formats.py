"""Open a file, standard input or a DataFrame as a Table. A file's first bytes tell its format."""

import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from json import JSONDecodeError
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import pyarrow as pa
from pyarrow import parquet

from ...errors import InputError, option, plain_memory_errors
from ...support.limits import LIMITS
from ..find.body import Body, empty_table, name_columns
from ..options import ReadOptions
from ..table import CellBatch, FileStatistics, Opener, Table, WantedColumns, tidy
from .delimited import Delimited, open_delimited
from .frames import column_ranges, from_frame, index_columns, is_from_pandas, restore_pandas_types

if TYPE_CHECKING:
    from .workbook import Sheet

Data: TypeAlias = Any  # a path, "-" for standard input, a DataFrame, or a dict of columns
ReadColumns: TypeAlias = Callable[[list[str]], Iterable[pa.Table]]

MAGIC_BYTES = 32  # bytes at the start of a file, which tell its format
COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d1AY&SY",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "lz4": rb"\x04\x22\x4d\x18",
}
FORMATS = {
    "parquet": rb"PAR1",
    "feather": rb"ARROW1\0\0",
    "arrow stream": rb"\xff\xff\xff\xff",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}
SAVE = "Save it as CSV or Parquet"
UNSUPPORTED = {
    rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01": f"a Stata file. {SAVE}; pandas.read_stata opens it",
    rb"\$FL[23]": f"an SPSS file. {SAVE}; pandas.read_spss opens it",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS file. {SAVE}; pandas.read_sas opens it",
    rb"RD[AX][23]\n|X\n\0\0\0": f"an R data file. {SAVE}, as with write.csv",
    rb"SQLite format 3\0": f"an SQLite database. {SAVE}, one table at a time",
    rb"\x89HDF\r\n": f"an HDF5 file. {SAVE}",
    rb"FEA1.{0,8}\0": f"in the first version of Feather. {SAVE}, or as Feather with a later Arrow",
    rb"\xfd7zXZ\0|7z\xbc\xaf": "compressed with xz or 7-Zip. Unpack it first",
}


def read_table(data: Data, options: ReadOptions, wanted: WantedColumns) -> Table:
    """Open one file, standard input or a DataFrame."""
    data = rereadable(data)
    if isinstance(data, _Piped):
        source = data.source
        open_bytes = cast(Opener, partial(io.BytesIO, data.content))
    elif isinstance(data, str | os.PathLike):
        source = os.fspath(data)
        open_bytes = cast(Opener, partial(Path(data).expanduser().open, "rb"))
    else:
        cells = from_frame(data)
        table = _typed("The table", cells.schema, partial(_frame_batches, cells), options)
        return replace(table, from_pandas=table.from_pandas or is_from_pandas(data))
    with _reading(source):
        return _from_file(source, _decompressed(source, open_bytes), options, wanted)


class _Piped(NamedTuple):
    source: str
    content: bytes


def rereadable(data: Data) -> Data:
    """Hold standard input or a pipe in memory, so that it can be read again and again."""
    if not isinstance(data, str | os.PathLike):
        return data
    source = os.fspath(data)
    path = Path(data).expanduser()
    with _reading(source):
        if source == "-":
            return _Piped("Standard input", sys.stdin.buffer.read())
        return data if path.is_file() or path.is_dir() else _Piped(source, path.read_bytes())


def _from_file(
    source: str, open_bytes: Opener, options: ReadOptions, wanted: WantedColumns
) -> Table:
    with open_bytes() as stream:
        start = stream.read(MAGIC_BYTES)
    if what := _unsupported_format(start):
        raise InputError(f"{source} is {what}.")
    kind = _format_of(start)
    if kind == "workbook":
        from .workbook import read_sheet

        with open_bytes() as stream:
            sheet = read_sheet(source, stream, wanted, options)
        return _untyped(sheet.source, sheet, _in_batches(sheet.cells), options, wanted)
    if options.sheet is not None:
        raise InputError(
            f"{source} is not a workbook, so it has no sheets. Leave out {option('sheet')}."
        )
    if kind == "parquet":
        return _from_parquet(source, open_bytes, options)
    if kind in FORMATS:
        return _from_arrow(source, open_bytes, kind, options)
    file = open_delimited(source, open_bytes, wanted, options)
    table = _untyped(source, file, file.batches(), options, wanted)
    return replace(table, delimiter=lambda _: file.text.delimiter)


def _format_of(start: bytes) -> str:
    """Return a key of COMPRESSIONS or FORMATS, or else "text"."""
    known = COMPRESSIONS | FORMATS
    return next((kind for kind, magic in known.items() if re.match(magic, start)), "text")


def _unsupported_format(start: bytes) -> str | None:
    """Say what the file is and what to do with it, if its kind is known and is not read."""
    return next((what for magic, what in UNSUPPORTED.items() if re.match(magic, start, re.S)), None)


def _untyped(
    source: str,
    file: "Delimited | Sheet",
    cells: Iterable[pa.Table],
    options: ReadOptions,
    wanted: WantedColumns,
) -> Table:
    """Make a Table of text or a sheet, whose rows had to be found among notes."""
    names, batches = name_columns(source, file.layout.names, cells)
    below = (lambda: file.end.below) if options.skip_footer is None else None
    body = Body(batches, file.place, below, keep_gaps=wanted.predicting)
    numbered = _numbered(source, body)
    return Table(
        source,
        names,
        numbered,
        body.place,
        file.notices,
        below=lambda _: file.end.below,
        headerless=file.layout.header is None,
    )


def _from_parquet(source: str, open_bytes: Opener, options: ReadOptions) -> Table:
    with open_bytes() as stream:
        footer = parquet.ParquetFile(stream)
        schema = footer.schema_arrow
        rows = footer.metadata.num_rows
        ends = column_ranges(footer)
    stamp = _stamp(source)

    def read() -> Table:
        return _typed(source, schema, partial(_parquet_batches, open_bytes), options)

    def reread() -> Iterator[CellBatch]:
        with _reading(source):
            if _stamp(source) == stamp:
                yield from read().batches
        if _stamp(source) != stamp:
            raise InputError(f"{source} changed between passes. Fit it when nothing writes to it.")

    if ends is None:
        return replace(read(), reread=reread)
    table = _typed(source, schema, partial(_frame_batches, ends), options)
    statistics = FileStatistics(CellBatch(rows, next(table.batches).cells), rows)
    return replace(table, batches=reread(), reread=reread, statistics=[statistics].copy)


def _from_arrow(source: str, open_bytes: Opener, kind: str, options: ReadOptions) -> Table:
    open_reader = pa.ipc.open_file if kind == "feather" else pa.ipc.open_stream
    with open_bytes() as stream:
        schema = open_reader(stream).schema

    def read(names: list[str]) -> Iterator[pa.Table]:
        with open_bytes() as stream:
            parts = open_reader(stream)
            if kind == "feather":
                parts = map(parts.get_batch, range(parts.num_record_batches))
            for part in parts:
                part.validate(full=True)  # Arrow takes the offsets in such a file on trust
                yield from _frame_batches(restore_pandas_types(pa.table(part)), names)

    return _typed(source, schema, read, options)


def _stamp(path: str) -> tuple[int, int] | None:
    file = Path(path).expanduser()
    return (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else None


def _decompressed(source: str, open_bytes: Opener) -> Opener:
    """Return an opener of the decompressed bytes.

    Text is streamed. The other formats are read out of order, and so are held in memory.
    """
    with open_bytes() as stream:
        codec = _format_of(stream.read(MAGIC_BYTES))
    if source.lower().endswith(".br"):  # Brotli has no signature
        codec = "brotli"
    elif codec not in COMPRESSIONS:
        return open_bytes

    def decompressed() -> IO[bytes]:
        return cast(IO[bytes], pa.CompressedInputStream(open_bytes(), codec))

    with decompressed() as stream:
        start = stream.read(MAGIC_BYTES)
        if _format_of(start) in FORMATS:
            return partial(io.BytesIO, start + stream.read())
    return _decompressed("", decompressed)  # a download may have been packed twice


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        with plain_memory_errors():
            yield
    except (OSError, JSONDecodeError, pa.ArrowException) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {source}: {cause}. Check the path.") from None
        raise InputError(f"{source} is damaged ({error}). Copy or save it again.") from None


def _numbered(source: str, batches: Iterable[pa.Table]) -> Iterator[CellBatch]:
    start = 0
    with _reading(source):
        for batch in batches:
            if batch.num_rows:
                yield CellBatch(start, batch)
            start += batch.num_rows
    if not start:
        raise empty_table(source)


def _typed(source: str, schema: pa.Schema, read: ReadColumns, options: ReadOptions) -> Table:
    """Make a Table of a format that has its own names and types."""
    if options.skip_rows or options.skip_footer:
        raise InputError(f"{source}: only text and workbooks have rows to skip. Remove them first.")
    if options.header is False:
        raise InputError(f"{source} has its own names. Leave out {option('header', False)}.")
    header = [name for name in schema.names if not name.startswith("__index_level_")]
    names, batches = name_columns(source, header, read(header))
    return Table(
        source,
        names,
        _numbered(source, batches),
        lambda i: f"{source}, row {i + 1}",
        typed=True,
        from_pandas=bool(schema.pandas_metadata),
        index=[tidy(name) for name in index_columns(schema)],
    )


def _batch_rows(columns: int) -> int:
    return max(LIMITS.batch_cells // max(columns, 1), LIMITS.batch_rows)


def _in_batches(cells: pa.Table) -> Iterator[pa.Table]:
    size = _batch_rows(cells.num_columns)
    return (cells.slice(start, size) for start in range(0, cells.num_rows, size))


def _frame_batches(cells: pa.Table, names: list[str]) -> Iterator[pa.Table]:
    return _in_batches(cells.drop_columns(list(set(cells.column_names) - set(names))))


def _native_file(stream: IO[bytes]) -> Any:
    """Return a file of Arrow's own if possible, which its threads read twice as fast."""
    return pa.OSFile(stream.name) if isinstance(stream, io.BufferedReader) else stream


def _parquet_batches(open_bytes: Opener, names: list[str]) -> Iterator[pa.Table]:
    with open_bytes() as stream, _native_file(stream) as quick:
        file = parquet.ParquetFile(quick, buffer_size=2**16, pre_buffer=False)
        for batch in file.iter_batches(_batch_rows(len(names)), columns=names):
            yield restore_pandas_types(pa.Table.from_batches([batch]))
