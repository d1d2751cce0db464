"""Arithmetic with about 32 digits, on numbers held as the sum of two float64 tensors."""

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

EPSILON = 2.0**-52
SLICE_BITS = 18
MAX_TERMS = 2**14  # 18 + 18 bits in a product, 14 for its sum and 2 for adding sums: under 53

Slices: TypeAlias = list[Tensor]


class Wide(NamedTuple):
    """high + low, where `high` is that sum rounded to float64."""

    high: Tensor
    low: Tensor

    def plus(self, other: "Wide") -> "Wide":
        high, low = two_sum(self.high, other.high)
        return two_sum(high, low + (self.low + other.low))

    def times(self, factor: Tensor) -> "Wide":
        """Dekker's product: halves of 26 bits multiply exactly."""
        (a, a_rest), (b, b_rest) = _halves(self.high), _halves(factor)
        high = self.high * factor
        low = ((a * b - high) + a * b_rest + a_rest * b) + a_rest * b_rest
        return two_sum(high, low + self.low * factor)

    def __neg__(self) -> "Wide":
        return Wide(-self.high, -self.low)

    @property
    def T(self) -> "Wide":
        return Wide(self.high.T, self.low.T)


def widen(values: Tensor) -> Wide:
    return Wide(values, torch.zeros_like(values))


def two_sum(a: Tensor, b: Tensor) -> Wide:
    """a + b and its exact rounding error (Knuth)."""
    high = a + b
    b_kept = high - a
    return Wide(high, (a - (high - b_kept)) + (b - b_kept))


def _halves(values: Tensor) -> tuple[Tensor, Tensor]:
    stretched = values * (2.0**27 + 1)
    upper = stretched - (stretched - values)
    return upper, values - upper


def power_of_two(values: Tensor) -> Tensor:
    """The next power of two above each value (1 for 0). Scaling by one never rounds."""
    mantissa, _ = torch.frexp(values)
    return torch.where(values == 0, 1.0, values / mantissa)


def cut(matrix: Wide, dim: int | tuple[int, int]) -> Slices:
    """Three slices of 18 bits and the rest, on a grid shared by all numbers along `dim`."""
    rest = matrix.high
    grid = power_of_two(rest.abs().amax(dim, keepdim=True))
    slices = []
    for _ in range(3):
        grid = grid * 2.0**-SLICE_BITS
        carrier = grid * (1.5 * 2.0**52)  # adding it rounds to a multiple of the grid
        slices.append((rest + carrier).sub_(carrier))
        rest = rest - slices[-1]
    return [*slices, rest.add_(matrix.low)]


def product(a: Slices, b: Slices) -> Wide:
    """A @ B, for operands cut along the axis that is summed, of at most MAX_TERMS terms.

    Products of slices fit in float64 whatever order they are summed in, so an ordinary matrix
    multiplication gives them exactly (Ozaki's scheme). Only the last 2⁻⁵⁴ of the result rounds.
    """
    first = a[0] @ b[0]
    second = a[0] @ b[1] + a[1] @ b[0]
    third = a[0] @ b[2] + a[1] @ b[1] + a[2] @ b[0]
    tail, b_rest = a[0] @ b[3], b[3]
    for i in (1, 2, 3):
        b_rest = b_rest + b[3 - i]
        tail = tail + a[i] @ b_rest
    return two_sum(first, second).plus(two_sum(third, tail))


def matmul(A: Wide, B: Wide) -> Wide:
    return product(cut(A, -1), cut(B, 0))
