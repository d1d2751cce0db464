"""The user's arrays, read a batch at a time so that X is never copied whole."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..support.dataframes import column_names, column_precision, require_aligned
from ..support.devices import Device, choose_device
from ..support.ranks import Add, Value, added, merged, moved
from ..support.tensors import Array, Batch, Progress, as_rows, non_negative, require_finite
from .source import CPU_BATCH, GPU_WORK, SMALL, Extent, OfBatch, Schema, batch_size

MAX_COLUMNS = 10_000  # the factor takes d² numbers and d³ operations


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

    @cached_property
    def count(self) -> int:
        return len(self.X) if self.weights is None else int(self.weights.count_nonzero())

    @cached_property
    def total_weight(self) -> float:
        return len(self.X) if self.weights is None else float(self.weights.sum())

    def extent(self) -> Extent:
        size = max(batch_size(self), CPU_BATCH // (self.schema.columns + 1))
        found = self.total(_extent_of, Extent.merge, size=size)
        if not (found.least.isfinite() & found.most.isfinite()).all():
            named = (self.X, "X", self.schema.names), (self.y.squeeze(1), "y", None)
            for values, name, columns in named:
                if self.weights is not None:
                    absent = (self.weights == 0).to(values.device)
                    values = values.masked_fill(absent.view(-1, *[1] * (values.ndim - 1)), 0)
                require_finite(values, name, columns)
        return found

    def total(
        self, of: OfBatch[Value], add: Add[Value] = added, start: Any = None, size: int = 0
    ) -> Value:
        return merged(chain([start], map(of, self.batches(size))), add)

    def kept(self) -> "Arrays":
        """Small arrays are copied, so that the user may reuse them."""
        X, y = (self.X.clone(), self.y.clone()) if self.X.numel() <= SMALL else (self.X, self.y)
        return replace(self, X=X, y=y, progress=None)

    def batches(self, size: int = 0) -> Iterator[Batch]:
        size = size or batch_size(self)
        for start in range(0, len(self.X), size):
            span = slice(start, start + size)
            X, y = self.X[span].to(self.device), self.y[span].to(self.device)
            weights = None if self.weights is None else self.weights[span, None].to(self.device)
            if weights is not None and self.count < len(self.X):
                present = weights[:, 0] > 0
                X, y, weights = X[present], y[present], weights[present]
            if len(X):
                yield Batch(X, y, weights)
            if self.progress:
                self.progress(min(start + size, len(self.X)), len(self.X))

    def uploaded(self) -> "Arrays":
        """On the GPU once and for all if the rows fit; otherwise each pass uploads its batches."""
        if self.device.type == "cuda":
            free, _ = torch.cuda.mem_get_info(self.device)
            if self.X.nbytes + self.y.nbytes > free // 2:
                return self
        X, y, weights = moved((self.X, self.y, self.weights), self.device)
        return replace(self, X=X, y=y, weights=weights)

    def every(self, stride: int) -> "Arrays":
        """A sample that shares the rows' memory."""
        weights = None if self.weights is None else self.weights[::stride]
        return replace(self, X=self.X[::stride], y=self.y[::stride], weights=weights, progress=None)


def to_arrays(
    X: Array, y: Array, weights: Array | None, device: Device, progress: Progress | None
) -> Arrays:
    features, target = as_rows(X, y)
    require_aligned({"X": X, "y": y, "weights": weights})
    _check_shapes(features, target)
    (m, d), k = features.shape, target[0].numel()
    row_weights, unit = (None, 1.0) if weights is None else _row_weights(weights, m)
    targets = None if target.ndim == 1 else column_names(y) or [f"y{i}" for i in range(k)]
    schema = Schema(d, k, features.dtype, column_precision(X, features), column_names(X), targets)
    chosen = choose_device(device, features.device, m * d * d > GPU_WORK)
    return Arrays(features, target.reshape(m, k), row_weights, unit, schema, chosen, progress)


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


def _row_weights(weights: Array, rows: int) -> tuple[Tensor, float]:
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


def _extent_of(batch: Batch) -> Extent:
    values = torch.cat([batch.X.double(), batch.y.double()], dim=1)
    weights = torch.ones_like(values[:, 0]) if batch.weights is None else batch.weights[:, 0]
    whole = values.frac().abs_().amax(dim=0) == 0
    mean = (weights / weights.sum()) @ values
    return Extent(values.amin(dim=0), values.amax(dim=0), mean, whole, weights.sum())
