"""Compiled products with X less a shift, which is never written out.

Value (i, j) is flat[i * down + j * across]. Rows are taken from the four quarters of X at once,
because memory serves four streams faster than one.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...support.compiling import compiled, four_products
from ...support.tensors import Floats


@compiled(reorder_sums=True)
def predict(
    flat: NDArray[Any], down: int, across: int, shift: Floats, w: Floats, h: Floats
) -> None:
    """h += (X − shift)·w."""
    m = len(h)
    d = len(shift)
    quarter = m // 4 if across == 1 else 0
    for i in range(quarter):
        x0 = flat[i * down :]
        x1 = flat[(i + quarter) * down :]
        x2 = flat[(i + 2 * quarter) * down :]
        x3 = flat[(i + 3 * quarter) * down :]
        h0, h1, h2, h3 = four_products(x0, x1, x2, x3, shift, w)
        h[i] += h0
        h[i + quarter] += h1
        h[i + 2 * quarter] += h2
        h[i + 3 * quarter] += h3
    rest = h[4 * quarter :]
    for j in range(d):
        x = flat[4 * quarter * down + j * across :]
        centre = shift[j]
        weight = w[j]
        if down == 1:
            for i in range(len(rest)):
                rest[i] += (x[i] - centre) * weight
        else:
            for i in range(len(rest)):
                rest[i] += (x[np.uint64(i * down)] - centre) * weight


@compiled(reorder_sums=True)
def gather(flat: NDArray[Any], down: int, across: int, shift: Floats, s: Floats, g: Floats) -> None:
    """g += (X − shift)ᵀ·s."""
    m = len(s)
    d = len(shift)
    quarter = m // 4 if across == 1 else 0
    for i in range(quarter):
        x0 = flat[i * down :]
        x1 = flat[(i + quarter) * down :]
        x2 = flat[(i + 2 * quarter) * down :]
        x3 = flat[(i + 3 * quarter) * down :]
        s0 = s[i]
        s1 = s[i + quarter]
        s2 = s[i + 2 * quarter]
        s3 = s[i + 3 * quarter]
        for j in range(d):
            first_two = s0 * (x0[j] - shift[j]) + s1 * (x1[j] - shift[j])
            g[j] += first_two + s2 * (x2[j] - shift[j]) + s3 * (x3[j] - shift[j])
    rest = s[4 * quarter :]
    for j in range(d):
        x = flat[4 * quarter * down + j * across :]
        centre = shift[j]
        total = 0.0
        if down == 1:
            for i in range(len(rest)):
                total += (x[i] - centre) * rest[i]
        else:
            for i in range(len(rest)):
                total += (x[np.uint64(i * down)] - centre) * rest[i]
        g[j] += total
