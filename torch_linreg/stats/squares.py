"""The statistics of least squares, most of which come from the condensed rows."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..costs import half_square
from ..rows.operator import Block
from ..rows.units import Scaling
from ..solver.preconditioners import Factor
from ..solver.stopping import lengths
from ..support.double_double import EPSILON
from ..support.limits import LIMITS
from ..support.tensors import Batch, Floats, in_torch, quietly, to_device, to_numpy
from .covariance import CLASSICAL, HC0, HC1, HC3, Covariance, ErrorKind
from .intervals import CoefficientTable, Uncertainty
from .residuals import Residuals
from .statistics import Slopes, Statistics

EXACT_FIT = 1e-13  # a residual this small beside the target's spread is rounding


class SquaresStatistics(Statistics):
    kinds = CLASSICAL, HC0, HC1, HC3

    @property
    def _y(self) -> Scaling:
        return self.solution.y

    @property
    def _wants_last_digits(self) -> bool:
        return self.count * self.units.size * self._y.size <= LIMITS.small_problem

    @cached_property
    def factor(self) -> Factor:
        return replace(cast(Factor, self.solution.preconditioner), rotates_rows=True)

    @property
    def _needs_exact_sums(self) -> bool:
        return super()._needs_exact_sums or self.solution.evidence.compensated

    def _totals(self, batch: Batch, h: Tensor) -> Tensor:
        return batch.weigh(half_square(h, in_torch(self._y.rounded(batch.y)))).sum(dim=0)

    # The sizes of the residuals, in standard units unless they say otherwise

    @cached_property
    def mean_square(self) -> Floats:
        return np.maximum(2 * self.solution.cost, 0)

    @cached_property
    def total_square(self) -> Floats:
        """Return the target's mean square: about its mean, if there is an intercept."""

        def of(batch: Batch) -> Tensor:
            t = in_torch(self._y.rounded(batch.y))
            return batch.weigh(torch.stack([t, t * t])).sum(dim=1)

        if moments := self.solution.moments:
            mean = moments.means[self.units.size :]
            squares = moments.squares
        else:  # reading y is far quicker than condensing X
            mean, squares = to_numpy(self.operator().rows.total(of)) / self.rows.total_weight
        return np.maximum(squares - mean**2 if self.units.intercept else squares, 0)

    @property
    def r2(self) -> Floats:
        return 1 - self._unexplained

    @property
    def _unexplained(self) -> Floats:
        return self.mean_square / np.where(self.total_square > 0, self.total_square, np.nan)

    @property
    def adjusted_r2(self) -> Floats:
        rows = self.weighting.observations - self.units.intercept
        return 1 - self._unexplained * rows / self._freedom

    @property
    def measures(self) -> dict[str, Floats]:
        return {"root mean squared error": np.sqrt(self.mean_square) * self._y.scale}

    @cached_property
    def exact(self) -> NDArray[np.bool_]:
        """Mark the targets whose residuals are nothing but rounding."""
        # Large columns that cancel in the target leave their own rounding behind.
        units = self.units
        spacing = units.lead(np.minimum(units.precision, EPSILON), 0.0)
        of_columns = np.abs(self.solution.theta.high) @ (spacing * (1 + np.abs(units.origin)))
        rounding = EPSILON * np.abs(self._y.shift) / self._y.scale + of_columns
        allowed = EXACT_FIT * np.sqrt(self.total_square) + rounding / 2
        return np.asarray(np.sqrt(self.mean_square) <= allowed)

    @property
    def target_sd(self) -> Floats:
        """Return the target's spread, in the user's units."""
        return np.asarray(np.sqrt(self.total_square) * self._y.scale)

    @property
    def row_sd(self) -> Floats:
        """Return the residual standard deviation of a row of mean weight, in the user's units."""
        variance = self._variance_of_mean * self.weighting.observations
        return np.asarray(np.sqrt(variance) * self._y.scale)

    @property
    def _variance_of_mean(self) -> Floats:
        return np.where(self.exact, 0.0, self.mean_square) / self._freedom

    @property
    def _freedom(self) -> float:
        return math.nan if self.obstacle else self.degrees_of_freedom

    @cached_property
    @quietly
    def log_likelihood(self) -> Floats:
        """Return that of normal errors, whose variance is in inverse proportion to their weight."""
        weighting = self.weighting
        if not self.has_likelihood:
            return np.full(self._y.size, np.nan)
        variance = np.where(self.exact, np.nan, self.mean_square) * weighting.mean
        each = np.log(2 * math.pi * variance) + 2 * np.log(self._y.scale) + 1
        log_weights = weighting.log_total if weighting.meaning == "precision" else 0.0
        if log_weights is None:
            log_weights = self.count * math.log(self.rows.weight_unit)
            log_weights += float(self.rows.total(lambda batch: batch.weights_or_ones.log().sum()))
        return np.asarray((log_weights - weighting.observations * each) / 2)

    # Errors and tests

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        if self.obstacle:
            return None
        root = self.root / self.scale[:, None] / self.weighting.observations**0.5
        if not self.units.intercept:
            root = np.pad(root, ((1, 0), (0, 0)))
        return Uncertainty(root, self.row_sd, self.weighting.mean, self.degrees_of_freedom)

    def _estimate(self, kind: ErrorKind) -> list[Covariance]:
        inners: Any = self._variance_of_mean
        lone = None
        if kind != CLASSICAL:
            inners = self.sandwiches(*self._slopes_and_bread(), by_leverage=kind == HC3)
            lone = inners.pop() if kind == HC3 else None
        pairs = zip(inners, self.exact, strict=True)
        return [
            Covariance(self.reported_root, 0 * inner if exact else inner, lone=lone)
            for inner, exact in pairs
        ]

    def _slopes_and_bread(self) -> tuple[Slopes, Floats]:
        """The whitened Hessian is the identity, but for the correction."""
        theta = self.theta
        low = to_device(self.solution.theta.low, theta.device)

        def slopes(block: Block) -> Iterable[Tensor]:
            return block.batch.weigh(block.residuals(theta, self._y, low)).T[..., None]

        if self.correction is None:
            return slopes, np.eye(self.solution.rank.size)
        return slopes, to_numpy(self.correction)

    def errors(self, kind: ErrorKind) -> Floats:
        """Those of an exact fit are 0, of whatever kind."""
        if self.obstacle:
            return super().errors(kind)
        reach = lengths(self.reported_root) / self.weighting.observations**0.5
        usual = np.where(self.undetermined, np.nan, np.outer(self.row_sd, reach) / self.scale)
        if kind == CLASSICAL:
            return usual
        return np.where(self.exact[:, None], usual, super().errors(kind))

    @quietly
    def table(
        self, terms: list[str], estimate: Floats, kind: ErrorKind, level: float
    ) -> CoefficientTable:
        from scipy.special import fdtrc

        first = int(self.units.intercept)
        slopes = self.solution.rank.size - first or math.nan
        if kind == CLASSICAL:
            f = np.maximum(1 / self._unexplained - 1, 0) * self._freedom / slopes
        else:
            tests = self.joint_tests(np.arange(first, len(terms)), estimate, kind)
            f = np.array([test.statistic for test in tests])
        f = np.where(self.exact, np.nan, f)
        table = super().table(terms, estimate, kind, level)
        return replace(table, f=f, f_p=fdtrc(slopes, self.freedom(kind), f))

    def residuals(self, at: int = 0) -> Residuals:
        weight = self.rows.total_weight
        y = Scaling(False, self._y.shift[[at]], self._y.scale[[at]])
        freedom = self.weighting.observations if self.obstacle else self.degrees_of_freedom
        scale = math.nan if self.exact[at] else math.sqrt(self.mean_square[at] * weight / freedom)

        def raw_residuals(batch: Batch, h: Tensor) -> tuple[Tensor, Tensor | None]:
            return in_torch(y.rounded(batch.y[:, at, None])) - h, None

        hat = self.root / weight**0.5 if self.has_factor else None
        return Residuals(
            self.units, self.weighting, self.theta[at, None], raw_residuals, scale, hat
        )
