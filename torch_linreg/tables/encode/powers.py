"""Take a column's powers about a centre where those about zero would lose the curve."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ...support.ranks import Ranks
from .features import Numeric
from .selection import Split

LEAST_SHARE = 1e-10  # of the top power that is not in the lower ones: six digits survive rounding


def centre_for(least: float, most: float, mean: float, degree: int) -> float:
    """Zero, or else a round number near the mean. The share is Chebyshev's bound."""
    if degree == 1 or 2 * ((most - least) / 4 / max(-least, most)) ** degree >= LEAST_SHARE:
        return 0.0
    return round(mean, 1 - math.floor(math.log10(most - least)))


def with_means(
    features: list[Numeric], splits: Iterable[Split], ranks: Ranks
) -> dict[str, Numeric]:
    """The features with each power's mean to fill their gaps, once their centres are known."""
    sums = {feature.name: np.zeros(feature.degree + 1) for feature in features}
    for sample in (split.training for split in splits):
        for feature in features:
            known = ~np.isnan(sample.numbers[feature.name])
            terms = np.ones((int(known.sum()), feature.degree + 1))
            replace(feature, fill=None).encode(sample.numbers[feature.name][known], terms[:, 1:])
            sums[feature.name] += sample.weights[known] @ terms
    found = ranks.gather(sums)
    totals = (np.sum([own[feature.name] for own in found], axis=0) for feature in features)
    return {
        feature.name: replace(feature, fill=(total[1:] / total[0]).tolist())
        for feature, total in zip(features, totals, strict=True)
    }
