"""Find where a table starts, on a sheet or in a file.

It is a run of lines that agree in shape and type. Its header is the line above them, if that could
not be one of them. The rest is notes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ...support.options import option
from ..options import ReadOptions
from .headers import (
    are_places,
    uncommented,
    with_unnamed_column,
)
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
    start, is_header = find_start(lines, asked, given)
    header, rest = (lines[start], lines[start + 1 :]) if is_header else (None, lines[start:])
    units = under_the_header(rest) if header else []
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
    if given.header is None and are_places(header.filled, 0):
        no = option("header", False)
        notices.append(
            f"Took row {header.line} for pandas' column numbers. If it is data, give {no}."
        )
    names = with_unnamed_column(header, uncommented(header, asked), shape)
    return Layout(header, names, shape, [header, *units][-1].last_line, notices)


def lines_from(first: Record, count: int) -> str:
    text = shown(" ".join(first.filled))
    return (
        f"row {first.line} ({text})"
        if count == 1
        else f"{count:,} rows from row {first.line} ({text})"
    )
