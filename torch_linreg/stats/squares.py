"""The variance of the residuals and coefficients of least squares, and the tests on it."""

import math
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.typing import NDArray

from ..rows.source import Rows
from ..solver.solution import Solution
from ..support.double_double import EPSILON
from ..support.tensors import Batch, Floats, quietly, to_floats, to_numpy
from .factored import Factored
from .intervals import CoefficientTable, Uncertainty
from .residuals import Residuals
from .sandwiches import Scores
from .sums import RowSums
from .variances import CLASSICAL, HC0, HC1, HC3, ErrorKind, Variances
from .weights import Weighting

EXACT_FIT = 1e-13  # a residual this small beside the target's spread is rounding


class OfSquares(Variances):
    sums: RowSums
    kinds = CLASSICAL, HC0, HC1, HC3

    def __init__(self, solution: Solution, rows: Rows, weighting: Weighting) -> None:
        self.y_scale = solution.units.y_scale
        super().__init__(RowSums(solution, rows), weighting)

    def _read_rows(self) -> None:
        _ = self.sums.squares
        if not self.penalised:
            _ = self.sums.gram, self.sums.polish

    @property
    def r2(self) -> Floats:
        return 1 - self.unexplained

    @property
    def measures(self) -> dict[str, Floats]:
        return {"root mean squared error": np.sqrt(self.sums.squares[0]) * self.y_scale}

    @property
    def why_no_intervals(self) -> str | None:
        return self.obstacle

    @cached_property
    def unexplained(self) -> Floats:
        """1 − R²; NaN for a target that does not vary."""
        residual, total = self.sums.squares
        return residual / np.where(total > 0, total, np.nan)

    @property
    def exact(self) -> NDArray[np.bool_]:
        residual, total = self.sums.squares
        # Large columns that cancel in the target leave their own rounding behind.
        units = self.units
        theta = self.sums.solution.theta.high
        spacing = units.lead(np.minimum(units.precision, EPSILON), 0.0)
        of_columns = np.abs(theta) @ (spacing * (1 + np.abs(units.origin)))
        rounding = EPSILON * np.abs(units.y_shift) / self.y_scale + of_columns
        return np.asarray(
            np.sqrt(residual) <= EXACT_FIT * np.sqrt(np.maximum(total, 0)) + rounding / 2
        )

    @property
    def target_sd(self) -> Floats:
        return np.asarray(np.sqrt(np.maximum(self.sums.squares[1], 0)) * self.y_scale)

    @property
    def adjusted_r2(self) -> Floats:
        return 1 - self.unexplained * (self.observations - self.units.intercept) / self._freedom

    @property
    def row_sd(self) -> Floats:
        """The residual standard deviation of a row of mean weight."""
        mean_square = self.sums.squares[0] * ~self.exact
        return np.asarray(np.sqrt(mean_square * self.observations / self._freedom) * self.y_scale)

    @property
    def residual_sd(self) -> Floats:
        return np.asarray(self.row_sd * self.weighting.mean**0.5)

    @property
    def _freedom(self) -> float:
        return math.nan if self.obstacle else self.degrees_of_freedom

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        if self.obstacle:
            return None
        root = to_numpy(self.sums.root) / self.scale[:, None] / self.observations**0.5
        root = np.pad(root, ((int(not self.units.intercept), 0), (0, 0)))
        return Uncertainty(root, self.row_sd, self.weighting.mean, self.degrees_of_freedom)

    @cached_property
    def stderr(self) -> Floats:
        if self.obstacle:
            return np.full((len(self.units.y_shift), len(self.scale)), np.nan)
        reach = to_numpy(self.sums.reported_root.norm(dim=1)) / self.observations**0.5
        return np.where(self.undetermined, np.nan, np.outer(self.row_sd, reach) / self.scale)

    def errors(self, kind: ErrorKind) -> Floats:
        if kind == CLASSICAL:
            return self.stderr
        return np.where(self.exact[:, None], self.stderr, super().errors(kind))

    @quietly
    def table(
        self, terms: list[str], estimate: Floats, kind: ErrorKind, level: float
    ) -> CoefficientTable:
        from scipy.special import fdtrc

        first = int(self.units.intercept)
        slopes = self.rank - first or math.nan
        if kind == CLASSICAL:
            f = np.maximum(1 / self.unexplained - 1, 0) * self._freedom / slopes
        else:
            tests = self.joint_tests(np.arange(first, len(terms)), estimate, kind)
            f = np.array([test.statistic for test in tests])
        f = np.where(self.exact, np.nan, f)
        table = super().table(terms, estimate, kind, level)
        return replace(table, f=f, f_p=fdtrc(slopes, self.freedom(kind), f))

    def _factor(self, kind: ErrorKind) -> list[Factored]:
        reported = to_numpy(self.sums.reported_root)
        lone = None
        if kind == CLASSICAL:
            inners = (self.row_sd / self.y_scale) ** 2 / self.observations
        else:
            found = self.sums.sandwich(self.weighting, by_leverage=kind == HC3)
            inners, lone = map(to_numpy, found)
        pairs = zip(inners, self.exact, strict=True)
        return [Factored(reported, inner * (not exact), lone=lone) for inner, exact in pairs]

    def row_scores(self) -> Scores:
        def of(batch: Batch) -> Floats:
            Z = np.asarray(self.units.standardised(batch))
            miss, _ = self._misses(0, batch, Z @ self.sums.solution.theta.high[0])
            return np.asarray(Z * to_numpy(batch.weigh(torch.from_numpy(miss[:, None]))))

        return Scores(of, to_numpy(self.sums.root) / self.sums.rows.total_weight)

    def residuals(self, at: int) -> Residuals:
        weight = self.sums.rows.total_weight
        theta = self.sums.solution.theta.high[at]
        squares = math.nan if self.exact[at] else self.sums.squares[0][at] * weight
        scale = math.sqrt(
            squares / (self.observations if self.obstacle else self.degrees_of_freedom)
        )
        hat = None if self.penalised else to_numpy(self.sums.root) / weight**0.5
        misses = partial(self._misses, at)
        return Residuals(self.units, self.weighting, theta, misses, scale, hat, has_distance=True)

    def of_each_target(self) -> list[Residuals | None]:
        self.sums.require_unchanged()
        return super().of_each_target()

    def _misses(self, at: int, batch: Batch, h: Floats) -> tuple[Floats, float]:
        return (to_floats(batch.y[:, at]) - self.units.y_shift[at]) / self.y_scale[at] - h, 1.0

    @property
    @quietly
    def log_likelihood(self) -> Floats:
        """Of normal errors, whose variance is in inverse proportion to their weight."""
        if not self.has_likelihood:
            return np.full(len(self.y_scale), np.nan)
        log_weights = self.log_weights if self.weighting.meaning == "precision" else 0.0
        variance = np.where(self.exact, np.nan, self.sums.squares[0]) * self.weighting.mean
        each = np.log(2 * math.pi * variance) + 2 * np.log(self.y_scale) + 1
        return np.asarray((log_weights - self.observations * each) / 2)

    @cached_property
    def log_weights(self) -> float:
        """Σ log v."""

        def of(batch: Batch) -> float:
            return 0.0 if batch.weights is None else float(batch.weights.log().sum())

        rows = self.sums.rows
        return rows.total(of) + self.count * math.log(rows.weight_unit)
