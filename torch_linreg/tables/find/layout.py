"""Find where a table starts, on a sheet or in a file, and the names of its columns.

A table is a run of lines that agree in shape and type. Its header is the line above them, if that
could not be one of them. The rest is notes.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise, takewhile, zip_longest
from statistics import median

from ...errors import option
from ..options import ReadOptions
from ..table import WantedColumns, match_key, quote_cell
from .shapes import (
    BLANK,
    FIGURES,
    NUMBER,
    WORD,
    Record,
    Shape,
    cell_kind,
    declared_marks,
    run_from,
    with_marks,
)

HEAD_ROWS = 200  # how far down the table may start, not counting comments above it

MAX_HEADERS = 10  # lines that are weighed as one
RULE = re.compile(r"[-=_+|: ]{5,}|(\d+[sdn]){3,}")  # dashes, or the widths of a USGS file

YEAR = re.compile(r"(1[7-9]|2[01])\d\d")
ROW_NAME = re.compile(r"(?i)(.*[_ .])?id|i|n[or]?\.?|num|obs|row|case|index|rank|name|subject")


@dataclass(frozen=True)
class Layout:
    """A layout has a table's header, the shape of its rows, and where they start."""

    header: Record | None
    names: list[str]
    shape: Shape
    above: int  # the lines before its first row
    notices: list[str]

    @property
    def fits(self) -> bool:
        """Return whether there is a name for each column of the rows, but for an index."""
        unnamed = {at for at, name in enumerate(self.names) if at and not name.strip()}
        return len(self.names) == self.shape.width and unnamed.isdisjoint(self.shape.used)

    def has(self, name: str) -> bool:
        return match_key(name) in map(match_key, self.names)


def find_layout(head: Iterable[Record], wanted: WantedColumns, given: ReadOptions) -> Layout | None:
    """Find the table in the first lines that are not blank. Return None if there are none."""
    written = list(head)
    if not written:
        return None
    lines = list(with_marks(written, declared_marks(given.na)))
    start, has_header = _find_start(lines, wanted, given)
    notices = skipped_notices(lines[:start], "above the table")
    if not has_header:
        shape = Shape(run_from(lines[start:]))
        line = lines[start].line
        if given.header is None:
            notices.append(
                f"Row {line} is data, so the columns are named by their places, from 1. If it is "
                f"the header, give {option('header', True)}."
            )
        return Layout(None, positional_names(shape.width), shape, line - 1, notices)

    header = lines[start]
    rest = lines[start + 1 :]
    own = _uncommented(written[start], wanted)
    watched = [at for at, name in enumerate(own) if wanted.predicting and wanted.among([name])]
    units = _lines_under_header(rest, watched)
    shape = Shape(run_from(rest[len(units) :]), watched)
    names = _fit_names(shape, header, own)
    notices += skipped_notices(units, "under the header")
    if given.header is None and not wanted.predicting:
        notices += _header_notices(header, names, wanted)
    return Layout(header, names, shape, [header, *units][-1].last_line, notices)


def skipped_notices(lines: Sequence[Record], where: str) -> list[str]:
    if not lines:
        return []
    count = f"{len(lines):,} rows from " if len(lines) > 1 else ""
    return [
        f"Skipped {count}row {lines[0].line} ({quote_cell(' '.join(lines[0].filled))}), {where}."
    ]


def _header_notices(header: Record, names: list[str], wanted: WantedColumns) -> Iterator[str]:
    """Warn where a name may lead to another column than was meant."""
    other = option("header", False)
    own = positional_names(len(names))
    if len(names) > len(header.cells) and not names[0]:
        yield "The header is one name short, so each row's first field is taken for the row's name."
    moved = [name for name, place in zip(names, own, strict=True) if name != place]
    if hidden := wanted.among(moved).intersection(own):
        yield (
            f"Row {header.line} is the header, so {min(hidden)!r} is a name in it and not a "
            f"column's place. If the row is data, give {other}."
        )
    if header.cells[0].startswith("# ") and header.cells[0] not in names:
        yield f"The comment in row {header.line} is the header. If it is none, give {other}."


def _find_start(lines: list[Record], wanted: WantedColumns, given: ReadOptions) -> tuple[int, bool]:
    """Return which line the table starts with, and whether that is its header."""
    by_name = given.skip_rows is None and given.header is not False
    named = _start_by_name(lines, wanted) if by_name else None
    if given.skip_rows is not None:
        start = 0
        has_header = _is_a_header(lines[0], _shape_from(1, lines), wanted)
    elif named is not None:
        start = named
        has_header = True
    else:
        comments = next((at for at, line in enumerate(lines) if not line.starts_with_hash), 0)
        start, has_header = _start_by_shape(lines[comments:], wanted)
        start += comments
    return start, has_header if given.header is None else given.header


