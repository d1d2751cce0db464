"""Notice a row of totals by its numbers, whatever its label."""

import numpy as np
from numpy.typing import NDArray

from .columns import read_columns
from .layout import FOOT_ROWS
from .selection import Selection

MIN_ROWS_ABOVE = 5  # with fewer, a sum is too often a coincidence


def refuse_sums(selection: Selection) -> None:
    """Raise if a row near the foot is the sum of those above, in the target and in a feature."""
    columns = selection.columns

    def sums(name: str) -> NDArray[np.bool_]:
        """For the last rows, from the foot up."""
        total, foot = 0.0, np.empty(0)
        for batch in columns.batches:
            values = np.nan_to_num(read_columns(batch, {name: selection.styles[name]})[name])
            total, foot = total + values.sum(), np.append(foot, values)[-FOOT_ROWS:]
        foot = foot[::-1][: max(columns.rows - MIN_ROWS_ABOVE, 0)]
        return np.asarray(np.isclose(foot, total - foot.cumsum(), rtol=1e-4, atol=0) & (foot != 0))

    suspects = sums(selection.target)
    others = [name for name in selection.styles if name != selection.target]
    if suspects.any() and others:
        suspects &= np.any([sums(name) for name in others], axis=0)
    for from_foot in np.flatnonzero(suspects)[-1:] + 1:
        raise columns.table.error(
            columns.rows - int(from_foot),
            selection.target,
            "this is the sum of the rows above, so it looks like a row of totals. Leave it out "
            f"with --skip-footer {from_foot}, or keep it with --skip-footer 0.",
        )
