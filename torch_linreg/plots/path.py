"""The figure of a cross-validation."""

from itertools import zip_longest

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..errors import InputError
from ..fitting.result import Fit
from ..solver.tuning.path import least_errors
from . import style

MAX_LINES = 40
FAINT = "#b9c1ce"


def plot_path(result: Fit, target: int = 0) -> go.Figure:
    """The held-out error, and below it the coefficients, at each penalty that was tried.

    Where both were chosen, it shows l1 at the chosen l2. The largest coefficients are named.
    """
    result = getattr(result, "fit", result)  # that of a table will do
    if (path := result.path) is None:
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
    name, penalty = ("l1", l1) if np.ptp(l1) else ("l2", l2)
    shown = l2 == l2[best] if name == "l1" else np.ones(len(l2), bool)
    x = penalty[shown]
    coef = (coef[shown] * result.variances.deviations).reshape(shown.sum(), -1)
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
    largest = f"<br>(the {MAX_LINES} largest)" * (coef.shape[1] > MAX_LINES)
    figure.update_yaxes(title=f"coefficient × its column's s.d.{largest}", row=2)
    legend = {"orientation": "h", "x": 0, "y": -0.16, "yanchor": "top"}
    return figure.update_layout(height=600, showlegend=True, legend=legend)
