"""Find where a table starts, on a sheet or in a file.

It is a run of lines that agree in shape and type. Its header is the line above them, if that could
not be one of them. The rest is notes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...support.options import option
from ..options import ReadOptions
from .headers import fitted_to, places, uncommented
from .shapes import Record, Shape, declared_marks, run_from, with_marks
from .starts import find_start, under_the_header
from .table import fold, shown
from .wanted import Wanted

HEAD_ROWS = 200  # how far down the table may start, not counting comments above it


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


def find_layout(head: Iterable[Record], wanted: Wanted, given: ReadOptions) -> Layout | None:
    """From the first lines that are not blank. None if there are none."""
    if not (written := list(head)):
        return None
    lines = list(with_marks(written, declared_marks(given.na)))
    start, has_header = find_start(lines, wanted, given)
    notices = on_skipped(lines[:start], "above the table")
    if not has_header:
        shape = Shape(run_from(lines[start:]))
        line = lines[start].line
        if given.header is None:
            notices.append(
                f"Row {line} is data, so the columns are named by their places, from 1. If it is "
                f"the header, give {option('header', True)}."
            )
        return Layout(None, places(shape.width), shape, line - 1, notices)

    header = lines[start]
    rest = lines[start + 1 :]
    own = uncommented(written[start], wanted)
    watched = [at for at, name in enumerate(own) if wanted.predicting and wanted.among([name])]
    units = under_the_header(rest, watched)
    shape = Shape(run_from(rest[len(units) :]), watched)
    names = fitted_to(shape, header, own)
    notices += on_skipped(units, "under the header")
    if given.header is None and not wanted.predicting:
        notices += _on_the_header(header, names, wanted)
    return Layout(header, names, shape, [header, *units][-1].last_line, notices)


def on_skipped(lines: Sequence[Record], where: str) -> list[str]:
    if not lines:
        return []
    count = f"{len(lines):,} rows from " * (len(lines) > 1)
    return [f"Skipped {count}row {lines[0].line} ({shown(' '.join(lines[0].filled))}), {where}."]


def _on_the_header(header: Record, names: list[str], wanted: Wanted) -> Iterator[str]:
    """Where a name may lead to another column than was meant."""
    other = option("header", False)
    own = places(len(names))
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
