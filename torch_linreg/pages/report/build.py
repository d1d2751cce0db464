"""The report's parts, in their order."""

import json
from html import escape
from pathlib import Path

import numpy as np

from ...fitting.summary import Summary
from ...support.text import Grid
from ...tables.encode.design import Design
from ...tables.result import TableFit
from ..page import page
from .answer import answer
from .charts import Chart, charts, residual_name
from .effects import effects
from .ranking import ranked
from .sample import Points, has_residuals, sample_of
from .terms import tables
from .writing import amount, prose

CHANGED = {"logistic": "the log odds", "softmax": "a class's log odds", "poisson": "the log rate"}


def report_page(design: Design, result: TableFit, summary: Summary) -> str:
    title = f"A linear model of {result.model.target}"
    changed = CHANGED.get(str(result.fit.cost), result.model.target)
    ranking = ranked(design, result)
    sample = sample_of(design, result)
    drawn = list(charts(design, result, sample))
    sections = {
        "Notices": _notices(result, summary),
        "Which columns matter": effects(result, ranking, changed) if ranking else "",
        "How it fits": _charts(result, drawn, sample.points),
        "Rows that stand out": _rows(result, sample.named) if has_residuals(result) else "",
        "Coefficients": _about_coefficients(result, changed) + tables(result, summary),
    }
    body = f"<h1>{escape(title)}</h1>{answer(design, result, ranking, summary.status)}"
    body += "".join(f"<h2>{name}</h2>{html}" for name, html in sections.items() if html)
    data = {"figures": [json.loads(chart.figure.to_json()) for chart in drawn]}
    return page(title, body, data, "report", ["terms"])


def _notices(result: TableFit, summary: Summary) -> str:
    """The holdout has a table of its own, and a page to share need not say where the file lies."""
    on_the_holdout = result.holdout and result.holdout.describe()
    notices = [text for text in result.caveats + summary.notes if text != on_the_holdout]
    if result.path and (name := Path(result.path).name):
        notices = [text.replace(str(result.path), name) for text in notices]
    items = "".join(f"<li>{prose(text)}</li>" for text in notices)
    return items and f'<ul id="notices">{items}</ul>'


def _charts(result: TableFit, drawn: list[Chart], points: Points) -> str:
    cards = "".join(
        f'<div class="card"><h3>{title}</h3><p>{prose(advice)}</p>'
        f'<div class="plot" id="figure-{at}" role="img" aria-label="{title}" '
        f'style="height: {figure.layout.height or 320}px"></div></div>'
        for at, (title, advice, figure) in enumerate(drawn)
    )
    rows = result.rows_used + (result.holdout.rows if result.holdout else 0)
    about = [f"The points are all {rows:,} rows."]
    if len(points.row) < rows:
        about = [
            f"The points are {len(points.row):,} of the {rows:,} rows: the most extreme and "
            "influential, and the rest at random."
        ]
    if result.tested:
        about.append("Blue ones were fitted, and amber ones held out.")
    if has_residuals(result):
        about.append("Red ones are in the table below, and numbered where there is room.")
    return f'<p>{" ".join(about)}</p><div class="grid">{cards}</div>'


def _rows(result: TableFit, points: Points) -> str:
    classes = result.model.classes
    numbers = {
        "actual": points.actual,
        "its probability" if result.model.is_softmax else "predicted": points.predicted,
        residual_name(result): points.residual,
        "leverage": points.leverage,
        "Cook's distance": points.distance,
    }
    columns = {"data row": list(map(str, points.row))}
    if result.tested:
        columns["use"] = ["held out" if held_out else "fitted" for held_out in points.held_out]
    columns |= {name: list(map(amount, v)) for name, v in numbers.items() if np.isfinite(v).any()}
    if classes and np.array_equal(points.actual, points.actual.round()):
        columns["actual"] = [classes[int(at)] for at in points.actual]
    grid = Grid(list(columns), list(map(list, zip(*columns.values(), strict=True))))
    alone = ""
    if points.alone.any():
        alone = " A term rests on each row of leverage 1, and only one of those is here."
    return (
        "<p>Those with the largest residuals, and those most unlike the others. Every table has "
        "some, so look for one that is far beyond the rest. Row 1 is the first under the header."
        f'{alone}</p><div class="card" id="rows">'
        f'<div class="scroll" tabindex="0">{grid.html()}</div></div>'
    )


def _about_coefficients(result: TableFit, changed: str) -> str:
    text = f"Each is the change in {changed} for one unit of its term, with the others held fixed."
    if result.at_fit and np.isfinite(result.fit.vif).any():
        text += " A variance inflation factor (VIF) above 10 means that it largely repeats others."
    return f"<p>{escape(text)}</p>"
