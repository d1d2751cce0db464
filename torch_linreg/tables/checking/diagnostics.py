"""Check a fitted table's residuals, word the notices on them, and write them to a file."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from ...errors import InputError, option
from ...fitting.result import Fit
from ...stats.covariance import CLASSICAL
from ...stats.diagnostics import Row, Survey
from ...support.files import PathLike, replacing
from ...support.limits import LIMITS
from ...support.tensors import Batch
from ...support.text import number
from ..cells.columns import Columns
from ..encode.design import Design
from ..encode.features import Categorical, factors_of
from ..encode.splits import ValueBatch
from ..exports import csv_lines
from ..rows import file_of, reduce_training, training_batches
from ..table import quote_cell
from .series import neighbours_in_time

MIN_CHECKED = 500  # rows, where only the first are checked
FEW = 5  # rows, of a level or a gap that counts as rare
HEADER = b"row,standardised_residual,leverage,cooks_distance\n"

HIGH_LEVERAGE = 0.5  # beyond which a robust cost too follows the row


@dataclass(frozen=True)
class Diagnostics:
    """These are the findings of the check on the residuals."""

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
        if self.rows < rows_used:
            text += f"   in the first {self.rows:,} rows"
        return text


def diagnose(
    design: Design, fit: Fit, every_row: bool, by_time: bool
) -> tuple[Diagnostics | None, list[str]]:
    """Check the residuals, and give the notice on any row that decides the fit.

    With `by_time`, neighbours are those of the time column and not of the rows' own order.
    """
    statistics = fit.statistics
    width = len(design.terms) + 1
    rare = _marks_single_rows(design)
    if not fit.converged or fit.is_exact:
        return None, []
    residuals = statistics.residuals()
    if not residuals:
        return None, []

    def of(batch: Batch, values: ValueBatch) -> Survey:
        return Survey.of(residuals.of(batch), values.places, file_of(values), rare)

    slow = design.splits.is_read_again or fit.rows_used * width**2 > LIMITS.quick_robust
    rows = max(LIMITS.checked_numbers // width, MIN_CHECKED) if slow and not every_row else None
    survey = reduce_training(design, fit, of, Survey.merge, rows)
    if not survey:
        return None, []
    farthest = survey.extremes["distance"][0]
    is_known = farthest.distance > 0
    series = survey
    if by_time:
        series = survey._replace(neighbours=neighbours_in_time(design, fit, residuals))
    # The copies in a count have no order.
    has_order = statistics.weighting.observations == fit.rows_used
    durbin_watson = series.neighbours.durbin_watson(centred=residuals.is_off_centre)
    found = Diagnostics(
        rows=survey.rows,
        durbin_watson=durbin_watson if has_order else math.nan,
        row=design.splits.row_index(farthest.place) + 1 if is_known else None,
        cooks_distance=farthest.distance if is_known else None,
        leverage=farthest.leverage if is_known else None,
        dependent=has_order and series.is_dependent,
        unequal_variance=statistics.family.of_residuals and survey.is_uneven,
    )
    if not fit.can_test:
        return found, []
    row = survey.decisive_row(fit.rank, fit.degrees_of_freedom, statistics.family.is_quadratic)
    return found, [_influence_notice(fit, row, _location(design, row))] if row else []


def _marks_single_rows(design: Design) -> bool:
    """Return whether a term may be there for one row: a level, a gap or an interaction's cell."""
    sizes = [min(f.counts) for f in factors_of(design.features) if isinstance(f, Categorical)]
    return min([*sizes, *(+design.tally.filled).values()], default=FEW + 1) <= FEW


def _location(design: Design, row: Row) -> str:
    """Describe where a row is in its file, in the same words on every rank."""
    table = design.splits.table
    own = ""
    with suppress(InputError):  # only the rank that read it knows
        own = table.place(row.place)
    place = table.ranks.merge(own, max)
    counted = design.splits.row_index(row.place) + 1
    return place if place.endswith(f"row {counted}") else f"{place} (data row {counted:,})"


