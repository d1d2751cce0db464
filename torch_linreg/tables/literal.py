"""Run plain gradient descent on a table, and measure how far it ends from the minimum."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..fitting.line import Line
from ..history import History
from ..model import LinearModel
from ..support.tensors import to_numpy
from ..training.train import train
from .encode.design import Design
from .fitting import TableFit, holdout_error

TOLERANCE = 1e-6


@dataclass(frozen=True)
class LiteralRun:
    result: TableFit  # with the model that the run ended on; `result.fit` is the minimum
    history: History
    converged: bool
    r2: float


def run_literally(design: Design, exact: TableFit, **settings: Any) -> LiteralRun:
    """Train from zeros on the columns as they are, with the settings of `train`."""
    X, y, _ = design.arrays()
    model = LinearModel(X.shape[1], bias=design.recipe.intercept)
    history = train(
        model,
        X,
        y,
        seed=design.recipe.seed,
        device=exact.fit.device,
        group=design.ranks.group,
        **settings,
    )
    intercept, coef = 0.0 if model.bias is None else model.bias.item(), to_numpy(model.weight)
    centre = exact.model.line.centre
    line = Line(centre, intercept + coef @ centre, coef)

    # Both the predictions and each determined coefficient's effect must match the minimum's.
    variances = exact.fit.variances
    spread = float(variances.sums.squares[1].sqrt()) * float(variances.y_scale[0])
    effects = (coef[0] - exact.fit.coef) * np.sqrt(design.variance(centre))
    gaps = np.abs(effects[~np.isin(design.terms, exact.fit.dependent)]).tolist()
    gaps += [np.abs(line.predict(X) - exact.model.line.predict(X)).max() for X, _, _ in design]
    worst = max(design.ranks.gather(max(gaps, default=0.0)))
    converged = bool(worst <= TOLERANCE * (spread or abs(exact.model.line.level[0])))

    trained = replace(exact.model, intercept=intercept, line=line)
    if not converged:
        trained = replace(trained, uncertainty=None, obstacle="the fit has not converged")
    result = replace(exact, model=trained, holdout=holdout_error(design, trained))
    r2 = float(1 - 2 * history.final_cost / spread**2) if spread else np.nan
    return LiteralRun(result, history, converged, r2)
