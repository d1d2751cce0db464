"""Three ways to condense rows into their Sums. `Arrays.sums` picks among them.

The plain way serves on any device. The threaded way is quicker on a CPU. The exact way is for rows
that are nearly dependent, or that cannot be read again.
"""

from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..support.devices import CPU
from ..support.double_double import (
    MAX_TERMS,
    Slices,
    Wide,
    added_up,
    column_dots,
    cut,
    each_plus,
    inverse_root,
    widen,
)
from ..support.limits import LIMITS
from ..support.parallel import merged_in_pairs
from ..support.tensors import (
    SHORT_SUM,
    Batch,
    Floats,
    Native,
    in_blocks,
    in_torch,
    library,
    native,
    readable,
)
from .source import Rows
from .sums import EXACT, ROUGH, Sums
from .units import LONG_INTEGERS, Extent, Scaling, widened

TASK = 2**22  # numbers that a thread takes at a time, whatever the number of threads
MIN_TASK_ROWS = 8192  # each task makes a matrix, which for many columns takes time
BLAS_ROWS = 1024  # in one product, which BLAS cuts into short sums
SAFE = 1e140  # threads do not scale the rows, so their squares must neither overflow nor vanish
SHIFT_BITS = 16  # a shift as short as this leaves data of a narrow type in few slices


def plain_sums(rows: Rows) -> Sums:
    """Take one batched matrix product in float64 for each batch."""
    extent = rows.extent()
    scaling = Scaling(True, extent.centre, extent.scale(extent.centre))
    p = 1 + rows.schema.columns
    # Each block has a matrix of its own. Together these should not be much larger than the rows.
    short_sums = 1 + p // (2 * SHORT_SUM)

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = batch.weigh(in_torch(scaling.rounded(batch.X, batch.y)), power=0.5)
        blocks = in_blocks(values, short_sums * SHORT_SUM)
        products = blocks[..., :p].mT @ blocks
        return widen(products.sum(dim=0)), widen(blocks[..., p:].square().sum(dim=(0, 1)))

    products, squares = rows.total(sums, each_plus)
    rough = Wide(native(products.high), None)
    return Sums.fresh(extent, scaling, rough, squares, short_sums * ROUGH)


class _Partial(NamedTuple):
    """This is what one thread found of some rows."""

    gram: Floats
    least: Floats
    most: Floats
    whole: NDArray[np.bool_]

    def merge(self, other: "_Partial") -> "_Partial":
        return _Partial(
            np.add(self.gram, other.gram, out=self.gram),
            np.minimum(self.least, other.least),
            np.maximum(self.most, other.most),
            self.whole & other.whole,
        )


def is_worth_compiling(rows: Rows) -> bool:
    """Tell whether these rows, or all that they are some of, repay loading the compiler."""
    return max(rows.count, rows.among) * rows.schema.columns >= LIMITS.compiled_numbers


