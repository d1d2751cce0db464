"""Find where a table starts, on a sheet or in a file.

It is a run of lines that agree in shape and type. Its header is the line above them, if that could
not be one of them. The rest is notes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile, zip_longest
from statistics import median

from ...support.options import option
from ..options import ReadOptions
from .shapes import BLANK, FIGURES, NUMBER, VALUES, WORD, Record, Shape, kind, run_from
from .table import fold, shown

HEAD_ROWS = 200  # how far down the table may start, not counting comments above it
YEAR = re.compile(r"(1[7-9]|2[01])\d\d")
RULE = re.compile(r"[-=_+|: ]{5,}")


@dataclass(frozen=True)
class Layout:
    header: Record | None
    names: list[str]
    shape: Shape
    above: int  # the lines before its first row
    notices: list[str]

    @property
    def fits(self) -> bool:
        """Whether there is a name for each column of the rows, but for an index."""
        unnamed = {at for at, name in enumerate(self.names) if at and not name.strip()}
        return len(self.names) == self.shape.width and unnamed.isdisjoint(self.shape.used)

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.names)


def find_layout(head: Sequence[Record], wanted: Sequence[str], given: ReadOptions) -> Layout | None:
    """None if all are blank. The `wanted` names choose among lines that could be the header."""
    lines, asked = [record for record in head if not record.blank], set(map(fold, wanted))
    if not lines:
        return None
    start, is_header = _start(lines, asked, given)
    header, rest = (lines[start], lines[start + 1 :]) if is_header else (None, lines[start:])
    units = _units(rest) if header else []
    run = run_from(rest[len(units) :])
    shape, notices = Shape(run), []
    if start:
        notices.append(f"Skipped {lines_from(lines[0], start)}, above the table.")
    if units:
        notices.append(f"Skipped {lines_from(units[0], len(units))}, under the header.")
    if header is None:
        notices += [
            f"Row {run[0].line} is data, so the columns are named by their places, from 1. If it "
            f"is the header, give {option('header', True)}."
        ] * (given.header is None)
        return Layout(
            None, [str(at + 1) for at in range(shape.width)], shape, run[0].line - 1, notices
        )
    if given.header is None and _are_places(header.filled, 0):
        no = option("header", False)
        notices.append(
            f"Took row {header.line} for pandas' column numbers. If it is data, give {no}."
        )
    names = _with_unnamed_column(header, _uncommented(header, asked), shape)
    return Layout(header, names, shape, [header, *units][-1].last_line, notices)


def lines_from(first: Record, count: int) -> str:
    text = shown(" ".join(first.filled))
    return (
        f"row {first.line} ({text})"
        if count == 1
        else f"{count:,} rows from row {first.line} ({text})"
    )


def _start(lines: list[Record], asked: set[str], given: ReadOptions) -> tuple[int, bool]:
    """Which line the table starts with, and whether that is its header."""
    if given.skip_rows is not None:
        below = Shape(run_from(lines[1:]))
        found = 0, bool(_asked_words(lines[0], asked)) or _is_header(lines[0], below, asked)
    else:
        found = _by_name(lines, asked if given.header is not False else set()) or _by_shape(
            lines, asked
        )
    start, is_header = found
    if given.header is False and is_header and given.skip_rows is None and lines[start + 1 :]:
        start += len(lines[start].cells) != Shape(run_from(lines[start + 1 :])).width  # a title
    return start, is_header if given.header is None else given.header


def _by_name(lines: list[Record], asked: set[str]) -> tuple[int, bool] | None:
    """The header of the first table that has the most of these names, and more than one row."""
    ranked = {}
    naming = [at for at, line in enumerate(lines) if _asked_words(line, asked)]
    for at in naming[:10]:
        line, units = lines[at], _units(lines[at + 1 :])
        shape = Shape(run_from(lines[at + 1 + len(units) :]))
        placed = _spans(line, shape) or (shape.valued and not units)
        if (
            shape.rows
            and placed
            and (shape.misfits(line) or shape.rules_out(line) or not shape.valued)
        ):
            rank = len(shape.rows) > 1, _asked_words(line, asked), -shape.run[0].line
            ranked[rank] = at  # of two above the same rows, the nearer
    return (ranked[max(ranked)], True) if ranked else None


def _by_shape(lines: list[Record], asked: set[str]) -> tuple[int, bool]:
    comments = len(list(takewhile(lambda line: line.has_a_hash, lines))) % len(lines)
    valued = Shape([line for line in lines[comments:] if line.values]).rows
    usual = median([line.values for line in valued] or [0])
    full = next((line for line in valued if 2 * line.values > usual), None)
    if full is None or not Shape(run_from(lines[lines.index(full) :])).valued:  # nothing but text
        start = max(range(comments, len(lines)), key=lambda at: len(lines[at].filled))
        return start, _is_header(lines[start], Shape(run_from(lines[start + 1 :])), asked)

    start = lines.index(full)
    shape, below = Shape(run_from(lines[start:])), Shape(run_from(lines[start + 1 :]))
    if _is_header(full, below, asked) and _asked_names(full, asked):
        return start, True
    for at in range(comments, start)[-1:]:  # years above rows with names are one cell short
        if _asked_names(lines[at], asked) and _could_head(lines[at], full, shape):
            return at, True
    while start > comments and _is_a_row(lines[start - 1], lines[start], shape):
        start -= 1
    top = start
    while top > comments and _could_head(lines[top - 1], lines[top], shape):
        top -= 1
    if top < start:
        return top, True
    return start, lines[start] is full and _is_header(full, below, asked)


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
    beside_an_index = not _with_unnamed_column(line, list(line.cells), shape)[0].strip()
    return len(line.filled) + beside_an_index >= len(shape.used)


def _is_header(line: Record, below: Shape, asked: set[str]) -> bool:
    """Whether a table's first line could not be one of its rows."""
    if not below.rows:
        return not line.values
    if below.rules_out(line):
        return WORD in line.kinds or FIGURES in line.kinds
    if not below.valued:
        return not all(below.recurs(line)) or bool(_asked_words(line, asked))
    return bool(_asked_words(line, asked)) or _are_names(line, below, asked)


