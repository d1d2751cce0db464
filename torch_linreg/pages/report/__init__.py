"""Write the report on a fitted table: an overview, and then each section in its order."""

import json
import math
from html import escape
from itertools import compress, islice
from pathlib import Path

import numpy as np

from ...fitting.summary import Summary
from ...stats.covariance import CLASSICAL
from ...support.text import Grid, counted, listed
from ...tables.checking.holdout import LEVEL, RMSE, Holdout, fitted_error
from ...tables.encode.design import Design
from ...tables.formula.expressions import columns_of, format_expression, untransformed
from ...tables.result import TableFit, text_columns
from .. import assemble_page, breakable, format_number, prose
from .charts import Chart, draw_charts, residual_name
from .ranking import Contribution, columns_in, rank_columns, ranking_bars
from .sample import Points, has_residuals, sample_of

HEADLINES = "accuracy", "mean absolute error", "pinball loss", RMSE  # the first that there is
SHARES = "accuracy", "share below"

FEW = 12  # rows, which need no filter


def report_page(design: Design, result: TableFit, summary: Summary) -> str:
    title = f"A linear model of {result.model.target}"
    h_name = result.model.family.effect_on or result.model.target
    ranking = rank_columns(design, result)
    sample = sample_of(design, result)
    drawn = list(draw_charts(design, result, sample))
    sections = {
        "Notices": _notices(result, summary),
        "Which columns matter": ranking_bars(result, ranking, h_name) if ranking else "",
        "How it fits": _charts(result, drawn, sample.points),
        "Rows that stand out": _notable_rows(result, sample.notable)
        if has_residuals(result)
        else "",
        "Coefficients": _about_coefficients(result, h_name) + _coefficient_tables(result, summary),
    }
    body = f"<h1>{escape(title)}</h1>{_overview(design, result, ranking, summary.status)}"
    body += "".join(f"<h2>{name}</h2>{html}" for name, html in sections.items() if html)
    data = {"figures": [json.loads(chart.figure.to_json()) for chart in drawn]}
    return assemble_page(title, body, data, "report", ["terms"])


def _overview(design: Design, result: TableFit, ranking: list[Contribution], status: str) -> str:
    """Return the opening: what was fitted, how well it predicts, and which columns matter."""
    sets = {"fitted": fitted_error(design, result.model, result.fit)}
    if result.scored_holdout:
        sets["held-out"] = result.scored_holdout
    lead = [
        _convergence_warning(result),
        _headline_score(result, sets),
        _r2(result),
        _main_columns(ranking),
    ]
    facts = "".join(
        f"<dt>{name}</dt><dd>{escape(text)}</dd>"
        for name, text in _facts(design, result, status).items()
    )
    return f"""
<p id="lead">{escape(" ".join(filter(None, lead)))}</p>
<div class="grid">
<div class="card"><h3>What was fitted</h3><dl id="facts">{facts}</dl></div>
<div class="card" id="scores"><h3>How well it predicts</h3>{_scores(result, sets).html()}
<p>{prose(_holdout_caption(result.holdout))}</p></div>
</div>"""


def _convergence_warning(result: TableFit) -> str:
    return "" if result.converged else "The run has not converged: all below is of where it ended."


def _headline_score(result: TableFit, sets: dict[str, Holdout]) -> str:
    model = result.model
    kind, scored = list(sets.items())[-1]
    name = next(name for name in HEADLINES if name in _measures(scored))
    own, baseline = (_format_measure(name, value) for value in _measures(scored)[name])
    units = "" if model.classes else f" in the units of {_units_of(name, result)}"
    against = f"against {baseline} with no features"
    rows = counted(scored.rows, f"{kind} row")
    weighted = "weighted " if model.weights else ""
    return f"On the {rows} the {weighted}{name} is {own}{units}, {against}."


def _r2(result: TableFit) -> str:
    kind = "" if result.model.has_intercept else "uncentred "
    if not result.model.family.is_quadratic:
        kind = "pseudo-"
    return f"The {kind}R² of the fit is {result.r2:z.3f}." if math.isfinite(result.r2) else ""


