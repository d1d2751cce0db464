"""What `fit` returns."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from ..costs import RowCost
from ..errors import InputError, plain_memory_errors
from ..history import History
from ..model import LinearModel
from ..rows.source import Rows
from ..rows.units import LONG_INTEGERS, Schema
from ..solver.problem import Evidence
from ..solver.tuning.path import Path
from ..stats.covariance import CLASSICAL, ErrorKind
from ..stats.intervals import BY_TERM, CoefficientTable
from ..stats.residuals import Residuals
from ..stats.statistics import Robust, Statistics
from ..stats.weights import WeightsAre
from ..support.devices import Device, autograd_on, choose_device
from ..support.tensors import (
    Array,
    Floats,
    as_tensor,
    column_names,
    column_precision,
    in_torch,
    require_aligned,
    require_finite,
    select_columns,
    to_floats,
    to_numpy,
)
from ..support.text import unknown_column
from .predictor import Prediction, Predictor
from .summary import (
    Penalties,
    Summary,
    grids_of,
    note_on_weights,
    notes_on,
    notes_on_errors,
    status_line,
)

PREDICT_BATCH = 2**20  # numbers


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fit has the answer, the evidence for it, and statistics that are found when first read.

    Numbers are NumPy float64. For a flat y, `coef` is (d,) and `intercept` a float; for y with k
    columns they are (k, d) and (k,), and every statistic gains that first axis too.
    """

    predictor: Predictor
    bias: Floats  # (k,), the intercepts, which the predictor's own would round
    statistics: Statistics
    penalties: Penalties
    schema: Schema
    classes: NDArray[Any] | None
    chosen_errors: ErrorKind | None = None  # if not those that the weights call for
    is_minimum_norm: bool = True  # if not, the table shows even the undetermined coefficients

    # The model

    @cached_property
    def coef(self) -> Any:
        return self._by_output(self.predictor.coef)

    @cached_property
    def intercept(self) -> Any:
        return self._by_output(self.bias)

    @property
    def has_intercept(self) -> bool:
        return self.statistics.units.intercept

    @cached_property
    def names(self) -> list[str]:
        return self.schema.names or [f"x{j}" for j in range(self.schema.columns)]

    @cached_property
    def targets(self) -> list[str] | None:
        """Name the outputs, unless y was flat and has only one."""
        has_output_per_class = len(self.bias) > len(self.penalties.l1)
        if self.classes is not None and has_output_per_class:
            return list(map(str, self.classes))
        return self.schema.targets

    @property
    def cost(self) -> RowCost | None:
        """Return the cost, or None if it was the user's own function."""
        return self.predictor.cost

    @property
    def l1(self) -> Any:
        return self._by_target(self.penalties.l1)

    @property
    def l2(self) -> Any:
        return self._by_target(self.penalties.l2)

    @property
    def path(self) -> Path | None:
        """Return the penalties that cross-validation tried, with their errors and coefficients."""
        path = self.penalties.path
        if path is None:
            return None
        arrays = {name: value for name, value in vars(path).items() if np.ndim(value)}
        return replace(path, **{name: self._by_target(value) for name, value in arrays.items()})

    @cached_property
    def model(self) -> LinearModel:
        """Return the model in float64, on the device of the fit."""
        layer = self.layer(torch.float64, self.device)
        model = LinearModel(layer.in_features, layer.out_features, bias=False)
        for name, parameter in layer.named_parameters():
            setattr(model, name, parameter)
        return model

    @autograd_on()
    def layer(self, dtype: torch.dtype | None = None, device: Device | None = None) -> nn.Linear:
        """Return a new `nn.Linear` for use in a network: by default in X's type, on X's device.

        Its bias makes up for the rounding of its weights, at the mean row.
        """
        given = self.schema.dtype
        home = self.schema.home
        dtype = dtype or (given if given.is_floating_point else torch.get_default_dtype())
        if not getattr(dtype, "is_floating_point", False):
            raise InputError(f"A layer cannot be {dtype}. Give a type such as torch.float32.")
        coef, centre, bias = map(in_torch, (self.predictor.coef, self.predictor.centre, self.bias))
        weight = coef.to(dtype, copy=True)
        bias = (bias + (coef - weight.double()) @ centre).to(dtype)
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise InputError(f"The coefficients are too large for {dtype}. Give a wider dtype.")
        place = choose_device(home if device is None else device, home, worth_a_gpu=False)
        layer = nn.Linear(1, 1, self.has_intercept, device="meta")  # which draws no random numbers
        layer.out_features, layer.in_features = weight.shape
        layer.weight = nn.Parameter(weight.to(place))
        if self.has_intercept:
            layer.bias = nn.Parameter(bias.to(place))
        return layer

    # The run

    @property
    def history(self) -> History:
        return self.statistics.solution.history

    @property
    def evidence(self) -> Evidence:
        return self.statistics.solution.evidence

    @property
    def converged(self) -> bool:
        return self.evidence.status == "converged"

    @property
    def steps(self) -> int:
        return len(self.statistics.solution.costs) - 1

    @property
    def device(self) -> torch.device:
        return self.statistics.solution.penalty.device

    # The rows and the columns

    @property
    def rows_used(self) -> int:
        return self.statistics.count

    @property
    def weights_are(self) -> WeightsAre | None:
        return self.statistics.weighting.meaning

    @property
    def rank(self) -> int:
        return self.statistics.solution.rank.size

    @property
    def degrees_of_freedom(self) -> int:
        return self.statistics.degrees_of_freedom

    @property
    def dependent(self) -> list[str]:
        """Name the columns that are constant or a combination of others."""
        return list(compress(self._terms, self.statistics.solution.rank.dependent))

    @property
    def condition_number(self) -> float:
        return self.statistics.condition_number

    @property
    def vif(self) -> Floats:
        """Return how many times each coefficient's variance is inflated by the other columns."""
        return self.statistics.vif.copy()

    # How well it fits

    @property
    def measures(self) -> dict[str, Any]:
        """Return how well it fits its own rows, in the terms that suit the cost."""
        return {name: self._by_target(each) for name, each in self.statistics.measures.items()}

    @property
    def r2(self) -> Any:
        """Return the share of the target's variance explained; with no intercept, of its square.

        For another cost it is the share of the best constant's error that the features remove.
        """
        return self._by_target(self.statistics.r2)

    @property
    def adjusted_r2(self) -> Any:
        return self._by_output(self.statistics.adjusted_r2)

    @property
    def residual_sd(self) -> Any:
        """Return √(Σ v r² / degrees of freedom), which is that of a row of weight 1."""
        return self._by_output(self.statistics.row_sd * self.statistics.weighting.mean**0.5)

    @property
    def log_likelihood(self) -> Any:
        return self._by_target(self.statistics.log_likelihood)

    @property
    def aic(self) -> Any:
        return 2 * self.statistics.coefficients - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        per_coefficient = math.log(self.statistics.weighting.observations)
        return per_coefficient * self.statistics.coefficients - 2 * self.log_likelihood

    @property
    def leverage(self) -> Any:
        """Return that of each row used, in their order."""
        return self._of_rows(Residuals.influence, (2, self.rows_used))[..., 0, :]

    @property
    def cooks_distance(self) -> Any:
        return self._of_rows(Residuals.influence, (2, self.rows_used))[..., 1, :]

    @property
    def durbin_watson(self) -> Any:
        return self._of_rows(Residuals.durbin_watson, ())

    @plain_memory_errors()
    def _of_rows(self, find: Callable[[Residuals, Rows], Any], shape: tuple[int, ...]) -> Any:
        """Read the fit's own rows again for each target. One with several outputs gets NaN."""
        if self.statistics.rows.shared:
            raise InputError("Ranks exchange no figures of single rows. Fit in one process.")
        rows = self.statistics.operator().rows
        each = map(self.statistics.residuals, range(len(self.penalties.l1)))
        found = [find(own, rows) if own else np.full(shape, np.nan) for own in each]
        return self._by_target(np.array(found))

    # Errors and tests

    @property
    def errors(self) -> ErrorKind:
        """Return the kind of standard errors that the fit gives by default."""
        return self.chosen_errors or self.statistics.weighting.usual_errors

    @property
    def can_test(self) -> bool:
        return not self.statistics.obstacle and not self.is_exact

    @property
    def is_exact(self) -> bool:
        """Tell whether the residuals of squares are nothing but rounding."""
        return bool(self.statistics.exact.all())

    @property
    def stderr(self) -> Any:
        return self._by_output(
            self.statistics.errors(self.errors)[:, self.statistics.units.columns]
        )

    @property
    def intercept_stderr(self) -> Any:
        first = self.statistics.errors(self.errors)[:, 0]
        return self._by_output(first if self.has_intercept else first * np.nan)

    @plain_memory_errors()
    def inference(self, level: float = 0.95, robust: Robust = None) -> CoefficientTable:
        """Return the standard errors, t and p values, confidence intervals and the F test."""
        return self._shaped(self._table(level, robust))

    @plain_memory_errors()
    def covariance(self, robust: Robust = None) -> Any:
        """Return that of the terms, the intercept first; under softmax, of all classes but one."""
        return self._by_target(self.statistics.covariance(self._kind(robust)))

    @plain_memory_errors()
    def test(self, terms: str | Sequence[str], robust: Robust = None) -> Any:
        """Return a JointTest that these coefficients are all zero, or one for each target."""
        places = {term: at for at, term in enumerate(self._terms)}
        names = [terms] if isinstance(terms, str) else list(map(str, terms))
        for name in names:
            if name not in places:
                raise unknown_column(name, self._terms, "The fit")
        chosen = np.array(sorted({places[name] for name in names}), dtype=np.intp)
        found = self.statistics.joint_tests(chosen, self._estimate, self._kind(robust))
        return found if self._has_several_targets else found[0]

    @property
    def notes(self) -> list[str]:
        """Say what to know before reading the numbers, including why any of them is NaN."""
        return notes_on(self.statistics, self.errors, self.dependent, self.targets)

    @plain_memory_errors()
    def summary(self, level: float = 0.95, robust: Robust = None) -> Summary:
        statistics = self.statistics
        table = self._table(level, robust)
        kind = self._kind(robust)
        grids = list(grids_of(table, statistics, self.targets or [""], level, kind, self.penalties))
        notes = note_on_weights(self.weights_are) + self.notes
        if kind != CLASSICAL and self.can_test:
            notes += notes_on_errors(statistics, kind, table)
        outcome = "Converged" if self.converged else f"Not converged ({self.evidence.status})"
        status = status_line(outcome, self.steps, self.device, self.rows_used)
        return Summary(grids, status, notes, self._shaped(table))

    def _kind(self, robust: Robust) -> ErrorKind:
        return self.errors if robust is None else self.statistics.kind(robust)

    def _table(self, level: float, robust: Robust) -> CoefficientTable:
        statistics = self.statistics
        table = statistics.table(self._terms, self._estimate, self._kind(robust), level)
        if not (self.is_minimum_norm and len(statistics.dependencies.columns)):
            return table
        return replace(table, estimate=np.where(statistics.undetermined, np.nan, table.estimate))

    @property
    def _terms(self) -> list[str]:
        return ["(intercept)", *self.names] if self.has_intercept else self.names

    @property
    def _estimate(self) -> Floats:
        coef = self.predictor.coef
        return np.column_stack([self.bias, coef]) if self.has_intercept else coef

    # New rows

    @plain_memory_errors()
    def predict(self, X: Array) -> Floats:
        """Return h, or what the cost makes of it: probabilities or rates.

        It is NaN for a row that breaks a dependency among the columns, since any value would fit.
        If the fit and X both have named columns, they are matched by name.
        """
        h = np.concatenate([each.determined for each in self._predictions(X, PREDICT_BATCH)])
        return self._by_row(self.predictor.family.expected(h))

    def classify(self, X: Array) -> NDArray[Any]:
        """Return the likeliest of `classes` for each row."""
        if self.classes is None:
            raise InputError("Only the logistic and softmax costs have classes. Use predict.")
        probabilities = self.predict(X)
        if np.isnan(probabilities).any():
            raise InputError(
                "Some rows break a dependency among the fitted columns, so any class would fit. "
                "Leave out those for which predict gives NaN, or give a small l2."
            )
        places = self.predictor.likeliest(probabilities.reshape(-1, len(self.bias)))
        return self.classes[places if self._has_several_targets else places[:, 0]]

    @plain_memory_errors()
    def prediction_interval(
        self, X: Array, level: float = 0.95, weights: Array | None = None
    ) -> tuple[Floats, Floats]:
        """Bound the target of each new row, which has the mean weight unless given its own."""
        uncertainty = self.statistics.uncertainty
        if uncertainty is None:
            why = self.statistics.why_no_intervals
            raise InputError(f"There are no intervals: {why}. Use predict.")
        if weights is not None and self.weights_are in ("counts", "sampling"):
            raise InputError(
                f"The fit's weights are {self.weights_are}, which say nothing of how much a new "
                "row varies. Leave out weights."
            )
        require_aligned({"X": X, "weights": weights})
        (found,) = self._predictions(X, sys.maxsize)
        own = None if weights is None else to_floats(as_tensor(weights, "weights")).ravel()
        if own is not None and (len(own) not in (1, len(found.h)) or not (own > 0).all()):
            raise InputError(f"weights must be {len(found.h)} positive numbers, one per new row.")
        margin = uncertainty.half_width(found.centred, level, own)
        margin[found.is_broken] = np.nan
        return self._by_row(found.h - margin), self._by_row(found.h + margin)

    def _predictions(self, X: Array, numbers: int) -> Iterator[Prediction]:
        """Check the rows, and predict them about so many numbers at a time."""
        d = self.schema.columns
        if self.schema.names is not None:
            X = select_columns(X, self.names)
        features = as_tensor(X, "X").detach()
        if features.ndim < 2:
            features = features.reshape((-1, 1) if d == 1 else (1, -1))
        if features.shape[1:] != (d,):
            raise InputError(
                f"The fit has {d} columns but X has shape {tuple(features.shape)}. "
                "Pass the columns it was fitted on."
            )
        require_finite(features, "X", column_names(X))
        convert = to_numpy if features.dtype in LONG_INTEGERS else to_floats
        precision = column_precision(X, features)
        for batch in features.split(max(numbers // (d + 1), 64)):
            yield self.predictor(convert(batch), precision)

    # Shapes: a flat y has no axis of targets, and the classes of softmax are one target.

    @property
    def _has_several_targets(self) -> bool:
        return bool(self.targets) and len(self.penalties.l1) == len(self.bias)

    def _by_output(self, values: Floats) -> Any:
        return _all_or_first(values, bool(self.targets))

    def _by_target(self, values: Floats) -> Any:
        return _all_or_first(values, self._has_several_targets)

    def _by_row(self, values: Floats) -> Floats:
        return values if self.targets else values[:, 0]

    def _shaped(self, table: CoefficientTable) -> CoefficientTable:
        arrays = {name: self._by_output(getattr(table, name)) for name in (*BY_TERM, "f", "f_p")}
        return replace(table, **arrays, targets=self.targets)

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
