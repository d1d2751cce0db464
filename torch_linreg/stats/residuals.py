"""What each row has to do with one target's fit: its residual, leverage and Cook's distance."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..rows.operator import Block
from ..rows.source import Rows
from ..rows.units import Units
from ..support.devices import autograd_on
from ..support.parallel import moved
from ..support.tensors import Batch, Floats, quietly, to_host, to_numpy
from .covariance import Windows
from .weights import Weighting

LEAST_VARIANCE = 1e-200  # a smaller one overflows, and cancels in Cook's distance anyway
ALONE = 1e-9  # from a leverage of 1, within which a row is fitted whatever its target


class Figures(NamedTuple):
    """These are the figures of some rows, on the host."""

    Z: Floats  # (n, p), in standard units
    h: Floats
    copies: Floats  # how many observations the row is. The rest are the figures of one.
    residual: Floats  # Pearson's, of about unit size
    standardised: Floats  # the same, with the part that the fit has taken put back
    U: Floats  # (n, rank), whitened and weighted; or (n, 0) if there is no leverage
    leverage: Floats
    distance: Floats


@dataclass(frozen=True)
class Residuals:
    """This gives the figures of any rows under one target's fit."""

    units: Units
    weighting: Weighting
    theta: Tensor  # (1, p)
    raw_residuals: Callable[[Batch, Tensor], tuple[Tensor, Tensor | None]]  # and variances
    scale: float  # of a residual of weight and variance 1
    hat: Floats | None  # (p, rank): a row's leverage is ‖z·hat‖² times its weight and variance
    has_distance: bool = True  # which is for costs whose slopes grow in proportion to the residuals
    is_off_centre: bool = False  # whether the cost leaves more rows on one side on purpose

    @autograd_on()
    @quietly
    def of(self, batch: Batch) -> Figures:
        batch = moved(batch, self.theta.device)
        block = Block(batch, self.units)
        predicted = block.matvec(self.theta)
        raw, own_variance = self.raw_residuals(batch, predicted)
        each = self.weighting.copies(batch)
        Z, *columns = to_host(block.Z, predicted, raw, each, batch.weigh(1 / each))
        h, r, copies, weights = (column[:, 0] for column in columns)
        variance: Floats | float = 1.0
        if own_variance is not None:
            variance = np.maximum(to_numpy(own_variance)[:, 0], LEAST_VARIANCE)
        residual = np.where(r == 0, 0, r * np.sqrt(weights / variance)) / self.scale
        unknown = h * np.nan
        if self.hat is None:
            return Figures(Z, h, copies, residual, residual, Z[:, :0], unknown, unknown)

        U = Z @ self.hat
        U *= np.sqrt(weights * variance)[:, None]
        leverage = np.minimum(np.einsum("ij,ij->i", U, U), 1)
        room = np.where(1 - leverage > ALONE, 1 - leverage, np.nan)
        standardised = residual / np.sqrt(room)
        distance = standardised**2 * leverage / room / U.shape[1] if self.has_distance else unknown
        return Figures(Z, h, copies, residual, standardised, U, leverage, distance)

    def influence(self, rows: Rows) -> Floats:
        """Return the leverages and the distances of all the rows, (2, n)."""
        return np.hstack(rows.total(lambda batch: [np.array(self.of(batch)[-2:])]))

    def durbin_watson(self, rows: Rows) -> float:
        if self.weighting.observations > rows.count:  # the copies of a row have no order
            return np.nan
        found = rows.total(lambda batch: Neighbours.of(self.of(batch).residual), Neighbours.merge)
        return found.durbin_watson(centred=self.is_off_centre)


class Neighbours(NamedTuple):
    """These sums tell how alike the residuals of neighbouring rows are."""

    rows: int
    total: float  # Σ r
    squares: float  # Σ r²
    windows: Windows

    @staticmethod
    def of(residuals: Floats, file: int = 0) -> "Neighbours":
        sums = float(residuals.sum()), float(residuals @ residuals)
        return Neighbours(len(residuals), *sums, Windows.of(residuals[:, None], 1, file))

    def merge(self, later: "Neighbours") -> "Neighbours":
        return Neighbours(
            self.rows + later.rows,
            self.total + later.total,
            self.squares + later.squares,
            self.windows.merge(later.windows),
        )

    def durbin_watson(self, centred: bool) -> float:
        """Return Σ (rᵢ₊₁ − rᵢ)² over the squares about zero, or about the mean."""
        products, (first, last) = self.windows.joined()  # Σ r² + Σ rᵢ rᵢ₊₁
        differences = 4 * self.squares - (2 * products + first**2 + last**2).item()
        spread = self.squares - self.total * self.total / self.rows if centred else self.squares
        return float(differences / spread) if spread > 0 else math.nan
