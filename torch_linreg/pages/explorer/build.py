"""The explorer: one feature of a table at a time, with the descent running in the page."""

from typing import Any

import numpy as np

from ...errors import InputError
from ...fitting.fit import fit
from ...plots import style
from ...support.tensors import Floats
from ...tables.encode.design import Design
from ...tables.encode.matrix import encoded_whole
from ..page import asset, page

MAX_POINTS = 600
MAX_FEATURES = 60
MAX_SIZE = 1e50  # the page squares gradients, in float64
HOUSES_CREDIT = (
    "The eight houses are from Bharathi Kannan's “A Visual Intro to Linear Regression Math”. "
    "Area is in 1000 m² and price in $10,000."
)


def explorer_page(design: Design, credit: str = "") -> str:
    X, y, _ = encoded_whole(design)
    if max(X.max(), -X.min(), np.abs(y).max()) > MAX_SIZE:
        raise InputError(f"The explorer takes numbers up to {MAX_SIZE:g}. Use larger units.")
    shown = np.random.default_rng(0).permutation(len(y))[:MAX_POINTS]
    varying = [(name, x) for name, x in zip(design.terms, X.T, strict=True) if x.min() < x.max()]
    if not varying:
        raise InputError("No feature varies, so there is no line to learn. Add rows or columns.")
    varying.sort(key=lambda feature: -_strength(feature[1], y))

    notices = list(design.notices)
    if len(varying) > MAX_FEATURES:
        notices += [f"Of {len(varying):,} features, the {MAX_FEATURES} most informative are here."]
    data = {
        "target": design.target.name,
        "rows": len(y),
        "mean": y.mean(),
        "variance": y.var(),
        "y": y[shown].tolist(),
        "features": [_feature(name, x, y, shown) for name, x in varying[:MAX_FEATURES]],
        "notices": notices,
        "credit": credit,
        "style": style.FOR_SCRIPTS,
    }
    script = "\n".join(
        map(asset, (f"explorer/{name}.js" for name in ("descent", "charts", "explorer")))
    )
    return page(
        f"Watch a line learn: {data['target']}", asset("explorer/explorer.html"), data, script
    )


def _strength(x: Floats, y: Floats) -> float:
    return float(abs(np.mean((x - x.mean()) / x.std() * (y - y.mean()))))


def _feature(name: str, x: Floats, y: Floats, shown: Any) -> dict[str, Any]:
    """With the target's mean, these five numbers give the cost of any line over all the rows."""
    best = fit(x, y, device="cpu")
    return {
        "name": name,
        "mean": x.mean(),
        "variance": x.var(),
        "w": best.coef[0],
        "b": best.intercept,
        "cost": best.history.final_cost,
        "r2": max(1 - 2 * best.history.final_cost / y.var(), 0) if y.var() else 0,
        "x": x[shown].tolist(),
    }
