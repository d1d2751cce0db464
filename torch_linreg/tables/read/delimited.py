"""Read delimited text with every cell as text, and say what is broken in a row.

Arrow reads the cells. Python's slower reader finds the header; and if Arrow meets anything but
rows, it goes through the file to find where the table ends or what is broken.
"""

import csv
import math
from array import array
from bisect import bisect_left
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from ...errors import InputError, option
from ...support.limits import LIMITS
from ..find.body import empty_table
from ..find.ends import End, find_end, may_hold_more_than_rows
from ..find.layout import Layout
from ..find.shapes import Record, declared_marks
from ..options import ReadOptions
from ..table import MAX_FIELD, Opener, WantedColumns, looks_numeric, quote_cell
from .text import TOO_LONG, UNIT_SEPARATOR, Spaces, Text, find_encoding, find_separator


class _RowFilter(NamedTuple):
    """This says which of the rows that Arrow gives are the table's."""

    rows: float  # the first so many
    comments: NDArray[np.int64]  # but for these

    def of(self, batch: pa.RecordBatch, start: int) -> pa.RecordBatch:
        indices = np.arange(start, start + len(batch))
        is_kept = (indices < self.rows) & ~np.isin(indices, self.comments)
        return batch if is_kept.all() else batch.filter(is_kept)


