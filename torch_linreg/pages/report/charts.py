"""Draw the report's charts, each with a line on how to read it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go
from scipy.special import ndtri

from ...plots import plot_cost, plot_path, style
from ...support.tensors import Floats
from ...tables.encode.design import Design
from ...tables.result import TableFit
from .sample import PlotSample, Points, calibration, has_residuals, shares_below

KINDS = {False: ("fitted rows", style.BLUE), True: ("held-out rows", style.AMBER)}


class Chart(NamedTuple):
    title: str
    advice: str
    figure: go.Figure


def draw_charts(design: Design, result: TableFit, sample: PlotSample) -> Iterator[Chart]:
    if result.model.classes:
        yield _calibration(design, result)
    else:
        yield _predicted_against_actual(result, sample)
    if has_residuals(result):
        fitted = sample.points.at(~sample.points.held_out)
        if not result.model.classes:
            yield _by_prediction(result, sample)
        yield _by_row(result, sample)
        if result.model.family.is_quadratic:
            yield _by_quantile(result, fitted, sample.notable)
        if np.isfinite(fitted.leverage).all():
            yield _by_leverage(result, fitted, sample.notable)
    if result.fit.path:
        yield Chart(
            "Choosing the penalty",
            "Above is the cross-validated error, with one standard error either side. Below, the "
            "coefficients shrink as the penalty grows. The dashed line is the choice.",
            plot_path(result.fit),
        )
    # The other costs are smoothed on the way, so that their steps are not on one scale.
    if result.model.family.is_quadratic or result.model.family.is_likelihood:
        advice = "It should fall and then stay level."
        advice += "" if result.plain_descent else " The first steps do nearly all."
        yield Chart("The cost, step by step", advice, plot_cost(result.history))


def residual_name(result: TableFit) -> str:
    if result.model.family.is_likelihood:
        return "Pearson residual"
    return "weighted residual" if result.model.precision_column else "actual − predicted"


def _predicted_against_actual(result: TableFit, sample: PlotSample) -> Chart:
    points = sample.points
    share = result.model.family.quantile
    ends = [points.actual.min(), points.actual.max()]
    titles = f"actual {result.model.target}", "predicted"
    figure = _scatter(points, sample.notable, points.actual, points.predicted, *titles)
    advice = "The closer the points lie to the line, the more the model explains."
    if share:
        advice = f"About {100 * share:g}% of the points belong above the line, all along it."
    return Chart("Predicted against actual", advice, figure.add_trace(_reference_line(ends, ends)))


def _by_prediction(result: TableFit, sample: PlotSample) -> Chart:
    points = sample.points
    titles = "predicted", residual_name(result)
    figure = _scatter(points, sample.notable, points.predicted, points.residual, *titles)
    advice = "Look for a level band. A curve calls for --degree, and a funnel for --robust."
    return Chart("Residuals", advice, figure.update_yaxes(zeroline=True, zerolinecolor=style.INK))


def _by_row(result: TableFit, sample: PlotSample) -> Chart:
    points = sample.points
    titles = "data row", residual_name(result)
    figure = _scatter(points, sample.notable, points.row.astype(float), points.residual, *titles)
    advice = "Waves, steps or a drift mean that neighbouring rows are alike, as in a time series."
    if len(points.row) > len(sample.trend[0]):
        advice += " The line is the mean of all the rows in each stretch."
    figure.add_trace(_reference_line(*sample.trend).update(line_width=0.8))
    return Chart("Residuals in row order", advice, figure)


def _by_quantile(result: TableFit, fitted: Points, notable: Points) -> Chart:
    shares = shares_below(fitted.residual, result.rows_used)
    titles = "normal quantile", residual_name(result)
    figure = _scatter(fitted, notable, ndtri(shares), fitted.residual, *titles)
    low, high = np.interp([0.25, 0.75], np.sort(shares), np.sort(fitted.residual))
    ends = ndtri([shares.min(), shares.max()])
    line = (low + high) / 2 + ends * (high - low) / (2 * ndtri(0.75))
    return Chart(
        "Normal Q-Q plot",
        "The line is through the quartiles. Points on it mean normal residuals, which prediction "
        "intervals assume. Ends that bend away mean heavy tails or outliers.",
        figure.add_trace(_reference_line(ends, line)),
    )


def _by_leverage(result: TableFit, fitted: Points, notable: Points) -> Chart:
    titles = "leverage", residual_name(result)
    figure = _scatter(fitted, notable, fitted.leverage, fitted.residual, *titles)
    return Chart(
        "Influence",
        "A row with high leverage is unlike the others, and pulls the fit towards itself. One that "
        "has a large residual as well moves it most.",
        figure.update_xaxes(tickformat="~g"),
    )


def _calibration(design: Design, result: TableFit) -> Chart:
    model = result.model
    traces = []
    top = 0.0
    for held_out in (False, True) if result.scored_holdout else (False,):
        found = calibration(design, model, held_out)
        name, colour = KINDS[held_out]
        bars = {"array": found.upper - found.observed, "arrayminus": found.observed - found.lower}
        curve = style.stroke(found.predicted, found.observed, colour, 1.5)
        traces.append(curve.update(name=name, mode="lines+markers", error_y=bars | {"width": 0}))
        top = max(top, found.upper.max(), found.predicted.max())
    of = "the likeliest class"
    if model.classes and not model.is_softmax:
        of = f"{model.target}={model.classes[-1]}"
    titles = f"probability of {of}", "share that came true"
    figure = style.figure([*traces, _reference_line([0, top], [0, top])], *titles)
    return Chart(
        "Calibration",
        "All the rows are grouped by their predicted probability. The closer the groups lie to the "
        "line, the more a probability can be taken at its word. Bars are 95% intervals.",
        figure.update_layout(showlegend=True, legend={"x": 0, "y": 1, "bgcolor": "rgba(0,0,0,0)"}),
    )


def _scatter(points: Points, notable: Points, x: Floats, y: Floats, *titles: str) -> go.Figure:
    """Draw points that give their row under the pointer. Notable ones are red, and labelled."""
    hover = "row %{customdata}: %{x:.4~g}, %{y:.4~g}<extra></extra>"
    traces = []
    for held_out, (_, colour) in KINDS.items():
        own = points.held_out == held_out
        dots = style.dots(x, y).update(x=x[own], y=y[own], marker_color=colour)
        traces.append(dots.update(customdata=points.row[own].tolist(), hovertemplate=hover))
    rows = notable.row[np.isin(notable.row, points.row)]
    at = np.searchsorted(points.row, rows)
    marked = style.dots(x[at].tolist(), y[at].tolist()).update(
        mode="markers+text",
        marker={"color": style.RED, "size": 7},
        text=list(map(str, rows)),
        textposition="auto",
        textfont={"color": style.RED, "size": 10},
        cliponaxis=False,
        hoverinfo="skip",
    )
    figure = style.figure([*traces, marked], *titles)
    for axis, values, room in (figure.layout.xaxis, x, 0.08), (figure.layout.yaxis, y, 0.2):
        margin = room * np.ptp(values)  # since a label that has no room is left out
        axis.autorangeoptions.include = [values.min() - margin, values.max() + margin]
    return figure


def _reference_line(x: Floats | list[float], y: Floats | list[float]) -> go.Scatter:
    return style.stroke(x, y, style.INK, 1.2).update(hoverinfo="skip", showlegend=False)
