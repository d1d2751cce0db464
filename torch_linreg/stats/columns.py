"""The sums of the features alone, in standard units, whatever the cost."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, plain_memory_errors
from ..rows.source import Rows
from ..solver.linalg import inverse
from ..solver.moments import Moments, moments_of
from ..solver.solution import Solution
from ..support.double_double import matmul, widen
from ..support.tensors import beside, in_torch, native, quietly

CHANGED = (
    "X or y has changed since the fit, so its statistics can no longer be computed. Read them "
    "before changing the arrays, or fit again."
)


class ColumnSums:
    def __init__(self, solution: Solution, rows: Rows) -> None:
        self.solution = solution
        self.units = solution.units
        self.P = solution.coordinates.P
        self._rows: Rows | None = rows

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rows": None}

    @property
    def rows(self) -> Rows:
        if self._rows is None:
            raise InputError(
                "This statistic needs the rows, which a pickled or copied result does not hold. "
                "Read it once before pickling, or fit again."
            )
        return self._rows

    @cached_property
    @plain_memory_errors()
    @quietly
    def moments(self) -> Moments:
        return self.solution.moments or self._condense()

    def _condense(self) -> Moments:
        sums = self.rows.sums()
        d = len(self.units.shift)
        return moments_of(sums, replace(self.units, y_shift=sums.shift[d:], y_scale=sums.scale[d:]))

    @property
    def gram(self) -> Tensor:
        return self.moments.gram

    @cached_property
    def polish(self) -> Tensor | None:
        """The matrix C, close to the identity, for which the columns of Z P C are orthonormal."""
        if self.solution.moments:  # P is from that very matrix
            return None
        return inverse(torch.linalg.cholesky(self.P.T @ self.gram @ self.P, upper=True))

    def _polished(self, matrix: Tensor) -> Tensor:
        return matrix if self.polish is None else matrix @ self.polish

    @cached_property
    def root(self) -> Tensor:
        """(p, rank): root·rootᵀ is the inverse of the Gram matrix."""
        return self._polished(self.P)

    @cached_property
    def reported_root(self) -> Tensor:
        """The same with the intercept at x = 0, where the user's intercept is."""
        if not self.units.intercept:
            return self.root
        P = native(self.P)
        at_origin = in_torch(matmul(widen(beside(self.units.origin[None], P)), widen(P)).high)
        return torch.cat([self._polished(at_origin), self.root[1:]])
