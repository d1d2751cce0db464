"""Standard units: columns shifted by their means and scaled by powers of two to at most 1.

The loop trains t = θ·z, where z is a row in these units, led by a 1 if there is an intercept.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..errors import InputError
from ..support.double_double import Wide, matmul, power_of_two, two_sum, widen
from ..support.tensors import Batch
from .source import Rows

MAX_MAGNITUDE = 1e300
LONG_INTEGERS = (torch.int64, torch.uint64)  # such as nanosecond timestamps: float64 rounds them


@dataclass(frozen=True)
class Units:
    intercept: bool
    shift: Tensor  # (d,), zeros without an intercept
    scale: Tensor  # (d,)
    y_shift: Tensor  # (k,)
    y_scale: Tensor  # (k,)
    precision: Tensor  # (d,), the relative rounding error that each column arrived with
    steady: Tensor  # (d,), true where a column varies by no more than a few such errors

    def features(self, X: Tensor) -> Tensor:
        """z, (n, p), rounded to float64."""
        Z = self.shift.new_empty(len(X), self.size)
        Z[:, : self.intercept] = 1
        columns = Z[:, self.intercept :].copy_(X).sub_(self.shift)
        if X.dtype in LONG_INTEGERS:
            columns.add_(_exactly(X).low)
        columns.div_(self.scale)
        return Z

    def targets(self, y: Tensor) -> Tensor:
        """t, (n, k), rounded to float64."""
        if y.dtype in LONG_INTEGERS:
            return _shifted(y, self.y_shift, self.y_scale).high
        return (y.double() - self.y_shift) / self.y_scale

    def unrounded(self, batch: Batch) -> tuple[Wide, Wide]:
        """z and t without any rounding."""
        high, low = _shifted(batch.X, self.shift, self.scale)
        Z = Wide(self.lead(high, 1.0), self.lead(low, 0.0))
        return Z, _shifted(batch.y, self.y_shift, self.y_scale)

    def lead(self, columns: Tensor, value: float) -> Tensor:
        """Put `value` in the intercept's place before the columns, if there is an intercept."""
        return torch.nn.functional.pad(columns, (int(self.intercept), 0), value=value)

    @property
    def size(self) -> int:
        """p, the length of z."""
        return self.intercept + len(self.shift)

    @cached_property
    def origin(self) -> Tensor:
        """z for the row x = 0, (1, p). The user's intercept is the prediction there."""
        return self.lead(-self.shift / self.scale, 1.0)[None]

    def coefficients(self, theta: Wide) -> tuple[Tensor, Tensor]:
        """w (..., k, d) and b (..., k) in the user's units. Finding b can cancel many digits."""
        weight = theta.high[..., self.intercept :] * (self.y_scale[:, None] / self.scale)
        if not self.intercept:
            return weight, weight.new_zeros(weight.shape[:-1])
        at_origin = matmul(theta, widen(self.origin.T))
        high, low = (part[..., 0] * self.y_scale for part in at_origin)
        return weight, Wide(high, low).plus(widen(self.y_shift)).high


def survey(rows: Rows, intercept: bool, least_scale: Tensor, targets: bool) -> Units:
    """Choose the units in one pass over the rows: for the columns, and if asked the targets."""
    d = rows.schema.columns
    least, most, mean, whole, _ = rows.extent()
    largest = torch.maximum(-least, most)
    if not (largest <= MAX_MAGNITUDE).all():
        raise InputError(f"The data has numbers beyond {MAX_MAGNITUDE:g}. Use larger units.")

    # Clamping makes the shift of a constant column exact.
    shift = mean.clamp(least, most) if intercept else torch.zeros_like(mean)
    reach = torch.maximum(most - shift, shift - least)
    reach = torch.where(reach > 0, reach, largest)
    scale, y_scale = power_of_two(reach[:d].maximum(least_scale)), power_of_two(reach[d:])
    if not targets:
        shift[d:], y_scale[:] = 0, 1
    if ((y_scale.log2()[:, None] - scale.log2()).abs() > 1000).any():
        raise InputError(
            "The target and a column differ in size by more than 1e300, so float64 cannot hold "
            "the coefficient. Use other units for one of them."
        )
    precision = rows.schema.precision.to(rows.device)
    unrounded = whole[:d] & (largest[:d] * precision <= 2)  # whole numbers that their type holds
    precision = precision.masked_fill(unrounded, 0)
    # Large whole numbers that differ in the last bits are times or counts, not a jittery constant.
    steady = ((most - least)[:d] <= 4 * precision * largest[:d]) & ~whole[:d] & intercept
    return Units(intercept, shift[:d], scale, shift[d:], y_scale, precision, steady)


def _exactly(values: Tensor) -> Wide:
    if values.dtype not in LONG_INTEGERS:
        return widen(values.double())
    bits = values.view(torch.int64)
    last_bits = bits & 0x7FF
    return two_sum((bits - last_bits).view(values.dtype).double(), last_bits.double())


def _shifted(values: Tensor, shift: Tensor, scale: Tensor) -> Wide:
    if values.dtype in LONG_INTEGERS:
        high, low = _exactly(values).plus(widen(-shift))
    else:
        high, low = two_sum(values.double(), -shift)
    return Wide(high.div_(scale), low.div_(scale))
