"""The report on a fitted table."""

import json
from collections.abc import Sequence
from html import escape

import numpy as np
import plotly.graph_objects as go
from scipy.special import ndtri

from ...fitting.result import expected
from ...fitting.summary import Summary
from ...plots import plot_cost, style
from ...plots.path import plot_path
from ...stats.squares import OfSquares
from ...support.tensors import Floats
from ...tables.checking.holdout import places_of
from ...tables.encode.design import Design
from ...tables.encode.matrix import encoded_batches
from ...tables.result import TableFit
from ..page import page

MAX_POINTS = 3000
MAX_BARS = 30
ADVICE = {
    "Effects": "The change in {} for one standard deviation of each term, with its 95% "
    "interval. An interval that crosses zero leaves the sign in doubt.",
    "Predicted against actual": "The closer the points lie to the line, the more the model "
    "explains.",
    "Probabilities against outcomes": "Rows are grouped by their predicted probability. The closer "
    "the groups lie to the line, the more a probability can be taken at its word.",
    "Choosing the penalty": "The error on held-out folds, with one standard error either side, and "
    "how the coefficients shrink as the penalty grows.",
    "Residuals": "Look for a level band. A curve calls for --degree, and a funnel for --robust.",
    "Normal Q-Q plot": "Points on the line mean normal residuals, which prediction intervals "
    "assume. Ends that bend away mean heavy tails or outliers.",
    "The cost, step by step": "It should fall and then stay level. Without --lr, the first steps "
    "do nearly all.",
}
CHANGED = {"logistic": "the log odds", "softmax": "a class's log odds", "poisson": "the log rate"}


def report_page(design: Design, result: TableFit, summary: Summary) -> str:
    target, fit = result.model.target, result.fit
    actual, predicted, residuals, spread = _sample(design, result)
    ends, level = [actual.min(), actual.max()], ([predicted.min(), predicted.max()], [0, 0])
    cards = {"Effects": _effects(result, spread)}
    if result.model.classes:
        cards["Probabilities against outcomes"] = _calibration(actual, predicted)
    else:
        against = _scatter(actual, predicted, ends, ends, f"actual {target}", "predicted")
        cards["Predicted against actual"] = against
    squared = isinstance(fit.variances, OfSquares) and fit.variances
    if squared and (result.literal or not squared.exact.all()):  # or they are only rounding
        cards["Residuals"] = _scatter(
            predicted, residuals, *level, "predicted", "actual − predicted"
        )
        cards["Normal Q-Q plot"] = _quantiles(residuals)
    if fit.path:
        cards["Choosing the penalty"] = plot_path(fit)
    cards["The cost, step by step"] = plot_cost(result.history)
    changed = CHANGED.get(str(fit.cost), "the target")
    sampled = f" The plots show a random sample of {len(actual):,}."
    figures = "".join(
        f'<div class="card{" wide" * (i == 0)}"><h3>{title}</h3>'
        f"<p>{ADVICE[title].format(changed)}</p>"
        f'<div class="plot" id="figure-{i}" role="img" aria-label="{title}" '
        f'style="height: {figure.layout.height or 320}px"></div></div>'
        for i, (title, figure) in enumerate(cards.items())
    )
    body = f"""
<h1>A linear model of {escape(target)}</h1>
<p>{escape(summary.status)}{sampled * (len(actual) < result.rows_used)}</p>
<h2>Notices</h2>
<p>What was left out, filled in or could not be determined. Read these before the numbers.</p>
{_list(result.caveats + summary.notes or ["None: every row and column was used as it is."])}
<h2>Coefficients</h2>
<p>Each is the change in {changed} for one unit of its term, with the others held fixed. A term
such as kind=b is compared with that column's reference level. A variance inflation factor (VIF)
above 10 means that the term largely repeats others.</p>
<div class="card scroll" tabindex="0">{"".join(grid.html() for grid in summary.grids)}</div>
<h2>How well it fits</h2>
<div class="grid">{figures}</div>
"""
    data = [json.loads(figure.to_json()) for figure in cards.values()]
    return page(f"A linear model of {target}", body, {"figures": data}, "report", [])


def _shortened(name: str) -> str:
    return name if len(name) <= 48 else f"{name[:23]}…{name[-24:]}"


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _sample(design: Design, result: TableFit) -> tuple[Floats, Floats, Floats, Floats]:
    """Actual values, predictions and residuals of some rows; each term's standard deviation.

    Under softmax they are whether the likeliest class was right, and its probability.
    """
    rng, line, parts = np.random.default_rng(0), result.model.line, []
    mean_weight = design.tally.weight / design.tally.used
    for X, y, weights in encoded_batches(design):
        kept = rng.random(len(y)) < MAX_POINTS / result.rows_used
        each, y = expected(line.predict(X[kept]), result.model.cost), y[kept]
        if each.shape[1] > 1:
            y = places_of(design, result.model, y) == each.argmax(axis=1)
        predicted = each.max(axis=1)
        residuals = (y - predicted) * (weights[kept] / mean_weight) ** 0.5
        parts.append([y, predicted, residuals])
    actual, predicted, residuals = np.concatenate(parts, axis=1)
    return actual, predicted, residuals, result.fit.variances.deviations


def _scatter(
    x: Floats, y: Floats, ideal_x: Sequence[float], ideal_y: Sequence[float], *titles: str
) -> go.Figure:
    return style.figure([style.dots(x, y), style.stroke(ideal_x, ideal_y, style.INK, 1.5)], *titles)


def _calibration(actual: Floats, predicted: Floats) -> go.Figure:
    groups = np.array_split(np.argsort(predicted), min(10, len(predicted)))
    x, y = (np.array([values[group].mean() for group in groups]) for values in (predicted, actual))
    return _scatter(x, y, [0, 1], [0, 1], "predicted probability", "share that came true")


def _quantiles(residuals: Floats) -> go.Figure:
    normal = ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
    found, ends = np.sort(residuals) / (residuals.std() or 1), [normal[0], normal[-1]]
    return _scatter(normal, found, ends, ends, "normal quantile", "standardised residual")


def _effects(result: TableFit, spread: Floats) -> go.Figure:
    table, first = result.fit.inference(), int(result.fit.has_intercept)
    effects = (result.model.line.coef * spread).ravel()
    margins = ((table.upper - table.estimate)[..., first:] * spread).ravel()
    terms = [
        f"{of}: " * bool(of) + name
        for of in result.fit.targets or [""]
        for name in result.fit.names
    ]
    largest = np.argsort(np.abs(effects))[-MAX_BARS:]
    bars = go.Scatter(
        x=effects[largest],
        y=list(range(len(largest))),
        mode="markers",
        marker={"color": style.BLUE, "size": 8},
        error_x={
            "array": margins[largest],
            "width": 0,
            "visible": result.at_fit and bool(np.isfinite(margins).any()),
        },
    )
    title = "effect" if len(largest) == len(effects) else f"the {MAX_BARS} largest effects"
    figure = style.figure([bars], title, "").update_layout(height=max(320, 18 * len(largest) + 60))
    names = [style.plain(_shortened(terms[j])) for j in largest]
    figure.update_yaxes(tickvals=list(range(len(largest))), ticktext=names)
    return figure.update_xaxes(zeroline=True, zerolinecolor=style.SOFT, rangemode="tozero")
