"""What a summary says of a table, beyond what it says of any fit."""

import math
import re
from collections.abc import Iterator

from ..costs import Quantile
from ..fitting.result import Fit
from ..stats.joint import JointTest
from ..stats.variances import Robust
from ..support.text import Grid, listed, p_value
from .encode.features import Categorical, Feature, factors_of
from .formula.expressions import inside, written
from .model import TableModel

MAX_RARE = 30  # levels that a note names


def groups_of(features: list[Feature]) -> dict[str, list[str]]:
    """The terms of each variable or interaction that is more than one plain term."""
    groups = dict[str, list[str]]()
    for feature in features:
        groups.setdefault(feature.name, []).extend(feature.terms)
    return {name: terms for name, terms in groups.items() if terms != [name]}


def terms_named(model: TableModel, name: str) -> list[str]:
    """A term's own, or all those of a variable or interaction. As in a formula, or as printed."""
    known = {term: [term] for term in model.terms} | groups_of(model.features)
    alike = [own for own in known if _plainly(own) == _plainly(name)]
    return known.get(alike[0] if len(alike) == 1 else name, [name])


def _plainly(name: str) -> list[str]:
    text = re.sub(r"[\s`]|\bnp\.", "", name).replace("^", "**")
    return sorted(re.sub(r"^(C|factor)\(([^,]+).*\)$", r"\2", part) for part in text.split(":"))


def text_columns(model: TableModel) -> dict[str, Categorical]:
    """Each as it is coded with a reference level, if it anywhere is."""
    factors = [f for f in factors_of(model.features) if isinstance(f, Categorical)]
    return {factor.name: factor for factor in sorted(factors, key=lambda f: f.reference)}


def column_tests(model: TableModel, fit: Fit, robust: Robust) -> dict[str, JointTest]:
    """Of the variables and interactions that have several terms, or levels."""
    if not fit.variances.can_test:
        return {}
    return {name: fit.test(own, robust) for name, own in groups_of(model.features).items()}


def columns_grid(model: TableModel, tests: dict[str, JointTest]) -> Iterator[Grid]:
    """A line for each: the test of its terms together, and its reference level."""
    references = {name: f for name, f in text_columns(model).items() if f.reference}
    lines = {name: dict[str, str]() for name in [*tests, *references]}
    for name, test in tests.items():
        lines[name] |= {"together": test.describe(), "p": p_value(test.p)}
    for name, factor in references.items():
        lines[name] |= {"reference level": factor.levels[0], "its rows": f"{factor.counts[0]:,}"}
    header = list(dict.fromkeys(key for line in lines.values() for key in line))
    if header:
        rows = [[name, *(line.get(key, "") for key in header)] for name, line in lines.items()]
        yield Grid(["", *header], rows)


def criteria(fit: Fit) -> str:
    named = {"log likelihood": fit.log_likelihood, "AIC": fit.aic, "BIC": fit.bic}
    return "   ".join(
        f"{name} {value:.3f}" for name, value in named.items() if math.isfinite(value)
    )


def subject(model: TableModel) -> str:
    what = (
        f"formula {' '.join(model.formula.split())}" if model.formula else f"target {model.target}"
    )
    return what + f"   weights {model.weights}" * bool(model.weights)


def seen_once(model: TableModel) -> list[str]:
    return [
        f"{name}={level}"
        for name, factor in text_columns(model).items()
        for level, rows in zip(factor.levels, factor.counts, strict=True)
        if rows == 1
    ]


def notes_on_model(model: TableModel) -> Iterator[str]:
    if rare := seen_once(model):
        yield f"Levels seen only once, whose effects rest on that row: {listed(rare, MAX_RARE)}."
    if (own := inside(model.outcome)) != model.outcome:
        kind = "quantile" if isinstance(model.cost, Quantile) else "median, not a mean"
        yield (
            f"The coefficients and statistics are of {model.target}. Predictions are turned back "
            f"to {written(own)}, where each is a {kind}."
        )
