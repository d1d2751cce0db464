"""Every product with Z, which is X in standard units: Zθ, Zᵀs and ZᵀCZ.

An `Operator` reads its rows as `Block`s, and a block takes the products. What goes in and comes
out is tensors on the rows' device. Inside, a CPU uses NumPy, whose products take half the time of
torch's, or for large problems a compiled kernel.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU
from ..support.double_double import Slices, Wide, cut, product, widen
from ..support.limits import LIMITS
from ..support.parallel import Add, Value, added
from ..support.tensors import (
    SHORT_SUM,
    Batch,
    Floats,
    Native,
    in_torch,
    in_type,
    library,
    native,
    readable,
)
from .condensing import exact_batch_size, is_worth_compiling
from .source import Rows
from .sums import Moments
from .units import Scaling, Units

COMPILED_BATCH = 2**21  # numbers that a kernel takes at a time, and still finds in the cache after
MAX_VECTORS = 8  # beyond this, matrix products beat the kernels
PLAIN_BATCH = 2**21  # numbers in a batch's X, or in what is made of it, for many outputs
FEWEST_EXACT = 32  # rows in an exact batch, whose many copies should stay in the cache
NEAR_ZERO = 64  # times a column's scale: a smaller shift cancels few digits


class Block:
    """A block is a batch of rows, with Z written out in float64."""

    _rotation: tuple[Tensor, "Block"] | None = None  # the last, since a run's steps share one

    def __init__(self, batch: Batch, units: Units) -> None:
        self.batch = batch
        self._Z = units.rounded(batch.X)

    @property
    def Z(self) -> Tensor:
        return in_torch(self._Z)

    def matvec(self, theta: Tensor) -> Tensor:
        """Return the predictions Zθᵀ, (n, k), for θ (k, p)."""
        return in_torch(self._Z @ native(theta).T)

    def rmatvec(self, s: Tensor) -> Tensor:
        """Return sᵀZ, (k, p), by way of short sums."""
        end = len(s) - len(s) % SHORT_SUM
        sides = native(s), self._Z
        left, right = (side[:end].reshape(-1, SHORT_SUM, side.shape[1]) for side in sides)
        rest = sides[0][end:].T @ self._Z[end:]
        return in_torch(left.mT @ right).sum(dim=0) + in_torch(rest)

    def rotated(self, basis: Tensor | None) -> "Block":
        """Return the block whose rows are z·basis. A flat basis has the places of some columns."""
        if basis is None:
            return self
        if not self._rotation or self._rotation[0] is not basis:
            block = Block.__new__(Block)
            block.batch = self.batch
            block._Z = native(self.matvec(basis.T)) if basis.ndim > 1 else self._Z[:, native(basis)]
            self._rotation = basis, block
        return self._rotation[1]

    def sandwich(self, c: Tensor) -> Tensor:
        """Return Σ c z zᵀ, (k, k, p, p), for each row's symmetric c (n, k, k)."""
        U = self._Z
        each = native(c)
        k = c.shape[1]
        p = U.shape[1]
        found = native(c.new_empty(k, k, p, p))
        for a in range(k):
            weighted = U * each[:, a, a, None].clip(0) ** 0.5
            found[a, a] = weighted.T @ weighted
            later = (each[:, a, a + 1 :, None] * U[:, None]).reshape(len(U), -1)
            found[a, a + 1 :] = found[a + 1 :, a] = (later.T @ U).reshape(k - a - 1, p, p)
        return in_torch(found)

    def residuals(self, theta: Tensor, y: Scaling, low: Tensor | None = None) -> Tensor:
        """Return h − t, (n, k), with y in these units. Only an exact block can add `low` to θ."""
        return in_torch(self._Z @ native(theta).T - y.rounded(self.batch.y))

    def least_squares(self, theta: Tensor, y: Scaling) -> tuple[Tensor, Tensor]:
        """Return Σ v r² for each target, and Σ v r z."""
        r = self.residuals(theta, y)
        weighted = self.batch.weigh(r)
        return (weighted * r).sum(dim=0), self.rmatvec(weighted)