def _shape_from(start: int, lines: Sequence[Record]) -> Shape:
    return Shape(run_from(lines[start:]))


def _start_by_name(lines: list[Record], wanted: WantedColumns) -> int | None:
    """Find the header of the first table that has the most wanted names, and several rows."""
    ranks = {}
    naming = (at for at, line in enumerate(lines) if _count_wanted(line, wanted))
    for at in islice(naming, MAX_HEADERS):
        line = lines[at]
        units = _lines_under_header(lines[at + 1 :])
        shape = _shape_from(at + 1 + len(units), lines)
        is_placed = _spans(line, shape) or (shape.value_columns and not units)
        is_no_row = shape.misfits(line) or shape.rules_out(line) or not shape.value_columns
        if shape.rows and is_placed and is_no_row:
            # Of two lines above the same rows, the upper is a note only if it is a key and a value.
            may_be_keys = shape.width == 2
            ranks[at] = (
                len(shape.rows) > 1,
                _count_wanted(line, wanted),
                len(_fit_names(shape, line, list(line.cells))) == shape.width,
                -shape.run[0].line,
                not line.starts_with_hash,
                at if may_be_keys else -at,
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def _start_by_shape(lines: list[Record], wanted: WantedColumns) -> tuple[int, bool]:
    """Find the start from the rows' shape, and return whether it is a header.

    The search goes upward from the first line with about as many values as most, or their levels.
    """
    valued = Shape([line for line in lines if line.values])
    usual = median([line.values for line in valued.rows] or [0])
    full = (line for line in valued.rows if 2 * line.values > usual or valued.shares_levels(line))
    first = next(map(lines.index, full), len(lines))
    shape = _shape_from(first, lines)
    if not shape.value_columns:  # nothing but text: the fullest line
        first = max(range(len(lines)), key=lambda at: len(lines[at].filled))
        return first, _is_a_header(lines[first], _shape_from(first + 1, lines), wanted)

    is_header = _is_a_header(lines[first], _shape_from(first + 1, lines), wanted)
    if is_header and _is_needed_as_header(lines[first], wanted):
        return first, True
    start = first
    while start and _is_also_a_row(lines[start - 1], lines[start], shape, wanted):
        start -= 1
    top = start
    while top and _could_be_header(lines[top - 1], lines[top], shape):
        top -= 1
    return top, top < start or (start == first and is_header)


def _is_also_a_row(line: Record, row: Record, shape: Shape, wanted: WantedColumns) -> bool:
    """Return whether the line above a row is one too. A broken one is, so its fault is named."""
    if len(line.cells) != shape.width:  # as years are, above rows that have names
        is_broken = shape.has_values(line) and row.follows(line)
        return is_broken and not _is_needed_as_header(line, wanted)
    is_a_title = len(line.filled) == 1 and len(shape.used) > 1 and not any(shape.recurs(line))
    return not shape.rules_out(line) and (shape.has_values(line) or not is_a_title)


def _could_be_header(line: Record, following: Record, shape: Shape) -> bool:
    is_placed = following.follows(line) and len(line.filled) <= shape.width and _spans(line, shape)
    return is_placed and shape.rules_out(line)


def _spans(line: Record, shape: Shape) -> bool:
    """Return whether a line has a cell for each column but an index.

    A header has, and a title has not.
    """
    beside_an_index = not _fit_names(shape, line, list(line.cells))[0].strip()
    needed = len(shape.used) - 1 if beside_an_index else len(shape.used)
    return len(line.filled) >= needed


def _lines_under_header(lines: Sequence[Record], watched: Collection[int] = ()) -> list[Record]:
    """Return the lines between a header and its rows: units, descriptions, comments or a rule."""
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

    if not everything.value_columns and not shape.value_columns:
        return []
    return list(takewhile(is_a_note, lines))


def _is_a_header(line: Record, below: Shape, wanted: WantedColumns) -> bool:
    """Return whether a table's first line could not be one of its rows."""
    if not below.rows:
        return not line.values
    if _count_wanted(line, wanted):
        return True
    if below.rules_out(line):
        return WORD in line.kinds or FIGURES in line.kinds
    if wanted.predicting:
        return not wanted.headerless and bool(wanted.among(line.cells))
    return _are_names(line, below, wanted) if below.value_columns else not all(below.recurs(line))


def _are_names(line: Record, below: Shape, wanted: WantedColumns) -> bool:
    """Return whether numbers above numbers are names: pandas' 0, 1, 2, years, or those wanted."""
    recurs = below.recurs(line)
    corner = line.kinds[0] == BLANK and BLANK not in below.seen[0]
    valued = [at for at in below.value_columns if at or not corner]
    if not valued or any(line.kinds[at] != NUMBER for at in valued):
        return False
    numbers = [line.cells[at].strip() for at in valued]
    is_labelled = corner or (bool(recurs) and not any(recurs))
    has_all = wanted.among(line.cells) == wanted.keys
    counted = [cells for cells in (line.filled, numbers) if _count_from(0, cells)]
    if counted:
        return (len(counted[0]) > 2 and not any(recurs)) or corner or has_all
    if _is_needed_as_header(line, wanted) or (has_all and is_labelled and _count_from(1, numbers)):
        return is_labelled or are_years(numbers) or _are_rising(numbers)
    under = [row.cells[at].strip() for row in below.rows for at in valued]
    are_rare = 2 * len(list(filter(YEAR.fullmatch, under))) < len(under)
    return are_years(numbers) and are_rare and not any(recurs)


def positional_names(count: int, first: int = 1) -> list[str]:
    """Return the names that columns have by their places: "1", "2" and so on."""
    return [str(first + at) for at in range(count)]


def _count_from(first: int, cells: list[str]) -> bool:
    return cells == positional_names(len(cells), first)


def are_years(cells: list[str]) -> bool:
    ordered = sorted(set(cells))
    return all(map(YEAR.fullmatch, cells)) and cells in (ordered, ordered[::-1])


def _are_rising(cells: list[str]) -> bool:
    """Return whether the cells rise, as ages, doses or wavelengths do along a header."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    return len(numbers) == len(cells) > 2 and all(a < b for a, b in pairwise(numbers))


def _count_wanted(line: Record, wanted: WantedColumns) -> int:
    """Count the wanted names in a line. Numbers do not count, as any row may hold one."""
    cells = zip_longest(_uncommented(line, wanted), line.kinds)
    return len(
        wanted.among([cell for cell, known in cells if (known or cell_kind(cell)) != NUMBER])
    )


def _is_needed_as_header(line: Record, wanted: WantedColumns) -> bool:
    """Return whether a line has a wanted name that no column would have without a header."""
    return not wanted.among(line.cells).issubset(positional_names(len(line.cells)))


def _uncommented(header: Record, wanted: WantedColumns) -> list[str]:
    """Return a header's names, less the hash if it is a comment.

    NumPy writes a header as a comment, but a column may well be called "# of rooms".
    """
    first, *rest = header.cells
    bare = first.lstrip("# ")
    is_spaced = (
        first.startswith("# ") and header.lines and not re.search("[,;|\t]", header.lines[0])
    )
    is_a_comment = header.starts_with_hash and (is_spaced or wanted.among([bare]))
    return [bare if is_a_comment and not wanted.among([first]) else first, *rest]


def _fit_names(shape: Shape, header: Record, names: list[str]) -> list[str]:
    """Fit the names to the rows: drop a label such as "Data:", or add an empty name.

    One is added only where it is plain which field lacks it. R's write.table starts each row with
    its name. Other programs end each with a separator.
    """
    if shape.width == len(names) - 1 and names[0].endswith(":"):
        return names[1:]
    if shape.width != len(names) + 1:
        return names
    firsts = [row.cells[0] for row in shape.rows]
    are_distinct = len(set(firsts)) == len(firsts)
    named = are_distinct and all(row.lines[0].startswith('"') for row in [header, *shape.rows])
    if any(row.cells[-1] for row in shape.rows):
        # With commas, a field too many may be half of a number or of a name.
        is_spaced = not re.search("[,;]", header.lines[0] + shape.rows[0].lines[0])
        only_text = are_distinct and shape.value_columns == [*range(1, len(shape.kinds))]
        is_plain = only_text or _count_from(0, firsts) or _count_from(1, firsts)
        is_unnamed = is_plain and len(names) > 1 and not ROW_NAME.fullmatch(names[0].strip())
        return ["", *names] if named or (is_spaced and is_unnamed) else names
    # A program that quotes every field is not R, which leaves numbers bare.
    all_quoted = all(row.lines[0].count('"') >= 2 * len(names) for row in shape.rows)
    if not named or (all_quoted and len(names) > 1):
        return [*names, ""]
    return ["", *names] if _count_from(1, firsts) else names
