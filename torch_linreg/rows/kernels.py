"""A compiled loop that reads rows once: it shifts a few into a tile, and has BLAS multiply that.

Value (i, j) of an array is flat[i * down + j * across]. The extent may miss a NaN, but the products
do not. Indices are unsigned, since one that could count from the end stops a loop vectorising.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy import uint64
from numpy.typing import NDArray

from ..support.compiling import CACHE_LINE, add_and_clear, compiled, dsyrk, prefetch
from ..support.tensors import SHORT_SUM, Floats

Strided: TypeAlias = tuple[NDArray[Any], int, int, int, int]  # flat, down, across, rows and columns
Noted: TypeAlias = tuple[Floats, Floats, Floats, NDArray[np.bool_]]  # shift, least, most and whole

QUARTER = SHORT_SUM // 4  # rows
MAX_AHEAD = 256  # columns: beyond this, two tiles crowd the cache


@compiled(reorder_sums=False)
def condense(
    X: Strided, y: Strided, roots: Floats, tile: Floats, noted: Noted, terms: int, sums: Floats
) -> None:
    """The tile is (width, SHORT_SUM). `roots` are those of the weights, if there are any.

    BLAS sums so many `terms` at a time into sums[2], which joins the compensated total in sums[:2]
    after a few of those, unless the rows end first. Each is the upper triangle of a flat matrix.
    """
    m = X[3]
    width = len(tile)
    for start in range(0, m, SHORT_SUM):
        n = min(SHORT_SUM, m - start)
        _stage(X, start, n, tile, 0, noted)
        _stage(y, start, n, tile, X[4], noted)
        for i in range(n):
            tile[0, i] = 1
        for j in range(width if len(roots) else 0):
            for i in range(n):
                tile[j, i] *= roots[uint64(start + i)]
        for first in range(0, n, terms):
            dsyrk(
                width,
                min(terms, n - first),
                tile[0, first:].ctypes.data,
                SHORT_SUM,
                sums[2].ctypes.data,
            )
        if start + n < m and (start + n) % (terms * terms // 8) == 0:
            add_and_clear(sums, sums[2])


@compiled(reorder_sums=False)
def _stage(values: Strided, start: int, n: int, tile: Floats, first: int, noted: Noted) -> None:
    """A column has QUARTER leasts and mosts, to vectorise. Past the end, its first row repeats."""
    (x, down, across, _, d) = values
    (shift, least, most, whole) = noted
    for j in range(first, first + d):
        top = start * down + (j - first) * across
        centre = shift[j]
        is_whole = whole[j]
        # The next tile loads meanwhile: this column of it, or if stored by rows, a like share.
        ahead = (
            top + SHORT_SUM if down == 1 else (start + SHORT_SUM) * down + (j - first) * SHORT_SUM
        )
        for i in range(0, SHORT_SUM * (d <= MAX_AHEAD), CACHE_LINE // x.itemsize):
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
            lane = uint64(j * QUARTER + i)
            c = tile[1 + j, i + 2 * QUARTER]
            e = tile[1 + j, i + 3 * QUARTER]
            least[lane] = min(min(min(a, b), min(c, e)), least[lane])
            most[lane] = max(max(max(a, b), max(c, e)), most[lane])
        for i in range(n * is_whole):
            is_whole &= tile[1 + j, i] == np.rint(tile[1 + j, i])
        for i in range(n):
            tile[1 + j, i] -= centre
        whole[j] = is_whole