def write_diagnostics(design: Design, fit: Fit, path: PathLike) -> None:
    """Write a line of CSV for each fitted row."""
    residuals = fit.statistics.residuals()
    if not residuals:
        raise InputError(f"This cost has no single residual. Leave out {option('diagnostics')}.")
    with replacing(path) as stream:
        stream.write(HEADER)
        for batch, values in training_batches(design, fit):
            found = residuals.of(batch)
            rows = design.splits.row_numbers(values.places)
            columns = rows, found.standardised, found.leverage, found.distance
            stream.write(csv_lines([pa.chunked_array([c]) for c in columns], False))


def residual_notices(fit: Fit, found: Diagnostics | None) -> list[str]:
    """Return the notices on the residuals. They quote no cell, so the model can save them."""
    notices = list[str]()
    if found and found.dependent:
        notices += _dependence_notices(fit, found.durbin_watson)
    if found and found.unequal_variance:
        notices += _unequal_variance_notices(fit)
    return notices


def _dependence_notices(fit: Fit, durbin_watson: float) -> Iterator[str]:
    if fit.can_test and not fit.errors.allows_dependence:
        lags = max(int(4 * (fit.rows_used / 100) ** (2 / 9)), 1)
        yield (
            f"The residuals of neighbouring rows are dependent (Durbin–Watson {durbin_watson:.3f}, "
            "where independent rows give 2), so the standard errors cannot be trusted. For rows in "
            f"time order give {option('hac', lags)}, or as many lags as a cycle has; for rows in "
            f"groups give {option('cluster', 'COL')}. If the rows are only sorted by a feature, "
            "look for a missing curve; if by the target, all is well."
        )


def _unequal_variance_notices(fit: Fit) -> Iterator[str]:
    if fit.can_test and fit.errors == CLASSICAL:
        yield (
            "The residuals have unequal variance, so the standard errors cannot be trusted. Give "
            f"{option('robust', fit.statistics.kinds[-1].name)}; or if their spread grows with the "
            "target, fit its logarithm."
        )


def _influence_notice(fit: Fit, row: Row, place: str) -> str:
    distance = f" and a Cook's distance of {row.distance:.3g}" if row.distance else ""
    remedy = ""
    if row.leverage > HIGH_LEVERAGE:
        remedy = f", or take the logarithm of a skewed column in {option('formula', 'TEXT')}"
    elif fit.predictor.family.is_quadratic:
        remedy = f", or give {option('cost', 'huber')}, which limits an outlier's pull"
    if row.twins:
        return (
            f"One row decides the fit, with {row.twins} more like it: {place} would have a "
            f"leverage of {row.leverage:.3g}{distance} without those. Check them{remedy}."
        )
    return (
        f"One row decides the fit: {place} has a leverage of {row.leverage:.3g}{distance}. "
        f"Check it{remedy}."
    )


def holdout_notices(design: Design, dependent: bool) -> Iterator[str]:
    """Warn if the held-out rows may have neighbours in the fit, as new rows will not."""
    selection = design.splits.selection
    columns = design.splits.columns
    by = selection.roles.holdout_by
    clusters = selection.roles.clusters
    dates = _dates(columns)
    has_neighbours = dates or clusters or dependent or design.recipe.hac
    if by is None and design.recipe.holdout and has_neighbours:
        column = next(iter(dates + clusters), "COL")
        is_an_id = column in clusters and columns.kind(column) == "number"
        as_codes = f", with {option('categorical', column)} for groups" if is_an_id else ""
        yield (
            f"The table has {'dates' if dates else 'dependent rows'}, so a random holdout may "
            "flatter the model: each of its rows has neighbours in the fit. Give "
            f"{option('holdout_by', column)} to test on the latest rows or on whole groups"
            f"{as_codes}."
        )
    words = sorted(columns.profiles[by].examples) if by and selection.holds_out_groups else []
    if words and all(re.search(r"(?<!\d)(19|20)\d\d(?!\d)", word) for word in words):
        yield (
            f"{by!r} holds text, like {quote_cell(words[0])}, so its values were held out at "
            "random. To test on the latest periods, write them as dates, like 2024-01."
        )


def _dates(columns: Columns) -> list[str]:
    return [name for name, found in columns.profiles.items() if name and found.kind == "date"]
