"""Check the arrays that a user gives, and make rows of them."""

import math
from collections.abc import Sized

import torch
from torch import Tensor

from ..errors import InputError
from ..support.devices import Device
from ..support.tensors import (
    Array,
    Progress,
    as_rows,
    as_tensor,
    column_names,
    column_precision,
    non_negative,
    require_aligned,
)
from .arrays import Arrays
from .schema import Schema
from .source import device_for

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
