"""The fitted line, in the form that predicts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..support.tensors import Floats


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
