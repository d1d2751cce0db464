"""`fit`: the same loop as `train`, with a better step and no settings, to the exact answer."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import RandomSampler

from ..costs import Cost
from ..costs import cost as half_mse
from ..errors import (
    REFUSALS,
    ConvergenceError,
    InputError,
    bad_option,
    option,
    plain_memory_errors,
    require_choice,
    require_count,
    require_share,
)
from ..families import Family, Target, as_cost, family_of
from ..families.function import as_given
from ..rows.arrays import Arrays, to_arrays
from ..rows.batches import Batches
from ..rows.condensed import Condensed
from ..rows.folds import Folding
from ..rows.source import Rows
from ..rows.stream import AlreadyRead, Held, Source, Stream, batch_to_arrays
from ..rows.units import Schema
from ..solver.axes import Spectrum
from ..solver.convex import minimise_convex
from ..solver.problem import Penalty, Solution
from ..solver.squares import minimise_squares
from ..solver.tuning.path import Strength, find_path, least_errors
from ..stats.convex import ConvexStatistics
from ..stats.dependencies import INDEPENDENT, find_dependencies
from ..stats.squares import SquaresStatistics
from ..stats.weights import MEANINGS, Weighting, WeightsAre, refuse_cells, weighting_of
from ..support.devices import CPU, Device, Mode, autograd_on, choose_device, current_mode
from ..support.limits import LIMITS
from ..support.parallel import one_torch_thread
from ..support.progress import progress_bar
from ..support.ranks import SINGLE_PROCESS, Ranks
from ..support.tensors import (
    Array,
    Batch,
    Detaching,
    Floats,
    Progress,
    as_tensor,
    column_names,
    non_negative,
    quietly,
    require_aligned,
    select_columns,
    to_floats,
    to_numpy,
)
from .predictor import Predictor
from .result import Fit
from .summary import Penalties, advice_when_stalled

Asked: TypeAlias = float | Literal["cv"] | Array  # a penalty

MAX_STEPS = 1000


@quietly
def fit(
    X: Array,
    y: Array | None = None,
    *,
    cost: Cost | str = half_mse,
    intercept: bool = True,
    l1: Asked = 0.0,
    l2: Asked = 0.0,
    folds: Any = 5,
    weights: Array | None = None,
    weights_are: WeightsAre | None = None,
    device: Device = "auto",
    candidates: Array | None = None,
    tol: float | None = None,
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    group: Any = None,
    progress: Progress | None = None,
) -> Fit:
    """Minimise the weighted mean of `cost` over the rows + l1 ‖w‖₁ + (l2 / 2) ‖w‖².

    `cost(prediction, y)` is any convex mean, by default of half the squared error. y may have one
    column per target. A penalty is a number, one per column of X, or "cv" to have it chosen on
    `folds`: a count, one label per row, a splitter of scikit-learn's, or "loo" for a ridge. "cv"
    tries the `candidates`, if there are any. Without evidence of convergence this raises
    ConvergenceError, unless `allow_unconverged`. A fit too large for a Hessian has converged when
    its cost is within the share `tol` of the minimum, by default 1e-8. `weights_are` "counts",
    "sampling" or "precision" tells the statistics what the weights stand for.

    Without y, X is Condensed rows, or any source of (X, y) or (X, y, weights) batches. With a
    torch.distributed `group`, each rank passes its own rows and gets the answer for all of them.
    No gradient passes through a fit: for that, use `solve`.

    >>> result = fit([1.0, 2.0, 3.0], [3.0, 5.0, 7.0])
    >>> result.coef, result.intercept, result.converged
    (array([2.]), 1.0, True)
    """
    callers_mode = current_mode()
    detaching = Detaching()
    ranks = SINGLE_PROCESS
    together: AbstractContextManager[None] = nullcontext()
    if group is not None:
        ranks = Ranks.for_data(group, device, X.scan if isinstance(X, Condensed) else X)
        together = ranks.failing_together()

    # With several ranks, each would draw a bar over the others'.
    has_own_bar = progress is None and group is None
    shown = progress_bar("Pass {}", "rows") if has_own_bar else nullcontext(progress)

    with autograd_on(), together, plain_memory_errors(), shown as progress:
        detaching(X, y, weights, l1=l1, l2=l2)
        family = family_of(as_cost(cost))
        request = Request(
            bool(intercept), family, l1, l2, max_steps, allow_unconverged, weights_are, tol
        )
        folding = None
        if request.cross_validates:
            strata = None if family.of_residuals else family.strata
            folding = Folding(folds, strata, ranks, once=isinstance(X, Iterator))
            request = replace(request, draws_rows=bool(folding.count), is_loo=folding.is_loo)
        if candidates is not None:
            request = replace(request, candidates=_from_the_strongest(candidates))
        if group is not None:
            ranks.require_same(folds=folding and folding.count)
        if y is None and weights is not None:
            raise InputError("With batches, put the weights in each batch: (X, y, weights).")
        if y is not None and isinstance(X, Condensed | Iterator):
            raise InputError("Batches and condensed rows bring their own targets. Leave out y.")
        if y is not None and (folding or family.is_classifier):
            require_aligned({"X": X, "y": y, "folds": folds if folding else None})

        labels = None
        found: Source | Arrays | None
        if y is not None and group is None:
            numbered, labels = _numbered_classes(y, family)
            found = to_arrays(X, numbered, weights, device, progress)
        elif y is not None and not family.is_quadratic:
            found = batch_to_arrays(X, y, weights)
        else:
            choose_device(device, CPU, worth_a_gpu=False)  # so that an absent one costs no rows
            data = X if y is None else [(X, y, weights)]
            found = _source(data, ranks, callers_mode, request, folding, detaching)
            if isinstance(found, Batches) and _needs_its_rows(found, family):
                found = found.whole(device, progress)
        if isinstance(found, Arrays) and folding:
            batch = Batch(found.X, found.y, found.weights)
            given = (found.X, found.y.squeeze(1)) if y is None else (X, y)
            found.folds, found.splits = folding.of_all(batch, *given)

        rows: Rows
        if isinstance(found, Arrays) and group is None:
            rows = found
        else:
            source = Held(found) if isinstance(found, Arrays | None) else found
            rows = Stream(source, ranks, device, progress)
        numbers = rows.count * rows.schema.columns
        with one_torch_thread(numbers if numbers <= LIMITS.small_problem else 0):
            result = fit_rows(rows, ranks, request, labels, folding.describe() if folding else "")
    detaching.warn(stacklevel=3)
    return result


@dataclass(frozen=True)
class Request:
    """A request says what `fit` is to minimise. It is checked before any row is read."""

    intercept: bool
    family: Family
    l1: Asked
    l2: Asked
    max_steps: int
    allow_unconverged: bool
    weights_are: WeightsAre | None = None  # None for the likeliest meaning
    tol: float | None = None  # None for the most that the problem's size allows
    standardised: bool = False  # whether the penalties are on columns of unit variance
    draws_rows: bool = False  # whether folds or a holdout take rows one by one
    log_weights: float | None = None  # Σ log v, if knowing it already spares a pass
    candidates: Floats | None = None  # the penalties that "cv" tries, if not a path of its own
    is_loo: bool = False  # whether "cv" leaves out each row in turn

    def __post_init__(self) -> None:
        require_choice(self.weights_are, "weights_are", *MEANINGS)
        require_count(self.max_steps, "max_steps")
        for name, value in ("l1", self.l1), ("l2", self.l2):
            if isinstance(value, str) and value != "cv":
                raise bad_option(name, repr(value), "Use a number, or 'cv' to have it chosen")
            if isinstance(value, Real) and value != 0:
                non_negative(value, name)
        if self.tol is not None:
            require_share(self.tol, "tol", 1e-8)
        if self.candidates is not None and not self.cross_validates:
            raise InputError("candidates are for a penalty to be chosen. Give l2='cv' or l1='cv'.")
        if self.is_loo and not self._is_a_ridge:
            raise InputError(
                "folds='loo' is for squares with l2='cv' and no l1, which need only one fit for "
                "it. Give a count, such as 5."
            )

    @property
    def _is_a_ridge(self) -> bool:
        return self.family.is_quadratic and isinstance(self.l1, Real) and not self.l1

    @property
    def cross_validates(self) -> bool:
        return isinstance(self.l1, str) or isinstance(self.l2, str)

    def strengths(self, schema: Schema) -> tuple[Strength, Strength]:
        return _strength(self.l1, "l1", schema), _strength(self.l2, "l2", schema)


def fit_rows(
    rows: Rows, ranks: Ranks, request: Request, labels: Array | None = None, folds: str = ""
) -> Fit:
    """Fit any rows. `labels` name y's classes 0, 1, 2 and so on. `folds` describes the folds."""
    family = request.family
    intercept = request.intercept
    if not rows.schema.columns and not intercept:
        raise InputError("There are no columns and no intercept. Give the model one of them.")
    if rows.shared:
        _require_the_same_request(ranks, request, rows.schema)

    # The solver may have a copy on a GPU, but the result keeps none.
    resident = rows.uploaded() if isinstance(rows, Arrays) else rows
    targets = family.targets(resident, intercept)
    weighting = Weighting(None, rows.count)
    if rows.schema.weighted or request.weights_are:
        weighting = weighting_of(resident, family, request.weights_are, request.log_weights)
    if request.draws_rows:
        refuse_cells(resident, weighting, is_told=request.weights_are is not None)
    penalty, penalties, spectrum = _choose_penalty(resident, request, targets, folds)

    if family.is_quadratic:
        solution = minimise_squares(
            resident, intercept, penalty, request.max_steps, request.tol, spectrum
        )
    else:
        solution, targets = minimise_convex(
            resident, intercept, targets, penalty, request.max_steps, request.tol
        )
    if solution.evidence.status != "converged" and not request.allow_unconverged:
        raise _unconverged(solution, family, rows)

    kept = rows.kept()
    dependencies = INDEPENDENT
    if np.count_nonzero(solution.rank.dependent):
        dependencies = find_dependencies(solution, kept)
    elif rows.count < solution.units.size:
        dependencies = replace(INDEPENDENT, few_rows=True)
    kind = SquaresStatistics if family.is_quadratic else ConvexStatistics
    statistics = kind(solution, rows.count, dependencies, kept, family, targets, weighting)
    if rows.shared:  # all ranks must take part in a pass, and only one may ask later
        statistics.read_for_a_summary()

    level = solution.y.shift
    if intercept:
        level = level + solution.y.scale * solution.theta.high[:, 0]
    predictor = Predictor(
        solution.units.shift, level, solution.weight, dependencies, family.formula
    )
    classes = _classes(family, targets, labels, rows.schema)
    return Fit(predictor, solution.bias, statistics, penalties, rows.schema, classes)


