"""`fit`: the same loop as `train`, with a better step and no settings, to the exact answer."""

from collections.abc import Iterator
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..errors import ConvergenceError, InputError, plain_memory_errors
from ..rows.arrays import Arrays
from ..rows.batches import Batches
from ..rows.condensed import Condensed
from ..rows.given import to_arrays
from ..rows.schema import Schema
from ..rows.source import Rows, at_hand
from ..rows.stream import AlreadyRead, Source, Stream
from ..solver.descent import minimise
from ..solver.problem import Penalty
from ..solver.stopping import Evidence
from ..support.dataframes import column_names, select_columns
from ..support.devices import Device, Mode, autograd_on, current_mode
from ..support.native import quietly
from ..support.options import require_count
from ..support.ranks import Ranks
from ..support.tensors import Array, Floats, Progress, as_tensor, non_negative, to_numpy
from .result import Fit

MAX_STEPS = 100


@quietly
def fit(
    X: Array,
    y: Array | None = None,
    *,
    intercept: bool = True,
    l2: float | Array = 0.0,
    weights: Array | None = None,
    device: Device = "auto",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    group: Any = None,
    progress: Progress | None = None,
) -> Fit:
    """Minimise Σ vᵢ (w·xᵢ + b − yᵢ)² / (2 Σ vᵢ) + (l2 / 2) ‖w‖², with the row weights v.

    y may have one column per target, and `l2` one value per column of X. Without evidence of
    convergence this raises ConvergenceError, unless `allow_unconverged`.

    Without y, X is Condensed rows, or any source of (X, y) or (X, y, weights) batches. With a
    torch.distributed `group`, each rank passes its own rows and gets the answer for all of them.

    >>> result = fit([1.0, 2.0, 3.0], [3.0, 5.0, 7.0])
    >>> result.coef, result.intercept, result.converged
    (array([2.]), 1.0, True)
    """
    callers, ranks = current_mode(), Ranks(group)
    with autograd_on(), ranks.failing_together(), plain_memory_errors():
        require_count(max_steps, "max_steps")
        if y is None and weights is not None:
            raise InputError("With batches, put the weights in each batch: (X, y, weights).")
        if y is not None and isinstance(X, Condensed | Iterator):
            raise InputError("Batches and condensed rows bring their own targets. Leave out y.")
        if y is None and isinstance(l2, Real):  # refused before a generator is used up
            non_negative(l2, "l2")
        if y is None or group is not None:
            source = _source(X if y is None else [(X, y, weights)], ranks, callers, l2)
            rows: Rows = Stream(source, ranks, device, progress)
        else:
            rows = to_arrays(X, y, weights, device, progress)
        return fit_rows(rows, ranks, bool(intercept), l2, max_steps, allow_unconverged)


def fit_rows(
    rows: Rows, ranks: Ranks, intercept: bool, l2: Array, max_steps: int, allow_unconverged: bool
) -> Fit:
    if not rows.schema.columns and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one of them.")
    l2 = _per_column(l2, rows.schema)
    ranks.require_same(l2=l2.tolist(), intercept=intercept, max_steps=max_steps)
    # The solver may have a copy on a GPU, but the result keeps none.
    resident = rows.uploaded() if isinstance(rows, Arrays) else rows

    solution = minimise(resident, intercept, Penalty(np.zeros_like(l2), l2), max_steps)

    if solution.evidence.status != "converged" and not allow_unconverged:
        raise _unconverged(solution.evidence, len(solution.history), gone=not at_hand(rows))
    return Fit(solution, rows.kept(), shared=ranks.size > 1)


def _source(data: Any, ranks: Ranks, mode: Mode, l2: Array) -> Source:
    if isinstance(data, Condensed):
        return AlreadyRead(data.scan)
    return Batches(data, ranks.index if ranks.size > 1 else None, mode, partial(_per_column, l2))


def _per_column(l2: float | Array, schema: Schema) -> Floats:
    if isinstance(l2, float) and l2 == 0:
        return np.zeros(schema.columns)
    if schema.names and column_names(labelled := select_columns(l2, schema.names)):
        l2 = as_tensor(labelled, "l2").flatten()
    values = non_negative(l2, "l2")
    if values.shape not in ((), (schema.columns,)):
        raise InputError(
            f"l2 has shape {tuple(values.shape)} but X has {schema.columns} columns. "
            "Give one number, or one per column."
        )
    return np.zeros(schema.columns) + to_numpy(values)


def _unconverged(evidence: Evidence, steps: int, gone: bool) -> ConvergenceError:
    dependent = "The columns are too nearly dependent: drop some, or add a small l2 penalty"
    dependent += ", or fit rows that can be read again" * gone
    return ConvergenceError(
        f"The fit did not converge ({evidence.status} after {steps} steps): its estimated error is "
        f"{evidence.error:.1e}, above {evidence.tolerance:g}. "
        f"{dependent if evidence.status == 'stalled' else 'Raise max_steps'}, or pass "
        "allow_unconverged=True to see what it has."
    )
