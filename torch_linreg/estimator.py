"""`fit` as a scikit-learn estimator."""

import warnings
from typing import Self

import numpy as np

from .errors import plain_memory_errors
from .fitting.fit import fit
from .stats.dependencies import Dependencies
from .support.dataframes import NamedColumns, column_names, column_precision, require_aligned
from .support.devices import Device
from .support.tensors import Array, Floats, as_tensor

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "LinearRegressor needs scikit-learn 1.6 or later. Run: pip install scikit-learn"
    ) from error


class LinearRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Least squares by `fit`. With row weights v, `l2` is Ridge's `alpha` divided by Σv.

    A fitted estimator has `coef_`, `intercept_`, `rank_` and `n_iter_`, and keeps no rows.

    >>> LinearRegressor().fit([[1.0], [2.0], [3.0]], [3.0, 5.0, 7.0]).predict([[10.0]])
    array([21.])
    """

    _dependencies: Dependencies | None = None  # kept only if the fit had any

    def __init__(
        self, *, fit_intercept: bool = True, l2: float | Array = 0.0, device: Device = "auto"
    ) -> None:
        self.fit_intercept = fit_intercept
        self.l2 = l2
        self.device = device

    @plain_memory_errors()
    def fit(self, X: Array, y: Array, sample_weight: Array | None = None) -> Self:
        require_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        features, y = validate_data(self, X, y, multi_output=True, y_numeric=True)
        if (weights := sample_weight) is not None:
            weights = _check_sample_weight(weights, features, dtype=np.float64)
        precision = column_precision(X, as_tensor(features, "X"))
        named = NamedColumns(features, column_names(X), precision)
        result = fit(
            named, y, weights=weights, intercept=self.fit_intercept, l2=self.l2, device=self.device
        )
        self.coef_, self.intercept_ = result.coef, result.intercept
        self.rank_, self.n_iter_ = result.rank - bool(self.fit_intercept), result.steps
        self._centre = result.line.centre
        self._dependencies = result.variances.dependencies if result.dependent else None
        return self

    def predict(self, X: Array) -> Floats:
        """Always a number, as scikit-learn requires, and so a warning where `Fit` gives NaN."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False)
        if self._dependencies and (broken := self._dependencies.withheld(X - self._centre).sum()):
            warnings.warn(
                f"Rows that break a dependency among the fitted columns: {broken:,}. The data does "
                "not determine their predictions. Drop the redundant columns, or give a small l2.",
                stacklevel=2,
            )
        return np.asarray(X @ self.coef_.T + self.intercept_)

    def score(self, X: Array, y: Array, sample_weight: Array | None = None) -> float:
        require_aligned({"X": X, "y": y, "sample_weight": sample_weight})
        return float(super().score(X, y, sample_weight))
