"""`fit_table`: from a path or a DataFrame to a model, by the target's name."""

from dataclasses import dataclass, fields, replace
from itertools import starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..fitting.fit import MAX_STEPS, fit
from ..fitting.result import Fit
from ..fitting.summary import Summary
from ..rows.stream import Trusted
from ..solver.double_double import EPSILON
from ..support.batches import Progress
from ..support.dataframes import NamedColumns
from ..support.devices import Device
from ..support.files import PathLike, require_writable
from ..support.memory import plain_memory_errors
from ..support.options import bad_option, option
from ..support.tensors import Floats
from .encode.design import Design
from .encode.features import Numeric
from .model import Predictions, TableModel
from .options import ReadOptions, Recipe
from .read.formats import Data


@dataclass(frozen=True)
class Holdout:
    """Root mean squared errors on rows that took no part in the fit."""

    rows: int
    rmse: float
    baseline_rmse: float  # of predicting the training rows' mean
    unpredicted: int  # further held-out rows, which break a dependency and so have no prediction

    def __str__(self) -> str:
        scored = (
            f"On {self.rows:,} held-out rows the root mean squared error is {self.rmse:.6g}, "
            f"against {self.baseline_rmse:.6g} for predicting the mean."
        )
        rest = (
            f"Held-out rows that break a dependency, and so are not scored: {self.unpredicted:,}."
        )
        return " ".join([scored] * bool(self.rows) + [rest] * bool(self.unpredicted))


@dataclass(frozen=True, repr=False)
class TableFit:
    model: TableModel
    fit: Fit  # the statistics, with the terms as its columns
    rows_used: int
    rows_dropped: int
    missing: dict[str, int]  # how many of the dropped rows lack each column
    holdout: Holdout | None
    notices: list[str]
    path: PathLike | None  # where the table was read from

    def predict(self, data: Data, interval: float | None = None, **reading: Any) -> Predictions:
        return self.model.predict(data, interval, **reading)

    def save(self, path: PathLike) -> None:
        require_writable(path, [self.path] if self.path else [])
        self.model.save(path)

    def summary(self) -> Summary:
        summary, held_out = self.fit.summary(), [str(self.holdout)] if self.holdout else []
        return replace(summary, notes=[*held_out, *self.notices, *summary.notes])

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


@plain_memory_errors()
def fit_table(
    data: Data,
    target: str,
    *,
    l2: float = 0.0,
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
    for name in options.keys() - {f.name for f in fields(Recipe)}:
        raise TypeError(f"fit_table() got an unexpected keyword argument {name!r}")
    design = Design(data, str(target), Recipe(**options), ReadOptions(**reading))
    return fit_design(design, l2, device, max_steps, allow_unconverged, progress)


def fit_design(
    design: Design,
    l2: float,
    device: Device,
    max_steps: int,
    allow_unconverged: bool,
    progress: Progress | None,
) -> TableFit:
    if not 0 <= l2 < np.inf:
        raise bad_option("l2", l2, "Use zero or a positive number")
    selection, tally = design.selection, design.tally
    settings: dict[str, Any] = {"max_steps": max_steps, "allow_unconverged": allow_unconverged}
    settings |= {"l2": l2 and l2 * design.variance(), "device": device, "progress": progress}
    result = _fit_terms(design, slice(None), design.precision, **settings)
    if blurred := _blurred_powers(design, result):
        exact = torch.tensor([term in blurred for term in design.terms])
        result = _fit_terms(design, slice(None), design.precision.masked_fill(exact, 0), **settings)

    variances = result.variances
    model = TableModel(
        target=selection.target,
        features=design.features,
        intercept=result.intercept,
        line=result.line,
        dependencies=variances.dependencies,
        uncertainty=variances.uncertainty,
        obstacle=variances.obstacle,
        weights=selection.weights,
    )
    return TableFit(
        model=model,
        fit=result,
        rows_used=tally.used,
        rows_dropped=tally.dropped,
        missing=dict(tally.missing),
        holdout=holdout_error(design, model),
        notices=design.notices + design.row_notices(),
        path=design.path,
    )


def _fit_terms(design: Design, at: slice, precision: Tensor, **settings: Any) -> Fit:
    def named(X: Floats, y: Floats, weights: Floats) -> tuple[NamedColumns, Floats, Floats | None]:
        columns = NamedColumns(X[:, at], design.terms[at], precision[at])
        return columns, y, weights if design.selection.weights else None

    settings |= {"intercept": design.recipe.intercept, "group": design.ranks.group}
    if not design.in_memory or design.ranks.size > 1:
        return fit(Trusted(lambda: starmap(named, design)), **settings)
    X, y, weights = named(*design.arrays())
    return fit(X, y, weights=weights, **settings)


def holdout_error(design: Design, model: TableModel) -> Holdout | None:
    if not design.tally.held_out:
        return None
    mean, sums = design.tally.target_sum / design.tally.weight, np.zeros(4)
    for block in design.blocks(held_out=True):
        centred = model.line.centred(block.X)
        predicted = ~model.dependencies.withheld(centred)
        y, weights = block.y[predicted], block.weights[predicted]
        errors = model.line.at(centred)[predicted, 0] - y
        sums += np.array([weights @ errors**2, weights @ (mean - y) ** 2, weights.sum(), len(y)])
    sums = np.sum(design.ranks.gather(sums), axis=0)
    rmse, baseline = np.sqrt(sums[:2] / (sums[2] or np.nan)).tolist()
    return Holdout(int(sums[3]), rmse, baseline, design.tally.held_out - int(sums[3]))


def _blurred_powers(design: Design, result: Fit) -> list[str]:
    """The powers that only their column's narrow type makes dependent, though taken in float64.

    With more values than powers, nothing but rounding can make a column's own powers dependent.
    """

    def dependent(at: slice, precision: Tensor) -> list[str]:
        settings = {"device": result.device, "max_steps": 1, "allow_unconverged": True}
        return _fit_terms(design, at, precision, **settings).dependent

    blurred, intercept = [], design.recipe.intercept
    for feature in design.features:
        powers = feature.terms[: feature.degree] if isinstance(feature, Numeric) else []
        if len(powers) < 2 or len(design.tally.values[feature.name]) <= len(powers):
            continue
        if powers[-1] in result.dependent:
            first = design.terms.index(powers[0])
            at = slice(first, first + len(powers))
            if dependent(at, torch.full_like(design.precision, EPSILON)):
                other = (
                    "look for extreme values"
                    if intercept
                    else f"leave out {option('intercept', False)}"
                )
                raise InputError(
                    f"float64 cannot tell the powers of {feature.name!r} apart up to "
                    f"{len(powers)}. Give a lower {option('degree')}, or {other}."
                )
            if dependent(at, design.precision):
                blurred += powers
    return blurred
