"""Run plain gradient descent on a table, and measure how far it ends from the minimum."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ..fitting.result import Line
from ..model import LinearModel
from ..stats.squares import OfSquares
from ..support.tensors import to_numpy
from ..training.train import train
from .checking.holdout import holdout_error
from .encode.design import Design
from .encode.matrix import encoded_batches, encoded_whole
from .result import TableFit

TOLERANCE = 1e-6


def run_literally(design: Design, exact: TableFit, **settings: Any) -> TableFit:
    """Train from zeros on the columns as they are, with the settings of `train`."""
    X, y, _ = encoded_whole(design)
    model = LinearModel(X.shape[1], bias=design.recipe.intercept)
    settings |= {"seed": design.recipe.seed, "device": exact.fit.device, "group": design.group}
    history = train(model, X, y, **settings)
    intercept = 0.0 if model.bias is None else model.bias.item()
    coef = to_numpy(model.weight)
    minimum = exact.fit
    best = exact.fit.line
    line = Line(best.centre, intercept + coef @ best.centre, coef)

    # Both the predictions and each determined coefficient's effect must match the minimum's.
    effects = (coef[0] - minimum.coef) * minimum.variances.spreads
    worst = np.abs(effects[~np.isin(design.terms, minimum.dependent)]).max(initial=0)
    gaps = (np.abs(line.predict(X) - best.predict(X)).max() for X, _, _ in encoded_batches(design))
    spread = cast(OfSquares, minimum.variances).target_sd.item() or abs(best.level[0])
    converged = bool(max(worst, design.splits.total(gaps, max)) <= TOLERANCE * spread)

    trained = replace(exact.model, intercept=intercept, line=line)
    if converged:
        minimum = minimum.reached_at(line, np.array([intercept]))
    else:
        trained = replace(trained, uncertainty=None, obstacle="the fit has not converged")
    ended = replace(
        exact, model=trained, fit=minimum, history=history, converged=converged, literal=True
    )
    return replace(ended, holdout=holdout_error(design, trained, minimum)).summarised()
