"""Find the rows' Extent, and condense them into their Sums. `Arrays.sums` picks among three ways.

The plain way serves for any numbers. The threaded way is quicker, and reads the rows only once. The
exact way is for rows that are nearly dependent, or that cannot be read again.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from operator import iadd
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
    in_torch,
    in_type,
    library,
    native,
    on_host,
    readable,
    to_device,
    to_host,
)
from .source import Rows
from .sums import EXACT, ROUGH, Sums
from .units import LONG_INTEGERS, Extent, Scaling, Schema, widened

TASK = 2**22  # numbers that a thread takes at a time, whatever the number of threads
MIN_TASK_ROWS = 8192  # each task makes a matrix, which for many columns takes time
BLAS_ROWS = 1024  # in one product, which BLAS cuts into short sums
SAFE = 1e140  # threads do not scale the rows, so their squares must neither overflow nor vanish
SHIFT_BITS = 16  # a shift as short as this leaves data of a narrow type in few slices
NARROW = 32  # columns
UNORDERED = (torch.uint16, torch.uint32, torch.uint64)  # of which torch finds no least or most


class _Partial(NamedTuple):
    """This is what one thread, or a GPU, found of some rows. Its arrays are native."""

    sums: Native
    least: Native
    most: Native
    whole: Native

    def merge(self, other: "_Partial") -> "_Partial":
        xp = library(self.sums)
        return _Partial(
            iadd(self.sums, other.sums),
            xp.minimum(self.least, other.least),
            xp.maximum(self.most, other.most),
            self.whole & other.whole,
        )


class _Survey:
    """A survey finds each column's range, and whether it is whole, in the type that it came in."""

    def __init__(self, part: Tensor, may_be_whole: NDArray[np.bool_]) -> None:
        """A fraction in a sample settles most columns, which then need no further check."""
        self.whole = native(to_device(may_be_whole, part.device))
        self.doubtful: Native | None = None
        if part.is_floating_point() and may_be_whole.any():
            places = native(to_device(np.flatnonzero(may_be_whole), part.device))
            # Picking out most of the columns would cost more than checking the others.
            self.doubtful = places if may_be_whole.mean() < 0.5 else slice(None)

    def __call__(self, part: Tensor) -> tuple[Native, Native, Native]:
        """Return the least, the most and which are whole. The range may leave out a NaN."""
        values = readable(part)
        xp = library(values)
        if xp is np:  # whose loops are quickest along the longer axis, and if they pass over NaN
            values = np.asfortranarray(values) if part.shape[1] <= NARROW else values
            ends = np.fmin.reduce(values), np.fmax.reduce(values)
        else:
            ends = (values.double() if part.dtype in UNORDERED else values).aminmax(dim=0)
        whole = xp.asarray(self.whole, copy=True, device=values.device)
        if self.doubtful is not None:
            some = values[:, self.doubtful]
            whole[self.doubtful] = ~(some != np.rint(some) if xp is np else some.frac()).any(0)
        least, most = (in_type(end, torch.float64) for end in ends)
        return least, most, whole


def _surveys(sample: Batch, may_be_whole: NDArray[np.bool_]) -> list[_Survey]:
    """Return one for X and one for y."""
    return list(map(_Survey, sample[:2], np.split(may_be_whole, [sample.X.shape[1]])))


def _are_whole(values: Floats) -> NDArray[np.bool_]:
    return np.asarray((values == np.rint(values)).all(axis=0))


def _surveyed(surveys: list[_Survey], batch: Batch, sums: Native) -> _Partial:
    of_x, of_y = surveys
    least, most, whole = map(library(sums).hstack, zip(of_x(batch.X), of_y(batch.y), strict=True))
    return _Partial(sums, least, most, whole)


def _side_by_side(sample: Batch) -> Floats:
    return np.concatenate([readable(part.cpu()) for part in sample[:2]], 1, dtype=float)


def _fetched(*arrays: Native) -> Sequence[Floats]:
    """Wait once for a GPU, which then gives its flags as numbers."""
    return arrays if library(arrays[0]) is np else to_host(*(each.double() for each in arrays))


def extent_of(rows: Rows, sample: Batch, size: int) -> Extent:
    """Read the rows once, so many at a time. A column with a NaN has that for its mean."""
    surveys = _surveys(sample, _are_whole(_side_by_side(sample)))
    weight = rows.total_weight

    def of(batch: Batch) -> _Partial:
        shares = native(batch.weights_or_ones)[:, 0] / weight
        means = [shares @ in_type(readable(part), torch.float64) for part in batch[:2]]
        return _surveyed(surveys, batch, library(shares).hstack(means))

    mean, least, most, whole = _fetched(*rows.total(of, _Partial.merge, size, threaded=True))
    return Extent(least, most, mean, whole > 0, weight)


def plain_sums(rows: Rows) -> Sums:
    """Find the extent first, and then multiply the rows in standard units."""
    extent = rows.extent()
    scaling = Scaling(True, extent.centre, extent.scale(extent.centre))
    p = 1 + rows.schema.columns
    terms = _terms(rows.schema)

    def sums(batch: Batch) -> tuple[Wide, Wide]:
        values = batch.weigh(in_torch(scaling.rounded(batch.X, batch.y)), power=0.5)
        return widen(_products(values, p, terms)), widen(values[:, p:].square().sum(dim=0))

    products, squares = rows.total(sums, each_plus)
    rough = Wide(native(products.high), None)
    return Sums.fresh(extent, scaling, rough, squares, ROUGH * terms / SHORT_SUM)


