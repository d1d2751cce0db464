"""The user's arrays, read a batch at a time so that X is never copied whole.

Check the arrays that a user gives, and make rows of them.
"""

import math
from collections.abc import Iterator, Sized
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
from ..support.devices import Device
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
from ..support.tensors import (
    Array,
    Batch,
    Native,
    Progress,
    as_rows,
    as_tensor,
    column_names,
    column_precision,
    library,
    native,
    non_negative,
    on_host,
    readable,
    require_aligned,
    require_finite,
    rows_at,
)
from .condensing import exact_sums, plain_sums, threaded_sums
from .folds import Folds, require_few
from .source import SMALL, WORTH_COMPILING, OfBatch, batch_size, device_for
from .sums import Sums
from .units import Extent, Schema, widened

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


MAX_COLUMNS = 10_000  # the factor takes d² numbers and d³ operations


def to_arrays(
    X: Array, y: Array, weights: Array | None, device: Device, progress: Progress | None
) -> Arrays:
    features, target = as_rows(X, y)
    require_aligned({"X": X, "y": y, "weights": weights})
    _check_shapes(features, target)
    (m, d) = features.shape
    k = target[0].numel()
    row_weights, unit = (None, 1.0) if weights is None else _scaled_weights(weights, m)
    targets = None if target.ndim == 1 else column_names(y) or [f"y{i}" for i in range(k)]
    precision = column_precision(X, features)
    given = features.device, torch.finfo(target.dtype).eps if target.is_floating_point() else 0.0
    schema = Schema(d, k, features.dtype, precision, column_names(X), targets, *given)
    schema = schema._replace(weighted=weights is not None)
    chosen = device_for(device, features.device, m, d)
    return Arrays(features, target.reshape(m, k), row_weights, unit, schema, chosen, progress)


def batch_to_arrays(X: Array, y: Array, weights: Array | None) -> Arrays | None:
    """Left on the GPU if it is on one. A batch may have no rows, or none of any weight."""
    if _is_empty(X) and _is_empty(y):
        return None
    if weights is not None:
        found = as_tensor(weights, "weights")
        if not found.any() and found.numel() == len(as_rows(X, y)[0]):
            return None
    return to_arrays(X, y, weights, X.device if getattr(X, "is_cuda", False) else "cpu", None)


def _is_empty(values: Array) -> bool:
    return isinstance(values, Sized) and getattr(values, "ndim", 1) > 0 and not len(values)


def _check_shapes(X: Tensor, y: Tensor) -> None:
    if X.ndim > 2 or y.ndim > 2:
        raise InputError(
            f"X has shape {tuple(X.shape)} and y {tuple(y.shape)}. "
            "Reshape them to (rows, columns) and (rows,) or (rows, targets)."
        )
    if X.shape[1] > MAX_COLUMNS:
        raise InputError(
            f"X has {X.shape[1]:,} columns and the limit is {MAX_COLUMNS:,}. "
            "Use fewer columns, or check that X is not transposed."
        )


def _scaled_weights(weights: Array, rows: int) -> tuple[Tensor, float]:
    """The weights, scaled exactly so that the largest is about 1, and the unit they are now in."""
    values = non_negative(weights, "weights")
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"weights has shape {tuple(values.shape)} but there are {rows} rows. Give one per row."
        )
    if not values.any():
        raise InputError("All weights are zero. Give at least one row a positive weight.")
    unit = math.ldexp(0.5, math.frexp(float(values.max()))[1])
    return values.flatten() / values.new_full((1,), unit), unit