class PlainBlock(Block):
    """This block takes Zθ and Zᵀs in float32 or float64, from X itself if that has the type.

    The scales go with θ, and so do the shifts, unless they would cancel many digits.
    """

    def __init__(self, batch: Batch, units: Units, dtype: torch.dtype) -> None:
        self.batch = batch
        self._dtype = dtype
        self._first = int(units.intercept)
        X = batch.X
        self._shift, self._scale = (part[self._first :] for part in units.on_device(X.device))
        values = readable(X)
        if not X.is_floating_point():
            values = units.rounded(X)[:, self._first :]
            self._shift = 0 * self._shift
            self._scale = 1 + self._shift
        elif (np.abs(units.shift) > NEAR_ZERO * units.scale).any():
            taken = in_type(self._shift, torch.promote_types(X.dtype, dtype))
            values = values - taken
            self._shift = self._shift - taken
        self._X = in_type(values, dtype)

    def matvec(self, theta: Tensor) -> Tensor:
        """The result is in the block's type, with the rows along its last axis in memory."""
        W = native(theta)[:, self._first :] / self._scale
        level = native(theta)[:, : self._first].sum(1) - W @ self._shift
        H = in_type(W, self._dtype) @ self._X.T
        H += in_type(level, self._dtype)[:, None]
        return in_torch(H.T)

    def rmatvec(self, s: Tensor) -> Tensor:
        S = in_type(native(s).T, self._dtype)
        of_ones = in_type(S.sum(1)[:, None], torch.float64)
        of_columns = (S @ self._X - of_ones * self._shift) / self._scale
        return in_torch(library(S).hstack([of_ones[:, : self._first], of_columns]))


class CompiledBlock(Block):
    """This block takes Zθ and Zᵀs from X itself on a CPU, without writing out Z."""

    def __init__(self, batch: Batch, units: Units) -> None:
        self.batch = batch
        self._units = units

    def matvec(self, theta: Tensor) -> Tensor:
        H = np.zeros((len(theta), len(self.batch.X)))
        self._products(H, theta, back=False)
        return in_torch(H.T)

    def rmatvec(self, s: Tensor) -> Tensor:
        return self._products(np.ascontiguousarray(native(s).T), None)

    def least_squares(self, theta: Tensor, y: Scaling) -> tuple[Tensor, Tensor]:
        R = np.ascontiguousarray(y.rounded(self.batch.y).T)
        v = None if self.batch.weights is None else self.batch.weights.numpy().ravel()
        gradient = -self._products(R, -theta, v)  # R is now t − h
        return in_torch(np.vecdot(R if v is None else R * v, R)), gradient

    def _products(
        self, R: Floats, theta: Tensor | None, v: Floats | None = None, back: bool = True
    ) -> Tensor:
        """Add θZᵀ to R, (k, n), if there is a θ. Then return (v R) Z, or if not `back`, zeros."""
        from .kernels import products, strided

        units = self._units
        first = int(units.intercept)
        W = np.empty((len(R), 0))
        if theta is not None:
            R += native(theta)[:, :first].sum(axis=1, keepdims=True)
            W = native(theta)[:, first:] / units.scale
        totals = np.zeros((len(R), 2, len(units.scale)))
        X = strided(readable(self.batch.X))
        products(
            X, units.shift, W, R, np.empty(0) if v is None else v, totals if back else totals[:0]
        )
        of_ones = (R if v is None else R * v).sum(axis=1, keepdims=True)[:, :first]
        return in_torch(np.hstack([of_ones, totals.sum(axis=1) / units.scale]))


class ExactBlock(Block):
    """This block takes its products in double-double arithmetic, and rounds them once."""

    def __init__(self, batch: Batch, units: Units) -> None:
        self.batch = batch
        self._slices = cut(units.unrounded(batch.X), (0, 1))  # one grid serves Z and its transpose

    def matvec(self, theta: Tensor) -> Tensor:
        return in_torch(product(self._slices, cut(widen(native(theta).T), 0)).high)

    def residuals(self, theta: Tensor, y: Scaling, low: Tensor | None = None) -> Tensor:
        wide = widen(native(theta)) if low is None else Wide(native(theta), native(low))
        return in_torch(self._residuals(cut(wide.T, 0), y).high)

    def exact_least_squares(self, theta: Slices, y: Scaling) -> tuple[Native, Wide]:
        """Return Σ v r² / 2 for each target, and its gradient Σ v r z."""
        r = self._residuals(theta, y)
        weighted = r if self.batch.weights is None else r.times(native(self.batch.weights))
        gradient = product([part.T for part in self._slices], cut(weighted, 0)).T
        return (weighted.high * r.high).sum(0) / 2, gradient

    def _residuals(self, theta: Slices, y: Scaling) -> Wide:
        return product(self._slices, theta).plus(-y.unrounded(self.batch.y))


