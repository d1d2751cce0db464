"""The user's arrays: checked, and then read a batch at a time, so that X is never copied whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..errors import InputError
from ..support.devices import CPU, Device, choose_device, free_memory
from ..support.limits import LIMITS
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
    SHORT_SUM,
    Array,
    Batch,
    Floats,
    Progress,
    as_rows,
    column_names,
    column_precision,
    non_negative,
    require_aligned,
    require_finite,
    rows_at,
    to_device,
)
from .condensing import exact_sums, extent_of, is_worth_compiling, plain_sums, threaded_sums
from .folds import Split, require_few
from .source import OfBatch, Rows
from .sums import Sums
from .units import Extent, Schema

MAX_COLUMNS = 10**7
MAX_MAGNITUDE = 1e300
CPU_BATCH = 2**18  # numbers: a batch stays in the cache between the operations on it
WORTH_THREADS = 2**19  # numbers
MAX_THREADED = 2048  # columns
FEW_ROWS = 32  # in a batch, which are enough to outweigh what is found of each column


@dataclass
class Arrays:
    """These rows are all at hand, and so can also be sampled."""

    X: Tensor  # (m, d)
    y: Tensor  # (m, k)
    weights: Tensor | None  # (m,), float64
    weight_unit: float
    schema: Schema
    device: torch.device
    progress: Progress | None
    among: int = 0  # how many rows their source has, if they are part of one
    folds: NDArray[np.int64] | None = None  # (m,)
    splits: list[Split] | None = None  # in place of folds, if some rows are in several or none
    subset: Tensor | None = None  # the rows that count, if only some do
    marks: NDArray[np.bool_] | None = None
    may_change: bool = True
    streamed = shared = False
    at_hand = True

    @cached_property
    def count(self) -> int:
        return (self.X if self._present is None else self._present).shape[0]

    @cached_property
    def total_weight(self) -> float:
        if self.weights is None:
            return self.count
        return float((self.weights if self.subset is None else self.weights[self.subset]).sum())

    @property
    def width(self) -> int:
        return 1 + self.schema.columns + self.schema.outputs

    @property
    def batch_size(self) -> int:
        numbers = CPU_BATCH if self.device == CPU else LIMITS.gpu_batch
        return min(max(numbers // (self.width - 1) // SHORT_SUM, 2) * SHORT_SUM, LIMITS.array_rows)

    # Reading

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, size: int = 0, threaded: bool = False
    ) -> Value:
        size = size or self.batch_size
        each: Iterator[Value] = map(of, map(self.at, self._spans(size)))
        if not threaded:
            return merged(each, add)
        if not suits_threads(self):
            return merged_in_pairs(each, add)
        numbers = self.count * self.width
        if numbers >= WORTH_THREADS:
            tasks = 2 * math.ceil(self.count / size / 2)  # an even number keeps two threads level
            spans = self._spans(math.ceil(self.count / tasks))
            each = in_parallel(lambda span: of(self.at(span)), spans)
        with one_blas_thread(numbers):
            return merged_in_pairs(each, add)

    def at(self, span: slice | Tensor) -> Batch:
        """Return a slice of the rows that count, or those at some places, on the device."""

        at = span
        if self._present is not None:
            at = self._present[span if isinstance(span, slice) else span.to(self._present.device)]

        def taken(values: Tensor) -> Tensor:
            if isinstance(at, slice):
                return values[at].to(self.device)
            return rows_at(values, at).to(self.device)

        weights = None if self.weights is None else taken(self.weights[:, None])
        return Batch(taken(self.X), taken(self.y), weights)

    def whole(self) -> Batch:
        """Read all the rows that count as one batch."""
        if self.progress:
            self.progress(self.count, self.count)
        if (
            self.weights is None
            and self.subset is None
            and self.X.device == self.y.device == self.device
        ):
            return Batch(self.X, self.y)
        return self.at(slice(None))

    def scattered(self, rows: int = 256) -> Batch:
        """Return about so many rows from all over. The stride is odd, for flags that alternate."""
        return self.at(slice(None, None, self.count // rows | 1))

    def _spans(self, size: int) -> Iterator[slice]:
        for start in range(0, self.count, size):
            yield slice(start, start + size)
            if self.progress:
                self.progress(min(start + size, self.count), self.count)

    @cached_property
    def _present(self) -> Tensor | None:
        """Return the places of the rows that count and have weight, unless all do."""
        if self.weights is None or self.weights.all():
            return self.subset
        if self.subset is None:
            return self.weights.nonzero()[:, 0].to(self.X.device)
        return self.subset[(self.weights[self.subset] > 0).cpu()]

    # What a reading finds

    def extent(self) -> Extent:
        return self._extent

    @cached_property
    def _extent(self) -> Extent:
        numbers = CPU_BATCH if self.device == CPU else LIMITS.gpu_batch
        size = min(max(numbers // self.width, FEW_ROWS), self.batch_size)
        found = extent_of(self, self.scattered(FEW_ROWS // 4), size)
        if (found.largest <= MAX_MAGNITUDE).all() and np.isfinite(found.mean).all():
            return found
        named = (self.X, "X", self.schema.names), (self.y.squeeze(1), "y", None)
        for values, name, columns in named:
            if self.weights is not None:
                absent = (self.weights == 0).to(values.device)
                values = values.masked_fill(absent.view(-1, *[1] * (values.ndim - 1)), 0)
            require_finite(values, name, columns)
        raise InputError(f"The data has numbers beyond {MAX_MAGNITUDE:g}. Use larger units.")

    def sums(self, exact: bool = False) -> Sums:
        return exact_sums(self) if exact else self._rough_sums

    @cached_property
    def _rough_sums(self) -> Sums:
        if self.folds is not None:
            return merged(self.fold_sums.values(), Sums.merge)
        # The threads multiply the targets by one another too, which is no loss while they are few.
        d, k = self.schema[:2]
        if k > max(d, 32):
            return plain_sums(self)
        return threaded_sums(self, self.scattered(), is_worth_compiling(self)) or plain_sums(self)

    @property
    def fold_weights(self) -> dict[int, float]:
        return {number: rows.total_weight for number, rows in self.each_fold.items()}

    @property
    def fold_sums(self) -> dict[int, Sums]:
        return {number: rows.sums() for number, rows in self.each_fold.items()}

    @cached_property
    def each_fold(self) -> dict[int, "Arrays"]:
        """Return the folds that have rows."""
        numbers = (
            range(len(self.splits or [])) if self.folds is None else np.unique(self.folds).tolist()
        )
        require_few(len(numbers))
        folds = {number: self.fold(number, inside=True) for number in numbers}
        return {number: rows for number, rows in folds.items() if rows.count}

    # The same rows, or some of them

    def fold(self, number: int, inside: bool) -> "Arrays":
        subset = torch.from_numpy(np.flatnonzero(self._in_fold(number, inside)))
        among = max(self.count, self.among)
        return replace(self, folds=None, splits=None, subset=subset, among=among)

    def in_fold(self, number: int, inside: bool) -> NDArray[np.bool_]:
        """Mark those same rows, among the ones that count."""
        found = self._in_fold(number, inside)
        return found if self._present is None else found[self._present.cpu().numpy()]

    def _in_fold(self, number: int, inside: bool) -> NDArray[np.bool_]:
        if self.splits:
            return self.splits[number][inside]
        return np.asarray((self.folds == number) == inside)

    def every(self, stride: int) -> "Arrays":
        """Return a sample that shares the rows' memory."""
        return replace(
            self,
            X=self.X[::stride],
            y=self.y[::stride],
            weights=None if self.weights is None else self.weights[::stride],
            progress=None,
            among=self.count,
            folds=None,
            splits=None,
        )

    def with_columns(self, values: Floats) -> "Arrays":
        """Give the rows that count these columns in place of their own."""
        columns = values.shape[1]
        X = torch.zeros(len(self.X), columns, dtype=torch.float64, device=self.device)
        X[slice(None) if self._present is None else self._present] = to_device(values, self.device)
        precision = np.full(columns, torch.finfo(X.dtype).eps)
        schema = self.schema._replace(
            columns=columns, dtype=X.dtype, precision=precision, names=None
        )
        return replace(self, X=X, y=self.y.to(self.device), schema=schema)

    def kept(self) -> "Arrays":
        """Copy small arrays, so that the user may reuse them. Our own copy leaves the GPU."""
        if not self.may_change:
            return replace(self, X=self.X.cpu(), progress=None)
        if self.X.numel() > LIMITS.copied_numbers:
            return replace(self, progress=None)
        return replace(self, X=self.X.clone(), y=self.y.clone(), progress=None, may_change=False)

    def uploaded(self) -> "Arrays":
        """Put the rows on the GPU if they fit there. Otherwise each pass uploads its batches."""
        if self.X.device == self.y.device == self.device and self.weights is None:
            return self
        is_upload = self.device != CPU and self.X.device != self.device
        if is_upload and self.X.nbytes + self.y.nbytes > free_memory(self.device) // 2:
            return self
        X, y, weights = moved((self.X, self.y, self.weights), self.device)
        return replace(self, X=X, y=y, weights=weights)

    def weighed_in(self, unit: float) -> "Arrays":
        """Put the weights in another unit."""
        if unit == self.weight_unit:
            return self
        weights = self.weights
        if weights is None:
            weights = torch.ones(len(self.X), dtype=torch.float64, device=self.device)
        return replace(self, weights=weights * (self.weight_unit / unit), weight_unit=unit)


