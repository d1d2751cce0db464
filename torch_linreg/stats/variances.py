"""The variance of a fit's residuals and coefficients, and the tests that rest on it."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..rows.source import Rows, at_hand
from ..solver.solution import Solution
from ..support.native import beside
from ..support.tensors import Floats, to_numpy
from .dependencies import Dependencies, find_dependencies
from .intervals import CoefficientTable, Uncertainty, t_quantile
from .sums import RowSums

Robust: TypeAlias = Literal["HC1", "HC3"] | None

EXACT_FIT = 1e-13  # a residual this small beside the target's spread is rounding
QUICK_ROBUST = 1e10  # rows × columns² × targets: a second or two


class Variances:
    """Arrays here are in the user's units, with a first axis of targets, and NaN for no meaning."""

    def __init__(self, solution: Solution, rows: Rows, shared: bool) -> None:
        self.sums, self.units = RowSums(solution, rows), solution.units
        self.converged = solution.evidence.status == "converged"
        self.penalised = bool(solution.penalty)
        self.dependent = solution.coordinates.dependent
        self.count, self.rank = rows.count, solution.coordinates.P.shape[1]
        self.degrees_of_freedom = self.count - self.rank
        self.mean_weight = rows.total_weight / rows.count * rows.weight_unit
        self.y_scale = self.units.y_scale
        self.scale = self.units.lead(self.units.scale, 1.0)
        work = self.count * len(self.scale) ** 2 * len(self.y_scale)
        self._robust_is_quick = not shared and at_hand(rows) and work <= QUICK_ROBUST
        self._robust_errors: dict[Robust, tuple[Floats, Floats]] = {}
        if shared:  # all ranks must take part in a pass, and only one may ask later
            self._read_rows()

    def _read_rows(self) -> None:
        """Take now all that the classical statistics will need from the rows."""
        _ = self.sums.squares
        if not self.penalised:
            _ = self.sums.gram, self.sums.polish

    def __getstate__(self) -> dict[str, Any]:
        """The rows are left behind, so they are read first, if they are still there to read."""
        with suppress(InputError):
            self._read_rows()
            if self._robust_is_quick and not self.obstacle:
                self._robust("HC1")
                self._robust("HC3")
        return vars(self)

    @property
    def obstacle(self) -> str | None:
        """Why there are no standard errors, tests or intervals, if there are none."""
        if not self.converged:
            return "the fit has not converged"
        if self.penalised:
            return "a penalty biases the coefficients"
        if self.degrees_of_freedom < 1:
            return "there are no more rows than coefficients, so no degrees of freedom are left"
        return None

    @cached_property
    def unexplained(self) -> Floats:
        """1 − R²; NaN for a target that does not vary."""
        residual, total = self.sums.squares
        return residual / np.where(total > 0, total, np.nan)

    @property
    def exact(self) -> NDArray[np.bool_]:
        """For each target, whether the residuals are nothing but rounding."""
        residual, total = self.sums.squares
        rounding = 2.0**-52 * np.abs(self.units.y_shift) / self.y_scale
        return np.asarray(
            np.sqrt(residual) <= EXACT_FIT * np.sqrt(np.maximum(total, 0)) + rounding / 2
        )

    @property
    def target_sd(self) -> Floats:
        return np.asarray(np.sqrt(np.maximum(self.sums.squares[1], 0)) * self.y_scale)

    @property
    def deviations(self) -> Floats:
        """The standard deviation of each column."""
        means = self.sums.moments.means[: len(self.scale)]
        variance = np.maximum(to_numpy(self.sums.gram.diagonal()) - means**2, 0)
        return np.asarray(np.sqrt(variance) * self.scale)[self.units.intercept :]

    @property
    def spreads(self) -> Floats:
        """The same about the centre of the fit, which is 0 without an intercept."""
        spreads = np.sqrt(to_numpy(self.sums.gram.diagonal())) * self.scale
        return np.asarray(spreads)[self.units.intercept :]

    @property
    def adjusted_r2(self) -> Floats:
        return 1 - self.unexplained * (self.count - self.units.intercept) / self._freedom

    @property
    def row_sd(self) -> Floats:
        """The residual standard deviation of a row of mean weight."""
        mean_square = self.sums.squares[0]
        return np.asarray(np.sqrt(mean_square * self.count / self._freedom) * self.y_scale)

    @property
    def residual_sd(self) -> Floats:
        return np.asarray(self.row_sd * self.mean_weight**0.5)

    @property
    def _freedom(self) -> float:
        return math.nan if self.obstacle else self.degrees_of_freedom

    @cached_property
    def condition_number(self) -> float:
        """Of the weighted matrix as given, with its column of ones."""
        if self.penalised or self.dependent.any():
            return math.nan
        scale = beside(self.scale, self.sums.P)
        to_given = torch.diag(scale)  # (1, x) = z · to_given
        if self.units.intercept:
            to_given[0, 1:] = beside(self.units.shift, scale)
        size, root = to_given.abs().max(), self.sums.reported_root / scale[:, None]
        to_given, root_size = to_given / size, root.abs().max()  # squares must not overflow
        largest = torch.linalg.eigvalsh(to_given.T @ self.sums.gram @ to_given)[-1]
        inverse_smallest = torch.linalg.eigvalsh((root / root_size) @ (root / root_size).T)[-1]
        return float((largest * inverse_smallest).sqrt() * size * root_size)

    @cached_property
    def vif(self) -> Floats:
        first = int(self.units.intercept)
        if self.penalised:
            return np.full(len(self.scale) - first, np.nan)
        variance = self.sums.gram.diagonal() - first * self.sums.gram[0].square()
        inflation = to_numpy(variance * self.sums.root.square().sum(dim=1))
        return np.where(self.dependent, np.nan, inflation)[first:]

    @cached_property
    def uncertainty(self) -> Uncertainty | None:
        if self.obstacle:
            return None
        root = to_numpy(self.sums.root) / self.scale[:, None] / self.count**0.5
        root = np.pad(root, ((int(not self.units.intercept), 0), (0, 0)))
        return Uncertainty(root, self.row_sd, self.mean_weight, self.degrees_of_freedom)

    @cached_property
    def dependencies(self) -> Dependencies:
        return find_dependencies(self.sums.solution, self.count)

    @cached_property
    def undetermined(self) -> NDArray[np.bool_]:
        """The dependent columns, and the intercept too if their dependency involves a constant."""
        terms = self.dependent.copy()
        if self.units.intercept:
            unprinted = replace(self.dependencies, slack=4 * self.dependencies.drift)
            terms[0] = unprinted.broken(-self.units.shift[None])[0]
        return terms

    @cached_property
    def stderr(self) -> Floats:
        if self.obstacle:
            return np.full((len(self.units.y_shift), len(self.scale)), np.nan)
        reach = to_numpy(self.sums.reported_root.norm(dim=1)) / self.count**0.5
        return np.where(self.undetermined, np.nan, np.outer(self.row_sd, reach) / self.scale)

    def table(
        self, terms: list[str], estimate: Floats, robust: Robust, level: float
    ) -> CoefficientTable:
        from scipy.special import fdtrc, stdtr

        if robust not in (None, "HC1", "HC3"):
            raise InputError(f"Unknown robust errors {robust!r}. Use 'HC1', 'HC3' or None.")
        slopes = self.rank - self.units.intercept or math.nan
        with np.errstate(divide="ignore", invalid="ignore"):
            stderr, explained = self.stderr, (1 / self.unexplained - 1) * self._freedom
            if robust and not self.obstacle:
                stderr, explained = self._robust(robust)
            t = np.where(self.exact[:, None], np.nan, estimate / stderr)
            f = np.where(self.exact, np.nan, np.maximum(explained, 0) / slopes)
        margin = t_quantile(level, self._freedom) * stderr
        p, f_p = 2 * stdtr(self._freedom, -np.abs(t)), fdtrc(slopes, self._freedom, f)
        lower, upper = estimate - margin, estimate + margin
        return CoefficientTable(terms, estimate, stderr, t, p, lower, upper, f, f_p)

    def _robust(self, kind: Robust) -> tuple[Floats, Floats]:
        if kind not in self._robust_errors:
            self._robust_errors[kind] = self._by_sandwich(kind)
        return self._robust_errors[kind]

    def _by_sandwich(self, kind: Robust) -> tuple[Floats, Floats]:
        """Standard errors that allow unequal variances, and Wald's statistic for the slopes."""
        (effects, meat, lone), root = self.sums.sandwich(kind == "HC3"), self.sums.reported_root
        meat = meat * (self.count / self._freedom if kind == "HC1" else 1)
        variance = ((root @ meat) * root).sum(dim=2).clamp(min=0)
        rests_on_one_row = ((root @ lone) * root).sum(dim=1) > 1e-12 * root.square().sum(1)
        stderr = to_numpy(variance.sqrt().masked_fill(rests_on_one_row, math.nan))

        first = int(self.units.intercept)  # the other whitened coordinates are the slopes'
        sizes, directions = torch.linalg.eigh(meat[:, first:, first:])
        wald = ((effects[:, None, first:] @ directions)[:, 0].square() / sizes).sum(dim=1)
        singular = (sizes <= 1e-12 * sizes[:, -1:]).any(dim=1) | rests_on_one_row.any()
        stderr = np.where(self.undetermined, np.nan, stderr * self.y_scale[:, None] / self.scale)
        return stderr, to_numpy(wald.masked_fill(singular, math.nan))
