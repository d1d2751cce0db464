"""Measure how well a model does on the rows that were kept out of its fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch

from ...fitting.result import Fit
from ...stats.convex import ConvexStatistics
from ...support.parallel import added_by_key
from ...support.tensors import Floats
from ...support.text import prints_anywhere
from ..encode.design import Design, encoded_chunks
from ..encode.splits import ValueBatch
from ..formula.expressions import back_transform, untransformed
from ..model import TableModel

RMSE = "root mean squared error"
LEVEL = 0.95  # of the intervals whose coverage is counted


@prints_anywhere
@dataclass(frozen=True)
class Holdout:
    """These are a model's scores on the held-out rows, beside those of the best constant."""

    rows: int
    rmse: float  # NaN for classes, and for a user's cost, whose h may not be in y's units
    baseline_rmse: float  # of predicting the training rows' mean
    unpredicted: int  # further held-out rows, which break a dependency or have an unseen class
    unseen: int  # of the scored rows, those with a level that the fit never saw
    measures: dict[str, float]  # those that suit a cost other than squares
    baselines: dict[str, float]  # the same, of the best constant for the training rows
    coverage: float  # of the rows that have a 95% interval, the share inside it; or NaN
    chosen: str  # how, in words

    def __str__(self) -> str:
        return self.describe()

    def describe(self) -> str:
        if not self.rows:
            return " ".join(self.caveats)
        scores = []
        if math.isfinite(self.rmse):
            scores.append(
                f"the root mean squared error is {self.rmse:.6g}, against "
                f"{self.baseline_rmse:.6g} for predicting the mean"
            )
        scores += map(self._compared, self.measures)
        if math.isfinite(self.coverage):
            which = "those that have one" if self.unseen else "them"
            scores.append(f"the {LEVEL:.0%} intervals cover {self.coverage:.1%} of {which}")
        scored = f"On {self.rows:,} held-out rows ({self.chosen}) {'; '.join(scores)}."
        return " ".join([scored, *self.caveats])

    @property
    def caveats(self) -> list[str]:
        caveats = []
        if self.unseen:
            caveats.append(
                f"Of those, {self.unseen:,} have a level that the fit never saw, and get the mean "
                "of the known levels' effects."
            )
        if self.unpredicted:
            caveats.append(
                "Held-out rows that break a dependency or have an unseen class, and so are not "
                f"scored: {self.unpredicted:,}."
            )
        return caveats

    def _compared(self, name: str) -> str:
        own = self.measures[name]
        baseline = self.baselines[name]
        is_a_score = name in (next(iter(self.measures)), "accuracy") and math.isfinite(baseline)
        against = f", against {baseline:.6g} with no features" if is_a_score else ""
        return f"the {name} is {own:.6g}{against}"


def holdout_error(design: Design, model: TableModel, fit: Fit) -> Holdout | None:
    """Score the held-out rows, if there are any."""
    return _score(design, model, fit, held_out=True) if design.tally.held_out else None


def fitted_error(design: Design, model: TableModel, fit: Fit) -> Holdout:
    """Score the fitted rows by the same measures, for comparison."""
    return _score(design, replace(model, uncertainty=None), fit, held_out=False)


def scorable_rows(
    design: Design, model: TableModel, held_out: bool
) -> Iterator[tuple[Floats, ValueBatch]]:
    """Yield the held-out or fitted rows that can be scored. Under softmax y is a class index."""
    for split in design.splits:
        for X, part in encoded_chunks(design, split.held_out if held_out else split.training):
            if model.is_softmax:
                part = part._replace(y=_class_indices(design, model, part.y))
            kept = ~model.predictor(X).is_withheld & ~np.isnan(part.y)
            if kept.any():
                yield X[kept], part.where(kept)


