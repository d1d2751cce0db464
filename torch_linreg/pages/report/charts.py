"""The report's charts, each with a line on how to read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from scipy.special import ndtri

from ...costs import Likelihood, squares
from ...plots import plot_cost, style
from ...plots.path import plot_path
from ...support.tensors import Floats
from ...tables.encode.design import Design
from ...tables.result import TableFit
from .calibration import calibration
from .sample import Sample, ranks_of


class Chart(NamedTuple):
    title: str
    advice: str
    figure: go.Figure


def charts(design: Design, result: TableFit, sample: Sample) -> Iterator[Chart]:
    if result.model.classes:
        yield _calibration(design, result)
    else:
        yield _against(sample, result.model.target)
    if has_residuals(result):
        yield from _of_residuals(result, sample)
    if result.fit.path:
        yield Chart(
            "Choosing the penalty",
            "Above is the cross-validated error, with one standard error either side. Below, the "
            "coefficients shrink as the penalty grows. The dashed line is the choice.",
            plot_path(result.fit),
        )
    advice = "It should fall and then stay level."
    advice += "" if result.literal else " The first steps do nearly all."
    yield Chart("The cost, step by step", advice, plot_cost(result.history))


def has_residuals(result: TableFit) -> bool:
    """That are more than rounding."""
    return not (result.converged and result.fit.variances.exact.all())


def residual_name(result: TableFit) -> str:
    if isinstance(result.model.cost, Likelihood):
        return "Pearson residual"
    return "weighted residual" if result.model.weights else "actual − predicted"


def _against(sample: Sample, target: str) -> Chart:
    actual, predicted = sample.points.actual, sample.points.predicted
    ends = [actual.min(), actual.max()]
    figure = _scatter(sample, actual, predicted, f"actual {target}", "predicted")
    advice = "The closer the points lie to the line, the more the model explains."
    return Chart("Predicted against actual", advice, figure.add_trace(_ideal(ends, ends)))


def _of_residuals(result: TableFit, sample: Sample) -> Iterator[Chart]:
    points, name, cost = sample.points, residual_name(result), result.model.cost
    if not result.model.classes:
        figure = _scatter(sample, points.predicted, points.residual, "predicted", name)
        advice = "Look for a level band. A curve calls for --degree, and a funnel for --robust."
        yield Chart(
            "Residuals", advice, figure.update_yaxes(zeroline=True, zerolinecolor=style.INK)
        )

    figure = _scatter(sample, points.row, points.residual, "data row", name)
    advice = "Waves, steps or a drift mean that neighbouring rows are alike, as in a time series."
    if len(sample.trend[0]) < result.rows_used / 2:
        figure.add_trace(style.stroke(*sample.trend, style.AMBER, 2).update(hoverinfo="skip"))
        advice += " The line is the mean of all the rows in each stretch."
    else:
        figure.update_traces(mode="lines+markers", line={"width": 0.7}, selector=0)
    yield Chart("Residuals in row order", advice, figure)

    if cost == squares:
        order, shares = ranks_of(points, result.rows_used)
        normal = np.empty(len(order))
        normal[order] = ndtri(shares)
        figure = _scatter(sample, normal, points.residual, "normal quantile", name)
        low, high = np.interp([0.25, 0.75], shares, points.residual[order])
        ends = ndtri(shares[[0, -1]])
        line = (low + high) / 2 + ends * (high - low) / (2 * ndtri(0.75))
        yield Chart(
            "Normal Q-Q plot",
            "The line is through the quartiles. Points on it mean normal residuals, which "
            "prediction intervals assume. Ends that bend away mean heavy tails or outliers.",
            figure.add_trace(_ideal(ends, line)),
        )
    if np.isfinite(points.leverage).all():
        yield Chart(
            "Influence",
            "A row with high leverage is unlike the others, and pulls the fit towards itself. One "
            "that has a large residual as well moves it most.",
            _scatter(sample, points.leverage, points.residual, "leverage", name).update_xaxes(
                tickformat="~g"
            ),
        )


def _calibration(design: Design, result: TableFit) -> Chart:
    sets = {"fitted rows": (style.BLUE, (split.training for split in design.splits))}
    if result.holdout and result.holdout.rows:
        sets["held-out rows"] = style.AMBER, (split.held_out for split in design.splits)
    traces, top = [], 0.0
    for name, (colour, batches) in sets.items():
        found = calibration(design, result.model, batches)
        bars = {"array": found.upper - found.observed, "arrayminus": found.observed - found.lower}
        curve = style.stroke(found.predicted, found.observed, colour, 1.5)
        traces.append(curve.update(name=name, mode="lines+markers", error_y=bars | {"width": 0}))
        top = max(top, found.upper.max(), found.predicted.max())
    classes = result.model.classes or []
    of = "the likeliest class" if len(result.model.line.coef) > 1 else classes[-1]
    titles = f"probability of {of}", "share that came true"
    figure = style.figure([*traces, _ideal([0, top], [0, top])], *titles)
    return Chart(
        "Calibration",
        "All the rows are grouped by their predicted probability. The closer the groups lie to the "
        "line, the more a probability can be taken at its word. Bars are 95% intervals.",
        figure.update_layout(showlegend=True, legend={"x": 0, "y": 1, "bgcolor": "rgba(0,0,0,0)"}),
    )


def _scatter(sample: Sample, x: Floats, y: Floats, x_title: str, y_title: str) -> go.Figure:
    """Any point gives its row under the pointer. Those that stand out are red, and labelled."""
    rows, named = sample.points.row.astype(int), sample.named
    hover = "row %{customdata}: %{x:.4~g}, %{y:.4~g}<extra></extra>"
    everything = style.dots(x, y).update(customdata=rows.tolist(), hovertemplate=hover)
    marked = style.dots(x[named].tolist(), y[named].tolist()).update(
        mode="markers+text",
        marker={"color": style.RED, "size": 7},
        text=list(map(str, rows[named])),
        textposition="auto",
        textfont={"color": style.RED, "size": 11},
        cliponaxis=False,
        hoverinfo="skip",
    )
    return style.figure([everything, marked], x_title, y_title).update_layout(margin_t=20)


def _ideal(x: Floats | list[float], y: Floats | list[float]) -> go.Scatter:
    return style.stroke(x, y, style.INK, 1.2).update(hoverinfo="skip", showlegend=False)
