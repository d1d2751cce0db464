"""The figure of a cross-validation."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from ..errors import InputError
from ..fitting.result import Fit
from ..solver.tuning.path import least_errors
from . import style

MAX_LINES = 40


def plot_path(result: Fit, target: int = 0) -> go.Figure:
    """The held-out error, and below it the coefficients, at each penalty that was tried.

    Where both were chosen, it shows l1 at the chosen l2.
    """
    result = getattr(result, "fit", result)  # that of a table will do
    if (path := result.path) is None:
        raise InputError("This fit has no path. Fit with l1='cv' or l2='cv'.")
    l1, l2, error, stderr, coef = path.l1, path.l2, path.error, path.stderr, path.coef
    if not 0 <= target < len(np.atleast_2d(error)):
        raise InputError(f"There is no target {target}. Give its place in y, counting from 0.")
    if error.ndim > 1:
        l1, l2, error, stderr, coef = (each[target] for each in (l1, l2, error, stderr, coef))
    (best,) = least_errors(error[None])
    name, penalty = ("l1", l1) if np.ptp(l1) else ("l2", l2)
    shown = l2 == l2[best] if name == "l1" else np.ones(len(l2), bool)
    x, coef = penalty[shown], coef[shown].reshape(shown.sum(), -1)

    figure = make_subplots(2, 1, shared_xaxes=True, vertical_spacing=0.05)
    edge = np.r_[(error - stderr)[shown], (error + stderr)[shown][::-1]]
    band = go.Scatter(x=np.r_[x, x[::-1]], y=edge, fill="toself", mode="none", hoverinfo="skip")
    curve = style.stroke(x, error[shown], style.BLUE).update(name=path.measure)
    figure.add_traces([band.update(fillcolor="rgba(37, 99, 201, 0.15)"), curve], rows=1, cols=1)
    for j in np.argsort(-np.abs(coef).max(axis=0))[:MAX_LINES]:
        line = style.stroke(x, coef[:, j], style.SOFT, 1.2)
        figure.add_trace(line.update(name=style.plain(result.names[j % len(result.names)])), 2, 1)
    figure.add_vline(penalty[best], line={"color": style.AMBER, "dash": "dash"})
    figure.update_layout(template=None).update_layout(template={"layout": style.LAYOUT})
    figure.update_xaxes(type="log", exponentformat="power")
    figure.update_xaxes(title=f"{name} (dashed: the least error, at {penalty[best]:.3g})", row=2)
    figure.update_yaxes(title=f"held-out {path.measure}", row=1)
    largest = f"the {MAX_LINES} largest " * (coef.shape[1] > MAX_LINES)
    return figure.update_yaxes(title=f"{largest}coefficients", row=2).update_layout(height=520)