def _terms(schema: Schema) -> int:
    """Return the rows in each block of a batched product.

    Each block has a matrix of its own, and together these should not be much larger than the rows.
    Narrow floats take less room, and their looser tolerance allows longer sums.
    """
    is_narrow = schema.dtype.is_floating_point and schema.dtype.itemsize < 8
    per_column = 3 if is_narrow else 0.5
    return SHORT_SUM * (1 + int(per_column * (1 + schema.columns)) // SHORT_SUM)


def _products(values: Tensor, p: int, terms: int) -> Tensor:
    """Return the first p rows of AᵀA, by way of sums of so many terms."""
    count = len(values) // terms
    blocks = values[: count * terms].reshape(count, terms, values.shape[1])
    rest = values[count * terms :]
    # addmm would add each of the last terms to the whole total, and round them all at its size.
    return (blocks[..., :p].mT @ blocks).sum(dim=0) + rest[:, :p].T @ rest


def is_worth_compiling(rows: Rows) -> bool:
    """Tell whether these rows, or all that they are some of, repay loading the compiler."""
    numbers = max(rows.count, rows.among) * rows.schema.columns
    return rows.device == CPU and numbers >= LIMITS.compiled_numbers


def threaded_sums(rows: Rows, sample: Batch, compiled: bool) -> Sums | None:
    """Read the rows once, about the sample's mean. Return None for numbers that need more care.

    Each thread shifts some rows into its cache, notes their extent there, and multiplies. A GPU
    does the same with a batch at a time.
    """
    p = 1 + sample.X.shape[1]
    values = _side_by_side(sample)
    weights = on_host(sample.weights_or_ones)[:, 0]
    shift = np.minimum(np.maximum(weights @ values / weights.sum(), values.min(0)), values.max(0))
    may_be_whole = _are_whole(values)

    terms = SHORT_SUM
    size = max((TASK if compiled else TASK // 8) // (1 + len(shift)), MIN_TASK_ROWS)
    work = partial(_by_numpy, shift, may_be_whole)
    if compiled:
        import_module("scipy.linalg")  # whose BLAS the kernel calls, so that it too is held
        if sample.X.itemsize == 8 and p <= SHORT_SUM // 4:
            terms //= 4  # shorter sums take a tenth longer, and often spare a second pass
        work = partial(_by_kernel, shift, may_be_whole, terms)
    elif rows.device != CPU:
        terms = _terms(rows.schema)
        size = 0
        surveys = _surveys(sample, may_be_whole)
        work = partial(_by_torch, to_device(shift, rows.device), surveys, terms)
    gram, *ranges = rows.total(work, _Partial.merge, size, threaded=True)
    if compiled:  # which has left the lower triangle empty
        gram = gram + gram.T
        np.fill_diagonal(gram, gram.diagonal() / 2)

    least, most, whole, first, diagonal = _fetched(*ranges, gram[0], gram.diagonal())
    extent = Extent(least, most, shift + first[1:] / first[0], whole > 0, float(first[0]))
    reach = extent.reach(shift)
    limit = 2.0**53 if {sample.X.dtype, sample.y.dtype}.intersection(LONG_INTEGERS) else SAFE
    is_safe = (extent.largest < limit) & ((reach == 0) | (reach > 1 / SAFE))
    if not is_safe.all() or not np.isfinite(diagonal).all():
        return None
    scaling = Scaling(True, shift, np.ones_like(shift))
    squares = widen(diagonal[p:])
    products = Wide(gram[:p], None)
    return Sums.fresh(extent, scaling, products, squares, ROUGH * terms / SHORT_SUM)


def _by_torch(shift: Tensor, surveys: list[_Survey], terms: int, batch: Batch) -> _Partial:
    d = batch.X.shape[1]
    tile = shift.new_empty(len(batch.X), 1 + len(shift))
    tile[:, 0] = 1
    torch.add(batch.X, -shift[:d], out=tile[:, 1 : 1 + d])  # this widens too, and takes flags
    torch.add(batch.y, -shift[d:], out=tile[:, 1 + d :])
    if batch.weights is not None:
        tile *= batch.weights.sqrt()
    return _surveyed(surveys, batch, _products(tile, tile.shape[1], terms))


def _by_numpy(shift: Floats, may_be_whole: NDArray[np.bool_], batch: Batch) -> _Partial:
    tile, _ = widened([batch.X, batch.y], ones=True)
    values = tile[:, 1:]
    least = values.min(axis=0)
    most = values.max(axis=0)
    whole = may_be_whole.copy()
    if whole.any():
        whole[may_be_whole] = _are_whole(values[:, whole])
    values -= shift
    if batch.weights is not None:
        tile *= np.sqrt(batch.weights.numpy())
    return _Partial(gram_of(tile), least, most, whole)


def gram_of(rows: Floats) -> Floats:
    """Return AᵀA, by way of short sums."""
    if len(rows) <= BLAS_ROWS:
        return rows.T @ rows
    blocks = (rows[start : start + BLAS_ROWS] for start in range(0, len(rows), BLAS_ROWS))
    return merged_in_pairs(map(gram_of, blocks))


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
