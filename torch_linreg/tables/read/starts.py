"""Find the line on which a table starts, and any notes between its header and its rows."""

import re
from collections.abc import Sequence
from itertools import islice, takewhile
from statistics import median

from ..options import ReadOptions
from .headers import asked_words, asks_for_a_name, is_a_header, with_unnamed_column
from .shapes import VALUES, Record, Shape, run_from

MAX_HEADERS = 10  # lines that are weighed as one
RULE = re.compile(r"[-=_+|: ]{5,}")


def find_start(lines: list[Record], asked: set[str], given: ReadOptions) -> tuple[int, bool]:
    """Which line the table starts with, and whether that is its header."""
    if given.skip_rows is not None:
        start, below = 0, Shape(run_from(lines[1:]))
        has_header = bool(asked_words(lines[0], asked)) or is_a_header(lines[0], below, asked)
    elif given.header is not False and (named := _by_name(lines, asked)) is not None:
        start, has_header = named, True
    else:
        start, has_header = _by_shape(lines, asked)
    return start, has_header if given.header is None else given.header


def _by_name(lines: list[Record], asked: set[str]) -> int | None:
    """The header of the first table that has the most of these names, and more than one row."""
    ranked = {}
    naming = (at for at, line in enumerate(lines) if asked_words(line, asked))
    for at in islice(naming, MAX_HEADERS):
        line, units = lines[at], under_the_header(lines[at + 1 :])
        shape = Shape(run_from(lines[at + 1 + len(units) :]))
        is_placed = _spans(line, shape) or (shape.valued and not units)
        is_no_row = shape.misfits(line) or shape.rules_out(line) or not shape.valued
        if shape.rows and is_placed and is_no_row:
            rank = len(shape.rows) > 1, asked_words(line, asked), -shape.run[0].line
            ranked[rank] = at  # of two above the same rows, the nearer
    return ranked[max(ranked)] if ranked else None


def _by_shape(lines: list[Record], asked: set[str]) -> tuple[int, bool]:
    comments = len(list(takewhile(lambda line: line.has_a_hash, lines))) % len(lines)
    valued = Shape([line for line in lines[comments:] if line.values]).rows
    usual = median([line.values for line in valued] or [0])
    full = next((line for line in valued if 2 * line.values > usual), None)
    if full is None or not Shape(run_from(lines[lines.index(full) :])).valued:  # nothing but text
        start = max(range(comments, len(lines)), key=lambda at: len(lines[at].filled))
        return start, is_a_header(lines[start], Shape(run_from(lines[start + 1 :])), asked)

    start = lines.index(full)
    shape, below = Shape(run_from(lines[start:])), Shape(run_from(lines[start + 1 :]))
    if is_a_header(full, below, asked) and asks_for_a_name(full, asked):
        return start, True
    for at in range(comments, start)[-1:]:  # years above rows with names are one cell short
        if asks_for_a_name(lines[at], asked) and _could_head(lines[at], full, shape):
            return at, True
    while start > comments and _is_a_row(lines[start - 1], lines[start], shape):
        start -= 1
    top = start
    while top > comments and _could_head(lines[top - 1], lines[top], shape):
        top -= 1
    if top < start:
        return top, True
    return start, lines[start] is full and is_a_header(full, below, asked)


def _is_a_row(line: Record, following: Record, shape: Shape) -> bool:
    """Of a line above a row. One that is broken is a row still, so that its fault is named."""
    if len(line.cells) != shape.width:
        return shape.has_values(line) and following.follows(line)
    is_a_title = len(line.filled) == 1 < len(shape.used) and not any(shape.recurs(line))
    return not shape.rules_out(line) and (shape.has_values(line) or not is_a_title)


def _could_head(line: Record, following: Record, shape: Shape) -> bool:
    is_placed = following.follows(line) and len(line.filled) <= shape.width and _spans(line, shape)
    return is_placed and shape.rules_out(line)


def _spans(line: Record, shape: Shape) -> bool:
    """Whether it has a cell for each column but an index, as a header has and a title has not."""
    beside_an_index = not with_unnamed_column(line, list(line.cells), shape)[0].strip()
    return len(line.filled) + beside_an_index >= len(shape.used)


def under_the_header(lines: Sequence[Record]) -> list[Record]:
    """The lines between a header and its rows: units, descriptions, comments or a rule."""
    shape = Shape(run_from(lines[len(list(takewhile(lambda line: not line.values, lines))) :]))
    everything = Shape(run_from(lines))

    def is_a_note(line: Record) -> bool:
        if RULE.fullmatch("".join(line.filled)):
            return True
        if line.has_a_hash or len(line.cells) != shape.width:
            return shape.misfits(line) and (line.has_a_hash or not (line.values or line.lines[1:]))
        has_values = any(line.kinds[at] in VALUES for at in shape.valued)
        is_names = shape.width > 1 and shape.could_be_names(line)
        return is_names and not has_values and not everything.shares_levels(line)

    return list(takewhile(is_a_note, lines)) if everything.valued or shape.valued else []