def _source(
    data: Any,
    ranks: Ranks,
    mode: Mode,
    request: Request,
    folding: Folding | None,
    detaching: Detaching,
) -> Source:
    if isinstance(data, Condensed) and not request.family.is_quadratic:
        raise InputError(
            "Only squares can be fitted from condensed rows. For this cost, pass arrays, or the "
            "batches themselves, which are then read once."
        )
    is_lost = isinstance(data, Condensed | Iterator) and request.family.is_quadratic
    if is_lost and request.weights_are == "sampling":
        raise InputError(
            "The errors for sampling weights need a second reading of the rows. Pass arrays, "
            "or a source that can be read again, such as a list of batches or a DataLoader."
        )
    shuffles = isinstance(getattr(data, "sampler", None), RandomSampler)
    if shuffles and folding and (folding.labelled is not None or folding.splitter):
        raise InputError(
            "Labels or splits in folds go by each row's place, but this loader shuffles its rows. "
            "Give it shuffle=False."
        )
    if not isinstance(data, Condensed):
        return Batches(data, ranks, mode, request.strengths, folding, detaching)
    if folding:
        raise InputError(
            "Condensed rows have no folds to cross-validate on. Pass the batches themselves, which "
            "are then read once, or give the penalty as a number."
        )
    return AlreadyRead(data.scan)


