"""Draw Plotly figures for notebooks. Those of the line and the surface are for one feature."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, cast

import numpy as np
import plotly.graph_objects as go
import torch
from numpy.typing import NDArray
from plotly.subplots import make_subplots
from torch import nn

from ..errors import DivergenceError, InputError
from ..fitting.fit import fit
from ..fitting.result import Fit
from ..history import History
from ..model import LinearModel
from ..solver.tuning.path import least_errors
from ..support.tensors import Array, Floats, as_rows, column_names, require_finite, to_floats
from ..training.state import evaluating
from ..training.train import train
from . import style

MAX_POINTS = 2000

MAX_LINES = 40
FAINT = "#b9c1ce"


def plot_fit(model: nn.Module | Fit, X: Array, y: Array) -> go.Figure:
    """Plot the data, the model's line or curve, and the residuals between them."""
    x, target = _one_feature(X, y)

    def predict(values: Floats) -> Floats:
        if isinstance(model, Fit):
            return model.predictor.family.expected(model.predictor(values[:, None]).h)[:, -1]
        like = next(model.parameters())
        with evaluating(model):
            return to_floats(model(torch.as_tensor(values[:, None]).to(like))).ravel()

    return style.figure(_fit_traces(*_sampled(x, target), predict), *_titles(X, y))


def plot_cost(history: History | Fit | Mapping[str, History]) -> go.Figure:
    """Plot the cost at each step and any validation cost, or the costs of several runs by name."""
    if isinstance(history, Mapping):
        curves = {style.plain(str(name)): _curve(run) for name, run in history.items()}
        return _costs(curves).update_layout(showlegend=True)
    run = history.history if isinstance(history, Fit) else history
    if not len(run.validation):
        return _costs({"": _curve(run)})
    curves = {"training": _curve(run), "validation": (run.validated_at, run.validation)}
    return _costs(curves).update_layout(showlegend=True)


def plot_surface(X: Array, y: Array, history: History) -> go.Figure:
    """Plot the cost over every weight and bias, with the path that a run took."""
    x, target = _one_feature(X, y)
    if history.parameters.keys() != {"weight", "bias"} or history.parameters["weight"][0].size != 1:
        raise InputError(
            "This history has no path for one weight and a bias. Train LinearModel(1)."
        )
    best = fit(x, target)

    def cost_at(w: Floats, b: Floats) -> Floats:
        offset = w * x.mean() + b - target.mean()
        slope_error = w - best.coef[0]
        return np.asarray((offset**2 + x.var() * slope_error**2) / 2 + best.history.final_cost)

    w, b = (history.parameters[name].ravel() for name in ("weight", "bias"))
    ws = _around(w, best.coef[0])
    bs = _around(b, best.intercept)
    heights = cost_at(ws, bs[:, None])
    shading = {"colorscale": style.DEEP_SHADES, "showscale": False, "opacity": 0.8}
    surface = go.Surface(x=ws, y=bs, z=heights, **shading)
    path = go.Scatter3d(x=w, y=b, z=cost_at(w, b), marker={"size": 3, "color": style.AMBER})
    scene = {"xaxis_title": "weight w", "yaxis_title": "bias b", "zaxis_title": "cost"}
    view = {"eye": {"x": 1.0, "y": -1.6, "z": 0.8}, "center": {"z": -0.15}}
    return style.figure([surface, path], "", "").update_layout(scene=scene, scene_camera=view)


def plot_rates(X: Array, y: Array, rates: Sequence[float], epochs: int = 50) -> go.Figure:
    """Plot the cost curves of a linear model, trained from zeros at each rate."""
    features, target = as_rows(X, y)
    if not len(rates):
        raise InputError("There are no rates to compare. Give some, such as [0.01, 0.1].")
    runs = {}
    for rate in rates:
        model = LinearModel(features.shape[1], target[0].numel())
        try:
            runs[f"α = {rate:g}"] = train(model, features, target, lr=rate, epochs=epochs)
        except DivergenceError as error:
            runs[f"α = {rate:g}, diverges"] = cast(History, error.history)
    figure = plot_cost(runs)
    costs = np.concatenate([run.cost for run in runs.values()])
    if np.nanmin(costs) > 0:  # one runaway must not flatten the others
        figure.update_yaxes(range=np.log10([np.nanmin(costs) / 2, 100 * costs[0]]))
    return figure


