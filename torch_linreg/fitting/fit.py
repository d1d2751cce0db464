"""`fit`: the same loop as `train`, with a better step and no settings, to the exact answer."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import RandomSampler

from ..costs import Cost, RowCost
from ..costs import cost as half_mse
from ..errors import REFUSALS, ConvergenceError, InputError, plain_memory_errors
from ..rows.arrays import Arrays, to_arrays
from ..rows.batches import Batches
from ..rows.folds import Folding
from ..rows.source import Rows, at_hand
from ..rows.stream import AlreadyRead, Condensed, Source, Stream
from ..rows.units import Schema
from ..solver.descent import minimise
from ..solver.stopping import Evidence
from ..solver.targets import as_given, find_targets
from ..stats.any_cost import OfAnyCost
from ..stats.squares import OfSquares
from ..stats.variances import Variances
from ..stats.weights import Weighting, WeightsAre, refuse_cells
from ..support.devices import Device, Mode, autograd_on, current_mode
from ..support.ranks import Ranks
from ..support.tensors import Array, Batch, Progress, quietly, require_aligned
from .classes import numbered_classes
from .notes import advice_when_stalled
from .penalties import choose_penalty
from .request import MAX_STEPS, Asked, Request, as_cost, built_in
from .result import Fit


@quietly
def fit(
    X: Array,
    y: Array | None = None,
    *,
    cost: Cost | str = half_mse,
    intercept: bool = True,
    l1: Asked = 0.0,
    l2: Asked = 0.0,
    folds: int | Array = 5,
    weights: Array | None = None,
    weights_are: WeightsAre | None = None,
    device: Device = "auto",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    group: Any = None,
    progress: Progress | None = None,
) -> Fit:
    """Minimise the weighted mean of `cost` over the rows + l1 ‖w‖₁ + (l2 / 2) ‖w‖².

    `cost(prediction, y)` is any convex mean, by default of half the squared error. y may have one
    column per target. A penalty is a number, one per column of X, or "cv" to have it chosen on
    `folds`, which is a count or one label per row. Without evidence of convergence this raises
    ConvergenceError, unless `allow_unconverged`. `weights_are` "counts", "sampling" or "precision"
    tells the statistics what the weights stand for.

    Without y, X is Condensed rows, or any source of (X, y) or (X, y, weights) batches. With a
    torch.distributed `group`, each rank passes its own rows and gets the answer for all of them.

    >>> result = fit([1.0, 2.0, 3.0], [3.0, 5.0, 7.0])
    >>> result.coef, result.intercept, result.converged
    (array([2.]), 1.0, True)
    """
    callers = current_mode()
    ranks = Ranks.for_data(group, device, X.scan if isinstance(X, Condensed) else X)
    with autograd_on(), ranks.failing_together(), plain_memory_errors():
        request = Request(
            bool(intercept),
            as_cost(cost),
            l1,
            l2,
            max_steps,
            allow_unconverged,
            weights_are=weights_are,
        )
        folding = None
        if request.cross_validates:
            folding = Folding(folds, request.cost, ranks, once=isinstance(X, Iterator))
            request = replace(request, draws_rows=bool(folding.count))
        ranks.require_same(folds=folding and folding.count)
        if y is None and weights is not None:
            raise InputError("With batches, put the weights in each batch: (X, y, weights).")
        if y is not None and isinstance(X, Condensed | Iterator):
            raise InputError("Batches and condensed rows bring their own targets. Leave out y.")
        labels = None
        if y is not None and (folding or not request.is_squares):
            require_aligned({"X": X, "y": y, "folds": folds if folding else None})
            y, labels = numbered_classes(y, request.cost) if group is None else (y, None)
        if y is None or group is not None:
            source = _source(
                X if y is None else [(X, y, weights)], ranks, callers, request, folding
            )
            rows: Rows = Stream(source, ranks, device, progress)
        else:
            rows = arrays = to_arrays(X, y, weights, device, progress)
            if folding:
                arrays.folds = folding.of_all(Batch(arrays.X, arrays.y, arrays.weights))
        return fit_rows(rows, ranks, request, labels, folding.describe() if folding else "")


def fit_rows(
    rows: Rows, ranks: Ranks, request: Request, labels: Array | None = None, folds: str = ""
) -> Fit:
    """`labels` name the classes that y has as 0, 1, 2 and so on. `folds` says how any were made."""
    intercept = request.intercept
    max_steps = request.max_steps
    cost = built_in(request.cost)
    if not rows.schema.columns and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one of them.")
    if rows.shared:
        l1, l2 = ([own.value, *own.columns.tolist()] for own in request.strengths(rows.schema))
        known = _known_by(request.cost, rows.schema)
        ranks.require_same(cost=known, l1=l1, l2=l2, intercept=intercept, max_steps=max_steps)
        ranks.require_same(weights_are=request.weights_are)
    # The solver may have a copy on a GPU, but the result keeps none.
    resident = rows.uploaded() if isinstance(rows, Arrays) else rows

    targets = [] if request.is_squares else find_targets(resident, request.cost, intercept)
    weighting = Weighting.of(resident, request.cost, request.weights_are)
    if request.draws_rows:
        refuse_cells(resident, weighting, is_told=request.weights_are is not None)
    penalty, penalties = choose_penalty(resident, request, targets, folds)
    if targets:
        from ..solver.newton.descent import minimise_any

        solution, targets = minimise_any(resident, intercept, targets, penalty, max_steps)
    elif penalty.is_one_ridge:
        solution = minimise(resident, intercept, penalty, max_steps)
    else:
        from ..solver.proximal import minimise_proximal

        solution = minimise_proximal(resident, intercept, penalty, max_steps)

    if solution.evidence.status != "converged" and not request.allow_unconverged:
        raise _unconverged(solution.evidence, len(solution.history), cost, not at_hand(rows))
    if targets:
        variances: Variances = OfAnyCost(solution, rows.kept(), targets, weighting)
    else:
        variances = OfSquares(solution, rows.kept(), weighting)
    return Fit(variances, cost, penalties, targets, labels)


def _known_by(cost: Cost, schema: Schema) -> str:
    """A name; or as functions cannot be compared, some values. Those that fail have no say."""
    if isinstance(cost, RowCost):
        return str(cost)
    h = torch.tensor([[0.3], [-0.7], [3.0], [300.0]], dtype=torch.float64, device="cpu")
    h = h.expand(-1, schema.outputs)
    values = []
    for at in h.split(1):
        with suppress(*REFUSALS):
            values.append(f"{as_given(cost, schema.targets is None, at, torch.ones_like(at)):.9g}")
    return " ".join(values)


def _source(
    data: Any, ranks: Ranks, mode: Mode, request: Request, folding: Folding | None
) -> Source:
    if isinstance(data, Condensed | Iterator) and not request.is_squares:
        raise InputError(
            "Only squares can be fitted from one reading of the rows. For this cost, pass arrays, "
            "or a source that can be read again, such as a list of batches or a DataLoader."
        )
    if isinstance(data, Condensed | Iterator) and request.weights_are == "sampling":
        raise InputError(
            "The errors for sampling weights need a second reading of the rows. Pass arrays, or a "
            "source that can be read again, such as a list of batches or a DataLoader."
        )
    shuffles = isinstance(getattr(data, "sampler", None), RandomSampler)
    if shuffles and folding and folding.labelled is not None:
        raise InputError(
            "The labels in folds go by each row's place, but this loader shuffles its rows. Give "
            "it shuffle=False."
        )
    if not isinstance(data, Condensed):
        return Batches(
            data, ranks.index if ranks.size > 1 else None, mode, request.strengths, folding
        )
    if folding:
        raise InputError(
            "Condensed rows have no folds to cross-validate on. Pass the batches themselves, which "
            "are then read once, or give the penalty as a number."
        )
    return AlreadyRead(data.scan)


def _unconverged(
    evidence: Evidence, steps: int, cost: RowCost | None, gone: bool
) -> ConvergenceError:
    advice = "Raise max_steps"
    if evidence.status == "stalled":
        advice = advice_when_stalled(cost) + ", or fit rows that can be read again" * gone
    if cost is None:
        advice += (
            ". Check too that the cost has a minimum, which it has not if classes are separated. "
            "With a kink it must be a mean over the columns of y. Keep it in float64 and free of "
            "overflow"
        )
    return ConvergenceError(
        f"The fit did not converge ({evidence.status} after {steps} steps): its estimated error is "
        f"{evidence.error:.1e}, above {evidence.tolerance:g}. {advice}, or pass "
        "allow_unconverged=True to see what it has."
    )
