"""Choose what separates a file's cells: whatever makes the best table of its first lines."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice, takewhile
from typing import NamedTuple

from ...errors import InputError
from ...support.options import bad_option
from ..options import ReadOptions
from .headers import places
from .layout import HEAD_ROWS, Layout, find_layout
from .shapes import FIGURES, NUMBER, Record, kind
from .spaces import Spaces, aligned
from .text import Separator, Text
from .wanted import Wanted

DELIMITERS = "\t;|,"  # the rarer first, as they are less often there by chance
NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
MAX_COMMENTS = 10_000  # lines above the table
LINED_UP = 5000  # rows from which columns that are lined up are measured
ENOUGH = 2**18
FEW_ROWS = 10  # past so many characters, so many rows will do


class Merit(NamedTuple):
    """Of the table that a separator makes, with the weightiest evidence first."""

    names: int = -1  # how many of the wanted ones it has, not counting numbers that may be places
    names_fit: bool = False
    has_columns: bool = False
    fits: bool = False
    is_even: bool = False
    trust: int = 0  # in the separator: text is full of spaces, and numbers have commas
    is_exact: bool = False  # with no name added for an index
    numbers: int = 0
    rows: int = 0


def separated(text: Text, wanted: Wanted, options: ReadOptions) -> tuple[Text, Layout | None]:
    """The text with its separator, and where its table starts."""
    skip = options.skip_rows or 0
    first = "".join(islice(text.lines(), skip, skip + 1))
    declared = re.fullmatch(r'"?sep=(.)"?[,;]*\s*', first, re.IGNORECASE)
    skip += bool(declared)
    given = _checked(options.delimiter or (declared[1] if declared else ""))
    tried = list[tuple[Merit, Text, Layout | None]]()
    faults = list[InputError]()
    for separator in _separators(text, skip, given, wanted, options):
        each = replace(text, separator=separator)
        try:
            layout = find_layout(_head(each, skip), wanted, options)
        except InputError as fault:  # under the wrong separator, a quote may seem never to close
            faults.append(fault)
            continue
        merit = _merit(layout, each.delimiter == " ", wanted) if layout else Merit()
        tried.append((merit, each, layout))
        is_sure = merit.names_fit and merit.has_columns and merit.is_even and merit.trust == 2
        if is_sure and merit.names == len(wanted.keys):
            break
    if not tried or (faults and not any(merit.has_columns and merit.fits for merit, *_ in tried)):
        raise faults[0]
    _, text, layout = max(tried, key=lambda trial: trial[0])
    return text, layout


def _checked(given: str) -> str:
    delimiter = NAMES.get(given, given)
    if len(delimiter) > 1 or not delimiter.isascii() or delimiter in ('"', "\r", "\n"):
        raise bad_option("delimiter", repr(delimiter), "Give one character, or tab or space")
    return delimiter


def _separators(
    text: Text, skip: int, given: str, wanted: Wanted, options: ReadOptions
) -> Iterator[Separator]:
    """Those worth trying. Of two that do as well, the first is taken."""
    if given:
        yield given
    if given not in ("", " "):
        return
    spaced = replace(text, separator=Spaces())
    head = _head(spaced, skip)
    if not given:
        sample = "".join(record.lines[0] for record in head)
        # A single column has commas; or semicolons, if its own commas are decimal ones.
        yield from dict.fromkeys([*filter(sample.__contains__, DELIMITERS), ",", ";"])
    layout = find_layout(head, wanted, options)
    yield from _by_spaces(spaced, head, layout) if layout else ()
    yield " "  # which allows empty cells, and line breaks within quotes


def _by_spaces(spaced: Text, head: list[Record], layout: Layout) -> list[Spaces]:
    """Runs of spaces; and columns, which come first if the rows are uneven without them."""
    body = takewhile(lambda row: not row.blank, islice(spaced.records(layout.above), LINED_UP))
    rows = [row for row in body if re.search(r"\d", row.lines[0]) and not row.has_a_hash]
    lines = [row.lines[0] for row in rows]
    above = [line for line in head if line.line == layout.above and not line.has_a_hash]
    headers = [layout.header.lines[0]] if layout.header else ["", *(a.lines[0] for a in above)]
    columns = [found for header in headers if lines and (found := aligned(header, lines))]
    are_even = len({len(row.cells) for row in rows}) == 1
    return [Spaces(), *columns] if are_even else [*columns, Spaces()]


def _head(text: Text, skip: int) -> list[Record]:
    """Comments are split one by one, so that a quote in their prose swallows nothing."""
    with closing(text.lines()) as lines:
        first = islice(lines, skip, skip + MAX_COMMENTS)
        comments = list(takewhile(lambda line: line.startswith("#"), first))
    head = [next(text.split([line], at)) for at, line in enumerate(comments, skip + 1)]
    filled = (record for record in text.records(skip + len(head)) if not record.blank)
    return [*head, *_enough(islice(filled, HEAD_ROWS))]


def _enough(records: Iterable[Record]) -> Iterator[Record]:
    size = 0
    for count, record in enumerate(records):
        yield record
        if (size := size + sum(map(len, record.lines))) > ENOUGH and count > FEW_ROWS:
            return


def _merit(layout: Layout, by_spaces: bool, wanted: Wanted) -> Merit:
    shape = layout.shape
    names = len(wanted.among(layout.names).difference(places(len(layout.names))))
    numbers = sum(seen[NUMBER] for seen in shape.seen)
    is_split = numbers and not any(_is_several_numbers(c) for r in shape.rows[:1] for c in r.cells)
    return Merit(
        names=names,
        names_fit=bool(names) and layout.fits,
        has_columns=shape.width > 1 and (bool(shape.valued) or not by_spaces),
        fits=layout.fits,
        is_even=all(len(line.cells) == shape.width for line in shape.run if line.values),
        is_exact=layout.header is None or len(layout.header.cells) == len(layout.names),
        trust=1 if by_spaces else 2 * bool(names or is_split),
        numbers=numbers,
        rows=len(shape.rows),
    )


def _is_several_numbers(cell: str) -> bool:
    return kind(cell) == FIGURES and all(kind(word) == NUMBER for word in cell.split())
