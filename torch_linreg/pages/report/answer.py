"""The report's opening: what was fitted, how well it predicts, and which columns matter."""

import math
from html import escape
from itertools import islice
from pathlib import Path

from ...costs import squares
from ...stats.variances import CLASSICAL
from ...support.text import Grid, counted, listed
from ...tables.checking.holdout import LEVEL, RMSE, Holdout, fitted_error
from ...tables.encode.design import Design
from ...tables.formula.expressions import columns_of, inside, written
from ...tables.result import TableFit
from .ranking import Contribution, columns_in
from .writing import amount, prose

HEADLINES = "accuracy", "mean absolute error", "pinball loss", RMSE  # the first that there is
SHARES = "accuracy", "share below"


def answer(design: Design, result: TableFit, ranking: list[Contribution], status: str) -> str:
    sets = {"fitted": fitted_error(design, result.model, result.fit)}
    if result.tested:
        sets["held-out"] = result.tested
    lead = [_outcome(result), _how_well(result, sets), _r2(result), _what_matters(ranking)]
    facts = "".join(
        f"<dt>{name}</dt><dd>{escape(text)}</dd>"
        for name, text in _facts(design, result, status).items()
    )
    return f"""
<p id="lead">{escape(" ".join(filter(None, lead)))}</p>
<div class="grid">
<div class="card"><h3>What was fitted</h3><dl id="facts">{facts}</dl></div>
<div class="card" id="scores"><h3>How well it predicts</h3>{_scores(result, sets).html()}
<p>{prose(_on_the_holdout(result.holdout))}</p></div>
</div>"""


def _outcome(result: TableFit) -> str:
    return "" if result.converged else "The run has not converged: all below is of where it ended."


def _how_well(result: TableFit, sets: dict[str, Holdout]) -> str:
    model = result.model
    (kind, scored) = list(sets.items())[-1]
    name = next(name for name in HEADLINES if name in _measures(scored))
    own, baseline = (_written(name, value) for value in _measures(scored)[name])
    units = "" if model.classes else f" in the units of {_units_of(name, result)}"
    against = f"against {baseline} with no features"
    rows = counted(scored.rows, f"{kind} row")
    weighted = "weighted " * bool(model.weights)
    return f"On the {rows} the {weighted}{name} is {own}{units}, {against}."


def _what_matters(ranking: list[Contribution]) -> str:
    if not any(each.size for each in ranking):
        return "The prediction is the same for every row."
    sure = (each.names for each in ranking if each.size > 0 and not each.may_be_chance)
    if not (clear := list(islice(sure, 3))):
        return "No column has an effect that is clear of chance."
    first = (listed(names, 4) + " together" * (len(names) > 1) for names in clear)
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
    if unused := [name for name in others if name not in used]:
        facts["Not features"] = listed(unused, 12)
    return facts | {
        "Cost": str(fit.cost),
        "Penalty": fit.penalties.describe(0, model.line.coef) or "none",
        "Weights": f"{model.weights}, taken as {model.weights_are}" if model.weights else "none",
        "Errors": _errors(result),
        "Run": "Plain gradient descent. " * result.literal + status,
    }


def _errors(result: TableFit) -> str:
    variances = result.fit.variances
    if obstacle := variances.obstacle if result.at_fit else result.model.obstacle:
        return f"none, since {obstacle}"
    if not variances.can_test:
        return "none, since the fit is exact"
    if variances.chosen == CLASSICAL:
        return "classical, which trust the rows to be independent and to vary as the cost assumes"
    return variances.chosen.about or f"{variances.chosen.name}, which allow unequal variances"


def _scores(result: TableFit, sets: dict[str, Holdout]) -> Grid:
    outcome = result.model.outcome
    found = [_measures(each) for each in sets.values()]
    rows = [["rows", *(f"{each.rows:,}" for each in sets.values())]]
    for name, (_, baseline) in found[0].items():
        is_plain = inside(outcome) == outcome or name.startswith(f"{RMSE} of")
        title = name if is_plain else f"{name} of {_units_of(name, result)}"
        rows.append([title, *(_written(name, each[name][0]) for each in found)])
        if math.isfinite(baseline) and name not in ("dispersion", "share below"):
            rows.append(["… with no features", *(_written(name, each[name][1]) for each in found)])
    return Grid(["", *sets], rows)


def _on_the_holdout(held_out: Holdout | None) -> str:
    if not held_out:
        return "No rows were held out, so new ones may do worse. --holdout 0.2 tests on a fifth."
    said = [f"Held out: {held_out.chosen}.", *held_out.caveats]
    if math.isfinite(held_out.coverage):
        said.append(f"The {LEVEL:.0%} prediction intervals cover {held_out.coverage:.1%}.")
    return " ".join(said)


def _measures(scored: Holdout) -> dict[str, tuple[float, float]]:
    """Each with that of the best constant."""
    found = {name: (value, scored.baselines[name]) for name, value in scored.measures.items()}
    return found if "accuracy" in found else {RMSE: (scored.rmse, scored.baseline_rmse)} | found


def _units_of(measure: str, result: TableFit) -> str:
    """A target such as log(y) is turned back to y for the one measure."""
    return written(inside(result.model.outcome)) if measure == RMSE else result.model.target


def _written(name: str, value: float) -> str:
    return f"{value:.1%}" if name in SHARES else amount(value)


def _r2(result: TableFit) -> str:
    kind = "" if result.model.has_intercept else "uncentred "
    if result.fit.cost != squares:
        kind = "pseudo-"
    return f"The {kind}R² of the fit is {result.r2:z.3f}." if math.isfinite(result.r2) else ""
