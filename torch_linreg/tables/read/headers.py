"""Whether a line is a header, and what names it gives.

`asked` is the names, folded, of the columns that the table should have.
"""

import re
from itertools import pairwise, zip_longest

from .shapes import BLANK, FIGURES, NUMBER, WORD, Record, Shape, kind
from .table import fold

YEAR = re.compile(r"(1[7-9]|2[01])\d\d")


def is_a_header(line: Record, below: Shape, asked: set[str]) -> bool:
    """Whether a table's first line could not be one of its rows."""
    if not below.rows:
        return not line.values
    if below.rules_out(line):
        return WORD in line.kinds or FIGURES in line.kinds
    if not below.valued:
        return not all(below.recurs(line)) or bool(asked_words(line, asked))
    return bool(asked_words(line, asked)) or _are_names(line, below, asked)


def _are_names(line: Record, below: Shape, asked: set[str]) -> bool:
    """Whether numbers above numbers are names: years, pandas' 0, 1, 2, or a series asked for."""
    recurs, corner = below.recurs(line), line.kinds[0] == BLANK and BLANK not in below.seen[0]
    valued = [at for at in below.valued if at or not corner]
    if not valued or any(line.kinds[at] != NUMBER for at in valued):
        return False
    numbers = [line.cells[at].strip() for at in valued]
    labelled = corner or (bool(recurs) and not any(recurs))
    is_asked = bool(asked) and asked <= set(map(fold, line.cells))
    if counted := [cells for cells in (line.filled, numbers) if _count_from(0, cells)]:
        return (len(counted[0]) > 2 and not any(recurs)) or corner or is_asked
    if asks_for_a_name(line, asked):
        return labelled or are_years(numbers) or _rise(numbers)
    if _count_from(1, numbers):
        return is_asked and (corner or (labelled and len(numbers) > 2))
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


def asked_words(line: Record, asked: set[str]) -> int:
    """How many of the names it has. Numbers do not count, as any row may hold one."""
    cells = zip_longest(uncommented(line, asked), line.kinds)
    words = {fold(cell) for cell, known in cells if (known or kind(cell)) != NUMBER}
    return len(asked & words)


def asks_for_a_name(line: Record, asked: set[str]) -> bool:
    """Whether it has a name that no column would have without a header."""
    return not asked.difference(places(len(line.cells))).isdisjoint(map(fold, line.cells))


def uncommented(header: Record, asked: set[str]) -> list[str]:
    """NumPy writes a header as a comment, but a column may well be called "# of rooms"."""
    first, *rest = header.cells
    bare = first.lstrip("# ")
    is_a_comment = header.has_a_hash and fold(bare) in asked and fold(first) not in asked
    return [bare if is_a_comment else first, *rest]


def with_unnamed_column(header: Record, names: list[str], shape: Shape) -> list[str]:
    """With an empty name, if it is plain what the rows have one more field for.

    R's write.table starts each row with its name. Other programs end each with a separator.
    """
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
        return [""] * (named or (is_spaced and is_plain and len(names) > 1)) + names
    # A program that quotes every field is not R, which leaves numbers bare.
    all_quoted = all(row.lines[0].count('"') >= 2 * len(names) for row in shape.rows)
    if not named or (all_quoted and len(names) > 1):
        return [*names, ""]
    return [""] * _count_from(1, firsts) + names
