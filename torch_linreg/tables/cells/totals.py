"""Notice a row of totals by its numbers, whatever its label."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa

from ...support.tensors import Floats
from ..find.body import FOOT_ROWS, totals_advice
from ..table import FILE_ROWS, Table, match_key
from .columns import Columns
from .values import Style, read_labels, read_values

MIN_ROWS_ABOVE = 5  # with fewer, a sum is too often a coincidence
MIN_ADDENDS = 5  # numbers other than zero, in all the columns that add up, for the same reason


def refuse_totals(
    table: Table, columns: Columns, target: str, styles: dict[str, Style], text: Sequence[str]
) -> None:
    """Raise if a row near a file's foot is the sum of those above, in the target and a feature.

    Where the features are all `text`, it is data if the rows above have each of its levels.
    """
    suspects = _sums(columns, target, styles[target])
    if not suspects:
        return
    others = {name: _sums(columns, name, style) for name, style in styles.items() if name != target}
    for index in sorted(suspects):
        agreeing = [name for name, sums in others.items() if index in sums]
        if others and not agreeing:
            continue
        if text and not others and all(_repeats_a_level(columns, name, index) for name in text):
            continue
        addends = (_addends(columns, name, styles[name], index) for name in [target, *agreeing])
        if sum(addends) >= MIN_ADDENDS:
            from_foot = columns.file_rows[index // FILE_ROWS] - index % FILE_ROWS
            advice = totals_advice(from_foot, table.below(index))
            raise table.error(index, target, f"this is the sum of the rows above, so it {advice}")


def _sums(columns: Columns, name: str, style: Style) -> set[int]:
    """Return the indices of the rows near a foot at which this column is the sum of those above."""
    found = set()
    for file, batches in groupby(columns.batches, lambda batch: batch.start // FILE_ROWS):
        rows = columns.file_rows[file]
        total = 0.0
        foot = np.empty(0)
        for batch in batches:
            values = _numbers(batch.cells, name, style)
            total += values.sum()
            foot = np.append(foot, values)[-FOOT_ROWS:]
        upward = foot[::-1][: max(rows - MIN_ROWS_ABOVE, 0)]
        is_sum = np.isclose(upward, total - upward.cumsum(), rtol=1e-4, atol=0) & (upward != 0)
        found |= {file * FILE_ROWS + rows - 1 - int(up) for up in np.flatnonzero(is_sum)}
    return found


def _addends(columns: Columns, name: str, style: Style, index: int) -> int:
    """Count the numbers that make up a sum. None count if one equals it, as among flags."""
    (last,) = deque(_down_to(columns, index), maxlen=1)
    total = _numbers(last, name, style)[-1]
    nonzero = 0
    equal = 0
    for cells in _down_to(columns, index):
        values = _numbers(cells, name, style)
        nonzero += int(np.count_nonzero(values))
        equal += int(np.count_nonzero(values == total))
    return nonzero - 1 if equal == 1 else 0


def _repeats_a_level(columns: Columns, name: str, index: int) -> bool:
    """Return whether the row's cell is filled, and a row above has the same."""
    (last,) = deque(_down_to(columns, index), maxlen=1)
    level = match_key(read_labels(last[name][-1:]).spellings[0])
    rows = 0
    for cells in _down_to(columns, index):
        rows += int(read_labels(cells[name]).where(lambda text: match_key(text) == level).sum())
    return bool(level) and rows > 1


def _down_to(columns: Columns, index: int) -> Iterator[pa.Table]:
    """Yield the cells of a row's file, as far as that row."""
    for start, cells in columns.batches:
        if start // FILE_ROWS == index // FILE_ROWS and start <= index:
            yield cells.slice(0, index + 1 - start)


def _numbers(cells: pa.Table, name: str, style: Style) -> Floats:
    return np.nan_to_num(read_values(cells, {name: style})[name])
