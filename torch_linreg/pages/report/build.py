"""The report's parts, in their order."""

import json
from html import escape

import numpy as np

from ...fitting.summary import Summary
from ...stats.residuals import ALONE
from ...support.text import Grid
from ...tables.encode.design import Design
from ...tables.result import TableFit
from ..page import page
from .answer import answer
from .charts import Chart, charts, has_residuals, residual_name
from .effects import effects
from .ranking import ranked
from .sample import Sample, sample_of
from .terms import tables
from .writing import amount

CHANGED = {"logistic": "the log odds", "softmax": "a class's log odds", "poisson": "the log rate"}


def report_page(design: Design, result: TableFit, summary: Summary) -> str:
    title = f"A linear model of {result.model.target}"
    changed = CHANGED.get(str(result.fit.cost), result.model.target)
    ranking, sample = ranked(design, result), sample_of(design, result)
    drawn = list(charts(design, result, sample))
    sections = {
        "Notices": _notices(result.caveats + summary.notes),
        "Which columns matter": effects(result, ranking, changed) if ranking else "",
        "How it fits": _charts(drawn, len(sample.points.row), result.rows_used),
        "Rows that stand out": _rows(result, sample) if has_residuals(result) else "",
        "Coefficients": _about_coefficients(summary, changed) + tables(result, summary),
    }
    body = f"<h1>{escape(title)}</h1>{answer(design, result, ranking, summary.status)}"
    body += "".join(f"<h2>{name}</h2>{html}" for name, html in sections.items() if html)
    data = {"figures": [json.loads(chart.figure.to_json()) for chart in drawn]}
    return page(title, body, data, "report", ["terms"])


def _notices(notices: list[str]) -> str:
    items = "".join(f"<li>{escape(notice)}</li>" for notice in notices)
    return items and f'<ul id="notices">{items}</ul>'


def _charts(drawn: list[Chart], points: int, rows: int) -> str:
    cards = "".join(
        f'<div class="card"><h3>{title}</h3><p>{advice}</p><div class="plot" id="figure-{at}" '
        f'role="img" aria-label="{title}" style="height: {figure.layout.height or 320}px"></div>'
        "</div>"
        for at, (title, advice, figure) in enumerate(drawn)
    )
    shown = f"The points are all {rows:,} fitted rows."
    if points < rows:
        shown = (
            f"The points are {points:,} of the {rows:,} fitted rows: the most extreme and "
            "influential, and the rest at random."
        )
    marked = "Red ones stand out, and have their row numbers."
    return f'<p>{shown} {marked}</p><div class="grid">{cards}</div>'


def _rows(result: TableFit, sample: Sample) -> str:
    points, classes = sample.points.at(sample.named), result.model.classes
    numbers = {
        "actual": points.actual,
        "its probability" if len(result.model.line.coef) > 1 else "predicted": points.predicted,
        residual_name(result): points.residual,
        "leverage": points.leverage,
        "Cook's distance": points.distance,
    }
    columns = {"data row": [f"{row:.0f}" for row in points.row]}
    columns |= {name: list(map(amount, v)) for name, v in numbers.items() if np.isfinite(v).any()}
    if classes and np.array_equal(points.actual, points.actual.round()):
        columns["actual"] = [classes[int(at)] for at in points.actual]
    grid = Grid(list(columns), list(map(list, zip(*columns.values(), strict=True))))
    alone = " A term rests on any row of leverage 1." * bool((points.leverage > 1 - ALONE).any())
    return (
        "<p>Those with the largest residuals, and those most unlike the others. Every table has "
        "some, so look for one that is far beyond the rest. Row 1 is the first under the header."
        f'{alone}</p><div class="card" id="rows">'
        f'<div class="scroll" tabindex="0">{grid.html()}</div></div>'
    )


def _about_coefficients(summary: Summary, changed: str) -> str:
    text = f"Each is the change in {changed} for one unit of its term, with the others held fixed."
    if "VIF" in summary.grids[0].header:
        text += " A variance inflation factor (VIF) above 10 means that it largely repeats others."
    return f"<p>{escape(text)}</p>"
