"""Check a fitted table's residuals, and say what they call for."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from ...costs import Likelihood, OfResiduals, squares
from ...errors import InputError
from ...fitting.result import Fit
from ...stats.checks import Row, Survey
from ...stats.variances import CLASSICAL, QUICK_ROBUST
from ...support.files import PathLike, replacing
from ...support.options import option
from ...support.tensors import Batch
from ...support.text import number
from ..encode.design import Design
from ..encode.features import Categorical, Numeric, Spline, factors_of
from ..encode.splits import ValueBatch
from ..writing import csv_lines
from .walking import file_of, total, walk

LEADING = 2**20  # numbers that are checked, where checking all would take longer than the fit
MIN_LEADING = 500  # rows
HEADER = b"row,standardised_residual,leverage,cooks_distance\n"


@dataclass(frozen=True)
class Diagnostics:
    rows: int  # how many were checked
    durbin_watson: float
    row: int | None  # the one with the largest Cook's distance, counting the table's from 1
    cooks_distance: float | None
    leverage: float | None
    dependent: bool
    unequal_variance: bool

    def describe(self, rows_used: int) -> str:
        text = f"Durbin–Watson {number(self.durbin_watson, '.3f')}"
        if self.row is not None:
            text += (
                f"   largest Cook's distance {self.cooks_distance:.3g} "
                f"(data row {self.row:,}, leverage {self.leverage:.3g})"
            )
        return text + f"   in the first {self.rows:,} rows" * (self.rows < rows_used)


def diagnose(design: Design, fit: Fit) -> tuple[Diagnostics | None, list[str]]:
    """With the notices on what was found."""
    variances, width = fit.variances, len(design.terms) + 1
    if not fit.converged or variances.exact.any() or not (residuals := variances.residuals(0)):
        return None, []

    def of(batch: Batch, values: ValueBatch) -> Survey:
        return Survey.of(residuals.of(batch), values.places, file_of(values))

    slow = design.splits.is_read_again or fit.rows_used * width**2 > QUICK_ROBUST
    rows = max(LEADING // width, MIN_LEADING) if slow and not design.recipe.diagnostics else None
    if not (survey := total(design, fit, of, Survey.merge, rows)):
        return None, []
    row, is_known = survey.extremes["distance"], survey.extremes["distance"].distance > 0
    found = Diagnostics(
        rows=survey.rows,
        durbin_watson=survey.durbin_watson,
        row=design.splits.in_the_table(row.place) + 1 if is_known else None,
        cooks_distance=row.distance if is_known else None,
        leverage=row.leverage if is_known else None,
        dependent=survey.is_dependent,
        unequal_variance=isinstance(fit.cost, OfResiduals) and survey.is_uneven,
    )
    if variances.obstacle:
        return found, []
    return found, [*_on_errors(design, fit, found), *_on_one_row(design, fit, survey)]


def _on_errors(design: Design, fit: Fit, found: Diagnostics) -> Iterator[str]:
    if found.dependent and not design.recipe.cluster and design.recipe.hac is None:
        lags = max(int(4 * (fit.rows_used / 100) ** (2 / 9)), 1)
        yield (
            "The residuals of neighbouring rows are dependent (Durbin–Watson "
            f"{found.durbin_watson:.3f}, where independent rows give 2), so the standard errors "
            f"cannot be trusted. For rows in time order give {option('hac', lags)}, or as many "
            f"lags as a cycle has; for rows in groups give {option('cluster')}. If the rows are "
            "only sorted by a feature, look for a missing curve."
        )
    if found.unequal_variance and fit.variances.chosen == CLASSICAL:
        robust = option("robust", fit.variances.kinds[-1].name)
        yield (
            "The residuals have unequal variance, so the standard errors cannot be trusted. Give "
            f"{robust}; or if their spread grows with the target, fit its logarithm."
        )


def _on_one_row(design: Design, fit: Fit, survey: Survey) -> Iterator[str]:
    is_squares = fit.cost == squares
    if not (is_squares or isinstance(fit.cost, Likelihood)):
        return
    if row := survey.outlier(fit.degrees_of_freedom, is_squares):
        remedy = f", or give {option('cost', 'huber')}, which limits a row's pull" * is_squares
        yield (
            f"One row decides the fit: {_place(design, row)} is an outlier with a Cook's distance "
            f"of {row.distance:.3g}. Check it{remedy}."
        )
    elif (row := survey.remote_row(fit.rank)) and not _marks_rare_rows(design):
        yield (
            f"One row decides part of the fit: {_place(design, row)} lies far from the others, "
            f"with a leverage of {row.leverage:.3g}. Check it, or take the logarithm of a skewed "
            f"column in {option('formula')}."
        )


def _marks_rare_rows(design: Design) -> bool:
    """Whether some term may be there for a row or two, whose leverage is then no news."""
    return any(
        (isinstance(factor, Categorical) and min(factor.counts) <= 2)
        or (isinstance(factor, Numeric | Spline) and 0 < design.tally.filled[factor.name] <= 2)
        for factor in factors_of(design.features)
    )


def _place(design: Design, row: Row) -> str:
    table, own = design.splits.table, ""
    with suppress(InputError):  # only the rank that read it knows
        own = table.place(row.place)
    place, counted = table.ranks.merge(own, max), design.splits.in_the_table(row.place) + 1
    return place if place.endswith(f"row {counted}") else f"{place} (data row {counted:,})"


def write_diagnostics(design: Design, fit: Fit, path: PathLike) -> None:
    """A line of CSV for each fitted row."""
    if not (residuals := fit.variances.residuals(0)):
        raise InputError(f"This cost has no single residual. Leave out {option('diagnostics')}.")
    with replacing(path) as stream:
        stream.write(HEADER)
        for batch, values in walk(design, fit):
            found, first = residuals.of(batch), int(values.places[0])
            rows = values.places - first + design.splits.in_the_table(first) + 1
            columns = rows, found.standardised, found.leverage, found.distance
            stream.write(csv_lines([pa.chunked_array([c]) for c in columns], False))
