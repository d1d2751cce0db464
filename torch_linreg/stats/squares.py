"""The variance of the residuals and coefficients of least squares, and the tests on it."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..rows.source import Rows
from ..solver.solution import Solution
from ..support.tensors import Floats, to_numpy
from .intervals import CoefficientTable, Uncertainty
from .sums import RowSums
from .variances import Robust, Variances

EXACT_FIT = 1e-13  # a residual this small beside the target's spread is rounding
SPACING = 2.0**-52


class OfSquares(Variances):
    sums: RowSums
    robust_kinds = "HC0", "HC1", "HC3"

    def __init__(self, solution: Solution, rows: Rows) -> None:
        self.y_scale = solution.units.y_scale
        self._robust_errors: dict[Robust, tuple[Floats, Floats]] = {}
        super().__init__(RowSums(solution, rows))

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
        """For each target, whether the residuals are nothing but rounding."""
        residual, total = self.sums.squares
        # Large columns that cancel in the target leave their own rounding behind.
        units, theta = self.units, self.sums.solution.theta.high
        spacing = units.lead(np.minimum(units.precision, SPACING), 0.0)
        of_columns = np.abs(theta) @ (spacing * (1 + np.abs(units.origin)))
        rounding = SPACING * np.abs(units.y_shift) / self.y_scale + of_columns
        return np.asarray(
            np.sqrt(residual) <= EXACT_FIT * np.sqrt(np.maximum(total, 0)) + rounding / 2
        )

    @property
    def target_sd(self) -> Floats:
        return np.asarray(np.sqrt(np.maximum(self.sums.squares[1], 0)) * self.y_scale)

    @property
    def adjusted_r2(self) -> Floats:
        return 1 - self.unexplained * (self.count - self.units.intercept) / self._freedom

    @property
    def row_sd(self) -> Floats:
        """The residual standard deviation of a row of mean weight."""
        mean_square = self.sums.squares[0] * ~self.exact
        return np.asarray(np.sqrt(mean_square * self.count / self._freedom) * self.y_scale)

    @property
    def residual_sd(self) -> Floats:
        return np.asarray(self.row_sd * self.mean_weight**0.5)

    @property
    def _freedom(self) -> float:
        return math.nan if self.obstacle else self.degrees_of_freedom

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        if self.obstacle:
            return None
        root = to_numpy(self.sums.root) / self.scale[:, None] / self.count**0.5
        root = np.pad(root, ((int(not self.units.intercept), 0), (0, 0)))
        return Uncertainty(root, self.row_sd, self.mean_weight, self.degrees_of_freedom)

    @cached_property
    def stderr(self) -> Floats:
        if self.obstacle:
            return np.full((len(self.units.y_shift), len(self.scale)), np.nan)
        reach = to_numpy(self.sums.reported_root.norm(dim=1)) / self.count**0.5
        return np.where(self.undetermined, np.nan, np.outer(self.row_sd, reach) / self.scale)

    def errors(self, robust: Robust) -> Floats:
        return self._robust(robust)[0] if robust else self.stderr

    def table(
        self, terms: list[str], estimate: Floats, robust: Robust, level: float
    ) -> CoefficientTable:
        from scipy.special import fdtrc

        self.require_kind(robust)
        slopes = self.rank - self.units.intercept or math.nan
        with np.errstate(divide="ignore", invalid="ignore"):
            stderr, explained = self.stderr, (1 / self.unexplained - 1) * self._freedom
            if robust and not self.obstacle:
                stderr, explained = self._robust(robust)
            t = np.where(self.exact[:, None], np.nan, estimate / stderr)
            f = np.where(self.exact, np.nan, np.maximum(explained, 0) / slopes)
        table = CoefficientTable.of(terms, estimate, stderr, t, self._freedom, level)
        return replace(table, f=f, f_p=fdtrc(slopes, self._freedom, f))

    def _robust(self, kind: Robust) -> tuple[Floats, Floats]:
        if kind == "HC1":  # HC0 with a correction, and so no pass of its own
            stderr, wald = self._robust("HC0")
            correction = self.count / self._freedom
            return stderr * correction**0.5, wald / correction
        if kind not in self._robust_errors:
            self._robust_errors[kind] = self._by_sandwich(kind)
        return self._robust_errors[kind]

    def _by_sandwich(self, kind: Robust) -> tuple[Floats, Floats]:
        """Standard errors that allow unequal variances, and Wald's statistic for the slopes."""
        (effects, meat, lone), root = self.sums.sandwich(kind == "HC3"), self.sums.reported_root
        variance = ((root @ meat) * root).sum(dim=2).clamp(min=0)
        rests_on_one_row = ((root @ lone) * root).sum(dim=1) > 1e-12 * root.square().sum(1)
        stderr = to_numpy(variance.sqrt().masked_fill(rests_on_one_row, math.nan))

        first = int(self.units.intercept)  # the other whitened coordinates are the slopes'
        sizes, directions = torch.linalg.eigh(meat[:, first:, first:])
        wald = ((effects[:, None, first:] @ directions)[:, 0].square() / sizes).sum(dim=1)
        singular = (sizes <= 1e-12 * sizes[:, -1:]).any(dim=1) | rests_on_one_row.any()
        stderr = np.where(self.undetermined, np.nan, stderr * self.y_scale[:, None] / self.scale)
        return stderr * ~self.exact[:, None], to_numpy(wald.masked_fill(singular, math.nan))
