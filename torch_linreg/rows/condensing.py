"""Sums in float64 on any device: one batched matrix product for each batch of rows.

Sums in float64 on a CPU, in one read of the rows.

Each thread shifts some rows into its cache, notes their extent there, and multiplies.

Sums to 32 digits, for rows that are nearly dependent or cannot be read again.

Their rounding costs the coefficients about u²κ², which is less than the uκ of a QR factorisation.
Unlike its triangles, they merge by addition.
"""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..support.double_double import (
    Slices,
    Wide,
    added_up,
    column_dots,
    cut,
    each_plus,
    inverse_root,
    widen,
)
from ..support.parallel import merged_in_pairs
from ..support.tensors import (
    SHORT_SUM,
    Batch,
    Floats,
    Native,
    flattened,
    in_blocks,
    library,
    native,
    readable,
)
from .source import Rows, sliced_batch_size
from .sums import EXACT, ROUGH, Sums
from .units import LONG_INTEGERS, Extent, Scaling, widened


def plain_sums(rows: Rows) -> Sums:
    extent = rows.extent()
    shift = extent.centre
    scale = extent.scale(extent.centre)
    scaling = Scaling.of(shift, scale, rows.schema.columns)

    # Each block has a matrix of its own. Together these should not be much larger than the rows.
    short_sums = 1 + scaling.size // (2 * SHORT_SUM)

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = batch.weigh(scaling.rounded(batch), power=0.5)
        p = scaling.size
        blocks = in_blocks(values, short_sums * SHORT_SUM)
        products = blocks[..., :p].mT @ blocks
        squares = blocks[..., p:].square().sum(dim=1)
        return widen(products.sum(dim=0)), widen(squares.sum(dim=0))

    products, squares = rows.total(sums, each_plus)
    rough = Wide(native(products.high), None)
    return Sums.fresh(extent, shift, scale, rough, squares, short_sums * ROUGH)


TASK = 2**22  # numbers that a thread takes at a time, whatever the number of threads
MIN_TASK_ROWS = 8192  # each task makes a matrix, which for many columns takes time
BLAS_ROWS = 1024  # in one product, which it cuts into short sums
SAFE = 1e140  # the rows are not scaled, so their squares must neither overflow nor vanish


class Partial(NamedTuple):
    gram: Floats
    least: Floats
    most: Floats
    whole: NDArray[np.bool_]

    def merge(self, other: "Partial") -> "Partial":
        least = np.minimum(self.least, other.least)
        most = np.maximum(self.most, other.most)
        gram = np.add(self.gram, other.gram, out=self.gram)
        return Partial(gram, least, most, self.whole & other.whole)


def threaded_sums(rows: Rows, sample: Batch, compiled: bool) -> Sums | None:
    """About the sample's mean. None for numbers that need more care."""
    d = sample.X.shape[1]
    values = np.concatenate([readable(sample.X), readable(sample.y)], 1, dtype=float)
    weights = np.ones(len(values)) if sample.weights is None else sample.weights.numpy()[:, 0]
    shift = np.minimum(np.maximum(weights @ values / weights.sum(), values.min(0)), values.max(0))
    candidates = (values == np.rint(values)).all(axis=0)
    work = partial(_by_numpy, shift, candidates)
    terms = SHORT_SUM
    if compiled:
        import_module("scipy.linalg")  # whose BLAS the kernel calls, so that it too is held
        # Shorter sums take a tenth longer, and often spare float64 a second pass.
        terms = SHORT_SUM // 4 if sample.X.itemsize == 8 and d < SHORT_SUM // 4 else SHORT_SUM
        work = partial(_by_kernel, shift, candidates, terms)
    size = max((TASK if compiled else TASK // 8) // (1 + len(shift)), MIN_TASK_ROWS)
    gram, least, most, whole = rows.total(work, Partial.merge, size=size, threaded=True)
    if compiled:  # which has left the lower triangle empty
        gram = gram + gram.T
        np.fill_diagonal(gram, gram.diagonal() / 2)

    extent = Extent(least, most, shift + gram[0, 1:] / gram[0, 0], whole, float(gram[0, 0]))
    reach = np.maximum(most - shift, shift - least)
    limit = 2.0**53 if {sample.X.dtype, sample.y.dtype}.intersection(LONG_INTEGERS) else SAFE
    plain = (extent.largest < limit) & ((reach == 0) | (reach > 1 / SAFE))
    if not plain.all() or not np.isfinite(gram.diagonal()).all():
        return None
    squares = gram.diagonal()[1 + d :]
    products = Wide(gram[: 1 + d], None)
    roundoff = ROUGH * terms / SHORT_SUM
    return Sums.fresh(extent, shift, np.ones_like(shift), products, widen(squares), roundoff)


def _by_numpy(shift: Floats, whole: NDArray[np.bool_], batch: Batch) -> Partial:
    n = len(batch.X)
    (tile, _) = widened(readable(batch.X), readable(batch.y), ones=True)
    values = tile[:, 1:]
    whole = whole.copy()
    least = values.min(axis=0)
    most = values.max(axis=0)
    if whole.any():
        candidates = values[:, whole]
        whole[whole.copy()] = (candidates == np.rint(candidates)).all(axis=0)
    values -= shift
    if batch.weights is not None:
        tile *= np.sqrt(batch.weights.numpy())
    blocks = (tile[start : start + BLAS_ROWS] for start in range(0, n, BLAS_ROWS))
    return Partial(merged_in_pairs(block.T @ block for block in blocks), least, most, whole)


def _by_kernel(shift: Floats, whole: NDArray[np.bool_], terms: int, batch: Batch) -> Partial:
    from .kernels import QUARTER, condense

    X = readable(batch.X)
    y = np.asarray(readable(batch.y), float)
    X = X if X.dtype in ("f4", "f8") else X.astype(float)
    size = 1 + len(shift)
    roots = np.empty(0) if batch.weights is None else np.sqrt(batch.weights.numpy()).ravel()
    least = shift.repeat(QUARTER)
    most = shift.repeat(QUARTER)
    whole = whole.copy()
    width = size + -size % 4  # on which BLAS is quickest
    tile = np.zeros((width, SHORT_SUM))
    sums = np.zeros((3, width**2))
    strided = [(*flattened(values), len(values), values.shape[1]) for values in (X, y)]
    condense(strided[0], strided[1], roots, tile, (shift, least, most, whole), terms, sums)
    total = sums[::-1].sum(axis=0) if sums[0, 0] else sums[2]
    gram = total.reshape(width, width)[:size, :size]
    return Partial(gram, least.reshape(-1, QUARTER).min(1), most.reshape(-1, QUARTER).max(1), whole)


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