def threaded_sums(rows: Rows, sample: Batch, compiled: bool) -> Sums | None:
    """Read the rows once, about the sample's mean. Return None for numbers that need more care.

    Each thread shifts some rows into its cache, notes their extent there, and multiplies.
    """
    d = sample.X.shape[1]
    values = np.concatenate([readable(sample.X), readable(sample.y)], 1, dtype=float)
    weights = np.ones(len(values)) if sample.weights is None else sample.weights.numpy()[:, 0]
    shift = np.minimum(np.maximum(weights @ values / weights.sum(), values.min(0)), values.max(0))
    may_be_whole = (values == np.rint(values)).all(axis=0)

    terms = SHORT_SUM
    work = partial(_by_numpy, shift, may_be_whole)
    if compiled:
        import_module("scipy.linalg")  # whose BLAS the kernel calls, so that it too is held
        if sample.X.itemsize == 8 and d < SHORT_SUM // 4:
            terms //= 4  # shorter sums take a tenth longer, and often spare a second pass
        work = partial(_by_kernel, shift, may_be_whole, terms)
    size = max((TASK if compiled else TASK // 8) // (1 + len(shift)), MIN_TASK_ROWS)
    gram, least, most, whole = rows.total(work, _Partial.merge, size, threaded=True)
    if compiled:  # which has left the lower triangle empty
        gram = gram + gram.T
        np.fill_diagonal(gram, gram.diagonal() / 2)

    extent = Extent(least, most, shift + gram[0, 1:] / gram[0, 0], whole, float(gram[0, 0]))
    reach = extent.reach(shift)
    limit = 2.0**53 if {sample.X.dtype, sample.y.dtype}.intersection(LONG_INTEGERS) else SAFE
    is_safe = (extent.largest < limit) & ((reach == 0) | (reach > 1 / SAFE))
    if not is_safe.all() or not np.isfinite(gram.diagonal()).all():
        return None
    scaling = Scaling(True, shift, np.ones_like(shift))
    squares = widen(gram.diagonal()[1 + d :])
    products = Wide(gram[: 1 + d], None)
    return Sums.fresh(extent, scaling, products, squares, ROUGH * terms / SHORT_SUM)


def _by_numpy(shift: Floats, may_be_whole: NDArray[np.bool_], batch: Batch) -> _Partial:
    tile, _ = widened([batch.X, batch.y], ones=True)
    values = tile[:, 1:]
    least = values.min(axis=0)
    most = values.max(axis=0)
    whole = may_be_whole.copy()
    if whole.any():
        candidates = values[:, whole]
        whole[may_be_whole] = (candidates == np.rint(candidates)).all(axis=0)
    values -= shift
    if batch.weights is not None:
        tile *= np.sqrt(batch.weights.numpy())
    blocks = (tile[start : start + BLAS_ROWS] for start in range(0, len(tile), BLAS_ROWS))
    return _Partial(merged_in_pairs(block.T @ block for block in blocks), least, most, whole)


def _by_kernel(
    shift: Floats, may_be_whole: NDArray[np.bool_], terms: int, batch: Batch
) -> _Partial:
    from .kernels import QUARTER, condense, strided

    roots = np.empty(0) if batch.weights is None else np.sqrt(batch.weights.numpy()).ravel()
    least, most = np.tile(shift.repeat(QUARTER), (2, 1))
    whole = may_be_whole.copy()
    size = 1 + len(shift)
    width = size + -size % 4  # on which BLAS is quickest
    tile = np.zeros((width, SHORT_SUM))
    sums = np.zeros((3, width**2))
    y = strided(np.asarray(readable(batch.y), float))
    condense(strided(readable(batch.X)), y, roots, tile, (shift, least, most, whole), terms, sums)
    total = sums[::-1].sum(axis=0) if sums[0, 0] else sums[2]
    gram = total.reshape(width, width)[:size, :size]
    return _Partial(
        gram, least.reshape(-1, QUARTER).min(1), most.reshape(-1, QUARTER).max(1), whole
    )


def exact_sums(rows: Rows, earlier: Sums | None = None) -> Sums:
    """Take sums to 32 digits, about the shift of `earlier` rows if those weigh more.

    Their rounding costs the coefficients about u²κ², which is less than the uκ of a QR
    factorisation. Unlike its triangles they merge by addition, which is cheap about one shift.
    """
    extent = rows.extent()
    grid = np.maximum(extent.scale(extent.centre) * 2.0**-SHIFT_BITS, np.finfo(float).tiny)
    shift = extent._replace(mean=np.round(extent.centre / grid) * grid).centre
    if earlier and earlier.extent.weight >= extent.weight:
        shift = earlier.shift
    scaling = Scaling(True, shift, extent.scale(shift))
    p = 1 + rows.schema.columns

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = scaling.unrounded(batch.X, batch.y)
        if batch.weights is not None:
            weights = native(batch.weights)
            values = values.times(inverse_root(widen(weights)).times(weights))
        slices = cut(values, 0, bits=min((52 - (len(batch.X) - 1).bit_length()) // 2, 22))
        targets = [part[:, p:] for part in slices]
        return _exact_products(slices, p), column_dots(targets, targets)

    size = exact_batch_size(rows, min(4 * len(shift), 4096))  # more rows than the matrices have
    products, squares = rows.total(sums, each_plus, size, threaded=True)
    return Sums.fresh(extent, scaling, products, squares, EXACT)


def _exact_products(slices: Slices, p: int) -> Wide:
    """Return the first p rows of AᵀA as `product` would, less the half that symmetry gives."""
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
    if library(a) is np:  # most float32 rows end with b
        goes_on = rest.any(axis=1)
        if not goes_on.all():
            a, b, c, d, rest = (part[goes_on] for part in (a, b, c, d, rest))
    tail = both_ways(a, d) + both_ways(b + rest / 2, rest)
    return added_up([first, second, third + both_ways(a, c), tail])


def exact_batch_size(rows: Rows, least: int) -> int:
    """Return the rows in a batch for double-double arithmetic, whose copies should be small."""
    width = rows.schema.columns + rows.schema.outputs
    numbers = LIMITS.gpu_batch
    if rows.device == CPU:
        numbers = min(max(rows.count * width // 8, 2**14), 2**17)
    return min(max(numbers // width, least), MAX_TERMS)
