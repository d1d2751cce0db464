"""What held among the dependent columns in every fitted row, and which new rows break it.

Pickled estimators name `Dependencies`, so it cannot move.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from ..rows.copies import distinct_rows
from ..rows.source import Rows
from ..solver.preconditioners import MAX_NOISE
from ..solver.problem import Solution
from ..support.tensors import Floats

SIX_DIGITS = 1e-5  # new rows may have been printed with no more, or been through float32
MAX_PRINTING = 3e-3  # of a column's spread: the most that is put down to that


@dataclass(frozen=True)
class Dependencies:
    """For these columns of x − centre and u = x·forth, u·back is x to within slack + drift·‖u‖.

    Where it is not, another equally good set of coefficients would predict something else.
    """

    columns: NDArray[np.int64]  # (t,)
    forth: Floats  # (t, their rank)
    back: Floats  # (their rank, t)
    slack: Floats  # (t,)
    drift: Floats  # (t,)
    few_rows: bool  # fewer rows than coefficients, so that nearly every new row breaks them

    def breaches(
        self, centred: Floats, centre: Floats | None = None, precision: Floats | None = None
    ) -> NDArray[np.bool_]:
        """Mark the columns in which each row breaks a dependency, (n, t).

        New rows may be of a narrower type than the fitted ones. What their relative `precision`
        before they were centred could account for is no breach.
        """
        at = self.columns
        x = centred[:, at]
        u = x @ self.forth
        allowed = self.slack + np.outer(np.linalg.norm(u, axis=1), self.drift)
        excess = np.abs(u @ self.back - x) - allowed
        suspect = (excess > 0).any(axis=1)
        if centre is not None and precision is not None and suspect.any():
            errors = np.abs(x[suspect] + centre[at]) * precision[at]
            excess[suspect] -= errors @ np.abs(self.forth @ self.back - np.eye(len(at)))
        return np.asarray(excess > 0)

    def without_span(self) -> "Dependencies":
        """Keep only which columns are dependent. No row is then found to break anything."""
        none = np.empty((len(self.columns), 0))
        zeros = np.zeros(len(none))
        return replace(self, forth=none, back=none.T, slack=zeros + np.inf, drift=zeros)

    @property
    def has_span(self) -> bool:
        return bool(np.isfinite(self.slack).all())


_EMPTY = np.empty((0, 0))
INDEPENDENT = Dependencies(np.empty(0, np.int64), _EMPTY, _EMPTY, np.empty(0), np.empty(0), False)


def find_dependencies(solution: Solution, rows: Rows) -> Dependencies:
    """A penalty chooses among dependent columns, so those that it reaches are left out."""
    units = solution.units
    _, dependent, forth, back = solution.rank
    is_chosen = solution.penalty.l2[..., dependent].any()
    at = np.flatnonzero(dependent & ~is_chosen)
    scale = units.lead(units.scale, 1.0)[at]
    spread = solution.preconditioner.spread[at]
    size = np.hypot(spread, units.origin[at])
    tied = forth[at].any(axis=1)
    rounding = units.lead(units.precision + 1e-15, 0.0)[at] * size
    # One column's rounding shows in all those tied to it, so the coarsest sets their share.
    own = min((rounding[tied] / spread[tied]).max(initial=1e-9), MAX_NOISE)
    printed = min((SIX_DIGITS * size[tied] / spread[tied]).max(initial=0), MAX_PRINTING)
    slack = np.where(tied, (printed + 4 * own) * spread, SIX_DIGITS * size + 8 * rounding)
    return Dependencies(
        columns=at - units.intercept,
        forth=forth[at] / scale[:, None],
        back=back[:, at] * scale,
        slack=slack * scale,
        drift=np.where(tied, own * spread * scale, 0.0),
        few_rows=_has_few_rows(solution, rows),
    )


def _has_few_rows(solution: Solution, rows: Rows) -> bool:
    """Tell whether rows are fewer than coefficients, once copies are left out.

    Rows that differ only in their targets are the usual thing for nested levels, such as towns in
    regions. They count as copies only where they are far fewer than the dependent columns.
    """
    size = solution.units.size
    if rows.count < size:
        return True
    tied = int(solution.rank.forth.any(axis=1).sum())
    columns = torch.arange(rows.schema.columns, device=rows.device)
    half = tied // 2
    # The rank is a lower bound on the distinct rows.
    if 0 < solution.rank.size <= half and distinct_rows(rows, columns, half + 1) <= half:
        return True
    may_be_copies = tied > size / 2 and rows.at_hand
    return may_be_copies and distinct_rows(rows, columns, size, targets=True) < size
