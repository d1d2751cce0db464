"""`fit`: the same loop as `train`, with a better step and no settings, to the exact answer."""

from dataclasses import replace
from typing import Any

from ..errors import ConvergenceError, InputError
from ..rows.arrays import Rows
from ..rows.checks import to_penalty, to_rows
from ..rows.stream import to_stream
from ..solver.descent import SMALL, minimise
from ..support.batches import Progress
from ..support.dataframes import Array
from ..support.devices import Device, autograd_on
from ..support.memory import plain_memory_errors
from ..support.ranks import Ranks
from ..support.tensors import require_count
from .result import Fit

MAX_STEPS = 100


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

    Without y, X is a re-iterable source of (X, y) or (X, y, weights) batches. With a
    torch.distributed `group`, each rank passes its own rows and gets the answer for all of them.

    >>> result = fit([1.0, 2.0, 3.0], [3.0, 5.0, 7.0])
    >>> result.coef, result.intercept, result.converged
    (array([2.]), 1.0, True)
    """
    ranks = Ranks(group)
    with ranks.failing_together(), plain_memory_errors():
        if y is None and weights is not None:
            raise InputError("With batches, put the weights in each batch: (X, y, weights).")
        if y is None or group is not None:
            rows: Rows = to_stream(X if y is None else [(X, y, weights)], ranks, device, progress)
        else:
            rows = to_rows(X, y, weights, device, progress)
        return fit_rows(rows, intercept, l2, max_steps, allow_unconverged)


@autograd_on()
def fit_rows(
    rows: Rows, intercept: bool, l2: float | Array, max_steps: int, allow_unconverged: bool
) -> Fit:
    require_count(max_steps, "max_steps")
    if rows.X.shape[1] == 0 and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one or the other.")
    penalty = to_penalty(l2, rows)
    rows.ranks.require_same(l2=penalty.tolist(), intercept=bool(intercept), max_steps=max_steps)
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
    result = Fit(solution, replace(rows.copy() if rows.X.numel() <= SMALL else rows, progress=None))
    if rows.ranks.size > 1:  # all ranks must take part in a pass, and only one may read these later
        result.statistics.read_rows()
    return result
