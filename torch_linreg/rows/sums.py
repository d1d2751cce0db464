"""Any number of rows as sums of products, which is all that least squares needs of them."""

from functools import partial
from operator import imul
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..support.devices import CPU
from ..support.double_double import EPSILON, Wide, two_sum, widen
from ..support.parallel import one_blas_thread
from ..support.tensors import SHORT_SUM, Floats, beside, in_torch, native, on_host
from .units import Extent

ROUGH = SHORT_SUM / 8 * EPSILON  # the error of a short sum, with no credit for averaging
LEAST_ROUGH = ROUGH / 4  # however short the sums are, for the arithmetic that follows them
EXACT = 8 * EPSILON**2
MAX_RATIO = 2.0**500  # of two scales: only a column of zeros changes by more, and must stay zeros


class Sums(NamedTuple):
    """Of the rows a = (1, z, t), where (z, t) is ((x, y) − shift) / scale, with their weights v.

    The products are a native array, on the rows' device. The rest is on the host.
    """

    extent: Extent
    shift: Floats  # (d + k,)
    scale: Floats  # (d + k,), powers of two
    products: Wide  # (1 + d, 1 + d + k), Σ v (1, z) aᵀ. Unless they are exact, `low` is None.
    squares: Wide  # (k,), Σ v t². Products of two targets are never needed.
    rounding: Floats  # (1 + d + k,): Σ v aᵢ aⱼ is off by at most roundingᵢ × roundingⱼ

    @staticmethod
    def fresh(
        extent: Extent, shift: Floats, scale: Floats, products: Wide, squares: Wide, roundoff: float
    ) -> "Sums":
        sums = Sums(extent, shift, scale, products, squares.map(on_host), np.empty(0))
        return sums._replace(rounding=np.sqrt(sums.diagonal * roundoff))

    @property
    def exact(self) -> bool:
        return self.products.low is not None

    @property
    def diagonal(self) -> Floats:
        return np.concatenate([on_host(self.products.high.diagonal()), self.squares.high])

    @property
    def deviations(self) -> Floats:
        """The standard deviation of each column of X and then y, in its own units."""
        offset = on_host(self.products.high[0, 1:]) / self.extent.weight
        variance = self.diagonal[1:] / self.extent.weight - offset**2
        return np.asarray(np.sqrt(np.maximum(variance, 0)) * self.scale)

    @property
    def device(self) -> torch.device:
        return self.products.high.device if isinstance(self.products.high, Tensor) else CPU

    def to(self, device: torch.device) -> "Sums":
        if device == self.device:
            return self
        return self._replace(
            products=self.products.map(lambda part: native(in_torch(part).to(device)))
        )

    def merge(self, other: "Sums") -> "Sums":
        """About the shift of the heavier, which is then the nearer to the mean."""
        if self.extent.weight < other.extent.weight:
            return other.merge(self)
        extent = self.extent.merge(other.extent)
        scale = extent.scale(self.shift)
        a = self._rescaled(scale)
        b = other.about(self.shift, scale)
        if a.exact and b.exact:
            products = a.products.plus(b.products)
        else:
            products = Wide(a.products.high + b.products.high, None)
        squares = a.squares.plus(b.squares)
        rounding = np.hypot(a.rounding, b.rounding)
        return Sums(extent, self.shift, scale, products, squares, rounding)

    def weighed(self, factor: float) -> "Sums":
        """With every weight multiplied by a power of two."""
        if factor == 1:
            return self
        return self._replace(
            extent=self.extent._replace(weight=self.extent.weight * factor),
            products=self.products.map(lambda part: part * factor),
            squares=self.squares.map(lambda part: part * factor),
            rounding=self.rounding * factor**0.5,
        )

    def about(self, shift: Floats, scale: Floats) -> "Sums":
        """As if they had been taken in other units, but for the rounding, which stays.

        With the gap g added to every row, Σ v a aᵀ gains g afterᵀ + before gᵀ, where `before` is
        Σ v a, the first row of the products, and `after` is Σ v (a + g).
        """
        old = self._rescaled(scale)
        if (shift == self.shift).all():
            return old
        gap = two_sum(self.shift, -shift).map(lambda part: np.concatenate([[0.0], part / scale]))
        products, squares = (_moved_exactly if self.exact else _moved)(old, gap)
        rounding = old.rounding + np.abs(gap.high) * old.rounding[0]
        return Sums(self.extent, shift, scale, products, squares, rounding)

    def _rescaled(self, scale: Floats) -> "Sums":
        if (scale == self.scale).all():
            return self
        ratio = np.concatenate([[1.0], np.minimum(self.scale / scale, MAX_RATIO)])
        p = len(self.products.high)
        by = beside(ratio, self.products.high)
        products = self.products.map(lambda part: imul(part * by[:p, None], by))
        squares = self.squares.map(lambda part: part * ratio[p:] ** 2)
        return Sums(self.extent, self.shift, scale, products, squares, self.rounding * ratio)


def _moved(sums: Sums, gaps: Wide) -> tuple[Wide, Wide]:
    products = sums.products.high
    gap = gaps.high
    p = len(products)
    before = on_host(products[0])
    after = before + gap * before[0]
    left, right = beside(np.array([[gap, before], [after, gap]]), products)
    with one_blas_thread(p * p):
        moved = left[:, :p].T @ right
    moved += products
    return Wide(moved, None), widen(sums.squares.high + (gap * (after + before))[p:])


def _moved_exactly(sums: Sums, gap: Wide) -> tuple[Wide, Wide]:
    products = sums.products
    p = len(products.high)
    before = products.map(lambda part: on_host(part[0]))
    after = before.plus(gap.times(before.map(lambda part: part[0])))

    def outer(a: Wide, b: Wide) -> Wide:
        column, row = (side.map(partial(beside, other=products.high)) for side in (a, b))
        return column.map(lambda part: part[:p, None]).times(row)

    gained = gap.times(after.plus(before)).map(lambda part: part[p:])
    return products.plus(outer(gap, after)).plus(outer(before, gap)), sums.squares.plus(gained)