@dataclass
class Delimited:
    """This is a text file whose separator and header are known."""

    text: Text
    layout: Layout
    options: ReadOptions

    def __post_init__(self) -> None:
        self.end = End()
        self._met_a_ragged_row = False

    def notices(self) -> list[str]:
        """Return the notices so far. Those on the end of the table come once it is read."""
        encoding = self.text.encoding
        guessed = (
            f"The text is not Unicode, so it was read as {encoding} (Western European). If letters "
            f"come out wrong, give {option('encoding')}, such as cp1250 for Central European."
        )
        is_known = self.options.encoding or encoding.startswith("utf")
        notices = self.layout.notices + self.end.notices
        return notices if is_known else [guessed, *notices]

    def batches(self) -> Iterator[pa.Table]:
        """Yield the cells as text, under names that are their positions."""
        kept = None
        start = 0
        for batch in self._parsed():
            if not kept and self._needs_scan(batch):
                kept = self._scan_lines()
            yield pa.table(kept.of(batch, start) if kept else batch)
            start += len(batch)
            if kept and start >= kept.rows:
                return
        if not kept and self._met_a_ragged_row:
            self._scan_lines()

    def place(self, index: int) -> str:
        comments = {record.line for record in self.end.comments}
        rows = (record for record in self._body() if self._is_whole(record))
        lines = (record.line for record in rows if record.line not in comments)
        return f"{self.text.source}, row {next(islice(lines, index, None))}"

    def _needs_scan(self, batch: pa.RecordBatch) -> bool:
        if self.options.skip_footer or self._met_a_ragged_row:
            return True
        marks = declared_marks(self.options.na)
        return may_hold_more_than_rows(batch, self.layout, self.text.delimiter, marks)

    def _body(self) -> Iterator[Record]:
        return self.text.records(self.layout.above)

    def _is_whole(self, record: Record) -> bool:
        """Return whether Arrow gives a row for the record."""
        return max(len(record.cells), 1) == len(self.layout.names)

    def _scan_lines(self) -> _RowFilter:
        """Go through the lines to find the table's end, and raise for the first broken row."""
        lines = array("q")

        def noted() -> Generator[Record, None, None]:
            for record in self._body():
                _check_fields(self.text, self.layout, record)
                if self._is_whole(record):
                    lines.append(record.line)
                yield record

        check = partial(_check_width, self.text, self.layout)
        with closing(noted()) as records:
            end = find_end(self.text.source, records, self.layout, self.options, check)
        self.end = end
        rows = bisect_left(lines, end.line) if math.isfinite(end.line) else math.inf
        comments = (bisect_left(lines, line.line) for line in end.comments if self._is_whole(line))
        return _RowFilter(rows, np.fromiter(comments, np.int64))

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        try:
            with self._open() as stream:
                yield from arrow_csv.open_csv(stream, *self._settings())
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._scan_lines()
            raise InputError(
                f"{self.text.source} cannot be read ({error}). Save it again as CSV in UTF-8."
            ) from None

    def _open(self) -> IO[bytes]:
        is_spaced = isinstance(self.text.separator, Spaces)
        return self.text.rewritten(self.layout.above) if is_spaced else self.text.open()

    def _settings(self) -> tuple[Any, Any, Any]:
        names = [str(at) for at in range(len(self.layout.names))]
        is_spaced = isinstance(self.text.separator, Spaces)
        is_single = len(names) == 1

        def on_ragged_row(row: arrow_csv.InvalidRow) -> str:
            text = row.text.replace(self.text.delimiter, "").replace('""', "")
            self._met_a_ragged_row |= bool(text.strip())
            return "skip"

        return (
            arrow_csv.ReadOptions(
                column_names=names,
                skip_rows=0 if is_spaced else self.layout.above,
                encoding="utf-8" if is_spaced else self.text.encoding,
                block_size=LIMITS.text_block * min(1 + len(names) // 256, 16),
                use_threads=False,
            ),
            arrow_csv.ParseOptions(
                delimiter=UNIT_SEPARATOR if is_spaced else self.text.delimiter,
                quote_char=False if is_spaced else '"',
                newlines_in_values=True,
                ignore_empty_lines=not is_single,
                invalid_row_handler=on_ragged_row,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=is_single,  # where an empty line is no row, and "" is one
                quoted_strings_can_be_null=False,
                check_utf8=False,  # screening does, for the few columns that need it
            ),
        )


def open_delimited(
    source: str, open_bytes: Opener, wanted: WantedColumns, options: ReadOptions
) -> Delimited:
    """Work out the encoding, the separator and the header."""
    text = Text(source, open_bytes, find_encoding(source, open_bytes, options.encoding), ",")
    text, layout = find_separator(text, wanted, options)
    if layout is None or not layout.shape.run:
        raise empty_table(source)
    return Delimited(text, layout, options)


def _check_fields(text: Text, layout: Layout, record: Record) -> None:
    """Refuse an overlong field or an unclosed quote, even in what seems a note.

    A note may be rows that a quote has swallowed.
    """
    if len(record.lines) == 1 and len(record.lines[0]) <= MAX_FIELD and '"' not in record.lines[0]:
        return
    for position, cell in enumerate(record.cells):
        has_a_break = "\n" in cell or "\r" in cell
        if has_a_break and _swallows_rows(record, text.delimiter, len(layout.names)):
            cause = f"an unclosed quote before {quote_cell(cell)} swallows the rows after it"
            raise _error(text, layout, record, position, f"{cause}. Close the quote or remove it.")
        if len(cell) > MAX_FIELD:
            raise _error(text, layout, record, position, TOO_LONG)


def _check_width(text: Text, layout: Layout, row: Record) -> None:
    found = len(row.cells)
    width = len(layout.names)
    if found != width:
        where = "the header has" if layout.header else "the other rows have"
        cause = f"too {'many' if found > width else 'few'} fields: {found}, where {where} {width}"
        advice = _advice(text, layout, row)
        raise _error(text, layout, row, min(found, width), f"{cause}. {advice}.")


def _error(text: Text, layout: Layout, record: Record, position: int, message: str) -> InputError:
    column = repr(layout.names[position]) if position < len(layout.names) else position + 1
    return InputError(f"{text.source}, row {record.line}, column {column}: {message}")


def _advice(text: Text, layout: Layout, record: Record) -> str:
    """Suggest a remedy for a row of the wrong width.

    The cause may lie above the row: in the header, or in a note that was taken for a row.
    """
    width = len(layout.names)
    found = len(record.cells)
    mark = text.delimiter
    quotes = f"quotes around a value that contains {mark!r}"
    if layout.header and found == layout.shape.width:  # as most rows have
        line = layout.header.line
        if found == width + 1 and not layout.header.starts_with_hash:
            return (
                f"Each row has one field more than the header. If the first is a row name, start "
                f"the header with {mark!r}; if the last is empty, end it so; or put {quotes}"
            )
        skip = option("skip_rows", layout.above)
        return f"So have most rows. If row {line} is no header, give {skip}; if it is, correct it"
    if not layout.header and record.line < layout.shape.rows[0].line:
        return f"If it is a note, give {option('skip_rows', layout.shape.rows[0].line - 1)}"
    if found > width:
        footer = option("skip_footer")
        return f"Put {quotes}, check {option('delimiter')}, or give {footer} for a footnote"
    if not record.values:
        return "Complete the row, or start it with # if it is a note"
    return f"Complete the row, or give {option('skip_footer')} if it is a footnote"


def _swallows_rows(record: Record, delimiter: str, width: int) -> bool:
    """Return whether a line break is a fault: its quotes are malformed, or each line is a row."""
    try:
        list(csv.reader(record.lines, delimiter=delimiter, strict=True))
    except csv.Error:
        return True
    numeric = [at for at, c in enumerate(record.cells) if c.isprintable() and looks_numeric(c)]
    rows = [line.split(delimiter) for line in record.lines if line.strip()]
    if len(rows) < 2 or width < 2:
        return False
    return all(
        len(row) == width and all(looks_numeric(row[at]) for at in numeric if at < len(row))
        for row in rows
    )
