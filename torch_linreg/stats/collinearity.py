"""How a fit's columns spread and how they overlap, whatever the cost."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from ..support.tensors import Floats, beside, to_numpy
from .columns import ColumnSums
from .dependencies import Dependencies, find_dependencies, has_few_rows


class Collinearity:
    def __init__(self, sums: ColumnSums) -> None:
        solution = sums.solution
        self.sums = sums
        self.units = solution.units
        self.scale = self.units.lead(self.units.scale, 1.0)
        self.penalised = bool(solution.penalty)
        self.dependent = solution.coordinates.dependent
        self.count = sums.rows.count
        self.rank = solution.coordinates.P.shape[1]
        self._few_rows = has_few_rows(solution, sums.rows)

    @property
    def means(self) -> Floats:
        """The weighted mean of each column."""
        standard = self.sums.moments.means[self.units.intercept : len(self.scale)]
        return np.asarray(self.units.shift + standard * self.units.scale)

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
        size = to_given.abs().max()
        root = self.sums.reported_root / scale[:, None]
        to_given = to_given / size
        root_size = root.abs().max()  # squares must not overflow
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
        return find_dependencies(self.sums.solution, self._few_rows)

    @cached_property
    def undetermined(self) -> NDArray[np.bool_]:
        """The dependent columns, and the intercept too if their dependency involves a constant."""
        terms = self.dependent.copy()
        if self.units.intercept:
            unprinted = replace(self.dependencies, slack=4 * self.dependencies.drift)
            terms[0] = unprinted.broken(-self.units.shift[None])[0]
        return terms