def plot_snapshots(X: Array, y: Array, start: tuple[float, float] = (0.0, 25.0)) -> go.Figure:
    """Plot the line at `start` (w, b), midway down, and at the best fit."""
    x, target = _one_feature(X, y)
    model = LinearModel(1).double()
    best = fit(x, target)
    # Trained on the standardised feature, so that any units get midway in the same few steps.
    mean = x.mean()
    spread = x.std() or 1.0
    standard = [start[0] * spread, start[1] + start[0] * mean]
    weight, bias = torch.tensor(standard, dtype=torch.float64)
    model.load_state_dict({"weight": weight.view(1, 1), "bias": bias.view(1)})
    train(model, (x - mean) / spread, target, lr=0.1, epochs=7)
    slope, level = (parameter.item() for parameter in model.parameters())
    lines = {
        "Start": start,
        "Midway": (slope / spread, level - slope / spread * mean),
        "Best fit": (best.coef[0], best.intercept),
    }
    titles = [
        f"{name}<br>w = {w:.4g}, b = {b:.4g}, cost {np.mean((w * x + b - target) ** 2) / 2:.4g}"
        for name, (w, b) in lines.items()
    ]
    figure = make_subplots(1, 3, shared_yaxes=True, subplot_titles=titles, horizontal_spacing=0.03)
    for column, line in enumerate(lines.values(), start=1):
        figure.add_traces(_fit_traces(*_sampled(x, target), np.poly1d(line)), rows=1, cols=column)
    x_title, y_title = map(style.plain, _titles(X, y))
    figure.update_xaxes(title=x_title).update_annotations(font_size=13).update_layout(template=None)
    return figure.update_layout(template={"layout": style.LAYOUT}, yaxis_title=y_title, margin_t=50)


def plot_path(result: Fit, target: int = 0) -> go.Figure:
    """Plot the held-out error, and below it the coefficients, at each penalty that was tried.

    Where both were chosen, it shows l1 at the chosen l2. The largest coefficients are named.
    """
    result = getattr(result, "fit", result)  # that of a table will do
    path = result.path
    if path is None:
        raise InputError("This fit has no path. Fit with l1='cv' or l2='cv'.")
    l1 = path.l1
    l2 = path.l2
    error = path.error
    stderr = path.stderr
    coef = path.coef
    if not 0 <= target < len(np.atleast_2d(error)):
        raise InputError(f"There is no target {target}. Give its place in y, counting from 0.")
    if error.ndim > 1:
        l1, l2, error, stderr, coef = (each[target] for each in (l1, l2, error, stderr, coef))
    (best,) = least_errors(error[None])
    if np.ptp(l1):
        name = "l1"
        penalty = l1
        shown = l2 == l2[best]
    else:
        name = "l2"
        penalty = l2
        shown = np.ones(len(l2), bool)
    x = penalty[shown]
    coef = (coef[shown] * result.statistics.deviations()).reshape(shown.sum(), -1)
    by_class = path.coef.ndim > path.error.ndim + 1
    classes = [f"{name}: " for name in result.targets or ()] if by_class else [""]
    names = [of + name for of in classes for name in result.names]

    figure = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.05)
    edge = np.r_[(error - stderr)[shown], (error + stderr)[shown][::-1]]
    band = go.Scatter(x=np.r_[x, x[::-1]], y=edge, fill="toself", mode="none", hoverinfo="skip")
    curve = style.stroke(x, error[shown], style.BLUE).update(name=path.measure)
    figure.add_traces([band.update(fillcolor="rgba(37, 99, 201, 0.15)"), curve], rows=1, cols=1)
    figure.update_traces(showlegend=False)
    largest_first = np.lexsort([-np.abs(coef).max(axis=0), -np.abs(coef[x == penalty[best]][0])])
    for j, colour in zip_longest(largest_first[:MAX_LINES], style.OTHERS[: len(names)]):
        line = style.stroke(x, coef[:, j], colour or FAINT, 2 if colour else 1)
        figure.add_trace(line.update(name=style.wrapped(names[j]), showlegend=bool(colour)), 2, 1)
    figure.add_vline(penalty[best], line={"color": style.AMBER, "dash": "dash"})
    figure.update_layout(template=None).update_layout(template={"layout": style.LAYOUT})
    figure.update_xaxes(type="log", exponentformat="power", minorloglabels="none")
    figure.update_xaxes(title=f"{name} (least error at {penalty[best]:.3g})", row=2)
    figure.update_yaxes(title=style.wrapped(f"held-out {path.measure}"), row=1)
    largest = f"<br>(the {MAX_LINES} largest)" if coef.shape[1] > MAX_LINES else ""
    figure.update_yaxes(title=f"coefficient × its column's s.d.{largest}", row=2)
    legend = {"orientation": "h", "x": 0, "y": -0.16, "yanchor": "top"}
    return figure.update_layout(height=600, showlegend=True, legend=legend)


