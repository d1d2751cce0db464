"""`fit_table` goes from a path or a DataFrame to a model, by the target's name.

It builds the design, fits it, and then checks the fit. The command can also run plain gradient
descent on the design, and measure how far that ends from the minimum.
"""

import os
from dataclasses import fields, replace
from typing import Any, cast

import numpy as np

from ..costs import squares
from ..errors import InputError, NoMinimumError, bad_option, option, plain_memory_errors
from ..families import family_of
from ..fitting.fit import MAX_STEPS, Request, fit_rows
from ..fitting.result import Fit
from ..model import LinearModel
from ..stats.covariance import CLASSICAL
from ..stats.squares import SquaresStatistics
from ..support.devices import Device, autograd_on
from ..support.double_double import EPSILON
from ..support.files import PathLike, require_writable
from ..support.ranks import Ranks
from ..support.tensors import Floats, Progress, quietly, to_numpy
from .checking.diagnostics import (
    Diagnostics,
    diagnose,
    holdout_notices,
    residual_notices,
    write_diagnostics,
)
from .checking.holdout import holdout_error
from .checking.series import check_index, check_order, needs_ordering
from .checking.standard_errors import errors_for
from .encode.design import Design, build_design, encoded_batches, encoded_whole
from .encode.features import Numeric
from .model import TableModel
from .options import ReadOptions, Recipe
from .read.formats import Data
from .result import TableFit
from .rows import DesignSource

TOLERANCE = 1e-6  # of the target's spread, within which plain descent has reached the minimum


@plain_memory_errors()
def fit_table(
    data: Data,
    target: str | None = None,
    *,
    device: Device = "auto",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    progress: Progress | None = None,
    diagnostics: PathLike | None = None,
    **options: Any,
) -> TableFit:
    """Fit `target` to the other columns of a file or DataFrame; or else fit a `formula`.

    `options` are the fields of Recipe and ReadOptions, named like the command's options. `l1`
    and `l2` penalise standardised columns, so that the result does not depend on their units.
    `diagnostics` is a file for each row's residual, leverage and Cook's distance.

    >>> result = fit_table({"x": [1, 2, 3, 4], "kind": list("abab"), "y": [2, 5, 6, 9]}, "y")
    >>> {term: round(value, 9) for term, value in result.model.coefficients.items()}
    {'x': 2.0, 'kind=b': 1.0}
    """
    reading = {f.name: options.pop(f.name) for f in fields(ReadOptions) if f.name in options}
    if unknown := options.keys() - {f.name for f in fields(Recipe)}:
        raise TypeError(f"fit_table() got an unexpected keyword argument {min(unknown)!r}")
    name = None if target is None else str(target)
    design = build_design(data, name, Recipe(**options), ReadOptions(**reading))
    check_index(design, data)
    if diagnostics is not None:
        if not isinstance(diagnostics, str | os.PathLike):
            raise bad_option("diagnostics", repr(diagnostics), "Give the path of a file to write")
        require_writable(diagnostics, [design.path] if design.path else [])
    result = fit_design(design, device, max_steps, allow_unconverged, progress, bool(diagnostics))
    if diagnostics is not None:
        write_diagnostics(design, result.fit, diagnostics)
    return result


def fit_design(
    design: Design,
    device: Device,
    max_steps: int,
    allow_unconverged: bool,
    progress: Progress | None,
    check_every_row: bool,
) -> TableFit:
    """Fit a design, choose its standard errors, and check its residuals and its holdout."""
    recipe = design.recipe
    order_notices = check_order(design)
    request = Request(
        bool(recipe.intercept),
        family_of(design.cost),
        recipe.l1,
        recipe.l2,
        max_steps,
        allow_unconverged,
        standardised=True,
        weights_are=recipe.weights_are,
        draws_rows=design.splits.draws_rows,
    )
    result = _fit_terms(
        DesignSource(design, slice(None), design.precision), request, device, progress
    )
    if rounded := _rounded_powers(design, result):
        exact = np.where(np.isin(design.terms, rounded), 0.0, design.precision)
        result = _fit_terms(DesignSource(design, slice(None), exact), request, device, progress)

    tally = design.tally
    by_time = needs_ordering(design)
    result = replace(result, chosen_errors=errors_for(design, result, by_time))
    diagnostics, row_notices = diagnose(design, result, check_every_row, by_time)
    model = _model_of(design, result, diagnostics)
    notices = [
        *design.notices,
        *_class_notices(design, model),
        *residual_notices(result, diagnostics),
    ]
    notices += [*row_notices, *order_notices]
    notices += holdout_notices(design, bool(diagnostics and diagnostics.dependent))
    return TableFit(
        model=model,
        history=result.history,
        converged=result.converged,
        fit=result,
        rows_used=tally.used,
        rows_dropped=tally.dropped,
        missing=dict(tally.missing),
        holdout=holdout_error(design, model, result),
        diagnostics=diagnostics,
        notices=notices,
        path=design.path,
    ).with_summary()


