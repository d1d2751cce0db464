"""What `fit` returns."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ..costs import Logistic, RowCost
from ..errors import InputError, plain_memory_errors
from ..model import LinearModel
from ..rows.units import LONG_INTEGERS
from ..solver.targets import Target
from ..solver.tuning.path import Path
from ..stats.dependencies import Rounding
from ..stats.intervals import BY_TERM, CoefficientTable
from ..stats.joint import JointTest
from ..stats.variances import Robust, Variances
from ..support.devices import Device, autograd_on, choose_device
from ..support.tensors import (
    Array,
    Floats,
    as_tensor,
    column_names,
    column_precision,
    require_aligned,
    require_finite,
    select_columns,
    to_floats,
    to_numpy,
)
from ..support.text import unknown_column
from .classes import classes_of, likeliest
from .notes import notes_on, notes_on_errors, on_weights
from .penalties import Penalties
from .summary import Summary, grids_of, status_line

PREDICT_BATCH = 2**20  # numbers


@dataclass(frozen=True)
class Line:
    """h(x) = level + coef·(x − centre), which unlike w·x + b loses nothing to large offsets."""

    centre: Floats  # (d,)
    level: Floats  # (k,)
    coef: Floats  # (k, d)

    def predict(self, X: Floats) -> Floats:
        return self.at(self.centred(X))

    def at(self, centred: Floats) -> Floats:
        return centred @ self.coef.T + self.level

    def centred(self, X: NDArray[Any]) -> Floats:
        last_bits = np.where(abs(X) > 2**53, X & 0x7FF, 0) if X.dtype.kind in "iu" else None
        if last_bits is None:
            return np.asarray(X - self.centre)
        return np.asarray((X - last_bits) - self.centre + last_bits)  # float64 would round them off


def expected(h: Floats, cost: RowCost | None) -> Floats:
    return cost.expected(torch.from_numpy(h)).numpy() if cost else h


class Fit:
    """The answer, the evidence for it, and statistics that are computed when first read.

    Numbers are NumPy float64. For a flat y, `coef` is (d,) and `intercept` a float; for y with k
    columns they are (k, d) and (k,), and every statistic gains that first axis too.
    """

    _is_a_plain_run = False  # whose table shows where it ended, even for undetermined terms

    def __init__(
        self,
        variances: Variances,
        cost: RowCost | None,
        penalties: Penalties,
        targets: list[Target],
        labels: Array | None,
    ) -> None:
        solution = variances.sums.solution
        rows = variances.sums.rows
        units = solution.units
        first = int(solution.units.intercept)
        weight = solution.weight
        bias = solution.bias
        level = units.y_shift + units.y_scale * solution.theta.high[:, :first].sum(axis=1)
        self.line = Line(units.shift, level, weight)
        self._bias = bias

        self.cost = cost
        self.penalties = penalties  # the cost is None if it was the user's own
        self.classes = classes_of(cost, targets, labels, rows.schema.targets)
        self.targets = rows.schema.targets
        self.has_intercept = units.intercept
        if self.classes is not None and not isinstance(cost, Logistic):
            self.targets = list(map(str, self.classes))
        self._apart = bool(self.targets) and len(penalties.l1) == len(weight)  # a penalty for each
        self.l1, self.l2 = self._by_penalty(penalties.l1), self._by_penalty(penalties.l2)
        self.names = rows.schema.names or [f"x{j}" for j in range(weight.shape[1])]
        self.coef, self.intercept = self._shaped(weight), self._shaped(bias)
        self.history = solution.history
        self.evidence = solution.evidence
        self.device = rows.device
        self.converged = self.evidence.status == "converged"
        self.steps = len(self.history)
        self.variances = variances
        self.rows_used = rows.count
        self.rank = self.variances.rank
        self.weights_are = variances.weighting.meaning  # None if there are no weights
        self.degrees_of_freedom = self.variances.degrees_of_freedom
        self._match_by_name = rows.schema.names is not None
        self._given = rows.schema.dtype, rows.schema.home

    def reached_at(self, line: Line, bias: Floats) -> "Fit":
        """The same minimum as another run found it. With dependent columns there are many."""
        other = copy(self)
        vars(other).pop("model", None)
        other.line = line
        other._bias = bias
        other._is_a_plain_run = True
        other.coef = self._shaped(line.coef)
        other.intercept = self._shaped(bias)
        return other

    @cached_property
    def model(self) -> LinearModel:
        """In float64, on the device of the fit."""
        return self.layer(torch.float64, self.device)

    @property
    def path(self) -> Path | None:
        """The penalties that cross-validation tried, with their errors and coefficients."""
        if (path := self.penalties.path) is None:
            return None
        arrays = {name: value for name, value in vars(path).items() if np.ndim(value)}
        return replace(path, **{name: self._by_penalty(value) for name, value in arrays.items()})

    @property
    def measures(self) -> dict[str, Any]:
        """How well it fits its own rows, in the terms that suit the cost."""
        found = self.variances.measures
        return {name: self._by_penalty(values) for name, values in found.items()}

    @property
    def dependent(self) -> list[str]:
        """Columns that are constant or a combination of others, and so have no single answer."""
        return [self.names[j] for j in self.variances.dependent[self.has_intercept :].nonzero()[0]]

    @property
    def r2(self) -> Any:
        """The share of the target's variance explained; of its mean square without an intercept.

        For another cost it is the share of the best constant's error that the features remove.
        """
        return self._by_penalty(self.variances.r2)

    @property
    def adjusted_r2(self) -> Any:
        return self._shaped(self.variances.adjusted_r2)

    @property
    def residual_sd(self) -> Any:
        """√(Σ v r² / degrees of freedom): that of a row of weight 1."""
        return self._shaped(self.variances.residual_sd)

    @property
    def stderr(self) -> Any:
        return self._shaped(self.variances.errors(self.variances.chosen)[:, self.has_intercept :])

    @property
    def intercept_stderr(self) -> Any:
        first = self.variances.errors(self.variances.chosen)[:, 0]
        return self._shaped(first * (1 if self.has_intercept else np.nan))

    @property
    def log_likelihood(self) -> Any:
        return self._by_penalty(self.variances.log_likelihood)

    @property
    def aic(self) -> Any:
        return self._by_penalty(self.variances.aic)

    @property
    def bic(self) -> Any:
        return self._by_penalty(self.variances.bic)

    @property
    def leverage(self) -> Any:
        """Of each row used, in their order."""
        return self._by_penalty(self._influence[:, 0])

    @property
    def cooks_distance(self) -> Any:
        return self._by_penalty(self._influence[:, 1])

    @property
    def durbin_watson(self) -> Any:
        rows = self.variances.sums.rows
        each = self.variances.of_each_target()
        return self._by_penalty(np.array([r.durbin_watson(rows) if r else np.nan for r in each]))

    @property
    @plain_memory_errors()
    def _influence(self) -> Floats:
        rows = self.variances.sums.rows
        each = self.variances.of_each_target()
        return np.array([r.of_all(rows) if r else np.full((2, rows.count), np.nan) for r in each])

    @property
    def condition_number(self) -> float:
        return self.variances.condition_number

    @property
    def vif(self) -> Floats:
        """How many times each coefficient's variance is inflated by the other columns."""
        return self.variances.vif.copy()

    @property
    def notes(self) -> list[str]:
        """What to know before reading the numbers, including why any of them is NaN."""
        return notes_on(self.variances, self.dependent, self.targets)

    @autograd_on()
    def layer(self, dtype: torch.dtype | None = None, device: Device | None = None) -> LinearModel:
        """A copy of the model for use in a network: by default in X's type, and on X's device.

        Its bias makes up for the rounding of its weights, at the mean row.
        """
        given, home = self._given
        dtype = dtype or (given if given.is_floating_point else torch.get_default_dtype())
        if not getattr(dtype, "is_floating_point", False):
            raise InputError(f"A layer cannot be {dtype}. Give a type such as torch.float32.")
        coef = torch.from_numpy(self.line.coef)
        centre = torch.from_numpy(self.line.centre)
        weight = coef.to(dtype, copy=True)
        bias = torch.from_numpy(self._bias) + (coef - weight.double()) @ centre
        if not (weight.isfinite().all() and bias.to(dtype).isfinite().all()):
            raise InputError(f"The coefficients are too large for {dtype}. Give a wider dtype.")
        place = choose_device(home if device is None else device, home, worth_a_gpu=False)
        model = LinearModel(weight.shape[1], len(weight), bias=False)
        model.weight = nn.Parameter(weight.to(place))
        model.bias = nn.Parameter(bias.to(dtype).to(place)) if self.has_intercept else None
        return model

    @plain_memory_errors()
    def inference(self, level: float = 0.95, robust: Robust = None) -> CoefficientTable:
        """Standard errors, t and p values, confidence intervals and the F test."""
        return self._shaped_table(self._table(level, robust))

    @plain_memory_errors()
    def covariance(self, robust: Robust = None) -> Any:
        """Between the terms, the intercept first. Under softmax, of each class but the first."""
        return self._by_penalty(self.variances.covariance(self.variances.kind(robust)))

    @plain_memory_errors()
    def test(self, terms: str | Sequence[str], robust: Robust = None) -> Any:
        """A JointTest that these coefficients are all zero, or a list with one for each target."""
        places = {term: at for at, term in enumerate(self._terms)}
        names = [terms] if isinstance(terms, str) else list(map(str, terms))
        if unknown := [name for name in names if name not in places]:
            raise unknown_column(unknown[0], self._terms, "The fit")
        chosen = np.array(sorted({places[name] for name in names}), dtype=np.intp)
        kind = self.variances.kind(robust)
        found: list[JointTest] = self.variances.joint_tests(chosen, self._estimate, kind)
        return found if self._apart else found[0]

    @plain_memory_errors()
    def predict(self, X: Array) -> Floats:
        """h, or what the cost makes of it: probabilities or rates.

        NaN for a row that breaks a dependency among the columns, since any value would fit. If the
        fit and X both have named columns, they are matched by name.
        """
        parts = []
        batches, rounding = self._new_rows(X)
        for centred in batches:
            prediction = self.line.at(centred)
            prediction[self.variances.dependencies.withheld(centred, rounding)] = np.nan
            parts.append(prediction)
        return self._by_row(expected(np.concatenate(parts), self.cost))

    def classify(self, X: Array) -> NDArray[Any]:
        """The likeliest of `classes` for each row."""
        if self.classes is None:
            raise InputError("Only the logistic and softmax costs have classes. Use predict.")
        probabilities = self.predict(X)
        if np.isnan(probabilities).any():
            raise InputError(
                "Some rows break a dependency among the fitted columns, so any class would fit. "
                "Leave out those for which predict gives NaN, or give a small l2."
            )
        found = self.classes[likeliest(probabilities.reshape(len(probabilities), -1), self.cost)]
        return found if self._apart else found[:, 0]

    @plain_memory_errors()
    def prediction_interval(
        self, X: Array, level: float = 0.95, weights: Array | None = None
    ) -> tuple[Floats, Floats]:
        """Bounds on the target of each new row, which has the mean weight unless given its own."""
        uncertainty = self.variances.uncertainty
        if uncertainty is None:
            raise InputError(
                f"There are no intervals: {self.variances.why_no_intervals}. Use predict."
            )
        if weights is not None and self.weights_are in ("counts", "sampling"):
            raise InputError(
                f"The fit's weights are {self.weights_are}, which say nothing of how much a new "
                "row varies. Leave out weights."
            )
        require_aligned({"X": X, "weights": weights})
        batches, rounding = self._new_rows(X)
        centred = np.concatenate(list(batches))
        own = None if weights is None else to_floats(as_tensor(weights, "weights")).ravel()
        if own is not None and (len(own) not in (1, len(centred)) or not (own > 0).all()):
            raise InputError(f"weights must be {len(centred)} positive numbers, one per new row.")
        middle = self.line.at(centred)
        margin = uncertainty.half_width(centred, level, own)
        margin[self.variances.dependencies.broken(centred, rounding)] = np.nan
        return self._by_row(middle - margin), self._by_row(middle + margin)

    @plain_memory_errors()
    def summary(self, level: float = 0.95, robust: Robust = None) -> Summary:
        table = self._table(level, robust)
        kind = self.variances.kind(robust)
        notes = (
            on_weights(self.variances) + self.notes + notes_on_errors(self.variances, kind, table)
        )
        grids = list(
            grids_of(table, self.variances, self.targets or [""], level, kind, self.penalties)
        )
        outcome = "Converged" if self.converged else f"Not converged ({self.evidence.status})"
        status = status_line(outcome, self.steps, self.device, self.rows_used)
        return Summary(grids, status, notes, self._shaped_table(table))

    def _shaped_table(self, table: CoefficientTable) -> CoefficientTable:
        arrays = {name: self._shaped(getattr(table, name)) for name in (*BY_TERM, "f", "f_p")}
        return replace(table, **arrays, targets=self.targets)

    def _table(self, level: float, robust: Robust) -> CoefficientTable:
        variances = self.variances
        table = variances.table(self._terms, self._estimate, variances.kind(robust), level)
        if self._is_a_plain_run or not len(variances.dependencies.columns):
            return table
        return replace(table, estimate=np.where(variances.undetermined, np.nan, table.estimate))

    @property
    def _terms(self) -> list[str]:
        return ["(intercept)"] * self.has_intercept + self.names

    @property
    def _estimate(self) -> Floats:
        return np.asarray(np.c_[self._bias, self.line.coef][:, 1 - self.has_intercept :])

    def _new_rows(self, X: Array) -> tuple[Iterator[Floats], Rounding]:
        """Give batches of the centred rows, and how their type has rounded them."""
        if self._match_by_name:
            X = select_columns(X, self.names)
        features = as_tensor(X, "X").detach()
        if features.ndim < 2:
            features = features.reshape((-1, 1) if len(self.names) == 1 else (1, -1))
        if features.shape[1:] != (len(self.names),):
            raise InputError(
                f"The fit has {len(self.names)} columns but X has shape {tuple(features.shape)}. "
                "Pass the columns it was fitted on."
            )
        require_finite(features, "X", column_names(X))
        convert = to_numpy if features.dtype in LONG_INTEGERS else to_floats
        batches = features.split(max(PREDICT_BATCH // max(len(self.names), 1), 4096))
        centred = (self.line.centred(convert(batch)) for batch in batches)
        return centred, Rounding(column_precision(X, features), self.line.centre)

    def _shaped(self, per_target: Floats) -> Any:
        return _all_or_first(per_target, bool(self.targets))

    def _by_penalty(self, values: Floats) -> Any:
        """The same for what the classes of softmax have in common."""
        return _all_or_first(values, self._apart)

    def _by_row(self, values: Floats) -> Floats:
        return values if self.targets else values[:, 0]

    def __repr__(self) -> str:
        status = f"{self.evidence.status} after {self.steps} steps"
        return f"Fit(coef={self.coef}, intercept={self.intercept}, {status})"

    def __str__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def _all_or_first(values: Floats, several: bool) -> Any:
    if several:
        return values.copy()
    return values[0].copy() if values.ndim > 1 else float(values[0])