def _are_names(line: Record, below: Shape, asked: set[str]) -> bool:
    """Whether numbers above numbers are names: years, pandas' 0, 1, 2, or a series asked for."""
    recurs, corner = below.recurs(line), line.kinds[0] == BLANK and BLANK not in below.seen[0]
    valued = [at for at in below.valued if at or not corner]
    if not valued or any(line.kinds[at] != NUMBER for at in valued):
        return False
    numbers = [line.cells[at].strip() for at in valued]
    labelled = corner or (bool(recurs) and not any(recurs))
    is_asked = bool(asked) and asked <= set(map(fold, line.cells))
    if counted := [cells for cells in (line.filled, numbers) if _are_places(cells, 0)]:
        return (len(counted[0]) > 2 and not any(recurs)) or corner or is_asked
    if _asked_names(line, asked):
        return labelled or are_years(numbers) or _rise(numbers)
    if _are_places(numbers, 1):
        return is_asked and (corner or (labelled and len(numbers) > 2))
    under = [row.cells[at].strip() for row in below.rows for at in valued]
    are_rare = 2 * len(list(filter(YEAR.fullmatch, under))) < len(under)
    return are_years(numbers) and are_rare and not any(recurs)


def _are_places(cells: list[str], first: int) -> bool:
    return cells == [str(first + at) for at in range(len(cells))]


def are_years(cells: list[str]) -> bool:
    ordered = sorted(set(cells))
    return all(map(YEAR.fullmatch, cells)) and cells in (ordered, ordered[::-1])


def _rise(cells: list[str]) -> bool:
    """As ages, doses or wavelengths do along a header."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    return len(numbers) == len(cells) > 2 and all(a < b for a, b in pairwise(numbers))


def _asked_words(line: Record, asked: set[str]) -> int:
    """How many of the names it has. Numbers do not count, as any row may hold one."""
    cells = zip_longest(_uncommented(line, asked), line.kinds)
    words = {fold(cell) for cell, known in cells if (known or kind(cell)) != NUMBER}
    return len(asked & words)


def _asked_names(line: Record, asked: set[str]) -> bool:
    """Whether it has a name that no column would have without a header."""
    places = {str(at + 1) for at in range(len(line.cells))}
    return not (asked - places).isdisjoint(map(fold, line.cells))


def _units(lines: Sequence[Record]) -> list[Record]:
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
        return is_names and not has_values and not any(everything.recurs(line))

    return list(takewhile(is_a_note, lines)) if everything.valued or shape.valued else []


def _uncommented(header: Record, asked: set[str]) -> list[str]:
    """NumPy writes a header as a comment, but a column may well be called "# of rooms"."""
    first, *rest = header.cells
    bare = first.lstrip("# ")
    return [
        bare if header.has_a_hash and fold(bare) in asked and fold(first) not in asked else first,
        *rest,
    ]


def _with_unnamed_column(header: Record, names: list[str], shape: Shape) -> list[str]:
    """With an empty name, if it is plain what the rows have one more field for.

    R's write.table starts each row with its name. Other programs end each with a separator.
    """
    if shape.width != len(names) + 1:
        return names
    firsts = [row.cells[0] for row in shape.rows]
    quoted = all(record.lines[0].startswith('"') for record in [header, *shape.rows])
    named = quoted and len(set(firsts)) == len(firsts)
    if any(row.cells[-1] for row in shape.rows):
        between = header.lines[0] + shape.rows[0].lines[0]
        counted = _are_places(firsts, 0) or _are_places(firsts, 1)
        labelled = len(set(firsts)) == len(firsts) and shape.valued == list(
            range(1, len(shape.kinds))
        )
        is_plain = not re.search("[,;]", between) and len(names) > 1 and (counted or labelled)
        return [""] * (named or is_plain) + names
    # A program that quotes every field is not R, which leaves numbers bare.
    all_quoted = all(row.lines[0].count('"') >= 2 * len(names) for row in shape.rows)
    if not named or (all_quoted and len(names) > 1):
        return [*names, ""]
    return [""] * _are_places(firsts, 1) + names
