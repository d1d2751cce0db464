"""Give a table's fit the kind of standard errors that was asked for."""

from ...fitting.result import Fit
from ...stats.sandwiches import Clusters
from ...stats.variances import ErrorKind
from ...stats.windows import Windows
from ...support.options import bad_option
from ...support.tensors import Batch
from ..encode.design import Design
from ..encode.splits import ValueBatch
from .walking import file_of, total


def choose_errors(design: Design, fit: Fit) -> None:
    variances, recipe = fit.variances, design.recipe
    variances.chosen = variances.kind(recipe.robust)
    if not variances.can_test:
        return
    if recipe.cluster:
        _by_cluster(design, fit)
    elif recipe.hac is not None:
        _over_lags(design, fit, recipe.hac)


def _by_cluster(design: Design, fit: Fit) -> None:
    variances, names = fit.variances, design.splits.selection.roles.clusters
    scores, rows = variances.row_scores(), variances.count

    def of(batch: Batch, values: ValueBatch) -> Clusters:
        assert values.clusters is not None
        return Clusters.of(values.clusters, scores.of(batch))

    inner, sizes = total(design, fit, of, Clusters.merge).covariance(scores.to_moves)
    each = (f"{name!r} ({size:,} clusters)" for name, size in zip(names, sizes, strict=True))
    freedom = min(sizes) - 1
    about = f"clustered by {' and '.join(each)}"
    about += f", and the tests have {freedom:,} degrees of freedom" * (not variances.is_normal)
    kind = ErrorKind("clustered", about, freedom, allows_dependence=True)
    variances.choose(kind, inner * (rows - 1) / max(rows - variances.coefficients, 1))


def _over_lags(design: Design, fit: Fit, lags: int) -> None:
    if lags >= fit.rows_used:
        raise bad_option("hac", lags, f"Use fewer lags than the {fit.rows_used:,} rows")
    scores = fit.variances.row_scores()

    def of(batch: Batch, values: ValueBatch) -> Windows:
        return Windows.of(scores.of(batch) @ scores.to_moves, lags, file_of(values))

    inner, _ = total(design, fit, of, Windows.merge).joined()
    about = f"Newey and West's, up to lag {lags:,} of the rows in their order"
    fit.variances.choose(ErrorKind("HAC", about, allows_dependence=True), inner)
