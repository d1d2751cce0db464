"""How well a model does on the rows that were kept out of its fit."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import numpy as np
import torch

from ..costs import Softmax
from ..fitting.result import Fit
from ..solver.targets import as_given
from ..stats.any_cost import OfAnyCost
from ..stats.measures import compared
from ..support.merging import added_by_key
from ..support.tensors import Floats
from .encode.design import Design
from .encode.matrix import encoded_batches
from .formula.expressions import undone
from .model import TableModel


@dataclass(frozen=True)
class Holdout:
    rows: int
    rmse: float  # NaN for classes, and for a user's cost, whose h may not be in y's units
    baseline_rmse: float  # of predicting the training rows' mean
    unpredicted: int  # further held-out rows, which break a dependency or have an unseen class
    measures: dict[str, float]  # those that suit a cost other than squares
    baselines: dict[str, float]  # the same, of the best constant for the training rows

    def __str__(self) -> str:
        scores = (
            f"the root mean squared error is {self.rmse:.6g}, against {self.baseline_rmse:.6g} for "
            "predicting the mean"
        )
        if self.measures:
            scores = "; ".join(map(self._compared, self.measures))
        rest = (
            "Held-out rows that break a dependency or have an unseen class, and so are not scored"
        )
        unscored = [f"{rest}: {self.unpredicted:,}."] * bool(self.unpredicted)
        return " ".join([f"On {self.rows:,} held-out rows {scores}."] * bool(self.rows) + unscored)

    def _compared(self, name: str) -> str:
        own, baseline = self.measures[name], self.baselines[name]
        is_a_score = name in (next(iter(self.measures)), "accuracy") and math.isfinite(baseline)
        against = f", against {baseline:.6g} with no features" * is_a_score
        return f"the {name} is {own:.6g}{against}"


def holdout_error(design: Design, model: TableModel, fit: Fit) -> Holdout | None:
    if not (tally := design.tally).held_out:
        return None
    cost = model.cost or partial(as_given, design.cost, True)
    constant = fit.variances.constants[0] if isinstance(fit.variances, OfAnyCost) else None

    def sums(X: Floats, y: Floats, weights: Floats) -> dict[str, Floats]:
        centred = model.line.centred(X)
        y = places_of(design, model, y) if isinstance(cost, Softmax) else y
        scored = ~model.dependencies.withheld(centred) & ~np.isnan(y)
        h, y, weights = model.line.at(centred[scored]), y[scored], weights[scored]
        actual, mean = undone(model.outcome, y), tally.target_sum / tally.weight
        errors = np.c_[model.expected(h)[:, 0] - actual, mean - actual]
        found = {"rows": np.array([len(y), weights.sum()]), "squares": weights @ errors**2}
        if constant is None or not len(y):
            return found
        target = y.astype(np.int64) if isinstance(cost, Softmax) else y[:, None]
        tensors = map(torch.from_numpy, (h, target, weights[:, None]))
        return found | compared(cost, constant, *tensors)

    totals = design.splits.total(starmap(sums, encoded_batches(design, True)), added_by_key)
    rows, weight = totals.pop("rows")
    means = {name: (pair / (weight or np.nan)).tolist() for name, pair in totals.items()}
    predicts_y = model.cost is not None and not isinstance(cost, Softmax)
    rmse, baseline = np.sqrt(means.pop("squares")) * (1 if predicts_y else np.nan)
    own, baselines = ({name: pair[at] for name, pair in means.items()} for at in (0, 1))
    return Holdout(
        int(rows), float(rmse), float(baseline), tally.held_out - int(rows), own, baselines
    )


def places_of(design: Design, model: TableModel, y: Floats) -> Floats:
    """Of each row's class among the model's. NaN for one that no training row had."""
    places = {name: float(at) for at, name in enumerate(model.classes or ())}
    values, at = np.unique(y, return_inverse=True)
    names = (design.labels[int(v)] if design.labels else f"{v:.17g}" for v in values)
    return np.array([places.get(name, np.nan) for name in names])[at]
