"""Read delimited text with every cell as text, and say on which line it is broken."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import clevercsv
import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from ...errors import InputError
from ...support.options import bad_option, option
from ..options import ReadOptions
from .body import empty_table
from .layout import HEAD_ROWS, find_header
from .plain_numbers import plain_type
from .table import MAX_FIELD, Opener, looks_numeric, shown
from .text import BLOCK, TOO_LONG, Record, Text, find_encoding


@dataclass(frozen=True)
class Delimited:
    text: Text
    header: list[str]
    header_lines: int  # down to the end of the header
    footer_rows: int

    def batches(self) -> Iterator[pa.Table]:
        """The cells as text, under names that are their positions."""
        checked, options = False, self._options([pa.string()] * len(self.header), whole=False)
        try:
            with self.text.open() as stream:
                for batch in arrow_csv.open_csv(stream, *options):
                    if not checked and any(map(_may_hide_a_fault, batch.columns)):
                        self._check()
                        checked = True
                    yield pa.Table.from_batches([batch])
        except (pa.ArrowInvalid, UnicodeError) as error:
            self._check()
            raise InputError(
                f"{self.text.source} cannot be read ({error}). Save it again as CSV in UTF-8."
            ) from None

    def plain_numbers(self) -> pa.Table | None:
        """All the cells at once and twice as fast, if every one proves to be a plain number.

        The first rows only propose the types. Any later cell that differs sends us to `batches`.
        """
        head = (r.cells for r in islice(self._body(), HEAD_ROWS))
        whole = [cells for cells in head if len(cells) == len(self.header)]
        types = [plain_type(pa.array(cells)) for cells in zip(*whole, strict=True)]
        if not types or None in types or (pa.int64() in types and self._may_have_hexadecimal()):
            return None
        try:
            with self.text.open() as stream:
                return arrow_csv.read_csv(stream, *self._options(types, whole=True))
        except (pa.ArrowInvalid, UnicodeError):
            return None

    def _may_have_hexadecimal(self) -> bool:
        """Arrow would take 0x1F for a whole number, so look for an x below the header."""
        above = "".join(islice(self.text.lines(), self.header_lines)).encode(self.text.encoding)
        with self.text.open() as stream:
            stream.read(len(above))  # short by any byte order mark, which errs on the safe side
            blocks = iter(lambda: stream.read(BLOCK), b"")
            return any(b"x" in block or b"X" in block for block in blocks)

    def _options(self, types: list[pa.DataType], whole: bool) -> tuple[Any, Any, Any]:
        names, footer = [str(at) for at in range(len(types))], self.ragged_footer

        def on_ragged_row(row: arrow_csv.InvalidRow) -> str:
            blank = not row.text.replace(self.text.delimiter, "").replace('""', "").strip()
            return "skip" if blank or row.text in footer else "error"

        return (
            arrow_csv.ReadOptions(
                column_names=names,
                skip_rows=self.header_lines,
                encoding=self.text.encoding,
                block_size=BLOCK * min(1 + len(names) // 128, 32),
                use_threads=whole,
            ),
            arrow_csv.ParseOptions(
                delimiter=self.text.delimiter,
                quote_char=False if whole else '"',
                newlines_in_values=not whole,
                ignore_empty_lines=len(names) > 1,
                invalid_row_handler=None if whole else on_ragged_row,
            ),
            arrow_csv.ConvertOptions(
                column_types=dict(zip(names, types, strict=True)),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )

    def place(self, index: int) -> str:
        width = len(self.header)
        rows = (r for r in self._body() if len(r.cells) == width or (width == 1 and not r.cells))
        return f"{self.text.source}, row {next(islice(rows, index, None)).line}"

    def _body(self) -> Iterator[Record]:
        return self.text.records(self.header_lines)

    @cached_property
    def ragged_footer(self) -> list[str]:
        """The text of those rows to skip at the foot that Arrow would refuse."""
        if not self.footer_rows:
            return []
        last = deque((record for record in self._body() if not record.blank), self.footer_rows)
        return ["".join(r.lines).rstrip("\r\n") for r in last if len(r.cells) != len(self.header)]

    def _check(self) -> None:
        """Raise an error for the first broken row, if there is one."""
        footer = self.ragged_footer
        for record in self._body():
            if not record.blank and "".join(record.lines).rstrip("\r\n") not in footer:
                self._check_row(record)

    def _check_row(self, record: Record) -> None:
        def fault(position: int, message: str) -> InputError:
            column = repr(self.header[position]) if position < len(self.header) else position + 1
            return InputError(f"{self.text.source}, row {record.line}, column {column}: {message}")

        width, found = len(self.header), len(record.cells)
        for position, cell in enumerate(record.cells):
            if re.search("[\r\n]", cell) and self._swallows_rows(record):
                cause = f"an unclosed quote before {shown(cell)} swallows the rows after it"
                raise fault(position, f"{cause}. Close the quote or remove it.")
            if len(cell) > MAX_FIELD:
                raise fault(position, TOO_LONG)
        if found != width:
            advice = f"Complete the row, or give {option('skip_footer')} if it is a footnote"
            if found > width:
                advice = f"Put quotes around a value that contains {self.text.delimiter!r}, "
                advice += f"or check the header and {option('delimiter')}"
            cause = f"too {'many' if found > width else 'few'} fields: {found}"
            raise fault(min(found, width), f"{cause}, where the header has {width}. {advice}.")

    def _swallows_rows(self, record: Record) -> bool:
        """A quoted line break is a fault if the quotes are malformed or each line is a full row."""
        try:
            list(csv.reader(record.lines, delimiter=self.text.delimiter, strict=True))
        except csv.Error:
            return True
        numeric = [at for at, c in enumerate(record.cells) if c.isprintable() and looks_numeric(c)]
        rows = [line.split(self.text.delimiter) for line in record.lines if line.strip()]
        return len(rows) > 1 < len(self.header) and all(
            len(row) == len(self.header)
            and all(looks_numeric(row[at]) for at in numeric if at < len(row))
            for row in rows
        )


def _may_hide_a_fault(column: pa.Array) -> bool:
    """Arrow lets an unclosed quote run on without a word. Its trace is a line break in a cell."""
    _, offsets, data = column.buffers()
    longest = np.diff(np.frombuffer(offsets, np.int32, len(column) + 1)).max(initial=0)
    text = data.to_pybytes() if data else b""
    return b"\n" in text or b"\r" in text or bool(longest > MAX_FIELD)


def open_delimited(source: str, open_bytes: Opener, options: ReadOptions) -> Delimited:
    """Work out the encoding, the delimiter and the header."""
    encoding = find_encoding(source, open_bytes, options.encoding)
    skip = options.skip_rows or 0
    lines = list(islice(Text(source, open_bytes, encoding, ",").lines(), skip, skip + HEAD_ROWS))
    declared = re.fullmatch(r'"?sep=(.)"?[,;]*\s*', lines[0], re.IGNORECASE) if lines else None
    delimiter = options.delimiter or (declared[1] if declared else _delimiter(lines))
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise bad_option("delimiter", repr(delimiter), "Give one character, or tab or space")

    text = Text(source, open_bytes, encoding, delimiter)
    head = [r for r in islice(text.records(skip + bool(declared)), HEAD_ROWS) if not r.blank]
    first = find_header([record.cells for record in head]) if options.skip_rows is None else 0
    if len(head) < first + 2:
        raise empty_table(source)
    header = head[first]
    names = _with_unnamed_column(text, header, head[first + 1 :])
    return Delimited(text, names, header.line + len(header.lines) - 1, options.skip_footer or 0)


def _with_unnamed_column(text: Text, header: Record, body: list[Record]) -> list[str]:
    """The names, with an empty one if every row has one field more than the header.

    R's write.table starts each row with its quoted name. Other programs end each with a separator.
    """
    if any(len(record.cells) != len(header.cells) + 1 for record in body):
        return header.cells
    firsts = [record.cells[0] for record in body]
    # A program that quotes every field is not R, which leaves numbers bare.
    all_quoted = all(
        record.lines[0].startswith(text.delimiter.join(f'"{cell}"' for cell in record.cells[:-1]))
        for record in body
    )
    quoted = all(record.lines[0].startswith('"') for record in [header, *body])
    row_names = quoted and len(set(firsts)) == len(firsts)
    if any(record.cells[-1] for record in body):
        return [""] * row_names + header.cells
    if not row_names or (all_quoted and len(header.cells) > 1):
        return [*header.cells, ""]
    if firsts == [str(row + 1) for row in range(len(body))]:  # as R numbers unnamed rows
        return ["", *header.cells]
    raise InputError(
        f"{text.source}: each row has one field more than the header, and its last is empty. If "
        f"the first field is a row name, start the header with {text.delimiter!r}. If not, end the "
        "header with it."
    )


def _delimiter(lines: list[str]) -> str:
    one_column = all(re.fullmatch(r"[^,;\t|]*(\d,\d[^,;\t|]*)?", line) for line in lines)
    if one_column and any("," in line for line in lines) and "," not in lines[0]:
        return ";"  # under a single name, the commas are decimal commas
    sample = "".join(lines)[:10_000].replace("\0", "")
    dialect = clevercsv.Detector().detect(sample, delimiters=[",", ";", "\t", "|"])
    return (dialect.delimiter if dialect else None) or ","
