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
from .neighbours import Neighbours
from .residuals import ALONE, Figures

SERIAL, BEYOND_CHANCE = 1e-3, 1e-4  # p values
ALIKE, OPPOSED = 0.25, -0.6  # correlations of neighbours. Demeaned pairs are opposed by a half.
UNEVEN = 0.15  # of the mean size of a residual: its change for one standard deviation of a term
CAPPED, TYPICAL = 2.5, 0.8  # sizes of a standardised residual
OUTLYING = 0.002  # the chance that any row is as far out
FAR, VERY_FAR = 0.5, 2.0  # Cook's distances
REMOTE = 0.85  # a leverage
MIN_ROWS = 20  # with fewer, a very far row is too often chance


class Row(NamedTuple):
    place: int
    size: float  # of its standardised residual. Each of these is 0 if there is none.
    leverage: float
    distance: float


CRITERIA = Row._fields[1:]


class Survey(NamedTuple):
    """Of some rows in their order."""

    neighbours: Neighbours
    moments: Floats  # Σ x, Σ x² and Σ x a, where a is |r|, and x is each of z, h, √leverage and a
    extremes: dict[str, Row]  # by each criterion

    @staticmethod
    @quietly
    def of(found: Figures, places: NDArray[np.int64], file: int, rare: bool) -> "Survey":
        """If some terms are for `rare` rows, a leverage of 1 is no news."""
        sizes = np.abs(found.standardised)
        a = np.nan_to_num(np.minimum(sizes, CAPPED), nan=TYPICAL)
        others = np.column_stack([found.h, np.sqrt(found.leverage), a])
        moments = [[x.sum(0), np.einsum("ij,ij->j", x, x), a @ x] for x in (found.Z, others)]
        each = np.nan_to_num([sizes, found.leverage, found.distance])
        each[1, rare & (each[1] > 1 - ALONE)] = 0
        rows = [Row(int(places[at]), *each[:, at].tolist()) for at in each.argmax(axis=1)]
        return Survey(
            neighbours=Neighbours.of(found.residual, file),
            moments=np.hstack(moments),
            extremes=dict(zip(CRITERIA, rows, strict=True)),
        )

    def merge(self, later: "Survey") -> "Survey":
        pairs = {name: (self.extremes[name], later.extremes[name]) for name in CRITERIA}
        return Survey(
            neighbours=self.neighbours.merge(later.neighbours),
            moments=self.moments + later.moments,
            extremes={name: max(pair, key=attrgetter(name)) for name, pair in pairs.items()},
        )

    @property
    def rows(self) -> int:
        return self.neighbours.rows

    @property
    def is_dependent(self) -> bool:
        correlation = 1 - self.neighbours.durbin_watson(centred=True) / 2
        is_large = correlation > ALIKE or correlation < OPPOSED
        return is_large and _chance(correlation * self.rows**0.5) < SERIAL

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

    def decisive_row(self, rank: int, freedom: int, is_squares: bool) -> Row | None:
        """An outlier; or if rows are plenty, one that moves the fit far or that it must pass."""
        farthest, largest = self.extremes["distance"], self.extremes["size"]
        for row in farthest, largest:
            if is_squares and self._is_an_outlier(row, freedom):
                return row
        if self.rows < 5 * rank:
            return None
        dispersion = max(self.neighbours.squares / self.rows, 1)  # of counts, if they vary more
        if farthest.distance > VERY_FAR * dispersion and self.rows >= MIN_ROWS:
            return farthest
        return self.extremes["leverage"] if self.extremes["leverage"].leverage > REMOTE else None

    def _is_an_outlier(self, row: Row, freedom: int) -> bool:
        """That moves the coefficients far, or has most of the squared error."""
        from scipy.special import betainc

        share = min(row.size**2 / freedom, 1)
        if freedom < 2 or (row.distance <= FAR and share <= 0.5):
            return False
        return bool(betainc((freedom - 1) / 2, 0.5, 1 - share) * self.rows < OUTLYING)


def _chance(z: float) -> float:
    return math.erfc(abs(z) / 2**0.5)