def _needs_its_rows(batches: Batches, family: Family) -> bool:
    """Tell whether the rows must be kept, since their sums will not do or would be too large."""
    folding = batches.folding
    if not family.is_quadratic or (folding and (folding.is_loo or folding.splitter)):
        return True
    return batches.columns() >= LIMITS.hessian_size


def _require_the_same_request(ranks: Ranks, request: Request, schema: Schema) -> None:
    """Functions cannot be compared, so a user's cost is known by those of a few values it gives."""
    family = request.family
    known = [str(family.formula)]
    if not family.formula:
        for value in 0.3, -0.7, 3.0, 300.0:
            h = torch.full((1, schema.outputs), value, dtype=torch.float64, device=CPU)
            with suppress(*REFUSALS):
                found = as_given(family.cost, schema.targets is None, h, torch.ones_like(h))
                known.append(f"{found:.9g}")
    l1, l2 = ([own.value, *own.columns.ravel().tolist()] for own in request.strengths(schema))
    ranks.require_same(
        cost=known, l1=l1, l2=l2, intercept=request.intercept, max_steps=request.max_steps
    )
    candidates = None if request.candidates is None else request.candidates.tolist()
    ranks.require_same(weights_are=request.weights_are, tol=request.tol, candidates=candidates)


def _unconverged(solution: Solution, family: Family, rows: Rows) -> ConvergenceError:
    evidence = solution.evidence
    advice = "Raise max_steps"
    if evidence.of_cost:
        advice += f" or tol, standardise the columns, or give {option('l2')} a larger penalty"
    elif evidence.status == "stalled":
        advice = advice_when_stalled(family)
        if not rows.at_hand:
            advice += ", or fit rows that can be read again"
    if not family.formula:
        advice += (
            ". Check too that the cost has a minimum, which it has not if classes are separated. "
            "With a kink it must be a mean over the columns of y. Keep it in float64 and free of "
            "overflow"
        )
    return ConvergenceError(
        f"The fit did not converge ({evidence.status} after {len(solution.history)} steps): its "
        f"estimated error is {evidence.error:.1e}, above {evidence.tolerance:g}. {advice}, or pass "
        "allow_unconverged=True to see what it has."
    )


