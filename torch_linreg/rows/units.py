"""What the columns are, and how far their values reach.

Standard units: columns shifted by their means and scaled by powers of two to at most 1.

The loop trains t = θ·z, where z is a row in these units, led by a 1 if there is an intercept.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.double_double import Wide, power_of_two, two_sum, widen
from ..support.tensors import Batch, Floats, Native, beside, library, readable

LONG_INTEGERS = (torch.int64, torch.uint64)  # such as nanosecond timestamps: float64 rounds them


class Schema(NamedTuple):
    columns: int  # d, of X
    outputs: int  # k, of y
    dtype: torch.dtype  # of X
    precision: Floats  # (d,), the relative rounding error that each column arrived with
    names: list[str] | None  # of X's columns, if it named them
    targets: list[str] | None  # of y's columns; None if y was flat
    home: torch.device  # where X was given
    y_precision: float = 0.0  # the coarsest of y's columns
    weighted: bool = False  # whether any rows were given weights

    def merge(self, later: "Schema") -> "Schema":
        if (self.columns, self.names, self.targets) != (later.columns, later.names, later.targets):
            raise InputError(
                f"The batches disagree on their columns: {self.names or self.columns} with targets "
                f"{self.targets or 1}, then {later.names or later.columns} with "
                f"{later.targets or 1}. Give every batch and rank the same ones, in the same order."
            )
        dtypes = {self.dtype, later.dtype}
        dtype = self.dtype
        if all(kind.is_floating_point for kind in dtypes):
            dtype = torch.promote_types(self.dtype, later.dtype)
        elif len(dtypes) > 1:
            dtype = torch.int64 if dtypes.intersection(LONG_INTEGERS) else torch.float64
        return self._replace(
            dtype=dtype,
            precision=np.maximum(self.precision, later.precision),
            home=later.home if self.home.type == "cpu" else self.home,
            y_precision=max(self.y_precision, later.y_precision),
            weighted=self.weighted or later.weighted,
        )


class Extent(NamedTuple):
    """Of every column of X and then y."""

    least: Floats
    most: Floats
    mean: Floats
    whole: NDArray[np.bool_]  # true for a column of whole numbers
    weight: float  # of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        least = np.minimum(self.least, other.least)
        most = np.maximum(self.most, other.most)
        mean = self.mean + (other.mean - self.mean) * (other.weight / weight)
        return Extent(least, most, mean, self.whole & other.whole, weight)

    @property
    def largest(self) -> Floats:
        return np.maximum(-self.least, self.most)

    @property
    def centre(self) -> Floats:
        """The mean, made exact for a constant column."""
        return np.minimum(np.maximum(self.mean, self.least), self.most)

    def scale(self, shift: Floats, least: Floats | float = 0.0) -> Floats:
        """For each column less its shift, the power of two that takes it to at most 1."""
        reach = np.maximum(self.most - shift, shift - self.least)
        return np.asarray(power_of_two(np.maximum(np.where(reach > 0, reach, self.largest), least)))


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
