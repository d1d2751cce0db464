"""A compiled loop that reads rows once, to shift them and to note their extent."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...support.compiling import compiled
from ...support.tensors import Floats


@compiled(reorder_sums=False)
def stage(
    flat: NDArray[Any],
    stride: int,
    shift: Floats,
    tile: Floats,
    first: int,
    least: Floats,
    most: Floats,
    whole: NDArray[np.bool_],
) -> None:
    """Row i is flat[i * stride :][:d], and goes to tile[i, first:]. The extent may miss a NaN.

    Four rows share each load of the extent. They come from the tile's four quarters, because
    memory serves four streams faster than one.
    """
    m, d, quarter, may_be_whole = len(tile), len(shift), (len(tile) + 3) // 4, whole.any()
    low, high, fractions = flat[:d].copy(), flat[:d].copy(), np.zeros(d, flat.dtype)
    for i in range(quarter):
        # Past the end, a row repeats the last one.
        i1, i2, i3 = (
            min(i + quarter, m - 1),
            min(i + 2 * quarter, m - 1),
            min(i + 3 * quarter, m - 1),
        )
        x0, x1, x2, x3 = (
            flat[i * stride :],
            flat[i1 * stride :],
            flat[i2 * stride :],
            flat[i3 * stride :],
        )
        for j in range(d):
            low[j] = min(min(min(x0[j], x1[j]), min(x2[j], x3[j])), low[j])
            high[j] = max(max(max(x0[j], x1[j]), max(x2[j], x3[j])), high[j])
        for row in (i, i1, i2, i3):
            x, z = flat[row * stride :], tile[row, first:]
            for j in range(d):
                z[j] = x[j] - shift[j]
            for j in range(d if may_be_whole else 0):
                fractions[j] += abs(x[j] - np.rint(x[j]))
    for j in range(d):
        least[j], most[j] = min(least[j], low[j]), max(most[j], high[j])
        whole[j] &= fractions[j] == 0
