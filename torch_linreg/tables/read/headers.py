"""Whether a line is a header, and what names it gives."""

import re
from itertools import pairwise, zip_longest

from .shapes import BLANK, FIGURES, NUMBER, WORD, Record, Shape, kind
from .wanted import Wanted

YEAR = re.compile(r"(1[7-9]|2[01])\d\d")
ROW_NAME = re.compile(r"(?i)(.*[_ .])?id|i|n[or]?\.?|num|obs|row|case|index|rank|name|subject")


def is_a_header(line: Record, below: Shape, wanted: Wanted) -> bool:
    """Whether a table's first line could not be one of its rows."""
    if not below.rows:
        return not line.values
    if wanted_words(line, wanted):
        return True
    if below.rules_out(line):
        return WORD in line.kinds or FIGURES in line.kinds
    if wanted.predicting:
        return not wanted.by_place and bool(wanted.among(line.cells))
    return _are_names(line, below, wanted) if below.valued else not all(below.recurs(line))


def _are_names(line: Record, below: Shape, wanted: Wanted) -> bool:
    """Whether numbers above numbers are names: pandas' 0, 1, 2, years, or a wanted series."""
    recurs = below.recurs(line)
    corner = line.kinds[0] == BLANK and BLANK not in below.seen[0]
    valued = [at for at in below.valued if at or not corner]
    if not valued or any(line.kinds[at] != NUMBER for at in valued):
        return False
    numbers = [line.cells[at].strip() for at in valued]
    is_labelled = corner or (bool(recurs) and not any(recurs))
    has_all = wanted.among(line.cells) == wanted.keys
    if counted := [cells for cells in (line.filled, numbers) if _count_from(0, cells)]:
        return (len(counted[0]) > 2 and not any(recurs)) or corner or has_all
    if is_needed_as_header(line, wanted) or (has_all and is_labelled and _count_from(1, numbers)):
        return is_labelled or are_years(numbers) or _rise(numbers)
    under = [row.cells[at].strip() for row in below.rows for at in valued]
    are_rare = 2 * len(list(filter(YEAR.fullmatch, under))) < len(under)
    return are_years(numbers) and are_rare and not any(recurs)


def places(count: int, first: int = 1) -> list[str]:
    return [str(first + at) for at in range(count)]


def _count_from(first: int, cells: list[str]) -> bool:
    return cells == places(len(cells), first)


def are_years(cells: list[str]) -> bool:
    ordered = sorted(set(cells))
    return all(map(YEAR.fullmatch, cells)) and cells in (ordered, ordered[::-1])


def _rise(cells: list[str]) -> bool:
    """As ages, doses or wavelengths do along a header."""
    numbers = [float(cell) for cell in cells if re.fullmatch(r"\d+(\.\d+)?", cell)]
    return len(numbers) == len(cells) > 2 and all(a < b for a, b in pairwise(numbers))


def wanted_words(line: Record, wanted: Wanted) -> int:
    """How many of the names it has. Numbers do not count, as any row may hold one."""
    cells = zip_longest(uncommented(line, wanted), line.kinds)
    return len(wanted.among([cell for cell, known in cells if (known or kind(cell)) != NUMBER]))


def is_needed_as_header(line: Record, wanted: Wanted) -> bool:
    """Whether it has a wanted name that no column would have without a header."""
    return not wanted.among(line.cells).issubset(places(len(line.cells)))


def uncommented(header: Record, wanted: Wanted) -> list[str]:
    """NumPy writes a header as a comment, but a column may well be called "# of rooms"."""
    first, *rest = header.cells
    bare = first.lstrip("# ")
    is_spaced = (
        first.startswith("# ") and header.lines and not re.search("[,;|\t]", header.lines[0])
    )
    is_a_comment = header.has_a_hash and (is_spaced or wanted.among([bare]))
    return [bare if is_a_comment and not wanted.among([first]) else first, *rest]


def fitted_to(shape: Shape, header: Record, names: list[str]) -> list[str]:
    """The names, less a label such as "Data:"; or with an empty one for a field that is plain.

    R's write.table starts each row with its name. Other programs end each with a separator.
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
        only_text = are_distinct and shape.valued == [*range(1, len(shape.kinds))]
        is_plain = only_text or _count_from(0, firsts) or _count_from(1, firsts)
        is_unnamed = is_plain and len(names) > 1 and not ROW_NAME.fullmatch(names[0].strip())
        return ["", *names] if named or (is_spaced and is_unnamed) else names
    # A program that quotes every field is not R, which leaves numbers bare.
    all_quoted = all(row.lines[0].count('"') >= 2 * len(names) for row in shape.rows)
    if not named or (all_quoted and len(names) > 1):
        return [*names, ""]
    return ["", *names] if _count_from(1, firsts) else names
