"""The user's arrays, read a batch at a time so that X is never copied whole."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.native import Native, library, native, on_host, readable, rows_at
from ..support.parallel import (
    Add,
    Value,
    added,
    in_parallel,
    merged,
    merged_in_pairs,
    moved,
    one_blas_thread,
)
from ..support.tensors import Batch, Progress, require_finite
from .condensing.exact import exact_sums
from .condensing.plain import plain_sums
from .condensing.threaded import threaded_sums
from .folds import Folds, require_few
from .schema import Extent, Schema
from .source import SMALL, WORTH_COMPILING, OfBatch, batch_size
from .sums import Sums
from .units import widened

MAX_MAGNITUDE = 1e300
WORTH_THREADS = 2**19  # numbers
MAX_THREADED = 2048  # columns


@dataclass
class Arrays:
    """Rows that are all at hand, and so can also be sampled, or handed to a compiled kernel."""

    X: Tensor  # (m, d)
    y: Tensor  # (m, k)
    weights: Tensor | None  # (m,), float64
    weight_unit: float
    schema: Schema
    device: torch.device
    progress: Progress | None
    among: int = 0  # how many rows their source has, if they are part of one
    folds: Folds | None = None  # (m,)
    subset: Tensor | None = None  # the rows that count, if only some do
    streamed = shared = False
    marks = cast(NDArray[np.bool_] | None, None)

    @cached_property
    def count(self) -> int:
        return len(self.X if self._present is None else self._present)

    @cached_property
    def total_weight(self) -> float:
        if self.weights is None:
            return self.count
        return float((self.weights if self.subset is None else self.weights[self.subset]).sum())

    @cached_property
    def _present(self) -> Tensor | None:
        """The rows that count and have weight, unless all do."""
        if self.weights is None or self.weights.all():
            return self.subset
        if self.subset is None:
            return self.weights.nonzero()[:, 0].to(self.X.device)
        return self.subset[(self.weights[self.subset] > 0).cpu()]

    def extent(self) -> Extent:
        def of(batch: Batch) -> Native:
            values, _ = widened(readable(batch.X), readable(batch.y), ones=False)
            xp = library(values)
            v = xp.ones_like(values[:, :1]) if batch.weights is None else native(batch.weights)
            ends = (xp.amax(part, 0) for part in (-values, values, abs(values - values.round())))
            return xp.stack([(v[:, 0] / self.total_weight) @ values, *ends])

        def add(a: Native, b: Native) -> Native:
            return library(a).vstack([a[:1] + b[:1], library(a).maximum(a[1:], b[1:])])

        mean, depth, most, fractions = on_host(self.total(of, add, threaded=True))
        found = Extent(-depth, most, mean, fractions == 0, self.total_weight)
        if not (found.largest <= MAX_MAGNITUDE).all():
            named = (self.X, "X", self.schema.names), (self.y.squeeze(1), "y", None)
            for values, name, columns in named:
                if self.weights is not None:
                    absent = (self.weights == 0).to(values.device)
                    values = values.masked_fill(absent.view(-1, *[1] * (values.ndim - 1)), 0)
                require_finite(values, name, columns)
            raise InputError(f"The data has numbers beyond {MAX_MAGNITUDE:g}. Use larger units.")
        return found

    def sums(self, exact: bool = False) -> Sums:
        return exact_sums(self) if exact else self._rough_sums

    @cached_property
    def each_fold(self) -> dict[int, "Arrays"]:
        """Those that have rows."""
        found = [] if self.folds is None else np.unique(self.folds).tolist()
        require_few(len(found))
        return {fold: rows for fold in found if (rows := self.beside_fold(fold, True)).count}

    @property
    def fold_sums(self) -> dict[int, Sums]:
        return {fold: rows.sums() for fold, rows in self.each_fold.items()}

    def beside_fold(self, fold: int, inside: bool) -> "Arrays":
        subset = torch.from_numpy(np.flatnonzero((self.folds == fold) == inside))
        return replace(self, folds=None, subset=subset, among=max(self.count, self.among))

    @cached_property
    def _rough_sums(self) -> Sums:
        if self.folds is not None:
            return merged(self.fold_sums.values(), Sums.merge)
        # The threads multiply the targets by one another too, which is no loss while they are few.
        suits = self.device.type == "cpu" and self.schema.outputs <= max(self.schema.columns, 32)
        compiled = max(self.count, self.among) * self.schema.columns >= WORTH_COMPILING
        return (threaded_sums(self, self.spread(), compiled) if suits else None) or plain_sums(self)

    @property
    def width(self) -> int:
        return 1 + self.schema.columns + self.schema.outputs

    def total(
        self,
        of: OfBatch[Value],
        add: Add[Value] = added,
        start: Any = None,
        size: int = 0,
        threaded: bool = False,
    ) -> Value:
        size = size or batch_size(self)
        each: Iterator[Value] = map(of, self.batches(size))
        if not threaded:
            return merged(chain([start], each), add)
        # Where each thread's matrix would be larger than its rows, BLAS's own threads do better.
        widest = min(max(self.count // 4, 256), MAX_THREADED)
        ours = self.device.type == "cpu" and self.width <= widest
        if ours and self.count * self.width >= WORTH_THREADS:
            tasks = 2 * math.ceil(self.count / size / 2)  # an even number keeps two threads level
            each = in_parallel(
                lambda at: of(self._at(at)), self._spans(math.ceil(self.count / tasks))
            )
        with one_blas_thread(self.count * self.width) if ours else nullcontext():
            return merged([start, merged_in_pairs(each, add)], add)

    def kept(self) -> "Arrays":
        """Small arrays are copied, so that the user may reuse them."""
        X, y = (self.X.clone(), self.y.clone()) if self.X.numel() <= SMALL else (self.X, self.y)
        return replace(self, X=X, y=y, progress=None)

    def batches(self, size: int = 0) -> Iterator[Batch]:
        return map(self._at, self._spans(size or batch_size(self)))

    def _spans(self, size: int) -> Iterator[slice]:
        for start in range(0, self.count, size):
            yield slice(start, start + size)
            if self.progress:
                self.progress(min(start + size, self.count), self.count)

    def spread(self, rows: int = 256) -> Batch:
        """About so many rows from all over. The stride is odd, to see flags that alternate."""
        return self._at(slice(None, None, self.count // rows | 1))

    def _at(self, span: slice) -> Batch:
        def taken(values: Tensor) -> Tensor:
            if self._present is None:
                return values[span].to(self.device)
            return rows_at(values, self._present[span]).to(self.device)

        weights = None if self.weights is None else taken(self.weights[:, None])
        return Batch(taken(self.X), taken(self.y), weights)

    def uploaded(self) -> "Arrays":
        """On the GPU once and for all if the rows fit; otherwise each pass uploads its batches."""
        if self.X.device == self.y.device == self.device and self.weights is None:
            return self
        if self.device.type == "cuda" and self.X.device != self.device:
            free, _ = torch.cuda.mem_get_info(self.device)
            if self.X.nbytes + self.y.nbytes > free // 2:
                return self
        X, y, weights = moved((self.X, self.y, self.weights), self.device)
        return replace(self, X=X, y=y, weights=weights)

    def weighed_in(self, unit: float) -> "Arrays":
        """With the weights in another unit."""
        if unit == self.weight_unit:
            return self
        weights = self.weights
        if weights is None:
            weights = torch.ones(len(self.X), dtype=torch.float64, device=self.device)
        return replace(self, weights=weights * (self.weight_unit / unit), weight_unit=unit)

    def every(self, stride: int) -> "Arrays":
        """A sample that shares the rows' memory."""
        weights = None if self.weights is None else self.weights[::stride]
        X = self.X[::stride]
        y = self.y[::stride]
        subset = None if self.subset is None else self.subset[self.subset % stride == 0] // stride
        return replace(self, X=X, y=y, weights=weights, progress=None, folds=None, subset=subset)