# Penalties


def _strength(given: Asked, name: str, schema: Schema) -> Strength:
    if isinstance(given, str | Real):
        return Strength(None if isinstance(given, str) else float(given), np.ones(schema.columns))
    if schema.names and column_names(given := select_columns(given, schema.names)):
        given = as_tensor(given, name).squeeze(0)
    values = to_numpy(non_negative(given, name))
    k, d = schema.outputs, schema.columns
    if values.shape not in ((), (d,), (k, 1), (k, d)):
        each = f" For each target, use the shape {k, 1}, as in {name}[:, None], or {k, d}."
        raise InputError(
            f"{name} has shape {values.shape} but X has {d} columns. Give one number, or one per "
            f"column.{each if k > 1 else ''}"
        )
    return Strength(1.0, values.copy()) if values.ndim else _strength(float(values), name, schema)


def _from_the_strongest(candidates: Array) -> Floats:
    values = to_floats(as_tensor(candidates, "candidates"))
    if values.ndim != 1 or not len(values) or not (np.isfinite(values) & (values >= 0)).all():
        advice = "Give a list of penalties, each finite and not negative"
        raise bad_option("candidates", np.array2string(values, threshold=6), advice)
    return np.unique(values)[::-1]


def _choose_penalty(
    rows: Rows, request: Request, targets: list[Target], folds: str
) -> tuple[Penalty, Penalties, Spectrum | None]:
    """Return the penalty as the solver takes it, and as the result shows it.

    Choosing a ridge for wide rows also finds their spectrum, which spares the fit from finding it.
    """
    asked = l1, l2 = request.strengths(rows.schema)
    count = len(targets) or rows.schema.outputs
    if l1.value == l2.value == 0:
        none = np.zeros(rows.schema.columns)
        zeros = Penalties(np.zeros(count), np.zeros(count), None, False, folds)
        return Penalty(none, none), zeros, None
    if any(own.columns.ndim > 1 for own in asked):
        if count != rows.schema.outputs:
            raise InputError(
                "This cost fits all of y at once. Give one penalty, or one per column."
            )
        if request.cross_validates:
            raise InputError(
                "Beside 'cv', give the other penalty as one number, or one per column."
            )
    if request.standardised:
        deviations = rows.sums().deviations[: rows.schema.columns]
        l1 = Strength(l1.value, deviations)
        l2 = Strength(l2.value, deviations**2)

    path = spectrum = None
    if request.cross_validates:
        from ..solver.tuning.problems import cv_problem

        problem = cv_problem(rows, request.intercept, targets, l1, l2, request.is_loo, folds)
        path = find_path(problem, l1, l2, request.candidates)
        at = np.arange(len(path.error)), least_errors(path.error)
        chosen = path.l1[at], path.l2[at]
        if problem.spectrum and rows.device == CPU and chosen[1].all():
            spectrum = problem.spectrum.under(chosen[1][0])
    else:
        chosen = np.full(count, l1.value), np.full(count, l2.value)

    # The solver takes (d,) if all targets have the same, and otherwise (targets, d).
    on_columns = []
    shown = []
    for values, strength, given in zip(chosen, (l1, l2), asked, strict=True):
        each = values[:, None] * strength.columns * np.ones(rows.schema.columns)
        on_columns.append(each[0] if (each == each[0]).all() else each)
        each = values[:, None] * given.columns
        if given.columns.shape == (count, 1):
            each = each[:, 0]
        shown.append(values if (given.columns == 1).all() else each)
    penalties = Penalties(shown[0], shown[1], path, request.standardised, folds)
    return Penalty(on_columns[0], on_columns[1]), penalties, spectrum


