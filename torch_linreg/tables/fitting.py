"""`fit_table`: from a path or a DataFrame to a model, by the target's name."""

from dataclasses import fields
from typing import Any

import numpy as np

from ..errors import InputError, plain_memory_errors
from ..fitting.fit import MAX_STEPS, fit_rows
from ..fitting.result import Fit
from ..support.devices import Device, autograd_on
from ..support.double_double import EPSILON
from ..support.native import quietly
from ..support.options import option, require_count
from ..support.ranks import Ranks
from ..support.tensors import Floats, Progress
from .encode.design import Design, build_design
from .encode.features import Numeric
from .model import TableModel
from .options import ReadOptions, Recipe
from .read.formats import Data
from .result import TableFit, holdout_error
from .rows import Terms


@plain_memory_errors()
def fit_table(
    data: Data,
    target: str,
    *,
    device: Device = "auto",
    max_steps: int = MAX_STEPS,
    allow_unconverged: bool = False,
    progress: Progress | None = None,
    **options: Any,
) -> TableFit:
    """Fit `target` to the other columns of a file or DataFrame.

    `options` are the fields of Recipe and ReadOptions, named like the command's options. `l2`
    penalises standardised columns, so that the result does not depend on their units.

    >>> result = fit_table({"x": [1, 2, 3, 4], "kind": list("abab"), "y": [2, 5, 6, 9]}, "y")
    >>> {term: round(value, 9) for term, value in result.model.coefficients.items()}
    {'x': 2.0, 'kind=b': 1.0}
    """
    reading = {f.name: options.pop(f.name) for f in fields(ReadOptions) if f.name in options}
    if unknown := options.keys() - {f.name for f in fields(Recipe)}:
        raise TypeError(f"fit_table() got an unexpected keyword argument {min(unknown)!r}")
    design = build_design(data, str(target), Recipe(**options), ReadOptions(**reading))
    limits = {"max_steps": max_steps, "allow_unconverged": allow_unconverged}
    return fit_design(design, device=device, progress=progress, **limits)


def fit_design(design: Design, **settings: Any) -> TableFit:
    result = _fit_terms(Terms(design, slice(None), design.precision), design.recipe.l2, **settings)
    if blurred := _blurred_powers(design, result):
        exact = np.where(np.isin(design.terms, blurred), 0.0, design.precision)
        result = _fit_terms(Terms(design, slice(None), exact), design.recipe.l2, **settings)

    variances, tally = result.variances, design.tally
    model = TableModel(
        target=design.target,
        features=design.features,
        intercept=result.intercept,
        line=result.line,
        dependencies=variances.dependencies,
        uncertainty=variances.uncertainty,
        obstacle=variances.obstacle,
        weights=design.weights,
    )
    return TableFit(
        model=model,
        history=result.history,
        converged=result.converged,
        fit=result,
        rows_used=tally.used,
        rows_dropped=tally.dropped,
        missing=dict(tally.missing),
        holdout=holdout_error(design, model),
        notices=list(design.notices),
        path=design.path,
    )


@autograd_on()
@quietly
def _fit_terms(
    terms: Terms,
    l2: float,
    device: Device,
    max_steps: int,
    allow_unconverged: bool,
    progress: Progress | None = None,
) -> Fit:
    require_count(max_steps, "max_steps")
    rows, design = terms.rows(device, progress), terms.design
    penalty = l2 * rows.sums().deviations[:-1] ** 2 if l2 else 0.0
    intercept, ranks = bool(design.recipe.intercept), Ranks(design.group)
    return fit_rows(rows, ranks, intercept, penalty, max_steps, allow_unconverged)


def _blurred_powers(design: Design, result: Fit) -> list[str]:
    """The powers that only their column's narrow type makes dependent, though taken in float64.

    With more values than powers, nothing but rounding can make a column's own powers dependent.
    """

    def dependent(at: slice, precision: Floats) -> list[str]:
        terms = Terms(design, at, precision)
        return _fit_terms(terms, 0.0, result.device, max_steps=1, allow_unconverged=True).dependent

    blurred = []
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
                blurred += powers
    return blurred
