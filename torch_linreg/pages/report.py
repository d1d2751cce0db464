"""The report on a fitted table."""

import json
from collections.abc import Sequence
from html import escape

import numpy as np
import plotly.graph_objects as go
from scipy.special import ndtri

from ..fitting.summary import Summary
from ..plots import plot_cost, style
from ..stats.variances import Robust
from ..support.tensors import Floats
from ..tables.encode.design import Design
from ..tables.encode.matrix import encoded_batches
from ..tables.result import TableFit
from .page import page

MAX_POINTS = 3000
MAX_BARS = 30
ADVICE = {
    "Effects": "The change in the target for one standard deviation of each term, with its 95% "
    "interval. An interval that crosses zero leaves the sign in doubt.",
    "Predicted against actual": "The closer the points lie to the line, the more the model "
    "explains.",
    "Residuals": "Look for a level band. A curve calls for --degree, and a funnel for --robust.",
    "Normal Q-Q plot": "Points on the line mean normal residuals, which prediction intervals "
    "assume. Ends that bend away mean heavy tails or outliers.",
    "The cost, step by step": "It should fall and then stay level. Without --lr, the first step "
    "does nearly all.",
}
SCRIPT = """
DATA.forEach(({ data, layout }, i) =>
  Plotly.newPlot(`figure-${i}`, data, layout, { staticPlot: true, responsive: true }));
"""


def report_page(design: Design, result: TableFit, summary: Summary, robust: Robust) -> str:
    target, grid = result.model.target, summary.grids[0]
    actual, predicted, residuals, spread = _sample(design, result)
    ends, level = [actual.min(), actual.max()], ([predicted.min(), predicted.max()], [0, 0])
    against = _scatter(actual, predicted, ends, ends, f"actual {target}", "predicted")
    cards = {
        "Effects": _effects(result, spread, robust),
        "Predicted against actual": against,
        "Residuals": _scatter(predicted, residuals, *level, "predicted", "actual − predicted"),
        "Normal Q-Q plot": _quantiles(residuals),
        "The cost, step by step": plot_cost(result.history),
    }
    if result.fit.variances.exact.all() and not result.literal:
        del cards["Residuals"], cards["Normal Q-Q plot"]  # only rounding, and a notice says so
    sampled = f" The plots show a random sample of {len(actual):,}."
    figures = "".join(
        f'<div class="card{" wide" * (i == 0)}"><h3>{title}</h3><p>{ADVICE[title]}</p>'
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
<p>Each is the change in the target for one unit of its term, with the others held fixed. A term
such as kind=b is compared with that column's first level. A variance inflation factor (VIF) above
10 means that the term largely repeats others.</p>
<div class="card scroll" tabindex="0">{grid.html()}</div>
<h2>How well it fits</h2>
<div class="grid">{figures}</div>
"""
    data = [json.loads(figure.to_json()) for figure in cards.values()]
    return page(f"A linear model of {target}", body, data, SCRIPT)


def _shortened(name: str) -> str:
    return name if len(name) <= 48 else f"{name[:23]}…{name[-24:]}"


def _list(items: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _sample(design: Design, result: TableFit) -> tuple[Floats, Floats, Floats, Floats]:
    """Actual values, predictions and residuals of some rows; each term's standard deviation."""
    rng, line, parts = np.random.default_rng(0), result.model.line, []
    mean_weight = design.tally.weight / design.tally.used
    for X, y, weights in encoded_batches(design):
        kept = rng.random(len(y)) < MAX_POINTS / result.rows_used
        predicted = line.predict(X[kept])[:, 0]
        residuals = (y[kept] - predicted) * (weights[kept] / mean_weight) ** 0.5
        parts.append([y[kept], predicted, residuals])
    actual, predicted, residuals = np.concatenate(parts, axis=1)
    return actual, predicted, residuals, result.fit.variances.deviations


def _scatter(
    x: Floats, y: Floats, ideal_x: Sequence[float], ideal_y: Sequence[float], *titles: str
) -> go.Figure:
    return style.figure([style.dots(x, y), style.stroke(ideal_x, ideal_y, style.INK, 1.5)], *titles)


def _quantiles(residuals: Floats) -> go.Figure:
    expected = ndtri((np.arange(len(residuals)) + 0.5) / len(residuals))
    found, ends = np.sort(residuals) / (residuals.std() or 1), [expected[0], expected[-1]]
    return _scatter(expected, found, ends, ends, "normal quantile", "standardised residual")


def _effects(result: TableFit, spread: Floats, robust: Robust) -> go.Figure:
    table, first = result.fit.inference(robust=robust), int(result.fit.has_intercept)
    effects = result.model.line.coef[0] * spread
    margins = (table.upper - table.estimate)[first:] * spread
    largest = np.argsort(np.abs(effects))[-MAX_BARS:]
    bars = go.Scatter(
        x=effects[largest],
        y=list(range(len(largest))),
        mode="markers",
        marker={"color": style.BLUE, "size": 8},
        error_x={"array": margins[largest], "width": 0, "visible": bool(result.model.uncertainty)},
    )
    title = "effect" if len(largest) == len(effects) else f"the {MAX_BARS} largest effects"
    figure = style.figure([bars], title, "").update_layout(height=max(320, 18 * len(largest) + 60))
    names = [style.plain(_shortened(result.fit.names[j])) for j in largest]
    figure.update_yaxes(tickvals=list(range(len(largest))), ticktext=names)
    return figure.update_xaxes(zeroline=True, zerolinecolor=style.SOFT, rangemode="tozero")
