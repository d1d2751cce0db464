"""Sums in float64 on a CPU, in one read of the rows.

Each thread shifts a tile of rows into its cache, notes their extent there, and multiplies.
"""

import math
import threading
from functools import partial, reduce
from operator import iadd
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...support.double_double import Wide, widen
from ...support.native import readable
from ...support.tensors import Batch, Floats, flattened
from ..schema import LONG_INTEGERS, Extent
from ..source import WORTH_COMPILING, Rows
from ..sums import Sums

TILE = 2**17  # numbers
TASK = 2**22  # numbers that a thread takes at a time, whatever the number of threads
BLOCK = 1024  # rows in one product, which BLAS cuts into short sums
WIDE, MAX_BLOCK = 256, 4096  # columns and rows: a large matrix is worth making less often
MIN_ROW = 12  # columns: shorter rows do not fill the vector units, and so are turned into columns
SAFE = 1e140  # the rows are not scaled, so their squares must neither overflow nor vanish


class Partial(NamedTuple):
    gram: Floats
    least: Floats
    most: Floats
    whole: NDArray[np.bool_]

    def merge(self, other: "Partial") -> "Partial":
        least, most = np.minimum(self.least, other.least), np.maximum(self.most, other.most)
        return Partial(
            np.add(self.gram, other.gram, out=self.gram), least, most, self.whole & other.whole
        )


def threaded_sums(rows: Rows, sample: Batch) -> Sums | None:
    """About the sample's mean. None for numbers that need more care."""
    d, values = sample.X.shape[1], np.hstack([readable(sample.X), readable(sample.y)], dtype=float)
    weights = np.ones(len(values)) if sample.weights is None else sample.weights.numpy()[:, 0]
    shift = (weights @ values / weights.sum()).clip(values.min(axis=0), values.max(axis=0))
    candidates = (values == values.round()).all(axis=0)
    work = partial(
        _of_task, shift, candidates, rows.count * d >= WORTH_COMPILING, threading.local()
    )
    size = max(TASK // (1 + len(shift)), MAX_BLOCK)
    gram, least, most, whole = rows.total(work, Partial.merge, size=size, threaded=True)

    reach, largest = np.maximum(most - shift, shift - least), np.maximum(-least, most)
    long = np.repeat([part.dtype in LONG_INTEGERS for part in sample[:2]], [d, len(shift) - d])
    plain = (largest < np.where(long, 2.0**53, SAFE)) & ((reach == 0) | (reach > 1 / SAFE))
    if not plain.all() or not np.isfinite(gram.diagonal()).all():
        return None
    mean = shift + gram[0, 1:] / gram[0, 0]
    extent, squares = Extent(least, most, mean, whole, float(gram[0, 0])), gram.diagonal()[1 + d :]
    return Sums.fresh(extent, shift, np.ones_like(shift), Wide(gram[: 1 + d], None), widen(squares))


def _of_task(
    shift: Floats, whole: NDArray[np.bool_], compiled: bool, own: threading.local, batch: Batch
) -> Partial:
    X, y, d, width = readable(batch.X), readable(batch.y), batch.X.shape[1], 1 + len(shift)
    by_rows = compiled and X.dtype in ("f4", "f8") and d >= MIN_ROW and X.strides[1] == X.itemsize
    stage = _stage_by_rows if by_rows else _stage_by_columns
    block = min(BLOCK if width < WIDE else MAX_BLOCK, len(X))
    blocks = min(max(TILE // width // block, 1), math.ceil(len(X) / block))
    shape = blocks * block, width + -width % 4  # BLAS is quickest on a multiple of four columns
    if (tile := getattr(own, "tile", None)) is None or tile.shape != shape:
        tile = own.tile = np.zeros(shape, order="C" if by_rows else "F")
    found = Partial(np.zeros(()), shift.copy(), shift.copy(), whole.copy())

    def gram(start: int) -> Floats:
        span = slice(start, start + len(tile))
        n = len(X[span])
        tile[:n, 0], tile[n:] = 1, 0
        for values, first in (X[span], 0), (y[span], d):
            at = slice(first, first + values.shape[1])
            stage(values, shift[at], tile, 1 + first, *(part[at] for part in found[1:]))
        if batch.weights is not None:
            tile[:n] *= np.sqrt(batch.weights.numpy()[span])
        A = tile.reshape(blocks, block, -1)[: math.ceil(n / block)]
        return np.asarray(A[0].T @ A[0] if len(A) == 1 else (A.mT @ A).sum(axis=0))

    total = reduce(iadd, map(gram, range(0, len(X), len(tile))))
    return found._replace(gram=total[:width, :width])


def _stage_by_columns(
    values: NDArray[Any], shift: Floats, tile: Floats, first: int, *extent: NDArray[Any]
) -> None:
    (least, most, whole), out = extent, tile[: len(values), first : first + len(shift)]
    out[:] = values
    np.minimum(least, out.min(axis=0), out=least)
    np.maximum(most, out.max(axis=0), out=most)
    if values.dtype.kind == "f" and whole.any():
        candidates = out if whole.all() else out[:, whole]
        whole[whole.copy()] = (candidates == np.rint(candidates)).all(axis=0)
    out -= shift


def _stage_by_rows(
    values: NDArray[Any], shift: Floats, tile: Floats, first: int, *extent: NDArray[Any]
) -> None:
    from .kernel import stage

    in_rows = values.dtype in ("f4", "f8") and values.strides[1] == values.itemsize
    flat, down, _ = flattened(values if in_rows else np.array(values, float, order="C"))
    stage(flat, down, shift, tile[: len(values)], first, *extent)
