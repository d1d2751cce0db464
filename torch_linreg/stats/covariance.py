"""The covariance of one target's whitened coefficients, for costs other than squares."""

import math
from collections.abc import Callable
from functools import cached_property
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from ..costs import Huber, Likelihood, Quantile
from ..rows.order import quantiles
from ..solver.derivatives import derivatives, totals_of
from ..solver.newton.reading import Reader, Reading
from ..support.tensors import Batch, Floats, Native, beside, in_torch, native, on_host
from .weights import Weighting

NORMAL = NormalDist()
STEADY = 1.5  # times: how far a curvature may be from its mean over a standard error
SINGULAR = 1e-14  # of the largest curvature
ON_THE_LINE = 1e-9  # of the target's spread


class Covariance:
    """Each is NaN where the cost has no curvature to measure it by."""

    def __init__(self, reader: Reader, theta: Floats, weighting: Weighting) -> None:
        self.weighting = weighting
        self.reader = reader
        self.theta = theta
        self.cost = reader.target.cost
        self.rows = reader.rows
        self.totals = totals_of(reader.target.cost)
        if isinstance(self.cost, Quantile):
            self._balance = self._pulls_on_line(self.cost.q)

    @cached_property
    def at_minimum(self) -> Reading:
        return self.reader.read(self.totals, self.theta, curved=True)

    def usual(self) -> Floats:
        match self.cost:
            case Likelihood():
                return self._bread / (self.rows.total_weight * self.weighting.unit)
            case Huber():
                return self._hubers()
            case Quantile(q):  # as if the residuals had one density at zero, whatever the row
                return self._unit_bread @ self._meat @ self._unit_bread / self._density(q) ** 2
        return self.sandwich()

    def sandwich(self) -> Floats:
        """H⁻¹ (Σ g gᵀ) H⁻¹ for the rows' gradients g, which assumes nothing of their spread."""
        if isinstance(self.cost, Quantile):
            return self.robust_bread @ self._meat @ self.robust_bread
        found = self.at_minimum
        rounding = 1e-12 * found.curvature * np.abs(self.theta).max()
        if np.linalg.norm(self.reader.whiten(found.gradient)) > 1e-7 * found.slope + rounding:
            return self._bread * math.nan  # the minimum is at a kink
        covariance = self._bread @ self._meat @ self._bread
        return covariance * (math.nan if self._bends_otherwise(covariance) else 1)

    def slopes(self, batch: Batch, h: Tensor) -> Tensor:
        """Of each row's weighted cost, (n, k)."""
        y = self.reader.target.of(batch)
        if not isinstance(self.cost, Quantile):
            return batch.weigh(derivatives(self.totals, h, y)[1])
        Z = in_torch(self.reader.units.standardised(batch))
        on_line = self._on_line(y - h)
        above = torch.where(on_line, Z @ beside(self._balance, Z), y - h) > 0
        return batch.weigh((~above).double() - self.cost.q)

    @cached_property
    def robust_bread(self) -> Floats:
        """For a quantile it is Powell's: each residual's density at zero is its curvature."""
        if not isinstance(self.cost, Quantile):
            return self._bread
        if math.isnan(width := self._bandwidth(self.cost.q)):
            return self._unit_bread * math.nan

        def densities(batch: Batch, h: Tensor) -> Tensor:
            return batch.weigh(_kernel(self.reader.target.of(batch) - h, width))[..., None]

        return _inverse(self._products(densities))

    @cached_property
    def _meat(self) -> Floats:
        def squared_slopes(batch: Batch, h: Tensor) -> Tensor:
            slope = self.slopes(batch, h)
            return slope[:, :, None] * (slope / self.weighting.copies(batch))[:, None]

        return self._products(squared_slopes) / self.rows.total_weight

    def _bends_otherwise(self, covariance: Floats) -> bool:
        """Whether the slope turns by other than the Hessian says, over a standard error each way.

        A fit pulls a few rows into a narrow bend. Their curvature is then no guide to its errors.
        """
        if isinstance(self.cost, Likelihood) or not np.isfinite(covariance).all():
            return False
        variances, axes = np.linalg.eigh(covariance)
        step = axes @ np.sqrt(variances.clip(0) / len(variances))
        move = self.reader.unwhiten(step.reshape(len(self.theta), -1))
        ahead, behind = (
            self.reader.read(self.totals, self.theta + sign * move, curved=False).gradient
            for sign in (1, -1)
        )
        promised = step @ np.asarray(self.at_minimum.hessian) @ step
        found = ((ahead - behind) * move).sum() / 2
        return bool(found < promised / STEADY or found > promised * STEADY)

    @cached_property
    def _bread(self) -> Floats:
        hessian = np.asarray(self.at_minimum.hessian)
        flat = self.reader.target.flat
        held = np.kron(flat @ flat.T, np.eye(len(hessian) // len(flat))) * hessian.diagonal().mean()
        return _inverse(hessian + held)

    @cached_property
    def _unit_bread(self) -> Floats:
        return _inverse(self._products(lambda batch, h: batch.weigh(torch.ones_like(h))[..., None]))

    def _hubers(self) -> Floats:
        """Huber's first form (Robust Statistics, 1981), with his correction for few rows."""
        inside = self.at_minimum.curvature
        count = self.weighting.observations
        rank = len(self._unit_bread)
        exact = self.at_minimum.slope < 1e-11 * self.reader.target.spread
        if exact or inside < min(0.5, 2 * rank / count):  # or δ is all but a kink
            return self._unit_bread * math.nan
        correction = 1 + rank / count * (1 - inside) / inside
        return (
            self._unit_bread * (correction * self.at_minimum.slope / inside) ** 2 / (count - rank)
        )

    def _on_line(self, residuals: Tensor) -> Tensor:
        return residuals.abs() <= ON_THE_LINE * self.reader.target.spread

    def _pulls_on_line(self, q: float) -> Floats:
        """A row on the line counts on the side to which it pulls, as it holds the others still."""
        reader = self.reader

        def pulls(batch: Batch, Z: Native, h: Tensor) -> tuple[Native, Native]:
            r = reader.target.of(batch) - h
            U = in_torch(Z) @ reader.coordinates.P
            on_line = self._on_line(r)
            V = batch.weigh(U)
            return (V * on_line).T @ U, V.T @ ((q - (r < 0).double()) * ~on_line)

        together, others = map(on_host, reader.total(self.theta, pulls))
        return np.asarray(-reader.P @ np.linalg.pinv(together, hermitian=True) @ others)

    def _density(self, q: float) -> float:
        width = self._bandwidth(q)

        def total(batch: Batch) -> Tensor:
            return batch.weigh(_kernel(self.reader.residuals(self.theta, batch), width)).sum()

        return float(self.rows.total(total)) / self.rows.total_weight or math.nan

    def _bandwidth(self, q: float) -> float:
        """Hall and Sheather's. NaN if most residuals are zero."""
        rows = self.rows
        reader = self.reader
        count = self.weighting.observations
        z = NORMAL.inv_cdf(q)
        span = (
            NORMAL.inv_cdf(0.975) ** 2 * 1.5 * NORMAL.pdf(z) ** 2 / (2 * z * z + 1) / count
        ) ** (1 / 3)
        span = span if span < min(q, 1 - q) else min(q, 1 - q) / 2

        def residuals(batch: Batch) -> Tensor:
            return reader.residuals(self.theta, batch)

        place, part = np.divmod(np.array([0.25, 0.75]) * (count - 1), 1)
        shares = (np.r_[place, place + 1] + 0.5) / count
        below, above = quantiles(rows, residuals, shares.tolist()).reshape(2, 2)
        lower, upper = below + part * (above - below)
        deviation = rows.sums().deviations[rows.schema.columns :][reader.target.columns].item()
        in_deviations = NORMAL.inv_cdf(q + span) - NORMAL.inv_cdf(q - span)
        width = min(deviation, (upper - lower) / 1.34) * in_deviations
        return float(width) if width > ON_THE_LINE * reader.target.spread else math.nan

    def _products(self, of: Callable[[Batch, Tensor], Tensor]) -> Floats:
        """The mean of c u uᵀ over the whitened rows u, for each row's weighted c (n, k, k)."""
        reader = self.reader
        total = reader.total(
            self.theta, lambda batch, Z, h: reader.products(Z, native(of(batch, h)))
        )
        return reader.whitened(on_host(total)) / self.rows.total_weight


def _kernel(residuals: Tensor, width: float) -> Tensor:
    """Epanechnikov's."""
    return 0.75 * (1 - (residuals / width) ** 2).clamp(min=0) / width


def _inverse(hessian: Floats) -> Floats:
    sizes, axes = np.linalg.eigh(hessian)
    return np.asarray(axes / np.where(sizes > SINGULAR * sizes[-1], sizes, np.nan) @ axes.T)
