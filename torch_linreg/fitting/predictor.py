"""The one way to predict, which `Fit`, a table's model and the estimators share."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..costs import RowCost
from ..families import Family, family_of
from ..stats.dependencies import Dependencies
from ..support.tensors import Floats


class Prediction(NamedTuple):
    """This is what a predictor makes of n rows."""

    centred: Floats  # (n, d), the rows less the centre
    h: Floats  # (n, k), by the coefficients as they are
    breaches: NDArray[np.bool_]  # (n, dependent columns), where a row breaks a dependency
    is_broken: NDArray[np.bool_]  # (n,), whether it breaks any
    is_withheld: NDArray[np.bool_]  # (n,), whether that leaves it with no prediction

    @property
    def determined(self) -> Floats:
        """Return h, with NaN for the rows for which any value would fit."""
        return np.where(self.is_withheld[:, None], np.nan, self.h)


@dataclass(frozen=True)
class Predictor:
    """h(x) = level + coef·(x − centre), which unlike w·x + b loses nothing to large offsets."""

    centre: Floats  # (d,)
    level: Floats  # (k,)
    coef: Floats  # (k, d)
    dependencies: Dependencies
    cost: RowCost | None  # None for the user's own function

    def __call__(self, X: NDArray[Any], precision: Floats | None = None) -> Prediction:
        """`precision` is the relative rounding of each column of X."""
        if X.dtype.kind in "iu":  # float64 would round off the last bits of long integers
            last_bits = np.where(abs(X) > 2**53, X & min(0x7FF, np.iinfo(X.dtype).max), 0)
            centred = (X - last_bits) - self.centre + last_bits
        else:
            centred = X - self.centre
        breaches = self.dependencies.breaches(centred, self.centre, precision)
        is_broken = np.asarray(breaches.any(axis=1))
        # With few rows, the smallest coefficients that fit are taken as the model.
        is_withheld = is_broken & (not self.dependencies.few_rows)
        h = centred @ self.coef.T + self.level
        return Prediction(centred, h, breaches, is_broken, is_withheld)

    @property
    def family(self) -> Family:
        return family_of(self.cost)

    def likeliest(self, probabilities: Floats) -> NDArray[np.intp]:
        """Return each row's class by its place: (n, targets) if each has two, or else (n, 1)."""
        if self.family.is_classifier and not self.family.has_output_per_class:
            return (probabilities > 0.5).astype(np.intp)
        return np.asarray(probabilities.argmax(axis=1)[:, None])
