"""What the columns are, and their standard units.

In standard units a column is shifted by its mean, and scaled by a power of two to at most 1. The
loop trains h = θ·z, where z is a row in these units, led by a 1 if there is an intercept. Facts
about columns are NumPy arrays on the host, whatever the rows' device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.devices import CPU
from ..support.double_double import Wide, power_of_two, two_sum, widen
from ..support.tensors import Floats, Native, library, readable, to_device

LONG_INTEGERS = (torch.int64, torch.uint64)  # such as nanosecond timestamps: float64 rounds them


class Schema(NamedTuple):
    """A schema has the shapes, types and names of X and y."""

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
            dtype = torch.promote_types(dtype, later.dtype)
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
    """An extent has the range and the mean of every column of X and then y."""

    least: Floats
    most: Floats
    mean: Floats
    whole: NDArray[np.bool_]  # true for a column of whole numbers
    weight: float  # of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        return Extent(
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
            self.mean + (other.mean - self.mean) * (other.weight / weight),
            self.whole & other.whole,
            weight,
        )

    @property
    def largest(self) -> Floats:
        return np.maximum(-self.least, self.most)

    @property
    def centre(self) -> Floats:
        """Return the mean, made exact for a constant column."""
        return np.minimum(np.maximum(self.mean, self.least), self.most)

    def reach(self, shift: Floats) -> Floats:
        """Return how far each column goes from its shift."""
        return np.maximum(self.most - shift, shift - self.least)

    def scale(self, shift: Floats, least: Floats | float = 0.0) -> Floats:
        """Return the powers of two that take the shifted columns to at most 1."""
        reach = self.reach(shift)
        return np.asarray(power_of_two(np.maximum(np.where(reach > 0, reach, self.largest), least)))


@dataclass(frozen=True)
class Scaling:
    """A scaling shifts and scales some columns, and may put a column of ones before them."""

    intercept: bool
    shift: Floats
    scale: Floats

    @property
    def size(self) -> int:
        return self.intercept + len(self.shift)

    @property
    def columns(self) -> slice:
        """Return the places of the columns among the terms, which is after any intercept."""
        return slice(1 if self.intercept else 0, None)

    def rounded(self, *parts: Tensor) -> Native:
        """Put the parts side by side, and shift and scale them in float64."""
        shift, scale = self.on_device(parts[0].device)
        if not (parts[0].is_cpu or any(part.dtype in LONG_INTEGERS for part in parts)):
            # One kernel does it all, and rounds alike, since x / scale is exact.
            found = shift.new_empty(len(parts[0]), self.size)
            found[:, : self.intercept] = 1
            widths = [int(self.intercept), *(part.shape[1] for part in parts)]
            each = (whole.split(widths, dim=-1)[1:] for whole in (-shift / scale, scale, found))
            for part, origin, by, out in zip(parts, *each, strict=True):
                torch.addcdiv(origin, part, by, out=out)
            return found
        high, low = widened(parts, self.intercept)
        high -= shift
        if low is not None:
            high += low
        high /= scale
        return high

    def unrounded(self, *parts: Tensor) -> Wide:
        """Do as `rounded` does, without any rounding."""
        high, low = widened(parts, self.intercept)
        shift, scale = self.on_device(parts[0].device)
        shifted = two_sum(high, -shift) if low is None else Wide(high, low).plus(widen(-shift))
        for part in shifted:
            part /= scale
        return shifted

    def lead(self, columns: NDArray[Any], value: float) -> NDArray[Any]:
        """Put `value` in the intercept's place before the columns, if there is an intercept."""
        if not self.intercept:
            return columns
        first = (value,) if columns.ndim == 1 else [[value]] * len(columns)
        return np.concatenate([first, columns], axis=-1)

    def on_device(self, device: torch.device) -> Native:
        """Return the shifts and the scales, which are sent to each device once."""
        if device not in self._copies:
            both = self.lead(self.shift, 0.0), self.lead(self.scale, 1.0)
            self._copies[device] = both if device == CPU else to_device(np.array(both), device)
        return self._copies[device]

    @cached_property
    def _copies(self) -> dict[torch.device, Native]:
        return {}


@dataclass(frozen=True)
class Units(Scaling):
    """These are the standard units of X. Without an intercept nothing is shifted."""

    precision: Floats  # (d,), the relative rounding error that each column arrived with
    steady: NDArray[np.bool_]  # (d,), true where a column varies by no more than a few such errors

    @cached_property
    def origin(self) -> Floats:
        """Return z for the row x = 0, (p,). The user's intercept is the prediction there."""
        return self.lead(-self.shift / self.scale, 1.0)


def standard_units(
    extent: Extent, schema: Schema, intercept: bool, least_scale: Floats
) -> tuple[Units, Scaling]:
    """Choose the units of X, and those of y."""
    d = schema.columns
    shift = extent.centre if intercept else np.zeros_like(extent.mean)
    scale = extent.scale(shift, np.concatenate([least_scale, np.zeros(schema.outputs)]))
    if (np.abs(np.log2(scale[d:, None]) - np.log2(scale[:d])) > 1000).any():
        raise InputError(
            "The target and a column differ in size by more than 1e300, so float64 cannot hold "
            "the coefficient. Use other units for one of them."
        )
    whole = extent.whole[:d]
    largest = extent.largest[:d]
    is_exact = whole & (largest * schema.precision <= 2)  # whole numbers that their type holds
    precision = np.where(is_exact, 0.0, schema.precision)
    # Large whole numbers that differ in the last bits are times or counts, not a jittery constant.
    steady = ((extent.most - extent.least)[:d] <= 4 * precision * largest) & ~whole & intercept
    units = Units(intercept, shift[:d], scale[:d], precision, steady)
    return units, Scaling(False, shift[d:], scale[d:])


def widened(parts: Sequence[Tensor], ones: bool) -> tuple[Native, Native | None]:
    """Return the parts side by side in float64, and what that rounds off any long integers."""
    end = int(ones)
    shape = len(parts[0]), end + sum(part.shape[1] for part in parts)
    if parts[0].is_cpu:  # NumPy's loops are quickest along the longer axis
        high: Native = np.empty(shape, order="F" if shape[1] <= 64 else "C")
    else:
        high = parts[0].new_empty(shape, dtype=torch.float64)
    high[:, :end] = 1
    xp = library(high)
    low = None
    for values in map(readable, parts):
        at = np.s_[:, end : end + values.shape[1]]
        end += values.shape[1]
        if values.dtype in (xp.int64, xp.uint64):
            low = xp.zeros_like(high) if low is None else low
            bits = values.view(xp.int64)
            high[at] = (bits & ~0x7FF).view(values.dtype)
            low[at] = bits & 0x7FF
            high[at], low[at] = two_sum(high[at], low[at])
        else:
            high[at] = values
    return high, low
