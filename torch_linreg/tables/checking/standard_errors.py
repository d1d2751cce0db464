"""Give a table's fit the kind of standard errors that was asked for."""

from ...fitting.result import Fit
from ...stats.sandwiches import Scores
from ...stats.variances import ErrorKind
from ...stats.windows import Windows
from ...support.options import bad_option
from ...support.parallel import merged
from ...support.tensors import Batch
from ..encode.design import Design
from ..encode.splits import ValueBatch
from .clusters import choose_clustered
from .series import by_period
from .walking import file_of, total


def choose_errors(design: Design, fit: Fit, by_time: bool) -> None:
    """With `by_time`, lags are counted in the time column and not in the rows' own order."""
    variances = fit.variances
    recipe = design.recipe
    variances.chosen = variances.kind(recipe.robust)
    if not variances.can_test:
        return
    if recipe.cluster:
        choose_clustered(design, fit)
    elif recipe.hac is not None:
        _over_lags(design, fit, recipe.hac, by_time)


def _over_lags(design: Design, fit: Fit, lags: int, by_time: bool) -> None:
    if lags >= fit.rows_used:
        raise bad_option("hac", lags, f"Use fewer lags than the {fit.rows_used:,} rows")
    scores = fit.variances.row_scores()

    def of(batch: Batch, values: ValueBatch) -> Windows:
        return Windows.of(scores.of(batch) @ scores.to_moves, lags, file_of(values))

    time = design.splits.selection.roles.time
    order = "their order" if time is None else f"the order of {time!r}"
    about = f"Newey and West's, up to lag {lags:,} of the rows in {order}"
    freedom = None
    if by_time:
        windows, periods = _over_periods(design, fit, scores, lags)
        if periods < fit.rows_used:
            freedom = periods - 1
            about = (
                f"Driscoll and Kraay's, up to lag {lags:,} of the {periods:,} values of {time!r}, "
                "with the rows of each taken together"
            )
    else:
        windows = total(design, fit, of, Windows.merge)
    inner, _ = windows.joined()
    fit.variances.choose(ErrorKind("HAC", about, freedom, allows_dependence=True), inner)


def _over_periods(design: Design, fit: Fit, scores: Scores, lags: int) -> tuple[Windows, int]:
    """Return the windows over the scores of each period, and how many periods there are."""
    windows: Windows | None = None
    periods = 0
    for sums in by_period(design, fit, scores.of, len(scores.to_moves)):
        windows = merged([windows, Windows.of(sums @ scores.to_moves, lags, 0)], Windows.merge)
        periods += len(sums)
    if windows is None or periods <= max(lags, 1):
        time = design.splits.selection.roles.time
        raise bad_option(
            "hac",
            lags,
            f"It needs more times than lags, and at least two: {time!r} has {periods:,}",
        )
    return windows, periods