def _main_columns(ranking: list[Contribution]) -> str:
    if not any(each.size for each in ranking):
        return "The prediction is the same for every row."
    sure = (each.names for each in ranking if each.size > 0 and not each.may_be_chance)
    clear = list(islice(sure, 3))
    if not clear:
        return "No column has an effect that is clear of chance."
    first = (listed(names, 4) + (" together" if len(names) > 1 else "") for names in clear)
    return f"The predictions depend most on {'; then '.join(first)}."


def _facts(design: Design, result: TableFit, status: str) -> dict[str, str]:
    model = result.model
    fit = result.fit
    source = "standard input" if design.path in (None, "-") else Path(design.path).resolve().name
    used = set(columns_in(model, model.features))
    others = [c for c in design.splits.table.columns if c and c not in columns_of(model.outcome)]
    terms = counted(len(fit.names), "term")
    columns = f"{len(used):,} of the {len(others):,} besides the target, as {terms}"
    facts = {"Data": source, "Target": model.target}
    if model.formula:
        facts["Formula"] = model.formula
    facts["Columns"] = columns + ("." if model.has_intercept else ", with no intercept.")
    unused = [name for name in others if name not in used]
    if unused:
        facts["Not features"] = listed(unused, 12)
    return facts | {
        "Cost": str(fit.cost),
        "Penalty": fit.penalties.describe(0, model.predictor.coef) or "none",
        "Weights": f"{model.weights}, taken as {model.weights_are}" if model.weights else "none",
        "Errors": _errors(result),
        "Run": f"Plain gradient descent. {status}" if result.plain_descent else status,
    }


def _errors(result: TableFit) -> str:
    fit = result.fit
    obstacle = fit.statistics.obstacle if result.has_statistics else result.model.obstacle
    if obstacle:
        return f"none, since {obstacle}"
    if not fit.can_test:
        return "none, since the fit is exact"
    if fit.errors == CLASSICAL:
        return "classical, which trust the rows to be independent and to vary as the cost assumes"
    return fit.errors.about or f"{fit.errors.name}, which allow unequal variances"


def _scores(result: TableFit, sets: dict[str, Holdout]) -> Grid:
    outcome = result.model.outcome
    found = [_measures(each) for each in sets.values()]
    rows = [["rows", *(f"{each.rows:,}" for each in sets.values())]]
    for name, (_, baseline) in found[0].items():
        is_plain = untransformed(outcome) == outcome or name.startswith(f"{RMSE} of")
        title = name if is_plain else f"{name} of {_units_of(name, result)}"
        rows.append([title, *(_format_measure(name, each[name][0]) for each in found)])
        if math.isfinite(baseline) and name not in ("dispersion", "share below"):
            rows.append(
                ["… with no features", *(_format_measure(name, each[name][1]) for each in found)]
            )
    return Grid(["", *sets], rows)


def _holdout_caption(held_out: Holdout | None) -> str:
    if not held_out:
        return "No rows were held out, so new ones may do worse. --holdout 0.2 tests on a fifth."
    said = [f"Held out: {held_out.chosen}.", *held_out.caveats]
    if math.isfinite(held_out.coverage):
        said.append(f"The {LEVEL:.0%} prediction intervals cover {held_out.coverage:.1%}.")
    return " ".join(said)


def _measures(scored: Holdout) -> dict[str, tuple[float, float]]:
    """Return each measure, with that of the best constant."""
    found = {name: (value, scored.baselines[name]) for name, value in scored.measures.items()}
    return found if "accuracy" in found else {RMSE: (scored.rmse, scored.baseline_rmse)} | found


def _units_of(measure: str, result: TableFit) -> str:
    """Name a measure's units. A target such as log(y) is turned back to y for the RMSE alone."""
    return (
        format_expression(untransformed(result.model.outcome))
        if measure == RMSE
        else result.model.target
    )


def _format_measure(name: str, value: float) -> str:
    return f"{value:.1%}" if name in SHARES else format_number(value)


