"""The range and mean of every column of X and y."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor


class Extent(NamedTuple):
    least: Tensor
    most: Tensor
    mean: Tensor
    whole: Tensor  # true for a column of whole numbers
    weight: Tensor  # (), of all the rows

    def merge(self, other: "Extent") -> "Extent":
        weight = self.weight + other.weight
        return Extent(
            self.least.minimum(other.least),
            self.most.maximum(other.most),
            self.mean + (other.mean - self.mean) * (other.weight / weight),
            self.whole & other.whole,
            weight,
        )

    def to(self, device: torch.device | str) -> "Extent":
        return Extent(*(part.to(device) for part in self))


def extent_of(chunks: Iterable[tuple[Tensor, Tensor, Tensor | None]]) -> Extent:
    def one(X: Tensor, Y: Tensor, weights: Tensor | None) -> Extent:
        values = torch.cat([X.double(), Y.double()], dim=1)
        weights = torch.ones_like(values[:, 0]) if weights is None else weights[:, 0]
        whole = values.frac().abs_().amax(dim=0) == 0
        mean = (weights / weights.sum()) @ values
        return Extent(values.amin(dim=0), values.amax(dim=0), mean, whole, weights.sum())

    return reduce(Extent.merge, (one(*chunk) for chunk in chunks))
