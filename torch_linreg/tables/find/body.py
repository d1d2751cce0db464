"""Name a found table's columns, leave out its empty rows, and refuse a row of totals."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...errors import InputError, option
from ..table import match_key, tidy
from .shapes import NUMBER, cell_kind

FOOT_ROWS = 10  # how far up a row of totals may be
TOTAL = re.compile(
    r"(grand |sub-? ?)?totals?( général| general| \(.*\)| \d{4})?|sum|summe|gesamt\w*|totale|totaal"
)
NOTE = re.compile(r"(?is)\s*((data )?sources?|notes?|(last )?updated)\s*:.*|©.*|copyright .*")


class EmptyTable(InputError):
    """The table has no rows of data. One file of a folder may well have none."""


def empty_table(source: str) -> EmptyTable:
    return EmptyTable(f"{source} is empty: it needs a header and at least one row of data.")


def name_columns(
    source: str, header: Sequence[str], batches: Iterable[pa.Table]
) -> tuple[list[str], Iterator[pa.Table]]:
    """Return the tidied names and the batches under them, less unnamed, empty columns."""
    batches = (batch for batch in batches if batch.num_rows)
    first = next(batches, None)
    if first is None:
        raise empty_table(source)
    names = [tidy(name) for name in header]
    if names[0] == "Unnamed: 0":  # an index that has been through pandas twice
        names[0] = ""
    kept = [position for position, name in enumerate(names) if name]
    before_the_names = range(min(kept, default=len(names)))
    kept = [at for at in before_the_names if filled_rows(first.select([at])).any()][:1] + kept
    for key, count in Counter(names[position] for position in kept).items():
        if count > 1:
            one, other, *_ = (position for position in kept if names[position] == key)
            raise InputError(
                f"{source}, header: columns {one + 1} and {other + 1} have the duplicate name "
                f"{names[one]!r}. Rename one. If the row is data, give {option('header', False)}; "
                f"if it is a note, {option('skip_rows')}."
            )

    def named(batch: pa.Table) -> pa.Table:
        for position in sorted(set(range(len(names))) - set(kept)):
            if filled_rows(batch.select([position])).any():
                raise InputError(
                    f"{source}, header: column {position + 1} has values but no name. Name it or "
                    f"delete it. If the header is further down, give {option('skip_rows')}."
                )
        return batch.select(kept).rename_columns([names[position] for position in kept])

    return [names[position] for position in kept], map(named, chain([first], batches))


class _FootBatch(NamedTuple):
    start: int
    cells: pa.Table
    filled: NDArray[np.intp]  # its rows that are not empty


@dataclass
class Body:
    """This yields the rows of data, less the empty ones: with `keep_gaps`, those at the foot."""

    batches: Iterable[pa.Table]
    raw_place: Callable[[int], str]
    below: Callable[[], int] | None  # the rows left out under it; None if totals are not looked for
    keep_gaps: bool

    def __post_init__(self) -> None:
        self.gaps = [np.empty(0, dtype=np.intp)]

    def __iter__(self) -> Iterator[pa.Table]:
        empty = list[pa.Table]()  # rows that may yet prove to be at the foot
        foot = deque[_FootBatch]()  # the last batches, for the totals
        start = 0
        for batch in self.batches:
            filled = filled_rows(batch) if batch.num_columns > 1 else _written_rows(batch)
            rows = np.flatnonzero(filled)
            if not self.keep_gaps:
                self.gaps.append(start + np.flatnonzero(~filled))
                yield batch if filled.all() else batch.filter(filled)
            elif len(rows):
                yield from [*empty, batch[: rows[-1] + 1]]
                empty = [batch[rows[-1] + 1 :]]
            else:
                empty.append(batch)
            foot.append(_FootBatch(start, batch, rows))
            while sum(len(part.filled) for part in list(foot)[1:]) > FOOT_ROWS:
                foot.popleft()
            start += len(batch)
        if self.below:
            self._refuse_totals(foot, self.below())

    def place(self, index: int) -> str:
        """Describe where a row is in the file, allowing for the empty rows that were left out."""
        gaps = np.concatenate(self.gaps)
        above = np.searchsorted(gaps - np.arange(len(gaps)), index, side="right")
        return self.raw_place(index + int(above))

    def _refuse_totals(self, parts: Sequence[_FootBatch], below: int) -> None:
        """Raise if a row near the foot is labelled as a total or a note.

        A row of totals would be fitted as one huge outlier. A level of that name would recur.
        """
        start = parts[0].start
        foot = pa.concat_tables(part.cells for part in parts)
        rows = np.concatenate([part.start - start + part.filled for part in parts])
        for from_foot in range(min(FOOT_ROWS, len(rows) - 1), 0, -1):
            index = int(rows[-from_foot])
            row = [str(column[index]) for column in foot.columns]
            for name, column, label in zip(foot.column_names, foot.columns, row, strict=True):
                is_total = TOTAL.fullmatch(match_key(label).strip(":* "))
                is_a_note = NOTE.fullmatch(label) and NUMBER in map(cell_kind, row)
                if (is_total or is_a_note) and pc.sum(pc.equal(column, label)).as_py() == 1:
                    place = f"{self.raw_place(start + index)}, column {name!r}"
                    raise InputError(f"{place}: {label!r} {totals_advice(from_foot, below)}")


def totals_advice(from_foot: int, below: int) -> str:
    skip = option("skip_footer", from_foot + below)
    keep = option("skip_footer", below)
    return (
        f"looks like a row of totals, or a note. Leave it out with {skip}, or keep it with {keep}."
    )


def _written_rows(batch: pa.Table) -> NDArray[np.bool_]:
    """Mark the rows of a single column. There, programs write "" for a missing value."""
    return np.asarray(batch[0].is_valid())


def filled_rows(batch: pa.Table) -> NDArray[np.bool_]:
    """Mark the rows in which some cell holds more than spaces."""
    filled = np.zeros(batch.num_rows, dtype=bool)
    if any(column.type != pa.string() and not column.null_count for column in batch.columns):
        return ~filled
    for column in batch.columns:
        if column.type == pa.string():
            column = pc.if_else(pc.equal(pc.utf8_trim_whitespace(column), ""), None, column)
        filled |= np.asarray(column.is_valid())
        if filled.all():
            break
    return filled
