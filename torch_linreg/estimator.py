"""`fit` as scikit-learn estimators."""

import warnings
from typing import Any, Literal, Self, cast

import numpy as np
from scipy.special import log_softmax

from .costs import Cost
from .errors import InputError, NoMinimumError, bad_option, plain_memory_errors
from .families import as_cost, family_of
from .families.family import ONE_CLASS
from .fitting.fit import Asked, fit
from .fitting.predictor import Predictor
from .stats.dependencies import INDEPENDENT, Dependencies
from .support.compat import check_sample_weight
from .support.devices import Device
from .support.tensors import (
    Array,
    Floats,
    NamedColumns,
    as_tensor,
    column_names,
    column_precision,
    require_aligned,
)

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "The estimators need scikit-learn 1.6 or later. Run: pip install scikit-learn"
    ) from error


class _BaseLinear(BaseEstimator):  # type: ignore[misc]
    """Once fitted, it has `coef_`, `intercept_`, `rank_`, `n_iter_`, `l1_`, `l2_` and `path_`."""

    # A class's defaults are those of an estimator that was pickled without them.
    l1: Asked = 0.0
    folds: Any = 5
    candidates: Array | None = None
    tol: float | None = None
    _dependencies: Dependencies | None = None
    _centre: Floats | None = None
    _remainder: Floats | float = 0.0  # of h at the centre, which `intercept_` rounds off

    def _fit(
        self,
        X: Array,
        features: Floats,
        y: Array,
        weights: Array,
        cost: Cost | str,
        l2: Asked,
        groups: Array | None,
    ) -> None:
        precision = column_precision(X, as_tensor(features, "X"))
        named = NamedColumns(features, column_names(X), precision)
        folds = self.folds
        if groups is not None:
            if not hasattr(folds, "get_n_splits"):
                raise InputError("groups are for a splitter. Give folds=GroupKFold(), or the like.")
            folds = folds.split(features, y, groups)
        settings = {"l1": self.l1, "l2": l2, "folds": folds, "candidates": self.candidates}
        settings |= {"tol": self.tol, "device": self.device}
        result = fit(named, y, weights=weights, cost=cost, intercept=self.fit_intercept, **settings)
        self.coef_ = result.coef
        self.intercept_ = result.intercept
        self.rank_ = result.rank - bool(self.fit_intercept)
        self.n_iter_ = result.steps
        self.l1_ = result.l1
        self.l2_ = result.l2
        self.path_ = result.path
        predictor = result.predictor
        self._centre = self._dependencies = None
        self._remainder = 0.0
        if not predictor.dependencies.few_rows:  # whose mean and span would give them away
            self._centre = predictor.centre
            self._dependencies = predictor.dependencies if result.dependent else None
            self._remainder = predictor.level - (result.bias + predictor.coef @ predictor.centre)

    def _h(self, X: Array) -> Floats:
        """Return a number for every row, as scikit-learn requires, and warn where `Fit` gives NaN.

        The predictor is made from `coef_` and `intercept_`, since a user may have changed those.
        """
        check_is_fitted(self)
        features = validate_data(self, X, reset=False)
        coef = np.atleast_2d(self.coef_)
        centre = np.zeros(coef.shape[1]) if self._centre is None else self._centre
        level = self.intercept_ + coef @ centre + self._remainder
        predictor = Predictor(centre, level, coef, self._dependencies or INDEPENDENT, None)
        found = predictor(features, column_precision(X, as_tensor(features, "X")))
        if broken := found.is_withheld.sum():
            warnings.warn(
                f"Rows that break a dependency among the fitted columns: {broken:,}. The data does "
                "not determine their predictions. Drop the redundant columns, or give a small l2.",
                stacklevel=3,
            )
        return found.h if np.ndim(self.coef_) > 1 else found.h[:, 0]


