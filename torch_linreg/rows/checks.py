"""Check the arguments of `fit`, and turn them into rows and a penalty."""

import math

import torch
from torch import Tensor

from ..errors import InputError
from ..support.batches import Progress
from ..support.dataframes import (
    Array,
    column_names,
    column_precision,
    require_aligned,
    select_columns,
)
from ..support.devices import Device, autograd_on, choose_device
from ..support.tensors import as_rows, as_tensor, require_finite
from .arrays import Rows

MAX_COLUMNS = 10_000  # the factor takes d² numbers and d³ operations
GPU_WORK = 1e11  # rows × columns²: about where a CPU needs as long as CUDA does to start


@autograd_on()
def to_rows(
    X: Array, y: Array, weights: Array | None, device: Device, progress: Progress | None
) -> Rows:
    features, target = as_rows(X, y)
    require_aligned({"X": X, "y": y, "weights": weights})
    _check_shapes(features, target)
    m, d = features.shape
    Y = target.reshape(m, -1)
    row_weights, weight_unit = (None, 1.0) if weights is None else _row_weights(weights, m)
    targets = column_names(y) or [f"y{i}" for i in range(Y.shape[1])]
    return Rows(
        X=features,
        Y=Y,
        weights=row_weights,
        weight_unit=weight_unit,
        precision=column_precision(X, features),
        device=choose_device(device, features.device, m * d * d > GPU_WORK),
        names=column_names(X),
        targets=None if target.ndim == 1 else targets,
        progress=progress,
    )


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
    values = _non_negative(weights, "weights")
    if values.shape not in ((rows,), (rows, 1)):
        raise InputError(
            f"weights has shape {tuple(values.shape)} but there are {rows} rows. Give one per row."
        )
    if not values.any():
        raise InputError("All weights are zero. Give at least one row a positive weight.")
    unit = math.ldexp(0.5, math.frexp(float(values.max()))[1])
    return values.flatten() / values.new_full((1,), unit), unit


def to_penalty(l2: float | Array, rows: Rows) -> Tensor:
    columns = rows.X.shape[1]
    if rows.names and column_names(labelled := select_columns(l2, rows.names)):
        l2 = as_tensor(labelled, "l2").flatten()
    values = _non_negative(l2, "l2")
    if values.shape not in ((), (columns,)):
        raise InputError(
            f"l2 has shape {tuple(values.shape)} but X has {columns} columns. "
            "Give one number, or one per column."
        )
    return values.expand(columns).clone().to(rows.device)


def _non_negative(data: Array, name: str) -> Tensor:
    values = as_tensor(data, name).detach().to(torch.float64)
    require_finite(values, name)
    if (values < 0).any():
        first = int((values.flatten() < 0).nonzero()[0])
        place = f" at position {first}" if values.ndim else ""
        raise InputError(
            f"{name} has the negative value {values.flatten()[first]:g}{place}. Use zero or more."
        )
    return values
