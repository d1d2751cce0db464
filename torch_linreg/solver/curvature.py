"""An approximate inverse Hessian with a block for each output, and no matrix of all of them.

On the principal axes, most of an output's rows add about a diagonal to its block. The few rows that
have the most curvature, such as a rare class's own, are put in exactly, by Woodbury's identity.
"""

from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..rows.arrays import Arrays
from ..rows.operator import Block, Operator, PlainBlock, rows_at_once
from ..support.parallel import in_parallel
from ..support.tensors import Native, in_torch, in_type, library, native
from .axes import Axes
from .driver import Objective

MOST_ROWS = 256  # for each output
FEWEST_ROWS = 32  # for which that pays
ROWS_SHARE = 16  # there are at least so many rows for each one that an output takes
FREE_NUMBERS = 2**24  # that the blocks may take, even if X has fewer
KEPT_SHARE = 0.02  # of their curvature also goes on the diagonal, so that float32 can invert them


class _RowCurvatures(NamedTuple):
    """This is the weighted curvature of some rows, for each of k outputs."""

    total: Tensor  # (k,)
    most: Native  # (k, any), that of the most curved rows
    places: Native  # of those rows
    rows: int


class _Woodbury(NamedTuple):
    """This inverts I + BᵀB for each of some outputs, in float32."""

    outputs: slice
    B: Native  # (outputs, rows, p)
    inverse: Native  # of I + BBᵀ

    def correction(self, vectors: Native) -> Native:
        """Return what the inverse takes from the vectors, which are (k, any, p)."""
        own = in_type(vectors[self.outputs], torch.float32)
        xp = library(own)
        # An output at a time, its rows stay in a CPU's cache for all four products.
        parts = [slice(None)] if xp is torch else [slice(at, at + 1) for at in range(len(own))]
        found = xp.empty_like(own)
        for at, j in product(parts, range(own.shape[1])):
            B = self.B[at]
            found[at, j] = ((self.inverse[at] @ (B @ own[at, j, :, None])).mT @ B)[:, 0]
        return found


class Curvature:
    """This approximates H⁻¹ at one θ, on the axes. Its arrays are native."""

    def __init__(
        self,
        objective: Objective,
        axes: Axes,
        theta: Tensor,
        rows: Block | Operator,
        least: Tensor,
        takes_rows: bool,
    ) -> None:
        """No output's mean curvature is taken to be under `least`."""
        self.objective = objective
        self.axes = axes
        self.taken = self._rows_to_take(rows) if takes_rows else 0
        by_row = self._row_curvatures(theta, rows)
        weight = objective.operator.rows.total_weight
        self.mean = (by_row.total / weight).maximum(least)
        chosen = in_torch(by_row.most).double().sum(dim=1) / weight
        rest = (self.mean - (1 - KEPT_SHARE) * chosen).maximum(KEPT_SHARE * self.mean)
        self.scale = native((rest.outer(axes.variance) + axes.ridge).rsqrt().nan_to_num(posinf=0.0))
        self.blocks = self._blocks(by_row) if self.taken else []

    def solve(self, vectors: Native) -> Native:
        """Return H⁻¹v, for vectors (k, any, p)."""
        scale = self.scale[:, None]
        found = vectors * scale
        if self.blocks:
            xp = library(found)
            size = xp.amax(abs(found), (0, 2))[:, None] + 1e-300  # for float32's range
            unit = found / size
            each = map if xp is torch else in_parallel
            found -= xp.vstack(list(each(lambda own: own.correction(unit), self.blocks))) * size
        return found * scale

    def _rows_to_take(self, given: Block | Operator) -> int:
        """Ranks exchange no rows, and under l1 most of a block would not be in use."""
        rows, units = self.objective.operator
        if isinstance(given, Block) or not isinstance(rows, Arrays):
            return 0
        numbers = max(rows.count * units.size, FREE_NUMBERS)
        size = self.axes.preconditioner.size
        count = min(MOST_ROWS, rows.count // ROWS_SHARE, size)
        count = min(count, numbers // (self.objective.target.outputs * (size + count)))
        return count if count >= FEWEST_ROWS and not self.objective.penalty.has_l1 else 0

    def _row_curvatures(self, theta: Tensor, rows: Block | Operator) -> _RowCurvatures:
        target = self.objective.target

        def of(block: Block) -> _RowCurvatures:
            each = target.family.own_curvatures(block.matvec(theta), target.y(block.batch))
            weighted = native(block.batch.weigh(each)).T
            most, places = _largest(weighted, self.taken)
            return _RowCurvatures(in_torch(weighted.sum(1)).double(), most, places, len(each))

        def add(a: _RowCurvatures, b: _RowCurvatures) -> _RowCurvatures:
            xp = library(a.most)
            most, at = _largest(xp.hstack([a.most, b.most]), self.taken)
            places = _along(xp.hstack([a.places, b.places + a.rows]), at)
            return _RowCurvatures(a.total + b.total, most, places, a.rows + b.rows)

        if isinstance(rows, Block):
            return of(rows)
        return rows.plain_total(of, add, len(theta), self.objective.dtype)

    def _blocks(self, by_row: _RowCurvatures) -> list[_Woodbury]:
        rows, units = self.objective.operator
        assert isinstance(rows, Arrays)
        xp = library(self.scale)
        roots = (by_row.most / rows.total_weight) ** 0.5

        def of(outputs: slice) -> _Woodbury:
            batch = rows.at(in_torch(by_row.places[outputs].reshape(-1)))
            U = self.axes.rows_of(PlainBlock(batch, units, self.objective.dtype), units)
            B = native(U.contiguous()).reshape(-1, self.taken, U.shape[1]) * roots[outputs, :, None]
            B = in_type(B * in_type(self.scale[outputs, None], U.dtype), torch.float32)
            identity = xp.eye(self.taken, dtype=B.dtype, device=B.device)
            return _Woodbury(outputs, B, _inverse(identity + B @ B.mT))

        step = rows_at_once(rows, self.taken * units.size)
        parts = (slice(at, at + step) for at in range(0, len(roots), step))
        return list((map if xp is torch else in_parallel)(of, parts))


def _largest(values: Native, count: int) -> tuple[Native, Native]:
    """Return so many of the largest values in each row, in no order, and their places."""
    count = min(count, values.shape[1])
    if isinstance(values, Tensor):
        return values.topk(count, sorted=False)
    first = values.shape[1] - count
    places = values.argpartition(first)[:, first:] if count else values[:, :0].astype(int)
    return _along(values, places), places


def _along(values: Native, places: Native) -> Native:
    return values[library(values).arange(len(values), device=values.device)[:, None], places]


def _inverse(matrices: Native) -> Native:
    """Invert them with no wait for a GPU."""
    if isinstance(matrices, Tensor):
        return torch.linalg.inv_ex(matrices).inverse
    return library(matrices).linalg.inv(matrices)
