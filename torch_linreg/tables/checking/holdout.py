"""How well a model does on the rows that were kept out of its fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import numpy as np
import torch

from ...costs import Softmax, squares
from ...fitting.result import Fit
from ...solver.targets import as_given
from ...stats.any_cost import OfAnyCost
from ...stats.measures import compared
from ...support.merging import added_by_key
from ...support.options import option
from ...support.tensors import Floats
from ..encode.design import Design
from ..encode.matrix import encoded_batches
from ..formula.expressions import inside, undone
from ..model import TableModel

LEVEL = 0.95  # of the intervals whose coverage is counted


@dataclass(frozen=True)
class Holdout:
    rows: int
    rmse: float  # NaN for classes, and for a user's cost, whose h may not be in y's units
    baseline_rmse: float  # of predicting the training rows' mean
    unpredicted: int  # further held-out rows, which break a dependency or have an unseen class
    measures: dict[str, float]  # those that suit a cost other than squares
    baselines: dict[str, float]  # the same, of the best constant for the training rows
    coverage: float  # the share of rows inside their 95% interval, or NaN if there are none
    chosen: str  # how, in words

    def __str__(self) -> str:
        rmse = (
            f"the root mean squared error is {self.rmse:.6g}, against {self.baseline_rmse:.6g} for "
            "predicting the mean"
        )
        scores = [rmse] * math.isfinite(self.rmse) + list(map(self._compared, self.measures))
        if math.isfinite(self.coverage):
            scores.append(f"the {LEVEL:.0%} intervals cover {self.coverage:.1%} of them")
        scored = f"On {self.rows:,} held-out rows ({self.chosen}) {'; '.join(scores)}."
        rest = (
            "Held-out rows that break a dependency or have an unseen class, and so are not scored"
        )
        unscored = [f"{rest}: {self.unpredicted:,}."] * bool(self.unpredicted)
        return " ".join([scored] * bool(self.rows) + unscored)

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
        if model.uncertainty:
            own = weights if model.weights else None
            margin = model.uncertainty.half_width(centred[scored], LEVEL, own)
            found["covered"] = np.sum(np.abs(y[:, None] - h) <= margin)
        if model.cost == squares and inside(model.outcome) != model.outcome:
            found["as fitted"] = weights @ np.square(y[:, None] - h)
        if constant is None or not len(y):
            return found
        target = y.astype(np.int64) if isinstance(cost, Softmax) else y[:, None]
        tensors = map(torch.from_numpy, (h, target, weights[:, None]))
        return found | compared(cost, constant, *tensors)

    totals = design.splits.total(starmap(sums, encoded_batches(design, True)), added_by_key)
    rows, weight = totals.pop("rows")
    covered = totals.pop("covered", math.nan) / (rows or math.nan)
    means = {name: (pair / (weight or np.nan)).tolist() for name, pair in totals.items()}
    predicts_y = model.cost is not None and not isinstance(cost, Softmax)
    rmse, baseline = np.sqrt(means.pop("squares")) * (1 if predicts_y else np.nan)
    if as_fitted := means.pop("as fitted", None):
        means[f"root mean squared error of {model.target}"] = as_fitted[0] ** 0.5, math.nan
    return Holdout(
        rows=int(rows),
        rmse=float(rmse),
        baseline_rmse=float(baseline),
        unpredicted=tally.held_out - int(rows),
        measures={name: own for name, (own, _) in means.items()},
        baselines={name: base for name, (_, base) in means.items()},
        coverage=float(covered),
        chosen=_how_chosen(design),
    )


def _how_chosen(design: Design) -> str:
    selection, first = design.splits.selection, design.splits.first_held_out
    if (by := selection.roles.holdout_by) is None:
        return "at random"
    if selection.holds_out_groups:
        return f"whole groups of {by!r}"
    if selection.styles[by].kind == "date":
        moment = np.datetime64(round(first * 86_400), "s")
        return f"{by!r} from {str(moment).removesuffix('T00:00:00')} on"
    return f"{by!r} from {first:.15g} on"


def on_a_random_holdout(design: Design, dependent: bool) -> Iterator[str]:
    """Its rows have neighbours in the fit, as new rows will not."""
    roles, profiles = design.splits.selection.roles, design.splits.columns.profiles
    if not design.recipe.holdout or roles.holdout_by:
        return
    dates = [name for name, found in profiles.items() if name and found.kind == "date"]
    if dates or roles.clusters or dependent or design.recipe.hac:
        cause = "dates" if dates else "dependent rows"
        by = option("holdout_by", next(iter(dates + roles.clusters), None))
        yield (
            f"The table has {cause}, so a random holdout may flatter the model: each of its rows "
            f"has neighbours in the fit. Give {by} to test on the latest rows or on whole groups."
        )


def places_of(design: Design, model: TableModel, y: Floats) -> Floats:
    """Of each row's class among the model's. NaN for one that no training row had."""
    places = {name: float(at) for at, name in enumerate(model.classes or ())}
    values, at = np.unique(y, return_inverse=True)
    names = (design.labels[int(v)] if design.labels else f"{v:.17g}" for v in values)
    return np.array([places.get(name, np.nan) for name in names])[at]