class Operator(NamedTuple):
    """An operator reads any rows in standard units."""

    rows: Rows
    units: Units

    def total(
        self,
        of: Callable[[Block], Value],
        add: Add[Value] = added,
        vectors: int | None = None,
        width: int = 0,
    ) -> Value:
        """Make one pass, and add up `of` over the blocks.

        If it needs only `matvec` and `rmatvec`, say with how many `vectors`, which may be quicker.
        If it makes more numbers than that of each row, their `width` keeps the blocks small.
        """
        if vectors and self.is_compiled(vectors):
            return self._total(CompiledBlock, of, add, self._compiled_rows)
        width = max(width, vectors or 0)
        is_wide = width > max(self.units.size, MAX_VECTORS**2)
        return self._total(Block, of, add, rows_at_once(self.rows, width) if is_wide else 0)

    def plain_total(
        self, of: Callable[[Block], Value], add: Add[Value], vectors: int, dtype: torch.dtype
    ) -> Value:
        """Make one pass with plain products in this type, for `matvec` and `rmatvec` alone."""
        size = rows_at_once(self.rows, max(self.units.size, 4 * vectors))
        return self._total(partial(PlainBlock, dtype=dtype), of, add, max(size, SHORT_SUM))

    def exact_total(
        self, of: Callable[[ExactBlock], Value], add: Add[Value] = added, width: int = 1
    ) -> Value:
        """Make one pass in double-double arithmetic."""
        size = min(exact_batch_size(self.rows, FEWEST_EXACT), rows_at_once(self.rows, width))
        return self._total(ExactBlock, of, add, size)

    def _total(
        self, kind: Callable[..., Block], of: Callable[[Any], Value], add: Add[Value], size: int
    ) -> Value:
        return self.rows.total(lambda batch: of(kind(batch, self.units)), add, size, threaded=True)

    @property
    def _compiled_rows(self) -> int:
        return COMPILED_BATCH // (self.units.size + 8)  # a row's overhead is that of 8 columns

    def is_compiled(self, vectors: int) -> bool:
        rows = self.rows
        suits = rows.device == CPU and rows.schema.dtype in (torch.float32, torch.float64)
        return suits and is_worth_compiling(rows) and vectors <= MAX_VECTORS

    def in_memory(self, width: int, kind: Callable[..., Block] = Block) -> Block | None:
        """Return all the rows as one block, if that and `width` more numbers a row are small.

        So few rows that they would be one block anyway are small, however many their columns.
        """
        rows = self.rows
        columns = self.units.size
        if rows.count <= SHORT_SUM:
            columns = min(columns, SHORT_SUM)
        if rows.streamed or rows.count * (columns + width) > LIMITS.small_problem:
            return None
        return rows.total(partial(kind, units=self.units), size=rows.count)

    def least_squares(self, theta: Tensor, y: Scaling) -> tuple[Tensor, Tensor]:
        """Return each target's mean of r² / 2, and its gradient, by formula."""
        kind = CompiledBlock if self.is_compiled(len(theta)) else Block
        size = 8 * self._compiled_rows if kind is CompiledBlock else 0
        squares, gradient = self._total(kind, lambda b: b.least_squares(theta, y), added, size)
        return squares / 2 / self.rows.total_weight, gradient / self.rows.total_weight

    def exact_least_squares(
        self, theta: Tensor, low: Tensor, y: Scaling, l2: Tensor | None, moments: Moments | None
    ) -> tuple[Tensor, Tensor]:
        """Do the same at θ + low in double-double arithmetic, from exact sums if they are given.

        At the minimum the gradient's terms cancel, and what float64 leaves of them is multiplied by
        the square of the condition number. Here the sum is rounded once, after the cancellation.
        The gradient of the ridge `l2` takes part in that, though its cost is left out.
        """
        wide = Wide(native(theta), native(low))
        weight = self.rows.total_weight
        if moments and moments.exact:
            costs, gradient = moments.exact.least_squares(wide, moments.roundoff)
        else:
            slices = cut(wide.T, 0)
            costs, gradient = self.exact_total(
                lambda block: block.exact_least_squares(slices, y),
                lambda a, b: (a[0] + b[0], a[1].plus(b[1])),
            )
        if l2 is not None:
            gradient = gradient.plus(wide.times(native(l2)).times(weight))
        return in_torch(costs / weight), in_torch(gradient.high / weight)


def rows_at_once(rows: Rows, width: int) -> int:
    """Return how many rows a batch may have, if so many numbers are made of each."""
    numbers = PLAIN_BATCH if rows.device == CPU else 4 * LIMITS.gpu_batch
    return min(max(numbers // width, 1), LIMITS.array_rows)


def sandwich_width(outputs: int, terms: int) -> int:
    """Count the numbers that `Block.sandwich` makes of each row, beyond a copy of it."""
    return outputs * max(outputs, terms) if outputs > 1 else 1
