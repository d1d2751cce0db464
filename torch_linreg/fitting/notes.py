"""What to know before reading a fit's numbers, including why any of them is NaN."""

import numpy as np

from ..costs import RowCost, squares
from ..errors import option
from ..stats.intervals import CoefficientTable
from ..stats.squares import OfSquares
from ..stats.variances import CLASSICAL, ErrorKind, Variances
from ..stats.weights import MEANINGS
from ..support.text import listed

OVERDISPERSED = 2  # times the variance that the cost assumes


def notes_on(variances: Variances, dependent: list[str], targets: list[str] | None) -> list[str]:
    notes = []
    if dependent:
        notes.append(
            "Dependent columns (constant, or a combination of others, to the precision of "
            f"their type): {listed(dependent)}. The data cannot separate their effects, so "
            "they have no single estimate. The exact fit takes the smallest coefficients that fit."
        )
    if len(variances.dependencies.columns):
        notes[-1] += (
            " With fewer rows than coefficients, new predictions rest on that choice."
            if variances.dependencies.few_rows
            else " A new row that breaks their dependency gets no prediction."
        )
    if variances.obstacle:
        notes.append(f"No standard errors, tests or intervals: {variances.obstacle}.")
    if isinstance(variances, OfSquares):
        return notes + _on_squares(variances, targets)
    return notes if variances.obstacle else notes + _on_other_costs(variances)


def notes_on_errors(variances: Variances, kind: ErrorKind, table: CoefficientTable) -> list[str]:
    """What errors other than the classical ones are, and what they leave undone."""
    if kind == CLASSICAL or not variances.can_test:
        return []
    notes = [f"The errors are {kind.about}."] * bool(kind.about)
    is_squares = isinstance(variances, OfSquares)
    has_slopes = variances.rank > variances.units.intercept
    lost_f = is_squares and has_slopes and np.isnan(table.f).any()
    if lost_f or (np.isnan(table.stderr) > np.isnan(variances.errors(CLASSICAL))).any():
        notes.append(
            "Some statistics have no meaning, since there are too few clusters for them. A level "
            "that lies within one cluster has no error."
            if kind.name == "clustered"
            else "Some coefficients rest on rows that the model fits exactly, such as a level seen "
            "once, so some robust statistics have no meaning."
        )
    return notes + [on_intervals()] * is_squares


def on_weights(variances: Variances) -> list[str]:
    """Say what the weights were taken for, if there are any."""
    if (meaning := variances.weighting.meaning) is None:
        return []
    others = " or ".join(option("weights_are", other) for other in MEANINGS if other != meaning)
    return [f"The weights are taken as {MEANINGS[meaning]}. If they are not, give {others}."]


def on_intervals() -> str:
    return (
        "Prediction intervals assume equal variance in every row, whatever the standard errors "
        f"allow. For bounds that follow the spread, fit each with a cost such as "
        f"{option('cost', 'quantile:0.95')}."
    )


def advice_when_stalled(cost: RowCost | None) -> str:
    """For a fit whose steps gained nothing more. The cost is None if it is the user's own."""
    remedy = f"drop some, or give {option('l2')} a small penalty"
    if cost == squares:
        return f"The columns are too nearly dependent: {remedy}"
    return f"The cost's curvature is too uneven. If columns are near copies or rare, {remedy}"


def _on_squares(variances: OfSquares, targets: list[str] | None) -> list[str]:
    if len(constant := np.isnan(variances.unexplained).nonzero()[0]):
        which = listed([targets[k] for k in constant]) if targets else "The target"
        return [f"{which} is constant, so R² and the tests have no meaning."]
    if variances.exact.any() and variances.degrees_of_freedom > 0:
        return [
            "The features reproduce the target exactly, so tests and intervals have no meaning. "
            "If that is a surprise, look for a column that was computed from the target."
        ]
    return []


def _on_other_costs(variances: Variances) -> list[str]:
    if np.isnan(variances.errors(CLASSICAL)).all() and not variances.undetermined.all():
        return [
            "No standard errors, tests or intervals: at its minimum the cost is flat, has a kink "
            "or bends too sharply to measure, or most rows are fitted exactly."
        ]
    dispersion = variances.measures.get("dispersion", np.zeros(1)).max()
    if dispersion > OVERDISPERSED and variances.chosen == CLASSICAL:
        expected = (
            "Poisson counts do" if "mean deviance" in variances.measures else "chance explains"
        )
        return [
            f"The counts vary {dispersion:.3g} times as much as {expected}. Only "
            f"robust standard errors allow for that, such as those of {option('robust', 'HC0')}."
        ]
    return []
