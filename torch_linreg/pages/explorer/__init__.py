"""The explorer shows one feature of a table at a time, with the descent running in the page.

This module prepares the data for the scripts beside it.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...errors import InputError
from ...fitting.fit import fit
from ...support.tensors import Floats
from ...tables.encode.design import Design, encoded_whole
from ...tables.encode.features import Categorical, Feature, Numeric
from .. import assemble_page, read_asset

MAX_POINTS = 600  # drawn for each feature
AT_EACH_END = 8  # of those, how many are the lowest and the highest of x and of y
MAX_FEATURES = 60
MAX_POOL = 400_000  # numbers, in the rows that minibatches are drawn from
MAX_SIZE = 1e50  # the page squares gradients, in float64
SCRIPTS = (
    *("numbers", "stops", "line", "shuffle", "descent", "run", "advice"),  # which draw nothing
    *("charts", "surface", "readouts", "lessons"),
)
HOUSES_CREDIT = (
    "The eight houses are from Bharathi Kannan's “A Visual Intro to Linear Regression Math”. "
    "Area is in 1000 m² and price in $10,000."
)


def explorer_page(design: Design, fill: bool, credit: str = "") -> str:
    """Return the page. The design keeps rows with gaps: without `fill`, each line skips its own."""
    tally = design.tally if fill else replace(design.tally, filled=Counter())
    notices = [*design.column_notices, *tally.notices]
    features = [_standalone(feature, fill) for feature in design.features]
    terms = [term for feature in features for term in feature.terms]
    X, y, _ = encoded_whole(replace(design, features=features, terms=terms))
    lows = np.nanmin(X, axis=0)
    highs = np.nanmax(X, axis=0)
    if max(highs.max(), -lows.min(), np.abs(y).max()) > MAX_SIZE:
        raise InputError(f"The explorer takes numbers up to {MAX_SIZE:g}. Use larger units.")
    varying = {terms[at]: X[:, at] for at in np.flatnonzero(lows < highs)}
    if not varying:
        raise InputError("No feature varies, so there is no line to learn. Add rows or columns.")
    if len(varying) > MAX_FEATURES:
        notices += [f"Of {len(varying):,} features, the {MAX_FEATURES} most informative are here."]

    names = sorted(varying, key=lambda name: -_correlation(varying[name], y))[:MAX_FEATURES]
    dates = {column.name for column in design.inputs if column.kind == "date"}
    pool = np.sort(_at_random(MAX_POOL // (len(names) + 1), len(y)))
    data = {
        "target": design.target.name,
        "rows": len(y),
        "pool": y[pool].tolist(),
        "features": [
            {"name": name, "isDate": name in dates, **_feature_data(varying[name], y, pool)}
            for name in names
        ],
        "notices": notices,
        "credit": credit,
    }
    title = f"Watch a line learn: {design.target.name}"
    body = read_asset("explorer/explorer.html")
    return assemble_page(title, body, data, "explorer", SCRIPTS)


def _standalone(feature: Feature, fill: bool) -> Feature:
    """Recode a feature to stand alone. No level need be the reference, unless there are two.

    The lines of those two would be mirror images.
    """
    if isinstance(feature, Categorical):
        return replace(feature, reference=len(feature.levels) == 2)
    if isinstance(feature, Numeric) and not fill:
        return replace(feature, fill=None, indicator=False)
    return feature


def _known(x: Floats, y: Floats) -> tuple[Floats, Floats]:
    x = x.copy()  # a column of a mapped file is slow to read twice
    known = ~np.isnan(x)
    return x[known], y[known]


def _correlation(x: Floats, y: Floats) -> float:
    """Return the size of the correlation, shrunk by the share of rows that lack x."""
    own, target = _known(x, y)
    covariance = np.mean((own - own.mean()) / own.std() * (target - target.mean()))
    return float(abs(covariance) / (target.std() or 1) * (len(own) / len(x)) ** 0.5)


def _feature_data(column: Floats, target: Floats, pool: NDArray[np.intp]) -> dict[str, Any]:
    """Return a feature's data. Its moments and best line give any line's cost over all its rows."""
    x, y = _known(column, target)
    best = fit(x, y, device="cpu")
    drawn = _rows_to_draw(x, y)
    least = 0.0 if best.is_exact else best.history.final_cost
    return {
        "rows": len(x),
        "mean": x.mean(),
        "variance": x.var(),
        "targetMean": y.mean(),
        "targetVariance": y.var(),
        "w": best.coef[0],
        "cost": least,
        "r2": max(1 - 2 * least / y.var(), 0) if y.var() else 0,
        "x": x[drawn].tolist(),
        "y": y[drawn].tolist(),
        "pool": [None if math.isnan(value) else value for value in column[pool].tolist()],
    }


def _rows_to_draw(x: Floats, y: Floats) -> list[int]:
    """Choose the rows to draw: the extremes, which take in a rare level, and others at random."""
    count = min(AT_EACH_END, len(x))
    ends = [values.argpartition(count - 1)[:count].copy() for values in (x, -x, y, -y)]
    rows = np.concatenate([*ends, _at_random(MAX_POINTS, len(x))])
    return list(dict.fromkeys(rows.tolist()))[:MAX_POINTS]


def _at_random(most: int, rows: int) -> NDArray[np.intp]:
    return np.random.default_rng(0).choice(rows, min(most, rows), replace=False)
