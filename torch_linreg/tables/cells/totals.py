"""Notice a row of totals by its numbers, whatever its label."""

from itertools import groupby

import numpy as np

from ..read.body import FOOT_ROWS, like_totals
from ..read.table import FILE_ROWS, Table
from .columns import Columns
from .values import Style, read_values

MIN_ROWS_ABOVE = 5  # with fewer, a sum is too often a coincidence


def refuse_sums(table: Table, columns: Columns, target: str, styles: dict[str, Style]) -> None:
    """Raise if a row near a file's foot is the sum of those above, in the target and a feature."""

    def sums(name: str) -> set[int]:
        """The indices of such rows, for one column."""
        found = set()
        for file, batches in groupby(columns.batches, lambda batch: batch.start // FILE_ROWS):
            total, foot, rows = 0.0, np.empty(0), columns.file_rows[file]
            for batch in batches:
                values = np.nan_to_num(read_values(batch.cells, {name: styles[name]})[name])
                total, foot = total + values.sum(), np.append(foot, values)[-FOOT_ROWS:]
            upward = foot[::-1][: max(rows - MIN_ROWS_ABOVE, 0)]
            is_sum = np.isclose(upward, total - upward.cumsum(), rtol=1e-4, atol=0) & (upward != 0)
            found |= {file * FILE_ROWS + rows - 1 - int(up) for up in np.flatnonzero(is_sum)}
        return found

    suspects = sums(target)
    others = [name for name in styles if name != target]
    if suspects and others:
        suspects &= set().union(*map(sums, others))
    for index in sorted(suspects)[:1]:
        from_foot = columns.file_rows[index // FILE_ROWS] - index % FILE_ROWS
        cause = "this is the sum of the rows above, so it"
        raise table.error(index, target, f"{cause} {like_totals(from_foot, table.below(index))}")
