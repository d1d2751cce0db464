"""Sums to 32 digits, for rows that are nearly dependent or cannot be read again.

Their rounding costs the coefficients about u²κ², which is less than the uκ of a QR factorisation.
Unlike its triangles, they merge by addition.
"""

import numpy as np

from ...support.double_double import (
    Slices,
    Wide,
    added_up,
    column_dots,
    cut,
    each_plus,
    inverse_root,
    widen,
)
from ...support.native import Native, library, native
from ...support.tensors import Batch
from ..source import Rows, sliced_batch_size
from ..sums import EXACT, Sums
from ..units import Scaling

SHIFT_BITS = 16  # a shift as short as this leaves data of a narrow type in few slices


def exact_sums(rows: Rows, earlier: Sums | None = None) -> Sums:
    """About the shift of `earlier` rows if those weigh more, so that adding the two is cheap."""
    extent = rows.extent()
    grid = np.maximum(extent.scale(extent.centre) * 2.0**-SHIFT_BITS, np.finfo(float).tiny)
    shift = extent._replace(mean=np.round(extent.centre / grid) * grid).centre
    shift = earlier.shift if earlier and earlier.extent.weight >= extent.weight else shift
    scale = extent.scale(shift)
    scaling = Scaling.of(shift, scale, rows.schema.columns)

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = scaling.unrounded(batch)
        if batch.weights is not None:
            weights = native(batch.weights)
            values = values.times(inverse_root(widen(weights)).times(weights))
        slices = cut(values, 0, bits=min((52 - (len(batch.X) - 1).bit_length()) // 2, 22))
        targets = [scaling.split(part)[1] for part in slices]
        return _products(slices, scaling.size), column_dots(targets, targets)

    size = sliced_batch_size(rows, min(4 * len(shift), 4096))  # more rows than the matrices have
    products, squares = rows.total(sums, each_plus, size=size, threaded=True)
    return Sums.fresh(extent, shift, scale, products, squares, EXACT)


def _products(slices: Slices, p: int) -> Wide:
    """The first p rows of AᵀA: as `product` does it, less the half that symmetry gives."""
    a, b, c, d = slices
    few_targets = a.shape[1] <= 2 * p

    def square(a: Native) -> Native:
        return (a.T @ a)[:p] if few_targets else a[:, :p].T @ a

    def both_ways(a: Native, b: Native) -> Native:
        one_way = a[:, :p].T @ b
        return one_way + library(a).hstack([one_way[:, :p].T, b[:, :p].T @ a[:, p:]])

    first = square(a)
    second = both_ways(a, b)
    third = square(b)
    rest = c + d
    if library(a) is np and not (fine := rest.any(axis=1)).all():  # most float32 rows end with b
        a, b, c, d, rest = (part[fine] for part in (a, b, c, d, rest))
    tail = both_ways(a, d) + both_ways(b + rest / 2, rest)
    return added_up([first, second, third + both_ways(a, c), tail])
