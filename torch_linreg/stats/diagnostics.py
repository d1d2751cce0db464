"""Whether the residuals are plainly dependent or unequal, or one row decides the fit.

Each finding must be both large and far beyond chance, so that clean data gets none.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..support.tensors import Floats, quietly
from .residuals import ALONE, Figures, Neighbours

SERIAL = 1e-3  # a p value
BEYOND_CHANCE = 1e-4  # another
ALIKE = 0.25  # a correlation of neighbours
OPPOSED = -0.6  # another. Demeaned pairs are opposed by a half.
UNEVEN = 0.15  # of the mean size of a residual: its change for one standard deviation of a term
CAPPED = 2.5  # the size of a standardised residual
TYPICAL = 0.8  # and its usual size
OUTLYING = 0.002  # the chance that any row is as far out
FAR = 0.5  # a Cook's distance
VERY_FAR = 2.0
REMOTE = 0.85  # a leverage
MIN_ROWS = 20  # with fewer, a very far row is too often chance
KEPT = 12  # rows by each criterion, among which those that mask one another are looked for
CLOSE = 0.25  # of a row's distance from the middle: another that is so near it is its twin


class Row(NamedTuple):
    place: int
    size: float  # of its standardised residual. Each of these three is 0 if there is none.
    leverage: float
    distance: float
    residual: float
    whitened: Floats  # (rank,), whose squared length is the leverage
    copies: int  # by its weight, if the weights are counts
    twins: int = 0  # how many rows like it were set aside to find those figures


CRITERIA = "size", "leverage", "distance"


class Survey(NamedTuple):
    """This sums up the figures of some rows in their order."""

    observations: int
    squares: float  # of their residuals
    neighbours: Neighbours
    moments: Floats  # Σ x, Σ x² and Σ x a, where a is |r|, and x is each of z, h, √leverage and a
    extremes: dict[str, list[Row]]  # the first few by each criterion, from the largest
    rare: bool  # whether some terms are for rare rows, so that a leverage of 1 is no news

    @staticmethod
    @quietly
    def of(found: Figures, places: NDArray[np.int64], file: int, rare: bool) -> "Survey":
        sizes = np.abs(found.standardised)
        a = np.nan_to_num(np.minimum(sizes, CAPPED), nan=TYPICAL)
        others = np.column_stack([found.h, np.sqrt(found.leverage), a])
        copies = found.copies
        moments = [
            [copies @ x, np.einsum("i,ij,ij->j", copies, x, x), (copies * a) @ x]
            for x in (found.Z, others)
        ]
        each = np.nan_to_num([sizes, found.leverage, found.distance])
        each[1, rare & (each[1] > 1 - ALONE)] = 0

        def row(at: int) -> Row:
            size, leverage, distance = each[:, at].tolist()
            residual = float(found.residual[at])
            whitened = found.U[at].copy()
            return Row(
                int(places[at]), size, leverage, distance, residual, whitened, int(copies[at])
            )

        largest = (list(map(row, _largest(values))) for values in each)
        return Survey(
            observations=int(copies.sum()),
            squares=float(copies @ found.residual**2),
            neighbours=Neighbours.of(found.residual, file),
            moments=np.hstack(moments),
            extremes=dict(zip(CRITERIA, largest, strict=True)),
            rare=rare,
        )

    def merge(self, later: "Survey") -> "Survey":
        both = {name: self.extremes[name] + later.extremes[name] for name in CRITERIA}
        return Survey(
            observations=self.observations + later.observations,
            squares=self.squares + later.squares,
            neighbours=self.neighbours.merge(later.neighbours),
            moments=self.moments + later.moments,
            extremes={name: _most_extreme(both[name], name) for name in CRITERIA},
            rare=self.rare,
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
        """Use Glejser's test, on each term, the prediction and the distance from the middle."""
        means, squares, products = self.moments / self.observations
        spreads = np.sqrt(np.where(squares - means**2 > 1e-9 * squares, squares - means**2, np.nan))
        changes = (products - means * means[-1]) / spreads
        change = float(np.nan_to_num(np.abs(changes[:-1])).max())
        chance = _chance(change / spreads[-1] * self.observations**0.5) * (len(means) - 1)
        return bool(change > UNEVEN * means[-1] and chance < BEYOND_CHANCE)

    @quietly
    def decisive_row(self, rank: int, freedom: int, is_squares: bool) -> Row | None:
        """Find a row that decides the fit, or that would if a few rows like it did not mask it."""
        first = {name: rows[0] for name, rows in self.extremes.items()}
        if row := self._decisive(first, rank, freedom, is_squares):
            return row
        unmasked = {name: self._unmasked(row, freedom, is_squares) for name, row in first.items()}
        return self._decisive(unmasked, rank, freedom, is_squares)

    def _decisive(
        self, first: dict[str, Row], rank: int, freedom: int, is_squares: bool
    ) -> Row | None:
        """Find an outlier; or among plenty of rows, one that moves the fit far or is remote."""
        farthest = first["distance"]
        for row in farthest, first["size"]:
            if is_squares and self._is_an_outlier(row, freedom - row.twins):
                return row
        if self.observations < 5 * rank:
            return None
        dispersion = max(self.squares / self.observations, 1)  # of counts, if they vary more
        if 2 * (1 + farthest.twins) * farthest.residual * farthest.residual >= self.squares:
            dispersion = 1  # it is this row's own doing
        if farthest.distance > VERY_FAR * dispersion and self.observations >= MIN_ROWS:
            return farthest
        return first["leverage"] if first["leverage"].leverage > REMOTE else None

    def _twins(self, row: Row, freedom: int) -> list[Row]:
        """List the extreme rows that lie close to this one, in features and residual together."""

        def point(each: Row) -> Floats:
            return np.append(each.whitened, each.residual / freedom**0.5)

        others = {each.place: each for rows in self.extremes.values() for each in rows}
        others[row.place] = row._replace(copies=row.copies - 1)
        reach = CLOSE * np.linalg.norm(point(row))
        near = (
            each for each in others.values() if np.linalg.norm(point(each) - point(row)) < reach
        )
        return [each for each in near for _ in range(min(each.copies, KEPT))]

    def _unmasked(self, row: Row, freedom: int, is_squares: bool) -> Row:
        """Give the figures that a row would have in a fit without its twins, if they are few."""
        twins = self._twins(row, freedom) if freedom > 2 else []
        if not 0 < len(twins) < min(max(self.observations // 10, 2), KEPT - 1, freedom - 1):
            return row
        # These are the usual updates for deleting a block of rows from least squares.
        U = np.array([twin.whitened for twin in twins])
        residuals = np.array([twin.residual for twin in twins])
        inverse = np.linalg.pinv(np.eye(len(U)) - U @ U.T, hermitian=True)
        shared = U @ row.whitened
        leverage = min(row.whitened @ row.whitened + shared @ inverse @ shared, 1.0)
        if leverage > 1 - ALONE:  # a term marks these rows, which is news only if they are copies
            if self.rare or not np.allclose(residuals, row.residual):
                return row
            return row._replace(size=0.0, leverage=1.0, distance=0.0, twins=len(twins))
        variance = 1.0
        if is_squares:
            variance = max(freedom - residuals @ inverse @ residuals, ALONE) / (freedom - len(U))
        size = abs(row.residual + shared @ inverse @ residuals) / (variance * (1 - leverage)) ** 0.5
        distance = size**2 * leverage / (1 - leverage) / len(row.whitened) if row.distance else 0.0
        return row._replace(size=size, leverage=leverage, distance=distance, twins=len(twins))

    def _is_an_outlier(self, row: Row, freedom: int) -> bool:
        """Tell whether it is an outlier that moves the fit far, or has most of the error."""
        from scipy.special import betainc

        share = min(row.size**2 / freedom, 1)
        if freedom < 2 or (row.distance <= FAR and share <= 0.5):
            return False
        return bool(betainc((freedom - 1) / 2, 0.5, 1 - share) * self.observations < OUTLYING)


def _most_extreme(rows: list[Row], criterion: str) -> list[Row]:
    return [rows[at] for at in _largest(np.array([getattr(row, criterion) for row in rows]))]


def _largest(values: Floats) -> list[int]:
    """Give the places of the KEPT largest values, from the largest. Of equals, the first leads.

    Six digits decide, so that rounding does not choose between rows that tie, as a level's two do.
    """
    mantissas, exponents = np.frexp(values)
    values = np.ldexp(mantissas.round(6), exponents - 1)
    least = np.partition(values, -min(KEPT, len(values)))[-min(KEPT, len(values))]
    places = np.flatnonzero(values >= least)
    return list(places[np.argsort(-values[places], kind="stable")[:KEPT]])


def _chance(z: float) -> float:
    return math.erfc(abs(z) / 2**0.5)
