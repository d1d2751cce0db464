"""Read delimited text with every cell as text.

Arrow reads the cells. Python's slower reader finds the header; and if Arrow meets anything but
rows, it goes through the file to find where the table ends or what is broken.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from ...errors import InputError
from ...support.options import option
from ..options import ReadOptions
from .body import empty_table, filled_rows
from .buffers import ending_in_no_digit, is_printable_ascii, parts, starting_as_no_number
from .ends import End, find_end
from .faults import check_fields, check_width
from .layout import Layout
from .separators import separated
from .shapes import PATTERNS, WORD, Record
from .spaces import Spaces
from .table import MAX_FIELD, Opener
from .text import BLOCK, UNIT_SEPARATOR, Text, find_encoding

NO_WORD = r'^\s*"?(?:{})"?\s*$'.format("|".join(PATTERNS.values()))


@dataclass
class Delimited:
    text: Text
    layout: Layout
    options: ReadOptions

    def __post_init__(self) -> None:
        self.end, self._met_a_ragged_row = End(), False

    def notices(self) -> list[str]:
        """Those on the end of the table come once it is read."""
        encoding = self.text.encoding
        guessed = (
            f"The text is not Unicode, so it was read as {encoding} (Western European). If letters "
            f"come out wrong, give {option('encoding')}, such as cp1250 for Central European."
        )
        is_known = self.options.encoding or encoding.startswith("utf")
        return [guessed] * (not is_known) + self.layout.notices + self.end.notices

    def batches(self) -> Iterator[pa.Table]:
        """The cells as text, under names that are their positions."""
        kept, start = None, 0
        for batch in self._parsed():
            if kept is None and self._may_hold_more_than_rows(batch):
                kept = self._survey()
            if kept is None:
                yield pa.table(batch)
            else:
                yield pa.table(batch[: len(kept) - start].filter(kept[start : start + len(batch)]))
            start += len(batch)
            if kept is not None and start >= len(kept):
                return
        if kept is None and self._met_a_ragged_row:
            self._survey()

    def place(self, index: int) -> str:
        comments = {record.line for record in self.end.comments}
        rows = (record for record in self._body() if self._is_whole(record))
        lines = (record.line for record in rows if record.line not in comments)
        return f"{self.text.source}, row {next(islice(lines, index, None))}"

    def _body(self) -> Iterator[Record]:
        return self.text.records(self.layout.above)

    def _is_whole(self, record: Record) -> bool:
        """Whether Arrow gives a row for it."""
        return max(len(record.cells), 1) == len(self.layout.names)

    def _survey(self) -> Any:
        """Which of Arrow's rows are the table's. Raises an error for the first that is broken."""
        lines = array("q")

        def noted() -> Iterator[Record]:
            for record in self._body():
                check_fields(self.text, self.layout, record)
                if self._is_whole(record):
                    lines.append(record.line)
                yield record

        check = partial(check_width, self.text, self.layout)
        footer = self.options.skip_footer or 0
        self.end = end = find_end(self.text.source, noted(), self.layout, footer, check)
        within = np.frombuffer(lines, np.int64)[: bisect_left(lines, end.line)]
        return ~np.isin(within, [record.line for record in end.comments])

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        try:
            with self._open() as stream:
                yield from arrow_csv.open_csv(stream, *self._settings())
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._survey()
            raise InputError(
                f"{self.text.source} cannot be read ({error}). Save it again as CSV in UTF-8."
            ) from None

    def _open(self) -> IO[bytes]:
        is_spaced = isinstance(self.text.separator, Spaces)
        return self.text.rewritten(self.layout.above) if is_spaced else self.text.open()

    def _settings(self) -> tuple[Any, Any, Any]:
        names = [str(at) for at in range(len(self.layout.names))]
        is_spaced, is_single = isinstance(self.text.separator, Spaces), len(names) == 1

        def on_ragged_row(row: arrow_csv.InvalidRow) -> str:
            text = row.text.replace(self.text.delimiter, "").replace('""', "")
            self._met_a_ragged_row |= bool(text.strip())
            return "skip"

        return (
            arrow_csv.ReadOptions(
                column_names=names,
                skip_rows=0 if is_spaced else self.layout.above,
                encoding="utf-8" if is_spaced else self.text.encoding,
                block_size=BLOCK * min(1 + len(names) // 256, 16),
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
                check_utf8=False,  # which is quicker done below, for the few cells that need it
            ),
        )

    def _may_hold_more_than_rows(self, batch: pa.RecordBatch) -> bool:
        if self.options.skip_footer or self._met_a_ragged_row:
            return True
        if any(map(_may_hide_a_fault, batch.columns)):
            return True
        return self._may_hold_the_header(batch) or self._may_hold_notes(batch)

    def _may_hold_the_header(self, batch: pa.RecordBatch) -> bool:
        """One of words alone is met as a note is."""
        header, shape = self.layout.header, self.layout.shape
        if header is None or (shape.valued and not shape.has_values(header)):
            return False
        same = [
            pc.equal(*pair)
            for pair in zip(batch.columns[::-1], header.cells[::-1][:2], strict=False)
        ]
        first = header.kinds[0] == WORD and pc.any(pc.equal(batch[0], header.cells[0])).as_py()
        return bool(first or pc.any(pc.and_(same[0], same[-1])).as_py())

    def _may_hold_notes(self, batch: pa.RecordBatch) -> bool:
        """Whether a row has a word before any value, or has no value and follows an empty row."""
        rows = np.arange(len(batch))
        for at in self.layout.shape.valued:
            cells = batch[at] if len(rows) == len(batch) else batch[at].take(rows)
            odd = np.union1d(starting_as_no_number(cells), ending_in_no_digit(cells))
            if not len(odd):
                return False
            rest = pc.utf8_trim_whitespace(cells.take(odd)).fill_null("")
            if not pc.all(pc.match_substring_regex(rest, NO_WORD)).as_py():
                return True
            rows = rows[odd[np.asarray(pc.equal(rest, ""))]]
        filled = filled_rows(pa.table(batch.take(rows)))
        return bool((~filled[:-1] & filled[1:] & (np.diff(rows) == 1)).any())


def _may_hide_a_fault(column: pa.Array) -> bool:
    """Arrow lets an unclosed quote run on without a word. Its trace is a line break in a cell."""
    offsets, data = parts(column)
    if not is_printable_ascii(column):
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:
            return True
        if (data == ord("\n")).any() or (data == ord("\r")).any():
            return True
    every = offsets[::256]  # a run of cells is no shorter than any of them
    if max(np.diff(every).max(initial=0), offsets[-1] - every[-1]) <= MAX_FIELD:
        return False
    return bool(np.diff(offsets).max() > MAX_FIELD)


def open_delimited(
    source: str, open_bytes: Opener, wanted: Sequence[str], options: ReadOptions
) -> Delimited:
    """Work out the encoding, the separator and the header."""
    text = Text(source, open_bytes, find_encoding(source, open_bytes, options.encoding), ",")
    text, layout = separated(text, wanted, options)
    if layout is None or not layout.shape.run:
        raise empty_table(source)
    return Delimited(text, layout, options)