def _score(design: Design, model: TableModel, fit: Fit, held_out: bool) -> Holdout:
    nothing = np.zeros(4), {RMSE: np.zeros(2)}
    sums = (_sums(design, model, fit, *each) for each in scorable_rows(design, model, held_out))
    counts, totals = design.splits.total(
        chain([nothing], sums), lambda a, b: (a[0] + b[0], added_by_key(a[1], b[1]))
    )
    rows, weight, covered, unseen = counts.tolist()
    means = {name: pair / (weight or np.nan) for name, pair in totals.items()}
    means |= {name: np.sqrt(pair) for name, pair in means.items() if name.startswith(RMSE)}
    if model.weights_are == "sampling":
        means.pop("dispersion", None)
    if "dispersion" in means:  # Pearson's χ² over its degrees of freedom, as in the summary
        means["dispersion"] *= weight / rows if model.weights_are == "precision" else 1
        if not held_out:
            means["dispersion"][0] = fit.measures["dispersion"]
    predicts_y = model.cost is not None and not model.is_softmax
    rmse, baseline = means.pop(RMSE) * (1 if predicts_y else np.nan)
    return Holdout(
        rows=int(rows),
        rmse=float(rmse),
        baseline_rmse=float(baseline),
        unpredicted=(design.tally.held_out if held_out else design.tally.used) - int(rows),
        unseen=int(unseen),
        measures={name: float(own) for name, (own, _) in means.items()},
        baselines={name: float(base) for name, (_, base) in means.items()},
        coverage=covered / (rows - unseen or math.nan),
        chosen=_how_chosen(design) if held_out else "those fitted",
    )


def _sums(
    design: Design, model: TableModel, fit: Fit, X: Floats, part: ValueBatch
) -> tuple[Floats, dict[str, Floats]]:
    """Return counts of the rows scored, and each measure's total for the model and the constant."""
    centred, h, *_ = model.predictor(X)
    y = part.y[:, None]
    weights = part.weights

    unseen = model.has_unseen_level(part.labels)
    covered = math.nan
    if model.uncertainty:
        margin = model.uncertainty.half_width(
            centred, LEVEL, weights if model.precision_column else None
        )
        covered = float(np.sum((np.abs(y - h) <= margin)[:, 0] & ~unseen))
    counts = np.array([len(y), weights.sum(), covered, unseen.sum()])

    actual = back_transform(model.outcome, y)
    mean = design.tally.target_sum / design.tally.weight
    totals = {RMSE: weights @ np.c_[model.expected(h)[:, :1] - actual, mean - actual] ** 2}
    if model.family.is_quadratic and untransformed(model.outcome) != model.outcome:
        totals[f"{RMSE} of {model.target}"] = np.append(weights @ (y - h) ** 2, np.nan)
    statistics = fit.statistics
    if isinstance(statistics, ConvexStatistics):
        shift = statistics.targets[0].shift
        target = y[:, 0].astype(np.int64) if model.is_softmax else y - shift
        tensors = map(torch.from_numpy, (h - shift, target, weights[:, None].copy()))
        totals |= statistics.compared(0, *tensors)
    return counts, totals


def _how_chosen(design: Design) -> str:
    selection = design.splits.selection
    first = design.splits.first_held_out
    by = selection.roles.holdout_by
    if by is None:
        return "at random"
    if selection.holds_out_groups:
        return f"whole groups of {by!r}"
    if selection.styles[by].kind == "date":
        moment = np.datetime64(round(first * 86_400), "s")
        return f"{by!r} from {str(moment).removesuffix('T00:00:00')} on"
    if origin := design.splits.origins[by]:
        return f"{by!r} from {origin + round(first)} on"
    return f"{by!r} from {first:.15g} on"


def _class_indices(design: Design, model: TableModel, y: Floats) -> Floats:
    """Return the index of each row's class in the model, or NaN if no training row had it."""
    places = {name: float(at) for at, name in enumerate(model.classes or ())}
    values, at = np.unique(y, return_inverse=True)
    names = (design.labels[int(v)] if design.labels else f"{v:.17g}" for v in values)
    return np.array([places.get(name, np.nan) for name in names])[at]
