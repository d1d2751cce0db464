"""The covariance of one target's coefficients, in the form that loses fewest digits."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..support.tensors import Floats

FLAT = 1e-12  # of the largest variance


@dataclass(frozen=True)
class Factored:
    """(classes ⊗ reported) inner (classes ⊗ reported)ᵀ, in standard units."""

    reported: Floats  # (p, rank), from whitened coefficients to the user's
    inner: Floats  # (k·rank, k·rank), or one number for that multiple of the identity
    classes: Floats = field(default_factory=lambda: np.ones((1, 1)))  # (m, k): the outputs shown
    lone: Floats | None = None  # (rank, rank), spanning the rows whose residuals say nothing
    floor: float = 0.0  # a whitened variance up to this is rounding

    def variances(self) -> Floats:
        """(m, p), and NaN where there is none."""
        each = [np.kron(weights, self.reported) for weights in self.classes]
        found = np.array([(np.dot(rows, self.inner) * rows).sum(axis=1) for rows in each])
        known = found > self.floor * np.square(self.reported).sum(axis=1)
        return np.where(known & ~self._rest_on_one_row(self.reported), found, np.nan)

    def matrix(self) -> Floats:
        return self._between(self.reported)

    def wald(self, contrasts: Floats, estimates: Floats) -> float:
        """The statistic for q independent combinations (q, p) of the estimates (m, p) being 0."""
        rows = contrasts @ self.reported
        values = contrasts @ estimates.T
        if not np.ndim(self.inner):  # the same in all directions, so no axes are needed
            effects = np.linalg.solve(np.transpose(np.linalg.qr(rows.T, mode="r")), values)
            return float(np.square(effects).sum() / self.inner) if self.inner > 0 else math.nan
        axes, triangle = np.linalg.qr(rows.T)
        covariance = self._between(axes.T)
        if not np.isfinite(covariance).all() or self._rest_on_one_row(axes.T).any():
            return math.nan
        effects = np.linalg.solve(triangle.T, values).T.ravel()
        sizes, directions = np.linalg.eigh(covariance)
        if sizes[0] <= max(FLAT * sizes[-1], self.floor):
            return math.nan
        return float(((effects @ directions) ** 2 / sizes).sum())

    def _between(self, rows: Floats) -> Floats:
        whole = np.kron(self.classes, rows)
        return np.asarray(np.dot(whole, self.inner) @ whole.T)

    def _rest_on_one_row(self, rows: Floats) -> NDArray[np.bool_]:
        shares = 0 * rows if self.lone is None else rows @ self.lone
        return np.asarray((shares * rows).sum(axis=1) > FLAT * np.square(rows).sum(axis=1))
