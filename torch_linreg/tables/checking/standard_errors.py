"""Give a table's fit the kind of standard errors that was asked for."""

from ...fitting.result import Fit
from ...stats.variances import ErrorKind
from ...stats.windows import Windows
from ...support.options import bad_option
from ...support.tensors import Batch
from ..encode.design import Design
from ..encode.splits import ValueBatch
from .clusters import choose_clustered
from .walking import file_of, total


def choose_errors(design: Design, fit: Fit) -> None:
    variances, recipe = fit.variances, design.recipe
    variances.chosen = variances.kind(recipe.robust)
    if not variances.can_test:
        return
    if recipe.cluster:
        choose_clustered(design, fit)
    elif recipe.hac is not None:
        _over_lags(design, fit, recipe.hac)


def _over_lags(design: Design, fit: Fit, lags: int) -> None:
    if lags >= fit.rows_used:
        raise bad_option("hac", lags, f"Use fewer lags than the {fit.rows_used:,} rows")
    scores = fit.variances.row_scores()

    def of(batch: Batch, values: ValueBatch) -> Windows:
        return Windows.of(scores.of(batch) @ scores.to_moves, lags, file_of(values))

    inner, _ = total(design, fit, of, Windows.merge).joined()
    about = f"Newey and West's, up to lag {lags:,} of the rows in their order"
    fit.variances.choose(ErrorKind("HAC", about, allows_dependence=True), inner)
