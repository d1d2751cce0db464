"""Choose what separates a file's cells: whatever makes the best table of its first lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile

from ...errors import InputError
from ...support.options import bad_option
from ..options import ReadOptions
from .layout import HEAD_ROWS, Layout, find_layout
from .shapes import NUMBER, Record
from .spaces import Spaces, aligned
from .text import Separator, Text

DELIMITERS = "\t;|,"  # the rarer first, as they are less often there by chance
NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
MAX_COMMENTS = 10_000  # lines above the table
ENOUGH, FEW_ROWS = 2**18, 10  # past so many characters, so many rows will do


def separated(
    text: Text, wanted: Sequence[str], options: ReadOptions
) -> tuple[Text, Layout | None]:
    """The text with its separator, and where its table starts."""
    skip = options.skip_rows or 0
    first = "".join(islice(text.lines(), skip, skip + 1))
    declared = re.fullmatch(r'"?sep=(.)"?[,;]*\s*', first, re.IGNORECASE)
    skip += bool(declared)
    layouts, faults = dict[Text, Layout | None](), list[InputError]()

    def consider(separator: Separator) -> Layout | None:
        each = replace(text, separator=separator)
        try:
            layouts[each] = find_layout(_head(each, skip), wanted, options)
        except InputError as fault:  # under the wrong separator, a quote may seem never to close
            faults.append(fault)
        return layouts.get(each)

    given = _checked(options.delimiter or (declared[1] if declared else ""))
    for delimiter in given or _delimiters(text, skip):
        if (layout := consider(delimiter)) and _is_beyond_doubt(layout, delimiter, wanted):
            return replace(text, separator=delimiter), layout
    if given in ("", " ") and layouts and (spaced := consider(Spaces())):
        rows = [row.lines[0] for row in spaced.shape.run if row.values and not row.has_a_hash]
        if rows and (columns := aligned(spaced.header.lines[0] if spaced.header else "", rows)):
            consider(columns)
    if not layouts:
        raise faults[0]
    best = max(layouts, key=lambda each: _merit(layouts[each], each.delimiter == " ", wanted))
    if (layout := layouts[best]) and isinstance(best.separator, Spaces):
        layout = replace(layout, names=[re.sub("^# +", "", name) for name in layout.names])
    return best, layout


def _checked(given: str) -> str:
    delimiter = NAMES.get(given, given)
    if len(delimiter) > 1 or not delimiter.isascii() or delimiter in ('"', "\r", "\n"):
        raise bad_option("delimiter", repr(delimiter), "Give one character, or tab or space")
    return delimiter


def _delimiters(text: Text, skip: int) -> Iterable[str]:
    """A single column has commas; or semicolons, if its own commas are decimal ones."""
    sample = "".join(
        line for record in _head(replace(text, separator=Spaces()), skip) for line in record.lines
    )
    return dict.fromkeys([*filter(sample.__contains__, DELIMITERS), ",", ";"])


def _head(text: Text, skip: int) -> list[Record]:
    """Comments are split one by one, so that a quote in their prose swallows nothing."""
    lines = islice(text.lines(), skip, skip + MAX_COMMENTS)
    comments = takewhile(lambda line: line.startswith("#"), lines)
    head = [next(text.split([line], at)) for at, line in enumerate(comments, skip + 1)]
    return [*head, *_enough(islice(text.records(skip + len(head)), HEAD_ROWS))]


def _enough(records: Iterable[Record]) -> Iterator[Record]:
    size = 0
    for count, record in enumerate(records):
        yield record
        if (size := size + sum(map(len, record.lines))) > ENOUGH and count > FEW_ROWS:
            return


def _is_beyond_doubt(layout: Layout, delimiter: str, wanted: Sequence[str]) -> bool:
    named, *evidence, _, _ = _merit(layout, delimiter == " ", wanted)
    return named == len(wanted) and all(evidence)


def _merit(layout: Layout | None, by_spaces: bool, wanted: Sequence[str]) -> tuple[float, ...]:
    """The weightiest evidence first. Text is full of spaces, so they need more of it."""
    if layout is None:
        return ()
    shape = layout.shape
    named = sum(map(layout.has, wanted)) if layout.header else 0
    return (
        named,
        named and layout.fits,
        shape.width > 1 and (bool(shape.valued) or not by_spaces),
        layout.fits,
        all(len(line.cells) == shape.width for line in shape.run if line.values),
        named and not by_spaces,
        sum(seen[NUMBER] for seen in shape.seen) / max(len(shape.seen), 1),
        len(shape.rows),
    )