class LinearRegressor(MultiOutputMixin, RegressorMixin, _BaseLinear):  # type: ignore[misc]
    """This is `fit` as a regressor. With row weights v, `l2` is Ridge's `alpha` divided by Σv.

    >>> LinearRegressor().fit([[1.0], [2.0], [3.0]], [3.0, 5.0, 7.0]).predict([[10.0]])
    array([21.])
    """

    cost: Cost | str = "squares"

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        cost: Cost | str = "squares",
        l1: Asked = 0.0,
        l2: Asked = 0.0,
        folds: Any = 5,
        candidates: Array | None = None,
        tol: float | None = None,
        device: Device = "auto",
    ) -> None:
        self.fit_intercept = fit_intercept
        self.cost = cost
        self.l1 = l1
        self.l2 = l2
        self.folds = folds
        self.candidates = candidates
        self.tol = tol
        self.device = device

    @plain_memory_errors()
    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, groups: Array | None = None
    ) -> Self:
        require_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        if family_of(as_cost(self.cost)).has_output_per_class:
            raise InputError("The softmax cost is for classes. Use LinearClassifier.")
        fewest = 2 if isinstance(self.l1, str) or isinstance(self.l2, str) else 1
        features, y = validate_data(
            self, X, y, multi_output=True, y_numeric=True, ensure_min_samples=fewest
        )
        weights = sample_weight
        if weights is not None:
            weights = check_sample_weight(weights, features, dtype=np.float64)
        self._fit(X, features, y, weights, self.cost, self.l2, groups)
        return self

    def predict(self, X: Array) -> Floats:
        return family_of(as_cost(self.cost)).expected(self._h(X))

    def score(self, X: Array, y: Array, sample_weight: Array | None = None) -> float:
        require_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        return float(super().score(X, y, sample_weight))


class LinearClassifier(ClassifierMixin, _BaseLinear):  # type: ignore[misc]
    """This is `fit` with the logistic cost, or softmax for more than two classes.

    `l2` is LogisticRegression's 1 / (C Σv). By default it is 0, unless the classes are separated.
    That fit has no minimum, and so gets the penalty that LogisticRegression has by default.

    >>> LinearClassifier().fit([[1], [2], [3], [4]], ["no", "yes", "no", "yes"]).predict([[9]])
    array(['yes'], dtype='<U3')
    """

    class_weight: dict[Any, float] | Literal["balanced"] | None = None

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        l1: Asked = 0.0,
        l2: Asked | None = None,
        class_weight: dict[Any, float] | Literal["balanced"] | None = None,
        folds: Any = 5,
        candidates: Array | None = None,
        tol: float | None = None,
        device: Device = "auto",
    ) -> None:
        self.fit_intercept = fit_intercept
        self.l1 = l1
        self.l2 = l2
        self.class_weight = class_weight
        self.folds = folds
        self.candidates = candidates
        self.tol = tol
        self.device = device

    @plain_memory_errors()
    def fit(
        self, X: Array, y: Array, sample_weight: Array | None = None, groups: Array | None = None
    ) -> Self:
        require_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        features, y = validate_data(self, X, y)
        check_classification_targets(y)
        weights = check_sample_weight(sample_weight, features, dtype=np.float64)
        if self.class_weight is not None:
            by_class = self._by_class(y, weights)
            if not (np.isfinite(by_class) & (by_class >= 0)).all():
                raise bad_option("class_weight", self.class_weight, "Give numbers, zero or more")
            weights = weights * by_class
        self.classes_ = np.unique(y[weights != 0])
        if len(self.classes_) < 2:
            raise InputError(ONE_CLASS)
        places = np.searchsorted(self.classes_, y)
        cost = "softmax" if len(self.classes_) > 2 else "logistic"
        given = None if sample_weight is None and self.class_weight is None else weights
        try:
            self._fit(X, features, places, given, cost, 0.0 if self.l2 is None else self.l2, groups)
        except NoMinimumError:
            if self.l2 is not None:
                raise
            self._fit(X, features, places, given, cost, 1 / weights.sum(), groups)
        self.coef_ = np.atleast_2d(self.coef_)
        self.intercept_ = np.atleast_1d(self.intercept_)
        return self

    def _by_class(self, y: Array, weights: Floats) -> Floats:
        """Return each row's class's weight. "balanced" gives every class the same total."""
        classes, places = np.unique(y, return_inverse=True)
        if self.class_weight != "balanced":
            return cast(
                Floats, compute_class_weight(self.class_weight, classes=classes, y=y)[places]
            )
        totals = np.bincount(places, weights)
        even = totals.sum() / np.count_nonzero(totals)
        return cast(Floats, np.divide(even, totals, out=0 * totals, where=totals > 0)[places])

    def decision_function(self, X: Array) -> Floats:
        h = self._h(X)
        return h[:, 0] if h.shape[1] == 1 else h

    def predict_log_proba(self, X: Array) -> Floats:
        h = self._h(X)
        return np.asarray(log_softmax(np.c_[0 * h, h] if h.shape[1] == 1 else h, axis=1))

    def predict_proba(self, X: Array) -> Floats:
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: Array) -> Array:
        places = self.predict_log_proba(X).argmax(axis=1)
        return self.classes_[places]
