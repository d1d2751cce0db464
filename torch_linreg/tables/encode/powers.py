"""Take a column's powers about a centre where those about zero would lose the curve."""

import math
from dataclasses import replace

import numpy as np

from ...support.tensors import Floats
from .features import Numeric
from .splits import Splits, ValueBatch

LEAST_SHARE = 1e-10  # of the top power that is not in the lower ones: six digits survive rounding


def centre_for(least: float, most: float, mean: float, degree: int) -> float:
    """Zero, or else a round number near the mean. The share is Chebyshev's bound."""
    if degree == 1 or 2 * ((most - least) / 4 / max(-least, most)) ** degree >= LEAST_SHARE:
        return 0.0
    return round(mean, 1 - math.floor(math.log10(most - least)))


def with_means(features: list[Numeric], splits: Splits) -> list[Numeric]:
    """The features with each power's mean to fill their gaps, once their centres are known."""

    def sums(feature: Numeric, batch: ValueBatch) -> Floats:
        known = ~np.isnan(batch.numbers[feature.name])
        terms = np.ones((int(known.sum()), feature.degree + 1))
        replace(feature, fill=None).encode(batch.numbers[feature.name][known], terms[:, 1:])
        return batch.weights[known] @ terms

    totals = splits.total(tuple(sums(f, split.training) for f in features) for split in splits)
    return [replace(f, fill=(t[1:] / t[0]).tolist()) for f, t in zip(features, totals, strict=True)]