def _one_feature(X: Array, y: Array) -> tuple[Floats, Floats]:
    features, target = as_rows(X, y)
    if features.numel() != len(features) or target.numel() != len(target):
        raise InputError(
            f"This figure is for one feature and one target, but X has shape "
            f"{tuple(features.shape)} and y {tuple(target.shape)}. Pass one column of each."
        )
    require_finite(features, "X")
    require_finite(target, "y")
    return to_floats(features).ravel(), to_floats(target).ravel()


def _sampled(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    kept = np.sort(np.random.default_rng(0).permutation(len(x))[:MAX_POINTS])
    return x[kept], y[kept]


def _titles(X: Array, y: Array) -> list[str]:
    x_title, y_title = (
        (column_names(data) or [str(getattr(data, "name", None) or default)])[0]
        for data, default in ((X, "x"), (y, "y"))
    )
    if len(y) > MAX_POINTS:
        x_title += f" (a sample of {MAX_POINTS:,} rows)"
    return [x_title, y_title]


def _fit_traces(x: Floats, y: Floats, predict: Any) -> list[go.Scatter]:
    along = np.linspace(x.min(), x.max(), 200)
    gaps = np.full(len(x), np.nan)
    bars = np.c_[x, x, gaps].ravel(), np.c_[y, predict(x), gaps].ravel()
    residuals = style.stroke(*bars, style.RED, 0.4 if len(x) > 100 else 2)
    return [residuals, style.stroke(along, predict(along), style.INK), style.dots(x, y)]


def _curve(run: History) -> tuple[Floats, Floats]:
    """Return a run's steps and costs.

    A final cost is left out if it would take a pass, or is from an earlier, better epoch.
    """
    at_the_end = run.score is None and not len(run.validation)
    costs = np.append(run.cost, [run.final_cost] if at_the_end else [])
    steps = np.flatnonzero(~np.isnan(costs))
    return steps.astype(np.float64), costs[steps]


def _costs(runs: dict[str, tuple[Floats, Floats]]) -> go.Figure:
    colours = (style.AMBER, style.BLUE, style.SOFT, style.RED, style.INK)
    curves = []
    for index, (name, (steps, costs)) in enumerate(runs.items()):
        shown = _thinned(len(costs))
        curve = style.stroke(steps[shown], costs[shown], colours[index % 5])
        curves.append(curve.update(name=name, mode="lines" if len(costs) > 1 else "markers"))
    positive = not any((costs <= 0).any() for _, costs in runs.values())
    figure = style.figure(curves, "step", "cost (log scale)" if positive else "cost")
    if positive:  # with more ticks, all of 1 to 9 crowd in
        figure.update_yaxes(type="log", nticks=4, minorloglabels="complete")
    return figure.update_yaxes(tickformat="~g")


def _thinned(count: int) -> NDArray[np.intp]:
    """Choose the steps to draw. A long curve keeps most at the start, where it changes fastest."""
    if count <= MAX_POINTS:
        return np.arange(count)
    return np.unique(np.geomspace(1, count, MAX_POINTS).round().astype(np.intp) - 1)


def _around(path: Floats, best: float) -> Floats:
    reach = 1.2 * np.abs(path - best).max() or 1.0
    return np.linspace(best - reach, best + reach, 50)
