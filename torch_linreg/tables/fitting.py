"""`fit_table`: from a path or a DataFrame to a model, by the target's name."""

from dataclasses import fields
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, plain_memory_errors
from ..fitting.fit import MAX_STEPS, fit
from ..fitting.result import Fit
from ..rows.stream import Trusted
from ..support.dataframes import NamedColumns
from ..support.devices import Device
from ..support.double_double import EPSILON
from ..support.options import option
from ..support.tensors import Floats, Progress
from .encode.design import Design, build_design
from .encode.features import Numeric
from .encode.matrix import encoded_batches, encoded_whole, term_variances
from .model import TableModel
from .options import ReadOptions, Recipe
from .read.formats import Data
from .result import TableFit, holdout_error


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
    """`settings` are keywords of `fit`."""
    settings["l2"] = design.recipe.l2 and design.recipe.l2 * term_variances(design)[0]
    result = _fit_terms(design, slice(None), design.precision, **settings)
    if blurred := _blurred_powers(design, result):
        exact = torch.tensor([term in blurred for term in design.terms])
        result = _fit_terms(design, slice(None), design.precision.masked_fill(exact, 0), **settings)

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


def _fit_terms(design: Design, at: slice, precision: Tensor, **settings: Any) -> Fit:
    def named(X: Floats, y: Floats, weights: Floats) -> tuple[NamedColumns, Floats, Floats | None]:
        columns = NamedColumns(X[:, at], design.terms[at], precision[at])
        return columns, y, weights if design.weights else None

    settings |= {"intercept": design.recipe.intercept, "group": design.group}
    if design.streamed or design.group is not None:  # ranks stream, and so need no copy
        return fit(Trusted(lambda: starmap(named, encoded_batches(design))), **settings)
    X, y, weights = named(*encoded_whole(design))
    return fit(X, y, weights=weights, **settings)


def _blurred_powers(design: Design, result: Fit) -> list[str]:
    """The powers that only their column's narrow type makes dependent, though taken in float64.

    With more values than powers, nothing but rounding can make a column's own powers dependent.
    """

    def dependent(at: slice, precision: Tensor) -> list[str]:
        settings = {"device": result.device, "max_steps": 1, "allow_unconverged": True}
        return _fit_terms(design, at, precision, **settings).dependent

    blurred = []
    for feature in design.features:
        powers = feature.terms[: feature.degree] if isinstance(feature, Numeric) else []
        if len(powers) < 2 or len(design.tally.values[feature.name]) <= len(powers):
            continue
        if powers[-1] in result.dependent:
            first = design.terms.index(powers[0])
            at = slice(first, first + len(powers))
            if dependent(at, torch.full_like(design.precision, EPSILON)):
                remedy = f"leave out {option('intercept', False)}"
                other = "look for extreme values" if design.recipe.intercept else remedy
                raise InputError(
                    f"float64 cannot tell the powers of {feature.name!r} apart up to "
                    f"{len(powers)}. Give a lower {option('degree')}, or {other}."
                )
            if dependent(at, design.precision):
                blurred += powers
    return blurred
