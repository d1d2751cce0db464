"""Compiled loops that read each row of X from memory once, for its residual and its gradient."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...support.compiling import CACHE_LINE, add_and_clear, compiled, four_products, prefetch
from ...support.tensors import Floats

Given: TypeAlias = tuple[Floats, Floats, Floats, Floats, Floats]  # shift, W, b, T and v

PREFETCH = 512  # how many numbers ahead to start loading
PIECE = 64  # numbers
ROWS = 128  # summed in float64 before their sum joins the compensated total
COLUMN_ROWS = 256  # the same down a column, where vector lanes split the sum


# Both kernels find r = b + w·(x − shift) − t for each row, and add to `totals`, (k, 2, d + 2), the
# sums of v r (x − shift), then of v r, then of v r². An empty v means weights of 1.


@compiled(reorder_sums=True)
def by_rows(flat: NDArray[Any], stride: int, given: Given, totals: Floats) -> None:
    """For X whose row i is flat[i * stride :][:d]. Four rows share each load of shift and w.

    They come from the four quarters of X, because memory serves four streams faster than one.
    """
    shift, W, b, T, v = given
    m = len(T)
    d = len(shift)
    line = CACHE_LINE // flat.itemsize
    part = np.zeros(d + 2)
    quarter = (m + 3) // 4
    head = d if d < 4 * PIECE else d % PIECE
    ahead = stride * max(1, PREFETCH // d)
    for start in range(0, quarter, ROWS // 4):
        for k in range(len(W)):
            w = W[k]
            for i in range(start, min(start + ROWS // 4, quarter)):
                # Past the end, a row repeats the last one and counts for nothing.
                i1 = min(i + quarter, m - 1)
                i2 = min(i + 2 * quarter, m - 1)
                i3 = min(i + 3 * quarter, m - 1)
                x0 = flat[i * stride :]
                x1 = flat[i1 * stride :]
                x2 = flat[i2 * stride :]
                x3 = flat[i3 * stride :]
                h0, h1, h2, h3 = four_products(x0, x1, x2, x3, shift, w)
                for j in range(ahead, ahead + head, line):  # the rows to come load meanwhile
                    prefetch(x0, j)
                    prefetch(x1, j)
                    prefetch(x2, j)
                    prefetch(x3, j)
                r0 = h0 + b[k] - T[i, k]
                r1 = h1 + b[k] - T[i1, k]
                r2 = h2 + b[k] - T[i2, k]
                r3 = h3 + b[k] - T[i3, k]
                u0 = r0
                u1 = r1 * (i + quarter < m)
                u2 = r2 * (i + 2 * quarter < m)
                u3 = r3 * (i + 3 * quarter < m)
                if len(v):
                    u0 = u0 * v[i]
                    u1 = u1 * v[i1]
                    u2 = u2 * v[i2]
                    u3 = u3 * v[i3]
                for j in range(head):
                    s = shift[j]
                    first_two = u0 * (x0[j] - s) + u1 * (x1[j] - s)
                    part[j] += first_two + u2 * (x2[j] - s) + u3 * (x3[j] - s)
                for left in range(head, d, PIECE):  # long rows load a piece at a time
                    for j in range(ahead + left, ahead + left + PIECE, line):
                        prefetch(x0, j)
                        prefetch(x1, j)
                        prefetch(x2, j)
                        prefetch(x3, j)
                    for c in range(np.uint64(left), np.uint64(left + PIECE)):  # unsigned vectorises
                        s = shift[c]
                        first_two = u0 * (x0[c] - s) + u1 * (x1[c] - s)
                        part[c] += first_two + u2 * (x2[c] - s) + u3 * (x3[c] - s)
                part[d] += u0 + u1 + u2 + u3
                part[d + 1] += u0 * r0 + u1 * r1 + u2 * r2 + u3 * r3
            add_and_clear(totals[k], part)


@compiled(reorder_sums=True)
def by_columns(flat: NDArray[Any], down: int, across: int, given: Given, totals: Floats) -> None:
    """For X stored by columns, as in a DataFrame, or with rows too short for the vector units."""
    shift, W, b, T, v = given
    m = len(T)
    d = len(shift)
    part = np.zeros(d + 2)
    r = np.empty(COLUMN_ROWS)
    Z = np.empty((d, COLUMN_ROWS))
    for start in range(0, m, COLUMN_ROWS):
        n = min(COLUMN_ROWS, m - start)
        for j in range(d):
            x = flat[start * down + j * across :]
            z = Z[j]
            s = shift[j]
            if down == 1:
                for i in range(0, n, CACHE_LINE // flat.itemsize):
                    prefetch(x, across + i)
                for i in range(n):
                    z[i] = x[i] - s
            else:
                for i in range(n):
                    z[i] = x[np.uint64(i * down)] - s
        for k in range(len(W)):
            r[:] = b[k]
            for j in range(d):
                z = Z[j]
                w = W[k, j]
                for i in range(n):
                    r[i] += z[i] * w
            t = T[start:, k]
            weights = v[start:]
            total = 0.0
            squares = 0.0
            for i in range(n):
                residual = r[i] - t[i]
                r[i] = residual * weights[i] if len(v) else residual
                total += r[i]
                squares += r[i] * residual
            part[d] = total
            part[d + 1] = squares
            for j in range(d):
                z = Z[j]
                total = 0.0
                for i in range(n):
                    total += r[i] * z[i]
                part[j] = total
            add_and_clear(totals[k], part)
