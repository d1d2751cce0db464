"""The rows' sums in the solver's units."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..rows.sums import EXACT, LEAST_ROUGH, Sums
from ..rows.units import Units
from ..support.double_double import Wide
from ..support.tensors import Floats, beside, in_torch, on_host


class ExactSums(NamedTuple):
    """Native sums in double-double arithmetic, not divided by the weight, which would round."""

    products: Wide  # (p, p + k)
    squares: Wide
    weight: float

    @property
    def gram(self) -> Wide:
        return self.products.map(lambda part: part[:, : len(part)])

    @property
    def cross(self) -> Wide:
        return self.products.map(lambda part: part[:, len(part) :])


@dataclass(frozen=True)
class Moments:
    """Weighted means over the rows: of z zᵀ, z tᵀ and t²."""

    gram: Tensor  # (p, p)
    cross: Tensor  # (p, k)
    squares: Floats  # (k,)
    roundoff: float  # the error of any of them, over the root mean squares of its two columns
    means: Floats  # (p + k,), of z and t
    exact: ExactSums | None


def moments_of(given: Sums, units: Units) -> Moments:
    shift = np.append(units.shift, units.y_shift)
    scale = np.append(units.scale, units.y_scale)
    sums = given.about(shift, scale)
    first = 1 - units.intercept
    p = units.size
    products = sums.products.map(lambda part: part[first:, first:])
    weight = sums.extent.weight
    errors = sums.rounding[1:] ** 2
    varies = sums.extent.least < sums.extent.most
    relative = errors / np.maximum(sums.diagonal[1:], errors)
    roundoff = float(
        relative.max(where=varies & (errors > 0), initial=EXACT if sums.exact else LEAST_ROUGH)
    )
    gram, cross = (in_torch(part / weight) for part in (products.high[:, :p], products.high[:, p:]))
    means = on_host(sums.products.high[0, first:]) / weight
    exact = None
    if sums.exact:
        exact = ExactSums(products, sums.squares.map(partial(beside, other=products.high)), weight)
    return Moments(gram, cross, sums.squares.high / weight, roundoff, means, exact)