def _notices(result: TableFit, summary: Summary) -> str:
    """List the notices, less the holdout's, which has its own table.

    The file's path is cut to its name, since a page to share need not say where the file lies.
    """
    on_the_holdout = result.holdout and result.holdout.describe()
    notices = [text for text in result.caveats + summary.notes if text != on_the_holdout]
    name = Path(result.path).name if result.path else ""
    if name:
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
    if result.scored_holdout:
        about.append("Blue ones were fitted, and amber ones held out.")
    if has_residuals(result):
        about.append("Red ones are in the table below, and numbered where there is room.")
    return f'<p>{" ".join(about)}</p><div class="grid">{cards}</div>'


def _notable_rows(result: TableFit, points: Points) -> str:
    classes = result.model.classes
    numbers = {
        "actual": points.actual,
        "its probability" if result.model.is_softmax else "predicted": points.predicted,
        residual_name(result): points.residual,
        "leverage": points.leverage,
        "Cook's distance": points.distance,
    }
    columns = {"data row": list(map(str, points.row))}
    if result.scored_holdout:
        columns["use"] = ["held out" if held_out else "fitted" for held_out in points.held_out]
    columns |= {
        name: list(map(format_number, v)) for name, v in numbers.items() if np.isfinite(v).any()
    }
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


def _about_coefficients(result: TableFit, h_name: str) -> str:
    text = f"Each is the change in {h_name} for one unit of its term, with the others held fixed."
    if result.has_statistics and np.isfinite(result.fit.vif).any():
        text += " A variance inflation factor (VIF) above 10 means that it largely repeats others."
    return f"<p>{escape(text)}</p>"


def _coefficient_tables(result: TableFit, summary: Summary) -> str:
    """Return the tables of coefficients, with what to know about each term beside its name.

    There is a grid of terms for each class that has coefficients, and may be one of columns.
    """
    model = result.model
    statistics = result.fit.statistics
    count = len(model.predictor.coef)
    if statistics.has_reference:
        count -= 1
    notes = _level_notes(result)
    undetermined = set(compress(summary.table.terms, statistics.undetermined))
    of_terms = (_table(grid, notes, undetermined) for grid in summary.grids[:count])
    heading = "<h2>Columns with several terms or levels</h2>"
    of_columns = (heading + _table(grid, {}, set()) for grid in summary.grids[count:])
    return "".join([*of_terms, *of_columns])


def _level_notes(result: TableFit) -> dict[str, str]:
    notes = {}
    for factor in text_columns(result.model).values():
        against = f", against {factor.levels[0]}" if factor.reference else ""
        for term, rows in zip(factor.terms, factor.counts[factor.first_term :], strict=True):
            notes[term] = counted(rows, "row") + against
    return notes


def _table(grid: Grid, notes: dict[str, str], undetermined: set[str]) -> str:
    def row(name: str, *cells: str) -> str:
        kind = "undetermined" if name in undetermined else ""
        note = escape(", ".join(filter(None, [kind, notes.get(name)])))
        heading = f'<th scope="row"><span>{breakable(name)}</span> <small>{note}</small></th>'
        numbers = "".join(f"<td>{escape(cell)}</td>" for cell in cells)
        return f'<tr class="{kind}">{heading}{numbers}</tr>'

    titles = ["name", *grid.header[1:]]
    head = "".join(f'<th scope="col"><button>{escape(title)}</button></th>' for title in titles)
    hidden = "hidden" if len(grid.rows) <= FEW else ""
    title = f"<h3>{escape(grid.title)}</h3>" if grid.title else ""
    footer = "".join(f"<p>{escape(line)}</p>" for line in grid.footer.splitlines())
    return f"""<div class="card terms">{title}
<label {hidden}>Filter <input type="search" autocomplete="off"> <output></output></label>
<div class="scroll" tabindex="0"><table><thead><tr>{head}</tr></thead>
<tbody>{"".join(row(*cells) for cells in grid.rows)}</tbody></table></div>{footer}</div>"""