def to_arrays(
    X: Array, y: Array, weights: Array | None, device: Device, progress: Progress | None
) -> Arrays:
    """Check the arrays that a user gave, and make rows of them."""
    features, target = as_rows(X, y)
    require_aligned({"X": X, "y": y, "weights": weights})
    if features.ndim > 2 or target.ndim > 2:
        raise InputError(
            f"X has shape {tuple(features.shape)} and y {tuple(target.shape)}. "
            "Reshape them to (rows, columns) and (rows,) or (rows, targets)."
        )
    m, d = features.shape
    if d > MAX_COLUMNS:
        raise InputError(
            f"X has {d:,} columns and the limit is {MAX_COLUMNS:,}. "
            "Use fewer columns, or check that X is not transposed."
        )
    k = target.numel() // m
    row_weights, unit = (None, 1.0) if weights is None else _scaled_weights(weights, m)
    schema = Schema(
        columns=d,
        outputs=k,
        dtype=features.dtype,
        precision=column_precision(X, features),
        names=column_names(X),
        targets=None if target.ndim == 1 else column_names(y) or [f"y{i}" for i in range(k)],
        home=features.device,
        y_precision=torch.finfo(target.dtype).eps if target.is_floating_point() else 0.0,
        weighted=weights is not None,
    )
    chosen = device_for(device, schema.home, m, d)
    columns = target if target.ndim == 2 else target.unsqueeze(1)
    return Arrays(features, columns, row_weights, unit, schema, chosen, progress)


