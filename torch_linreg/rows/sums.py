"""Any number of rows as sums of products, which is all that least squares needs of them."""

from functools import partial
from operator import imul
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from ..support.double_double import (
    EPSILON,
    Wide,
    cholesky_rows,
    column_dots,
    cut,
    matmul,
    product,
    two_sum,
    widen,
)
from ..support.parallel import one_blas_thread
from ..support.tensors import SHORT_SUM, Floats, Native, in_torch, library, native, on_host, to_like
from .units import Extent, Scaling

ROUGH = SHORT_SUM / 8 * EPSILON  # the error of a short sum, with no credit for averaging
LEAST_ROUGH = ROUGH / 4  # however short the sums are, for the arithmetic that follows them
EXACT = 8 * EPSILON**2
MAX_RATIO = 2.0**500  # of two scales: only a column of zeros changes by more, and must stay zeros


class Sums(NamedTuple):
    """These are sums over rows a = (1, z, t) of weight v, with (z, t) = ((x, y) − shift) / scale.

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
        extent: Extent, scaling: Scaling, products: Wide, squares: Wide, roundoff: float
    ) -> "Sums":
        """Make sums that were just taken, each with this relative error."""
        squares = squares.map(on_host)
        sums = Sums(extent, scaling.shift, scaling.scale, products, squares, np.empty(0))
        return sums._replace(rounding=np.sqrt(sums.diagonal * roundoff))

    @property
    def exact(self) -> bool:
        return self.products.low is not None

    @property
    def diagonal(self) -> Floats:
        return np.concatenate([on_host(self.products.high.diagonal()), self.squares.high])

    @property
    def deviations(self) -> Floats:
        """Return the standard deviation of each column of X and then y, in its own units."""
        offset = on_host(self.products.high[0, 1:]) / self.extent.weight
        variance = self.diagonal[1:] / self.extent.weight - offset**2
        return np.asarray(np.sqrt(np.maximum(variance, 0)) * self.scale)

    @property
    def device(self) -> torch.device:
        return torch.device(self.products.high.device)

    def to(self, device: torch.device) -> "Sums":
        if device == self.device:
            return self
        products = self.products.map(lambda part: native(in_torch(part).to(device)))
        return self._replace(products=products)

    def merge(self, other: "Sums") -> "Sums":
        """Add the two about the shift of the heavier, which is then the nearer to the mean."""
        if self.extent.weight < other.extent.weight:
            return other.merge(self)
        extent = self.extent.merge(other.extent)
        scale = extent.scale(self.shift)
        a = self._rescaled(scale)
        b = other._about(self.shift, scale)
        if a.exact and b.exact:
            products = a.products.plus(b.products)
        else:
            products = Wide(a.products.high + b.products.high, None)
        rounding = np.hypot(a.rounding, b.rounding)
        return Sums(extent, self.shift, scale, products, a.squares.plus(b.squares), rounding)

    def weighed(self, factor: float) -> "Sums":
        """Multiply every weight by a power of two."""
        if factor == 1:
            return self
        return self._replace(
            extent=self.extent._replace(weight=self.extent.weight * factor),
            products=self.products.map(lambda part: part * factor),
            squares=self.squares.map(lambda part: part * factor),
            rounding=self.rounding * factor**0.5,
        )

    def moments(self, units: Scaling, y: Scaling | None = None) -> "Moments":
        """Return the means of the products in these units. By default y keeps those that it has."""
        d = len(units.shift)
        y = y or Scaling(False, self.shift[d:], self.scale[d:])
        sums = self._about(np.append(units.shift, y.shift), np.append(units.scale, y.scale))

        errors = sums.rounding[1:] ** 2
        counts = (errors > 0) & (sums.extent.least < sums.extent.most)
        relative = errors / np.maximum(sums.diagonal[1:], errors)
        roundoff = relative.max(where=counts, initial=EXACT if sums.exact else LEAST_ROUGH)

        first = 0 if units.intercept else 1
        weight = sums.extent.weight
        products = sums.products.map(lambda part: part[first:, first:])
        gram, cross = in_torch(products.high / weight).split([units.size, y.size], dim=1)
        means = on_host(sums.products.high[0, first:]) / weight
        exact = ExactSums(products, sums.squares, weight) if sums.exact else None
        return Moments(gram, cross, sums.squares.high / weight, means, float(roundoff), exact)

    def _about(self, shift: Floats, scale: Floats) -> "Sums":
        """Return what the sums would be in other units, but for their rounding, which stays.

        With the gap g added to every row, Σ v a aᵀ gains g afterᵀ + before gᵀ. There `before` is
        Σ v a, the first row of the products, and `after` is Σ v (a + g).
        """
        old = self._rescaled(scale)
        if (shift == self.shift).all():
            return old
        gap = two_sum(self.shift, -shift).map(lambda part: np.concatenate([[0.0], part / scale]))
        products, squares = old._moved_exactly(gap) if self.exact else old._moved(gap.high)
        rounding = old.rounding + np.abs(gap.high) * old.rounding[0]
        return Sums(self.extent, shift, scale, products, squares, rounding)

    def _rescaled(self, scale: Floats) -> "Sums":
        if (scale == self.scale).all():
            return self
        ratio = np.concatenate([[1.0], np.minimum(self.scale / scale, MAX_RATIO)])
        p = len(self.products.high)
        by = to_like(ratio, self.products.high)
        products = self.products.map(lambda part: imul(part * by[:p, None], by))
        squares = self.squares.map(lambda part: part * ratio[p:] ** 2)
        return Sums(self.extent, self.shift, scale, products, squares, self.rounding * ratio)

    def _moved(self, gap: Floats) -> tuple[Wide, Wide]:
        products = self.products.high
        p = len(products)
        before = on_host(products[0])
        after = before + gap * before[0]
        left, right = to_like(np.array([[gap, before], [after, gap]]), products)
        with one_blas_thread(p * p):
            moved = left[:, :p].T @ right
        moved += products
        return Wide(moved, None), widen(self.squares.high + (gap * (after + before))[p:])

    def _moved_exactly(self, gap: Wide) -> tuple[Wide, Wide]:
        products = self.products
        p = len(products.high)
        before = products.map(lambda part: on_host(part[0]))
        after = before.plus(gap.times(before.at(0)))

        def outer(a: Wide, b: Wide) -> Wide:
            column, row = (side.map(partial(to_like, other=products.high)) for side in (a, b))
            return column.at(np.s_[:p, None]).times(row)

        gained = gap.times(after.plus(before)).at(np.s_[p:])
        return products.plus(outer(gap, after)).plus(outer(before, gap)), self.squares.plus(gained)


class ExactSums(NamedTuple):
    """These sums are in double-double arithmetic. Dividing them by the weight would round them."""

    products: Wide  # (p, p + k), native
    squares: Wide  # (k,), on the host
    weight: float

    @property
    def gram(self) -> Wide:
        return self.products.at(np.s_[:, : len(self.products.high)])

    def least_squares(self, theta: Wide, roundoff: float) -> tuple[Native, Wide]:
        """Return Σ v r² / 2 for each target, and its gradient Σ v r z.

        The gradient is Gθ − c, and Σ v r² is Σ v t² + θ·(Gθ − 2c).
        """
        gram = self.gram
        minus_cross = -self.products.at(np.s_[:, len(gram.high) :])
        targets = self.squares.map(partial(to_like, other=gram.high))
        slices = cut(theta.T, 0)
        gradient = product(cut(gram, -1), slices).plus(minus_cross)
        squares = column_dots(slices, cut(gradient.plus(minus_cross), 0)).plus(targets).high
        rounding = roundoff * (targets.high + theta.high**2 @ gram.high.diagonal())
        return library(squares).where(squares > rounding, squares / 2, 0.0), gradient.T

    def gram_in(self, basis: Tensor) -> Tensor:
        """Return the mean of u uᵀ, for u = z·basis."""
        wide = widen(native(basis))
        return in_torch(matmul(wide.T, matmul(self.gram, wide)).high) / self.weight

    def cholesky(self, l2: Floats) -> Tensor:
        """Return [R, R⁻ᵀ cross] for RᵀR = gram + diag(l2), as good in float64 as QR would give.

        A ridge at the level of the sums' rounding takes it past dependent columns.
        """
        products = self.products
        penalty = to_like(l2 * self.weight, products.high)
        identity = to_like(np.eye(*products.high.shape), products.high)
        ridge = len(l2) * EPSILON**2 / 4
        while True:
            added = two_sum(penalty, ridge * (products.high.diagonal() + penalty))
            hessian = products.plus(added.map(lambda part: identity * part[:, None]))
            found = in_torch(cholesky_rows(hessian).high)
            if found.isfinite().all() or ridge > 1:
                return cast(Tensor, found / self.weight**0.5)
            ridge *= 16


class Moments(NamedTuple):
    """These are weighted means over the rows, in the solver's units."""

    gram: Tensor  # (p, p), of z zᵀ
    cross: Tensor  # (p, k), of z tᵀ
    squares: Floats  # (k,), of t²
    means: Floats  # (p + k,), of z and t
    roundoff: float  # the error of any of them, over the root mean squares of its two columns
    exact: ExactSums | None
