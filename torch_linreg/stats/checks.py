"""Whether the residuals are plainly dependent or unequal, or one row decides the fit.

Each finding must be both large and far beyond chance, so that clean data gets none.
"""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..support.native import quietly
from ..support.tensors import Floats
from .residuals import Figures
from .windows import Windows

BEYOND_CHANCE = 1e-4  # a p value
ALIKE, OPPOSED = 0.25, -0.6  # correlations of neighbours. Demeaned pairs are opposed by a half.
UNEVEN = 0.15  # of the mean size of a residual: its change for one standard deviation of a term
CAPPED, TYPICAL = 2.5, 0.8  # sizes of a standardised residual
OUTLYING = 0.002  # the chance that any row is as far out
FAR, REMOTE = 0.5, 0.85  # a Cook's distance, and a leverage


class Row(NamedTuple):
    place: int
    size: float  # of its standardised residual. Each of these is 0 if there is none.
    leverage: float
    distance: float


CRITERIA = Row._fields[1:]


class Survey(NamedTuple):
    """Of some rows in their order."""

    rows: int
    squares: float  # Σ r²
    neighbours: Windows
    moments: Floats  # Σ x, Σ x² and Σ x a, where a is |r|, and x is each of z, h, √leverage and a
    extremes: dict[str, Row]  # by each criterion

    @staticmethod
    @quietly
    def of(found: Figures, places: NDArray[np.int64], file: int) -> "Survey":
        sizes = np.abs(found.standardised)
        a = np.nan_to_num(np.minimum(sizes, CAPPED), nan=TYPICAL)
        others = np.column_stack([found.h, np.sqrt(found.leverage), a])
        moments = [[x.sum(0), np.einsum("ij,ij->j", x, x), a @ x] for x in (found.Z, others)]
        each = np.nan_to_num([sizes, found.leverage, found.distance])
        rows = [Row(int(places[at]), *each[:, at].tolist()) for at in each.argmax(axis=1)]
        return Survey(
            rows=len(a),
            squares=float(found.residual @ found.residual),
            neighbours=Windows.of(found.residual[:, None], 1, file),
            moments=np.hstack(moments),
            extremes=dict(zip(CRITERIA, rows, strict=True)),
        )

    def merge(self, later: "Survey") -> "Survey":
        pairs = {name: (self.extremes[name], later.extremes[name]) for name in CRITERIA}
        return Survey(
            rows=self.rows + later.rows,
            squares=self.squares + later.squares,
            neighbours=self.neighbours.merge(later.neighbours),
            moments=self.moments + later.moments,
            extremes={name: max(pair, key=attrgetter(name)) for name, pair in pairs.items()},
        )

    @property
    def durbin_watson(self) -> float:
        total, (first, last) = self.neighbours.joined()  # Σ r² + Σ rᵢ rᵢ₊₁
        differences = 4 * self.squares - (2 * total + first**2 + last**2).item()
        return float(differences / (self.squares or math.nan))

    @property
    def is_dependent(self) -> bool:
        correlation = 1 - self.durbin_watson / 2
        is_large = correlation > ALIKE or correlation < OPPOSED
        return is_large and _chance(correlation * self.rows**0.5) < BEYOND_CHANCE

    @property
    @quietly
    def is_uneven(self) -> bool:
        """Glejser's test, on each term, the prediction and the distance from the middle."""
        means, squares, products = self.moments / self.rows
        spreads = np.sqrt(np.where(squares - means**2 > 1e-9 * squares, squares - means**2, np.nan))
        changes = (products - means * means[-1]) / spreads
        change = float(np.nan_to_num(np.abs(changes[:-1])).max())
        chance = _chance(change / spreads[-1] * self.rows**0.5) * (len(means) - 1)
        return bool(change > UNEVEN * means[-1] and chance < BEYOND_CHANCE)

    def outlier(self, freedom: int, is_squares: bool) -> Row | None:
        """One that moves the coefficients far, or has most of the squared error."""
        from scipy.special import betainc

        farthest, largest = self.extremes["distance"], self.extremes["size"]
        if not is_squares:  # counts may vary more than their cost expects
            return farthest if farthest.distance > 2 * max(self.squares / self.rows, 1) else None
        for row in farthest, largest:
            share = min(row.size**2 / freedom, 1)
            chance = betainc((freedom - 1) / 2, 0.5, 1 - share) * self.rows
            if (row.distance > FAR or share > 0.5) and chance < OUTLYING:
                return row
        return None

    def remote_row(self, rank: int) -> Row | None:
        """One so far from the others that the fit must pass through it."""
        row = self.extremes["leverage"]
        return row if row.leverage > REMOTE and self.rows >= 5 * rank else None


def _chance(z: float) -> float:
    return math.erfc(abs(z) / 2**0.5)
