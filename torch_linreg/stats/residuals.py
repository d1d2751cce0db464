"""What each row has to do with one target's fit: its residual, leverage and Cook's distance."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..rows.source import Rows
from ..rows.units import Units
from ..support.parallel import moved
from ..support.tensors import Batch, Floats, quietly, to_numpy
from .neighbours import Neighbours
from .weights import Weighting

LEAST_VARIANCE = 1e-200  # a smaller one overflows, and cancels in Cook's distance anyway
ALONE = 1e-9  # from a leverage of 1, within which a row is fitted whatever its target


class Figures(NamedTuple):
    Z: Floats  # (n, p), in standard units
    h: Floats
    copies: Floats  # how many observations the row is. The rest are the figures of one.
    residual: Floats  # Pearson's, of about unit size
    U: Floats  # (n, rank), whitened and weighted; or (n, 0) if there is no leverage
    leverage: Floats
    distance: Floats

    @property
    def standardised(self) -> Floats:
        """With the part that the fit has taken put back. NaN for a row of leverage 1."""
        room = 1 - np.nan_to_num(self.leverage)
        return np.asarray(self.residual / np.sqrt(np.where(room > ALONE, room, np.nan)))


@dataclass(frozen=True)
class Residuals:
    units: Units
    weighting: Weighting
    theta: Floats  # (p,)
    misses: Callable[[Batch, Floats], tuple[Floats, Floats | float]]  # y − E y, and its variance
    scale: float  # of a miss of weight and variance 1
    hat: Floats | None  # (p, rank): a row's leverage is ‖z·hat‖² times its weight and variance
    has_distance: bool  # which is for costs whose rows pull in proportion to their misses
    off_centre: bool = False  # whether the cost leaves more rows on one side on purpose

    @quietly
    def of(self, batch: Batch) -> Figures:
        batch = moved(batch, "cpu")
        Z = np.asarray(self.units.standardised(batch))
        h = Z @ self.theta
        copies = self.weighting.copies(batch)
        weights = to_numpy(batch.weigh(1 / copies))[:, 0]  # of one observation
        miss, variance = self.misses(batch, h)
        variance = np.maximum(variance, LEAST_VARIANCE)
        residual = np.where(miss == 0, 0, miss * np.sqrt(weights / variance)) / self.scale
        found = Figures(Z, h, to_numpy(copies)[:, 0], residual, Z[:, :0], h * np.nan, h * np.nan)
        if self.hat is None:
            return found
        U = Z @ self.hat
        U *= np.sqrt(weights * variance)[:, None]
        leverage = np.minimum(np.einsum("ij,ij->i", U, U), 1)
        found = found._replace(U=U, leverage=leverage)
        distance = found.standardised**2 * leverage / (1 - leverage) / U.shape[1]
        return found._replace(distance=distance) if self.has_distance else found

    def of_all(self, rows: Rows) -> Floats:
        """(2, n): the leverages and the distances."""
        return np.hstack(rows.total(lambda batch: [np.array(self.of(batch)[-2:])]))

    def durbin_watson(self, rows: Rows) -> float:
        if self.weighting.observations > rows.count:  # the copies of a row have no order
            return np.nan
        found = rows.total(lambda batch: Neighbours.of(self.of(batch).residual), Neighbours.merge)
        return found.durbin_watson(centred=self.off_centre)