# Classes


def _numbered_classes(y: Array, family: Family) -> tuple[Array, NDArray[Any] | None]:
    """Return y if it is numbers; or else each row's place among the sorted labels, and those."""
    if not family.is_classifier or isinstance(y, Tensor):
        return y, None
    values = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
    is_text = [values.dtype.kind in "US"]
    if values.dtype.kind in "OT":
        is_text = [isinstance(value, str | bytes) for value in values.flat]
    if not any(is_text) or values.size != len(values):
        return y, None
    if not all(is_text):
        raise InputError(
            f"y has no class at row {is_text.index(False)}. Drop those rows or fill them in."
        )
    classes, places = np.unique(values.ravel(), return_inverse=True)
    family.require_classes(list(map(str, classes)))
    return places, classes


def _classes(
    family: Family, targets: list[Target], labels: Array | None, schema: Schema
) -> NDArray[Any] | None:
    """Return the classes that were fitted. A column of y for each is known by its name."""
    if targets and targets[0].classes is not None:
        numbers = to_numpy(targets[0].classes).astype(np.int64)
    elif family.has_output_per_class:
        return np.array(schema.targets)
    elif family.is_classifier:
        numbers = np.arange(2)
    else:
        return None
    return numbers if labels is None else np.asarray(labels)[numbers]
