"""What to tell the user of a table's residuals and of the way it was checked."""

import re
from collections.abc import Iterator

from ...costs import squares
from ...fitting.result import Fit
from ...stats.checks import Row
from ...stats.variances import CLASSICAL
from ...support.options import option
from ..cells.columns import Columns
from ..encode.design import Design
from ..read.table import shown

PULLED_THROUGH = 0.5  # a leverage, beyond which a robust cost too follows the row


def on_dependence(fit: Fit, durbin_watson: float) -> Iterator[str]:
    if fit.variances.can_test and not fit.variances.chosen.allows_dependence:
        lags = max(int(4 * (fit.rows_used / 100) ** (2 / 9)), 1)
        yield (
            f"The residuals of neighbouring rows are dependent (Durbin–Watson {durbin_watson:.3f}, "
            "where independent rows give 2), so the standard errors cannot be trusted. For rows in "
            f"time order give {option('hac', lags)}, or as many lags as a cycle has; for rows in "
            f"groups give {option('cluster', 'COL')}. If the rows are only sorted by a feature, "
            "look for a missing curve; if by the target, all is well."
        )


def on_unequal_variance(fit: Fit) -> Iterator[str]:
    if fit.variances.can_test and fit.variances.chosen == CLASSICAL:
        yield (
            "The residuals have unequal variance, so the standard errors cannot be trusted. Give "
            f"{option('robust', fit.variances.kinds[-1].name)}; or if their spread grows with the "
            "target, fit its logarithm."
        )


def on_one_row(fit: Fit, row: Row, place: str) -> str:
    distance = f" and a Cook's distance of {row.distance:.3g}" if row.distance else ""
    remedy = ""
    if row.leverage > PULLED_THROUGH:
        remedy = f", or take the logarithm of a skewed column in {option('formula', 'TEXT')}"
    elif fit.cost == squares:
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


def on_the_holdout(design: Design, dependent: bool) -> Iterator[str]:
    """If its rows may have neighbours in the fit, as new rows will not."""
    selection = design.splits.selection
    columns = design.splits.columns
    by = selection.roles.holdout_by
    clusters = selection.roles.clusters
    dates = _dates(columns)
    if (
        by is None
        and design.recipe.holdout
        and (dates or clusters or dependent or design.recipe.hac)
    ):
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
            f"{by!r} holds text, like {shown(words[0])}, so its values were held out at random. "
            "To test on the latest periods, write them as dates, like 2024-01."
        )


def _dates(columns: Columns) -> list[str]:
    return [name for name, found in columns.profiles.items() if name and found.kind == "date"]
