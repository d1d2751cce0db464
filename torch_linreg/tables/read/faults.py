"""Say what is broken in a row of delimited text."""

import csv

from ...errors import InputError
from ...support.options import option
from .layout import Layout
from .shapes import Record
from .table import MAX_FIELD, looks_numeric, shown
from .text import TOO_LONG, Text


def check_fields(text: Text, layout: Layout, record: Record) -> None:
    """For any line: what seems a note may be rows that a quote has swallowed."""
    if len(record.lines) == 1 and len(record.lines[0]) <= MAX_FIELD and '"' not in record.lines[0]:
        return
    for position, cell in enumerate(record.cells):
        has_a_break = "\n" in cell or "\r" in cell
        if has_a_break and _swallows_rows(record, text.delimiter, len(layout.names)):
            cause = f"an unclosed quote before {shown(cell)} swallows the rows after it"
            raise _fault(text, layout, record, position, f"{cause}. Close the quote or remove it.")
        if len(cell) > MAX_FIELD:
            raise _fault(text, layout, record, position, TOO_LONG)


def check_width(text: Text, layout: Layout, row: Record) -> None:
    if (found := len(row.cells)) != (width := len(layout.names)):
        where = "the header has" if layout.header else "the other rows have"
        cause = f"too {'many' if found > width else 'few'} fields: {found}, where {where} {width}"
        advice = _advice(text, layout, row)
        raise _fault(text, layout, row, min(found, width), f"{cause}. {advice}.")


def _fault(text: Text, layout: Layout, record: Record, position: int, message: str) -> InputError:
    column = repr(layout.names[position]) if position < len(layout.names) else position + 1
    return InputError(f"{text.source}, row {record.line}, column {column}: {message}")


def _advice(text: Text, layout: Layout, record: Record) -> str:
    """The cause may lie above the row: in the header, or in a note that was taken for a row."""
    width = len(layout.names)
    found = len(record.cells)
    mark = text.delimiter
    quotes = f"quotes around a value that contains {mark!r}"
    if layout.header and found == layout.shape.width:  # as most rows have
        line = layout.header.line
        if found == width + 1 and not layout.header.has_a_hash:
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
    """A quoted line break is a fault if the quotes are malformed or each line is a full row."""
    try:
        list(csv.reader(record.lines, delimiter=delimiter, strict=True))
    except csv.Error:
        return True
    numeric = [at for at, c in enumerate(record.cells) if c.isprintable() and looks_numeric(c)]
    rows = [line.split(delimiter) for line in record.lines if line.strip()]
    return len(rows) > 1 < width and all(
        len(row) == width and all(looks_numeric(row[at]) for at in numeric if at < len(row))
        for row in rows
    )
