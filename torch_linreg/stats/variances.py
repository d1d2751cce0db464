"""What a fit says of its columns under any cost, and what each cost must add to that."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import InputError
from ..rows.source import at_hand
from ..support.native import beside
from ..support.tensors import Floats, to_numpy
from .columns import ColumnSums
from .dependencies import Dependencies, find_dependencies
from .intervals import CoefficientTable, Uncertainty

Robust: TypeAlias = Literal["HC0", "HC1", "HC3"] | None

QUICK_ROBUST = 1e10  # rows × columns² × targets: a second or two


class Variances(ABC):
    """Arrays here are in the user's units, with a first axis of targets, and NaN for no meaning."""

    robust_kinds: tuple[Robust, ...] = "HC0", "HC1"
    is_normal = False  # whether the tests are by z, and not by t
    has_reference = False  # whether the first output is a class that the others are measured from

    def __init__(self, sums: ColumnSums) -> None:
        solution, rows = sums.solution, sums.rows
        self.sums, self.units = sums, solution.units
        self.converged = solution.evidence.status == "converged"
        self.penalised = bool(solution.penalty)
        self.dependent = solution.coordinates.dependent
        self.count, self.rank = rows.count, solution.coordinates.P.shape[1]
        self.degrees_of_freedom = self.count - self.rank
        self.mean_weight = rows.total_weight / rows.count * rows.weight_unit
        self.scale = self.units.lead(self.units.scale, 1.0)
        work = self.count * len(self.scale) ** 2 * len(self.units.y_scale)
        self._robust_is_quick = not rows.shared and at_hand(rows) and work <= QUICK_ROBUST
        if rows.shared:  # all ranks must take part in a pass, and only one may ask later
            self._read_rows()

    def __getstate__(self) -> dict[str, Any]:
        """The rows are left behind, so they are read first, if they are still there to read."""
        with suppress(InputError):
            self._read_rows()
            for kind in self.robust_kinds if self._robust_is_quick and not self.obstacle else ():
                self.errors(kind)
        return vars(self)

    @abstractmethod
    def _read_rows(self) -> None:
        """Take now all that the classical statistics will need from the rows."""

    @abstractmethod
    def errors(self, robust: Robust) -> Floats:
        """The standard errors, (k, p)."""

    @abstractmethod
    def table(
        self, terms: list[str], estimate: Floats, robust: Robust, level: float
    ) -> CoefficientTable: ...

    @property
    @abstractmethod
    def r2(self) -> Floats: ...

    @property
    @abstractmethod
    def measures(self) -> dict[str, Floats]: ...

    @property
    def adjusted_r2(self) -> Floats:
        return np.full(len(self.units.y_scale), np.nan)

    @property
    def residual_sd(self) -> Floats:
        return np.full(len(self.units.y_scale), np.nan)

    @property
    def uncertainty(self) -> Uncertainty | None:
        return None

    @property
    def why_no_intervals(self) -> str | None:
        return "they are for the squared cost, and the quantile cost can give each bound instead"

    def require_kind(self, robust: Robust) -> None:
        if robust is not None and robust not in self.robust_kinds:
            kinds = " or ".join(map(repr, self.robust_kinds))
            raise InputError(f"Unknown robust errors {robust!r} for this cost. Use {kinds}.")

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
