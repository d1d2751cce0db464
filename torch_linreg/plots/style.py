"""Every picture shares these colours and this layout."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

BLUE = "#2563c9"
RED = "#d1342f"
AMBER = "#e07b00"
INK = "#1c2433"
SOFT = "#5a6577"
OTHERS = ["#7b3fb8", "#0b8457", "#c2185b", "#00838f", "#6d4c41"]  # for lines to tell apart
SHADES = [[0, "#f4f8ff"], [0.5, "#a9c4ef"], [1, "#3f6fc4"]]
DEEP_SHADES = [[0, "#b9d0f5"], [0.3, "#6f9be3"], [1, "#1d3f85"]]  # for a surface, on white
AXIS = {"gridcolor": "#edf0f4", "zeroline": False, "automargin": True, "nticks": 7}
LAYOUT = {
    "font": {"family": "system-ui, sans-serif", "size": 12, "color": SOFT},
    "margin": {"l": 50, "r": 10, "t": 10, "b": 40},
    "showlegend": False,
    "paper_bgcolor": "white",
    "plot_bgcolor": "white",
    "xaxis": AXIS,
    "yaxis": AXIS,
}
FOR_SCRIPTS: dict[str, Any] = {"blue": BLUE, "red": RED, "amber": AMBER, "ink": INK, "soft": SOFT}
FOR_SCRIPTS |= {"shades": SHADES, "others": OTHERS, "layout": LAYOUT}


def plain(text: str) -> str:
    """Escape text so that Plotly finds no markup, formula or template in it."""
    return re.sub("[&<>$%]", lambda match: f"&#{ord(match[0])};", text)


def wrapped(text: str) -> str:
    """Escape text and wrap it to fit a phone, breaking between words where it has any."""
    return "<br>".join(map(plain, textwrap.wrap(text, 34, break_on_hyphens=False)))


def figure(traces: Sequence[Any], x_title: str, y_title: str) -> go.Figure:
    drawn = go.Figure(list(traces), {"template": {"layout": LAYOUT}})
    return drawn.update_layout(xaxis_title=wrapped(x_title), yaxis_title=wrapped(y_title))


def dots(x: Any, y: Any) -> go.Scatter:
    are_many = len(x) > 100
    marker = {"color": BLUE, "size": 5 if are_many else 9, "opacity": 0.4 if are_many else 0.9}
    return go.Scatter(x=x, y=y, mode="markers", marker=marker)


def stroke(x: Any, y: Any, colour: str, width: float = 2.5) -> go.Scatter:
    return go.Scatter(x=x, y=y, mode="lines", line={"color": colour, "width": width})