def _scaled_weights(weights: Array, rows: int) -> tuple[Tensor, float]:
    """Scale the weights exactly, so that the largest is about 1. Also return their new unit."""
    values = non_negative(weights, "weights")
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"weights has shape {tuple(values.shape)} but there are {rows} rows. Give one per row."
        )
    if not values.any():
        raise InputError("All weights are zero. Give at least one row a positive weight.")
    unit = math.ldexp(0.5, math.frexp(float(values.max()))[1])
    return values.flatten() / values.new_full((1,), unit), unit


def device_for(request: Device, home: torch.device, rows: int, columns: int) -> torch.device:
    """The exact fit is written for a CPU and for CUDA. The host stands in for any other device."""
    chosen = choose_device(request, home, worth_a_gpu=rows * columns**2 > LIMITS.gpu_work)
    return chosen if chosen.type == "cuda" else CPU


def suits_threads(rows: Rows) -> bool:
    """Where each thread's matrix would be larger than its rows, BLAS's own threads do better."""
    width = 1 + rows.schema.columns + rows.schema.outputs
    return rows.device == CPU and width <= min(max(rows.count // 4, 256), MAX_THREADED)


def is_small(rows: Rows) -> bool:
    """Tell whether the last digits of float64 cost no more than milliseconds."""
    return rows.count * (rows.schema.columns + 1) * rows.schema.outputs <= LIMITS.small_problem
