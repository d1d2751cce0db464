"""`fit`: the same loop as `train`, with a better step and no settings, to the exact answer."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .arrays import (
    Array,
    as_rows,
    as_tensor,
    column_names,
    column_precision,
    require_count,
    require_finite,
    select_columns,
)
from .batches import Progress
from .devices import Device, autograd_on, choose_device
from .errors import ConvergenceError, InputError
from .exact.descent import SMALL, minimise
from .exact.rows import Rows
from .result import Fit

MAX_COLUMNS = 10_000  # the factor takes d² numbers and d³ operations
MAX_STEPS = 100
GPU_WORK = 1e11  # rows × columns²: about where a CPU needs as long as CUDA does to start


def fit(
    X: Array,
    y: Array,
    *,
    intercept: bool = True,
    l2: float | Array = 0.0,
    weights: Array | None = None,
    device: Device = "auto",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    progress: Progress | None = None,
) -> Fit:
    """Minimise Σ vᵢ (w·xᵢ + b − yᵢ)² / (2 Σ vᵢ) + (l2 / 2) ‖w‖², with the row weights v.

    y may have one column per target, and `l2` one value per column of X. Without evidence of
    convergence this raises ConvergenceError, unless `allow_unconverged`.

    >>> result = fit([1.0, 2.0, 3.0], [3.0, 5.0, 7.0])
    >>> result.coef, result.intercept, result.converged
    (array([2.]), 1.0, True)
    """
    rows = to_rows(X, y, weights, device, progress)
    return fit_rows(rows, intercept, l2, max_steps, allow_unconverged)


@autograd_on()
def to_rows(
    X: Array, y: Array, weights: Array | None, device: Device, progress: Progress | None
) -> Rows:
    features, target = as_rows(X, y)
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


@autograd_on()
def fit_rows(
    rows: Rows, intercept: bool, l2: float | Array, max_steps: int, allow_unconverged: bool
) -> Fit:
    require_count(max_steps, "max_steps")
    if rows.X.shape[1] == 0 and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one or the other.")
    if rows.names and column_names(labelled := select_columns(l2, rows.names)):
        l2 = as_tensor(labelled, "l2").flatten()
    penalty = _penalty(l2, rows.X.shape[1]).to(rows.device)
    solution = minimise(rows.uploaded(), bool(intercept), penalty, max_steps)
    evidence = solution.evidence
    if evidence.status != "converged" and not allow_unconverged:
        remedy = (
            "The columns are too nearly dependent: drop some, or add a small l2 penalty"
            if evidence.status == "stalled"
            else "Raise max_steps"
        )
        raise ConvergenceError(
            f"The fit did not converge ({evidence.status} after {len(solution.history)} steps): "
            f"its estimated error is {evidence.error:.1e}, above {evidence.tolerance:g}. {remedy}, "
            "or pass allow_unconverged=True to see what it has."
        )
    # Statistics read the rows again later. Small ones are copied, so the user may reuse the arrays.
    return Fit(solution, replace(rows.copy() if rows.X.numel() <= SMALL else rows, progress=None))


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


def _penalty(l2: float | Array, columns: int) -> Tensor:
    values = _non_negative(l2, "l2")
    if values.shape not in ((), (columns,)):
        raise InputError(
            f"l2 has shape {tuple(values.shape)} but X has {columns} columns. "
            "Give one number, or one per column."
        )
    return values.expand(columns).clone()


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
