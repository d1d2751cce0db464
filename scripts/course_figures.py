"""The pictures of the course's later sections, drawn from what its own code computes."""

import re
from pathlib import Path
from types import SimpleNamespace

import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots

from torch_linreg import plots
from torch_linreg.plots import style

COURSE = Path(__file__).parents[1] / "docs" / "course.md"


def figures() -> dict[str, go.Figure]:
    names: dict[str, object] = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", COURSE.read_text("utf-8"), re.DOTALL)), names)
    course = SimpleNamespace(**names)
    return {
        "overfitting": plots.plot_cost(course.overfitted),
        "classes": classes(course),
        "adam": plots.plot_cost(course.runs),
        "digits": digits(course),
        "bigram": bigram(course),
    }


def classes(course: SimpleNamespace) -> go.Figure:
    colours, sizes = [style.BLUE, style.AMBER, style.INK], course.measured[:, 2:]
    lengths, widths = torch.linspace(0.5, 7.3, 680), torch.linspace(-0.1, 2.7, 400)
    chosen = course.botanist(torch.cartesian_prod(lengths, widths) - sizes.mean(dim=0)).argmax(
        dim=1
    )
    shading = {"colorscale": colours, "showscale": False, "opacity": 0.15}
    traces = [go.Heatmap(x=lengths, y=widths, z=chosen.view(len(lengths), -1).T, **shading)]
    for kind, name in enumerate(course.load_iris().target_names):
        dots = style.dots(*sizes[course.kinds == kind].T)
        traces.append(dots.update(name=name, marker={"color": colours[kind], "size": 7}))
    figure = style.figure(traces, "petal length (cm)", "petal width (cm)")
    return figure.update_layout(showlegend=True, xaxis_range=[0.5, 7.3], yaxis_range=[-0.1, 2.7])


def digits(course: SimpleNamespace) -> go.Figure:
    shown = (course.guesses == course.truth).int().argsort(stable=True)[:24]
    pairs = zip(course.guesses[shown].tolist(), course.truth[shown].tolist(), strict=True)
    titles = [f"{guess}" if guess == truth else f"{guess}, not {truth}" for guess, truth in pairs]
    figure = make_subplots(3, 8, subplot_titles=titles, vertical_spacing=0.1)
    for at, image in enumerate(course.unread[shown, 0]):
        colour = style.RED if "not" in titles[at] else style.INK
        picture = go.Heatmap(z=image.flip(0), colorscale=["white", colour], showscale=False)
        figure.add_trace(picture, at // 8 + 1, at % 8 + 1)
        figure.layout.annotations[at].font = {"size": 13, "color": colour}
    figure.update_xaxes(visible=False).update_yaxes(visible=False)
    return figure.update_layout(
        template={"layout": style.LAYOUT}, margin={"t": 30, "l": 10, "b": 10}
    )


def bigram(course: SimpleNamespace) -> go.Figure:
    shading = {"colorscale": ["white", style.BLUE], "zmax": 0.6, "zmin": 0}
    table = go.Heatmap(x=course.letters, y=course.letters, z=course.learnt, **shading)
    figure = style.figure([table], "next letter", "letter before")
    return figure.update_xaxes(dtick=1, tickangle=0).update_yaxes(dtick=1, autorange="reversed")