def run_plain_descent(design: Design, exact: TableFit, **settings: Any) -> TableFit:
    """Train from zeros on the columns as they are, with the settings of `train`."""
    from ..training.train import train

    X, y, _ = encoded_whole(design)
    model = LinearModel(X.shape[1], bias=design.recipe.intercept)
    settings |= {"seed": design.recipe.seed, "device": exact.fit.device, "group": design.group}
    history = train(model, X, y, **settings)
    intercept = 0.0 if model.bias is None else model.bias.item()
    coef = to_numpy(model.weight)
    minimum = exact.fit
    best = minimum.predictor
    reached = replace(best, level=intercept + coef @ best.centre, coef=coef)
    statistics = cast(SquaresStatistics, minimum.statistics)

    # Both the predictions and each determined coefficient's effect must match the minimum's.
    effects = (coef[0] - minimum.coef) * statistics.deviations(about_means=False)
    worst = np.abs(effects[~np.isin(design.terms, minimum.dependent)]).max(initial=0)
    gaps = (np.abs(reached(X).h - best(X).h).max() for X, _, _ in encoded_batches(design))
    spread = statistics.target_sd.item() or abs(best.level[0])
    converged = bool(max(worst, design.splits.total(gaps, max)) <= TOLERANCE * spread)

    trained = replace(exact.model, intercept=intercept, predictor=reached)
    if converged:
        minimum = replace(
            minimum, predictor=reached, bias=np.array([intercept]), is_minimum_norm=False
        )
    else:
        trained = replace(trained, uncertainty=None, obstacle="the fit has not converged")
    ended = replace(
        exact, model=trained, fit=minimum, history=history, converged=converged, plain_descent=True
    )
    return replace(ended, holdout=holdout_error(design, trained, minimum)).with_summary()


def _model_of(design: Design, result: Fit, diagnostics: Diagnostics | None) -> TableModel:
    table = design.splits.table
    return TableModel(
        target=design.target.name,
        formula=design.recipe.formula,
        outcome=design.target.expression,
        places=len(table.columns) if table.headerless else 0,
        na=list(design.na),
        inputs=design.inputs,
        derived=design.derived,
        features=design.features,
        classes=None if result.classes is None else list(map(str, result.classes)),
        intercept=np.asarray(result.intercept).tolist(),
        predictor=result.predictor,
        uncertainty=result.statistics.uncertainty,
        obstacle=result.statistics.why_no_intervals,
        weights=design.weights,
        weights_are=result.weights_are,
        has_intercept=result.has_intercept,
        uneven=result.errors != CLASSICAL or bool(diagnostics and diagnostics.unequal_variance),
    )


@autograd_on()
@quietly
def _fit_terms(
    terms: DesignSource, request: Request, device: Device, progress: Progress | None
) -> Fit:
    design = terms.design
    try:
        rows = terms.rows(device, progress)
        request = replace(request, log_weights=design.tally.log_weights)
        return fit_rows(rows, Ranks(design.group), request, design.labels, design.splits.how_folded)
    except NoMinimumError as error:
        if not error.against_zero:
            raise
        # A reference level has no term, so if its rows run away the terms named are the others.
        sources = [f.name for f in design.features if set(f.terms) & set(error.against_zero)]
        raise request.family.separated_by(sources) from None


def _class_notices(design: Design, model: TableModel) -> list[str]:
    if not (design.labels and model.classes and not model.is_softmax):
        return []
    no, yes = model.classes
    return [f"The model gives the probability that {model.target!r} is {yes!r}, and not {no!r}."]


def _rounded_powers(design: Design, result: Fit) -> list[str]:
    """Return the powers that only their column's narrow type makes dependent.

    They are taken in float64. With more values than powers, nothing but rounding can make a
    column's own powers dependent.
    """

    def dependent(at: slice, precision: Floats) -> list[str]:
        terms = DesignSource(design, at, precision)
        one_step = Request(
            result.has_intercept, family_of(squares), 0.0, 0.0, 1, allow_unconverged=True
        )
        return _fit_terms(terms, one_step, result.device, None).dependent

    rounded = []
    for feature in design.features:
        powers = feature.terms[: feature.degree] if isinstance(feature, Numeric) else []
        if len(powers) < 2 or len(design.tally.values[feature.name]) <= len(powers):
            continue
        if powers[-1] in result.dependent:
            first = design.terms.index(powers[0])
            at = slice(first, first + len(powers))
            if dependent(at, np.full_like(design.precision, EPSILON)):
                remedy = f"leave out {option('intercept', False)}"
                other = "look for extreme values" if design.recipe.intercept else remedy
                raise InputError(
                    f"float64 cannot tell the powers of {feature.name!r} apart up to "
                    f"{len(powers)}. Give a lower {option('degree')}, or {other}."
                )
            if dependent(at, design.precision):
                rounded += powers
    return rounded
