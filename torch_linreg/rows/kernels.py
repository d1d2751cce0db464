"""Compiled loops over X, which subtract its shift as they go and never write it out.

Value (i, j) of an array is flat[i * down + j * across]. Indices are unsigned where it matters,
since one that could count from the end stops a loop from vectorising.
"""

from typing import Any, TypeAlias

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from ..support.compiling import CACHE_LINE, add_and_clear, compiled, dsyrk, prefetch
from ..support.tensors import SHORT_SUM, Floats

Strided: TypeAlias = tuple[NDArray[Any], int, int, int, int]  # flat, down, across, rows, columns
Ranges: TypeAlias = tuple[Floats, Floats, Floats, NDArray[np.bool_]]  # shift, least, most, whole

AHEAD = 512  # how many numbers ahead to start loading
PIECE = 64  # numbers of a long row that load at a time
QUARTER = SHORT_SUM // 4  # rows
MAX_AHEAD = 256  # columns: beyond this, two tiles crowd the cache


@compiled(reorder_sums=True)
def products(X: Strided, shift: Floats, W: Floats, R: Floats, v: Floats, totals: Floats) -> None:
    """Take Zθ, or Zᵀs, or both while a row is in the cache. Each row of R is one target's.

    Unless W has no columns, r gains (X − shift)·w. Then, unless `totals` is empty, each compensated
    total (2, d) gains (X − shift)ᵀ·(v r), by way of short sums. An empty v means weights of 1.
    """
    flat, down, across, m, d = X
    part = np.zeros(d)
    line = CACHE_LINE // flat.itemsize
    ahead = down * max(1, AHEAD // d)

    # If X is stored by rows, four of them share each load of shift and w. They come from the four
    # quarters of X, because memory serves four streams faster than one.
    quarter = m // 4 if across == 1 else 0
    for start in range(0, quarter, QUARTER // 2):
        for k in range(len(R)):
            r = R[k]
            w = W[k]
            for i in range(uint64(start), uint64(min(start + QUARTER // 2, quarter))):
                i1 = i + uint64(quarter)
                i2 = i1 + uint64(quarter)
                i3 = i2 + uint64(quarter)
                x0 = i * uint64(down)
                x1 = i1 * uint64(down)
                x2 = i2 * uint64(down)
                x3 = i3 * uint64(down)
                h0 = h1 = h2 = h3 = 0.0
                for j in range(uint64(len(w))):
                    h0 += (flat[x0 + j] - shift[j]) * w[j]
                    h1 += (flat[x1 + j] - shift[j]) * w[j]
                    h2 += (flat[x2 + j] - shift[j]) * w[j]
                    h3 += (flat[x3 + j] - shift[j]) * w[j]
                s0 = r[i] = r[i] + h0
                s1 = r[i1] = r[i1] + h1
                s2 = r[i2] = r[i2] + h2
                s3 = r[i3] = r[i3] + h3
                if len(v):
                    s0 *= v[i]
                    s1 *= v[i1]
                    s2 *= v[i2]
                    s3 *= v[i3]
                for left in range(0, d if len(totals) else 0, PIECE):
                    right = min(left + PIECE, d)
                    for c in range(uint64(ahead + left), uint64(ahead + right), uint64(line)):
                        prefetch(flat, x0 + c)  # the next rows load meanwhile
                        prefetch(flat, x1 + c)
                        prefetch(flat, x2 + c)
                        prefetch(flat, x3 + c)
                    for j in range(uint64(left), uint64(right)):
                        c0 = shift[j]
                        first_two = s0 * (flat[x0 + j] - c0) + s1 * (flat[x1 + j] - c0)
                        part[j] += first_two + s2 * (flat[x2 + j] - c0) + s3 * (flat[x3 + j] - c0)
            if len(totals):
                add_and_clear(totals[k], part)

    # Any other rows are read down their columns.
    for start in range(4 * quarter, m, SHORT_SUM):
        for k in range(len(R)):
            r = R[k, start : start + SHORT_SUM]
            for j in range(W.shape[1]):
                x = flat[start * down + j * across :]
                centre = shift[j]
                weight = W[k, j]
                for i in range(0, len(r), line):
                    prefetch(x, across + i)
                for i in range(len(r)):
                    r[i] += (x[uint64(i * down)] - centre) * weight
            if len(totals):
                s = r * v[start : start + SHORT_SUM] if len(v) else r
                for j in range(d):
                    x = flat[start * down + j * across :]
                    centre = shift[j]
                    total = 0.0
                    for i in range(len(s)):
                        total += (x[uint64(i * down)] - centre) * s[i]
                    part[j] = total
                add_and_clear(totals[k], part)


@compiled(reorder_sums=False)
def condense(
    X: Strided, y: Strided, roots: Floats, tile: Floats, ranges: Ranges, terms: int, sums: Floats
) -> None:
    """Shift a few rows at a time into the tile, (width, SHORT_SUM), and have BLAS multiply that.

    `roots` are those of the weights, if there are any. BLAS sums so many `terms` at a time into
    sums[2]. That joins the compensated total in sums[:2] after a few of those, unless the rows end
    first. Each is the upper triangle of a flat matrix. The ranges may miss a NaN, but the sums
    do not.
    """
    m = X[3]
    width = len(tile)
    for start in range(0, m, SHORT_SUM):
        n = min(SHORT_SUM, m - start)
        _fill_tile(X, start, n, tile, 0, ranges)
        _fill_tile(y, start, n, tile, X[4], ranges)
        for i in range(n):
            tile[0, i] = 1
        if len(roots):
            for j in range(width):
                for i in range(n):
                    tile[j, i] *= roots[uint64(start + i)]
        for first in range(0, n, terms):
            address = tile[0, first:].ctypes.data
            dsyrk(width, min(terms, n - first), address, SHORT_SUM, sums[2].ctypes.data)
        if start + n < m and (start + n) % (terms * terms // 8) == 0:
            add_and_clear(sums, sums[2])


@compiled(reorder_sums=False)
def _fill_tile(
    values: Strided, start: int, n: int, tile: Floats, first: int, ranges: Ranges
) -> None:
    """Copy n rows into the tile, note their ranges, and shift them.

    A column has QUARTER leasts and mosts, so that the loop vectorises. Past the end, its first row
    repeats.
    """
    x, down, across, _, d = values
    shift, least, most, whole = ranges
    for j in range(first, first + d):
        top = start * down + (j - first) * across
        if d <= MAX_AHEAD:
            # The next tile loads meanwhile: this column of it, or if stored by rows, a like share.
            ahead = top + SHORT_SUM if down == 1 else start * down + (down + j - first) * SHORT_SUM
            for i in range(0, SHORT_SUM, CACHE_LINE // x.itemsize):
                prefetch(x, ahead + i)
        if down == 1:
            for i in range(n):
                tile[1 + j, i] = x[uint64(top + i)]
        else:
            for i in range(n):
                tile[1 + j, i] = x[uint64(top + i * down)]
        for i in range(n, SHORT_SUM):
            tile[1 + j, i] = x[top]

        for i in range(QUARTER):
            a = tile[1 + j, i]
            b = tile[1 + j, i + QUARTER]
            c = tile[1 + j, i + 2 * QUARTER]
            e = tile[1 + j, i + 3 * QUARTER]
            lane = uint64(j * QUARTER + i)
            least[lane] = min(min(min(a, b), min(c, e)), least[lane])
            most[lane] = max(max(max(a, b), max(c, e)), most[lane])
        is_whole = whole[j]
        if is_whole:
            for i in range(n):
                is_whole &= tile[1 + j, i] == np.rint(tile[1 + j, i])
        whole[j] = is_whole
        centre = shift[j]
        for i in range(n):
            tile[1 + j, i] -= centre


def strided(X: NDArray[Any]) -> Strided:
    """Describe a matrix of floats for a kernel. One of any other type is copied."""
    X = X if X.dtype in ("f4", "f8") else X.astype(float)
    m, d = X.shape
    down, across = (stride // X.itemsize for stride in X.strides)
    span = (m - 1) * down + (d - 1) * across + 1
    return np.lib.stride_tricks.as_strided(X, (span,), (X.itemsize,)), down, across, m, d
