"""A quick look at a batch of text, for any sign that it is not all rows of the table.

A false alarm costs only time: ends.py and faults.py then look at each line, and decide.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .body import filled_rows
from .buffers import ending_in_no_digit, is_printable_ascii, parts, starting_as_no_number
from .layout import Layout
from .shapes import PATTERNS, WORD, Shape
from .table import MAX_FIELD

NO_WORD = r'^\s*"?(?:{})"?\s*$'.format("|".join(PATTERNS.values()))


def may_hold_more_than_rows(
    batch: pa.RecordBatch, layout: Layout, delimiter: str, marks: list[str]
) -> bool:
    """`marks` are the words that are declared missing."""
    unusual = (column for column in batch.columns if not is_printable_ascii(column))
    return (
        any(_may_be_broken(column, delimiter, batch.num_columns) for column in unusual)
        or any(map(_may_be_too_long, batch.columns))
        or _may_hold_the_header(batch, layout)
        or _may_hold_notes(batch, layout.shape, marks)
    )


def _may_be_broken(column: pa.Array, delimiter: str, width: int) -> bool:
    """Arrow lets an unclosed quote run on in silence: to the end, or over a row's delimiters."""
    try:
        column.validate(full=True)  # that it is UTF-8
    except pa.ArrowInvalid:
        return True
    _, data = parts(column)
    if not ((data == ord("\n")).any() or (data == ord("\r")).any()):
        return False
    broken = column.filter(pc.match_substring_regex(column, "[\r\n]"))
    most = pc.max(pc.count_substring(broken, delimiter)).as_py() or 0
    return most >= width - 1 or str(column[-1].as_py()).endswith(("\r", "\n"))


def _may_be_too_long(column: pa.Array) -> bool:
    offsets, _ = parts(column)
    every = offsets[::256]  # a run of cells is no shorter than any of them
    if max(np.diff(every).max(initial=0), offsets[-1] - every[-1]) <= MAX_FIELD:
        return False
    return bool(np.diff(offsets).max() > MAX_FIELD)


def _may_hold_the_header(batch: pa.RecordBatch, layout: Layout) -> bool:
    """By its first word or its last two cells. One of words alone is met as a note is."""
    header = layout.header
    shape = layout.shape
    if header is None or (shape.valued and not shape.has_values(header)):
        return False
    if header.kinds[0] == WORD and pc.any(pc.equal(batch[0], header.cells[0])).as_py():
        return True
    same = list(map(pc.equal, batch.columns[::-1], header.cells[::-1][:2]))
    return bool(pc.any(pc.and_(same[0], same[-1])).as_py())


def _may_hold_notes(batch: pa.RecordBatch, shape: Shape, marks: list[str]) -> bool:
    """Whether a row has a word before any value, or has no value and follows an empty row."""
    rows = np.arange(len(batch))
    for at in shape.valued:
        cells = batch[at] if len(rows) == len(batch) else batch[at].take(rows)
        odd = np.union1d(starting_as_no_number(cells), ending_in_no_digit(cells))
        if not len(odd):
            return False
        rest = pc.utf8_trim_whitespace(cells.take(odd)).fill_null("")
        words = rest.filter(pc.invert(pc.match_substring_regex(rest, NO_WORD))).unique()
        if not set(marks).issuperset(word.lower() for word in words.to_pylist()):
            return True
        rows = rows[odd[np.asarray(pc.equal(rest, ""))]]
    filled = filled_rows(pa.table(batch.take(rows)))
    return bool((~filled[:-1] & filled[1:] & (np.diff(rows) == 1)).any())
