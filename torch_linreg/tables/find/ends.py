"""Find where a table ends: at the notes below it, or at a second table.

`find_end` looks at each line, which is slow. `may_hold_more_than_rows` screens a batch of text for
any sign that this is needed, so a false alarm from it costs only time.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import InputError, option
from ..options import ReadOptions
from ..table import (
    MAX_FIELD,
    ending_in_no_digit,
    is_printable_ascii,
    starting_as_no_number,
    string_buffers,
)
from .body import filled_rows
from .layout import Layout, are_years, skipped_notices
from .shapes import NUMBER, PATTERNS, WORD, Record, Shape, cell_kind, declared_marks, with_marks

MAX_NOTES = 100  # lines, past which those that hold numbers are taken for rows

NO_WORD = r'^\s*"?(?:{})"?\s*$'.format("|".join(PATTERNS.values()))


@dataclass
class End:
    """This says where a table ends, and which lines were left out."""

    line: float = math.inf  # the first that is no part of the table
    comments: list[Record] = field(default_factory=list)  # within it
    below: int = 0  # the rows left out from `line` on, as the option skip_footer counts them
    footer_notices: list[str] = field(default_factory=list)

    @property
    def notices(self) -> list[str]:
        return skipped_notices(self.comments, "as comments") + self.footer_notices


def find_end(
    source: str,
    records: Iterable[Record],
    layout: Layout,
    options: ReadOptions,
    check: Callable[[Record], None] = lambda _: None,
) -> End:
    """Find the end from the lines under the header, unless skip_footer says where it is.

    `check` sees each row in turn.
    """
    end = End(below=options.skip_footer or 0)
    unwanted = deque[Record]()
    lines = _all_but_last(end.below, with_marks(records, declared_marks(options.na)), unwanted)
    undecided = list[Record]()  # the lines since the last that was surely a row

    def accept(rows: list[Record]) -> None:
        for row in (row for row in rows if not row.blank):
            if layout.shape.is_a_comment(row):
                end.comments.append(row)
            elif layout.header and row.cells == layout.header.cells and WORD in row.kinds:
                raise InputError(
                    f"{source}, row {row.line}: the header comes again. Delete this line if the "
                    "table goes on, or put an empty line above it if the rest is another table."
                )
            else:
                check(row)

    for record in lines:
        if options.skip_footer is not None:
            accept([record])
        elif not _is_data(record, layout, after_a_break=bool(undecided)):
            undecided.append(record)
        elif top := _second_table(undecided, record, layout):
            end.line = next(line for line in undecided if not line.blank).line
            end.below += 1 + _count(undecided) + _count(lines)
            skip = option("skip_rows", top.line - 1)
            on = option("skip_footer", 0)
            end.footer_notices = [
                f"Left out a second table, from row {end.line}. {skip} reads it, or {on} reads on."
            ]
            return end
        elif len(record.cells) != layout.shape.width and 0 < len(undecided) < MAX_NOTES:
            undecided.append(record)  # a footnote may well hold a number
        else:
            accept([*undecided, record])
            undecided.clear()
    rows = _count_trailing_rows(undecided, layout.shape)
    accept(undecided[:rows])
    notes = [line for line in undecided[rows:] if not line.blank]
    end.below += len(notes)
    end.footer_notices = skipped_notices(notes, "below the table")
    end.line = min((line.line for line in [*notes, *unwanted]), default=math.inf)
    return end


def _count(lines: Iterable[Record]) -> int:
    return sum(not line.blank for line in lines)


def _all_but_last(count: int, records: Iterable[Record], last: deque[Record]) -> Iterator[Record]:
    """Yield all but the last `count` lines that are not blank, and leave those in `last`."""
    held = 0
    for record in records:
        last.append(record)
        if not record.blank:
            held += 1
        while last and (held > count or last[0].blank):
            if not last[0].blank:
                held -= 1
            yield last.popleft()


def _is_data(line: Record, layout: Layout, after_a_break: bool) -> bool:
    """Return whether a line holds what rows do, even if it is a broken one."""
    shape = layout.shape
    if line.blank or shape.is_a_comment(line):
        return False
    if after_a_break and _repeats_the_header(line, layout):
        return False
    if not shape.value_columns:
        return len(line.cells) == shape.width or not after_a_break
    return shape.has_values(line) or shape.shares_levels(line)


def _repeats_the_header(line: Record, layout: Layout) -> bool:
    """Return whether a line is the header again.

    A header of years may come again with another first word, or with other years.
    """
    header = layout.header
    if header is None:
        return False
    if line.cells == header.cells:
        return True
    years = [cell.strip() for cell in line.cells if cell_kind(cell) == NUMBER]
    is_alike = line.cells[0] == header.cells[0] or line.cells[1:] == header.cells[1:]
    is_labelled = header.kinds[0] == line.kinds[0] == WORD
    return is_alike and is_labelled and len(years) > 1 and are_years(years)


def _second_table(between: list[Record], row: Record, layout: Layout) -> Record | None:
    """Return a second table's first line, if these lines are a break, a header and a row.

    A title can stand for a header.
    """
    if not between:
        return None
    shape = layout.shape
    gap = False
    titled = False
    for line in between:
        if line.blank:
            gap = True
        elif (gap or titled) and _repeats_the_header(line, layout):
            return line
        elif shape.is_a_comment(line):
            gap = True
        elif shape.has_values(line):  # a broken row
            return None
        elif len(line.filled) == 1 and len(shape.used) > 1:
            titled |= gap or shape.misfits(line)
        elif shape.misfits(line) and len(line.filled) > 1:
            is_like_ours = len(line.cells) != shape.width or any(map(layout.has, line.filled))
            if titled or (gap and (is_like_ours or shape.could_be_names(line))):
                return line
    is_stray = any(not line.blank and shape.misfits(line) for line in between)
    differs = len(row.cells) != shape.width or (layout.header is None and gap and is_stray)
    return row if titled and differs else None


def _count_trailing_rows(last: list[Record], shape: Shape) -> int:
    """Count the lines under the last value that are rows and not notes. A full one is a row."""

    def is_full(line: Record) -> bool:
        is_whole = len(line.cells) == shape.width and len(line.filled) >= len(shape.used)
        return is_whole and not shape.is_a_comment(line)

    rows = next((at for at, line in enumerate(last) if not is_full(line)), len(last))
    if any(shape.misfits(line) for line in last[rows:] if not line.blank):
        return rows
    return next((at for at, line in enumerate(last) if line.blank and shape.width > 1), len(last))


def may_hold_more_than_rows(
    batch: pa.RecordBatch, layout: Layout, delimiter: str, marks: list[str]
) -> bool:
    """Screen a batch for notes and faults. `marks` are the words that are declared missing."""
    unusual = (column for column in batch.columns if not is_printable_ascii(column))
    return (
        any(_may_be_broken(column, delimiter, batch.num_columns) for column in unusual)
        or any(map(_may_be_too_long, batch.columns))
        or _may_hold_the_header(batch, layout)
        or _may_hold_notes(batch, layout.shape, marks)
    )


def _may_be_broken(column: pa.Array, delimiter: str, width: int) -> bool:
    """Look for bad UTF-8, and for a quote that is never closed.

    Arrow lets one run on in silence: to the end, or over a row's delimiters.
    """
    try:
        column.validate(full=True)  # that it is UTF-8
    except pa.ArrowInvalid:
        return True
    _, data = string_buffers(column)
    if not ((data == ord("\n")).any() or (data == ord("\r")).any()):
        return False
    broken = column.filter(pc.match_substring_regex(column, "[\r\n]"))
    most = pc.max(pc.count_substring(broken, delimiter)).as_py() or 0
    return most >= width - 1 or str(column[-1].as_py()).endswith(("\r", "\n"))


def _may_be_too_long(column: pa.Array) -> bool:
    offsets, _ = string_buffers(column)
    every = offsets[::256]  # a run of cells is no shorter than any of them
    if max(np.diff(every).max(initial=0), offsets[-1] - every[-1]) <= MAX_FIELD:
        return False
    return bool(np.diff(offsets).max() > MAX_FIELD)


def _may_hold_the_header(batch: pa.RecordBatch, layout: Layout) -> bool:
    """Look for the header's first word or last two cells. One of words alone passes as a note."""
    header = layout.header
    shape = layout.shape
    if header is None or (shape.value_columns and not shape.has_values(header)):
        return False
    if header.kinds[0] == WORD and pc.any(pc.equal(batch[0], header.cells[0])).as_py():
        return True
    same = list(map(pc.equal, batch.columns[::-1], header.cells[::-1][:2]))
    return bool(pc.any(pc.and_(same[0], same[-1])).as_py())


def _may_hold_notes(batch: pa.RecordBatch, shape: Shape, marks: list[str]) -> bool:
    """Look for a row with a word before any value, or with no value after an empty row."""
    rows = np.arange(len(batch))
    for at in shape.value_columns:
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
