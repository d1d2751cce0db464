"""Arithmetic with about 32 digits, on numbers held as the sum of two float64 arrays."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from .tensors import Floats, Native, library, on_host, to_like

EPSILON = 2.0**-52
SLICE_BITS = 18
MAX_TERMS = 2**14  # 18 + 18 bits in a product, 14 for its sum and 2 for adding sums: under 53
HOST_ROWS = 256  # of a factor: a GPU would launch some 170 kernels for each

Slices: TypeAlias = list[Native]


class Wide(NamedTuple):
    """The number is high + low, where `high` is that sum rounded to float64."""

    high: Native
    low: Native

    def plus(self, other: "Wide") -> "Wide":
        high, low = two_sum(self.high, other.high)
        return two_sum(high, low + (self.low + other.low))

    def times(self, factor: "Native | Wide") -> "Wide":
        """Multiply by Dekker's method, in which halves of 26 bits multiply exactly."""
        main = factor.high if isinstance(factor, Wide) else factor
        a, a_rest = _halves(self.high)
        b, b_rest = _halves(main)
        high = self.high * main
        low = ((a * b - high) + a * b_rest + a_rest * b) + a_rest * b_rest + self.low * main
        return two_sum(high, low + self.high * factor.low if isinstance(factor, Wide) else low)

    def map(self, exact: Callable[[Native], Native]) -> "Wide":
        """Apply something that never rounds, such as padding or scaling by a power of two."""
        return Wide(exact(self.high), None if self.low is None else exact(self.low))

    def at(self, index: Any) -> "Wide":
        return Wide(self.high[index], self.low[index])

    def __neg__(self) -> "Wide":
        return Wide(-self.high, -self.low)

    @property
    def T(self) -> "Wide":
        return Wide(self.high.T, self.low.T)


def widen(values: Native) -> Wide:
    return Wide(
        values, np.zeros(values.shape) if library(values) is np else torch.zeros_like(values)
    )


def each_plus(a: tuple[Wide, Wide], b: tuple[Wide, Wide]) -> tuple[Wide, Wide]:
    return a[0].plus(b[0]), a[1].plus(b[1])


def two_sum(a: Native, b: Native) -> Wide:
    """Return a + b and its exact rounding error (Knuth)."""
    high = a + b
    b_kept = high - a
    low = b_kept - high  # in place from here, since fresh memory costs as much as the arithmetic
    low += a
    b_kept -= b
    low -= b_kept
    return Wide(high, low)


def _halves(values: Native) -> tuple[Native, Native]:
    stretched = values * (2.0**27 + 1)
    upper = stretched - (stretched - values)
    return upper, values - upper


def power_of_two(values: Native) -> Native:
    """Return the next power of two above each value (1 for 0). Scaling by one never rounds."""
    if library(values) is np:
        return np.ldexp(1.0, np.frexp(values)[1])
    return torch.where(values == 0, 1.0, values / torch.frexp(values)[0])


def cut(matrix: Wide, dim: int | tuple[int, int], bits: int = SLICE_BITS) -> Slices:
    """Cut three slices of so many bits and a rest, on a grid that is shared along `dim`."""
    rest = matrix.high
    largest = (
        abs(rest).max(dim, keepdims=True) if library(rest) is np else rest.abs().amax(dim, True)
    )
    carrier = power_of_two(largest) * (1.5 * 2.0**52)
    slices = []
    for _ in range(3):
        carrier = carrier * 2.0**-bits  # adding it rounds to a multiple of this slice's grid
        part = rest + carrier
        part -= carrier
        slices.append(part)
        rest = rest - part if len(slices) == 1 else operator.isub(rest, part)
    rest += matrix.low
    return [*slices, rest]


def product(
    a: Slices, b: Slices, multiply: Callable[[Native, Native], Native] = operator.matmul
) -> Wide:
    """Return A @ B, for operands cut along the axis that is summed, of at most MAX_TERMS terms.

    Products of slices fit in float64 whatever order they are summed in, so an ordinary matrix
    multiplication gives them exactly (Ozaki's scheme). Only the last 2⁻⁵⁴ of the result rounds.
    """
    first = multiply(a[0], b[0])
    second = multiply(a[0], b[1]) + multiply(a[1], b[0])
    third = multiply(a[0], b[2]) + multiply(a[1], b[1]) + multiply(a[2], b[0])
    tail = multiply(a[0], b[3])
    b_rest = b[3]
    for i in (1, 2, 3):
        b_rest = b_rest + b[3 - i]
        tail = tail + multiply(a[i], b_rest)
    return added_up([first, second, third, tail])


def sliced_product(A: Wide, coarse: Floats, fine: Floats, bits: int) -> Wide:
    """Return A @ (coarse + fine), where so many bits of A multiply `coarse` exactly.

    It takes two such slices, and so has twice that many bits beyond float64's. That is less than
    `product` has, for a fifth of the work. The two parts of the result may overlap.
    """
    largest = np.maximum.reduce(abs(A.high), 1, keepdims=True)
    carrier = np.ldexp(1.5 * 2.0 ** (52 - bits), np.frexp(largest)[1])
    first = (A.high + carrier) - carrier
    rest = A.high - first
    carrier *= 2.0**-bits
    second = (rest + carrier) - carrier
    parts = np.concatenate([first, second, (rest - second) + A.low]) @ coarse
    k = len(first)
    high, low = two_sum(parts[:k], parts[k : 2 * k])
    return Wide(high, low + (parts[2 * k :] + A.high @ fine))


def added_up(parts: Slices) -> Wide:
    """Add four parts, from the largest down."""
    high, low = two_sum(parts[0], parts[1])
    high, lower = two_sum(high, parts[2])
    return two_sum(high, low + lower + parts[3])


def matmul(A: Wide, B: Wide) -> Wide:
    return product(cut(A, -1), cut(B, 0))


def column_dots(a: Slices, b: Slices) -> Wide:
    """Return the diagonal of Aᵀ B."""
    return product(a, b, lambda one, other: (one * other).sum(0))


def inverse_root(square: Wide) -> Wide:
    """Return 1/√square by one step of Newton's method; 0 for 0, and NaN below."""
    zero = square.high == 0
    rough = ~zero / library(zero).sqrt(square.high + zero)
    high, low = square.times(rough).times(rough)
    return two_sum(rough, rough * ((1 - high) - low) / 2)


def cholesky_rows(rows: Wide) -> Wide:
    """Turn [A B] into [R R⁻ᵀB], for a square A = RᵀR. A zero in A's diagonal gives zeros."""
    n = len(rows.high)
    half = len(rows.high) // 2
    if n <= HOST_ROWS and library(rows.high) is torch:
        return cholesky_rows(rows.map(on_host)).map(lambda part: to_like(part, rows.high))
    if n == 1:
        return rows.times(inverse_root(rows.map(lambda part: part[:, :1])))
    top = cholesky_rows(rows.map(lambda part: part[:half]))
    right = cut(top.map(lambda part: part[:, half:]), 0)
    explained = product([part[:, : n - half].T for part in right], right)
    bottom = cholesky_rows(rows.map(lambda part: part[half:, half:]).plus(-explained))
    found = rows.map(library(rows.high).zeros_like)
    for whole, upper, lower in zip(found, top, bottom, strict=True):
        whole[:half] = upper
        whole[half:, half:] = lower
    return found
