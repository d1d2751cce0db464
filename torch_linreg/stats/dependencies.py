"""What held among the dependent columns in every fitted row, and which new rows break it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..rows.copies import distinct_rows
from ..rows.source import Rows, at_hand
from ..solver.rank import MAX_NOISE
from ..solver.solution import Solution
from ..support.tensors import Floats

SIX_DIGITS = 1e-5  # new rows may have been printed with no more, or been through float32
MAX_PRINTING = 3e-3  # of a column's spread: the most that is put down to that


class Rounding(NamedTuple):
    """How the type of some new rows has rounded them."""

    precision: Floats  # (d,), the relative error of each column
    centre: Floats  # (d,), which has been subtracted since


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

    def breaches(self, centred: Floats, rounding: Rounding | None = None) -> NDArray[np.bool_]:
        """Give, as (n, t), the columns in which each row breaks a dependency.

        New rows may be of a narrower type than the fitted ones. What their `rounding` could
        account for is no breach.
        """
        x = centred[:, self.columns]
        u = x @ self.forth
        allowed = self.slack + np.outer(np.linalg.norm(u, axis=1), self.drift)
        excess = np.abs(u @ self.back - x) - allowed
        suspect = (excess > 0).any(axis=1)
        if rounding is not None and suspect.any():
            sizes = np.abs(x[suspect] + rounding.centre[self.columns])
            errors = sizes * rounding.precision[self.columns]
            excess[suspect] -= errors @ np.abs(self.forth @ self.back - np.eye(len(self.columns)))
        return np.asarray(excess > 0)

    def broken(self, centred: Floats, rounding: Rounding | None = None) -> NDArray[np.bool_]:
        return np.asarray(self.breaches(centred, rounding).any(axis=1))

    def withheld(self, centred: Floats, rounding: Rounding | None = None) -> NDArray[np.bool_]:
        """Mark the rows that get no prediction. With few rows, minimum norm is the model."""
        if self.few_rows:
            return np.zeros(len(centred), dtype=bool)
        return self.broken(centred, rounding)

    def without_span(self) -> "Dependencies":
        """Keep only which columns are dependent. No row is then found to break anything."""
        none = np.empty((len(self.columns), 0))
        unlimited = np.full(len(self.columns), np.inf)
        return Dependencies(
            self.columns, none, none.T, unlimited, np.zeros(len(self.columns)), self.few_rows
        )

    @property
    def has_span(self) -> bool:
        return bool(np.isfinite(self.slack).all())


def has_few_rows(solution: Solution, rows: Rows) -> bool:
    """Tell whether rows are fewer than coefficients, once copies are left out.

    Rows that differ only in their targets are the usual thing for nested levels, such as towns in
    regions. They count as copies only where they are far fewer than the dependent columns.
    """
    size = solution.units.size
    if rows.count < size:
        return True
    tied = int(solution.coordinates.ties[0].any(axis=1).sum())
    rank = solution.coordinates.P.shape[1]  # a lower bound on the distinct rows
    columns = torch.arange(rows.schema.columns, device=rows.device)
    if 0 < rank <= tied // 2 and distinct_rows(rows, columns, tied // 2 + 1) <= tied // 2:
        return True
    may_be_copies = tied > size / 2 and at_hand(rows)
    return may_be_copies and distinct_rows(rows, columns, size, targets=True) < size


def find_dependencies(solution: Solution, few_rows: bool) -> Dependencies:
    """A penalty chooses among dependent columns, so those it reaches are not here."""
    units = solution.units
    coordinates = solution.coordinates
    chosen = bool(solution.penalty.l2[..., coordinates.dependent].any())
    at = np.flatnonzero(coordinates.dependent & (not chosen))
    (forth, back) = coordinates.ties
    scale = units.lead(units.scale, 1.0)
    spread = coordinates.spread[at]
    offset = np.abs(units.origin[at])
    size = np.hypot(spread, offset)
    tied = forth[at].any(axis=1)
    scale = scale[at]
    rounding = units.lead(units.precision + 1e-15, 0.0)[at] * size
    # One column's rounding shows in all those tied to it, so the coarsest sets their share.
    own = min((rounding[tied] / spread[tied]).max(initial=1e-9), MAX_NOISE)
    printed = min((SIX_DIGITS * size[tied] / spread[tied]).max(initial=0), MAX_PRINTING)
    slack = np.where(tied, (printed + 4 * own) * spread, SIX_DIGITS * size + 8 * rounding)
    forth = forth[at] / scale[:, None]
    back = back[:, at] * scale
    slack = slack * scale
    drift = tied * own * spread * scale
    return Dependencies(at - units.intercept, forth, back, slack, drift, few_rows)
