"""Find where a table starts, on a sheet or in a file.

It is a run of lines that agree in shape and type. Its header is the line above them, if that could
not be one of them. The rest is notes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...support.options import option
from ..options import ReadOptions
from .headers import places, uncommented, with_unnamed_column
from .shapes import Record, Shape, run_from
from .starts import find_start, under_the_header
from .table import fold, shown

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


def find_layout(head: Sequence[Record], wanted: Sequence[str], given: ReadOptions) -> Layout | None:
    """None if all are blank. The `wanted` names choose among lines that could be the header."""
    lines, asked = [record for record in head if not record.blank], set(map(fold, wanted))
    if not lines:
        return None
    start, has_header = find_start(lines, asked, given)
    header, rest = (lines[start], lines[start + 1 :]) if has_header else (None, lines[start:])
    units = under_the_header(rest) if header else []
    shape = Shape(run_from(rest[len(units) :]))
    notices = on_skipped(lines[:start], "above the table") + on_skipped(units, "under the header")
    if given.header is None:
        notices += _on_the_first_row(lines[start], has_header)
    if header is None:
        return Layout(None, places(shape.width), shape, rest[0].line - 1, notices)
    names = with_unnamed_column(header, uncommented(header, asked), shape)
    return Layout(header, names, shape, [header, *units][-1].last_line, notices)


def on_skipped(lines: Sequence[Record], where: str) -> list[str]:
    if not lines:
        return []
    count = f"{len(lines):,} rows from " * (len(lines) > 1)
    return [f"Skipped {count}row {lines[0].line} ({shown(' '.join(lines[0].filled))}), {where}."]


def _on_the_first_row(first: Record, is_header: bool) -> list[str]:
    other = option("header", not is_header)
    if not is_header:
        return [
            f"Row {first.line} is data, so the columns are named by their places, from 1. If it is "
            f"the header, give {other}."
        ]
    if first.filled == places(len(first.filled), 0):
        return [f"Took row {first.line} for pandas' column numbers. If it is data, give {other}."]
    return []
