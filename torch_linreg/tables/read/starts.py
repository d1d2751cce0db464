"""Find the line on which a table starts, and any notes between its header and its rows."""

import re
from collections.abc import Collection, Sequence
from itertools import islice, takewhile
from statistics import median

from ..options import ReadOptions
from .headers import fitted_to, is_a_header, is_needed_as_header, wanted_words
from .shapes import Record, Shape, run_from
from .wanted import Wanted

MAX_HEADERS = 10  # lines that are weighed as one
RULE = re.compile(r"[-=_+|: ]{5,}|(\d+[sdn]){3,}")  # dashes, or the widths of a USGS file


def find_start(lines: list[Record], wanted: Wanted, given: ReadOptions) -> tuple[int, bool]:
    """Which line the table starts with, and whether that is its header."""
    if given.skip_rows is not None:
        start = 0
        has_header = is_a_header(lines[0], _shape_from(1, lines), wanted)
    elif given.header is not False and (named := _by_name(lines, wanted)) is not None:
        start = named
        has_header = True
    else:
        comments = next((at for at, line in enumerate(lines) if not line.has_a_hash), 0)
        start, has_header = _by_shape(lines[comments:], wanted)
        start += comments
    return start, has_header if given.header is None else given.header


def _shape_from(start: int, lines: Sequence[Record]) -> Shape:
    return Shape(run_from(lines[start:]))


def _by_name(lines: list[Record], wanted: Wanted) -> int | None:
    """The header of the first table that has the most of the names, and more than one row."""
    ranks = {}
    naming = (at for at, line in enumerate(lines) if wanted_words(line, wanted))
    for at in islice(naming, MAX_HEADERS):
        line = lines[at]
        units = under_the_header(lines[at + 1 :])
        shape = _shape_from(at + 1 + len(units), lines)
        is_placed = _spans(line, shape) or (shape.valued and not units)
        is_no_row = shape.misfits(line) or shape.rules_out(line) or not shape.valued
        if shape.rows and is_placed and is_no_row:
            # Of two lines above the same rows, the upper is a note only if it is a key and a value.
            may_be_keys = shape.width == 2
            ranks[at] = (
                len(shape.rows) > 1,
                wanted_words(line, wanted),
                len(fitted_to(shape, line, list(line.cells))) == shape.width,
                -shape.run[0].line,
                not line.has_a_hash,
                at if may_be_keys else -at,
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def _by_shape(lines: list[Record], wanted: Wanted) -> tuple[int, bool]:
    """From the first line with about as many values as most, or their levels; then upward."""
    valued = Shape([line for line in lines if line.values])
    usual = median([line.values for line in valued.rows] or [0])
    full = (line for line in valued.rows if 2 * line.values > usual or valued.shares_levels(line))
    first = next(map(lines.index, full), len(lines))
    if not (shape := _shape_from(first, lines)).valued:  # nothing but text: the fullest line
        first = max(range(len(lines)), key=lambda at: len(lines[at].filled))
        return first, is_a_header(lines[first], _shape_from(first + 1, lines), wanted)

    is_header = is_a_header(lines[first], _shape_from(first + 1, lines), wanted)
    if is_header and is_needed_as_header(lines[first], wanted):
        return first, True
    start = first
    while start and _goes_with(lines[start - 1], lines[start], shape, wanted):
        start -= 1
    top = start
    while top and _could_head(lines[top - 1], lines[top], shape):
        top -= 1
    return top, top < start or (start == first and is_header)


def _goes_with(line: Record, row: Record, shape: Shape, wanted: Wanted) -> bool:
    """Whether the line above a row is one too. A broken one is, so that its fault is named."""
    if len(line.cells) != shape.width:  # as years are, above rows that have names
        is_broken = shape.has_values(line) and row.follows(line)
        return is_broken and not is_needed_as_header(line, wanted)
    is_a_title = len(line.filled) == 1 < len(shape.used) and not any(shape.recurs(line))
    return not shape.rules_out(line) and (shape.has_values(line) or not is_a_title)


def _could_head(line: Record, following: Record, shape: Shape) -> bool:
    is_placed = following.follows(line) and len(line.filled) <= shape.width and _spans(line, shape)
    return is_placed and shape.rules_out(line)


def _spans(line: Record, shape: Shape) -> bool:
    """Whether it has a cell for each column but an index, as a header has and a title has not."""
    beside_an_index = not fitted_to(shape, line, list(line.cells))[0].strip()
    return len(line.filled) + beside_an_index >= len(shape.used)


def under_the_header(lines: Sequence[Record], watched: Collection[int] = ()) -> list[Record]:
    """The lines between a header and its rows: units, descriptions, comments or a rule."""
    first = next((at for at, line in enumerate(lines) if line.values), len(lines))
    shape = Shape(run_from(lines[first:]), watched)
    everything = _shape_from(0, lines)

    def is_a_note(line: Record) -> bool:
        if RULE.fullmatch("".join(line.filled)) or shape.is_a_comment(line):
            return True
        if len(line.cells) != shape.width:
            return not line.values and len(line.lines) < 2  # several may be an unclosed quote
        is_names = shape.width > 1 and shape.could_be_names(line)
        return is_names and not everything.shares_levels(line)

    return list(takewhile(is_a_note, lines)) if everything.valued or shape.valued else []
