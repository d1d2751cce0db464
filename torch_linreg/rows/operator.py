"""Every product with Z, which is X in standard units: Zθ, Zᵀs and ZᵀCZ.

An `Operator` reads its rows as `Block`s, and a block takes the products. What goes in and comes
out is tensors on the rows' device. Inside, a CPU uses NumPy, whose products take half the time of
torch's, or for large problems a compiled kernel.
"""

from collections.abc import Callable
from functools import partial
from itertools import combinations_with_replacement
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU
from ..support.double_double import Slices, Wide, cut, product, widen
from ..support.limits import LIMITS
from ..support.parallel import Add, Value, added
from ..support.tensors import SHORT_SUM, Batch, Floats, Native, in_torch, library, native, readable
from .condensing import exact_batch_size, is_worth_compiling
from .source import Rows
from .sums import Moments
from .units import Scaling, Units

COMPILED_BATCH = 2**21  # numbers that a kernel takes at a time, and still finds in the cache after
MAX_VECTORS = 8  # beyond this, matrix products beat the kernels


class Block:
    """A block is a batch of rows, with Z written out in float64."""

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
        """Return the block whose rows are z·basis, if there is a basis."""
        if basis is None:
            return self
        block = Block.__new__(Block)
        block.batch = self.batch
        block._Z = native(self.matvec(basis.T))
        return block

    def sandwich(self, c: Tensor) -> Tensor:
        """Return Σ c z zᵀ, (k, k, p, p), for each row's symmetric c (n, k, k)."""
        U = self._Z
        each = native(c)
        k = c.shape[1]
        blocks = {}
        for a, b in combinations_with_replacement(range(k), 2):
            if a == b:
                weighted = U * each[:, a, a, None].clip(0) ** 0.5
                blocks[a, a] = weighted.T @ weighted
            else:
                blocks[a, b] = blocks[b, a] = U.T @ (U * each[:, a, b, None])
        stacked = library(U).stack([blocks[at] for at in np.ndindex(k, k)])
        return in_torch(stacked.reshape(k, k, *stacked.shape[1:]))

    def residuals(self, theta: Tensor, y: Scaling, low: Tensor | None = None) -> Tensor:
        """Return h − t, (n, k), with y in these units. Only an exact block can add `low` to θ."""
        return in_torch(self._Z @ native(theta).T - y.rounded(self.batch.y))

    def least_squares(self, theta: Tensor, y: Scaling) -> tuple[Tensor, Tensor]:
        """Return Σ v r² for each target, and Σ v r z."""
        r = self.residuals(theta, y)
        weighted = self.batch.weigh(r)
        return (weighted * r).sum(dim=0), self.rmatvec(weighted)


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
        self, of: Callable[[Block], Value], add: Add[Value] = added, vectors: int | None = None
    ) -> Value:
        """Make one pass, and add up `of` over the blocks.

        If it needs only `matvec` and `rmatvec`, say with how many `vectors`, which may be quicker.
        """
        if vectors and self.is_compiled(vectors):
            return self._total(CompiledBlock, of, add, self._compiled_rows)
        return self._total(Block, of, add, 0)

    def exact_total(self, of: Callable[[ExactBlock], Value], add: Add[Value] = added) -> Value:
        """Make one pass in double-double arithmetic."""
        return self._total(ExactBlock, of, add, exact_batch_size(self.rows, SHORT_SUM))

    def _total(
        self, kind: type[Block], of: Callable[[Any], Value], add: Add[Value], size: int
    ) -> Value:
        return self.rows.total(lambda batch: of(kind(batch, self.units)), add, size, threaded=True)

    @property
    def _compiled_rows(self) -> int:
        return COMPILED_BATCH // (self.units.size + 8)  # a row's overhead is that of 8 columns

    def is_compiled(self, vectors: int) -> bool:
        rows = self.rows
        suits = rows.device == CPU and rows.schema.dtype in (torch.float32, torch.float64)
        return suits and is_worth_compiling(rows) and vectors <= MAX_VECTORS

    def in_memory(self, outputs: int) -> Block | None:
        """Return all the rows as one block, if that and their curvatures are small."""
        rows = self.rows
        is_small = rows.count * (self.units.size + outputs**2) <= LIMITS.small_problem
        if rows.streamed or not is_small:
            return None
        return rows.total(partial(Block, units=self.units), size=rows.count)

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
