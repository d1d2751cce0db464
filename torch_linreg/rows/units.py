"""Standard units: columns shifted by their means and scaled by powers of two to at most 1.

The loop trains t = θ·z, where z is a row in these units, led by a 1 if there is an intercept.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.double_double import Wide, two_sum, widen
from ..support.native import Native, beside, library, readable
from ..support.tensors import Batch, Floats
from .schema import Extent, Schema


@dataclass(frozen=True)
class Scaling:
    """A shift and a scale for each column. They are on the host, whatever the rows' device."""

    intercept: bool
    shift: Floats  # (d,), zeros without an intercept
    scale: Floats  # (d,)
    y_shift: Floats  # (k,)
    y_scale: Floats  # (k,)

    @staticmethod
    def of(shift: Floats, scale: Floats, d: int) -> "Scaling":
        return Scaling(True, shift[:d], scale[:d], shift[d:], scale[d:])

    def rounded(self, batch: Batch) -> Tensor:
        """(z, t), (n, p + k), in float64."""
        return cast(Tensor, self.shifted(batch.X, batch.y))

    def shifted(self, X: Native, y: Native) -> Native:
        """The same, in the library of X and y."""
        (high, low) = widened(X, y, self.intercept)
        (shift, scale) = self._beside(X)
        high -= shift
        if low is not None:
            high += low
        high /= scale
        return high

    def standardised(self, batch: Batch) -> Native:
        """z alone, (n, p), in a native array."""
        X = readable(batch.X)
        return self._of_features.shifted(X, X[:, :0])

    @cached_property
    def _of_features(self) -> "Scaling":
        return Scaling(self.intercept, self.shift, self.scale, np.empty(0), np.empty(0))

    def unrounded(self, batch: Batch) -> Wide:
        """(z, t) without any rounding, in native arrays."""
        X = readable(batch.X)
        y = readable(batch.y)
        (high, low) = widened(X, y, self.intercept)
        (shift, scale) = self._beside(X)
        shifted = two_sum(high, -shift) if low is None else Wide(high, low).plus(widen(-shift))
        for part in shifted:
            part /= scale
        return shifted

    def unrounded_apart(self, batch: Batch) -> tuple[Wide, Wide]:
        (Z, t), (Z_low, t_low) = map(self.split, self.unrounded(batch))
        return Wide(Z, Z_low), Wide(t, t_low)

    def split(self, rows: Native) -> tuple[Native, Native]:
        """z and t."""
        return rows[:, : self.size], rows[:, self.size :]

    def _beside(self, X: Native) -> tuple[Native, Native]:
        """The shifts and scales of all of (1, x, y), sent to each device once."""
        if (place := X.device if isinstance(X, Tensor) else None) not in self._copies:
            shift = np.concatenate([self.lead(self.shift, 0.0), self.y_shift])
            scale = np.concatenate([self.lead(self.scale, 1.0), self.y_scale])
            self._copies[place] = beside(shift, X), beside(scale, X)
        return self._copies[place]

    @cached_property
    def _copies(self) -> dict[torch.device | None, tuple[Native, Native]]:
        return {}

    def lead(self, columns: NDArray[Any], value: float) -> NDArray[Any]:
        """Put `value` in the intercept's place before the columns, if there is an intercept."""
        if not self.intercept:
            return columns
        return np.concatenate(
            ((value,) if columns.ndim == 1 else [[value]] * len(columns), columns), -1
        )

    @property
    def size(self) -> int:
        """p, the length of z."""
        return self.intercept + len(self.shift)


@dataclass(frozen=True)
class Units(Scaling):
    precision: Floats  # (d,), the relative rounding error that each column arrived with
    steady: NDArray[np.bool_]  # (d,), true where a column varies by no more than a few such errors

    @cached_property
    def origin(self) -> Floats:
        """z for the row x = 0, (p,). The user's intercept is the prediction there."""
        return self.lead(-self.shift / self.scale, 1.0)

    def coefficients(self, theta: Floats) -> tuple[Floats, Floats]:
        """w (..., k, d) and b (..., k) in the user's units."""
        weight = theta[..., self.intercept :] * (self.y_scale[:, None] / self.scale)
        at_origin = (theta * self.origin).sum(axis=-1) * self.y_scale + self.y_shift
        return weight, at_origin if self.intercept else np.zeros_like(at_origin)

    def exact_bias(self, theta: Wide) -> Floats:
        """b (k,) again, since finding it can cancel many digits."""
        high, low = theta.times(self.origin)
        terms = np.column_stack([high, low.sum(axis=1), self.y_shift / self.y_scale])
        return np.multiply([math.fsum(row) for row in terms.tolist()], self.y_scale)


def survey(extent: Extent, schema: Schema, intercept: bool, least_scale: Floats) -> Units:
    """Choose the units for the columns and the targets."""
    d = schema.columns
    (least, most, mean, whole, _) = extent
    largest = extent.largest
    shift = extent.centre if intercept else np.zeros_like(mean)
    scale = extent.scale(shift, np.concatenate([least_scale, np.zeros(schema.outputs)]))
    if (np.abs(np.log2(scale[d:, None]) - np.log2(scale[:d])) > 1000).any():
        raise InputError(
            "The target and a column differ in size by more than 1e300, so float64 cannot hold "
            "the coefficient. Use other units for one of them."
        )
    unrounded = whole[:d] & (largest[:d] * schema.precision <= 2)  # whole numbers their type holds
    precision = np.where(unrounded, 0.0, schema.precision)
    # Large whole numbers that differ in the last bits are times or counts, not a jittery constant.
    steady = ((most - least)[:d] <= 4 * precision * largest[:d]) & ~whole[:d] & intercept
    return Units(intercept, shift[:d], scale[:d], shift[d:], scale[d:], precision, steady)


def widened(X: Native, y: Native, ones: bool) -> tuple[Native, Native | None]:
    """(1, x, y) in float64, and what that rounds off any long integers."""
    xp = library(X)
    p = ones + X.shape[1]
    low = None
    if xp is np:  # its loops are quickest along the longer axis
        high = np.empty((len(X), p + y.shape[1]), order="F" if p < 64 else "C")
    else:
        high = X.new_empty(len(X), p + y.shape[1], dtype=torch.float64)
    high[:, :ones] = 1
    for values, at in (X, slice(int(ones), p)), (y, slice(p, None)):
        if values.dtype in (xp.int64, xp.uint64):
            bits = values.view(xp.int64)
            low = xp.zeros_like(high) if low is None else low
            high[:, at] = (bits & ~0x7FF).view(values.dtype)
            low[:, at] = bits & 0x7FF
            high[:, at], low[:, at] = two_sum(high[:, at], low[:, at])
        else:
            high[:, at] = values
    return high, low
